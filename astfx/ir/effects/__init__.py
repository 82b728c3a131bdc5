"""A released import path. The code is in `astfx.analysis.effects`."""

from astfx.analysis.effects import Effect, Effects, has_effect, mark_pure

__all__ = ["Effect", "Effects", "has_effect", "mark_pure"]
