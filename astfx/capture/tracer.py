"""A released import path, which pickled tracers name. The code is in `astfx.api`."""

from astfx.api import Tracer

__all__ = ["Tracer"]
