"""The two ends of a call: lasting variables are loaded and stored, arguments written back, the result lifted."""

from __future__ import annotations

import collections
from typing import Any

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.builder.side_effects import write_through
from astfx.capture.interpreter.control import forks
from astfx.capture.state import objects
from astfx.capture.state.journal import Slot
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, GraphValue, MaybeUnbound, split_bound
from astfx.ir import checks


def begin(trace: Trace) -> None:
    """Put graph values in the places that outlive a call."""
    for container in trace.plan.shared.values():
        trace.homes[id(container)] = trace.constant(container)
    nodes = [origin.node for origin in trace.arguments.origins.values()]
    if len({trace.values.peek_type(node) for node in nodes}) < len(nodes):
        trace.arguments.distinct = trace.compute(checks.guard_distinct, *nodes).node
    for slot in trace.plan.variables.values():
        write_through.begin(trace, slot)


def _store_variable(trace: Trace, slot: Slot, first: Any) -> None:
    is_bound, value = split_bound(slot.read())
    if is_bound is not True and first is not UNBOUND:
        trace.refuse(f"the variable {slot.name!r} outlives the call and is deleted", "set it to None instead")
    forks.branch(trace, is_bound, lambda: write_through.store(trace, slot, value), lambda: None)


def finish(trace: Trace, result: Any) -> Any:
    """The node argument for the result."""
    for slot, first in trace.arguments.variables.values():
        if write_through.is_behind(trace, slot):
            _store_variable(trace, slot, first)
    for origin in list(trace.arguments.origins.values()):
        is_changed = trace.resolve(origin.stand_in) is not origin.stand_in
        lifting.escape(trace, origin.stand_in)
        if is_changed or origin.written:
            trace.removable.discard(trace.arguments.distinct)
    for cell, held, name in trace.python.closures:
        if not any(_is_still(trace, now, held) for now in objects.cell_contents(cell)):
            trace.refuse(
                f"the graph keeps a closure over {name!r}, which is assigned again later",
                "pass it as a default argument",
            )
    for cell, held, name, site in trace.python.recomputed:
        if not all(_is_still(trace, now, held) for now in objects.cell_contents(cell)):
            detail = f"the model's backward pass runs this checkpoint with a later value of {name!r}"
            trace.note("differs", f"{detail}; pass it as an argument", site=site)
    return _spelled_out(trace, result, _shared_in(result))


def _is_still(trace: Trace, now: Any, held: Any) -> bool:
    """Whether a variable has this value wherever it is bound, as one that a single arm assigns does."""
    now = now.value if type(now) is MaybeUnbound else now
    if objects.same(now, held):
        return True
    if type(now) is not GraphValue or now.node not in trace.results or trace.results[now.node][0].kind == "while":
        return False
    return all(_is_still(trace, trace.value_of(each), held) for each in trace.alternatives(now.node))


def _shared_in(result: Any) -> set[int]:
    """The ids of the objects that the result leads to in more than one way."""
    found = list(structures.walk(result))
    uses = collections.Counter(map(id, found))
    return set(map(id, structures.walk([each for each in found if uses[id(each)] > 1])))


def _spelled_out(trace: Trace, value: Any, shared: set[int]) -> Any:
    """Lists and dicts that nothing else refers to stand in the output as torch.fx has them."""
    value = trace.resolve(value)
    if type(value) is tuple:
        return tuple([_spelled_out(trace, item, shared) for item in value])
    if type(value) in (list, dict) and id(value) not in shared and not trace.provenance.is_outside(value):
        if type(value) is list:
            return [_spelled_out(trace, item, shared) for item in value]
        if all(type(key) in structures.LITERALS for key in value):
            return {key: _spelled_out(trace, item, shared) for key, item in value.items()}
    return lifting.escape(trace, value)
