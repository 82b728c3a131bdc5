"""Converts a value of mixed type to a bool where only its truth is ever used.

In `if flag and x.sum() > 0`, the test is False on one path and a tensor on the other. TorchScript needs one
type for both, so the copy of the graph that it gets has `bool(x.sum() > 0)` on the second path.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx.node import Argument

from astfx.analysis.annotations import Types, hints
from astfx.analysis.annotations.hints import Hint
from astfx.ir import checks, ops
from astfx.ir.graph import copy_graph, holder_of, with_graph
from astfx.ir.nodes import calls, nodes_in
from astfx.ir.regions import If, Region, Switch, While, region_of, result_position, results_of
from astfx.torch_private import modules

_Conversions = dict[fx.Node, set[int]]  # positions among a node's arguments, or among a graph's results

_TESTS_FIRST = (ops.choose, checks.check, checks.check_not, operator.not_, operator.truth, bool)


def with_plain_tests(module: fx.GraphModule, types: Types) -> fx.GraphModule:
    """A copy in which each value of mixed type that is only tested is a bool, or the module itself if it has none."""
    conversions = _conversions(module, types, minds_writes=False)
    if any(conversions.values()):
        # A conversion takes the truth earlier than the model does, so no write in between may change the value.
        in_time = _conversions(module, types, minds_writes=True)
        conversions = {
            node: {each for each in positions if each in in_time.get(node, ()) or _cannot_change(node, each, types)}
            for node, positions in conversions.items()
        }
    return _converted(module, conversions)


def _conversions(module: fx.GraphModule, types: Types, minds_writes: bool) -> _Conversions:
    finder = _Finder(types, minds_writes)
    finder.tested_in(module, ())
    return finder.conversions


def _convertible(node: fx.Node) -> Sequence[Argument]:
    """The values that the positions of a conversion count through."""
    return results_of(node.graph) if node.op == "output" else node.args


def _cannot_change(node: fx.Node, position: int, types: Types) -> bool:
    """Whether the value is a number, or a new tensor that goes nowhere else."""
    value = _convertible(node)[position]
    if not isinstance(value, fx.Node):
        return not isinstance(value, (list, dict))
    if hints.required(types.of(value)) in hints.NUMBERS:
        return True
    return types.effects.is_fresh(value) and len(value.users) == 1 and nodes_in(node.args).count(value) == 1


class _Finder:
    """With `minds_writes`, a value counts as read if anything is written before its last test."""

    def __init__(self, types: Types, minds_writes: bool) -> None:
        self.types = types
        self.minds_writes = minds_writes
        self.conversions: _Conversions = {}

    def _is_mixed(self, hint: Hint) -> bool:
        return hints.required(hint) not in (Tensor, bool, int)

    def tested_in(self, module: fx.GraphModule, tested_results: Collection[int]) -> set[fx.Node]:
        """The nodes of which only the truth matters."""
        tested: set[fx.Node] = set()
        read: set[fx.Node] = set()
        used_later: set[fx.Node] = set()
        for node in reversed(module.graph.nodes):
            self.conversions.pop(node, None)  # an earlier walk of a loop's body assumed that more was only tested
            if self.minds_writes:
                effect = self.types.effects.of(node)
                if effect.writes or effect.own_state or effect.unknown:
                    read |= used_later
                    used_later.clear()
                used_later.update(node.all_input_nodes)
            if node not in read:
                tested.add(node)
            arguments: Any = node.args
            positions: Collection[int] = ()
            if node.op == "output" and tested_results:
                arguments, positions = arguments[0], tested_results
            elif isinstance(region := region_of(node, module), (If, Switch, While)):
                positions = self._tested_by(node, region, tested)
            elif node.target is ops.choose and node in tested:
                positions = (0, 1, 2)
                self.conversions[node] = {1, 2} if self._is_mixed(self.types.of(node)) else set()
            elif calls(node, *_TESTS_FIRST):
                positions = (0,)
            others = [each for position, each in enumerate(arguments) if position not in positions]
            fx.node.map_arg((others, node.kwargs), read.add)
        return tested

    def _tested_by(self, call: fx.Node, region: Region, tested: set[fx.Node]) -> set[int]:
        """The positions of the call's arguments of which only the truth matters. Notes the region's conversions."""
        kinds, bodies, is_loop = self.types.results[call], list(region.graphs().values()), isinstance(region, While)
        read = {result_position(user) for user in call.users if user not in tested}
        results = set() if None in read else set(range(len(kinds))) - read
        while True:  # a carried value is only tested if the next iteration only tests it as well
            outputs = {0, *(position + 1 for position in results)} if is_loop else results
            operands = set(range(len(call.args) - 1))
            for body in bodies:
                inside = self.tested_in(body, outputs)
                operands -= {
                    at for at, node in enumerate(body.graph.find_nodes(op="placeholder")) if node not in inside
                }
            if not is_loop or results <= operands:
                break
            results &= operands
        mixed = {position + is_loop for position in results if self._is_mixed(kinds[position])}
        self.conversions.update({body.graph.output_node(): mixed for body in bodies})
        self.conversions[call] = mixed if is_loop else set()
        operands -= set(range(region.varying)) - results
        return {position + 1 for position in operands} | (set() if isinstance(region, Switch) else {0})


def _converted(module: fx.GraphModule, conversions: _Conversions) -> fx.GraphModule:
    regions = {}
    for name, child in module.named_children():
        if isinstance(child, Region):
            bodies = {key: _converted(body, conversions) for key, body in child.graphs().items()}
            if bodies != child.graphs():
                regions[name] = child.with_graphs(bodies)
    changed = [node for node in module.graph.nodes if conversions.get(node)]
    if not regions and not changed:
        return module
    copies: dict[Any, fx.Node] = {}
    graph, holder = copy_graph(module.graph, copies), holder_of(module)
    modules.children(holder).update(regions)
    for node in changed:
        twin = copies[node]
        values = list(_convertible(twin))
        for position in conversions[node]:
            if isinstance(values[position], fx.Node):
                with graph.inserting_before(twin):
                    values[position] = graph.create_node("call_function", bool, (values[position],), name="truth")
            elif values[position] is not None:
                values[position] = bool(values[position])
        twin.args = (tuple(values),) if node.op == "output" else tuple(values)
    return with_graph(module, graph, holder)
