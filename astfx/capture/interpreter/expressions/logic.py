"""`and`, `or` and comparison chains: branches within an expression."""

from __future__ import annotations

from astfx.capture.builder import folding
from astfx.capture.builder.side_effects import write_through
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.expressions import operators
from astfx.capture.state.blocks import Block
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue
from astfx.runtime.protocol import Thunk
from astfx.value import Value

_DEEPEST_OPERANDS = 4


def short_circuit(trace: Trace, stop_on: bool, as_test: bool, value: Value, rest: tuple[Thunk, ...]) -> Value:
    """`or` if `stop_on`, else `and`. The first few staged operands nest, so that each knows how those before came out.

    `as_test` says that only the result's truth is used.
    """
    while rest:
        if as_test and folding.needs_guard(trace, value) and _gives_anyway(trace, stop_on, rest):
            return stop_on
        test = forks.truth(trace, value)
        if test is stop_on:
            return test if as_test else value
        if isinstance(test, bool):
            value, rest = rest[0](), rest[1:]
        else:
            value, rest = _staged(trace, stop_on, as_test, value, test, rest), rest[_DEEPEST_OPERANDS:]
    return forks.truth(trace, value) if as_test else value


def _staged(
    trace: Trace, stop_on: bool, as_test: bool, value: Value, test: GraphValue, rest: tuple[Thunk, ...]
) -> Value:
    def stop() -> Value:
        is_bool = test is value and trace.values.is_a_without_guard(test.node, bool)
        return stop_on if as_test or is_bool else value

    def go_on() -> Value:
        return short_circuit(trace, stop_on, as_test, rest[0](), rest[1:_DEEPEST_OPERANDS])

    return forks.branch(trace, test, stop, go_on) if stop_on else forks.branch(trace, test, go_on, stop)


def _gives_anyway(trace: Trace, outcome: bool, operands: tuple[Thunk, ...]) -> bool:
    """Whether the later operands decide by themselves, as a setting that is off does after `self.training and`."""
    write_through.flush(trace)  # the trial's nodes are dropped
    trial, mark, depth = Block(follows=trace.block), trace.journal.mark(), len(trace.open_sites)
    try:
        with trace.inside(trial):
            tests = (forks.truth(trace, operand()) for operand in operands)
            found = next((test for test in tests if test is not (not outcome)), None)
    except Exception:  # it will raise again when it is evaluated for good
        found = None
    del trace.open_sites[depth:]
    changes = trace.rewind(mark, trace.past(mark))
    return found is outcome and not changes and all(node in trace.removable for node in trial.nodes)


def chain(trace: Trace, first: Value, name: str, operand: Thunk, *links: Value) -> Value:
    """`first < operand() < ...`, where `links` holds each further comparison's name and operand."""
    following = operand()
    outcome = operators.binary(trace, name, first, following)
    return short_circuit(trace, False, False, outcome, (lambda: chain(trace, following, *links),)) if links else outcome
