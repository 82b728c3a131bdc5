"""Pausing Python's cycle collector while a graph is built.

Nodes refer to each other and all stay alive, so each full collection walks them in vain. That makes the time of a trace
grow faster than the model.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from astfx import interrupts


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Of several threads, the one that found the collector running starts it again, so it is never paused for long."""
    if not gc.isenabled():
        yield
        return
    with interrupts.undoing(gc.enable):
        gc.disable()
        yield
