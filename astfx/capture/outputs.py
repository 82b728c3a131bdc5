"""The two ends of a call: lasting variables are loaded and stored, arguments written back, the result lifted."""

from __future__ import annotations

import collections
import operator
import sys
from typing import Any

from astfx.capture import lifting, objects
from astfx.capture.journal import Global, Slot
from astfx.capture.trace import Trace
from astfx.capture.values import UNBOUND, GraphValue, Maybe
from astfx.ir import checks, ops


def _place(trace: Trace, slot: Slot) -> tuple[Any, Any, tuple[Any, str]]:
    """The functions that read and write a global or closure variable, and their first arguments."""
    if not isinstance(slot, Global):
        return ops.read_state, ops.write_state, (trace.constant(slot.owner).node, "cell_contents")
    name = slot.table.get("__name__")
    if getattr(sys.modules.get(name), "__dict__", None) is slot.table:  # type: ignore[arg-type]
        return ops.read_state, ops.write_state, (trace.compute(ops.imported, name).node, slot.name)
    return operator.getitem, operator.setitem, (trace.constant(slot.table).node, slot.name)


def begin(trace: Trace) -> dict[Slot, Any]:
    """Put graph values in the places that outlive a call. Gives the variables among them, for `finish`."""
    for container in trace.plan.shared.values():
        trace.homes[id(container)] = trace.constant(container)
    nodes = [origin.node for origin in trace.arguments.origins.values()]
    if len({trace.kinds.of(node) for node in nodes}) < len(nodes):
        trace.arguments.distinct = trace.compute(checks.guard_distinct, *nodes).node
    loaded = {}
    for slot in trace.plan.variables.values():
        read, _, place = _place(trace, slot)
        loaded[slot] = UNBOUND if slot.read() is UNBOUND else trace.compute(read, *place, name=slot.name)
        trace.journal.store(slot, loaded[slot])
    return loaded


def finish(trace: Trace, loaded: dict[Slot, Any], result: Any) -> Any:
    """The node argument for the result."""
    for slot, first in loaded.items():
        if slot.read() is not first:
            _, write, place = _place(trace, slot)
            trace.emit("call_function", write, (*place, lifting.escape(trace, slot.read())))
    for origin in list(trace.arguments.origins.values()):
        is_changed = trace.resolve(origin.stand_in) is not origin.stand_in
        lifting.escape(trace, origin.stand_in)
        if is_changed or origin.written:
            trace.spare.discard(trace.arguments.distinct)
    for cell, held, name in trace.python.closures:
        if not any(_is_still(trace, now, held) for now in objects.cell_contents(cell)):
            trace.refuse(
                f"the graph keeps a closure over {name!r}, which is assigned again later",
                "pass it as a default argument",
            )
    uses: collections.Counter[int] = collections.Counter()
    _count(trace, result, uses)
    return _spelled_out(trace, result, uses)


def _is_still(trace: Trace, now: Any, held: Any) -> bool:
    """Whether a variable has this value wherever it is bound, as one that a single arm assigns does."""
    now = now.value if type(now) is Maybe else now
    if objects.same(now, held):
        return True
    if type(now) is not GraphValue or now.node not in trace.results or trace.results[now.node][0].kind == "while":
        return False
    return all(_is_still(trace, trace.value_of(each), held) for each in trace.facts.alternatives(now.node))


def _count(trace: Trace, value: Any, uses: collections.Counter[int]) -> None:
    if isinstance(value, tuple) or objects.is_record(value):
        uses[id(value)] += 1
        if uses[id(value)] == 1 or isinstance(value, tuple):
            for part in objects.parts(value):
                _count(trace, part, uses)


def _spelled_out(trace: Trace, value: Any, uses: collections.Counter[int]) -> Any:
    """Lists and dicts that nothing else refers to stand in the output as torch.fx has them."""
    value = trace.resolve(value)
    if type(value) is tuple:
        return tuple([_spelled_out(trace, item, uses) for item in value])
    if type(value) in (list, dict) and uses[id(value)] == 1 and not trace.ages.is_outside(value):
        if type(value) is list:
            return [_spelled_out(trace, item, uses) for item in value]
        if all(type(key) in objects.LITERALS for key in value):
            return {key: _spelled_out(trace, item, uses) for key, item in value.items()}
    return lifting.escape(trace, value)
