"""The objects and functions that a call of untraced code can get to.

The search goes by names. It starts at the callee and its arguments, and follows an attribute, a method or a global
only if some function found so far spells its name. Each new function brings new names, so it runs to a fixpoint.

    def forward(self, x):       # a leaf
        self.stats.note(x)      # leads to the object in `self.stats`, then to the method `note` of its class
                                # but not to `self.config`, unless `note` or a helper of it spells "config"

It does not enter torch, NumPy or the standard library, whose writes `writes` knows by name. Of other installed
packages it enters only the callee's own module and the methods of the objects that it meets. Going by names through a
whole library would find a write to nearly everything, and no configuration would stay folded.
"""

from __future__ import annotations

import collections
import functools
import logging
import types
from collections.abc import Iterable

import numpy as np
from torch import nn

from astfx import structures
from astfx.capture.interpreter.calls.untraced.writes import (
    ATTRIBUTE_TABLES,
    MUTATORS,
    SELF,
    Source,
    Writes,
    writes_of,
)
from astfx.capture.state import objects
from astfx.capture.state.plan import ANYTHING
from astfx.capture.state.values import Choice, MaybeUnbound
from astfx.installed import is_installed_file
from astfx.rewriting import original_code
from astfx.torch_private import modules
from astfx.value import Value

_ARGUMENT = "<argument>"
_ANY_ATTRIBUTE = ATTRIBUTE_TABLES | {"getattr", "attrgetter", "eval", "exec"}
_ANY_CHILD = frozenset("children named_children modules named_modules get_submodule apply train eval".split())
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_CHANGE_CONTENTS = frozenset(
    f"__{name}__" for name in "setitem delitem iadd isub imul itruediv ifloordiv imod ipow ior iand ixor".split()
)
_ONLY_DESCRIBE = (
    "__repr__",
    "__str__",
    "__eq__",
    "__hash__",
    "__reduce__",
    "__reduce_ex__",
    "__init_subclass__",
    "__setstate__",
    "__getstate__",
    "__del__",
)


def is_known_library(package: str) -> bool:
    """Whether the package's code is never searched, since what it changes is known."""
    return package in ("torch", "numpy", "astfx") or objects.is_standard(package)


class Reach:
    """What a call of `callee` with these arguments can get to, and which of that it may change."""

    def __init__(self, callee: Value, arguments: Iterable[Value]) -> None:
        self.arguments = list(arguments)
        self.functions: dict[types.FunctionType, Writes] = {}
        self.objects: dict[int, Value] = {}
        """The instances, containers, classes and Python modules, by id."""
        self.from_outside: list[Value] = []
        """What the functions find in their globals, which is therefore older than the trace."""
        self._names: set[str] = set()
        self._found_under: dict[str, dict[int, Value]] = collections.defaultdict(dict)
        self._changed: set[Source] = set()
        self._assigned_anywhere: set[str] = set()
        self._assigned_on_self: dict[types.FunctionType, set[str]] = {}
        self._of_library: set[int] = set()  # what a library's objects hold, which only a write by name counts against
        self._bases: dict[int, list[tuple[type, bool]]] = {}
        self._entry = callee.__func__ if type(callee) is types.MethodType else callee
        self._home = objects.scope_of(objects.unwrapped(callee))
        self._pending = [(_ARGUMENT, each) for each in (callee, *self.arguments)]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for each in list(self.objects.values()):  # the names may have grown since it was first looked at
                self._pending += [pair for pair in self._members(each) if self._is_new(*pair)]

    def _is_new(self, name: str, value: Value) -> bool:
        return not structures.is_atom(value) and id(value) not in self._found_under[name]

    def _visit(self, name: str, value: Value) -> None:
        if not self._is_new(name, value):
            return
        self._found_under[name][id(value)] = value
        cls = type(value)
        if issubclass(cls, logging.Logger):  # it leads to every other logger of the process, and none is graph state
            return
        if cls is types.FunctionType:
            self._enter(value)
        elif cls is types.BuiltinMethodType and value.__name__ in MUTATORS:  # such as a stored `log.append`
            self._changed.add(Source(name))
        elif not issubclass(cls, (*structures.DYNAMIC, structures.Internal, tuple, frozenset)):
            self.objects[id(value)] = value
            if structures.is_container(value) and structures.is_python_class(cls):
                self._found_under[SELF][id(value)] = value
        self._pending += [(name, each) for each in _held_by(value)]

    def _enter(self, function: types.FunctionType) -> None:
        package = objects.package_of(function)
        if function in self.functions or is_known_library(package):
            return
        writes = self.functions[function] = writes_of(original_code(function.__code__))
        self._names |= writes.named
        self._changed |= self._counted(function, writes.changed)
        self._assigned_anywhere |= {each.name for each in self._counted(function, set(map(Source, writes.attributes)))}
        if writes.own_attributes:
            self._assigned_on_self[function] = writes.own_attributes
        for name in writes.named & function.__globals__.keys():
            value = function.__globals__[name]
            if not self._is_foreign(value) and not _is_registry(value, function.__globals__):
                self.from_outside.append(value)
                self._pending.append((name, value))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._pending += [(name, each) for each in objects.cell_contents(cell)]
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._pending += [(_ARGUMENT, each) for each in defaults]

    def _counted(self, function: types.FunctionType, sources: set[Source]) -> set[Source]:
        """In the methods of a library's objects, a write counts only if it can be followed back to a name."""
        return {each for each in sources if each.name != ANYTHING} if self._is_foreign(function) else sources

    def _is_foreign(self, value: Value) -> bool:
        """Whether a global is a part of a library that the search does not enter."""
        if objects.is_instance(value, types.ModuleType):
            scope = structures.own_dict(value)
        elif type(value) is types.FunctionType or objects.is_instance(value, type):
            scope = objects.scope_of(objects.unwrapped(value))
        else:
            return False
        package = str(scope.get("__name__")).partition(".")[0]
        return is_known_library(package) or (_is_installed(scope) and scope is not self._home)

    def _members(self, owner: Value) -> list[tuple[str, Value]]:
        """The attributes and methods that the names lead to."""
        if objects.is_instance(owner, types.ModuleType):
            scope = {} if self._is_foreign(owner) else structures.own_dict(owner)
            found = [(name, scope[name]) for name in self._names & scope.keys() if not self._is_foreign(scope[name])]
            self.from_outside += [value for _, value in found]
            return found
        is_class, is_module = objects.is_instance(owner, type), objects.is_instance(owner, nn.Module)
        takes_all = not self._names.isdisjoint(_ANY_ATTRIBUTE)
        own = {} if is_class else structures.attributes(owner)
        if is_module:
            own = {name: value for name, value in own.items() if name not in modules.BOOKKEEPING}
            own |= modules.children(owner)
        takes_children = is_module and (objects.defines(type(owner), "__iter__") or bool(self._names & _ANY_CHILD))
        found = [
            (name, value)
            for name, value in own.items()
            if takes_all or name in self._names or (takes_children and objects.is_instance(value, nn.Module))
        ]
        if not is_class and self._names & {"type", "__class__"}:
            found.append(("__class__", type(owner)))
        cls = owner if is_class else type(owner)
        bases = self._searched_bases(cls)
        for base, is_foreign in bases:
            members = [pair for pair in vars(base).items() if self._may_use(owner, *pair)]
            is_spared = is_foreign and not is_module
            found += [pair for pair in members if not (is_spared and _assigns_any_attribute(pair[1]))]
            for name, member in members:
                if objects.is_instance(member, property) and name in self.assigned_on(owner):
                    found += [(name, member.fset), (name, member.fdel)]
        if not is_module and any(base is cls and is_foreign for base, is_foreign in bases):
            self._of_library.update(map(id, structures.walk([value for _, value in found])))
        return found

    def _searched_bases(self, cls: type) -> list[tuple[type, bool]]:
        """The class and its bases outside the known libraries, each with whether it is foreign."""
        if id(cls) not in self._bases:  # the fixpoint asks again for each instance in each of its iterations
            searched = (base for base in cls.__mro__ if not is_known_library(objects.package_of(base)))
            self._bases[id(cls)] = [(base, self._is_foreign(base)) for base in searched]
        return self._bases[id(cls)]

    def _may_use(self, owner: Value, name: str, member: Value) -> bool:
        """Python calls special methods, such as `__getitem__`, without the code spelling their names."""
        if name in self._names or not (name.startswith("__") and name.endswith("__")):
            return name in self._names
        if name in _CONSTRUCTORS:
            return objects.is_instance(owner, type) and id(owner) not in self._found_under["__class__"]
        if name in ("__copy__", "__deepcopy__"):
            return name.strip("_") in self._names
        if name in ("__setattr__", "__delattr__"):
            return bool(self.assigned_on(owner))
        if name in _CHANGE_CONTENTS:
            return id(owner) in self._changed_objects()
        return name not in _ONLY_DESCRIBE and objects.defines(type(member), "__get__")

    def assigned_on(self, owner: Value) -> set[str]:
        """The attributes of one of the objects that may be assigned or deleted."""
        found = set(self._assigned_anywhere)
        if not objects.is_instance(owner, (type, types.ModuleType)):
            for function, names in self._assigned_on_self.items():
                if _may_be_self(owner, function):
                    found |= names
        return found

    def changed_containers(self) -> list[Value]:
        """The containers and arrays whose contents may change."""
        changed = self._changed_objects().values()
        return [each for each in changed if structures.is_container(each) or objects.is_instance(each, np.ndarray)]

    def _changed_objects(self) -> dict[int, Value]:
        """Follow each target of a write back through its aliases, to the names under which objects were found."""
        aliases: dict[str, set[Source]] = collections.defaultdict(set)
        for function, writes in self.functions.items():
            for name, sources in writes.aliases.items():
                aliases[name] |= self._counted(function, sources)
            given = Source(_ARGUMENT if function is self._entry else ANYTHING)
            aliases[writes.parameter] |= self._counted(function, {given})
        for name, found in self._found_under.items():  # a call, or a property, gives what the function returns
            called = [each for each in found.values() if type(each) is types.FunctionType and each in self.functions]
            aliases[name].update(Source(self.functions[each].result) for each in called if name != _ARGUMENT)
        # A change to a copy does not reach the original, unless it is a change to one of the copy's items.
        pending = [(each.name, each.is_item) for each in self._changed if not each.is_copy]
        seen = set(pending)
        for name, is_item in pending:
            following = {(each.name, is_item or each.is_item) for each in aliases[name] if is_item or not each.is_copy}
            pending += following - seen
            seen |= following
        names = {name for name, _ in seen}
        changed = {key: each for name in sorted(names) for key, each in self._found_under[name].items()}
        if ANYTHING in names:
            changed |= {key: each for key, each in self.objects.items() if key not in self._of_library}
        return changed


def _assigns_any_attribute(member: Value) -> bool:
    """True of a configuration's `update(settings)`, which any call of a dict's `update` would otherwise lead to."""
    return type(member) is types.FunctionType and ANYTHING in writes_of(member.__code__).own_attributes


def _is_installed(scope: dict[str, Value]) -> bool:
    return is_installed_file(str(scope.get("__file__")))


def _is_registry(value: Value, scope: dict[str, Value]) -> bool:
    """Whether a global of an installed package is one of that package's own objects, such as its table of kernels."""
    return _is_installed(scope) and structures.is_record(value) and _is_installed(objects.scope_of(type(value)))


def _may_be_self(owner: Value, function: types.FunctionType) -> bool:
    """In a method, `self` is an instance of a class that has it. In another function it may be any object."""
    home = function.__qualname__.rpartition(".")[0]
    if not home or home.endswith("<locals>") or function.__name__ in structures.own_dict(owner):
        return True
    return any(
        base.__qualname__ == home or objects.unwrapped(vars(base).get(function.__name__)) is function
        for base in type(owner).__mro__
    )


def _held_by(value: Value) -> Iterable[Value]:
    """What code gets from the value without spelling a name: items, and the parts of callables."""
    cls = type(value)
    if cls is Choice or cls is MaybeUnbound:
        return value.options if cls is Choice else (value.value,)
    if cls is types.FunctionType:
        is_wrapper = "__wrapped__" in vars(value)
        return (value.__wrapped__, *objects.closed_over(value)) if is_wrapper else ()
    if cls is types.MethodType:
        return value.__func__, value.__self__
    if cls is types.BuiltinMethodType:
        return (objects.receiver_of(value),)
    if issubclass(cls, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if issubclass(cls, property):
        return (value.fget,)
    if issubclass(cls, functools.cached_property):
        return (value.func,)
    if issubclass(cls, (collections.UserDict, collections.UserList, collections.ChainMap)):
        return structures.attributes(value).values()
    if issubclass(cls, structures.DYNAMIC):
        return ()
    if issubclass(cls, (staticmethod, classmethod)):
        return (value.__func__,)
    return structures.contents(value) or (objects.static_attribute(value, "__wrapped__"),)
