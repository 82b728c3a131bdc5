"""The Graph and GraphModule that astfx makes."""

from __future__ import annotations

from typing import Any

from torch import fx, nn

from astfx.ir.codegen import CodeGen


class Graph(fx.Graph):
    """An fx.Graph that writes its code with astfx's generator."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.set_codegen(CodeGen())


class GraphModule(fx.GraphModule):
    """A traced model, or the body of one of its regions."""


_OWN_ATTRIBUTES = frozenset(vars(GraphModule({}, Graph()))) - frozenset(vars(nn.Module()))


def adopt(holder: nn.Module, graph: fx.Graph, class_name: str = "GraphModule") -> GraphModule:
    """A GraphModule that takes over all of `holder`'s attributes, whether or not the graph names them.

    torch's constructor copies only what the graph names, and turns plain tensors into buffers. Either would
    change `state_dict`.
    """
    if not any(node.op in ("get_attr", "call_module") for node in graph.nodes):
        module = GraphModule({}, graph, class_name)
    else:
        module = GraphModule({}, Graph(), class_name)
        module.graph = graph
    vars(module).update({name: value for name, value in vars(holder).items() if name not in _OWN_ATTRIBUTES})
    return module
