"""What the tests and checks on one path have shown about the symbols, and what follows from that.

`Facts` never change. Assuming a test gives new ones, so what an arm learns cannot leak out of it. Every answer is
either proved or None: nothing is ever decided by the example's sizes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping

import sympy

from astfx.analysis.shapes.sizes import ANY_INT, Range, Size, Symbols, Test, evaluate, tidy
from astfx.analysis.shapes.values import VARIES
from astfx.torch_private.symbolic import FloorDiv, Max, Min, Mod, PythonMod

RELATIONS: dict[Callable[..., object], type] = {
    operator.eq: sympy.Eq,
    operator.ne: sympy.Ne,
    operator.lt: sympy.Lt,
    operator.le: sympy.Le,
    operator.gt: sympy.Gt,
    operator.ge: sympy.Ge,
}
# For each relation but `!=`, the range of `left - right` in which it holds.
_DIFFERENCES: dict[type, Range] = {
    sympy.Eq: (0, 0),
    sympy.Lt: (-math.inf, -1),
    sympy.Le: (-math.inf, 0),
    sympy.Gt: (1, math.inf),
    sympy.Ge: (0, math.inf),
}


@functools.lru_cache(maxsize=8192, typed=True)  # sympy sorts and compares the parts of each And and Or
def negated(test: Test) -> Test:
    if isinstance(test, bool):
        return not test
    if isinstance(test, (sympy.And, sympy.Or)):
        return (sympy.Or if isinstance(test, sympy.And) else sympy.And)(*map(negated, test.args))
    return test.negated


@functools.lru_cache(maxsize=8192)
def _linear(size: sympy.Expr) -> tuple[int, sympy.Expr, int]:
    """`scale`, `core` and `offset` of `scale * core + offset`, so that `n - m` and `2 * m - 2 * n + 1` share a core."""
    offset, rest = size.as_coeff_Add()
    scale, core = rest.primitive()
    if core.could_extract_minus_sign():
        scale, core = -scale, -core
    return int(scale), core, int(offset)


def _times(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _extreme(function: type, a: Size, b: Size) -> Size:
    return tidy(function(sympy.sympify(a), sympy.sympify(b)))  # torch 2.9 takes no Python int here


def _floor(top: float, bottom: float) -> float:
    return top if math.isinf(top) else top // bottom if not math.isinf(bottom) else -(top < 0)


class Facts:
    def __init__(
        self,
        symbols: Symbols,
        ranges: dict[sympy.Expr, Range] | None = None,
        excluded: frozenset[tuple[sympy.Expr, int]] = frozenset(),
        replaced: dict[sympy.Expr, sympy.Expr] | None = None,
        tests: frozenset[Test] = frozenset(),
    ) -> None:
        self.symbols = symbols
        self._ranges = ranges or {}  # of cores
        self._excluded = excluded  # values that cores do not have
        self.replaced = replaced or {}  # equalities, each solved for a symbol or for a term such as `n % 2`
        self._tests = tests  # disjunctions, which are only remembered
        self._known_ranges: dict[sympy.Expr, Range] = {}
        self._verdicts: dict[Test, bool | None] = {}
        self._assumed: dict[Test, Facts | None] = {}
        self._simplified: dict[sympy.Expr, Size] = {}

    def simplified(self, size: Size) -> Size:
        if isinstance(size, int) or size is VARIES:
            return size
        if size not in self._simplified:
            try:
                found = tidy(size.xreplace(self.replaced)) if self.replaced else size
            except (ZeroDivisionError, AssertionError):  # the path on which it was computed is not this one
                found = size
            low, high = self.range(found)
            self._simplified[size] = int(low) if low == high else found
        return self._simplified[size]

    def range(self, size: Size) -> Range:
        if isinstance(size, int) or size.is_Integer:
            return int(size), int(size)
        if size not in self._known_ranges:
            low, high = self._range_of_parts(size)
            scale, core, offset = _linear(size)
            if core in self._ranges:
                least, most = _times((scale, scale), self._ranges[core])
                low, high = max(low, least + offset), min(high, most + offset)
            self._known_ranges[size] = low, high
        return self._known_ranges[size]

    def _range_of_parts(self, size: sympy.Expr) -> Range:
        if size.is_Symbol:
            return ANY_INT if size is VARIES else self.symbols.info[size].range
        if not size.args:
            return ANY_INT
        parts = [self.range(part) for part in size.args]
        lows, highs = zip(*parts)
        if size.is_Add:
            return sum(lows), sum(highs)
        if size.is_Mul:
            return functools.reduce(_times, parts)
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return functools.reduce(_times, [parts[0]] * int(size.exp))
        if isinstance(size, (Max, Min)):
            pick = max if isinstance(size, Max) else min
            return pick(lows), pick(highs)
        if isinstance(size, FloorDiv) and lows[1] >= 0:
            corners = [_floor(top, max(bottom, 1)) for top in parts[0] for bottom in parts[1]]
            return min(corners), max(corners)
        if isinstance(size, (Mod, PythonMod)) and lows[1] >= 0:
            return 0, max(highs[1] - 1, 0)
        return ANY_INT

    def compare(self, relation: Callable[..., object], left: Size, right: Size) -> Test:
        """The answer if it is decided, and else the test in symbols."""
        if type(left) is int and type(right) is int:
            return bool(relation(left, right))
        verdict = self._decide_relation(RELATIONS[relation], left, right)
        return RELATIONS[relation](left, right, evaluate=False) if verdict is None else verdict

    def equal(self, left: Size, right: Size) -> bool:
        """Whether they surely are."""
        return left == right or self._decide_relation(sympy.Eq, left, right) is True

    def differ(self, left: Size, right: Size) -> bool:
        return self._decide_relation(sympy.Eq, left, right) is False

    def at_most(self, left: Size, right: Size) -> bool:
        return self._decide_relation(sympy.Le, left, right) is True

    def least(self, a: Size, b: Size) -> Size:
        return a if self.at_most(a, b) else b if self.at_most(b, a) else _extreme(Min, a, b)

    def greatest(self, a: Size, b: Size) -> Size:
        return a if self.at_most(b, a) else b if self.at_most(a, b) else _extreme(Max, a, b)

    def decide(self, test: Test) -> bool | None:
        if isinstance(test, bool) or test in (sympy.true, sympy.false):
            return bool(test)
        if test not in self._verdicts:
            self._verdicts[test] = test in self._tests or self._decide_by_parts(test)
        return self._verdicts[test]

    def _decide_by_parts(self, test: sympy.Basic) -> bool | None:
        if not isinstance(test, (sympy.And, sympy.Or)):
            return self._decide_relation(type(test), *test.args)
        verdicts, deciding = [self.decide(part) for part in test.args], isinstance(test, sympy.Or)
        if deciding in verdicts:
            return deciding
        if None not in verdicts:
            return not deciding
        return False if self._tests and negated(test) in self._tests else None

    def _decide_relation(self, kind: type, left: Size, right: Size) -> bool | None:
        if kind is sympy.Ne:
            verdict = self._decide_relation(sympy.Eq, left, right)
            return None if verdict is None else not verdict
        spelled = tidy(left - right)
        difference = self.simplified(spelled)
        (low, high), (least, most) = self.range(difference), _DIFFERENCES[kind]
        if difference is not spelled:  # an earlier test may have been about the symbol that has since been replaced
            low, high = max(low, self.range(spelled)[0]), min(high, self.range(spelled)[1])
        if least <= low and high <= most:
            return True
        if high < least or low > most:
            return False
        if kind is sympy.Eq:
            scale, core, offset = _linear(difference)
            if offset % scale or (core, -offset // scale) in self._excluded:
                return False
        return None

    def allow(self, point: Mapping[sympy.Symbol, int]) -> bool:
        """Whether nothing that is known of these symbols alone rules out these values."""

        def value(core: sympy.Expr) -> int | None:
            try:
                return evaluate(core, point) if core.free_symbols <= point.keys() else None
            except ArithmeticError:
                return None

        ranges = [*self._ranges.items(), *((symbol, self.range(symbol)) for symbol in point)]
        in_range = all((found := value(core)) is None or low <= found <= high for core, (low, high) in ranges)
        return in_range and not any(value(core) == excluded for core, excluded in self._excluded)

    def assume(self, test: Test) -> Facts | None:
        """The facts where the test holds too, or None if it cannot. Equal questions get the same object."""
        if test not in self._assumed:
            verdict = self.decide(test)
            self._assumed[test] = self._with(test) if verdict is None else self if verdict else None
        return self._assumed[test]

    def _with(self, test: Test) -> Facts | None:
        assert not isinstance(test, bool)
        if isinstance(test, sympy.And):
            facts: Facts | None = self
            for part in test.args:
                facts = facts and facts.assume(part)
            return facts
        if isinstance(test, sympy.Or):
            possible = [part for part in test.args if self.decide(part) is None]
            if len(possible) == 1:
                return self.assume(possible[0])
            return Facts(self.symbols, self._ranges, self._excluded, self.replaced, self._tests | {test})
        scale, core, offset = _linear(self.simplified(tidy(test.args[0] - test.args[1])))
        (low, high), excluded = self.range(core), self._excluded
        if type(test) is sympy.Ne:
            excluded |= {(core, -offset // scale)}
        else:
            sign = 1 if scale > 0 else -1
            least, most = sorted(sign * (bound - offset) for bound in _DIFFERENCES[type(test)])
            low, high = max(low, -_floor(-least, abs(scale))), min(high, _floor(most, abs(scale)))
        while (core, low) in excluded:
            low += 1
        while (core, high) in excluded:
            high -= 1
        if low > high:
            return None
        replaced = self._solved(core, int(low)) if low == high else self.replaced
        return Facts(self.symbols, {**self._ranges, core: (low, high)}, excluded, replaced, self._tests)

    def _solved(self, core: sympy.Expr, value: int) -> dict[sympy.Expr, sympy.Expr]:
        """The replacements, with `core == value` solved for its newest symbol that stands alone, if there is one."""
        alone = [
            (self.symbols.info[term].serial, term, sign)
            for term, sign in core.as_coefficients_dict().items()
            if term.is_Symbol and abs(sign) == 1 and term not in (core - sign * term).free_symbols
        ]
        if alone:
            _, symbol, sign = max(alone, key=operator.itemgetter(0))
            new = {symbol: sympy.sympify(tidy(sign * (value - core + sign * symbol)))}
        else:
            new = {core: sympy.Integer(value)}
        try:
            return {old: size.xreplace(new) for old, size in self.replaced.items()} | new
        except (ZeroDivisionError, AssertionError):
            return self.replaced
