"""A released import path. The code is in `astfx.analysis.effects`."""

from astfx.analysis.effects import Effect, mark_pure

__all__ = ["Effect", "mark_pure"]
