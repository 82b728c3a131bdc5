"""The `Frame` of `astfx.runtime.protocol`, for a function that runs under a trace.

Rewritten code calls these methods in place of its control flow (docs/rewriting.md has the forms). Each hands over to
the construct that does the work: `branches`, `loops`, `handlers` or `contexts`. Exits are explained in `activations`.

Every arm and loop body stands in `with frame:`. That is where an exception of the model's is stopped if it ends only
one path of a staged construct, so that the other paths can still be traced.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator

from astfx.capture.builder import folding
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.activations import MOST_DEFERRED, Activation, Construct
from astfx.capture.interpreter.control.branches import Branch
from astfx.capture.interpreter.control.contexts import Managed
from astfx.capture.interpreter.control.exit_stacks import ManagedStack
from astfx.capture.interpreter.control.forks import Fork
from astfx.capture.interpreter.control.handlers import Probe, Protection, is_signal_or_fault
from astfx.capture.interpreter.control.loops import Loop, While, source_of
from astfx.capture.state import native
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.journal import Register
from astfx.capture.state.signals import Stopped
from astfx.capture.state.trace import Trace
from astfx.runtime.protocol import Thunk
from astfx.value import Value


class _Boundary(Construct):
    """The body of a `try` or a `finally`. No branch stays deferred beyond it."""


class Frame(Activation):
    def __init__(self, trace: Trace, variables: Thunk, code: types.CodeType) -> None:
        super().__init__(trace, variables, code)
        self._depths: list[int] = []  # for each `with frame`, how many constructs were open
        self._ended: list[Loop] = []  # the loops between their last iteration and `exhausted` or `end_loop`
        self._overridden = False  # an exit in a `finally` has cancelled the exception in flight
        self._stopped: StopIteration | None = None  # a `for` statement would swallow it, so the next call raises it

    def _raise_stopped(self) -> None:
        stopped, self._stopped = self._stopped, None
        if stopped is not None:
            raise stopped

    def __enter__(self) -> Frame:
        self._raise_stopped()
        if not self._depths:
            self.trace.python.activations[self] = None
        self._depths.append(len(self.open))
        return self

    def __exit__(self, cls: object, raised: BaseException | None, traceback: object) -> bool:
        depth = self._depths.pop()
        if not self._depths:
            del self.trace.python.activations[self]
        if raised is None:
            if not self._depths:
                self._end()
            return False
        if not is_models_own(raised):
            owner = self.open[depth - 1] if 0 < depth <= len(self.open) else None
            return isinstance(owner, Protection) and owner.takes_fault(raised)
        overridden, self._overridden = self._overridden, False
        error = None if overridden else self.unwind(raised, depth)
        if error is not None and depth and any(type(entry) is not Fork for entry in self.open):
            error = None if self.innermost(Construct).takes(error) else error
        elif error is not None:
            error = self.join_deferred(error)
        if error is None and not self._depths:
            self._end()
        if error is not None and error is not raised:
            raise error
        return error is None

    def _end(self) -> None:
        if self.running.value is not False and self.live():
            self.return_(None)
        if self.open:
            self.join_deferred()

    def return_(self, value: Value) -> None:
        # With no mark since the call began, nothing can go back to these slots, so the journal is skipped.
        if self.born == self.trace.journal.clock and not self.loops:
            self.value.value, self.running.value, self.unreturned.value = value, False, False
            return
        self.set(self.value, value)
        for flag in self.flags():
            self.set(flag, False)

    def break_(self) -> None:
        loop = self.loops[-1]
        loop.may_end = True
        for flag in (self.running, loop.going, loop.unbroken):
            self.set(flag, False)

    def continue_(self) -> None:
        self.set(self.running, False)

    def live(self) -> bool:
        running = self.running.value
        if running is False or (running is True and len(self.open) <= MOST_DEFERRED):
            return running
        if len(self.open) > MOST_DEFERRED and all(type(entry) is Fork for entry in self.open[-MOST_DEFERRED - 1 :]):
            self.join_deferred(floor=self._depths[-1] if self._depths else 0)
        return self.running.value is True or self.go_on_if(self.running)

    def result(self) -> Value:
        return self.value.value

    def if_(self, test: Value) -> bool:
        test = forks.truth(self.trace, test)
        branch = Branch(self)
        self.open.append(branch)
        return branch.test(test)

    def elif_(self, test: Callable[[], Value]) -> bool:
        return self.innermost(Branch).elif_(test)

    def else_(self) -> bool:
        return self.innermost(Branch).else_()

    def end_if(self) -> None:
        self.innermost(Branch).end()

    def for_(self, iterable: Value, orelse: bool = False) -> Iterable[Value]:
        return self._iterations(Loop(self, source_of(self.trace, iterable)))

    def while_(self, test: Callable[[], Value], orelse: bool = False) -> Iterable[Value]:
        return self._iterations(Loop(self, While(test)))

    def _iterations(self, loop: Loop) -> Iterator[Value]:
        try:
            yield from loop.iterations()
        except Stopped as stopped:
            self._stopped = stopped.error
            return
        self._ended.append(loop)

    def exhausted(self) -> bool:
        self._raise_stopped()
        loop = self._ended.pop()
        runs = self.if_(loop.unbroken.value)
        if runs:
            self.assume_running()
        return runs

    def end_loop(self) -> None:
        self._raise_stopped()
        if self._ended:
            self._ended.pop()
        else:
            self.end_if()

    def with_(self, manager: Value) -> Managed:
        is_stack = type(manager) is contextlib.ExitStack
        return (ManagedStack if is_stack else Managed)(self, manager)

    def try_(self) -> Iterator[None]:
        # contextlib's handlers only pass errors between a `with` and a generator, whose own `try` answers for them.
        reacts_to = () if self.is_contextlibs else Exception
        try:
            yield from Protection(self, not self.is_generator, reacts_to).passes()
        except Stopped as stopped:
            self._stopped = stopped.error
        if self._stopped is not None:
            yield

    def protected(self) -> _Protected:
        return _Protected(self, self.innermost(Protection))

    def catches(self, kinds: Value) -> Value:
        error, protection = sys.exc_info()[1], self._protection()
        if error is not None and protection is not None and error is protection.probe:
            return (
                Probe
                if protection.selects(folding.require(self.trace, kinds, "the class in an `except` clause"))
                else ()
            )
        return () if is_signal_or_fault(error) else kinds

    def _protection(self) -> Protection | None:
        return next((entry for entry in reversed(self.open) if isinstance(entry, Protection)), None)

    def caught(self, error: Value = None) -> Value:
        self.assume_running()
        return error.value if isinstance(error, Probe) else error

    @contextlib.contextmanager
    def cleanup(self) -> Iterator[None]:
        in_flight = None if (error := sys.exc_info()[1]) is self.trace.callers_error else error
        protection = self._protection()
        is_tracers_own = in_flight is not None and is_signal_or_fault(in_flight) and not is_models_own(in_flight)
        if is_tracers_own or protection is None:
            self.running.value = True
            yield
            return
        protection.always_runs = True
        pending = [(register, register.value) for register in (*self.flags(), self.value)]
        self.assume_running()
        with _Bounded(self):
            yield
        protection.may_swallow |= self.running.value is not True
        # Where the clause exits, it cancels the error.
        if self.running.value is not True and protection.is_failing and in_flight is not None:
            forks.branch(self.trace, self.running.value, lambda: native.throw(in_flight), lambda: None)
            self.set(self.running, False)
            self._overridden = True
        forks.branch(self.trace, self.running.value, lambda: self._restore(pending), lambda: None)

    def _restore(self, pending: list[tuple[Register, Value]]) -> None:
        for register, value in pending:
            self.set(register, value)


class _Bounded:
    """Surrounds a `_Boundary`'s statements, and joins the forks that were deferred among them."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def __enter__(self) -> None:
        self._frame.open.append(_Boundary())
        self._depth = len(self._frame.open)

    def _close(self, raised: BaseException | None) -> BaseException | None:
        frame = self._frame
        if raised is not None and not is_models_own(raised):
            return raised
        error = frame.join_deferred(frame.unwind(raised, self._depth))
        frame.open.pop()
        return error

    def __exit__(self, cls: object, raised: BaseException | None, traceback: object) -> bool:
        error = self._close(raised)
        if error is not None and error is not raised:
            raise error
        return error is None


class _Protected(_Bounded):
    """Surrounds the body of a `try`. On an error path it raises the probe in place of running the body."""

    def __init__(self, frame: Frame, protection: Protection) -> None:
        super().__init__(frame)
        self._protection = protection

    def __enter__(self) -> None:
        self._protection.is_failing = self._protection.probe is not None
        if self._protection.probe is not None:
            raise self._protection.probe
        super().__enter__()

    def _close(self, raised: BaseException | None) -> BaseException | None:
        error = super()._close(raised)
        self._protection.is_failing = error is not None
        return self._protection.end_body(error)
