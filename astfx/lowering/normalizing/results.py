"""What `normalize` gives."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, fx


class State(NamedTuple):
    """A tensor or a number that one call writes and the next one reads."""

    name: str
    """What the model calls it, as in `decoder.past`."""
    target: str
    """The buffer of the normalized module. Only the root graph reads it, by `get_attr`, and writes it, in place."""
    value: Tensor
    """The buffer as it was at export. That of a number has no dimensions."""


class Normalized(NamedTuple):
    """A graph in normal form, with its state."""

    module: fx.GraphModule
    state: tuple[State, ...] = ()
    reset: tuple[str, ...] = ()
    """The names of the state that is not kept, so that each call starts from its value at export."""
