"""Proxy tracing first, and astfx where that fails."""

from astfx.fallbacks.patching import fallback
from astfx.fallbacks.tracing import trace_with_fallback

__all__ = ["fallback", "trace_with_fallback"]
