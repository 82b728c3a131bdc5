"""Python's own meaning of the runtime's less obvious operations. A tracer may reuse these for plain values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator

from astfx.runtime.protocol import Thunk
from astfx.value import Value

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and_ or_ xor".split()
_COMPARISONS = "lt le eq ne gt ge is_ is_not".split()

BINARY: dict[str, Callable[[Value, Value], Value]] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC + _COMPARISONS},
    **{name: getattr(operator, name) for name in ("i" + name.rstrip("_") for name in _ARITHMETIC)},
    "in": lambda item, container: item in container,
    "not in": lambda item, container: item not in container,
}
UNARY: dict[str, Callable[[Value], Value]] = {
    name: getattr(operator, name) for name in ("neg", "pos", "invert", "not_")
}
CONVERSIONS: dict[str, Callable[[Value], Value]] = {"": lambda value: value, "r": repr, "s": str, "a": ascii}
CONTAINERS: dict[str, Callable[[Value], Value]] = {"list": list, "tuple": tuple, "set": set, "dict": dict}


def bind(variable: Thunk, value: Value) -> Value:
    """Assign to the one cell or global that the lambda `variable` reads."""
    if variable.__closure__:
        variable.__closure__[0].cell_contents = value
    else:
        variable.__globals__[variable.__code__.co_names[0]] = value
    return value


def comprehension(kind: str, items: Generator[Value, None, None]) -> Value:
    """Collect `items`, letting a StopIteration out as a comprehension does and a generator does not."""
    try:
        return CONTAINERS[kind](items)
    except RuntimeError as error:
        stop = error.__cause__
        traceback = stop.__traceback__ if isinstance(stop, StopIteration) else None
        if stop is None or traceback is None or traceback.tb_frame.f_code is not getattr(items, "gi_code", None):
            raise
    raise stop


def mapping(*entries: tuple[Value, ...]) -> dict[Value, Value]:
    result: dict[Value, Value] = {}
    for entry in entries:
        if len(entry) == 1:
            result.update({**entry[0]})  # update() alone would accept a list of pairs
        else:
            result[entry[0]] = entry[1]
    return result
