"""Specializes a whole call, and finds the attributes and containers that one call leaves for the next.

The calls of a model are a loop around its graph, and its state is what that loop carries. So the graph is
run until one description covers the state before and after it. If a part of it has no form in the target, that part
starts anew on each call. So does all that it depends on: a cached table must not be forgotten while its length is not.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

from torch import fx

from astfx import structures
from astfx.analysis.shapes.declaration import Axis, Declaration
from astfx.analysis.shapes.sizes import Size, tidy
from astfx.analysis.shapes.values import TensorValue, of_tensor
from astfx.ir.codegen import parameter_name
from astfx.lowering.normalizing.blocks import Block, Kept, Program
from astfx.lowering.normalizing.liveness import Dependencies
from astfx.lowering.normalizing.results import Options
from astfx.lowering.normalizing.specializing import calls, evaluation, folding, merging, objects, result
from astfx.lowering.normalizing.specializing.branches import perform
from astfx.lowering.normalizing.specializing.builder import Builder, is_same
from astfx.lowering.normalizing.specializing.merging import Mark, Merger, Outcome
from astfx.lowering.normalizing.specializing.plan import Plan
from astfx.lowering.normalizing.specializing.rules import is_known
from astfx.lowering.normalizing.specializing.values import (
    Attribute,
    Cell,
    Choice,
    Contents,
    Pieces,
    Poison,
    Range,
    Rows,
    TooLong,
)
from astfx.lowering.refusing import Refusal
from astfx.value import Value

_MOST_RUNS = 8


def specialize(
    module: fx.GraphModule, args: dict[str, Value], declaration: Declaration, plan: Plan, options: Options
) -> Program:
    """`args` has the example's value for each parameter. Those that are not declared are constants."""
    builder = Builder(plan, options, calls.apply, evaluation.enter)
    mark, program = Mark.now(builder), builder.program
    declared = {each.parameter: each for each in declaration.inputs}
    operands = []
    for node in module.graph.find_nodes(op="placeholder"):
        example, given = args[parameter_name(node)], declared.get(parameter_name(node))
        program.inputs.append(variable := program.variable(None, node))
        if given is not None:
            sizes = [_size(builder, axis) for axis in given.axes]
            found = of_tensor(example) if given.is_tensor else sizes[0]
            builder.describe(variable, found.sized(sizes) if type(found) is TensorValue else found)
        operands.append(objects.imported(builder, example) if given is None else variable)
    try:
        _Calls(builder, module, operands, mark, options.state).specialize()
    except TooLong:
        raise Refusal(
            "a model whose values have too many combinations of types, ranks and lengths",
            "let the arms of each branch give tensors of one dtype and rank, and lists of one length",
        ) from None
    return program


def _size(builder: Builder, axis: Axis) -> Size:
    if axis.symbol is None:
        return axis.example
    bounds = max(axis.low, -(axis.offset // axis.scale)), math.inf if axis.high is None else axis.high
    return tidy(
        axis.scale * builder.symbols.named(axis.symbol, bounds, (axis.example - axis.offset) // axis.scale)
        + axis.offset
    )


class _Calls:
    def __init__(self, builder: Builder, module: fx.GraphModule, operands: list[Value], mark: Mark, mode: str) -> None:
        self._builder, self._module, self._operands, self._mark, self._mode = builder, module, operands, mark, mode

    def specialize(self) -> None:
        builder, program = self._builder, self._builder.program
        _, first = self._run(None)
        try:
            if self._mode != "reset" and self._keep_state(first):
                return
        except Refusal:  # later calls do what no target can express, so each call is like the first
            program.reset_tensors = set(program.held)
        program.root, program.output = first.block, first.value
        program.reset = [cell.name for cell in self._changed(first)]
        builder.block = program.root

    def _run(self, merger: Merger | None) -> tuple[Outcome, Outcome]:
        builder = self._builder
        given = Outcome(None, builder.path.copy(), Block())
        with builder.inside(given.block, given.path, is_region=False):
            for leaf in merger.leaves if merger else ():
                builder.describe(leaf.node, builder.abstract(leaf.node))
        given.path.heap = dict(merger.heap) if merger else {}
        left = Outcome(None, given.path.copy(), Block())
        with builder.inside(left.block, left.path, is_region=False):
            returned = evaluation.run(builder, self._module, self._operands)
            builder.origin = self._module.graph.output_node()
            left.value = result.as_output(builder, returned)
            if self._mode == "buffers":
                self._fix_sizes()
        return given, left

    def _fix_sizes(self) -> None:
        """After `self.last = x[-1]`, the state can be a buffer only if inputs keep the sizes that it has now."""
        builder = self._builder
        for cell in builder.cells.values():
            if (
                cell in builder.first_reads
                and cell.cls is Attribute
                and type(stored := builder.stored(cell)) is Contents
            ):
                now, before = builder.resolved(stored.items), builder.tensor(cell.initial.items)  # type: ignore[union-attr]
                if (after := builder.tensor(now)) is None or before is None or after.rank != before.rank:
                    continue
                if after.shape != before.shape and all(map(self._is_as_in_example, after.shape, before.shape)):
                    for axis, size in enumerate(before.shape):
                        fits = builder.calculate(operator.eq, builder.size(now, axis), size)
                        builder.check(fits, RuntimeError, f"{cell.name} must keep the shape {before.shape}")
                    builder.program.notes[f"it raises for inputs that would change the shape of {cell.name}"] = None

    def _is_as_in_example(self, size: Size, wanted: int) -> bool:
        """A size that a test of sizes chooses is that of a cache, which had better start anew."""
        builder, symbols = self._builder, self._builder.symbols

        def is_of_inputs(each: Any) -> bool:
            return all(symbols.info[symbol].is_input for symbol in getattr(each, "free_symbols", ()))

        if size in builder.choosers and not is_of_inputs(builder.choosers[size]):
            return all(self._is_as_in_example(each, wanted) for each in builder.ceilings[size])
        return is_of_inputs(size) and symbols.hint(size) == wanted

    def _changed(self, left: Outcome) -> list[Cell]:
        """What the call leaves other than it was at export, if a call reads it before it assigns it."""
        builder = self._builder
        with builder.inside(left.block, left.path):
            read = [cell for cell in builder.cells.values() if cell in builder.first_reads]
            return [cell for cell in read if not self._is_like(builder.stored(cell), cell.initial)]

    def _is_like(self, now: Value, before: Value) -> bool:
        now = self._builder.resolved(now)
        if is_same(now, before) or type(now) is Choice:
            return type(now) is not Choice or all(self._is_like(each, before) for each in now.options)
        if type(now) is type(before) is Cell:
            return now.cls is before.cls and self._is_like(self._builder.stored(now), before.initial)
        if type(now) is type(before) is dict:
            return self._is_like(tuple(now.items()), tuple(before.items()))
        are_tuples = isinstance(now, tuple) and isinstance(before, tuple) and len(now) == len(before)
        return are_tuples and all(map(self._is_like, now, before))

    def _keep_state(self, first: Outcome) -> bool:
        """Fill in the program, unless no attribute or container can be kept."""
        builder, program = self._builder, self._builder.program
        merger, given, left = None, None, first
        cells: dict[Cell, None] = {}
        dropped: set[Cell] = set()
        for _ in range(_MOST_RUNS):
            changed = self._changed(left)
            cells = {cell: None for cell in (*cells, *changed) if cell not in dropped}
            if not cells:
                return False
            start = Outcome(None, builder.path.copy(), Block())
            following = Merger(
                builder, [self._only(cells, each) for each in (start, given or start, left)], self._mark, perform
            )
            lost = {cell for cell in cells if not self._can_keep(following, cell)}
            is_stable = merger is not None and following.description == merger.description
            if lost and (is_stable or len(lost) == len(cells)):
                dropped |= self._with_dependencies(lost, cells, merger, following, left)
                merger, given, left = None, None, first
            elif is_stable:
                assert merger is not None
                program.root, program.output = left.block, left.value
                program.root.results = [leaf.sources[2] for leaf in following.leaves]
                program.reset = [cell.name for cell in changed if cell in dropped]
                program.kept = self._kept(list(cells), merger, following)
                return True
            else:
                merger = following
                given, left = self._run(merger)
        program.reset_tensors = set(program.held)
        return False

    @staticmethod
    def _only(cells: dict[Cell, None], outcome: Outcome) -> Outcome:
        path = outcome.path.copy()
        path.heap = {cell: each for cell, each in path.heap.items() if cell.initial is None or cell in cells}
        return Outcome(None, path, outcome.block)

    @staticmethod
    def _parts(merger: Merger, cell: Cell) -> Iterator[Value]:
        def inside(value: Value) -> list[Value]:
            if type(value) is Cell:
                return [merger.heap.get(value, value.initial)] if value is cell or value.initial is None else []
            return [] if type(value) is Poison else list(merging.parts_of(value))

        return structures.walk(cell, inside)

    def _can_keep(self, merger: Merger, cell: Cell) -> bool:
        """A buffer has fixed sizes. An input may have any, and a flag may say whether it is there at all."""
        for part in self._parts(merger, cell):
            found = self._builder.abstract(part)
            if type(part) is Poison or (type(part) is dict and not is_known(tuple(part))):
                return False
            if type(part) is fx.Node and self._builder.kind(part) is None:
                return False
            varies = type(found) is TensorValue and not all(type(size) is int for size in found.shape)
            if self._mode == "buffers" and (varies or type(part) in (Choice, Rows, Range, Pieces)):
                return False
        return True

    def _with_dependencies(
        self, lost: set[Cell], cells: dict[Cell, None], merger: Merger | None, following: Merger, left: Outcome
    ) -> set[Cell]:
        program = self._builder.program
        results = {part for cell in lost for part in self._parts(following, cell) if type(part) is fx.Node}
        sources = [leaf.sources[2] for leaf in following.leaves if leaf.node in results]
        needed = Dependencies(program, left.block).of(each for each in sources if type(each) is fx.Node)
        program.reset_tensors |= {held for held in program.held if held in needed}
        if merger is None or any(type(part) is Poison for cell in lost for part in self._parts(following, cell)):
            return set(cells)
        used = (
            cell
            for cell in cells
            if any(type(part) is fx.Node and part in needed for part in self._parts(merger, cell))
        )
        return {*lost, *used}

    def _kept(self, cells: list[Cell], merger: Merger, following: Merger) -> list[Kept]:
        builder, names = self._builder, dict[fx.Node, str]()
        for cell in cells:
            own = [part for part in self._parts(merger, cell) if type(part) is fx.Node and part.op == "placeholder"]
            names.update({node: cell.name if len(own) == 1 else f"{cell.name}[{at}]" for at, node in enumerate(own)})
        kept = []
        for leaf, other in zip(merger.leaves, following.leaves):
            if type(first := other.sources[0]) is fx.Node:
                folded = dict(builder.program.folded)
                first = builder.program.held[first] if first.op == "get_attr" else folding.constant(builder, first)
                builder.program.folded = folded
            if first is None:
                raise Refusal("state whose first value cannot be read", "start it as a tensor")
            kept.append(Kept(names.get(leaf.node, "state"), leaf.node, first))
        return kept
