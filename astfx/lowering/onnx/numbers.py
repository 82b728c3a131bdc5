"""The ONNX operators for sympy's expressions. An int is an int64 scalar, and a float a double, as in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir
import sympy

from astfx.lowering.refusing import Refusal

Add = Callable[..., ir.Value]
"""`add(op_type, *inputs, **attributes)` adds a node."""

_INT, _FLOAT = ir.DataType.INT64, ir.DataType.DOUBLE


def _chain(op_type: str) -> Callable[..., ir.Value]:
    return lambda add, *operands: functools.reduce(functools.partial(add, op_type), operands)


def _rounded(op_type: str) -> Callable[..., ir.Value]:
    return lambda add, value: add("Cast", add(op_type, value), to=_INT)


def _floor_division(add: Add, a: ir.Value, b: ir.Value) -> ir.Value:
    """`Div` rounds toward zero, but `Mod` has the sign of the divisor."""
    return add("Div", add("Sub", a, add("Mod", a, b)), b)


# By the name of the class, since torch keeps its own ones private.
_OPERATORS: dict[str, Callable[..., ir.Value]] = {
    **{name: _chain(name) for name in ("Add", "Mul", "Min", "Max", "And", "Or", "Mod", "Pow")},
    "PythonMod": _chain("Mod"),
    "PowByNatural": _chain("Pow"),
    "FloatPow": _chain("Pow"),
    "CleanDiv": _chain("Div"),
    "FloatTrueDiv": _chain("Div"),
    "FloorDiv": _floor_division,
    "IntTrueDiv": lambda add, a, b: add("Div", add("Cast", a, to=_FLOAT), add("Cast", b, to=_FLOAT)),
    "Equality": _chain("Equal"),
    "Unequality": lambda add, a, b: add("Not", add("Equal", a, b)),
    "StrictLessThan": _chain("Less"),
    "LessThan": _chain("LessOrEqual"),
    "StrictGreaterThan": _chain("Greater"),
    "GreaterThan": _chain("GreaterOrEqual"),
    "Not": lambda add, a: add("Not", a),
    "Abs": lambda add, a: add("Abs", a),
    "Identity": lambda add, a: a,
    "Where": lambda add, *operands: add("Where", *operands),
    "ToFloat": lambda add, a: add("Cast", a, to=_FLOAT),
    "TruncToInt": lambda add, a: add("Cast", a, to=_INT),
    "FloorToInt": _rounded("Floor"),
    "CeilToInt": _rounded("Ceil"),
    "RoundToInt": _rounded("Round"),
    "OpaqueUnaryFn_sqrt": lambda add, a: add("Sqrt", a),
}


def dtype_of(expression: sympy.Basic) -> ir.DataType:
    if not isinstance(expression, sympy.Expr):
        return ir.DataType.BOOL
    return _INT if expression.is_integer else _FLOAT


def computed(expression: sympy.Basic, value_of: Callable[[sympy.Basic], ir.Value], add: Add) -> ir.Value:
    """The value of an expression that is neither a symbol nor a literal."""
    if isinstance(expression, sympy.Piecewise):
        *cases, (last, _) = expression.args
        found = value_of(last)
        for result, test in reversed(cases):
            found = add("Where", value_of(test), value_of(result), found)
        return found
    if (operator := _OPERATORS.get(type(expression).__name__)) is None:
        raise Refusal(f"the arithmetic `{expression}` on sizes", "compute it with tensors")
    dtypes = list(map(dtype_of, expression.args))
    operands = [
        add("Cast", value_of(each), to=_FLOAT) if dtype == _INT and _FLOAT in dtypes else value_of(each)
        for each, dtype in zip(expression.args, dtypes)
    ]
    return operator(add, *operands)
