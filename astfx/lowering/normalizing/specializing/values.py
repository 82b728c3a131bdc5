"""What a node of the traced graph holds while it is being specialized.

A tensor or a number that is only known when the graph runs is an `fx.Node` of the new graph. Constants, tuples and
slices stand for themselves. The classes below cover all else. Only the heap changes; no value ever does.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from astfx.lowering.normalizing.blocks import Atom
from astfx.lowering.refusing import Refusal
from astfx.value import Value


class Marker(enum.Enum):
    UNREAD = "what a path gives for a value that nothing reads on that path"
    ABSENT = "what an attribute holds that is not set"


UNREAD, ABSENT = Marker.UNREAD, Marker.ABSENT


class Sizes(tuple[Any, ...]):
    """A `torch.Size`, which may hold nodes."""


class Contents(NamedTuple):
    """What an object holds at one moment."""

    items: Value
    """A tuple or `Rows` for a list or a set, a dict for a dict, and None for a plain object."""
    attributes: Value


@dataclass(eq=False)
class Cell:
    """The identity of a list, a dict or an object. The heap has its `Contents`, or it still has the `initial` ones.

    One attribute of an object of the model's is a cell too. Its class is `Attribute`, and its value is its `items`.
    """

    cls: type
    serial: int
    initial: Contents | None = None
    name: str = ""
    """What the model calls an object that outlives the call."""
    real: Value = None
    """That object itself."""
    twins: set[Cell] = field(default_factory=set)
    """The cells that may be this very object, so that a change of this one makes their contents unknown."""
    frozen_by: Refusal | None = None
    """Why it must not change any more."""


class Attribute:
    """The class of a cell that stands for one attribute."""


@dataclass(frozen=True, eq=False)
class Choice:
    """Values that no one node can stand for, such as None and a tensor: the first whose test holds, or the last."""

    tests: tuple[Atom, ...]
    options: tuple[Value, ...]
    regions: frozenset[fx.Node] = frozenset()


@dataclass(frozen=True, eq=False)
class Poison:
    """A value that cannot be expressed. Only a use of it is refused."""

    refusal: Refusal


@dataclass(frozen=True, eq=False)
class Range:
    start: Atom
    stop: Atom
    step: Atom


@dataclass(frozen=True, eq=False)
class Pieces:
    """`tensor.split(size, dim)`, where the number of pieces depends on the input."""

    tensor: fx.Node
    size: Atom
    dim: int
    count: Atom


@dataclass(frozen=True, eq=False)
class Array:
    """A NumPy array or scalar that depends on the input, as a tensor with its dtype and its memory."""

    tensor: fx.Node
    cls: type


@dataclass(frozen=True, eq=False)
class Column:
    """One tensor or number of each item of `Rows`. The module `columns` explains the fields."""

    data: fx.Node
    is_plain: bool = False
    """Whether the items are Python's numbers, or lists of them."""
    axis: int | None = None
    sizes: fx.Node | None = None
    shape: tuple[Atom, ...] = ()
    """For each axis of rows that are flattened, the size that all have, or a tensor with that of each."""


@dataclass(frozen=True, eq=False)
class Rows:
    """A sequence whose length depends on the input: `count` items in `columns`, and then those of `tail`."""

    cls: type
    count: Atom
    skeleton: Hashable
    """The structure of an item, from `rows.take_apart`. It is None while nothing is in columns."""
    columns: tuple[Column, ...]
    tail: tuple[Value, ...] = ()
    regions: frozenset[fx.Node] = frozenset()
    """The loops that made it. If they are unrolled, its length is known."""


class Raises(Exception):
    """The path being specialized ends in this error on every call that takes it."""

    def __init__(self, error: type[BaseException], message: str) -> None:
        super().__init__(error, message)
        self.error, self.message = error, message
        self.node: fx.Node | None = None


class Undecided(Exception):
    """An operation has to know this test. `branches.perform` then runs it once for each answer."""

    def __init__(self, test: fx.Node, regions: frozenset[fx.Node] = frozenset()) -> None:
        super().__init__()
        self.test, self.regions = test, regions


class TooLong(Exception):
    """Specializing takes more steps than it may."""


def tuple_of(cls: Any, items: Iterable[Value]) -> tuple[Value, ...]:
    """A tuple of this class, without running a constructor that is written in Python."""
    if cls is torch.Size:
        return Sizes(items)
    return cls(items) if hasattr(cls, "n_fields") else tuple.__new__(cls, items)


def natively(function: Callable[..., Value], /, *args: Value, **kwargs: Value) -> Value:
    """Run one of the model's own operations on known values. If it raises now, it does on every call."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Raises(type(error), str(error)) from error
