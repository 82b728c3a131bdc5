"""Takes the symbolic ints out of an index, since torch would ask most of them for their values."""

from __future__ import annotations

import torch
from torch import Tensor

from astfx.torch_private.exporting import assert_scalar, has_hint
from astfx.value import Value


def simplified(tensor: Tensor, key: Value, *assigned: Value) -> tuple[Value, ...]:
    """The arguments of the same `getitem` or `setitem`, with the rows at the symbolic ints selected already."""
    parts = key if isinstance(key, tuple) else (key,)
    if not any(isinstance(part, torch.SymInt) for part in parts):
        return tensor, key, *assigned
    axis, rest, skipped = 0, [], tensor.dim() - sum(map(_axes_taken, parts))
    for part in parts:
        if isinstance(part, torch.SymInt):
            tensor = tensor.select(axis, _from_the_front(part, tensor.shape[axis]) if assigned else part)
        else:
            axis += skipped if part is ... else _axes_taken(part)
            rest.append(part)
    return tensor, tuple(rest) or ..., *assigned


def _axes_taken(part: Value) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return 0 if part is None or part is ... or isinstance(part, bool) else 1


def _from_the_front(index: torch.SymInt, size: int) -> Value:
    """To decompose a write into a row, torch has to know the sign of the index."""
    if has_hint(index):
        return index
    position = torch.scalar_tensor(index, dtype=torch.int64)
    found = torch.where(position < 0, position + size, position).item()
    for holds in (found >= 0, found < size):
        assert_scalar(holds, "IndexError: index out of range")
    return found
