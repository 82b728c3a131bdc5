"""Hands a graph to Brevitas, whose passes only recognize the nodes of its own copy of torch.fx."""

import copy

import brevitas.fx
import torch
from brevitas.graph.calibrate import calibration_mode
from brevitas.graph.quantize import preprocess_for_quantize, quantize
from torch import fx

import astfx
from astfx.ir.checks import guard_argument


def in_brevitas(traced):
    graph, copies = brevitas.fx.Graph(), {}
    for node in traced.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.get)
        copies[node] = graph.create_node(node.op, node.target, args, dict(kwargs), node.name)
    return brevitas.fx.GraphModule(traced, graph)


def quantized(model, batches):
    """Brevitas does not look into regions, so the graph follows the first batch's path, and raises on another."""
    traced = astfx.symbolic_trace(copy.deepcopy(model), example_args=(batches[0],), control_flow="specialize")
    module = quantize(preprocess_for_quantize(in_brevitas(traced), trace_model=False))
    for node in module.graph.nodes:  # it has put a quantizer after each input, but the guards test the input itself
        if node.target is guard_argument and node.args[0].name == f"{node.args[1]}_quant":
            node.update_arg(0, node.args[0].args[0])
    module.recompile()
    with torch.no_grad(), calibration_mode(module):
        for batch in batches:
            module(batch)
    return module.eval()
