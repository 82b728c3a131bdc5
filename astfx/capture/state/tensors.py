"""What the model does with tensors."""

from __future__ import annotations

from torch import fx

from astfx.torch_private import tracing


class Tensors:
    """What the model does with tensors. Most of it keeps some answer about them from being folded."""

    def __init__(self) -> None:
        self.are_guarded = False
        """Whether the dtype, device or size of any tensor may be under a guard."""
        self.dtypes_change = False
        """Whether the model changes the default dtype, or that of a tensor in place."""
        self.makes_parameters = False
        self.has_subclasses = False
        """Whether it takes or makes tensors of a class other than `Tensor` and `Parameter`."""
        self.uses_autocast = tracing.any_autocast()
        self.parameter_proxies: dict[str, fx.Proxy] = {}
        """The cache that `Tracer.getattr` takes."""
