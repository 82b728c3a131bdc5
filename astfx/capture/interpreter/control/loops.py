"""One loop. It is unrolled for as long as that is sure to end, and from there on it is a While region.

The rewritten `for` statement runs its body once for each item that `Loop.iterations` yields. So this generator decides
how often the body is traced, and into which block. A `break` only clears the flags `going`, `unbroken` and `running`
(see `activations`). What follows from that depends on whether the iterator is *bounded*, that is, known to end.

A bounded loop is unrolled:

    for layer in self.layers:
        x = layer(x)
        if x.max() > 1:
            break

1. The `if` is staged. One arm clears `going` and the other does not, so after the iteration `going` is a graph value.
2. `go_on_if(going)` defers a fork on it, and the second iteration is traced into the arm where it is true.
3. That fork is joined when the second iteration ends, which merges `x` and `going` again. Each further iteration gets a
   branch of its own in the same way, so the graph is a flat row of If regions, however many layers there are.
4. At the end `running` is set back to `unreturned`, and an `else` clause is a branch on `unbroken`.

An unbounded loop becomes a region. These are a `while`, a loop of symbolic length, and a `range` of more than 32:

    while True:
        x = x / 2
        if x.max() < 1:
            break

1. The test is plainly true, so the first iteration runs as above, after a mark. It leaves a graph value in `going`.
2. Unrolling would never end. The iteration is undone and its nodes are dropped, since the region would only repeat
   them.
3. `staged_loops` traces the body into a While region that carries `x`. The body's first output says whether to run
   again, and is `going and test`. That is all that remains of the `break`.

If the test or `going` first turns symbolic in a later iteration, the earlier ones stay unrolled before the region. So
does the first iteration if it fills an empty structure, such as a cache (`peeling`).
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator

from astfx import structures
from astfx.capture.builder import folding, lifting, node_effects
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.activations import Activation, Construct
from astfx.capture.interpreter.control.forks import Truth
from astfx.capture.interpreter.control.generators import GeneratorIterator
from astfx.capture.interpreter.control.iteration import iterate
from astfx.capture.interpreter.control.iterators import TracedIterator
from astfx.capture.interpreter.control.staged_loops import StagedLoop
from astfx.capture.interpreter.expressions import optional_keys
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.journal import Flag, Mark
from astfx.capture.state.loop_hints import LoopHints
from astfx.capture.state.signals import raise_in_generator
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue, split_bound
from astfx.rewriting import is_rewritten
from astfx.value import Value

_MOST_CONDITIONAL_ITERATIONS = 1024
"""How many iterations may be unrolled under a symbolic `going`."""


class While(TracedIterator):
    """The iterations of a `while` statement."""

    bounded = False

    def __init__(self, test: Callable[[], Value]) -> None:
        self.has_next = test  # type: ignore[method-assign]

    def take(self) -> None:
        return None


class Loop(Construct, structures.Internal):
    def __init__(self, activation: Activation, source: TracedIterator) -> None:
        self.activation, self.source = activation, source
        clock = activation.trace.journal.clock
        self.going = Flag(True, "going", clock)
        self.unbroken = Flag(True, "unbroken", clock)
        self.may_end = False
        """Whether some path leaves the loop. If none does, the code after it is dead."""
        self.error: BaseException | None = None
        """The exception that has ended the running iteration on all its paths."""
        self.hints, self._has_hints = LoopHints(), False

    def holds(self) -> Iterable[object]:
        return (self.source,)

    def takes(self, error: BaseException) -> bool:
        """An exception ends the iteration: only of one path, if a branch was deferred or the loop is staged."""
        activation = self.activation
        if not self.is_staged and activation.open[-1] is self:
            return False
        self.error = activation.join_deferred(error)
        if self.error is not None:
            activation.set(activation.running, False)
        return True

    def iterations(self) -> Iterator[Value]:
        """Yields the target's value each time that the body is to be traced."""
        return self._iterations() if self.source.bounded else self._with_hints(self._iterations)

    def _with_hints(self, iterations: Callable[[], Iterator[Value]]) -> Iterator[Value]:
        trace, self._has_hints = self.activation.trace, True
        outer = trace.python.loop_hints
        self.hints = trace.python.loop_hints = outer.next_inner(trace.site())
        self.hints.met = 0
        try:
            yield from iterations()
        finally:
            trace.python.loop_hints = outer

    def _iterations(self) -> Iterator[Value]:
        activation, trace, source = self.activation, self.activation.trace, self.source
        activation.open.append(self)
        activation.loops.append(self)
        start, count, conditional = len(trace.block.nodes), 0, 0
        # Both marks come with the block's length. This one is where a generator first ran ahead of the body.
        before: tuple[Mark, int] | None = None
        while self.going.value is True or activation.go_on_if(self.going):
            activation.set(activation.running, True)
            # This one is for undoing the first iteration.
            first = (activation.mark(), len(trace.block.nodes)) if count == 0 and not source.bounded else None
            test = self.test()
            if before is None and source.ran_ahead():
                before = activation.mark(), start
            if test is False:
                activation.set(self.going, False)
                activation.join_deferred()
                break
            # An earlier visit to this loop found a symbolic exit in its first iteration, so do not try that again.
            exited_before = self.hints.is_staged_at_once and not folding.is_specialized(trace)
            if (test is not True or activation.open[-1] is not self or exited_before) and not source.bounded:
                yield from self._staged(test, is_first=count == 0)
                break
            if test is not True:
                activation.set(self.going, test)
                activation.go_on_if(self.going)
            yield from self.iteration()
            self.error = activation.join_deferred(self.error)
            if self.error is not None:
                raise_in_generator(self.error)
            if first is not None and type(self.going.value) is not bool and not folding.is_specialized(trace):
                trace.journal.rewind(first[0])  # the first iteration would only repeat the region's body
                del trace.block.nodes[first[1] :]
                activation.touch()
                self.hints.is_staged_at_once = True
                yield from self._staged(self.test(), is_first=True)
                break
            count, conditional = count + 1, conditional + (self.going.value is not True)
            if count > trace.options.max_nodes or conditional > _MOST_CONDITIONAL_ITERATIONS:
                trace.unsupported(
                    f"a loop is still running after {count} rounds", fix="if it does end, raise max_nodes"
                )
        self._finish(before)

    def test(self) -> Truth:
        """Whether there is a next item. If asking raises on the current path only, that path has none."""
        try:
            test = forks.truth(self.activation.trace, self.source.has_next())
        except BaseException as error:
            if not is_models_own(error) or self.activation.open[-1] is self or self.activation.join_deferred(error):
                raise
            return False
        self.may_end |= test is not True
        return test

    def iteration(self) -> Iterator[Value]:
        try:
            item = self.source.take()
        except BaseException as error:
            if not is_models_own(error) or not self.takes(error):
                raise
        else:
            is_there, item = split_bound(item) if self.source.has_optional_items else (True, item)
            if is_there is not True:  # as if the body began with `if not is_there: continue`
                self.activation.set(self.activation.running, is_there)
            if is_there is True or self.activation.go_on_if(self.activation.running):
                yield item

    def _finish(self, before: tuple[Mark, int] | None) -> None:
        activation, trace = self.activation, self.activation.trace
        activation.join_deferred()
        activation.loops.pop()
        activation.close(self)
        self.source.end(is_exhausted=self.unbroken.value is True)
        if not self.may_end:
            for flag in activation.flags():
                activation.set(flag, False)
        activation.set(activation.running, activation.unreturned.value)
        if before is not None:  # a generator ran ahead of this loop's body, so it must not have missed anything
            changed = [each.slot for each in trace.journal.touched_since(before[0]).values() if not each.is_void]
            is_missed = any(shared.include(slot) for shared in self.source.ran_ahead() for slot in changed)
            if is_missed or node_effects.changes_values(trace, trace.block.nodes[before[1] :]):
                trace.unsupported(
                    "a loop with effects takes its items from a generator of unknown length",
                    fix="make it a list first",
                    sites=[trace.site()],
                )

    def _staged(self, test: Truth, is_first: bool) -> Iterator[Value]:
        """The rest of the loop. `is_first` says that no iteration has been unrolled, so that one may be peeled."""

        def rest() -> Iterator[Value]:
            if not (is_first and self.hints.is_peeled):
                yield from self._enclosed(StagedLoop(self, test, may_peel=is_first).passes())
            if is_first and self.hints.is_peeled:
                yield from self._peeled(test)

        if test is not False:
            # A generator seems to be bounded until it gets to a loop of its own.
            yield from rest() if self._has_hints else self._with_hints(rest)
        self.activation.set(self.going, False)

    def _enclosed(self, iterations: Iterator[Value]) -> Iterator[Value]:
        """This keeps an iteration from joining a branch that is open around it."""
        self.is_staged = True
        self.activation.open.append(self)
        yield from iterations
        self.activation.open.pop()
        self.is_staged = False

    def _peeled(self, test: Truth) -> Iterator[Value]:
        """One iteration and then the region, both in the arm where the loop runs at all. `_finish` joins that."""
        activation = self.activation
        activation.set(self.going, test)
        if not activation.go_on_if(self.going):
            return

        def first() -> Iterator[Value]:
            yield from self.iteration()
            self.error = activation.join_deferred(self.error)

        yield from self._enclosed(first())
        if self.error is not None:
            self.error = activation.join_deferred(self.error)
            if self.error is not None:
                raise_in_generator(self.error)
        elif activation.go_on_if(self.going):
            yield from self._staged(self.test(), is_first=False)


def source_of(trace: Trace, iterable: Value) -> TracedIterator:
    """What a `for` takes its items from."""
    found = optional_keys.viewed(trace, iterable)
    return iterate(trace, iterable) if found is None else optional_keys.EntryIterator(trace, *found)


def each(trace: Trace, iterable: Value) -> Iterator[Value]:
    """The iterations of a loop that has no variables and no exits, as in a comprehension."""
    return _as_clause(trace, Loop(Activation(trace), source_of(trace, iterable)))


def _as_clause(trace: Trace, loop: Loop) -> Iterator[Value]:
    """While it runs, the loop is listed under the frame that iterates, so that `any` or `next` can end it."""
    frame = sys._getframe(1)
    while not is_rewritten(frame.f_code) and frame.f_back is not None:  # unpacking a target puts a frame in between
        frame = frame.f_back
    trace.python.clauses[loop.going, loop.unbroken] = frame
    try:
        yield from loop.iterations()
    finally:
        del trace.python.clauses[loop.going, loop.unbroken]


def collect(trace: Trace, iterable: Value) -> Value:
    """`list(iterable)`: a new list, or a graph value if the length is not known."""
    if optional_keys.viewed(trace, iterable) is not None:  # it is only read, so it need not move into the graph
        items = trace.provenance.new([])
        extend(trace, items, iterable)
        return trace.resolve(items)
    value = trace.resolve(iterable)
    if type(value) in (list, tuple, range):
        return trace.provenance.new(list(value))
    start = len(trace.block.nodes)
    source = iterate(trace, value)
    if type(value) is GraphValue and not source.bounded and type(getattr(source, "stop", None)) is not int:
        trace.removable.update(node for node in trace.block.nodes[start:] if node.target is not operator.index)
        return lifting.removable_call(trace, list, value)
    if isinstance(source, GeneratorIterator):
        source.use = "all"
    items = trace.provenance.new([])
    extend(trace, items, source)
    return trace.resolve(items)


def extend(trace: Trace, items: list[Value], iterable: Value) -> None:
    """Append item by item, since a generator may look at the list."""
    for item in each(trace, iterable):
        append(trace, items, item)


def append(trace: Trace, items: list[Value], item: Value) -> None:
    if id(items) in trace.homes:
        trace.call(items.append, item)
    else:
        trace.will_change(items)
        items.append(item)
