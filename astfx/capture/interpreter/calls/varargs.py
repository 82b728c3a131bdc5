"""Calls that have a VarArgs, whose number of items is not known, among their arguments."""

from __future__ import annotations

import inspect
import types

from astfx.capture.interpreter.calls import recording
from astfx.capture.interpreter.expressions import containers, items
from astfx.capture.state import fixes, native, objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import VarArgs
from astfx.runtime.stored import flattened
from astfx.value import Value


def _first(args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """The graph value behind the first VarArgs."""
    return next(item.items for item in (*args, *kwargs.values()) if type(item) is VarArgs)


def record(trace: Trace, function: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """A call whose rule has to see each argument. A builtin can do without its rule; nothing else can."""
    is_native = isinstance(function, (type, types.BuiltinFunctionType))
    if not is_native or objects.package_of(function) not in ("builtins", "torch"):
        trace.unsupported("a call takes an unknown number of arguments", _first(args, kwargs))
    result = recording.function(trace, function, args, kwargs)
    if function in (zip, map):
        trace.values.declare_type(result.node, function)
    return result


def call(trace: Trace, function: types.FunctionType, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """A VarArgs either fills the parameters that are left, or goes into the star."""
    code = function.__code__
    position = next((index for index, item in enumerate(args) if type(item) is VarArgs), None)
    has_star = code.co_flags & inspect.CO_VARARGS
    if position is not None and not has_star and not recording.has_varargs(args[position + 1 :], kwargs):
        positional = code.co_varnames[: code.co_argcount]
        optional = positional[code.co_argcount - len(function.__defaults__ or ()) :]
        wanted = [name for name in positional if name not in kwargs]
        if set(wanted).isdisjoint(optional):
            filled = items.unpack(trace, args[position].items, (None,) * (len(wanted) - len(args) + 1))
            return function(*args[:position], *filled, *args[position + 1 :], **kwargs)
    if position is None or (has_star and position >= code.co_argcount):
        named = {name: item for name, item in kwargs.items() if type(item) is not VarArgs}
        bound = native.run(inspect.signature(function).bind_partial, *args, **named)
        mappings = [item.items for item in kwargs.values() if type(item) is VarArgs]
        if not mappings or (code.co_flags & inspect.CO_VARKEYWORDS and _names_are_bound(bound)):
            return _call_with_stars(trace, function, bound, position is not None, mappings)
    reason = f"{function.__name__}() is called with an unknown number of arguments"
    trace.unsupported(reason, _first(args, kwargs), fixes.example_or(trace.options, "spell the arguments out"))


def _names_are_bound(bound: inspect.BoundArguments) -> bool:
    """Whether no parameter is left that an unknown keyword could fill."""
    return all(
        each.name in bound.arguments or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        for each in bound.signature.parameters.values()
    )


def _call_with_stars(
    trace: Trace, function: types.FunctionType, bound: inspect.BoundArguments, has_varargs: bool, mappings: list[Value]
) -> Value:
    """Python would make a plain tuple and dict for the stars, so they are passed as ordinary parameters."""
    bound.apply_defaults()
    code, values = function.__code__, dict(bound.arguments)
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL and has_varargs:
            values[name] = containers.display(trace, "tuple", list(values[name]))
        elif parameter.kind is parameter.VAR_KEYWORD and mappings:
            values[name] = containers.mapping(trace, tuple((each,) for each in (values[name], *mappings)))
    flat = types.FunctionType(flattened(code), function.__globals__, function.__name__, None, function.__closure__)
    return native.run(flat, *(values[name] for name in code.co_varnames[: len(values)]))
