"""What the tracer has said about the nodes whose value does not follow from their operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx, nn
from torch.fx.node import Argument

from astfx.ir import ops
from astfx.ir.nodes import nodes_in


class OneOf(NamedTuple):
    """A value that is one of several arguments, as the result of a branch is."""

    options: Sequence[Argument]
    test: Argument = None
    """For the two arms of an `if`, with the false one first: the test that picks between them."""


class Declarations:
    def __init__(self) -> None:
        self.objects: dict[fx.Node, Any] = {}
        """The real value that a node has, or had in the example."""
        self.layers: dict[fx.Node, nn.Module] = {}
        """The layer of torch's that a node calls."""
        self.one_of: dict[fx.Node, OneOf] = {}
        self.items: dict[fx.Node, list[Argument]] = {}
        """For each list that lives in the graph, all that has been put in it so far."""
        self.unknown: set[fx.Node] = set()
        """The nodes of which nothing but perhaps a type may be inferred, whatever their operator suggests."""

    def options(self, node: fx.Node) -> OneOf | None:
        return OneOf(node.args[1:]) if node.target is ops.choose else self.one_of.get(node)

    def sources(self, node: fx.Node) -> Sequence[fx.Node]:
        """The nodes from which all that is known of this one follows."""
        if node in self.objects or node in self.unknown:
            return ()
        if (one_of := self.options(node)) is not None:
            return nodes_in(list(one_of.options))
        return nodes_in(self.items[node]) if node in self.items else node.all_input_nodes
