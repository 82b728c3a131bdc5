"""The operators that sort, search or count."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from astfx.lowering.onnx.decompositions.common import Table, positions, promoted, with_an_axis
from astfx.lowering.onnx.sizes import Size
from astfx.torch_private import translation
from astfx.value import Value

aten = torch.ops.aten


def _kthvalue(tensor: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    found = (each.select(dim, k - 1) for each in tensor.sort(dim))
    return tuple((each.unsqueeze(dim) if keepdim else each).clone() for each in found)


def _median(tensor: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = tensor.kthvalue((tensor.shape[dim] + 1) // 2, dim, keepdim)
    return values.masked_fill(
        tensor.isnan().any(dim, keepdim), math.nan
    ) if values.is_floating_point() else values, indices


def _picked(tensor: Tensor, indices: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The values at these indices, of which there is one along the axis, and the indices."""
    values = tensor.gather(dim, indices)
    return (values, indices) if keepdim else (values.select(dim, 0), indices.select(dim, 0))


def _order_with_nans_last(tensor: Tensor, dim: int) -> Tensor:
    """Runtimes put NaN anywhere. The second sort is stable, so it only moves them behind the infinities."""
    is_nan = tensor.isnan()
    order = tensor.masked_fill(is_nan, 0).argsort(dim)
    return order.gather(dim, is_nan.gather(dim, order).argsort(dim))


def _nanmedian(tensor: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    rank = ((~tensor.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    return _picked(tensor, _order_with_nans_last(tensor, dim).gather(dim, rank), dim, keepdim)


def _mode(tensor: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The end of the first of the longest runs in sorted order."""
    values, order = tensor.sort(dim)
    places = positions(tensor, dim)
    starts = (places * (values != values.roll(1, dim))).cummax(dim).values
    return _picked(tensor, order.gather(dim, (places - starts).argmax(dim, keepdim=True)), dim, keepdim)


def _quantile(
    skips_nans: bool,
    tensor: Tensor,
    q: Value,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    q = q if isinstance(q, Tensor) else torch.scalar_tensor(q, dtype=tensor.dtype, device=tensor.device)
    translation.need_true(((q >= 0) & (q <= 1)).all(), "quantile() q values must be in the range [0, 1]")
    is_flat = dim is None or not tensor.dim()
    rows = tensor.reshape(-1) if is_flat else tensor.movedim(dim or 0, -1)
    rows = rows.gather(-1, _order_with_nans_last(rows, -1))
    last = ((~rows.isnan()).sum(-1, keepdim=True) - 1).clamp(min=0)
    ranks = q.reshape(-1) * last
    if not skips_nans:
        ranks = ranks.masked_fill(rows.isnan().any(-1, keepdim=True), rows.shape[-1] - 1)
    below, above = rows.gather(-1, ranks.floor().long()), rows.gather(-1, ranks.ceil().long())
    if interpolation in ("linear", "midpoint"):
        found = below.lerp(above, ranks.frac()) if interpolation == "linear" else below.lerp(above, 0.5)
    else:
        found = {"lower": below, "higher": above, "nearest": rows.gather(-1, ranks.round().long())}[interpolation]
    kept = [1 if is_flat or axis == (dim or 0) % tensor.dim() else size for axis, size in enumerate(tensor.shape)]
    return found.movedim(-1, 0).reshape((*q.shape, *(kept if keepdim else rows.shape[:-1])))


def _multinomial(weights: Tensor, count: Size, replacement: bool = False, **_: Value) -> Value:
    """The translation always draws with replacement, and from one row it gives one draw without its axis."""
    if weights.dim() == 1:
        return weights.unsqueeze(0).multinomial(count, replacement).select(0, 0)
    if replacement or (isinstance(count, int) and count == 1):
        return NotImplemented
    return (weights.float() / -torch.rand_like(weights, dtype=torch.float32).log()).topk(count).indices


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


def _unique_consecutive(
    tensor: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    rows = tensor.reshape(-1) if dim is None else tensor.movedim(dim, 0)
    differs = (rows != rows.roll(1, 0)).unsqueeze(-1).any(list(range(1, rows.dim() + 1)))
    is_first = differs | (positions(differs, 0) == 0)
    starts, inverse = is_first.nonzero().view(-1), is_first.cumsum(0) - 1
    values = rows.index_select(0, starts)
    counts = torch.zeros_like(starts).scatter_add(0, inverse, torch.ones_like(inverse))
    return (values, inverse.view(tensor.shape), counts) if dim is None else (values.movedim(0, dim), inverse, counts)


def _bincount(tensor: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Value:
    if weights is None:
        return NotImplemented
    weights = weights if weights.dtype == torch.float32 else weights.double()
    return weights.new_zeros(aten.bincount(tensor, None, minlength).shape).scatter_add(0, tensor.long(), weights)


def _histogram(tensor: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The translation needs the range, and compares each element with each edge."""
    flat = tensor.reshape(-1) if tensor.is_floating_point() else tensor.reshape(-1).double()
    low, high = (flat.amin(), flat.amax()) if min == max else (flat.new_full((), min), flat.new_full((), max))
    margin = (low == high).to(flat.dtype)
    low, high = low - margin, high + margin
    is_inside = (flat >= low) & (flat <= high)
    chosen = ((flat - low) * bins / (high - low)).where(is_inside, 0).long().clamp(max=bins - 1)
    return chosen.new_zeros(bins).scatter_add(0, chosen, is_inside.long()).to(tensor.dtype)


TABLE: Table = {
    **with_an_axis(aten.kthvalue.default, _kthvalue),
    **with_an_axis(aten.median.dim, _median),
    **with_an_axis(aten.mode.default, _mode),
    **with_an_axis(aten.nanmedian.dim, _nanmedian),
    **with_an_axis(aten.topk.default),
    **dict.fromkeys(["aten::quantile", "aten::quantile.scalar"], functools.partial(_quantile, False)),
    **dict.fromkeys(["aten::nanquantile", "aten::nanquantile.scalar"], functools.partial(_quantile, True)),
    "aten::bincount": _bincount,
    "aten::bucketize.Tensor": lambda values, bounds, **options: _searchsorted(bounds, values, **options),
    "aten::histc": _histogram,
    "aten::isin.Tensor_Tensor": _isin,
    "aten::median": lambda tensor: _median(tensor.reshape(-1), 0)[0],
    "aten::multinomial": _multinomial,
    "aten::nanmedian": lambda tensor: _nanmedian(tensor.reshape(-1), 0)[0],
    "aten::searchsorted.Scalar": lambda bounds, value, **options: _searchsorted(
        bounds, promoted(bounds, value)[1], **options
    ),
    "aten::searchsorted.Tensor": _searchsorted,
    "aten::sort.stable": lambda tensor, stable, dim=-1, descending=False: tensor.sort(dim, descending),  # as TopK is
    "aten::unique_consecutive": _unique_consecutive,
}
