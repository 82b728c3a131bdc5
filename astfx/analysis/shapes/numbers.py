"""Python's operators and builtins on numbers and truth values that may be symbolic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
import torch

from astfx.analysis.shapes import values
from astfx.analysis.shapes.facts import RELATIONS, Facts, negated
from astfx.analysis.shapes.sizes import ANY_INT, Size, Test, floor_divide, is_size, is_symbolic_test, tidy
from astfx.analysis.shapes.state import unknown_test
from astfx.analysis.shapes.values import Abstract, Held, Many, NoAnswer, Real, TensorValue, no_answer
from astfx.torch_private.symbolic import Mod, PythonMod

_EXACT_UP_TO = 1024
"""Products with a float that has a greater denominator, as 0.1 has, are rounded."""


def is_test(value: Abstract) -> bool:
    return type(value) is bool or is_symbolic_test(value)


def is_number(value: Abstract) -> bool:
    return is_size(value) or is_test(value) or type(value) in (float, Real)


def truth(facts: Facts, value: Abstract) -> Test:
    """`bool(value)`, of a value that is no `Ref`."""
    cls = type(value)
    if is_symbolic_test(value):
        return value if (verdict := facts.decide(value)) is None else verdict
    if is_size(value) or cls is Many:
        return facts.compare(operator.ne, value.length if cls is Many else value, 0)
    if cls in (tuple, list, dict, values.Shape) or values.is_known(value):
        return bool(value)
    return unknown_test(facts.symbols)


def _integer(facts: Facts, value: Abstract) -> Abstract:
    """A bool counts as 0 or 1."""
    if is_symbolic_test(value):
        return facts.symbols.defined(value, (0, 1), int(facts.symbols.holds_at_hints(value)))
    return int(value) if type(value) is bool else value


def _hint(facts: Facts, value: Abstract) -> float:
    return value.hint if type(value) is Real else value if type(value) is float else facts.symbols.hint(value)


def _exact_ratio(value: Abstract) -> tuple[Size, Size] | None:
    """The number as a fraction, if floating point holds it exactly."""
    ratio = (value, 1) if is_size(value) else value.ratio if type(value) is Real else None
    if type(value) is float and math.isfinite(value):
        ratio = value.as_integer_ratio()
    bottom = ratio[1] if ratio else None
    return ratio if type(bottom) is int and 0 < bottom <= _EXACT_UP_TO and bottom.bit_count() == 1 else None


def _real(facts: Facts, function: Callable[..., Any], a: Abstract, b: Abstract) -> Real:
    try:
        hint = float(function(_hint(facts, a), _hint(facts, b)))
    except (ArithmeticError, TypeError):
        hint = 1.0
    left, right = _exact_ratio(a), _exact_ratio(b)
    if left is None or right is None:
        return Real(None, hint)
    (p, q), (r, s) = left, right
    ratios = {
        operator.add: (p * s + r * q, q * s),
        operator.sub: (p * s - r * q, q * s),
        operator.mul: (p * r, q * s),
        operator.truediv: (p * s, q * r),
    }
    return Real((tidy(ratios[function][0]), tidy(ratios[function][1])) if function in ratios else None, hint)


def arithmetic(function: Callable[..., Any], facts: Facts, a: Abstract, b: Abstract) -> Abstract:
    if not (is_number(a) and is_number(b)):
        raise NoAnswer
    a, b = _integer(facts, a), _integer(facts, b)
    if function is operator.truediv or not (is_size(a) and is_size(b)):
        return _real(facts, function, a, b)
    if function in (operator.floordiv, operator.mod):
        if b == 0:
            raise NoAnswer
        quotient = floor_divide(a, b)
        if function is operator.floordiv:
            return quotient
        if type(rest := tidy(a - quotient * b)) is int:
            return rest
        return tidy((Mod if facts.at_most(0, a) and facts.at_most(0, b) else PythonMod)(a, b))
    if function is operator.pow and not (type(b) is int and 0 <= b <= 8):
        if not facts.at_most(0, b):
            raise NoAnswer
        return facts.symbols.defined((function, a, b), (1, math.inf) if facts.at_most(1, a) else ANY_INT)
    return tidy(function(a, b))


def _bitwise(function: Callable[..., Any], facts: Facts, a: Abstract, b: Abstract) -> Abstract:
    if is_test(a) and is_test(b) and function not in (operator.lshift, operator.rshift):
        if function is operator.xor:
            return unknown_test(facts.symbols)
        return both(a, b) if function is operator.and_ else negated(both(negated(a), negated(b)))
    if is_size(a) and is_size(b):
        return facts.symbols.defined((function, a, b), ANY_INT)
    raise NoAnswer


def both(a: Test, b: Test) -> Test:
    if type(a) is bool or type(b) is bool:
        return a and b if type(a) is bool else b and a
    found = sympy.And(a, b)
    return bool(found) if found in (sympy.true, sympy.false) else found


def compare(relation: Callable[..., Any], facts: Facts, a: Abstract, b: Abstract) -> Abstract:
    if is_size(a) and is_size(b):
        return facts.compare(relation, a, b)
    if relation in (operator.eq, operator.ne):
        verdict = _equal(facts, a, b)
        return verdict if relation is operator.eq else negated(verdict)
    if not (is_number(a) and is_number(b)):
        raise NoAnswer
    return unknown_test(facts.symbols)


def _equal(facts: Facts, a: Abstract, b: Abstract) -> Test:
    if values.is_known(a) and values.is_known(b):
        return bool(a == b)
    if is_size(a) and is_size(b):
        return facts.compare(operator.eq, a, b)
    if is_test(a) and type(b) is bool:
        return a if b else negated(a)
    if all(type(each) in (tuple, values.Shape) for each in (a, b)) or type(a) is type(b) is list:
        return len(a) == len(b) and functools.reduce(both, (_equal(facts, *pair) for pair in zip(a, b)), True)
    if is_number(a) and is_number(b):
        return unknown_test(facts.symbols)
    if any(is_number(x) and (y is None or type(y) is str) for x, y in ((a, b), (b, a))):
        return False
    raise NoAnswer


def _rounded(function: Callable[..., Any], facts: Facts, value: Abstract) -> Abstract:
    """`int`, `floor`, `ceil`, `trunc` and `round`."""
    if is_size(value) or is_test(value):
        return _integer(facts, value)
    if type(value) is not Real:
        if type(value) is not TensorValue:
            raise NoAnswer
        return facts.symbols.fresh(ANY_INT)
    hint = function(value.hint) if math.isfinite(value.hint) else 1
    if value.ratio is None or value.ratio[1] == 0:
        return facts.symbols.fresh(ANY_INT, hint)
    top, bottom = value.ratio
    is_positive = facts.at_most(0, top) and facts.at_most(0, bottom)
    if function is math.ceil:
        exact = tidy(top + bottom - 1) if facts.at_most(0, bottom) else None
        return tidy(-floor_divide(tidy(-top), bottom)) if exact is None else floor_divide(exact, bottom)
    if function is math.floor or (is_positive and function is not round):
        return floor_divide(top, bottom)
    return facts.symbols.defined((function, top, bottom), (0, math.inf) if is_positive else ANY_INT, hint)


def _to_float(facts: Facts, value: Abstract) -> Real:
    if is_size(value):
        return Real((value, 1), float(facts.symbols.hint(value)))
    return value if type(value) is Real else Real()


def _extreme(function: Callable[..., Any], facts: Facts, *operands: Abstract) -> Abstract:
    items = operands[0] if len(operands) == 1 else operands
    if type(items) is Many and is_size(items.item):
        return facts.symbols.fresh(ANY_INT)
    if not isinstance(items, (tuple, list)) or not items:
        raise NoAnswer
    if all(map(is_size, items)):
        return functools.reduce(facts.least if function is min else facts.greatest, items)
    if all(type(item) in (float, Real) for item in items):
        return Real()
    if not all(is_number(item) or type(item) is TensorValue for item in items):
        raise NoAnswer
    return values.OneOf(tuple(items))


def _fold(
    function: Callable[..., Any], neutral: int, facts: Facts, items: Abstract, start: Abstract = None
) -> Abstract:
    if not isinstance(items, (tuple, list)):
        raise NoAnswer
    return functools.reduce(functools.partial(arithmetic, function, facts), items, neutral if start is None else start)


def _absolute(facts: Facts, value: Abstract) -> Abstract:
    return facts.greatest(value, tidy(-value)) if is_size(value) else Real() if type(value) is Real else no_answer()


def _real_function(function: Callable[..., Any], facts: Facts, *operands: Abstract) -> Real:
    try:
        return Real(None, function(*(_hint(facts, each) if is_number(each) else 1.0 for each in operands)))
    except (ArithmeticError, ValueError):
        return Real()


def _numpy_function(function: Callable[..., Any], facts: Facts, value: Abstract) -> Real:
    """Its result is a `numpy.float64`, which is a float too."""
    return _real_function(function, facts, value) if is_size(value) or type(value) is Real else no_answer()


def _numpy_rounded(function: Callable[..., Any], facts: Facts, value: Abstract) -> Real:
    """`np.ceil` and `np.floor` of a float give a float."""
    return _to_float(facts, _rounded(function, facts, value)) if type(value) is Real and value.ratio else no_answer()


def is_same(facts: Facts, a: Abstract, b: Abstract) -> Test:
    """`a is b`. Only a singleton has an identity that the analysis knows."""
    for first, second in ((a, b), (b, a)):
        if second is None or second is ... or type(second) is bool:
            if is_symbolic_test(first) and type(second) is bool:
                return first if second else negated(first)
            if first is not values.UNKNOWN and type(first) is not values.Setting:
                return first is second
    if type(a) is type(b) is Held:
        return a.value is b.value
    return a is b if type(a) is type(b) is torch.dtype else unknown_test(facts.symbols)


_partial = functools.partial
_ARITHMETIC = [getattr(operator, name) for name in "add sub mul truediv floordiv mod pow".split()]
NUMBER_RULES: dict[Any, Callable[..., Abstract]] = {
    **{function: _partial(arithmetic, function) for function in _ARITHMETIC},
    **{function: _partial(compare, function) for function in RELATIONS},
    **{f: _partial(_bitwise, f) for f in (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)},
    **{function: _partial(_rounded, function) for function in (int, round, math.floor, math.ceil, math.trunc)},
    **{f: _partial(_real_function, f) for f in (math.sqrt, math.exp, math.log, math.log2, math.log10, math.pow)},
    **{getattr(np, f.__name__): _partial(_numpy_function, f) for f in (math.sqrt, math.exp, math.log, math.log2)},
    **{getattr(np, f.__name__): _partial(_numpy_rounded, f) for f in (math.ceil, math.floor)},
    **dict.fromkeys((operator.index, torch.sym_int), _partial(_rounded, int)),
    **dict.fromkeys((float, torch.sym_float), _to_float),
    **dict.fromkeys((min, torch.sym_min), _partial(_extreme, min)),
    **dict.fromkeys((max, torch.sym_max), _partial(_extreme, max)),
    **dict.fromkeys((bool, operator.truth), truth),
    **dict.fromkeys((operator.not_, torch.sym_not), lambda facts, value: negated(truth(facts, value))),
    **dict.fromkeys((abs, operator.abs), _absolute),
    pow: _partial(arithmetic, operator.pow),
    operator.neg: lambda facts, value: arithmetic(operator.sub, facts, 0, value),
    operator.pos: lambda facts, value: arithmetic(operator.add, facts, 0, value),
    divmod: lambda facts, a, b: tuple(arithmetic(each, facts, a, b) for each in (operator.floordiv, operator.mod)),
    sum: _partial(_fold, operator.add, 0),
    math.prod: _partial(_fold, operator.mul, 1),
    operator.is_: is_same,
    operator.is_not: lambda facts, a, b: negated(is_same(facts, a, b)),
}
"""Each takes the facts, and then the call's arguments without any `Ref`."""
