"""A released import path. The code is in `astfx.analysis.annotations`."""

from astfx.analysis.annotations import Types

__all__ = ["Types"]
