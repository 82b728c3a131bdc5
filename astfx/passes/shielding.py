"""Spells a graph's effects as data edges, which are all that a stock pass goes by.

An edge is a call of `ops.after`, which hands its first argument on:

    before = x.sum()                  x_1 = after(x, "source")
    x.add_(1)                         before = x_1.sum()
    return before, x.sum()            add_ = after(x_1, 1, before).add_(1)
                                      return before, after(x_1, 2, add_).sum()

Now `add_` is no dead code, neither `sum` can move across it, and the two are no common subexpression. The markers are
numbered so that no two of them are one either.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Hashable, Iterable

import torch
from torch import fx
from torch.fx.node import Argument, Target

from astfx.ir import ops
from astfx.ir.nodes import calls
from astfx.passes.constraints import Constraints

SOURCE = "source"
"""The label of the marker through which all uses of a value go, if the value is changed in place.

Quantization gives each use of a result a dequantized copy of its own. Behind this marker they share one.
"""

_CALLED_BY_NAME = "called_by_name"


def shield(graph: fx.Graph, constraints: Constraints, keeps_order: bool = True) -> None:
    """Add the markers. The graph's nodes have the names of those that `constraints` speaks of.

    Without `keeps_order`, they only guard against passes that leave each node in its place.
    """
    _Shield(graph, constraints, keeps_order).run()


def unshield(graph: fx.Graph) -> None:
    """Take the markers out, and with them what a pass added only to feed them."""
    for marker in reversed(graph.find_nodes(op="call_function", target=ops.after)):
        value, *awaited = marker.args
        for user in list(marker.users):
            replacements: dict[fx.Node, Argument] = {**{each: each for each in user.all_input_nodes}, marker: value}
            user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), replacements.__getitem__)
        graph.erase_node(marker)
        for each in dict.fromkeys(each for each in awaited if isinstance(each, fx.Node)):
            if not each.users and each.target == "dequantize":
                graph.erase_node(each)
    for node in list(graph.nodes):
        if node.target is ops.draw and _CALLED_BY_NAME in node.meta:
            with graph.inserting_before(node):
                call = graph.call_function(node.meta.pop(_CALLED_BY_NAME))
            node.replace_all_uses_with(call, propagate_meta=True)
            graph.erase_node(node)


class _Shield:
    def __init__(self, graph: fx.Graph, constraints: Constraints, keeps_order: bool) -> None:
        self.graph, self.constraints, self.keeps_order = graph, constraints, keeps_order
        self.originals = {node: constraints.nodes[node.name] for node in graph.nodes if node.name in constraints.nodes}
        self.twins = {original: node for node, original in self.originals.items()}
        self.position: dict[fx.Node, int] = {node: position for position, node in enumerate(graph.nodes)}
        self._bits: dict[fx.Node, int] = {}
        self._ancestors: dict[fx.Node, int] = {}  # as a set of `_bits`, with the node's own
        self._latest: dict[fx.Node, fx.Node] = {}  # the marker that later uses of a value go through
        self._last_write: dict[Hashable, fx.Node] = {}
        self._numbers = itertools.count(1)

    def run(self) -> None:
        sources: list[fx.Node] = []
        for node in list(self.graph.nodes):
            if node.op != "placeholder":  # placeholders have to come first
                for source in sources:
                    self._latest[source] = self._marker(node, source, (), SOURCE)
                sources = []
            original = self.originals.get(node)
            self._use_latest(node)
            if original is not None and node.op.startswith("call"):
                self._tie(node, original)
            self._tie_made_items(node)
            self._note(node)
            if original in self.constraints.written:
                self._last_write.update(dict.fromkeys(self.constraints.written[original], node))
            if original in self.constraints.sources:
                sources.append(node)
        self._keep()

    def _note(self, node: fx.Node) -> None:
        ancestors = self._bits.setdefault(node, 1 << len(self._bits))
        for each in node.all_input_nodes:
            ancestors |= self._ancestors[each]
        self._ancestors[node] = ancestors

    def _follows(self, later: fx.Node, earlier: fx.Node) -> bool:
        return bool(self._ancestors[later] & self._bits[earlier])

    def _marker(self, user: fx.Node, value: Argument, awaited: Iterable[fx.Node], label: str = "") -> fx.Node:
        with self.graph.inserting_before(user):
            marker = self.graph.call_function(ops.after, (value, label or next(self._numbers), *awaited))
        self.position[marker] = self.position[user]
        self._note(marker)
        return marker

    def _use_latest(self, node: fx.Node) -> None:
        """A value that was changed since its last use gets a new name, as it would in SSA form."""
        for value in node.all_input_nodes:
            latest, original = self._latest.get(value, value), self.originals.get(value)
            write = self._last_write.get(self.constraints.group(original)) if original is not None else None
            if write is not None and not self._follows(latest, write) and node.op != "output":
                latest = self._latest[value] = self._marker(node, latest, [write])
            if latest is not value:
                node.replace_input_with(value, latest)

    def _tie(self, node: fx.Node, original: fx.Node) -> None:
        if not self.keeps_order:
            return
        self._note(node)
        earlier = [self.twins[each] for each in self.constraints.earlier[original] if each in self.twins]
        awaited: list[fx.Node] = []
        for each in sorted(earlier, key=self.position.__getitem__, reverse=True):
            if each.op != "get_attr" and not any(self._follows(later, each) for later in (node, *awaited)):
                awaited.append(each)
        if original in self.constraints.own_calls:
            self._wait(node, awaited, is_shared=False)
        elif awaited:
            chain = self._chain_to(node, self.position[awaited[0]])
            self._wait(chain[0], [self._end_of_chain(each, chain[0]) for each in awaited], is_shared=len(chain) == 1)
            for each in chain:
                self._note(each)

    def _tie_made_items(self, node: fx.Node) -> None:
        """Quantization takes `torch.zeros(n)` for no tensor, and then fails on a `cat` that has it after a real one."""
        items = node.args[0] if node.args and calls(node, torch.cat, torch.stack) else ()
        if isinstance(items, (list, tuple)) and items and isinstance(first := items[0], fx.Node):
            for item in dict.fromkeys(each for each in items if isinstance(each, fx.Node) and each is not first):
                if _starts_from_literal(item):
                    node.replace_input_with(item, self._marker(node, item, [first]))

    def _chain_to(self, node: fx.Node, limit: int) -> list[fx.Node]:
        """A pattern such as conv, norm and relu matches only in one piece, so the edge goes to its first node."""
        chain = [node]
        while (
            (first := _operand(chain[0])) is not None and first.op.startswith("call") and first.target is not ops.after
        ):
            if len(first.users) > 1 or self.position[first] <= limit or _operand(first) is None:
                break
            chain.insert(0, first)
        return chain

    def _end_of_chain(self, node: fx.Node, waiting: fx.Node) -> fx.Node:
        """For the same reason the edge starts at a pattern's last node."""
        while len(node.users) == 1 and self.position[user := next(iter(node.users))] < self.position[waiting]:
            node = user
        return node

    def _wait(self, node: fx.Node, awaited: list[fx.Node], is_shared: bool) -> None:
        """Pass one of the node's arguments through a marker. A function without any is called by its name instead."""
        if (value := _operand(node)) is not None:
            marker = self._marker(node, value, awaited)
            node.replace_input_with(value, marker)
            if is_shared:
                while value.target is ops.after and isinstance(value.args[0], fx.Node):
                    value = value.args[0]
                self._latest[value] = marker
        elif node.args:
            node.update_arg(0, self._marker(node, node.args[0], awaited))
        elif node.kwargs:
            key, first = next(iter(node.kwargs.items()))
            node.update_kwarg(key, self._marker(node, first, awaited))
        elif node.op == "call_function" and (path := _public_name(node.target)):
            node.meta[_CALLED_BY_NAME], node.target = node.target, ops.draw
            node.args = (self._marker(node, path[0], awaited), path[1])

    def _keep(self) -> None:
        """One last marker uses the effects that the result does not depend on."""
        output = self.graph.output_node()
        kept: list[fx.Node] = []
        alive = self._ancestors[output]
        for node in reversed(self.graph.nodes):
            if self.originals.get(node) in self.constraints.effects and not alive & self._bits[node]:
                kept.insert(0, node)
                alive |= self._ancestors[node]
        if kept := kept + (_shared_by_getitems(self.graph) if self.keeps_order else []):
            self._marker(output, None, kept)


def _operand(node: fx.Node) -> fx.Node | None:
    """The input that is best passed through a marker. Passes look for weights right at the call."""
    return min(node.all_input_nodes, key=lambda each: each.op == "get_attr", default=None)


def _starts_from_literal(value: Argument) -> bool:
    """Whether the chain of first arguments leads to no input, weight or layer."""
    while isinstance(value, fx.Node) and value.op in ("call_function", "call_method") and value.args:
        value = value.args[0]
    return not isinstance(value, fx.Node)


def _public_name(function: Target) -> tuple[str, str] | None:
    """The module and the name under which the function can be imported."""
    module, name = str(getattr(function, "__module__", "")), str(getattr(function, "__name__", ""))
    return (module, name) if getattr(sys.modules.get(module), name, None) is function else None


def _shared_by_getitems(graph: fx.Graph) -> list[fx.Node]:
    """Values that need another user, or torch's partitioner would never finish.

    It moves a `getitem` to the partition of each input that only `getitem` nodes use, until nothing moves. In
    `positions[:, :n]` there are two such inputs.
    """
    found: dict[fx.Node, None] = {}
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        claiming = [
            each for each in node.all_input_nodes if all(user.target is operator.getitem for user in each.users)
        ]
        found.update(dict.fromkeys(claiming if len(claiming) > 1 else ()))
    return list(found)
