"""Tracing again and again, each time with a plan that knows more, until an attempt gives a whole graph."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from astfx.capture import hooks, lasting, mirror, objects, outputs
from astfx.capture.assembly import Assembly
from astfx.capture.concrete import Concrete
from astfx.capture.inputs import BadExample
from astfx.capture.journal import START
from astfx.capture.ledgers import Reads
from astfx.capture.limits import (
    PACKAGE,
    Callee,
    Limit,
    Note,
    Plan,
    RunTimeError,
    Signal,
    TraceError,
    is_models_own,
    traceback_frames,
)
from astfx.capture.options import Options
from astfx.capture.raising import record_raise
from astfx.capture.stager import Stager
from astfx.capture.trace import Trace
from astfx.capture.values import GraphValue
from astfx.errors import Location, TraceWarning
from astfx.ir import ops
from astfx.rewriting import is_rewritten
from astfx.runtime.active import ACTIVE

_MOST_ATTEMPTS = 200
_SHALLOW = 3
_INSEPARABLE = frozenset(
    "__init__ __post_init__ __new__ __enter__ __exit__ __setattr__ __getattribute__ __getattr__ __call__".split()
)
_WARNINGS = {
    "specialized": "specialized to the example, so the graph raises GuardError for inputs that take another path",
    "opaque": "kept as an opaque call, so its operations are not in the graph",
    "proxied": "traced with proxies, since it could not be rewritten",
}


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
        self._function = getattr(function, "__func__", function)
        self.plan = Plan()
        self.notes_reads = False

    def run(self) -> tuple[Trace, Assembly]:
        tracer = self._tracer
        before = {name: copy.copy(value) for name, value in vars(tracer).items() if isinstance(value, (dict, list))}
        for _ in range(_MOST_ATTEMPTS):
            if self._new_graph is not None:
                tracer.graph = self._new_graph()
            trace = Trace(tracer, self._root, self._options, self.plan)
            trace.concrete = Concrete(trace)
            trace.facts.observe = trace.concrete.observe if self.plan.observes_facts else None
            trace.reads = Reads() if self.notes_reads else None
            try:
                assembly = self._attempt(trace)
            except Limit as limit:
                if not trace.is_outdated:
                    self._remedy(limit, trace.facts.any_unknown)
            except Signal:
                pass
            else:
                if assembly is not None:
                    _warn(assembly.notes(), self._options)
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
                raise _fault(error) from error
            lasting.plan_lasting_writes(trace)
            if not trace.is_outdated:
                error.args = tuple([_readable(trace, each) for each in error.args])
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
        if self._options.control_flow == "specialize" and self._specialize(assembly):
            return None
        assembly.finish()
        return assembly

    def _specialize(self, assembly: Assembly) -> bool:
        sites = [staged.site for staged in assembly.staged if staged.kind in ("if", "switch", "while")]
        if sites and not self._options.has_example:
            raise TraceError(
                'control_flow="specialize" needs an example to choose a path here', sites[0], fix="pass example_args"
            )
        new = [site for site in sites if site is not None and site not in self.plan.specialized]
        if sites and not new:
            raise TraceError("this control flow cannot be specialized", sites[0], fix='use control_flow="keep"')
        self.plan.specialized.update(dict.fromkeys(new, ""))
        return bool(new)

    def _remedy(self, limit: Limit, lacked_facts: bool) -> None:
        """Take the next step down the ladder, or refuse."""
        plan, options, reason = self.plan, self._options, limit.error.reason
        if not options.has_example and not plan.no_extra_arguments and _has_stars(self._function):
            plan.no_extra_arguments = True
            return
        entry, depth = _library_entry(limit.callees)
        if entry is not None and entry not in plan.opaque and depth > _SHALLOW and not options.strict:
            plan.opaque[entry] = reason  # specializing a library's own planning takes many attempts, for a narrow graph
            return
        if options.has_example and lacked_facts and not plan.observes_facts and (limit.sites or limit.callees):
            plan.observes_facts = True
            return
        if not options.strict:
            sites = [site for site in limit.sites if site not in plan.specialized]
            if sites and options.has_example:
                plan.specialized.update(dict.fromkeys(sites, reason))
                return
            codes = [code for code, _ in limit.callees if self._can_stay_opaque(code)]
            callee = entry if entry is not None and entry not in plan.opaque else next(iter(codes), None)
            if callee is not None:
                plan.opaque[callee] = reason
                return
        raise limit.error from limit.__cause__

    def _can_stay_opaque(self, code: types.CodeType) -> bool:
        if (
            code in self.plan.opaque
            or is_rewritten(code)
            or code.co_flags & inspect.CO_GENERATOR
            or code.co_name in _INSEPARABLE
        ):
            return False
        is_wrapper = bool(set(code.co_freevars) - {"__class__"})  # many functions may share its code
        roots = [self._function]
        while hasattr(roots[-1], "__wrapped__"):
            roots.append(roots[-1].__wrapped__)
        return (
            not is_wrapper
            and all(code is not getattr(root, "__code__", None) for root in roots)
            and code.co_name != "<lambda>"
        )


def _library_entry(callees: Sequence[Callee]) -> tuple[types.CodeType | None, int]:
    """The function through which the model called into another package, and how many calls deep the trouble lies.

    Its helpers pass around objects of their own, so one opaque helper would only move the trouble to the next.
    """
    outside = [callee for callee in callees if not objects.is_standard(callee.package)]
    inside = list(itertools.takewhile(lambda callee: callee.package == outside[0].package, outside))
    if not 1 < len(inside) < len(outside) or any(code.co_name == "forward" for code, _ in inside):
        return None, 0
    code, package = inside[-1]
    is_separable = code.co_name not in _INSEPARABLE and not code.co_flags & inspect.CO_GENERATOR
    return (code if is_separable and package != "torch" and not is_rewritten(code) else None), len(inside)


def _has_stars(function: Any) -> bool:
    return any(
        each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in inspect.signature(function).parameters.values()
    )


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
                _close_generators(trace)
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
    return outputs.finish(trace, result)


def _close_generators(trace: Trace) -> None:
    """Their `finally` clauses would otherwise run after the trace, at some collection of garbage."""
    for cursor in list(trace.python.cursors.values()):
        source = getattr(cursor, "source", None)
        if (
            isinstance(source, types.GeneratorType)
            and source.gi_frame is not None
            and not trace.ages.is_outside(source)
        ):
            with contextlib.suppress(Exception, Signal, RunTimeError):
                source.close()


def _readable(trace: Trace, part: Any) -> Any:
    """What to show in place of a part of an error's message that only a call would compute."""
    if type(part) is not GraphValue:
        return part
    if trace.options.has_example:
        with contextlib.suppress(Exception):
            return trace.concrete.value_of(part.node)
    return part.node.args[0] if part.node.target is ops.text else f"<{part.node.name}>"


def _fault(error: Exception) -> Limit:
    """An exception that only the presence of the tracer caused."""
    frames = [entry for entry in traceback_frames(error)[::-1] if not entry[0].f_code.co_filename.startswith(PACKAGE)]
    models = [entry for entry in frames if is_rewritten(entry[0].f_code)] or frames
    site = next((Location(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in models), None)
    what = "calls nest too deeply" if isinstance(error, RecursionError) else f"{type(error).__name__}: {error}"
    refusal = TraceError(
        f"this cannot be traced ({what})", site, fix="move it into a function and mark that with @astfx.wrap"
    )
    return Limit(refusal, (), [Callee.running_in(frame) for frame, _ in models])


def _warn(notes: list[Note], options: Options) -> None:
    for kind, consequence in _WARNINGS.items():
        found = [note for note in notes if note.kind == kind]
        was_asked_for = kind == "specialized" and options.control_flow == "specialize"
        if found and not was_asked_for:
            listed = "".join(f"\n  {note.location or 'the root'}: {note.detail}" for note in found[:5])
            more = f"\n  and {len(found) - 5} more, which astfx.explain lists" if len(found) > 5 else ""
            warnings.warn(
                f"part of the model was {consequence}:{listed}{more}", TraceWarning, stacklevel=_outside_level()
            )


def _outside_level() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
        level, frame = level + 1, frame.f_back
    return level
