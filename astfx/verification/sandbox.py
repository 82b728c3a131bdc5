"""Runs copies of a model and a graph, so that neither they nor anything around them is changed.

A deep copy is not enough, since its code still reaches the real globals, classes and closures. What a copy shares with
its original in that way is saved once. After each call it is put back, and each side gets its own changes to it again
before its next call.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import io
import queue
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from astfx import structures
from astfx.ir import copying
from astfx.ir.root import ROOT_ATTRIBUTE
from astfx.isolation import CannotRun, has_no_copy
from astfx.torch_private import modules
from astfx.verification import observation, values
from astfx.verification.calls import Call, Trial
from astfx.verification.observation import Observation, State
from astfx.verification.snapshot import Snapshot

_HEAVY = 2**24  # with more elements than this in the weights, freeing a copy is worth a garbage collection
_NOT_CONSUMED: tuple[type, ...] = (io.IOBase, *weakref.ProxyTypes)


def module_of(function: Any) -> nn.Module | None:
    """The module whose state a callable works on: itself, or the owner of a bound method."""
    if isinstance(function, functools.partial):
        return module_of(function.func)
    owner = function if isinstance(function, nn.Module) else getattr(function, "__self__", None)
    return modules.without_compilation(owner) if isinstance(owner, nn.Module) else None


def _data(value: Any) -> Sequence[Any]:
    """What a deep copy looks into."""
    if isinstance(value, nn.Module):
        return (vars(value),)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, fx.Graph):
        return ()
    return (owner,) if (owner := module_of(value)) is not None else structures.parts(value)


def _deep_copy(value: Any, memo: dict[Any, Any]) -> Any:
    holder = nn.Module()
    vars(holder).update(value=value, owner=module_of(value))
    with torch.inference_mode(False):
        copying.prepare_memo(holder, memo)
        return copy.deepcopy(value, memo)


def _must_be_shared(value: Any) -> bool:
    """Whether this is a leaf that has no copy, such as a lock. A weak proxy would be copied into a second object."""
    if type(value) in weakref.ProxyTypes:
        return True
    if isinstance(value, (Tensor, tuple)) or module_of(value) is not None:
        return False
    if structures.is_atom(value) or structures.is_record(value):
        return False
    return has_no_copy(value)


def _shared_with_copies(original: Any) -> dict[int, Any]:
    """What a deep copy has in common with the original. That is everything, if there can be no copy."""
    reached = Snapshot(original).objects
    memo = {id(each): each for each in structures.walk(original, _data) if _must_be_shared(each)}
    try:
        twin = _deep_copy(original, dict(memo))
    except Exception:
        return reached
    return memo | {key: reached[key] for key in reached.keys() & Snapshot(twin).objects.keys()}


def _is_consumed_by_use(value: Any) -> bool:
    cls = type(value)  # a weak proxy has every special method, `__next__` among them
    return issubclass(cls, (Iterator, queue.Queue, queue.SimpleQueue)) and not issubclass(cls, _NOT_CONSUMED)


class Outcome(NamedTuple):
    observed: Observation
    state: State
    changed: list[str]
    """The attributes in `state` that are no longer as they were at the start."""
    outside: State
    """The globals, class attributes and closure variables that are no longer as they were."""


class Sandbox:
    def __init__(self, model: Callable[..., Any], graph: Callable[..., Any], calls: Sequence[Call]) -> None:
        self.model_attributes = _attributes(model)
        self._model = module_of(model)
        tensors = (each for each in self.model_attributes.values() if isinstance(each, Tensor))
        self.is_heavy = sum(each.numel() for each in tensors if not nn.parameter.is_lazy(each)) > _HEAVY
        self._shared = _shared_with_copies(model)
        for each in calls if graph is model else (graph, *calls):
            self._shared |= _shared_with_copies(each)
        self.world = self.snapshot()
        for key, value in self._shared.items():
            if _is_consumed_by_use(value):
                kind, place = type(value).__name__, self.world.names.get(key)
                raise CannotRun(f"running the model might use up a {kind} that cannot be copied ({place})")
        # The state of the two module trees is compared by name, even where it is shared with the originals.
        trees = [module_of(model), module_of(graph)]
        self.inside = {id(each) for each in structures.walk(trees, _data)} - {id(trees)}
        self.outside_weights = {
            f"a tensor in {self.world.names[key]} (#{number})": value
            for number, (key, value) in enumerate(self.world.objects.items())
            if key in self.world.numbers and key not in self.inside and value.requires_grad and value.is_leaf
        }

    def snapshot(self) -> Snapshot:
        roots = (each for each in self._shared.values() if not _is_table_of_globals(each))
        with torch.inference_mode(False):
            return Snapshot(*roots, with_numbers=True)

    def copy(self, value: Any, memo: dict[Any, Any] | None = None) -> Any:
        """A deep copy. `memo` may hold stand-ins for some of its parts, and gets the copy of each."""
        memo = {} if memo is None else memo
        memo.update(self._shared | memo)
        return _deep_copy(value, memo)

    def is_shared(self, value: Any) -> bool:
        """Whether copies have this object in common with the originals."""
        return id(value) in self._shared

    def names_in_model(self, graph: Callable[..., Any]) -> dict[str, str]:
        """The model's names for the graph's attributes, where they differ, as they do in a graph that was split."""
        ours = _attributes(graph)
        missing = {name: value for name, value in self.model_attributes.items() if name not in ours}
        by_identity = {id(value): name for name, value in missing.items() if isinstance(value, Tensor)}
        names = {}
        for name, value in ours.items():
            if name not in self.model_attributes and not name.endswith(".training") and not self._is_from_class(name):
                alike = (each for each in missing if _is_twin(name, value, each, missing[each]))
                if (found := by_identity.get(id(value)) or next(alike, "")) in missing:
                    names[name] = found
                    del missing[found]
        return names

    def _is_from_class(self, name: str) -> bool:
        """Whether the model has this attribute as a default of its class, which a graph holds under the same name."""
        *path, attribute = name.split(".")[1:]
        owner = self._model
        for child in path:
            owner = None if owner is None else modules.children(owner).get(child)
        return owner is not None and any(attribute in vars(base) for base in type(owner).__mro__)


def _is_twin(name: str, value: Any, other_name: str, other: Any) -> bool:
    if not name.endswith(other_name.rpartition(".")[2]):
        return False
    return values.are_identical(*(values.flatten({"": each}, values.itself) for each in (value, other)))


def _is_table_of_globals(value: Any) -> bool:
    return type(value) is dict and "__name__" in value and ("__builtins__" in value or "__spec__" in value)


def _attributes(function: Any) -> dict[str, Any]:
    module = module_of(function)
    if module is None:
        return {}
    found = observation.attributes_by_name(module)
    # A graph that was made from another, and each piece of it, leaves the root's attributes with that one.
    handle = next(filter(None, (vars(each).get(ROOT_ATTRIBUTE) for each in module.modules())), None)
    if handle is not None and all(each is not handle.module for each in module.modules()):
        own = observation.attributes_by_name(handle.module).items()
        found |= {name: item for name, item in own if name.count(".") == 1 and name != "self.training"}
    return found


class Side:
    """The model or the graph, as a copy that goes from call to call."""

    def __init__(
        self, sandbox: Sandbox, original: Callable[..., Any], on_copy: Callable[[Any], None] | None = None
    ) -> None:
        self._sandbox, self._original, self._on_copy = sandbox, original, on_copy
        self._names = sandbox.names_in_model(original)
        self._training: bool | None = None
        self._is_fresh = False
        self.reset()

    def reset(self) -> None:
        """Forget all calls so far. The mode that `train` has set stays."""
        if self._is_fresh:
            return
        self.twin: Any = None  # so that the old copy and the new are never both in memory
        self._held: dict[str, Any] = {}
        self._pristine = Snapshot()
        self._world: Snapshot | None = None
        if self._sandbox.is_heavy:
            gc.collect()  # a GraphModule is a cycle, and so is the traceback that leads to a copy
        memo: dict[Any, Any] = {}
        self.twin = self._sandbox.copy(self._original, memo)
        own = _attributes(self._original)
        tensors = (each for each in own.values() if isinstance(each, Tensor))
        numbers = self._sandbox.world.numbers
        self._first = {id(memo[id(each)]): numbers.get(id(each), each) for each in tensors if id(each) in memo}
        # A graph may hold one of the model's objects, such as a generator, as a constant under another name.
        held = [item for item in self._sandbox.model_attributes.items() if item[0] not in own]
        self._held = {name: memo[id(each)] for name, each in held if id(each) in memo and not structures.is_atom(each)}
        if self._on_copy is not None:
            self._on_copy(self.twin)
        with self._own_world():
            if self._training is not None and (module := module_of(self.twin)) is not None:
                module.train(self._training)
            self._start = self._state()
        self._pristine, self._is_fresh = Snapshot(self.twin), True

    def train(self, mode: bool) -> None:
        """Start again in this mode."""
        self._training, self._is_fresh = mode, False
        self.reset()

    def run(self, trial: Trial, seed: int, gradients: bool, during: AbstractContextManager[Any]) -> Outcome:
        call, self._is_fresh, was_fresh = self._sandbox.copy(trial.call), False, self._is_fresh
        with self._own_world(), _grad_mode(trial.grad_mode):
            weights = self._weights() | self._sandbox.outside_weights
            observed = observation.observe(self.twin, call, seed, weights if gradients else None, during)
            state, changes = self._state(), self._sandbox.world.changes()
            outside = {
                str(number): values.flatten({place.name: place.read()})
                for number, place in changes.items()
                if id(place.owner) not in self._sandbox.inside
            }
        changed = observation.changed(self._start, state)
        self._is_fresh = was_fresh and not (changed or changes or self._pristine.changes())
        return Outcome(observed, state, changed, outside)

    @contextlib.contextmanager
    def _own_world(self) -> Iterator[None]:
        try:
            if self._world is not None:
                self._world.restore()
            yield
            self._world = self._sandbox.snapshot() if self._sandbox.world.changes() else None
        finally:
            self._sandbox.world.restore()

    def _attributes(self) -> dict[str, Any]:
        return self._held | {self._names.get(name, name): item for name, item in _attributes(self.twin).items()}

    def _weights(self) -> dict[str, Tensor]:
        """The tensors that gradients are taken for. The parameters of a copied TorchScript module are no leaves."""
        module = module_of(self.twin)
        parameters = {id(each): each for each in (() if module is None else module.parameters())}
        tensors = {name: each for name, each in self._attributes().items() if isinstance(each, Tensor)}
        return {
            name.removeprefix("self."): each
            for name, each in tensors.items()
            if (each.is_leaf or id(each) in parameters) and not nn.parameter.is_lazy(each)
        }

    def _state(self) -> State:
        def keep(tensor: Tensor) -> Tensor:
            """The original stands for a tensor that has not changed, so the weights are not copied once more."""
            first = self._first.get(id(tensor))
            return first if first is not None and values.is_identical(tensor, first) else values.frozen(tensor)

        return observation.state(self._attributes(), keep)


@contextlib.contextmanager
def _grad_mode(enabled: bool | None) -> Iterator[None]:
    if enabled is None:
        yield
        return
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield
