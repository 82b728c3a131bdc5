"""Packed sequences. torch's kernels for them take no symbolic sizes, so they are written here in Python, and traced.

A recurrent layer runs on one sequence at a time, at its own length.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from astfx.lowering.normalizing.specializing import columns, opaque, rows
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.rules import rule
from astfx.lowering.normalizing.specializing.sequences import iterated
from astfx.lowering.normalizing.specializing.values import tuple_of
from astfx.lowering.refusing import Refusal
from astfx.value import Value


def _packed(padded: Tensor, lengths: Tensor, batch_first: bool, enforce_sorted: bool) -> tuple[Any, ...]:
    padded, order, back = padded.transpose(0, 1) if batch_first else padded, None, None
    if not enforce_sorted:
        lengths, order = lengths.sort(descending=True, stable=True)
        order = order.to(padded.device)
        padded, back = padded.index_select(1, order), order.argsort()
    if (lengths[:-1] < lengths[1:]).any() or lengths[-1] <= 0:
        raise RuntimeError("the lengths of a packed sequence must be positive, and sorted if enforce_sorted is set")
    is_there = torch.arange(int(lengths[0]))[:, None] < lengths
    return padded.narrow(0, 0, len(is_there))[is_there.to(padded.device)], is_there.sum(1), order, back


def _padded(data: Tensor, batch_sizes: Tensor, fill: float) -> tuple[Tensor, Tensor]:
    """With the steps first and the longest sequence first, and the mask of what is no padding."""
    is_there = torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]
    positions = (batch_sizes.cumsum(0) - batch_sizes)[:, None] + torch.arange(is_there.size(1))
    source = torch.cat([data, data.new_full((1, *data.shape[1:]), fill)])
    return source[torch.where(is_there, positions, len(data))], is_there


def _unpacked(sequence: Any, batch_first: bool, fill: float, total_length: int | None) -> tuple[Tensor, Tensor]:
    data, batch_sizes, _, back = sequence
    if total_length is not None:
        if total_length < len(batch_sizes):
            raise ValueError("total_length is less than the longest sequence")
        batch_sizes = torch.cat([batch_sizes, batch_sizes.new_zeros(total_length - len(batch_sizes))])
    padded, is_there = _padded(data, batch_sizes, fill)
    lengths = is_there.sum(0)
    if back is not None:
        padded, lengths = padded.index_select(1, back), lengths[back.cpu()]
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _recurrent(layer: nn.RNNBase, sequence: Any, hx: Any) -> tuple[Tensor, Any]:
    data, batch_sizes, order, _ = sequence
    padded, is_there = _padded(data, batch_sizes, 0.0)
    steps, count, _ = padded.shape
    directions, width, has_cell = 1 + layer.bidirectional, layer.proj_size or layer.hidden_size, layer.mode == "LSTM"
    output = data.new_zeros(steps, count, directions * width)
    states = [data.new_zeros(directions * layer.num_layers, count, size) for size in (width, layer.hidden_size)]
    for at in range(count):
        length, own = int(is_there[:, at].sum()), at if order is None else int(order[at])
        first = None if hx is None else (hx[0][:, own], hx[1][:, own]) if has_cell else hx[:, own]
        output[:length, at], last = layer(padded[:length, at], first)
        for state, value in zip(states, last if has_cell else [last]):
            state[:, own] = value
    return output[is_there.to(data.device)], tuple(states) if has_cell else states[0]


def _inlined(builder: Builder, function: Callable[..., Value], *args: Value) -> Value:
    if type(result := opaque.call(builder, function, args, {})) is not tuple:
        raise Refusal("this use of a packed sequence", "run the layer on the padded batch")
    return result


@rule(rnn.pack_padded_sequence)
def _pack(
    builder: Builder, input: Value, lengths: Value, batch_first: Value = False, enforce_sorted: Value = True
) -> Value:
    lengths = builder.apply("to", builder.apply(torch.as_tensor, lengths), torch.int64)
    return tuple_of(rnn.PackedSequence, _inlined(builder, _packed, input, lengths, batch_first, enforce_sorted))


@rule(rnn.pack_sequence)
def _pack_list(builder: Builder, sequences: Value, enforce_sorted: Value = True) -> Value:
    items = rows.as_rows(builder, iterated(builder, sequences))
    padded = rows.padded(builder, items)
    lengths = columns.along(builder, rows.only_column(builder, items, "pack_sequence"), rows.length(builder, items), 0)
    return _pack(builder, padded, lengths.sizes, False, enforce_sorted)


@rule(rnn.pad_packed_sequence)
def _pad(
    builder: Builder,
    sequence: Value,
    batch_first: Value = False,
    padding_value: Value = 0.0,
    total_length: Value = None,
) -> Value:
    return _inlined(builder, _unpacked, tuple(sequence), batch_first, padding_value, total_length)


def call_layer(builder: Builder, layer: nn.RNNBase, sequence: Value, hx: Value = None) -> Value:
    data, last = _inlined(builder, _recurrent, layer, tuple(sequence), hx)
    return tuple_of(rnn.PackedSequence, (data, *sequence[1:])), last
