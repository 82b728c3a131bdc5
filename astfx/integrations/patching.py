"""`with astfx.fallback():`, the one place where astfx patches anything."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from torch import fx, nn

from astfx.capture.driver.tracer import Tracer
from astfx.capture.state.options import Options
from astfx.integrations import checking, features, geometric, handover, quantization, tracers
from astfx.runtime import ACTIVE
from astfx.torch_private import modules
from astfx.torch_private.entry_points import is_proxy_tracer
from astfx.torch_private.quantization import after_preparing, is_its_tracer

_Trace = Callable[..., fx.Graph]


@dataclasses.dataclass
class _Block:
    options: Options
    check: bool
    leftovers: list[tuple[nn.Module, str]] = dataclasses.field(default_factory=list)
    """The regions and constants that were put on models."""


# The patch is global, but acts only where this is set, so other threads trace as they always did.
_block: ContextVar[_Block | None] = ContextVar("astfx_fallback", default=None)


class _Patch:
    """Stays in place while any thread is inside a block."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._undoing = contextlib.ExitStack()
        self._follows_quantization = False

    def follow_quantization(self) -> None:
        """Also see the graphs that quantization prepares. This waits for its tracer, since the import takes long."""
        with self._lock:
            if not self._follows_quantization:
                self._undoing.enter_context(after_preparing(quantization.finish))
                self._follows_quantization = True

    def _replace_trace(self, cls: type[fx.Tracer]) -> None:
        """In the class and its subclasses, except those whose `trace` only leads to another's."""
        with self._lock:
            own = vars(cls).get("trace")
            if self._users and inspect.isfunction(own) and (cls is fx.Tracer or _traces_by_itself(cls, own)):
                self._undoing.callback(setattr, cls, "trace", own)
                cls.trace = _falling_back(own)  # type: ignore[method-assign]
            for subclass in cls.__subclasses__():
                self._replace_trace(subclass)

    def __enter__(self) -> None:
        def on_subclass(cls: type[fx.Tracer], /, **options: Any) -> None:
            super(fx.Tracer, cls).__init_subclass__(**options)
            self._replace_trace(cls)

        with self._lock:
            self._users += 1
            if self._users == 1:
                self._replace_trace(fx.Tracer)
                # A tool may define its tracer inside the function that uses it.
                fx.Tracer.__init_subclass__ = classmethod(on_subclass)  # type: ignore[method-assign, assignment]
                self._undoing.callback(delattr, fx.Tracer, "__init_subclass__")

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undoing.close()
                self._follows_quantization = False


_PATCH = _Patch()


def _traces_by_itself(cls: type[fx.Tracer], trace: _Trace) -> bool:
    """One that calls another `trace` falls back there, and so keeps what it does before and afterwards."""
    is_foreign = is_proxy_tracer(cls) and not issubclass(cls, Tracer)
    is_replaced = trace.__globals__ is globals()  # a class with two bases is met twice
    return is_foreign and not is_replaced and "trace" not in inspect.unwrap(trace).__code__.co_names


@contextlib.contextmanager
def fallback(
    example_args: Sequence[Any] | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    check: bool = False,
    **options: Any,
) -> Iterator[None]:
    """Inside this block, any `torch.fx.Tracer` that fails traces again through astfx, with its own leaf rules.

    It takes the options of `symbolic_trace`. With an example, a tracer whose graph differs from eager falls back too.
    Leaving the block restores torch, and takes the regions and constants that astfx added off the models.
    """
    block = _Block(Options(example_args, example_kwargs, **options), check)
    checking.require_example(check, block.options)
    try:
        with _acting_as(block), _PATCH:
            yield
    finally:
        for root, name in block.leftovers:
            modules.table_holding(root, name).pop(name, None)


def suspended() -> contextlib.AbstractContextManager[None]:
    """Tracers behave as they do outside any `fallback()` block."""
    return _acting_as(None)


@contextlib.contextmanager
def _acting_as(block: _Block | None) -> Iterator[None]:
    token = _block.set(block)
    try:
        yield
    finally:
        _block.reset(token)


def _falling_back(own_trace: _Trace) -> _Trace:
    @functools.wraps(own_trace)
    def trace(self: fx.Tracer, /, *args: Any, **kwargs: Any) -> fx.Graph:
        block, run = _block.get(), functools.partial(own_trace, self, *args, **kwargs)
        if block is None or ACTIVE.get() is not None or not is_proxy_tracer(type(self)):
            return run()
        given = dict(list(inspect.signature(own_trace).bind(self, *args, **kwargs).arguments.items())[1:])
        concrete_args = given.pop("concrete_args", None)
        if len(given) != 1:  # astfx would not know what any other argument means
            return run()
        request = tracers.Request(self, given.popitem()[1], concrete_args)
        options = tracers.options_for(request.root, block.options)
        if (graph := tracers.own_graph(request, run, options)) is None:
            return _trace_again(request, options, block)
        if features.is_its_tracer(self):
            features.prepare_for_cutting(graph)
        return graph

    return trace


def _trace_again(request: tracers.Request, options: Options, block: _Block) -> fx.Graph:
    tracer, root = request.tracer, request.root
    own = vars(root) if isinstance(root, nn.Module) else {}
    before = set(own)
    try:
        graph = tracers.astfx_graph(request, options, block.check)
    finally:
        block.leftovers += [(root, name) for name in own if name not in before]  # type: ignore[misc]
    if is_its_tracer(tracer):
        quantization.adapt(graph, tracer)
        _PATCH.follow_quantization()
    if geometric.is_its_tracer(tracer):
        geometric.adapt(graph, tracer.root)
    handover.hand_over(graph, tracer.root)
    return graph
