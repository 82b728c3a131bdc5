"""Turns blocks into graphs: each region's nodes move out of the flat graph, which is left as the root graph.

    while tracing                               afterwards
    gt = x.sum() > 0                            gt = x.sum() > 0
    region   block 1: mul = x * w  -> mul       if_0 = self.if_0(gt, x, w)      then(x, w): return (x * w,)
             block 0:              -> x                                         orelse(x, w): return (x,)
    result 0 of the region                      getitem = if_0[0]

1. `pruning` finds the live nodes, and takes the others out of their blocks.
2. `_export` gives a region a further result for each node that is used outside its block, as those of a `try` body are.
3. `_outline_regions` works from the inside out. All that any block of a region uses from outside becomes an operand of
   every one of its graphs. That includes attributes and submodules, so a region owns no state.
4. `_arrange` puts the root's nodes in order, and erases the rest from the flat graph.
"""

from __future__ import annotations

import operator

from torch import Tensor, fx, nn
from torch.fx.node import Argument

from astfx.capture.builder.finishing.pruning import Pruner
from astfx.capture.state.blocks import Block, Nested, Output, StagedRegion, as_argument, inputs_of, map_nodes
from astfx.capture.state.notes import Note
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNSET
from astfx.ir import modes, ops, regions
from astfx.ir.codegen import is_name
from astfx.ir.graph import Graph, adopt
from astfx.ir.nodes import PARAMETER, VARIABLE
from astfx.torch_private import graphs, modules

_DESCRIPTIONS = {"if": "a branch", "switch": "a branch of several ways", "while": "a loop", "try": "a try block"}


def _unset_positions(arguments: list[Output]) -> tuple[int, ...]:
    return tuple(index for index, argument in enumerate(arguments) if argument is UNSET)


def _leaves_mode_open(block: Block) -> bool:
    left = {node.args[0] for node in block.nodes if node.target is modes.exit_mode}
    entered = (node for node in block.nodes if node.target is modes.enter_mode or modes.LEAVES_MODE_OPEN in node.meta)
    return any(node not in left for node in entered)


class Assembly:
    def __init__(self, trace: Trace, result: Argument) -> None:
        self._trace = trace
        pruner = Pruner(trace, result)
        self._block_of, self._region_of, self.live = pruner.block_of, pruner.region_of, pruner.live
        self._blocks_around = pruner.blocks_around
        self.staged = [staged for node, staged in trace.regions.items() if node in self.live]
        self.result = result
        self._modules: dict[fx.Node, regions.Region] = {}
        self._exports: dict[fx.Node, fx.Node] = {}

    def finish(self) -> None:
        """Leave the trace's graph with the root block's nodes, and the regions among the model's additions."""
        trace, root = self._trace, self._trace.root_block
        if self.staged:
            with trace.inside(Block()):
                self._export(root)
                self.result = self._visible(self.result, root)
                self._outline_regions(root)
        for node in root.nodes:
            if node in self._modules:
                trace.model.additions[str(node.target)] = self._modules[node]
        self._arrange(root.nodes)

    def notes(self) -> list[Note]:
        trace = self._trace
        staged = [Note("staged", each.site, _DESCRIPTIONS.get(each.kind, f"a {each.kind}")) for each in self.staged]
        kept = [note for key, note in trace.notes.items() if not isinstance(key, fx.Node) or key in self.live]
        return list(dict.fromkeys([*staged, *kept]))

    def _export(self, block: Block) -> None:
        """Make a region's result of each node that is used outside its own block."""
        for node in list(block.nodes):
            staged = self._trace.regions.get(node)
            if staged is None:
                if any(self._block_of.get(each) is not block for each in node.all_input_nodes):
                    node.args, node.kwargs = self._visible(node.args, block), self._visible(node.kwargs, block)
                continue
            staged.test = self._visible(staged.test, block)
            kept = self._kept(staged)
            staged.initial = [
                self._visible(each, block) if staged.kind != "while" or not staged.results or index in kept else UNSET
                for index, each in enumerate(staged.initial)
            ]
            for inner in staged.blocks:
                self._export(inner)
                inner.results = [
                    self._visible(each, inner) if index in kept else UNSET for index, each in enumerate(inner.results)
                ]
            staged.again = self._visible(staged.again, staged.blocks[0])

    def _kept(self, staged: StagedRegion) -> dict[int, fx.Node]:
        return {index: result for index, result in enumerate(staged.results) if result in self.live}

    def _visible(self, argument: Nested, block: Block) -> Nested:
        """The argument as `block` can use it, with a region's result for each node that lies inside that region."""
        around = self._blocks_around(block)

        def visible(node: fx.Node) -> fx.Node:
            original = node
            while node.op != "get_attr" and self._block_of[node] not in around:
                staged = self._region_of[self._block_of[node]]
                if staged.kind == "transform" or any(each in around for each in staged.blocks):
                    self._trace.refuse(f"the value {node.name!r} is used on a path that does not compute it")
                self._note_stray_gradient(staged, original)
                if node not in self._exports:
                    self._exports[node] = self._result_for(staged, node)
                node = self._exports[node]
            return node

        return map_nodes(argument, visible)

    def _note_stray_gradient(self, staged: StagedRegion, node: fx.Node) -> None:
        """A region can hand a tensor out only as a result, and a reentrant checkpoint gives each result a gradient."""
        if staged.differentiable is None or node in staged.differentiable or node in staged.blocks[0].parameters:
            return
        if self._trace.values.peek_inferred_type(node).type is Tensor:
            detail = "a tensor leaves this checkpoint other than as its result; pass use_reentrant=False, or return it"
            self._trace.note("differs", detail, site=staged.site)

    def _result_for(self, staged: StagedRegion, node: fx.Node) -> fx.Node:
        trace, home = self._trace, self._block_of[node]
        for index, result in self._kept(staged).items():
            if home.results[index] is node:
                return result
        if staged.kind == "while":
            staged.initial.append(UNSET)
            home.parameters.append(trace.compute(ops.call, name="last").node)
        result = trace.add_result(staged, [node if block is home else UNSET for block in staged.blocks]).node
        self.live.add(result)
        self._block_of[result] = self._block_of[staged.node]
        return result

    def _outline_regions(self, block: Block) -> None:
        trace, nodes = self._trace, []
        for node in block.nodes:
            nodes.append(node)
            staged = trace.regions.get(node)
            if staged is None:
                continue
            name = trace.model.fresh_name(f"{staged.settings[0] if staged.kind == 'transform' else staged.kind}_")
            node.target = name
            trace.rename(node, name)
            for inner in staged.blocks:
                self._outline_regions(inner)
            if any(map(_leaves_mode_open, staged.blocks)):
                node.meta[modes.LEAVES_MODE_OPEN] = True
            kept = self._kept(staged)
            self._modules[node] = self._outline(staged, list(kept))
            for position, result in enumerate(kept.values()):
                result.target, result.args = operator.getitem, (node, position)
                nodes.append(result)
        block.nodes = nodes

    def _module_operand(self, node: fx.Node) -> fx.Node | None:
        if node.op != "call_module" or node in self._modules:
            return None
        return self._trace.get_attr(str(node.target), None).node

    def _outline(self, staged: StagedRegion, kept: list[int]) -> regions.Region:
        """The region's module. Its node gets its arguments."""
        kind = staged.kind
        varying = kept if kind == "while" and staged.results else range(len(staged.initial))
        outputs = [[block.results[index] for index in kept[kind == "try" :]] for block in staged.blocks]
        if kind == "while":
            outputs = [[staged.again, *(outputs[0] if staged.results else [UNSET] * len(varying))]]
        operands: dict[fx.Node, None] = {}
        for block, results in zip(staged.blocks, outputs):
            used = [
                each for node in block.nodes for each in (self._module_operand(node), *node.all_input_nodes) if each
            ]
            operands.update(
                (each, None)
                for each in (*used, *inputs_of(results))
                if each.op == "get_attr" or self._block_of[each] is not block
            )
        bodies = [
            self._graph(block, [*(block.parameters[index] for index in varying), *operands], results)
            for block, results in zip(staged.blocks, outputs)
        ]
        initial = [staged.initial[index] for index in varying]
        leading = [staged.test] if kind in ("if", "switch", "while") else []
        staged.node.args = (*leading, *map(as_argument, initial), *operands)
        if unset := _unset_positions(initial):
            staged.node.meta[regions.UNUSED] = unset
        if kind == "if":
            return regions.If(bodies[1], bodies[0])
        if kind == "switch":
            return regions.Switch(bodies)
        container = {
            "while": regions.While,
            "try": regions.Try,
            "checkpoint": regions.Checkpoint,
            "transform": regions.Transform,
        }[kind]
        return container(bodies[0], len(outputs[0] if kind == "try" else initial), *staged.settings)

    def _graph(self, block: Block, inputs: list[fx.Node], results: list[Output]) -> fx.GraphModule:
        graph, holder, copies = Graph(in_region=True), nn.Module(), {}
        taken, own = {"self", *(node.name for node in block.nodes)}, set(block.parameters)
        for node in inputs:
            wish = self._trace.variable_names.get(node, node.name) if node.op != "get_attr" else node.name
            name, number = wish if is_name(wish) else node.name, 0
            while name in taken:
                number += 1
                name = f"{wish if is_name(wish) else node.name}_{number}"
            placeholder = copies[node] = graph.placeholder(name)
            placeholder.target = placeholder.name
            if node in own:
                placeholder.meta.update({key: node.meta[key] for key in (VARIABLE, PARAMETER) if key in node.meta})
            taken |= {name, placeholder.name}
        for node in block.nodes:
            if node.op == "get_attr":
                continue
            args, kwargs = (fx.node.map_arg(each, copies.__getitem__) for each in (node.args, node.kwargs))
            if (module := self._module_operand(node)) is not None:
                twin = graph.create_node("call_function", ops.call_module, (copies[module], *args), kwargs, node.name)
                twin.meta = {**node.meta, "module": node.target}
            else:
                twin = graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
                twin.meta = node.meta
            if node in self._modules:
                modules.children(holder)[str(node.target)] = self._modules[node]
            copies[node] = twin
        output = graph.output(fx.node.map_arg(tuple(map(as_argument, results)), copies.__getitem__))
        if unset := _unset_positions(results):
            output.meta[regions.UNUSED] = unset
        return adopt(holder, graph)

    def _arrange(self, nodes: list[fx.Node]) -> None:
        """Put the root's nodes in order, each attribute before its first use, and erase all others."""
        trace = self._trace
        order: dict[fx.Node, None] = {}
        for node in nodes:
            for each in node.all_input_nodes if trace.attributes else ():
                if each.op == "get_attr":
                    order[each] = None
            order[node] = None
        order.update((each, None) for each in inputs_of(self.result) if each.op == "get_attr")
        others = [node for node in trace.own_nodes() if node not in order]
        for node in others:
            if node.users:
                for user in list(node.users):
                    user.args, user.kwargs = (), {}
        for node in others:
            trace.graph.erase_node(node)
        cursor = trace.start
        for node in order:
            if cursor.next is not node:
                cursor.append(node)
            cursor = node
        trace.resume_after(graphs.last_node(trace.graph))
