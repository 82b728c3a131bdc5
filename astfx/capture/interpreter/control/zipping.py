"""`zip`, `map` and `enumerate`: several iterators that advance together.

Python takes one item from each iterator in turn, and stops at the first that has none. Here all of them are asked first
and the items are taken afterwards, so that a loop has a single test. The two differ in what happens to the iterators
around the one that ends:

    zip(a, b)       `b` ends first, and Python has taken an item of `a` by then. `a` ends first, and `b` is not asked.

While the tests are plain, this is followed exactly. Where they are graph values, it can show in two ways. If taking
that item has an effect, such as a draw, a guard says that the case does not arise. If `a` is used again, that is
unsupported.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from astfx.capture.builder import lifting, node_effects
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.forks import Truth
from astfx.capture.interpreter.control.generators import GeneratorIterator
from astfx.capture.interpreter.control.iterators import (
    Doubt,
    Position,
    PositionedIterator,
    RangeIterator,
    Shared,
    TracedIterator,
)
from astfx.capture.state import native
from astfx.capture.state.journal import Register
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNSET, GraphValue
from astfx.ir import checks
from astfx.value import Value

_UNEVEN = "whether zip() advances an iterator with effects for an item that it drops"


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
        # A `map` must be called before a generator to its right runs, so its item is taken early and kept here.
        self._early = {
            index: Register(UNSET, "item", trace.journal.clock)
            for index, each in enumerate(iterators)
            if _calls_function(each) and any(map(_runs_generator, iterators[index + 1 :]))
        }
        self._guards: dict[int, list[GraphValue]] = {}  # for each `map`, those that stay if it has effects
        self._acting: set[int] = set()  # the maps that have turned out to have effects
        self._has_drawn = False  # whether a generator with effects was asked after a symbolic test
        self._doubt: Doubt | None = None

    def holds(self) -> Iterable[object]:
        return (*self.iterators, self.combine, *(item.value for item in self._early.values()))

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return any(each.bounded for each in self.iterators)

    def positions(self) -> Iterable[Position]:
        return [position for each in self.iterators for position in each.positions()]

    def ran_ahead(self) -> list[Shared]:
        return [shared for each in self.iterators for shared in each.ran_ahead()]

    def end(self, is_exhausted: bool) -> None:
        finite = [each for each in self.iterators if not _is_counter(each)]
        for each in self.iterators:
            each.end(is_exhausted and (self.strict or len(finite) == 1))

    def doubt(self) -> Doubt | None:
        return self._doubt

    def has_next(self) -> Value:
        trace, tests = self.trace, list[Truth]()
        for index, each in enumerate(self.iterators):
            is_taken = index in self._early and self._early[index].value is not UNSET
            tests.append(is_taken or self._ask(each, tests))
            if tests[-1] is False and not self.strict:
                self._drop_items(tests)
                return False
            if index in self._early and not is_taken and all(test is True for test in tests):
                trace.journal.store(self._early[index], each.take())
        if self.strict:
            for test in tests[1:]:
                forks.branch(trace, trace.stager.binary("eq", test, tests[0]), lambda: None, _unequal_lengths)
        if not tests or any(test is False for test in tests):
            return False
        result = self._all(tests)
        if result is not True and not self.strict:
            self._note_dropped_items(tests)
        return result

    def _ask(self, iterator: TracedIterator, earlier: list[Truth]) -> Truth:
        trace = self.trace
        block, start = trace.block, len(trace.block.nodes)
        test = forks.truth(trace, iterator.has_next())
        if any(each is not True for each in earlier) and _runs_generator(iterator):
            if node_effects.writes_in(trace, block.nodes[start:]):
                self._has_drawn = True
                trace.keep(self._guard(trace.stager.unary("not_", self._all(earlier))))
        return test

    def _all(self, tests: Sequence[Truth]) -> Value:
        result: Value = True
        for test in tests:
            if test is not True:
                result = test if result is True else self.trace.stager.binary("and_", result, test)
        return result

    def _guard(self, is_dropped: Value) -> GraphValue:
        return self.trace.compute(checks.guard, lifting.operand(self.trace, is_dropped), False, _UNEVEN)

    def _drop_items(self, tests: list[Truth]) -> None:
        """The last test is plainly false. Python has taken an item from each iterator before it, if all had one."""
        for index, test in enumerate(tests[:-1]):
            if test is not True:
                self._note_dropped_items(tests)
                return
            self._take(index)

    def _note_dropped_items(self, tests: list[Truth]) -> None:
        trace = self.trace
        for index, each in enumerate(self.iterators[: len(tests) - 1]):
            if _is_counter(each) or all(test is True for test in tests[index + 1 :]):
                continue
            _cast_doubt(each, Doubt("an iterator is used again after a zip() of unknown length", [trace.site()]))
            if _calls_function(each):
                has_item, has_rest = self._all(tests[: index + 1]), self._all(tests[index + 1 :])
                guard = self._guard(trace.stager.binary("gt", has_item, has_rest))
                self._guards.setdefault(index, []).append(trace.keep(guard) if index in self._acting else guard)

    def _take(self, index: int) -> Value:
        trace, iterator, early = self.trace, self.iterators[index], self._early.get(index)
        if early is not None and (item := early.value) is not UNSET:
            trace.journal.store(early, UNSET)
            return item
        if index not in self._guards and early is None:
            return iterator.take()
        block, start = trace.block, len(trace.block.nodes)
        item = iterator.take()
        if node_effects.writes_in(trace, block.nodes[start:]):
            if early is not None and self._has_drawn:  # its test was a graph value, so it could not be taken early
                trace.unsupported(
                    "zip() has a map() with effects before a generator with effects", sites=[trace.site()]
                )
            self._acting.add(index)
            for guard in self._guards.get(index, ()):
                trace.keep(guard)
        return item

    def take(self) -> Value:
        items = tuple([self._take(index) for index in range(len(self.iterators))])
        return items if self.combine is None else self.trace.call(self.combine, *items)


def _is_counter(iterator: TracedIterator) -> bool:
    return isinstance(iterator, RangeIterator) and iterator.stop is None


def _calls_function(iterator: TracedIterator) -> bool:
    return isinstance(iterator, ZipIterator) and (
        iterator.combine is not None or any(map(_calls_function, iterator.iterators))
    )


def _runs_generator(iterator: TracedIterator) -> bool:
    if isinstance(iterator, ZipIterator):
        return any(map(_runs_generator, iterator.iterators))
    return isinstance(iterator, GeneratorIterator)


def _cast_doubt(iterator: TracedIterator, doubt: Doubt) -> None:
    if isinstance(iterator, ZipIterator):
        iterator._doubt = doubt
        for each in iterator.iterators:
            _cast_doubt(each, doubt)
    elif isinstance(iterator, PositionedIterator):
        iterator.position.doubt = doubt


def _unequal_lengths() -> None:
    native.throw(ValueError("zip() arguments differ in length"))
