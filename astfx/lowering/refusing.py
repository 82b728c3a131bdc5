"""How a lowering says what it cannot express."""

from __future__ import annotations

from torch import fx

from astfx.ir.nodes import describe
from astfx.ir.regions import LoweringError


class Inexpressible(Exception):
    """Raised where the node is not at hand. Its message is the construct, and the interpreter adds the node."""


def cannot_lower(target: str, construct: str, node: fx.Node) -> LoweringError:
    """The error for a construct that the format `target` has no form for."""
    return LoweringError(f"{target} cannot express {construct}: node {describe(node)}")
