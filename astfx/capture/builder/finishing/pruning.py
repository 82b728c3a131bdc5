"""Tidies the blocks before they become graphs.

It drops the tracer's unused nodes and unused size arithmetic, adds the guards that were relied on, and turns a branch
between plain values that cost nothing into `choose` nodes.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable

from torch import fx
from torch.fx.node import Argument

from astfx.analysis.abstract import PLAIN
from astfx.capture.builder import guards, node_effects
from astfx.capture.state.blocks import Block, Output, StagedRegion, as_argument, inputs_of
from astfx.capture.state.notes import Note
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNSET
from astfx.ir import checks, ops
from astfx.ir.nodes import calls


class Pruner:
    """Does all its work when it is made, as mark and sweep over the blocks.

    The roots are the result and every node that is neither removable nor size arithmetic. A live node keeps its inputs
    and the regions around it. A region's result keeps what each block gives for it, so an unused result costs nothing.
    """

    def __init__(self, trace: Trace, result: Argument) -> None:
        self._trace = trace
        self.block_of: dict[fx.Node, Block] = {}
        self.region_of: dict[Block, StagedRegion] = {}
        self.live: set[fx.Node] = set()
        self._parameters: dict[fx.Node, tuple[StagedRegion, int]] = {}
        self._guards: dict[fx.Node, fx.Node] = {}
        self._merged: dict[fx.Node, tuple[StagedRegion, list[Output]]] = {}
        """For each result and carried value: its region and what it may be, UNSET included."""
        self._own = set(trace.own_nodes())
        self._sizes: list[fx.Node] = []  # the model's size arithmetic
        roots: list[fx.Node] = []
        self._index(trace.root_block, roots, False)
        self._mark([*roots, *inputs_of(result)])
        self._mark([node for node in self._sizes if node not in self.live and node_effects.may_miss(trace, node)])
        self._add_guards()
        if trace.regions:
            self._flatten(trace.root_block)
            self._add_guards()
        self._filter(trace.root_block)

    def _index(self, block: Block, roots: list[fx.Node], errors_matter: bool) -> None:
        trace = self._trace
        for node in block.nodes:
            self.block_of[node] = block
            staged = trace.regions.get(node)
            if staged is not None:
                self._note_merges(staged)
                for inner in staged.blocks:
                    self.region_of[inner] = staged
                    for index, parameter in enumerate(inner.parameters):
                        self.block_of[parameter], self._parameters[parameter] = inner, (staged, index)
                    self._index(inner, roots, errors_matter or staged.kind == "try")
            elif node not in trace.removable and (errors_matter or not node_effects.is_size_arithmetic(trace, node)):
                roots.append(node)
            elif node not in trace.removable:
                self._sizes.append(node)

    def _note_merges(self, staged: StagedRegion) -> None:
        for index, result in enumerate(staged.results):
            sources = [block.results[index] for block in staged.blocks]
            self._merged[result] = staged, sources
            if staged.kind == "while":
                sources.append(staged.initial[index])
                self._merged[staged.blocks[0].parameters[index]] = self._merged[result]

    def _mark(self, nodes: Iterable[fx.Node]) -> None:
        trace, live, pending = self._trace, self.live, list(nodes)
        while pending:
            node = pending.pop()
            if node in live:
                continue
            live.add(node)
            if node.op == "get_attr":
                continue
            if node not in self.block_of:
                if node not in self._own:  # it belongs to the tracer that this trace is a guest of
                    self.block_of[node] = trace.root_block
                    continue
                trace.refuse(f"the value {node.name!r} is used on a path that does not compute it")
            pending += node.all_input_nodes
            pending += [each for each in trace.attached.get(node, ()) if each in self.block_of]
            if (block := self.block_of[node]) in self.region_of:
                pending.append(self.region_of[block].node)
            if node in trace.regions:
                staged = trace.regions[node]
                pending += inputs_of([staged.test, staged.again, [] if staged.kind == "while" else staged.initial])
            elif node in trace.results:
                pending += (trace.results[node][0].node, *inputs_of(trace.alternatives(node)))
            elif node in self._parameters:
                staged, index = self._parameters[node]
                is_carried = staged.kind == "while" and staged.results
                pending += [staged.results[index]] if is_carried else inputs_of(staged.initial[index])

    def _add_guards(self) -> None:
        trace = self._trace
        for node, (name, aspects, used) in trace.values.assumptions.items():
            wanted = {aspect: value for aspect, value in aspects.items() if aspect in used}
            if not wanted or node not in self.block_of:
                continue
            if node not in self._guards:
                with trace.inside(Block()):
                    self._guards[node] = trace.emit("call_function", checks.guard_argument, (node, name)).node
                self.block_of[self._guards[node]] = self.block_of[node]
            guard = self._guards[node]
            guard.kwargs = {"value": wanted["value"]} if "value" in wanted else wanted
            trace.notes[guard] = Note("guarded", None, guards.describe_argument(name, guard.kwargs))
            self._mark([guard])

    def _flatten(self, block: Block) -> None:
        trace, nodes = self._trace, []
        for node in block.nodes:
            staged = trace.regions.get(node)
            if staged is not None and node in self.live:
                for inner in staged.blocks:
                    self._flatten(inner)
                if self._is_trivial(staged):
                    nodes += self._as_choices(staged, block)
                    continue
            nodes.append(node)
        block.nodes = nodes

    def _is_trivial(self, staged: StagedRegion) -> bool:
        trace = self._trace
        if staged.kind != "if":
            return False
        inside = [
            node for block in staged.blocks for node in block.nodes if node in self.live and node.op != "get_attr"
        ]
        if any(node in trace.regions or node in self._guards for node in inside) or not all(
            node_effects.is_total(trace, node) for node in inside
        ):
            return False
        around = self.blocks_around(staged.blocks[0]) + staged.blocks[1:]
        if any(self._may_be_unset(source, around) for node in inside for source in node.all_input_nodes):
            return False
        results = [result for result in staged.results if result in self.live]
        only_picks_plain_values = not inside and all(trace.values.peek_type(result) in PLAIN for result in results)
        return only_picks_plain_values or trace.values.peek_type(staged.test) in PLAIN

    def blocks_around(self, block: Block) -> list[Block]:
        """The block, and those that it lies in."""
        around = [block]
        while around[-1] in self.region_of:
            around.append(self.block_of[self.region_of[around[-1]].node])
        return around

    def _may_be_unset(self, node: fx.Node, visible: list[Block]) -> bool:
        """Whether some path leaves None in its place, which only the test that guards its uses keeps from them."""
        pending, seen = [(node, visible)], set()
        for each, blocks in pending:
            if each.op != "get_attr" and self.block_of[each] not in blocks:
                return True  # it comes out of a Try region, or out of the one arm that computes it
            if each in seen or (each not in self._merged and not calls(each, ops.choose, ops.pick)):
                continue
            seen.add(each)
            staged, sources = self._merged.get(each) or (None, each.args)
            if any(source is UNSET for source in sources):
                return True
            around = self.blocks_around(self.block_of[each]) + ([] if staged is None else staged.blocks)
            pending += [(source, around) for source in inputs_of(sources)]
        return False

    def _as_choices(self, staged: StagedRegion, block: Block) -> list[fx.Node]:
        """The arms' nodes, which now run on both paths. The region's results, further on in the block, choose."""
        trace, test = self._trace, staged.test
        nodes = [node for arm in staged.blocks[::-1] for node in arm.nodes if node in self.live]
        self.live.discard(staged.node)
        for result, if_false, if_true in zip(staged.results, staged.blocks[0].results, staged.blocks[1].results):
            del trace.results[result]
            if result in self.live:
                if type(if_true) is bool and if_false is (not if_true):
                    result.target, result.args = bool if if_true else operator.not_, (test,)
                else:
                    result.target, result.args = (
                        ops.choose,
                        (test, as_argument(if_true), as_argument(if_false)),
                    )
                trace.rename(result, result.target.__name__)
        self.block_of.update(dict.fromkeys(nodes, block))
        return nodes

    def _filter(self, block: Block) -> None:
        """Leave each block with its live nodes and their guards. Results follow their region, so they go too."""
        trace, nodes = self._trace, []
        waiting: list[fx.Node] = []
        for node in block.nodes:
            if node not in self.live:
                continue
            if node not in trace.results:
                if node.op != "placeholder":
                    nodes += waiting
                    waiting = []
                nodes.append(node)
            if node in self._guards:
                waiting.append(self._guards[node])
            for inner in trace.regions[node].blocks if node in trace.regions else ():
                self._filter(inner)
        block.nodes = nodes + waiting
