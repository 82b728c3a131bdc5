"""What makes a translated model smaller and faster."""

from __future__ import annotations

import onnx_ir as ir
import onnxscript.optimizer
import onnxscript.version_converter

from astfx.lowering.onnx.writer import ALWAYS_FAILS

_DRAWS = {
    *(f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")),
    "Bernoulli",
    "Multinomial",
    "Dropout",
}


def optimize(model: ir.Model, opset: int) -> None:
    """Convert the model to this opset, and optimize it, in place."""
    onnxscript.version_converter.convert_version(model, opset, fallback=True)
    onnxscript.optimizer.optimize_ir(model)


def drawn_values(graph: ir.Graph) -> set[ir.Value]:
    """The values of the main graph that depend on random numbers."""
    drawn: set[ir.Value] = set()
    for node in graph:
        inner = [
            each
            for attribute in node.attributes.values()
            if attribute.type == ir.AttributeType.GRAPH
            for each in attribute.as_graph().all_nodes()
        ]
        if any(_draws(each) or not drawn.isdisjoint(each.inputs) for each in (node, *inner)):
            drawn.update(node.outputs)
    return drawn


def _draws(node: ir.Node) -> bool:
    return node.op_type in _DRAWS and ALWAYS_FAILS not in node.metadata_props
