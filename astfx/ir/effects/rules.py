"""What one call of a function, method or layer does besides giving a result."""

from __future__ import annotations

import builtins
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx, nn

from astfx.ir import checks, modes, ops, root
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
        flags = (mine or theirs for mine, theirs in zip(self[1:], other[1:]))
        return Effect(tuple(dict.fromkeys(self.writes + other.writes)), *flags)  # type: ignore[arg-type]


PURE, ORDERED, UNKNOWN = Effect(), Effect(ordered=True), Effect(ordered=True, unknown=True)
AMBIENT = Effect(ordered=True, ambient=True)


def _named(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split() if hasattr(module, name)]


_IN_PLACE_OPERATORS = "iadd isub imul itruediv ifloordiv imod ipow imatmul ilshift irshift iand ior ixor iconcat"
IN_PLACE_OPERATORS = frozenset(_named(operator, _IN_PLACE_OPERATORS))
STORES = frozenset([setattr, delattr, ops.write_state, ops.delete_state])
_WRITE_FIRST = IN_PLACE_OPERATORS | STORES | {operator.setitem, operator.delitem, next, ops.refill}
_LAZY_ITERATORS = frozenset([iter, zip, enumerate, reversed, map, filter])

_FUNCTIONS: dict[Any, Effect] = {
    **dict.fromkeys(
        [
            *_named(builtins, "abs all any bool callable chr complex dict divmod enumerate float format frozenset"),
            *_named(builtins, "getattr hasattr id int isinstance issubclass iter len list max min ord pow range repr"),
            *_named(builtins, "reversed round set slice sorted str sum tuple type zip"),
            *_named(ops, "closure sorting_order choose given_or imported text sequence read_state has_state rebuild"),
            ops.present,
            *_named(torch, "Size device finfo iinfo is_tensor is_storage typename Tensor LongTensor FloatTensor"),
            *_named(torch, "is_grad_enabled is_autocast_enabled is_inference_mode_enabled get_autocast_dtype"),
            *_named(torch, "get_default_dtype get_default_device sym_int sym_float sym_max sym_min sym_not sym_ite"),
            *_named(nn.utils.rnn, "pad_sequence pack_padded_sequence pad_packed_sequence pack_sequence"),
            ops.pick,
            root.root_module,
            root.root_model,
            checks.type_name,
        ],
        PURE,
    ),
    **dict.fromkeys(
        [
            *_named(checks, "fail check check_not throw check_length check_index check_key guard guard_argument"),
            *operators.ASSERTIONS,
            checks.guard_distinct,
            checks.handler_for,
            print,
        ],
        ORDERED,
    ),
    operators.set_grad_enabled: AMBIENT,
    **dict.fromkeys([modes.enter_mode, modes.exit_mode, operators.enter_autocast, operators.exit_autocast], AMBIENT),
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
_NUMPY_WITH_EFFECTS = tuple(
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
    return type(target).__hash__ is not None and target in _marked_pure


def nodes_in(*arguments: Any) -> tuple[fx.Node, ...]:
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)  # type: ignore[arg-type]
    return tuple(found)


def _writing(*arguments: Any) -> Effect:
    return Effect(writes=nodes_in(*arguments))


def accesses_state(node: fx.Node) -> bool:
    return any(node.target is each for each in (ops.read_state, ops.write_state, ops.has_state, ops.delete_state))


def first_argument(node: fx.Node) -> Any:
    return node.args[0] if node.args else next(iter(node.kwargs.values()), None)


def of_function(node: fx.Node) -> Effect:
    target: Any = node.target
    if type(target).__hash__ is None:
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
        return of_tensor_operation(node, name, target)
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
    return any(getattr(sys.modules.get(home), name, None) is target for home in ("numpy", "numpy.linalg", "numpy.fft"))


def _of_numpy(node: fx.Node, name: str) -> Effect:
    if name.startswith(_NUMPY_WITH_EFFECTS):
        return UNKNOWN
    inputs = getattr(node.target, "nin", len(node.args))  # a ufunc takes its outputs after its inputs
    return _writing(node.args[inputs:], _bind(node, _parameters(node.target)).get("out"))


def of_method(node: fx.Node) -> Effect:
    """For a receiver that is a tensor, or a built-in container."""
    name = str(node.target)
    if name in _WRITING_METHODS:
        return _writing(node.args[0])
    if name in ("__call__", "__enter__", "__exit__") or not hasattr(torch.Tensor, name):
        return UNKNOWN
    return of_tensor_operation(node, name, getattr(torch.Tensor, name))


def _of_operator(node: fx.Node, registered: Any) -> Effect:
    namespace, name = operators.qualified_name(registered)
    if namespace in _NAMESPACES:
        return _NAMESPACES[namespace]
    overloads = operators.overloads(registered)
    if "c10d" in namespace or any(map(operators.is_declared_effectful, [registered, *overloads])):
        return UNKNOWN
    return _by_schemas(node, name, overloads, None)


def of_tensor_operation(node: fx.Node, name: str, function: Any) -> Effect:
    if name in _CALLING_BACK:
        return UNKNOWN
    if name in _WRITING_METHODS:
        return _writing(node.args[0])
    effect = _by_schemas(node, name, _tensor_overloads(name), function)
    if name.endswith("_") and not name.endswith("__"):
        effect |= _writing(first_argument(node))
    return effect


@functools.cache
def _tensor_overloads(name: str) -> list[Any]:
    """TorchScript registers its list and dict methods under aten as well."""
    return [
        overload for overload in operators.aten_overloads(name) if name != "sort" or operators.schema(overload).returns
    ]


def _by_schemas(node: fx.Node, name: str, overloads: list[Any], function: Any) -> Effect:
    facts = _schema_facts(tuple(overloads))
    python = _parameters(function) if isinstance(function, types.FunctionType) else {}
    spellings = [python] if python else facts.spellings
    effect = _writing(node.kwargs.get("out")) | (ORDERED if facts.void else PURE)
    if not (python or facts.written or facts.random or name in _HIDDEN_WRITES or name in _RANDOM):
        return effect
    for parameters in spellings or [{}]:
        if len(node.args) > len(parameters) and len(spellings) > 1:
            continue
        given = _bind(node, parameters)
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


class _SchemaFacts(NamedTuple):
    spellings: list[dict[str, Any]]  # for each overload, its parameters and their defaults
    written: frozenset[str]
    random: bool
    void: bool


@functools.cache
def _schema_facts(overloads: tuple[Any, ...]) -> _SchemaFacts:
    schemas = [operators.schema(overload) for overload in overloads]
    plain = [schema for schema in schemas if not any(each.is_out for each in schema.arguments)] or schemas
    written = {each.name for schema in schemas for each in schema.arguments if each.is_write}
    return _SchemaFacts(
        [{each.name: each.default_value for each in schema.arguments} for schema in plain],
        frozenset(written),
        any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads),
        bool(schemas) and not any(schema.returns or schema.is_mutable for schema in schemas),
    )


@functools.cache
def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: None if each.default is each.empty else each.default for each in named}


def _bind(node: fx.Node, parameters: dict[str, Any]) -> dict[str, Any]:
    return {**parameters, **dict(zip(parameters, node.args)), **node.kwargs}


def _draws(name: str, given: dict[str, Any]) -> bool:
    """Whether a random operation is not switched off by a literal."""
    switches = ["training", "train", "dropout_p", "dropout", *(["p"] if "dropout" in name else [])]
    return not any(isinstance(given.get(switch), (bool, int, float)) and not given[switch] for switch in switches)


def has_hooks(module: nn.Module) -> bool:
    return modules.has_forward_hooks(module) or modules.has_backward_hooks(module)


_STOCK_LAYERS = ("torch.nn.modules.", "torch.ao.nn.")
_DRAWING_LAYERS = (nn.RReLU, nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)


def is_stock_layer(layer: nn.Module) -> bool:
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
    if user.target is checks.guard_argument:
        return user.kwargs.get("type", "Tensor") not in ("Tensor", "int", "float", "bool")
    return user.op == "call_method" and not hasattr(torch.Tensor, str(user.target))


_ARITHMETIC = frozenset(_named(operator, "add sub mul truediv floordiv mod pow matmul neg eq ne lt le gt ge"))
_FRESH_FUNCTIONS = frozenset([len, int, float, bool, isinstance, operator.not_, operator.is_, operator.is_not])
_FRESH_COMPOSITES = frozenset(
    "linear conv1d conv2d conv3d matmul layer_norm group_norm batch_norm softmax log_softmax max_pool2d square size "
    "dim numel item adaptive_avg_pool2d scaled_dot_product_attention".split()
)
_UNDECLARED_ALIASES = frozenset("dequantize index resize resize_as unsafe_split unsafe_split_with_sizes".split())
_FRESH_LAYERS = frozenset(
    f"torch.nn.modules.{name}" for name in "linear conv batchnorm normalization activation pooling sparse loss".split()
)


def is_arithmetic(target: Any) -> bool:
    return isinstance(target, types.BuiltinFunctionType) and target in _ARITHMETIC


def gives_fresh_result(node: fx.Node) -> bool:
    target = node.target
    if isinstance(target, (type, types.BuiltinFunctionType)) and target in _FRESH_FUNCTIONS:
        return True
    if target is getattr:
        return node.args[1] in ("shape", "dtype", "device", "ndim")
    name = target if isinstance(target, str) else operators.tensor_function_name(target)
    if name is None or "out" in node.kwargs or not hasattr(torch.Tensor, name) and node.op == "call_method":
        return False
    if isinstance(target, types.FunctionType) and _bind(node, _parameters(target)).get("inplace"):
        return False
    return _is_fresh_operation(name)


@functools.cache
def _is_fresh_operation(name: str) -> bool:
    overloads = [
        overload
        for overload in _tensor_overloads(name)
        if not any(each.is_out for each in operators.schema(overload).arguments)
    ]
    aliasing = any(each.alias_info for overload in overloads for each in operators.schema(overload).returns)
    plain = bool(overloads) and not aliasing and not any(map(operators.is_composite, overloads))
    hides_alias = name in _UNDECLARED_ALIASES or name.startswith("_") or "sparse" in name
    return name in _FRESH_COMPOSITES or (plain and not hides_alias)


def layer_gives_fresh_result(layer: nn.Module) -> bool:
    passes_input_on = isinstance(layer, nn.Identity) or vars(layer).get("inplace") or has_hooks(layer)
    return type(layer).__module__ in _FRESH_LAYERS and not passes_input_on


def _tell_stock_passes() -> None:
    """Stock dead code elimination also meets astfx's nodes in plain graphs, such as those of `Transformer`."""
    for home in (checks, modes, ops):
        for function in vars(home).values():
            own = isinstance(function, types.FunctionType) and function.__module__ == home.__name__
            if own and _FUNCTIONS.get(function, UNKNOWN):
                fx.node.has_side_effect(function)


_tell_stock_passes()
