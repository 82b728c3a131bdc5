"""What one row of the operator table holds. Each column's default is the answer that is safe for any operator."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from torch import fx
from torch.fx.node import Argument

from astfx.analysis.abstract import AbstractValue, InferredType


class Form(enum.Enum):
    """How far a result's rank, or its length, can be trusted to be that of a run on meta tensors."""

    FIXED = "it is spelled out in the call, whatever the operands are"
    STATIC = "it follows from the operands' ranks and from literals, and never from sizes or data"
    GUARDED = "it is probably the same on each call, so it is folded under a guard on the result"
    VARIABLE = "it may well differ from call to call, so a test of it is staged"


class Device(enum.Enum):
    """Where the result lies, unless the call has a `device=`."""

    COMMON = "with the tensor operands; those on the CPU, such as scalars and indices, give way to the others"
    FIRST = "with the first operand"
    NAMED = "where a positional device or tensor after the first operand says, and else with the first operand"
    OF_DATA = "with the first operand if that is a tensor, and else on the default device"
    CPU = "on the CPU"
    CUDA = "on the CUDA device that the call names, or on the current one"
    MIXED = "parts of it stay on the CPU, so it is known only if all operands are there"
    NONE = "it holds no tensor"


class Does(enum.Enum):
    """What a call does besides giving its result. `analysis.effects` turns this into the `Effect` of a node."""

    NOTHING = "it is pure"
    AS_SCHEMA_SAYS = "it writes the arguments that its schema marks, and draws if it has torch's tag for that"
    WRITE_FIRST = "it changes its first operand"
    WRITE_OUT = "it writes to `out`, which a NumPy function also takes by position"
    KEEP_ORDER = "it may raise on purpose, or it talks to the outside"
    SWITCH_MODE = "it changes how later operations behave"
    ANYTHING = "it may read and change whatever it can reach"


class Metadata(enum.Enum):
    """The property of a tensor that an operator reads, if it reads none of the tensor's data."""

    SIZE = "size"
    RANK = "rank"
    DTYPE = "dtype"
    DEVICE = "device"
    LAYOUT = "layout"


class MetaCall(NamedTuple):
    """One call, as a rule for its rank or length sees it after it has run on meta tensors."""

    node: fx.Node
    args: tuple[Any, ...]
    """The samples of the positional arguments."""
    result: Any
    inputs: Sequence[AbstractValue]
    """What is known of each of `node.all_input_nodes`."""


TypeOf = Callable[[Argument], InferredType]
TypeRule = Callable[[fx.Node, TypeOf], InferredType]
FormRule = Callable[[MetaCall], Form]
MetaKernel = Callable[..., Any]
"""Takes `run`, which calls the operator in the node's own spelling, and then the samples of the arguments."""


@dataclass(frozen=True)
class Operator:
    """All that is known about one operator, in any of its spellings."""

    name: str

    # The result
    result: type | None = None
    """Its type whatever the arguments are; `NOT_NONE` if only that much is known."""
    result_rule: TypeRule | None = None
    """Gives the type where that depends on the arguments."""
    rank: Form | FormRule = Form.GUARDED
    """For a tensor, or for the tensors in a tuple."""
    length: Form | FormRule = Form.GUARDED
    """For a tuple."""
    meta: MetaKernel | None = None
    """How to get a sample of it, which has its dtype too. Without a kernel the operator is never run while tracing."""
    ignores_flags: bool = False
    """Whether its form is the same whichever `bool` or `str` it gets, unlike with `keepdim` or `reduction`."""
    device: Device = Device.COMMON
    is_fresh: bool = False
    """Whether it surely shares no memory with an operand."""

    # Effects
    does: Does = Does.ANYTHING
    draws: bool = False
    """Whether it draws random numbers although no tag of torch's says so."""
    hidden_write: tuple[str, tuple[str, ...]] | None = None
    """A parameter that is a switch, and those that are written while it is on, where no schema says so."""
    writes_other_receivers: bool = False
    """Whether the method of this name changes a list, a set or an array, though it is pure on a tensor."""
    changes_shape: bool = False
    """Whether it changes its first operand's rank or sizes in place."""
    raises: tuple[type[Exception], ...] | None = None
    """The exceptions that it may raise; None if it may raise anything."""

    # Plain values
    reads: Metadata | None = None
    reads_setting: bool = False
    """Whether it reads a setting of torch's, such as the grad mode."""
    is_foldable: bool = False
    """Whether it may be computed while tracing if all its arguments are plain values."""
    is_droppable: bool = False
    """Whether a call that gives a plain value may be left out when nothing uses that."""

    def __repr__(self) -> str:
        """Only the columns that differ from the safe defaults, with each rule by its name."""
        given = [(each.name, getattr(self, each.name)) for each in fields(self)[1:]]
        differing = [(name, value) for name, value in given if value != getattr(Operator, name)]
        columns = "".join(f", {name}={getattr(value, '__name__', value)}" for name, value in differing)
        return f"Operator({self.name!r}{columns})"


NO_ROW = Operator("an unknown operator")
