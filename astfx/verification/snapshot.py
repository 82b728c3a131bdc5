"""Takes back what running a model's Python did to it."""

from __future__ import annotations

import dis
import functools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from astfx import structures
from astfx.ir import ops
from astfx.randomness import Generators
from astfx.rewriting.compiling import all_codes

_Slot = types.MemberDescriptorType | types.GetSetDescriptorType

_EMPTY = object()  # what a slot, a cell or a variable without a value holds
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]  # a cell is an object with this one slot
_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]
_PLAIN = frozenset([type(None), bool, int, float, str])


def is_foreign(module_name: str | None) -> bool:
    """Whether this is a module whose loggers, registries and caches are no part of a model."""
    package = (module_name or "").partition(".")[0]
    return package in ("torch", "numpy", "astfx") or package in sys.stdlib_module_names


def attributes_of(owner: Any) -> dict[str, Any]:
    """What an object has in its `__dict__` and in its slots."""
    in_slots = {slot.__name__: _read(slot, owner) for slot in _slots_of(type(owner))}
    return {**getattr(owner, "__dict__", {}), **{name: held for name, held in in_slots.items() if held is not _EMPTY}}


class Snapshot:
    """The containers, objects, classes and variables that some roots reach, through their code too.

    The values of tensors are copied only by `copy_tensors_shared_with`.
    """

    def __init__(self, *roots: Any) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, bool]] = []
        self._values: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._slots: list[tuple[_Slot, Any, Any]] = []
        self._classes: list[tuple[type, dict[str, Any]]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._generators, self._grad_enabled = Generators(), torch.is_grad_enabled()
        pending, seen = list(roots), {}
        while pending:
            value = pending.pop()
            if type(value) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                pending += self._note(value)

    def copy_tensors_shared_with(self, twin: Any) -> None:
        """A deep copy of a model still writes to the real tensors of its classes, globals and closures."""
        shared = {id(tensor) for tensor, _, _ in Snapshot(twin)._tensors}
        self._values = [(data, data.clone()) for tensor, data, _ in self._tensors if id(tensor) in shared]

    def _note(self, value: Any) -> Iterable[Any]:
        """Remember what the value holds, and give the values that it leads to."""
        if base := structures.container_base(type(value)):
            contents = _contents(value, base)
            self._containers.append((value, contents))
            return contents if is_foreign(type(value).__module__) else [*contents, *self._note_attributes(value)]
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
            return () if is_foreign(value.__module__) else self._note_class(value)
        if isinstance(value, (nn.Module, types.SimpleNamespace)) or not is_foreign(type(value).__module__):
            return () if isinstance(value, types.ModuleType) else self._note_attributes(value)
        return ()

    def _note_class(self, cls: type) -> list[Any]:
        members = _members(cls)
        self._classes.append((cls, members))
        return [*members.values(), *cls.__bases__]

    def _note_attributes(self, owner: Any) -> list[Any]:
        in_slots = [self._note_slot(slot, owner) for slot in _slots_of(type(owner))]
        return [getattr(owner, "__dict__", None), type(owner), *in_slots]

    def _note_slot(self, slot: _Slot, owner: Any) -> Any:
        value = _read(slot, owner)
        self._slots.append((slot, owner, value))
        return value

    def _note_variables(self, function: types.FunctionType) -> Iterator[Any]:
        yield function.__dict__.get("__wrapped__")
        if is_foreign(function.__globals__.get("__name__")):
            return
        for cell in function.__closure__ or ():
            yield self._note_slot(_CELL_CONTENTS, cell)
        for name in _global_names(function):
            value = function.__globals__.get(name, _EMPTY)
            self._globals.append((function.__globals__, name, value))
            # Following imported code would lead through whole libraries.
            is_code = isinstance(value, (type, types.FunctionType))
            if not is_code or value.__module__ == function.__module__:
                yield value

    def changed(self) -> bool:
        """Whether a container, an attribute, a variable or a copied tensor holds something else now."""
        return (
            any(not _holds(container, contents) for container, contents in self._containers)
            or any(_read(slot, owner) is not value for slot, owner, value in self._slots)
            or any(_changed_members(cls, members) for cls, members in self._classes)
            or any(not _equal(data, values) for data, values in self._values)
            or any(scope.get(name, _EMPTY) is not value for scope, name, value in self._globals)
        )

    def restore(self) -> None:
        """Put everything back, and the random generators and the grad mode too."""
        for container, contents in self._containers:
            if not _holds(container, contents):
                _refill(container, contents)
        for tensor, data, requires_grad in self._tensors:
            if tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_set_to(data):
                tensor.data = data
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        with torch.inference_mode():
            for data, values in self._values:
                if not _equal(data, values):
                    data.copy_(values)
        self._restore_variables()
        self._generators.restore()
        torch.set_grad_enabled(self._grad_enabled)

    def _restore_variables(self) -> None:
        for slot, owner, value in self._slots:
            if _read(slot, owner) is value:
                continue
            if value is _EMPTY:
                slot.__delete__(owner)
            else:
                slot.__set__(owner, value)
        for cls, members in self._classes:
            for name in _changed_members(cls, members):
                if name in members:
                    type.__setattr__(cls, name, members[name])
                else:
                    type.__delattr__(cls, name)
        for scope, name, value in self._globals:
            if value is _EMPTY:
                scope.pop(name, None)
            else:
                scope[name] = value


def _contents(container: Any, base: Any) -> list[Any]:
    """The items, or keys and values in turn, read without running a subclass's code."""
    if issubclass(base, dict):
        return [part for pair in base.items(container) for part in pair]
    return list(base.__iter__(container))


def _holds(container: Any, contents: list[Any]) -> bool:
    now = _contents(container, structures.container_base(type(container)))
    return len(now) == len(contents) and all(map(operator.is_, now, contents))


def _refill(container: dict[Any, Any] | list[Any] | set[Any] | deque[Any], contents: list[Any]) -> None:
    ops.refill(container, zip(contents[::2], contents[1::2]) if isinstance(container, dict) else contents)


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike `torch.equal`, this takes NaNs, and sparse and meta tensors."""
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


def _slots_of(cls: type) -> list[_Slot]:
    slotted = (base for base in cls.__mro__ if "__slots__" in vars(base) and not is_foreign(base.__module__))
    return [slot for base in slotted for slot in vars(base).values() if isinstance(slot, types.MemberDescriptorType)]


def _read(slot: _Slot, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except (AttributeError, ValueError):  # an empty cell raises the second
        return _EMPTY


def _members(cls: type) -> dict[str, Any]:
    """Without Python's own, some of which it adds at their first use."""
    return {name: member for name, member in vars(cls).items() if not name.startswith("__")}


def _changed_members(cls: type, before: dict[str, Any]) -> list[str]:
    now = _members(cls)
    return [name for name in before | now if before.get(name, _EMPTY) is not now.get(name, _EMPTY)]


def _global_names(function: types.FunctionType) -> set[str]:
    """The globals that the function may read, and those that it may create."""
    names: set[str] = set()
    for code in all_codes(function.__code__):
        names |= function.__globals__.keys() & code.co_names
        if _STORE_GLOBAL in code.co_code[::2]:  # decoding instructions is slow, and few functions need it
            names.update(step.argval for step in dis.get_instructions(code) if step.opcode == _STORE_GLOBAL)
    return names
