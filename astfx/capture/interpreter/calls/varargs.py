"""Calls that have a VarArgs among their arguments: an unknown number of items, or a keyword that may be absent.

    def step(x, mask=None, **more): ...
    step(**inputs)      # `inputs` has "mask" and "bias" on some paths only

Each optional key travels as a VarArgs of its own. `step` is entered once: `mask` gets the value or the default by a
branch, and `more` is a dict in which "bias" is optional. Any callee that is not entered is called in both arms of a
branch, with the keyword and without.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import types

from astfx.capture.builder.side_effects import attribute_state
from astfx.capture.interpreter.calls import recording
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.expressions import containers, items, optional_keys
from astfx.capture.state import fixes, native, objects
from astfx.capture.state.entries import Entries
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue, MaybeUnbound, VarArgs
from astfx.runtime.stored import flattened
from astfx.value import Value

_SOURCES = itertools.count()
_MOST_FORKED_KEYWORDS = 4  # each doubles the copies of the call


def keywords(trace: Trace, mapping: Value) -> dict[str, Value]:
    """What to put after a `**` in place of the mapping."""
    mapping = attribute_state.up_to_date(trace, trace.resolve(mapping, keeps_optional_keys=True))
    if type(mapping) is not dict:
        mapping = trace.resolve(containers.mapping(trace, ((mapping,),)), keeps_optional_keys=True)
    if isinstance(mapping, GraphValue):
        return {f"**{id(mapping)}": VarArgs(mapping)}
    if (entries := trace.entries(mapping)) is None:
        return mapping
    found, source = dict[str, Value](), next(_SOURCES)
    for key, stored in optional_keys.in_order(trace, entries):
        if type(stored) is MaybeUnbound:
            key, stored = f"**{source}.{len(found)}", VarArgs(Entries([(key, stored)]))
        found[key] = stored
    return found


def _optional(item: Value) -> tuple[str, MaybeUnbound] | None:
    """The name and the value of an optional keyword; None for any other argument."""
    return item.items[0] if type(item) is VarArgs and type(item.items) is Entries else None


def has_optional(kwargs: dict[str, Value]) -> bool:
    return any(map(_optional, kwargs.values()))


def as_mapping(trace: Trace, kwargs: dict[str, Value]) -> Value:
    """The keyword arguments as the dict that the model would see."""
    entries = [(item.items,) if type(item) is VarArgs else (name, item) for name, item in kwargs.items()]
    return containers.mapping(trace, tuple(entries))


def fork_on_keyword(trace: Trace, function: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """The call with the first optional keyword in one arm, and without it in the other."""
    call = functools.partial(trace.stager.starred(function), *args)
    optional = {marker: found for marker, item in kwargs.items() if (found := _optional(item))}
    if len({stored.is_bound.node for _, stored in optional.values()}) > _MOST_FORKED_KEYWORDS:
        return call(**keywords(trace, trace.resolve(as_mapping(trace, kwargs))))
    marker, (name, stored) = next(iter(optional.items()))

    def with_it() -> Value:
        if name in kwargs:
            is_named = hasattr(function, "__qualname__")
            callee = f"{function.__module__}.{function.__qualname__}()" if is_named else str(function)
            native.throw(TypeError(f"{callee} got multiple values for keyword argument {name!r}"))
        return call(**dict((name, stored.value) if key == marker else (key, item) for key, item in kwargs.items()))

    rest = {key: item for key, item in kwargs.items() if key != marker}
    return forks.branch(trace, stored.is_bound, with_it, lambda: call(**rest))


def takes_optional(function: types.FunctionType, args: tuple[Value, ...], kwargs: dict[str, Value]) -> bool:
    """Whether the arguments fit the function's parameters whichever of the optional keywords are there."""
    if any(type(item) is VarArgs and not _optional(item) for item in (*args, *kwargs.values())):
        return False
    code, defaults = function.__code__, _defaults(function, len(args))
    named, sources = _named(code), dict[str, str]()
    for marker, item in kwargs.items():
        if (found := _optional(item)) is not None:
            name, source = found[0], marker.partition(".")[0]
            if name in kwargs or sources.setdefault(name, source) != source:  # only one dict's are sure not to clash
                return False
            if not (name in defaults if name in named else code.co_flags & inspect.CO_VARKEYWORDS):
                return False
    return True


def _named(code: types.CodeType) -> tuple[str, ...]:
    """The parameters that a keyword can fill."""
    return code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]


def _defaults(function: types.FunctionType, filled: int) -> dict[str, Value]:
    """Those of the parameters that are left after so many positional arguments."""
    left = function.__code__.co_varnames[filled : function.__code__.co_argcount]
    return dict(zip(reversed(left), reversed(function.__defaults__ or ())), **function.__kwdefaults__ or {})


def call_with_optional(
    trace: Trace, function: types.FunctionType, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> Value:
    """Enter a function for which `takes_optional` holds."""
    named, defaults = _named(function.__code__), _defaults(function, len(args))
    given, others = dict[str, Value](), dict[str, Value]()
    for key, item in kwargs.items():
        name, stored = _optional(item) or (key, item)
        if name not in named:
            others[key] = item
        else:
            given[name] = optional_keys.or_else(trace, stored, lambda name=name: given.get(name, defaults.get(name)))  # type: ignore[misc]
    if not has_optional(others):
        return native.run(function, *args, **given, **others)
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **given)
    except TypeError:  # the optional keywords cannot mend the call, so let Python word its error
        return native.run(function, *args, **given)
    return _call_with_stars(trace, function, bound, False, [as_mapping(trace, others)])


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
            values[name] = recording.joined_keywords(trace, [values[name], *mappings])
    flat = types.FunctionType(flattened(code), function.__globals__, function.__name__, None, function.__closure__)
    return native.run(flat, *(values[name] for name in code.co_varnames[: len(values)]))
