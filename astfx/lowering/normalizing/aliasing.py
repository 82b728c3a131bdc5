"""Refuses a graph in which it matters that a region's result is a copy.

    y = x if test else x * 2    # in a target, `y` is never `x` itself
    y += 1
    return x                    # so `x` would miss the write

After a write, each other tensor that may be the same one in the model is *stale*, and must not be read again. The
refusal names the regions on the way, whose other forms mostly keep the identity.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from torch import fx

from astfx.ir.nodes import nodes_in
from astfx.lowering.normalizing.blocks import Atom, Block, Branch, Loop, Program, statements_in
from astfx.lowering.refusing import Refusal

Stale = dict[fx.Node, fx.Node]
"""For each stale tensor, the write that it has missed."""

_FIX = "write `x = x + y` in place of an in-place operation, or clone the tensor first"


def require_no_lost_writes(program: Program) -> None:
    if not any(isinstance(each, fx.Node) and program.info[each].writes for each in statements_in(program.root)):
        return
    walk, stale = _Walk(program), Stale()
    walk.block(program.root, stale)
    walk.read((program.output, program.inputs, list(program.held)), stale)
    walk.require_separate_state()


class _Walk:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._memory: dict[fx.Node, set[Hashable]] = {}
        """For a tensor that is a copy, those that it is in the model."""
        self._collected: set[Hashable] = set()
        self._writes: dict[Hashable, fx.Node] = {}

    def require_separate_state(self) -> None:
        """The next call gets a copy of what this one leaves, so a write then reaches no other name of the tensor."""
        program = self._program
        used = {node for statement in program.nodes() for node in statement.all_input_nodes} | {
            *nodes_in(program.root.results)
        }
        finals = [self._memory_of(nodes_in(final)) for final in program.root.results]
        for kept, final in zip(program.kept, finals):
            held = [
                node for node, value in program.held.items() if node in final or (value is kept.first and node in used)
            ]
            others = [
                other.variable for other, theirs in zip(program.kept, finals) if other is not kept and final & theirs
            ]
            for name in (kept.variable, *held, *others) if held or others else ():
                if name in self._writes:
                    construct = f"an in-place write to {kept.name}, which may be one tensor with another attribute"
                    raise self._refusal(construct, self._writes[name])

    def _memory_of(self, nodes: Iterable[fx.Node]) -> set[Hashable]:
        roots = (root for node in nodes if self._program.is_tensor(node) for root in self._program.roots(node))
        return {each for root in roots for each in (root, *self._memory.get(root, ()))}

    def _refusal(self, construct: str, write: fx.Node, *others: fx.Node) -> Refusal:
        info = self._program.info
        memory = [
            each[0] if isinstance(each, tuple) else each for each in self._memory_of([*info[write].writes, *others])
        ]
        regions = {info[each].origin for each in memory if each in self._memory}  # type: ignore[index]
        return Refusal(construct, _FIX, info[write].origin, frozenset(each for each in regions if each is not None))

    def read(self, used: Atom, stale: Stale) -> None:
        for root in (root for node in nodes_in(used) for root in self._program.roots(node)) if stale else ():
            if root in stale:
                construct = "an in-place write to a tensor that has another name on some paths only"
                raise self._refusal(construct, stale[root], root)

    def block(self, block: Block, stale: Stale) -> None:
        for statement in block.statements:
            if isinstance(statement, fx.Node):
                self._node(statement, stale)
                continue
            if isinstance(statement, Branch):
                self._branch(statement, stale)
            else:
                self._loop(statement, stale)
            for result in statement.results:
                stale.pop(result, None)
        self.read(block.results, stale)

    def _node(self, node: fx.Node, stale: Stale) -> None:
        info = self._program.info[node]
        self.read(() if node.target == "size" else node.all_input_nodes, stale)
        stale.pop(node, None)
        if info.stands_for:
            self._memory[node] = self._memory_of(info.stands_for)
            self._collected |= {node, (node, "earlier")}
        for root in self._program.written_by(node):
            memory = self._memory_of([root])
            self._writes.update(dict.fromkeys(memory, node))
            if memory & self._collected:
                raise self._refusal("an in-place write to a tensor in a list of varying length", node)
            if memory & self._program.folded.keys():
                askers = frozenset(each for each in self._program.folded.values() if each is not None)
                construct = "an in-place write to a tensor whose values Python's own code also reads"
                raise Refusal(construct, _FIX, info.origin, askers)
            others = [*memory, *(other for other, theirs in self._memory.items() if memory & theirs)]
            stale.update((other, node) for other in others if isinstance(other, fx.Node) and other is not root)

    def _branch(self, branch: Branch, stale: Stale) -> None:
        ends = [dict(stale) for _ in branch.blocks]
        for block, own in zip(branch.blocks, ends):
            self.block(block, own)
        stale.update(ends[0] | ends[1])
        for result, *sources in zip(branch.results, *(block.results for block in branch.blocks)):
            self._memory[result] = self._memory_of(nodes_in(sources))

    def _loop(self, loop: Loop, stale: Stale) -> None:
        """What an earlier iteration has made is not what the same node makes in this one."""
        self.read(loop.first, stale)
        inner: set[Hashable] = set(loop.carried)
        for each in statements_in(loop.body):
            inner.update([each] if isinstance(each, fx.Node) else [*each.results, *getattr(each, "carried", ())])
        for carried, first in zip(loop.carried, loop.first):
            self._memory[carried] = self._memory_of(nodes_in(first))
        before = None
        while before != (before := (len(stale), [len(self._memory[each]) for each in loop.carried])):
            for carried in loop.carried:
                stale.pop(carried, None)
            self.block(loop.body, stale)
            left = [self._memory_of(nodes_in(result)) for result in loop.body.results]
            for carried, memory in zip(loop.carried, left):
                self._memory[carried] |= {(each, "earlier") if each in inner else each for each in memory}
        for carried, result in zip(loop.carried, loop.results):
            self._memory[result] = set(self._memory[carried])
