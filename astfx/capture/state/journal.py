"""The undo log of what the model's Python changes, so that a change can be observed and taken back.

A *slot* is any place that holds a value: a variable, an attribute, a dict's key, or all the items of a container.

    mark = journal.mark()           # x holds 1
    journal.store(x, 2)             # the trail gets (x, 1)
    journal.store(x, 3)             # x has been saved since the mark, so the trail stays as it is
    changes = journal.rewind(mark)  # x holds 1 again, and `changes` has Change(x, before=1, after=3)
    journal.redo(changes.values())  # x holds 3

Going back thus costs what was touched, not the size of the model. Assignments to variables run as ordinary Python and
call nothing, so whoever sets a mark touches the running function's variables at once (`Activation.touch`).
"""

from __future__ import annotations

import contextvars
import types
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
from torch import nn

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.entries import Entries
from astfx.capture.state.values import UNBOUND, GraphValue, VarArgs
from astfx.ir import ops
from astfx.torch_private import modules
from astfx.value import Value


class Slot:
    """A place that holds a value, or UNBOUND. Two Slot objects are the same place if their keys are equal.

    `born` is the journal's clock when the place came to exist, if that is known, and -1 for one older than the trace.
    """

    key: Hashable
    owner: Value
    name: str = ""
    born: int | None = None

    def read(self) -> Value:
        raise NotImplementedError

    def write(self, value: Value) -> None:
        raise NotImplementedError


class Variable(Slot):
    """A local or nonlocal variable, as its cell."""

    def __init__(self, cell: types.CellType, name: str, born: int | None) -> None:
        self.key, self.owner, self.name, self.born = id(cell), cell, name, born

    def read(self) -> Value:
        try:
            return self.owner.cell_contents
        except ValueError:
            return UNBOUND

    def write(self, value: Value) -> None:
        self.owner.cell_contents = value
        if value is UNBOUND:
            del self.owner.cell_contents


class Register(Slot):
    """A variable of the tracer's own, such as "this function has returned"."""

    def __init__(self, value: Value, name: str, born: int | None, owner: object = None) -> None:
        self.key, self.owner, self.name, self.born, self.value = id(self), owner, name, born, value

    def read(self) -> Value:
        return self.value

    def write(self, value: Value) -> None:
        self.value = value


class Flag(Register):
    """True until an exit or a taken arm makes it False. If only some arms of a branch do, it becomes a graph value.

    `activations` says how flags stand for `return`, `break` and `continue`.
    """

    is_retired = False
    """Whether its statement has ended, so that nothing will read it again."""


class Entry(Slot):
    """One key of a dict."""

    def __init__(self, table: dict[Value, Value], entry: Hashable) -> None:
        self.key, self.owner, self.table, self.entry = (id(table), entry), table, table, entry

    def read(self) -> Value:
        return self.table.get(self.entry, UNBOUND)

    def write(self, value: Value) -> None:
        if value is UNBOUND:
            self.table.pop(self.entry, None)
        else:
            self.table[self.entry] = value


class Global(Entry):
    born = -1

    def __init__(self, namespace: dict[str, Value], name: str) -> None:
        super().__init__(namespace, name)
        self.name = name


class PathFact(Entry):
    """Something the tracer has learnt on this path. Where paths disagree it is forgotten, not merged."""

    born = -1


class LastStore(PathFact):
    """What the graph last put in a place that it can overwrite. Unlike other knowledge, it goes out of date."""


class LastVariableStore(LastStore):
    """What the graph last put in a variable outside it. Each iteration of a loop ends with that up to date."""


class Attribute(Slot):
    """An attribute of an instance, a class or a torch module, stored with no descriptor or `__setattr__` involved."""

    def __init__(self, owner: Value, name: str, table: dict[str, Value] | None = None) -> None:
        self.owner, self.name = owner, name
        if table is None and isinstance(owner, nn.Module):
            table = modules.table_holding(owner, name)
        self.entry = None if table is None else Entry(table, name)
        self.key = (id(owner), name, id(table))

    def read(self) -> Value:
        if self.entry is not None:
            return self.entry.read()
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, UNBOUND)
        return structures.attributes(self.owner).get(self.name, UNBOUND)

    def write(self, value: Value) -> None:
        base: Value = type if isinstance(self.owner, type) else object
        if self.entry is not None:
            self.entry.write(value)
        elif value is not UNBOUND:
            base.__setattr__(self.owner, self.name, value)
        elif self.read() is not UNBOUND:
            base.__delattr__(self.owner, self.name)


class ContextVariable(Entry):
    """A `contextvars.ContextVar`, kept in a table for the length of the trace and never really set."""

    born = -1

    def __init__(self, variable: contextvars.ContextVar[Value], table: dict[Value, Value]) -> None:
        super().__init__(table, variable)
        self.name = variable.name


class Escaped(NamedTuple):
    """The state of an object that now lives elsewhere: in the graph, or in the object that it was merged into."""

    home: Value


class Homes(dict[int, Value]):
    """Where objects live now, by id. It keeps them alive, or a new object could take over an id and its home."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[object] = []


class Contents(Slot):
    """The items of a container as a tuple, the bytes of an array, or `Escaped` once the object lives elsewhere.

    For a dict with optional keys the tuple is an `Entries`. Any other object has no items, so this slot only says
    whether it has escaped.
    """

    def __init__(self, owner: Value, homes: Homes) -> None:
        self.key, self.owner, self.homes = (id(owner), "contents"), owner, homes

    def read(self) -> Value:
        if id(self.owner) in self.homes:
            home = self.homes[id(self.owner)]
            return home if type(home) is Entries else Escaped(home)
        if isinstance(self.owner, np.ndarray):
            return self.owner.tobytes()
        return structures.contents(self.owner) if structures.is_container(self.owner) else ()

    def write(self, value: Value) -> None:
        owner = self.owner
        if isinstance(value, (Escaped, Entries)):
            home = self.homes[id(owner)] = value.home if isinstance(value, Escaped) else value
            self.homes.kept.append(owner)
            if structures.is_container(owner) and isinstance(home, (GraphValue, Entries)):
                # Code that was not rewritten must not see stale items.
                mark = VarArgs(home)
                ops.refill(owner, [(mark, mark) if isinstance(owner, (dict, set)) else mark])
            return
        self.homes.pop(id(owner), None)
        if isinstance(owner, np.ndarray):
            if owner.tobytes() != value:
                owner[...] = np.frombuffer(value, owner.dtype).reshape(owner.shape)
        elif isinstance(owner, dict) and objects.same(
            tuple(dict(value)), tuple(structures.container_base(type(owner)).keys(owner))
        ):
            dict.update(owner, value)  # a loop may be iterating over it
        elif structures.is_container(owner):
            ops.refill(owner, value)


class Change(NamedTuple):
    slot: Slot
    before: Value
    after: Value

    @property
    def is_void(self) -> bool:
        return objects.same(self.before, self.after)


Changes = dict[Hashable, Change]


class Mark(NamedTuple):
    position: int
    clock: int


class Journal:
    def __init__(self) -> None:
        self.clock = 0
        self._trail: list[tuple[Slot, Value]] = []
        self._saved: set[Hashable] = set()
        self._firsts: dict[str, dict[Hashable, int]] = {}  # where each slot first stands in the trail, by its name
        self._indexed = 0  # how much of the trail `_firsts` covers
        self._unreported: dict[Hashable, Slot] = {}

    def touch(self, slot: Slot) -> None:
        """Call before a slot may change. One that is younger than every mark has nothing to go back to."""
        if slot.born != self.clock and slot.key not in self._saved:
            self._trail.append((slot, slot.read()))
            self._saved.add(slot.key)  # last, since after an interrupt a `finally` clause may still store here

    def store(self, slot: Slot, value: Value) -> None:
        self.touch(slot)
        slot.write(value)
        if type(slot) is Attribute:
            self._unreported[slot.key] = slot

    def mark(self) -> Mark:
        """A point to go back to. Marks nest: a rewind voids the marks that were set after its own."""
        self.clock += 1
        self._saved = set()
        return Mark(len(self._trail), self.clock)

    def touched_since(self, mark: Mark) -> Changes:
        """Each slot touched since the mark, with its value then and now. The two may be the same."""
        found: Changes = {}
        for slot, before in self._trail[mark.position :]:
            if slot.key not in found:
                found[slot.key] = Change(slot, before, slot.read())
        return found

    def touched_under(self, names: Iterable[str]) -> Changes:
        """The part of `touched_since(START)` whose slots have these names, at the cost of that part alone."""
        firsts = self._index()
        return self._changes_at(sorted(position for name in names for position in firsts.get(name, {}).values()))

    def attributes_to_report(self) -> Changes:
        """The attributes in `touched_since(START)` that may have changed since this was last asked."""
        firsts, slots, self._unreported = self._index(), self._unreported.values(), {}
        positions = [firsts.get(slot.name, {}).get(slot.key) for slot in slots]
        return self._changes_at(sorted(position for position in positions if position is not None))

    def _index(self) -> dict[str, dict[Hashable, int]]:
        for position in range(self._indexed, len(self._trail)):
            slot = self._trail[position][0]
            self._firsts.setdefault(slot.name, {}).setdefault(slot.key, position)
        self._indexed = len(self._trail)
        return self._firsts

    def _changes_at(self, positions: Iterable[int]) -> Changes:
        entries = (self._trail[position] for position in positions)
        return {slot.key: Change(slot, before, slot.read()) for slot, before in entries}

    def rewind(self, mark: Mark) -> Changes:
        """Undo all that changed since the mark, and give those changes. The mark can be used again."""
        touched = self.touched_since(mark)
        changes = {key: change for key, change in touched.items() if not change.is_void}
        for change in changes.values():
            change.slot.write(change.before)
            if type(change.slot) is Attribute:
                self._unreported[change.slot.key] = change.slot
        for position in range(mark.position, self._indexed):
            slot = self._trail[position][0]
            if self._firsts[slot.name].get(slot.key) == position:
                del self._firsts[slot.name][slot.key]
        self._indexed = min(self._indexed, mark.position)
        self.mark()  # first, so that no slot counts as saved once its entry has gone
        del self._trail[mark.position :]
        return changes

    def redo(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.store(change.slot, change.after)


START = Mark(0, 0)
