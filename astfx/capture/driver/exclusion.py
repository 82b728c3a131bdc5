"""One trace of a model at a time.

While it is traced, a model's attributes hold graph values and the values of arms that are yet to be undone. A second
trace would take those for the model's own. So a trace waits until no other thread is tracing any of its modules.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from torch import nn

from astfx import interrupts
from astfx.capture.driver import roots

_claims: dict[object, tuple[int, set[int]]] = {}
_POLLING_INTERVAL = 0.01  # an interrupt can leave a lock held for good, and a table can simply be cleaned up again


@contextlib.contextmanager
def claimed(root: object) -> Iterator[None]:
    """`root` is a module, a method or a function."""
    owner = roots.owner_of(root)
    parts = set(map(id, owner.modules() if isinstance(owner, nn.Module) else [owner]))
    token, thread = object(), threading.get_ident()
    with interrupts.undoing(lambda: _claims.pop(token, None)):
        _claims[token] = thread, parts
        while _must_wait(token, thread, parts):
            time.sleep(_POLLING_INTERVAL)
        yield


def _must_wait(token: object, thread: int, parts: set[int]) -> bool:
    """Claims are served in their order. A trace inside a trace never waits, since others may be waiting for that."""
    claims = _claims.copy()
    earlier = list(claims.values())[: list(claims).index(token)]
    return all(other != thread for other, _ in earlier) and any(parts & theirs for _, theirs in earlier)
