"""A released import path, which pickled tracers name. The code is in `astfx.capture.driver.tracer`."""

from astfx.capture.driver.tracer import Tracer

__all__ = ["Tracer"]
