"""Builds a branch from two functions that each specialize one arm."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import fx

from astfx.analysis.shapes.facts import negated
from astfx.ir.nodes import describe
from astfx.lowering.normalizing.blocks import Atom, Block, Branch
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.merging import Mark, Merger, Outcome
from astfx.lowering.normalizing.specializing.plan import Remedy
from astfx.lowering.normalizing.specializing.values import Choice, Raises, Undecided
from astfx.lowering.refusing import Refusal
from astfx.value import Value

Arm = Callable[[], Value]

_MOST_SPLITS = 16


def perform(builder: Builder, operation: Arm) -> Value:
    """Run an operation. If it needs a test that the path leaves open, it moves into both arms of a branch on that test.

    So `y + 1`, where `y` is 0 on one path and a tensor on another, becomes two additions. An operation may be started
    several times, and must ask for all that it needs before it changes anything.
    """
    try:
        return operation()
    except Undecided as undecided:
        test, regions = undecided.test, undecided.regions
    with blaming(regions):
        result = fork(builder, test, lambda: perform(builder, operation), lambda: perform(builder, operation))
    if type(result) is not Choice:
        return result
    found = builder.abstract(test)
    key = frozenset([found, negated(found)])
    builder.splits[key] = builder.splits.get(key, 0) + 1
    # Otherwise all the rest of the model would be there twice, for the sake of an empty input or a batch of one.
    if builder.splits[key] > _MOST_SPLITS and (rare := regions & builder.plan.corner_cases - builder.plan.narrowed()):
        raise Refusal("a value whose type or rank depends on a size", "fix that size with dynamic_shapes", None, rare)
    return dataclasses.replace(result, regions=result.regions | regions)


@contextlib.contextmanager
def blaming(regions: Iterable[fx.Node | None]) -> Iterator[None]:
    """A refusal in here might be avoided by another form of these regions."""
    try:
        yield
    except Refusal as refusal:
        refusal.regions |= {each for each in regions if each is not None}
        raise


def fork(builder: Builder, test: Atom, then: Arm, orelse: Arm, usual: bool | None = None) -> Value:
    """The result of `then` if the bool is true, and else that of `orelse`. An arm that always raises becomes a check.

    `usual` is the answer to keep if the branch cannot be expressed. By default it is the example's, if sizes decide.
    """
    test = builder.resolved(test)
    if type(test) is not fx.Node:
        return then() if test else orelse()
    if (kept := _narrowed(builder, test, usual)) is not None:
        return then() if kept else orelse()
    mark = Mark.now(builder)
    with blaming([builder.origin]):
        outcomes = [_run(builder, test, holds, arm) for holds, arm in ((True, then), (False, orelse))]
    for position, failure in enumerate(outcomes):
        if isinstance(failure, Raises):
            other = outcomes[1 - position]
            if isinstance(other, Raises):
                raise failure
            require(builder, test if position else builder.negation(test), failure)
            builder.block.statements += other.block.statements
            vars(builder.path).update(vars(other.path))
            return other.value
    arms = [outcome for outcome in outcomes if isinstance(outcome, Outcome)]
    merger = Merger(builder, arms, mark, perform, test, builder.plan.wants(Remedy.KEEP_APART, builder.origin))
    for position, arm in enumerate(arms):
        arm.block.results = [leaf.sources[position] for leaf in merger.leaves]
    results = [leaf.node for leaf in merger.leaves]
    builder.block.statements.append(Branch(test, (arms[0].block, arms[1].block), results, builder.origin))
    builder.path.heap, builder.path.assigned = merger.heap, arms[0].path.assigned & arms[1].path.assigned
    for result in results:
        builder.describe(result, builder.abstract(result))
    return merger.value


def require(builder: Builder, test: Atom, failure: Raises) -> None:
    """Check the test, without which the path would end in this failure."""
    origin, builder.origin = builder.origin, failure.node or builder.origin
    try:
        builder.check(test, failure.error, failure.message)
    finally:
        builder.origin = origin


def _narrowed(builder: Builder, test: fx.Node, usual: bool | None) -> bool | None:
    """The one answer that is kept, behind a check, if the plan says so."""
    found, symbols, origin = builder.abstract(test), builder.symbols, builder.origin
    is_rare, is_empty = usual is not None, False
    if all(symbols.info[symbol].is_input for symbol in found.free_symbols):
        usual = symbols.holds_at_hints(found)
        is_empty, is_tiny = (_decided_from(builder, found, least) is usual for least in (1, 2))
        is_rare |= is_tiny
    if usual is None or origin is None:
        return None
    if is_rare:
        builder.plan.corner_cases.add(origin)
    if not builder.plan.wants(Remedy.NARROW, origin):
        return None
    place = describe(origin)
    builder.check(test if usual else builder.negation(test), RuntimeError, f"these sizes were not exported: {place}")
    if not is_empty:
        builder.program.notes[f"it raises for inputs that take another path than the example at {place}"] = None
    return usual


def _decided_from(builder: Builder, test: Any, least: int) -> bool | None:
    """The test's answer where none of its sizes is below `least`."""
    facts = builder.path.facts
    for symbol in test.free_symbols:
        facts = facts.assume(facts.compare(operator.ge, symbol, least)) or facts
    return facts.decide(test)


def _run(builder: Builder, test: fx.Node, holds: bool, arm: Arm) -> Outcome | Raises:
    outcome = Outcome(None, builder.path.copy(), Block())
    with builder.inside(outcome.block, outcome.path):
        builder.assume(test, holds)
        try:
            outcome.value = arm()
        except Raises as failure:
            return failure
    return outcome


def switch(builder: Builder, index: Atom, arms: Sequence[Arm], first: int = 0) -> Value:
    """The result of the arm with this index, which is in range. Halving keeps the branches shallow."""
    if len(arms) == 1:
        return arms[0]()
    half = len(arms) // 2
    return fork(
        builder,
        builder.calculate(operator.lt, index, first + half),
        lambda: switch(builder, index, arms[:half], first),
        lambda: switch(builder, index, arms[half:], first + half),
    )


def select(builder: Builder, index: Atom, options: Sequence[Value]) -> Value:
    """One of several values that are all computed already."""
    builder.selections += type(index) is fx.Node
    return switch(builder, index, [lambda option=option: option for option in options])  # type: ignore[misc]
