"""The fake results of an operator that is about to be translated.

torch's fake kernels give most of them. But for sizes that it cannot compare, one assumes that neither is broadcast,
or that no view is possible. ONNX needs neither assumption, so the operators here have rules of their own. The
commonest ones have a rule for speed.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from astfx import structures
from astfx.lowering.onnx.sizes import Size, Sizes, dense_strides
from astfx.lowering.onnx.writer import Writer
from astfx.torch_private import translation
from astfx.torch_private.shape_env import expression_of
from astfx.torch_private.translation import Operator
from astfx.value import Value

aten = torch.ops.aten

_UNTAGGED = (aten.where, aten.masked_fill, aten.floor_divide, aten.silu, aten.gelu)
"""Pointwise operators that torch does not tag as such, or not in all their overloads."""
_NUMBERS = {bool: bool, int: int, float: float, torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


@dataclass(frozen=True)
class _Tiny:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class _Number:
    kind: type


@functools.lru_cache(4096)
def _layouts(
    op: Operator, args: tuple[Value, ...], kwargs: tuple[Value, ...], default: torch.dtype
) -> list[tuple[torch.dtype, list[int]]]:
    """For each result of a pointwise operator, its dtype and its axes from the outermost to the innermost."""

    def made(leaf: Value) -> Value:
        if isinstance(leaf, _Tiny):
            return torch.empty_strided(leaf.shape, leaf.strides, dtype=leaf.dtype, device="meta")
        return leaf.kind(1) if isinstance(leaf, _Number) else leaf

    args, kwargs = structures.map_leaves((args, kwargs), made)
    results = tensors_in(op(*args, **dict(kwargs)))
    return [(each.dtype, sorted(range(each.dim()), key=lambda axis: -each.stride()[axis])) for each in results]


class Kernels:
    def __init__(self, writer: Writer, sizes: Sizes) -> None:
        self._writer, self._sizes = writer, sizes
        self._parts: dict[sympy.Basic, frozenset[sympy.Basic]] = {}  # the sizes that a symbol is the broadcast of
        self._rules: dict[Operator, Callable[..., Any]] = {
            aten.view.default: self._view,
            aten.alias.default: lambda op, tensor: self._permute(op, tensor, range(tensor.dim())),
            aten.permute.default: self._permute,
            aten.transpose.int: self._transpose,
            aten.unsqueeze.default: self._unsqueeze,
            aten.cat.default: self._cat,
            aten.select.int: self._select,
            aten.expand.default: self._expand,
            aten.slice.Tensor: self._slice,
            aten.slice_scatter.default: self._scatter,
            aten.select_scatter.default: self._scatter,
            aten.matmul.default: self._matmul,
            aten.linear.default: self._linear,
            aten.grid_sampler.default: self._sample,
            aten.grid_sampler_2d.default: self._sample,
            aten.lstm.input: self._recurrent,
            aten.gru.input: self._recurrent,
        }

    def results(self, op: Operator, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
        if op in self._rules:
            found = self._rules[op](op, *args, **kwargs)
        elif (torch.Tag.pointwise in op.tags or op.overloadpacket in _UNTAGGED) and tensors_in(args):
            found = self._pointwise(op, *args, **kwargs)
        else:
            found = op(*args, **kwargs)
        for position, tensor in enumerate(tensors_in(found)):
            for axis, size in enumerate(tensor.shape):
                if self._sizes.hint(size) is None and not self._writer.is_bound(symbol := expression_of(size)):
                    self._find_hint(symbol, op, args, kwargs, position, axis)
        return found

    def _find_hint(self, symbol: sympy.Basic, op: Operator, args: Value, kwargs: Value, *place: int) -> None:
        """A new symbol need not depend on data. If it does not, the meta kernel gives its value for the example."""

        def example(leaf: Value) -> Value:
            if isinstance(leaf, Tensor):
                return torch.empty(list(map(self._sizes.hint, leaf.shape)), dtype=leaf.dtype, device="meta")  # type: ignore[arg-type]
            return int(self._sizes.hint(leaf)) if isinstance(leaf, torch.SymInt) else leaf  # type: ignore[arg-type]

        with contextlib.suppress(Exception), translation.without_modes():
            args, kwargs = structures.map_leaves((args, kwargs), example)
            if symbol.is_Symbol:
                self._sizes.hints[symbol] = sympy.Integer(tensors_in(op(*args, **kwargs))[place[0]].shape[place[1]])

    def _broadcast_size(self, sizes: Sequence[Size]) -> Size:
        """Of two symbols either may be 1, so their broadcast is a third."""
        distinct = {each: size for size in sizes if (each := expression_of(size)) != 1}
        if len(distinct) < 2:
            return next(iter(distinct.values()), 1)
        if fixed := [int(each) for each in distinct if each.is_Integer]:
            self._sizes.assume(len(fixed) == 1)
            return fixed[0]
        env = self._sizes.env
        parts = {each: frozenset(map(env.replace, self._parts.get(each, [each]))) for each in distinct}
        every = frozenset().union(*parts.values())
        for each, size in distinct.items():
            if parts[each] == every:
                return size
        known = self._writer.scope.known
        if every not in known:
            hints = list(map(self._sizes.hint, distinct.values()))
            known[every] = self._sizes.fresh(next((hint for hint in hints if hint != 1), 1))
            self._parts[expression_of(known[every])] = every
        return known[every]

    def _broadcast_shape(self, shapes: Sequence[Sequence[Size]]) -> list[Size]:
        axes = range(-max(map(len, shapes), default=0), 0)
        return [self._broadcast_size([shape[axis] for shape in shapes if len(shape) >= -axis]) for axis in axes]

    def _pointwise(self, op: Operator, *args: Value, **kwargs: Value) -> Value:
        """The dtype and the order of the axes in memory come from tiny stand-ins, which saves most of the time."""
        operands = tensors_in((args, kwargs))
        shape = self._broadcast_shape([each.shape for each in operands])
        given = structures.map_leaves((args, tuple(kwargs.items())), self._stand_in)
        device = next((each.device for each in operands if each.dim()), operands[0].device)
        with translation.without_modes():
            layouts = _layouts(op, *given, torch.get_default_dtype())
        made = [
            translation.fake_tensor(self._sizes.world.mode, shape, dense_strides(shape, order), dtype, device)
            for dtype, order in layouts
        ]
        return made[0] if len(made) == 1 else tuple(made)

    def _stand_in(self, leaf: Value) -> Value:
        if not isinstance(leaf, Tensor):
            return _Number(_NUMBERS[type(leaf)]) if type(leaf) in _NUMBERS else leaf
        strides = list(map(self._sizes.typical, leaf.stride()))
        ranks = sorted({*strides} - {0})
        shape = tuple(1 if expression_of(size) == 1 else 2 for size in leaf.shape)
        return _Tiny(leaf.dtype, shape, tuple(stride and 2 ** ranks.index(stride) for stride in strides))

    def _permute(self, op: Operator, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        return self._sizes.tensor([tensor.shape[dim] for dim in dims], tensor, [tensor.stride(dim) for dim in dims])

    def _transpose(self, op: Operator, tensor: Tensor, first: int, second: int) -> Tensor:
        dims = list(range(tensor.dim()))
        if dims:
            dims[first], dims[second] = dims[second], dims[first]
        return self._permute(op, tensor, dims)

    def _unsqueeze(self, op: Operator, tensor: Tensor, dim: int) -> Tensor:
        shape, strides, at = list(tensor.shape), list(tensor.stride()), range(tensor.dim() + 1)[dim]
        strides.insert(at, strides[at] * shape[at] if at < len(shape) else 1)
        shape.insert(at, 1)
        return self._sizes.tensor(shape, tensor, strides)

    def _cat(self, op: Operator, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        first = tensors[0]
        has_one_form = all((each.dim(), each.dtype) == (first.dim(), first.dtype) for each in tensors)
        may_be_channels_last = first.dim() > 3 and all(self._sizes.typical(each.stride(1)) == 1 for each in tensors)
        if not has_one_form or may_be_channels_last:
            return op(tensors, dim)
        dim = range(first.dim())[dim]
        for each in tensors:
            for axis in {*range(first.dim())} - {dim}:
                self._sizes.assume(each.shape[axis] == first.shape[axis])
        return self._sizes.tensor(
            [*first.shape[:dim], sum(each.shape[dim] for each in tensors), *first.shape[dim + 1 :]], first
        )

    def _select(self, op: Operator, tensor: Tensor, dim: int, index: Size) -> Tensor:
        """`Gather` checks the index."""
        return self._permute(op, tensor, [axis for axis in range(tensor.dim()) if axis != range(tensor.dim())[dim]])

    def _view(self, op: Operator, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        """The model takes this view, so the strides allow it. `Reshape` checks the number of elements."""
        given = [size for size in shape if expression_of(size) != -1]
        for size in given:
            self._sizes.assume(size >= 0)
        sizes = [tensor.numel() // math.prod(given) if expression_of(size) == -1 else size for size in shape]
        # The strides decide only whether a later `contiguous()` or `reshape()` copies, so typical sizes will do.
        typical = [list(map(self._sizes.typical, each)) for each in (tensor.shape, tensor.stride(), sizes)]
        with contextlib.suppress(RuntimeError), translation.without_modes():
            tiny = torch.empty_strided(*typical[:2], device="meta").view(typical[2])
            if not tiny.is_contiguous():
                order = sorted(range(tiny.dim()), key=lambda axis: -tiny.stride()[axis])
                gap = 1 if tiny.permute(order).is_contiguous() else 2
                return self._sizes.tensor(sizes, tensor, [gap * each for each in dense_strides(sizes, order)])
        return self._sizes.tensor(sizes, tensor)

    def _expand(self, op: Operator, tensor: Tensor, shape: Sequence[Size], implicit: bool = False) -> Tensor:
        added = len(shape) - tensor.dim()
        sizes, strides = list(shape), [0] * len(shape)
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride()), added):
            sizes[axis] = size if expression_of(sizes[axis]) == -1 else sizes[axis]
            if expression_of(size) != 1:
                self._sizes.assume((size == sizes[axis]) | (size == 1))
                strides[axis] = stride
        return self._sizes.tensor(sizes, tensor, strides)

    def _slice(
        self, op: Operator, tensor: Tensor, dim: int = 0, start: Value = None, end: Value = None, step: Size = 1
    ) -> Tensor:
        """A formula for the size shows that equal slices are equally long, which torch's new symbol would not."""
        length, holds = tensor.shape[dim], self._sizes.holds

        def position(bound: Value, default: Size) -> Size | None:
            if bound is None or holds(bound >= 2**62) or holds(bound >= length):
                return default if bound is None else length
            if holds(bound >= 0):
                return bound if holds(bound <= length) else torch.sym_min(bound, length)
            if holds(bound < 0):
                return length + bound if holds(length + bound >= 0) else torch.sym_max(length + bound, 0)
            return None

        first, last = position(start, 0), position(end, length)
        if first is None or last is None:
            size: Size = self._sizes.fresh(None)
        elif last is length and isinstance(start, int) and start < 0:
            size = -start if holds(length >= -start) else torch.sym_min(-start, length)
        else:
            size = last - first if last is length or holds(last >= first) else torch.sym_max(last - first, 0)
        self._sizes.assume(step > 0)
        shape, strides = list[Size](tensor.shape), list[Size](tensor.stride())
        shape[dim], strides[dim] = (size + step - 1) // step, strides[dim] * step
        self._sizes.know(expression_of(shape[dim] >= 0))
        return self._sizes.tensor(shape, tensor, strides)

    def _scatter(self, op: Operator, tensor: Tensor, *args: Value, **kwargs: Value) -> Tensor:
        """torch's kernel copies the memory that the view spans, and its formula for that fails for two empty axes."""
        is_expanded = any(expression_of(each) == 0 for each in tensor.stride())
        return self._sizes.tensor(tensor.shape, tensor, None if is_expanded else tensor.stride())

    def _matmul(self, op: Operator, a: Tensor, b: Tensor) -> Tensor:
        if min(a.dim(), b.dim()) < 2 or a.dtype != b.dtype:
            return op(a, b)
        self._sizes.assume(a.shape[-1] == b.shape[-2])
        return self._sizes.tensor([*self._broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1]], a)

    def _linear(self, op: Operator, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dim() != 2 or input.dtype != weight.dtype:
            return op(input, weight, bias)
        self._sizes.assume(input.shape[-1] == weight.shape[1])
        return self._sizes.tensor([*input.shape[:-1], weight.shape[0]], input)

    def _sample(self, op: Operator, input: Tensor, grid: Tensor, *modes: Value) -> Tensor:
        self._sizes.assume(input.shape[0] == grid.shape[0])
        return self._sizes.tensor([*input.shape[:2], *grid.shape[1:-1]], input)

    def _recurrent(self, op: Operator, input: Tensor, *rest: Value) -> tuple[Tensor, ...]:
        """torch's kernel loops over the steps, and so would fix their number."""
        shape, axis = list(input.shape), int(rest[-1])  # the last argument is `batch_first`
        self._sizes.assume(shape[axis] > 0)
        output, *states = op(self._sizes.tensor([*shape[:axis], 1, *shape[axis + 1 :]], input), *rest)
        return self._sizes.tensor([*shape[:2], output.shape[2]], output), *states


def tensors_in(value: Value) -> list[Tensor]:
    return [each for each in structures.leaves(value) if isinstance(each, Tensor)]
