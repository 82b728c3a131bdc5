"""The reads of Python state that a trace has folded into its graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any


class Reads:
    """What the trace has read from Python, for a caller that wants to know when the graph goes stale."""

    def __init__(self) -> None:
        self.attributes: dict[Hashable, tuple[Any, str]] = {}
        self.settings: list[tuple[Callable[[], Any], Any]] = []
        """For each setting of the thread, how to ask for it and what it was."""
