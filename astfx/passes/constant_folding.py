"""Finishes the work of torch's `split_const_subgraphs`, which leaves the folding itself to the module's first call."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from astfx.ir.nodes import leaves_in, replace_by_value
from astfx.value import Value


def fold_now(module: Any) -> None:
    """torch's `FoldedGraphModule` would make a float parameter of a size, so plain values go into the graph."""

    def without_plain_values(_: nn.Module, arguments: object, folded: Value) -> Value:
        (held,) = module.graph.find_nodes(op="get_attr", target=module.fx_const_folded_attrs_name)
        values = list(folded) if type(folded) is tuple else [folded]
        for node, index in [(user, user.args[1]) for user in held.users] if type(folded) is tuple else [(held, 0)]:
            if not any(map(torch.is_tensor, leaves_in(values[index]))):
                replace_by_value(node, values[index])
                values[index] = torch.empty(0)
        return tuple(values) if type(folded) is tuple else values[0]

    if module.const_subgraph_module is not None and not module.has_folding_been_run:
        with module.const_subgraph_module.register_forward_hook(without_plain_values):
            module.run_folding()
        module.recompile()
