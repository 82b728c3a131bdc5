"""What `normalize` takes and gives."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch import Tensor, fx

from astfx.analysis.shapes.declaration import Axis

StateMode = Literal["buffers", "reset", "io"]


class Options(NamedTuple):
    carries_may_grow: bool
    max_rounds: int | None
    state: StateMode
    is_for_inference: bool


class State(NamedTuple):
    """A tensor or a number that one call writes and the next one reads."""

    name: str
    """What the model calls it, as in `decoder.past`."""
    target: str
    """Its buffer in the normalized module, or with `state="io"` its placeholder."""
    value: Tensor
    """What it is at export. That of a number has no dimensions."""
    axes: tuple[Axis, ...]
    """With `state="io"`, an axis whose size differs from call to call has a symbol."""


class Normalized(NamedTuple):
    """A graph in normal form, with its state."""

    module: fx.GraphModule
    state: tuple[State, ...] = ()
    reset: tuple[str, ...] = ()
    """The names of the state that is not kept, so that each call starts from its value at export."""
    notes: tuple[str, ...] = ()
    """Other ways in which the module differs from the model, each as a sentence that starts with "it"."""
    reads_values: bool = False
    """Whether a number or a test depends on the data in a tensor, and not on sizes alone."""
