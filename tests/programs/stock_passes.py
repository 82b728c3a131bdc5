"""Passes of torch's that know nothing of effects, and lose or reorder them when they run alone."""

import operator
import random

from torch import fx
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support


def partition(module, accepts):
    support = create_op_support(lambda _, node: node.op.startswith("call") and accepts(node))
    return CapabilityBasedPartitioner(module, support, allows_single_node_partition=True).partition_and_fuse()


def partition_at_random(seed):
    def accepts(node):
        # torch moves a getitem into the partition of its index, and then finds a cycle, on graphs of its own too.
        is_index = any(user.target is operator.getitem and user.args[0] is not node for user in node.users)
        return not is_index and random.Random(f"{seed} {node.name}").random() < 0.7

    return lambda module: partition(module, accepts)


def optimize(module):
    """Dead code elimination as a plain graph has it, then common subexpressions, then constant folding."""
    for node in reversed(module.graph.nodes):
        if not node.users and not node.is_impure():
            module.graph.erase_node(node)
    seen = {}
    for node in list(module.graph.nodes):
        if node.op in ("call_function", "call_method"):
            first = seen.setdefault((id(node.target), repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                module.graph.erase_node(node)
    # torch can fold tensors only, and a folded weight gets no gradient.
    return split_const_subgraphs(module, lambda node: getattr(node.target, "__module__", None) != "torch")


def retrace(module):
    return fx.symbolic_trace(module)
