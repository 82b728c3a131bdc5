"""Noting on each node the shape that it has, at all the sizes that are declared."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from astfx.ir import tree
from astfx.ir.graph import copy_graph, with_graph
from astfx.ir.nodes import leaves_in
from astfx.ir.regions import all_graphs, region_of
from astfx.value import Value


def propagate_shapes(
    gm: fx.GraphModule,
    example_args: Sequence[Value] = (),
    example_kwargs: Mapping[str, Value] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> None:
    """Put fake tensors with symbolic sizes in each node's `meta["val"]`, and `tensor_meta`, in regions too.

    The example gives the arguments' structure, ranks, dtypes and devices. `dynamic_shapes` is spelled as in
    `torch.export`, and without it every size varies. A node whose value cannot be known gets no note. Nothing is
    computed, and neither the model nor the example is changed.
    """
    from astfx.analysis import shapes  # it imports sympy, which takes a second

    if not isinstance(gm, fx.GraphModule):
        raise TypeError(
            f"propagate_shapes takes a torch.fx.GraphModule, not {type(gm).__name__}; trace the model first"
        )
    if not isinstance(example_args, (tuple, list)):
        raise TypeError(f"example_args is a tuple of arguments, such as (x,), not {type(example_args).__name__}")
    declaration = shapes.declare(inspect.signature(gm.forward), example_args, example_kwargs, dynamic_shapes)
    _own_regions(gm)
    found = shapes.analyse(gm, example_args, example_kwargs, declaration)
    if guard := found.failed_guard:
        text = ", ".join(part for part in leaves_in(guard.args) if isinstance(part, str))
        raise ValueError(f"the graph was traced for other calls than this example: a guard on {text} would fail")
    found.note()


def clear_shapes(gm: fx.GraphModule) -> None:
    """Take away all that `propagate_shapes` has noted."""
    from astfx.analysis.shapes.notes import KEYS

    for node in (node for part in all_graphs(gm) for node in part.graph.nodes):
        node.meta = {key: value for key, value in node.meta.items() if key not in KEYS}


def _own_regions(module: fx.GraphModule) -> None:
    """Give the module copies of its regions, since the graphs that it was made from or into have the same ones."""
    own: set[Any] = {module}
    for node in module.graph.find_nodes(op="call_module"):
        if (region := region_of(node, module)) is not None and region not in own:
            graphs = {name: with_graph(part, copy_graph(part.graph)) for name, part in region.graphs().items()}
            for part in graphs.values():
                _own_regions(part)
            own.add(twin := region.with_graphs(graphs))
            tree.put(*tree.own_parent(module, str(node.target), own), twin)
