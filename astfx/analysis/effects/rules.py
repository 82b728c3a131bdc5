"""What one call of a function, method or layer does besides giving a result."""

from __future__ import annotations

import builtins
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx, nn

from astfx.analysis.effects import schemas
from astfx.ir import checks, modes, ops, root
from astfx.ir.nodes import calls, first_argument, is_hashable, nodes_in
from astfx.torch_private import modules, operators

T = TypeVar("T")


class Effect(NamedTuple):
    """Everything that is false or empty here, the call does not do."""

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


def _named(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split() if hasattr(module, name)]


_IN_PLACE_OPERATORS = "iadd isub imul itruediv ifloordiv imod ipow imatmul ilshift irshift iand ior ixor iconcat"
IN_PLACE_OPERATORS = frozenset(_named(operator, _IN_PLACE_OPERATORS))
STORES = frozenset([setattr, delattr, ops.write_state, ops.delete_state])
_WRITE_FIRST = IN_PLACE_OPERATORS | STORES | {operator.setitem, operator.delitem, next, ops.refill}
_LAZY_ITERATORS = frozenset([iter, zip, enumerate, reversed, map, filter])

_PURE_FUNCTIONS = [
    *_named(builtins, "abs all any bool callable chr complex dict divmod enumerate float format frozenset"),
    *_named(builtins, "getattr hasattr id int isinstance issubclass iter len list max min ord pow range repr"),
    *_named(builtins, "reversed round set slice sorted str sum tuple type zip"),
    *_named(ops, "choose pick given_or closure imported text sequence sorting_order"),
    *_named(ops, "read_state has_state present rebuild array_view"),
    *_named(torch, "Size device finfo iinfo is_tensor is_storage typename Tensor LongTensor FloatTensor"),
    *_named(torch, "is_grad_enabled is_autocast_enabled is_inference_mode_enabled get_autocast_dtype"),
    *_named(torch, "get_default_dtype get_default_device sym_int sym_float sym_max sym_min sym_not sym_ite"),
    *_named(nn.utils.rnn, "pad_sequence pack_padded_sequence pad_packed_sequence pack_sequence"),
    root.root_module,
    root.root_model,
    checks.type_name,
]
_ORDERED_FUNCTIONS = [
    *_named(checks, "fail check check_not throw check_length check_index check_key handler_for"),
    *_named(checks, "guard guard_argument guard_distinct"),
    *operators.ASSERTIONS,
    print,
]
_AMBIENT_FUNCTIONS = [
    modes.enter_mode,
    modes.exit_mode,
    operators.enter_autocast,
    operators.exit_autocast,
    operators.set_grad_enabled,
]
_FUNCTIONS: dict[Any, Effect] = {
    **dict.fromkeys(_PURE_FUNCTIONS, PURE),
    **dict.fromkeys(_ORDERED_FUNCTIONS, ORDERED),
    **dict.fromkeys(_AMBIENT_FUNCTIONS, AMBIENT),
}

_WRITING_METHODS = frozenset(
    "append appendleft extend extendleft insert pop popleft popitem remove discard clear update setdefault reverse "
    "rotate move_to_end __setitem__ __delitem__ __setattr__ __delattr__ __next__".split()
    + [f"__{name}__" for name in _IN_PLACE_OPERATORS.split() + ["idiv"]]
)
AMBIGUOUS_METHODS = frozenset(["sort", "add", "put", "resize"])
"""Pure on a tensor, but a write on a list, a set or an array."""

_CALLING_BACK = frozenset(
    "backward register_hook register_post_accumulate_grad_hook module_load apply_ map_ map2_ "
    "triplet_margin_with_distance_loss".split()
)
_RANDOM = frozenset(
    "dropout1d dropout2d dropout3d gumbel_softmax multi_head_attention_forward lobpcg fractional_max_pool2d "
    "fractional_max_pool3d fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices".split()
)
_RUNNING_STATISTICS = ("running_mean", "running_var")
_HIDDEN_WRITES = {  # the switch, and the arguments that are written while it is on; no schema says so
    "batch_norm": ("training", _RUNNING_STATISTICS),
    "native_batch_norm": ("training", _RUNNING_STATISTICS),
    "cudnn_batch_norm": ("training", _RUNNING_STATISTICS),
    "miopen_batch_norm": ("training", _RUNNING_STATISTICS),
    "_batch_norm_impl_index": ("training", _RUNNING_STATISTICS),
    "batch_norm_update_stats": ("input", _RUNNING_STATISTICS),
    "batch_norm_gather_stats": ("input", _RUNNING_STATISTICS),
    "batch_norm_gather_stats_with_counts": ("input", _RUNNING_STATISTICS),
    "instance_norm": ("use_input_stats", _RUNNING_STATISTICS),
    "embedding": ("max_norm", ("weight",)),
    "embedding_bag": ("max_norm", ("weight",)),
}
_NAMESPACES = {"profiler": AMBIENT, "debugprims": UNKNOWN}
_NUMPY_HOMES = ("numpy", "numpy.linalg", "numpy.fft")
_NUMPY_WITH_EFFECTS = tuple(  # how their names start
    "copyto put place fill_diagonal save load from genfrom set apply vectorize piecewise nan_to_num info".split()
)

_marked_pure: set[Any] = set()


def mark_pure(target: T) -> T:
    """Declare that calls of a function, or of the modules of a class, do nothing but give a result.

    Passes may then remove and reorder them. Returns its argument, so it works as a decorator.
    """
    if not callable(target):
        raise TypeError(f"mark_pure takes a function or a class, not {type(target).__name__}")
    _marked_pure.add(target)
    return target


def is_marked_pure(target: Any) -> bool:
    return is_hashable(target) and target in _marked_pure


def _writing(*arguments: Any) -> Effect:
    return Effect(writes=nodes_in(*arguments))


def accesses_state(node: fx.Node) -> bool:
    """Whether the node reads or writes an attribute that the model assigns to."""
    return calls(node, ops.read_state, ops.write_state, ops.has_state, ops.delete_state)


def of_function(node: fx.Node) -> Effect:
    """For a `call_function` node. What no rule covers is unknown."""
    target: Any = node.target
    if not is_hashable(target):
        return UNKNOWN
    if target in _marked_pure:
        return PURE
    if target in _WRITE_FIRST:
        return _writing(node.args[:1])
    if target in _FUNCTIONS:
        consumed = [used for used in node.all_input_nodes if used.op == "call_function" and _is_lazy(used)]
        return UNKNOWN if node.kwargs.get("key") is not None else _FUNCTIONS[target] | _writing(consumed)
    if registered := operators.as_operator(target):
        return _of_operator(node, registered)
    if operators.is_declared_effectful(target):
        return UNKNOWN
    if name := operators.tensor_function_name(target):
        return _of_tensor_operation(node, name, target)
    home, name = getattr(target, "__module__", None) or "", getattr(target, "__name__", "")
    if home == "math" or (home == "_operator" and name != "call") or _is_named_tuple(target):
        return PURE
    if _is_numpy(target, name):
        return _of_numpy(node, name)
    changes_settings = home.partition(".")[0] == "torch" and name.lstrip("_").startswith(("set_", "use_"))
    return UNKNOWN | AMBIENT if changes_settings else UNKNOWN


def _is_lazy(node: fx.Node) -> bool:
    return isinstance(node.target, (type, types.BuiltinFunctionType)) and node.target in _LAZY_ITERATORS


def _is_named_tuple(target: Any) -> bool:
    return isinstance(target, type) and issubclass(target, tuple) and "_fields" in vars(target)


def _is_numpy(target: Any, name: str) -> bool:
    """Not by `getattr`: NumPy warns when it is asked for a name such as `bytes`."""
    return any(home in sys.modules and vars(sys.modules[home]).get(name) is target for home in _NUMPY_HOMES)


def _of_numpy(node: fx.Node, name: str) -> Effect:
    if name.startswith(_NUMPY_WITH_EFFECTS):
        return UNKNOWN
    inputs = getattr(node.target, "nin", len(node.args))  # a ufunc takes its outputs after its inputs
    return _writing(node.args[inputs:], schemas.bind(node, schemas.parameters_of(node.target)).get("out"))


def of_method(node: fx.Node) -> Effect:
    """For a receiver that is a tensor, or a built-in container."""
    name = str(node.target)
    if name in _WRITING_METHODS:
        return _writing(node.args[0])
    if name in ("__call__", "__enter__", "__exit__") or not hasattr(torch.Tensor, name):
        return UNKNOWN
    return _of_tensor_operation(node, name, getattr(torch.Tensor, name))


def _of_operator(node: fx.Node, registered: Any) -> Effect:
    namespace, name = operators.qualified_name(registered)
    if namespace in _NAMESPACES:
        return _NAMESPACES[namespace]
    overloads = operators.overloads(registered)
    if "c10d" in namespace or any(map(operators.is_declared_effectful, [registered, *overloads])):
        return UNKNOWN
    return _by_schemas(node, name, overloads, None)


def _of_tensor_operation(node: fx.Node, name: str, function: Any) -> Effect:
    if name in _CALLING_BACK:
        return UNKNOWN
    if name in _WRITING_METHODS:
        return _writing(node.args[0])
    effect = _by_schemas(node, name, schemas.tensor_overloads(name), function)
    if name.endswith("_") and not name.endswith("__"):
        effect |= _writing(first_argument(node))
    return effect


def _by_schemas(node: fx.Node, name: str, overloads: list[Any], function: Any) -> Effect:
    facts = schemas.facts_of(tuple(overloads))
    python = schemas.parameters_of(function) if isinstance(function, types.FunctionType) else {}
    spellings = [python] if python else facts.spellings
    effect = _writing(node.kwargs.get("out")) | (ORDERED if facts.void else PURE)
    if not (python or facts.written or facts.random or name in _HIDDEN_WRITES or name in _RANDOM):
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
        switch, written = _HIDDEN_WRITES.get(name, ("", ()))
        if given.get(switch):
            effect |= _writing([given.get(each) for each in written])
        if (facts.random or name in _RANDOM) and _draws(name, given):
            effect |= ORDERED
    return effect


def _draws(name: str, given: dict[str, Any]) -> bool:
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


def of_layer(layer: nn.Module, inputs: Iterable[Any]) -> Effect:
    """`training` is ignored: `train()` may be called after the pass, and the graph has to hold then too."""
    effect = PURE
    for part in layer.modules():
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
        if settings.get("inplace"):
            effect |= _writing(list(inputs))
        if settings.get("track_running_stats") or settings.get("max_norm") is not None:
            effect |= Effect(own_state=True)
        rate = settings.get("p") if "Dropout" in type(part).__name__ else settings.get("dropout")
        if rate or isinstance(part, (*_DRAWING_LAYERS, nn.SyncBatchNorm)):
            effect |= ORDERED
    return effect


def treats_as_container(user: fx.Node) -> bool:
    """Whether this use of a value shows that it is neither a tensor nor a number."""
    if user.target is checks.guard_argument:
        return user.kwargs.get("type", "Tensor") not in ("Tensor", "int", "float", "bool")
    return user.op == "call_method" and not hasattr(torch.Tensor, str(user.target))
