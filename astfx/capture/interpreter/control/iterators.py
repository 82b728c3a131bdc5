"""Iterators whose position is journaled, so that a branch can undo it and a staged loop can carry it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, fx

from astfx import structures
from astfx.capture.builder import folding, lifting
from astfx.capture.interpreter.control import forks
from astfx.capture.state import native
from astfx.capture.state.blocks import nested_nodes
from astfx.capture.state.journal import Register, Slot, Variable
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import Choice, GraphValue
from astfx.errors import Location
from astfx.ir import checks, ops
from astfx.value import Value

_LONGEST_SHORT_RANGE = 32
"""A longer `range` whose loop may end early is staged, not unrolled."""
_RESIZERS = (operator.setitem, operator.delitem, *"add clear discard pop popitem remove setdefault update".split())
_RESIZED: dict[type | None, tuple[str, str]] = {
    dict: ("RuntimeError", "dictionary changed size during iteration"),
    set: ("RuntimeError", "Set changed size during iteration"),
}


class Shared(NamedTuple):
    """The closure variables and the objects that a generator can read."""

    variables: tuple[str, ...]
    objects: dict[int, object]

    def include(self, slot: Slot) -> bool:
        return slot.name in self.variables if isinstance(slot, Variable) else id(slot.owner) in self.objects


class Doubt(NamedTuple):
    """Why an iterator may not stand where Python's would. Specializing `sites` would remove the doubt."""

    reason: str
    sites: Sequence[Location | None]


class Position(Register):
    """How far an iterator has got."""

    doubt: Doubt | None = None


class TracedIterator(structures.Internal):
    """An iterator whose `__next__` is split in two, so that a loop can stage the test apart from the step.

    `has_next` gives a value whose truth says whether there is an item. `take` may follow on the paths where there is.
    """

    trace: Trace
    bounded = True  # whether the items run out after a number of iterations that is known while tracing
    has_optional_items = False  # whether `take` may give a MaybeUnbound, for an item that only some paths have

    def has_next(self) -> Value:
        raise NotImplementedError

    def take(self) -> Value:
        raise NotImplementedError

    def positions(self) -> Iterable[Position]:
        """The slots that `take` changes, which a staged loop carries from its first pass on."""
        return ()

    def ran_ahead(self) -> list[Shared]:
        """For each generator that had to run to its end at once, what it shares with its consumer."""
        return []

    def end(self, is_exhausted: bool) -> None:
        """Called when a consumer is done. `is_exhausted` says that on every path it has taken all the items."""

    def doubt(self) -> Doubt | None:
        """What keeps a further consumer from taking over, if anything does."""
        return None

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
        self.position = Position(start, "index", trace.journal.clock)

    def positions(self) -> Iterable[Position]:
        return (self.position,)

    def doubt(self) -> Doubt | None:
        return self.position.doubt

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
        self.is_short = (
            type(start) is int and type(stop) is int and len(range(start, stop, step)) <= _LONGEST_SHORT_RANGE
        )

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


class CopyIterator(IndexIterator):
    """Indexes a list of the items of a graph value that has no positions, such as a dict. That list is a copy.

    Python raises if a dict or set changes its size meanwhile. The checks for that stay only if the loop may resize it.
    """

    def __init__(self, trace: Trace, iterable: GraphValue) -> None:
        super().__init__(trace, lifting.call(trace, ops.sequence, iterable))
        self._owner = iterable.node
        if self._owner.op == "call_method" and self._owner.target in structures.DICT_VIEWS.values():
            self._owner = self._owner.all_input_nodes[0]
        self._block, self._start = trace.block, len(trace.block.nodes)
        self._checks: list[GraphValue] = []

    def has_next(self) -> Value:
        trace = self.trace
        if message := _RESIZED.get(trace.values.peek_type(self._owner)):
            lengths = [trace.compute(len, each).node for each in (self._owner, self.sequence.node)]
            self._checks.append(trace.compute(checks.check, trace.compute(operator.eq, *lengths).node, *message))
        return super().has_next()

    def _nodes(self) -> Iterable[fx.Node]:
        return nested_nodes(self._block.nodes[self._start :], self.trace.regions)

    def end(self, is_exhausted: bool) -> None:
        if self._checks and any(node.target in _RESIZERS and node.args[0] is self._owner for node in self._nodes()):
            for check in self._checks:
                self.trace.keep(check)


class ViewIterator(CopyIterator):
    """For the `values()` or `items()` of a graph value.

    Each item also gets a removable node that makes the copy anew. It is used only if the loop assigns to a mapping.
    """

    def __init__(self, trace: Trace, view: GraphValue) -> None:
        super().__init__(trace, view)
        self._view = view
        self._reads: list[tuple[fx.Node, fx.Node]] = []

    def take(self) -> Value:
        fresh = self.trace.compute(ops.sequence, self._view.node)
        item = super().take()
        self._reads.append((item.node, fresh.node))
        return item

    def end(self, is_exhausted: bool) -> None:
        super().end(is_exhausted)
        if any(map(self._may_assign, self._nodes())):
            for item, fresh in self._reads:
                item.replace_input_with(self.sequence.node, fresh)

    def _may_assign(self, node: fx.Node) -> bool:
        if node.target not in (operator.setitem, operator.ior, "update", "__setitem__"):
            return False
        receiver = node.args[0]
        if receiver is self._owner:
            return True
        is_made_here = isinstance(receiver, fx.Node) and receiver.target is dict
        return not is_made_here and not self.trace.values.is_a_without_guard(receiver, Tensor, list)
