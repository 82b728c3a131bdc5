"""Rules for the operators whose rank or length can be trusted for some calls and not for others."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from astfx.analysis.operators.row import Form, MetaCall


def _has_plain_input(call: MetaCall, *kinds: type) -> bool:
    """Whether a value of the graph that is no tensor, and is of one of these types if any are given, is an operand."""
    plain = [each.sample for each in call.inputs if not isinstance(each.sample, Tensor)]
    return any(type(each) in kinds for each in plain) if kinds else bool(plain)


def rank_of_reshape(call: MetaCall) -> Form:
    """`x.view(a, b, -1)` has three dimensions, also where the rank of `x` varies."""
    sizes = call.args[1:]
    return Form.FIXED if sizes and all(type(size) is int for size in sizes) else Form.STATIC


def rank_of_concatenation(call: MetaCall) -> Form:
    """All operands have one rank, except for empty vectors. So one that is known to be no vector settles it."""
    steady = [each.sample for each in call.inputs if not each.rank_varies and not each.is_guess]
    return Form.FIXED if any(isinstance(each, Tensor) and each.dim() > 1 for each in steady) else Form.STATIC


def rank_of_reduction(call: MetaCall) -> Form:
    return Form.VARIABLE if _has_plain_input(call, bool) else Form.STATIC  # the bool may be `keepdim`


def rank_of_flatten(call: MetaCall) -> Form:
    return Form.VARIABLE if _has_plain_input(call) else Form.STATIC


def rank_of_contraction(call: MetaCall) -> Form:
    return Form.VARIABLE if _has_plain_input(call) else Form.GUARDED  # a number may say how many dimensions go


def rank_of_attention(call: MetaCall) -> Form:
    """An empty query comes back as it is, and does not broadcast with keys of a higher rank."""
    query = call.inputs[0].sample
    return Form.STATIC if isinstance(query, Tensor) and query.dim() == call.result.dim() else Form.GUARDED


def rank_of_squeeze(call: MetaCall) -> Form:
    """A dimension that the model names usually has the size 1 by design, but a batch has it only at times."""
    dim = call.args[1] if len(call.args) > 1 else call.node.kwargs.get("dim", 0)
    return Form.VARIABLE if dim == 0 or _has_plain_input(call) else Form.GUARDED


def rank_of_item(call: MetaCall) -> Form:
    owner, key = call.node.args
    if _has_plain_input(call, bool):  # `x[True]` adds a dimension, and `x[1]` takes one away
        return Form.VARIABLE
    if not isinstance(call.args[0], (Tensor, torch.Size, range, str)):
        return Form.GUARDED if isinstance(key, fx.Node) else Form.STATIC  # the items of a tuple need not be alike
    indices = [each.sample for each in call.inputs[isinstance(owner, fx.Node) :]]
    may_be_mask = any(isinstance(index, Tensor) and index.dim() != 1 for index in indices)
    return Form.GUARDED if may_be_mask else Form.STATIC  # no guard holds the dtype that makes it a mask


def length_of_item(call: MetaCall) -> Form:
    """A slice with a bound that is a value of the graph may have any length."""
    return Form.VARIABLE if len(call.inputs) > isinstance(call.node.args[0], fx.Node) else Form.STATIC


def length_of_split(call: MetaCall) -> Form:
    """A list of sizes says how many pieces there are. One size leaves that to the tensor."""
    sizes = call.args[1] if len(call.args) > 1 else None
    return Form.STATIC if isinstance(sizes, (tuple, list)) else Form.VARIABLE


def length_of_chunk(call: MetaCall) -> Form:
    """A short dimension gives fewer chunks, which is likely only of a batch or of an argument's own."""
    source, count, dim = (*call.node.args, *call.node.kwargs.values(), 0)[:3]
    is_computed = isinstance(source, fx.Node) and source.op not in ("placeholder", "get_attr")
    is_usual = is_computed and count == len(call.result) and isinstance(dim, int) and dim != 0
    return Form.GUARDED if is_usual and not call.inputs[0].rank_varies else Form.VARIABLE
