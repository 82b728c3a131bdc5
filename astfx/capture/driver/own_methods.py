"""Finds what a model's own `to`, `half`, `_apply`, `train` and the like do that the graph's would not.

The graph's modules are plain containers, so these methods do not come along. Each is therefore tried on a copy of the
model whose tensors are on the meta device, and then on such a copy of the graph.

    def _apply(self, fn):
        self.grid = fn(self.grid)       # a plain tensor, which `nn.Module` leaves alone
        return super()._apply(fn)

That much the graph can do too, by holding `grid` as a buffer that is not saved. The modes that `train` leaves are
carried over by `pinning`. Any other difference that the graph could depend on gets a warning at the method's line.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from operator import methodcaller

import torch
from torch import Tensor, nn

from astfx import structures
from astfx.capture.driver.pinning import without_data
from astfx.capture.interpreter.calls.rules import third_party
from astfx.capture.state import objects
from astfx.capture.state.model import qualified
from astfx.capture.state.trace import Trace
from astfx.errors import TraceWarning
from astfx.ir.containers import Container
from astfx.ir.copying import copy_constant
from astfx.quiet import warnings_ignored
from astfx.randomness import own_draws_undone
from astfx.rewriting.compiling import all_codes
from astfx.torch_private import modules

Trial = Callable[[nn.Module], object]
Snapshot = dict[str, list[object]]

_TO = (methodcaller("to", torch.float16), methodcaller("to", torch.float64), methodcaller("to", "meta"))
_TRIALS: dict[str, tuple[Trial, ...]] = {
    modules.APPLY: _TO[:2],
    "to": _TO,
    **{name: (methodcaller(name),) for name in ("half", "bfloat16", "double", "float", "eval")},
    "train": (methodcaller("train", True), methodcaller("train", False)),
}
_RECURSIVE = (modules.APPLY, "train")  # the methods that `nn.Module` also calls on children


def warn_at(function: Callable[..., object], message: str) -> None:
    """A TraceWarning at the line where the function is defined."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else ("<model>", 0)
    warnings.warn_explicit(message, TraceWarning, file, line)


def reconcile(trace: Trace, holder: nn.Module) -> None:
    """Make `holder`, the root of the graph's module tree, follow the model's own methods, or warn that it does not."""
    owners: dict[str, list[nn.Module]] = {}
    for name, module in _left_behind(trace, holder):
        owners.setdefault(name, []).append(module)
    for name, found in owners.items():
        try:
            with own_draws_undone(), warnings_ignored():
                lost = _first_lost(trace, holder, name, found)
        except Exception as error:  # it is the model's code, which may raise anything on meta tensors
            if name not in ("train", "eval"):  # `pinning` has reported those
                warn_at(getattr(found[0], name), f"the graph ignores the model's own {name}(), which raised {error!r}")
            continue
        if lost is not None:
            inside = [each for each in found if lost.startswith(qualified(trace.model.paths[id(each)], ""))]
            owner = (inside or found)[-1]
            as_leaf = f", or name {path!r} in leaf_modules" if (path := trace.model.paths[id(owner)]) else ""
            warn_at(
                getattr(owner, name),
                f"{type(owner).__name__}.{name}() does not come along, so the graph's treats `{lost}` differently. "
                f"Convert the model and set its mode before tracing it{as_leaf}.",
            )


def _left_behind(trace: Trace, holder: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The methods of the model's own that the graph does not have, each with a module that has it."""
    twins = None
    for path, module in trace.model.modules.items():
        for name in modules.own_methods(module, _RECURSIVE if path else _TRIALS):
            if not objects.is_torchs(method := getattr(module, name)) and not third_party.only_checks(method):
                twins = twins or dict(holder.named_modules(remove_duplicate=False))
                if not path or type(twins.get(path)) is not type(module):
                    yield name, module


def _first_lost(trace: Trace, holder: nn.Module, method: str, owners: list[nn.Module]) -> str | None:
    """The path of an attribute that the method of these modules changes in another way than the graph's does."""
    if method == modules.APPLY:
        _hold_converted_as_buffers(trace.model.root, holder)
    for owner in owners:  # a trial cannot show that the method empties a cache which only calls fill
        for name in _names_in(getattr(owner, method)) - {"training"}:
            if (id(owner), name) in trace.plan.state or id(vars(owner).get(name)) in trace.plan.shared:
                if name not in modules.buffers(holder.get_submodule(trace.model.paths[id(owner)])):
                    return qualified(trace.model.paths[id(owner)], name)
    read = {name for function in trace.provenance.entered for name in _names_in(function)}
    model, graph = _sandboxed(trace.model.root), _sandboxed(holder)
    held = _snapshot(graph)
    for trial in _TRIALS[method]:
        expected, found = _changes(model, trial), _changes(graph, trial)
        for path in {**expected, **found}:
            if expected.get(path) != found.get(path) and (path in held or path.rpartition(".")[2] in read):
                return path
    return None


def _names_in(function: Callable[..., object]) -> set[str]:
    """The names that the function spells, also as strings."""
    outermost = getattr(inspect.unwrap(function), "__code__", None)
    codes = all_codes(outermost) if outermost else ()
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str}


def _hold_converted_as_buffers(root: nn.Module, holder: nn.Module) -> None:
    twin, converted = _sandboxed(root), {}

    def convert(tensor: Tensor) -> Tensor:
        result = tensor.clone()
        converted[id(result)] = result
        return result

    getattr(twin, modules.APPLY)(convert)
    containers = dict(holder.named_modules(remove_duplicate=False))
    for path, module in twin.named_modules():
        container = containers.get(path)
        if container is holder or isinstance(container, Container):  # any other is the model's own, and stays as it is
            for name, value in vars(module).items():
                if id(value) in converted and isinstance(vars(container).get(name), Tensor):
                    container.register_buffer(name, vars(container).pop(name), persistent=False)


def _sandboxed(root: nn.Module) -> nn.Module:
    """A copy without data. Its lists and helper objects are copies too, since the methods may change those."""
    twin = modules.with_tensors(root, without_data)
    originals = dict(root.named_modules(remove_duplicate=False))
    memo: dict[int, object] = {id(originals[path]): module for path, module in twin.named_modules()}
    for module in twin.modules():
        own = vars(module)
        for name, value in own.items():
            if name not in modules.BOOKKEEPING and not isinstance(value, Tensor) and not structures.is_atom(value):
                memo.update(
                    {id(each): without_data(each) for each in structures.walk(value) if isinstance(each, Tensor)}
                )
                own[name] = copy_constant(value, memo)
    return twin


def _changes(root: nn.Module, trial: Trial) -> Snapshot:
    before = _snapshot(root)
    trial(root)
    return {path: value for path, value in _snapshot(root).items() if before.get(path) != value}


def _snapshot(root: nn.Module) -> Snapshot:
    return {
        qualified(path, name): [_described(each) for each in structures.walk(value)]
        for path, module in root.named_modules()
        for name, value in {**vars(module), **modules.parameters(module), **modules.buffers(module)}.items()
        if name not in modules.BOOKKEEPING
    }


def _described(value: object) -> object:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.requires_grad
    return repr(value) if structures.is_atom(value) else type(value)
