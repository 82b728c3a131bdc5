"""Writes that outlive a call. One attempt finds them; the next makes them state that the graph reads and writes.

    self.steps += 1
    return x * self.steps

Attempt 1 runs this as Python: it folds `steps`, and the journal sees the assignment. At its end `plan_lasting_writes`
finds that an old object was left changed, and adds the attribute to the plan. The journal undoes the change, and
attempt 2 records a read and a write (see `attribute_state`). What the model sets and then resets is no change, and
stays folded.
"""

from __future__ import annotations

import numbers
import types

import numpy as np
import torch
from torch import Tensor, nn

from astfx import structures
from astfx.capture.builder.side_effects import cached_results
from astfx.capture.state import objects
from astfx.capture.state.journal import START, Attribute, Change, Contents, Escaped, Global, Slot, Variable
from astfx.capture.state.signals import Retrace, TraceError, Unsupported
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND


def _is_memo_value(value: object) -> bool:
    return not isinstance(value, numbers.Number) and not objects.holds_dynamic(value)


def is_memo(trace: Trace, change: Change) -> bool:
    """Whether the change only fills a registry or cache outside the model, which is no effect of the model."""
    slot, before, after = change
    if isinstance(slot, Global) or (isinstance(slot, Attribute) and isinstance(slot.owner, (type, types.ModuleType))):
        return (before is None or before is UNBOUND) and _is_memo_value(after)
    if (
        not isinstance(slot, Contents)
        or not isinstance(slot.owner, (dict, set))
        or isinstance(after, Escaped)
        or isinstance(before, Escaped)
    ):
        return False
    if isinstance(slot.owner, dict):
        only_adds = objects.same(before, after[: len(before)]) and all(
            _is_memo_value(value) for _, value in after[len(before) :]
        )
    else:
        only_adds = not objects.holds_dynamic(after) and set(before) <= set(after)
    return only_adds and trace.provenance.is_outside(slot.owner) and not _belongs_to_model(trace, slot.owner)


def _belongs_to_model(trace: Trace, container: object) -> bool:
    held = [item for module in trace.model.modules.values() for item in vars(module).values()]
    return any(each is container for each in structures.walk(held))


def plan_lasting_writes(trace: Trace) -> None:
    """Add to the plan each place that existed before the trace and that some path leaves changed."""
    start = trace.journal.touched_since(START)
    changes = list(start.values())
    for abandoned in trace.errors.abandoned:
        changes += [
            change._replace(before=start[key].before) if key in start else change for key, change in abandoned.items()
        ]
    for change in changes:
        plan_write(trace, change)
    cached_results.plan_changed(trace)


def plan_write(trace: Trace, change: Change) -> None:
    """Have the graph make this change from the next attempt on, if its place existed before the trace."""
    slot = change.slot
    if not isinstance(slot, (Attribute, Contents, Variable, Global)) or change.is_void:
        return
    if _puts_method_back(change) or (isinstance(slot, Variable) and slot.born is not None):
        return
    is_outside = (
        isinstance(slot, Global) or id(slot.owner) in trace.model.paths or trace.provenance.is_outside(slot.owner)
    )
    if is_outside and not is_memo(trace, change):
        _plan(trace, change)


def _puts_method_back(change: Change) -> bool:
    """Whether an object is left holding the method that its class gave it before, as after a temporary patch."""
    slot, before, after = change
    is_own = type(slot) is Attribute and type(after) is types.MethodType and after.__self__ is slot.owner
    return is_own and before is UNBOUND and after.__func__ is objects.class_attribute(type(slot.owner), slot.name)


def _plan(trace: Trace, change: Change) -> None:
    slot, plan = change.slot, trace.plan
    if isinstance(slot, Attribute):
        make_state(trace, slot.owner, slot.name)
    elif isinstance(slot, Contents):
        if id(slot.owner) in trace.python.tables or id(slot.owner) in plan.shared:
            owner = trace.python.tables.get(id(slot.owner))
            what = (
                f"the hooks or tables of a {type(owner).__name__}"
                if isinstance(owner, nn.Module)
                else "an object's __dict__"
            )
            raise Unsupported(
                TraceError(
                    f"the model changes {what} while it runs",
                    fix="run the model once, or make this change, before tracing",
                )
            )
        plan.shared[id(slot.owner)] = slot.owner
        trace.is_outdated = True
    else:
        make_variable(trace, slot)


def make_variable(trace: Trace, slot: Slot) -> None:
    if slot.key not in trace.plan.variables:
        trace.plan.variables[slot.key] = slot
        trace.is_outdated = True


def make_state(trace: Trace, owner: object, name: str) -> None:
    """Have the graph read and write this attribute. If that is new, this attempt only serves to find more."""
    if (id(owner), name) not in trace.plan.state:
        trace.plan.state[id(owner), name] = owner
        trace.plan.state_names.setdefault(id(owner), set()).add(name)
        trace.is_outdated = True


def share_if_view_of_tensor(trace: Trace, array: np.ndarray) -> None:
    """An array that has the memory of one of the model's tensors changes with it, so its items cannot be folded."""
    if id(array) in trace.plan.shared or not array.size or not trace.provenance.is_outside(array):
        return
    with trace.paused():
        tensors = [Attribute(place.owner, place.name).read() for place in trace.model.places.values()]
        plain = [each for each in tensors if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided]
        storages = [each.untyped_storage() for each in plain if each.is_cpu]
        if any(0 <= array.ctypes.data - each.data_ptr() < each.nbytes() for each in storages):
            trace.plan.shared[id(array)] = array
            trace.is_outdated = True


def expect_attributes(trace: Trace, owner: object, names: set[str]) -> None:
    """Untraced code may give the object these attributes, which its `__dict__` does not have so far."""
    if not names <= trace.plan.expected.get(id(owner), set()):
        trace.plan.expected.setdefault(id(owner), set()).update(names)
        trace.is_outdated = True


def expect_ranks_to_change(trace: Trace) -> None:
    if not trace.plan.ranks_change:
        trace.plan.ranks_change = True
        trace.signal(Retrace())
