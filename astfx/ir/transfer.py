"""What the pieces of a split graph call in order to hand values to each other as tensors.

Sizes, dtypes and devices travel as the metadata of a tensor without elements, never as its data. A pipeline first runs
each stage on uninitialized tensors to learn its shapes, and metadata is all that is right in that run.

Saved graphs name these functions, so their names and arguments are a stable format.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from astfx import structures
from astfx.errors import SplitError
from astfx.torch_private import operators
from astfx.value import Value


def dense(tensor: Value, what: str) -> Tensor:
    """The tensor in one block of memory, which is what a process group can send. `what` names it in an error."""
    with torch.enable_grad():  # the model may have switched gradients off after it computed the tensor
        return _tensor(tensor, what).contiguous()


def received(value: Value, is_changed: bool) -> Value:
    """What a piece works on. A tensor from another process is a leaf, whose gradient is sent back.

    So that gradient has to be dense too, and autograd forbids changing the leaf itself in place.
    """
    if not (isinstance(value, Tensor) and value.is_leaf and value.requires_grad):
        return value
    with torch.enable_grad():
        own = value.clone() if is_changed else value.view_as(value)
    if own.requires_grad:  # it does not in inference mode
        own.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
    return own


def can_mark(value: Value) -> bool:
    """Whether `mark` covers all that could change in the value."""
    return isinstance(value, Tensor) or (type(value) is list and set(map(type, value)) <= structures.LITERALS)


def mark(value: Value) -> Value:
    """What `check_unchanged` compares with. A tensor made in inference mode does not count its changes."""
    if not isinstance(value, Tensor):
        return copy.copy(value)
    return value.clone() if value.is_inference() else operators.version(value)


def check_unchanged(value: Value, before: Value, what: str) -> None:
    """Raise if the value has changed since its `mark`. A piece in another process would not see that."""
    if isinstance(before, Tensor):
        is_same = torch.allclose(value, before, rtol=0, atol=0, equal_nan=True)
    else:
        is_same = [mark(value)] == [before]  # in a list, a NaN equals itself
    if not is_same:
        raise SplitError(f"{what} was changed in place, but other pieces share it, or its memory; cut elsewhere")


def outline(tensor: Value, what: str) -> Tensor:
    """A tensor without elements that tells the sizes, dtype and device of this one."""
    return torch.empty((0, *_tensor(tensor, what).shape), dtype=tensor.dtype, device=tensor.device)


def from_outline(sent: Tensor) -> Tensor:
    """A tensor with the outlined sizes, dtype and device, whose elements all share one place and mean nothing."""
    return sent.new_empty(()).expand(sent.shape[1:])


def _tensor(value: Value, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise SplitError(
            f"{what} was taken for a tensor where the graph was cut, but is of type {type(value).__name__}; "
            "trace with an example, or annotate it"
        )
    return value


class _Kind(NamedTuple):
    pack: Callable[[Any, torch.device | None], Tensor]
    unpack: Callable[[Tensor], Value]


def _number(dtype: torch.dtype) -> _Kind:
    return _Kind(lambda number, device: torch.tensor(number, dtype=dtype, device=device), Tensor.item)


KINDS: dict[type, _Kind] = {
    Tensor: _Kind(lambda tensor, _: dense(tensor, ""), lambda sent: sent),
    type(None): _Kind(lambda _, device: torch.empty(0, device=device), lambda _: None),
    bool: _number(torch.bool),
    int: _number(torch.int64),
    float: _number(torch.float64),
    torch.Size: _Kind(lambda size, device: torch.empty((0, *size), device=device), lambda sent: sent.shape[1:]),
    torch.dtype: _Kind(lambda dtype, device: torch.empty(0, dtype=dtype, device=device), lambda sent: sent.dtype),
    torch.device: _Kind(lambda device, _: torch.empty(0, device=device), lambda sent: sent.device),
}
"""The types that `pack` takes. A type is sent as its position here."""


def pack(value: Value, what: str, beside: Tensor | None) -> tuple[Tensor, Tensor]:
    """Two tensors, for the value's type and for the value. New ones go to the device of `beside`."""
    cls, device = Tensor if isinstance(value, Tensor) else type(value), None if beside is None else beside.device
    if cls not in KINDS:
        raise SplitError(f"{what} is of type {cls.__name__}, which cannot cross a cut as tensors; cut elsewhere")
    return torch.empty((0, list(KINDS).index(cls)), device=device), KINDS[cls].pack(value, device)


def unpack(kind: Tensor, sent: Tensor) -> Value:
    """The value that `pack` was given."""
    return list(KINDS.values())[kind.size(1)].unpack(sent)
