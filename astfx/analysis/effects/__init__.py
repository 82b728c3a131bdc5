"""What nodes do besides giving a result. Every pass asks `Effects`, which applies `rules`."""

from astfx.analysis.effects.graphs import Effects, has_effect
from astfx.analysis.effects.rules import Effect, mark_pure

__all__ = ["Effect", "Effects", "has_effect", "mark_pure"]
