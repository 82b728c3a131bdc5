"""The saved form of a graph: its nodes as plain records. Loading builds them again and never traces."""

from __future__ import annotations

import pickle
from typing import Any

from torch import fx

from astfx.ir.portable import by_name, if_loadable

FORMAT_VERSION = 1

_MODULE_STACK = "nn_module_stack"


class NodeAt:
    """Stands for the node at this position. Saved graphs name this class."""

    def __init__(self, position: int) -> None:
        self.position = position

    def __reduce__(self) -> Any:
        return NodeAt, (self.position,)


def check_version(version: int) -> None:
    """Refuse a file that a newer astfx wrote."""
    if version > FORMAT_VERSION:
        raise pickle.UnpicklingError(
            f"this graph was saved in format {version}, and this astfx reads formats up to {FORMAT_VERSION}; "
            "upgrade astfx to load it"
        )


class Encoder:
    """Makes the records. An object that many nodes hold is encoded, and so pickled, once."""

    def __init__(self) -> None:
        self._done: dict[tuple[Any, int], tuple[Any, Any]] = {}

    def _once(self, encode: Any, value: Any, *rest: Any) -> Any:
        key = encode, id(value)
        if key not in self._done:
            self._done[key] = value, encode(value, *rest)
        return self._done[key][1]

    def nodes(self, graph: fx.Graph) -> list[tuple[Any, ...]]:
        """For each node: its name, op, target, args, kwargs, type and meta."""
        places = {node: NodeAt(position) for position, node in enumerate(graph.nodes)}

        def argument(value: Any) -> Any:
            return places[value] if isinstance(value, fx.Node) else self._once(by_name, value)

        return [
            (
                node.name,
                node.op,
                self._once(by_name, node.target),
                fx.node.map_aggregate(node.args, argument),
                {name: fx.node.map_aggregate(value, argument) for name, value in node.kwargs.items()},
                self._once(if_loadable, node.type),
                self.meta(node.meta),
            )
            for node in graph.nodes
        ]

    def meta(self, meta: dict[str, Any]) -> dict[str, Any]:
        return {
            key: self._once(self._module_stack if key == _MODULE_STACK else if_loadable, value)
            for key, value in meta.items()
        }

    def _module_stack(self, stack: Any) -> Any:
        """A class that the loading process lacks becomes its name, as in torch.export's graphs."""
        return {
            key: (
                path,
                self._once(if_loadable, cls, f"{cls.__module__}.{cls.__name__}") if isinstance(cls, type) else cls,
            )
            for key, (path, cls) in stack.items()
        }


def loaded_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """Without the details that did not load."""
    return {key: value for key, value in meta.items() if value is not None}


def build_nodes(graph: fx.Graph, records: list[tuple[Any, ...]]) -> None:
    """The inverse of `Encoder.nodes`."""
    nodes: list[fx.Node] = []

    def argument(value: Any) -> Any:
        return nodes[value.position] if isinstance(value, NodeAt) else value

    for name, op, target, args, kwargs, hint, meta in records:
        args, kwargs = fx.node.map_aggregate((args, kwargs), argument)
        nodes.append(graph.create_node(op, target, args, kwargs, name, hint))
        nodes[-1].meta = loaded_meta(meta)
