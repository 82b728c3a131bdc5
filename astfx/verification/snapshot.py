"""Finds out, and takes back, what running a model's Python did to the objects that it can reach."""

from __future__ import annotations

import contextlib
import copy
import dis
import functools
import operator
import pickle
import random
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from astfx import structures
from astfx.ir import ops
from astfx.ir.regions import Region
from astfx.verification import values
from astfx.verification.origins import is_foreign, is_installed

_Slot = types.MemberDescriptorType | types.GetSetDescriptorType

_EMPTY = object()  # what a slot, a cell or a variable without a value holds
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]  # a cell is an object with this one slot
_USES_OF_GLOBALS = {dis.opmap[name] for name in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")}
_HOLDERS = (nn.Module, types.SimpleNamespace, torch.optim.Optimizer)  # foreign, but with user state
_CODE = (type, types.FunctionType)


class Place(NamedTuple):
    """Something that can change: a variable, an attribute, or the contents of an object."""

    name: str
    owner: Any
    is_unchanged: Callable[[], bool]
    read: Callable[[], Any]
    restore: Callable[[], Any]


class _Named(NamedTuple):
    """A value that is held by a variable, whose name then stands for all that is inside it."""

    name: str
    value: Any


class Snapshot:
    """The containers, objects, classes and variables that some roots reach, through their code too.

    The numbers in tensors and arrays are saved only `with_numbers`.
    """

    def __init__(self, *roots: Any, with_numbers: bool = False) -> None:
        self.objects: dict[int, Any] = {}
        """All that was reached, by id."""
        self.names: dict[int, str] = {}
        self.numbers: dict[int, Tensor] = {}
        """The saved copy of each tensor, by the tensor's id."""
        self._places: list[Place] = []
        self._with_numbers = with_numbers
        self._name = "an object outside the model"
        # Variables come first, so that an object that is both a root and in a variable goes by the variable's name.
        pending = [_Named(self._name, root) for root in sorted(roots, key=lambda root: isinstance(root, _CODE))]
        while pending:
            self._name, value = pending.pop()
            if id(value) not in self.objects and not structures.is_atom(value) and value is not _EMPTY:
                self.objects[id(value)], self.names[id(value)] = value, self._name
                pending += [each if type(each) is _Named else _Named(self._name, each) for each in self._note(value)]

    def changes(self) -> dict[int, Place]:
        """The places that hold something else now, by a number that stays the same."""
        return {number: place for number, place in enumerate(self._places) if not place.is_unchanged()}

    def restore(self) -> None:
        for place in self._places:
            if not place.is_unchanged():
                place.restore()

    def _note(self, value: Any) -> Iterable[Any]:
        """Remember what the value holds, and give the values that it leads to."""
        cls = type(value)
        if structures.is_container(value):
            contents = self._note_contents(value)
            return contents if is_foreign(cls.__module__) else [*contents, *self._note_attributes(value)]
        if issubclass(cls, (Tensor, np.ndarray)):
            self._note_tensor(value) if issubclass(cls, Tensor) else self._note_array(value)
            return ()
        if issubclass(cls, (tuple, frozenset)):
            return structures.parts(value)
        if cls is types.FunctionType:
            return self._note_variables(value)
        if cls in (types.MethodType, staticmethod, classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if cls is types.BuiltinMethodType:  # such as the `append` of a list
            return () if isinstance(value.__self__, types.ModuleType) else (value.__self__,)
        if cls is property:
            return value.fget, value.fset
        if issubclass(cls, weakref.ref):
            return (value(),)
        if cls in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):  # its object may be gone
                return (value.__repr__.__self__,)  # a bound method is the only way to the object behind a proxy
            return ()
        if issubclass(cls, threading.local):  # it keeps a table for each thread
            return threading.local.__getattribute__(value, "__dict__"), cls
        if issubclass(cls, functools.partial):
            return value.func, value.args, value.keywords
        if issubclass(cls, type):
            return () if is_foreign(value.__module__) else self._note_class(value)
        if issubclass(cls, (types.ModuleType, Region)):
            return ()
        if issubclass(cls, _HOLDERS) or not is_foreign(cls.__module__):
            return self._note_attributes(value)
        self._note_generator(value)
        return ()

    def _add(self, owner: Any, is_unchanged: Callable[[], bool], restore: Callable[[], Any]) -> None:
        self._places.append(Place(self._name, owner, is_unchanged, lambda: owner, restore))

    def _note_contents(self, container: Any) -> list[Any]:
        before = _contents(container)

        def is_unchanged() -> bool:
            now = _contents(container)
            return len(now) == len(before) and all(map(operator.is_, now, before))

        def restore() -> None:
            ops.refill(container, zip(before[::2], before[1::2]) if isinstance(container, dict) else before)

        self._add(container, is_unchanged, restore)
        return before

    def _note_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            return
        data = tensor.data
        if tensor.is_leaf:
            self._note_slot(vars(torch.Tensor.__base__)["requires_grad"], tensor, f"requires_grad in {self._name}")
            self._note_slot(vars(torch.Tensor.__base__)["grad"], tensor, f"a gradient in {self._name}")
        if type(data) is Tensor and data.layout is torch.strided and not (data.is_meta or data.is_nested):
            self._add(tensor, lambda: _is_same_view(tensor, data), lambda: setattr(tensor, "data", data))
        if self._with_numbers:
            numbers = self.numbers[id(tensor)] = data.clone()
            self._add(tensor, lambda: values.is_identical(data, numbers), lambda: _overwrite(data, numbers))

    def _note_array(self, array: Any) -> None:
        if self._with_numbers and array.flags.writeable:
            before = array.copy()
            self._add(array, lambda: array.tobytes() == before.tobytes(), lambda: np.copyto(array, before))

    def _note_generator(self, generator: Any) -> None:
        """Python's own generator is reached through `from random import random`, and is no business of a snapshot."""
        before = values.generator_state(generator)
        if before is None or any(generator is each for each in _GLOBAL_GENERATORS):
            return

        def is_unchanged() -> bool:
            now = values.generator_state(generator)
            return torch.equal(now, before) if isinstance(now, Tensor) else pickle.dumps(now) == pickle.dumps(before)

        def restore() -> None:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = copy.deepcopy(before)
            else:
                generator.setstate(before) if isinstance(generator, random.Random) else generator.set_state(before)

        self._add(generator, is_unchanged, restore)

    def _note_class(self, cls: type) -> list[Any]:
        before = _members(cls)

        def changed() -> dict[str, Any]:
            now = _members(cls)
            return {
                name: now.get(name) for name in before | now if before.get(name, _EMPTY) is not now.get(name, _EMPTY)
            }

        def restore() -> None:
            for name in changed():
                type.__setattr__(cls, name, before[name]) if name in before else type.__delattr__(cls, name)

        self._places.append(Place(f"the class {cls.__name__}", cls, lambda: not changed(), changed, restore))
        members = [_Named(f"{cls.__name__}.{name}", member) for name, member in before.items()]
        return [*members, vars(cls).get("__call__"), *cls.__bases__]

    def _note_attributes(self, owner: Any) -> list[Any]:
        slotted = (
            base for base in type(owner).__mro__ if "__slots__" in vars(base) and not is_foreign(base.__module__)
        )
        slots = (slot for base in slotted for slot in vars(base).values() if type(slot) is types.MemberDescriptorType)
        held = [self._note_slot(slot, owner, self._name) for slot in slots]
        return [structures.own_dict(owner), type(owner), *held]

    def _note_slot(self, slot: _Slot, owner: Any, name: str) -> _Named:
        def read() -> Any:
            try:
                return slot.__get__(owner)
            except (AttributeError, ValueError):  # an empty cell raises the second
                return _EMPTY

        def restore() -> None:
            slot.__delete__(owner) if before is _EMPTY else slot.__set__(owner, before)

        before = read()
        self._places.append(Place(name, owner, lambda: read() is before, read, restore))
        return _Named(name, before)

    def _note_global(self, scope: dict[str, Any], variable: str) -> _Named:
        def read() -> Any:
            return scope.get(variable, _EMPTY)

        def restore() -> None:
            scope.pop(variable) if before is _EMPTY else scope.update({variable: before})

        before, name = read(), f"the global {variable}"
        self.objects[id(scope)] = scope  # a graph may hold the table itself, but most of it is not the model's
        self._places.append(Place(name, scope, lambda: read() is before, read, restore))
        return _Named(name, before)

    def _note_variables(self, function: types.FunctionType) -> Iterator[Any]:
        yield function.__dict__.get("__wrapped__")
        home = function.__globals__.get("__name__")
        if is_foreign(home):
            return
        yield from (function.__defaults__, function.__kwdefaults__, function.__dict__)
        variables, attributes = _names_in(function.__code__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        self.objects |= {id(cell): cell for cell in cells.values()}
        enclosed = [self._note_slot(_CELL_CONTENTS, cell, f"the variable {name}") for name, cell in cells.items()]
        yield from enclosed
        for named in (*enclosed, *(self._note_global(function.__globals__, name) for name in variables)):
            value = named.value
            if type(value) is types.ModuleType and not is_installed(value.__name__):
                yield from (self._note_global(vars(value), name) for name in attributes & vars(value).keys())
            # Following all imported code would lead through whole libraries.
            if not issubclass(type(value), _CODE) or value.__module__ == home or not is_installed(value.__module__):
                yield named


_GLOBAL_GENERATORS = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]


def _contents(container: Any) -> list[Any]:
    """The items, or keys and values in turn."""
    items = structures.contents(container) or ()
    return [part for pair in items for part in pair] if isinstance(container, dict) else list(items)


def _is_same_view(tensor: Tensor, data: Tensor) -> bool:
    return (tensor.dtype, tensor.device) == (data.dtype, data.device) and tensor.is_set_to(data)


def _overwrite(data: Tensor, numbers: Tensor) -> None:
    with torch.inference_mode():  # the only mode in which every tensor may be written
        data.copy_(numbers)


def _members(cls: type) -> dict[str, Any]:
    """Without Python's own, some of which it adds at their first use."""
    return {name: member for name, member in vars(cls).items() if not name.startswith("__")}


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[list[str], set[str]]:
    """The globals that the code and the functions in it use, and all their names, those of attributes included."""
    codes = list(structures.walk(code, lambda each: [c for c in each.co_consts if isinstance(c, types.CodeType)]))
    steps = (step for each in codes for step in dis.get_instructions(each))
    variables = {step.argval for step in steps if step.opcode in _USES_OF_GLOBALS}
    return sorted(variables), {name for each in codes for name in each.co_names}
