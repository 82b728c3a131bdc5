"""`dynamic_shapes=`: a traced graph is narrowed to the declared sizes before it is handed over."""

from __future__ import annotations

import inspect

from torch import fx, nn

from astfx import collector
from astfx.capture.state.options import Options
from astfx.ir.graph import copy_graph
from astfx.ir.regions import region_of


def with_declared_sizes(module: fx.GraphModule, options: Options) -> fx.GraphModule:
    """The module itself, changed in place if the options declare sizes."""
    if options.dynamic_shapes is not None:
        # The shape analysis imports sympy, which a trace without the option must not have to wait for.
        from astfx.analysis.shapes import declare
        from astfx.passes.declared_sizes import apply_declaration

        args, kwargs = options.example_args or (), options.example_kwargs or {}
        signature = inspect.signature(module.forward)
        declaration = declare(signature, args, kwargs, options.dynamic_shapes)
        with collector.paused():
            apply_declaration(module, args, {**_stand_ins(signature, len(args)), **kwargs}, declaration)
    return module


def _stand_ins(signature: inspect.Signature, given: int) -> dict[str, object]:
    """The example may leave out what `concrete_args` fixes. The graph does not read those, so any object will do."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {
        name: object()
        for position, (name, each) in enumerate(signature.parameters.items())
        if each.kind in named and each.default is each.empty and (position >= given or each.kind is each.KEYWORD_ONLY)
    }


def graph_with_declared_sizes(root: nn.Module, graph: fx.Graph, options: Options) -> fx.Graph:
    """The same for a Tracer's graph, which has no owner, and whose regions are attributes of the root."""
    if options.dynamic_shapes is None:
        return graph
    module = fx.GraphModule(root, copy_graph(graph))
    for name in _regions(module):
        del vars(root)[name]
    vars(root).update(_regions(with_declared_sizes(module, options)))
    return copy_graph(module.graph)


def _regions(module: fx.GraphModule) -> dict[str, nn.Module]:
    calls = module.graph.find_nodes(op="call_module")
    return {node.target: region for node in calls if (region := region_of(node, module))}
