"""How large the tensors that a loop carries can get, for a target that keeps them in buffers.

    ids = cat([ids, token], 1)      grows by 1 in each iteration:    its first size, plus the most iterations
    order = order[1:][keep]         never grows:                     its first size
    y = y + f(y)                    is at most broadcast:            its first size, or the other operand's
    while len(x) < n: x = twice(x)  is tested itself:                what two iterations make of `n`

A capacity is always checked when the graph runs. So a guess from a few trial sizes can do no harm but raise.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy

from astfx.analysis.shapes.sizes import Size, evaluate, is_symbolic_test, tidy
from astfx.analysis.shapes.values import TensorValue
from astfx.lowering.normalizing.blocks import Growth, Loop
from astfx.lowering.normalizing.specializing import bounds
from astfx.lowering.normalizing.specializing.builder import Builder, Path
from astfx.torch_private import symbolic

_TRIAL_SIZES = (2, 3, 16, 101, 10_007)


class Capacities:
    """Use it where the loop starts. `end` is what holds at the end of its body, whose symbols come after `oldest`."""

    def __init__(self, builder: Builder, loop: Loop, end: Path, oldest: int) -> None:
        self._builder, self._loop, self._end, self._oldest = builder, loop, end, oldest
        self._outer, self._rounds = builder.path, builder.abstract(loop.carried[0])
        self._courses: dict[Size, tuple[Size, Size]] = {}
        """For each size or int that changes in no fixed way, what it is at first and after an iteration."""
        for values in zip(loop.carried[1:], loop.first[1:], loop.body.results[1:]):
            found = map(builder.abstract, values)
            for now, first, after in zip(*(each.shape if type(each) is TensorValue else [each] for each in found)):
                if isinstance(now, sympy.Symbol) and now != self._rounds and not builder.symbols.is_older(now, oldest):
                    self._courses[now] = first, after

    def growth(self, exact_rounds: Size | None) -> list[Growth]:
        builder, loop = self._builder, self._loop
        axes: dict[Size, list[tuple[int, int]]] = {}
        for position, node in enumerate(loop.carried):
            tensor = builder.abstract(node)
            for axis, size in enumerate(tensor.shape if type(tensor) is TensorValue else ()):
                if not builder.symbols.is_older(size, self._oldest):
                    axes.setdefault(size, []).append((position, axis))
        most = self._most_rounds() if axes and exact_rounds is None else exact_rounds
        found = []
        for size, places in axes.items():
            first = builder.size(loop.first[places[0][0]], places[0][1])
            step = None if size in self._courses else tidy(size.coeff(self._rounds))  # type: ignore[union-attr]
            capacity = self._capacity(size, builder.abstract(first), step, most)
            found.append(
                Growth(
                    tuple((loop.carried[position], axis) for position, axis in places),
                    first,
                    None if step is None else builder.spelled(step),
                    None
                    if capacity is None
                    else first
                    if capacity == builder.abstract(first)
                    else self._spelled(capacity),
                )
            )
        return found

    def _spelled(self, capacity: Size) -> Any:
        builder = self._builder
        return builder.spelled(capacity) if builder.can_spell(capacity) else None

    def _capacity(self, size: Size, first: Size, step: Size | None, most: Size | None) -> Size | None:
        facts = self._outer.facts
        if step is None:
            after = self._courses[size][1]
            if (greatest := self._ceiling(after)) is not None:
                return facts.greatest(first, greatest)
            if self._always(size, after, operator.le):
                return first
            step = self._ceiling(tidy(after - size))
        if step is not None and (most is not None or facts.at_most(step, 0)):
            return tidy(first + facts.greatest(step, 0) * (most or 0))
        limits = [bounds.limit_of(self._builder, test, size, self._oldest) for test in self._tests()]
        following = self._ceiling(self._courses[size][1], size) if size in self._courses else None
        for limit in filter(None, limits if following is not None else ()):
            capacity = facts.greatest(first, limit.room)
            for _ in range(2):
                capacity = facts.greatest(capacity, tidy(sympy.sympify(following).xreplace({size: capacity})))
            return capacity
        return self._settled(size, first, following) if size in self._courses else None

    def _settled(self, size: Size, first: Size, following: Size | None) -> Size | None:
        """The most that a size can be which an iteration at most broadcasts, as in `y = y + f(y)`."""
        if isinstance(following, symbolic.Max) and size in following.args:
            others = [tidy(each) for each in following.args if each != size]
            if all(map(self._is_outer, others)):
                return functools.reduce(self._outer.facts.greatest, others, first)
        parts = self._builder.symbols.broadcasts.get(self._courses[size][1], ())
        return first if size in parts and type(first) is not int else None

    def _tests(self) -> list[Any]:
        """What holds whenever the loop goes on."""
        again = self._builder.abstract(self._loop.again)
        plain = bounds.conjuncts(again) if is_symbolic_test(again) else ()
        return [*plain, *bounds.hidden_tests(self._builder, self._loop.body, self._loop.again)]

    def _most_rounds(self) -> Size | None:
        """From a test of something that each iteration moves by the same step, or from a size that shrinks."""
        builder, steady, found = self._builder, {}, []
        for size, (first, after) in self._courses.items():
            step = tidy(self._if_going_on(after) - size)
            if type(step) is int and step and self._is_outer(first):
                steady[size] = first + step * self._rounds
            elif self._end.facts.at_most(0, size) and self._always(size, self._if_going_on(after), operator.lt):
                found.append(tidy(first + 1))
        for test in self._tests():
            if isinstance(test, sympy.core.relational.Relational):
                sides = (sympy.sympify(self._if_going_on(side)).xreplace(steady) for side in test.args)
                with builder.inside(self._loop.body, self._end):
                    limit = bounds.limit_of(builder, test.func(*sides, evaluate=False), self._rounds, self._oldest)
                found += [] if limit is None else [limit.most_rounds()]
        found = [each for each in found if self._is_outer(each)]
        return tidy(symbolic.Min(*map(sympy.sympify, found))) if found else builder.max_rounds

    def _if_going_on(self, size: Size) -> Size:
        """The size without the arms that leave the loop, and for tensors that are not empty."""
        again = self._builder.abstract(self._loop.again)
        facts = (self._end.facts.assume(again) if is_symbolic_test(again) else None) or self._end.facts
        tensors = filter(None, map(self._builder.tensor, self._loop.carried))
        for own in (size for tensor in tensors for size in tensor.shape if size in self._courses):
            facts = facts.assume(facts.compare(operator.ge, own, 2)) or facts
        for least in size.atoms(symbolic.Min) if isinstance(size, sympy.Expr) else ():
            found = functools.reduce(facts.least, map(tidy, least.args))
            size = tidy(sympy.sympify(size).xreplace({least: sympy.sympify(found)}))
        for symbol in getattr(size, "free_symbols", ()):
            if symbol in self._builder.choosers and (holds := facts.decide(self._builder.choosers[symbol])) is not None:
                chosen = self._builder.ceilings[symbol][not holds]
                return self._if_going_on(tidy(size.xreplace({symbol: sympy.sympify(chosen)})))  # type: ignore[union-attr]
        return size

    def _always(self, size: Size, after: Size, relation: Callable[[int, int], bool]) -> bool:
        """Whether an iteration's new size has this relation to the old one, as far as some trials show."""
        if (most := self._ceiling(after, size)) is None:
            return False
        hints = self._builder.symbols.hints
        points = [hints | {size: trial} for trial in _TRIAL_SIZES]
        uses_others = bool(getattr(most, "free_symbols", set()) - {size})
        if type(most) is int or (uses_others and not self._end.facts.at_most(most, size)):
            return False
        return all(relation(evaluate(most, point), point[size]) for point in points)

    def _is_outer(self, size: Size) -> bool:
        builder = self._builder
        with builder.inside(builder.block, self._outer):
            return builder.symbols.is_older(size, self._oldest) and builder.can_spell(size)

    def _ceiling(self, size: Size, own: Size | None = None) -> Size | None:
        """A size that this one of the body never exceeds, in terms of `own` and of sizes from before the loop."""

        def is_settled(each: Size) -> bool:
            others: set[Any] = getattr(each, "free_symbols", set()) - {own}
            return self._is_outer(each) if own is None else all(map(self._is_outer, others))

        with self._builder.inside(self._loop.body, self._end):
            return bounds.ceiling(self._builder, self._end.facts.simplified(size), is_settled)
