"""Builtins that reduce a generator to one value: `sum`, `min`, `max` and `functools.reduce`.

Python combines each item before it asks for the next. The graph is simpler if it collects the items first and has one
call for all of them, and that is the same unless a tensor changes in between:

    sum(running.add_(row) for row in x)

So an attempt first collects the items. If that has recorded such a change, the plan says so, and the next attempt
combines each item right at its `yield`, inside whichever regions the generator has open there.
"""

from __future__ import annotations

import types
from collections.abc import Callable

from torch import fx

from astfx.capture.builder import node_effects
from astfx.capture.interpreter.control import forks, loops
from astfx.capture.interpreter.control.generators import GeneratorIterator
from astfx.capture.interpreter.control.iteration import iterate
from astfx.capture.state import objects
from astfx.capture.state.journal import Register
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, split_bound
from astfx.value import Value

Combine = Callable[[Value, Value], Value]


def must_interleave(trace: Trace, iterable: Value) -> bool:
    """Whether an earlier attempt has found that this generator's items cannot wait."""
    return isinstance(iterable, types.GeneratorType) and ("mutating", iterable.gi_code) in trace.plan.generators


def _note_changes(trace: Trace, generator: Value, nodes: list[fx.Node]) -> None:
    """`nodes` ran while items of the generator were waiting to be combined."""
    if node_effects.changes_values(trace, nodes):
        trace.plan.generators.add(("mutating", generator.gi_code))
        trace.is_outdated = True


def collect(trace: Trace, iterable: Value) -> Value:
    """`list(iterable)`, for a reduction that looks at the items only afterwards."""
    block, start = trace.block, len(trace.block.nodes)
    collected = loops.collect(trace, iterable)
    if isinstance(iterable, types.GeneratorType):
        _note_changes(trace, iterable, block.nodes[start:])
    return collected


def interleaved(
    trace: Trace,
    generator: Value,
    combine: Combine,
    if_empty: Callable[[], Value],
    initial: Value = UNBOUND,
    prepare: Callable[[Value], Value] = lambda item: item,
) -> Value:
    """Reduce the generator, taking in each item as it is yielded. Each goes through `prepare` first."""
    total = Register(initial, "total", trace.journal.clock)

    def take_in(item: Value) -> None:
        item, (has_total, so_far) = prepare(item), split_bound(total.value)
        trace.journal.store(total, forks.branch(trace, has_total, lambda: combine(so_far, item), lambda: item))

    source = iterate(trace, generator)
    if isinstance(source, GeneratorIterator):
        source.drain(take_in)
    for item in loops.each(trace, source):
        take_in(item)
    has_total, result = split_bound(total.value)
    return forks.branch(trace, has_total, lambda: result, if_empty)


def fold_leading(trace: Trace, generator: Value, combine: Combine, so_far: list[Value]) -> tuple[list[Value], Value]:
    """Combine each tensor or graph value as it comes, for as long as the generator yields outside any region.

    `so_far` holds the running result, or nothing yet. Gives that, and the items that are left.
    """
    source, plain = iterate(trace, generator), []
    if not isinstance(source, GeneratorIterator):
        return so_far, source
    # A generator function may yield inside a `with`, whose mode the sum has to see, so it must have no effects.
    source.use = "all" if generator.__name__ == "<genexpr>" else "part"
    while True:
        block, start = trace.block, len(trace.block.nodes)
        if source.has_next() is not True or source.rest is not None:
            break
        plain.append(source.take())
        if objects.holds_dynamic(plain[-1]):
            for item in plain:
                so_far = [trace.call(combine, so_far[0], item) if so_far else item]
            plain = []
    if source.rest is None:
        return so_far, plain
    _note_changes(trace, generator, block.nodes[start:])
    return so_far, trace.stager.binary("add", plain, loops.collect(trace, source))
