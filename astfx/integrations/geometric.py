"""What PyTorch Geometric's `to_hetero` needs of a graph that astfx traced for it.

It repeats each node, and each child of the model, for every type of node or edge. It has no rule for `get_attr`.
"""

from __future__ import annotations

from torch import fx, nn

from astfx.capture.state.signals import TraceError
from astfx.ir.nodes import describe, replace_by_value
from astfx.ir.regions import region_of
from astfx.ir.tree import fetch
from astfx.torch_private import modules


def is_its_tracer(tracer: fx.Tracer) -> bool:
    return type(tracer).__module__.startswith("torch_geometric.")


def adapt(graph: fx.Graph, root: nn.Module) -> None:
    """Freeze `training`, as the tool does and warns of, and make the regions children of the model for it to repeat."""
    for node in graph.find_nodes(op="get_attr"):
        if str(node.target).rpartition(".")[2] != "training":
            raise TraceError(
                f"to_hetero cannot repeat {describe(next(iter(node.users), node))} for each type, since it uses "
                f"{node.target!r} as a value, as a branch or a loop does with its layers",
                fix="give fallback() an example that decides the test, or move that code into a module of its own",
            )
        replace_by_value(node, fetch(root, str(node.target)))
    for node in graph.find_nodes(op="call_module") if not isinstance(root, nn.Sequential) else ():
        if region_of(node, root) and node.target in vars(root):
            modules.children(root)[str(node.target)] = vars(root).pop(str(node.target))
