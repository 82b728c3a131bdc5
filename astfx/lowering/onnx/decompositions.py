"""The operators that astfx takes apart itself, since torch.onnx's translation would be wrong, slow or missing.

Each function takes the operator's arguments, and may return NotImplemented to leave the call to torch.onnx.
"""

from __future__ import annotations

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
        weights = torch.where(scores.amax(-1, keepdim=True) == -math.inf, 0.0, weights)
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
}
"""By the operator's name."""
