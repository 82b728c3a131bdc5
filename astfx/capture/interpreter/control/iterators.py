"""Iterators whose position is journaled, so that a branch can undo it and a staged loop can carry it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from astfx import structures
from astfx.capture.builder import folding
from astfx.capture.interpreter.control import forks
from astfx.capture.state import native
from astfx.capture.state.journal import Register, Slot, Variable
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import Choice, GraphValue
from astfx.value import Value

LONGEST_ROW = 32
"""A longer `range` whose loop may end early is staged, not unrolled."""


class Shared(NamedTuple):
    """The closure variables and the objects that a generator can read."""

    variables: tuple[str, ...]
    objects: dict[int, object]

    def include(self, slot: Slot) -> bool:
        return slot.name in self.variables if isinstance(slot, Variable) else id(slot.owner) in self.objects


class TracedIterator(structures.Internal):
    """An iterator whose `__next__` is split in two, so that a loop can stage the test apart from the step.

    `has_next` gives a value whose truth says whether there is an item. `take` may follow on the paths where there is.
    """

    trace: Trace
    bounded = True  # whether the items run out after a number of iterations that is known while tracing

    def has_next(self) -> Value:
        raise NotImplementedError

    def take(self) -> Value:
        raise NotImplementedError

    def positions(self) -> Iterable[Register]:
        """The slots that `take` changes, which a staged loop carries from its first pass on."""
        return ()

    def ran_ahead(self) -> list[Shared]:
        """For each generator that had to run to its end at once, what it shares with its consumer."""
        return []

    def __iter__(self) -> TracedIterator:
        return self

    def __next__(self) -> Value:
        """For code that was not rewritten."""
        more = forks.truth(self.trace, self.has_next())
        if more is False:
            native.throw(StopIteration())
        if more is not True:
            self.trace.unsupported(
                "code that cannot be rewritten iterates over a value of unknown length", more, sites=[self.trace.site()]
            )
        return self.take()


class PositionedIterator(TracedIterator):
    def __init__(self, trace: Trace, start: Value = 0) -> None:
        self.trace = trace
        self.position = Register(start, "index", trace.journal.clock)

    def positions(self) -> Iterable[Register]:
        return (self.position,)

    def advance(self, step: Value = 1) -> Value:
        """Move on, and give the position before."""
        now = self.position.value
        following = now + step if type(now) is int and type(step) is int else self.trace.stager.binary("add", now, step)
        self.trace.journal.store(self.position, following)
        return now


class RangeIterator(PositionedIterator):
    """Counts from `start`; for ever, if `stop` is None."""

    def __init__(self, trace: Trace, start: Value, stop: Value, step: Value) -> None:
        super().__init__(trace, start)
        self.stop, self.step = stop, step
        self.is_short = type(start) is int and type(stop) is int and len(range(start, stop, step)) <= LONGEST_ROW

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return self.is_short and type(self.position.value) is int

    def has_next(self) -> Value:
        return self.stop is None or self.trace.stager.binary(
            "lt" if self.step > 0 else "gt", self.position.value, self.stop
        )

    def take(self) -> Value:
        return self.advance(self.step)


class IndexIterator(PositionedIterator):
    """Indexes a sequence. A list is measured again for each item, since the loop may change it."""

    def __init__(self, trace: Trace, sequence: Value, length: Value = None, backwards: bool = False) -> None:
        super().__init__(trace)
        self.sequence, self.length, self.backwards = sequence, length, backwards

    def holds(self) -> Iterable[object]:
        return (self.sequence,)

    def _is_plain(self) -> bool:
        return (
            type(self.sequence) in (list, tuple, str)
            and id(self.sequence) not in self.trace.homes
            and type(self.position.value) is int
        )

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        is_known = type(self.length) is int or not any(type(each) is GraphValue for each in self._candidates())
        return type(self.position.value) is int and is_known

    def _candidates(self) -> list[Value]:
        sequence = self.trace.resolve(self.sequence)
        return [self.trace.resolve(each) for each in sequence.options] if type(sequence) is Choice else [sequence]

    def has_next(self) -> Value:
        if self.length is None and self._is_plain():
            return self.position.value < len(self.sequence)
        if type(self.sequence) is Choice and self.bounded:
            if all(type(each) in (list, tuple) and len(each) <= self.position.value for each in self._candidates()):
                return False
        length = folding.decide(self.trace, self.trace.call(len, self.sequence)) if self.length is None else self.length
        return self.trace.stager.binary("lt", self.position.value, length)

    def take(self) -> Value:
        is_plain, index = self._is_plain(), self.advance()
        if self.backwards:
            index = self.trace.stager.binary("sub", self.trace.stager.binary("sub", self.length, 1), index)
        if is_plain:
            return self.sequence[index]
        item = self.trace.stager.at(self.sequence, False)[index]
        if type(item) is GraphValue and type(self.trace.resolve(self.sequence)) is GraphValue:
            self.trace.removable.add(item.node)
        return item


class NativeIterator(PositionedIterator):
    """An iterator that runs none of the model's code. Its items are kept, so that it can go back."""

    def __init__(self, trace: Trace, iterator: Iterator[Value]) -> None:
        super().__init__(trace)
        self.iterator, self.items = iterator, []  # type: ignore[var-annotated]
        self.position.born, self.position.owner = trace.provenance.born(iterator), iterator
        self.is_endless = isinstance(iterator, (itertools.cycle, itertools.count)) or (
            isinstance(iterator, itertools.repeat) and not operator.length_hint(iterator)
        )

    def holds(self) -> Iterable[object]:
        return self.iterator, self.items

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return not self.is_endless and type(self.position.value) is int

    def has_next(self) -> Value:
        position = self.position.value
        if type(position) is int:
            if position == len(self.items):
                self.items += native.run(list, itertools.islice(self.iterator, 1))
            return position < len(self.items)
        if self.is_endless:
            self.trace.unsupported(
                "an endless iterator advances in a loop of unknown length", position, sites=self.trace.open_sites
            )
        self.items += native.run(list, self.iterator)
        return self.trace.stager.binary("lt", position, len(self.items))

    def take(self) -> Value:
        index = self.advance()
        return self.items[index] if type(index) is int else self.trace.stager.at(tuple(self.items), False)[index]


class ZipIterator(TracedIterator):
    """The items of several iterators together, each set of them handed to `combine`."""

    def __init__(
        self,
        trace: Trace,
        iterators: Sequence[TracedIterator],
        combine: Callable[..., Value] | None = None,
        strict: bool = False,
    ) -> None:
        self.trace, self.iterators, self.combine, self.strict = trace, iterators, combine, strict

    def holds(self) -> Iterable[object]:
        return (*self.iterators, self.combine)

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return any(each.bounded for each in self.iterators)

    def positions(self) -> Iterable[Register]:
        return [position for each in self.iterators for position in each.positions()]

    def ran_ahead(self) -> list[Shared]:
        return [shared for each in self.iterators for shared in each.ran_ahead()]

    def has_next(self) -> Value:
        trace, tests = self.trace, []
        for each in self.iterators:
            tests.append(forks.truth(trace, each.has_next()))
            if tests[-1] is False and not self.strict:
                for longer, test in zip(self.iterators, tests):
                    if test is True:
                        longer.take()  # Python has taken that item by now, and drops it
                return False
        if self.strict:
            for test in tests[1:]:
                forks.branch(trace, trace.stager.binary("eq", test, tests[0]), lambda: None, _unequal_lengths)
        open_tests = [test for test in tests if test is not True]
        if not tests or any(test is False for test in tests):
            return False
        for test in open_tests[1:]:
            open_tests[0] = trace.stager.binary("and_", open_tests[0], test)
        return open_tests[0] if open_tests else True

    def take(self) -> Value:
        items = tuple([each.take() for each in self.iterators])
        return items if self.combine is None else self.trace.call(self.combine, *items)


def _unequal_lengths() -> None:
    native.throw(ValueError("zip() arguments differ in length"))
