"""The node that holds the graph to a value that tracing has relied on."""

from __future__ import annotations

import os
from typing import Any

from astfx.capture.builder import lifting
from astfx.capture.state.trace import Trace
from astfx.ir import checks


def add(trace: Trace, node: Any, expected: Any, what: str, kind: str, detail: str) -> None:
    """`what` names the value in the error; `kind` and `detail` are for `explain`."""
    site = trace.site()
    where = f" at {os.path.basename(site.file)}:{site.line}" if site else ""
    guard = trace.keep(trace.compute(checks.guard, node, lifting.operand(trace, expected), what + where))
    trace.note(kind, detail, guard.node)  # no handler of the model's sees its error
