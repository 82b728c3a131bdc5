"""The functions that astfx's graphs call for what Python spells as syntax.

Saved graphs name these functions, so their names and arguments are a stable format. `has_side_effect` keeps a call
from stock dead code elimination, which also meets these nodes in plain graphs, such as those of `fx.Transformer`.
"""

from __future__ import annotations

import importlib
import threading
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import has_side_effect

from astfx.errors import GuardError
from astfx.structures import container_base, store_attribute
from astfx.torch_private.graphs import real_class
from astfx.value import Value


def choose(test: object, if_true: Value, if_false: Value) -> Value:
    """A conditional expression whose arms are both computed already."""
    return if_true if test else if_false


def pick(options: Sequence[Value], index: int | None) -> Value:
    """One of several values that are all computed already. The index is None on a path that never uses the result."""
    return options[index or 0]


@has_side_effect
def after(value: Value, label: object, /, *earlier: Value) -> Value:
    """The value itself. A pass that goes by data edges has to keep `earlier`, and run it before any use of this."""
    return value


def class_position(tensor: torch.Tensor, names: tuple[str, ...]) -> int:
    """Which of the classes with these names is `type(tensor)`. A fake tensor counts as what it stands for."""
    cls = real_class(tensor)
    name = f"{cls.__module__}.{cls.__qualname__}"
    if name not in names:
        raise GuardError(f"the model asks for the type of a {name} here; trace again with one in the example")
    return names.index(name)


def given_or(argument: Value, default: Value) -> Value:
    """The argument, or `default` if it was left out. A default that has no literal is `...` in the signature."""
    return default if argument is ... else argument


@has_side_effect
def call(function: Callable[..., Any], /, *args: Value, **kwargs: Value) -> Value:
    """A call of something that is itself a value of the graph."""
    return function(*args, **kwargs)


@has_side_effect
def call_module(module: torch.nn.Module, /, *args: Value, **kwargs: Value) -> Value:
    """A leaf's call inside a region, where the leaf is an operand. `meta["module"]` has its qualified name."""
    return module(*args, **kwargs)


@has_side_effect
def call_starred(function: Callable[..., Any], args: Iterable[Value], kwargs: Mapping[str, Value]) -> Value:
    return function(*args, **kwargs)


@has_side_effect
def call_method_starred(receiver: Value, name: str, args: Iterable[Value], kwargs: Mapping[str, Value]) -> Value:
    return getattr(receiver, name)(*args, **kwargs)


def closure(
    template: types.FunctionType,
    held: Iterable[Value],
    defaults: tuple[Value, ...] | None,
    keyword_defaults: dict[str, Value] | None,
) -> Callable[..., Any]:
    """A function with the template's code, whose free variables hold these values."""
    cells = tuple(types.CellType(value) for value in held)
    function = types.FunctionType(template.__code__, template.__globals__, None, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    return function


def imported(module: str, name: str = "") -> Value:
    """A Python module, or one of its attributes."""
    found = importlib.import_module(module)
    return getattr(found, name) if name else found


@has_side_effect
def draw(module: str, name: str, /, *args: Value, **kwargs: Value) -> Value:
    """A call such as `random.random()`. It goes by name, since a copy of the function would own its generator."""
    return imported(module, name)(*args, **kwargs)


def text(template: str, *values: object) -> str:
    """An f-string."""
    return template.format(*values)


def sequence(iterable: Value) -> Sequence[Value]:
    """What a loop indexes in order to iterate. A list stays itself, so the loop sees it grow."""
    return iterable if isinstance(iterable, (torch.Tensor, list, tuple, range, str)) else list(iterable)  # type: ignore[return-value]


def sorting_order(keys: Sequence[Value], reverse: bool) -> list[int]:
    """The positions of the keys, in the order in which `sorted` puts them."""
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


def read_state(owner: object, name: str) -> Value:
    """A read of an attribute that the graph also writes, so its place among the effects matters."""
    return getattr(owner, name)


def has_state(owner: object, name: str) -> bool:
    return hasattr(owner, name)


@has_side_effect
def write_state(owner: object, name: str, value: Value) -> None:
    """Set an attribute without calling a `__setattr__` of the user's, since the graph already has its effects."""
    if isinstance(owner, torch.nn.Module):
        torch.nn.Module.__setattr__(owner, name, value)
    elif isinstance(owner, (type, torch.Tensor, threading.local)):
        setattr(owner, name, value)
    else:
        store_attribute(owner, name, value)


@has_side_effect
def delete_state(owner: object, name: str) -> None:
    base: Any = next((base for base in (torch.nn.Module, type) if isinstance(owner, base)), object)
    base.__delattr__(owner, name)


@has_side_effect
def converted(tensor: torch.Tensor, method: str, /, *args: Value, **kwargs: Value) -> torch.Tensor:
    """What a module's parameter or buffer is after a call of a method such as `to` on the module."""
    holder = torch.nn.Module()
    register: Any = holder.register_parameter if isinstance(tensor, torch.nn.Parameter) else holder.register_buffer
    register("tensor", tensor)
    getattr(holder, method)(*args, **kwargs)
    return [*holder.parameters(), *holder.buffers()][0]


def array_view(base: Value, shape: tuple[int, ...], dtype: str, offset: int, strides: tuple[int, ...]) -> Value:
    """A NumPy array that shares the memory of another."""
    return type(base)(shape, dtype, base.ravel("K"), offset, strides)


@has_side_effect
def refill(container: Value, contents: Iterable[Value]) -> None:
    """Replace a container's contents (pairs, for a dict) without running methods that a subclass overrides."""
    base = container_base(type(container))
    contents = list(contents)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in contents:
            base.__setitem__(container, key, value)
    elif base is set:
        base.update(container, contents)
    else:
        base.extend(container, contents)


def present(attributes: Mapping[str, Value], conditions: Mapping[str, object]) -> dict[str, Value]:
    """The attributes that were set on the path taken. One that has no entry in `conditions` is always set."""
    return {name: value for name, value in attributes.items() if conditions.get(name, True)}


def present_items(entries: Iterable[tuple[object, Value]]) -> list[Value]:
    """A container's items on the path taken (pairs, for a dict). Each comes after a flag that says if it is there."""
    return [item for is_there, item in entries if is_there]


def rebuild(cls: type, contents: Sequence[Value] | None, attributes: Mapping[str, Value]) -> Value:
    """An object from its class and state. Its constructor has been traced, so it does not run again."""
    made: Value
    if issubclass(cls, (tuple, frozenset)):
        base: Any = tuple if issubclass(cls, tuple) else frozenset
        made = base.__new__(cls, contents)
    elif issubclass(cls, BaseException):
        made = cls.__new__(cls)
        made.args = tuple(contents or ())
    else:
        native = next(base for base in cls.__mro__ if not isinstance(vars(base).get("__new__", _PYTHON), staticmethod))
        made = native.__new__(cls)  # type: ignore[call-overload]
        if contents is not None:
            refill(made, contents)
    for name, value in attributes.items():
        store_attribute(made, name, value)
    return made


_PYTHON = staticmethod(rebuild)  # what a `__new__` written in Python looks like in a class's dict
