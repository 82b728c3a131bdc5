"""Keeps the caller's world up to date, in case the next node raises.

While tracing, the model changes stand-ins for its mutable arguments, and graph values in its global and closure
variables. `flush` records the writes that carry those changes out.

    stats["calls"] += 1     # changes only the stand-in for the argument `stats`
    y = x.view(3, -1)       # this may raise, so the write to the real `stats` is recorded just before it
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import NamedTuple

from torch import fx

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.builder.side_effects import arguments
from astfx.capture.state import objects
from astfx.capture.state.journal import Global, LastVariableStore, Slot
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND
from astfx.ir import ops
from astfx.value import Value


class _Access(NamedTuple):
    read: Callable[..., Value]
    write: Callable[..., Value]


_BY_ATTRIBUTE = _Access(ops.read_state, ops.write_state)
_BY_KEY = _Access(operator.getitem, operator.setitem)


def flush(trace: Trace) -> None:
    """Write what has changed since the last node. Mutable objects wait for the end: the model may still change them."""
    changed, trace.arguments.unwritten = trace.arguments.unwritten, {}
    for key, value in changed.items():
        if key not in trace.homes:
            state = structures.contents(value), structures.attributes(value)
            arguments.write_back(trace, trace.arguments.origins[key], *state, lifting.escape, early=True)
    for slot, _ in trace.arguments.variables.values():
        if is_behind(trace, slot) and arguments.is_flat(slot.read()) and slot.read() is not UNBOUND:
            store(trace, slot, slot.read())


def begin(trace: Trace, slot: Slot) -> None:
    """Give a global or closure variable the value that it has when the graph is called."""
    first = slot.read()
    if first is UNBOUND:
        _note_written(trace, slot)
    else:
        load(trace, slot)
    trace.arguments.variables[slot.key] = slot, first


def load(trace: Trace, slot: Slot) -> None:
    access, place = _place(trace, slot)
    trace.journal.store(slot, trace.compute(access.read, *place, name=slot.name))
    _note_written(trace, slot)


def reload_all(trace: Trace) -> None:
    for slot, _ in trace.arguments.variables.values():
        if not is_behind(trace, slot) and slot.read() is not UNBOUND:
            load(trace, slot)


def is_behind(trace: Trace, slot: Slot) -> bool:
    """Whether the real variable may hold something else than the model has assigned."""
    return not objects.same(trace.last_stores.get(slot.key), (slot.read(),))


def store(trace: Trace, slot: Slot, value: Value) -> None:
    _note_written(trace, slot)
    access, place = _place(trace, slot)
    trace.emit("call_function", access.write, (*place, lifting.escape(trace, value)))


def _note_written(trace: Trace, slot: Slot) -> None:
    trace.journal.store(LastVariableStore(trace.last_stores, slot.key), (slot.read(),))


def _place(trace: Trace, slot: Slot) -> tuple[_Access, tuple[fx.Node, str]]:
    """How the graph gets at the variable, and the first arguments for that."""
    if not isinstance(slot, Global):
        return _BY_ATTRIBUTE, (trace.constant(slot.owner).node, "cell_contents")
    name = str(slot.table.get("__name__"))
    if getattr(sys.modules.get(name), "__dict__", None) is slot.table:
        return _BY_ATTRIBUTE, (trace.compute(ops.imported, name).node, slot.name)
    return _BY_KEY, (trace.constant(slot.table).node, slot.name)
