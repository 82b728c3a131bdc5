"""The tracer's questions about a Python object. None of them runs the user's code."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from astfx import structures
from astfx.capture.state.values import UNBOUND, Choice, GraphValue, MaybeUnbound, Poison
from astfx.ir.ops import rebuild
from astfx.structures import DYNAMIC, LITERALS, contents, is_atom

_DATA_CONTAINERS = (tuple, slice, list, dict, set, frozenset, collections.deque)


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


def remade(template: Any, items: Iterable[Any] | None, state: dict[str, Any]) -> Any:
    """A record of the template's class, with these contents and attributes."""
    made = rebuild(type(template), None if items is None else list(items), state)
    if isinstance(made, collections.deque):
        collections.deque.__init__(made, tuple(made), template.maxlen)
    return made


def holds_dynamic(value: Any, kinds: type | tuple[type, ...] = DYNAMIC) -> bool:
    """Whether a tensor or graph value is inside, at any depth. A container that moved into the graph holds one."""
    return type(value) not in LITERALS and any(issubclass(type(each), kinds) for each in structures.walk(value))


def is_data(value: Any) -> bool:
    """Whether the graph can hold it and lose nothing: no module, function or iterator is inside."""
    return all(
        type(each) is not Poison and (is_atom(each) or isinstance(each, (*DYNAMIC, np.ndarray, *_DATA_CONTAINERS)))
        for each in structures.walk(value, _data_inside)
    )


def _data_inside(value: Any) -> Sequence[Any]:
    if isinstance(value, (Choice, MaybeUnbound)):
        return value.options if isinstance(value, Choice) else (value.value,)
    return (contents(value) or structures.parts(value)) if isinstance(value, _DATA_CONTAINERS) else ()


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
