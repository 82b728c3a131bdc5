"""Private parts of fx's Graph and code generator."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import fx
from torch.fx.graph import CodeGen, PythonCode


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
