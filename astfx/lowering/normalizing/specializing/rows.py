"""Lists whose length depends on the input, kept as tensors.

    outputs = []                         data = zeros(0, *h.shape)
    for t in range(n):                   for t in range(n):
        outputs.append(h)                    data = cat([data, h.unsqueeze(0)])
    return torch.stack(outputs, 1)       return data.movedim(0, 1)

Appended items wait in the `tail` of a `Rows`, and are packed into its columns at a region's border. A column
holds copies, so the items must not change afterwards: `aliasing` sees to tensors, and a dict or a list is frozen.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from astfx.analysis.shapes.sizes import Size
from astfx.analysis.shapes.values import TensorValue
from astfx.lowering.normalizing.blocks import Atom
from astfx.lowering.normalizing.specializing.builder import Builder, constant_key, number_dtype
from astfx.lowering.normalizing.specializing.values import Cell, Choice, Column, Pieces, Range, Rows, tuple_of
from astfx.lowering.refusing import Refusal
from astfx.value import Value

_FIX = "give the loop a fixed number of iterations, or collect tensors of one dtype that differ in at most one size"
FIXED_LENGTH = "use a tensor in place of the list, or fix the size that its length follows with dynamic_shapes"
_LEAF = "leaf"


class Form(NamedTuple):
    """What all the rows of a column have in common. The size along a column's `axis` is None."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[Size | None, ...]
    is_plain: bool


class Layout(NamedTuple):
    skeleton: Hashable
    forms: tuple[Form, ...]


def refusal(construct: str, *sequences: Value, fix: str = _FIX) -> Refusal:
    regions = frozenset().union(*(each.regions for each in sequences if type(each) is Rows))
    return Refusal(construct, fix, regions=regions)


def as_rows(builder: Builder, sequence: Value, cls: type = tuple) -> Rows:
    """For `Rows`, `Pieces`, a `Range` or a tuple."""
    if type(sequence) is Rows:
        return dataclasses.replace(sequence, cls=cls)
    if type(sequence) is Range:
        count = length_of_range(builder, sequence)
        steps = builder.emit(torch.arange, count)
        data = builder.emit(operator.add, builder.emit(operator.mul, steps, sequence.step), sequence.start)
        return Rows(cls, count, _LEAF, (Column(data, is_plain=True),))
    if type(sequence) is Pieces:
        starts = builder.emit(operator.mul, builder.emit(torch.arange, sequence.count), sequence.size)
        left = builder.emit(operator.sub, builder.size(sequence.tensor, sequence.dim), starts)
        sizes = builder.emit(torch.minimum, left, builder.emit(torch.full_like, left, sequence.size))
        return Rows(cls, sequence.count, _LEAF, (Column(sequence.tensor, False, sequence.dim, sizes),))
    return Rows(cls, 0, None, (), tuple(sequence))


def of_tensor(builder: Builder, cls: type, data: fx.Node, is_plain: bool) -> Rows:
    """The rows of a tensor, as `unbind` and `tolist` give them."""
    return Rows(cls, builder.size(data, 0), _LEAF, (Column(data, is_plain),))


def of_pieces(builder: Builder, tensor: fx.Node, axis: int, sizes: fx.Node, regions: frozenset[fx.Node]) -> Rows:
    """`tensor.split(sizes.tolist(), axis)`."""
    return Rows(tuple, builder.size(sizes, 0), _LEAF, (Column(tensor, False, axis, sizes),), (), regions)


def length_of_range(builder: Builder, span: Range) -> Atom:
    is_upward = type(span.step) is not int or span.step > 0
    ends = (span.stop, span.start) if is_upward else (span.start, span.stop)
    distance, stride = builder.calculate(operator.sub, *ends), span.step if is_upward else -span.step
    if type(stride) is not int or stride != 1:
        padded = builder.calculate(operator.sub, builder.calculate(operator.add, distance, stride), 1)
        distance = builder.calculate(operator.floordiv, padded, stride)
    is_natural = builder.path.facts.at_most(0, builder.abstract(distance))
    return distance if is_natural else builder.calculate(torch.sym_max, distance, 0)


def length(builder: Builder, rows: Rows) -> Atom:
    return builder.calculate(operator.add, rows.count, len(rows.tail))


def length_of(builder: Builder, sequence: Rows | Range | Pieces) -> Atom:
    if isinstance(sequence, Pieces):
        return sequence.count
    return length(builder, sequence) if isinstance(sequence, Rows) else length_of_range(builder, sequence)


def take_apart(builder: Builder, item: Value, leaves: list[Atom], rows: Rows) -> Hashable:
    """The structure of an item. Its tensors and numbers are added to `leaves`."""
    item = builder.resolved(item)
    if builder.kind(item) in (Tensor, bool, int, float):
        leaves.append(item)
        return _LEAF
    if type(item) is Cell and item.initial is None:
        item.frozen_by = refusal(f"a change of a {item.cls.__name__} that is in a list of varying length", rows)
        return Cell, item.cls, take_apart(builder, builder.stored(item), leaves, rows)
    if type(item) is dict:
        return dict, tuple(item), *(take_apart(builder, part, leaves, rows) for part in item.values())
    if isinstance(item, tuple):
        return tuple, type(item), *(take_apart(builder, part, leaves, rows) for part in item)
    if constant_key(item) is None:
        kind = "values whose type depends on the path" if type(item) is Choice else "objects"
        raise refusal(
            f"a list of varying length that holds {'lists like itself' if type(item) is Rows else kind}", rows
        )
    return None, item


def _put_together(builder: Builder, skeleton: Any, leaves: Iterator[Value], rows: Rows) -> Value:
    if skeleton == _LEAF:
        return next(leaves)
    tag, detail, *inner = skeleton
    parts = [_put_together(builder, part, leaves, rows) for part in inner]
    if tag is Cell:
        cell = builder.make(detail, *parts[0])
        cell.frozen_by = refusal(f"a change of a {detail.__name__} that is in a list of varying length", rows)
        return cell
    if tag is tuple:
        return tuple_of(detail, parts)
    return dict(zip(detail, parts)) if tag is dict else detail


def forms_in(builder: Builder, rows: Rows) -> list[Layout]:
    """One layout for what is packed, and one for each item of the tail."""
    found = []
    if rows.skeleton is not None:
        found.append(Layout(rows.skeleton, tuple(_form_of_column(builder, column) for column in rows.columns)))
    for item in rows.tail:
        leaves: list[Atom] = []
        skeleton = take_apart(builder, item, leaves, rows)
        found.append(Layout(skeleton, tuple(_form_of_leaf(builder, leaf) for leaf in leaves)))
    return found


def _form_of_column(builder: Builder, column: Column) -> Form:
    data: Any = builder.tensor(column.data)
    if column.axis is None:
        return Form(data.dtype, data.device, data.shape[1:], column.is_plain)
    shape = tuple(None if axis == column.axis else size for axis, size in enumerate(data.shape))
    return Form(data.dtype, data.device, shape, column.is_plain)


def _form_of_leaf(builder: Builder, leaf: Atom) -> Form:
    if (tensor := builder.tensor(leaf)) is None:
        return Form(number_dtype(builder.kind(leaf)), torch.device("cpu"), (), True)
    return Form(tensor.dtype, tensor.device, tensor.shape, False)


def common_layout(layouts: Sequence[Layout], is_usable: Callable[[Size], bool], *sequences: Rows) -> Layout:
    """A layout that holds all these. A size that is not usable counts as one that differs from row to row."""
    if len({layout.skeleton for layout in layouts}) > 1:
        raise refusal("a list of varying length whose items differ in their structure", *sequences)
    forms = []
    for column in zip(*(layout.forms for layout in layouts)):
        if len({(form.dtype, form.device, len(form.shape), form.is_plain) for form in column}) > 1:
            raise refusal("a list of varying length whose items differ in type, dtype or rank", *sequences)
        shape = tuple(
            sizes[0] if len(set(sizes)) == 1 and sizes[0] is not None and is_usable(sizes[0]) else None
            for sizes in zip(*(form.shape for form in column))
        )
        if shape.count(None) > 1:
            raise refusal("a list of varying length whose tensors differ in more than one size", *sequences)
        forms.append(column[0]._replace(shape=shape))
    return Layout(layouts[0].skeleton, tuple(forms))


def packed(builder: Builder, rows: Rows, layout: Layout | None = None) -> Rows:
    """The same sequence without a tail."""
    if layout is None:
        if not rows.tail:
            return rows
        layout = common_layout(forms_in(builder, rows), lambda size: True, rows)
    items: list[list[Atom]] = [[] for _ in rows.tail]
    for item, leaves in zip(rows.tail, items):
        take_apart(builder, item, leaves, rows)
    columns = []
    for position, form in enumerate(layout.forms):
        parts = [_converted(builder, rows.columns[position], form, rows.count)] if rows.skeleton is not None else []
        parts += [_single(builder, leaves[position], form) for leaves in items]
        columns.append(_joined(builder, parts or [_empty(builder, form)], [leaves[position] for leaves in items]))
    return Rows(rows.cls, length(builder, rows), layout.skeleton, tuple(columns), (), rows.regions)


def _axis(form: Form) -> int | None:
    return form.shape.index(None) if None in form.shape else None


def _empty(builder: Builder, form: Form) -> Column:
    sizes, axis = [0 if size is None else builder.spelled(size) for size in form.shape], _axis(form)
    data = builder.emit(torch.zeros, [0, *sizes] if axis is None else sizes, dtype=form.dtype, device=form.device)
    return Column(data, form.is_plain, axis, None if axis is None else _repeated(builder, 0, 0))


def _repeated(builder: Builder, count: Atom, size: Atom) -> fx.Node:
    return builder.emit(torch.full, (count,), size, dtype=torch.int64)


def _single(builder: Builder, leaf: Atom, form: Form) -> Column:
    if form.is_plain:
        return Column(builder.emit("unsqueeze", builder.emit(torch.scalar_tensor, leaf, dtype=form.dtype), 0), True)
    if (axis := _axis(form)) is None:
        return Column(builder.emit("unsqueeze", leaf, 0))
    return Column(leaf, False, axis, _repeated(builder, 1, builder.size(leaf, axis)))


def _converted(builder: Builder, column: Column, form: Form, count: Atom) -> Column:
    if (axis := _axis(form)) == column.axis or axis is None:
        return column
    sizes = _repeated(builder, count, builder.size(column.data, axis + 1))
    return Column(_merged(builder, column.data, axis), column.is_plain, axis, sizes)


def _merged(builder: Builder, data: fx.Node, axis: int) -> fx.Node:
    """The stacked rows, joined along one of their axes."""
    return builder.emit("flatten", builder.emit("movedim", data, 0, axis) if axis else data, axis, axis + 1)


def _joined(builder: Builder, parts: Sequence[Column], items: Sequence[Atom] = ()) -> Column:
    if len(parts) == 1 and not items:
        return parts[0]
    axis = parts[0].axis
    data = builder.emit(torch.cat, [part.data for part in parts], axis or 0)
    if not parts[0].is_plain:
        builder.program.info[data].stands_for = tuple(part.data for part in parts)
    sizes = None if axis is None else builder.emit(torch.cat, [part.sizes for part in parts], 0)
    return Column(data, parts[0].is_plain, axis, sizes)


def concatenated(builder: Builder, a: Rows, b: Rows) -> Rows:
    regions = a.regions | b.regions
    if b.skeleton is None:
        return dataclasses.replace(a, tail=a.tail + b.tail, regions=regions)
    if a.skeleton is None and not a.tail:
        return dataclasses.replace(b, cls=a.cls, regions=regions)
    layout = common_layout(forms_in(builder, a) + forms_in(builder, b), lambda size: True, a, b)
    a, b = packed(builder, a, layout), packed(builder, b, layout)
    columns = tuple(_joined(builder, pair) for pair in zip(a.columns, b.columns))
    return Rows(a.cls, builder.calculate(operator.add, a.count, b.count), a.skeleton, columns, (), regions)


def paired(a: Rows, b: Rows) -> Rows:
    """`zip(a, b)`, for packed sequences of one length."""
    skeleton = tuple, tuple, a.skeleton, b.skeleton
    return Rows(tuple, a.count, skeleton, a.columns + b.columns, (), a.regions | b.regions)


def product(builder: Builder, factors: Sequence[Rows]) -> Rows:
    """`itertools.product` of packed sequences."""
    if any(each.skeleton is None or any(column.axis is not None for column in each.columns) for each in factors):
        raise refusal("itertools.product of tensors of different sizes", *factors)
    count = functools.reduce(functools.partial(builder.calculate, operator.mul), (each.count for each in factors))
    positions, columns = builder.emit(torch.arange, count), list[Column]()
    for factor in reversed(factors):
        size = builder.calculate(torch.sym_max, factor.count, 1)
        own, positions = (builder.emit(function, positions, size) for function in (operator.mod, operator.floordiv))
        columns[:0] = [gathered(builder, column, own) for column in factor.columns]
    skeleton = tuple, tuple, *(each.skeleton for each in factors)
    return Rows(tuple, count, skeleton, tuple(columns), (), frozenset().union(*(each.regions for each in factors)))


def gathered(builder: Builder, column: Column, positions: fx.Node) -> Column:
    """The rows at these positions, of a column whose rows have one shape."""
    data = builder.emit(operator.getitem, column.data, positions)
    builder.program.info[data].stands_for = () if column.is_plain else (column.data,)
    return Column(data, column.is_plain)


def repeated(builder: Builder, items: tuple[Value, ...], count: Atom) -> Rows:
    """`items * count`."""
    once, count = packed(builder, Rows(tuple, 0, None, (), items)), builder.calculate(torch.sym_max, count, 0)
    columns = []
    for column in once.columns:
        times = [count if axis == (column.axis or 0) else 1 for axis in range(builder.abstract(column.data).rank)]
        data = builder.emit("repeat", column.data, times)
        builder.program.info[data].stands_for = () if column.is_plain else (column.data,)
        sizes = column.sizes and builder.emit("repeat", column.sizes, [count])
        columns.append(dataclasses.replace(column, data=data, sizes=sizes))
    return dataclasses.replace(once, count=builder.calculate(operator.mul, count, len(items)), columns=tuple(columns))


def replaced(builder: Builder, rows: Rows, index: Atom, value: Value) -> Rows:
    """The sequence after `rows[index] = value`."""
    position = position_in(builder, index, length(builder, rows))
    new = Rows(rows.cls, 0, None, (), (value,))
    layout = common_layout(forms_in(builder, rows) + forms_in(builder, new), lambda size: True, rows)
    if any(None in form.shape for form in layout.forms):
        after = sliced(builder, rows, slice(builder.calculate(operator.add, position, 1), None))
        return concatenated(builder, concatenated(builder, sliced(builder, rows, slice(position)), new), after)
    rows, where = packed(builder, rows, layout), _repeated(builder, 1, position)
    columns = []
    for column, row in zip(rows.columns, packed(builder, new, layout).columns):
        data = builder.emit(
            "index_copy", column.data, 0, builder.emit("to", where, builder.abstract(row.data).device), row.data
        )
        builder.program.info[data].stands_for = () if column.is_plain else (column.data, row.data)
        columns.append(dataclasses.replace(column, data=data))
    return dataclasses.replace(rows, columns=tuple(columns))


def position_in(builder: Builder, index: Atom, count: Atom) -> Atom:
    """The index counted from the front, after a check that it is in range."""
    is_inside = builder.both(
        builder.calculate(operator.lt, index, count),
        builder.calculate(operator.ge, builder.calculate(operator.add, count, index), 0),
    )
    builder.check(is_inside, IndexError, "index out of range")
    is_negative = builder.calculate(operator.lt, index, 0)
    if type(is_negative) is bool:
        return builder.calculate(operator.add, count, index) if is_negative else index
    return builder.calculate(operator.mod, index, count)


def item(builder: Builder, rows: Rows, index: Atom) -> Value:
    if type(index) is int and -len(rows.tail) <= index < 0:
        return rows.tail[index]
    position = position_in(builder, index, length(builder, rows))
    rows = packed(builder, rows)
    leaves = []
    for column in rows.columns:
        if column.axis is None:
            row = builder.emit(operator.getitem, column.data, position)
        else:
            size = builder.emit("item", builder.emit(operator.getitem, column.sizes, position))
            builder.check(builder.calculate(operator.ge, size, 0), RuntimeError, "a size is negative")
            row = builder.emit("narrow", column.data, column.axis, _offset(builder, column, position), size)
        leaves.append(to_python(builder, row) if column.is_plain else row)
    return _put_together(builder, rows.skeleton, iter(leaves), rows)


def _offset(builder: Builder, column: Column, position: Atom) -> Atom:
    if type(position) is int and position == 0:
        return 0
    offset = builder.emit("item", builder.emit("sum", builder.emit(operator.getitem, column.sizes, slice(position))))
    builder.check(builder.calculate(operator.ge, offset, 0), RuntimeError, "a size is negative")
    return offset


_MOST_LISTED = 64


def to_python(builder: Builder, tensor: fx.Node) -> Value:
    """`tensor.tolist()`."""
    found: Any = builder.tensor(tensor)
    if not found.rank:
        return builder.emit("item", tensor)
    if type(count := found.shape[0]) is int and count <= _MOST_LISTED:
        rows = [builder.emit(operator.getitem, tensor, position) for position in range(count)]
        return builder.listed([to_python(builder, row) for row in rows])
    dtype = number_dtype(float if found.dtype.is_floating_point else bool if found.dtype is torch.bool else int)
    return builder.listed(of_tensor(builder, list, builder.emit("to", tensor, dtype, copy=True), is_plain=True))


def sliced(builder: Builder, rows: Rows, span: slice) -> Rows:
    rows = packed(builder, rows)
    if span == slice(None):
        return rows
    is_reversed = type(span.step) is int and span.step < 0
    if (is_reversed and span != slice(None, None, -1)) or (
        span.step not in (None, 1) and any(column.axis is not None for column in rows.columns)
    ):
        raise refusal("a slice with a step of a list of varying length", rows)
    columns, count = [], rows.count
    for column in rows.columns:
        if is_reversed:
            data = builder.emit("flip", column.data, 0)
            builder.program.info[data].stands_for = () if column.is_plain else (column.data,)
            columns.append(dataclasses.replace(column, data=data))
        elif column.axis is None:
            columns.append(dataclasses.replace(column, data=builder.emit(operator.getitem, column.data, span)))
            count = builder.size(columns[-1].data, 0)
        else:
            sizes = builder.emit(operator.getitem, column.sizes, span)
            total = builder.emit("item", builder.emit("sum", sizes))
            builder.check(builder.calculate(operator.ge, total, 0), RuntimeError, "a size is negative")
            data = builder.emit("narrow", column.data, column.axis, _offset(builder, column, span.start or 0), total)
            columns.append(dataclasses.replace(column, data=data, sizes=sizes))
            count = builder.size(sizes, 0)
    if not rows.columns and not is_reversed:
        count = builder.size(builder.emit(operator.getitem, _repeated(builder, count, 0), span), 0)
    return dataclasses.replace(rows, count=count, columns=tuple(columns))


def only_column(builder: Builder, rows: Rows, use: str) -> Column:
    """The column of a list of tensors or of numbers."""
    rows = packed(builder, rows)
    if rows.skeleton != _LEAF:
        raise refusal(f"{use} of a list of varying length whose items are no tensors or numbers", rows)
    return rows.columns[0]


def uniform(builder: Builder, rows: Rows, column: Column) -> fx.Node:
    """The rows of a column stacked, after a check that they have one size."""
    if column.axis is None:
        return column.data
    first = builder.emit(operator.getitem, column.sizes, 0)
    are_equal = builder.emit("item", builder.emit("all", builder.emit(operator.eq, column.sizes, first)))
    builder.check(are_equal, RuntimeError, "the tensors of a list must have equal sizes here")
    size = builder.emit("item", first)
    builder.check(builder.calculate(operator.ge, size, 0), RuntimeError, "a size is negative")
    split = builder.emit("unflatten", column.data, column.axis, (length(builder, rows), size))
    return builder.emit("movedim", split, column.axis, 0)


def _require_items(builder: Builder, rows: Rows, name: str) -> None:
    has_items = builder.calculate(operator.gt, length(builder, rows), 0)
    builder.check(has_items, RuntimeError if name == "stack" else ValueError, f"{name} expects a non-empty list")


def _own(builder: Builder, tensor: fx.Node) -> fx.Node:
    return builder.emit("clone", tensor, memory_format=torch.contiguous_format)


def stack(builder: Builder, rows: Rows, dim: int = 0) -> fx.Node:
    _require_items(builder, rows, "stack")
    data = uniform(builder, rows, only_column(builder, rows, "torch.stack"))
    return _own(builder, builder.emit("movedim", data, 0, dim) if dim else data)


def cat(builder: Builder, rows: Rows, dim: int = 0) -> fx.Node:
    _require_items(builder, rows, "cat")
    column = only_column(builder, rows, "torch.cat")
    data: TensorValue = builder.abstract(column.data)
    axis = dim % max(data.rank - (column.axis is None), 1)
    joined = column.data if column.axis == axis else _merged(builder, uniform(builder, rows, column), axis)
    return _own(builder, joined)


def padded(builder: Builder, rows: Rows, batch_first: bool = False, padding_value: float = 0.0) -> fx.Node:
    """`pad_sequence`."""
    _require_items(builder, rows, "pad_sequence")
    column = only_column(builder, rows, "pad_sequence")
    if column.axis != 0:
        return stack(builder, rows, 0 if batch_first else 1)
    longest = builder.emit("item", builder.emit("max", column.sizes))
    builder.check(builder.calculate(operator.ge, longest, 0), RuntimeError, "a size is negative")
    steps, sizes = builder.emit(torch.arange, longest), builder.emit("unsqueeze", column.sizes, 1)
    starts = builder.emit(operator.sub, builder.emit("cumsum", sizes, 0), sizes)
    is_there, total = builder.emit(operator.lt, steps, sizes), builder.size(column.data, 0)
    index = builder.emit(torch.where, is_there, builder.emit(operator.add, starts, steps), total)
    rest = [builder.size(column.data, axis) for axis in range(1, builder.abstract(column.data).rank)]
    source = builder.emit(torch.cat, [column.data, builder.emit("new_full", column.data, [1, *rest], padding_value)])
    return builder.emit(operator.getitem, source, index if batch_first else builder.emit("t", index))


def shape_of_item(rows: Rows) -> list[int]:
    """The lengths of the nested lists and tuples that each item is."""

    def shape(skeleton: Any) -> list[int]:
        if skeleton == _LEAF:
            return []
        if skeleton[0] is Cell:
            return shape(skeleton[2][2])  # the `items` of its `Contents`
        inner = [shape(part) for part in skeleton[2:]] if skeleton[0] is tuple else []
        if not inner or any(each != inner[0] for each in inner):
            raise refusal("a tensor from a list of varying length whose items are no regular lists of numbers", rows)
        return [len(inner), *inner[0]]

    return shape(rows.skeleton)


def as_tensor(builder: Builder, rows: Rows, use: str) -> fx.Node:
    """The items of a list of numbers, or of tensors with one element, as the elements of a tensor."""
    column = only_column(builder, rows, use)
    data = uniform(builder, rows, column)
    return data if column.is_plain else builder.emit("reshape", data, -1)
