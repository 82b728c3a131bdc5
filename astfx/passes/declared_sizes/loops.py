"""Unrolls a loop whose number of iterations is known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.fx.node import Argument

from astfx.ir.regions import While, all_graphs, results_of
from astfx.ir.tree import MISSING
from astfx.passes.simplification import rules
from astfx.passes.simplification.editing import Editor
from astfx.passes.simplification.facts import Facts, constant_of
from astfx.value import Value

MOST_NODES = 5_000
"""A loop that would leave more nodes than this stays a loop."""


def unroll(call: fx.Node, loop: While, facts: Facts, editor: Editor) -> bool:
    """Returns whether the loop is gone."""
    body = loop.graphs()["body"]
    size = sum(len(part.graph.nodes) for part in all_graphs(body))
    count = _iterations(call, loop, facts, MOST_NODES // size)
    if count is None:
        return False
    carried: Sequence[Argument] = call.args[1 : 1 + loop.carried]
    for _ in range(count):
        carried = editor.inline(call, body, [*carried, *call.args[1 + loop.carried :]])[1:]
    editor.finish_call(call, carried)
    return True


def _iterations(call: fx.Node, loop: While, facts: Facts, most: int) -> int | None:
    """Runs just the body's arithmetic on constants. None if the test needs more than that, or holds for too long."""
    graph = loop.graphs()["body"].graph
    test, *operands = map(facts.constant, call.args)
    for count in range(most + 1):
        if test is MISSING or not test:
            return None if test is MISSING else count
        test, *operands[: loop.carried] = _run(graph, operands)
    return None


def _run(graph: fx.Graph, operands: list[Value]) -> list[Value]:
    values: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), operands))
    for node in graph.nodes:
        if node.op.startswith("call"):
            values[node] = rules.evaluate(node, constant_of(node.args, values.get))
        elif node.op == "get_attr":
            values[node] = MISSING
    return [constant_of(result, values.get) for result in results_of(graph)]
