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
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterable, Iterator
from typing import Literal

from astfx.capture.builder import node_effects
from astfx.capture.interpreter.control.iterators import IndexIterator, PositionedIterator, Shared, TracedIterator
from astfx.capture.state import native
from astfx.capture.state.blocks import Block
from astfx.capture.state.call_stack import location_of
from astfx.capture.state.journal import Attribute, Contents, Global, Register, Slot, Variable
from astfx.capture.state.provenance import reach
from astfx.capture.state.signals import RunTimeError, Signal, TraceError, Unsupported
from astfx.capture.state.trace import AUTOCAST, GRAD, Trace
from astfx.capture.state.values import UNBOUND, GraphValue
from astfx.ir import modes
from astfx.value import Value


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
        self.use: Literal["all", "part", "one"] = "part"
        """How much the consumer takes: "all" before it does anything, "part", or just "one" item."""

    def holds(self) -> Iterable[object]:
        return self.source, self.ahead, self.rest

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        return self.rest is None or self.rest.bounded

    def positions(self) -> Iterable[Register]:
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

    def has_next(self) -> Value:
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
        if self.rest is None and not self.ahead:
            with on_every_path(trace):
                self._pull()
        return bool(self.ahead) if self.rest is None else self.rest.has_next()

    def _pull(self) -> None:
        trace = self.trace
        block, depth, start, rest = trace.block, len(trace.open_sites), len(trace.block.nodes), trace.provenance.new([])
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
            reach([self.source], shared.objects, trace.provenance.outside(), {})
        while found and (self.use != "one" or is_expression):
            if self.use != "all" and (_known_modes(trace) != modes or _is_same_container(trace, found[0], block)):
                break  # its consumer has to see this very moment
            trace.call(rest.append, found[0])
            found = self._step()
        if found or (self.use != "all" and node_effects.writes_in(trace, block.nodes[start:])):
            trace.unsupported(
                "a generator with effects yields under a condition or in a loop that depends on the inputs", sites=sites
            )
        if self.use != "all":
            self._shared = shared
        self.rest = IndexIterator(trace, rest)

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


def _suspended(trace: Trace) -> list[types.GeneratorType[Value, None, None]]:
    sources = [getattr(cursor, "source", None) for cursor in trace.python.cursors.values()]
    generators = [each for each in sources if isinstance(each, types.GeneratorType) and each.gi_frame is not None]
    return [each for each in generators if not trace.provenance.is_outside(each)]


def _close(generator: types.GeneratorType[Value, None, None]) -> None:
    with contextlib.suppress(Exception, Signal, RunTimeError):
        generator.close()


def close_all(trace: Trace) -> None:
    """Close the suspended generators, whose `finally` clauses would otherwise run at some time after the trace."""
    for generator in _suspended(trace):
        _close(generator)


def check_abandoned(trace: Trace) -> None:
    """Refuse a suspended generator whose closing does anything.

    Python closes it when its last reference goes. The tracer cannot see that, since it holds references of its own.
    """
    for generator in _suspended(trace):
        if generator.gi_frame is None:  # closing another has closed it
            continue
        site, trial, mark = location_of(generator.gi_frame), Block(), trace.journal.mark()
        with trace.inside(trial):
            _close(generator)
        trace.failure = None
        changes = trace.journal.rewind(mark)
        leaves_mode = any(node.target is modes.exit_mode and node.args[0] not in trial.nodes for node in trial.nodes)
        is_seen = any(_is_shared(change.slot, generator.gi_code) for change in changes.values())
        if leaves_mode or is_seen or node_effects.effects_in(trace, trial.nodes):
            reason = "a generator is abandoned inside a `with` or `try` that has yet to clean up"
            trace.signal(Unsupported(TraceError(reason, site, fix="run it to its end, or call its close()")))


def _is_shared(slot: Slot, code: types.CodeType) -> bool:
    return (
        slot.name in code.co_freevars if isinstance(slot, Variable) else isinstance(slot, (Attribute, Contents, Global))
    )
