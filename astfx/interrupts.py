"""Leaving nothing half done when Ctrl-C or a signal handler's exception strikes.

A `finally` clause is not enough, since the interrupt can strike inside it. So each change to the model or the process
is announced before it is made, with a function that takes it back:

    with interrupts.undoing(gc.enable):
        gc.disable()
        ...

The function stays on a list until it has run to its end. If it is cut short or skipped, it runs again, at the latest
in the `shielded` around it. It must therefore be safe to call twice, and also if the change was never made.

`shielded` also gets a handler's exception, such as a TimeoutError from SIGALRM, past the code that it strikes in. That
code has `except Exception` in many places, and would take it for an error of the model's or of a kernel's.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import TypeVar

T = TypeVar("T")


class _Pending(threading.local):
    def __init__(self) -> None:
        self.blocks: list[undoing] = []


_pending = _Pending()


class undoing:
    """Calls `undo` when the block ends, after those of any inner blocks that an interrupt has left unfinished."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo, self._has_failed = undo, False

    def __enter__(self) -> None:
        _pending.blocks.append(self)

    def __exit__(self, cls: object, error: BaseException | None, _: object) -> None:
        if error is not None:
            _close_abandoned_managers(error.__traceback__)
        self.finish()

    def finish(self) -> None:
        blocks = _pending.blocks
        while self in blocks:
            block = blocks[-1]
            try:
                block._undo()
            except BaseException:
                if block._has_failed:  # one that keeps failing must not hold up the others
                    blocks.pop()
                block._has_failed = True
                self.finish()
                raise
            blocks.pop()


def _close_abandoned_managers(entry: TracebackType | None) -> None:
    """An interrupt inside contextlib leaves a manager's generator suspended, and its cleanup would run far too late."""
    for frame, _ in traceback.walk_tb(entry):
        if frame.f_globals is vars(contextlib) and frame.f_code.co_name in ("__enter__", "__exit__"):
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if generator is not None:
                generator.close()


class _Carrier(BaseException):
    """Travels in place of a handler's exception. It is no `Exception`, so nothing on the way takes it for its own."""


class _Relay:
    """Stands in for a signal handler, and keeps what that raises."""

    def __init__(self, handler: Callable[[int, FrameType | None], object], raised: list[BaseException]) -> None:
        self.handler, self._raised, self.is_active = handler, raised, True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            self._raised.append(error)
            if self.is_active and isinstance(error, Exception):
                raise _Carrier from error
            raise

    def remove(self, number: int) -> None:
        installed: object = signal.getsignal(number)
        if installed is self:
            signal.signal(number, self.handler)
        self.is_active = False  # code that has saved it meanwhile may install it again


def _relay_signals(raised: list[BaseException]) -> None:
    """Python runs handlers on the main thread only. The enclosing `undoing` puts them back."""
    for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
        handler = signal.getsignal(number)
        if callable(handler) and not (isinstance(handler, _Relay) and handler.is_active):
            relay = _Relay(handler, raised)
            undoing(functools.partial(relay.remove, number)).__enter__()
            signal.signal(number, relay)


_SIGNALS = sorted(signal.valid_signals())


def shielded(action: Callable[[], T]) -> T:
    """The action's result. If a signal handler raises meanwhile, so does this, even if the action has swallowed it."""
    raised: list[BaseException] = []
    outermost = undoing(lambda: None)
    try:
        try:
            with outermost:
                _relay_signals(raised)
                result = action()
        finally:
            outermost.finish()
    except BaseException as error:
        if not raised:
            raise
        if isinstance(error, _Carrier):
            raised[0].with_traceback(error.__traceback__)  # which shows where it struck
    if raised:
        raise raised[0]
    return result


def is_from_handler(error: BaseException) -> bool:
    """Whether `shielded` has raised this on a signal handler's behalf."""
    return any(frame.f_code is _Relay.__call__.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
