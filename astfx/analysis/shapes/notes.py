"""Turning abstract values into what torch's tools expect in `node.meta`: fake tensors, SymInts and `TensorMetadata`."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, MappingView
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

from astfx import structures
from astfx.analysis.shapes import values
from astfx.analysis.shapes.facts import Facts
from astfx.analysis.shapes.sizes import Symbols, is_size
from astfx.analysis.shapes.values import NEVER, Abstract, NoAnswer, Real, Record, Setting, Shape, TensorValue
from astfx.ir import ops
from astfx.torch_private import symbolic

SIGNATURE = "signature"
"""The key in the `meta` of a region's call for its `Signature`."""
KEYS = ("val", "tensor_meta", SIGNATURE)


@dataclasses.dataclass(frozen=True)
class Signature:
    """The type of a region's call. Each value is as in `meta["val"]`, or `...` where it is not known."""

    operands: tuple[Any, ...]
    """The arguments that every iteration or arm gets as they are."""
    carried: tuple[Any, ...]
    """What covers a loop's carried values at the start of each iteration."""
    results: tuple[Any, ...]
    growing_axes: tuple[tuple[int, ...], ...]
    """For each carried value, the axes whose size may change from one iteration to the next. A list has the axis 0."""
    writes: tuple[int, ...]
    """The positions in the call's `args` of the values that it may change in place."""
    is_ordered: bool
    """Whether it draws numbers, may raise on purpose or talks to the outside."""
    has_unknown_effects: bool


class Notes:
    """Nodes whose abstract values are equal share one note, since a fake tensor takes milliseconds to make."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._world = symbolic.FakeWorld(symbolic.LastingShapeEnv(specialize_zero_one=False, duck_shape=False))
        self._added: set[sympy.Symbol] = set()
        self._made: dict[Hashable, Any] = {}
        self._metadata: dict[int, TensorMetadata] = {}

    def write(self, node: fx.Node, value: Abstract, facts: Facts) -> None:
        try:
            note = node.meta["val"] = self.of(value, facts)
        except NoAnswer:
            return
        if id(note) in self._metadata:
            node.meta["tensor_meta"] = self._metadata[id(note)]
        elif type(note) is not torch.Size and any(isinstance(leaf, Tensor) for leaf in structures.leaves(note)):
            if type(value) is not Record:
                node.meta["tensor_meta"] = structures.map_leaves(note, lambda leaf: self._metadata.get(id(leaf), leaf))

    def if_known(self, value: Abstract, facts: Facts) -> Any:
        try:
            return self.of(value, facts)
        except NoAnswer:
            return ...

    def of(self, value: Abstract, facts: Facts) -> Any:
        cls = type(value)
        if cls is TensorValue or isinstance(value, sympy.Basic):
            if (value, facts) not in self._made:
                simple = simplified(value, facts)
                if simple not in self._made or type(simple) in (int, bool):
                    self._made[simple] = self._make(simple)
                self._made[value, facts] = self._made[simple]
            return self._made[value, facts]
        if cls is Setting:
            return self.of(value.value, facts)
        if cls is Shape:
            return torch.Size(self.of(size, facts) for size in value)
        if cls is Real:
            return self._world.real()
        if cls is Record and not hasattr(value.cls, "__del__") and not issubclass(value.cls, MappingView):
            contents, attributes = self.of((value.contents, value.attributes), facts)
            return ops.rebuild(value.cls, list(contents.items()) if type(contents) is dict else contents, attributes)
        if cls in (list, dict, slice) or isinstance(value, tuple):
            return values.rebuilt(value, lambda part: None if part is NEVER else self.of(part, facts))
        if values.is_known(value):
            return value
        raise NoAnswer

    def _make(self, value: Abstract) -> Any:
        if type(value) is TensorValue:
            shape = [self._make(size) for size in value.shape]
            fake = self._world.tensor(shape, value.dtype, value.device, value.requires_grad)
            self._metadata[id(fake)] = TensorMetadata(
                fake.shape, value.dtype, value.requires_grad, fake.stride(), None, False, {}
            )
            return fake
        if not isinstance(value, sympy.Basic):
            return value
        symbols = self._symbols
        for symbol in sorted(value.free_symbols - self._added, key=str):
            info = symbols.info[symbol]
            self._world.add_symbol(symbol, *info.range, info.hint if info.is_input else None)
            self._added.add(symbol)
        has_hint = all(symbols.info[symbol].is_input for symbol in value.free_symbols)
        if is_size(value):
            return self._world.integer(value, symbols.hint(value) if has_hint else None)
        return self._world.boolean(value, symbols.holds_at_hints(value) if has_hint else None)


def simplified(value: Abstract, facts: Facts) -> Abstract:
    def simple(part: Any) -> Abstract:
        if is_size(part):
            return facts.simplified(part)
        return part if (verdict := facts.decide(part)) is None else verdict

    return values.map_symbolic(value, simple)
