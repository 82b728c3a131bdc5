"""A wrapper that stock torch.fx can take as the root of a trace."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from types import FunctionType
from typing import Any

from torch import fx

from astfx.runtime.stored import flattened
from astfx.value import Value

Call = Callable[[tuple[Value, ...], dict[str, Value]], Value]

_STARS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def stand_in(function: FunctionType, call: Call, for_stock_tracers: Callable[..., Value]) -> Callable[..., Any]:
    """A function that looks like `function` and hands its arguments to `call`.

    If a root has stars or keyword-only parameters, stock fx changes the code of its outermost wrapper to take one
    value for each parameter, which only works on a wrapper with those very parameters.
    """
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    if all(each.kind <= Parameter.POSITIONAL_OR_KEYWORD for each in parameters):
        return functools.wraps(function)(lambda *args, **kwargs: call(args, kwargs))
    names = [each.name for each in parameters]
    stars = [position for position, each in enumerate(parameters) if each.kind in _STARS]

    def dispatch(*values: Value) -> Value:
        if not any(isinstance(values[position], fx.Proxy) for position in stars):
            return call(*_as_call(parameters, values))
        code = flattened(for_stock_tracers.__code__)
        flat = FunctionType(code, for_stock_tracers.__globals__, closure=for_stock_tracers.__closure__)
        return flat(**dict(zip(names, values)))

    bare = inspect.Signature([each.replace(annotation=each.empty, default=each.empty) for each in parameters])
    source = f"lambda {str(bare)[1:-1]}: __astfx_dispatch__({', '.join(names)})"
    wrapper = eval(compile(source, "<astfx.trace>", "eval"), {"__name__": __name__, "__astfx_dispatch__": dispatch})
    wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return functools.wraps(function)(wrapper)


def _as_call(parameters: Sequence[Parameter], values: Sequence[Value]) -> tuple[tuple[Value, ...], dict[str, Value]]:
    """The arguments that give each parameter its value. Defaults are left out, so that they stay constants."""
    pairs = list(zip(parameters, values))
    extra = next((value for each, value in pairs if each.kind is Parameter.VAR_POSITIONAL), ())
    args: list[Value] = []
    kwargs: dict[str, Value] = {}
    for each, value in pairs:
        if each.kind is Parameter.VAR_KEYWORD:
            kwargs.update(value)
        elif each.kind is Parameter.POSITIONAL_ONLY:
            args.append(value)
        elif each.kind is Parameter.POSITIONAL_OR_KEYWORD and (extra or each.default is each.empty):
            args.append(value)
        elif each.kind is not Parameter.VAR_POSITIONAL and value is not each.default:
            kwargs[each.name] = value
    return (*args, *extra), kwargs
