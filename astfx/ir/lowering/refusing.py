"""How passes and lowerings name a node to the user."""

from __future__ import annotations

from torch import fx

from astfx.ir.regions import LoweringError
from astfx.ir.types.rules import last_frame


def describe(node: fx.Node) -> str:
    frame = last_frame(node)
    return f"`{node.name}`" + (f" ({frame['file']}:{frame['line']}: {frame['text'].strip()})" if frame else "")


def cannot_lower(target: str, construct: str, node: fx.Node) -> LoweringError:
    return LoweringError(f"{target} cannot express {construct}: node {describe(node)}")
