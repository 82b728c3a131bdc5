"""Keeps each carried tensor that changes its size in a buffer of a fixed size, as `torch.while_loop` needs.

    while again:                                while again:
        tokens = cat([tokens, new], 1)              buffer = buffer.index_copy(1, arange(n, n + 1), new)
        logits = model(tokens)                      logits = model(buffer.narrow(1, 0, n + 1))

A `cat` onto the carried tensor becomes the write into the buffer, so an iteration copies it once, as the model does.
Any other new value is padded. If a loop has no bound but only collects, a first run measures what it collects.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from astfx.ir import checks
from astfx.ir.nodes import calls, nodes_in
from astfx.lowering.normalizing.blocks import Atom, Block, Growth, Loop, Program, Statement, statements_in
from astfx.lowering.normalizing.liveness import Dependencies
from astfx.lowering.refusing import Refusal

Add = Callable[..., fx.Node]

_JOINS = (torch.cat, torch.concat, torch.concatenate)
_TOO_LONG = "a tensor or a list that a loop makes grow has outgrown its buffer; export with a greater max_rounds"


def measure(program: Program, block: Block) -> None:
    """Give each growing size a capacity."""
    statements, block.statements = block.statements, []
    for statement in statements:
        added = [statement]
        if isinstance(statement, Loop) and any(each.capacity is None for each in statement.growth):
            added[:0] = _measuring_run(program, statement)
        block.statements += added
        for inner in (inner for each in added if not isinstance(each, fx.Node) for inner in each.blocks):
            measure(program, inner)


def _measuring_run(program: Program, loop: Loop) -> list[Statement]:
    """A copy of the loop in which what it collects starts empty in each iteration, and only the sizes add up."""
    unbounded = [each for each in loop.growth if each.capacity is None]
    if not _only_collects(program, loop, unbounded):
        construct = "a loop that makes a tensor or a list grow, and has no bound on its iterations"
        fix = (
            "pass max_rounds=, the most iterations that it may take, or loop over a range with a `break`; "
            "if what one iteration adds has no bound either, use export_onnx"
        )
        raise Refusal(construct, fix, loop.origin, frozenset(filter(None, [loop.origin])))
    statements: list[Statement] = []
    twin, before = program.copy(loop, {}), program.adding_to(statements, loop.origin)
    twin.growth = [copied for copied, own in zip(twin.growth, loop.growth) if own.capacity is not None]
    add, empty, capacities = program.adding_to(twin.body.statements, loop.origin), {}, {}
    for growth in unbounded:
        for carried, axis in growth.axes:
            at = loop.carried.index(carried)
            empty[twin.carried[at]] = before("narrow", loop.first[at], axis, 0, 0)
            twin.first[at], twin.carried[at] = growth.first, program.variable(0, loop.origin)
            twin.results[at] = capacities[growth] = program.variable(0, loop.origin)
            twin.body.results[at] = add(operator.add, twin.carried[at], add("size", twin.body.results[at], axis))
    program.substitute(twin.body, empty)
    statements.append(twin)
    loop.growth = [each._replace(capacity=capacities.get(each, each.capacity)) for each in loop.growth]
    return statements


def _only_collects(program: Program, loop: Loop, unbounded: list[Growth]) -> bool:
    """Whether the loop only joins other tensors to these, and does the same when it runs again."""
    tensors = [carried for each in unbounded for carried, _ in each.axes]
    all_growing = [carried for each in loop.growth for carried, _ in each.axes]
    if any(all_growing.count(each) > 1 for each in tensors):
        return False
    if Dependencies(program, Block([loop])).of([loop]).intersection(tensors):
        return False
    collected = set(tensors)
    for statement in _in_order(loop.body):
        if isinstance(statement, fx.Node):
            if program.info[statement].draws:
                return False
            if collected.intersection(statement.all_input_nodes) and statement.target != "size":
                if not calls(statement, *_JOINS):
                    return False
                collected.add(statement)
        else:
            collected.update(
                target for source, target in statement if isinstance(source, fx.Node) and source in collected
            )
    ends = zip(loop.carried, loop.body.results)
    return all((result in collected) == (carried in tensors) for carried, result in ends if isinstance(result, fx.Node))


def _in_order(block: Block) -> Any:
    """The nodes at any depth, and at each region's borders the pairs of a value and the variable that gets it."""
    for statement in block.statements:
        if isinstance(statement, fx.Node):
            yield statement
            continue
        if isinstance(statement, Loop):
            yield list(zip(statement.first, statement.carried))
        for inner in statement.blocks:
            yield from _in_order(inner)
            yield list(zip(inner.results, statement.results))


def into_buffers(program: Program, block: Block) -> None:
    statements, block.statements = block.statements, []
    for statement in statements:
        for inner in () if isinstance(statement, fx.Node) else statement.blocks:
            into_buffers(program, inner)
        block.statements += (
            _Buffers(program, statement).statements()
            if isinstance(statement, Loop) and statement.growth
            else [statement]
        )


def _require(program: Program, add: Add, low: Atom, high: Atom) -> None:
    """The check also tells the exporter that a size is in range."""
    if nodes_in(low, high) and low is not high:
        program.info[add(checks.check, add(operator.le, low, high), "RuntimeError", _TOO_LONG)].is_effect = True


class _Buffers:
    def __init__(self, program: Program, loop: Loop) -> None:
        self._program, self._loop = program, loop
        self._growth: dict[fx.Node, dict[int, Growth]] = {}
        for growth in loop.growth:
            for carried, axis in growth.axes:
                self._growth.setdefault(carried, {})[axis] = growth

    def statements(self) -> list[Statement]:
        program, loop = self._program, self._loop
        before: list[Statement] = []
        start: list[Statement] = []
        after: list[Statement] = []
        adders = [program.adding_to(each, loop.origin) for each in (before, start, after)]
        lengths = {growth: self._lengths(growth, *adders[1:]) for growth in loop.growth}
        for carried, axes in self._growth.items():
            at, abstract = loop.carried.index(carried), program.info[carried].abstract
            buffer, last = program.variable(abstract, loop.origin), program.variable(abstract, loop.origin)
            inside, outside = ({axis: lengths[growth][side] for axis, growth in axes.items()} for side in (0, 1))
            loop.first[at] = self._padded(adders[0], loop.first[at], carried)
            loop.body.results[at] = self._joined(carried, buffer, inside) or self._padded(
                program.adding_to(loop.body.statements, loop.origin), loop.body.results[at], carried
            )
            # The old variables become the views, so that their users need no change.
            _become(carried, _narrowed(adders[1], buffer, inside), start)
            _become(
                loop.results[at],
                adders[2]("clone", _narrowed(adders[2], last, outside), memory_format=torch.contiguous_format),
                after,
            )
            loop.carried[at], loop.results[at] = buffer, last
        loop.body.statements[:0] = start
        loop.growth, loop.rounds = [], None
        return [*before, loop, *after]

    def _lengths(self, growth: Growth, inside: Add, outside: Add) -> tuple[Atom, Atom]:
        """The size at the start of an iteration, and after the loop."""
        program, loop = self._program, self._loop
        if growth.step is None:
            carried, axis = growth.axes[0]
            result = loop.body.results[loop.carried.index(carried)]
            loop.body.results.append(program.adding_to(loop.body.statements, loop.origin)("size", result, axis))
            loop.first.append(growth.first)
            loop.carried.append(program.variable(0, loop.origin))
            loop.results.append(program.variable(0, loop.origin))
            found = [loop.carried[-1], loop.results[-1]]
        else:
            counts = loop.carried[0], loop.results[0] if loop.rounds is None else loop.rounds
            found = [_linear(add, growth.first, growth.step, count) for add, count in zip((inside, outside), counts)]
        for add, length in zip((inside, outside), found):
            _require(program, add, 0, length)
            _require(program, add, length, growth.capacity)
        return found[0], found[1]

    def _padded(self, add: Add, tensor: fx.Node, carried: fx.Node) -> fx.Node:
        axes, pads = self._growth[carried], list[Atom]()
        for axis in reversed(range(min(axes), self._program.info[carried].abstract.rank)):
            room = add(operator.sub, axes[axis].capacity, add("size", tensor, axis)) if axis in axes else 0
            _require(self._program, add, 0, room)
            pads += [0, room]
        return add(nn.functional.pad, tensor, pads)

    def _joined(self, carried: fx.Node, buffer: fx.Node, lengths: dict[int, Atom]) -> fx.Node | None:
        """The next buffer, if the next value is a `cat` onto the carried tensor. That becomes a view of the buffer."""
        program, loop = self._program, self._loop
        join = loop.body.results[loop.carried.index(carried)]
        if len(lengths) > 1 or join not in loop.body.statements or not calls(join, *_JOINS) or not join.args:
            return None
        ((axis, length),), own = lengths.items(), program.info[carried].abstract
        first, *others = join.args[0]
        given = [program.info[each].abstract for each in others]
        dim = next(iter((*join.args[1:], *join.kwargs.values())), 0)
        is_alike = all(
            (getattr(each, "rank", None), getattr(each, "dtype", None)) == (own.rank, own.dtype) for each in given
        )
        nodes = (each for each in statements_in(loop.body) if isinstance(each, fx.Node))
        if first is not carried or not others or not is_alike or dim % own.rank != axis:
            return None
        if any(join in program.written_by(each) for each in nodes):
            return None
        statements: list[Statement] = []
        add = program.adding_to(statements, program.info[join].origin)
        new = others[0] if len(others) == 1 else add(torch.cat, others, axis)
        count = (
            given[0].shape[axis] if len(others) == 1 and type(given[0].shape[axis]) is int else add("size", new, axis)
        )
        end = add(operator.add, length, count)
        _require(program, add, end, self._growth[carried][axis].capacity)
        positions = add(operator.add, add(torch.arange, count, device=own.device), length)
        following = add("index_copy", buffer, axis, positions, new)
        at = loop.body.statements.index(join)
        _become(join, add("narrow", following, axis, 0, end), statements)
        loop.body.statements[at : at + 1] = statements
        return following


def _linear(add: Add, first: Atom, step: Atom, count: Atom) -> Atom:
    if not nodes_in(step, count):
        grown = step * count
    else:
        grown = count if step == 1 else add(operator.mul, step, count)
    return grown if first == 0 else add(operator.add, first, grown) if nodes_in(first, grown) else first + grown


def _narrowed(add: Add, buffer: fx.Node, lengths: dict[int, Atom]) -> fx.Node:
    for axis, length in lengths.items():
        buffer = add("narrow", buffer, axis, 0, length)
    return buffer


def _become(old: fx.Node, new: fx.Node, statements: list[Statement]) -> None:
    """Let `old` make the call of `new`, in its place."""
    old.op, old.target, old.args, old.kwargs = new.op, new.target, new.args, new.kwargs
    statements[statements.index(new)] = old
