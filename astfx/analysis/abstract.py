"""Abstract values: what is known of a node's value without having the value."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

NUMBERS = (bool, int, float)
PLAIN = frozenset({*NUMBERS, str, torch.Size, torch.dtype, torch.device, range, slice, type})
"""The immutable types that are no tensor."""

NOT_NONE = object
"""The type of a value of which nothing is known except that it is not None."""


def type_of_object(value: Any) -> type:
    """Parameters and other subclasses count as `Tensor`."""
    return Tensor if isinstance(value, Tensor) else type(value)


class Basis(enum.IntEnum):
    """What an inferred type rests on, beyond the operators. The members are bits, so they combine with `|`."""

    PROVEN = 0
    PRESUMED = 1
    """That a value of unknown type is a tensor, since it is used like one: `x.size(0)` is presumably an int."""
    PLAIN_ARGUMENT = 2
    """The type that a number or string had in the example. `n > 0` is a bool, unless a later call passes a tensor."""


class InferredType(NamedTuple):
    type: type | None
    basis: int = Basis.PROVEN
    sources: Sequence[fx.Node] = ()
    """The nodes whose types this one follows from."""


UNKNOWN_TYPE = InferredType(None)


def derived_type(result: type | None, operands: Sequence[InferredType], sources: Sequence[fx.Node]) -> InferredType:
    """The type of a result that holds if the operands have the types inferred for them."""
    basis = 0
    for each in operands:
        basis |= Basis.PRESUMED if each.type is None or each.type is NOT_NONE else each.basis
    return InferredType(result, basis, sources)


def common_type(options: Sequence[InferredType], sources: Sequence[fx.Node]) -> InferredType:
    """The type of a value that is one of several."""
    found = {each.type for each in options}
    if len(found) == 1:
        return derived_type(found.pop(), options, sources)
    return UNKNOWN_TYPE if not found or None in found or type(None) in found else InferredType(NOT_NONE, 0, sources)


class AbstractValue(NamedTuple):
    """One value that the node may have, and the ways in which other calls may give another.

    Tensors in the sample are on the meta device. Their sizes, like the sample's numbers, are the example's or made up,
    so nothing may be concluded from those.
    """

    sample: Any
    rank_varies: bool = False
    """The rank or dtype of a tensor, or the type of a number, may be another."""
    length_varies: bool = False
    """The length of a sequence may be another."""
    may_be_none: bool = False
    is_guess: bool = False
    """Nothing proves that the items of a sequence are like the sample's, so what is taken from one needs a guard."""


def _outline(sample: Any) -> object:
    """A sample without its sizes and values."""
    if isinstance(sample, Tensor):
        return sample.dim(), sample.dtype
    return (type(sample), *map(_outline, sample)) if isinstance(sample, (tuple, list)) else type(sample)


def join(options: Sequence[AbstractValue | None]) -> AbstractValue | None:
    """What is known of a value that is one of several. The first supplies the sample. None stands for "nothing"."""
    if any(each is None for each in options):
        return None
    given = [each for each in options if each is not None and each.sample is not None]
    if not given:
        return AbstractValue(None) if options else None
    first, may_be_none = given[0].sample, len(given) < len(options) or any(each.may_be_none for each in given)
    if any(type(each.sample) is not type(first) for each in given):
        are_numbers = all(type(each.sample) in NUMBERS for each in given)
        return AbstractValue(first, rank_varies=True, may_be_none=may_be_none) if are_numbers else None
    differs = any(_outline(each.sample) != _outline(first) for each in given)
    is_sequence = isinstance(first, (tuple, list))
    if differs and is_sequence and len({_outline(item) for each in given for item in each.sample}) > 1:
        return None
    return AbstractValue(
        next((each.sample for each in given if each.sample), first) if is_sequence else first,
        (differs and not is_sequence) or any(each.rank_varies for each in given),
        (differs and is_sequence) or any(each.length_varies for each in given),
        may_be_none,
        any(each.is_guess for each in given),
    )
