"""The one dispatch for running a node.

The example's run, the meta tensors, constant folding and export each run nodes on values of their own. They share
this step, and differ only in what they put in place of particular operators.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.fx.node import Argument

from astfx import structures


def with_values(argument: Argument, value_of: Callable[[fx.Node], Any]) -> Any:
    """The argument with a value in place of each node. Its lists and dicts are plain ones, so they can be changed."""
    if type(argument) is fx.Node:
        return value_of(argument)
    return structures.map_leaves(argument, lambda leaf: value_of(leaf) if isinstance(leaf, fx.Node) else leaf)


def run_node(
    node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any], attribute: Callable[[str], Any] | None = None
) -> Any:
    """The node's result for these values of its arguments. `attribute` finds a `get_attr` or `call_module` target."""
    if callable(node.target):
        return node.target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    if attribute is None or node.op not in ("get_attr", "call_module"):
        raise ValueError(f"the {node.op} node {node.name!r} cannot be run by itself")
    found = attribute(node.target)
    return found if node.op == "get_attr" else found(*args, **kwargs)


def run_graph(graph: fx.Graph, arguments: Sequence[Any], step: Callable[[fx.Node, Any, Any], Any]) -> Any:
    """The graph's result for one value per placeholder. `step` gives each other node's, from its args and kwargs."""
    values = dict(zip(graph.find_nodes(op="placeholder"), arguments))
    for node in graph.nodes:
        if node.op == "placeholder":
            continue
        args, kwargs = with_values((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return args[0]
        values[node] = step(node, args, kwargs)
