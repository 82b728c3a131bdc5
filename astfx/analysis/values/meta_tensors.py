"""Running one operator or layer on samples, whose tensors are on the meta device and so cost nothing.

Where a size depends on data, a sample has a made-up one. So it tells a value's type, rank and dtype, and nothing about
its sizes. Layers repeat, so results are remembered.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from astfx import structures
from astfx.analysis.execution import run_node
from astfx.analysis.operators import Operator, kernels
from astfx.analysis.operators.kernels import META, NoSample, blank
from astfx.ir import ops
from astfx.quiet import warnings_ignored
from astfx.torch_private import modules, operators

_remembered: dict[Hashable, Any] = {}
_MOST_REMEMBERED = 20_000


def sample_of(value: Any) -> Any:
    """What stands in for a real value. Raises NoSample if nothing can."""
    if isinstance(value, dict):
        raise NoSample
    return structures.map_leaves(value, _sample_of_leaf, {})


def _sample_of_leaf(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested or value.is_quantized or nn.parameter.is_lazy(value):
            raise NoSample
        return blank(value.shape, value.dtype)
    if isinstance(value, np.ndarray):
        return np.broadcast_to(value, value.shape)  # a view that no kernel can write to
    if structures.is_atom(value) or isinstance(value, (torch.Size, type, torch.library.CustomOpDef)):
        return value
    raise NoSample


def run_operator(node: fx.Node, row: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The sample of a function's or method's result. Raises NoSample if there is none."""
    kernel = row.meta
    if node.op == "call_method" and not isinstance(args[0], Tensor):  # then the row is not about this method
        kernel = kernels.as_is if isinstance(args[0], (str, torch.Size, int, float)) else None
    if kernel is None or "out" in kwargs:
        raise NoSample
    kwargs = {name: value for name, value in kwargs.items() if name not in ("generator", "pin_memory")}
    run = functools.partial(kernel, lambda *args, **kwargs: run_node(node, args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = META
    elif not any(isinstance(leaf, Tensor) for leaf in structures.leaves((args, kwargs))):
        if _is_native(node.target) and not row.is_foldable:  # without a device, a factory would allocate, or draw
            kwargs["device"] = META
        elif operators.as_operator(node.target) or node.target is ops.call:
            raise NoSample
        else:
            return _attempt(run, args, kwargs)
    key = (node.target, _signature(args), _signature(kwargs), torch.get_default_dtype())
    return _remember(key, lambda: _tolerantly(run, args, kwargs))


def _is_native(target: object) -> bool:
    return isinstance(target, types.BuiltinFunctionType) and operators.tensor_function_name(target) is not None


def run_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The sample of a torch.nn layer's result. Its hooks do not run."""
    if not all(type(each).__module__.startswith("torch.nn.") for each in layer.modules()):
        raise NoSample

    def compute() -> Any:
        twin = modules.with_tensors(layer, sample_of)
        for each in twin.modules():
            each.training = False
            modules.keep_forward_hooks(each, lambda hook: False)
        given = (*args, *kwargs.values())
        if isinstance(twin, nn.RNNBase) and given and isinstance(given[0], nn.utils.rnn.PackedSequence):
            # It runs unpacked, for the reason that `kernels.recurrent` gives.
            output, hidden = _tolerantly(twin.forward, (given[0].data[:, None],), {})
            return structures.like(given[0], (output[:, 0], *given[0][1:])), hidden
        return _tolerantly(twin.forward, args, kwargs)

    return _remember((_layer_signature(layer), _signature(args), _signature(kwargs)), compute)


def _attempt(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        with warnings_ignored():
            result = function(*args, **kwargs)
    except Exception as error:  # a kernel may reject made-up arguments in any way
        raise NoSample from error
    return sample_of(result)


def _tolerantly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Made-up sizes need not fit each other, and a tensor that serves as a size has no value. So try in turn."""
    for adapted in (_unchanged, _with_numbers, _with_unit_sizes):
        try:
            return _attempt(function, *adapted(args, kwargs))
        except NoSample:
            continue
    return _in_half_precision(function, args, kwargs)


_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _map_tensors(value: Any, convert: Callable[[Tensor], Any]) -> Any:
    return structures.map_leaves(value, lambda leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf)


def _unchanged(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    return args, kwargs


def _with_numbers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    kept = 1 if args and isinstance(args[0], Tensor) and args[0].dim() else 0
    rest, kwargs = _map_tensors((args[kept:], kwargs), lambda x: x if x.dim() else kernels.made_up_data(x).item())
    return (*args[:kept], *rest), kwargs


def _with_unit_sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    return _map_tensors((args, kwargs), lambda x: blank((1,) * x.dim(), x.dtype))


def _in_half_precision(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A meta kernel may take only the dtypes that the GPU's kernel takes, where the CPU's takes float32 too."""

    def recast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
        return _map_tensors(value, lambda x: blank(x.shape, new) if x.dtype is old else x)

    leaves = list(structures.leaves((args, kwargs)))
    floats = {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()}
    if floats != {torch.float32} or any(isinstance(leaf, torch.dtype) for leaf in leaves):
        raise NoSample  # a bfloat16 result might then not stand for a float32 one
    halved = _attempt(function, *recast((args, kwargs), torch.float32, torch.bfloat16))
    return recast(halved, torch.bfloat16, torch.float32)


def _remember(key: Hashable, compute: Callable[[], Any]) -> Any:
    found = _remembered.get(key, _remembered)
    if found is _remembered:
        try:
            found = compute()
        except NoSample:
            found = NoSample
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = found
    if found is NoSample:
        raise NoSample
    return found


def _signature(value: Any) -> object:
    """Equal for the arguments on which a kernel gives the same."""
    cls = type(value)
    if cls is Tensor:
        return value.shape, value.dtype
    if isinstance(value, dict):
        return tuple((key, _signature(item)) for key, item in value.items())
    if isinstance(value, (tuple, list, slice)):
        return cls, *map(_signature, structures.parts(value))
    if cls is np.ndarray:
        return value.shape, value.dtype.str
    if cls.__hash__ is None:
        raise NoSample
    return cls, value


def _layer_signature(layer: nn.Module) -> object:
    settings = {
        name: value for name, value in vars(layer).items() if name not in modules.BOOKKEEPING and name[0] != "_"
    }
    tensors = {**modules.parameters(layer), **modules.buffers(layer)}
    return (
        type(layer),
        repr([(name, value) for name, value in settings.items() if not isinstance(value, Tensor)]),
        *[(name, value.shape, value.dtype) for name, value in tensors.items() if isinstance(value, Tensor)],
        *[_layer_signature(child) for child in modules.children(layer).values() if child is not None],
    )
