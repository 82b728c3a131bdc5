"""What a handler sees of the variables that a failing body has assigned."""

from __future__ import annotations

import operator
from collections.abc import Hashable

from torch import fx
from torch.fx.node import Argument

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.state import objects
from astfx.capture.state.blocks import Block
from astfx.capture.state.journal import Slot
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNSET, Choice, GraphValue, Poison, join_bound, split_bound
from astfx.value import Value


class SavedVariables:
    """Run-time copies of the variables that a body assigns, so that a handler sees them as the error left them.

    Each variable gets a one-item list, made in `prologue` before the Try region, that holds `(is_bound, value)`. This
    object is called before each node that may raise, and records a store for each variable that has changed. The stores
    are removable: they stay only if a handler reads the list.
    """

    def __init__(self, trace: Trace, slots: list[Slot], moves_objects: bool) -> None:
        self._moves_objects = moves_objects
        self._trace, self._first = trace, [(slot, slot.read()) for slot in slots]
        self._cells: dict[Hashable, fx.Node] = {}
        self.prologue = Block()
        self.spoilt: set[Hashable] = set()
        self._unbound = {slot.key for slot, first in self._first if split_bound(first)[0] is not True}

    def __call__(self) -> None:
        trace = self._trace
        for slot, first in self._first:
            value, key = slot.read(), (self, slot.key)
            last = trace.last_stores.get(key, (first,) if slot.key not in self._cells else ())
            if slot.key in self.spoilt or (last and objects.same(last[0], value)):
                continue
            if not all(self._can_keep(split_bound(each)[1]) for each in (first, value)):
                self.spoilt.add(slot.key)
                continue
            if slot.key not in self._cells:
                with trace.inside(self.prologue):
                    self._cells[slot.key] = trace.compute(list, [self._pair(first)], name=f"{slot.name}_so_far").node
                trace.values.declare_unknown(self._cells[slot.key])
            if split_bound(value)[0] is not True:
                self._unbound.add(slot.key)
            cell = self._cells[slot.key]
            trace.attached.setdefault(cell, []).append(trace.compute(operator.setitem, cell, 0, self._pair(value)).node)
            trace.remember(key, (value,))

    def values(self) -> tuple[Value, ...]:
        return tuple(slot.read() for slot, _ in self._first)

    def _can_keep(self, value: Value) -> bool:
        return _can_copy(value) or (self._moves_objects and (objects.is_data(value) or structures.is_record(value)))

    def _pair(self, value: Value) -> tuple[Argument, ...]:
        return tuple(None if part is UNSET else lifting.escape(self._trace, part) for part in split_bound(value))

    def load(self, gone: Poison) -> None:
        trace = self._trace
        for slot, first in self._first:
            if slot.key in self.spoilt:
                trace.journal.store(slot, gone)
            elif slot.key in self._cells:
                pair = trace.compute(operator.getitem, self._cells[slot.key], 0).node
                is_bound, value = (trace.compute(operator.getitem, pair, index) for index in (0, 1))
                trace.values.declare_type(is_bound.node, bool)
                trace.journal.store(slot, join_bound(is_bound if slot.key in self._unbound else True, value, slot.name))
            else:
                trace.journal.store(slot, first)


def _can_copy(value: Value) -> bool:
    if type(value) is tuple:
        return all(map(_can_copy, value))
    if type(value) is Choice:
        return all(map(_can_copy, value.options))
    return (
        value is UNSET
        or type(value) is GraphValue
        or structures.is_atom(value)
        or (isinstance(value, structures.DYNAMIC) and not isinstance(value, fx.Proxy))
    )
