"""The paths of a trace that raise, and the handlers that may see them."""

from __future__ import annotations

from typing import Protocol

from astfx.capture.state.journal import Changes
from astfx.value import Value


class Watcher(Protocol):
    """Keeps copies of some variables for the handlers of a `try`."""

    def __call__(self) -> None: ...
    def values(self) -> tuple[Value, ...]: ...


class Protected(Protocol):
    """A `try` or `with` statement whose handlers may see the errors of the running code."""

    is_interrupted: bool
    left_behind: Changes
    """The attributes that were changed where the body raised."""

    def mark_again(self) -> None: ...


class Errors:
    """The paths that raise, and the handlers that may see them."""

    def __init__(self) -> None:
        self.raised: BaseException | None = None
        """The exception of the latest `raise` or `assert`."""
        self.abandoned: list[Changes] = []
        """What paths changed before they raised."""
        self.protections: list[Protected] = []
        """The `try` and `with` statements whose body is running, perhaps in a suspended generator."""
        self.watchers: list[Watcher] = []
        """Called before each node that may raise, to save what a handler would read."""
        self.trials = 0
        """How many handlers are being tried out around the running code."""
