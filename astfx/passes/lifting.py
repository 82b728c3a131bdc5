"""Puts the graphs that a pass made of a model's root and regions together again, around one module tree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from astfx.analysis.effects import Effects
from astfx.analysis.effects.rules import accesses_state
from astfx.ir import ops, root, tree
from astfx.ir.graph import Graph, adopt, empty_like, holder_of, with_graph
from astfx.ir.regions import UNUSED, Region
from astfx.ir.tree import MISSING, fetch
from astfx.passes import binding
from astfx.passes.binding import ORIGIN, Sealed
from astfx.passes.constraints import OUT_OF_PLACE, is_private
from astfx.torch_private import graphs, modules, quantization
from astfx.value import Value


class Outcome(NamedTuple):
    """What the pass made of one graph, and the paths that the graph named when the pass got it."""

    original: fx.GraphModule
    result: fx.GraphModule
    named_before: list[str]

    def seal(self, node: fx.Node) -> Sealed | None:
        called = fetch(self.result, str(node.target)) if node.op == "call_module" else None
        return called if isinstance(called, Sealed) else None

    def meta(self) -> dict[str, Any]:
        """A pass may drop all of `meta`, but quantization's notes go only when it has converted the graph."""
        return {**quantization.without_notes(self.original.meta), **self.result.meta}

    def seals(self) -> list[Sealed]:
        return list(dict.fromkeys(filter(None, map(self.seal, self.result.graph.nodes))))

    def references(self) -> list[fx.Node]:
        return [node for node in references_in(self.result.graph) if self.seal(node) is None]


def references_in(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op in ("get_attr", "call_module")]


def _all_outcomes(outcome: Outcome) -> Iterator[Outcome]:
    yield outcome
    for seal in outcome.seals():
        for body in seal.bodies.values():
            yield from _all_outcomes(body)


def lift(outcome: Outcome) -> fx.GraphModule:
    """One GraphModule, from the outcome for a root graph."""
    return _Lifter(outcome.original, list(_all_outcomes(outcome))).root(outcome)


class _Lifter:
    """Moves what the resulting graphs hold into one module tree, and makes it operands of the regions again."""

    def __init__(self, model: fx.GraphModule, outcomes: list[Outcome]) -> None:
        self.model, self.holder = model, holder_of(model)
        self.paths: dict[fx.Node, str] = {}
        self._own: set[nn.Module] = set()
        self._numbers: dict[str, int] = {}
        for name in [name for name, child in self.holder.named_children() if isinstance(child, Region)]:
            del modules.children(self.holder)[name]
        changed: list[tuple[Outcome, fx.Node]] = []
        # Paths that are in use, and the paths that lead to those. An opaque method of the root may use any.
        self._claimed: set[str] = set()
        self._above_claimed: set[str] = set()
        self._all_claimed = bool(model.graph.find_nodes(op="call_function", target=root.root_model))
        for outcome in outcomes:
            for node in outcome.references():
                if self._keeps_path(node, fetch(outcome.result, str(node.target))):
                    self.paths[node] = str(node.target)
                else:
                    changed.append((outcome, node))
        placed: dict[tuple[str, int], str] = {}
        for outcome, node in changed:
            key = str(node.target), id(fetch(outcome.result, str(node.target)))
            if key not in placed:
                placed[key] = self._place(outcome.result, str(node.target))
            self.paths[node] = placed[key]
        self._drop_unused({path for outcome in outcomes for path in outcome.named_before})

    def _keeps_path(self, node: fx.Node, value: object) -> bool:
        path = str(node.target)
        before = fetch(self.model, path)
        if before is MISSING:
            return False
        if isinstance(before, root.Root) or path.rpartition(".")[2] == "training":
            return True
        if node.op == "get_attr" and isinstance(before, nn.Module):
            if node.users and all(map(accesses_state, node.users)):
                return True
        if is_same := _alike(before, value):
            self._claim(path)
        return is_same

    def _claim(self, path: str) -> None:
        self._claimed.add(path)
        self._above_claimed.update(tree.prefixes(path))

    def _is_claimed(self, path: str) -> bool:
        if self._all_claimed and fetch(self.model, path) is not MISSING:
            return True
        return path in self._above_claimed or any(prefix in self._claimed for prefix in tree.prefixes(path))

    def _place(self, source: nn.Module, path: str) -> str:
        """What a pass changed takes its old name, unless another graph still needs what stood there."""
        place = path
        while self._is_claimed(place) or (place != path and hasattr(self.holder, place)):
            self._numbers[path] = self._numbers.get(path, 0) + 1
            place = f"{path.replace('.', '_')}_{self._numbers[path]}"
        self._claim(place)
        parent, name = tree.own_parent(self.holder, place, self._own)
        tree.put(parent, name, fetch(source, path), like=tree.parent_and_name(source, path))
        return place

    def _drop_unused(self, named_before: set[str]) -> None:
        """A layer that the pass fused away leaves `state_dict`. One that it moved into a partition keeps its name."""
        still_named = {prefix for path in self.paths.values() for prefix in tree.prefixes(path)}
        named = (fetch(self.holder, path) for path in set(self.paths.values()))
        moved = {layer for each in named if isinstance(each, fx.GraphModule) for layer in each.modules()}
        for path in sorted(named_before - still_named):
            layer = fetch(self.holder, path)
            if not self._is_claimed(path) and isinstance(layer, nn.Module) and layer not in moved:
                parent, name = tree.own_parent(self.holder, path, self._own)
                modules.children(parent).pop(name, None)

    def root(self, outcome: Outcome) -> fx.GraphModule:
        graph = empty_like(outcome.result.graph)
        vars(graphs.codegen_of(graph)).pop("is_view", None)
        self._copy(outcome, graph, self.holder, None)
        for twin, original in zip(*(each.find_nodes(op="placeholder") for each in (graph, self.model.graph))):
            if twin.target == original.target:
                twin.meta = {**original.meta, **twin.meta}
        lifted = with_graph(self.model, graph, self.holder)
        lifted.meta = outcome.meta()
        handle = vars(lifted).get(root.ROOT_ATTRIBUTE)
        if handle is not None and handle.module is self.model:
            vars(lifted)[root.ROOT_ATTRIBUTE] = root.Root(lifted, handle.model_class)
        return lifted

    def _needs(self, seal: Sealed) -> list[str]:
        paths = []
        for body in seal.bodies.values():
            paths += [self.paths[node] for node in body.references()]
            paths += [path for inner in body.seals() for path in self._needs(inner)]
        return list(dict.fromkeys(paths))

    def _body(self, outcome: Outcome, passed: int, needs: list[str]) -> fx.GraphModule:
        graph, holder = Graph(in_region=True), nn.Module()
        self._copy(outcome, graph, holder, needs)
        placeholders = list(graph.find_nodes(op="placeholder"))
        if len(placeholders) > passed + len(needs):
            graph.erase_node(placeholders[0])  # the one that stood in for none
        if UNUSED in (before := outcome.original.graph.output_node().meta):
            graph.output_node().meta[UNUSED] = before[UNUSED]
        body = adopt(holder, graph, type(outcome.original).__name__)
        body.meta = outcome.meta()
        return body

    def _copy(self, outcome: Outcome, graph: Graph, holder: nn.Module, needs: list[str] | None) -> None:
        """`needs` are the paths that a region's graph gets as operands; the root graph names them itself."""
        nodes, effects = outcome.result.graph.nodes, Effects(outcome.result)
        copies = {node: graph.node_copy(node) for node in nodes if node.op == "placeholder"}
        taken, operands = {node.name for node in nodes if node.op != "get_attr" or needs is None}, {}

        def name_for(path: str) -> str:  # a pass may keep notes by the names of its nodes
            name = path.replace(".", "_")
            return f"{name}_operand" if name in taken else name

        for path in needs or ():
            operands[path] = graph.placeholder(name_for(path))
            operands[path].target = operands[path].name

        def reference(path: str) -> fx.Node:
            return operands[path] if needs is not None else graph.create_node("get_attr", path, name=name_for(path))

        for node in nodes:
            if node.op == "placeholder":
                continue
            if node.op == "get_attr" and needs is not None:
                copies[node] = operands[self.paths[node]]
                continue
            op, target, meta = node.op, self.paths.get(node) or _restored_target(node, effects), dict(node.meta)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            if (seal := outcome.seal(node)) is not None:
                region, paths = seal.region[0], self._needs(seal)
                passed = len(args) - (region.leading if region else 0)
                bodies = {name: self._body(body, passed, paths) for name, body in seal.bodies.items()}
                target = tree.free_name(holder, str(target))
                modules.children(holder)[target] = region.with_graphs(bodies) if region else bodies["body"]
                args = (*args, *map(reference, paths))
                if seal.bound or paths:
                    meta.pop("signature", None)  # it lists the operands, which are now in another order
            elif op == "call_module" and needs is not None:
                args, meta["module"] = (operands[target], *args), target
                op, target = "call_function", ops.call_module
            elif op == "output" and needs is not None and isinstance(args[0], list):
                args = (tuple(args[0]),)
            meta.pop(binding.WAS_IN_PLACE, None)
            meta.pop(ORIGIN, None)
            copies[node] = graph.create_node(op, target, args, kwargs, node.name, node.type)
            copies[node].meta = meta


def _restored_target(node: fx.Node, effects: Effects) -> Any:
    """`a += b` keeps the dtype of `a`, so it comes back wherever the pass left that safe."""
    was_in_place = node.meta.get(binding.WAS_IN_PLACE) and node.args and is_private(node.args[0], effects)
    renamed = OUT_OF_PLACE if was_in_place else {}
    return next((original for original, stand_in in renamed.items() if stand_in is node.target), node.target)


def _alike(before: Value, after: Value) -> bool:
    """Whether a pass at most copied it. Many copy the whole model, which must not untie what two graphs share."""
    if before is after:
        return True
    if type(before) is not type(after):
        return False
    if isinstance(before, Tensor):
        facts = [(t.shape, t.dtype, t.device, t.layout, t.requires_grad) for t in (before, after)]
        if facts[0] != facts[1] or before.is_meta:
            return facts[0] == facts[1]
        return torch.equal(*(t if t.layout == torch.strided else t.to_dense() for t in (before, after)))
    if isinstance(before, nn.Module):
        return _alike(modules.without_caches(before), modules.without_caches(after))
    if isinstance(before, dict):
        return before.keys() == after.keys() and all(_alike(item, after[key]) for key, item in before.items())
    if isinstance(before, (list, tuple)):
        return len(before) == len(after) and all(map(_alike, before, after))
    if isinstance(before, (bool, int, float, str, set, torch.dtype, torch.device)):
        return bool(before == after)
    return (
        not callable(before)
        and hasattr(before, "__dict__")
        and bool(vars(before))
        and _alike(vars(before), vars(after))
    )
