"""Takes back an attempt at proxy tracing, which runs the model's own Python on the model itself."""

from __future__ import annotations

from typing import Any

import torch

from astfx.randomness import Generators
from astfx.torch_private.entry_points import TensorJournal
from astfx.verification.snapshot import Snapshot


class Undo:
    """Make it before the attempt, run the attempt inside `journal`, and call it afterwards."""

    def __init__(self, *roots: Any) -> None:
        self.journal = TensorJournal()
        self._snapshot, self._generators, self._has_grad = Snapshot(*roots), Generators(), torch.is_grad_enabled()

    def __call__(self) -> None:
        self.journal.undo()
        self._snapshot.restore()
        self._generators.restore()
        torch.set_grad_enabled(self._has_grad)
