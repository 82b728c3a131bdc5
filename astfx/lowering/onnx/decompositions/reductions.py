"""Sums, norms and distances."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from astfx.lowering.onnx.decompositions.common import Table, positions, torchs, with_an_axis
from astfx.lowering.refusing import Refusal
from astfx.value import Value

aten = torch.ops.aten

_NEVER_BY_PRODUCT = 2  # cdist's compute_mode "donot_use_mm_for_euclid_dist"


def _any(tensor: Tensor, dim: int | list[int] | None = None, keepdim: bool = False) -> Value:
    """The translation takes a maximum, which for no elements comes out as true."""
    if not tensor.dim() or (dim is not None and not isinstance(dim, int) and not dim):
        return NotImplemented
    found = tensor.bool().sum(list(range(tensor.dim())) if dim is None else dim, keepdim) > 0
    return found.to(torch.uint8) if tensor.dtype == torch.uint8 else found


def _over_all_axes(op: Callable[..., Tensor], tensor: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Value:
    """The translation needs the axes spelled out."""
    if not tensor.dim():
        return tensor.clone()
    return NotImplemented if dim else op(tensor, list(range(tensor.dim())), keepdim)


def _equal(a: Tensor, b: Tensor) -> Value:
    if a.dim() != b.dim():
        return False
    count = torch.sym_min(a.numel(), b.numel())
    same = (a.reshape(-1).narrow(0, 0, count) == b.reshape(-1).narrow(0, 0, count)).all()
    for one, other in zip(a.shape, b.shape):
        same = same & torch.scalar_tensor(one == other, dtype=torch.bool)
    return same.item()


def _mean(tensor: Tensor, dim: Value, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    """The translation converts the result and not the input, and it needs the axes spelled out."""
    if dtype is None and (dim or not tensor.dim()):
        return NotImplemented
    return tensor.to(dtype or tensor.dtype).mean(dim or list(range(tensor.dim())), keepdim)


def _softmax(op: Callable[..., Tensor], tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Value:
    """The translation converts the result and not the input."""
    return NotImplemented if dtype is None else op(tensor.to(dtype), dim)


def _product(tensor: Tensor, dim: int, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return tensor.bool().all(dim, keepdim) if dtype == torch.bool else NotImplemented


def _variance(tensor: Tensor, dims: Sequence[int] | None, correction: float | None = 1, **_: Value) -> Tensor:
    """The translation divides by a negative count, and takes the mean of no elements to be 0."""
    dims = list(dims or range(tensor.dim()))
    deviation = tensor - tensor.mean(dims, keepdim=True)
    total = (deviation.abs() if tensor.is_complex() else deviation).square().sum(dims)
    count = torch.scalar_tensor(math.prod(tensor.shape[dim] for dim in dims), dtype=total.dtype)
    return total / (count - (correction or 0)).clamp(min=0)


def _covariance(rows: Tensor, *, correction: int = 1, fweights: Value = None, aweights: Value = None) -> Value:
    """torch's own asks for the values of the sizes."""
    if fweights is not None or aweights is not None or rows.dim() != 2 or not rows.is_floating_point():
        raise Refusal("cov() with weights, or of anything but a matrix of floats", "write it out with a product")
    deviation = rows - rows.mean(1, keepdim=True)
    count: Value = torch.sym_max(rows.shape[1] - correction, 0)
    return (deviation @ deviation.t()).div(count).squeeze()


def _norm(tensor: Tensor, ord: float = 2, dim: Value = None, keepdim: bool = False, **options: Value) -> Value:
    """Without axes the translation ignores `keepdim`."""
    return NotImplemented if dim else aten.linalg_vector_norm(tensor, ord, [*range(tensor.dim())], keepdim, **options)


def _distances(a: Tensor, b: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    """A product needs far less memory than all the differences. In doubles it is as exact as they are in float32."""
    if p != 2 or compute_mode == _NEVER_BY_PRODUCT:
        return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)
    dtype, a, b = a.dtype, a.double(), b.double().transpose(-2, -1)
    lengths = a.square().sum(-1, keepdim=True) + b.square().sum(-2, keepdim=True)
    squares = lengths - 2 * (a @ b)
    return torch.where(squares < 1e-15 * lengths, 0, squares).sqrt().to(dtype)  # equal points are exactly 0 apart


def _pair_distances(points: Tensor, p: float = 2.0) -> Tensor:
    distances = _distances(points, points, p)
    return distances.masked_select(positions(distances, 0) < positions(distances, 1))


TABLE: Table = {
    # With one operand that has no elements, onnxruntime's `Einsum` takes the process down.
    **torchs(aten.einsum.default, lambda equation, tensors, **_: len(tensors) == 1),
    **with_an_axis(aten.prod.dim_int, _product),
    **with_an_axis(aten.linalg_vector_norm.default, _norm),
    **dict.fromkeys(["aten::any", "aten::any.dim", "aten::any.dims"], _any),
    "aten::allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all().item(),
    "aten::amax": functools.partial(_over_all_axes, aten.amax.default),
    "aten::amin": functools.partial(_over_all_axes, aten.amin.default),
    "aten::cdist": _distances,
    "aten::cov": _covariance,
    "aten::equal": _equal,
    "aten::is_nonzero": lambda tensor: (tensor != 0).item(),
    "aten::log_softmax.int": functools.partial(_softmax, torch.log_softmax),
    "aten::mean.dim": _mean,
    "aten::pdist": _pair_distances,
    "aten::softmax.int": functools.partial(_softmax, torch.softmax),
    "prims::var": _variance,
}
