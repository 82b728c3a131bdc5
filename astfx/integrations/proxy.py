"""One attempt at proxy tracing, which leaves the model as it found it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

from astfx import interrupts, isolation
from astfx.capture.state.options import Options
from astfx.integrations import patching
from astfx.integrations.undoing import Undo
from astfx.verification.graphs import verify
from astfx.verification.origins import brief


class Attempt(NamedTuple):
    module: fx.GraphModule | None  # None if torch.fx failed, or its graph did not pass the check
    status: str  # "fails", "wrong", "agrees", or "unchecked" if the graph could not be checked
    reason: str


def attempt(root: Callable[..., Any], concrete_args: dict[str, Any] | None, options: Options) -> Attempt:
    """Trace with torch.fx under the same leaf rules, and check its graph if there is an example."""
    return interrupts.shielded(lambda: _attempt(root, concrete_args, options))


def _attempt(root: Callable[..., Any], concrete_args: dict[str, Any] | None, options: Options) -> Attempt:
    undo = Undo(root, concrete_args)
    try:
        with patching.suspended(), undo.journal, isolation.captured_output():  # the model would print proxies
            module = _proxy_trace(root, concrete_args, options)
    except Exception as error:
        return Attempt(None, "fails", f"torch.fx fails with {brief(error)}")
    finally:
        undo()
    if not options.has_example:
        return Attempt(module, "unchecked", "torch.fx gives a graph, and there is no example to check it on")
    report = verify(module, root, options.example_args or (), options.example_kwargs)
    if found := report.difference:
        return Attempt(None, "wrong", f"torch.fx gives a graph, but {found.what} differs from eager on {found.label}")
    if not report.ok:
        return Attempt(None, "unchecked", f"torch.fx gives a graph that cannot be checked, because {report.obstacle}")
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
