"""Running one operation on stand-ins: meta tensors, and the example's sizes.

Where a size depends on data, the stand-in has a made-up one. So a sample tells a value's type, rank and dtype, and
nothing about its sizes.
"""

from __future__ import annotations

import operator
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.inference import kinds
from astfx.ir import checks, ops
from astfx.torch_private import modules, tracing

MADE_UP = 2
_META = torch.device("meta")
_remembered: dict[Hashable, Any] = {}
_MOST_REMEMBERED = 20_000


class Unknown(Exception):
    """No sample can be given."""


def blank(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_META)


def sample_of(value: Any) -> Any:
    """The stand-in for a real value."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            raise Unknown
        return blank(value.shape, value.dtype)
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        items = map(sample_of, value)
        return structures.like(value, items) if isinstance(value, tuple) else list(items)
    if structures.is_atom(value) or isinstance(value, (torch.Size, slice, type, np.ndarray)):
        return value
    raise Unknown


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in structures.leaves(value) if isinstance(leaf, Tensor)]


def _made_up_number(tensor: Tensor) -> Any:
    return True if tensor.dtype is torch.bool else float(MADE_UP) if tensor.is_floating_point() else MADE_UP


def _to_list(tensor: Tensor) -> Any:
    items = _made_up_number(tensor)
    for size in reversed(tensor.shape):
        items = [items] * max(min(size, 64), 1)
    return items


def _nonzero(tensor: Tensor, as_tuple: bool = False) -> Any:
    if as_tuple:
        return tuple(blank(MADE_UP, torch.long) for _ in range(max(tensor.dim(), 1)))
    return blank((MADE_UP, tensor.dim()), torch.long)


def _unique(tensor: Tensor, *, dim: int | None = None, sorted: bool = True, **wanted: bool) -> Any:
    found = [blank(MADE_UP, tensor.dtype) if dim is None else tensor]
    if wanted.get("return_inverse"):
        found.append(blank(tensor.shape if dim is None else MADE_UP, torch.long))
    if wanted.get("return_counts"):
        found.append(blank(MADE_UP, torch.long))
    return tuple(found) if len(found) > 1 else found[0]


def _bincount(tensor: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    return blank(minlength or MADE_UP, torch.long if weights is None else weights.dtype)


def _repeat_interleave(tensor: Tensor, repeats: Any = 1, dim: int | None = None, **_: Any) -> Tensor:
    return tensor.repeat_interleave(1 if isinstance(repeats, Tensor) else repeats, dim)


def _index(owner: Any, key: Any) -> Any:
    def without_data(part: Any) -> tuple[Any, ...]:
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            return (slice(*(None if isinstance(bound, Tensor) else bound for bound in bounds)),)
        if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
            return _nonzero(part, as_tuple=True) if part.dim() else (None,)
        if isinstance(part, list):
            return without_data(
                blank(
                    np.shape(part),
                    torch.bool if part and type(part[0]) is bool else torch.long,
                )
            )
        return (0,) if type(part) is int or (isinstance(part, Tensor) and not part.dim()) else (part,)

    if isinstance(owner, Tensor):
        parts = [each for part in (key if type(key) is tuple else (key,)) for each in without_data(part)]
        return blank([max(size, 1) for size in owner.shape], owner.dtype)[tuple(parts)]
    return owner[without_data(key)[0] if isinstance(key, (slice, Tensor)) else key]


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given = [value.dtype if isinstance(value, Tensor) else value for value in (*args, *kwargs.values())]
    return blank(tensor.shape, next((value for value in given if isinstance(value, torch.dtype)), tensor.dtype))


def _split(tensor: Tensor, sizes: Any = None, dim: int = 0, **named: Any) -> Any:
    sizes = next(iter(named.values())) if named else sizes
    try:
        return tensor.split(sizes, dim)
    except RuntimeError:
        return (tensor,) * (len(sizes) if isinstance(sizes, (list, tuple)) else MADE_UP)


def _type(tensor: Any, dtype: Any = None, **_: Any) -> Any:
    if dtype is None or isinstance(dtype, str):
        raise Unknown
    return blank(tensor.shape, getattr(dtype, "dtype", dtype))


def _pad_packed(sequence: Any, *_: Any, **__: Any) -> Any:
    return blank((MADE_UP, MADE_UP, *sequence.data.shape[1:]), sequence.data.dtype), blank(MADE_UP, torch.long)


def _reads_batch_sizes(name: str, args: tuple[Any, ...]) -> bool:
    """These kernels read a packed sequence's batch sizes unchecked, and crash the process on a meta tensor."""
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return isinstance(args[1], Tensor) and not args[1].is_floating_point()
    return name in ("unpack_sequence", "_pad_packed_sequence")


_BY_NAME: dict[str, Callable[..., Any]] = {
    "item": _made_up_number,
    "tolist": _to_list,
    "numpy": lambda tensor, **_: np.broadcast_to(torch.zeros((), dtype=tensor.dtype).numpy(), tensor.shape),
    "from_numpy": lambda array: blank(array.shape, torch.from_numpy(np.empty(0, array.dtype)).dtype),
    "nonzero": _nonzero,
    "argwhere": _nonzero,
    "where": lambda *args, **kwargs: torch.where(*args, **kwargs) if args[1:] or kwargs else _nonzero(args[0], True),
    "masked_select": lambda tensor, mask: blank(MADE_UP, tensor.dtype),
    "unique": _unique,
    "unique_consecutive": _unique,
    "bincount": _bincount,
    "repeat_interleave": _repeat_interleave,
    "one_hot": lambda tensor, num_classes=-1: blank((*tensor.shape, max(num_classes, 1)), torch.long),
    "nms": lambda *_: blank(MADE_UP, torch.long),
    "equal": lambda *_: True,
    "allclose": lambda *_, **__: True,
    "pad_packed_sequence": _pad_packed,
    "split": _split,
    "type": _type,
    **dict.fromkeys(("to", "cpu", "cuda", "pin_memory"), _to),
}  # fmt: skip
_BY_FUNCTION: dict[Any, Callable[..., Any]] = {
    operator.getitem: _index,
    operator.not_: lambda value: isinstance(value, Tensor) or not value,
    ops.choose: ops.choose,
    ops.text: ops.text,
    ops.sequence: ops.sequence,
    checks.check_index: lambda index, length: 0,
    checks.check_key: lambda key, keys: 0,
    nn.Parameter: lambda data, *_, **__: data,
    torch.autograd.Variable: lambda data, *_, **__: data,
    **{
        convert: lambda value, convert=convert: convert(_made_up_number(value) if isinstance(value, Tensor) else value)
        for convert in (bool, int, float, operator.index)
    },
}
_SAFE_BUILTINS = frozenset(
    {getattr, len, min, max, abs, round, sum, divmod, pow, list, tuple, range, slice, str, isinstance, type}
    | {torch.Size, torch.finfo, torch.iinfo, torch.device}
)
_TORCH_PYTHON = ("torch.nn.functional", "torch.functional", "torch.nn.utils.rnn")


def _is_safe(function: Any) -> bool:
    """Whether calling it on stand-ins can have no effect."""
    home = getattr(function, "__module__", None)
    if isinstance(function, tracing.OPERATOR_CLASSES) or function in _SAFE_BUILTINS or isinstance(function, np.ufunc):
        return True
    if isinstance(function, types.BuiltinFunctionType) and tracing.is_tensor_function(function):
        return True
    return home in _TORCH_PYTHON or home == "math" or (home == "_operator" and "item" not in function.__name__)


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _callable_for(node: fx.Node, args: tuple[Any, ...]) -> Callable[..., Any]:
    target: Any = node.target
    if node.op == "call_method":
        if not isinstance(args[0], Tensor):
            if not isinstance(args[0], (str, torch.Size, int, float)):
                raise Unknown
            return getattr(type(args[0]), target)
        if target == "backward" or "hook" in target:
            raise Unknown
        return _first if is_in_place(target) else _BY_NAME.get(target) or getattr(Tensor, target)
    if target in kinds.IN_PLACE:
        return _first if isinstance(args[0], Tensor) else kinds.IN_PLACE[target]
    if target in _BY_FUNCTION:
        return _BY_FUNCTION[target]
    if isinstance(target, type(torch.FloatTensor)) or target is Tensor:
        return target
    if not _is_safe(target):
        raise Unknown
    name = getattr(target, "__name__", "").partition(".")[0]
    if _reads_batch_sizes(name, args):
        raise Unknown
    if objects.package_of(target) in ("builtins", "_operator", "math", "numpy"):
        return target
    return _first if is_in_place(name) else _BY_NAME.get(name, target)


def _first(first: Any, *_: Any, **__: Any) -> Any:
    return first


def _signature(value: Any) -> Any:
    cls = type(value)
    if cls is Tensor:
        return value.shape, value.dtype
    if isinstance(value, (tuple, list)):
        return cls, *map(_signature, value)
    if isinstance(value, dict):
        return tuple((key, _signature(item)) for key, item in value.items())
    if cls is slice:
        return cls, _signature(value.start), _signature(value.stop), _signature(value.step)
    if cls is np.ndarray:
        return value.shape, value.dtype.str
    return cls, value


def _map(value: Any, convert: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate(value, convert)


def _without_values(value: Any) -> Any:
    is_number = isinstance(value, Tensor) and not value.dim()
    return _made_up_number(value) if is_number else value


def _without_sizes(value: Any) -> Any:
    return blank((1,) * value.dim(), value.dtype) if isinstance(value, Tensor) else value


def _tolerantly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Made-up sizes need not fit each other, and a tensor that serves as a size has no value."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return sample_of(function(*args, **kwargs))
        except Exception:
            pass
        receivers = 1 if args and isinstance(args[0], Tensor) and args[0].dim() else 0
        numbers = (*args[:receivers], *_map(args[receivers:], _without_values))
        attempts = [(numbers, _map(kwargs, _without_values)), _map((args, kwargs), _without_sizes)]
        if getattr(function, "__name__", "") in ("view", "reshape", "expand") and receivers:
            sizes = [size for size in structures.leaves(numbers[1:]) if type(size) is int]
            if sizes:
                return blank([MADE_UP if size < 0 else size for size in sizes], args[0].dtype)
        for other_args, other_kwargs in attempts:
            try:
                return sample_of(function(*other_args, **other_kwargs))
            except Exception:
                continue
        return _in_half_precision(function, args, kwargs)


def _in_half_precision(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A meta kernel may take only the dtypes that the GPU's kernel takes, where the CPU's takes float32 too."""

    def recast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
        return _map(value, lambda x: blank(x.shape, new) if isinstance(x, Tensor) and x.dtype is old else x)

    leaves = list(structures.leaves((args, kwargs)))
    floats = {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()}
    if floats != {torch.float32} or any(isinstance(leaf, torch.dtype) for leaf in leaves):
        raise Unknown  # a bfloat16 result might then not stand for a float32 one
    args, kwargs = recast((args, kwargs), torch.float32, torch.bfloat16)
    try:
        return recast(sample_of(function(*args, **kwargs)), torch.bfloat16, torch.float32)
    except Exception:
        raise Unknown from None


def _remember(key: Hashable, compute: Callable[[], Any]) -> Any:
    found = _remembered.get(key, _remembered)
    if found is _remembered:
        try:
            found = compute()
        except Unknown:
            found = Unknown
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = found
    if found is Unknown:
        raise Unknown
    return found


def run_node(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The sample of a function's or method's result."""
    function = _callable_for(node, args)
    kwargs = {name: value for name, value in kwargs.items() if name not in ("generator", "pin_memory")}
    if "out" in kwargs:
        raise Unknown
    has_tensors = Tensor in map(type, args) or bool(_tensors_in((args, kwargs)))
    is_factory = (
        not has_tensors and isinstance(function, types.BuiltinFunctionType) and tracing.is_tensor_function(function)
    )
    if function is not _to and (
        "device" in kwargs or (is_factory and function.__name__ not in ("promote_types", "can_cast"))
    ):
        kwargs["device"] = _META
    elif not has_tensors and not isinstance(function, type(torch.FloatTensor)):
        if isinstance(function, tracing.OPERATOR_CLASSES):
            raise Unknown
        return function(*args, **kwargs)
    if function is getattr:
        if isinstance(args[0], Tensor) and getattr(*args) is None:
            raise Unknown  # such as `grad`: a stand-in has no history
        return sample_of(function(*args, **kwargs))
    if function is _first:
        return args[0]
    key = (function, _signature(args), _signature(kwargs), torch.get_default_dtype())
    return _remember(key, lambda: _tolerantly(function, args, kwargs))


def _module_signature(module: nn.Module) -> Any:
    own = vars(module)
    settings = {name: value for name, value in own.items() if name not in modules.BOOKKEEPING and name[0] != "_"}
    tensors = {**modules.parameters(module), **modules.buffers(module)}
    return (
        type(module),
        repr([(name, value) for name, value in settings.items() if not isinstance(value, Tensor)]),
        *[(name, value.shape, value.dtype) for name, value in tensors.items() if value is not None],
        *[_module_signature(child) for child in modules.children(module).values() if child is not None],
    )


def run_module(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The sample of a torch.nn layer's result. Its hooks do not run."""
    if not all(type(each).__module__.startswith("torch.nn.") for each in module.modules()):
        raise Unknown

    def compute() -> Any:
        twin = modules.with_tensors(module, sample_of)
        for each in twin.modules():
            each.training = False
            modules.keep_forward_hooks(each, lambda hook: False)
        given = (*args, *kwargs.values())
        if isinstance(twin, nn.RNNBase) and isinstance(given[0], nn.utils.rnn.PackedSequence):
            # Run it unpacked: see `_reads_batch_sizes`.
            output, hidden = _tolerantly(twin.forward, (given[0].data[:, None],), {})
            return structures.like(given[0], (output[:, 0], *given[0][1:])), hidden
        return _tolerantly(twin.forward, args, kwargs)

    return _remember((_module_signature(module), _signature(args), _signature(kwargs)), compute)
