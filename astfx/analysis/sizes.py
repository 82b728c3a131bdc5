"""Recognising the nodes that give sizes."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from torch import fx
from torch.fx.node import Argument

from astfx import structures
from astfx.analysis.operators import Metadata, row_of, row_of_method
from astfx.ir.nodes import calls


def is_shape(argument: Argument) -> bool:
    """Whether the value is a tensor's shape, or a slice of one."""
    while isinstance(argument, fx.Node) and argument.target is operator.getitem and type(argument.args[1]) is slice:
        argument = argument.args[0]
    if not isinstance(argument, fx.Node) or row_of(argument) is not row_of_method("size"):
        return False
    return argument.target is getattr or (len(argument.args) == 1 and not argument.kwargs)


def is_size(argument: Argument) -> bool:
    """Whether the value is a size, or a sum or product of sizes, and so is never negative."""

    def operands(value: Argument) -> Sequence[Argument]:
        is_term = isinstance(value, fx.Node) and calls(value, operator.add, operator.mul, operator.floordiv)
        return value.args if isinstance(value, fx.Node) and is_term else ()

    return all(operands(each) or _reads_one_size(each) for each in structures.walk(argument, operands))


def least_size(size: Argument) -> int:
    """A lower bound for a value of which `is_size` holds: the sum of the literal terms in it."""

    def terms(value: Argument) -> Sequence[Argument]:
        return value.args if isinstance(value, fx.Node) and calls(value, operator.add) else ()

    return sum(each for each in structures.walk(size, terms) if type(each) is int)


def _reads_one_size(argument: Argument) -> bool:
    if not isinstance(argument, fx.Node):
        return type(argument) is int and argument >= 0
    if argument.target is operator.getitem:
        return is_shape(argument.args[0]) and type(argument.args[1]) is int
    return row_of(argument).reads is Metadata.SIZE and not is_shape(argument)


def is_int(argument: Argument) -> bool:
    """Whether the table alone shows that the value is an int, if what is used as a tensor is one."""
    if not isinstance(argument, fx.Node):
        return type(argument) is int
    return row_of(argument).result is int or (row_of(argument).reads is Metadata.SIZE and not is_shape(argument))
