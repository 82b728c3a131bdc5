"""Factories."""

from __future__ import annotations

import torch

from astfx.analysis.shapes import values
from astfx.analysis.shapes.rules.call import Call, rule
from astfx.analysis.shapes.sizes import Size, ceil_divide, is_size, is_symbolic_test, tidy
from astfx.analysis.shapes.state import one_item
from astfx.analysis.shapes.values import VARIES, Abstract, Many, NoAnswer, Real, TensorValue


@rule("zeros ones empty rand randn")
def blank(call: Call, *sizes: Abstract, size: Abstract = None, **options: Abstract) -> Abstract:
    shape = call.integers(sizes if size is None else [size])
    return call.typed(shape, [1] * len(shape), **options)


@rule("new_zeros new_ones new_empty")
def new_blank(call: Call, x: TensorValue, *sizes: Abstract, size: Abstract = None, **options: Abstract) -> Abstract:
    shape = call.integers(sizes if size is None else [size])
    return call.typed(shape, x, [1] * len(shape), **options)


@rule("full")
def full(call: Call, size: Abstract, fill_value: Abstract, **options: Abstract) -> Abstract:
    shape = call.integers([size])
    return call.typed(shape, [1] * len(shape), _scalar(fill_value), **options)


@rule("new_full")
def new_full(call: Call, x: TensorValue, size: Abstract, fill_value: Abstract, **options: Abstract) -> Abstract:
    shape = call.integers([size])
    return call.typed(shape, x, [1] * len(shape), 0, **options)


def _scalar(value: Abstract) -> Abstract:
    """A number of the type that a tensor gives, where it stands for one."""
    if type(value) is not TensorValue:
        return value
    return (
        True
        if value.dtype is torch.bool
        else 1j
        if value.dtype.is_complex
        else 1.0
        if value.dtype.is_floating_point
        else 1
    )


@rule("arange")
def arange(call: Call, *bounds: Abstract, **options: Abstract) -> Abstract:
    bounds += tuple(options.pop(name) for name in ("start", "end") if name in options)
    step = bounds[2] if len(bounds) == 3 else options.pop("step", 1)
    start, end = bounds[:2] if len(bounds) > 1 else (0, *bounds)
    given = [start, end, step]
    if values.is_known(given):
        raise NoAnswer
    start, end, step = (int(each) if type(each) is float and each.is_integer() else each for each in given)
    if not all(map(is_size, (start, end, step))):
        length = call.facts.symbols.fresh()
    elif type(step) is int:
        length = ceil_divide(tidy((end - start) * (1 if step > 0 else -1)), abs(step))
    else:
        length = call.undecided("arange", start, end, step)
    is_real = any(type(_scalar(each)) in (float, Real) for each in given)
    return call.typed([length], 1.0 if is_real else 1, **options)


@rule("linspace")
def linspace(call: Call, start: Abstract, end: Abstract, steps: Abstract, **options: Abstract) -> Abstract:
    return call.typed([call.integer(steps)], _scalar(start), _scalar(end), 1, **options)


@rule("scalar_tensor")
def scalar_tensor(call: Call, number: Abstract, **options: Abstract) -> Abstract:
    return call.typed([], 1, **options)


@rule("tensor as_tensor")
def from_data(call: Call, data: Abstract, *rest: Abstract, **options: Abstract) -> Abstract:
    shape, sample = _form(call, data)
    return call.typed(shape, sample, *rest, **options)


@rule("new_tensor")
def new_from_data(call: Call, x: TensorValue, data: Abstract, **options: Abstract) -> Abstract:
    shape, sample = _form(call, data)
    return call.typed(shape, x, sample, **options)


def _form(call: Call, data: Abstract) -> tuple[list[Size], Abstract]:
    """The shape of nested sequences of numbers, and small data with the same rank and dtype."""
    if type(data) is TensorValue:
        return list(data.shape), data
    if type(data) is Many and data.length is not VARIES and call.facts.at_most(1, data.length):
        shape, sample = _form(call, [one_item(data, call.facts.symbols)])
        return [data.length, *shape[1:]], sample
    if isinstance(data, (tuple, list, range)):
        forms = [([], item) if type(item) is TensorValue else _form(call, item) for item in data]
        kinds = {values.key_of(sample): sample for _, sample in forms}
        return [len(data), *(forms[0][0] if forms else ())], list(kinds.values())
    if is_symbolic_test(data) or is_size(data) or type(data) in (bool, float, Real, complex):
        return [], 1 if is_size(data) else 1.0 if type(data) in (float, Real) else 1j if type(data) is complex else True
    raise NoAnswer
