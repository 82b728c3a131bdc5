"""Checks and guards. One that the declared sizes decide leaves nothing, and any other becomes a `checks.check`."""

from __future__ import annotations

import builtins
import operator
from typing import Any

import torch
from torch import Tensor, fx

from astfx.errors import GuardError
from astfx.ir import checks
from astfx.lowering.normalizing.blocks import Atom
from astfx.lowering.normalizing.specializing import scalars, sequences
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.rules import is_known, rule
from astfx.lowering.normalizing.specializing.values import Cell, Raises, natively
from astfx.torch_private import operators
from astfx.value import Value


def _failure(error: str | type[BaseException], steps: tuple[checks.Deferred, ...]) -> Raises:
    """The error of `checks.fail`. A message that depends on the input keeps only its fixed part."""
    cls = getattr(builtins, error) if isinstance(error, str) else error
    if is_known(steps):
        try:
            checks.fail(error, *steps)
        except Exception as raised:
            if isinstance(raised, cls):
                return Raises(cls, str(raised.args[0]) if raised.args else "")
    texts = [step[1] if type(step) is tuple and step[0] == "text" else step for step in steps[:1]]
    return Raises(cls, "".join(text for text in texts if type(text) is str))


@rule(checks.fail, settles=0)
def _fail(builder: Builder, error: str | type[BaseException], *steps: checks.Deferred) -> None:
    raise _failure(error, steps)


@rule(checks.throw)
def _throw(builder: Builder, error: Value) -> None:
    if type(error) is Cell:
        raise _failure(error.cls, builder.items(error) or ())
    raise Raises(error, "") if isinstance(error, type) else Raises(type(error), str(error))


@rule(checks.check, checks.check_not, named=True, settles=0)
def _check(builder: Builder, function: Any, holds: Value, error: Any, *steps: checks.Deferred) -> None:
    test = scalars.truth(builder, holds)
    if (test := builder.negation(test) if function is checks.check_not else test) is not True:
        failure = _failure(error, steps)
        builder.check(test, failure.error, failure.message)


@rule(*operators.ASSERTIONS, operators.assert_async, named=True, settles=0)
def _assert(builder: Builder, function: Any, holds: Value = None, message: Value = "", **named: Value) -> None:
    error = AssertionError if function is operators.ASSERTIONS[0] else RuntimeError
    test = scalars.truth(builder, named.get("condition", named.get("cond", holds)))
    builder.check(test, error, message if type(message) is str else "")


@rule(checks.check_length)
def _check_length(builder: Builder, items: Value, length: int, at_least: bool = False) -> None:
    fits = builder.calculate(operator.ge if at_least else operator.eq, builder.apply(len, items), length)
    builder.check(fits, ValueError, f"expected {'at least ' * at_least}{length} values to unpack")


@rule(checks.handler_for)
def _handler_for(builder: Builder, error: BaseException | None, *kinds: Value) -> int:
    return natively(checks.handler_for, error, *kinds)


@rule(checks.guard)
def _guard(builder: Builder, value: Value, expected: Value, what: str) -> None:
    if is_known((value, expected)):
        return natively(checks.guard, value, expected, what)
    kinds = builder.kind(value), builder.kind(expected)
    if kinds == (Tensor, Tensor):
        holds = builder.apply(torch.equal, value, expected)
    elif Tensor in kinds or (builder.is_number(value) and kinds[0] is not kinds[1]):
        holds = False
    else:
        holds = sequences.equal(builder, value, expected)
    _require(builder, holds, f"{what} is not what it was while tracing; trace again for this case")


def _require(builder: Builder, holds: Atom, message: str) -> None:
    builder.check(holds, GuardError, message)


@rule(checks.guard_argument)
def _guard_argument(builder: Builder, argument: Value, name: str, /, **expected: Value) -> None:
    if is_known(argument):
        return natively(checks.guard_argument, argument, name, **expected)
    if builder.kind(argument) is None:
        if "rank" in expected:
            _guard(builder, builder.compute("dim", argument), expected["rank"], f"the rank of {name}")
        return None
    for aspect, wanted in expected.items():
        try:
            found = _aspect(builder, argument, aspect)
        except Raises:
            found = None
        _guard(builder, builder.settled(found), wanted, f"the {aspect.replace('_', ' ')} of argument {name}")
    return None


def _aspect(builder: Builder, argument: Value, aspect: str) -> Value:
    if aspect in ("type", "length"):
        return builder.apply(checks.type_name if aspect == "type" else len, argument)
    if aspect in ("rank", "dtype", "maxlen"):
        return builder.apply(getattr, argument, "ndim" if aspect == "rank" else aspect)
    if aspect == "value":
        return argument
    names = sequences.iterated(builder, builder.apply(vars, argument) if aspect == "attributes" else argument)
    return names if aspect == "keys" else tuple(sorted(names))


@rule(checks.guard_distinct)
def _guard_distinct(builder: Builder, *arguments: Value) -> None:
    natively(checks.guard_distinct, *arguments)


@rule(checks.guard_sizes, settles=0)
def _guard_sizes(builder: Builder, /, *tensors: Value, **ranges: tuple[int, int | None]) -> None:
    found: dict[str, Atom] = {}
    for argument, name, axes, *kind in tensors:
        is_int = kind == ["int"] and builder.kind(argument := builder.settled(argument)) is int
        if not is_int:
            _guard_argument(builder, argument := builder.settled(argument), name, type="Tensor", rank=len(axes))
        for position, axis in enumerate(axes):
            size = argument if is_int else builder.size(argument, position)
            tests: list[tuple[Any, Atom]] = [(operator.eq, axis)]
            if not isinstance(axis, int):
                symbol, scale, offset = checks.parts_of(axis)
                if symbol not in found:
                    found[symbol] = builder.calculate(
                        operator.floordiv, builder.calculate(operator.sub, size, offset), scale
                    )
                bounds = zip((operator.eq, operator.ge, operator.le), (found[symbol], *ranges[symbol]))
                scaled = [
                    (test, builder.calculate(operator.mul, each, scale)) for test, each in bounds if each is not None
                ]
                tests = [(test, builder.calculate(operator.add, each, offset)) for test, each in scaled]
            message = f"axis {position} of argument {name} is not what dynamic_shapes declared while tracing"
            for test, other in tests:
                _require(builder, builder.calculate(test, size, other), message)


@rule(checks.guard_shape)
def _guard_shape(builder: Builder, tensor: fx.Node, expected: tuple[int | None, ...], what: str) -> None:
    _guard_argument(builder, tensor, what, type="Tensor", rank=len(expected))
    for axis, wanted in enumerate(expected):
        fits = wanted is None or builder.apply(operator.eq, builder.apply("size", tensor, axis), wanted)
        _require(builder, fits, f"{what} has another shape than while tracing")


@rule(checks.guard_all, settles=0)
def _guard_all(builder: Builder, *guards: tuple[Value, ...]) -> None:
    for name, kwargs, *args in guards:
        builder.apply(checks.GUARDS[name], *args, **builder.items(kwargs))


@rule(print, settles=0)
def _print(builder: Builder, /, *args: Value, **kwargs: Value) -> None:
    builder.program.notes["it leaves out the model's calls of print"] = None
