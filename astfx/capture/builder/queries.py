"""Questions about a graph value that facts may answer. None is "not known"; an answer is guarded as needed."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from astfx.capture.builder import guards
from astfx.capture.state.inference import kinds
from astfx.capture.state.inference.facts import Fact
from astfx.capture.state.trace import Known, Trace
from astfx.capture.state.values import GraphValue


def fact_of(trace: Trace, value: Any) -> Fact | None:
    """The fact of a graph value, unless the value may be None on this path."""
    fact = trace.facts.of(value.node)
    return (
        None
        if fact is None or (fact.optional and trace.path_facts.get((Known.IS_NONE, value.node)) is not False)
        else fact
    )


def type_of(trace: Trace, value: GraphValue) -> type | None:
    kind = trace.kinds.sure(value.node)
    if kind is None:
        fact = fact_of(trace, value)
        if fact is None or (fact.doubtful and not isinstance(fact.sample, (Tensor, tuple))):
            return None
        kind = kinds.kind_of_object(fact.sample)
    trace.facts.rely(value.node, "type")
    return kind


def is_none(trace: Trace, value: GraphValue) -> bool | None:
    known = trace.path_facts.get((Known.IS_NONE, value.node))
    if known is not None:
        return known
    kind = trace.kinds.of(value.node) or type_of(trace, value)
    if kind is not None and (
        value.node.op == "placeholder" or value.node in trace.facts.assumptions or value.node in trace.results
    ):
        trace.facts.rely(value.node, "type")
    if value.node.target is getattr and value.node in trace.kinds.presumed:  # its owner may be no tensor after all
        what = f"whether the attribute {value.node.args[1]!r} is None"
        guards.add(
            trace, trace.compute(operator.is_, value.node, None).node, False, what, "guarded", f"{what}: it is not"
        )
        trace.learn((Known.IS_NONE, value.node), False)
    return None if kind is None else kind is type(None)


def rank_of(trace: Trace, value: GraphValue) -> int | None:
    fact = fact_of(trace, value)
    if fact is None or fact.doubtful or not isinstance(fact.sample, Tensor):
        return None
    trace.facts.rely(value.node, "type", "rank", "length")
    return fact.sample.ndim


def length_of(trace: Trace, value: GraphValue) -> int | None:
    """The length of a tuple, where no input can change it."""
    if trace.kinds.of(value.node) in (Tensor, list, dict, set, str, range):
        return None
    fact = fact_of(trace, value)
    if fact is None or fact.open_ended or not isinstance(fact.sample, tuple):
        return None
    trace.facts.rely(value.node, "type", "rank", "length")
    return len(fact.sample)
