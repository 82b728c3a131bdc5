"""`min`, `max`, `sum`, `any`, `all` and `sorted`, of sequences whose items or length depend on the input."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astfx.ir import ops
from astfx.lowering.normalizing.blocks import Atom
from astfx.lowering.normalizing.specializing import rows, scalars
from astfx.lowering.normalizing.specializing.branches import fork, perform
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.rules import is_known, rule
from astfx.lowering.normalizing.specializing.sequences import contents, fixed, iterated, joined
from astfx.lowering.normalizing.specializing.values import Sizes, natively
from astfx.value import Value


@rule(min, max, named=True)
def _extreme(builder: Builder, function: Any, *values: Value, **options: Value) -> Value:
    if options.get("key") is not None:
        return NotImplemented
    items = values if len(values) > 1 else iterated(builder, values[0], in_any_order=True)

    def of_none() -> Value:
        return natively(function, (), **options)

    if isinstance(items, tuple):
        if is_known(items):
            return natively(function, items, **options)
        return functools.reduce(lambda a, b: perform(builder, lambda: scalars.extreme(builder, function, a, b)), items)
    items = rows.packed(builder, rows.as_rows(builder, items))

    def of_some() -> Value:
        best = builder.emit(function.__name__, rows.as_tensor(builder, items, function.__name__))
        if items.columns[-1].is_plain:
            return builder.emit("item", best)
        return builder.emit("reshape", best, [1] * rows.rank_of_item(builder, items, function.__name__))

    return fork(builder, scalars.truth(builder, items), of_some, of_none)


@rule(sum, math.prod, "numel", named=True)
def _total(builder: Builder, function: Any, value: Value, start: Value = None) -> Value:
    if function == "numel" and type(value) is not Sizes:
        return NotImplemented
    combine = operator.add if function is sum else operator.mul
    items, start = iterated(builder, value, in_any_order=True), int(function is not sum) if start is None else start
    if isinstance(items, tuple):
        return functools.reduce(lambda a, b: builder.apply(combine, a, b), items, start)
    items = rows.packed(builder, rows.as_rows(builder, items))
    column = rows.only_column(builder, items, function.__name__)

    def of_some() -> Value:
        data = rows.uniform(builder, items, column)
        dtype = torch.int64 if (own := builder.abstract(data).dtype) is torch.bool else own
        total = builder.emit("sum" if function is sum else "prod", data, 0, dtype=dtype)
        return builder.apply(combine, start, rows.to_python(builder, total) if column.is_plain else total)

    return fork(builder, scalars.truth(builder, items), of_some, lambda: start)


@rule(itertools.accumulate)
def _accumulate(builder: Builder, value: Value, func: Value = None, initial: Value = None) -> Value:
    items = iterated(builder, value)
    if func not in (None, operator.add) or is_known((items, initial)):
        return NotImplemented
    items = items if initial is None else joined(builder, (initial,), items)
    if isinstance(items, tuple):
        return builder.listed(itertools.accumulate(items, functools.partial(builder.apply, operator.add)))
    column = rows.only_column(builder, rows.as_rows(builder, items), "accumulate")
    if not column.is_plain or builder.abstract(column.data).dtype is torch.bool:
        return NotImplemented
    return rows.to_python(builder, builder.emit("cumsum", column.data, 0))


@rule(any, all, named=True)
def _quantify(builder: Builder, function: Any, value: Value) -> Atom:
    items = rows.of_tensor(builder, tuple, value, False) if builder.kind(value) is Tensor else iterated(builder, value)
    if isinstance(items, tuple):
        truths = (scalars.truth(builder, item) for item in items)
        return functools.reduce(builder.either if function is any else builder.both, truths, function is all)
    flags = builder.emit(operator.ne, rows.as_tensor(builder, rows.as_rows(builder, items), function.__name__), 0)
    return scalars.truth(builder, builder.emit(function.__name__, flags))


@rule(sorted, ops.sorting_order, named=True)
def sort(builder: Builder, function: Any, value: Value, reverse: Value = False, key: Value = None) -> Value:
    items = iterated(builder, value, in_any_order=True)
    if key is not None:
        return NotImplemented
    reverse = builder.decided(scalars.truth(builder, reverse))
    if is_known(items) or (isinstance(items, tuple) and len(items) < 2):
        return builder.listed(natively(function, items, reverse=reverse))
    table = rows.as_rows(builder, items)
    _, order = builder.apply(torch.sort, rows.as_tensor(builder, table, "sorting"), descending=reverse, stable=True)
    if function is ops.sorting_order:
        return rows.to_python(builder, order)
    result = rows.gathered(builder, rows.packed(builder, table), order)
    return builder.listed(fixed(builder, result, "") if isinstance(items, tuple) else result)


@rule(np.prod, np.sum, np.min, np.max, named=True)
def _of_numpy(builder: Builder, function: Any, value: Value) -> Value:
    """As in `np.prod(x.shape[1:])`."""
    items = contents(builder, value)
    if not isinstance(items, tuple) or is_known(items) or not all(map(builder.is_number, items)):
        return NotImplemented
    return builder.apply({np.prod: math.prod, np.sum: sum, np.min: min, np.max: max}[function], items)
