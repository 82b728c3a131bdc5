"""What the sweep found about one aspect of one call."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Verdict(Enum):
    AGREES = "agrees"
    GUARDED = "guarded"  # The graph raised GuardError, or the file failed, on an input other than its example.
    NOT_TRACED = "not traced"  # Tracing raised TraceError or gave a TraceWarning.
    NOT_LOWERED = "not lowered"  # The export raised LoweringError.
    NO_KERNEL = "no kernel"  # The file is valid, but onnxruntime cannot run one of its operators in this dtype.
    CRASHES = "eager crashes"  # The kernel takes its process down without astfx, so there is nothing to compare.
    WRONG = "wrong"  # The graph gave another answer than eager mode, or raised where eager mode does not.
    REFUSES = "refuses its example"
    BUG = "bug"

    @property
    def fails(self) -> bool:
        return self in (Verdict.WRONG, Verdict.REFUSES, Verdict.BUG)


class Outcome(NamedTuple):
    operator: str
    spelling: str
    sample: str
    aspect: str
    verdict: Verdict
    detail: str = ""
