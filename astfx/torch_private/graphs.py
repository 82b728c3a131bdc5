"""Private parts of fx's Graph and code generator."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.fx.graph import CodeGen, PythonCode

G = TypeVar("G", bound=fx.GraphModule)

_TEMPLATE = {
    name: value for name, value in vars(fx.GraphModule({}, fx.Graph())).items() if name not in vars(nn.Module())
}
GRAPH_MODULE_ATTRIBUTES = frozenset(_TEMPLATE)
"""The attributes that a GraphModule has and other modules do not."""

is_jit_tracing = torch._C._is_tracing


class ReplaceableCodeGen(CodeGen):
    """A CodeGen whose subclass writes the code that runs; annotated listings stay with torch."""

    def write(self, nodes: Iterable[fx.Node], root: str) -> tuple[str, dict[str, Any], dict[int, int | None]]:
        """The source of `forward`, its globals, and the index of the node on each line after the `def`."""
        raise NotImplementedError

    def _gen_python_code(self, nodes: Any, root_module: str, namespace: Any, **options: Any) -> PythonCode:
        if options.get("verbose") or options.get("record_func") or self._body_transformer:
            return super()._gen_python_code(nodes, root_module, namespace, **options)
        source, names, lines = self.write(nodes, root_module)
        return PythonCode(source, names, lines)


def codegen_of(graph: fx.Graph) -> CodeGen:
    return graph._codegen


def is_erased(node: fx.Node) -> bool:
    return node._erased


def last_node(graph: fx.Graph) -> fx.Node:
    """The last node, or the sentinel that stands before the first one; `.next` leads to later nodes."""
    return graph._root.prev


def node_name_for(graph: fx.Graph, target: Any) -> str:
    return graph._target_to_str(target)


def blank_graph_module(cls: type[G], class_name: str) -> G:
    """A GraphModule that still lacks its graph. torch's constructor would compile one and copy attributes."""
    module = cls.__new__(cls)
    nn.Module.__init__(module)
    type(module).__name__ = class_name
    vars(module).update({name: copy.copy(value) for name, value in _TEMPLATE.items() if name != "_graph"})
    return module


def has_plain_codegen(graph: fx.Graph) -> bool:
    return type(graph._codegen) is CodeGen and graph._codegen._body_transformer is None


def is_fx_tracing() -> bool:
    """Whether a stock tracer is running."""
    source = fx._symbolic_trace
    return getattr(source, "is_fx_symbolic_tracing", source.is_fx_tracing)()


def compile_function(source: str, names: dict[str, Any]) -> Any:
    """The `forward` that the source defines, with the source registered so that TorchScript can read it."""
    return fx.graph_module._forward_from_src(source, names)
