"""The generators that are still suspended when the model's code has ended."""

from __future__ import annotations

import contextlib
import types

from astfx.capture.builder import node_effects
from astfx.capture.interpreter.control.generators import is_shared
from astfx.capture.state.blocks import Block
from astfx.capture.state.call_stack import location_of
from astfx.capture.state.signals import RunTimeError, Signal, TraceError, Unsupported
from astfx.capture.state.trace import Trace
from astfx.ir import modes
from astfx.value import Value


def _suspended(trace: Trace) -> list[types.GeneratorType[Value, None, None]]:
    sources = [getattr(cursor, "source", None) for cursor in trace.python.cursors.values()]
    generators = [each for each in sources if isinstance(each, types.GeneratorType) and each.gi_frame is not None]
    return [each for each in generators if not trace.provenance.is_outside(each)]


def _close(generator: types.GeneratorType[Value, None, None]) -> None:
    with contextlib.suppress(Exception, Signal, RunTimeError):
        generator.close()


def close_all(trace: Trace) -> None:
    """Close the suspended generators, whose `finally` clauses would otherwise run at some time after the trace."""
    for generator in _suspended(trace):
        _close(generator)


def check_abandoned(trace: Trace) -> None:
    """Refuse a suspended generator whose closing does anything.

    Python closes it when its last reference goes. The tracer cannot see that, since it holds references of its own.
    """
    for generator in _suspended(trace):
        if generator.gi_frame is None:  # closing another has closed it
            continue
        site, trial, mark = location_of(generator.gi_frame), Block(), trace.journal.mark()
        with trace.inside(trial):
            _close(generator)
        trace.failure = None
        changes = trace.journal.rewind(mark)
        leaves_mode = any(node.target is modes.exit_mode and node.args[0] not in trial.nodes for node in trial.nodes)
        is_seen = any(is_shared(change.slot, generator.gi_code) for change in changes.values())
        if leaves_mode or is_seen or node_effects.effects_in(trace, trial.nodes):
            reason = "a generator is abandoned inside a `with` or `try` that has yet to clean up"
            trace.signal(Unsupported(TraceError(reason, site, fix="run it to its end, or call its close()")))
