"""Tracing again and again, each time with a plan that knows more, until an attempt gives a whole graph.

Most findings, such as an attribute that outlives a call, let the attempt run on and collect the rest. A line to
specialize or a callee to keep opaque ends it. After a few of those the next attempt is a scout, which goes on past them
(see `calls/resuming.py`). `progress.py` decides when to give up.
"""

from __future__ import annotations

import copy
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from astfx.capture.builder.example_run import ExampleRun
from astfx.capture.builder.finishing import mirror
from astfx.capture.builder.finishing.assembly import Assembly
from astfx.capture.builder.raising import record_raise
from astfx.capture.builder.side_effects import discovery
from astfx.capture.driver import outputs, reporting
from astfx.capture.driver.inputs import BadExample
from astfx.capture.driver.progress import Progress
from astfx.capture.driver.recovery import Recovery
from astfx.capture.interpreter.calls import hooks
from astfx.capture.interpreter.control import generators
from astfx.capture.interpreter.stager import Stager
from astfx.capture.state import call_stack
from astfx.capture.state.blame import is_bug, is_models_own
from astfx.capture.state.journal import START
from astfx.capture.state.options import Options
from astfx.capture.state.plan import Plan
from astfx.capture.state.reads import Reads
from astfx.capture.state.signals import Callee, Retrace, RunTimeError, Signal, Unsupported
from astfx.capture.state.trace import Trace
from astfx.runtime.active import ACTIVE

_log = logging.getLogger("astfx")
_RESTARTS_BEFORE_SCOUTING = 3  # a scout costs a whole attempt, which a model with one or two limits is spared


class RetryLoop:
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
        self._recovery = Recovery(self.plan, options, getattr(function, "__func__", function))
        self.notes_reads = False

    def run(self) -> tuple[Trace, Assembly]:
        tracer = self._tracer
        before = {name: copy.copy(value) for name, value in vars(tracer).items() if isinstance(value, (dict, list))}
        progress, restarts, scouts = Progress(), 0, False
        while True:
            if self._new_graph is not None:
                tracer.graph = self._new_graph()
            trace = Trace(tracer, self._root, self._options, self.plan)
            trace.example_run = concrete = ExampleRun(trace)
            trace.values.inference.observe = concrete.observe if self.plan.observes_facts else None
            trace.reads = Reads() if self.notes_reads else None
            trace.recover = functools.partial(self._recover, trace) if scouts else None
            places, reason = self.plan.count_places(), "it ran to its end"
            try:
                assembly = self._attempt(trace)
            except Unsupported as signal:
                reason = str(signal.error)
                # An outdated plan may be the cause, and the next attempt will show. What ends a scout is met again too.
                if not trace.is_outdated and not self._recover(trace, signal) and not scouts:
                    raise signal.error from signal.__cause__
            except Retrace as signal:
                reason = signal.reason
            else:
                if assembly is not None:
                    reporting.warn(assembly.notes(), self._options)
                    return trace, assembly
            added = progress.review(trace)
            _log.debug("tracing starts again, with %s in the plan. The last attempt ended so: %s", added, reason)
            has_new_place = self.plan.count_places() > places
            restarts += has_new_place
            scouts = has_new_place and restarts >= _RESTARTS_BEFORE_SCOUTING and not trace.has_ended
            if self._new_graph is None:
                trace.discard()
            for name, value in before.items():  # a tracer's subclass may keep tables of the nodes it has seen
                table = getattr(tracer, name)
                table.clear()
                if isinstance(table, dict):
                    table.update(value)
                else:
                    table.extend(value)

    def _recover(self, trace: Trace, limit: BaseException) -> Retrace | None:
        """Add to the plan what gets round a limit, if anything does."""
        if isinstance(limit, RecursionError) or is_bug(limit):
            return None  # a scout's own frames may be the cause, so these two are left to an ordinary attempt
        if isinstance(limit, Exception):
            limit = reporting.as_unsupported(limit)
            limit.callees = [*limit.callees, *map(Callee.running_in, call_stack.user_frames())]
        if not isinstance(limit, Unsupported):
            return None
        sites = [site for site in limit.sites if site not in self.plan.specialized]
        if not self._recovery.apply(limit, trace.values.inference.has_failed):
            return None
        return Retrace(str(limit.error), [site for site in sites if site in self.plan.specialized])

    def _attempt(self, trace: Trace) -> Assembly | None:
        try:
            hooks.start(trace)
            result = _run_attempt(trace, self._body)
            trace.has_ended = True
            if trace.recover is not None:
                return None
            if hooks.finish(trace):
                return None
            discovery.plan_lasting_writes(trace)
        except BaseException as error:
            if trace.failure is not None and isinstance(error, (Exception, Signal, RunTimeError)):
                raise trace.failure from None
            if not isinstance(error, Exception) or isinstance(error, BadExample):
                raise
            if trace.recover is not None:
                trace.has_ended = True
                return None
            if not is_models_own(error):
                raise reporting.as_unsupported(error) from error
            discovery.plan_lasting_writes(trace)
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
        try:
            assembly = Assembly(trace, result)
            if self._options.control_flow == "specialize" and self._recovery.specialize_all(assembly.staged):
                return None
            assembly.finish()
        except Exception as error:
            if not is_bug(error):
                raise
            raise reporting.as_unsupported(error) from error
        return assembly


def _run_attempt(trace: Trace, body: Callable[[Trace], Any]) -> Any:
    """Walks over the stack know this function by its name, `call_stack.ATTEMPT_FRAME`, and stop at it."""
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
        trace.unsupported(
            "a generator was left inside a branch or loop that depends on the inputs", sites=trace.open_sites
        )
    generators.check_abandoned(trace)
    return outputs.finish(trace, result)
