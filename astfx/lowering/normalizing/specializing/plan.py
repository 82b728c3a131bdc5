"""What to do differently in the next attempt. Most regions have a second form, which costs more but expresses more."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from torch import fx

from astfx.lowering.refusing import Refusal


class Remedy(enum.Enum):
    """In the order in which they are tried."""

    UNFOLD = "test a tensor when the graph runs, although it started as a constant"
    KEEP_APART = "after a branch, keep each arm's own tensors and lists, and move their users into the arms"
    UNROLL = "repeat a loop's body, so that its lists have a known length"
    PEEL = "take a loop's first iteration out of it"
    NARROW = "keep only the arm that the example's sizes take, behind a check"


@dataclass
class Plan:
    chosen: set[tuple[Remedy, fx.Node | None]] = field(default_factory=set)
    offered: dict[tuple[Remedy, fx.Node | None], None] = field(default_factory=dict)
    """The remedies that each node of the traced graph allows, in the order in which they were met."""
    failed: set[tuple[Remedy, fx.Node | None]] = field(default_factory=set)
    corner_cases: set[fx.Node] = field(default_factory=set)
    """The branches whose other arm only an empty input or a size of 1 takes."""

    def narrowed(self) -> set[fx.Node | None]:
        return {node for remedy, node in self.chosen if remedy is Remedy.NARROW}

    def wants(self, remedy: Remedy, node: fx.Node | None) -> bool:
        """Whether to apply the remedy now. Asking shows that it could be applied."""
        self.offered[remedy, node] = None
        return (remedy, node) in self.chosen and (remedy, node) not in self.failed

    def extend(self, refusal: Refusal) -> bool:
        """Choose remedies that might avoid the refusal. False if none is left."""
        left = [each for each in self.offered if each[1] in refusal.regions and each not in self.chosen]
        for remedy in Remedy:
            if fitting := [each for each in left if each[0] is remedy]:
                # Narrowing loses inputs, so it goes one branch at a time, from the innermost.
                self.chosen.update(fitting[-1:] if remedy is Remedy.NARROW else fitting)
                return True
        return False
