"""Going on after something unsupported, in an attempt that only scouts for what the plan lacks.

Starting again for each of N opaque functions or specialized lines would trace the model N times. So once that has
happened a few times, the driver sends a scout: an attempt whose graph is thrown away. It marks the journal at each
call. When the callee is unsupported, the plan grows just as it would between two attempts, the call is undone, and it
is made again under the new plan. If `forward` calls `f`, `g` and `h`, and none of them can be traced, the scout records
`f` as opaque, goes on to `g` and `h`, and the next attempt is the last.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence

from astfx.capture.builder.side_effects import write_through
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.signals import Retrace, Signal
from astfx.capture.state.trace import Trace
from astfx.errors import Location
from astfx.value import Value


def call(trace: Trace, code: types.CodeType, action: Callable[[], Value]) -> Value:
    """The result of `action`, which calls the code in whichever way the plan says at the time."""
    plan, errors = trace.plan, trace.errors
    while trace.recover is not None and not errors.trials:  # a handler that is tried out takes its own signals
        write_through.flush(trace)
        mark, block, start = trace.journal.mark(), trace.block, len(trace.block.nodes)
        lists: list[list[Value]] = [trace.open_sites, errors.protections, errors.watchers, errors.abandoned]
        lengths = [len(each) for each in lists]
        loops, met = trace.python.loop_hints, trace.python.loop_hints.met
        was_opaque = code in plan.opaque
        try:
            return action()
        except (Signal, Exception) as error:
            cause = trace.failure or error
            if is_models_own(cause):
                raise
            retrace = cause if isinstance(cause, Retrace) else trace.recover(cause)
            if retrace is None:
                raise
            if (was_opaque or code not in plan.opaque) and not _are_lines_of(retrace.sites, code):
                trace.failure = retrace
                raise retrace from None  # one of the callers may be the call to make again
        trace.journal.rewind(mark)
        trace.failure, trace.block = None, block
        trace.python.loop_hints, loops.met = loops, met
        del block.nodes[start:]
        for each, length in zip(lists, lengths):
            del each[length:]
    return action()


def _are_lines_of(sites: Sequence[Location], code: types.CodeType) -> bool:
    lines = {line for _, _, line in code.co_lines()}
    return bool(sites) and all(site.file == code.co_filename and site.line in lines for site in sites)
