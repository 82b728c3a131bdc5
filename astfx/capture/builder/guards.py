"""The node that holds the graph to a value that tracing has relied on."""

from __future__ import annotations

import os

from torch.fx.node import Argument

from astfx.capture.builder import lifting
from astfx.capture.state.notes import NoteKind
from astfx.capture.state.trace import Trace
from astfx.ir import checks
from astfx.value import Value


def add(trace: Trace, node: Argument, expected: Value, what: str, kind: NoteKind, detail: str) -> None:
    """Make the graph raise GuardError unless the node gives `expected`.

    `what` names the value in that error. `kind` and `detail` are for `explain`.
    """
    site = trace.site()
    where = f" at {os.path.basename(site.file)}:{site.line}" if site else ""
    guard = trace.keep(trace.compute(checks.guard, node, lifting.operand(trace, expected), what + where))
    trace.note(kind, detail, guard.node)  # no handler of the model's sees its error
