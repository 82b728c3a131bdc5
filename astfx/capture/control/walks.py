"""Iterators whose position is journaled, so that a branch can undo it and a staged loop can carry it."""

from __future__ import annotations

import contextlib
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from astfx.capture.basics import native, objects
from astfx.capture.basics.ages import reach
from astfx.capture.basics.blocks import Block
from astfx.capture.basics.journal import Register, Slot, Variable
from astfx.capture.basics.limits import RunTimeError
from astfx.capture.basics.values import UNBOUND, Choice, GraphValue
from astfx.capture.control import forks
from astfx.capture.nodes import hazards, lifting, queries, settling
from astfx.capture.nodes.trace import AUTOCAST, GRAD, Trace
from astfx.ir import ops
from astfx.rewriting import is_rewritten
from astfx.torch_private import modules

LONGEST_ROW = 32
"""A longer `range` whose loop may end early is staged, not unrolled."""


class Shared(NamedTuple):
    variables: tuple[str, ...]
    objects: dict[int, Any]

    def include(self, slot: Slot) -> bool:
        return slot.name in self.variables if isinstance(slot, Variable) else id(slot.owner) in self.objects


class Walk(objects.Internal):
    """`has_next` gives a bool or a graph value; `take` may follow where that is true."""

    trace: Trace
    bounded = True  # whether the items run out after a number of rounds that is known while tracing

    def has_next(self) -> Any:
        raise NotImplementedError

    def take(self) -> Any:
        raise NotImplementedError

    def positions(self) -> Iterable[Register]:
        return ()

    def ran_ahead(self) -> list[Shared]:
        """For each generator that had to run to its end at once, what it shares with its consumer."""
        return []

    def __iter__(self) -> Walk:
        return self

    def __next__(self) -> Any:
        """For code that was not rewritten."""
        more = forks.truth(self.trace, self.has_next())
        if more is False:
            native.throw(StopIteration())
        if more is not True:
            self.trace.limit(
                "code that cannot be rewritten iterates over a value of unknown length", more, sites=[self.trace.site()]
            )
        return self.take()


class _Positioned(Walk):
    def __init__(self, trace: Trace, start: Any = 0) -> None:
        self.trace = trace
        self.position = Register(start, "index", trace.journal.clock)

    def positions(self) -> Iterable[Register]:
        return (self.position,)

    def advance(self, step: Any = 1) -> Any:
        """Move on, and give the position before."""
        now = self.position.value
        following = now + step if type(now) is int and type(step) is int else self.trace.stager.binary("add", now, step)
        self.trace.journal.store(self.position, following)
        return now


class RangeWalk(_Positioned):
    """Counts from `start`; for ever, if `stop` is None."""

    def __init__(self, trace: Trace, start: Any, stop: Any, step: Any) -> None:
        super().__init__(trace, start)
        self.stop, self.step = stop, step
        self.is_short = type(start) is int and type(stop) is int and len(range(start, stop, step)) <= LONGEST_ROW

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return self.is_short and type(self.position.value) is int

    def has_next(self) -> Any:
        return self.stop is None or self.trace.stager.binary(
            "lt" if self.step > 0 else "gt", self.position.value, self.stop
        )

    def take(self) -> Any:
        return self.advance(self.step)


class IndexWalk(_Positioned):
    """Indexes a sequence. A list is measured again for each item, since the loop may change it."""

    def __init__(self, trace: Trace, sequence: Any, length: Any = None, backwards: bool = False) -> None:
        super().__init__(trace)
        self.sequence, self.length, self.backwards = sequence, length, backwards

    def holds(self) -> Iterable[Any]:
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

    def _candidates(self) -> list[Any]:
        sequence = self.trace.resolve(self.sequence)
        return [self.trace.resolve(each) for each in sequence.options] if type(sequence) is Choice else [sequence]

    def has_next(self) -> Any:
        if self.length is None and self._is_plain():
            return self.position.value < len(self.sequence)
        if type(self.sequence) is Choice and self.bounded:
            if all(type(each) in (list, tuple) and len(each) <= self.position.value for each in self._candidates()):
                return False
        length = (
            settling.decide(self.trace, self.trace.call(len, self.sequence)) if self.length is None else self.length
        )
        return self.trace.stager.binary("lt", self.position.value, length)

    def take(self) -> Any:
        is_plain, index = self._is_plain(), self.advance()
        if self.backwards:
            index = self.trace.stager.binary("sub", self.trace.stager.binary("sub", self.length, 1), index)
        if is_plain:
            return self.sequence[index]
        item = self.trace.stager.at(self.sequence, False)[index]
        if type(item) is GraphValue and type(self.trace.resolve(self.sequence)) is GraphValue:
            self.trace.spare.add(item.node)
        return item


class NativeWalk(_Positioned):
    """An iterator that runs none of the model's code. Its items are kept, so that it can go back."""

    def __init__(self, trace: Trace, iterator: Any) -> None:
        super().__init__(trace)
        self.iterator, self.items = iterator, []  # type: ignore[var-annotated]
        self.position.born, self.position.owner = trace.ages.born(iterator), iterator
        self.is_endless = isinstance(iterator, (itertools.cycle, itertools.count)) or (
            isinstance(iterator, itertools.repeat) and not operator.length_hint(iterator)
        )

    def holds(self) -> Iterable[Any]:
        return self.iterator, self.items

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return not self.is_endless and type(self.position.value) is int

    def has_next(self) -> Any:
        position = self.position.value
        if type(position) is int:
            if position == len(self.items):
                self.items += native.run(list, itertools.islice(self.iterator, 1))
            return position < len(self.items)
        if self.is_endless:
            self.trace.limit(
                "an endless iterator advances in a loop of unknown length", position, sites=self.trace.open_sites
            )
        self.items += native.run(list, self.iterator)
        return self.trace.stager.binary("lt", position, len(self.items))

    def take(self) -> Any:
        index = self.advance()
        return self.items[index] if type(index) is int else self.trace.stager.at(tuple(self.items), False)[index]


class GeneratorWalk(_Positioned):
    """A generator or an iterator of the model's. Advancing it records nodes, so it cannot go back.

    One that yields inside a staged branch or loop runs to its end at once, into a list.
    """

    def __init__(self, trace: Trace, source: Any) -> None:
        super().__init__(trace)
        self.position.born, self.position.owner = trace.ages.born(source), source
        self.source, self.steps = source, 0
        self.ahead: list[Any] = []
        self.rest: Walk | None = None
        self._shared: Shared | None = None
        self.use = "part"
        """How much the consumer takes: "all" before it does anything, "part", or just "one" item."""

    def holds(self) -> Iterable[Any]:
        return self.source, self.ahead, self.rest

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return self.rest is None or self.rest.bounded

    def positions(self) -> Iterable[Register]:
        return () if self.rest is None else self.rest.positions()

    def ran_ahead(self) -> list[Shared]:
        return [] if self._shared is None else [self._shared]

    def _step(self) -> list[Any]:
        trace, errors = self.trace, self.trace.errors
        block, protections, trials = trace.block, list(errors.protections), errors.trials
        try:
            if isinstance(self.source, types.GeneratorType):
                item = native.run(next, self.source)
            else:
                item = trace.call(type(self.source).__next__, self.source)
        except StopIteration:
            return []
        left_open = [each for each in errors.protections if each not in protections]
        is_after_body = trace.block is not block and trace.block.path_from(block) is not None
        if left_open or is_after_body:
            site = trace.site()
            if site is not None and site.file == contextlib.__file__:  # it throws its consumer's errors back in
                left_open, is_after_body = [], False
        if is_after_body or errors.trials > trials:
            trace.limit("a generator yields in an `except`, `else` or `finally` clause", fix="yield after the `try`")
        for protection in left_open:
            protection.is_interrupted = True
        return [item]

    def has_next(self) -> Any:
        trace, position = self.trace, self.position.value
        if type(position) is not int or position != self.steps:
            made = (
                [trace.results[position.node][0].site]
                if type(position) is GraphValue and position.node in trace.results
                else []
            )
            trace.limit(
                "a generator advances on some paths only", position, "make it a list first", [*made, *trace.open_sites]
            )
        if self.rest is None and not self.ahead:
            with on_every_path(trace):
                self._pull()
        return bool(self.ahead) if self.rest is None else self.rest.has_next()

    def _pull(self) -> None:
        trace = self.trace
        block, depth, start, rest = trace.block, len(trace.open_sites), len(trace.block.nodes), trace.ages.new([])
        self.steps += 1
        trace.journal.store(self.position, self.steps)
        modes = _known_modes(trace)
        found = self._step()
        if len(trace.open_sites) == depth:
            self.ahead = found
            return
        sites = trace.open_sites[depth:]
        is_expression = getattr(self.source, "__name__", "") == "<genexpr>"
        shared = Shared(self.source.gi_code.co_freevars if isinstance(self.source, types.GeneratorType) else (), {})
        if self.use != "all":
            reach([self.source], shared.objects, trace.ages.outside(), {})
        while found and (self.use != "one" or is_expression):
            if self.use != "all" and (_known_modes(trace) != modes or _is_same_container(trace, found[0], block)):
                break  # its consumer has to see this very moment
            trace.call(rest.append, found[0])
            found = self._step()
        if found or (self.use != "all" and hazards.writes_in(trace, block.nodes[start:])):
            trace.limit(
                "a generator with effects yields under a condition or in a loop that depends on the inputs", sites=sites
            )
        if self.use != "all":
            self._shared = shared
        self.rest = IndexWalk(trace, rest)

    def take(self) -> Any:
        if self.rest is not None:
            return self.rest.take()
        self.steps += 1
        self.trace.journal.store(self.position, self.steps)
        return self.ahead.pop()


@contextlib.contextmanager
def on_every_path(trace: Trace) -> Iterator[None]:
    """Around a run of a generator. An exception ends it, so if only one path raises, the others cannot be traced."""
    depth = len(trace.open_sites)
    try:
        yield
    except (Exception, RunTimeError):
        if len(trace.open_sites) > depth and trace.failure is None:
            reason = "an item of a comprehension raises on a path that depends on the inputs"
            trace.limit(reason, sites=trace.open_sites[depth:])
        raise


def _known_modes(trace: Trace) -> list[int]:
    return [id(trace.memory.get(key, UNBOUND)) for key in (GRAD, AUTOCAST)]


def _is_same_container(trace: Trace, item: Any, outer: Block) -> bool:
    """Whether each round of a generator yields one and the same list, dict or set, which the graph changes."""
    item = trace.homes.get(id(item), item)
    return type(item) is GraphValue and trace.kinds.of(item.node) in (list, dict, set) and item.node in outer.nodes


class ZipWalk(Walk):
    """The items of several walks together, each round's handed to `combine`."""

    def __init__(self, trace: Trace, walks: Sequence[Walk], combine: Any = None, strict: bool = False) -> None:
        self.trace, self.walks, self.combine, self.strict = trace, walks, combine, strict

    def holds(self) -> Iterable[Any]:
        return (*self.walks, self.combine)

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return any(each.bounded for each in self.walks)

    def positions(self) -> Iterable[Register]:
        return [position for each in self.walks for position in each.positions()]

    def ran_ahead(self) -> list[Shared]:
        return [shared for each in self.walks for shared in each.ran_ahead()]

    def has_next(self) -> Any:
        trace, tests = self.trace, []
        for each in self.walks:
            tests.append(forks.truth(trace, each.has_next()))
            if tests[-1] is False and not self.strict:
                for longer, test in zip(self.walks, tests):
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

    def take(self) -> Any:
        items = tuple([each.take() for each in self.walks])
        return items if self.combine is None else self.trace.call(self.combine, *items)


def _unequal_lengths() -> None:
    native.throw(ValueError("zip() arguments differ in length"))


def walk(trace: Trace, iterable: Any) -> Walk:
    """What `iter(iterable)` gives while tracing."""
    value = trace.resolve(iterable)
    cls = type(value)
    if cls is list or cls is tuple or cls is str:
        return IndexWalk(trace, value)
    if cls is range:
        return RangeWalk(trace, value.start, value.stop, value.step)
    if isinstance(value, Walk):
        return value
    if cls is Choice:
        merged = forks.over_options(trace, value, lambda option: trace.call(tuple, option))
        return IndexWalk(trace, merged) if type(merged) is Choice else walk(trace, merged)
    if isinstance(value, (GraphValue, Tensor)):
        return _of_graph_value(trace, trace.value_of(lifting.operand(trace, value)))
    if isinstance(value, dict):
        trace.arguments.note_order(value)
    start = objects.class_attribute(cls, "__iter__")
    if start is nn.Sequential.__iter__ or start is nn.ModuleList.__iter__:
        trace.stager.attr(value, modules.CHILDREN)
        return IndexWalk(trace, tuple(modules.children(value).values()))
    if isinstance(start, types.FunctionType):
        iterator = trace.call(start, value)
        if iterator is not value:
            return walk(trace, iterator)
    elif start is UNBOUND and hasattr(cls, "__getitem__") and hasattr(cls, "__len__"):
        return IndexWalk(trace, value)
    elif (iterator := native.run(iter, value)) is not value:
        value = trace.ages.new(iterator)
    return cursor(trace, value)


def cursor(trace: Trace, iterator: Any) -> Walk:
    """The one walk of an iterator."""
    if id(iterator) not in trace.python.cursors:
        if isinstance(iterator, types.GeneratorType):
            runs_model = is_rewritten(iterator.gi_code)
        else:
            runs_model = objects.python_method(iterator, "__next__") is not None
        if not runs_model and trace.ages.is_outside(iterator):
            trace.limit("an iterator that outlives the call is walked", fix="take its items with next()")
        trace.python.cursors[id(iterator)] = (GeneratorWalk if runs_model else NativeWalk)(trace, iterator)
    return trace.python.cursors[id(iterator)]


def _of_graph_value(trace: Trace, value: GraphValue) -> Walk:
    node = value.node
    if node.target is range and (len(node.args) < 3 or type(node.args[2]) is int):
        bounds = [settling.decide(trace, bound) for bound in trace.value_of(node.args)]
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        return RangeWalk(trace, start, stop, step)
    kind = trace.kinds.of(node)
    if kind not in (Tensor, torch.Size, tuple, list, range, str):
        kind = queries.type_of(trace, value)
        if kind is None or not issubclass(kind, (Tensor, tuple, list)):
            value = lifting.call(trace, ops.sequence, value)
    is_fixed = kind is not None and issubclass(kind, (Tensor, tuple, range, str))
    return IndexWalk(trace, value, settling.decide(trace, trace.call(len, value)) if is_fixed else None)
