"""Specializes a loop: unrolls it if that is cheap or needed, and else runs its body until what it carries is stable.

    h, outputs = None, []           # before the loop:   None, a tuple of no items
    for t in range(n):
        h = cell(x[t], h)           # after one round:   a tensor, a tuple of one item
        outputs.append(h)

`h` changes its type, so the first iteration is peeled. In the loop that is left, `h` is a tensor, and `outputs` is
`Rows` whose length is `1 + rounds`. The body runs on that description and leaves the same, so it is final.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from astfx.analysis.shapes.sizes import Size, floor_divide, is_symbolic_test, tidy
from astfx.lowering.normalizing.blocks import Atom, Block, Loop
from astfx.lowering.normalizing.specializing import bounds
from astfx.lowering.normalizing.specializing.bounds import Limit
from astfx.lowering.normalizing.specializing.branches import blaming, fork, perform, require
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.capacities import Capacities
from astfx.lowering.normalizing.specializing.merging import Mark, Merger, Outcome
from astfx.lowering.normalizing.specializing.plan import Remedy
from astfx.lowering.normalizing.specializing.values import Raises, TooLong
from astfx.lowering.refusing import Refusal
from astfx.value import Value

Carried = tuple[Value, ...]

_CHEAP, _AFFORDABLE = 250, 30_000
"""How many nodes of the traced graph an unrolled loop may come to: without need, and at all."""
_MOST_NESTED, _MOST_RUNS = 24, 10
_SMALL_BODY = 100


class Body(NamedTuple):
    run: Callable[[Carried], tuple[Atom, Carried]]
    """Gives the truth of the test, and the next carried values."""
    size: int


def loop(builder: Builder, test: Atom, first: Carried, body: Body) -> Carried:
    """The last carried values."""
    origin, plan = builder.origin, builder.plan
    if test is False:
        return first
    with blaming([origin]):
        if test is True and (done := _unrolled(builder, test, first, body, _CHEAP, 0)) is not None:
            return done
        if plan.wants(Remedy.UNROLL, origin):
            if (done := _unrolled(builder, test, first, body, _AFFORDABLE, _MOST_NESTED)) is not None:
                return done
            plan.failed.add((Remedy.UNROLL, origin))
        peels = 2 if body.size <= _SMALL_BODY else 1
        if plan.wants(Remedy.PEEL, origin):
            return _peeled(builder, test, first, body, peels)
        return _Stager(builder, test, first, body, peels).result()


def _unrolled(builder: Builder, test: Atom, first: Carried, body: Body, budget: int, depth: int) -> Carried | None:
    """None, with nothing added, if it takes too many nodes, or more than `depth` tests that are not known now."""
    left = budget

    def rest(again: Atom, carried: Carried, depth: int) -> Carried:
        nonlocal left
        while (again := builder.resolved(again)) is True:
            if (left := left - body.size) < 0:
                raise TooLong
            again, carried = body.run(carried)
        if again is False:
            return carried
        if not depth:
            raise TooLong
        return fork(builder, again, lambda: rest(True, carried, depth - 1), lambda: carried)

    block, path, steps = Block(), builder.path.copy(), builder.steps_left
    try:
        with builder.inside(block, path, is_region=False):
            result = rest(test, first, depth)
    except TooLong:
        builder.steps_left = steps
        return None
    builder.block.statements += block.statements
    vars(builder.path).update(vars(path))
    return result


def _peeled(builder: Builder, test: Atom, first: Carried, body: Body, peels: int) -> Carried:
    def started() -> Carried:
        again, carried = body.run(first)
        return carried if again is False else _Stager(builder, again, carried, body, peels - 1).result()

    return fork(builder, test, started, lambda: first)


class _Run(NamedTuple):
    """One run of the body."""

    given: Outcome
    left: Outcome
    again: Atom


class _Stager:
    def __init__(self, builder: Builder, test: Atom, first: Carried, body: Body, peels: int) -> None:
        self._builder, self._test, self._first, self._body, self._peels = builder, test, first, body, peels
        self._mark = Mark.now(builder)

    def result(self) -> Carried:
        builder, selections, may_unroll = self._builder, self._builder.selections, self._test is True
        try:
            start, merger = self._merged(self._run(None, ()), 0)
        except Raises as failure:
            return self._never_starts(failure)
        earliest, assumed, may_assume = merger, list[Limit](), True
        for _ in range(_MOST_RUNS):
            if self._peels and (merger.is_irregular or (merger.has_choice and self._body.size <= _SMALL_BODY)):
                return _peeled(builder, self._test, self._first, self._body, self._peels)
            try:
                run = self._run(merger, assumed)
            except Raises as failure:
                return self._never_starts(failure)
            if may_unroll and (builder.selections > selections or merger.has_flat_rows):
                # Indexing Python's containers with the counter gives a branch for each item, so nothing is saved.
                may_unroll, budget = False, _AFFORDABLE if merger.has_flat_rows else _AFFORDABLE // 10
                if (done := _unrolled(builder, True, self._first, self._body, budget, 0)) is not None:
                    return done
            limits = self._limits(run, merger.rounds)
            shown = [limit for limit in limits if self._holds_at_start(limit)] if may_assume else []
            if not set(assumed) <= set(shown) or (shown and not assumed):
                # With `t < n` known, `x[t : t + 1]` has one item. What was found without it is too coarse.
                may_assume = not assumed
                merger, assumed = earliest, shown if may_assume else []
                continue
            start, following = self._merged(run, merger.rounds)
            if following.description == merger.description:
                return self._finish(start, run, merger, following, limits)
            merger = following
        fix = "give each variable the same type and rank in every iteration"
        raise Refusal("a loop whose variables change their structure in every iteration", fix)

    def _never_starts(self, failure: Raises) -> Carried:
        require(self._builder, self._builder.negation(self._test), failure)
        return self._first

    def _run(self, merger: Merger | None, assumed: Sequence[Limit]) -> _Run:
        """Run the body on the first values, or on those that the merger describes."""
        builder = self._builder
        given = Outcome(self._first, builder.path.copy(), Block())
        given.path.truths.clear()
        if merger is not None:
            given.value, given.path.heap = merger.value, dict(merger.heap)
            with builder.inside(given.block, given.path):
                self._declare(merger)
        left = Outcome(None, given.path.copy(), Block())
        with builder.inside(left.block, left.path):
            if type(self._test) is fx.Node:
                builder.assume(self._test, True)
            if merger is not None:
                self._spell_counts(merger)
            for limit in assumed:
                assert merger is not None
                left.path.facts = left.path.facts.assume(limit.test_before(merger.rounds)) or left.path.facts
            again, left.value = self._body.run(given.value)
        return _Run(given, left, again)

    def _declare(self, merger: Merger) -> None:
        builder = self._builder
        for node in (merger.counter, *(leaf.node for leaf in merger.leaves)):
            builder.describe(node, builder.abstract(node))
        builder.path.numbers[merger.rounds] = merger.counter

    def _spell_counts(self, merger: Merger) -> None:
        """An int that follows from the counter is computed from it, so that a back end sees the relation too."""
        builder = self._builder
        for leaf in merger.leaves:
            if builder.kind(leaf.node) is int and merger.rounds in getattr(
                size := builder.abstract(leaf.node), "free_symbols", ()
            ):
                step = tidy(size.coeff(merger.rounds))
                grown = builder.calculate(operator.mul, merger.counter, builder.spelled(step))
                first = builder.spelled(tidy(size - step * merger.rounds))
                builder.path.known[leaf.node] = builder.calculate(operator.add, grown, first)

    def _merged(self, run: _Run, rounds: Size) -> tuple[Outcome, Merger]:
        start = Outcome(self._first, self._builder.path.copy(), Block())
        return start, Merger(self._builder, [start, run.given, run.left], self._mark, perform, rounds=rounds)

    def _limits(self, run: _Run, rounds: Any) -> list[Limit]:
        builder = self._builder
        with builder.inside(run.left.block, run.left.path):
            again = builder.abstract(run.again)
            tests = bounds.conjuncts(again) if is_symbolic_test(again) else ()
            found = [bounds.limit_of(builder, test, rounds, self._mark.symbol) for test in tests]
        return [each for each in found if each is not None and all(map(builder.can_spell, each))]

    def _holds_at_start(self, limit: Limit) -> bool:
        facts = self._builder.path.facts
        return (facts.assume(self._builder.abstract(self._test)) or facts).decide(limit.test_before(0)) is True

    def _finish(self, start: Outcome, run: _Run, merger: Merger, following: Merger, limits: list[Limit]) -> Carried:
        """The body has run on the nodes of `merger`, and those of `following` become the results."""
        builder, body = self._builder, run.left.block
        builder.block.statements += start.block.statements
        with builder.inside(body, run.left.path):
            body.results = [
                builder.emit(operator.add, merger.counter, 1),
                *(leaf.sources[2] for leaf in following.leaves),
            ]
        first = [0, *(leaf.sources[0] for leaf in following.leaves)]
        carried, results = ([each.counter, *(leaf.node for leaf in each.leaves)] for each in (merger, following))
        statement = Loop(self._test, first, carried, body, run.again, results, builder.origin)
        exact = self._exact_rounds(run, limits)
        statement.rounds = None if exact is None else builder.spelled(exact)
        if not builder.carries_may_grow:
            statement.growth = Capacities(builder, statement, run.left.path, self._mark.symbol).growth(exact)
        builder.block.statements.append(statement)
        builder.path.heap = following.heap
        self._declare(following)
        facts = builder.path.facts
        if exact is not None:
            builder.path.known[following.counter] = statement.rounds
            del builder.path.numbers[following.rounds]
            builder.path.facts = facts.assume(facts.compare(operator.eq, following.rounds, exact)) or facts
        elif self._test is True:
            builder.path.facts = facts.assume(facts.compare(operator.ge, following.rounds, 1)) or facts
        self._spell_counts(following)
        return following.value

    def _exact_rounds(self, run: _Run, limits: list[Limit]) -> Size | None:
        """The number of iterations of a loop that only counts."""
        builder, facts = self._builder, self._builder.path.facts
        if len(limits) != 1 or len(bounds.conjuncts(builder.abstract(run.again))) != 1:
            return None
        (limit,) = limits
        may_start = facts.assume(limit.test_before(0))
        if (
            not self._holds_at_start(limit)
            or not may_start
            or may_start.decide(builder.abstract(self._test)) is not True
        ):
            return None
        return facts.greatest(floor_divide(tidy(limit.room + 2 * limit.step - 1), limit.step), 0)
