"""Comprehensions. Their `for` clauses are loops like any other; this is the rest."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator

from astfx.capture.interpreter.control import forks, generators, loops
from astfx.capture.interpreter.expressions import containers, items
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue
from astfx.value import Value


def collect(trace: Trace, kind: str, generator: Generator[Value, None, None]) -> Value:
    made = trace.provenance.new({} if kind == "dict" else [])
    with generators.on_every_path(trace):
        for item in generator:
            if kind == "dict":
                items.assign(trace, made, *item)
            else:
                loops.append(trace, made, item)
    return containers.construct(trace, set, (made,), {}) if kind == "set" else made


def when(trace: Trace, test: Value) -> Iterable[None]:
    """An `if` clause, as a loop of no iteration or one."""
    test = forks.truth(trace, test)
    return (None,) * test if isinstance(test, bool) else _staged_filter(trace, test)


def _staged_filter(trace: Trace, test: GraphValue) -> Iterator[None]:
    fork = forks.Fork(trace, test)
    fork.enter(1)
    yield
    fork.leave()
    fork.run(0, lambda: None)
    fork.join()
