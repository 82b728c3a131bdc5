"""The model's own generators and iterators, whose items are traced as they are asked for.

A generator is a real Python generator over rewritten code. While it yields outside any staged construct, it takes turns
with its consumer just as in eager mode. That fails once it yields inside one:

    def positives(rows):
        for row in rows:        # a While region
            if row.sum() > 0:   # an If region
                yield row

The consumer's code would land in the generator's open arm, and be traced once for each pass of its loop. So the
generator *runs ahead*: it is driven to its end at once, each `yield` appends to a list, which escapes into the graph,
and the consumer then iterates over that list.

This changes the order of the two, so it is unsupported where that could show: if the generator has effects (checked
here), or if the consumer changes what the generator reads (checked by `Loop._finish`, through `Shared`).

A consumer may also stop early, and must not get the error of an item that it never asks for.

- `any`, `all` and `next` cut a generator expression short. At the item that they look for, the flags of its `for`
  clauses are cleared, as a `break` would do.
- Any other generator that is left before its end runs ahead in a Try region. Its error is raised once the consumer has
  used up the items before it.

Whether a generator is left early, or resumed after it was cut short, shows only later. So that goes into the plan.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeAlias

from astfx.capture.builder import lifting, node_effects
from astfx.capture.builder.side_effects import discovery
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.handlers import add_try
from astfx.capture.interpreter.control.iterators import (
    Doubt,
    IndexIterator,
    Position,
    PositionedIterator,
    Shared,
    TracedIterator,
)
from astfx.capture.state import native
from astfx.capture.state.blocks import Block
from astfx.capture.state.journal import Attribute, Contents, Flag, Global, Mark, Register, Slot, Variable
from astfx.capture.state.provenance import reach
from astfx.capture.state.signals import Retrace, RunTimeError
from astfx.capture.state.trace import AUTOCAST, GRAD, Trace
from astfx.capture.state.values import UNBOUND, UNSET, GraphValue
from astfx.errors import Location
from astfx.ir import checks, ops
from astfx.value import Value

Trait: TypeAlias = Literal["resumed", "left"]


class _Search(PositionedIterator):
    """The first wanted item of a generator, if it has one. It is kept just as `return item` would keep it.

    `stand_in` takes that item's place for a consumer that only tests its truth, so the item need not leave its region.
    """

    def __init__(self, trace: Trace, is_wanted: Callable[[Value], Value], stand_in: bool | None) -> None:
        super().__init__(trace)
        self.is_wanted, self._stand_in = is_wanted, stand_in
        self._is_missing = Flag(True, "missing", trace.journal.clock)
        self._item = Register(UNSET, forks.RESULT, trace.journal.clock)

    def holds(self) -> Iterable[object]:
        return (self._item.value,)

    def keep(self, item: Value) -> None:
        self.trace.journal.store(self._is_missing, False)
        self.trace.journal.store(self._item, item if self._stand_in is None else self._stand_in)

    def has_next(self) -> Value:
        is_first = type(self.position.value) is int and self.position.value == 0
        return is_first and self.trace.stager.unary("not_", self._is_missing.value)

    def take(self) -> Value:
        self.advance()
        return self._item.value


class GeneratorIterator(PositionedIterator):
    """A generator or an iterator of the model's. Advancing it records nodes, so it cannot go back.

    One that yields inside a staged branch or loop runs to its end at once, into a list.
    """

    def __init__(self, trace: Trace, source: Value) -> None:
        super().__init__(trace)
        self.position.born, self.position.owner = trace.provenance.born(source), source
        self.source, self.steps = source, 0
        """`steps` is not journaled, so `position` differs from it once a fork has undone a step."""
        self.ahead: list[Value] = []
        self.rest: TracedIterator | None = None
        self._shared: Shared | None = None
        self._search: _Search | None = None  # set while a consumer looks for one item
        self._is_cut_short = False
        self._sites: list[Location | None] = []  # the regions that it yields in
        self._advanced: list[Position] = []  # the iterators that it has taken items from while it ran ahead
        self._may_raise_ahead = False
        self._error: GraphValue | None = None  # what ended the run ahead, if that is in a Try region
        self.use: Literal["all", "part", "one"] = "part"
        """How much the consumer takes: "all" before it does anything, "part", or just "one" item."""

    def holds(self) -> Iterable[object]:
        return self.source, self.ahead, self.rest, self._search

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return self.rest is None or self.rest.bounded

    def positions(self) -> Iterable[Position]:
        return () if self.rest is None else self.rest.positions()

    def ran_ahead(self) -> list[Shared]:
        return [] if self._shared is None else [self._shared]

    def _step(self) -> list[Value]:
        """Run the source to its next `yield`. Gives a list of that item, which is empty at the end."""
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
            trace.unsupported(
                "a generator yields in an `except`, `else` or `finally` clause", fix="yield after the `try`"
            )
        for protection in left_open:
            protection.is_interrupted = True
        return [item]

    def _is_planned(self, trait: Trait) -> bool:
        return (trait, self._code) in self.trace.plan.generators

    def _plan(self, trait: Trait) -> None:
        self.trace.plan.generators.add((trait, self._code))
        self.trace.is_outdated = True

    @property
    def _code(self) -> types.CodeType:
        return self.source.gi_code if isinstance(self.source, types.GeneratorType) else self.source.__next__.__code__

    @contextlib.contextmanager
    def searched_for(self, is_wanted: Callable[[Value], Value], stand_in: bool | None) -> Iterator[None]:
        """Surrounds a consumer that ignores all items up to the first wanted one, and stops there."""
        self._check_resumable()
        if getattr(self.source, "__name__", "") == "<genexpr>" and not self._is_planned("resumed"):
            self._search = _Search(self.trace, is_wanted, stand_in)
        try:
            yield
        finally:
            self._search = None

    def _check_resumable(self) -> None:
        if self._is_cut_short:
            self._plan("resumed")
            self.trace.signal(Retrace("a generator expression is resumed after it was cut short"))

    def end(self, is_exhausted: bool) -> None:
        if is_exhausted or self._is_cut_short:
            return
        for position in self._advanced:
            position.doubt = Doubt("an iterator is used again after a generator has run ahead on it", self._sites)
        if self._may_raise_ahead and not self._is_planned("left"):
            self._plan("left")

    def drain(self, consume: Callable[[Value], None]) -> None:
        """Run to the end, calling `consume` at each `yield`. It does nothing once the generator has run ahead."""
        self._check_position()
        if self.rest is None:
            self.steps += 1
            self.trace.journal.store(self.position, self.steps)
            with on_every_path(self.trace):
                while found := self.ahead or self._step():
                    consume(found.pop())

    def has_next(self) -> Value:
        trace = self.trace
        if self._search is None:
            self._check_resumable()
        self._check_position()
        if self.rest is None and not self.ahead:
            with on_every_path(trace):
                self._pull()
        if self.rest is None:
            return bool(self.ahead)
        more = self.rest.has_next()
        if self._error is not None:
            due = trace.compute(ops.choose, lifting.operand(trace, more), None, self._error.node)
            trace.emit("call_function", checks.handler_for, (due.node,))  # with no clauses, it raises any error
        return more

    def _check_position(self) -> None:
        trace, position = self.trace, self.position.value
        if type(position) is not int or position != self.steps:
            made = (
                [trace.results[position.node][0].site]
                if type(position) is GraphValue and position.node in trace.results
                else []
            )
            trace.unsupported(
                "a generator advances on some paths only", position, "make it a list first", [*made, *trace.open_sites]
            )

    def _pull(self) -> None:
        """Get the next item into `ahead`. If that is yielded inside a region, get all the rest into `rest`."""
        trace = self.trace
        block, depth, start = trace.block, len(trace.open_sites), len(trace.block.nodes)
        self.steps += 1
        trace.journal.store(self.position, self.steps)
        modes, mark = _known_modes(trace), trace.journal.mark() if self.use != "all" else None
        rest = trace.provenance.new([])  # before any region opens, so that each of them sees it change
        found = self._step()
        if len(trace.open_sites) == depth:
            self.ahead = found
            return
        self._sites = trace.open_sites[depth:]
        if self._search is not None:
            self._cut_short(self._search, found)
            return
        if mark is None:
            while found:
                trace.call(rest.append, found[0])
                found = self._step()
        else:
            self._run_ahead(found, rest, modes, block, start, mark)
        self.rest = IndexIterator(trace, rest)

    def _cut_short(self, search: _Search, found: list[Value]) -> None:
        """Run on as far as the first wanted item. Nothing runs after it, so the generator may have effects."""
        trace, self._is_cut_short, self.rest = self.trace, True, search

        def stop() -> None:
            search.keep(found[0])
            for flags, frame in trace.python.clauses.items():
                for flag in flags if frame is self.source.gi_frame else ():
                    trace.journal.store(flag, False)

        while found:
            forks.branch(trace, search.is_wanted(found[0]), stop, lambda: None)
            found = self._step()

    def _run_ahead(
        self, found: list[Value], rest: list[Value], modes: list[int], block: Block, start: int, mark: Mark
    ) -> None:
        """Fill `rest` for a consumer that should have taken turns with the generator, if it cannot tell."""
        trace, code = self.trace, self._code
        self._shared = Shared(code.co_freevars, {})
        reach([self.source], self._shared.objects, trace.provenance.outside(), {})
        while found and (self.use != "one" or code.co_name == "<genexpr>"):
            if _known_modes(trace) != modes or _is_same_container(trace, found[0], block):
                break  # its consumer has to see this very moment
            trace.call(rest.append, found[0])
            found = self._step()
        past, touched = trace.past(mark), {} if found else trace.journal.touched_since(mark)
        changes = [each for each in touched.values() if not each.is_void and not discovery.is_memo(trace, each)]
        is_seen = any(is_shared(each.slot, code) and past.has_slot(each.slot) for each in changes)
        if found or is_seen or node_effects.writes_in(trace, block.nodes[start:]):
            trace.unsupported(
                "a generator with effects yields under a condition or in a loop that depends on the inputs",
                sites=self._sites,
            )
        self._advanced = [each.slot for each in changes if isinstance(each.slot, Position)]
        self._may_raise_ahead = node_effects.may_raise(trace, block.nodes[start:])
        if self._is_planned("left"):
            self._defer_error(trace.resolve(rest), start)

    def _defer_error(self, items: Value, start: int) -> None:
        """Put the nodes from `start` on in a Try region. The list is made before it, so a failure keeps its items."""
        trace, nodes = self.trace, self.trace.block.nodes[start:]
        if (
            type(items) is not GraphValue
            or items.node not in nodes
            or items.node.all_input_nodes
            or (items.node in trace.results)
        ):
            return
        trace.block.nodes[start:] = [items.node]
        self._error = add_try(trace, [node for node in nodes if node is not items.node], self._sites[0])

    def take(self) -> Value:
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
            trace.unsupported(reason, sites=trace.open_sites[depth:])
        raise


def _known_modes(trace: Trace) -> list[int]:
    return [id(trace.last_stores.get(key, UNBOUND)) for key in (GRAD, AUTOCAST)]


def _is_same_container(trace: Trace, item: Value, outer: Block) -> bool:
    """Whether each iteration of a generator yields one and the same list, dict or set, which the graph changes."""
    item = trace.homes.get(id(item), item)
    return (
        type(item) is GraphValue and trace.values.peek_type(item.node) in (list, dict, set) and item.node in outer.nodes
    )


def is_shared(slot: Slot, code: types.CodeType) -> bool:
    """Whether code other than this generator's can see the slot."""
    return (
        slot.name in code.co_freevars if isinstance(slot, Variable) else isinstance(slot, (Attribute, Contents, Global))
    )
