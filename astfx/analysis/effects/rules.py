"""What one call of a function, method or layer does besides giving a result, going by the operator table."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import fx, nn
from torch.fx.node import Argument

from astfx.analysis.operators import NO_ROW, Does, Operator, row_of, schemas
from astfx.ir import checks, ops
from astfx.ir.guards import guards_in
from astfx.ir.nodes import calls, first_argument, is_hashable, nodes_in
from astfx.torch_private import modules, operators

T = TypeVar("T")
_ValueOf = Callable[[Argument], Argument]


class Effect(NamedTuple):
    """What a call does besides giving its result. It is false if that is nothing, and `|` combines two effects."""

    writes: tuple[fx.Node, ...] = ()  # values that it changes in place
    own_state: bool = False  # a layer changes its own tensors
    ordered: bool = False  # it draws numbers, may raise on purpose, or talks to the outside
    ambient: bool = False  # it changes how later operations behave
    unknown: bool = False  # it may read and change whatever it can reach

    def __bool__(self) -> bool:
        return any(self)

    def __or__(self, other: Effect) -> Effect:
        return Effect(
            tuple(dict.fromkeys(self.writes + other.writes)),
            self.own_state or other.own_state,
            self.ordered or other.ordered,
            self.ambient or other.ambient,
            self.unknown or other.unknown,
        )


PURE, ORDERED, UNKNOWN = Effect(), Effect(ordered=True), Effect(ordered=True, unknown=True)
AMBIENT = Effect(ordered=True, ambient=True)


STORES = frozenset([setattr, delattr, ops.write_state, ops.delete_state])
_LAZY_ITERATORS = (iter, zip, enumerate, reversed, map, filter)
_FIXED_EFFECTS = {Does.NOTHING: PURE, Does.KEEP_ORDER: ORDERED, Does.SWITCH_MODE: AMBIENT}

_marked_pure: set[object] = set()


def mark_pure(target: T) -> T:
    """Declare that calls of a function, or of the modules of a class, do nothing but give a result.

    Passes may then remove and reorder them. Returns its argument, so it works as a decorator.
    """
    if not callable(target):
        raise TypeError(f"mark_pure takes a function or a class, not {type(target).__name__}")
    _marked_pure.add(target)
    return target


def is_marked_pure(target: object) -> bool:
    return is_hashable(target) and target in _marked_pure


def _writing(*arguments: Argument) -> Effect:
    return Effect(writes=nodes_in(*arguments))


def accesses_state(node: fx.Node) -> bool:
    """Whether the node reads or writes an attribute that the model assigns to."""
    return calls(node, ops.read_state, ops.write_state, ops.has_state, ops.delete_state)


def of_function(node: fx.Node, value_of: _ValueOf | None = None) -> Effect:
    """The effect of a `call_function` node. A function that has no row in the operator table may do anything.

    `value_of` gives a literal for a switch that is a node, such as `training`, where the caller knows one.
    """
    target, row = node.target, row_of(node)
    if is_marked_pure(target):
        return PURE
    if row.does in (Does.ANYTHING, Does.AS_SCHEMA_SAYS) and _is_declared_effectful(target):
        return UNKNOWN
    home, name = str(getattr(target, "__module__", "")), str(getattr(target, "__name__", ""))
    if row is NO_ROW and home.partition(".")[0] == "torch" and name.lstrip("_").startswith(("set_", "use_")):
        return UNKNOWN | AMBIENT
    return _by_row(node, row, target, value_of)


def of_method(node: fx.Node) -> Effect:
    """The effect of a `call_method` node whose receiver is a tensor or a built-in container."""
    return _by_row(node, row_of(node), getattr(torch.Tensor, str(node.target), None))


def _is_declared_effectful(target: object) -> bool:
    registered = operators.as_operator(target)
    spellings = [registered, *operators.overloads(registered)] if registered else [target]
    return is_hashable(target) and any(map(operators.is_declared_effectful, spellings))


def _by_row(node: fx.Node, row: Operator, function: object, value_of: _ValueOf | None = None) -> Effect:
    if row.does is Does.AS_SCHEMA_SAYS:
        return _by_schemas(node, row, function, value_of)
    if row.does is Does.WRITE_FIRST:
        return _writing(node.args[:1])
    if row.does is Does.WRITE_OUT:
        inputs = getattr(function, "nin", len(node.args))  # a ufunc takes its outputs after its inputs
        return _writing(node.args[inputs:], schemas.bind(node, schemas.parameters_of(function)).get("out"))
    if row.does is Does.ANYTHING or node.kwargs.get("key") is not None:  # a key is a function of the user's
        return UNKNOWN
    return _FIXED_EFFECTS[row.does] | _writing([used for used in node.all_input_nodes if calls(used, *_LAZY_ITERATORS)])


def _by_schemas(node: fx.Node, row: Operator, function: object, value_of: _ValueOf | None) -> Effect:
    registered = operators.as_operator(function)
    facts = schemas.facts_of(
        tuple(operators.overloads(registered) if registered else schemas.tensor_overloads(row.name))
    )
    python = schemas.parameters_of(function) if isinstance(function, types.FunctionType) else {}
    spellings = [python] if python else facts.spellings
    effect = _writing(node.kwargs.get("out")) | (ORDERED if facts.void else PURE)
    if not registered and schemas.is_in_place(row.name):
        effect |= _writing(first_argument(node))
    if not (python or facts.written or facts.random or row.hidden_write or row.draws):
        return effect
    for parameters in spellings or [{}]:
        if len(node.args) > len(parameters) and len(spellings) > 1:
            continue
        given = schemas.bind(node, parameters)
        effect |= _writing([given.get(written) for written in facts.written], given.get("out"))
        if "self" in facts.written and "input" in node.kwargs:
            effect |= _writing(node.kwargs["input"])
        if given.get("inplace"):
            effect |= _writing(first_argument(node))
        switch, written = row.hidden_write or ("", ())
        switches = {name: value_of(each) for name, each in given.items()} if value_of else given
        if switches.get(switch) is not None and switches[switch] is not False:  # a `max_norm` of 0.0 is on
            effect |= _writing([given.get(each) for each in written])
        if (facts.random or row.draws) and _draws(row.name, switches):
            effect |= ORDERED
    return effect


def _draws(name: str, given: dict[str, Argument]) -> bool:
    """Whether a random operation is not switched off by a literal."""
    switches = ["training", "train", "dropout_p", "dropout", *(["p"] if "dropout" in name else [])]
    return not any(isinstance(given.get(switch), (bool, int, float)) and not given[switch] for switch in switches)


def has_hooks(module: nn.Module) -> bool:
    return modules.has_forward_hooks(module) or modules.has_backward_hooks(module)


_STOCK_LAYERS = ("torch.nn.modules.", "torch.ao.nn.")
_DRAWING_LAYERS = (nn.RReLU, nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)


def is_stock_layer(layer: nn.Module) -> bool:
    """Whether its very class is one of torch's, so that its settings tell what it does."""
    return type(layer).__module__.startswith(_STOCK_LAYERS)


def is_observer(layer: nn.Module | None) -> bool:
    """Whether it is one of quantization's observers or fake quantizers."""
    return type(layer).__module__.startswith("torch.ao.quantization.") and hasattr(layer, "calculate_qparams")


def _parts(layer: nn.Module) -> Iterator[nn.Module]:
    yield layer
    for child in () if is_observer(layer) else layer.children():
        yield from _parts(child)


def of_layer(
    layer: nn.Module,
    inputs: Iterable[Argument],
    may_train: Callable[[nn.Module], bool] = lambda part: True,
    observing: bool = True,
) -> Effect:
    """The effect of calling the layer on these arguments.

    By default `training` is ignored: `train()` may be called after the pass, and the graph has to hold then too.
    `observing` says whether it counts that an observer widens its range.
    """
    effect = PURE
    for part in _parts(layer):
        if is_observer(part) and not has_hooks(part):
            effect |= Effect(own_state=observing)
            continue
        if is_marked_pure(part) or is_marked_pure(type(part)):
            if part is layer:
                return PURE
            continue
        settings = vars(part)
        callbacks = (
            value for value in settings.values() if callable(value) and not isinstance(value, torch.ScriptObject)
        )
        if (
            not is_stock_layer(part)
            or has_hooks(part)
            or operators.is_declared_impure(part)
            or not all(map(operators.tensor_function_name, callbacks))
        ):
            return UNKNOWN
        if settings.get("inplace") and not _follows_fresh_layer(part, layer):
            effect |= _writing(list(inputs))
        if (settings.get("track_running_stats") and may_train(part)) or settings.get("max_norm") is not None:
            effect |= Effect(own_state=True)
        rate = settings.get("p") if "Dropout" in type(part).__name__ else settings.get("dropout")
        if isinstance(part, _DRAWING_LAYERS) or (may_train(part) and (rate or isinstance(part, nn.SyncBatchNorm))):
            effect |= ORDERED
    return effect


def _follows_fresh_layer(part: nn.Module, layer: nn.Module) -> bool:
    """In a fused convolution and relu, the relu changes the convolution's result and not the input."""
    steps = list(layer) if isinstance(layer, nn.Sequential) else []
    return part in steps and any(map(layer_is_fresh, steps[: steps.index(part)]))


_FRESH_LAYER_HOMES = frozenset(
    f"torch.nn.modules.{name}" for name in "linear conv batchnorm normalization activation pooling sparse loss".split()
)


def layer_is_fresh(layer: nn.Module) -> bool:
    """Whether every call of the layer gives a result that shares no memory with its inputs."""
    passes_input_on = isinstance(layer, nn.Identity) or vars(layer).get("inplace") or has_hooks(layer)
    if passes_input_on or not is_stock_layer(layer):
        return False
    if isinstance(layer, nn.Sequential):
        return any(map(layer_is_fresh, layer))
    if isinstance(layer, nn.RNNCellBase):  # a whole RNN may hand on the batch sizes of a packed sequence
        return True
    home = type(layer).__module__
    return home in _FRESH_LAYER_HOMES or (home.startswith("torch.ao.nn.") and hasattr(layer, "weight"))


def call_is_fresh(node: fx.Node) -> bool:
    """Whether this call of a function or method does."""
    if not row_of(node).is_fresh or "out" in node.kwargs:
        return False
    is_python = isinstance(node.target, types.FunctionType)
    return not (is_python and schemas.bind(node, schemas.parameters_of(node.target)).get("inplace"))


def treats_as_container(value: fx.Node, user: fx.Node) -> bool:
    """Whether this use of the value shows that it is neither a tensor nor a number."""
    for function, args, kwargs in guards_in(user):
        if function is checks.guard_argument and args[0] is value:
            return kwargs.get("type", "Tensor") not in ("Tensor", "int", "float", "bool")
    return user.op == "call_method" and not hasattr(torch.Tensor, str(user.target))
