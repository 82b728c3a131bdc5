"""Symbolic integers and tests on them. A known size is a Python int, and any other is an expression of sympy's."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import sympy
from sympy.logic.boolalg import Boolean

from astfx.torch_private.symbolic import FloorDiv

Size: TypeAlias = int | sympy.Expr
Test: TypeAlias = bool | Boolean
Range: TypeAlias = tuple[float, float]
"""The least and the greatest value, each an int or an infinity."""

ANY_SIZE: Range = (0, math.inf)
ANY_INT: Range = (-math.inf, math.inf)
_MOST_TERMS = 60


def is_size(value: object) -> bool:
    return type(value) is int or isinstance(value, sympy.Expr)


def is_symbolic_test(value: object) -> bool:
    """sympy counts a bare symbol as a Boolean too."""
    return isinstance(value, Boolean) and not isinstance(value, sympy.Expr)


def tidy(size: Size) -> Size:
    """The one spelling of a size: an int if it is a number, and else multiplied out."""
    return size if type(size) is int else _expanded(size)


@functools.lru_cache(maxsize=8192)
def _expanded(size: sympy.Expr) -> Size:
    if size.is_Mul or size.is_Pow or size.is_Add:
        size = sympy.expand(size, deep=size.is_Add, power_base=False, power_exp=False, log=False, basic=False)
    return int(size) if size.is_Integer else size


@functools.lru_cache(maxsize=8192)
def is_long(size: Size | Test, most: int = _MOST_TERMS) -> bool:
    """Whether computing with the size would take sympy too long. Each padding to a multiple triples its length."""
    return next(itertools.islice(sympy.preorder_traversal(size), most, None), None) is not None


def product(sizes: Iterable[Size]) -> Size:
    return tidy(math.prod(sizes))


@functools.lru_cache(maxsize=8192, typed=True)
def floor_divide(top: Size, bottom: Size) -> Size:
    """`top // bottom`, wherever `bottom` is not zero."""
    if type(top) is int and type(bottom) is int:
        return top // bottom
    terms = sympy.Add.make_args(sympy.sympify(top))
    exact = [term for term in terms if _is_whole(term / bottom)]
    whole, rest = sum(term / bottom for term in exact), tidy(top - sum(exact))
    if type(rest) is int and (type(bottom) is int or rest == 0):
        return tidy(whole + (rest and rest // bottom))
    if not isinstance(bottom, int):
        ratio = sympy.cancel(top / bottom) if bottom.is_Add and not is_long(top) else top / bottom
        return tidy(ratio) if _is_whole(ratio) else tidy(FloorDiv(top, bottom))
    offset, inner = sympy.sympify(rest).as_coeff_Add()
    if type(inner) is FloorDiv and inner.args[1].is_Integer and inner.args[1] > 0 and bottom > 0:
        # A stack of strided layers would otherwise nest one division for each layer.
        return tidy(whole + floor_divide(tidy(inner.args[0] + offset * inner.args[1]), int(inner.args[1]) * bottom))
    return tidy(whole + FloorDiv(rest, bottom))


def _is_whole(expression: sympy.Expr) -> bool:
    return sympy.denom(sympy.together(expression) if expression.is_Add else expression) == 1


def ceil_divide(top: Size, bottom: Size) -> Size:
    """For a positive `bottom`."""
    return floor_divide(tidy(top + bottom - 1), bottom)


def evaluate(size: Size, values: Mapping[sympy.Symbol, int]) -> int:
    """Raises ArithmeticError where the size has no value."""
    if isinstance(size, int):
        return size
    try:
        return int(size.xreplace({symbol: sympy.Integer(values[symbol]) for symbol in size.free_symbols}))
    except (TypeError, AssertionError) as error:
        raise ArithmeticError from error


def holds(test: Boolean, values: Mapping[sympy.Symbol, int]) -> bool:
    if isinstance(test, (sympy.And, sympy.Or)):
        return (all if isinstance(test, sympy.And) else any)(holds(part, values) for part in test.args)
    return bool(test.func(*(evaluate(side, values) for side in test.args)))


@dataclass(frozen=True)
class SymbolInfo:
    range: Range
    hint: int
    """A plausible value, for trial runs."""
    serial: int
    is_input: bool


class Symbols:
    """All the symbols of one analysis."""

    def __init__(self) -> None:
        self.info: dict[sympy.Symbol, SymbolInfo] = {}
        self.hints: dict[sympy.Symbol, int] = {}
        self.broadcasts: dict[Size, frozenset[Size]] = {}  # the sizes that each of these is the broadcast of
        self.made_fresh = 0  # how often `fresh` has been called
        self._named: dict[str, sympy.Symbol] = {}
        self._defined: dict[Hashable, sympy.Symbol] = {}

    def named(self, name: str, range: Range, hint: int) -> sympy.Symbol:
        """The symbol of an input."""
        return self._named[name] if name in self._named else self._add(name, range, hint, is_input=True)

    def fresh(self, range: Range = ANY_SIZE, hint: int = 3) -> Size:
        """A number that nothing else is known to equal."""
        self.made_fresh += 1
        return int(range[0]) if range[0] == range[1] else self._add(self.free_name("u"), range, hint)

    def defined(self, key: Hashable, range: Range = ANY_SIZE, hint: int = 3) -> Size:
        """A number that `key` determines although no expression spells it, such as the broadcast of two sizes."""
        if range[0] == range[1]:
            return int(range[0])
        if (key, range) not in self._defined:
            self._defined[key, range] = self._add(self.free_name("u"), range, hint)
        return self._defined[key, range]

    def free_name(self, prefix: str) -> str:
        number = len(self._named)
        while f"{prefix}{number}" in self._named:
            number += 1
        return f"{prefix}{number}"

    def _add(self, name: str, range: Range, hint: int, is_input: bool = False) -> sympy.Symbol:
        sign = {"positive": True} if range[0] >= 1 else {"nonnegative": True} if range[0] >= 0 else {}
        symbol = self._named[name] = sympy.Symbol(name, integer=True, **sign)
        hint = self.hints[symbol] = int(min(max(hint, range[0]), range[1]))
        self.info[symbol] = SymbolInfo(range, hint, len(self.info), is_input)
        return symbol

    def hint(self, size: Size) -> int:
        try:
            return evaluate(size, self.hints)
        except ArithmeticError:
            return 1

    def holds_at_hints(self, test: Test) -> bool:
        try:
            return test if isinstance(test, bool) else holds(test, self.hints)
        except ArithmeticError:
            return False

    def is_older(self, value: Size | Test, serial: int) -> bool:
        """Whether all its symbols existed when there were `serial` symbols."""
        return all(
            symbol in self.info and self.info[symbol].serial < serial for symbol in getattr(value, "free_symbols", ())
        )
