"""`Values`' questions about a graph value, with what the tests on the current path have shown added.

An argument `mask: Tensor | None` has no one type or rank, but inside `if mask is not None:` it has both. Each function
gives None where the answer is not known, and otherwise records what it rests on, so that it gets its guard.
"""

from __future__ import annotations

import operator

from astfx.analysis.abstract import Basis
from astfx.capture.builder import guards
from astfx.capture.state.trace import Known, Trace
from astfx.capture.state.values import GraphValue


def _may_be_none(trace: Trace, value: GraphValue) -> bool:
    return trace.path_facts.get((Known.IS_NONE, value.node)) is not False


def type_of(trace: Trace, value: GraphValue) -> type | None:
    if trace.path_facts.get((Known.IS_NONE, value.node)):
        return type(None)
    return trace.values.type_of(value.node, _may_be_none(trace, value))


def is_optional(trace: Trace, value: GraphValue) -> bool:
    """Whether more would be known of the value after a test for None. It is a heuristic, and records nothing."""
    if trace.values.peek_type(value.node) is not None or not _may_be_none(trace, value):
        return False
    known = trace.values.peek(value.node)
    return known is not None and known.may_be_none


def rank_of(trace: Trace, value: GraphValue) -> int | None:
    return trace.values.rank_of(value.node, _may_be_none(trace, value))


def length_of(trace: Trace, value: GraphValue) -> int | None:
    return trace.values.length_of(value.node, _may_be_none(trace, value))


def is_none(trace: Trace, value: GraphValue) -> bool | None:
    node = value.node
    known = trace.path_facts.get((Known.IS_NONE, node))
    if known is not None:
        return known
    if node.target is getattr and trace.values.peek_inferred_type(node).basis & Basis.PRESUMED:
        # Any object may have a `device` or a `shape` that is None, so this presumption gets a guard.
        what = f"whether the attribute {node.args[1]!r} is None"
        guards.add(trace, trace.compute(operator.is_, node, None).node, False, what, "guarded", f"{what}: it is not")
        trace.learn((Known.IS_NONE, node), False)
    return trace.values.is_none(node)
