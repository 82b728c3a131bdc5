"""One loop. It runs as Python until its test or an exit turns symbolic, and from there as a While region."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from astfx.capture.basics import objects
from astfx.capture.basics.journal import Flag, Mark
from astfx.capture.basics.limits import is_models_own, raise_in_generator
from astfx.capture.basics.values import GraphValue
from astfx.capture.control import forks
from astfx.capture.control.generators import GeneratorWalk
from astfx.capture.control.iterating import walk
from astfx.capture.control.scopes import Construct, Scope
from astfx.capture.control.staged_loops import StagedLoop
from astfx.capture.control.walks import Walk
from astfx.capture.nodes import hazards, lifting, settling
from astfx.capture.nodes.trace import Trace

_LONGEST_ROW = 1024


class While(Walk):
    """The rounds of a `while` statement."""

    bounded = False

    def __init__(self, test: Callable[[], Any]) -> None:
        self.has_next = test  # type: ignore[method-assign]

    def take(self) -> None:
        return None


class Loop(Construct, objects.Internal):
    def __init__(self, scope: Scope, source: Walk) -> None:
        self.scope, self.source = scope, source
        clock = scope.trace.journal.clock
        self.going = Flag(True, "going", clock)
        self.unbroken = Flag(True, "unbroken", clock)
        self.may_end = False
        """Whether any path leaves the loop other than by `return`."""
        self.error: BaseException | None = None

    def holds(self) -> Iterable[Any]:
        return (self.source,)

    def takes(self, error: BaseException) -> bool:
        """An exception ends the round: only of one path, if a branch was deferred or the loop is staged."""
        scope = self.scope
        if not self.is_staged and scope.open[-1] is self:
            return False
        self.error = scope.join_deferred(error)
        if self.error is not None:
            scope.set(scope.running, False)
        return True

    def rounds(self) -> Iterator[Any]:
        scope, trace, source = self.scope, self.scope.trace, self.source
        scope.open.append(self)
        scope.loops.append(self)
        start, count, staged_rounds = len(trace.block.nodes), 0, 0
        before: tuple[Mark, int] | None = None
        while self.going.value is True or scope.go_on_if(self.going):
            scope.set(scope.running, True)
            first = (scope.mark(), len(trace.block.nodes)) if count == 0 and not source.bounded else None
            test = self.test()
            if before is None and source.ran_ahead():
                before = scope.mark(), start
            if test is False:
                scope.set(self.going, False)
                scope.join_deferred()
                break
            if (test is not True or scope.open[-1] is not self) and not source.bounded:
                yield from self._staged(test)
                break
            if test is not True:
                scope.set(self.going, test)
                scope.go_on_if(self.going)
            yield from self.round()
            self.error = scope.join_deferred(self.error)
            if self.error is not None:
                raise_in_generator(self.error)
            if first is not None and type(self.going.value) is not bool and not settling.is_specialized(trace):
                trace.journal.rewind(first[0])  # the first round would only repeat the region's body
                del trace.block.nodes[first[1] :]
                scope.touch()
                yield from self._staged(self.test())
                break
            count, staged_rounds = count + 1, staged_rounds + (self.going.value is not True)
            if count > trace.options.max_nodes or staged_rounds > _LONGEST_ROW:
                trace.limit(f"a loop is still running after {count} rounds", fix="if it does end, raise max_nodes")
        self._finish(before)

    def test(self) -> Any:
        try:
            test = forks.truth(self.scope.trace, self.source.has_next())
        except BaseException as error:
            if not is_models_own(error) or self.scope.open[-1] is self or self.scope.join_deferred(error):
                raise
            return False
        self.may_end |= test is not True
        return test

    def round(self) -> Iterator[Any]:
        try:
            item = self.source.take()
        except BaseException as error:
            if not is_models_own(error) or not self.takes(error):
                raise
        else:
            yield item

    def _finish(self, before: tuple[Mark, int] | None) -> None:
        scope, trace = self.scope, self.scope.trace
        scope.join_deferred()
        scope.loops.pop()
        scope.close(self)
        if not self.may_end:
            for flag in scope.flags():
                scope.set(flag, False)
        scope.set(scope.running, scope.unreturned.value)
        if before is not None:  # a generator ran ahead of this loop's body, so it must not have missed anything
            changed = [each.slot for each in trace.journal.touched_since(before[0]).values() if not each.is_void]
            is_missed = any(shared.include(slot) for shared in self.source.ran_ahead() for slot in changed)
            if is_missed or hazards.changes_values(trace, trace.block.nodes[before[1] :]):
                trace.limit(
                    "a loop with effects takes its items from a generator of unknown length",
                    fix="make it a list first",
                    sites=[trace.site()],
                )

    def _staged(self, test: Any) -> Iterator[Any]:
        if test is not False:
            self.is_staged = True
            self.scope.open.append(self)  # so that a round does not join a branch that is open around the region
            yield from StagedLoop(self, test).passes()
            self.scope.open.pop()
            self.is_staged = False
        self.scope.set(self.going, False)


def each(trace: Trace, iterable: Any) -> Iterator[Any]:
    """The rounds of a loop that has no variables and no exits, as in a comprehension."""
    return Loop(Scope(trace), walk(trace, iterable)).rounds()


def collect(trace: Trace, iterable: Any) -> Any:
    """`list(iterable)`: a new list, or a graph value if the length is not known."""
    value = trace.resolve(iterable)
    if type(value) in (list, tuple, range):
        return trace.ages.new(list(value))
    start = len(trace.block.nodes)
    source = walk(trace, value)
    if type(value) is GraphValue and not source.bounded and type(getattr(source, "stop", None)) is not int:
        trace.spare.update(node for node in trace.block.nodes[start:] if node.target is not operator.index)
        return lifting.spare(trace, list, value)
    if isinstance(source, GeneratorWalk):
        source.use = "all"
    items = trace.ages.new([])
    extend(trace, items, source)
    return trace.resolve(items)


def fold_leading(trace: Trace, generator: Any, combine: Any, so_far: list[Any]) -> tuple[list[Any], Any]:
    """Combine each tensor or graph value as it comes, since the generator may change it before the next.

    `so_far` holds the running result, or nothing yet. Gives that, and the items that are left.
    """
    source, plain = walk(trace, generator), []
    if not isinstance(source, GeneratorWalk):
        return so_far, source
    # One of unknown length runs ahead of the sum. A generator function may do that only if it has no effects.
    source.use = "all" if generator.__name__ == "<genexpr>" else "part"
    while source.has_next() is True and source.rest is None:
        plain.append(source.take())
        if objects.holds_dynamic(plain[-1]):
            for item in plain:
                so_far = [trace.call(combine, so_far[0], item) if so_far else item]
            plain = []
    return so_far, plain if source.rest is None else trace.stager.binary("add", plain, collect(trace, source))


def extend(trace: Trace, items: list[Any], iterable: Any) -> None:
    """Append item by item, since a generator may look at the list."""
    for item in each(trace, iterable):
        append(trace, items, item)


def append(trace: Trace, items: list[Any], item: Any) -> None:
    if trace.resolve(items) is not items:
        trace.call(items.append, item)
    else:
        trace.will_change(items)
        items.append(item)
