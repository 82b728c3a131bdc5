"""Errors that the graph raises at run time, inside a `try` or a `with`.

The body is traced first, in place. If its nodes may raise, each handler is then tried out on a stand-in error. When no
handler does anything that shows, as with most `finally` clauses, the graph stays flat. Otherwise the body becomes a Try
region, and the handlers the arms of a branch on its error.
"""

from __future__ import annotations

import builtins
from collections.abc import Generator, Iterator
from typing import Any

from torch import fx

from astfx.capture import arguments, hazards, kinds, lifting, objects, raising, settling, write_through
from astfx.capture.ages import Past
from astfx.capture.blocks import Block, Staged
from astfx.capture.forks import RESULT, Fork
from astfx.capture.journal import Changes, Contents, Flag, Knowledge, Moved, Slot
from astfx.capture.limits import Limit, Retrace, RunTimeError, Signal, is_models_own
from astfx.capture.scopes import Construct, Scope
from astfx.capture.scratch import Scratch
from astfx.capture.values import UNBOUND, GraphValue, Lost
from astfx.ir import checks


class Probe(RunTimeError):
    """Raised in place of the body, to stand for an error of its nodes."""


class Protection(Construct):
    """One `try` statement, or one `with` whose manager may react to an error.

    `passes` yields once for each time that the statement is to run. While `probe` is set, the run is an error path.
    """

    def __init__(self, scope: Scope, can_repeat: bool, reacts_to: Any = Exception) -> None:
        self._reacts_to = reacts_to
        self._clause = self._done = 0  # the `except` clause that is being matched, and the last one that was traced
        self._scope, self._trace, self._can_repeat = scope, scope.trace, can_repeat
        self._site = self._trace.site()
        self._scratch: Scratch | None = None
        self.probe: Probe | None = None
        self.is_failing = False
        """Whether an exception has left the body on this run."""
        self.is_manager = self._may_swallow = False
        self.always_runs = False
        """Whether the handler is a `finally` or an `__exit__`."""
        if not can_repeat and self._site in self._trace.plan.watched:
            self._watch(scope.variables)
        self.start()

    def start(self) -> None:
        trace = self._trace
        self._mark, self._parent, self._start = self._scope.mark(), trace.block, len(trace.block.nodes)
        self._abandoned = len(trace.errors.abandoned)
        if self._reacts_to:
            trace.errors.protections.append(self)
        self._body: list[fx.Node] | None = None
        self._after = Block(follows=self._parent)
        self._error: BaseException | None = None
        self._is_trying_out = False

    def end_body(self, error: BaseException | None) -> None:
        """From here the normal path goes on in a block of its own, if there will be other paths."""
        trace = self._trace
        self._suspended = (
            trace.errors.protections[trace.errors.protections.index(self) + 1 :]
            if self in trace.errors.protections
            else []
        )
        trace.errors.protections = [each for each in trace.errors.protections if each is not self]
        if isinstance(error, RunTimeError) and error.value is not None:
            raising.record_raise(trace, error)
            error.value = None
        if error is None or is_models_own(error):
            write_through.flush(trace)
        if self._scratch is not None:
            trace.errors.watchers.remove(self._scratch)
        if error is not None and not is_models_own(error):
            return
        nodes = self._parent.nodes[self._start :]
        if trace.block is self._parent and nodes and hazards.may_raise(trace, nodes, self._reacts_to):
            self._body, self._touched = nodes, trace.journal.touched_since(self._mark)
            for changes in trace.errors.abandoned[
                self._abandoned :
            ]:  # the paths that raise are those that handlers see
                for key, change in changes.items():
                    if key not in self._touched or objects.same(*self._touched[key][1:]):
                        self._touched[key] = change
            trace.block = self._after
            self.is_staged = True

    def selects(self, wanted: Any) -> bool:
        """Whether this error path is the one through the `except` clause that comes next."""
        self._clause += 1
        if self._clause <= self._done or not hazards.may_raise(self._trace, self._body or (), wanted):
            return False
        self._done, self._wanted = self._clause, wanted
        return True

    def takes(self, error: BaseException) -> bool:
        if self.is_staged or self._scope.open[-1] is not self:
            self._error = self._scope.join_deferred(error)
            return True
        return False

    def takes_fault(self, error: BaseException) -> bool:
        """While a handler is only tried out, a limit of the tracer is just one more outcome."""
        if not self._is_trying_out or not isinstance(error, (Limit, Exception)):
            return False
        self._fault = True
        self._may_swallow = self.is_manager and isinstance(error, Limit)
        return True

    def passes(self) -> Iterator[None]:
        scope, trace = self._scope, self._trace
        scope.open.append(self)
        while True:
            yield
            if self._body is None:
                scope.close(self)
                if self._error is not None:
                    raise self._error
                return
            error = scope.join_deferred(self._error)
            write_through.flush(trace)
            trace.block = self._parent
            normal = trace.journal.rewind(self._mark)
            clauses = yield from self._try_out(error)
            if clauses and self._suspended:
                trace.limit("a generator is suspended inside `try` while a handler around it has to be staged")
            if not clauses or self._scratch is not None:
                break
            if not self._can_repeat:
                trace.plan.watched.add(self._site)
                trace.signal(Retrace())
            self._repeat()
        scope.touch()
        if clauses:
            yield from self._stage(clauses, normal, error)
        else:
            self._resume_normal_path(normal)
            self._end(error)

    def _resume_normal_path(self, changes: Changes) -> None:
        self._trace.journal.redo(changes.values())
        self._trace.block.nodes += self._after.nodes
        for suspended in self._suspended:  # going back to this mark has undone theirs
            suspended._mark = suspended._scope.mark()

    def _end(self, error: BaseException | None) -> None:
        self.probe = None
        self._scope.open.pop()
        if error is not None:
            raise error

    def _repeat(self) -> None:
        """Start again, in such a way that handlers can read what the body assigns."""
        trace, past = self._trace, self._trace.past(self._mark)
        del trace.block.nodes[self._start :]
        touched = [
            change.slot
            for change in self._touched.values()
            if not _is_bookkeeping(change.slot) and past.has_slot(change.slot)
        ]
        for slot in touched:
            if isinstance(slot, Contents):
                lifting.move(trace, slot.owner)
        self._watch([slot for slot in touched if not isinstance(slot, Contents)])
        self.is_staged = False
        self.start()

    def _watch(self, slots: list[Slot]) -> None:
        moves_objects = self._site in self._trace.plan.objects_watched
        for slot in slots if moves_objects else ():
            if objects.is_record(slot.read()) and not self._trace.ages.is_outside(slot.read()):
                lifting.escape(self._trace, slot.read())  # before the body, which may fail before it gets to it
        self._scratch = Scratch(self._trace, slots, moves_objects)
        self._trace.errors.watchers.append(self._scratch)

    def _enter_error_path(self, error: GraphValue, past: Past | None = None) -> None:
        trace = self._trace
        gone = Lost(self._complain)
        for slot, before, after in self._touched.values():
            if isinstance(slot, Knowledge):
                trace.journal.store(slot, UNBOUND)
            elif (
                not _is_bookkeeping(slot) and not objects.same(before, after) and (past is None or past.has_slot(slot))
            ):
                if (
                    isinstance(slot, Contents)
                    and id(slot.owner) in trace.arguments.origins
                    and arguments.is_written_through(after)
                ):
                    trace.journal.store(slot, Moved(trace.value_of(trace.arguments.origins[id(slot.owner)].node)))
                elif not isinstance(slot, Contents) or not trace.ages.is_outside(slot.owner):
                    trace.journal.store(slot, Moved(gone) if isinstance(slot, Contents) else gone)
        if self._scratch is not None:
            self._scratch.load(gone)
        trace.kinds.set(error.node, kinds.SOMETHING)
        self.probe, self._error, self._clause, self._wanted, self._fault = Probe(error), None, 0, None, False

    def _complain(self) -> None:
        trace = self._trace
        if not self._is_trying_out and self._site not in trace.plan.objects_watched:
            trace.plan.objects_watched.add(self._site)
            trace.signal(Retrace())
        trace.limit(
            "a handler reads an object that the body may have changed before it failed", fix="assign it in the handler"
        )

    def _try_out(self, error: BaseException | None) -> Any:
        """Run each error path and throw it away. Gives what each clause catches, by number, unless none shows."""
        scope, trace = self._scope, self._trace
        clauses: dict[int, Any] = {}
        shows, depth = False, (len(scope.open), len(scope.loops), len(trace.open_sites))
        trials = trace.errors.trials
        is_quiet = error is None and not hazards.may_raise(trace, self._after.nodes)
        is_quiet = is_quiet and not hazards.effects_in(trace, self._after.nodes)
        self._done, self._is_trying_out = 0, True
        watchers, trace.errors.watchers = trace.errors.watchers, []
        trace.errors.trials += 1
        while not self.always_runs or not clauses:
            scope.touch()
            path = trace.block = Block()
            self._enter_error_path(trace.compute(_error))
            yield
            if self._fault:
                trace.failure, trace.errors.trials = None, trials + 1
                del scope.open[depth[0] :], scope.loops[depth[1] :], trace.open_sites[depth[2] :]
            error = scope.join_deferred(self._error)
            write_through.flush(trace)
            changes = trace.journal.rewind(self._mark)
            trace.block = self._parent
            if self._wanted is None and not self.always_runs:
                break
            clauses[self._done] = Exception if self.always_runs else self._wanted
            if self._fault:
                shows |= self._may_swallow or not (self.always_runs and is_quiet)
            else:
                shows |= not self._passes_error_on(error) or bool(hazards.effects_in(trace, path.nodes))
                shows |= self.always_runs and hazards.may_raise(trace, path.nodes)
                trace.errors.abandoned.append(
                    {key: change for key, change in changes.items() if not _is_lost(change.after)}
                )
        self.probe, self._is_trying_out, trace.errors.watchers = None, False, watchers
        trace.errors.trials -= 1
        return clauses if shows else {}

    def _passes_error_on(self, error: BaseException | None) -> bool:
        """A library's own error that is raised again with a fuller message counts as the same."""
        assert self.probe is not None
        if isinstance(error, RunTimeError):
            return objects.same(error.value, self.probe.value)
        return type(error) is self._wanted and not hasattr(builtins, self._wanted.__name__)

    def _stage(self, clauses: dict[int, Any], normal: Changes, error: BaseException | None) -> Iterator[None]:
        scope, trace = self._scope, self._trace
        del trace.block.nodes[self._start :]
        trace.block.nodes += self._scratch.prologue.nodes if self._scratch else []
        staged = Staged("try", [Block(self._body or ())], self._site)
        trace.add_region(staged)
        caught = trace.add_result(staged, [None])
        trace.kinds.types.pop(caught.node, None)
        trace.facts.forget(caught.node)
        selector = lifting.spare(trace, checks.handler_for, caught, *clauses.values())
        trace.spare.discard(selector.node)  # only now: an outer scratch must keep what the failing node left in it
        numbers = list(clauses)
        try:
            taken = settling.decide(trace, selector)
        except RunTimeError:  # no clause takes the example's error
            self._end(None)
            raise
        if type(taken) is int:
            if taken == 0:
                self._resume_normal_path(normal)
            else:
                error = yield from self._handler(numbers[taken - 1], caught, trace.past(self._mark))
            self._end(error)
            return
        fork = Fork(trace, selector, len(clauses) + 1, scope.touch, self._mark)
        fork.enter(0)
        self._resume_normal_path(normal)
        fork.leave(error)
        for index, number in enumerate(numbers, 1):
            past = trace.past(self._mark)
            fork.enter(index)
            fork.leave((yield from self._handler(number, caught, past)))
        self._end(None)
        fork.join()

    def _handler(self, number: int, caught: GraphValue, past: Past) -> Generator[None, None, BaseException | None]:
        """Run the error path through one clause, and give the exception that ends it."""
        self._done = number - 1
        self._enter_error_path(caught, past)
        yield
        return self._scope.join_deferred(self._error)


def _is_bookkeeping(slot: Slot) -> bool:
    return isinstance(slot, (Knowledge, Flag)) or slot.name is RESULT


def _is_lost(value: Any) -> bool:
    return isinstance(value.home if isinstance(value, Moved) else value, Lost)


def _error() -> None:
    """The target of the stand-in for an error."""


def is_signal_or_fault(error: BaseException | None) -> bool:
    """Whether no handler of the model's may catch it."""
    return error is not None and (
        isinstance(error, (Signal, RunTimeError)) or not (is_models_own(error) or isinstance(error, GeneratorExit))
    )
