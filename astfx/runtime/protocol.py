"""The contract between rewritten code and a tracer. docs/rewriting.md shows the code that makes these calls."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Protocol, TypeAlias

from astfx.value import Value

Thunk: TypeAlias = Callable[[], Value]
"""An expression of the user's, wrapped in a lambda so that the callee decides whether and when it runs."""

Shape: TypeAlias = "tuple[Shape | str | None, ...]"
"""One entry per target of an unpacking: None for a plain one, "*" for the starred one, a Shape for a nested one."""

Targets: TypeAlias = "str | tuple[Targets, ...] | None"
"""The variables that an assignment binds: a name, a tuple of targets, or None for any other target."""


class Frame(Protocol):
    """The control flow of one call of a rewritten function.

    A frame is also a re-entrant context manager. It is entered around the function's body and around each arm, where
    a tracer may swallow an exception that belongs to a staged arm.
    """

    def __enter__(self) -> Frame: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> bool | None: ...

    def return_(self, value: Value, /) -> None:
        """Note a `return`. Like `break_` and `continue_`, it only sets state and falls through."""

    def break_(self) -> None:
        """Note a `break`."""

    def continue_(self) -> None:
        """Note a `continue`."""

    def live(self) -> bool:
        """Whether to run the statements that follow a possible exit."""

    def result(self) -> Value:
        """The function's return value. Called after the outermost `with` has ended."""

    def if_(self, test: Value, /) -> bool:
        """Open a branch, and say whether to run its first arm."""

    def elif_(self, test: Thunk, /) -> bool:
        """Whether to run the next arm of the open branch."""

    def else_(self) -> bool:
        """Whether to run the last arm. Not called for a branch without `else`."""

    def end_if(self) -> None:
        """Close the branch."""

    def for_(self, iterable: Value, /, orelse: bool = False) -> Iterable[Value]:
        """Open a loop, and give the target's value for each iteration."""

    def while_(self, test: Thunk, /, orelse: bool = False) -> Iterable[object]:
        """Open a loop, and give one unused item for each iteration."""

    def exhausted(self) -> bool:
        """Whether to run the loop's `else`, in which `break` and `continue` belong to the enclosing loop."""

    def end_loop(self) -> None:
        """Close the loop."""

    def with_(self, manager: Value, /) -> AbstractContextManager[Value]:
        """Stand in for one item of a `with`. A suppressed exception clears any pending exit."""

    def try_(self) -> Iterable[object]:
        """Give one unused item for each time that the `try` statement is to run."""

    def protected(self) -> AbstractContextManager[object]:
        """Surround the body of a `try`."""

    def catches(self, kinds: Value, /) -> Value:
        """What an `except` clause is to match."""

    def caught(self, error: Value = None, /) -> Value:
        """Start a handler, clearing any pending exit, and give the value for its `as` name."""

    def cleanup(self) -> AbstractContextManager[object]:
        """Surround a `finally` body, setting the pending exit aside.

        An exit inside overrides the pending one, and the enclosing `with frame` then swallows the exception in flight.
        """


class Stager(Protocol):
    """A running trace. Each method stands in for the function of the same name in `v1`, which documents it."""

    def frame(self, variables: Thunk, /) -> Frame: ...
    def if_else(self, test: Value, then: Thunk, otherwise: Thunk, /) -> Value: ...
    def and_(self, first: Value, /, *rest: Thunk) -> Value: ...
    def or_(self, first: Value, /, *rest: Thunk) -> Value: ...
    def all_of(self, first: Value, /, *rest: Thunk) -> Value: ...
    def any_of(self, first: Value, /, *rest: Thunk) -> Value: ...
    def chain(self, first: Value, /, *links: Any) -> Value: ...
    def holds(self, test: Value, message: Thunk | None, /) -> bool: ...
    def bind(self, variable: Thunk, value: Value, /) -> Value: ...
    def comprehension(self, kind: str, items: Generator[Value, None, None], /) -> Value: ...
    def generator(self, items: Generator[Value, None, None], /) -> Value: ...
    def over(self, iterable: Value, /) -> Iterable[Value]: ...
    def when(self, test: Value, /) -> Iterable[object]: ...

    def bound(self, value: Value, /) -> Value: ...
    def attr(self, owner: Value, name: str, /) -> Value: ...
    def method(self, owner: Value, name: str, /) -> Value: ...
    def callee(self, function: Value, /) -> Value: ...
    def starred(self, function: Value, /) -> Value: ...
    def star(self, iterable: Value, /) -> Value: ...
    def keywords(self, mapping: Value, /) -> Value: ...
    def of(self, owner: Value, augmented: bool, /) -> Value: ...
    def at(self, container: Value, augmented: bool, /) -> Value: ...
    def binary(self, name: str, left: Value, right: Value, /) -> Value: ...
    def unary(self, name: str, operand: Value, /) -> Value: ...
    def field(self, value: Value, conversion: str, spec: Value, /) -> Value: ...
    def join(self, *parts: Value) -> Value: ...
    def display(self, kind: str, items: list[Value], /) -> Value: ...
    def mapping(self, *entries: tuple[Value, ...]) -> Value: ...
    def unpack(self, value: Value, shape: Shape, /) -> Value: ...
    def unpacking(self, items: Iterable[Value], shape: Shape, /) -> Iterable[Value]: ...
    def assigned(self, targets: Targets, value: Value, /) -> None: ...
    def received(self, parameters: Targets, values: tuple[Value, ...], /) -> None: ...
    def exception(self, error: Value, /) -> Value: ...
