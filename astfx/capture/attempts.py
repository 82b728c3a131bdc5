"""Tracing again and again, each time with a plan that knows more, until an attempt gives a whole graph."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from astfx.capture import outputs, reporting
from astfx.capture.basics.journal import START
from astfx.capture.basics.ledgers import Reads
from astfx.capture.basics.limits import (
    Limit,
    Plan,
    RunTimeError,
    Signal,
    TraceError,
    is_models_own,
)
from astfx.capture.basics.options import Options
from astfx.capture.calls import hooks
from astfx.capture.control import generators
from astfx.capture.finishing import mirror
from astfx.capture.finishing.assembly import Assembly
from astfx.capture.inputs import BadExample
from astfx.capture.nodes import lasting
from astfx.capture.nodes.concrete import Concrete
from astfx.capture.nodes.raising import record_raise
from astfx.capture.nodes.trace import Trace
from astfx.capture.remedies import Remedies
from astfx.capture.stager import Stager
from astfx.runtime.active import ACTIVE

_MOST_ATTEMPTS = 200


class Attempts:
    """`body` calls what is traced. `new_graph` gives each attempt a graph; without it, they add to the tracer's."""

    def __init__(
        self,
        tracer: fx.Tracer,
        root: nn.Module,
        options: Options,
        function: Any,
        body: Callable[[Trace], Any],
        new_graph: Callable[[], fx.Graph] | None = None,
    ) -> None:
        self._tracer, self._root, self._options, self._body, self._new_graph = tracer, root, options, body, new_graph
        self.plan = Plan()
        self._remedies = Remedies(self.plan, options, getattr(function, "__func__", function))
        self.notes_reads = False

    def run(self) -> tuple[Trace, Assembly]:
        tracer = self._tracer
        before = {name: copy.copy(value) for name, value in vars(tracer).items() if isinstance(value, (dict, list))}
        for _ in range(_MOST_ATTEMPTS):
            if self._new_graph is not None:
                tracer.graph = self._new_graph()
            trace = Trace(tracer, self._root, self._options, self.plan)
            trace.concrete = concrete = Concrete(trace)
            trace.facts.observe = concrete.observe if self.plan.observes_facts else None
            trace.reads = Reads() if self.notes_reads else None
            try:
                assembly = self._attempt(trace)
            except Limit as limit:
                if not trace.is_outdated:
                    self._remedies.apply(limit, trace.facts.any_unknown)
            except Signal:
                pass
            else:
                if assembly is not None:
                    reporting.warn(assembly.notes(), self._options)
                    return trace, assembly
            if self._new_graph is None:
                trace.discard()
            for name, value in before.items():  # a tracer's subclass may keep tables of the nodes it has seen
                table = getattr(tracer, name)
                table.clear()
                if isinstance(table, dict):
                    table.update(value)
                else:
                    table.extend(value)
        raise TraceError(
            f"tracing did not settle after {_MOST_ATTEMPTS} attempts",
            fix="look for state that the model creates anew on each call",
        )

    def _attempt(self, trace: Trace) -> Assembly | None:
        try:
            hooks.start(trace)
            result = _run_attempt(trace, self._body)
            if hooks.finish(trace):
                return None
            lasting.plan_lasting_writes(trace)
        except BaseException as error:
            if trace.failure is not None and isinstance(error, (Exception, Signal, RunTimeError)):
                raise trace.failure from None
            if not isinstance(error, Exception) or isinstance(error, BadExample):
                raise
            if not is_models_own(error):
                raise reporting.as_limit(error) from error
            lasting.plan_lasting_writes(trace)
            if not trace.is_outdated:
                error.args = tuple([reporting.readable(trace, each) for each in error.args])
                raise
            return None
        finally:
            trace.journal.rewind(START)
        if not trace.plan.hooks_stay and mirror.hooks_would_run_twice(trace):
            trace.plan.hooks_stay = trace.is_outdated = True
        if trace.is_outdated:
            return None
        trace.stack_traces.callers = sys._getframe(), ""
        assembly = Assembly(trace, result)
        if self._options.control_flow == "specialize" and self._remedies.specialize_all(assembly.staged):
            return None
        assembly.finish()
        return assembly


def _run_attempt(trace: Trace, body: Callable[[Trace], Any]) -> Any:
    """Walks over the stack know this function by its name, `limits.ATTEMPT_FRAME`, and stop at it."""
    trace.stack_traces.callers = sys._getframe(), ""
    stager = Stager(trace)
    token = ACTIVE.set(stager)
    try:
        with stager:
            try:
                return body(trace)
            finally:
                generators.close_all(trace)
    finally:
        ACTIVE.reset(token)


def traced_call(trace: Trace, call: Callable[[], Any]) -> Any:
    """The node argument for what `call` gives, with all that has to happen at the two ends of a call."""
    outputs.begin(trace)
    try:
        result = call()
    except RunTimeError as error:  # every path raises, though not all in the same way
        record_raise(trace, error)
        result = None
    if trace.failure is not None:
        raise trace.failure
    if trace.open_sites:
        trace.limit("a generator was left inside a branch or loop that depends on the inputs", sites=trace.open_sites)
    generators.check_abandoned(trace)
    return outputs.finish(trace, result)
