"""The generators that a call leaves suspended.

Python closes one when its last reference goes, which the tracer cannot see, since it holds references of its own.
"""

from __future__ import annotations

import contextlib
import types
from typing import Any

from astfx.capture.basics.blocks import Block
from astfx.capture.basics.journal import Attribute, Contents, Global, Slot, Variable
from astfx.capture.basics.limits import Limit, RunTimeError, Signal, TraceError, location_of
from astfx.capture.nodes import hazards
from astfx.capture.nodes.trace import Trace
from astfx.ir import modes


def _suspended(trace: Trace) -> list[Any]:
    sources = [getattr(cursor, "source", None) for cursor in trace.python.cursors.values()]
    generators = [each for each in sources if isinstance(each, types.GeneratorType) and each.gi_frame is not None]
    return [each for each in generators if not trace.ages.is_outside(each)]


def _close(generator: Any) -> None:
    with contextlib.suppress(Exception, Signal, RunTimeError):
        generator.close()


def close_all(trace: Trace) -> None:
    """Their `finally` clauses would otherwise run after the trace, at some collection of garbage."""
    for generator in _suspended(trace):
        _close(generator)


def check_abandoned(trace: Trace) -> None:
    """Refuse if closing one does anything, since it then matters when that happens."""
    for generator in _suspended(trace):
        if generator.gi_frame is None:  # closing another has closed it
            continue
        site, trial, mark = location_of(generator.gi_frame), Block(), trace.journal.mark()
        with trace.inside(trial):
            _close(generator)
        trace.failure = None
        changes = trace.journal.rewind(mark)
        leaves_mode = any(node.target is modes.exit_mode and node.args[0] not in trial.nodes for node in trial.nodes)
        is_seen = any(_is_shared(change.slot, generator.gi_code) for change in changes.values())
        if leaves_mode or is_seen or hazards.effects_in(trace, trial.nodes):
            reason = "a generator is abandoned inside a `with` or `try` that has yet to clean up"
            trace.signal(Limit(TraceError(reason, site, fix="run it to its end, or call its close()")))


def _is_shared(slot: Slot, code: types.CodeType) -> bool:
    return (
        slot.name in code.co_freevars if isinstance(slot, Variable) else isinstance(slot, (Attribute, Contents, Global))
    )
