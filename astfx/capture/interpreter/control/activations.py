"""The state of one running function: its variables, its pending exits, and the constructs that are open in it.

An exit only clears flags. When one arm of a staged branch exits, the branch stays open (it is *deferred*) and the rest
of the block is traced into its other arm. When too many pile up they are joined, and the rest runs under a branch on
the merged flag, so that a long run of exits is a flat row.
"""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Iterable
from typing import Any

from astfx import structures
from astfx.capture.builder.side_effects import write_through
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.forks import RESULT, Fork
from astfx.capture.state import objects
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.journal import Flag, Global, Mark, Register, Slot, Variable
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNSET, GraphValue

MOST_DEFERRED = 3


class Construct:
    """An entry of `Activation.open`."""

    is_staged = False

    def takes(self, error: BaseException) -> bool:
        """Offer an exception that ends the construct's current arm or round. True swallows it."""
        return False


class Activation(structures.Internal):
    def __init__(self, trace: Trace, variables: Any = None, code: types.CodeType | None = None) -> None:
        self.trace = trace
        born = self.born = trace.journal.clock
        self.running = Flag(True, "running", born)
        self.unreturned = Flag(True, "unreturned", born)
        self.value = Register(UNSET, RESULT, born)
        self.open: list[Any] = []
        self.loops: list[Any] = []
        """The loops whose body is running. Each has the flags `going` and `unbroken`."""
        self._thunk, self._code = variables, code
        self._variables: list[Slot] | None = None
        if code is not None and (
            variables.__code__.co_names or not set(code.co_freevars).isdisjoint(variables.__code__.co_freevars)
        ):
            for slot in self.variables:  # it assigns variables that are not its own
                trace.journal.touch(slot)

    @property
    def variables(self) -> list[Slot]:
        if self._variables is None:
            self._variables = []
            if self._code is not None:
                thunk, free = self._thunk, self._code.co_freevars
                for name, cell in zip(thunk.__code__.co_freevars, thunk.__closure__ or ()):
                    self._variables.append(Variable(cell, name, None if name in free else self.born))
                self._variables += [Global(thunk.__globals__, name) for name in thunk.__code__.co_names]
        return self._variables

    @property
    def is_generator(self) -> bool:
        return self._code is not None and bool(self._code.co_flags & inspect.CO_GENERATOR)

    @property
    def is_contextlibs(self) -> bool:
        return self._code is not None and self._code.co_filename == contextlib.__file__

    def interleaved(self) -> list[Activation]:
        """The scopes whose code may run while a construct of this one is open, as a `with` body does at a `yield`."""
        if not self.is_generator:
            return [self]
        return [activation for activation in self.trace.python.activations if not activation.is_contextlibs]

    def holds(self) -> Iterable[Any]:
        return self._thunk, self.value.value, *self.open

    def touch(self) -> None:
        journal, names = self.trace.journal, self.trace.variable_names
        for slot in self.variables:
            journal.touch(slot)
            value = slot.read()
            if type(value) is GraphValue:
                names.setdefault(value.node, slot.name)

    def mark(self) -> Mark:
        write_through.flush(self.trace)  # the nodes after a mark may be discarded
        mark = self.trace.journal.mark()
        self.touch()
        return mark

    def flags(self) -> list[Flag]:
        return [self.running, self.unreturned, *(flag for loop in self.loops for flag in (loop.going, loop.unbroken))]

    def set(self, register: Register, value: Any) -> None:
        if register.value is not value:
            self.trace.journal.store(register, value)

    def assume_running(self) -> None:
        """On this path no exit has happened."""
        for flag in self.flags():
            self.set(flag, True)
        self.set(self.value, UNSET)

    def fork(self, test: GraphValue) -> Fork:
        return Fork(self.trace, test, touch=self.touch)

    def fork_on(self, flag: Flag) -> Fork:
        """Open a branch on a flag, and enter the arm where it is True."""
        test, fork = flag.value, self.fork(flag.value)
        fork.enter(0)
        for each in (flag, *self.flags()):
            if objects.same(each.value, test):
                self.set(each, False)
        fork.leave()
        fork.enter(1)
        self.set(flag, True)
        return fork

    def go_on_if(self, flag: Flag) -> bool:
        """Whether to trace what comes next, which runs only while the flag is True."""
        holds = forks.truth(self.trace, flag.value)
        if type(holds) is bool:
            self.set(flag, holds)
        else:
            self.open.append(self.fork_on(flag))
        if holds is not False:
            self.assume_running()
        return holds is not False

    def join_deferred(self, error: BaseException | None = None, floor: int = 0) -> BaseException | None:
        """Join the deferred branches on top of `open`. Gives `error`, which ended the code, unless one took it."""
        while len(self.open) > floor and type(self.open[-1]) is Fork:
            fork = self.open.pop()
            fork.leave(error)
            error = fork.try_join()
        return error

    def unwind(self, error: BaseException | None, depth: int) -> BaseException | None:
        """Close what an exception has cut short, down to `depth` entries. Gives the error unless an arm took it."""
        if error is None or not is_models_own(error):
            return error
        kept: list[Any] = []
        while len(self.open) > depth:
            entry = self.open[-1]
            if type(entry) is Fork:
                if error is None:
                    kept.append(self.open.pop())
                else:
                    error = self.join_deferred(error, len(self.open) - 1)
            elif entry.is_staged:
                self.trace.unsupported("an exception leaves a staged construct that is nested too deeply to catch it")
            else:
                self.open.pop()
                if self.loops and self.loops[-1] is entry:
                    self.loops.pop()
        self.open += reversed(kept)
        return error

    def close(self, construct: Construct) -> None:
        """Take a construct that staged nothing off `open`. Branches deferred inside it stay open."""
        if self.open[-1] is construct:
            self.open.pop()
        else:
            self.open.remove(construct)

    def innermost(self) -> Any:
        return next(entry for entry in reversed(self.open) if type(entry) is not Fork)
