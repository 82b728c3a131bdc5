"""Tensors and subscripts made from Python's numbers and lists, where those depend on the input."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from astfx.lowering.normalizing.specializing import rows, scalars, sequences
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.operations import as_argument, call
from astfx.lowering.normalizing.specializing.rules import rule
from astfx.lowering.normalizing.specializing.values import Array, Column, Range, Rows, Sizes
from astfx.value import Value


@rule(torch.tensor, torch.as_tensor, "new_tensor", torch.Tensor, torch.FloatTensor, torch.LongTensor, named=True)
def _from_data(builder: Builder, target: Any, /, *args: Value, **options: Value) -> Value:
    """A target would take the example's numbers for the tensor's data."""
    if target == "new_tensor":
        if (model := builder.tensor(args[0])) is None:
            return NotImplemented
        args, options = args[1:], {"dtype": model.dtype, "device": model.device} | options
    data = args[0] if args else options.pop("data", None)
    if isinstance(target, type):
        if len(args) != 1 or sequences.contents(builder, data) is None or type(data) is Sizes:
            return NotImplemented
        options = {"dtype": torch.int64 if target is torch.LongTensor else torch.float32}
    options = dict(zip(("dtype", "device"), args[1:])) | options
    if builder.kind(data) is np.ndarray:
        shared = builder.apply(torch.from_numpy, data)
        return builder.apply(
            "to", shared, options.get("device"), options.get("dtype"), copy=target is not torch.as_tensor
        )
    if builder.kind(data) in (Tensor, None) or (tensor := _as_data(builder, data)) is None:
        return NotImplemented
    node, dtype = tensor
    return builder.emit("to", node, dtype=options.get("dtype") or dtype, device=options.get("device"), copy=True)


def _as_data(builder: Builder, data: Value) -> tuple[fx.Node, torch.dtype] | None:
    """A tensor that holds the numbers without loss, and the dtype that torch would infer. None if all are literals."""
    data = builder.settled(data)
    if type(data) is Array:
        return data.tensor, builder.abstract(data.tensor).dtype
    if type(data) is fx.Node:
        if builder.kind(data) is Tensor:
            return builder.emit("reshape", data, ()), builder.abstract(data).dtype
        return scalars.as_tensor(builder, data), torch.tensor((builder.kind(data) or float)()).dtype
    if sequences.contents(builder, data) is None:
        return None
    items = sequences.iterated(builder, data)
    if not isinstance(items, tuple):
        table = rows.without_none(builder, rows.as_rows(builder, items))
        shape, columns = rows.shape_of_item(table), [_of_column(builder, table, column) for column in table.columns]
        if not shape:
            return columns[0]
        dtype = functools.reduce(torch.promote_types, (own for _, own in columns))
        alike = [builder.emit("to", node, _without_loss(dtype)) for node, _ in columns]
        return builder.emit("unflatten", builder.emit(torch.stack, alike, 1), 1, shape), dtype
    parts: Any = [_as_data(builder, item) for item in items]
    if not any(parts):
        return None
    literals = {at: as_argument(builder, item) for at, item in enumerate(items) if parts[at] is None}
    dtypes = [torch.tensor(literals[at]).dtype if part is None else part[1] for at, part in enumerate(parts)]
    dtype = functools.reduce(torch.promote_types, dtypes)
    exact = _without_loss(dtype)
    nodes = [
        builder.emit(torch.tensor, literals[at], dtype=exact)
        if part is None
        else builder.emit("to", part[0], "cpu", exact)
        for at, part in enumerate(parts)
    ]
    return builder.emit(torch.stack, nodes), dtype


def _without_loss(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def _of_column(builder: Builder, table: Rows, column: Column) -> tuple[fx.Node, torch.dtype]:
    node = rows.uniform(builder, table, column)
    dtype = builder.abstract(node).dtype
    if not column.is_plain:
        return builder.emit("reshape", node, table.count), dtype
    return node, torch.get_default_dtype() if dtype is torch.float64 else dtype


@rule(operator.getitem, operator.setitem, named=True)
def _subscript(builder: Builder, function: Any, tensor: Value, index: Value, *value: Value) -> Value:
    """A list of positions that depend on the input becomes a tensor."""
    if builder.kind(tensor) is not Tensor:
        return NotImplemented

    def converted(part: Value) -> Value:
        part = builder.settled(part)
        items = sequences.contents(builder, part)
        is_of_numbers = isinstance(items, tuple) and all(
            builder.is_number(each) or getattr(builder.tensor(each), "rank", 1) == 0
            for each in map(builder.settled, items)
        )
        found = _as_data(builder, part) if is_of_numbers or type(items) in (Rows, Range) else None
        return part if found is None else builder.emit("to", found[0], found[1])

    index = tuple(map(converted, index)) if isinstance(index, tuple) else converted(index)
    index = as_argument(builder, index)
    tensor, index = _narrowed(builder, tensor, index)
    return call(builder, function, (tensor, index, *value), {})


def _narrowed(builder: Builder, tensor: fx.Node, index: Value) -> tuple[fx.Node, Value]:
    """Takes the slices that surely lie inside the tensor with `narrow`, so that a target knows their length too."""
    parts, shape = list(index) if type(index) is tuple else [index], builder.abstract(tensor).shape
    if not all(part is None or part is ... or type(part) is slice or builder.kind(part) is int for part in parts):
        return tensor, index
    facts, axis = builder.path.facts, 0
    for at, part in enumerate(parts):
        if type(part) is slice and part.step is None and type(part.stop) is fx.Node and axis < len(shape):
            start, stop = builder.abstract(part.start or 0), builder.abstract(part.stop)
            if facts.at_most(0, start) and facts.at_most(start, stop) and facts.at_most(stop, shape[axis]):
                length = builder.calculate(operator.sub, part.stop, part.start or 0)
                tensor, parts[at] = builder.emit("narrow", tensor, axis, part.start or 0, length), slice(None)
        axis += len(shape) - sum(each is not None for each in parts) + 1 if part is ... else part is not None
    return tensor, tuple(parts) if type(index) is tuple else parts[0]
