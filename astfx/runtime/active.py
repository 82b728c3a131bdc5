"""Which trace, if any, is running in this thread or task."""

from contextvars import ContextVar
from typing import Any

ACTIVE: ContextVar[Any] = ContextVar("astfx_active_stager", default=None)
