"""Saving and restoring the global random generators."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np
import torch

from astfx.torch_private import tracing


class Generators:
    """The state of Python's, NumPy's and torch's generators."""

    def __init__(self) -> None:
        with tracing.without_torch_function():
            self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
            self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        with tracing.without_torch_function():
            torch.set_rng_state(self._torch)
            torch.cuda.set_rng_state_all(self._cuda)

    def have_advanced(self) -> bool:
        now = Generators()
        with tracing.without_torch_function():
            in_torch = not all(map(torch.equal, (self._torch, *self._cuda), (now._torch, *now._cuda)))
        return in_torch or self._python != now._python or pickle.dumps(self._numpy) != pickle.dumps(now._numpy)


@contextlib.contextmanager
def generators_restored() -> Iterator[Generators]:
    before = Generators()
    try:
        yield before
    finally:
        before.restore()
