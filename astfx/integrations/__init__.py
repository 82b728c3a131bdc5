"""Proxy tracing first, and astfx where that fails."""

from astfx.integrations.patching import fallback
from astfx.integrations.tracing import trace_with_fallback

__all__ = ["fallback", "trace_with_fallback"]
