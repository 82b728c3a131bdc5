"""One call as a rule sees it, and the arithmetic that the rules share."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from astfx.analysis.shapes import values
from astfx.analysis.shapes.facts import Facts
from astfx.analysis.shapes.kernels import Kernels, Run
from astfx.analysis.shapes.sizes import ANY_INT, Size, Test, is_size
from astfx.analysis.shapes.state import Mode
from astfx.analysis.shapes.values import UNKNOWN, Abstract, NoAnswer, TensorValue

Rule = Callable[..., Abstract]
R = TypeVar("R", bound=Rule)

RULES: dict[Hashable, Rule] = {}
"""By the name of an operator's row, or by a layer's class."""


def rule(*keys: str | type) -> Callable[[R], R]:
    """A rule takes the `Call`, and then the call's own arguments. A layer's rule takes the layer before them."""

    def register(function: R) -> R:
        for key in keys:
            RULES.update(dict.fromkeys(key.split() if isinstance(key, str) else [key], function))
        return function

    return register


@dataclasses.dataclass
class Call:
    name: str
    target: Hashable
    run: Run
    args: tuple[Abstract, ...]
    kwargs: dict[str, Abstract]
    facts: Facts
    kernels: Kernels
    modes: tuple[Mode, ...]
    has_gradients: bool
    has_autocast: bool
    required: tuple[Test, ...] = ()
    """What must hold if the call returns."""

    def unit_result(self, *args: Abstract, **kwargs: Abstract) -> Abstract:
        """What torch gives at sizes of 1, for the call's own arguments or for these."""
        arguments = (args, kwargs) if args else (self.args, self.kwargs)
        return self.kernels.at_unit_sizes(self.target, self.run, arguments, self.modes)

    def typed(self, shape: Sequence[Size], *args: Abstract, **kwargs: Abstract) -> Abstract:
        """The `unit_result`, with this shape for each of its tensors."""

        def sized(unit: Abstract) -> TensorValue:
            if type(unit) is not TensorValue or unit.rank != len(shape):
                raise NoAnswer
            return unit.sized(shape)

        found = self.unit_result(*args, **kwargs)
        return values.rebuilt(found, sized) if isinstance(found, tuple) else sized(found)

    def like(self, model: TensorValue, shape: Sequence[Size], *others: Abstract) -> TensorValue:
        """A computed result that has the dtype of `model`, unless autocast has a say."""
        if self.has_autocast and model.dtype.is_floating_point:
            raise NoAnswer
        return self.copied(model, shape, *others)

    def copied(self, model: TensorValue, shape: Sequence[Size], *others: Abstract) -> TensorValue:
        """A result that holds elements of `model`, and is no view of it."""
        tensors = [part for part in values.walk((model, self.args, self.kwargs, others)) if type(part) is TensorValue]
        can_have = self.has_gradients and (model.dtype.is_floating_point or model.dtype.is_complex)
        return TensorValue(tuple(shape), model.dtype, model.device, can_have and any(t.requires_grad for t in tensors))

    def require_at_least(self, size: Size, least: int) -> None:
        if not isinstance(test := self.facts.compare(operator.ge, size, least), bool):
            self.facts = self.facts.assume(test) or self.facts
            self.required += (test,)

    def integer(self, value: Abstract) -> Size:
        """An argument that has to be an int. A tensor may stand for one."""
        if is_size(value):
            return value
        if type(value) is TensorValue and value.dtype is not torch.bool and all(size == 1 for size in value.shape):
            return self.facts.symbols.fresh(ANY_INT)
        raise NoAnswer

    def integers(self, given: Sequence[Abstract]) -> list[Size]:
        """Sizes that are given one by one, or in one sequence."""
        if len(given) == 1 and isinstance(given[0], (tuple, list)):
            given = given[0]
        elif len(given) == 1 and given[0] is UNKNOWN:
            raise NoAnswer
        return [self.facts.symbols.fresh(ANY_INT) if each is UNKNOWN else self.integer(each) for each in given]

    def undecided(self, *key: Any, hint: Size = 3, most: Size | None = None) -> Size:
        """A size that follows from `key` by a rule with cases, of which more than one may apply."""
        symbols = self.facts.symbols
        high = float("inf") if most is None else self.facts.range(most)[1]
        return symbols.defined(key, (0, high), symbols.hint(hint))

    def common(self, a: Size, b: Size) -> Size:
        """Of two sizes that have to be equal, the one that says more."""
        return b if type(b) is int else a

    def broadcast(self, *shapes: Sequence[Size]) -> list[Size]:
        result: list[Size] = []
        for shape in shapes:
            result[:0] = [1] * (len(shape) - len(result))
            for at, size in enumerate(shape, len(result) - len(shape)):
                result[at] = self._broadcast(result[at], size)
        return result

    def _broadcast(self, a: Size, b: Size) -> Size:
        """The result is `a` unless that is 1, so it is always `a` if `b` is 1 whenever `a` is."""
        if a == b or b == 1 or a == 1:
            return b if a == 1 else a
        facts = self.facts
        for first, second in ((b, a), (a, b)) if type(b) is int else ((a, b), (b, a)):
            where_one = facts.assume(facts.compare(operator.eq, first, 1))
            if where_one is None or where_one.equal(second, 1):
                return first
        members = facts.symbols.broadcasts
        parts = members.get(a, frozenset([a])) | members.get(b, frozenset([b]))
        if known := [size for size in (a, b) if members.get(size) == parts]:
            return known[0]
        lows, highs = zip(facts.range(a), facts.range(b))
        size = facts.symbols.defined(parts, (max(min(lows), 0), max(highs)), max(map(facts.symbols.hint, (a, b))))
        members[size] = parts
        return size


def axis(dim: Abstract, rank: int) -> int:
    if type(dim) is not int or not -max(rank, 1) <= dim < max(rank, 1):
        raise NoAnswer
    return dim % max(rank, 1)


def axes(dims: Abstract, rank: int) -> list[int]:
    return [axis(dim, rank) for dim in (dims if isinstance(dims, (tuple, list)) else [dims])]


def with_size(shape: Sequence[Size], dim: Abstract, *sizes: Size) -> tuple[Size, ...]:
    """The shape with these sizes, or none, in place of one axis."""
    if not shape:
        raise NoAnswer
    at = axis(dim, len(shape))
    return (*shape[:at], *sizes, *shape[at + 1 :])


def flag(value: Abstract) -> bool:
    if type(value) not in (bool, int):
        raise NoAnswer
    return bool(value)
