"""Removes what is pure and unused: nodes, and the operands, results and carried values of regions.

Liveness crosses a region's border in both directions. The results that the caller reads decide which outputs of the
region's graphs are live, and the placeholders that those need decide which of the caller's operands are. In

    while x.sum() < limit:
        x = x + step
        step = step * 2
        count = count + 1
    return x

only `x` is read after the loop. The body needs `step` to compute it, so `step` becomes live too and the body is swept
again, until nothing is added. `count` never becomes live: its addition, its place among the carried values and its
first value all go.

`_Liveness` makes the whole plan without changing anything, and `_prune` applies it. A region that changes is replaced
by a pruned copy, since other graphs may share the original.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from torch import fx, nn
from torch.fx.node import Target

from astfx.analysis.effects import Effects
from astfx.ir import modes, tree
from astfx.ir.graph import empty_like, holder_of, with_graph
from astfx.ir.nodes import nodes_in
from astfx.ir.regions import CAUGHT, UNUSED, Checkpoint, Region, Transform, Try, While, result_position, results_of
from astfx.torch_private import modules


def eliminate_dead_code(module: fx.GraphModule | fx.Graph) -> bool:
    """Remove dead code in place, in regions too, and recompile. Returns whether anything changed."""
    if not isinstance(module, (fx.GraphModule, fx.Graph)):
        raise TypeError(f"eliminate_dead_code takes a GraphModule or a Graph, not {type(module).__name__}")
    graph = module if isinstance(module, fx.Graph) else module.graph
    owner = graph.owning_module if isinstance(module, fx.Graph) else module
    has_changed = _sweep(graph, owner, _Liveness(Effects(owner)))
    if has_changed and owner is not None:
        owner.recompile()
    return has_changed


def remove_unused(module: fx.GraphModule, removable: Container[fx.Node]) -> bool:
    """Like `eliminate_dead_code`, but only these nodes may go, and the caller recompiles."""
    return _sweep(module.graph, module, _Liveness(Effects(module), removable))


def _sweep(graph: fx.Graph, owner: fx.GraphModule | None, liveness: _Liveness) -> bool:
    plan = liveness.of_graph(graph, None, owner is not None and bool(owner.meta.get(CAUGHT)))
    if plan.keeps_all(graph):
        return False
    _prune(graph, owner, plan, {node: node for node in graph.nodes})
    return True


class _LiveGraph(NamedTuple):
    """What stays of one graph."""

    live: set[fx.Node]
    regions: dict[fx.Node, _LiveRegion]

    def keeps_all(self, graph: fx.Graph) -> bool:
        nodes_stay = all(node in self.live or node.op == "placeholder" for node in graph.nodes)
        return nodes_stay and not any(region.changes for region in self.regions.values())


class _LiveRegion(NamedTuple):
    region: Region
    operands: list[int]  # positions that stay, among the graphs' placeholders
    outputs: list[int]  # among the graphs' outputs
    results: list[int]  # among the results of the call
    graphs: dict[str, _LiveGraph]
    changes: bool


class _Liveness:
    def __init__(self, effects: Effects, removable: Container[fx.Node] | None = None) -> None:
        self.effects, self.removable = effects, removable

    def of_graph(self, graph: fx.Graph, outputs: Iterable[int] | None, caught: bool) -> _LiveGraph:
        """One backward sweep. `outputs` are the positions that the caller reads; None means all."""
        plan = _LiveGraph(set(), {})
        for node in reversed(graph.nodes):
            if node.op == "output":
                needed: Any = node.args if outputs is None else [node.args[0][position] for position in outputs]
            elif node.op == "placeholder" or not (node in plan.live or self._matters(node, caught)):
                continue
            elif isinstance(region := self.effects.called_module(node), Region) and node.op == "call_module":
                inner = plan.regions[node] = self._of_region(node, region, plan.live, caught)
                needed = node.args[: region.leading], [node.args[region.leading + each] for each in inner.operands]
            else:
                needed = node.all_input_nodes
            plan.live.add(node)
            plan.live.update(nodes_in(needed))
        return plan

    def _matters(self, node: fx.Node, caught: bool) -> bool:
        """Inside a `try`, a node matters by raising, which all may but those that pick a region's result."""
        if self.removable is not None:
            return node not in self.removable
        if caught:
            source = None if result_position(node) is None else node.args[0]
            return not (isinstance(source, fx.Node) and isinstance(self.effects.called_module(source), Region))
        return bool(self.effects.of(node)) or modes.is_paired(node)

    def _of_region(self, call: fx.Node, region: Region, live: set[fx.Node], caught: bool) -> _LiveRegion:
        self.effects.enter(call, region)
        bodies = {name: body.graph for name, body in region.graphs().items()}
        output_count = len(results_of(next(iter(bodies.values()))))
        # Result `i` of the call is output `i + shift` of the body: a loop's body returns its test first, and a
        # Try's call returns the error first.
        shift = 1 if isinstance(region, While) else -1 if isinstance(region, Try) else 0
        read: set[Any] = {result_position(user) for user in call.users if user in live}
        if None in read or isinstance(region, (Transform, Checkpoint)):  # even unread results affect autograd
            read = set(range(output_count - shift))
        if isinstance(region, Try):
            caught = True
            read.add(0)
        while True:  # a carried value that the body reads has to be computed for the next iteration too
            outputs = sorted({position + shift for position in read if position + shift >= 0} | set(range(shift)))
            plans = {name: self.of_graph(graph, outputs, caught) for name, graph in bodies.items()}
            operands = {
                position
                for name, graph in bodies.items()
                for position, placeholder in enumerate(graph.find_nodes(op="placeholder"))
                if placeholder in plans[name].live
            }
            if not isinstance(region, While):
                operands.update(range(region.varying))
                break
            carried = {position for position in operands if position < region.carried}
            if carried <= read:
                operands |= read
                break
            read |= carried
        unchanged = len(operands) == len(call.args) - region.leading and len(outputs) == output_count
        unchanged = unchanged and all(plans[name].keeps_all(graph) for name, graph in bodies.items())
        return _LiveRegion(region, sorted(operands), outputs, sorted(read), plans, not unchanged)


def _prune(graph: fx.Graph, owner: nn.Module | None, plan: _LiveGraph, copies: dict[fx.Node, fx.Node]) -> None:
    """Apply the plan to `graph`, whose nodes are the `copies` of those that the plan names."""
    callers = Counter(node.target for node in graph.find_nodes(op="call_module"))
    live = {copies[node] for node in plan.live}
    for call, inner in plan.regions.items():
        if inner.changes and owner is not None:
            _replace_region(copies[call], owner, inner, live, callers)
    for node in reversed(graph.nodes):
        if node not in live and node.op != "placeholder":
            if node.op == "call_module" and owner is not None:
                forget_call(node, owner, callers)
            graph.erase_node(node)


def forget_call(call: fx.Node, owner: nn.Module, callers: Counter[Target]) -> None:
    """A region goes with its last call. The model's own modules stay, since `state_dict` has their keys."""
    callers[call.target] -= 1
    if not callers[call.target] and isinstance(modules.children(owner).get(str(call.target)), Region):
        del modules.children(owner)[str(call.target)]


def _replace_region(
    call: fx.Node, owner: nn.Module, plan: _LiveRegion, live: set[fx.Node], callers: Counter[Target]
) -> None:
    region = plan.region
    settings = {"carried": len(plan.results)} if isinstance(region, While) else {}
    settings |= {"results": len(plan.outputs)} if isinstance(region, Try) else {}
    graphs = {name: _pruned_body(body, plan, plan.graphs[name]) for name, body in region.graphs().items()}
    forget_call(call, owner, callers)
    call.target = tree.free_name(owner, str(call.target).replace(".", "_"))
    callers[call.target] += 1
    tree.put(owner, call.target, region.with_graphs(graphs, **settings))
    call.args = (*call.args[: region.leading], *(call.args[region.leading + each] for each in plan.operands))
    _prune_notes(call, plan)
    call.type = None
    _renumber_unused(call, plan.results)
    moved = {old: new for new, old in enumerate(plan.results)}
    for user in list(call.users):
        if user in live and (position := result_position(user)) is not None:
            user.update_arg(1, moved[position])


def _prune_notes(call: fx.Node, plan: _LiveRegion) -> None:
    """Keep true what `propagate_shapes` has noted on the call, which lists its operands and results."""

    def picked(items: tuple[Any, ...], positions: Iterable[int]) -> tuple[Any, ...]:
        return tuple(items[position] for position in positions if 0 <= position < len(items))

    for key in ("val", "tensor_meta"):
        if isinstance(call.meta.get(key), tuple):
            call.meta[key] = picked(call.meta[key], plan.results)
    if (signature := call.meta.get("signature")) is not None:
        leading = plan.region.leading
        kept = [*range(leading), *(leading + position for position in plan.operands)]
        call.meta["signature"] = dataclasses.replace(
            signature,
            operands=picked(signature.operands, (position - len(signature.carried) for position in plan.operands)),
            carried=picked(signature.carried, plan.operands),
            growing_axes=picked(signature.growing_axes, plan.operands),
            results=picked(signature.results, plan.results),
            writes=tuple(new for new, old in enumerate(kept) if old in signature.writes),
        )


def _pruned_body(body: fx.GraphModule, region: _LiveRegion, plan: _LiveGraph) -> fx.GraphModule:
    graph, holder = empty_like(body.graph), holder_of(body)
    copies: dict[fx.Node, fx.Node] = {}
    for node in body.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    output = graph.output_node()
    output.args, output.type = (tuple(results_of(graph)[position] for position in region.outputs),), None
    _renumber_unused(output, region.outputs)
    _prune(graph, holder, plan, copies)
    kept = set(region.operands)
    for position, placeholder in enumerate(graph.find_nodes(op="placeholder")):
        if position not in kept:
            graph.erase_node(placeholder)
    return with_graph(body, graph, holder)


def _renumber_unused(node: fx.Node, kept: list[int]) -> None:
    if UNUSED in node.meta:
        node.meta[UNUSED] = tuple(new for new, old in enumerate(kept) if old in node.meta[UNUSED])
