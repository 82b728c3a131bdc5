"""A released import path. The code is in `astfx.integrations`."""

from astfx.integrations import fallback, trace_with_fallback

__all__ = ["fallback", "trace_with_fallback"]
