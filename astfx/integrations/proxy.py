"""One attempt at proxy tracing, which leaves the model as it found it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import fx, nn

from astfx import interrupts, isolation
from astfx.capture.interpreter.calls.module_calls import is_named_leaf
from astfx.capture.state.options import Options
from astfx.integrations.undoing import Undo
from astfx.torch_private import tracing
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
        with undo.journal, isolation.captured_output():  # the model would print proxies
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
    tracer = fx.Tracer()
    with with_leaves(tracer, options):
        graph = tracer.trace(root, concrete_args)
    return fx.GraphModule(tracer.root, graph, type(root).__name__ if isinstance(root, nn.Module) else root.__name__)


@contextlib.contextmanager
def with_leaves(tracer: fx.Tracer, options: Options) -> Iterator[None]:
    """Add the options' leaves to the tracer's own. They go on the instance, since a graph pickles its class."""
    own, wrapped = vars(tracer), tracing.autowrapped_ids(tracer)
    is_leaf, had_rule = tracer.is_leaf_module, "is_leaf_module" in own
    added = set(map(id, options.leaf_functions)) - wrapped
    own["is_leaf_module"] = lambda module, name: (
        is_named_leaf(options.leaf_modules, module, name) or is_leaf(module, name)
    )
    wrapped |= added
    try:
        yield
    finally:
        wrapped -= added
        own["is_leaf_module"] = is_leaf
        if not had_rule:
            del own["is_leaf_module"]
