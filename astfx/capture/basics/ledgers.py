"""The tables that one attempt keeps, by concern. `Trace` has one of each."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from torch import fx

from astfx.capture.basics.journal import Changes, Slot
from astfx.torch_private import tracing


class Origin(NamedTuple):
    """Where the stand-in for a mutable argument came from, and its state when the call began."""

    node: fx.Node
    contents: tuple[Any, ...] | None
    attributes: dict[str, Any]
    stand_in: Any
    written: set[str]


class Arguments:
    """What the traced function gets from its caller."""

    def __init__(self) -> None:
        self.example: dict[fx.Node, Any] = {}
        """The example's value for each placeholder."""
        self.origins: dict[int, Origin] = {}
        """The stand-ins of mutable arguments, by id."""
        self.unwritten: dict[int, Any] = {}
        """Those stand-ins that have changed since the last node."""
        self.distinct: Any = None
        """The guard that no two of them are one object, which is needed only if the model changes any."""
        self.keywords: Any = None
        """What may be guarded of the root's `**kwargs`."""
        self.variables: dict[Hashable, tuple[Slot, Any]] = {}
        """The global and closure variables that the model assigns, each with its value when the call began."""

    def note_order(self, table: Any) -> None:
        """A dict is iterated. If it may have been made from the root's `**kwargs`, their order has to be guarded."""
        if (
            self.keywords is not None
            and sum(dict.__contains__(table, key) for key in self.keywords.aspects["keys"]) > 1
        ):
            self.keywords.used.add("keys")

    def note_change(self, value: Any) -> None:
        if id(value) in self.origins:
            self.unwritten[id(value)] = value


class Watcher(Protocol):
    """Keeps copies of some variables for the handlers of a `try`."""

    def __call__(self) -> None: ...
    def values(self) -> tuple[Any, ...]: ...


class Errors:
    """The paths that raise, and the handlers that may see them."""

    def __init__(self) -> None:
        self.raised: BaseException | None = None
        """The exception of the latest `raise` or `assert`."""
        self.abandoned: list[Changes] = []
        """What paths changed before they raised."""
        self.protections: list[Any] = []
        """The `try` and `with` statements whose body is running, perhaps in a suspended generator."""
        self.watchers: list[Watcher] = []
        """Called before each node that may raise, to save what a handler would read."""
        self.trials = 0
        """How many handlers are being tried out around the running code."""


class PythonObjects:
    """What the model has done with plain Python objects. The integers are their ids."""

    def __init__(self) -> None:
        self.tables: dict[int, Any] = {}
        """The owners of the `__dict__`s that the model has taken hold of."""
        self.written: dict[int, set[str]] = {}
        """The attributes that have been assigned on each module."""
        self.hooks: dict[int, Any] = {}
        """The hooks that this call has registered on each module."""
        self.scopes: dict[Any, None] = {}
        """The calls of functions with control flow that have begun and not ended, suspended generators included."""
        self.cursors: dict[int, Any] = {}
        """The one walk of each iterator."""
        self.closures: list[tuple[types.CellType, Any, str]] = []
        """The variables of the closures that the graph keeps, with the values that it gave them."""
        self.context_values: dict[Any, Any] = {}
        """The context variables that the model has set."""


class Tensors:
    """What the model does with tensors. Most of it keeps some answer about them from being folded."""

    def __init__(self) -> None:
        self.are_guarded = False
        """Whether the dtype, device or size of any tensor may be under a guard."""
        self.dtypes_change = False
        self.has_subclasses = False
        self.uses_autocast = tracing.any_autocast()
        self.parameter_proxies: dict[str, Any] = {}
        """The cache that `Tracer.getattr` takes."""


class Reads:
    """What the trace has read from Python, for a caller that wants to know when the graph goes stale."""

    def __init__(self) -> None:
        self.attributes: dict[Hashable, tuple[Any, str]] = {}
        self.settings: list[tuple[Callable[[], Any], Any]] = []
        """For each setting of the thread, how to ask for it and what it was."""
