"""A released import path. The code is in `astfx.passes.drawing`."""

from astfx.passes.drawing import dot, picture

__all__ = ["dot", "picture"]
