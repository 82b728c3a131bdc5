"""Counts the FLOPs of a Llama's matrix products by module, as formulas in the batch size and the length.

Nothing runs: each node has its shape in `meta["val"]`, and the modules around it in `meta["nn_module_stack"]`.
"""

import collections
import math

import sympy
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from transformers import LlamaConfig, LlamaForCausalLM

import astfx


def shape(node):
    return [size if isinstance(size, int) else size.node.expr for size in node.meta["val"].shape]


def flops_of(node, graph):
    """A multiplication and an addition for each term of each element of the result."""
    is_linear = node.op == "call_module" and isinstance(graph.get_submodule(node.target), nn.Linear)
    if is_linear or node.target is torch.matmul:
        return 2 * math.prod(shape(node)) * shape(node.args[0])[-1]
    if node.target is F.scaled_dot_product_attention:
        query, key, value = map(shape, node.args[:3])
        return 2 * math.prod(query[:-1]) * key[-2] * (key[-1] + value[-1])
    return 0


def count(model, example, dynamic_shapes):
    """By the name of each module, "" for the whole model. It counts the root graph, and so no loop or branch."""
    graph = astfx.symbolic_trace(model, example_args=(example,), dynamic_shapes=dynamic_shapes)
    totals = collections.defaultdict(int)
    for node in graph.graph.nodes:
        if flops := flops_of(node, graph):
            for path in ("", *(path for path, _ in node.meta.get("nn_module_stack", {}).values())):
                totals[path] += flops
    return dict(totals)


def small_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=2, use_cache=False, **sizes)).eval()


if __name__ == "__main__":
    sizes = {"input_ids": {0: Dim("batch"), 1: Dim("length")}}
    for path, flops in count(small_llama(), torch.randint(99, (2, 5)), sizes).items():
        if path.count(".") <= 3:
            print(f"{path or 'total':32}{sympy.factor(flops)}")
