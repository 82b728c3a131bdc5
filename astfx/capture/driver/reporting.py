"""What the user is told about an attempt: its warnings, and the errors that came out of it."""

from __future__ import annotations

import contextlib
import warnings

from astfx.capture.state import blame, fixes
from astfx.capture.state.call_stack import PACKAGE, level_of_caller, traceback_frames
from astfx.capture.state.notes import Note
from astfx.capture.state.options import Options
from astfx.capture.state.signals import Callee, TraceError, Unsupported
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue
from astfx.errors import Location, TraceWarning
from astfx.ir import ops
from astfx.rewriting import is_rewritten
from astfx.value import Value

_MOST_LISTED = 5
_WARNINGS = {
    "specialized": "specialized to the example, so the graph raises GuardError for inputs that take another path",
    "opaque": "kept as an opaque call, so its operations are not in the graph",
    "proxied": "traced with proxies, since it could not be rewritten",
    "differs": "traced into a graph that can differ from it",
}


def readable(trace: Trace, part: Value) -> Value:
    """What to show in place of a part of an error's message that only a call would compute."""
    if type(part) is not GraphValue:
        return part
    if trace.options.has_example:
        with contextlib.suppress(Exception):
            return trace.example_run.value_of(part.node)
    return part.node.args[0] if part.node.target is ops.text else f"<{part.node.name}>"


def as_unsupported(error: Exception) -> Unsupported:
    """An exception that only the presence of the tracer caused. A bug is worked around too, but named as one."""
    frames = [entry for entry in traceback_frames(error)[::-1] if not entry[0].f_code.co_filename.startswith(PACKAGE)]
    models = [entry for entry in frames if is_rewritten(entry[0].f_code)] or frames
    site = next((Location(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in models), None)
    fix = fixes.wrap(site)
    if blame.is_bug(error):
        refusal = TraceError(
            f"tracing met {blame.describe_bug(error)}", site, fix=f"please report it; until then, {fix}"
        )
    else:
        what = "calls nest too deeply" if isinstance(error, RecursionError) else f"{type(error).__name__}: {error}"
        refusal = TraceError(f"this cannot be traced ({what})", site, fix=fix)
    return Unsupported(refusal, (), [Callee.running_in(frame) for frame, _ in models])


def warn(notes: list[Note], options: Options) -> None:
    """Give one TraceWarning for each way in which the graph is less than whole."""
    for kind, consequence in _WARNINGS.items():
        found = [note for note in notes if note.kind == kind]
        was_asked_for = kind == "specialized" and options.control_flow == "specialize"
        if found and not was_asked_for:
            listed = "".join(f"\n  {note.location or 'the root'}: {note.detail}" for note in found[:_MOST_LISTED])
            left = len(found) - _MOST_LISTED
            more = f"\n  and {left} more, which astfx.explain lists" if left > 0 else ""
            warnings.warn(
                f"part of the model was {consequence}:{listed}{more}", TraceWarning, stacklevel=level_of_caller()
            )
