"""`symbolic_trace`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from astfx.capture.driver.tracer import ConcreteArgs
from astfx.capture.state.options import MAX_NODES, Options
from astfx.integrations import checking


def symbolic_trace(
    root: nn.Module | Callable[..., Any],
    concrete_args: ConcreteArgs = None,
    *,
    example_args: Sequence[Any] | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    control_flow: str = "keep",
    training: str = "guard",
    strict: bool = False,
    leaf_modules: Sequence[type[nn.Module] | nn.Module | str] = (),
    leaf_functions: Sequence[Callable[..., Any]] = (),
    max_nodes: int = MAX_NODES,
    check: bool = False,
) -> fx.GraphModule:
    """A GraphModule that computes what `root` computes, or a `TraceError` that says why there is none.

    Args:
        root: a module, a function, or a bound method of a module.
        concrete_args: parameters to fix, by name, as in torch.fx. The graph guards their values.
        example_args, example_kwargs: one call. The graph may take from it the arguments' structure, types, ranks,
            dtypes and devices, and the values of `bool` and `str` arguments. It guards those that it uses.
        control_flow: "keep" stages branches and loops as regions; "specialize" follows the example, with guards.
        training: "guard" folds a test of `self.training` and guards it; "both" stages it.
        strict: refuse what would otherwise be specialized or kept opaque with a warning.
        leaf_modules: module classes, modules or qualified names whose calls stay one node.
        leaf_functions: functions whose calls stay one node.
        max_nodes: the size of graph, and the number of rounds of a plain loop, at which to give up.
        check: hold the graph against eager with `verify`, and raise `TraceError` if they differ. Needs an example.
    """
    options = Options(
        example_args, example_kwargs, control_flow, training, strict, leaf_modules, leaf_functions, max_nodes
    )
    return checking.accepted(checking.capture_and_verify(root, concrete_args, options, check))
