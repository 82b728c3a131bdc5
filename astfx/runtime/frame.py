"""The frame of a rewritten function when no trace is running."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import Any

from astfx.runtime.protocol import Thunk
from astfx.value import Value

_UNPROTECTED = nullcontext()


class PlainFrame:
    """Gives the `Frame` protocol Python's own meaning.

    It needs no stack of open constructs. Code that runs at all is inside the chosen arm of every open branch, so
    `_chosen` is false only between the tests of one branch, and a loop's outcome is read as soon as the loop ends.
    """

    __slots__ = ("_chosen", "_exhausted", "_exit", "_overridden", "_stop", "_value")

    def __init__(self) -> None:
        self._exit: str | None = None
        self._value: Value = None
        self._chosen = True
        self._exhausted = False
        self._overridden = False
        self._stop: StopIteration | None = None

    def __enter__(self) -> PlainFrame:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        overridden, self._overridden = self._overridden, False
        return overridden

    def return_(self, value: Value) -> None:
        self._exit, self._value = "return", value

    def break_(self) -> None:
        self._exit = "break"

    def continue_(self) -> None:
        self._exit = "continue"

    def live(self) -> bool:
        return self._exit is None

    def result(self) -> Value:
        return self._value

    def if_(self, test: object) -> bool:
        self._chosen = bool(test)
        return self._chosen

    def elif_(self, test: Thunk) -> bool:
        return not self._chosen and self.if_(test())

    def else_(self) -> bool:
        return not self._chosen and self.if_(True)

    def end_if(self) -> None:
        self._chosen = True

    def for_(self, iterable: Iterable[Value], orelse: bool = False) -> Iterator[Value]:
        return _Iterations(self, iter(iterable))

    def while_(self, test: Thunk, orelse: bool = False) -> Iterator[None]:
        return _Iterations(self, self._while_true(test))

    def _while_true(self, test: Thunk) -> Iterator[None]:
        try:
            while test():
                yield None
        except StopIteration as stop:  # the `for` that drives this loop would take it for the end
            self._stop = stop

    def exhausted(self) -> bool:
        return self._exhausted and self._stop is None

    def end_loop(self) -> None:
        if self._stop is not None:
            try:
                raise self._stop
            finally:
                self._stop = None

    def with_(self, manager: Value) -> AbstractContextManager[Value]:
        return _Managed(self, manager)

    def try_(self) -> Iterable[None]:
        return (None,)

    def protected(self) -> AbstractContextManager[None]:
        return _UNPROTECTED

    def catches(self, kinds: Value) -> Value:
        return kinds

    def caught(self, error: Value = None) -> Value:
        self._resume()
        return error

    def cleanup(self) -> AbstractContextManager[None]:
        return _Cleanup(self)

    def _resume(self) -> None:
        """Carry on normally, whatever an exception or an exit interrupted."""
        self._exit = self._value = None
        self._chosen = True


class _Iterations:
    """A loop's items, cut short by an exit. Unlike a generator, it does not keep the last item alive."""

    __slots__ = ("_frame", "_items")

    def __init__(self, frame: PlainFrame, items: Iterator[Value]) -> None:
        self._frame, self._items = frame, items

    def __iter__(self) -> _Iterations:
        return self

    def __next__(self) -> Value:
        frame = self._frame
        pending = frame._exit
        if pending != "return":
            frame._exit = None
        frame._exhausted = pending is None or pending == "continue"
        if not frame._exhausted:
            raise StopIteration
        return next(self._items)


class _Managed:
    """The user's context manager, telling the frame when it suppresses an exception."""

    __slots__ = ("_enter", "_exit", "_frame")

    def __init__(self, frame: PlainFrame, manager: Value) -> None:
        self._frame = frame
        self._enter = _special_method(manager, "__enter__")
        self._exit = _special_method(manager, "__exit__")
        if self._enter is None or self._exit is None:
            with manager:  # raises the error that this version of Python gives
                pass

    def __enter__(self) -> Value:
        return self._enter()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        suppress = self._exit(kind, error, traceback)
        if kind is None or not suppress:
            return False
        self._frame._resume()
        return True


def _special_method(instance: object, name: str) -> Any:
    """Look a method up as the interpreter does: on the class alone, and never on its metaclass."""
    for base in type(instance).__mro__:
        if name in base.__dict__:
            found = base.__dict__[name]
            bind = getattr(type(found), "__get__", None)
            return found if bind is None else bind(found, instance, type(instance))
    return None


class _Cleanup:
    __slots__ = ("_frame", "_pending")

    def __init__(self, frame: PlainFrame) -> None:
        self._frame = frame
        self._pending = frame._exit, frame._value

    def __enter__(self) -> None:
        self._frame._resume()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        frame = self._frame
        if kind is not None:
            return
        if frame._exit is None:
            frame._exit, frame._value = self._pending
        else:
            frame._overridden = True
