"""What the analysis holds in place of a node's value.

A literal stands for itself, an unknown int is a `Size` and an unknown bool a `Test`. Tuples and slices hold abstract
values. A list, a dict or an object is a `Ref` into the heap, whose entries are plain lists and dicts, `Many` and
`Record`. No abstract value is ever changed.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn, TypeAlias

import sympy
import torch

from astfx import structures
from astfx.analysis.shapes.sizes import Size

Abstract: TypeAlias = Any


class Special(enum.Enum):
    UNKNOWN = "any value at all"
    NEVER = "no value: nobody reads it, or computing it raises"


UNKNOWN, NEVER = Special.UNKNOWN, Special.NEVER

VARIES = sympy.Symbol("varies", integer=True)
"""Stands in the item of a `Many` for a size that differs from item to item."""


class NoAnswer(Exception):
    """A rule does not cover this call."""


def no_answer() -> NoReturn:
    raise NoAnswer


@dataclasses.dataclass(frozen=True, slots=True)
class TensorValue:
    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    def sized(self, shape: Any) -> TensorValue:
        return TensorValue(tuple(shape), self.dtype, self.device, self.requires_grad)

    def replace(self, **changes: Any) -> TensorValue:
        return dataclasses.replace(self, **changes)


class Shape(tuple[Size, ...]):
    """A `torch.Size`."""


@dataclasses.dataclass(frozen=True)
class Real:
    """A float that is not known. One that is the quotient of two sizes has them, so that rounding it is exact."""

    ratio: tuple[Size, Size] | None = None
    hint: float = 1.0


@dataclasses.dataclass(frozen=True)
class Many:
    """A list, a tuple or a range whose length is not known."""

    cls: type
    item: Abstract
    length: Size


@dataclasses.dataclass(frozen=True)
class Record:
    """An instance of a Python class. `contents` is the list or dict that it also is, if any."""

    cls: type
    contents: Abstract
    attributes: dict[str, Abstract]


@dataclasses.dataclass(frozen=True)
class OneOf:
    """Values too different to merge, such as None and a tensor. An operation is tried on each."""

    options: tuple[Abstract, ...]


@dataclasses.dataclass(frozen=True)
class Setting:
    """A plain value as it is now, which no declaration fixes: a dtype, a device, `training`, a flag in the example.

    Notes use it, as they describe the model in its present state. Nothing that rests on it counts as a constant.
    """

    value: Any


class Ref:
    """The identity of a mutable object."""


class Held:
    """A real object, such as a layer or a function."""

    def __init__(self, value: Any) -> None:
        self.value = value


def of_tensor(tensor: torch.Tensor) -> Abstract:
    """A real tensor's sizes as they are now. A subclass that overrides operations may give them any result."""
    cls = type(tensor)
    overrides = any({"__torch_function__", "__torch_dispatch__"} & vars(base).keys() for base in _own_bases(cls))
    if overrides or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return UNKNOWN
    return TensorValue(tuple(map(int, tensor.shape)), tensor.dtype, tensor.device, tensor.requires_grad)


def _own_bases(cls: type) -> list[type]:
    is_fake = cls.__name__ == "FakeTensor" and cls.__module__.startswith("torch.")
    return [] if is_fake else [base for base in cls.__mro__ if base not in torch.nn.Parameter.__mro__]


def parts(value: Abstract) -> Any:
    """The abstract values directly inside one. A `Ref` has none."""
    cls = type(value)
    if cls is TensorValue:
        return value.shape
    if cls is dict:
        return value.values()
    if cls is Many:
        return value.item, value.length
    if cls is Record:
        return value.contents, value.attributes
    if cls is OneOf:
        return value.options
    return structures.parts(value) if cls is slice or cls is list else value if isinstance(value, tuple) else ()


def walk(value: Abstract) -> Iterator[Abstract]:
    yield value
    for part in parts(value):
        yield from walk(part)


def rebuilt(value: Abstract, convert: Callable[[Abstract], Abstract]) -> Abstract:
    """The value with each of its `parts` converted."""
    cls = type(value)
    if cls is TensorValue:
        return value.sized(map(convert, value.shape))
    if cls is tuple or cls is list or cls is Shape:
        return cls(map(convert, value))
    if cls is dict:
        return {key: convert(item) for key, item in value.items()}
    if cls is slice:
        return slice(convert(value.start), convert(value.stop), convert(value.step))
    if cls is Many:
        return Many(value.cls, convert(value.item), convert(value.length))
    if cls is Record:
        return Record(value.cls, convert(value.contents), convert(value.attributes))
    if cls is OneOf:
        return OneOf(tuple(map(convert, value.options)))
    return structures.like(value, map(convert, value)) if isinstance(value, tuple) else value


def map_symbolic(value: Abstract, convert: Callable[[Any], Abstract]) -> Abstract:
    """The value with each size or test in symbols converted."""
    if isinstance(value, sympy.Basic):
        return convert(value)
    if type(value) is Real and value.ratio:
        top, bottom = map_symbolic(value.ratio, convert)
        return Real(None if VARIES in (top, bottom) else (top, bottom), value.hint)
    return rebuilt(value, lambda part: map_symbolic(part, convert))


def key_of(value: Abstract) -> Hashable:
    """Equal for equal abstract values. Python's own equality takes 1 for True, and cannot hash a list."""
    cls: Any = type(value)
    if cls is TensorValue or cls is int or cls is str or value is None:
        return value
    if cls is dict:
        return cls, *[(key, key_of(item)) for key, item in value.items()]
    if cls is Held:
        return cls, id(value.value)
    if cls is Setting:
        return cls, key_of(value.value)
    if cls is torch.finfo or cls is torch.iinfo:
        return cls, repr(value)
    if cls is float:
        return cls, value.hex()
    if cls is Many or cls is Record:
        return cls, value.cls, *map(key_of, parts(value))
    if cls is slice or cls is list or cls is OneOf or isinstance(value, tuple):
        return cls, *map(key_of, parts(value))
    return cls, value if cls.__hash__ else id(value)


def unwrapped(value: Abstract) -> Abstract:
    """The value with each `Setting` taken as it is now."""
    cls = type(value)
    return value.value if cls is Setting else value if cls is TensorValue else rebuilt(value, unwrapped)


def is_known(value: Abstract) -> bool:
    """Whether it is a plain value without any unknown part, so that Python can compute with it."""
    if type(value) in (tuple, list, dict, slice, Shape):
        return all(map(is_known, parts(value)))
    return type(value) in structures.LITERALS or isinstance(value, (torch.finfo, torch.iinfo))
