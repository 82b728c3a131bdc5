"""All that the tracer does for the sake of one particular library other than torch and NumPy.

- tqdm: a progress bar passes its items on and shows nothing. That is below.
- einops: it looks up a backend by the tensor's class, in a table that it fills as it goes, so `_einops_backend` answers
  in its place. It plans each rearrangement in a function that is memoized by the tensor's rank. For any function under
  `lru_cache`, `folding.plain_if_rank` guards the rank, so that the plan is made while tracing.
- transformers: it asks `isinstance(x, fx.Proxy)` to learn whether it is being traced, and `hears_of_tracing` answers.
- transformers and diffusers: the `to`, `half` and `train` of their base classes add nothing that a graph needs.
- torchvision's `nms`, like any custom operator, needs nothing here, since its own fake kernel tells its result.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from astfx import structures
from astfx.capture.interpreter.calls.rules.registry import RULES, rule
from astfx.capture.interpreter.control import iteration
from astfx.capture.state import native
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue, VarArgs
from astfx.value import Value


class SilentBar(structures.Internal):
    """A progress bar shows nothing in the graph, as a log message does not. So its options may be unknown."""

    def __init__(self, trace: Trace, iterable: Any = None, *args: Any, **kwargs: Any) -> None:
        self._trace, self._iterable = trace, iterable

    def holds(self) -> Any:
        return (self._iterable,)

    def __iter__(self) -> Iterator[Any]:
        if self._iterable is None or type(self._iterable) is VarArgs:
            self._trace.unsupported("it is not known what a progress bar iterates over")
        return iteration.iterate(self._trace, self._iterable)

    def __enter__(self) -> SilentBar:
        return self

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        return None

    __exit__ = update = close = refresh = write = _ignore
    set_description = set_description_str = set_postfix = set_postfix_str = _ignore


RULES[tqdm] = SilentBar


@rule("einops._backends.get_backend", distribute=True)
def _einops_backend(trace: Trace, tensor: Value) -> object:
    """A graph value counts as a tensor unless it is known to be an array."""
    if type(tensor) is GraphValue:
        tensor = np.empty(0) if trace.values.is_a(tensor.node, np.ndarray) else torch.empty(0)
    return native.run(sys.modules["einops._backends"].get_backend, tensor)


def name_with_rule(function: types.FunctionType) -> str | None:
    """The key of the function's rule, for a library that astfx does not import."""
    name = f"{function.__module__}.{function.__qualname__}"
    return name if name in RULES else None


def only_checks(method: object) -> bool:
    """Whether a model's own `to`, `train` or the like is known to add only checks and warnings to torch's."""
    written_in = getattr(method, "__globals__", {}).get("__name__")  # they copy `__module__` from torch's methods
    return written_in in ("transformers.modeling_utils", "diffusers.models.modeling_utils")


def base_with_rule(cls: type) -> type | None:
    """The class whose rule also stands for this subclass of it, as tqdm's does for the bars of notebooks."""
    return tqdm if issubclass(cls, tqdm) else None


def hears_of_tracing(trace: Trace) -> bool:
    """Whether a graph value counts as an `fx.Proxy`. A library then takes a path that has fewer branches on values."""
    return trace.options.library_path == "traceable"
