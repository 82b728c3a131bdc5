"""Views, and other operations that only rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from astfx.analysis.shapes.rules.call import Call, axes, axis, rule, with_size
from astfx.analysis.shapes.sizes import Size, ceil_divide, floor_divide, product, tidy
from astfx.analysis.shapes.state import one_item
from astfx.analysis.shapes.values import VARIES, Abstract, Many, NoAnswer, OneOf, TensorValue
from astfx.torch_private import operators


def _inferred(call: Call, total: Size, sizes: list[Size]) -> list[Size]:
    """The sizes of a reshape, of which one may be -1. A symbolic one that may be negative may be that one."""
    if -1 in sizes:
        rest = product(size for size in sizes if size != -1)
        return [floor_divide(total, rest) if size == -1 else size for size in sizes]
    if call.facts.equal(product(sizes), total):
        return sizes
    return [
        size if call.facts.at_most(0, size) else call.undecided("reshape", total, tuple(sizes), at, hint=size)
        for at, size in enumerate(sizes)
    ]


@rule("view reshape _unsafe_view")
def reshape(call: Call, x: TensorValue, *sizes: Abstract, **named: Abstract) -> Abstract:
    given = (*sizes, *named.values())
    if len(given) == 1 and isinstance(given[0], torch.dtype):
        raise NoAnswer
    return x.sized(_inferred(call, product(x.shape), call.integers(given)))


@rule("unflatten")
def unflatten(call: Call, x: TensorValue, dim: int, sizes: Sequence[Size]) -> Abstract:
    return x.sized(with_size(x.shape, dim, *_inferred(call, x.shape[dim], call.integers([sizes]))))


@rule("flatten")
def flatten(call: Call, x: TensorValue, start_dim: int = 0, end_dim: int = -1) -> Abstract:
    start, end = axis(start_dim, x.rank), axis(end_dim, x.rank) + 1
    return x.sized((*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]))


@rule("expand broadcast_to")
def expand(call: Call, x: TensorValue, *sizes: Abstract, **named: Abstract) -> Abstract:
    wanted = call.integers((*sizes, *named.values()))

    def expanded(old: Size | None, new: Size) -> Size:
        if old is None or call.facts.at_most(0, new):
            return new
        return old if new == -1 or new == old else call.undecided("expand", old, new, hint=new)

    return x.sized(map(expanded, [*[None] * (len(wanted) - x.rank), *x.shape], wanted))


@rule("meshgrid")
def meshgrid(call: Call, *tensors: Abstract, indexing: str | None = None) -> Abstract:
    tensors = tuple(tensors[0]) if isinstance(tensors[0], (tuple, list)) else tensors
    shape = [product(tensor.shape) for tensor in tensors]
    shape[:2] = shape[1::-1] if indexing == "xy" else shape[:2]
    return _sequence_class(call)(tensor.sized(shape) for tensor in tensors)


@rule("view_as reshape_as expand_as")
def shaped_as(call: Call, x: TensorValue, other: TensorValue) -> Abstract:
    return x.sized(other.shape)


@rule("transpose swapaxes swapdims")
def transpose(call: Call, x: TensorValue, dim0: int, dim1: int) -> Abstract:
    shape = list(x.shape)
    shape[dim0], shape[dim1] = shape[dim1], shape[dim0]
    return x.sized(shape)


@rule("mT mH")
def matrix_transpose(call: Call, x: TensorValue) -> Abstract:
    return transpose(call, x, -1, -2)


@rule("t T H")
def reverse_axes(call: Call, x: TensorValue) -> Abstract:
    return x.sized(x.shape[::-1])


@rule("permute")
def permute(call: Call, x: TensorValue, *order: Abstract, **named: Abstract) -> Abstract:
    return x.sized(x.shape[dim] for dim in axes(call.integers((*order, *named.values())), x.rank))


@rule("movedim moveaxis")
def movedim(call: Call, x: TensorValue, source: Abstract, destination: Abstract) -> Abstract:
    moved = dict(zip(axes(destination, x.rank), axes(source, x.rank)))
    rest = iter([dim for dim in range(x.rank) if dim not in moved.values()])
    return x.sized([x.shape[moved[at] if at in moved else next(rest)] for at in range(x.rank)])


@rule("unsqueeze")
def unsqueeze(call: Call, x: TensorValue, dim: int) -> Abstract:
    at = axis(dim, x.rank + 1)
    return x.sized((*x.shape[:at], 1, *x.shape[at:]))


@rule("squeeze")
def squeeze(call: Call, x: TensorValue, *dims: Abstract, **named: Abstract) -> Abstract:
    """An axis that may be 1 and may not be leaves the rank open."""
    given = (*dims, *named.values())
    chosen = axes(call.integers(given), x.rank) if given else range(x.rank)
    shapes: list[tuple[Size, ...]] = [()]
    for at, size in enumerate(x.shape):
        if at not in chosen or call.facts.differ(size, 1):
            shapes = [(*shape, size) for shape in shapes]
        elif not call.facts.equal(size, 1):
            shapes += [(*shape, size) for shape in shapes]
    return x.sized(shapes[0]) if len(shapes) == 1 else OneOf(tuple(map(x.sized, shapes)))


@rule("narrow")
def narrow(call: Call, x: TensorValue, dim: int, start: Abstract, length: Abstract) -> Abstract:
    return x.sized(with_size(x.shape, dim, call.integer(length)))


@rule("select")
def select(call: Call, x: TensorValue, dim: int, index: Abstract) -> Abstract:
    return x.sized(with_size(x.shape, dim))


def _sequence_class(call: Call) -> type:
    return list if operators.as_operator(call.target) else tuple


@rule("unbind")
def unbind(call: Call, x: TensorValue, dim: int = 0) -> Abstract:
    row, count = x.sized(with_size(x.shape, dim)), x.shape[dim]
    cls = _sequence_class(call)
    return cls([row] * count) if type(count) is int else Many(cls, row, count)


def _pieces(call: Call, x: TensorValue, dim: int, step: Size, count: Size) -> Abstract:
    if type(count) is not int:
        return Many(_sequence_class(call), x.sized(with_size(x.shape, dim, VARIES)), count)
    sizes = [*[step] * (count - 1), tidy(x.shape[dim] - step * (count - 1))]
    return _sequence_class(call)(x.sized(with_size(x.shape, dim, size)) for size in sizes)


@rule("split split_with_sizes")
def split(call: Call, x: TensorValue, sizes: Abstract = None, dim: int = 0, **named: Abstract) -> Abstract:
    (sizes,) = [each for each in (sizes, *named.values()) if each is not None]
    if type(sizes) is Many:
        return Many(_sequence_class(call), x.sized(with_size(x.shape, dim, VARIES)), sizes.length)
    if isinstance(sizes, (tuple, list)):
        return _sequence_class(call)(x.sized(with_size(x.shape, dim, size)) for size in call.integers([sizes]))
    step, total = call.integer(sizes), x.shape[dim]
    if not call.facts.at_most(1, step):
        return _pieces(call, x, dim, step, call.undecided("split", total, step))
    return _pieces(call, x, dim, step, call.facts.simplified(call.facts.greatest(ceil_divide(total, step), 1)))


@rule("chunk")
def chunk(call: Call, x: TensorValue, chunks: int, dim: int = 0) -> Abstract:
    """There are fewer pieces than were asked for where the last ones would be empty, unless all are."""
    total = x.shape[dim]
    step = ceil_divide(total, chunks)
    if type(chunks) is int and tidy(step * chunks) == total:
        return _pieces(call, x, dim, step, chunks)
    if type(total) is int and type(chunks) is int:
        return _pieces(call, x, dim, step, ceil_divide(total, step))
    if type(chunks) is int and call.facts.at_most((chunks - 1) ** 2 + 1, total):
        return _pieces(call, x, dim, step, chunks)
    return _pieces(call, x, dim, step, call.undecided("chunk", total, chunks, hint=chunks, most=chunks))


@rule("repeat tile")
def repeat(call: Call, x: TensorValue, *repeats: Abstract, **named: Abstract) -> Abstract:
    counts = call.integers((*repeats, *named.values()))
    rank = max(len(counts), x.rank)
    padded = [(*[1] * (rank - len(sizes)), *sizes) for sizes in (counts, x.shape)]
    return call.copied(x, [product(pair) for pair in zip(*padded)])


@rule("repeat_interleave")
def repeat_interleave(
    call: Call, x: TensorValue, repeats: Abstract, dim: int | None = None, *, output_size: Abstract = None
) -> Abstract:
    shape, dim = ((product(x.shape),), 0) if dim is None else (x.shape, dim)
    if output_size is not None:
        size = call.integer(output_size)
    else:
        size = call.facts.symbols.fresh() if type(repeats) is TensorValue else product([shape[dim], repeats])
    return call.copied(x, with_size(shape, dim, size))


@rule("unfold")
def unfold(call: Call, x: TensorValue, dimension: int, size: Size, step: Size) -> Abstract:
    if call.target is torch.nn.functional.unfold:
        raise NoAnswer
    count = tidy(floor_divide(tidy(x.shape[dimension] - size), step) + 1)
    return x.sized((*with_size(x.shape, dimension, count), size))


@rule("pad constant_pad_nd")
def pad(call: Call, x: TensorValue, pad: Sequence[Size], mode: Abstract = None, value: Abstract = None) -> Abstract:
    shape = list(x.shape)
    for at, amount in enumerate(call.integers([pad])):
        shape[-1 - at // 2] = tidy(shape[-1 - at // 2] + amount)
    return (call.like if mode in ("reflect", "replicate") else call.copied)(x, shape)


@rule("cat concat concatenate")
def cat(call: Call, tensors: Abstract, dim: int = 0) -> Abstract:
    """A tensor of shape `(0,)` may stand among tensors of any rank."""
    if type(tensors) is Many:
        item = one_item(tensors, call.facts.symbols)
        size = tensors.item.shape[dim]
        total = call.facts.symbols.fresh() if size is VARIES else product([size, tensors.length])
        return call.typed(with_size(item.shape, dim, total), [item], dim)
    rank = max(tensor.rank for tensor in tensors)
    full = [tensor for tensor in tensors if tensor.rank == rank]
    shape = list(full[0].shape)
    for tensor in full[1:]:
        shape = list(map(call.common, shape, tensor.shape))
    total = tidy(sum(tensor.shape[dim] for tensor in full))
    return call.typed(with_size(shape, dim, total), _of_each_kind([each.sized(shape) for each in tensors]), dim)


@rule("stack")
def stack(call: Call, tensors: Abstract, dim: int = 0) -> Abstract:
    is_many = type(tensors) is Many
    items = [one_item(tensors, call.facts.symbols)] if is_many else tensors
    shape = list(items[0].shape)
    shape.insert(axis(dim, len(shape) + 1), tensors.length if is_many else len(items))
    return call.typed(shape, _of_each_kind(items), dim)


def _of_each_kind(tensors: Sequence[TensorValue]) -> list[TensorValue]:
    return list(dict.fromkeys(tensor.sized((1,) * tensor.rank) for tensor in tensors))
