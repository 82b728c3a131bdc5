"""How operators run on meta tensors. Most just run; these are the ways for those that would need data or a device.

Each kernel takes `run`, which calls the operator as the node spells it, and then the call's arguments. Where it can, a
kernel still calls `run`, so that the result's type and dtype are torch's own. Any exception means "no sample".
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astfx import structures
from astfx.torch_private import operators

Run = Callable[..., Any]

MADE_UP = 2
"""Stands for each size or number that only data would tell. It is not 0 or 1, which many operators treat specially."""

META = torch.device("meta")
_MOST_REAL_ELEMENTS = 2**16


class NoSample(Exception):
    """Nothing can stand in for this value."""


def blank(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=META)


def as_is(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    return run(*args, **kwargs)


def first_operand(run: Run, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    return first


def in_place_operator(run: Run, left: Any, right: Any) -> Any:
    """`a += b`. The sample of a list is shared by all who ask, so it must not grow."""
    return (
        left if isinstance(left, (Tensor, np.ndarray)) else run(list(left) if isinstance(left, list) else left, right)
    )


def position(run: Run, /, *args: Any) -> int:
    return 0


def made_up_data(tensor: Tensor, filled: int | None = None) -> Tensor:
    """A real tensor like this one, smaller if it is large. Its first `filled` elements, or all, are not zero."""
    shape = tensor.shape if tensor.numel() <= _MOST_REAL_ELEMENTS else [min(size, 4) for size in tensor.shape]
    data = torch.zeros(shape, dtype=tensor.dtype, device="cpu")
    data.view(-1)[:filled] = MADE_UP
    return data


def _on_data(run: Run, args: tuple[Any, ...], kwargs: dict[str, Any], filled: int | None) -> Any:
    args, kwargs = structures.map_leaves(
        (args, kwargs), lambda leaf: made_up_data(leaf, filled) if isinstance(leaf, Tensor) else leaf
    )
    return run(*args, **kwargs)


def reading_data(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    """For an operator that gives a tensor's data to Python, such as `item`."""
    return _on_data(run, args, kwargs, None)


def sized_by_data(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    """For one whose sizes may depend on data, such as `nonzero`. If they do, its CPU kernel runs on made-up data."""
    try:
        return run(*args, **kwargs)
    except RuntimeError:
        return _on_data(run, args, kwargs, MADE_UP)


def own_fake_kernel(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    """For another library's operator, whose real kernel never runs here. Its fake one may ask for unknown sizes."""
    try:
        return run(*args, **kwargs)
    except RuntimeError:
        return operators.run_with_unknown_sizes(run, args, kwargs, MADE_UP)


def to_numpy(run: Run, tensor: Tensor, /, **kwargs: Any) -> Any:
    return np.broadcast_to(run(torch.zeros((), dtype=tensor.dtype, device="cpu"), **kwargs), tensor.shape)


def from_numpy(run: Run, array: Any, /, **kwargs: Any) -> Tensor:
    return blank(array.shape, run(np.empty(0, array.dtype)).dtype)


def to(run: Run, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    names_device = args and type(args[0]) in (str, int, torch.device)
    return run(tensor, *((META, *args[1:]) if names_device else args), **kwargs)


def cast(run: Run, tensor: Tensor, /, dtype: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    """`x.type(...)`. Without an argument it names the device, which a meta tensor would get wrong."""
    if dtype is None or isinstance(dtype, str):
        raise NoSample
    return blank(tensor.shape, getattr(dtype, "dtype", dtype))


def attribute(run: Run, owner: Any, /, *args: Any) -> Any:
    found = run(owner, *args)
    if found is None and isinstance(owner, Tensor):  # such as `grad`: a meta tensor has no history
        raise NoSample
    return found


def split(run: Run, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Made-up sizes of the pieces need not add up to the tensor's."""
    try:
        return run(tensor, *args, **kwargs)
    except RuntimeError:
        sizes = (*args, *kwargs.values())[0]
        return (tensor,) * (len(sizes) if isinstance(sizes, (list, tuple)) else MADE_UP)


def reshape(run: Run, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Made-up sizes need not fit the tensor."""
    try:
        return run(tensor, *args, **kwargs)
    except (RuntimeError, TypeError):
        sizes = [MADE_UP if isinstance(each, Tensor) else each for each in structures.leaves((args, kwargs))]
        if not sizes or not all(type(size) is int for size in sizes):
            raise
        return blank([MADE_UP if size < 0 else size for size in sizes], tensor.dtype)


def index(run: Run, owner: Any, key: Any) -> Any:
    """`owner[key]`, with each position replaced by one that is surely in range, and each mask by indices."""
    if not isinstance(owner, Tensor):
        return run(owner, _without_data(key)[0] if isinstance(key, (slice, Tensor)) else key)
    parts = key if isinstance(key, tuple) or _is_read_as_tuple(key) else (key,)
    roomy = blank([max(size, 1) for size in owner.shape], owner.dtype)
    return run(roomy, tuple(each for part in parts for each in _without_data(part)))


def _is_read_as_tuple(key: Any) -> bool:
    """torch takes a short list that holds more than numbers for a tuple, so `x[[slice(None), 0]]` is `x[:, 0]`."""
    return isinstance(key, list) and len(key) < 32 and any(not isinstance(item, (int, np.integer)) for item in key)


def _without_data(part: Any) -> tuple[Any, ...]:
    if isinstance(part, slice):
        return (slice(*(None if isinstance(bound, Tensor) else bound for bound in structures.parts(part))),)
    if isinstance(part, (list, tuple, np.ndarray)):
        is_mask = np.size(part) and np.asarray(part).dtype == bool
        part = blank(np.shape(part), torch.bool if is_mask else torch.long)
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return (blank(MADE_UP, torch.long),) * part.dim() or (None,)
    return (0,) if type(part) is int or (isinstance(part, Tensor) and not part.dim()) else (part,)


def recurrent(run: Run, /, *args: Any, **kwargs: Any) -> Any:
    """These kernels read a packed sequence's batch sizes unchecked, and crash the process on a meta tensor."""
    if isinstance(args[1], Tensor) and not args[1].is_floating_point():
        raise NoSample
    return run(*args, **kwargs)


def pad_packed(run: Run, sequence: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return blank((MADE_UP, MADE_UP, *sequence.data.shape[1:]), sequence.data.dtype), blank(MADE_UP, torch.long)
