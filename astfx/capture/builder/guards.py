"""The node that holds the graph to a value that tracing has relied on."""

from __future__ import annotations

import os
from collections.abc import Mapping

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


def describe_argument(name: str, expected: Mapping[str, Value]) -> str:
    """What a `guard_argument` with these keywords holds to, as in "x is a Tensor and has rank 2"."""
    parts = []
    for aspect, value in expected.items():
        if aspect in ("value", "type"):
            parts.append(f"is {value!r}" if aspect == "value" else f"is a {value}")
        elif aspect in ("keys", "key_set", "attributes"):
            noun = "attributes" if aspect == "attributes" else "keys"
            parts.append(f"has the {noun} {', '.join(map(repr, value))}" if value else f"has no {noun}")
        else:
            parts.append(f"has {aspect} {value!r}")
    return f"{name} {' and '.join(parts)}"
