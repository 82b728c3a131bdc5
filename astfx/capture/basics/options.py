"""A released import path, which pickled tracers name. The code is in `astfx.capture.state.options`."""

from astfx.capture.state.options import Options

__all__ = ["Options"]
