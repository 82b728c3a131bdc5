"""Takes back what running a model's Python did to it."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from astfx.capture.basics.randomness import Generators
from astfx.ir import ops

_EMPTY = object()
_PLAIN = frozenset([type(None), bool, int, float, str])


def is_foreign(module_name: str | None) -> bool:
    """Whether this is a module whose loggers, registries and caches are no part of a model."""
    package = (module_name or "").partition(".")[0]
    return package in ("torch", "numpy", "astfx") or package in sys.stdlib_module_names


class Snapshot:
    """The containers, objects and variables that some roots reach, through their code too. Tensors are not copied."""

    def __init__(self, *roots: Any) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, bool]] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._generators, self._grad_enabled = Generators(), torch.is_grad_enabled()
        pending, seen = list(roots), {}
        while pending:
            value = pending.pop()
            if type(value) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                pending += self._note(value)

    def _note(self, value: Any) -> Iterable[Any]:
        """Remember what the value holds, and give the values that it leads to."""
        if base := ops.container_base(type(value)):
            self._containers.append((value, _contents(value, base)))
            return self._containers[-1][1]
        if isinstance(value, torch.Tensor):
            if not nn.parameter.is_lazy(value):
                self._tensors.append((value, value.data, value.requires_grad))
            return ()
        if isinstance(value, tuple):
            return value
        if isinstance(value, types.FunctionType):
            return self._note_variables(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, type):
            ours = (cls for cls in value.__mro__ if not is_foreign(cls.__module__))
            return [member for cls in ours for name, member in vars(cls).items() if not name.startswith("__")]
        if isinstance(value, (nn.Module, types.SimpleNamespace)) or not is_foreign(type(value).__module__):
            return () if isinstance(value, types.ModuleType) else (getattr(value, "__dict__", None), type(value))
        return ()

    def _note_variables(self, function: types.FunctionType) -> Iterator[Any]:
        yield function.__dict__.get("__wrapped__")
        if is_foreign(function.__globals__.get("__name__")):
            return
        for cell in function.__closure__ or ():
            self._cells.append((cell, _held_by(cell)))
            yield _held_by(cell)
        for name in function.__globals__.keys() & _names(function.__code__):
            value = function.__globals__[name]
            self._globals.append((function.__globals__, name, value))
            # Following imported code would lead through whole libraries.
            is_code = isinstance(value, (type, types.FunctionType))
            if not is_code or value.__module__ == function.__module__:
                yield value

    def changed(self) -> bool:
        """Whether a container, an attribute or a variable holds something else now."""
        return (
            any(not _holds(container, contents) for container, contents in self._containers)
            or any(_held_by(cell) is not value for cell, value in self._cells)
            or any(scope.get(name, _EMPTY) is not value for scope, name, value in self._globals)
        )

    def restore(self) -> None:
        for container, contents in self._containers:
            if not _holds(container, contents):
                _refill(container, contents)
        for tensor, data, requires_grad in self._tensors:
            if tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_set_to(data):
                tensor.data = data
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        for cell, value in self._cells:
            if value is not _EMPTY:
                cell.cell_contents = value
        for scope, name, value in self._globals:
            scope[name] = value
        self._generators.restore()
        torch.set_grad_enabled(self._grad_enabled)


def _contents(container: Any, base: Any) -> list[Any]:
    """The items, or keys and values in turn, read without running a subclass's code."""
    if issubclass(base, dict):
        return [part for pair in base.items(container) for part in pair]
    return list(base.__iter__(container))


def _holds(container: Any, contents: list[Any]) -> bool:
    now = _contents(container, ops.container_base(type(container)))
    return len(now) == len(contents) and all(map(operator.is_, now, contents))


def _refill(container: dict[Any, Any] | list[Any] | set[Any] | deque[Any], contents: list[Any]) -> None:
    ops.refill(container, zip(contents[::2], contents[1::2]) if isinstance(container, dict) else contents)


def _held_by(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, types.CodeType)))
