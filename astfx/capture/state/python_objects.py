"""What the model has done with plain Python objects, beyond the changes that the journal can undo."""

from __future__ import annotations

import types
from typing import Any

from astfx.capture.state.journal import Flag
from astfx.capture.state.loop_hints import LoopHints


class PythonObjects:
    """What the model has done with plain Python objects. The integers are their ids."""

    def __init__(self) -> None:
        self.tables: dict[int, Any] = {}
        """The owners of the `__dict__`s that the model has taken hold of."""
        self.written: dict[int, set[str]] = {}
        """The attributes that have been assigned on each module."""
        self.hooks: dict[int, Any] = {}
        """The hooks that this call has registered on each module."""
        self.activations: dict[Any, None] = {}
        """The calls of functions with control flow that have begun and not ended, suspended generators included."""
        self.loop_hints = LoopHints()
        """Those of the innermost running loop that may be staged."""
        self.cursors: dict[int, Any] = {}
        """The one walk of each iterator."""
        self.clauses: dict[tuple[Flag, Flag], types.FrameType] = {}
        """For each running `for` clause of a comprehension, the flags that end it, and that comprehension's frame."""
        self.closures: list[tuple[types.CellType, Any, str]] = []
        """The variables of the closures that the graph keeps, with the values that it gave them."""
        self.context_values: dict[Any, Any] = {}
        """The context variables that the model has set."""
