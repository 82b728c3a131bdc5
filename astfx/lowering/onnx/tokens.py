"""Keeps a graph's checks under `torch.onnx.export`, which drops every assertion. This needs no `onnx` extra.

As in `writer`, a check becomes an index that is out of range unless its test holds. Its result is a token, which is
always `[0]`. Regions hand their tokens out, and the model's results are made to depend on the last one.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from astfx.ir import checks
from astfx.ir.nodes import calls
from astfx.ir.regions import While, all_graphs, region_of, results_of
from astfx.lowering import spelling
from astfx.lowering.layouts import split
from astfx.value import Value


def with_token(module: fx.GraphModule) -> None:
    """Change a graph in normal form, whose regions are its own, so that it returns its token as a last result."""
    graph = module.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        token = graph.call_function(torch.zeros, (1,), {"dtype": torch.int64})
    for node in list(graph.nodes):
        region = region_of(node, module)
        if calls(node, checks.check):
            with graph.inserting_before(node):
                token = graph.call_function(checked, (token, node.args[0]))
        elif region and any(map(has_checks, region.graphs().values())):
            for body in region.graphs().values():
                with_token(body)
            position = len(results_of(body.graph)) - 1
            if isinstance(region, While):
                position = _carry_token(node, region, token)
            with graph.inserting_before(node.next):
                token = graph.call_function(
                    operator.add, (token, graph.call_function(operator.getitem, (node, position)))
                )
    graph.output_node().args = ((*results_of(graph), token),)
    module.recompile()


def has_checks(module: fx.GraphModule) -> bool:
    return any(part.graph.find_nodes(op="call_function", target=checks.check) for part in all_graphs(module))


def _carry_token(call: fx.Node, loop: While, token: fx.Node) -> int:
    """Add a last carried value, and give its position."""
    body, position = loop.graphs()["body"], loop.carried
    later = [
        *body.graph.find_nodes(op="placeholder")[position:],
        next(each for each in body.graph.nodes if each.op != "placeholder"),
    ]
    with body.graph.inserting_before(later[0]):
        body.graph.placeholder("token")
    body.recompile()
    call.insert_arg(1 + position, token)
    loop.carried += 1
    return position


def checked(token: Tensor, holds: Value) -> Tensor:
    return token.index_select(0, (~spelling.flag(holds)).long().reshape(1))


def depending_on(token: Tensor | None, result: Value, tests: Sequence[Value]) -> Value:
    """The result with tensors that cannot be computed unless the token can, and the further tests hold."""
    if token is None and not tests:
        return result
    token = torch.zeros(1, dtype=torch.int64) if token is None else token
    for test in tests:
        token = checked(token, test)
    layout, leaves = split(result)
    return layout.build(
        each.unsqueeze(0).index_select(0, token.to(each.device)).squeeze(0) if isinstance(each, Tensor) else each
        for each in leaves
    )
