"""What kinds of Python object there are, and how to look inside them without running the user's code."""

from __future__ import annotations

import collections
import dis
import enum
import functools
import inspect
import numbers
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from astfx.capture.state.values import UNBOUND, Choice, GraphValue, MaybeUnbound, Poison
from astfx.ir.ops import container_base, rebuild

LITERALS = frozenset(
    {type(None), type(...), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme}
)
"""Types whose values can stand in a node's arguments as they are."""

_IMMUTABLE = (numbers.Number, np.generic, np.dtype, enum.Enum, str, bytes, torch.finfo, torch.iinfo)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.CodeType)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
DICT_VIEWS = {
    type(getattr(cls(), name)()): name
    for cls in (dict, collections.OrderedDict)
    for name in ("keys", "values", "items")
}
DYNAMIC = (fx.Proxy, Tensor)
"""What only the graph can compute with."""


class Internal:
    """An object of the tracer's that the model's variables may hold."""

    def holds(self) -> Iterable[Any]:
        """The model's objects that can be reached through it."""
        return ()


def is_atom(value: Any) -> bool:
    return type(value) in LITERALS or isinstance(value, _IMMUTABLE)


def same(left: Any, right: Any) -> bool:
    """Whether no program could tell the two apart, short of `id`."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if type(left) is GraphValue:
        return left.node is right.node
    if isinstance(left, tuple):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, types.MethodType):
        return left.__self__ is right.__self__ and left.__func__ is right.__func__
    if isinstance(left, float):
        return repr(left) == repr(right)  # tells 0.0 from -0.0, and matches NaN
    return is_atom(left) and bool(left == right)


def package_of(definition: Any) -> str:
    """The top-level package that defines a class or function."""
    scope = getattr(definition, "__globals__", None)
    name = scope.get("__name__") if isinstance(scope, dict) else getattr(definition, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else ""


def is_torchs(callee: Any) -> bool:
    """Whether a call of it runs torch's own code, and not a function that a decorator of torch's has wrapped."""
    callee = callee.__func__ if isinstance(callee, types.MethodType) else callee
    return package_of(inspect.unwrap(callee) if isinstance(callee, types.FunctionType) else type(callee)) == "torch"


@functools.cache
def is_standard(package: str) -> bool:
    """Whether the package is part of Python, and not a user's file that happens to have such a name."""
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))


def receiver_of(function: Any) -> Any:
    """The object that a method is bound to, or None. A function written in C is bound to its module or to a record."""
    owner = getattr(function, "__self__", None)
    is_home = isinstance(owner, types.ModuleType) or type(owner).__name__.startswith(("PyCapsule", "pybind11_detail"))
    return None if is_home else owner


def class_attribute(cls: type, name: str) -> Any:
    """What the class or a base defines under this name, with no descriptor applied; else UNBOUND."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return UNBOUND


def is_plain_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and type(value) is not torch.Size


def is_plain_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, GraphValue)


def python_method(value: Any, *names: str) -> Any:
    """The first of these methods that the value's class defines in Python, or None."""
    found = (class_attribute(type(value), name) for name in names)
    return next((method for method in found if type(method) is types.FunctionType), None)


def is_container(value: Any) -> bool:
    return isinstance(value, (list, dict, set, collections.deque))


def is_record(value: Any) -> bool:
    """Whether the object's whole state is its contents and attributes, so that it can be rebuilt from them."""
    cls = type(value)
    if is_container(value) or isinstance(value, (BaseException, types.SimpleNamespace)):
        return True
    if isinstance(value, (*DYNAMIC, *_CODE, *_IMMUTABLE, nn.Module, Internal, tuple)) or cls is object:
        return False
    return all(base is object or is_python_class(base) for base in cls.__mro__)


def is_python_class(cls: type) -> bool:
    is_open = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_open and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def is_mutable(value: Any) -> bool:
    return is_record(value) or isinstance(value, np.ndarray)


def contents(value: Any) -> tuple[Any, ...] | None:
    """The items of a container (pairs, for a dict), or None for another object."""
    if isinstance(value, (tuple, frozenset)):
        return tuple(tuple.__iter__(value) if isinstance(value, tuple) else value)
    if isinstance(value, BaseException):
        return value.args
    base = container_base(type(value))
    if base is None:
        return None
    return tuple(base.items(value) if issubclass(base, dict) else base.__iter__(value))


def own_dict(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def attributes(value: Any) -> dict[str, Any]:
    """An instance's attributes, `__slots__` included."""
    found = dict(own_dict(value))
    if isinstance(value, collections.defaultdict):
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


def like(template: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of the template's class."""
    cls = type(template)
    return tuple.__new__(cls, items) if hasattr(cls, "_fields") or is_python_class(cls) else cls(items)


def remade(template: Any, items: Iterable[Any] | None, state: dict[str, Any]) -> Any:
    """A record of the template's class, with these contents and attributes."""
    made = rebuild(type(template), None if items is None else list(items), state)
    if isinstance(made, collections.deque):
        collections.deque.__init__(made, tuple(made), template.maxlen)
    return made


def parts(value: Any) -> Iterable[Any]:
    """The data directly inside an object."""
    if type(value) in (tuple, list):
        return value
    if isinstance(value, slice):
        return (value.start, value.stop, value.step)
    if type(value) in DICT_VIEWS:
        return tuple(value)
    if isinstance(value, (tuple, frozenset)) or is_record(value):
        return (*(contents(value) or ()), *attributes(value).values())
    return ()


def holds_dynamic(value: Any, depth: int = 6, kinds: Any = DYNAMIC) -> bool:
    """Whether a tensor or graph value is inside. A container that moved into the graph holds one."""
    if type(value) in LITERALS:
        return False
    if isinstance(value, kinds):
        return True
    return depth > 0 and any(holds_dynamic(part, depth - 1, kinds) for part in parts(value))


def is_data(value: Any, depth: int = 8) -> bool:
    """Whether the graph can hold it and lose nothing: no module, function or iterator is inside."""
    if isinstance(value, Choice):
        return all(is_data(option, depth) for option in value.options)
    if isinstance(value, (MaybeUnbound, Poison)):
        return isinstance(value, MaybeUnbound) and is_data(value.value, depth)
    if is_atom(value) or isinstance(value, (*DYNAMIC, np.ndarray)):
        return True
    if depth and isinstance(value, (tuple, slice, list, dict, set, frozenset, collections.deque)):
        return all(is_data(part, depth - 1) for part in (contents(value) or parts(value)))
    return False


def leaves(value: Any) -> Iterator[Any]:
    """What is inside nested tuples, lists, dicts and slices."""
    if isinstance(value, (tuple, list, dict, slice)):
        for part in value.values() if isinstance(value, dict) else parts(value):
            yield from leaves(part)
    else:
        yield value


def cell_contents(cell: types.CellType) -> tuple[Any, ...]:
    """What the cell holds, as no item or one."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def closed_over(function: Any) -> list[Any]:
    """What a function's free variables hold; nothing for another callable."""
    return [value for cell in getattr(function, "__closure__", None) or () for value in cell_contents(cell)]


def assigns_free_variable(code: types.CodeType, name: str) -> bool:
    return any(
        each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval == name for each in dis.get_instructions(code)
    )
