"""Looking inside nested Python objects without running the user's code.

`walk` is the one search through such structures. It follows cycles safely and has no depth limit, since a search that
gives up would have to answer "nothing here", and a tensor that is overlooked makes a wrong graph. Classes are
tested with `issubclass(type(value), ...)`, because `isinstance` asks the object itself for its `__class__`.
"""

from __future__ import annotations

import collections
import enum
import numbers
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from astfx.value import Value

LITERALS = frozenset(
    {type(None), type(...), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme}
)
"""Types whose values can stand in a node's arguments as they are."""

_IMMUTABLE = (numbers.Number, np.generic, np.dtype, enum.Enum, str, bytes, torch.finfo, torch.iinfo)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.CodeType)
_NO_INSTANTIATION, _IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 7, 1 << 8, 1 << 9
PLAIN_DICTS = (dict, collections.OrderedDict)
DICT_VIEWS = {type(getattr(cls(), name)()): name for cls in PLAIN_DICTS for name in ("keys", "values", "items")}
DYNAMIC = (fx.Proxy, Tensor)
"""What only the graph can compute with."""


class Internal:
    """An object of the tracer's that the model's variables may hold."""

    def holds(self) -> Iterable[Any]:
        """The model's objects that can be reached through it."""
        return ()


_NO_RECORDS = (*DYNAMIC, *_CODE, *_IMMUTABLE, nn.Module, Internal, tuple)


def is_atom(value: object) -> bool:
    """Whether the value can never change, and has no parts."""
    return type(value) in LITERALS or issubclass(type(value), _IMMUTABLE)


def container_base(cls: type) -> Any:
    """The built-in mutable container that instances of this class are, if any."""
    return next(
        (base for base in (list, collections.OrderedDict, dict, set, collections.deque) if issubclass(cls, base)), None
    )


def is_container(value: object) -> bool:
    """Whether the value is a list, dict, set or deque. A tuple is not, since it cannot change."""
    return issubclass(type(value), (list, dict, set, collections.deque))


def is_record(value: object) -> bool:
    """Whether the object's whole state is its contents and attributes, so that it can be rebuilt from them."""
    cls = type(value)
    if is_container(value) or issubclass(cls, (BaseException, types.SimpleNamespace)):
        return True
    if issubclass(cls, _NO_RECORDS) or cls is object:
        return False
    return all(base is object or is_python_class(base) for base in cls.__mro__)


def is_python_class(cls: type) -> bool:
    """Whether the class is written in Python, so that it adds no state that only C code can reach."""
    is_open = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANTIATION) == _HEAP_TYPE
    return is_open and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def is_mutable(value: object) -> bool:
    return is_record(value) or issubclass(type(value), np.ndarray)


def contents(value: Value) -> tuple[Any, ...] | None:
    """The items of a container (pairs, for a dict), or None for another object."""
    if issubclass(type(value), (tuple, frozenset)):
        return tuple(tuple.__iter__(value) if issubclass(type(value), tuple) else value)
    if issubclass(type(value), BaseException):
        return value.args
    base = container_base(type(value))
    if base is None:
        return None
    return tuple(base.items(value) if issubclass(base, dict) else base.__iter__(value))


def view(table: Value, name: str) -> Any:
    """A dict's `keys()`, `values()` or `items()`, whatever its own class defines."""
    return getattr(container_base(type(table)), name)(table)


def own_dict(value: object) -> dict[str, Any]:
    """The instance's `__dict__` itself, read without running its class's hooks, or a new dict if it has none."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def attributes(value: Value) -> dict[str, Any]:
    """An instance's attributes, `__slots__` included."""
    found = dict(own_dict(value))
    if issubclass(type(value), collections.defaultdict):
        found["default_factory"] = value.default_factory
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    try:
                        found[name] = member.__get__(value)
                    except AttributeError:
                        continue
    return found


def store_attribute(owner: Value, name: str, value: Value) -> None:
    """The inverse of `attributes`: put the value in the instance's storage, and run no setter written in Python."""
    defined = next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), None)
    if isinstance(defined, (types.MemberDescriptorType, types.GetSetDescriptorType)) or not type(owner).__dictoffset__:
        object.__setattr__(owner, name, value)
    else:
        own_dict(owner)[name] = value


def like(template: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of the template's class."""
    cls = type(template)
    return tuple.__new__(cls, items) if hasattr(cls, "_fields") or is_python_class(cls) else cls(items)


def parts(value: Value) -> Sequence[Any]:
    """The data directly inside an object. Modules, functions and classes count as having none."""
    cls = type(value)
    if cls is tuple or cls is list:
        return value
    if cls is slice:
        return (value.start, value.stop, value.step)
    if cls in DICT_VIEWS:
        return tuple(value)
    if issubclass(cls, (tuple, frozenset)) or is_record(value):
        return (*(contents(value) or ()), *attributes(value).values())
    return ()


def walk(root: object, inside: Callable[[Any], Sequence[Any]] = parts) -> Iterator[Any]:
    """The root and all that `inside` leads to from it, depth first and in order.

    An object comes once for each reference to it, and is looked into only the first time.
    """
    pending, entered = [root], {}
    while pending:
        value = pending.pop()
        yield value
        if type(value) not in LITERALS and id(value) not in entered:
            entered[id(value)] = value  # keeping it alive keeps its id from being used again
            pending += reversed(inside(value))


_NESTING = (tuple, list, dict, slice)


def _items(value: Value) -> Sequence[Any]:
    if issubclass(type(value), dict):
        return tuple(dict.values(value))
    return parts(value) if issubclass(type(value), _NESTING) else ()


def leaves(value: object) -> Iterator[Any]:
    """What is inside nested tuples, lists, dicts and slices."""
    return (each for each in walk(value, _items) if not issubclass(type(each), _NESTING))


def map_leaves(value: Value, convert: Callable[[Any], Any], copies: dict[int, Any] | None = None) -> Any:
    """The same nesting around the converted leaves.

    Tuples keep their class, and a `torch.Size` is a leaf. Lists and dicts become plain ones, also fx's frozen kinds.
    With a table of `copies`, one that is met twice is copied once, which also ends a cycle. Node arguments need none.
    """
    cls = type(value)
    if not issubclass(cls, _NESTING) or cls is torch.Size:
        return convert(value)
    if cls is slice:
        return slice(*[map_leaves(part, convert, copies) for part in parts(value)])
    if issubclass(cls, tuple):
        items = [map_leaves(item, convert, copies) for item in tuple.__iter__(value)]
        return tuple(items) if cls is tuple else like(value, items)
    if copies is not None and id(value) in copies:
        return copies[id(value)]
    twin: Any = [] if issubclass(cls, list) else {}
    if copies is not None:
        copies[id(value)] = twin
    if issubclass(cls, list):
        twin += [map_leaves(item, convert, copies) for item in value]
    else:
        twin.update({key: map_leaves(item, convert, copies) for key, item in value.items()})
    return twin
