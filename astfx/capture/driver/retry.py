"""Tracing again and again, each time with a plan that knows more, until an attempt gives a whole graph.

Some things change how earlier lines have to be traced, and are only found at later ones:

    def forward(self, x):
        y = x * self.calls
        self.calls += 1
        return getattr(y, "relu" + "_" * int(x.sum() > 0))()

1. The first attempt takes `self.calls` for a constant. At the last line it needs a name that depends on the data, so it
   ends with `Unsupported`. `recovery.py` adds that line to the plan, to be specialized.
2. The second takes the name from the example and gets to the end. The journal then shows that `calls` outlives the
   call. The plan gets it as state, and the attempt is *outdated*, since it has folded the old value.
3. The third reads and writes `calls` with nodes, finds nothing new, and is assembled into the result.

Findings like the second let an attempt run on and collect the rest. Findings like the first end it, so after a few of
those the next attempt is a *scout*, which goes on past them and whose graph is thrown away (`calls/resuming.py`).
`progress.py` decides when to scout and when to give up. However an attempt ends, the journal puts the model back.
"""

from __future__ import annotations

import copy
import functools
import logging
import sys
from collections.abc import Callable

from torch import fx, nn
from torch.fx.node import Argument

from astfx import interrupts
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
from astfx.capture.interpreter.control import suspended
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
from astfx.torch_private import threads
from astfx.value import Value

_log = logging.getLogger("astfx")
_RAN_TO_ITS_END = "it ran to its end"


class RetryLoop:
    """`body` calls what is traced. `new_graph` gives each attempt a graph; without it, they add to the tracer's."""

    def __init__(
        self,
        tracer: fx.Tracer,
        root: nn.Module,
        options: Options,
        function: Callable[..., Value],
        body: Callable[[Trace], Argument],
        new_graph: Callable[[], fx.Graph] | None = None,
    ) -> None:
        self._tracer, self._root, self._options, self._body, self._new_graph = tracer, root, options, body, new_graph
        self.plan = Plan()
        self._recovery = Recovery(self.plan, options, getattr(function, "__func__", function), root)
        self.notes_reads = False

    def run(self) -> tuple[Trace, Assembly]:
        """The attempt that gave a whole graph. Raises TraceError, or what the model itself raises on every path."""
        return interrupts.shielded(self._retry)

    def _retry(self) -> tuple[Trace, Assembly]:
        tables, progress = _tables_of(self._tracer), Progress()
        while True:
            trace = self._new_trace(progress.needs_scout)
            outcome = self._attempt(trace)
            if isinstance(outcome, Assembly):
                reporting.warn(outcome.notes(), self._options)
                return trace, outcome
            added = progress.review(trace)
            _log.debug("tracing starts again, with %s in the plan. The last attempt ended so: %s", added, outcome)
            if self._new_graph is None:
                trace.discard()
            _reset_tables(self._tracer, tables)

    def _new_trace(self, is_scout: bool) -> Trace:
        if self._new_graph is not None:
            self._tracer.graph = self._new_graph()
        trace = Trace(self._tracer, self._root, self._options, self.plan)
        trace.example_run = example = ExampleRun(trace)
        trace.values.inference.observe = example.observe if self.plan.observes_facts else None
        trace.reads = Reads() if self.notes_reads else None
        trace.recover = functools.partial(self._recover, trace) if is_scout else None
        return trace

    def _attempt(self, trace: Trace) -> Assembly | str:
        """The finished graph, or the reason why another attempt is needed."""
        try:
            with interrupts.undoing(threads.Stacks().restore):
                with interrupts.undoing(lambda: trace.journal.rewind(START)):
                    result = self._run_model(trace)
                return self._assemble(trace, result)
        except Retrace as signal:
            return signal.reason
        except Unsupported as signal:
            # An outdated plan may be the cause, and the next attempt will show. What ends a scout is met again too.
            if trace.is_outdated or self._recover(trace, signal) or trace.is_scout:
                return str(signal.error)
            is_nested = self._new_graph is None  # a stock tracer has started this trace, and it takes no options
            if not is_nested and (options := self._recovery.other_options(signal)):
                signal.error.fix = f"{options}; or {signal.error.fix}"
            raise signal.error from signal.__cause__

    def _run_model(self, trace: Trace) -> Argument:
        """Record the model's nodes, and add its side effects to the plan. Gives the graph's result."""
        try:
            hooks.start(trace)
            result = _run_attempt(trace, self._body)
            trace.has_ended = True
            if trace.is_scout or hooks.finish(trace):
                raise Retrace(_RAN_TO_ITS_END)
            discovery.plan_lasting_writes(trace)
            return result
        except (Signal, RunTimeError):
            if trace.failure is not None:
                raise trace.failure from None
            raise
        except Exception as error:
            _end_with_error(trace, error)
            raise

    def _assemble(self, trace: Trace, result: Argument) -> Assembly:
        """Turn the blocks into graphs, unless the plan has grown since the attempt began."""
        if not trace.plan.hooks_stay and mirror.hooks_would_run_twice(trace):
            trace.plan.hooks_stay = trace.is_outdated = True
        if trace.is_outdated:
            raise Retrace(_RAN_TO_ITS_END)
        trace.stack_traces.callers = sys._getframe(), ""
        try:
            assembly = Assembly(trace, result)
            if self._options.control_flow == "specialize" and self._recovery.specialize_all(assembly.staged):
                raise Retrace(_RAN_TO_ITS_END)
            assembly.finish()
        except Exception as error:
            if not is_bug(error):
                raise
            raise reporting.as_unsupported(error) from error
        return assembly

    def _recover(self, trace: Trace, error: BaseException) -> Retrace | None:
        """Add to the plan what gets round something unsupported, if anything does."""
        if isinstance(error, RecursionError) or is_bug(error):
            return None  # a scout's own frames may be the cause, so these two are left to an ordinary attempt
        if isinstance(error, Exception):
            error = reporting.as_unsupported(error)
            error.callees = [*error.callees, *map(Callee.running_in, call_stack.user_frames())]
        if not isinstance(error, Unsupported):
            return None
        sites = [site for site in error.sites if site not in self.plan.specialized]
        if not self._recovery.apply(error, trace.values.inference.has_failed):
            return None
        return Retrace(str(error.error), [site for site in sites if site in self.plan.specialized])


def _end_with_error(trace: Trace, error: Exception) -> None:
    """Raise the signal that an exception from the traced code amounts to. Returns if the user has to see it."""
    if trace.failure is not None:  # the model's code has caught a signal, and this came of that
        raise trace.failure from None
    if isinstance(error, BadExample):
        return
    if trace.is_scout:
        trace.has_ended = True
        raise Retrace(_RAN_TO_ITS_END)
    if not is_models_own(error):
        raise reporting.as_unsupported(error) from error
    discovery.plan_lasting_writes(trace)
    if trace.is_outdated:  # it may come from a stale value of what has turned out to be state
        raise Retrace(_RAN_TO_ITS_END)
    error.args = tuple([reporting.readable(trace, each) for each in error.args])


_Tables = dict[str, dict[object, object] | list[object]]


def _tables_of(tracer: fx.Tracer) -> _Tables:
    """A tracer's subclass may keep tables of the nodes it has seen, which must not outlast a failed attempt."""
    return {name: copy.copy(value) for name, value in vars(tracer).items() if isinstance(value, (dict, list))}


def _reset_tables(tracer: fx.Tracer, tables: _Tables) -> None:
    for name, value in tables.items():
        table = getattr(tracer, name)
        table.clear()
        if isinstance(value, dict):
            table.update(value)
        else:
            table.extend(value)


def _run_attempt(trace: Trace, body: Callable[[Trace], Argument]) -> Argument:
    """Searches of the stack know this function by its name, `call_stack.ATTEMPT_FRAME`, and stop at it."""
    trace.stack_traces.callers = sys._getframe(), ""
    stager = Stager(trace)
    with interrupts.undoing(functools.partial(ACTIVE.set, ACTIVE.get())):
        ACTIVE.set(stager)
        with stager, interrupts.undoing(lambda: suspended.close_all(trace)):
            return body(trace)


def traced_call(trace: Trace, call: Callable[[], Value]) -> Argument:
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
    suspended.check_abandoned(trace)
    return outputs.finish(trace, result)
