"""What FX quantization needs of a graph that astfx traced for it."""

from __future__ import annotations

from torch import fx

from astfx.ir.effects import Effects
from astfx.passes.binding import OUT_OF_PLACE, is_private


def adapt(graph: fx.Graph, tracer: fx.Tracer) -> None:
    """It has patterns for `add` and `mul` only, so `a += b` becomes `add` where nothing else sees `a`."""
    if not any(cls.__name__ == "QuantizationTracer" for cls in type(tracer).__mro__):  # importing it takes long
        return
    effects = Effects(tracer.root)
    for in_place, plain in OUT_OF_PLACE.items():
        for node in graph.find_nodes(op="call_function", target=in_place):
            if is_private(node.args[0], effects):
                with graph.inserting_before(node):
                    twin = graph.call_function(plain, node.args, node.kwargs, node.type)
                tracer.node_name_to_scope[twin.name] = tracer.node_name_to_scope[node.name]
                node.replace_all_uses_with(twin, propagate_meta=True)
                graph.erase_node(node)
