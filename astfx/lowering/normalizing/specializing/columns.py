"""Any number of tensors in one, which is how a list of varying length crosses a region's border.

    the tensors have        `data`                      beside it
    one shape               stacks them
    one size that differs   joins them along `axis`     their `sizes` there
    several that differ     joins them flattened        their numbers of elements as `sizes`, and their `shape`

Each tensor is called a row. A column holds copies, and `stands_for` tells `aliasing` of that.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from astfx.analysis.shapes.sizes import Size
from astfx.lowering.normalizing.blocks import Atom
from astfx.lowering.normalizing.specializing.builder import Builder, number_dtype
from astfx.lowering.normalizing.specializing.values import Column


class Form(NamedTuple):
    """What all the rows of a column have in common. A size in which they differ is None."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[Size | None, ...]
    is_plain: bool

    @property
    def is_flat(self) -> bool:
        return self.shape.count(None) > 1

    @property
    def axis(self) -> int | None:
        return 0 if self.is_flat else self.shape.index(None) if None in self.shape else None


def form_of(builder: Builder, column: Column) -> Form:
    data: Any = builder.tensor(column.data)
    if column.shape:
        simplified = builder.path.facts.simplified
        shape = [None if builder.tensor(size) else simplified(builder.abstract(size)) for size in column.shape]
    elif column.axis is None:
        shape = data.shape[1:]
    else:
        shape = [None if axis == column.axis else size for axis, size in enumerate(data.shape)]
    return Form(data.dtype, data.device, tuple(shape), column.is_plain)


def form_of_row(builder: Builder, row: Atom) -> Form:
    if (tensor := builder.tensor(row)) is None:
        return Form(number_dtype(builder.kind(row)), torch.device("cpu"), (), True)
    return Form(tensor.dtype, tensor.device, tensor.shape, False)


def filled(builder: Builder, count: Atom, number: Atom) -> fx.Node:
    return builder.emit(torch.full, (count,), number, dtype=torch.int64)


def read_size(builder: Builder, tensor: fx.Node) -> Atom:
    size = builder.emit("item", tensor)
    builder.check(builder.calculate(operator.ge, size, 0), RuntimeError, "a size is negative")
    return size


def _product(builder: Builder, sizes: Sequence[Atom]) -> Atom:
    return functools.reduce(functools.partial(builder.calculate, operator.mul), sizes) if sizes else 1


def _shape(builder: Builder, tensor: fx.Node) -> list[Atom]:
    return [builder.size(tensor, axis) for axis in range(builder.abstract(tensor).rank)]


def _copy_of(builder: Builder, data: fx.Node, *columns: Column) -> fx.Node:
    builder.program.info[data].stands_for = tuple(column.data for column in columns if not column.is_plain)
    return data


def _for_each_row(builder: Builder, column: Column, data: fx.Node, change: Any) -> Column:
    """The column with this data, and with a change to each of the tensors that have one entry per row."""
    shape = tuple(change(size) if builder.tensor(size) else size for size in column.shape)
    return Column(data, column.is_plain, column.axis, column.sizes and change(column.sizes), shape)


def blank(builder: Builder, form: Form, count: Atom) -> Column:
    """So many rows of zeros. Where sizes differ, these have none."""
    sizes = [0 if size is None else builder.spelled(size) for size in form.shape]
    shape = [count, *sizes] if form.axis is None else [0] if form.is_flat else sizes
    data = builder.emit(torch.zeros, shape, dtype=form.dtype, device=form.device)
    if form.axis is None:
        return Column(data, form.is_plain)
    nothing = filled(builder, count, 0)
    own = tuple(nothing if size is None else each for size, each in zip(form.shape, sizes)) if form.is_flat else ()
    return Column(data, form.is_plain, form.axis, nothing, own)


def of_tensors(form: Form, data: fx.Node, sizes: fx.Node | None, *varying: fx.Node) -> Column:
    """For a form without symbols."""
    given = iter(varying)
    shape = tuple(next(given) if size is None else size for size in form.shape) if form.is_flat else ()
    return Column(data, form.is_plain, form.axis, sizes, shape)


def single(builder: Builder, row: Atom, form: Form) -> Column:
    if form.is_plain:
        return Column(builder.emit("unsqueeze", builder.emit(torch.scalar_tensor, row, dtype=form.dtype), 0), True)
    if form.axis is None:
        return Column(builder.emit("unsqueeze", row, 0))
    if not form.is_flat:
        return Column(row, False, form.axis, filled(builder, 1, builder.size(row, form.axis)))
    return converted(builder, Column(builder.emit("unsqueeze", row, 0)), form, 1)


def converted(builder: Builder, column: Column, form: Form, count: Atom) -> Column:
    """The same rows in a form that covers theirs."""
    if form.is_flat:
        flat = column if column.shape else _flattened(builder, column, count)
        shape = [
            filled(builder, count, own) if size is None and not builder.tensor(own) else own
            for size, own in zip(form.shape, flat.shape)
        ]
        return Column(flat.data, False, 0, flat.sizes, tuple(shape))
    if form.axis in (None, column.axis):
        return column
    sizes = filled(builder, count, builder.size(column.data, form.axis + 1))
    return Column(_unstacked(builder, column.data, form.axis), column.is_plain, form.axis, sizes)


def _unstacked(builder: Builder, data: fx.Node, axis: int) -> fx.Node:
    """The stacked rows, joined along one of their axes."""
    return builder.emit("flatten", builder.emit("movedim", data, 0, axis) if axis else data, axis, axis + 1)


def _flattened(builder: Builder, column: Column, count: Atom) -> Column:
    data, axis, shape = column.data, column.axis, _shape(builder, column.data)
    if axis is None or column.sizes is None:
        sizes = filled(builder, count, _product(builder, shape[1:]))
        return Column(builder.emit("flatten", data), False, 0, sizes, tuple(shape[1:]))
    if axis:
        order = _joining_order(builder, column.sizes, _product(builder, shape[:axis]), shape[axis])
        data = builder.emit(operator.getitem, builder.emit("flatten", data, 0, axis), builder.emit("argsort", order))
        _copy_of(builder, data, column)
    sizes = builder.emit(operator.mul, column.sizes, _product(builder, [*shape[:axis], *shape[axis + 1 :]]))
    return Column(builder.emit("flatten", data), False, 0, sizes, (*shape[:axis], column.sizes, *shape[axis + 1 :]))


def _owners(builder: Builder, sizes: fx.Node, total: Atom) -> tuple[fx.Node, fx.Node]:
    """For each position along rows of these sizes that are joined: its row, and its position in that row."""
    steps = builder.emit(torch.arange, total)
    owners = builder.emit(torch.searchsorted, builder.emit("cumsum", sizes, 0), steps, right=True)
    return owners, builder.emit(operator.sub, steps, builder.emit("index_select", _starts(builder, sizes), 0, owners))


def _starts(builder: Builder, sizes: fx.Node) -> fx.Node:
    return builder.emit(operator.sub, builder.emit("cumsum", sizes, 0), sizes)


def _joining_order(builder: Builder, sizes: fx.Node, height: Atom, total: Atom) -> fx.Node:
    """For matrices of these widths that lie side by side: where each element is if they are flattened in turn."""
    owners, inner = _owners(builder, sizes, total)
    starts, widths = (builder.emit("index_select", each, 0, owners) for each in (_starts(builder, sizes), sizes))
    first = builder.emit(operator.add, builder.emit(operator.mul, starts, height), inner)
    below = builder.emit(operator.mul, builder.emit("unsqueeze", builder.emit(torch.arange, height), 1), widths)
    return builder.emit("flatten", builder.emit(operator.add, first, below))


def joined(builder: Builder, parts: Sequence[Column]) -> Column:
    """The rows of several columns of one form."""
    first = parts[0]

    def entries(column: Sequence[Any]) -> Any:
        return builder.emit(torch.cat, list(column), 0) if builder.tensor(column[0]) else column[0]

    data = _copy_of(builder, builder.emit(torch.cat, [part.data for part in parts], first.axis or 0), *parts)
    sizes, *shape = map(entries, zip(*((part.sizes, *part.shape) for part in parts)))
    return Column(data, first.is_plain, first.axis, sizes, tuple(shape))


def repeated(builder: Builder, column: Column, count: Atom) -> Column:
    times = [count if axis == (column.axis or 0) else 1 for axis in range(builder.abstract(column.data).rank)]
    data = _copy_of(builder, builder.emit("repeat", column.data, times), column)
    return _for_each_row(builder, column, data, lambda each: builder.emit("repeat", each, [count]))


def replaced(builder: Builder, column: Column, position: Atom, new: Column) -> Column:
    """For columns whose rows have one shape, of which `new` has one."""
    where = builder.emit("to", filled(builder, 1, position), builder.abstract(new.data).device)
    data = builder.emit("index_copy", column.data, 0, where, new.data)
    return Column(_copy_of(builder, data, column, new), column.is_plain)


def gathered(builder: Builder, column: Column, positions: fx.Node) -> Column:
    """The rows at these positions."""

    def chosen(tensor: Any) -> fx.Node:
        return builder.emit(operator.getitem, tensor, positions)

    if column.sizes is None:
        return Column(_copy_of(builder, chosen(column.data), column), column.is_plain)
    sizes = chosen(column.sizes)
    owners, inner = _owners(builder, sizes, read_size(builder, builder.emit("sum", sizes)))
    starts = builder.emit("index_select", chosen(_starts(builder, column.sizes)), 0, owners)
    index = builder.emit("to", builder.emit(operator.add, starts, inner), builder.abstract(column.data).device)
    data = _copy_of(builder, builder.emit("index_select", column.data, column.axis, index), column)
    return _for_each_row(builder, column, data, chosen)


def _offset(builder: Builder, column: Column, position: Atom) -> Atom:
    if type(position) is int and position == 0:
        return 0
    return read_size(builder, builder.emit("sum", builder.emit(operator.getitem, column.sizes, slice(position))))


def row_at(builder: Builder, column: Column, position: Atom) -> fx.Node:
    if column.axis is None:
        return builder.emit(operator.getitem, column.data, position)
    shape = [
        read_size(builder, builder.emit(operator.getitem, size, position)) if builder.tensor(size) else size
        for size in column.shape or [column.sizes]
    ]
    row = builder.emit("narrow", column.data, column.axis, _offset(builder, column, position), _product(builder, shape))
    return builder.emit("reshape", row, shape) if column.shape else row


def sliced(builder: Builder, column: Column, span: slice) -> Column:
    """For a slice without a step."""
    if column.axis is None:
        return Column(builder.emit(operator.getitem, column.data, span), column.is_plain)
    total = read_size(builder, builder.emit("sum", builder.emit(operator.getitem, column.sizes, span)))
    data = builder.emit("narrow", column.data, column.axis, _offset(builder, column, span.start or 0), total)
    return _for_each_row(builder, column, data, lambda each: builder.emit(operator.getitem, each, span))


def _common_size(builder: Builder, sizes: Atom) -> Atom:
    """After a check that all the rows have it. There must be at least one."""
    if builder.kind(sizes) is not Tensor:
        return sizes
    first = builder.emit(operator.getitem, sizes, 0)
    are_equal = builder.emit("item", builder.emit("all", builder.emit(operator.eq, sizes, first)))
    builder.check(are_equal, RuntimeError, "the tensors of a list must have equal sizes here")
    return read_size(builder, first)


def stacked(builder: Builder, column: Column, count: Atom) -> fx.Node:
    """As `torch.stack` gives the rows, but it may share their memory."""
    if column.axis is None:
        return column.data
    if column.shape:
        return builder.emit("reshape", column.data, [count, *(_common_size(builder, size) for size in column.shape)])
    split = builder.emit("unflatten", column.data, column.axis, (count, _common_size(builder, column.sizes)))
    return builder.emit("movedim", split, column.axis, 0)


def along(builder: Builder, column: Column, count: Atom, axis: int) -> Column:
    """The column whose data is as `torch.cat` gives the rows, after a check that they differ along this axis only."""
    if not column.shape and column.axis == axis:
        return column
    if not column.shape or not builder.tensor(sizes := column.shape[axis]):
        data = stacked(builder, column, count)
        sizes = filled(builder, count, builder.size(data, axis + 1))
        return Column(_unstacked(builder, data, axis), column.is_plain, axis, sizes)
    total = read_size(builder, builder.emit("sum", sizes))
    shape = [total if at == axis else _common_size(builder, size) for at, size in enumerate(column.shape)]
    data = column.data
    if axis:
        order = _joining_order(builder, sizes, _product(builder, shape[:axis]), total)
        data = builder.emit("reshape", data, [_product(builder, shape[: axis + 1]), *shape[axis + 1 :]])
        data = builder.emit(operator.getitem, data, order)
    return Column(builder.emit("reshape", data, shape), False, axis, sizes)
