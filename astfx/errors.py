"""Source locations, and the errors and warnings that need no torch."""

from __future__ import annotations

import linecache
from typing import NamedTuple


class Location(NamedTuple):
    """A line of the user's source."""

    file: str
    line: int
    function: str = ""

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class GuardError(RuntimeError):
    """A graph was called in a way that contradicts something assumed while tracing it."""


class TraceWarning(UserWarning):
    """Part of a model was specialized to the example, or kept as an opaque call."""


class SplitError(RuntimeError):
    """The graph cannot be cut where it was asked to be."""
