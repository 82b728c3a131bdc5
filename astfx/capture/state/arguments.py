"""What the traced function gets from its caller, and which of that it has changed."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import fx

from astfx.capture.state.journal import Slot
from astfx.value import Value


class Origin(NamedTuple):
    """Where the stand-in for a mutable argument came from, and its state when the call began."""

    node: fx.Node
    contents: tuple[Value, ...] | None
    attributes: dict[str, Value]
    stand_in: Value
    written: set[str]


class Arguments:
    """What the traced function gets from its caller."""

    def __init__(self) -> None:
        self.example: dict[fx.Node, Value] = {}
        """The example's value for each placeholder."""
        self.origins: dict[int, Origin] = {}
        """The stand-ins of mutable arguments, by id."""
        self.unwritten: dict[int, Value] = {}
        """Those stand-ins that have changed since the last node."""
        self.distinct: Any = None
        """The guard that no two of them are one object, which is needed only if the model changes any."""
        self.keywords: Any = None
        """What may be guarded of the root's `**kwargs`."""
        self.variables: dict[Hashable, tuple[Slot, Value]] = {}
        """The global and closure variables that the model assigns, each with its value when the call began."""

    def note_order(self, table: Value) -> None:
        """A dict is iterated. If it may have been made from the root's `**kwargs`, their order has to be guarded."""
        if (
            self.keywords is not None
            and sum(dict.__contains__(table, key) for key in self.keywords.aspects["keys"]) > 1
        ):
            self.keywords.used.add("keys")

    def note_change(self, value: Value) -> None:
        if id(value) in self.origins:
            self.unwritten[id(value)] = value
