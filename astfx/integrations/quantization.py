"""What FX quantization needs of a graph that astfx traced for it."""

from __future__ import annotations

from typing import Any

from torch import fx, nn

from astfx.analysis.effects import Effects
from astfx.ir import checks, ops
from astfx.ir.nodes import calls
from astfx.ir.tree import fetch
from astfx.passes.constraints import OUT_OF_PLACE, is_private


def adapt(graph: fx.Graph, tracer: fx.Tracer) -> None:
    """Edit the graph, if the tracer is the one that `prepare_fx` uses."""
    if any(cls.__name__ == "QuantizationTracer" for cls in type(tracer).__mro__):  # importing it takes long
        _out_of_place(graph, tracer)
        _separate_reads_of_facts(graph, tracer)
        _name_children_of_operands(graph, tracer)


def _out_of_place(graph: fx.Graph, tracer: fx.Tracer) -> None:
    """It has patterns for `add` and `mul` only, so `a += b` becomes `add` where nothing else sees `a`."""
    effects = Effects(tracer.root)
    for in_place, plain in OUT_OF_PLACE.items():
        for node in graph.find_nodes(op="call_function", target=in_place):
            if is_private(node.args[0], effects):
                node.replace_all_uses_with(_twin(node, plain, tracer))
                graph.erase_node(node)


def _separate_reads_of_facts(graph: fx.Graph, tracer: fx.Tracer) -> None:
    """Packing a weight deletes its node, even if `weight.shape` or `weight.size()` still needs it."""
    for node in graph.find_nodes(op="get_attr"):
        readers = [user for user in node.users if user.target is getattr or user.target in ("size", "dim")]
        if readers and len(readers) < len(node.users):
            twin = _twin(node, node.target, tracer)
            for reader in readers:
                reader.replace_input_with(node, twin)


def _name_children_of_operands(graph: fx.Graph, tracer: fx.Tracer) -> None:
    """Converting deletes each module that is not named or inside a called one, so those inside an operand too."""
    paths = [
        path
        for node in graph.find_nodes(op="get_attr")
        if isinstance(operand := fetch(tracer.root, str(node.target)), nn.Module)
        and any(map(_may_call_layers, node.users))
        for path, module in operand.named_modules(prefix=str(node.target), remove_duplicate=False)
        if module is not operand
    ]
    if paths:
        with graph.inserting_before(graph.output_node()):
            named = [tracer.create_node("get_attr", path, (), {}) for path in dict.fromkeys(paths)]
            # A check that always holds, since dead code elimination would remove any other use.
            tracer.create_node("call_function", checks.check, (named, "AssertionError"), {})


def _may_call_layers(user: fx.Node) -> bool:
    """A region or an opaque call may. A read or a write of one attribute, such as `training`, does not."""
    return not calls(user, getattr, ops.read_state, ops.has_state, ops.write_state, ops.delete_state)


def _twin(node: fx.Node, target: Any, tracer: fx.Tracer) -> fx.Node:
    with node.graph.inserting_before(node):
        twin = node.graph.create_node(node.op, target, node.args, node.kwargs, type_expr=node.type)
    twin.meta = dict(node.meta)
    tracer.node_name_to_scope[twin.name] = tracer.node_name_to_scope[node.name]
    return twin
