"""Finding the row for a node. A function is matched by what it is, and never by its bare name."""

from __future__ import annotations

import functools

from torch import Tensor, fx

from astfx.analysis.operators import derivation, table
from astfx.analysis.operators.row import NO_ROW, Operator
from astfx.torch_private import operators

_by_id = dict(table.FUNCTIONS)


def row_of(node: fx.Node) -> Operator:
    """The row for what a node calls, or NO_ROW.

    A method or an attribute has the row that it has on a tensor. Whether the receiver is one is for the caller to see.
    """
    target = node.target
    if node.op == "call_method":
        return row_of_method(target)
    if target is getattr and len(node.args) == 2 and type(node.args[1]) is str:
        if node.args[1] in table.TENSOR_ATTRIBUTES:
            return row_of_attribute(node.args[1])
    return row_of_function(target) if node.op == "call_function" else NO_ROW


def row_of_attribute(name: str) -> Operator:
    return _row_of_aten(table.TENSOR_ATTRIBUTES[name]) if name in table.TENSOR_ATTRIBUTES else NO_ROW


@functools.lru_cache(maxsize=4096)
def row_of_method(name: str) -> Operator:
    if name in table.CONTAINER_METHODS:
        return table.CONTAINER_METHODS[name]
    return _row_of_aten(name) if callable(getattr(Tensor, name, None)) and name != "__call__" else NO_ROW


def row_of_function(function: object) -> Operator:
    known = _by_id.get(id(function))
    if known is not None:
        return known[1]
    if registered := operators.as_operator(function):
        namespace, name = operators.qualified_name(registered)
        row = _row_of_aten(name) if namespace == "aten" else _row_of_library(namespace, name)
    elif own_name := operators.tensor_function_name(function):
        row = table.CONTAINER_METHODS.get(own_name) or _row_of_aten(own_name)
    elif (columns := derivation.of_function(function)) is not None:
        row = Operator(getattr(function, "__name__", ""), **columns)
        if isinstance(function, type):  # it may be a class of the user's, which must not be kept alive
            return row
    else:
        return NO_ROW
    _by_id[id(function)] = function, row
    return row


@functools.cache
def _row_of_aten(name: str) -> Operator:
    if (plain := derivation.without_copy_suffix(name)) != name:
        return _row_of_aten(plain)
    return Operator(name, **(derivation.of_aten(name) | table.TORCH.get(name, {})))


@functools.cache
def _row_of_library(namespace: str, name: str) -> Operator:
    qualified = f"{namespace}::{name}"
    return Operator(qualified, **(derivation.of_library(namespace) | table.TORCH.get(qualified, {})))
