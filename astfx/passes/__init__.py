"""What people do next with a graph. Each pass takes astfx's graphs, regions included, and plain torch.fx graphs."""

from astfx.ir.effects import mark_pure
from astfx.ir.regions import LoweringError
from astfx.passes.dead_code import eliminate_dead_code
from astfx.passes.partitions import SplitError
from astfx.passes.source import to_source
from astfx.passes.split import split_at_modules, split_module
from astfx.passes.stock import apply_pass

__all__ = [
    "LoweringError",
    "SplitError",
    "apply_pass",
    "eliminate_dead_code",
    "mark_pure",
    "split_at_modules",
    "split_module",
    "to_source",
]
