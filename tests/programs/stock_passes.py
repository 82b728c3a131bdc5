"""Passes of torch's that know nothing of effects, and lose or reorder them when they run alone."""

import random

from torch import fx
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.utils.fuser_utils import validate_partition

from astfx.analysis.operators import row_of
from astfx.ir import ops


def partitioner(module, accepts):
    support = create_op_support(lambda _, node: node.op.startswith("call") and accepts(node))
    return CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)


def partition(module, accepts):
    return partitioner(module, accepts).partition_and_fuse()


def partition_at_random(seed):
    def fx_pass(module):
        tool = partitioner(module, lambda node: random.Random(f"{seed} {node.name}").random() < 0.7)
        # torch moves each getitem to the partition of its input, which may close a cycle, in its own graphs too.
        return tool.fuse_partitions(
            [each for each in tool.propose_partitions() if validate_partition(list(each.nodes))]
        )

    return fx_pass


def optimize(module):
    """Dead code elimination as a plain graph has it, then common subexpressions, then constant folding."""
    for node in reversed(module.graph.nodes):
        if not node.users and not node.is_impure():
            module.graph.erase_node(node)
    seen = {}
    for node in list(module.graph.nodes):
        # Two results have to stay two tensors.
        may_be_returned = not all(user.target is ops.after or row_of(user).is_fresh for user in node.users)
        if node.op in ("call_function", "call_method") and not may_be_returned:
            first = seen.setdefault((id(node.target), repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                module.graph.erase_node(node)
    # torch can fold tensors only, and a folded weight gets no gradient.
    return split_const_subgraphs(module, lambda node: getattr(node.target, "__module__", None) != "torch")


def retrace(module):
    return fx.symbolic_trace(module)
