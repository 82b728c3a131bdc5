"""What FX quantization needs of a graph that astfx traced for it."""

from __future__ import annotations

import warnings
from typing import Any

from torch import fx, nn

from astfx.analysis.effects import Effects
from astfx.analysis.effects.present import PresentEffects
from astfx.capture.state.call_stack import level_of_caller
from astfx.errors import TraceWarning
from astfx.ir import ops
from astfx.ir.nodes import calls, describe
from astfx.ir.regions import all_graphs
from astfx.ir.tree import fetch
from astfx.passes import quantizing
from astfx.passes.constraints import OUT_OF_PLACE, Constraints, is_private
from astfx.passes.shielding import shield
from astfx.torch_private import quantization

_TRACED_BY_ASTFX = "traced_by_astfx"
"""The key in the `meta` of an output node, which is all that `prepare_fx` takes over from the traced graph."""


def adapt(graph: fx.Graph, tracer: fx.Tracer) -> None:
    """Edit the graph for the tracer that `prepare_fx` uses."""
    _out_of_place(graph, tracer)
    # The markers stay in the graph, since `convert_fx` runs later and drops what nothing uses.
    shield(graph, Constraints(graph, PresentEffects(tracer.root)), keeps_order=False)
    _name_children_of_operands(graph, tracer)
    for marker in graph.find_nodes(op="call_function", target=ops.after):
        tracer.node_name_to_scope[marker.name] = ("", type(tracer.root))
    graph.output_node().meta[_TRACED_BY_ASTFX] = True


def finish(prepared: fx.GraphModule) -> None:
    """Take out the observers that cannot work, and say which layers the tool has not seen."""
    if not prepared.graph.output_node().meta.pop(_TRACED_BY_ASTFX, False):
        return
    floats = quantizing.floats_in(prepared, (), lambda call, arguments: None)
    quantizing.leave_in_float(prepared, quantizing.misplaced(prepared, floats))
    quantization.renew_notes(prepared, quantizing.separate_reads(prepared))
    prepared.recompile()
    inside = [node for body in list(all_graphs(prepared))[1:] for node in body.graph.nodes]
    layers = {node.meta["module"]: node for node in inside if node.target is ops.call_module and "module" in node.meta}
    if layers := {path: node for path, node in layers.items() if quantizing.has_weights(fetch(prepared, path))}:
        warnings.warn(
            "these layers run inside a branch or a loop, where torch's quantization does not look, so they stay in "
            "floating point there; astfx.apply_pass quantizes them too:"
            + "".join(f"\n  {path}: {describe(node)}" for path, node in layers.items()),
            TraceWarning,
            stacklevel=level_of_caller(),
        )


def _out_of_place(graph: fx.Graph, tracer: fx.Tracer) -> None:
    """It has patterns for `add` and `mul` only, so `a += b` becomes `add` where nothing else sees `a`."""
    effects = Effects(tracer.root)
    for in_place, plain in OUT_OF_PLACE.items():
        for node in graph.find_nodes(op="call_function", target=in_place):
            if is_private(node.args[0], effects):
                node.replace_all_uses_with(_twin(node, plain, tracer))
                graph.erase_node(node)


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
            tracer.create_node("call_function", ops.after, (None, "layers", *named), {})


def _may_call_layers(user: fx.Node) -> bool:
    """A region or an opaque call may. A read or a write of one attribute, such as `training`, does not."""
    return not calls(user, getattr, ops.read_state, ops.has_state, ops.write_state, ops.delete_state)


def _twin(node: fx.Node, target: Any, tracer: fx.Tracer) -> fx.Node:
    with node.graph.inserting_before(node):
        twin = node.graph.create_node(node.op, target, node.args, node.kwargs, type_expr=node.type)
    twin.meta = dict(node.meta)
    tracer.node_name_to_scope[twin.name] = tracer.node_name_to_scope[node.name]
    return twin
