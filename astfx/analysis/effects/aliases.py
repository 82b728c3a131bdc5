"""Which values of a graph may share memory, and from that, which nodes have to stay in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

import torch
from torch import fx, nn

from astfx.analysis.effects import rules as effect_rules
from astfx.analysis.effects.graphs import Effects
from astfx.analysis.operators import row_of, schemas
from astfx.ir import ops, root
from astfx.ir.codegen import is_in_place
from astfx.ir.regions import Region

_CALLER = "what the caller passed, and what unknown code was given"
_STATE = "the model's state"
_SEQUENCE = "draws, checks and output"
_SETTINGS = "how operations behave"


class Aliases:
    """Groups of values. Two values in different groups surely share nothing."""

    def __init__(self, graph: fx.Graph, effects: Effects) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._seen: set[int] = set()
        for node in graph.nodes:
            self._add(node, effects)

    def group(self, key: Hashable) -> Hashable:
        """The one key that stands for the whole group of a node, or of a key from `held`."""
        path = []
        while key in self._parents:
            path.append(key)
            key = self._parents[key]
        self._parents.update(dict.fromkeys(path, key))
        return key

    def _join(self, first: Hashable, *others: Hashable) -> None:
        first = self.group(first)
        for other in map(self.group, others):
            if other != first:
                self._parents[other] = first

    def held(self, value: object) -> Hashable:
        """The key of an object that the module holds. A layer is one with its tensors, and a view with its base."""
        if isinstance(value, root.Root):
            return self.held(value.module)
        if id(value) not in self._seen:
            self._seen.add(id(value))
            if isinstance(value, nn.Module):
                tensors = [item for item in vars(value).values() if isinstance(item, (torch.Tensor, list, dict))]
                parts = [*value.children(), *value.parameters(False), *value.buffers(False), *tensors]
                self._join(id(value), *map(self.held, parts))
            elif isinstance(value, torch.Tensor) and value.layout == torch.strided and _has_storage(value):
                self._join(id(value), ("storage", value.untyped_storage().data_ptr()))
        return id(value)

    def _add(self, node: fx.Node, effects: Effects) -> None:
        if node.op == "placeholder":  # a caller may pass one tensor twice
            is_weight = isinstance(operand := effects.static(node), (nn.Module, nn.Parameter))
            self._join(self.held(operand) if is_weight else _CALLER, node)
        elif node.op == "get_attr":
            if not isinstance(value := effects.attribute(node), (bool, int, float, str, type(None))):
                self._join(self.held(value), node)
        elif node.target is ops.imported:  # a module's globals outlive the call, and several nodes may import it
            self._join(_CALLER, node)
        elif node.op != "output":
            if (layer := effects.called_module(node)) is not None and not isinstance(layer, Region):
                self.held(layer)
            effect, inputs = effects.of(node), node.all_input_nodes
            if effect.unknown:
                self._join(_CALLER, node, *inputs)
            elif _may_store(node, effects):
                self._join(node, *inputs)
            elif effect.writes and (is_in_place(node) or schemas.is_in_place(row_of(node).name)):
                self._join(node, *effect.writes)  # it gives the tensor that it changed
            elif node.users and not effects.is_fresh(node) and not effects.is_number(node):
                self._join(node, *(each for each in inputs if not effects.is_number(each)))


def _has_storage(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_meta and tensor.numel() > 0


def _may_store(node: fx.Node, effects: Effects) -> bool:
    """After `items.append(x)` or `self.cache = x`, a write to `x` changes what the container shows."""
    writes = effects.of(node).writes
    if isinstance(effects.called_module(node), (Region, fx.GraphModule)) or node.target == "set_":
        return bool(writes)
    return any(effects.may_be_no_tensor(each, arguments_may=True) for each in writes) or (
        bool(writes) and node.target in effect_rules.STORES
    )


def ordering(graph: fx.Graph, effects: Effects, ignored: Collection[fx.Node]) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Pairs `(earlier, later)` of nodes whose order matters because of an effect. Nodes in `ignored` are in no pair.

    Each node reads and writes resources: groups of aliases, the model's state, the global settings, and the sequence of
    draws, checks and output. A read follows its resource's last write, and a write also follows the reads since.
    """
    aliases = Aliases(graph, effects)
    last_write: dict[Hashable, fx.Node] = {}
    reads_since: dict[Hashable, list[fx.Node]] = defaultdict(list)
    lasting = {
        aliases.group(key) for key in (_CALLER, *graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr"))
    }
    for node in graph.nodes:
        if node.op in ("placeholder", "output") or node in ignored:
            continue
        effect = effects.of(node)
        reads = {_SETTINGS, *map(aliases.group, node.all_input_nodes)}
        writes = set(map(aliases.group, effect.writes))
        if node.op == "get_attr":
            reads.add(aliases.group(node))
        if (layer := effects.called_module(node)) is not None and not isinstance(layer, Region):
            own = aliases.group(aliases.held(layer))
            (writes if effect.own_state else reads).add(own)
            reads.add(_STATE)
        if node.op == "get_attr" or any(group in lasting for group in reads):
            reads.add(_STATE)
        if effect.own_state or writes & lasting:
            reads.add(_SEQUENCE)  # a check that fails decides whether the write happens
        flags = {_SEQUENCE: effect.ordered, _SETTINGS: effect.ambient, _STATE: effect.unknown, _CALLER: effect.unknown}
        writes.update(aliases.group(resource) for resource, is_written in flags.items() if is_written)
        for resource in reads | writes:
            if resource in last_write:
                yield last_write[resource], node
        for resource in reads - writes:
            reads_since[resource].append(node)
        for resource in writes:
            yield from ((reader, node) for reader in reads_since.pop(resource, ()))
            last_write[resource] = node
