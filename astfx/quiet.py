"""Ignoring warnings on one thread."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator

from astfx import interrupts


class _OnThisThread(threading.local):
    """Stands in a warning filter where the pattern for the message would, and matches only inside the block."""

    is_active = False

    def match(self, message: str) -> bool:
        return self.is_active


@contextlib.contextmanager
def warnings_ignored(category: type[Warning] = Warning) -> Iterator[None]:
    """`warnings.catch_warnings` swaps the filters of the whole process, so two threads can leave the wrong ones."""
    pattern = _OnThisThread()
    pattern.is_active = True
    entry, filters = ("ignore", pattern, category, None, 0), warnings.filters

    def remove() -> None:
        pattern.is_active = False
        with contextlib.suppress(ValueError):  # the block may have reset the filters
            filters.remove(entry)  # type: ignore[attr-defined]

    with interrupts.undoing(remove):
        filters.insert(0, entry)  # type: ignore[attr-defined]
        yield
