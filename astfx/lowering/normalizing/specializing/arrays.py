"""NumPy on values that depend on the input, as in `counts.cpu().numpy().cumsum()`. A tensor stands for each array.

The two libraries promote dtypes differently. So each call first runs in NumPy on samples, which gives its result's
dtype, and torch then computes in that one. Only the functions that are named here are lowered, and none that writes.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from astfx.ir.nodes import PURE_FORMS
from astfx.lowering.normalizing.specializing import folding, rows, scalars, sequences
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.rules import is_known
from astfx.lowering.normalizing.specializing.values import Array, Rows
from astfx.value import Value

_DTYPES = {np.dtype(name): getattr(torch, name) for name in "bool uint8 int32 int64 float32 float64".split()}
_OF_TORCH = {dtype: own for own, dtype in _DTYPES.items()}
_ELEMENTWISE: dict[Any, Any] = {
    **{each: each for each in scalars.COMPARISONS},
    **{f: f for f in (getattr(operator, name) for name in "add sub mul truediv floordiv mod pow neg and_ or_".split())},
    **{getattr(np, name): getattr(torch, name) for name in "sin cos tanh exp log sqrt maximum minimum".split()},
    np.power: torch.pow,
}
_REDUCTIONS = {"max": "amax", "min": "amin"} | {name: name for name in "sum mean cumsum argmax argmin any all".split()}
_BASIC_INDICES = (int, np.int32, np.int64, slice, type(None), type(...))
_TO_PYTHON = (int, float, len, operator.index, "item", "tolist")


def call(builder: Builder, target: Any, args: Sequence[Value], kwargs: dict[str, Value]) -> Value:
    """The result of a function or of the method with this name, or NotImplemented."""
    first: Value = args[0] if args else None
    if getattr(target, "__module__", "") == "numpy" and (listed := _of_numbers(builder, first)) is not None:
        if target in (np.array, np.asarray) and len(args) == 1 and not kwargs:
            return listed
        first, args = listed, (listed, *args[1:])
    tensor = None
    if type(first) is Array:
        tensor = first.tensor
        target = PURE_FORMS.get(target, target) if first.cls is not np.ndarray else target  # a scalar never changes
    elif builder.is_number(first):
        target = PURE_FORMS.get(target, target)
    if target == "numpy":
        is_supported = getattr(builder.tensor(first), "dtype", None) in _OF_TORCH
        return Array(first, np.ndarray) if is_supported else NotImplemented
    if target is np.arange and not kwargs and all(builder.kind(each) is int for each in args):
        return Array(builder.apply(torch.arange, *args), np.ndarray)
    if target in _ELEMENTWISE and not kwargs:
        return _elementwise(builder, target, args)
    if tensor is None:
        return NotImplemented
    if target in _TO_PYTHON and len(args) == 1:
        return builder.apply(target, tensor)
    if target is getattr and args[1] in ("shape", "ndim", "dtype"):
        found = builder.apply(getattr, tensor, args[1])
        return tuple(found) if args[1] == "shape" else _OF_TORCH.get(found, found)
    if target is operator.getitem:
        return _item(builder, first, args[1])
    name = target if type(target) is str else next((each for each in _REDUCTIONS if getattr(np, each) is target), "")
    if name in _REDUCTIONS and len(args) + len(kwargs) <= 2 and kwargs.keys() <= {"axis"}:
        axis = next(iter((*args[1:], *kwargs.values())), None)
        return _reduced(builder, name, first, axis) if axis is None or type(axis) is int else NotImplemented
    if name == "astype" and len(args) == 2 and not kwargs and is_known(args[1]) and np.dtype(args[1]) in _DTYPES:
        return _like(builder, builder.apply("to", tensor, _DTYPES[np.dtype(args[1])], copy=True), first.cls)
    return NotImplemented


def _of_numbers(builder: Builder, value: Value) -> Array | None:
    """The array that NumPy makes of a list of Python's numbers."""
    if not isinstance(items := sequences.contents(builder, value), (tuple, Rows)):
        return None
    column = rows.only_column(builder, rows.as_rows(builder, items), "NumPy's use")
    return Array(builder.emit("clone", column.data), np.ndarray) if column.is_plain else None


def _like(builder: Builder, tensor: Any, cls: type = np.generic) -> Array:
    """NumPy gives a scalar where a result has no axes."""
    found = builder.abstract(tensor)
    return Array(tensor, np.ndarray if found.rank or cls is np.ndarray else _OF_TORCH[found.dtype].type)


def _sample(builder: Builder, value: Value) -> Value:
    """A value that NumPy promotes like this one, or None if it is no number and no array."""
    if type(value) is Array:
        found = builder.abstract(value.tensor)
        return np.ones([1] * found.rank, _OF_TORCH[found.dtype])
    if isinstance(value, (np.ndarray, np.generic)):
        return np.ones([1] * value.ndim, value.dtype) if value.dtype in _DTYPES else None
    return builder.kind(value)(1) if builder.is_number(value) else None  # type: ignore[misc]


def _elementwise(builder: Builder, function: Any, operands: Sequence[Value]) -> Value:
    samples = [_sample(builder, each) for each in operands]
    if any(each is None for each in samples) or len(samples) > getattr(function, "nin", 2):
        return NotImplemented
    if function in scalars.COMPARISONS:  # an int that is compared need not fit the array's dtype
        own = common if (common := np.result_type(*samples)).kind == "f" else np.dtype("int64")
    else:
        own = np.asarray(function(*samples)).dtype
    if own not in _DTYPES:
        return NotImplemented

    def as_tensor(value: Value) -> Value:
        if isinstance(value, (np.ndarray, np.generic)):
            return folding.from_array(builder, np.asarray(value))
        return value.tensor if type(value) is Array else scalars.as_tensor(builder, value)

    given = [builder.apply("to", as_tensor(each), _DTYPES[own]) for each in operands]
    return _like(builder, builder.apply(_ELEMENTWISE[function], *given))


def _reduced(builder: Builder, name: str, array: Array, axis: int | None) -> Value:
    own = getattr(_sample(builder, array), name)().dtype
    if own not in _DTYPES:
        return NotImplemented
    tensor = builder.apply("flatten", array.tensor) if axis is None else array.tensor
    tensor = tensor if name.startswith("arg") else builder.apply("to", tensor, _DTYPES[own])
    return _like(builder, builder.apply(_REDUCTIONS[name], tensor, axis or 0))


def _item(builder: Builder, array: Array, index: Value) -> Value:
    """NumPy and torch order the axes differently where several indices are arrays or ints, so only one array may be."""
    is_array = type(index) is Array and index.cls is np.ndarray
    if is_array and builder.abstract(index.tensor).dtype in (torch.bool, torch.int64):
        return _like(builder, builder.apply(operator.getitem, array.tensor, index.tensor))
    given = [builder.settled(part) for part in (index if type(index) is tuple else [index])]
    if not all(builder.kind(part) in _BASIC_INDICES for part in given):
        return NotImplemented
    parts = [sequences.as_index(builder, part) for part in given]
    found = builder.apply(operator.getitem, array.tensor, tuple(parts))
    if builder.abstract(found).rank or any(part is ... for part in parts):
        return Array(found, np.ndarray)
    return _like(builder, builder.apply("clone", found))
