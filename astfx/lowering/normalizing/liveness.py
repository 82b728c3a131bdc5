"""Drops the nodes, results, carried values and whole regions that nothing needs."""

from __future__ import annotations

from collections.abc import Iterable

from torch import fx

from astfx import structures
from astfx.ir.nodes import nodes_in
from astfx.lowering.normalizing.blocks import Block, Branch, Loop, Program, Statement


class Dependencies:
    """What each node and region of a block needs in order to run. A tensor needs the writes to it."""

    def __init__(self, program: Program, block: Block) -> None:
        self._program = program
        self._needs: dict[Statement, list[Statement]] = {}
        self.effects: list[fx.Node] = []
        self.writes: list[fx.Node] = []
        self._add(block, [])

    def _need(self, statement: Statement, *others: Statement) -> None:
        self._needs.setdefault(statement, []).extend(others)

    def _add(self, block: Block, around: list[Statement]) -> None:
        for statement in block.statements:
            if isinstance(statement, fx.Node):
                info = self._program.info[statement]
                self._need(statement, *statement.all_input_nodes, *around)
                self.effects += [statement] * info.is_effect
                self.writes += [statement] * bool(info.writes)
                for root in self._program.written_by(statement):
                    self._need(root, statement)
                continue
            self._need(statement, *nodes_in(statement.test), *around)
            for inner in statement.blocks:
                self._add(inner, [statement])
            if isinstance(statement, Branch):
                for result, *sources in zip(statement.results, *(inner.results for inner in statement.blocks)):
                    self._need(result, statement, *nodes_in(sources))
                continue
            self._need(statement, *nodes_in(statement.again))
            for result, carried, *sources in zip(
                statement.results, statement.carried, statement.first, statement.body.results
            ):
                self._need(result, carried)
                self._need(carried, statement, *nodes_in(sources))

    def with_growth(self, loops: Iterable[Loop]) -> Dependencies:
        """A growing tensor will also need what its buffer is made from."""
        for loop in loops:
            for growth in loop.growth:
                counting = () if growth.step is None else (loop.carried[0], loop.rounds)
                for carried, _ in growth.axes:
                    self._need(carried, *nodes_in(growth[1:], counting))
        return self

    def of(self, roots: Iterable[Statement]) -> set[Statement]:
        start = object()
        found = structures.walk(start, lambda each: list(roots) if each is start else self._needs.get(each, ()))
        return {each for each in found if each is not start}


def prune(program: Program, keeps_writes: bool = False) -> None:
    """Without `keeps_writes`, a write stays only if its tensor is needed or outlives the call."""
    dependencies = Dependencies(program, program.root).with_growth(program.loops())
    lasting = {*program.inputs, *program.held}
    writes = [node for node in dependencies.writes if keeps_writes or lasting.intersection(program.written_by(node))]
    _keep(
        program.root, dependencies.of([*nodes_in(program.output, program.root.results), *dependencies.effects, *writes])
    )


def _keep(block: Block, live: set[Statement]) -> None:
    block.statements = [each for each in block.statements if each in live]
    for region in block.statements:
        if isinstance(region, fx.Node):
            continue
        kept = [each in live for each in (region.carried if isinstance(region, Loop) else region.results)]

        def only(items: list[fx.Node], kept: list[bool] = kept) -> list[fx.Node]:
            return [item for item, is_kept in zip(items, kept) if is_kept]

        region.results = only(region.results)
        for inner in region.blocks:
            inner.results = only(inner.results)
            _keep(inner, live)
        if isinstance(region, Loop):
            region.first, region.carried = only(region.first), only(region.carried)
            growth = [
                each._replace(axes=tuple(axis for axis in each.axes if axis[0] in live)) for each in region.growth
            ]
            region.growth = [each for each in growth if each.axes]
            region.rounds = region.rounds if any(each.step is not None for each in region.growth) else None
