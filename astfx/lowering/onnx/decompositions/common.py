"""What the decompositions share."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from astfx import structures
from astfx.torch_private import translation
from astfx.torch_private.translation import Operator
from astfx.value import Value

Decomposition = Callable[..., Value]
Table = dict[str, Decomposition]
"""By the operator's name."""


def torchs(op: Operator, when: Callable[..., object] | None = None) -> Table:
    """torch's own decomposition of the operator, for all calls or for those with certain arguments."""

    def decomposition(*args: Value, **kwargs: Value) -> Value:
        is_needed = when is None or when(*args, **kwargs)
        return translation.reference(op)(*args, **kwargs) if is_needed else NotImplemented

    return {op.name(): decomposition}


def with_an_axis(op: Operator, otherwise: Decomposition = lambda *args, **kwargs: NotImplemented) -> Table:
    """torch lets an operator work along axis 0 of a tensor that has no axes, and ONNX does not."""

    def decomposition(tensor: Tensor, *args: Value, **kwargs: Value) -> Value:
        if tensor.dim():
            return otherwise(tensor, *args, **kwargs)
        given = (each.view(1) if isinstance(each, Tensor) else each for each in (tensor, *args))
        return structures.map_leaves(op(*given, **kwargs), lambda result: result.view(()))

    return {op.name(): decomposition}


def promoted(*operands: Value) -> list[Tensor]:
    """Tensors and numbers as tensors of the dtype that arithmetic on them has."""
    dtype = functools.reduce(torch.ops.aten.mul.Tensor, operands).dtype
    return [each.to(dtype) if isinstance(each, Tensor) else torch.scalar_tensor(each, dtype=dtype) for each in operands]


def is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def positions(tensor: Tensor, dim: int) -> Tensor:
    """The indices along one axis, in a shape that broadcasts with the tensor."""
    shape = [size if axis == dim % tensor.dim() else 1 for axis, size in enumerate(tensor.shape)]
    return torch.arange(tensor.shape[dim], device=tensor.device).view(shape)
