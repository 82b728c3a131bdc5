"""The saved form of a graph: its nodes as plain records. Loading builds them again and never traces.

torch pickles a GraphModule as its source and traces that again on loading, which would lose branches and state. Here
each node becomes a `SavedNode`, and a reference to another node becomes its position. So `add = x + 1` is saved as

    ("add", "call_function", <operator.add, by name>, (NodeAt(0), 1), {}, None, {...})

Loading has three steps. `graph.start_loading` checks the format's version and makes an empty GraphModule. Pickle then
restores the records and the attributes, among which are the regions, whose graphs load in this same way. Last,
`GraphModule.__setstate__` calls `build_nodes` and generates the code. A node's type and `meta` are optional: one that
cannot be loaded is dropped, whereas a target that cannot be loaded is an error.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx
from torch.fx.node import Argument, Target

from astfx.ir.portable import by_name, if_loadable

FORMAT_VERSION = 1

_MODULE_STACK = "nn_module_stack"


class NodeAt:
    """Stands for the node at this position. Saved graphs name this class."""

    def __init__(self, position: int) -> None:
        self.position = position

    def __reduce__(self) -> tuple[type[NodeAt], tuple[int]]:
        return NodeAt, (self.position,)


class SavedNode(NamedTuple):
    """The record of one node. Files hold it as a plain tuple, so the order of the fields is a stable format."""

    name: str
    op: str
    target: Target
    args: tuple[Argument, ...]
    kwargs: dict[str, Argument]
    hint: object  # the node's `type`
    meta: dict[str, Any]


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
        self._done: dict[tuple[object, int], tuple[object, object]] = {}

    def _once(self, encode: Callable[..., object], value: object, *rest: object) -> Any:
        key = encode, id(value)
        if key not in self._done:
            self._done[key] = value, encode(value, *rest)
        return self._done[key][1]

    def nodes(self, graph: fx.Graph) -> list[tuple[object, ...]]:
        """The graph's nodes in order, each as a plain tuple with the fields of `SavedNode`."""
        places = {node: NodeAt(position) for position, node in enumerate(graph.nodes)}

        def argument(value: object) -> Any:
            return places[value] if isinstance(value, fx.Node) else self._once(by_name, value)

        records = (
            SavedNode(
                node.name,
                node.op,
                self._once(by_name, node.target),
                fx.node.map_aggregate(node.args, argument),
                {name: fx.node.map_aggregate(value, argument) for name, value in node.kwargs.items()},
                self._once(if_loadable, node.type),
                self.meta(node.meta),
            )
            for node in graph.nodes
        )
        return [tuple(record) for record in records]

    def meta(self, meta: dict[str, Any]) -> dict[str, Any]:
        """The saved form of a node's or a module's `meta`. An entry that cannot be saved or loaded becomes None."""
        return {
            key: self._once(self._module_stack if key == _MODULE_STACK else if_loadable, value)
            for key, value in meta.items()
        }

    def _module_stack(self, stack: dict[str, tuple[str, type | str]]) -> dict[str, tuple[str, object]]:
        """A class that the loading process lacks becomes its name, as in torch.export's graphs."""
        return {
            key: (
                path,
                self._once(if_loadable, cls, f"{cls.__module__}.{cls.__name__}") if isinstance(cls, type) else cls,
            )
            for key, (path, cls) in stack.items()
        }


def loaded_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """A loaded `meta` without its None entries, which include those that could not be saved or loaded."""
    return {key: value for key, value in meta.items() if value is not None}


def build_nodes(graph: fx.Graph, records: list[tuple[object, ...]]) -> None:
    """Append to `graph` the nodes that `Encoder.nodes` saved, once pickle has loaded their records."""
    nodes: list[fx.Node] = []

    def argument(value: object) -> Any:
        return nodes[value.position] if isinstance(value, NodeAt) else value

    for saved in map(SavedNode._make, records):
        args, kwargs = fx.node.map_aggregate((saved.args, saved.kwargs), argument)
        nodes.append(graph.create_node(saved.op, saved.target, args, kwargs, saved.name, saved.hint))
        nodes[-1].meta = loaded_meta(saved.meta)
