"""What the model does with tensors."""

from __future__ import annotations

from typing import Any

from astfx.torch_private import tracing


class Tensors:
    """What the model does with tensors. Most of it keeps some answer about them from being folded."""

    def __init__(self) -> None:
        self.are_guarded = False
        """Whether the dtype, device or size of any tensor may be under a guard."""
        self.dtypes_change = False
        self.has_subclasses = False
        self.uses_autocast = tracing.any_autocast()
        self.parameter_proxies: dict[str, Any] = {}
        """The cache that `Tracer.getattr` takes."""
