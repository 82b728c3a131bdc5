"""What a loop's test shows about the number of its iterations.

All is in terms of `rounds`, the symbol for the number of iterations before the present one. `for t in range(n)` goes
on while `rounds + 1 < n`. transformers' `generate` hides the same test in tensors:

    done = torch.full((batch,), length >= max_length) | is_eos
    again = (unfinished & ~done).max() != 0
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from astfx.analysis.operators import row_of
from astfx.analysis.shapes.facts import negated
from astfx.analysis.shapes.sizes import Size, Test, floor_divide, is_symbolic_test, tidy
from astfx.lowering.normalizing.blocks import Atom, Block, Branch
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.torch_private import symbolic

Ceiling = Callable[[Size], Size | None]

_KEEP_TRUTH = frozenset(
    "any all max min amax amin sum item reshape view squeeze unsqueeze to bool long int float".split()
)


class Limit(NamedTuple):
    """The loop goes on only while `step * rounds < room`."""

    step: Size
    room: Size

    def most_rounds(self) -> Size:
        """For a loop that has started."""
        return tidy(
            symbolic.Max(*map(sympy.sympify, (floor_divide(tidy(self.room + self.step - 1), self.step), 0))) + 1
        )

    def test_before(self, rounds: Size) -> Test:
        """What the test that led to this iteration has shown."""
        return sympy.Lt(tidy(self.step * (rounds - 1)), self.room, evaluate=False)


def conjuncts(test: Test) -> tuple[Test, ...]:
    return () if test is True else test.args if isinstance(test, sympy.And) else (test,)


def limit_of(builder: Builder, test: Test, rounds: sympy.Symbol, oldest: int) -> Limit | None:
    """The limit that a test sets if it compares a multiple of `rounds` with sizes from before the loop."""
    if not isinstance(test, (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)):
        return None
    excess = builder.path.facts.simplified(tidy(test.lts - test.gts - int(isinstance(test, (sympy.Le, sympy.Ge)))))
    if isinstance(excess, int):
        return None
    for least in (term for term in excess.args if excess.is_Add and isinstance(term, symbolic.Min)):
        # The length of `x[: t + 1]` is less than that of `x` only if `t + 1` is.
        options = (tidy(excess - least + each) for each in least.args)
        if len(possible := [each for each in options if not builder.path.facts.at_most(0, each)]) == 1:
            excess = sympy.sympify(possible[0])
            break
    step = tidy(excess.coeff(rounds))
    room = tidy(step * rounds - excess)
    is_outer = all(builder.symbols.is_older(each, oldest) for each in (step, room))
    return Limit(step, room) if is_outer and builder.path.facts.at_most(1, step) else None


def hidden_tests(builder: Builder, body: Block, again: Atom) -> Iterator[Test]:
    """The comparisons of sizes without which the loop would end, although tensors stand between them and its test."""
    for node in body.statements:
        if (
            isinstance(node, fx.Node)
            and is_symbolic_test(test := builder.abstract(node))
            and node.op == "call_function"
        ):
            for holds in (True, False):
                if _truths(body, {node: holds}).get(again) is False:
                    yield negated(test) if holds else test


def _truths(block: Block, known: dict[fx.Node, bool]) -> dict[fx.Node, bool]:
    """Adds the nodes whose every element is then known to be true, or to be false. It may err for empty tensors."""

    def of(value: Any) -> bool | None:
        return known.get(value) if type(value) is fx.Node else bool(value) if type(value) in (bool, int) else None

    for node in block.statements:
        if isinstance(node, Branch):
            arms = node.blocks if of(node.test) is None else [node.blocks[not of(node.test)]]
            for arm in arms:
                _truths(arm, known)
            for position, result in enumerate(node.results):
                if (found := {of(arm.results[position]) for arm in arms}) in ({True}, {False}):
                    known[result] = bool(found.pop())
        elif (
            isinstance(node, fx.Node)
            and node not in known
            and (truth := _truth(node, list(map(of, node.args)))) is not None
        ):
            known[node] = truth
    return known


def _truth(node: fx.Node, given: list[bool | None]) -> bool | None:
    name = row_of(node).name
    if name in ("full", "new_full", "full_like", "scalar_tensor"):
        return given[-1] if given else None
    if name in _KEEP_TRUTH:
        return given[0]
    if name in ("invert", "logical_not", "sym_not") or (node.target is operator.eq and node.args[1] == 0):
        return None if given[0] is None else not given[0]
    if node.target in (operator.ne, operator.gt) and node.args[1] == 0:
        return given[0]
    if node.target in (operator.or_, torch.logical_or):
        return True if True in given else None
    return False if node.target in (operator.and_, operator.mul, torch.logical_and) and False in given else None


def ceiling(builder: Builder, size: Size, is_settled: Callable[[Size], bool], most_steps: int = 2000) -> Size | None:
    """A size that is never smaller, and for which `is_settled` holds. Each branch on the way may double the search."""
    steps = itertools.count()

    @functools.cache
    def of(size: Size) -> Size | None:
        if is_settled(size):
            return size
        found = _from_parts(builder, size, is_settled, of) if next(steps) < most_steps else None
        most = builder.path.facts.range(size)[1]
        return tidy(found) if found is not None else int(most) if most != math.inf else None

    return of(size)


def _from_parts(builder: Builder, size: Any, is_settled: Callable[[Size], bool], of: Ceiling) -> Size | None:
    if size.is_Add:
        return _of_sum(builder, size, is_settled, of)
    options = builder.ceilings.get(size) or builder.symbols.broadcasts.get(size)
    parts = [of(tidy(each)) for each in options or size.args]
    known = [part for part in parts if part is not None]
    found: Any = None
    if isinstance(size, symbolic.Min) and known:
        found = min(known, key=lambda part: (type(part) is not int, str(part)))
    elif parts and len(known) == len(parts):
        if options or isinstance(size, symbolic.Max):
            found = known[0]
            for part in known:
                found = builder.path.facts.greatest(found, part)
        elif size.is_Mul and all(builder.path.facts.at_most(0, tidy(each)) for each in size.args):
            found = sympy.Mul(*known)
        elif isinstance(size, symbolic.FloorDiv) and size.args[1].is_Integer and size.args[1] > 0:
            found = floor_divide(known[0], int(size.args[1]))
    return found


def _of_sum(builder: Builder, size: sympy.Expr, is_settled: Callable[[Size], bool], of: Ceiling) -> Size | None:
    """The other terms go inside a `Min` or a `Max`, so that `Min(i + 4, n) - i` is at most 4."""
    for term in size.args:
        options = builder.ceilings.get(term) or (term.args if isinstance(term, (symbolic.Min, symbolic.Max)) else ())
        if options and not is_settled(term):
            parts = [of(tidy(size - term + each)) for each in options]
            known = [part for part in parts if part is not None]
            if isinstance(term, symbolic.Min):
                return min(known, key=lambda part: (type(part) is not int, str(part)), default=None)
            return tidy(symbolic.Max(*map(sympy.sympify, known))) if len(known) == len(parts) else None
    parts = [of(tidy(term)) for term in size.args]
    return None if None in parts else tidy(sum(parts))  # type: ignore[arg-type]
