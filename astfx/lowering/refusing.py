"""How a lowering says what it cannot express."""

from __future__ import annotations

from torch import fx

from astfx.ir.nodes import describe
from astfx.ir.regions import LoweringError


def cannot_lower(target: str, construct: str, node: fx.Node) -> LoweringError:
    """The error for a construct that the format `target` has no form for."""
    return LoweringError(f"{target} cannot express {construct}: node {describe(node)}")


class Refusal(Exception):
    """A construct that has no normal form, in the user's words, and what to write instead.

    `node` is the node of the traced graph that holds it. Whoever evaluates that node fills it in. `regions` are the
    calls of the branches and loops that could be lowered in another way, which might avoid the construct.
    """

    def __init__(
        self, construct: str, fix: str, node: fx.Node | None = None, regions: frozenset[fx.Node] = frozenset()
    ) -> None:
        super().__init__(construct)
        self.construct, self.fix, self.node, self.regions = construct, fix, node, regions

    def for_target(self, target: str) -> LoweringError:
        place = "" if self.node is None else f": node {describe(self.node)}"
        return LoweringError(f"{target} cannot express {self.construct}{place}\nFix: {self.fix}")
