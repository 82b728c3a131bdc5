"""A released import path. The code is in `astfx.analysis.effects.aliases`."""

from astfx.analysis.effects.aliases import Aliases, ordering

__all__ = ["Aliases", "ordering"]
