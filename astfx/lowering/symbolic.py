"""What Python's operations mean under torch.export, where numbers are symbols and tensors have no values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import Target

from astfx.errors import GuardError
from astfx.ir import checks, ops
from astfx.lowering.refusing import Inexpressible
from astfx.torch_private import operators
from astfx.value import Value

Integer: TypeAlias = int | torch.SymInt
"""An int, or the symbol that export has in its place when it depends on the input."""

SYMBOLS = (torch.SymBool, torch.SymInt, torch.SymFloat)
DYNAMIC = (Tensor, *SYMBOLS)
_KINDS = {torch.bool: (bool, torch.SymBool), torch.int64: (int, torch.SymInt), torch.float64: (float, torch.SymFloat)}


class Range(NamedTuple):
    """A `range` whose bounds are symbols."""

    start: Integer
    stop: Integer
    step: int

    def length(self) -> Integer:
        distance = self.stop - self.start if self.step > 0 else self.start - self.stop
        stride = abs(self.step)
        return torch.sym_max(0, (distance + stride - 1) // stride)


def number_dtype(value: object) -> torch.dtype | None:
    """The dtype that holds a Python number or a symbol without loss; None for any other value."""
    return next((dtype for dtype, kinds in _KINDS.items() if isinstance(value, kinds)), None)


def as_tensor(number: Value, dtype: torch.dtype | None = None) -> Tensor:
    return torch.scalar_tensor(number, dtype=dtype or number_dtype(number))


def flag(test: object) -> Tensor:
    """The truth of a value, as a tensor."""
    if not isinstance(test, Tensor):
        return as_tensor(truth(test))
    test = test if test.dtype == torch.bool else test != 0
    return test.reshape(()) if test.dim() else test


def truth(value: object) -> Value:
    """The truth of a value, as a bool or a symbol."""
    if isinstance(value, Tensor):
        return flag(value).item()
    if isinstance(value, SYMBOLS):
        return value if isinstance(value, torch.SymBool) else value != 0
    return bool(value)


def _number(value: Value) -> Value:
    return value.item() if isinstance(value, Tensor) else value


def _int(value: Value, *base: Value) -> Value:
    if isinstance(value, torch.SymBool):
        return torch.sym_ite(value, 1, 0)
    if isinstance(value, Tensor):
        return value.long().item()
    return torch.sym_int(value) if isinstance(value, SYMBOLS) else int(value, *base)


def _float(value: Value) -> Value:
    if isinstance(value, Tensor):
        return value.double().item()
    return torch.sym_float(value) if isinstance(value, SYMBOLS) else float(value)


def _len(value: Value) -> Integer:
    if isinstance(value, Range):
        return value.length()
    return value.shape[0] if isinstance(value, Tensor) else len(value)


def _range(*bounds: Value) -> Value:
    if not any(isinstance(bound, DYNAMIC) for bound in bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if isinstance(step, DYNAMIC):
        raise Inexpressible("a range whose step depends on the input")
    return Range(_number(start), _number(stop), step)


def _getitem(container: Value, key: Value) -> Value:
    if isinstance(container, range) and isinstance(key, DYNAMIC):
        container = Range(container.start, container.stop, container.step)
    if isinstance(container, Range):
        if isinstance(key, slice):
            raise Inexpressible("a slice of a range that depends on the input")
        return container.start + container.step * (key + container.length() if type(key) is int and key < 0 else key)
    return container[key]


def _setitem(container: Value, key: Value, value: Value) -> None:
    """Export reads `x[symbol]`, but cannot assign to it."""
    parts = key if isinstance(key, tuple) else (key,)
    is_view = isinstance(container, Tensor) and not any(isinstance(part, (Tensor, list)) for part in parts)
    if is_view and any(isinstance(part, torch.SymInt) for part in parts):
        (container[key].copy_ if isinstance(value, Tensor) else container[key].fill_)(value)
    else:
        container[key] = value


def _pow(base: Value, exponent: Value) -> Value:
    """torch.onnx takes a tensor or a constant for the exponent, but no symbol."""
    as_operand = isinstance(base, Tensor) and base.is_floating_point() and isinstance(exponent, torch.SymInt)
    return base ** (as_tensor(exponent, base.dtype) if as_operand else exponent)


def _extreme(symbolic: Callable[..., Any], plain: Callable[..., Any], *values: Value, **options: Value) -> Value:
    numbers = len(values) > 1 and not options and all(number_dtype(value) is not None for value in values)
    return functools.reduce(symbolic, values) if numbers else plain(*values, **options)


def _isinstance(value: object, classes: type | tuple[type, ...]) -> bool:
    dtype = number_dtype(value) if isinstance(value, SYMBOLS) else None
    return isinstance(value if dtype is None else _KINDS[dtype][0](), classes)


def _type_name(value: object) -> str:
    dtype = number_dtype(value) if isinstance(value, SYMBOLS) else None
    return checks.type_name(value) if dtype is None else _KINDS[dtype][0].__name__


def require(holds: object, message: str) -> None:
    """A check that stays in the exported program."""
    operators.assert_async(flag(holds), message)


def _check(negated: bool, holds: object, error: str | type[BaseException], *steps: checks.Deferred) -> None:
    if not isinstance(holds, DYNAMIC):
        return (checks.check_not if negated else checks.check)(holds, error, *steps)
    require(~flag(holds) if negated else holds, message_of(error, steps))


def message_of(error: str | type[BaseException], steps: tuple[checks.Deferred, ...]) -> str:
    """The fixed part of a check's message, from the arguments of `checks.fail`."""
    texts = [step[1] if type(step) is tuple else step for step in steps[:1]]
    return ": ".join([getattr(error, "__name__", error), *(text for text in texts if isinstance(text, str))])


def _guard(value: Value, expected: Value, what: str) -> None:
    if isinstance(value, tuple) and isinstance(expected, tuple) and len(value) == len(expected):
        for found, wanted in zip(value, expected):
            _guard(found, wanted, what)
    elif isinstance(value, DYNAMIC) and expected is not None:
        holds = value == expected
        require(holds.all() if isinstance(holds, Tensor) else holds, f"{what} is not what it was while tracing")
    else:
        checks.guard(value, expected, what)


def _guard_argument(argument: object, name: str, /, **expected: Value) -> None:
    if isinstance(argument, SYMBOLS):
        checks.guard(_type_name(argument), expected.get("type", _type_name(argument)), f"the type of argument {name}")
        if "value" in expected:
            _guard(argument, expected["value"], f"argument {name}")
    else:
        checks.guard_argument(argument, name, **expected)


def _guard_size(holds: Value, message: str) -> None:
    """Comparing a symbol in Python would narrow the sizes that the user has asked export for."""
    if holds is False:
        raise GuardError(message)
    if not statically_known_true(holds):
        require(holds, message)


def _guard_sizes(*arguments: tuple[Value, ...], **ranges: tuple[int, int | None]) -> None:
    found: dict[str, Integer] = {}
    for argument, name, axes, *is_int in arguments:
        _guard_argument(argument, name, **({"type": "int"} if is_int else {"type": "Tensor", "rank": len(axes)}))
        for position, (size, axis) in enumerate(zip((argument,) if is_int else argument.shape, axes)):
            message = f"axis {position} of argument {name} is not what dynamic_shapes declared while tracing"
            if isinstance(axis, int):
                _guard_size(size == axis, message)
                continue
            symbol, scale, offset = checks.parts_of(axis)
            value, (low, high) = found.setdefault(symbol, (size - offset) // scale), ranges[symbol]
            for holds in (size == value * scale + offset, value >= low, high is None or value <= high):
                _guard_size(holds, message)


def _guard_shape(tensor: Value, expected: tuple[Integer | None, ...], what: str) -> None:
    checks.guard_shape(tensor, (None,) * len(expected), what)
    for size, wanted in zip(tensor.shape, expected):
        _guard_size(wanted is None or size == wanted, f"{what} has another shape than while tracing")


def _guard_all(*guards: tuple[Value, ...]) -> None:
    for name, kwargs, *args in guards:
        REPLACEMENTS.get(checks.GUARDS[name], checks.GUARDS[name])(*args, **kwargs)


def _check_index(index: Value, length: int) -> Value:
    if not isinstance(index, DYNAMIC):
        return checks.check_index(index, length)
    position = index.reshape(()).long() if isinstance(index, Tensor) else as_tensor(index).long()
    require((position >= -length) & (position < length), "IndexError: index out of range")
    return (position % length).item()


def _write_state(owner: object, name: str, value: object) -> None:
    if not isinstance(owner, torch.nn.Module) or name not in dict(owner.named_buffers(recurse=False)):
        raise Inexpressible(f"a write to {name!r}, which is no buffer")
    ops.write_state(owner, name, value)


def _refuse(construct: str) -> Callable[..., Any]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise Inexpressible(construct)

    return refuse


def describe(value: object) -> str:
    """How a message names the kind of a value."""
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    if isinstance(value, (tuple, list, dict)):
        return f"a {_type_name(value)} of length {len(value)}"
    return "None" if value is None else f"of type {_type_name(value)}"


REPLACEMENTS: dict[Target, Callable[..., Any]] = {
    bool: truth,
    operator.truth: truth,
    operator.not_: lambda value: (~flag(value)).item() if isinstance(value, DYNAMIC) else not value,
    int: _int,
    operator.index: lambda value: _number(value) if isinstance(value, DYNAMIC) else operator.index(value),
    float: _float,
    len: _len,
    range: _range,
    operator.getitem: _getitem,
    min: functools.partial(_extreme, torch.sym_min, min),
    max: functools.partial(_extreme, torch.sym_max, max),
    isinstance: _isinstance,
    operator.setitem: _setitem,
    operator.pow: _pow,
    ops.sequence: lambda value: value if isinstance(value, Range) else ops.sequence(value),
    ops.write_state: _write_state,
    ops.draw: _refuse("a draw from Python's or NumPy's generator, which it would freeze"),
    checks.type_name: _type_name,
    checks.check: functools.partial(_check, False),
    checks.check_not: functools.partial(_check, True),
    checks.guard: _guard,
    checks.guard_argument: _guard_argument,
    checks.guard_sizes: _guard_sizes,
    checks.guard_shape: _guard_shape,
    checks.guard_all: _guard_all,
    checks.check_index: _check_index,
}
"""What runs in place of a node's target. The original would ask a symbol for its value, or freeze an effect."""
