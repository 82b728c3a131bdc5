"""What people do next with a graph. Each pass takes astfx's graphs, regions included, and plain torch.fx graphs."""

from typing import TYPE_CHECKING

from astfx.analysis.effects import mark_pure
from astfx.errors import SplitError
from astfx.ir.regions import LoweringError
from astfx.passes.auditing import PassError
from astfx.passes.dead_code import eliminate_dead_code
from astfx.passes.loading import load_piece
from astfx.passes.shapes import propagate_shapes
from astfx.passes.simplification import simplify
from astfx.passes.split import split_module
from astfx.passes.split_points import split_at_modules
from astfx.passes.stock import apply_pass

if TYPE_CHECKING:
    from astfx.lowering.to_source import to_source

__all__ = [
    "LoweringError",
    "PassError",
    "SplitError",
    "apply_pass",
    "eliminate_dead_code",
    "load_piece",
    "mark_pure",
    "propagate_shapes",
    "simplify",
    "split_at_modules",
    "split_module",
    "to_source",
]


def __getattr__(name: str) -> object:
    """`astfx.passes.to_source` is a released name. It loads late, since `lowering` builds on this package."""
    if name != "to_source":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from astfx.lowering.to_source import to_source

    return to_source
