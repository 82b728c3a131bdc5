"""Whether an object existed before the trace, or before a mark.

Only a change to an older object is an effect. Objects that the tracer saw being made have a birth date; any other is
old if something older leads to it.

    self.log.append(1)      # the model leads to this list, so it is old, and the change is a side effect
    rows = sorted(sizes)    # C code has made this list unseen, and nothing old leads to it, so it is new
    self.rows = rows        # it stays new: the search uses what `self` referred to when the trace began
"""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Iterable, Iterator

import numpy as np
from torch import fx, nn

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.call_stack import ATTEMPT_FRAME, PACKAGE
from astfx.capture.state.journal import START, Attribute, Contents, Escaped, Global, Journal, Mark, Slot, Variable
from astfx.capture.state.values import Choice, MaybeUnbound
from astfx.rewriting import is_rewritten
from astfx.rewriting.compiling import all_codes
from astfx.structures import DYNAMIC, LITERALS
from astfx.torch_private import modules
from astfx.value import Value

_DEAD_ENDS = (*DYNAMIC, types.ModuleType, types.FrameType, types.TracebackType, types.CodeType, fx.Tracer, fx.Node)
_PLAIN_MEMBERS = frozenset({*LITERALS, types.FunctionType, property})  # most of a class, and quick to tell
_LEAD_TO_EVERYTHING = ("logging", "typing", "astfx")


def global_names(function: types.FunctionType) -> Iterator[str]:
    scope = function.__globals__
    return (name for code in all_codes(function.__code__) for name in code.co_names if name in scope)


def _referents(value: Value) -> Iterable[Value]:
    cls = type(value)
    if issubclass(cls, (Choice, MaybeUnbound)):
        return value.options if issubclass(cls, Choice) else (value.value,)
    if issubclass(cls, structures.Internal):
        return value.holds()
    if issubclass(cls, types.FunctionType):
        return (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value) or None)
    if issubclass(cls, types.GeneratorType):
        return value.gi_frame.f_locals.values() if value.gi_frame else ()
    if issubclass(cls, type):
        package = objects.package_of(value)
        if package in ("torch", "astfx") or objects.is_standard(package):
            return ()
        members = [item for item in vars(value).values() if type(item) not in _PLAIN_MEMBERS]
        return [*value.__bases__, *(item for item in members if not objects.defines(type(item), "__get__"))]
    if issubclass(cls, np.ndarray):
        return (value.base,)
    if issubclass(cls, _DEAD_ENDS) or str(cls.__module__).partition(".")[0] in _LEAD_TO_EVERYTHING:
        return ()
    return (structures.own_dict(value) or None, *gc.get_referents(value))


def reach(roots: Iterable[Value], found: dict[int, Value], skip: dict[int, Value], earlier: dict[int, Value]) -> None:
    """Add to `found`, by id, all that the roots lead to. `earlier` overrides what some objects refer to."""
    stack = list(roots)
    while stack:
        value = stack.pop()
        key, cls = id(value), type(value)
        if cls in LITERALS or key in found or key in skip:
            continue
        found[key] = value
        if key in earlier:
            stack.extend(earlier[key])
        elif issubclass(cls, nn.Module):
            own = vars(value)
            found[id(own)] = own
            if id(own) in earlier:
                stack.extend(earlier[id(own)])
            else:
                stack.extend([item for name, item in own.items() if name not in modules.BOOKKEEPING or item])
            stack.append(cls)
        elif cls in (dict, list, tuple):
            stack.extend(gc.get_referents(value))
        elif not issubclass(cls, DYNAMIC) or issubclass(cls, (Choice, MaybeUnbound)):
            stack.extend(_referents(value))


class Provenance:
    def __init__(self, journal: Journal, root: Value) -> None:
        self._journal = journal
        self._births: dict[int, tuple[int, Value]] = {}
        self._outside: dict[int, Value] = {}
        self._roots: list[Value] = [root]
        self._functions: list[types.FunctionType] = []
        self._rewrites: list[types.CodeType] = []
        self._inner_codes: set[int] = set()
        self.entered: list[types.FunctionType] = []

    def new(self, value: Value) -> Value:
        """Note that the object has just been made."""
        self._births[id(value)] = (self._journal.clock, value)
        return value

    def born(self, value: object) -> int | None:
        birth = self._births.get(id(value))
        return None if birth is None else birth[0]

    def add_root(self, value: object) -> None:
        """Note an object that came from outside the trace."""
        if id(value) not in self._outside:
            self._roots.append(value)

    def add_function(self, function: types.FunctionType) -> None:
        """Note a function that is entered. The globals that it names are old, and so is what it closes over."""
        self._functions.append(function)
        self.entered.append(function)

    def add_rewrite(self, code: types.CodeType) -> None:
        """Note code that the trace runs. The functions that it defines are new, also as methods of a local class."""
        self._rewrites.append(code)

    def is_outside(self, value: object) -> bool:
        """Whether the object was there before the trace began."""
        return id(value) not in self._births and id(value) in self.outside()

    def outside(self) -> dict[int, Value]:
        if self._roots or self._functions:
            earlier, variables = self._state_at_start()
            self._inner_codes.update(id(inner) for code in self._rewrites for inner in all_codes(code))
            for function in self._functions:
                scope = function.__globals__
                self._roots += [variables.get((id(scope), name), scope[name]) for name in global_names(function)]
                if not is_rewritten(function.__code__) and id(function.__code__) not in self._inner_codes:
                    self._roots.append(function)
            reach(self._roots, self._outside, self._births, earlier)
            self._roots, self._functions, self._rewrites = [], [], []
        return self._outside

    def _state_at_start(self) -> tuple[dict[int, Value], dict[Value, Value]]:
        """What the objects changed so far referred to at first, and the first values of changed globals."""
        earlier: dict[int, Value] = {}
        tables: dict[int, dict[str, Value]] = {}
        variables = {}
        for slot, before, _ in self._journal.touched_since(START).values():
            if isinstance(slot, Global):
                variables[slot.key] = before
            elif isinstance(slot, Attribute):
                holder = slot.owner if slot.entry is None else slot.entry.table
                if id(holder) not in tables:
                    is_table = slot.entry is not None
                    tables[id(holder)] = dict(holder if is_table else structures.attributes(holder))
                    earlier[id(holder)] = tables[id(holder)].values()
                tables[id(holder)][slot.name] = before
            elif isinstance(slot, Variable):
                earlier[id(slot.owner)] = (before,)
            elif isinstance(slot, Contents) and not isinstance(before, Escaped) and structures.is_container(slot.owner):
                earlier[id(slot.owner)] = (*before, structures.own_dict(slot.owner))
        return earlier, variables

    def reachable_now(self, homes: dict[int, Value]) -> dict[int, Value]:
        """What the running code can reach, apart from what is outside."""
        roots: list[Value] = [home for home in homes.values() if not isinstance(home, DYNAMIC)]
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_name != ATTEMPT_FRAME:
            if is_rewritten(frame.f_code) or not frame.f_code.co_filename.startswith(PACKAGE):
                roots += frame.f_locals.values()
            frame = frame.f_back
        outside = self.outside()
        for slot, _, now in self._journal.touched_since(START).values():
            if slot.born == -1 or id(slot.owner) in outside:
                roots.append(now)
        found: dict[int, Value] = {}
        reach([*roots, *(value for born, value in self._births.values() if born == -1)], found, outside, {})
        return found

    def keep_old(self, value: object) -> None:
        """Note an object of the trace's own that is older than every mark, as the stand-in for an argument is."""
        self._births[id(value)] = (-1, value)


class Past:
    """Answers for one mark. Ask only while the journal is rewound to it."""

    def __init__(self, provenance: Provenance, mark: Mark, homes: dict[int, Value]) -> None:
        self._provenance, self._mark, self._homes = provenance, mark, homes
        self._reachable: dict[int, Value] | None = None

    def has(self, value: object) -> bool:
        born = self._provenance.born(value)
        if born is not None:
            return born < self._mark.clock
        if self._provenance.is_outside(value):
            return True
        if self._reachable is None:
            self._reachable = self._provenance.reachable_now(self._homes)
        return id(value) in self._reachable

    def has_slot(self, slot: Slot) -> bool:
        return self.has(slot.owner) if slot.born is None else slot.born < self._mark.clock
