"""One attempt at proxy tracing, which leaves the model as it found it."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

from astfx.capture.state.options import Options
from astfx.integrations import patching
from astfx.torch_private.entry_points import TensorJournal
from astfx.verification.comparison import Example, brief, find_difference
from astfx.verification.snapshot import Snapshot


class Attempt(NamedTuple):
    module: fx.GraphModule | None  # None if torch.fx failed, or gave a wrong graph
    status: str  # "fails", "wrong", "agrees", or "unchecked" if there is no example
    reason: str


def attempt(root: Callable[..., Any], concrete_args: dict[str, Any] | None, options: Options) -> Attempt:
    """Trace with torch.fx under the same leaf rules, and check its graph if there is an example."""
    snapshot, journal = Snapshot(root, concrete_args), TensorJournal()
    try:
        with patching.suspended(), journal, contextlib.redirect_stdout(io.StringIO()):  # the model would print proxies
            module = _proxy_trace(root, concrete_args, options)
    except Exception as error:
        return Attempt(None, "fails", f"torch.fx fails with {brief(error)}")
    finally:
        journal.undo()
        snapshot.restore()
    if not options.has_example:
        return Attempt(module, "unchecked", "torch.fx gives a graph, and there is no example to check it on")
    example = Example(tuple(options.example_args or ()), dict(options.example_kwargs or {}))
    if difference := find_difference(root, module, example):
        return Attempt(None, "wrong", f"torch.fx gives a graph, but {difference}")
    return Attempt(module, "agrees", "torch.fx gives a graph that agrees with eager on the example")


def _proxy_trace(root: Callable[..., Any], concrete_args: dict[str, Any] | None, options: Options) -> fx.GraphModule:
    # The graph remembers its tracer's class and pickles it, so the rules go on an instance of the stock class.
    tracer: Any = fx.Tracer(autowrap_functions=tuple(options.leaf_functions))
    is_stock_leaf = tracer.is_leaf_module

    def is_leaf_module(module: nn.Module, name: str) -> bool:
        named = (
            isinstance(module, leaf) if isinstance(leaf, type) else leaf in (module, name)
            for leaf in options.leaf_modules
        )
        return any(named) or is_stock_leaf(module, name)

    tracer.is_leaf_module = is_leaf_module
    graph = tracer.trace(root, concrete_args)
    return fx.GraphModule(tracer.root, graph, type(root).__name__ if isinstance(root, nn.Module) else root.__name__)
