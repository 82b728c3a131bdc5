"""Scans and linear systems, whose number of steps depends on a size. Each function first takes a `Repeat`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from astfx.lowering.onnx.decompositions.common import Table, is_integral, positions
from astfx.torch_private import translation
from astfx.value import Value

Step = Callable[..., Sequence[Tensor]]
Repeat = Callable[[Tensor, Step, Sequence[Tensor]], Sequence[Tensor]]
"""`repeat(count, step, tensors)` does `tensors = step(counter, *tensors)` in a `Loop`. The shapes must not change."""


def _scan(repeat: Repeat, combine: Step, dim: int, *tensors: Tensor) -> Sequence[Tensor]:
    """In each step an element takes in the one that lies twice as far back as in the step before."""
    if not tensors[0].dim():
        return [each.clone() for each in tensors]
    places = positions(tensors[0], dim)

    def step(counter: Tensor, *own: Tensor) -> list[Tensor]:
        sources = places - 2**counter
        earlier = [each.index_select(dim, sources.clamp(min=0).view(-1)) for each in own]
        return [new.where(sources >= 0, old) for new, old in zip(combine(*earlier, *own), own)]

    return repeat(torch.lt(2 ** torch.arange(62), tensors[0].shape[dim]).sum(), step, tensors)


def _extremes(holds: Callable[..., Tensor], repeat: Repeat, tensor: Tensor, dim: int) -> tuple[Tensor, ...]:
    def combine(earlier: Tensor, earlier_index: Tensor, later: Tensor, later_index: Tensor) -> list[Tensor]:
        wins = holds(later, earlier) | later.isnan()
        return [later.where(wins, earlier), later_index.where(wins, earlier_index)]

    indices = positions(tensor, dim).expand(tensor.shape) if tensor.dim() else tensor.new_zeros((), dtype=torch.int64)
    return tuple(_scan(repeat, combine, dim, tensor, indices))


def _cumprod(repeat: Repeat, tensor: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    tensor = tensor.to(dtype or (torch.int64 if is_integral(tensor) else tensor.dtype))
    return _scan(repeat, lambda a, b: [a * b], dim, tensor)[0]


def _logcumsumexp(repeat: Repeat, tensor: Tensor, dim: int) -> Tensor:
    """The translation subtracts the whole row's maximum, so that the small sums before it become -inf."""
    return _scan(repeat, lambda a, b: [torch.logaddexp(a, b)], dim, tensor)[0]


def _eliminate(column: Tensor, rows: Tensor, is_regular: Tensor) -> list[Tensor]:
    """One step of Gauss-Jordan elimination with partial pivoting."""
    places, column = positions(rows, -2), column.view(1)
    best = rows.index_select(-1, column).abs().where(places >= column, -math.inf).argmax(-2, keepdim=True)
    rows = rows.gather(-2, torch.where(places == column, best, places.where(places != best, column)).expand(rows.shape))
    factors = rows.index_select(-1, column)
    pivot = factors.index_select(-2, column)
    unit = rows.index_select(-2, column) / pivot
    return [unit.where(places == column, rows - factors * unit), is_regular & (pivot != 0).all()]


def _solve(repeat: Repeat, matrix: Tensor, right: Tensor, *, left: bool = True) -> Value:
    if not left or matrix.is_complex():
        return NotImplemented
    if right.dim() == 1 or (right.dim() == matrix.dim() - 1 and right.shape == matrix.shape[:-1]):
        return _solve(repeat, matrix, right.unsqueeze(-1)).select(-1, 0)
    batch, size = (matrix.sum((-2, -1)) + right.sum((-2, -1))).shape, matrix.shape[-1]
    rows = torch.cat([matrix.expand(*batch, size, size), right.expand(*batch, *right.shape[-2:])], -1)
    count = torch.scalar_tensor(size, dtype=torch.int64)
    rows, is_regular = repeat(count, _eliminate, [rows, rows.new_ones((), dtype=torch.bool)])
    translation.need_true(is_regular, "the matrix is singular")
    return rows.narrow(-1, size, right.shape[-1])


def _inverse(repeat: Repeat, matrix: Tensor) -> Value:
    return _solve(repeat, matrix, (positions(matrix, -2) == positions(matrix, -1)).to(matrix.dtype))


TABLE: Table = {
    "aten::cummax": functools.partial(_extremes, torch.ge),
    "aten::cummin": functools.partial(_extremes, torch.le),
    "aten::cumprod": _cumprod,
    "aten::linalg_inv": _inverse,
    "aten::linalg_solve": _solve,
    "aten::logcumsumexp": _logcumsumexp,
}
