"""What people do next with a graph. Each pass takes astfx's graphs, regions included, and plain torch.fx graphs."""

from astfx.ir.effects import mark_pure
from astfx.passes.dead_code import eliminate_dead_code

__all__ = ["eliminate_dead_code", "mark_pure"]
