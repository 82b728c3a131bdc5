"""`with contextlib.ExitStack()`, whose callbacks have to see the errors that nodes raise.

    with ExitStack() as stack:
        stack.callback(log.append, "done")
        y = x @ w

This is traced as the nested `with` statements that it stands for. Each callback gets a `Protection` whose body begins
where the callback is registered, and they end one by one, from the inside out, where the stack does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from astfx.capture.interpreter.control.activations import Activation
from astfx.capture.interpreter.control.contexts import Managed, reacts_to
from astfx.capture.interpreter.control.handlers import Protection
from astfx.capture.state.trace import Trace
from astfx.value import Value


class _Callback(Managed):
    """One of those nested statements. Its manager has been entered already."""

    def __init__(self, activation: Activation, callback: Callable[..., Value]) -> None:
        self._activation, self._manager, self._protection = activation, callback, None

    def _call(self, name: str, *args: Value) -> Value:
        return self._activation.trace.call(self._manager, *args)

    def protect(self) -> None:
        manager = getattr(self._manager, "__self__", None)
        if errors := Exception if manager is None else reacts_to(manager):
            self._protect(errors)
            self._activation.open.pop()  # the statements that are open now end before it does

    def finish(self, error: BaseException | None) -> BaseException | None:
        if self._protection is not None:
            self._activation.open.append(self._protection)
        return self._finish(error)

    def abandon(self) -> None:
        if self._protection is not None:
            self._protection.abandon()


class ManagedStack(Managed):
    def __enter__(self) -> Value:
        self._block = self._activation.trace.block
        self._callbacks: dict[int, _Callback] = {}
        return super().__enter__()

    def register(self, callback: Callable[..., Value]) -> None:
        """A body can begin only where the stack's own does: not in a region, and not in a `try` that may run again."""
        activation = self._activation
        inside = activation.open[self._depth :]
        if activation.trace.block is self._block and not any(isinstance(each, Protection) for each in inside):
            self._callbacks[id(callback)] = _Callback(activation, callback)
            self._callbacks[id(callback)].protect()

    def _finish(self, error: BaseException | None) -> BaseException | None:
        trace, entries = self._activation.trace, vars(self._manager)["_exit_callbacks"]
        is_plain = trace.resolve(entries) is entries
        callbacks = [callback for _, callback in entries] if is_plain else []
        registered = [self._callbacks.pop(id(each), _Callback(self._activation, each)) for each in callbacks]
        for taken_off in self._callbacks.values():  # by `close` or `pop_all`
            taken_off.abandon()
        if not any(each._protection for each in registered):
            return super()._finish(error)
        for each in reversed(registered):
            error = each.finish(error)
        trace.journal.store(trace.contents(entries), ())
        return error


def note_callback(trace: Trace, stack: contextlib.ExitStack, callback: Callable[..., Value]) -> None:
    """The stack has just got this callback."""
    for activation in trace.python.activations:
        for entry in activation.open:
            if isinstance(entry, ManagedStack) and entry._manager is stack:
                entry.register(callback)
                return
