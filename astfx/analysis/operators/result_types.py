"""Rules for the types of those results that depend on the arguments. They run for every node, so they are cheap."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from astfx.analysis.abstract import NOT_NONE, NUMBERS, PLAIN, UNKNOWN_TYPE, InferredType, common_type, derived_type
from astfx.analysis.operators.row import TypeOf
from astfx.ir import ops
from astfx.ir.nodes import PURE_FORMS, calls


def _from_all(result: type | None, node: fx.Node, operands: Sequence[InferredType]) -> InferredType:
    return derived_type(result, operands, node.all_input_nodes)


def size(node: fx.Node, type_of: TypeOf) -> InferredType:
    """`x.size(0)` is an int, and `x.size()` and `x.shape` are a `torch.Size`."""
    has_dim = node.target is not getattr and (len(node.args) > 1 or node.kwargs)
    return InferredType(int if has_dim else torch.Size)


def attribute(node: fx.Node, type_of: TypeOf) -> InferredType:
    """The attributes of tensors have rows of their own."""
    owner = type_of(node.args[0])
    return _from_all(str, node, [owner]) if owner.type is torch.device and node.args[1:] == ("type",) else UNKNOWN_TYPE


def item(node: fx.Node, type_of: TypeOf) -> InferredType:
    owner, key = map(type_of, node.args)
    if owner.type is Tensor and key.type is not str:
        return derived_type(Tensor, [owner], node.all_input_nodes[:1])
    if owner.type in (torch.Size, tuple, list) and key.type is slice:
        return derived_type(owner.type, [owner], [each for each in node.args if isinstance(each, fx.Node)])
    if owner.type in (torch.Size, range) and key.type is int:
        return derived_type(int, [owner], node.all_input_nodes[:1])
    return UNKNOWN_TYPE


def _with_tensor(node: fx.Node, operands: Sequence[InferredType]) -> InferredType:
    """A tensor with a number gives a tensor, whichever type of number a call has. Another object may take over."""
    unsure = [each if each.type is Tensor else UNKNOWN_TYPE for each in operands if each.type not in NUMBERS]
    tensors = [each for each, found in zip(node.args, operands) if found.type is Tensor and isinstance(each, fx.Node)]
    return derived_type(Tensor, unsure, tensors)


def comparison(node: fx.Node, type_of: TypeOf) -> InferredType:
    operands = [type_of(each) for each in node.args]
    if any(each.type is Tensor for each in operands):
        return _with_tensor(node, operands)
    if all(each.type in PLAIN or each.type in (tuple, list, type(None)) for each in operands):
        return _from_all(bool, node, operands)
    return InferredType(NOT_NONE)


def arithmetic(node: fx.Node, type_of: TypeOf) -> InferredType:
    operands = [type_of(each) for each in node.args]
    found, function = [each.type for each in operands], PURE_FORMS.get(node.target, node.target)
    if Tensor in found:
        return _with_tensor(node, operands)
    if all(each in NUMBERS for each in found):
        return _from_all(_of_numbers(function, found, node.args[-1]), node, operands)
    if function is operator.add and found[0] in (torch.Size, list, str):
        return _from_all(found[0], node, operands)
    return InferredType(NOT_NONE)


def _of_numbers(function: object, found: Sequence[type | None], right: Argument) -> type:
    if function is operator.pow:  # a negative exponent gives a float, and a fraction may give a complex number
        return (float if float in found else int) if type(right) is int and right >= 0 else NOT_NONE
    if function is operator.truediv or float in found:
        return float
    is_logical = function in (operator.and_, operator.or_, operator.xor) and int not in found
    return bool if is_logical else int


def one_of_operands(node: fx.Node, type_of: TypeOf) -> InferredType:
    """For `min(a, b)`, `max(a, b)` and `choose(test, a, b)`."""
    options = node.args[1:] if calls(node, ops.choose) else node.args
    if len(options) < 2:
        return UNKNOWN_TYPE
    return common_type([type_of(each) for each in options], [each for each in options if isinstance(each, fx.Node)])
