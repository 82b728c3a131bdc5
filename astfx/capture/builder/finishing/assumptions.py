"""What a trace read from Python and folded, so that a caller can tell when its graph has gone stale."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.model import qualified
from astfx.capture.state.provenance import global_names
from astfx.capture.state.reads import Reads
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND
from astfx.torch_private import modules

_DEEPEST_CONTAINER = 4


class Assumptions:
    """Make it once the trace's changes are undone. It refers to the model's objects, but not to the trace."""

    def __init__(self, trace: Trace) -> None:
        reads = trace.reads or Reads()
        self._entries: list[tuple[Any, Any, Any, str]] = []
        self._containers: list[tuple[Any, Any, str]] = []
        self._queries: list[tuple[Callable[[], Any], Any, str]] = [
            (query, value, "a mode of torch") for query, value in reads.settings
        ]
        self._assigned = set(trace.plan.state_names)
        seen: set[Any] = {*trace.plan.state, *trace.plan.variables, *trace.plan.shared}
        for owner, name in reads.attributes.values():
            is_definition = isinstance(owner, (type, types.ModuleType))
            if (id(owner), name) not in seen and (is_definition or trace.provenance.is_outside(owner)):
                described = getattr(owner, "__name__", "") if is_definition else type(owner).__name__
                prefix = trace.model.paths.get(id(owner), described)
                self._attribute(owner, name, f"`{qualified(prefix or 'self', name)}`", seen)
        for function in trace.provenance.entered:
            for name in global_names(function):
                self._entry(function.__globals__, name, f"the global `{name}`", seen)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
                if name != "__class__":
                    self._cell(cell, f"the closure variable `{name}`", seen)
        self._tensors = []
        if trace.tensors.are_guarded:
            tensors = (*trace.model.root.parameters(), *trace.model.root.buffers())
            self._tensors = [(tensor, tensor.dtype, tensor.device, tensor.shape) for tensor in tensors]

    def _attribute(self, owner: Any, name: str, label: str, seen: set[Any]) -> None:
        if name == "__dict__":
            if structures.is_record(owner) and id(owner) not in self._assigned:
                self._inside(structures.own_dict(owner), label, seen, _DEEPEST_CONTAINER)
            return
        if isinstance(owner, nn.Module):
            self._entry(modules.table_holding(owner, name), name, label, seen)
        elif not isinstance(owner, type):
            self._entry(structures.own_dict(owner), name, label, seen)
        member = objects.class_attribute(type(owner), name)
        if isinstance(member, types.MemberDescriptorType):
            self._queries.append((lambda: getattr(owner, name, UNBOUND), getattr(owner, name, UNBOUND), label))
        for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if name in vars(base):
                if (id(base), name) not in seen:
                    seen.add((id(base), name))
                    self._entries.append((vars(base), name, vars(base)[name], label))
                    self._inside(vars(base)[name], label, seen, _DEEPEST_CONTAINER)
                break

    def _cell(self, cell: types.CellType, label: str, seen: set[Any]) -> None:
        if id(cell) not in seen:
            seen.add(id(cell))
            held = objects.cell_contents(cell)
            self._queries.append((functools.partial(objects.cell_contents, cell), held, label))
            self._inside(held, label, seen, _DEEPEST_CONTAINER)

    def _entry(self, table: dict[str, Any], name: str, label: str, seen: set[Any]) -> None:
        if (id(table), name) not in seen:
            seen.add((id(table), name))
            value = table.get(name, UNBOUND)
            self._entries.append((table, name, value, label))
            self._inside(value, label, seen, _DEEPEST_CONTAINER)

    def _inside(self, value: Any, label: str, seen: set[Any], depth: int) -> None:
        if isinstance(value, np.ndarray) and id(value) not in seen:
            seen.add(id(value))
            self._queries.append((value.tobytes, value.tobytes(), label))
        elif depth and (isinstance(value, tuple) or structures.is_container(value) and id(value) not in seen):
            contents = structures.contents(value) or ()
            if not isinstance(value, tuple):
                seen.add(id(value))
                self._containers.append((value, contents, label))
            for part in contents:
                self._inside(part, label, seen, depth - 1)

    def changed(self) -> str | None:
        """A description of one thing that is no longer as the trace found it, or None."""
        for table, name, value, label in self._entries:
            if table.get(name, UNBOUND) is not value and not objects.same(table.get(name, UNBOUND), value):
                return label
        for container, contents, label in self._containers:
            if (contents or container) and not objects.same(structures.contents(container), contents):
                return f"the contents of {label}"
        for query, value, label in self._queries:
            if not objects.same(query(), value):
                return label
        for tensor, dtype, device, shape in self._tensors:
            if tensor.dtype is not dtype or tensor.shape != shape or tensor.device != device:
                return "the dtype, device or size of a parameter or buffer"
        return None
