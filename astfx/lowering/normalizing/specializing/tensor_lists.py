"""The operators that split a tensor into a sequence, or join one, whose length may depend on the input."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, nn

from astfx.analysis.shapes.sizes import ceil_divide, product
from astfx.ir import ops
from astfx.lowering.normalizing.specializing import rows, scalars, sequences
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.operations import call
from astfx.lowering.normalizing.specializing.rules import is_known, rule
from astfx.lowering.normalizing.specializing.values import Pieces, Range, natively
from astfx.lowering.refusing import Refusal
from astfx.value import Value


@rule("unbind", torch.unbind)
def _unbind(builder: Builder, input: Value, dim: Value = 0) -> Value:
    if (found := builder.tensor(input)) is None or type(dim) is not int or not found.rank:
        return NotImplemented
    if type(found.shape[dim]) is int:
        return NotImplemented
    return rows.of_tensor(builder, tuple, builder.emit("movedim", input, dim, 0) if dim else input, is_plain=False)


@rule("split", torch.split, "split_with_sizes", torch.split_with_sizes)
def _split(builder: Builder, tensor: Value, sizes: Value = None, dim: Value = 0, **named: Value) -> Value:
    (sizes,) = [each for each in (sizes, *named.values()) if each is not None]
    if (found := builder.tensor(tensor)) is None or type(dim) is not int:
        return NotImplemented
    dim, total = dim % found.rank, builder.size(tensor, dim)
    if builder.kind(sizes) is Tensor:
        sizes = rows.to_python(builder, sizes)
    if builder.is_number(sizes):
        builder.check(builder.calculate(operator.gt, sizes, 0), RuntimeError, "the size of a piece must be positive")
        count = builder.calculate(torch.sym_max, rows.length_of_range(builder, Range(0, total, sizes)), 1)
        pieces = Pieces(tensor, sizes, dim, count)
        if type(count) is not int:
            return pieces
        return (
            call(builder, "split", (tensor, sizes, dim), {})
            if is_known((total, sizes))
            else sequences.fixed(builder, pieces, "")
        )
    items = sequences.iterated(builder, sizes)
    if isinstance(items, tuple):
        items = tuple(sequences.as_index(builder, item) for item in items)
        for item in items:
            builder.check(builder.calculate(operator.ge, item, 0), RuntimeError, "the size of a piece is negative")
        return call(builder, "split", (tensor, builder.listed(items), dim), {})
    table = rows.as_rows(builder, items)
    lengths = rows.as_tensor(builder, table, "split")
    fits = scalars.truth(builder, builder.emit(operator.eq, builder.emit("sum", lengths), total))
    builder.check(fits, RuntimeError, "the sizes of the pieces must add up to that of the tensor")
    return rows.of_pieces(builder, tensor, dim, lengths, table.regions)


@rule("chunk", torch.chunk)
def _chunk(builder: Builder, input: Value, chunks: Value, dim: Value = 0) -> Value:
    """There are fewer pieces than were asked for where the last ones would be empty, unless all are."""
    if (found := builder.tensor(input)) is None or type(dim) is not int or not builder.is_number(chunks):
        return NotImplemented
    total = found.shape[dim]
    if type(chunks) is int and (type(total) is int or product([ceil_divide(total, chunks), chunks]) == total):
        return NotImplemented
    size = rows.length_of_range(builder, Range(0, builder.size(input, dim), chunks))
    count = rows.length_of_range(builder, Range(0, builder.size(input, dim), builder.calculate(torch.sym_max, size, 1)))
    is_empty = builder.calculate(operator.eq, size, 0)
    return Pieces(input, size, dim % found.rank, builder.apply(ops.choose, is_empty, chunks, count))


@rule(torch.stack, torch.cat, torch.concat, torch.concatenate, torch.vstack, torch.hstack, named=True)
def _join(builder: Builder, function: Any, tensors: Value, dim: Value = 0, **named: Value) -> Value:
    items = sequences.iterated(builder, tensors)
    if isinstance(items, tuple) and not items:
        return natively(function, [])  # this path ends with torch's error, and so needs no result
    if isinstance(items, tuple) or named.keys() - {"axis"} or type(dim := named.get("axis", dim)) is not int:
        return NotImplemented
    table = rows.packed(builder, rows.as_rows(builder, items))
    rank = rows.rank_of_item(builder, table, f"torch.{function.__name__}")
    if function is torch.vstack and rank == 0:
        return builder.emit("unsqueeze", rows.stack(builder, table), 1)
    if function is torch.stack or (function is torch.vstack and rank == 1) or (function is torch.hstack and rank == 0):
        return rows.stack(builder, table, dim)
    return rows.cat(builder, table, int(rank > 1) if function is torch.hstack else dim)


@rule(nn.utils.rnn.pad_sequence)
def _pad_sequence(builder: Builder, sequences_: Value, *options: Value, **named: Value) -> Value:
    items = sequences.iterated(builder, sequences_)
    if named.pop("padding_side", "right") != "right" or len(options) > 2:
        raise Refusal("pad_sequence on the left side", "pad each tensor with F.pad, and stack them")
    return rows.padded(builder, rows.as_rows(builder, items), *options, **named)
