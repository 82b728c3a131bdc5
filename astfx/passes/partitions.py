"""Decides which piece each node goes to and in which order the pieces run, or refuses."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Hashable, Iterator

from torch import fx
from torch.fx.node import Target

from astfx.analysis.effects import Effects, aliases
from astfx.errors import SplitError
from astfx.ir import modes, root
from astfx.ir.nodes import calls, describe
from astfx.torch_private import operators

_EXITS: dict[Target, Target] = {modes.enter_mode: modes.exit_mode, operators.enter_autocast: operators.exit_autocast}
_Edge = tuple[fx.Node, fx.Node, str]  # the earlier node, the later one, and why they have this order


def is_reference(node: fx.Node) -> bool:
    """Whether the node only names something that the module holds, so that each piece can name it again."""
    if node.target is root.root_module or node.target is root.root_model:
        return isinstance(node.args[0], fx.Node) and node.args[0].op == "get_attr"
    return node.op == "get_attr"


class Partitions:
    """`of[node]` is a node's partition, `order` that of the pieces, and `modes_at[node]` what is entered there."""

    def __init__(
        self, graph: fx.Graph, effects: Effects, callback: Callable[[fx.Node], Hashable], pinned: set[fx.Node]
    ) -> None:
        """`pinned` are the references that have to be read at their own place, since the attribute may be rebound."""
        self.of: dict[fx.Node, Hashable] = {}
        self.exits: dict[fx.Node, fx.Node] = {}
        self.modes_at: dict[fx.Node, tuple[fx.Node, ...]] = {}
        waiting = []
        for node in graph.nodes:
            if node in pinned:
                waiting.append(node)
            elif node.op not in ("placeholder", "output") and not is_reference(node):
                partition = callback(node)
                if not isinstance(partition, (int, str)):
                    raise TypeError(f"the callback gave {partition!r} for {describe(node)}; a partition is an int")
                self.of.update(dict.fromkeys([*waiting, node], partition))
                waiting = []
        self._find_modes(graph)
        self.order = self._sort(graph, effects)

    def _find_modes(self, graph: fx.Graph) -> None:
        entered: tuple[fx.Node, ...] = ()
        for node in graph.nodes:
            if _can_be_entered_again(node):
                entered += (node,)
                self.exits[node] = next(iter(node.users))
            self.modes_at[node] = entered
            if node.args and isinstance(enter := node.args[0], fx.Node) and self.exits.get(enter) is node:
                entered = tuple(each for each in entered if each is not enter)

    def inputs_of(self, node: fx.Node) -> Iterator[fx.Node]:
        """What a piece needs in order to run the node, which includes entering the modes around it."""
        for user in self.modes_at[node] if self.is_mode(node) else (*self.modes_at[node], node):
            yield from user.all_input_nodes

    def is_mode(self, node: fx.Node) -> bool:
        """Whether the node enters or leaves a mode that each piece enters and leaves for itself."""
        return any(node is enter or node is self.exits[enter] for enter in self.modes_at[node])

    def _sort(self, graph: fx.Graph, effects: Effects) -> list[Hashable]:
        """The order of first appearance, as far as the graph allows."""
        rank = {partition: position for position, partition in enumerate(dict.fromkeys(self.of.values()))}
        needs: dict[Hashable, dict[Hashable, _Edge]] = {partition: {} for partition in rank}

        def require(earlier: fx.Node, later: fx.Node, why: str) -> None:
            if earlier in self.of and later in self.of and self.of[earlier] != self.of[later]:
                needs[self.of[later]].setdefault(self.of[earlier], (earlier, later, why))

        for node in self.of:
            for used in self.inputs_of(node):
                require(used, node, "needs the result of")
        ranks = [rank[partition] for partition in self.of.values()]
        if ranks != sorted(ranks):  # consecutive pieces keep every order
            ignored = {node for node in graph.nodes if node not in self.of or self.is_mode(node)}
            for earlier, later in aliases.ordering(graph, effects, ignored):
                require(earlier, later, "has to run after, because of an effect,")
        return self._topological(needs, rank)

    def _topological(self, needs: dict[Hashable, dict[Hashable, _Edge]], rank: dict[Hashable, int]) -> list[Hashable]:
        partitions, order = list(rank), []
        followers: dict[Hashable, list[Hashable]] = {partition: [] for partition in rank}
        for partition, needed in needs.items():
            for earlier in needed:
                followers[earlier].append(partition)
        ready = [rank[partition] for partition in rank if not needs[partition]]
        while ready:
            order.append(done := partitions[heapq.heappop(ready)])
            for follower in followers[done]:
                del needs[follower][done]
                if not needs[follower]:
                    heapq.heappush(ready, rank[follower])
        if len(order) < len(rank):
            raise SplitError(self._explain_cycle(needs))
        return order

    def _explain_cycle(self, needs: dict[Hashable, dict[Hashable, _Edge]]) -> str:
        walked: dict[Hashable, _Edge] = {}
        partition = next(partition for partition, needed in needs.items() if needed)
        while partition not in walked:
            earlier, walked[partition] = next(iter(needs[partition].items()))
            partition = earlier
        cycle = list(walked.values())[list(walked).index(partition) :]
        return "no order of the pieces keeps the graph's meaning, since the partitions form a cycle:" + "".join(
            f"\n  {describe(later)} in partition {self.of[later]} {why} {describe(earlier)} "
            f"in partition {self.of[earlier]}"
            for earlier, later, why in cycle
        )


def _can_be_entered_again(node: fx.Node) -> bool:
    """Whether the node enters a mode that one piece can leave and the next can enter again.

    Leaving `fork_rng` would restore the generator, so that mode stays open from piece to piece.
    """
    if not calls(node, *_EXITS) or node.args[:1] == ("fork_rng",):
        return False
    return [user.target for user in node.users] == [_EXITS[node.target]] and not next(iter(node.users)).users
