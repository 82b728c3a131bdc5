"""`symbolic_trace` and `Tracer`."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from astfx.capture.driver import tracer
from astfx.capture.driver.tracer import ConcreteArgs
from astfx.capture.state.options import MAX_NODES, Options
from astfx.integrations import checking, declaring
from astfx.ir.graph import copy_graph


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
    library_path: str = "traceable",
    dynamic_shapes: Any = None,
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
        library_path: the answer for a library that asks whether it is being traced. "traceable" says yes, which gives
            the flatter graph. "eager" says no, which gives the path that the model really takes, with its fast kernels.
        dynamic_shapes: which sizes of the example vary, spelled as for `torch.export`; all others are fixed. The graph
            guards that, has no test that it decides, and has shapes in `meta["val"]`. Left out, all sizes vary.
        check: hold the graph against eager with `verify`, and raise `TraceError` if they differ. Needs an example.
    """
    options = Options(
        example_args,
        example_kwargs,
        control_flow,
        training,
        strict,
        leaf_modules,
        leaf_functions,
        max_nodes,
        library_path,
        dynamic_shapes,
    )
    return checking.accepted(checking.capture_and_verify(root, concrete_args, options, check))


class Tracer(tracer.Tracer):
    """A `torch.fx.Tracer` that rewrites the source of what it traces. It takes the options of `symbolic_trace`.

    It calls `is_leaf_module`, `call_module`, `path_of_module`, `getattr`, `create_proxy`, `create_node` and
    `create_arg` where a subclass overrides them. It can be copied and pickled; a copy shares no state of a trace.
    """

    _check = False  # for a pickle from before there was such an option

    def __init__(
        self,
        autowrap_modules: Sequence[types.ModuleType] = (math,),
        autowrap_functions: Sequence[Callable[..., Any]] = (),
        param_shapes_constant: bool = False,
        *,
        example_args: Sequence[Any] | None = None,
        example_kwargs: Mapping[str, Any] | None = None,
        control_flow: str = "keep",
        training: str = "guard",
        strict: bool = False,
        leaf_modules: Sequence[type[nn.Module] | nn.Module | str] = (),
        leaf_functions: Sequence[Callable[..., Any]] = (),
        max_nodes: int = MAX_NODES,
        library_path: str = "traceable",
        dynamic_shapes: Any = None,
        check: bool = False,
    ) -> None:
        options = Options(
            example_args,
            example_kwargs,
            control_flow,
            training,
            strict,
            leaf_modules,
            leaf_functions,
            max_nodes,
            library_path,
            dynamic_shapes,
        )
        super().__init__(autowrap_modules, autowrap_functions, param_shapes_constant, options)
        checking.require_example(check, self._options)
        self._check = check

    def trace(self, root: nn.Module | Callable[..., Any], concrete_args: ConcreteArgs = None) -> fx.Graph:
        """The graph of `root`. Its regions and constants are left on `self.root`, for `fx.GraphModule` to find."""

        def graph_for(options: Options) -> fx.Graph:
            graph = tracer.trace_with(self, root, concrete_args, options)
            return declaring.graph_with_declared_sizes(self.root, graph, options)

        if not self._check:
            self.graph = graph_for(self._options)
            return self.graph
        graphs: dict[fx.GraphModule, fx.Graph] = {}

        def traced(options: Options) -> fx.GraphModule:
            graph = graph_for(options)
            module = fx.GraphModule(self.root, copy_graph(graph))  # the graph itself has to stay without an owner
            graphs[module] = graph
            return module

        is_forward = self.traced_func_name == "forward" or not isinstance(root, nn.Module)
        model = root if is_forward else getattr(root, self.traced_func_name)
        self.graph = graphs[checking.accepted(checking.trace_and_verify(traced, model, self._options))]
        return self.graph
