"""The tracer's questions about a Python object. None of them runs the user's code."""

from __future__ import annotations

import collections
import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import torch

from astfx import structures
from astfx.capture.state.entries import Place
from astfx.capture.state.values import UNBOUND, Choice, GraphValue, MaybeUnbound, Poison
from astfx.ir.ops import rebuild
from astfx.structures import DYNAMIC, LITERALS, contents, is_atom
from astfx.value import Value

_DATA_CONTAINERS = (tuple, slice, list, dict, set, frozenset, collections.deque)
_MRO, _CLASS_DICT = (vars(type)[name].__get__ for name in ("__mro__", "__dict__"))  # they bypass a metaclass


def same(left: Value, right: Value) -> bool:
    """Whether no program could tell the two apart, short of `id`."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if type(left) is GraphValue:
        return left.node is right.node
    if is_instance(left, tuple):
        return len(left) == len(right) and all(map(same, left, right))
    if type(left) is types.MethodType:
        return left.__self__ is right.__self__ and left.__func__ is right.__func__
    if is_instance(left, float):
        return repr(left) == repr(right)  # tells 0.0 from -0.0, and matches NaN
    return (is_atom(left) or type(left) is Place) and bool(left == right)


def static_attribute(value: object, name: str, default: Value = None) -> Value:
    """Like `getattr`, but an attribute that only Python code could give counts as missing.

    Use it to ask any object for `__name__`, `__self__` and the like. A plain `getattr` would run the `__getattr__` of
    the object or of its metaclass, which may count the read, make up a value, or raise an error of any class.
    """
    cls = type(value)
    if cls is type and name == "__module__":  # the commonest question by far
        return value.__module__
    if cls is types.FunctionType or cls is types.BuiltinFunctionType:
        return getattr(value, name, default)
    if type(value) is types.MethodType and name not in vars(cls):
        return static_attribute(value.__func__, name, default)
    is_class = issubclass(cls, type)
    for holder in (cls, value) if is_class else (cls,):
        defined = class_attribute(cast(type, holder), name)
        if defined is not UNBOUND and (issubclass(type(defined), property) or python_method(defined, "__get__")):
            return default
    try:
        return (type if is_class else object).__getattribute__(value, name)
    except AttributeError:
        return default


def is_instance(value: object, classes: type | tuple[type, ...]) -> bool:
    """Like `isinstance`, which would run the object's own `__getattribute__` to ask for its `__class__`."""
    return issubclass(type(value), classes)


def defines(cls: type, name: str) -> bool:
    """Like `hasattr` on a class, without its metaclass."""
    return class_attribute(cls, name) is not UNBOUND


def package_of(definition: object) -> str:
    """The top-level package that defines a class or function."""
    scope = None if type(definition) is type else static_attribute(definition, "__globals__")
    name = scope.get("__name__") if type(scope) is dict else static_attribute(definition, "__module__")
    return name.partition(".")[0] if isinstance(name, str) else ""


def scope_of(definition: object) -> dict[str, Value]:
    """The globals of the module that defines a class or function; empty if that is not known."""
    scope = static_attribute(definition, "__globals__")
    if type(scope) is dict:
        return scope
    return structures.own_dict(sys.modules.get(str(static_attribute(definition, "__module__"))))


def is_distributed(value: Value) -> bool:
    """Whether it is a module whose call talks to other ranks. None can be unless its package has been imported."""
    sharding = sys.modules.get("torch.distributed.fsdp")
    sharded = (sharding.FSDPModule, sharding.FullyShardedDataParallel) if sharding else ()
    return is_instance(value, (torch.nn.parallel.DistributedDataParallel, *sharded))


def holds_distributed(module: torch.nn.Module) -> bool:
    return any(is_distributed(each) for child in module.children() for each in child.modules())


def is_torchs(callee: Value) -> bool:
    """Whether a call of it runs torch's own code, and not a function that a decorator of torch's has wrapped."""
    callee = callee.__func__ if type(callee) is types.MethodType else callee
    return package_of(unwrapped(callee) if type(callee) is types.FunctionType else type(callee)) == "torch"


def unwrapped(callee: Value) -> Value:
    """What lies under all the decorators that have left a `__wrapped__`."""
    seen = set()
    while id(callee) not in seen:
        seen.add(id(callee))
        callee = static_attribute(callee, "__wrapped__", callee)
    return callee


@functools.cache
def is_standard(package: str) -> bool:
    """Whether the package is part of Python, and not a user's file that happens to have such a name."""
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))


def receiver_of(function: object) -> Value:
    """The object that a method is bound to, or None. A function written in C is bound to its module or to a record."""
    owner = static_attribute(function, "__self__")
    is_home = isinstance(owner, types.ModuleType) or type(owner).__name__.startswith(("PyCapsule", "pybind11_detail"))
    return None if is_home else owner


def class_attribute(cls: type, name: str) -> Value:
    """What the class or a base defines under this name, with no descriptor applied; else UNBOUND."""
    for base in _MRO(cls):
        if name in (table := _CLASS_DICT(base)):
            return table[name]
    return UNBOUND


def is_plain_tuple(value: object) -> bool:
    return isinstance(value, tuple) and type(value) is not torch.Size


def is_plain_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, GraphValue)


def python_method(value: object, *names: str) -> Value:
    """The first of these methods that the value's class defines in Python, or None."""
    for name in names:
        if type(method := class_attribute(type(value), name)) is types.FunctionType:
            return method
    return None


def remade(template: Value, items: Iterable[Value] | None, state: dict[str, Value]) -> Value:
    """A record of the template's class, with these contents and attributes."""
    made = rebuild(type(template), None if items is None else list(items), state)
    if isinstance(made, collections.deque):
        collections.deque.__init__(made, tuple(made), template.maxlen)
    return made


def holds_dynamic(value: object, kinds: type | tuple[type, ...] = DYNAMIC) -> bool:
    """Whether a tensor or graph value is inside, at any depth. A container that moved into the graph holds one."""
    return type(value) not in LITERALS and any(issubclass(type(each), kinds) for each in structures.walk(value))


def is_data(value: object) -> bool:
    """Whether the graph can hold it and lose nothing: no module, function or iterator is inside."""
    return all(
        type(each) is not Poison and (is_atom(each) or isinstance(each, (*DYNAMIC, np.ndarray, *_DATA_CONTAINERS)))
        for each in structures.walk(value, _data_inside)
    )


def _data_inside(value: Value) -> Sequence[Value]:
    if isinstance(value, (Choice, MaybeUnbound)):
        return value.options if isinstance(value, Choice) else (value.value,)
    return (contents(value) or structures.parts(value)) if isinstance(value, _DATA_CONTAINERS) else ()


def cell_contents(cell: types.CellType) -> tuple[Value, ...]:
    """What the cell holds, as no item or one."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def closed_over(function: object) -> list[Value]:
    """What a function's free variables hold; nothing for another callable."""
    return [value for cell in static_attribute(function, "__closure__") or () for value in cell_contents(cell)]


def assigns_free_variable(code: types.CodeType, name: str) -> bool:
    return any(
        each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval == name for each in dis.get_instructions(code)
    )
