"""The operators that astfx takes apart itself, since torch.onnx's translation would be wrong, slow or missing.

Each function takes the operator's arguments, and may return NotImplemented to leave the call to torch.onnx.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from astfx.lowering.onnx.sizes import Size
from astfx.lowering.refusing import Refusal
from astfx.torch_private import translation
from astfx.value import Value

aten = torch.ops.aten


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


def _adaptive_average(tensor: Tensor, counts: Sequence[int]) -> Value:
    """torch's decomposition holds for few sizes. Along one axis, any such pooling is a product with a matrix."""
    if all(isinstance(size, int) for size in (*tensor.shape[-len(counts) :], *counts)) and len(counts) == 2:
        return NotImplemented
    for count in counts:  # each pass takes the first axis that is left, and puts it last
        tensor = tensor.movedim(-len(counts), -1)
        size = tensor.shape[-1]
        bins, positions = (
            torch.arange(count, device=tensor.device),
            torch.arange(size, device=tensor.device).unsqueeze(1),
        )
        is_inside = torch.gt((positions + 1) * count, bins * size) & torch.lt(positions * count, (bins + 1) * size)
        is_inside = is_inside.to(tensor.dtype)
        tensor = tensor @ (is_inside / is_inside.sum(0))
    return tensor


def _global_average(tensor: Tensor, counts: Sequence[Size]) -> Value:
    """torch's own takes this mean too, but then changes its strides in place."""
    is_global = all(isinstance(count, int) and count == 1 for count in counts)
    return tensor.mean(list(range(-len(counts), 0)), keepdim=True) if is_global else NotImplemented


def _any(tensor: Tensor, dim: int | list[int] | None = None, keepdim: bool = False) -> Value:
    """The translation takes a maximum, which for no elements comes out as true."""
    if not tensor.dim() or (dim is not None and not isinstance(dim, int) and not dim):
        return NotImplemented
    found = tensor.bool().sum(list(range(tensor.dim())) if dim is None else dim, keepdim) > 0
    return found.to(torch.uint8) if tensor.dtype == torch.uint8 else found


def _are_bools(*operands: Value) -> bool:
    return all(isinstance(each, bool) or getattr(each, "dtype", None) == torch.bool for each in operands)


def _where(test: Tensor, a: Tensor, b: Tensor) -> Value:
    """onnxruntime has no kernel for bools."""
    return (test & a) | (~test & b) if _are_bools(a, b) else NotImplemented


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


def _grouped_product(
    rows: Tensor, matrices: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: None = None
) -> Value:
    """The rows up to each offset go with one matrix. torch's fake kernel takes only 16-bit floats."""
    if offs is None or rows.dim() != 2 or matrices.dim() != 3 or bias is not None or out_dtype is not None:
        return NotImplemented
    ends = [offs[group].item() for group in range(matrices.shape[0])]
    parts = [
        aten.slice(rows, 0, start, end) @ matrix for start, end, matrix in zip([0, *ends], ends, matrices.unbind())
    ]
    result = torch.cat([*parts, rows.new_zeros(aten.slice(rows, 0, ends[-1]).shape[0], matrices.shape[2])])
    return result.view(rows.shape[0], matrices.shape[2])


def _median(tensor: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = tensor.kthvalue((tensor.shape[dim] + 1) // 2, dim, keepdim)
    return values.masked_fill(
        tensor.isnan().any(dim, keepdim), math.nan
    ) if values.is_floating_point() else values, indices


def _over_all_axes(op: Callable[..., Tensor], tensor: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Value:
    """The translation needs the axes spelled out."""
    if not tensor.dim():
        return tensor.clone()
    return NotImplemented if dim else op(tensor, list(range(tensor.dim())), keepdim)


def _kthvalue(tensor: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    found = (each.select(dim, k - 1) for each in tensor.sort(dim))
    return tuple((each.unsqueeze(dim) if keepdim else each).clone() for each in found)


def _masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    tensor, mask = torch.broadcast_tensors(tensor, mask)
    return tensor.reshape(-1).index_select(0, mask.reshape(-1).nonzero().view(-1))


def _equal(a: Tensor, b: Tensor) -> Value:
    if a.dim() != b.dim():
        return False
    count = torch.sym_min(a.numel(), b.numel())
    same = (a.reshape(-1).narrow(0, 0, count) == b.reshape(-1).narrow(0, 0, count)).all()
    for one, other in zip(a.shape, b.shape):
        same = same & torch.scalar_tensor(one == other, dtype=torch.bool)
    return same.item()


def _isin(elements: Tensor, tests: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """torch chooses by the sizes between this and a search, which has no translation."""
    found = (elements.unsqueeze(-1) == tests.reshape(-1)).any(-1)
    return ~found if invert else found


def _searchsorted(
    bounds: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """The position in a sorted row is the count of what comes before, in whatever order."""
    rows, values = bounds.unsqueeze(-2) if bounds.dim() > 1 else bounds, values.unsqueeze(-1)
    is_after = rows > values if right or side == "right" else rows >= values
    return (~is_after).sum(-1).to(torch.int32 if out_int32 else torch.int64)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The translation copies the keys twice, and in a row that is all masked it gives the mean where torch gives 0."""
    query = query * (1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale)  # type: ignore[attr-defined]
    shape = query.shape
    is_grouped = enable_gqa and bool(shape[-3] != key.shape[-3])
    if is_grouped:  # the queries of a group become further rows, so the keys need not be repeated
        query = query.clone(memory_format=torch.contiguous_format)
        query = query.view(*shape[:-3], key.shape[-3], shape[-3] // key.shape[-3] * shape[-2], shape[-1])
    scores = query @ key.transpose(-2, -1)
    grouped = scores.shape
    if is_grouped:
        scores = scores.view(*grouped[:-3], *shape[-3:-1], grouped[-1])
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.where(columns <= rows.unsqueeze(1), -math.inf)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask.to(scores)
    weights = scores.softmax(-1)
    if attn_mask is not None:
        is_open = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
        weights = weights.where(is_open.any(-1, keepdim=True), 0.0)
    weights = torch.dropout(weights, dropout_p, True) if dropout_p else weights
    if not is_grouped:
        return weights @ value
    result = weights.view(grouped) @ value
    return result.view(*result.shape[:-3], *shape[-3:-1], result.shape[-1])


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten::copy": _copy,
    "aten::detach": aten.alias.default,
    "aten::reshape": _reshape,
    "aten::_unsafe_view": lambda tensor, shape: tensor.view(shape),
    "aten::split.Tensor": _split,
    "aten::unsafe_split.Tensor": _split,
    "aten::split_with_sizes": _split_with_sizes,
    "aten::unbind.int": lambda tensor, dim=0: [tensor.select(dim, at) for at in range(tensor.shape[dim])],
    "aten::as_strided": _as_strided,
    "aten::scaled_dot_product_attention": _attention,
    "aten::_adaptive_avg_pool2d": _adaptive_average,
    "aten::_adaptive_avg_pool3d": _adaptive_average,
    "aten::_grouped_mm": _grouped_product,
    "aten::adaptive_avg_pool2d": _global_average,
    "aten::adaptive_avg_pool3d": _global_average,
    "aten::allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all().item(),
    "aten::amax": functools.partial(_over_all_axes, aten.amax.default),
    "aten::amin": functools.partial(_over_all_axes, aten.amin.default),
    "aten::any": _any,
    "aten::any.dim": _any,
    "aten::any.dims": _any,
    "aten::equal": _equal,
    "aten::is_nonzero": lambda tensor: (tensor != 0).item(),
    "aten::isin.Tensor_Tensor": _isin,
    "aten::kthvalue": _kthvalue,
    "aten::masked_select": _masked_select,
    "aten::median": lambda tensor: _median(tensor.reshape(-1), 0)[0],
    "aten::median.dim": _median,
    "aten::roll": _roll,
    "aten::searchsorted.Tensor": _searchsorted,
    "aten::sort.stable": lambda tensor, stable, dim=-1, descending=False: tensor.sort(dim, descending),  # as TopK is
    "aten::stack": lambda tensors, dim=0: torch.cat([each.unsqueeze(dim) for each in tensors], dim),
    "aten::where.self": _where,
    "aten::masked_fill.Scalar": lambda tensor, mask, fill: (
        (tensor | mask if fill else tensor & ~mask) if _are_bools(tensor) else NotImplemented
    ),
    "aten::add.Tensor": lambda a, b, alpha=1: a | b if _are_bools(a, b) and alpha == 1 else NotImplemented,
    "aten::relu": lambda tensor: NotImplemented if tensor.is_floating_point() else tensor.clamp(min=0),
    "aten::uniform": lambda tensor, low=0.0, high=1.0, **_: torch.rand_like(tensor) * (high - low) + low,
}
"""By the operator's name."""
