"""What the model has done with plain Python objects, beyond the changes that the journal can undo."""

from __future__ import annotations

import types
from typing import Any

from torch import fx

from astfx.capture.state.journal import Flag
from astfx.capture.state.loop_hints import LoopHints
from astfx.errors import Location
from astfx.value import Value


class PythonObjects:
    """What the model has done with plain Python objects. The integers are their ids."""

    def __init__(self) -> None:
        self.tables: dict[int, Value] = {}
        """The owners of the `__dict__`s that the model has taken hold of."""
        self.written: dict[int, set[str]] = {}
        """The attributes that have been assigned on each module."""
        self.copied_dicts: dict[int, tuple[Value, str]] = {}
        """The dicts of which the graph has assigned a copy to state, each with the attribute's name."""
        self.hooks: dict[int, Any] = {}
        """The hooks that this call has registered on each module."""
        self.activations: dict[Any, None] = {}
        """The calls of functions with control flow that have begun and not ended, suspended generators included."""
        self.loop_hints = LoopHints()
        """Those of the innermost running loop that may be staged."""
        self.cursors: dict[int, Any] = {}
        """The one traced iterator that stands for each plain one."""
        self.clauses: dict[tuple[Flag, Flag], types.FrameType] = {}
        """For each running `for` clause of a comprehension, the flags that end it, and that comprehension's frame."""
        self.closures: list[tuple[types.CellType, Value, str]] = []
        """The variables of the closures that the graph keeps, with the values that it gave them."""
        self.recomputed: list[tuple[types.CellType, Value, str, Location | None]] = []
        """The same for the closures that a checkpoint runs again in the backward pass, with the checkpoint's line."""
        self.c_origins: dict[int, tuple[Location | None, type]] = {}
        """The line that has made each stateful object written in C, and the object's class."""
        self.cached_nodes: dict[fx.Node, types.CodeType] = {}
        """The graph values that a function under `lru_cache` has returned, each with that function's code."""
        self.cached_containers: dict[int, tuple[types.CodeType, Value]] = {}
        """The containers that such a function has returned."""
        self.context_values: dict[Any, Any] = {}
        """The context variables that the model has set."""
        self.measured: dict[int, list[Value]] = {}
        """The lists that the model has found empty. A loop that fills such a list is likely to do so only once."""

    def note_measured(self, value: Value) -> None:
        if type(value) is list and not value:
            self.measured[id(value)] = value
