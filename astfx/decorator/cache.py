"""The graphs of one decorated function on one module, and the choice among them for each call.

A graph has to pass three tests. Its key must equal that of the arguments (`keys.py`), the Python values that it folded
must be unchanged (`Assumptions`), and its own guards must hold while it runs. After `model.eval()`, say, the first test
passes and the second names `self.training`, so the next graph is tried, and a new one is traced if none is left. A
guard fails in the middle of a call, so the call goes on to the next graph only if it has had no effect yet
(`restarting.py`).
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx, nn
from torch.nn.parameter import is_lazy

from astfx import interrupts
from astfx.capture.driver.tracer import capture
from astfx.capture.state import objects
from astfx.capture.state.options import Options
from astfx.capture.state.signals import TraceError
from astfx.decorator import keys, restarting
from astfx.errors import GuardError, TraceWarning
from astfx.value import Value

MOST_GRAPHS = 8


@dataclass(eq=False)
class _Entry:
    key: keys.Key
    module: fx.GraphModule
    changed: Callable[[], str | None]  # names something that the trace read, and that is different now
    runs_eagerly: bool  # a guard of the graph could fail after an effect


class Graphs:
    """`owner` is the module of which `function` is a method, or None for a plain function."""

    def __init__(self, function: Callable[..., Any], owner: nn.Module | None, options: dict[str, Any]) -> None:
        self.function, self.owner, self.options = function, owner, options
        self.eager = function if owner is None else function.__get__(owner)
        self.name = function.__qualname__
        self.names = keys.positional_names(self.eager)
        # The most recently used comes first. The list is replaced and never edited, so threads need no lock.
        self.entries: list[_Entry] = []
        self.traces = 0
        self.has_given_up = False
        self.warn_at = MOST_GRAPHS + 1

    @property
    def current(self) -> fx.GraphModule | None:
        """The graph that was used last."""
        return self.entries[0].module if self.entries else None

    def call(self, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        """Run the most recently used graph that holds for this call, or else a new one."""
        if self.has_given_up:
            return self.eager(*args, **kwargs)
        key, entries = keys.key_of(self.names, args, kwargs), self.entries
        cause = None
        for entry in entries:
            if entry.key != key:
                continue
            if changed := entry.changed():
                cause = cause or f"{changed} changed"
                continue
            if entry is not entries[0]:
                self._use(entry)
            if entry.runs_eagerly:
                return self.eager(*args, **kwargs)
            try:
                return entry.module.forward(*args, **kwargs)
            except GuardError as error:
                if not restarting.failed_before_any_effect(entry.module, error):
                    self.entries = [other for other in self.entries if other is not entry]
                    raise GuardError(
                        f"{error}\nThis call of {self.name} has had effects, so it cannot start again. "
                        "The next call traces anew."
                    ) from error
                cause = cause or str(error)
        if entries:
            self._count_retrace(cause or keys.difference(entries[0].key, key))
        try:
            entry = self._trace(key, args, kwargs)
        except TraceError as error:
            tensors = () if self.owner is None else (*self.owner.parameters(), *self.owner.buffers())
            # Only a real call gives lazy modules their parameters.
            if not any(map(is_lazy, tensors)) and not self._gives_up_for_sharding(error):
                raise
        else:
            self._use(entry)
            if not entry.runs_eagerly:
                return entry.module.forward(*args, **kwargs)
        return self.eager(*args, **kwargs)  # outside the handler, so that the model does not see the tracer's error

    def _gives_up_for_sharding(self, error: TraceError) -> bool:
        """Tracing cannot learn what a sharded block gives. Raising on one rank would leave the others waiting."""
        if self.owner is not None and objects.holds_distributed(self.owner) and not self.options.get("strict"):
            self.has_given_up = True
            advice = "since it cannot be traced around its sharded blocks; decorate those instead"
            _warn(self.function, f"{self.name} runs without a graph, {advice}.\n{error}")
        return self.has_given_up

    def _use(self, entry: _Entry) -> None:
        self.entries = [entry, *(other for other in self.entries if other is not entry)][:MOST_GRAPHS]

    def _count_retrace(self, cause: str) -> None:
        if self.traces + 1 >= self.warn_at:
            self.warn_at *= 2
            message = f"{self.name} has been traced {self.traces} times and is traced again, because {cause}"
            _warn(self.function, f"{message}. It keeps {MOST_GRAPHS} graphs, and tracing is far slower than a call.")

    def _trace(self, key: keys.Key, args: tuple[Value, ...], kwargs: dict[str, Value]) -> _Entry:
        options = Options(example_args=args, example_kwargs=kwargs, **{"library_path": "eager", **self.options})
        try:
            if self.owner is None:
                captured = capture(self.function, options=options, live=True)
            else:
                captured = capture(self.owner, options=options, live=True, forward=self.function)
        except (TraceError, Warning):
            raise
        except Exception as error:
            if interrupts.is_from_handler(error):
                raise
            failure = error
        else:
            self.traces += 1
            assert captured.assumptions is not None
            return _Entry(key, captured.module, captured.assumptions.changed, self._is_unsafe(captured.module))
        # The model itself raises for this call. Tracing undid what it does before that, so it has to run.
        self.eager(*args, **kwargs)
        raise failure

    def _is_unsafe(self, module: fx.GraphModule) -> bool:
        """A graph specialized to values may turn a call down at any guard, and effects cannot be taken back."""
        is_specialized = any(note["kind"] == "specialized" for note in module.meta["notes"])
        if not (is_specialized or self.options.get("control_flow") == "specialize"):
            return False
        if unsafe := restarting.has_guard_after_effect(module):
            _warn(
                self.function,
                f"{self.name} runs without its graph: the graph is specialized to the values of one call, "
                "and has effects before a guard that another call may fail. astfx.explain lists the lines.",
            )
        return unsafe


def _warn(function: Callable[..., Any], message: str) -> None:
    """At the function's definition: how many frames lie between here and the user's call varies."""
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    warnings.warn_explicit(message, TraceWarning, code.co_filename, code.co_firstlineno)
