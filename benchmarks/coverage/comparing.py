"""Holds a graph's result against eager's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

_TOLERANCE = 1e-3


def difference(result: Any, expected: Any, *, types: bool = True) -> str:
    """The first way in which they differ, or "". Without `types`, only the tensors and their order count."""
    got, wanted = (list(_parts(value, "result")) for value in (result, expected))
    if not types:
        got, wanted = ([part for part in parts if isinstance(part[1], torch.Tensor)] for parts in (got, wanted))
    for (place, ours), (expected_place, theirs) in zip(got, wanted):
        if types and place != expected_place:
            return f"{place} stands where {expected_place} should"
        if not _same(ours, theirs):
            return f"{expected_place} differs"
    return "" if len(got) == len(wanted) else f"the result has {len(got)} parts, not {len(wanted)}"


def _parts(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Each leaf, and each container's type. Objects such as key-value caches count as containers."""
    if isinstance(value, Mapping):
        children: Any = value.items()
    elif isinstance(value, (list, tuple)):
        children = enumerate(value)
    elif hasattr(value, "__dict__") and not (isinstance(value, torch.Tensor) or callable(value)):
        children = sorted(vars(value).items())
    else:
        yield place, value
        return
    yield f"the type of {place}", type(value)
    for key, child in children:
        yield from _parts(child, f"{place}[{key!r}]")


def _same(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
        return type(ours) is type(theirs) and ours == theirs
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not (theirs.is_floating_point() and theirs.numel()):
        return torch.equal(ours, theirs)
    # Random weights can give results so near zero that any fixed tolerance would pass them all.
    scale = min(1.0, theirs.nan_to_num().abs().max().item())
    return torch.allclose(ours, theirs, rtol=_TOLERANCE, atol=scale * _TOLERANCE / 10, equal_nan=True)
