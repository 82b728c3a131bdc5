"""Views, copies and scatters."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from astfx.lowering.onnx.decompositions.common import Table, is_integral, positions, torchs, with_an_axis
from astfx.lowering.onnx.sizes import Size
from astfx.lowering.refusing import Refusal
from astfx.torch_private import translation
from astfx.value import Value

aten = torch.ops.aten

_REDUCTIONS = {"add": "sum", "multiply": "prod"}


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The translation does not broadcast."""
    source = source if isinstance(source, Tensor) else torch.scalar_tensor(source, dtype=target.dtype)
    return source.to(target.dtype).expand(target.shape).clone()


def _reshape(tensor: Tensor, shape: Sequence[Size]) -> Value:
    return tensor.view(shape) if translation.is_contiguous(tensor) else NotImplemented


def _split(tensor: Tensor, size: Size, dim: int = 0) -> list[Tensor]:
    """Each piece is a view of its own, so that a write to it finds its way back."""
    length = tensor.shape[dim]
    count = max(int((length + size - 1) // size), 1)
    return _split_with_sizes(tensor, [*[size] * (count - 1), length - size * (count - 1)], dim)


def _split_with_sizes(tensor: Tensor, sizes: Sequence[Size], dim: int = 0) -> list[Tensor]:
    for test in (sum(sizes) == tensor.shape[dim], *(size >= 0 for size in sizes)):
        translation.need(test)
    return [aten.slice(tensor, dim, sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes))]


def _as_strided(tensor: Tensor, *args: Value, **kwargs: Value) -> Value:
    """The translation counts from the start of the tensor's own elements."""
    if not translation.is_contiguous(tensor):
        raise Refusal("as_strided() on a tensor that is not contiguous", "use unfold(), or call contiguous() first")
    return NotImplemented


def _broadcast(tensors: Sequence[Tensor]) -> list[Tensor]:
    """torch would take two sizes that it cannot compare to be equal. A sum of two rows has the size that they give."""
    shape = []
    for axis in range(-max((each.dim() for each in tensors), default=0), 0):
        rows = [torch.zeros(each.shape[axis]) for each in tensors if each.dim() >= -axis]
        shape.append(functools.reduce(torch.add, rows).shape[0])
    return [each.expand(shape) for each in tensors]


def _roll(tensor: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    """The translation takes only fixed shifts, which must be less than the size."""
    if not dims:
        return tensor.reshape(-1).roll(shifts, 0).view(tensor.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = tensor.shape[dim]
        tensor = tensor.index_select(
            dim, torch.arange(size, device=tensor.device).sub(shift).remainder(torch.sym_max(size, 1))
        )
    return tensor


def _masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    tensor, mask = torch.broadcast_tensors(tensor, mask)
    return tensor.reshape(-1).index_select(0, mask.reshape(-1).nonzero().view(-1))


def _nonzero(tensor: Tensor) -> Value:
    return NotImplemented if tensor.dim() else aten.slice(tensor.view(1).nonzero(), 1, 0, 0)


def _repeat_interleave(repeats: Tensor, *, output_size: Size | None = None) -> Value:
    """The translation does not know `output_size`."""
    return NotImplemented if output_size is None else aten.repeat_interleave.Tensor(repeats).view(output_size)


def _index_put(tensor: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Value:
    """The translation takes a mask only as the one index, and no int32."""
    dtypes = {each.dtype for each in indices if each is not None}
    if dtypes <= {torch.int64} or (dtypes == {torch.bool} and len(indices) == 1):
        return NotImplemented
    spelled: list[Tensor | None] = []
    for each in indices:
        is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
        spelled += [None] if each is None else each.nonzero().unbind(1) if is_mask else [each.long()]
    return aten.index_put(tensor, spelled, values, accumulate)


def _scatter_reduce(
    tensor: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Value:
    """The translation takes the last value for the mean, and starts a maximum from a finite number."""
    if reduce == "mean":
        total = tensor.scatter_reduce(dim, index, source, "sum", include_self=include_self)
        count = torch.full_like(tensor, include_self, dtype=torch.int64)
        count = count.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64)).clamp(min=1)
        return (total // count if is_integral(total) else total / count).to(tensor.dtype)
    if tensor.dtype == torch.bool:  # onnxruntime has no kernel
        return tensor.long().scatter_reduce(dim, index, source.long(), reduce, include_self=include_self).bool()
    if reduce in ("amax", "amin") and not include_self and tensor.is_floating_point():
        emptied = tensor.scatter(dim, index, -math.inf if reduce == "amax" else math.inf)
        return emptied.scatter_reduce(dim, index, source, reduce)
    return NotImplemented


def _scatter_with(tensor: Tensor, dim: int, index: Tensor, source: Value, *, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else tensor.new_full(index.shape, source)
    return tensor.scatter_reduce(dim, index, source, _REDUCTIONS[reduce])


def _index_reduce(tensor: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Value) -> Tensor:
    index = index.long().view(positions(source, dim).shape).expand(source.shape)
    return tensor.scatter_reduce(dim, index, source, reduce, **options)


def _put(tensor: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return tensor.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).view(tensor.shape)


def _diagonal_scatter(tensor: Tensor, source: Tensor, *where: int) -> Tensor:
    result = tensor.clone()
    result.diagonal(*where).copy_(source)
    return result


TABLE: Table = {
    **with_an_axis(aten.index_reduce.default, _index_reduce),
    **with_an_axis(aten.scatter.src),
    **with_an_axis(aten.scatter.value),
    **with_an_axis(aten.scatter_add.default),
    **torchs(aten.pixel_shuffle.default, lambda tensor, factor: is_integral(tensor)),
    **dict.fromkeys(["aten::scatter.reduce", "aten::scatter.value_reduce"], _scatter_with),
    **dict.fromkeys(["aten::split.Tensor", "aten::unsafe_split.Tensor"], _split),
    "aten::_unsafe_index_put": aten.index_put.default,
    "aten::_unsafe_view": lambda tensor, shape: tensor.view(shape),
    "aten::as_strided": _as_strided,
    "aten::broadcast_tensors": _broadcast,
    "aten::copy": _copy,
    "aten::detach": lambda tensor: aten.alias(tensor).requires_grad_(False),
    "aten::diagonal_scatter": _diagonal_scatter,
    "aten::index_put": _index_put,
    "aten::masked_select": _masked_select,
    "aten::nonzero": _nonzero,
    "aten::put": _put,
    "aten::repeat_interleave.Tensor": _repeat_interleave,
    "aten::reshape": _reshape,
    "aten::roll": _roll,
    "aten::scatter_reduce.two": _scatter_reduce,
    "aten::split_with_sizes": _split_with_sizes,
    "aten::stack": lambda tensors, dim=0: torch.cat([each.unsqueeze(dim) for each in tensors], dim),
    "aten::unbind.int": lambda tensor, dim=0: [tensor.select(dim, at) for at in range(tensor.shape[dim])],
}
