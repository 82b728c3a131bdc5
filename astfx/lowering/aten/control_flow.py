"""Records If and While regions as `cond` and `while_loop`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import Tensor, fx

from astfx.ir.regions import LoweringError, results_of
from astfx.lowering import spelling
from astfx.lowering.aten import bodies
from astfx.lowering.aten.bodies import Operand, Operands, Packing, sizes_in
from astfx.lowering.aten.own_sizes import OwnSizes, Wanted
from astfx.torch_private import proxies
from astfx.torch_private.shape_env import Assumptions, expression_of
from astfx.value import Value

Body = Callable[[Sequence[Value]], Sequence[Value]]
"""Records the nodes of a region's graph for these operands, and gives its results."""


class _Arm(NamedTuple):
    graph: fx.GraphModule
    packings: list[Packing]
    own: OwnSizes

    @property
    def results(self) -> list[Tensor]:
        return [node.meta["val"] for node in results_of(self.graph.graph)]


class ControlFlow:
    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self._hopeless: LoweringError | None = None

    def branch(self, test: Value, then: Body, orelse: Body, given: Sequence[Value]) -> Sequence[Value]:
        condition = _condition(test)
        if (known := self._assumptions.decide(condition)) is not None:
            return (then if known else orelse)(given)
        operands, outer = Operands(given, self._assumptions), set(self._assumptions.mark().symbols)
        first = self._arm(then, operands, condition, None)
        second = self._arm(orelse, operands, sympy.Not(condition), first.packings)
        graphs, flag = (first.graph, second.graph), spelling.flag(test)
        passed = bodies.complete_inputs(graphs, operands.passed)
        merged = [bodies.merged(*pair, condition, self._assumptions) for pair in zip(first.results, second.results)]
        results = proxies.record_cond(flag, graphs, passed, merged)
        self._equate_sizes(results, first, second, condition, outer)
        return [packing.unpack(result) for packing, result in zip(first.packings, results)]

    def _equate_sizes(
        self, results: Sequence[Tensor], first: _Arm, second: _Arm, condition: sympy.Basic, outer: set[sympy.Symbol]
    ) -> None:
        """Tell torch which of the new symbols that `cond` gives are equal to each other, or to an outer size.

        After `a if n == 1 else b`, a size that is 1 in `a` and `n` in `b` is `n`.
        """
        fixed = [
            {each: value for each in fact.free_symbols if (value := _value_under(fact, each)) is not None}
            for fact in (condition, sympy.Not(condition))
        ]
        known: dict[tuple[sympy.Basic, ...], sympy.Basic] = {}
        for size, *own in zip(*map(sizes_in, (results, first.results, second.results))):
            pair = tuple(arm.own.outer(each) for arm, each in zip((first, second), own))
            there = [[sympy.sympify(each.xreplace(values)) for each in pair] for values in fixed]
            fitting = [pair[at] for at in (0, 1) if len(set(there[1 - at])) == 1 and pair[at].free_symbols <= outer]
            if (same := known.setdefault(pair, fitting[0] if fitting else size)) != size:
                self._assumptions.assume(sympy.Eq(size, same))

    def _arm(self, body: Body, operands: Operands, condition: sympy.Basic, packings: list[Packing] | None) -> _Arm:
        """Record an arm, with more and more sizes of its own until it constrains no others."""
        tested = {symbol: _value_under(condition, symbol) for symbol in condition.free_symbols & operands.symbols}
        wanted: Wanted = {}
        while True:
            mark = self._assumptions.mark()
            try:
                arm = self._arm_with(body, operands, condition, packings, wanted)
                # That an input is not empty may be asked of all calls, unless it is tested. This spares most copies.
                harmless = mark.only_not_empty() - tested.keys()
                needs = {
                    each: value for each, value in mark.constrained().items() if each in operands.symbols - harmless
                }
                # What the arm makes of a tested size says nothing, since the example's may be one that it never sees.
                more = {each: tested.get(each, needs[each]) for each in needs.keys() - wanted} | arm.own.found_fixed()
                if not more:
                    return arm
            except LoweringError as error:
                more = {each: tested.get(each) for each in tested.keys() - wanted or operands.symbols - set(wanted)}
                if error is self._hopeless or not more:
                    self._hopeless = error  # or else each enclosing arm would try it all again
                    raise
            mark.forget(results_too=True)
            wanted = {**wanted, **dict(sorted(more.items(), key=str))}

    def _arm_with(
        self, body: Body, operands: Operands, condition: sympy.Basic, packings: list[Packing] | None, wanted: Wanted
    ) -> _Arm:
        """The first arm decides how the results are packed, and the second is given its `packings`."""
        own: OwnSizes

        def arm(*inputs: Operand) -> list[Tensor]:
            nonlocal own, packings
            own = OwnSizes(inputs, wanted, self._assumptions)
            if (fact := own.inner(condition)) is not None:
                self._assumptions.assume(fact)
            results = body(operands.inside(own.inputs))
            packings = packings or [Packing.of(each, self._assumptions) for each in results]
            # The operator needs a result, also where the arms only check something.
            return [packing.pack(each) for packing, each in zip(packings, results)] or [torch.zeros(())]

        return _Arm(bodies.record(arm, operands.passed, self._assumptions), packings or [], own)

    def loop(self, test: Value, body: Body, count: int, given: Sequence[Value]) -> Sequence[Value]:
        """The first `count` of the given operands are carried."""
        known = self._assumptions.decide(_condition(test))
        if known is False:
            return given[:count]
        mark, start = self._assumptions.mark(), proxies.Checkpoint()
        call = self._loop(test, body, given[:count], given[count:])
        if known or not mark.has_narrowed():
            return call()
        # The body needs something of an outer size, such as a tensor that is not empty. A call that skips it does not.
        start.go_back()
        mark.forget(results_too=True)

        def entered(inner: Sequence[Value]) -> Sequence[Value]:
            return self._loop(True, body, inner[:count], inner[count:])()

        return self.branch(test, entered, lambda inner: inner[:count], given)

    def _loop(
        self, test: Value, body: Body, first: Sequence[Value], fixed: Sequence[Value]
    ) -> Callable[[], Sequence[Value]]:
        """Record the loop's graphs. The function that is returned adds the loop itself, and gives its results."""
        packings = [Packing.of(each, self._assumptions) for each in first]
        # A loop that never runs returns these themselves, and the program may go on to write to its results.
        packed = [spelling.flag(test), *(packing.pack(each) for packing, each in zip(packings, first))]
        start = bodies.unshared(packed, lambda tensor: True)
        operands = Operands(fixed, self._assumptions, also_sizes_of=start)

        def iteration(_: Tensor, *inputs: Operand) -> list[Tensor]:
            before: Sequence[Value] = inputs[: len(first)]
            carried = [packing.unpack(each) for packing, each in zip(packings, before)]
            again, *results = body([*carried, *operands.inside(inputs[len(first) :])])
            after = [packing.pack(each) for packing, each in zip(packings, results)]
            return [spelling.flag(again), *map(functools.partial(_with_sizes_of, self._assumptions), before, after)]

        inputs = [*map(bodies.blank_like, start), *operands.passed]
        graphs = [bodies.record(each, inputs, self._assumptions) for each in (lambda again, *_: [again], iteration)]

        def call() -> Sequence[Value]:
            passed = bodies.complete_inputs(graphs, operands.passed)
            results = proxies.record_while_loop(graphs, start, passed, list(map(bodies.blank_like, start)))
            return [packing.unpack(result) for packing, result in zip(packings, results[1:])]

        return call


def _condition(test: Value) -> sympy.Basic:
    """The test in terms of sizes. One on a tensor is a symbol of which nothing is known."""
    if isinstance(test, Tensor):
        return sympy.Ne(sympy.Dummy(), 0)
    return expression_of(test if isinstance(test, (bool, torch.SymBool)) else test != 0)


def _value_under(condition: sympy.Basic, symbol: sympy.Symbol) -> int | None:
    is_fixed = isinstance(condition, sympy.Eq) and condition.lhs == symbol and condition.rhs.is_Integer
    return int(condition.rhs) if is_fixed else None


def _with_sizes_of(assumptions: Assumptions, before: Tensor, after: Tensor) -> Tensor:
    """A carried tensor keeps its sizes in the normal form, but torch's symbols need not show it."""
    for old, new in zip(sizes_in([before]), sizes_in([after])):
        assumptions.assume(sympy.Eq(new, old))
    return after if sizes_in([before]) == sizes_in([after]) else after.reshape(before.shape)
