"""Subscripts, gathers, and the operations whose sizes depend on data."""

from __future__ import annotations

import torch

from astfx.analysis.shapes.rules.call import Call, flag, rule, with_size
from astfx.analysis.shapes.sizes import ANY_INT, Size, ceil_divide, is_size, product, tidy
from astfx.analysis.shapes.values import UNKNOWN, Abstract, Many, NoAnswer, TensorValue

_MASKS = (torch.bool, torch.uint8)


def slice_length(call: Call, size: Size, start: Abstract, stop: Abstract, step: Abstract) -> Size:
    facts = call.facts
    start, stop, step = (
        None if each is None else facts.symbols.fresh(ANY_INT) if each is UNKNOWN else call.integer(each)
        for each in (start, stop, step)
    )

    def position(index: Size) -> Size | None:
        """Counted from the front. It may lie past the end, but not before the start."""
        if facts.at_most(0, index):
            return index
        return facts.greatest(tidy(size + index), 0) if facts.at_most(index, -1) else None

    first, last = 0 if start is None else position(start), size if stop is None else position(stop)
    if first is None or last is None:
        width = None if start is None or stop is None else tidy(stop - start)
        most = width if type(width) is int and width > 0 else size
        return call.undecided("slice", size, start, stop, step, hint=size, most=most)
    if stop is None and start is not None and facts.at_most(start, -1):
        length = facts.least(tidy(-start), size)
    else:
        is_inside = stop is None or facts.at_most(stop, -1)
        length = last if is_inside else facts.least(last, size)
        length = length if first == 0 else facts.greatest(tidy(length - first), 0)
    return length if step is None else ceil_divide(length, step)


@rule("slice")
def aten_slice(
    call: Call, x: TensorValue, dim: int = 0, start: Abstract = None, end: Abstract = None, step: Size = 1
) -> Abstract:
    end = None if type(end) is int and end >= 2**62 else end
    return x.sized(with_size(x.shape, dim, slice_length(call, x.shape[dim], start, end, step)))


def _count(call: Call, shape: tuple[Size, ...]) -> Size:
    """How many elements of a mask are set."""
    return call.facts.symbols.fresh((0, max(call.facts.range(product(shape))[1], 0)))


def _as_index(item: Abstract) -> Abstract:
    """A list of ints is an index tensor."""
    is_sequence = type(item) in (list, tuple, range)
    if (is_sequence and all(map(is_size, item))) or (type(item) is Many and is_size(item.item)):
        return TensorValue((len(item) if is_sequence else item.length,), torch.int64, torch.device("cpu"))
    is_tensor = type(item) is TensorValue and (item.rank or item.dtype not in _MASKS)
    if not (is_tensor or is_size(item) or item is None or item is ... or type(item) is slice):
        raise NoAnswer
    return 0 if is_tensor and not item.rank else item


@rule("getitem")
def subscript(call: Call, x: TensorValue, index: Abstract) -> Abstract:
    items = [_as_index(item) for item in (index if isinstance(index, tuple) else [index])]

    def width(item: Abstract) -> int:
        is_mask = type(item) is TensorValue and item.dtype in _MASKS
        return item.rank if is_mask else int(item is not None and item is not ...)

    skipped = x.rank - sum(map(width, items))
    if skipped < 0 or sum(item is ... for item in items) > 1:
        raise NoAnswer
    rest, shape = list(x.shape), list[Size]()
    advanced: list[tuple[int, tuple[Size, ...]]] = []  # where each index tensor stands in `shape`, and its own shape
    for item in items:
        taken = [rest.pop(0) for _ in range(skipped if item is ... else width(item))]
        if item is ... or item is None:
            shape += taken if item is ... else [1]
        elif type(item) is slice:
            shape.append(slice_length(call, taken[0], item.start, item.stop, item.step))
        elif type(item) is TensorValue:
            advanced.append((len(shape), (_count(call, item.shape),) if item.dtype in _MASKS else item.shape))
    if not advanced:
        return x.sized(shape + rest)
    places, shapes = zip(*advanced)
    at = places[0] if len(set(places)) == 1 else 0  # indices that are not side by side put their axes first
    return call.copied(x, [*shape[:at], *call.broadcast(*shapes), *shape[at:], *rest])


@rule("index")
def aten_index(call: Call, x: TensorValue, indices: list[Abstract]) -> Abstract:
    if any(index is not None and not index.rank for index in indices):
        raise NoAnswer
    return subscript(call, x, tuple(slice(None) if index is None else index for index in indices))


@rule("index_select")
def index_select(call: Call, x: TensorValue, dim: int, index: TensorValue) -> Abstract:
    return call.copied(x, with_size(x.shape, dim, product(index.shape)))


@rule("gather")
def gather(call: Call, x: TensorValue, dim: int, index: TensorValue) -> Abstract:
    return call.copied(x, index.shape)


@rule("embedding")
def embedding(call: Call, first: TensorValue, second: TensorValue, *rest: Abstract, **options: Abstract) -> Abstract:
    indices, weight = (first, second) if call.target is torch.nn.functional.embedding else (second, first)
    _, width = weight.shape
    return call.copied(weight, (*indices.shape, width))


@rule("topk")
def topk(call: Call, x: TensorValue, k: Abstract, dim: int = -1, *flags: Abstract, **options: Abstract) -> Abstract:
    return call.typed(with_size(x.shape, dim, call.integer(k)), x, 1)


@rule("nonzero argwhere")
def nonzero(call: Call, x: TensorValue, *, as_tuple: Abstract = False) -> Abstract:
    count = _count(call, x.shape)
    if flag(as_tuple):
        return (TensorValue((count,), torch.int64, x.device),) * max(x.rank, 1)
    return TensorValue((count, x.rank), torch.int64, x.device)


@rule("where")
def where(call: Call, condition: TensorValue, *choices: Abstract, **named: Abstract) -> Abstract:
    if not choices and not named:
        return nonzero(call, condition, as_tuple=True)
    tensors = [each for each in (condition, *choices, *named.values()) if type(each) is TensorValue]
    return call.typed(call.broadcast(*(tensor.shape for tensor in tensors)))


@rule("masked_select")
def masked_select(call: Call, x: TensorValue, mask: TensorValue) -> Abstract:
    return call.copied(x, [_count(call, tuple(call.broadcast(x.shape, mask.shape)))])


@rule("one_hot")
def one_hot(call: Call, x: TensorValue, num_classes: Abstract = -1) -> Abstract:
    classes = call.integer(num_classes)
    return x.sized((*x.shape, classes if call.facts.at_most(0, classes) else call.facts.symbols.fresh()))


@rule("bincount")
def bincount(call: Call, x: TensorValue, weights: Abstract = None, minlength: Size = 0) -> Abstract:
    if weights is not None:
        raise NoAnswer
    least = max(call.facts.range(call.integer(minlength))[0], 0)
    return TensorValue((call.facts.symbols.fresh((least, float("inf")), int(least)),), torch.int64, x.device)


@rule("histc")
def histc(call: Call, x: TensorValue, bins: Size = 100, min: Abstract = 0, max: Abstract = 0) -> Abstract:
    return TensorValue((call.integer(bins),), x.dtype, x.device)


@rule("torchvision::nms")
def non_maximum_suppression(call: Call, boxes: TensorValue, scores: TensorValue, threshold: Abstract) -> Abstract:
    return TensorValue((_count(call, boxes.shape[:1]),), torch.int64, boxes.device)
