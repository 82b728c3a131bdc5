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

Key = dict[str, Any]

_BY_VALUE = (bool, str, bytes, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format, enum.Enum)
_BY_EQUALITY = (nn.Module, type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_DEEPEST = 16  # what lies below is left to the graph's own guards
_ASPECTS = ("rank", "dtype", "device", "layout")


def positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters that a call can fill by position."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))


def key_of(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Key:
    """By parameter name, so that `f(x)` and `f(x=x)` share a graph."""
    seen: dict[int, int] = {}
    key = {name: _describe(value, seen, 0) for name, value in zip(names, args)}
    if len(args) > len(names):
        key["*args"] = _describe(args[len(names) :], seen, 0)
    for name, value in kwargs.items():
        key[name] = _describe(value, seen, 0)
    if len(kwargs) > 1 and len(others := [name for name in kwargs if name not in names]) > 1:
        key["**kwargs"] = (dict, "order", others)
    return key


def _describe(value: Any, seen: dict[int, int], depth: int) -> tuple[Any, ...]:
    """A tuple that starts with the type. `seen` numbers the mutable objects, since one may be passed twice."""
    cls = type(value)
    if isinstance(value, torch.Tensor):
        return cls, "tensor", (value.dim(), value.dtype, value.device, value.layout)
    if isinstance(value, _BY_VALUE) or isinstance(value, _BY_EQUALITY):
        return cls, "value", value
    if depth >= _DEEPEST or not (isinstance(value, (tuple, list, dict, deque)) or hasattr(value, "__dict__")):
        return cls, "value", None
    if not isinstance(value, tuple):
        if id(value) in seen:
            return cls, "aliasing", seen[id(value)]
        seen[id(value)] = len(seen)
    parts = [(f".{name}", part) for name, part in getattr(value, "__dict__", {}).items()]
    if isinstance(value, (tuple, list, dict, deque)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        parts += [(f"[{key!r}]", part) for key, part in items]
    return cls, "structure", [(step, _describe(part, seen, depth + 1)) for step, part in parts]


def difference(old: Key, new: Key) -> str:
    """One way in which two unequal keys differ, in words."""
    for name in {**old, **new}:
        if name not in old or name not in new:
            return f"argument {name} is {'now' if name in new else 'no longer'} given"
        if old[name] != new[name]:
            return _difference(name, old[name], new[name])
    raise ValueError("the keys are equal")


def _difference(path: str, old: tuple[Any, ...], new: tuple[Any, ...]) -> str:
    (old_class, old_kind, was), (cls, kind, now) = old, new
    if old_class is not cls:
        kind, was, now = "type", old_class.__name__, cls.__name__
    elif kind == old_kind == "tensor":
        kind, was, now = next(row for row in zip(_ASPECTS, was, now) if row[1] != row[2])
    elif kind == old_kind == "structure" and [step for step, _ in was] == [step for step, _ in now]:
        return next(_difference(path + step, a, b) for (step, a), (_, b) in zip(was, now) if a != b)
    elif kind == "value" and not isinstance(now, nn.Module):
        was, now = repr(was), repr(now)
    else:
        return f"the {kind} of argument {path} changed"
    return f"the {kind} of argument {path} changed from {was} to {now}"
