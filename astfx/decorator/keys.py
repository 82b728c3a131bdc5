"""What a graph may have taken from the arguments of a call, as a value that can be compared."""

from __future__ import annotations

import enum
import inspect
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from astfx import structures
from astfx.value import Value

Description = tuple[type, str, Value]
"""An object's type, which aspect of it the rest tells, and the rest."""
Key = dict[str, list[Description]]
"""For each argument, the objects in it, depth first. The list is flat, so that comparing keys needs no recursion."""

_BY_VALUE = (bool, str, bytes, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format, enum.Enum)
_BY_EQUALITY = (nn.Module, type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_SEQUENCES = (tuple, list, dict, deque)
_ASPECTS = ("rank", "dtype", "device", "layout")


def positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters that a call can fill by position."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))


def key_of(names: tuple[str, ...], args: tuple[Value, ...], kwargs: dict[str, Value]) -> Key:
    """By parameter name, so that `f(x)` and `f(x=x)` share a graph."""
    seen: dict[int, int] = {}
    key = {name: _describe(value, seen) for name, value in zip(names, args)}
    if len(args) > len(names):
        key["*args"] = _describe(args[len(names) :], seen)
    for name, value in kwargs.items():
        key[name] = _describe(value, seen)
    if len(kwargs) > 1 and len(others := [name for name in kwargs if name not in names]) > 1:
        key["**kwargs"] = [(dict, "order", others)]
    return key


def _describe(root: Value, seen: dict[int, int]) -> list[Description]:
    """`seen` numbers the mutable objects, since one may be passed twice."""
    if isinstance(root, torch.Tensor) or type(root) in structures.LITERALS:  # as most are, and this runs on every call
        return [_describe_one(root, seen)]
    found: list[Description] = []

    def inside(visit: list[Value]) -> list[list[Value]]:
        found.append(_describe_one(visit[0], seen))
        return [[part] for part in _parts(visit[0])] if found[-1][1] == "structure" else []

    # Each reference gets a box of its own, so that a tuple is described alike whether or not it was met before.
    # A cycle always passes through a mutable object, where `seen` ends it.
    deque(structures.walk([root], inside), maxlen=0)
    return found


def _describe_one(value: Value, seen: dict[int, int]) -> Description:
    cls = type(value)
    if isinstance(value, torch.Tensor):
        return cls, "tensor", (value.dim(), value.dtype, value.device, value.layout)
    if isinstance(value, _BY_VALUE) or isinstance(value, _BY_EQUALITY):
        return cls, "value", value
    if not (isinstance(value, _SEQUENCES) or hasattr(value, "__dict__")):
        return cls, "value", None
    if not isinstance(value, tuple) or getattr(value, "__dict__", None):
        if id(value) in seen:
            return cls, "aliasing", seen[id(value)]
        seen[id(value)] = len(seen)
    steps = [f".{name}" for name in getattr(value, "__dict__", ())]
    if isinstance(value, _SEQUENCES):
        steps += [f"[{key!r}]" for key in (value if isinstance(value, dict) else range(len(value)))]
    return cls, "structure", steps


def _parts(value: Value) -> list[Value]:
    """What the steps of a structure lead to."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else ()
    return [*getattr(value, "__dict__", {}).values(), *items]


def difference(old: Key, new: Key) -> str:
    """One way in which two unequal keys differ, in words."""
    for name in {**old, **new}:
        if name not in old or name not in new:
            return f"argument {name} is {'now' if name in new else 'no longer'} given"
        if old[name] != new[name]:
            paths = [name]
            for was, now in zip(old[name], new[name]):
                path = paths.pop()
                if was != now:
                    return _difference(path, was, now)
                paths += [path + step for step in reversed(now[2])] if now[1] == "structure" else []
    raise ValueError("the keys are equal")


def _difference(path: str, old: Description, new: Description) -> str:
    (old_class, old_kind, was), (cls, kind, now) = old, new
    if old_class is not cls:
        kind, was, now = "type", old_class.__name__, cls.__name__
    elif kind == old_kind == "tensor":
        kind, was, now = next(row for row in zip(_ASPECTS, was, now) if row[1] != row[2])
    elif kind == "value" and not isinstance(now, nn.Module):
        was, now = repr(was), repr(now)
    else:
        return f"the {kind} of argument {path} changed"
    return f"the {kind} of argument {path} changed from {was} to {now}"
