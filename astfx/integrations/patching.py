"""`with astfx.fallback():`, the one place where astfx patches anything."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import fx, nn

from astfx.capture.driver.tracer import trace_with
from astfx.integrations import handover, quantization
from astfx.integrations.undoing import Undo
from astfx.runtime import ACTIVE
from astfx.torch_private.entry_points import is_proxy_tracer
from astfx.torch_private.quantization import after_preparing, is_its_tracer

_Leftovers = list[tuple[nn.Module, str]]

# The patch is global, but acts only where this is set, so other threads trace as they always did.
_leftovers: ContextVar[_Leftovers | None] = ContextVar("astfx_fallback_leftovers", default=None)


class _Patch:
    """Stays in place while any thread is inside a block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stock: Any = None
        self._quantization: contextlib.ExitStack | None = None

    def follow_quantization(self) -> None:
        """Also see the graphs that quantization prepares. This waits for its tracer, since the import takes long."""
        with self._lock:
            if self._quantization is None:
                self._quantization = contextlib.ExitStack()
                self._quantization.enter_context(after_preparing(quantization.finish))

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stock = fx.Tracer.trace
                fx.Tracer.trace = _falling_back(self._stock)  # type: ignore[method-assign]
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                fx.Tracer.trace = self._stock  # type: ignore[method-assign]
                if self._quantization is not None:
                    self._quantization.close()
                    self._quantization = None


_PATCH = _Patch()


@contextlib.contextmanager
def fallback() -> Iterator[None]:
    """Inside this block, any `torch.fx.Tracer` that fails traces again through astfx, with its own leaf rules.

    Leaving the block restores torch, and takes the regions and constants that astfx added off the models.
    """
    leftovers: _Leftovers = []
    token = _leftovers.set(leftovers)
    try:
        with _PATCH:
            yield
    finally:
        _leftovers.reset(token)
        for root, name in leftovers:
            vars(root).pop(name, None)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Tracers behave as they do outside any `fallback()` block."""
    token = _leftovers.set(None)
    try:
        yield
    finally:
        _leftovers.reset(token)


def _falling_back(stock_trace: Callable[..., fx.Graph]) -> Callable[..., fx.Graph]:
    @functools.wraps(stock_trace)
    def trace(self: fx.Tracer, root: Any, concrete_args: Any = None) -> fx.Graph:
        leftovers = _leftovers.get()
        if leftovers is None or ACTIVE.get() is not None or not is_proxy_tracer(self):
            return stock_trace(self, root, concrete_args)
        undo = Undo(root, concrete_args, vars(self), vars(self.scope))
        try:
            with undo.journal:
                return stock_trace(self, root, concrete_args)
        except BaseException as error:
            undo()
            if not isinstance(error, Exception):
                raise
        graph = _trace_again(self, root, concrete_args, leftovers)
        if is_its_tracer(self):
            quantization.adapt(graph, self)
            _PATCH.follow_quantization()
        handover.hand_over(graph, self.root)
        return graph

    return trace


def _trace_again(tracer: fx.Tracer, root: Any, concrete_args: Any, leftovers: _Leftovers) -> fx.Graph:
    if not isinstance(root, nn.Module):
        return trace_with(tracer, root, concrete_args)
    before = set(vars(root))
    try:
        return trace_with(tracer, root, concrete_args)
    finally:
        leftovers += [(root, name) for name in vars(root) if name not in before]
