"""What a staged loop was found to carry, kept for the next time that the same run of it is traced.

A loop's body is traced at least twice: once to find what it changes, and once with those values carried. A loop inside
it is met on each pass, so N nested loops would take 2 ** N passes. With the hints of its last visit, the inner loop
needs only one.

Hints form a tree, in the order in which the loops are met. So a helper that is called twice has separate hints for each
call, and what one caller's loop has to carry stays a plain value for the other.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from astfx.capture.state.journal import Slot
from astfx.errors import Location


@dataclass(eq=False)
class LoopHints:
    site: Location | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    """The template of each carried variable, by name, since each call has new cells."""
    attributes: list[tuple[Slot, Any]] = field(default_factory=list)
    moved: set[str] = field(default_factory=set)
    """The variables whose containers had to move into the graph."""
    forgotten: dict[Hashable, Slot] = field(default_factory=dict)
    """The path facts that held before the loop, and not in every iteration."""
    is_staged_at_once: bool = False
    """Whether an exit in its first iteration depended on the inputs."""
    is_peeled: bool = False
    """Whether its first iteration is traced before the region."""
    inner: list[LoopHints] = field(default_factory=list)
    met: int = 0
    """How many of the inner loops this pass has met. Set it back before tracing the same code again."""

    def next_inner(self, site: Location | None) -> LoopHints:
        """The hints of the loop that starts now. A pass may skip loops that the last one met, or meet new ones."""
        found = next((index for index in range(self.met, len(self.inner)) if self.inner[index].site == site), None)
        if found is None:
            found = self.met
            self.inner.insert(found, LoopHints(site))
        self.met = found + 1
        return self.inner[found]
