"""Nodes that may raise: checks raise what the model raises, guards raise GuardError.

Saved graphs name these functions, so their names and arguments are a stable format.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn, SupportsIndex, TypeAlias

import torch
from torch.fx.node import has_side_effect

from astfx.errors import GuardError
from astfx.ir import ops
from astfx.value import Value

Deferred: TypeAlias = Any
"""A part of an error message that is computed only when its check fails: a literal, a list of parts, or a call.

A call is a tuple, `(name, *operands)`. So `f"got {n}"` is stored as `("text", "got {}", ("value", n))`.
"""

Axis: TypeAlias = int | str | tuple[str, int, int]
"""A declared size: a fixed one, a symbol, or `(symbol, scale, offset)` for `scale * symbol + offset`."""

_OPERATORS = "add sub mul truediv floordiv mod pow neg getitem eq ne lt le gt ge not_"
_BUILTINS = "getattr len int float bool str repr tuple list type min max"

DEFERRABLE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(builtins, name) for name in _BUILTINS.split()},
    "text": ops.text,
    "tuple_of": lambda *items: items,
}
"""What the message of a check may compute. A name that starts with a dot is a method."""


def _evaluate(step: Deferred) -> Value:
    """A tuple is a call, `(name, *arguments)`. Messages are computed only when a check fails."""
    if isinstance(step, list):
        return [_evaluate(item) for item in step]
    if type(step) is not tuple:
        return step
    name, *operands = step
    # An operand that is a node's value may well be a tuple, so such operands come wrapped in "value".
    if name == "value":
        return operands[0]
    values = [_evaluate(operand) for operand in operands]
    return getattr(values[0], name[1:])(*values[1:]) if name.startswith(".") else DEFERRABLE[name](*values)


@has_side_effect
def fail(error: str | type[BaseException], *args: Deferred) -> NoReturn:
    """Raise `error`, the name of a built-in exception or a class, with these deferred arguments."""
    values = [_evaluate(argument) for argument in args]
    raise getattr(builtins, error)(*values) if isinstance(error, str) else ops.rebuild(error, values, {})


@has_side_effect
def check(holds: object, error: str | type[BaseException], *args: Deferred) -> None:
    """Raise as `fail` does unless `holds` is true."""
    if not holds:
        fail(error, *args)


@has_side_effect
def check_not(holds: object, error: str | type[BaseException], *args: Deferred) -> None:
    """Raise as `fail` does if `holds` is true."""
    if holds:
        fail(error, *args)


@has_side_effect
def throw(error: BaseException) -> NoReturn:
    """A `raise` of an exception that is a value of the graph."""
    raise error


@has_side_effect
def check_length(items: Value, length: int, at_least: bool = False) -> None:
    """What unpacking `items` into `length` names checks."""
    if isinstance(items, Mapping) or not hasattr(items, "__getitem__"):
        iter(items)
        raise GuardError(f"the graph unpacks a sequence here, not a {type(items).__name__}")
    if len(items) < length:
        expected = f"at least {length}" if at_least else length
        raise ValueError(f"not enough values to unpack (expected {expected}, got {len(items)})")
    if len(items) > length and not at_least:
        raise ValueError(f"too many values to unpack (expected {length})")


@has_side_effect
def check_index(index: SupportsIndex, length: int) -> int:
    """The position that `index` names in a sequence of this length."""
    position = operator.index(index)
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of range")
    return position % length


@has_side_effect
def check_key(key: Hashable, keys: tuple[Hashable, ...]) -> int:
    """The position of `key` among the keys of a dict."""
    try:
        return {known: position for position, known in enumerate(keys)}[key]
    except KeyError:
        raise KeyError(key) from None


@has_side_effect
def guard(value: object, expected: object, what: str) -> None:
    """Raise GuardError unless `value` is what it was while tracing. `what` names it in the message."""
    if value is not expected and not _same(value, expected):
        raise GuardError(f"{what} was {expected!r} while tracing and is {value!r} now; trace again for this case")


def _same(value: Value, expected: Value) -> bool:
    if isinstance(value, torch.Tensor) or isinstance(expected, torch.Tensor):
        both = isinstance(value, torch.Tensor) and isinstance(expected, torch.Tensor)
        return both and value.dtype == expected.dtype and torch.equal(value, expected)
    if isinstance(value, (bool, int, float)) and type(value) is not type(expected):
        return False
    return bool(value == expected)


def type_name(value: object) -> str:
    """How guards name a type. A parameter is a tensor, and fx's Interpreter hands on frozen lists and dicts."""
    if isinstance(value, torch.Tensor):
        return "Tensor"
    return type(value).__qualname__.removeprefix("immutable_")


_ASPECTS: dict[str, Callable[[Value], Value]] = {
    "type": type_name,
    "rank": lambda value: value.ndim,
    "dtype": lambda value: value.dtype,
    "length": len,
    "maxlen": lambda value: value.maxlen,
    "keys": tuple,
    "key_set": lambda value: tuple(sorted(value)),
    "attributes": lambda value: tuple(sorted(vars(value))),
    "value": lambda value: value,
}


@has_side_effect
def guard_argument(argument: object, name: str, /, **expected: object) -> None:
    """Raise GuardError unless an argument, or a part of one, has the properties that tracing relied on.

    Each keyword names one of `_ASPECTS`, as in `guard_argument(x, "x", type="Tensor", rank=2)`.
    """
    for aspect, wanted in expected.items():
        try:
            found = _ASPECTS[aspect](argument)
        except (AttributeError, TypeError):
            found = f"that of a {type_name(argument)}"
        if found is not wanted and not _same(found, wanted):
            guard(found, wanted, f"the {aspect.replace('_', ' ')} of argument {name}")


@has_side_effect
def guard_distinct(*arguments: object) -> None:
    """The model changes some of these arguments, and the graph takes them for different objects."""
    if len(set(map(id, arguments))) < len(arguments):
        raise GuardError(
            "two arguments that were different objects while tracing are now one; trace again for this case"
        )


@has_side_effect
def guard_sizes(*arguments: tuple[Any, ...], **ranges: tuple[int, int | None]) -> None:
    """Raise GuardError unless the arguments have the sizes that were declared.

    Each tensor comes with its name and its axes. The keywords give the least and the greatest value of each symbol, as
    in `guard_sizes((x, "x", ("batch", 3)), batch=(1, None))`. An int has one axis for its value, and then "int".
    """
    found: dict[str, tuple[int, tuple[Any, ...], int]] = {}  # each symbol's value, and where it was met first
    for row in arguments:
        sizes = _sizes_of(*row)
        for position, axis in enumerate(row[2]):
            if isinstance(axis, int):
                if sizes[position] != axis:
                    _wrong_size(row, position, f"leaves it fixed at {axis}")
                continue
            symbol, scale, offset = parts_of(axis)
            value, first, at = found.setdefault(symbol, ((sizes[position] - offset) // scale, row, position))
            low, high = ranges[symbol]
            if value < low or (high is not None and value > high):
                bounds = f"{symbol} >= {low}" if high is None else f"{low} <= {symbol} <= {high}"
                _wrong_size(row, position, f"declares it as {axis_text(axis)}, with {bounds}")
            if sizes[position] != value * scale + offset:
                other = "" if first is row and at == position else f", and {_size_text(first, at)}"
                _wrong_size(row, position, f"declares it as {axis_text(axis)}{other}")


def _sizes_of(argument: Value, name: str, axes: tuple[Axis, ...], kind: str = "Tensor") -> tuple[int, ...]:
    if kind == "int" and type(argument) is int:
        return (argument,)
    is_tensor = isinstance(argument, torch.Tensor)
    if kind == "Tensor" and is_tensor and len(shape := argument.shape) == len(axes):
        return shape
    declared = "an int" if kind == "int" else f"a tensor of rank {len(axes)}"
    given = f"a tensor of rank {argument.dim()}" if is_tensor else f"of type {type_name(argument)}"
    raise GuardError(f"argument {name} is {given}, but was traced as {declared}; trace again for this case")


def _size_text(row: tuple[Any, ...], position: int) -> str:
    if row[3:]:
        return f"argument {row[1]} is {row[0]}"
    return f"axis {position} of argument {row[1]} has size {row[0].shape[position]}"


def _wrong_size(row: tuple[Any, ...], position: int, declared: str) -> NoReturn:
    raise GuardError(f"{_size_text(row, position)}, but dynamic_shapes {declared}; trace again for this case")


def parts_of(axis: str | tuple[str, int, int]) -> tuple[str, int, int]:
    """The symbol, the scale and the offset of an axis that varies."""
    return (axis, 1, 0) if isinstance(axis, str) else axis


def axis_text(axis: Axis) -> str:
    """How messages spell an axis, as in `2*n+1`."""
    if isinstance(axis, int):
        return str(axis)
    symbol, scale, offset = parts_of(axis)
    return (f"{scale}*" if scale != 1 else "") + symbol + (f"{offset:+}" if offset else "")


@has_side_effect
def guard_shape(tensor: Value, expected: tuple[int | None, ...], what: str) -> None:
    """Raise GuardError unless a tensor has the sizes that tracing worked out for it. None stands for any size."""
    shape = getattr(tensor, "shape", None)
    if shape == expected:
        return
    if shape is None or len(shape) != len(expected) or any(b is not None and a != b for a, b in zip(shape, expected)):
        found = f"is a {type_name(tensor)}" if shape is None else f"has the shape {tuple(shape)}"
        raise GuardError(
            f"{what} {found}, but the graph relies on {expected}, which followed from dynamic_shapes and the model's "
            "layers while tracing; trace again for this case"
        )


GUARDS: dict[str, Callable[..., None]] = {
    each.__name__: each for each in (guard, guard_argument, guard_distinct, guard_sizes, guard_shape)
}


@has_side_effect
def guard_all(*guards: tuple[Any, ...]) -> None:
    """Several guards in one node. Each is the name of one of `GUARDS`, its keywords, and then its arguments."""
    for name, kwargs, *args in guards:
        GUARDS[name](*args, **kwargs)


@has_side_effect
def handler_for(error: BaseException | None, *kinds: type | tuple[type, ...]) -> int:
    """Which `except` clause, counted from 1, catches a Try region's error, or 0 if there was none.

    An error that no clause catches is raised again. So is every GuardError, which the model must never swallow.
    """
    if error is None:
        return 0
    if not isinstance(error, GuardError):
        for number, kind in enumerate(kinds, 1):
            if isinstance(error, kind):
                return number
    raise error
