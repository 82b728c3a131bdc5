"""The contract between rewritten code and a tracer. docs/rewriting.md shows the code that makes these calls."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Protocol, TypeAlias

Thunk: TypeAlias = Callable[[], Any]
# One entry per target of an unpacking: None for a plain one, "*" for the starred one, a Shape for a nested one.
Shape: TypeAlias = "tuple[Shape | str | None, ...]"


class Frame(Protocol):
    """The control flow of one call of a rewritten function.

    A frame is also a re-entrant context manager. It is entered around the function's body and around each arm, where
    a tracer may swallow an exception that belongs to a staged arm.
    """

    def __enter__(self) -> Frame: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> bool | None: ...

    def return_(self, value: Any, /) -> None:
        """Note a `return`. Like `break_` and `continue_`, it only sets state and falls through."""

    def break_(self) -> None:
        """Note a `break`."""

    def continue_(self) -> None:
        """Note a `continue`."""

    def live(self) -> bool:
        """Whether to run the statements that follow a possible exit."""

    def result(self) -> Any:
        """The function's return value. Called after the outermost `with` has ended."""

    def if_(self, test: Any, /) -> bool:
        """Open a branch, and say whether to run its first arm."""

    def elif_(self, test: Thunk, /) -> bool:
        """Whether to run the next arm of the open branch."""

    def else_(self) -> bool:
        """Whether to run the last arm. Not called for a branch without `else`."""

    def end_if(self) -> None:
        """Close the branch."""

    def for_(self, iterable: Any, /, orelse: bool = False) -> Iterable[Any]:
        """Open a loop, and give the target's value for each round."""

    def while_(self, test: Thunk, /, orelse: bool = False) -> Iterable[Any]:
        """Open a loop, and give one unused item for each round."""

    def exhausted(self) -> bool:
        """Whether to run the loop's `else`, in which `break` and `continue` belong to the enclosing loop."""

    def end_loop(self) -> None:
        """Close the loop."""

    def with_(self, manager: Any, /) -> AbstractContextManager[Any]:
        """Stand in for one item of a `with`. A suppressed exception clears any pending exit."""

    def try_(self) -> Iterable[Any]:
        """Give one unused item for each time that the `try` statement is to run."""

    def protected(self) -> AbstractContextManager[Any]:
        """Surround the body of a `try`."""

    def catches(self, kinds: Any, /) -> Any:
        """What an `except` clause is to match."""

    def caught(self, error: Any = None, /) -> Any:
        """Start a handler, clearing any pending exit, and give the value for its `as` name."""

    def cleanup(self) -> AbstractContextManager[Any]:
        """Surround a `finally` body, setting the pending exit aside.

        An exit inside overrides the pending one, and the enclosing `with frame` then swallows the exception in flight.
        """


class Stager(Protocol):
    """A running trace. Each method stands in for the function of the same name in `v1`, which documents it."""

    def frame(self, variables: Thunk, /) -> Frame: ...
    def if_else(self, test: Any, then: Thunk, otherwise: Thunk, /) -> Any: ...
    def and_(self, first: Any, /, *rest: Thunk) -> Any: ...
    def or_(self, first: Any, /, *rest: Thunk) -> Any: ...
    def all_of(self, first: Any, /, *rest: Thunk) -> Any: ...
    def any_of(self, first: Any, /, *rest: Thunk) -> Any: ...
    def chain(self, first: Any, /, *links: Any) -> Any: ...
    def holds(self, test: Any, message: Thunk | None, /) -> bool: ...
    def bind(self, variable: Thunk, value: Any, /) -> Any: ...
    def comprehension(self, kind: str, items: Generator[Any, None, None], /) -> Any: ...
    def generator(self, items: Generator[Any, None, None], /) -> Any: ...
    def over(self, iterable: Any, /) -> Iterable[Any]: ...
    def when(self, test: Any, /) -> Iterable[Any]: ...

    def bound(self, value: Any, /) -> Any: ...
    def attr(self, owner: Any, name: str, /) -> Any: ...
    def method(self, owner: Any, name: str, /) -> Any: ...
    def callee(self, function: Any, /) -> Any: ...
    def starred(self, function: Any, /) -> Any: ...
    def star(self, iterable: Any, /) -> Any: ...
    def keywords(self, mapping: Any, /) -> Any: ...
    def of(self, owner: Any, augmented: bool, /) -> Any: ...
    def at(self, container: Any, augmented: bool, /) -> Any: ...
    def binary(self, name: str, left: Any, right: Any, /) -> Any: ...
    def unary(self, name: str, operand: Any, /) -> Any: ...
    def field(self, value: Any, conversion: str, spec: Any, /) -> Any: ...
    def join(self, *parts: Any) -> Any: ...
    def display(self, kind: str, items: list[Any], /) -> Any: ...
    def mapping(self, *entries: tuple[Any, ...]) -> Any: ...
    def unpack(self, value: Any, shape: Shape, /) -> Any: ...
    def unpacking(self, items: Iterable[Any], shape: Shape, /) -> Iterable[Any]: ...
    def exception(self, error: Any, /) -> Any: ...
