"""The state of one running function: its variables, its pending exits, and the constructs that are open in it.

Rewritten code never jumps. `return`, `break` and `continue` only clear flags, and the statements after a possible exit
stand under `if frame.live():`, which asks for `running`.

    exit        clears
    continue    running
    break       running, and `going` and `unbroken` of the innermost loop
    return      running, unreturned, and `going` and `unbroken` of all loops; it also stores `value`

Flags are journaled like variables, so a fork undoes and merges them.

    if x.sum() > 0:
        return x
    y = f(x)

The first arm ends with `running` False. Joining here would make `running` a graph value, and `f(x)` would need a second
branch on it. So the fork is *deferred*: it stays on `open` with its other arm entered, the rest of the block is traced
into that arm, and `join_deferred` joins it where the block ends.

Each deferred fork nests the graph one level deeper. When more than `MOST_DEFERRED` pile up they are joined, and
`go_on_if` defers one fork on the merged flag in their place. So a long run of exits becomes a flat row of branches.
"""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Iterable
from typing import Protocol, TypeVar

from astfx import structures
from astfx.capture.builder.side_effects import write_through
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.forks import RESULT, Fork
from astfx.capture.state import objects
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.journal import Flag, Global, Mark, Register, Slot, Variable
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNSET, GraphValue
from astfx.runtime.protocol import Thunk
from astfx.value import Value

MOST_DEFERRED = 3

C = TypeVar("C", bound="Construct")


class Construct:
    """A statement that has begun and not ended: an `if`, a loop, a `try` or a `with`."""

    is_staged = False

    def takes(self, error: BaseException) -> bool:
        """Offer an exception that ends the construct's current arm or iteration. True swallows it."""
        return False


class LoopFlags(Protocol):
    """What exits need of a loop whose body is running."""

    going: Flag
    """Whether there may be another iteration."""
    unbroken: Flag
    """Whether the loop's `else` is to run."""
    may_end: bool
    """Whether any path leaves the loop other than by `return`."""


class Activation(structures.Internal):
    """`variables` is the lambda that closes over all that the function assigns. A comprehension has none."""

    def __init__(self, trace: Trace, variables: Thunk | None = None, code: types.CodeType | None = None) -> None:
        self.trace = trace
        born = self.born = trace.journal.clock
        self.running = Flag(True, "running", born)
        self.unreturned = Flag(True, "unreturned", born)
        self.value = Register(UNSET, RESULT, born)
        self.open: list[Construct | Fork] = []
        """Outermost first. Each fork is deferred within the construct below it, and has one arm entered."""
        self.loops: list[LoopFlags] = []
        """The loops whose body is running, outermost first."""
        self._thunk, self._code = variables, code
        self._variables: list[Slot] | None = None
        if (
            code is not None
            and variables is not None
            and (variables.__code__.co_names or not set(code.co_freevars).isdisjoint(variables.__code__.co_freevars))
        ):
            for slot in self.variables:  # it assigns variables that are not its own
                trace.journal.touch(slot)

    @property
    def variables(self) -> list[Slot]:
        if self._variables is None:
            self._variables = []
            if self._code is not None and self._thunk is not None:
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
        """The activations that may run while a construct of this one is open, as a `with` body does at a `yield`."""
        if not self.is_generator:
            return [self]
        return [activation for activation in self.trace.python.activations if not activation.is_contextlibs]

    def holds(self) -> Iterable[object]:
        return self._thunk, self.value.value, *self.open

    def touch(self) -> None:
        """Save the variables in the journal. Call it after each mark or rewind, since assignments are not observed."""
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

    def set(self, register: Register, value: Value) -> None:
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
        """Whether to trace what comes next, which runs only while the flag is True. It may defer a fork."""
        holds = forks.truth(self.trace, flag.value)
        if type(holds) is bool:
            self.set(flag, holds)
        else:
            self.open.append(self.fork_on(flag))
        if holds is not False:
            self.assume_running()
        return holds is not False

    def join_deferred(self, error: BaseException | None = None, floor: int = 0) -> BaseException | None:
        """Join the deferred forks on top of `open`, down to `floor` entries.

        `error` is the exception that ended the innermost arm, if one did. It becomes a node in that arm. The result is
        None if some path goes on, and otherwise the exception for the caller to raise.
        """
        while len(self.open) > floor and isinstance(fork := self.open[-1], Fork):
            self.open.pop()
            fork.leave(error)
            error = fork.try_join()
        return error

    def unwind(self, error: BaseException | None, depth: int) -> BaseException | None:
        """Close what an exception has cut short, down to `depth` entries. Gives the error unless an arm took it."""
        if error is None or not is_models_own(error):
            return error
        kept: list[Fork] = []
        while len(self.open) > depth:
            entry = self.open[-1]
            if isinstance(entry, Fork):
                if error is None:
                    kept.append(entry)
                    self.open.pop()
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

    def innermost(self, cls: type[C]) -> C:
        """The innermost open construct of this class."""
        return next(entry for entry in reversed(self.open) if isinstance(entry, cls))
