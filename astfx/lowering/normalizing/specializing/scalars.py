"""Python's operations on numbers and truth values that are known only when the graph runs.

Targets have symbolic arithmetic, comparisons, `min`, `max` and rounding. All else goes through a tensor without axes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from astfx.analysis.shapes.values import Real
from astfx.ir import ops
from astfx.ir.nodes import PURE_FORMS
from astfx.lowering.normalizing.blocks import Atom
from astfx.lowering.normalizing.specializing import folding, rows
from astfx.lowering.normalizing.specializing.branches import fork, perform
from astfx.lowering.normalizing.specializing.builder import Builder, number_dtype
from astfx.lowering.normalizing.specializing.rules import is_known, rule
from astfx.lowering.normalizing.specializing.values import (
    UNREAD,
    Array,
    Cell,
    Choice,
    Pieces,
    Poison,
    Range,
    Rows,
    natively,
)
from astfx.lowering.refusing import Refusal
from astfx.value import Value

COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_BITWISE = (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.pow, *_DIVISIONS)
_ON_TENSORS = "sqrt exp expm1 log log2 log10 log1p sin cos tan tanh sinh cosh asin acos atan atan2 erf hypot fmod"
_TESTS = "isnan isinf isfinite"


def _are_staged_numbers(builder: Builder, *operands: Value) -> bool:
    return all(builder.is_number(each) or isinstance(each, np.number) for each in operands) and not is_known(operands)


def as_tensor(builder: Builder, number: Atom, dtype: torch.dtype | None = None) -> fx.Node:
    return builder.emit(torch.scalar_tensor, number, dtype=dtype or number_dtype(builder.kind(number)))


def as_number(builder: Builder, value: Atom) -> Atom:
    """An int or a float. A bool counts as 0 or 1, and a tensor as its one element."""
    if builder.kind(value) is Tensor:
        value = item(builder, value)
    if builder.kind(value) is not bool:
        return value.item() if isinstance(value, np.number) else value
    if type(value) is bool:
        return int(value)
    node = builder.emit("item", builder.emit("long", as_tensor(builder, value)))
    builder.describe(node, builder.symbols.defined(builder.abstract(value), (0, 1)))
    return node


@rule("item")
def item(builder: Builder, value: Value) -> Atom:
    if (tensor := builder.tensor(value)) is None:
        return value if builder.is_number(value) and type(value) is fx.Node else NotImplemented
    if (known := folding.if_constant(builder, value)) is not None:
        return natively(known.item)
    return builder.emit("item", builder.emit("reshape", value, ()) if tensor.rank else value)


@rule(bool, operator.truth, "is_nonzero", torch.is_nonzero, "__bool__", settles=0)
def truth(builder: Builder, value: Value = False) -> Atom:
    """`bool(value)`, as a literal or a node."""
    value = builder.resolved(value)
    if type(value) in (Choice, Poison) or value is UNREAD:
        return perform(builder, lambda: truth(builder, builder.settled(value)))
    value = value.tensor if type(value) is Array else value
    kind = builder.kind(value)
    if kind is Tensor:
        writes, found = builder.path.truths.get(value, (-1, None))
        if writes != builder.write_count:
            is_flag = builder.abstract(value).dtype is torch.bool
            found = item(builder, value if is_flag else builder.emit(operator.ne, value, 0))
            builder.path.truths[value] = builder.write_count, found
        return builder.resolved(found)
    if type(value) is fx.Node:
        return (
            value
            if kind is bool
            else builder.compute(operator.ne, value, 0)
            if kind
            else _truth_of_unknown(builder, value)
        )
    if type(value) in (Rows, Range, Pieces):
        return builder.calculate(operator.gt, rows.length_of(builder, value), 0)
    if type(value) is not Cell:
        return natively(bool, value)
    if any(type(getattr(value.cls, name, None)).__name__ == "function" for name in ("__bool__", "__len__")):
        raise Refusal(f"the truth of a {value.cls.__name__} that is made at run time", "test one of its attributes")
    return perform(builder, lambda: (items := builder.items(value)) is None or truth(builder, items))


def _truth_of_unknown(builder: Builder, value: fx.Node) -> Atom:
    flag = builder.emit("reshape", builder.emit(operator.ne, builder.emit(torch.as_tensor, value), 0), ())
    node = builder.emit("item", flag)
    builder.describe(node, builder.unknown_test())
    return node


@rule(operator.not_, torch.sym_not, settles=0)
def _not(builder: Builder, value: Value) -> Atom:
    return builder.negation(truth(builder, value))


@rule(ops.choose, torch.sym_ite, settles=0)
def _choose(builder: Builder, test: Value, if_true: Value, if_false: Value) -> Value:
    return fork(builder, truth(builder, test), lambda: if_true, lambda: if_false)


@rule(*_ARITHMETIC, *_BITWISE, *COMPARISONS, *PURE_FORMS, pow, named=True)
def binary(builder: Builder, function: Any, a: Value, b: Value, *modulus: Value) -> Value:
    if modulus or not _are_staged_numbers(builder, a, b):
        return NotImplemented
    function = operator.pow if function is pow else PURE_FORMS.get(function, function)
    if builder.kind(a) is builder.kind(b) is bool and function in (*_BITWISE[:3], operator.eq, operator.ne):
        if function in (operator.and_, operator.or_):
            return builder.both(a, b) if function is operator.and_ else builder.either(a, b)
        same = builder.either(builder.both(a, b), builder.both(builder.negation(a), builder.negation(b)))
        return same if function is operator.eq else builder.negation(same)
    if function in COMPARISONS and (is_known(a) or is_known(b)) and all(map(builder.is_one_of_literals, (a, b))):
        # So `y.dim() == 1` is the very test that gave `y` its rank.
        return perform(builder, lambda: function(builder.literal(a), builder.literal(b)))
    a, b = as_number(builder, a), as_number(builder, b)
    are_ints = builder.kind(a) is builder.kind(b) is int
    if function in _DIVISIONS:
        builder.check(builder.calculate(operator.ne, b, 0), ZeroDivisionError, "division by zero")
    if function is operator.pow:
        return _power(builder, a, b, are_ints)
    if function in (operator.lshift, operator.rshift):
        shift = operator.mul if function is operator.lshift else operator.floordiv
        return builder.calculate(shift, a, _power(builder, 2, b, True))
    if function in _BITWISE or (function in (operator.floordiv, operator.mod) and not are_ints):
        return _through_tensors(builder, function, a, b, dtype=torch.int64 if are_ints else torch.float64)
    return builder.calculate(function, a, b)


def _through_tensors(builder: Builder, function: Any, *operands: Atom, dtype: torch.dtype = torch.float64) -> Atom:
    return builder.emit("item", builder.emit(function, *(as_tensor(builder, each, dtype) for each in operands)))


def _power(builder: Builder, base: Atom, exponent: Atom, are_ints: bool) -> Value:
    """A negative power of an int is a float."""
    if is_known((base, exponent)):
        return base**exponent
    if are_ints and type(exponent) is int and 0 <= exponent <= 4:
        return functools.reduce(functools.partial(builder.calculate, operator.mul), [base] * exponent, 1)

    def real() -> Atom:
        return _through_tensors(builder, torch.pow, base, exponent)

    def whole() -> Atom:
        return _through_tensors(builder, torch.pow, base, exponent, dtype=torch.int64)

    return fork(builder, are_ints and builder.calculate(operator.ge, exponent, 0), whole, real, usual=True)


@rule(math.gcd, math.lcm, named=True)
def _divisors(builder: Builder, function: Any, a: Value, b: Value) -> Value:
    if not _are_staged_numbers(builder, a, b):
        return NotImplemented
    return _through_tensors(builder, getattr(torch, function.__name__), a, b, dtype=torch.int64)


@rule(divmod)
def _divmod(builder: Builder, a: Value, b: Value) -> Value:
    parts = tuple(binary(builder, function, a, b) for function in (operator.floordiv, operator.mod))
    return NotImplemented if parts[0] is NotImplemented else parts


@rule(operator.neg, operator.pos, operator.invert, operator.abs, abs, math.fabs, np.abs, named=True)
def _unary(builder: Builder, function: Any, value: Value) -> Value:
    if not _are_staged_numbers(builder, value):
        return NotImplemented
    value = _to_float(builder, value) if function is math.fabs else as_number(builder, value)
    if function is operator.pos:
        return value
    opposite = builder.calculate(operator.neg, value)
    if function is operator.invert:
        return builder.calculate(operator.sub, opposite, 1)
    return opposite if function is operator.neg else builder.calculate(torch.sym_max, value, opposite)


@rule(float, torch.sym_float, np.float64)
def _to_float(builder: Builder, value: Value = 0.0) -> Value:
    if type(value) is not fx.Node or builder.kind(value) is None:
        return NotImplemented
    value = as_number(builder, value)
    return value if builder.kind(value) is float else builder.calculate(torch.sym_float, value)


@rule(int, operator.index, torch.sym_int, math.trunc, math.floor, math.ceil, np.int64, named=True)
def to_int(builder: Builder, function: Any, value: Value = 0, *base: Value) -> Value:
    if type(value) is not fx.Node or builder.kind(value) is None:
        return NotImplemented
    value = as_number(builder, value)
    if builder.kind(value) is int:
        return value
    if function is operator.index:
        return natively(operator.index, 0.0)
    return builder.calculate(function if function in (math.floor, math.ceil) else torch.sym_int, value)


@rule(round)
def _round(builder: Builder, value: Value, ndigits: Value = None) -> Value:
    if not _are_staged_numbers(builder, value) or type(ndigits) not in (int, type(None)):
        return NotImplemented
    if builder.kind(value := as_number(builder, value)) is int and (ndigits or 0) >= 0:
        return value
    if ndigits is not None:
        raise Refusal("rounding to decimals of a number that depends on the input", "use torch.round(decimals=...)")
    return builder.emit("item", builder.emit("long", builder.emit(torch.round, as_tensor(builder, value))))


def _real_function(on_tensors: Callable[..., Tensor], builder: Builder, *operands: Value) -> Value:
    if not _are_staged_numbers(builder, *operands):
        return NotImplemented
    if on_tensors is torch.log and len(operands) == 2:
        top, bottom = (_through_tensors(builder, torch.log, each) for each in operands)
        return builder.calculate(operator.truediv, top, bottom)
    return _through_tensors(builder, on_tensors, *(as_number(builder, each) for each in operands))


@rule(*(getattr(math, name) for name in f"{_ON_TENSORS} {_TESTS} pow".split()), named=True)
def _math(builder: Builder, function: Any, *operands: Value) -> Value:
    """Unlike NumPy and torch, `math` raises outside a function's domain."""
    operands = tuple(as_number(builder, each) if builder.kind(each) is Tensor else each for each in operands)
    if is_known(operands):
        return natively(function, *operands)
    if function.__name__ in ("sqrt", "log", "log2", "log10") and builder.is_number(operands[0]):
        outside = builder.calculate(operator.lt if function is math.sqrt else operator.le, operands[0], 0)
        builder.check(builder.negation(outside), ValueError, "math domain error")
    return _real_function(getattr(torch, function.__name__), builder, *operands)


for _name in f"{_ON_TENSORS} {_TESTS} floor ceil round".split():
    if hasattr(np, _name):
        rule(getattr(np, _name))(functools.partial(_real_function, getattr(torch, _name)))


def extreme(builder: Builder, function: Any, a: Value, b: Value) -> Value:
    """`min(a, b)` or `max(a, b)`, of numbers or tensors. The result is one of the two, with its own type."""
    a, b = builder.settled(a), builder.settled(b)
    if is_known((a, b)):
        return natively(function, a, b)
    if builder.kind(a) is builder.kind(b) and builder.kind(a) in (int, float):
        node = builder.calculate(torch.sym_min if function is min else torch.sym_max, a, b)
        if builder.kind(a) is float:
            builder.describe(node, Real())
        return node
    if not all(builder.kind(each) in (Tensor, bool, int, float) for each in (a, b)):
        raise Refusal(
            f"{function.__name__} of values that are no numbers or tensors", "use argmin or argmax of a tensor"
        )
    a_, b_ = (each if builder.kind(each) is Tensor else as_number(builder, each) for each in (a, b))
    is_better = truth(builder, builder.compute(operator.lt if function is min else operator.gt, b_, a_))
    return fork(builder, is_better, lambda: b, lambda: a)


@rule(torch.sym_min, torch.sym_max, np.minimum, np.maximum, named=True)
def _symbolic_extreme(builder: Builder, function: Any, a: Value, b: Value) -> Value:
    if not _are_staged_numbers(builder, a, b):
        return NotImplemented
    if float in (builder.kind(a), builder.kind(b)):
        a, b = (_to_float(builder, each) if type(each) is fx.Node else float(each) for each in (a, b))
    return extreme(builder, min if function in (torch.sym_min, np.minimum) else max, a, b)


@rule(ops.text, str, repr, format, "format", settles=0)
def _text(builder: Builder, /, *parts: Value, **named: Value) -> Value:
    """Such a text is mostly the message of a check, which does without it."""
    if is_known([*map(builder.resolved, parts), named]):
        return NotImplemented
    fix = "keep the number itself, and make the text outside the model"
    return Poison(Refusal("a string that depends on the input", fix, builder.origin))
