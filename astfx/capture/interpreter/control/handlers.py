"""Errors that the graph raises at run time, inside a `try` or a `with`.

    try:
        y = torch.linalg.cholesky(x)
    except RuntimeError:
        y = x

Nothing raises while this is traced, so the handler has to be reached on purpose. The rewritten statement stands in a
loop, and runs once for each time that `Protection.passes` yields.

1. The normal path. The body is traced in place. If none of its nodes may raise, that is all.
2. Trials. The statement is undone and run again for each clause, with a `Probe` raised in place of the body. The nodes
   are thrown away. If no handler does anything that shows, as with most `finally` clauses, the normal path is redone
   from the journal and the graph stays flat.
3. The normal path again, *watched*: the graph keeps copies of what the body assigns, since a handler must see the
   variables as the failing node left them (`handler_state`). These nodes become a Try region, which gives its error.
4. The error paths, for good. Each is an arm of a fork on which clause takes that error, and arm 0 is the normal path.

The body of a `with`, or of a `try` in a generator, cannot run twice. There step 3 adds the line to the plan, and the
next attempt watches the body from the start.
"""

from __future__ import annotations

import builtins
from collections.abc import Generator, Iterator

from torch import fx

from astfx.analysis.abstract import NOT_NONE
from astfx.capture.builder import folding, lifting, node_effects, raising
from astfx.capture.builder.node_effects import Catchable
from astfx.capture.builder.side_effects import write_through
from astfx.capture.interpreter.control.activations import Activation, Construct
from astfx.capture.interpreter.control.forks import Fork
from astfx.capture.interpreter.control.handler_state import HandlerState, is_poisoned
from astfx.capture.state import objects
from astfx.capture.state.blame import is_bug, is_models_own
from astfx.capture.state.blocks import Block, StagedRegion
from astfx.capture.state.exceptions import Protected
from astfx.capture.state.journal import Changes
from astfx.capture.state.provenance import Past
from astfx.capture.state.signals import Retrace, RunTimeError, Signal, Unsupported, raise_in_generator
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue
from astfx.errors import Location
from astfx.ir import checks
from astfx.value import Value

Clauses = dict[int, Catchable]
"""The classes that each `except` clause catches, by its number. Clauses that the body cannot reach are left out."""


class Probe(RunTimeError):
    """Raised in place of the body, to stand for an error of its nodes."""


class _ErrorPath:
    """One run of the statement with a probe. It goes through the first reachable clause whose number is higher."""

    def __init__(self, error: GraphValue, after_clause: int, is_trial: bool) -> None:
        self.probe, self.after_clause, self.is_trial = Probe(error), after_clause, is_trial
        self.clause = 0  # the last one that was matched against the probe
        self.caught: Value = None  # the classes of the one that took it
        self.fault: BaseException | None = None  # the unsupported construct that ended a trial


class Protection(Construct):
    """One `try` statement, or one `with` whose manager may react to an error.

    `passes` yields once for each time that the statement is to run. While there is a `probe`, that is an error path.
    """

    def __init__(self, activation: Activation, can_repeat: bool, reacts_to: Catchable = Exception) -> None:
        self._activation, self._trace, self._site = activation, activation.trace, activation.trace.site()
        self._can_repeat, self._reacts_to = can_repeat, reacts_to
        self._handler_state = HandlerState(self._trace, self._site)
        self._path: _ErrorPath | None = None
        self._suspended: list[Protected] = []  # those that the body has left open, in generators
        self.is_failing = False
        """Whether an exception has left the body on this run."""
        self.is_interrupted = False
        """Whether the body has yielded to a loop, whose errors must not reach the handlers."""
        self.may_swallow = False
        """Whether the handler is an `__exit__`, or a `finally` with an exit in it."""
        self.always_runs = False
        """Whether the handler is a `finally` or an `__exit__`."""
        self.left_behind: Changes = {}
        if not can_repeat and self._site in self._trace.plan.watched:
            self._handler_state.watch(
                list({slot.key: slot for each in activation.interleaved() for slot in each.variables}.values())
            )
        self._start_body()

    @property
    def probe(self) -> Probe | None:
        return self._path.probe if self._path else None

    def _start_body(self) -> None:
        trace = self._trace
        self._mark, self._parent, self._start = self._activation.mark(), trace.block, len(trace.block.nodes)
        for activation in self._activation.interleaved():
            activation.touch()
        self._abandoned_before = len(trace.errors.abandoned)
        if self._reacts_to:
            trace.errors.protections.append(self)
        self._body: list[fx.Node] = []  # stays empty if it cannot raise
        self._after = Block(follows=self._parent)
        self._error: BaseException | None = None  # what has ended this run of the statement
        self.is_staged = False

    def end_body(self, error: BaseException | None) -> BaseException | None:
        """From here the normal path goes on in a block of its own, if there will be other paths. Gives its error."""
        trace, running = self._trace, self._trace.errors.protections
        if self in running:
            self._suspended = running[running.index(self) + 1 :]
            running.remove(self)
        if isinstance(error, RunTimeError) and error.value is not None:
            raising.record_raise(trace, error)
            error = RunTimeError(None)
        is_models = error is None or is_models_own(error)
        if is_models:
            write_through.flush(trace)
        self._handler_state.stop_watching()
        nodes = self._parent.nodes[self._start :]
        if is_models and trace.block is self._parent and node_effects.may_raise(trace, nodes, self._reacts_to):
            self._handler_state.note_changes(self._mark, trace.errors.abandoned[self._abandoned_before :])
            self._body, trace.block, self.is_staged = nodes, self._after, True
        return error

    def abandon(self) -> None:
        """In place of `end_body`, for a statement that turns out to have no handler."""
        if self in self._trace.errors.protections:
            self._trace.errors.protections.remove(self)
        self._handler_state.stop_watching()

    def selects(self, wanted: Catchable) -> bool:
        """Whether this error path is the one through the `except` clause that comes next."""
        path = self._path
        assert path is not None
        path.clause += 1
        if path.clause > path.after_clause and node_effects.may_raise(self._trace, self._body, wanted):
            path.caught = wanted
        return path.caught is not None

    def takes(self, error: BaseException) -> bool:
        if self.is_staged or self._activation.open[-1] is not self:
            self._error = self._activation.join_deferred(error)
            return True
        return False

    def takes_fault(self, error: BaseException) -> bool:
        """While a handler is only tried out, an unsupported construct is just one more outcome."""
        if self._path is None or not self._path.is_trial or not isinstance(error, (Unsupported, Exception)):
            return False
        if is_bug(error):
            return False
        self._path.fault = error
        return True

    def passes(self) -> Iterator[None]:
        activation, trace = self._activation, self._trace
        activation.open.append(self)
        loops, met = trace.python.loop_hints, trace.python.loop_hints.met
        while True:
            loops.met = met
            yield
            if not self._body:
                self._pass_on_changes()
                activation.close(self)
                if self._error is not None:
                    raise_in_generator(self._error)
                return
            error, normal = self._take_back()
            clauses = yield from self._try_out(error)
            if clauses and self._suspended:
                trace.unsupported("a generator is suspended inside `try` while a handler around it has to be staged")
            if clauses and self.is_interrupted:
                trace.unsupported(
                    "a generator yields inside a `try` or `with` that reacts to errors",
                    fix="yield after that statement",
                )
            if not clauses or self._handler_state.is_watched:
                break
            if not self._can_repeat and trace.recover is not None:  # a scout goes on along the normal path
                trace.plan.watched.add(self._site)
                clauses = {}
                break
            self._start_again()
        self._pass_on_changes()
        activation.touch()
        try:
            if clauses:
                error = yield from self._stage(clauses, normal, error)
            else:
                self._resume_normal_path(normal)
        except RunTimeError as raised:  # on every path
            error = raised
        self._path = None
        activation.open.pop()
        if error is not None:
            raise_in_generator(error)

    def _pass_on_changes(self) -> None:
        if self.left_behind:
            raising.leave_behind(self._trace, self.left_behind)

    def _take_back(self) -> tuple[BaseException | None, Changes]:
        """End a run of the statement and undo it. Gives the exception that ended it, and what it had changed."""
        trace, error = self._trace, self._activation.join_deferred(self._error)
        write_through.flush(trace)
        trace.block = self._parent
        return error, trace.journal.rewind(self._mark)

    def _resume_normal_path(self, changes: Changes) -> None:
        self._trace.journal.redo(changes.values())
        self._trace.block.nodes += self._after.nodes
        for suspended in self._suspended:  # going back to this mark has undone theirs
            suspended.mark_again()

    def mark_again(self) -> None:
        self._mark = self._activation.mark()

    def _start_again(self) -> None:
        """Run the body in such a way that handlers can read what it assigns."""
        trace = self._trace
        if not self._can_repeat:
            trace.plan.watched.add(self._site)
            trace.signal(Retrace(f"the handlers of {self._site} show, and its body cannot run again by itself"))
        del trace.block.nodes[self._start :]
        self._handler_state.watch_what_changed(trace.past(self._mark))
        self._start_body()

    def _enter_error_path(self, error: GraphValue, after_clause: int, past: Past | None = None) -> _ErrorPath:
        self._handler_state.enter(past)
        self._trace.values.declare_type(error.node, NOT_NONE)
        self._path, self._error = _ErrorPath(error, after_clause, is_trial=past is None), None
        return self._path

    def _try_out(self, normal_error: BaseException | None) -> Generator[None, None, Clauses]:
        """Run each error path and throw it away. Gives no clauses if none of them shows."""
        activation, trace, errors = self._activation, self._trace, self._trace.errors
        depths = len(activation.open), len(activation.loops), len(trace.open_sites)
        after = self._after.nodes
        is_quiet = (
            normal_error is None
            and not node_effects.may_raise(trace, after)
            and not node_effects.effects_in(trace, after)
        )
        watchers, trials, clauses, shows = errors.watchers, errors.trials, Clauses(), False
        while not (self.always_runs and clauses):
            errors.watchers, errors.trials = [], trials + 1
            activation.touch()
            block = trace.block = Block()
            path = self._enter_error_path(trace.compute(_error), max(clauses, default=0))
            watched, entered = [watcher.values() for watcher in watchers], trace.journal.mark()
            activation.touch()
            yield
            if path.fault is not None:
                trace.failure = None
                del activation.open[depths[0] :], activation.loops[depths[1] :], trace.open_sites[depths[2] :]
            self._error = activation.join_deferred(self._error)
            is_seen_outside = not all(objects.same(each.values(), old) for each, old in zip(watchers, watched))
            assigned = trace.journal.touched_since(entered)
            error, changes = self._take_back()
            if path.caught is None and not self.always_runs:
                break
            clauses[path.clause] = Exception if self.always_runs else path.caught
            if path.fault is None:
                shows |= is_seen_outside or self._shows(path, block, error)
                errors.abandoned.append({key: each for key, each in changes.items() if not is_poisoned(each.after)})
                for key in [key for key in self.left_behind if self.always_runs and key in assigned]:
                    del self.left_behind[key]
            else:  # a clean-up that was quiet on the normal path is so here, unless it swallows the error
                shows |= (self.may_swallow and isinstance(path.fault, Unsupported)) or not (
                    self.always_runs and is_quiet
                )
        self._path, errors.watchers, errors.trials = None, watchers, trials
        return clauses if shows else {}

    def _shows(self, path: _ErrorPath, block: Block, error: BaseException | None) -> bool:
        """Whether a caller could tell the error path from the error alone."""
        trace = self._trace
        if node_effects.effects_in(trace, block.nodes):
            return True
        if not isinstance(error, RunTimeError):  # a library's error, raised again with a fuller message, is the same
            return type(error) is not path.caught or hasattr(builtins, path.caught.__name__)
        nodes = [node for node in block.nodes if self.always_runs or not node_effects.is_size_arithmetic(trace, node)]
        return not objects.same(error.value, path.probe.value) or node_effects.may_raise(trace, nodes)

    def _add_region(self, clauses: Clauses) -> tuple[GraphValue, GraphValue]:
        """Move the body into a region. Gives its error, and the position among the clauses of the one that takes it."""
        trace = self._trace
        trace.block.nodes[self._start :] = self._handler_state.prologue
        caught = add_try(trace, self._body, self._site)
        # It raises what no clause takes, and then an outer handler must find what the failing node has left.
        return caught, trace.keep(lifting.removable_call(trace, checks.handler_for, caught, *clauses.values()))

    def _stage(
        self, clauses: Clauses, normal: Changes, error: BaseException | None
    ) -> Generator[None, None, BaseException | None]:
        """Trace the paths for good. Gives the exception that ends the statement, if it is specialized to one path."""
        trace, numbers = self._trace, list(clauses)
        caught, selector = self._add_region(clauses)
        taken = folding.decide(trace, selector)
        if type(taken) is int and taken > 0:
            return (yield from self._handler(numbers[taken - 1], caught, trace.past(self._mark)))
        if type(taken) is int:
            self._resume_normal_path(normal)
            return error
        fork = Fork(trace, selector, len(clauses) + 1, self._activation.touch, self._mark)
        fork.enter(0)
        self._resume_normal_path(normal)
        fork.leave(error)
        for index, number in enumerate(numbers, 1):
            past = trace.past(self._mark)
            fork.enter(index)
            fork.leave((yield from self._handler(number, caught, past)))
        fork.join()
        return None

    def _handler(self, number: int, caught: GraphValue, past: Past) -> Generator[None, None, BaseException | None]:
        """Run the error path through one clause, and give the exception that ends it."""
        self._enter_error_path(caught, number - 1, past)
        yield
        return self._activation.join_deferred(self._error)


def add_try(trace: Trace, body: list[fx.Node], site: Location | None) -> GraphValue:
    """Add a Try region of these nodes, which must be in no block. Gives its error, which is None if there was none."""
    staged = StagedRegion("try", [Block(body)], site)
    trace.add_region(staged)
    caught = trace.add_result(staged, [None])
    trace.values.declare_type(caught.node, None)
    trace.values.declare_unknown(caught.node)
    return caught


def _error() -> None:
    """The target of the stand-in for an error."""


def is_signal_or_fault(error: BaseException | None) -> bool:
    """Whether no handler of the model's may catch it."""
    return error is not None and (
        isinstance(error, (Signal, RunTimeError)) or not (is_models_own(error) or isinstance(error, GeneratorExit))
    )
