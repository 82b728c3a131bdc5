"""Pooling, resizing, attention, normalization and losses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from astfx.lowering.onnx.decompositions.common import Table, positions, torchs
from astfx.lowering.onnx.sizes import Size
from astfx.lowering.refusing import Refusal
from astfx.torch_private import translation
from astfx.value import Value

aten = torch.ops.aten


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


def _adaptive_maximum(tensor: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Along each axis, a window is filled up to the longest one's length with its last element."""
    plane = tensor.shape[-len(counts) :]
    indices = torch.arange(math.prod(plane), device=tensor.device).view(plane).expand(tensor.shape)
    for axis in range(-1, -len(counts) - 1, -1):  # in this order the first of equal elements wins, as in torch
        size, count = tensor.shape[axis], counts[axis]
        bins = torch.arange(count, device=tensor.device).unsqueeze(1)
        steps = torch.arange((size + count - 1) // count + 1, device=tensor.device)
        windows = torch.minimum(bins * size // count + steps, ((bins + 1) * size - 1) // count)
        index = [None] * (tensor.dim() + axis) + [windows]
        tensor, best = aten.index(tensor, index).max(axis)
        indices = aten.index(indices, index).gather(axis, best.unsqueeze(axis)).select(axis, 0)
    return tensor, indices


def _average_pool(
    op: Callable[..., Tensor],
    axes: int,
    tensor: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """The translation ignores the divisor. With enough zeros around the input each window is whole."""
    if divisor_override is None:
        return NotImplemented
    kernel, stride, padding = (list(each) * (axes // len(each)) for each in (kernel, stride or kernel, padding))
    widths = [width for pad, step in zip(padding[::-1], stride[::-1]) for width in (pad, pad + ceil_mode * (step - 1))]
    result = op(aten.constant_pad_nd(tensor, widths), kernel, stride) * (math.prod(kernel) / divisor_override)
    if ceil_mode:  # torch drops a window that starts in the padding
        for axis in range(-axes, 0):
            result = aten.slice(result, axis, 0, (tensor.shape[axis] + padding[axis] - 1) // stride[axis] + 1)
    return result


def _conv3d(tensor: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Value) -> Value:
    """Where there is no bias, the translation makes up one of the wrong shape."""
    if bias is not None or tensor.is_complex():
        return NotImplemented
    return aten.conv3d.default(tensor, weight, weight.new_zeros(weight.shape[0]), *options)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5."""
    near, far = (1.5 * distance - 2.5) * distance.square() + 1, -0.5 * (distance - 1) * (distance - 2).square()
    return torch.where(distance < 1, near, far.where(distance < 2, 0))


def _antialiased(
    kernel: Callable[[Tensor], Tensor], tensor: Tensor, counts: Sequence[Size], align_corners: bool, *factors: Value
) -> Value:
    """The translation ignores the factors and aligns the corners in another way. Each axis is a product."""
    if not align_corners and not any(factors):
        return NotImplemented
    if not tensor.is_floating_point():
        raise Refusal("antialiased resizing of integers by a factor", "convert the image to floats, or give its size")
    for count, factor in zip(counts, (*factors, None, None)):  # each pass takes the first axis left, and puts it last
        tensor = tensor.transpose(-2, -1)
        old, new = (torch.scalar_tensor(size, dtype=torch.float32) for size in (tensor.shape[-1], count))
        scale = ((old - 1) / (new - 1)).where(new > 1, 0) if align_corners else 1 / factor if factor else old / new
        scale = torch.where(old == new, 1.0, scale)
        sources, centers = (torch.arange(size, device=tensor.device) + 0.5 for size in (tensor.shape[-1], count))
        weights = kernel((sources.unsqueeze(1) - centers * scale).abs() / scale.clamp(min=1))
        totals = weights.sum(0)
        tensor = tensor @ (weights / totals.where(totals != 0, 1)).to(tensor.dtype)
    return tensor


def _has_factors(tensor: Tensor, counts: Sequence[Size], align_corners: bool, *factors: float | None) -> bool:
    """The translations ignore them."""
    return not align_corners and any(factors)


def _updates_statistics(
    tensor: Tensor, weight: Value, bias: Value, mean: Value, variance: Value, training: bool, *rest: Value
) -> bool:
    """The translations would leave them as they are, and that of batch norm would normalize with them."""
    return training and mean is not None


def _is_soft(scores: Tensor, target: Tensor, weight: Value = None, *options: Value) -> bool:
    """The translation of cross entropy takes only a batch of classes, and ignores the smoothing."""
    return scores.dim() == 1 or target.is_floating_point() or any(options[2:])


def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's fake kernel fixes the sizes, and is slow."""
    partial = (a @ weight.transpose(0, 1).flatten(1)).view(*a.shape[:-1], weight.shape[0], weight.shape[2])
    result = (partial * b.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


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


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The translation makes up the second result, which is the logarithm of each row's sum."""
    translation.need(query.shape[0] == key.shape[0])  # this kernel does not broadcast
    result = _attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True)
    scores = query @ key.repeat_interleave(query.shape[-3] // key.shape[-3], -3).transpose(-2, -1)
    scores = scores * (1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale)  # type: ignore[attr-defined]
    scores = scores.where(positions(scores, -1) <= positions(scores, -2), -math.inf) if is_causal else scores
    return result, (scores if attn_mask is None else scores + attn_mask).float().logsumexp(-1)


TABLE: Table = {
    **torchs(aten.cross_entropy_loss.default, _is_soft),
    **torchs(aten.instance_norm.default, _updates_statistics),
    **torchs(aten.mse_loss.default),
    **torchs(aten.native_batch_norm.default, _updates_statistics),
    **torchs(aten.upsample_bicubic2d.default, _has_factors),
    **torchs(aten.upsample_bilinear2d.default, _has_factors),
    **torchs(aten.upsample_linear1d.default, _has_factors),
    **torchs(aten.upsample_trilinear3d.default, _has_factors),
    **dict.fromkeys(["aten::_adaptive_avg_pool2d", "aten::_adaptive_avg_pool3d"], _adaptive_average),
    **dict.fromkeys(["aten::adaptive_avg_pool2d", "aten::adaptive_avg_pool3d"], _global_average),
    **dict.fromkeys(["aten::adaptive_max_pool2d", "aten::adaptive_max_pool3d"], _adaptive_maximum),
    "aten::_grouped_mm": _grouped_product,
    "aten::_native_batch_norm_legit": aten.native_batch_norm.default,
    "aten::_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
    "aten::_upsample_bicubic2d_aa": functools.partial(_antialiased, _cubic),
    "aten::_upsample_bilinear2d_aa": functools.partial(_antialiased, _triangle),
    "aten::avg_pool2d": functools.partial(_average_pool, aten.avg_pool2d.default, 2),
    "aten::avg_pool3d": functools.partial(_average_pool, aten.avg_pool3d.default, 3),
    "aten::bilinear": _bilinear,
    "aten::conv3d": _conv3d,
    "aten::scaled_dot_product_attention": _attention,
}
