"""What a pass has to respect in one graph. `shielding` makes it hard to break, and `auditing` finds what was broken."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable

from torch import Tensor, fx, nn
from torch.fx.node import Argument, Target

from astfx.analysis.effects import Effect, Effects, aliases, rules
from astfx.analysis.operators import row_of
from astfx.ir import ops
from astfx.ir.nodes import calls, is_hashable, nodes_in

OUT_OF_PLACE: dict[Target, Target] = {operator.iadd: operator.add, operator.imul: operator.mul}
"""What a pass sees for `a += b` and `a *= b` if `a` is private, since quantization has patterns only for these."""

_CONVERSIONS = frozenset("to type type_as float double half bfloat16 cpu cuda contiguous".split())


def is_private(value: Argument, effects: Effects) -> bool:
    """Whether one node alone sees this tensor, so that nobody could tell a write to it from a new result."""
    if not isinstance(value, fx.Node) or len(value.users) != 1:
        return False
    if calls(value, *OUT_OF_PLACE):
        return False
    return effects.is_fresh(value) and not effects.may_be_no_tensor(value) and not effects.is_number(value)


def is_unseen_write(node: fx.Node, effects: Effects) -> bool:
    """Whether the node writes only to what may be new tensors, or to views of them, none of which has another user."""
    pending = list(effects.of(node).writes)
    for value in pending:
        # A marker that only waits for the value is no use of it.
        users = [user for user in value.users if user.target is not ops.after or user.args[0] is value]
        if len(users) > 1 or not value.op.startswith("call"):
            return False
        if rules.is_observer(effects.called_module(value)) or not _may_be_copy(value, effects):
            inputs = nodes_in(value.args[0]) if value.target is ops.after else value.all_input_nodes
            sources = [each for each in inputs if not effects.is_number(each)]
            if effects.of(value).unknown or not sources:  # it may have come from anywhere
                return False
            pending += sources
    return bool(pending)


def _may_be_copy(node: fx.Node, effects: Effects) -> bool:
    return effects.is_fresh(node) or (node.op == "call_method" and node.target in _CONVERSIONS)


class Constraints:
    """The order of a graph's nodes, its effects, and the values that are changed in place."""

    def __init__(self, graph: fx.Graph, effects: Effects, is_caught: bool = False) -> None:
        """`is_caught` says that a `try` surrounds the graph, so that any call matters by raising."""
        self.nodes: dict[str, fx.Node] = {node.name: node for node in graph.nodes}
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self._groups = aliases.Aliases(graph, effects)
        self.earlier: dict[fx.Node, dict[fx.Node, None]] = defaultdict(dict)
        """For each node, those that have to run before it because of an effect."""
        self.effects: dict[fx.Node, Effect] = {}
        """The effects that somebody can see. Nobody sees a write to a tensor that is not read again by its old name."""
        self.written: dict[fx.Node, set[Hashable]] = {}
        """For each node with a write that can be seen, the groups of aliases that it changes."""
        self.sources: set[fx.Node] = set()
        """Where the values come from that are changed by such writes."""
        self.own_calls: set[fx.Node] = set()
        """Calls that look constant or redundant, though each has to run for itself."""
        for earlier, later in aliases.ordering(graph, effects, _fixed_references(graph, effects)):
            self.earlier[later][earlier] = None
        self._find_effects(effects)
        self.shared_writes = {
            node for node in self.written if node in self.effects and not is_unseen_write(node, effects)
        }
        """The writes that would be lost if a pass gave them a copy of their tensor, as a cast does."""
        self.own_writes = {
            node for node in graph.nodes if (writes := effects.of(node).writes) and all(map(effects.is_fresh, writes))
        }
        """The writes to a new tensor, which would reach another one if a pass removed the copy, such as a `clone`."""
        if is_caught:
            every_call = [node for node in graph.nodes if node.op.startswith("call")]
            for earlier, later in itertools.pairwise(every_call):
                self.earlier[later][earlier] = None
            self.effects = {**{node: Effect() for node in every_call if not node.users}, **self.effects}

    def group(self, node: fx.Node) -> Hashable:
        return self._groups.group(node)

    def _find_effects(self, effects: Effects) -> None:
        needed_until: dict[Hashable, float] = defaultdict(float)  # by a value that exists already
        changed: set[Hashable] = set()
        for node, position in self.position.items():
            effect = effects.of(node)
            reached = node.all_input_nodes if effect.unknown else effect.writes
            groups = {self.group(each) for each in reached if not effects.is_number(each)}
            changed |= groups
            is_unseen = not effect.unknown and all(is_private(each, effects) for each in reached)
            if seen := {group for group in groups if needed_until[group] > position and not is_unseen}:
                self.written[node] = seen
            if effect := effect if seen else effect._replace(writes=()):
                self.effects[node] = effect
            outlives_call = node.op in ("placeholder", "get_attr")
            last_use = float("inf") if outlives_call else max(map(self.position.__getitem__, node.users), default=0)
            needed_until[self.group(node)] = max(needed_until[self.group(node)], last_use)
        seen = set().union(*self.written.values())
        starts = [
            node for node in self.position if all(self.group(x) != self.group(node) for x in node.all_input_nodes)
        ]
        self.sources = {node for node in starts if self.group(node) in seen and node.users}
        made_to_change = [node for node in starts if self.group(node) in changed]
        settings = [node for node in self.position if row_of(node).reads_setting]
        self.own_calls = _foldable(self.position) & {*self.effects, *made_to_change, *settings}


def fixed_types(graph: fx.Graph, effects: Effects) -> tuple[type, ...]:
    """The types of the attributes that stay the same object while the graph runs. Unknown code may replace a buffer."""
    is_rebinding = any(effects.of(node).unknown for node in graph.nodes)
    return (nn.Module, nn.Parameter) if is_rebinding else (nn.Module, Tensor)


def _fixed_references(graph: fx.Graph, effects: Effects) -> set[fx.Node]:
    """The `get_attr` nodes that give the same object wherever they stand."""
    fixed = fixed_types(graph, effects)
    return {
        node
        for node in graph.find_nodes(op="get_attr")
        if isinstance(effects.attribute(node), fixed) or not isinstance(effects.attribute(node), Tensor)
    }


def _foldable(nodes: dict[fx.Node, int]) -> set[fx.Node]:
    """The calls that depend on no input, and those that another call repeats."""
    varying: set[fx.Node] = set()
    first: dict[fx.Node, fx.Node] = {}
    by_spelling: dict[Hashable, fx.Node] = {}
    for node in nodes:
        if node.op == "placeholder" or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
        arguments = repr(fx.node.map_arg((node.args, node.kwargs), first.__getitem__))
        target = node.target if is_hashable(node.target) else id(node.target)
        first[node] = by_spelling.setdefault((node.op, target, arguments), node)
    repeated = {each for node, original in first.items() if original is not node for each in (node, original)}
    return {node for node in nodes if node.op.startswith("call") and (node in repeated or node not in varying)}
