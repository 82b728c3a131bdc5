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
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from astfx.analysis.shapes.sizes import Size
from astfx.lowering.normalizing.blocks import Atom
from astfx.lowering.normalizing.specializing import columns
from astfx.lowering.normalizing.specializing.builder import Builder, constant_key, number_dtype
from astfx.lowering.normalizing.specializing.columns import Form
from astfx.lowering.normalizing.specializing.values import Cell, Choice, Column, Pieces, Range, Rows, tuple_of
from astfx.lowering.refusing import Refusal
from astfx.value import Value

_FIX = "give the loop a fixed number of iterations, or collect tensors of one dtype and rank"
FIXED_LENGTH = "use a tensor in place of the list, or fix the size that its length follows with dynamic_shapes"
_LEAF = "leaf"
_NONE = None, None
"""The skeleton of None. Beside items with a skeleton `other`, both have `(Choice, None, _LEAF, other)`, with a flag."""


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
    if type(item) is Rows:
        return _take_rows_apart(builder, item, leaves, rows)
    if constant_key(item) is None:
        kind = "values whose type depends on the path" if type(item) is Choice else "objects"
        raise refusal(f"a list of varying length that holds {kind}", rows)
    return None, item


def _take_rows_apart(builder: Builder, inner: Rows, leaves: list[Atom], rows: Rows) -> Hashable:
    """The tensors of an inner list's columns are leaves. All such lists need one layout, so it has no symbols."""
    if inner.skeleton is None:
        return take_apart(builder, inner.tail, leaves, rows)
    layout = common_layout(forms_in(builder, inner), lambda size: type(size) is int, inner, rows)
    inner = packed(builder, inner, layout)
    parts = inner.count, *((each.data, each.sizes, *filter(builder.tensor, each.shape)) for each in inner.columns)
    return Rows, (inner.cls, layout), take_apart(builder, parts, leaves, rows)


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
    if tag is Rows:
        (cls, layout), (count, *tensors) = detail, parts[0]
        builder.check(builder.calculate(operator.ge, count, 0), RuntimeError, "a size is negative")
        found = tuple(columns.of_tensors(form, *each) for form, each in zip(layout.forms, tensors))
        return Rows(cls, count, layout.skeleton, found, (), rows.regions)
    if tag is Choice:
        return Choice((parts[0],), (parts[1], None), rows.regions)
    return dict(zip(detail, parts)) if tag is dict else detail


def _apart(builder: Builder, rows: Rows) -> list[tuple[Hashable, list[Atom]]]:
    """The skeleton and the leaves of each item of the tail."""
    tail: list[list[Atom]] = [[] for _ in rows.tail]
    return [(take_apart(builder, item, leaves, rows), leaves) for item, leaves in zip(rows.tail, tail)]


def forms_in(builder: Builder, rows: Rows) -> list[Layout]:
    """One layout for what is packed, and one for each item of the tail."""
    own = Layout(rows.skeleton, tuple(columns.form_of(builder, column) for column in rows.columns))
    return [own] * (rows.skeleton is not None) + [
        Layout(skeleton, tuple(columns.form_of_row(builder, leaf) for leaf in leaves))
        for skeleton, leaves in _apart(builder, rows)
    ]


def _is_optional(skeleton: Any) -> bool:
    return type(skeleton) is tuple and skeleton[0] is Choice


def common_layout(layouts: Sequence[Layout], is_usable: Callable[[Size], bool], *sequences: Rows) -> Layout:
    """A layout that holds all these. A size that is not usable counts as one that differs from row to row."""
    present = [
        Layout(skeleton[3], forms[1:]) if _is_optional(skeleton) else Layout(skeleton, forms)  # type: ignore[index]
        for skeleton, forms in layouts
        if skeleton != _NONE
    ]
    if present and present != list(layouts):  # as in `outputs = [None] * n`
        skeleton, inner = common_layout(present, is_usable, *sequences)
        return Layout((Choice, None, _LEAF, skeleton), (Form(torch.bool, torch.device("cpu"), (), True), *inner))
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
        forms.append(column[0]._replace(shape=shape))
    return Layout(layouts[0].skeleton, tuple(forms))


def packed(builder: Builder, rows: Rows, layout: Layout | None = None) -> Rows:
    """The same sequence without a tail."""
    if layout is None:
        if not rows.tail:
            return rows
        layout = common_layout(forms_in(builder, rows), lambda size: True, rows)
    parts = [] if rows.skeleton is None else [_fitted(builder, rows.skeleton, rows.columns, rows.count, layout)]
    parts += [_fitted(builder, skeleton, leaves, 1, layout) for skeleton, leaves in _apart(builder, rows)]
    if not parts:
        parts = [[columns.blank(builder, form, 0) for form in layout.forms]]
    found = [columns.joined(builder, column) for column in zip(*parts)] if rows.tail else parts[0]
    return Rows(rows.cls, length(builder, rows), layout.skeleton, tuple(found), (), rows.regions)


def _fitted(builder: Builder, skeleton: Hashable, given: Sequence[Value], count: Atom, layout: Layout) -> list[Column]:
    """The columns that a layout has for the leaves of one item, or for the columns of several."""
    if skeleton == _NONE:
        return [columns.blank(builder, form, count) for form in layout.forms]
    if skeleton != layout.skeleton:
        given = Column(builder.emit(torch.ones, (count,), dtype=torch.bool), True), *given
    return [
        columns.converted(builder, each, form, count) if type(each) is Column else columns.single(builder, each, form)
        for each, form in zip(given, layout.forms)
    ]


def concatenated(builder: Builder, a: Rows, b: Rows) -> Rows:
    regions = a.regions | b.regions
    if b.skeleton is None:
        return dataclasses.replace(a, tail=a.tail + b.tail, regions=regions)
    if a.skeleton is None and not a.tail:
        return dataclasses.replace(b, cls=a.cls, regions=regions)
    layout = common_layout(forms_in(builder, a) + forms_in(builder, b), lambda size: True, a, b)
    a, b = packed(builder, a, layout), packed(builder, b, layout)
    found = tuple(columns.joined(builder, pair) for pair in zip(a.columns, b.columns))
    return Rows(a.cls, builder.calculate(operator.add, a.count, b.count), a.skeleton, found, (), regions)


def paired(a: Rows, b: Rows) -> Rows:
    """`zip(a, b)`, for packed sequences of one length."""
    skeleton = tuple, tuple, a.skeleton, b.skeleton
    return Rows(tuple, a.count, skeleton, a.columns + b.columns, (), a.regions | b.regions)


def _parts_of(skeleton: Any) -> Sequence[Hashable]:
    """The skeletons of the items of a tuple or a list. Anything else has none."""
    if skeleton[0] is Cell and issubclass(skeleton[1], list):
        return _parts_of(skeleton[2][2])  # the `items` of its `Contents`
    return skeleton[2:] if skeleton[0] is tuple else ()


def _count_leaves(skeleton: Any) -> int:
    return 1 if skeleton == _LEAF else sum(map(_count_leaves, skeleton[2:]))


def transposed(builder: Builder, rows: Rows) -> tuple[Rows, ...]:
    """`zip(*rows)`, for a sequence that is not empty."""
    rows = without_none(builder, rows)
    if not (parts := _parts_of(rows.skeleton)):
        raise refusal("zip(*items) of a list of varying length whose items are no tuples or lists", rows)
    left = iter(rows.columns)
    return tuple(
        Rows(tuple, rows.count, part, tuple(itertools.islice(left, _count_leaves(part))), (), rows.regions)
        for part in parts
    )


def product(builder: Builder, factors: Sequence[Rows]) -> Rows:
    """`itertools.product` of packed sequences that are not known to be empty."""
    count = functools.reduce(functools.partial(builder.calculate, operator.mul), (each.count for each in factors))
    positions, found = builder.emit(torch.arange, count), list[Column]()
    for factor in reversed(factors):
        size = builder.calculate(torch.sym_max, factor.count, 1)
        own, positions = (builder.emit(function, positions, size) for function in (operator.mod, operator.floordiv))
        found[:0] = gathered(builder, factor, own).columns
    skeleton = tuple, tuple, *(each.skeleton for each in factors)
    return Rows(tuple, count, skeleton, tuple(found), (), frozenset().union(*(each.regions for each in factors)))


def gathered(builder: Builder, rows: Rows, positions: fx.Node) -> Rows:
    """The items of a packed sequence at these positions."""
    found = tuple(columns.gathered(builder, column, positions) for column in rows.columns)
    return dataclasses.replace(rows, count=builder.size(positions, 0), columns=found)


def repeated(builder: Builder, items: tuple[Value, ...], count: Atom) -> Rows:
    """`items * count`."""
    once, count = packed(builder, Rows(tuple, 0, None, (), items)), builder.calculate(torch.sym_max, count, 0)
    found = tuple(columns.repeated(builder, column, count) for column in once.columns)
    return dataclasses.replace(once, count=builder.calculate(operator.mul, count, len(items)), columns=found)


def replaced(builder: Builder, rows: Rows, index: Atom, value: Value) -> Rows:
    """The sequence after `rows[index] = value`."""
    position = position_in(builder, index, length(builder, rows))
    new = Rows(rows.cls, 0, None, (), (value,))
    layout = common_layout(forms_in(builder, rows) + forms_in(builder, new), lambda size: True, rows)
    if any(None in form.shape for form in layout.forms):
        after = sliced(builder, rows, slice(builder.calculate(operator.add, position, 1), None))
        return concatenated(builder, concatenated(builder, sliced(builder, rows, slice(position)), new), after)
    rows = packed(builder, rows, layout)
    pairs = zip(rows.columns, packed(builder, new, layout).columns)
    return dataclasses.replace(rows, columns=tuple(columns.replaced(builder, old, position, own) for old, own in pairs))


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
        row = columns.row_at(builder, column, position)
        leaves.append(to_python(builder, row) if column.is_plain else row)
    return _put_together(builder, rows.skeleton, iter(leaves), rows)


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
    if type(span.step) is int and span.step < 0:
        if span != slice(None, None, -1):
            raise refusal("a slice with a negative step of a list of varying length", rows)
        last = builder.calculate(operator.sub, rows.count, 1)
        return gathered(builder, rows, builder.emit(operator.sub, last, builder.emit(torch.arange, rows.count)))
    positions = builder.emit(operator.getitem, builder.emit(torch.arange, rows.count), span)
    if span.step not in (None, 1):
        return gathered(builder, rows, positions)
    found = tuple(columns.sliced(builder, column, span) for column in rows.columns)
    return dataclasses.replace(rows, count=builder.size(positions, 0), columns=found)


def without_none(builder: Builder, rows: Rows) -> Rows:
    """The packed sequence, after a check that it holds no None."""
    rows = packed(builder, rows)
    if not _is_optional(rows.skeleton):
        return rows
    is_full = builder.emit("item", builder.emit("all", rows.columns[0].data))
    builder.check(is_full, TypeError, "an item of a list is None")
    return dataclasses.replace(rows, skeleton=rows.skeleton[3], columns=rows.columns[1:])  # type: ignore[index]


def only_column(builder: Builder, rows: Rows, use: str) -> Column:
    """The column of a list of tensors or of numbers."""
    rows = without_none(builder, rows)
    if rows.skeleton != _LEAF:
        raise refusal(f"{use} of a list of varying length whose items are no tensors or numbers", rows)
    return rows.columns[0]


def uniform(builder: Builder, rows: Rows, column: Column) -> fx.Node:
    """The rows of a column stacked, after a check that they have one size."""
    return columns.stacked(builder, column, length(builder, rows))


def rank_of_item(builder: Builder, rows: Rows, use: str) -> int:
    return len(columns.form_of(builder, only_column(builder, rows, use)).shape)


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
    column, axis = only_column(builder, rows, "torch.cat"), dim % max(rank_of_item(builder, rows, "torch.cat"), 1)
    return _own(builder, columns.along(builder, column, length(builder, rows), axis).data)


def padded(builder: Builder, rows: Rows, batch_first: bool = False, padding_value: float = 0.0) -> fx.Node:
    """`pad_sequence`."""
    _require_items(builder, rows, "pad_sequence")
    column = only_column(builder, rows, "pad_sequence")
    if column.axis != 0:
        return stack(builder, rows, 0 if batch_first else 1)
    column = columns.along(builder, column, length(builder, rows), 0)
    longest = columns.read_size(builder, builder.emit("max", column.sizes))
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
        inner = list(map(shape, _parts_of(skeleton)))
        if not inner or any(each != inner[0] for each in inner):
            raise refusal("a tensor from a list of varying length whose items are no regular lists of numbers", rows)
        return [len(inner), *inner[0]]

    return shape(rows.skeleton)


def as_tensor(builder: Builder, rows: Rows, use: str) -> fx.Node:
    """The items of a list of numbers, or of tensors with one element, as the elements of a tensor."""
    column = only_column(builder, rows, use)
    data = uniform(builder, rows, column)
    return data if column.is_plain else builder.emit("reshape", data, -1)
