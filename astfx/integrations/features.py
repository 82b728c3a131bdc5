"""What torchvision's feature extraction, which timm uses too, needs of a graph from astfx.

Its tracer gives each node a name such as `blocks.0.add`, and takes a block's feature to be the last node whose name
starts with the block's. In a graph of astfx's that may be a guard, a weight that a branch needs, or a node that is gone
by the end. So the tracer is kept from naming nodes as they are made. It is shown only those of the finished graph whose
values the model computes.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn

from astfx import structures
from astfx.analysis.effects.aliases import Aliases
from astfx.analysis.effects.present import PresentEffects
from astfx.ir import checks, modes, ops, root
from astfx.ir.graph import Graph
from astfx.ir.nodes import PURE_FORMS, RESULT_OF, calls, row_for
from astfx.ir.regions import all_graphs, region_of
from astfx.ir.scopes import scopes_of
from astfx.ir.tree import fetch
from astfx.torch_private import graphs, tracing
from astfx.torch_private.entry_points import name_feature, set_tracer_class
from astfx.value import Value

_HOOKS = ("call_module", "create_proxy")
_BOOKKEEPING = (checks.__name__, modes.__name__, root.__name__)


def is_its_tracer(tracer: fx.Tracer) -> bool:
    """Whether the tracer records by torchvision's hooks, and is not kept from it already."""
    return all(getattr(tracer, hook).__qualname__ == f"NodePathTracer.{hook}" for hook in _HOOKS)


@contextlib.contextmanager
def unnamed(tracer: fx.Tracer) -> Iterator[None]:
    """In this block the tracer records as torch's own does."""
    vars(tracer).update({hook: getattr(fx.Tracer, hook).__get__(tracer) for hook in _HOOKS})
    try:
        yield
    finally:
        for hook in _HOOKS:
            vars(tracer).pop(hook, None)


@contextlib.contextmanager
def replaying(tracer: fx.Tracer) -> Iterator[None]:
    """Around the replay of a traced graph, which may be only a part of what the tracer traces."""
    if not is_its_tracer(tracer):
        yield
        return
    last = graphs.last_node(tracer.graph)
    with unnamed(tracer):
        yield
    adapt(tracer, tracer.graph, [node for node in tracer.graph.nodes if node > last])


def adapt(tracer: Any, graph: fx.Graph, nodes: Iterable[fx.Node]) -> None:
    """Name these nodes of the tracer's graph, and prepare the graph for being cut down to some of them.

    A module that runs inside a region has no value on some paths, or several. It gets no name, so the tool refuses it.
    """
    nodes = list(nodes)
    in_regions = _modules_in_regions(nodes, tracer.root)
    named = [
        node
        for node in nodes
        if _is_models(node, tracer.root) and in_regions.isdisjoint(path for path, _ in scopes_of(node).values())
    ]
    for node in _with_results(named, _results_by_call(nodes), 0):
        if plain := row_for(node, PURE_FORMS):  # a proxy records `a += b` as `add`, and people know it by that name
            tracing.rename_node(node, plain.__name__)
        paths = [path for path, _ in scopes_of(node).values()]
        name_feature(tracer, node, paths[-1] if paths else tracer.current_module_qualname)
    set_tracer_class(graph, type(tracer))  # the tool compares it with that of the other mode's graph
    prepare_for_cutting(graph)


def prepare_for_cutting(graph: fx.Graph) -> None:
    """Have the tool's dead code elimination keep the writes that a feature needs, and hide later ones from it."""
    vars(graph)["eliminate_dead_code"] = functools.partial(_cut_down, graph)


def _modules_in_regions(nodes: list[fx.Node], owner: nn.Module) -> set[str]:
    found = set()
    for call in nodes:
        if region := region_of(call, owner):
            around = {path for path, _ in scopes_of(call).values()}
            prefix = "".join(str(call.target).rpartition(".")[:2])
            graphs = (each for body in region.graphs().values() for each in all_graphs(body))
            inside = (node for each in graphs for node in each.graph.nodes)
            found |= {path for node in inside for path, _ in scopes_of(node, prefix).values()} - around
    return found


def _is_models(node: fx.Node, owner: nn.Module) -> bool:
    """Whether the node's value is one that the model computes."""
    if node.op == "get_attr":
        is_operand = all(region_of(user, owner) for user in node.users)
        return isinstance(fetch(owner, str(node.target)), torch.Tensor) and not is_operand
    is_bookkeeping = getattr(node.target, "__module__", None) in _BOOKKEEPING
    is_store = calls(node, ops.write_state, ops.delete_state, ops.refill, ops.after)
    return not (is_bookkeeping or is_store or node.op == "output" or region_of(node, owner))


def _with_results(named: list[fx.Node], results: dict[str, list[fx.Node]], depth: int) -> Iterator[fx.Node]:
    """The named nodes, and after those of each block one more for its result, unless that comes last anyway."""
    for key, members in itertools.groupby(named, lambda node: list(scopes_of(node))[depth : depth + 1]):
        found = list(members)
        found = list(_with_results(found, results, depth + 1)) if key else found
        yield from found
        last, returned = found[-1], results.get(key[0]) if key else None
        if returned and last not in returned:
            with last.graph.inserting_after(max(last, returned[0])):
                result = last.graph.create_node("call_function", operator.getitem, ((returned[0],), 0), name="result")
            result.meta["nn_module_stack"] = dict(list(scopes_of(last).items())[: depth + 1])
            yield result


def _results_by_call(nodes: list[fx.Node]) -> dict[str, list[fx.Node]]:
    found = collections.defaultdict(list)
    marks = [(position, node, key) for node in nodes for key, position in node.meta.get(RESULT_OF, {}).items()]
    for _, node, key in sorted(marks):
        found[key].append(node)
    return found


def _cut_down(graph: fx.Graph) -> bool:
    """The tool's call of `eliminate_dead_code`, once it has made the features the graph's output."""
    del vars(graph)["eliminate_dead_code"]
    vars(graph)["is_cut"] = True
    assert graph.owning_module is not None
    effects, output = PresentEffects(graph.owning_module), graph.output_node()
    last = _last_needed(graph, effects)

    def is_kept(node: fx.Node) -> bool:
        effect = effects.of(node)
        return effect.ambient and not region_of(node, graph.owning_module) if node > last else bool(effect)

    Graph.eliminate_dead_code(graph, is_kept)  # type: ignore[arg-type]
    aliases = Aliases(graph, effects)
    last_writes = {aliases.group(value): node for node in graph.nodes for value in effects.of(node).writes}
    for feature in output.all_input_nodes:
        if last_writes.get(aliases.group(feature), feature) > feature:
            with graph.inserting_after(feature):
                copy = snapshot if effects.may_be_no_tensor(feature) else torch.clone
                output.replace_input_with(feature, graph.call_function(copy, (feature,)))
    return True


def _last_needed(graph: fx.Graph, effects: PresentEffects) -> fx.Node:
    """The last feature, or a later node that may change what the features are in the next call."""
    last, aliases = max(graph.output_node().all_input_nodes, default=graph.output_node()), Aliases(graph, effects)
    before = [node for node in graph.nodes if not node > last and node.op in ("get_attr", "call_module")]
    state = {aliases.group(aliases.held(effects.attribute(node))) for node in before}
    for node in graph.nodes:
        if node > last and (
            effects.of(node).unknown or not state.isdisjoint(map(aliases.group, effects.of(node).writes))
        ):
            last = node
    return last


def snapshot(value: Value) -> Value:
    """A feature as it is now, since the graph goes on to change it in place."""
    return structures.map_leaves(value, lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf)
