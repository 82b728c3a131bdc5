"""Calls of code that is not rewritten: each runs while tracing, or becomes a node."""

from __future__ import annotations

import enum
import functools
import operator
import types
from collections.abc import Callable

import numpy as np
from torch import fx

from astfx import structures
from astfx.capture.builder import folding, lifting, node_effects
from astfx.capture.builder.side_effects import c_objects, cached_results
from astfx.capture.interpreter.calls import opaque, recording
from astfx.capture.interpreter.calls.untraced.writes import MUTATORS
from astfx.capture.interpreter.control import forks, generators, iteration, iterators, loops
from astfx.capture.interpreter.expressions import attributes, items
from astfx.capture.state import native, objects
from astfx.capture.state.signals import Retrace
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import Choice, GraphValue
from astfx.randomness import own_draws_undone
from astfx.structures import LITERALS
from astfx.value import Value

_CHANGE_THEIR_FIRST = frozenset(
    "heappush heappop heappushpop heapreplace heapify insort_left insort_right".split()
    + "copyto fill_diagonal place put put_along_axis putmask at".split()
)


def by_arguments(trace: Trace, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """The default for code that is not entered: run it on plain values, and record it on any others."""
    owner = objects.receiver_of(function)
    if owner is not None and _must_record_on(trace, owner, function.__name__):
        return lifting.record(trace, "call_method", function.__name__, (owner, *args), kwargs)
    if all(type(item) in LITERALS for item in args) and not kwargs and not isinstance(owner, np.ndarray):
        result = native.run(function, *args)
        return _record(trace, function, args, kwargs) if c_objects.is_made_by_graph(trace, result) else result
    if not recording.has_varargs(args, kwargs):
        args = tuple([_without_iterator(trace, item) for item in args])
        kwargs = {name: _without_iterator(trace, item) for name, item in kwargs.items()}
    if Choice in map(type, args):
        return _for_each_option(trace, lambda *args: by_arguments(trace, function, *args, **kwargs), args)
    if not trace.depends_on_graph((args, kwargs)):
        if any(type(each) in (types.FunctionType, types.MethodType) for each in structures.walk((args, kwargs))):
            result = _with_callback(trace, function, args, kwargs)
        else:
            result = at_trace_time(trace, function, *args, **kwargs)
        if not c_objects.is_made_by_graph(trace, result):
            return result
    return _record(trace, function, args, kwargs)


def _for_each_option(trace: Trace, call: Callable[..., Value], args: tuple[Value, ...]) -> Value:
    """`call(*args)`, with one arm for each option of the first Choice among the arguments."""
    at = [type(item) for item in args].index(Choice)
    return forks.over_options(trace, args[at], lambda each: call(*args[:at], each, *args[at + 1 :]))


def _must_record_on(trace: Trace, owner: Value, method: str) -> bool:
    """Whether a method of a stateful C object must not run now, whatever its arguments.

    An object from before the trace is spared that for methods that do not sound like changes, such as a tokenizer's.
    """
    if type(owner) in LITERALS or not c_objects.is_stateful(owner) or c_objects.may_change_now(trace, owner):
        return False
    return method in MUTATORS or not trace.provenance.is_outside(owner)


def _record(trace: Trace, function: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> GraphValue:
    """One node for the call. The arrays and containers that it is known to fill move into the graph first."""
    owner = objects.receiver_of(function)
    if isinstance(function, np.ufunc):  # the arguments after its inputs are outputs
        args = (*args[: function.nin], *(_moved_if_array(trace, each) for each in args[function.nin :]))
    elif objects.static_attribute(function, "__name__") == "pack_into":
        args = tuple([_moved_if_array(trace, each) for each in args])
    if (
        objects.static_attribute(function, "__name__", "") in _CHANGE_THEIR_FIRST
        and args
        and structures.is_mutable(args[0])
    ):
        args = (lifting.move(trace, args[0]), *args[1:])
    if isinstance(kwargs.get("out"), np.ndarray):
        kwargs["out"] = lifting.move(trace, kwargs["out"])
    if owner is not None and not isinstance(owner, type):
        receiver = lifting.move(trace, owner) if isinstance(owner, np.ndarray) else owner
        return lifting.record(trace, "call_method", function.__name__, (receiver, *args), kwargs)
    package = objects.package_of(function) or ("numpy" if isinstance(function, np.ufunc) else "")
    if package in ("torch", "numpy", "math", "builtins", "cmath"):
        return recording.function(trace, function, args, kwargs)
    return opaque.call(trace, function, args, kwargs, _why_opaque(function, package))


def _why_opaque(function: Value, package: str) -> str:
    """Empty for a call that hides none of the model's code, such as finding the member of an enum by its value."""
    if objects.is_instance(function, enum.EnumMeta):
        has_fallback = not objects.is_standard(objects.package_of(function._missing_))
        return "its `_missing_` method may run" if has_fallback else ""
    return "" if objects.is_standard(package) else "it is not written in Python"


def _moved_if_array(trace: Trace, value: Value) -> Value:
    return lifting.move(trace, value) if isinstance(value, np.ndarray) else value


def _with_callback(trace: Trace, function: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """The callback runs now and not in the graph, which is sound unless it draws numbers."""
    name = str(objects.static_attribute(function, "__qualname__", type(function).__name__)).removesuffix(".__call__")
    with own_draws_undone() as before:
        try:
            result, has_drawn = at_trace_time(trace, function, *args, **kwargs), before.have_advanced()
        except fx.proxy.TraceError:  # a graph value raises this when it is used while the trace is paused
            trace.unsupported(f"a callback of {name}() uses a value that depends on the inputs")
    if has_drawn:
        trace.unsupported(f"a callback of {name}() draws random numbers")
    return result


def _without_iterator(trace: Trace, value: Value) -> Value:
    value = trace.resolve(value)
    is_traced = isinstance(value, iterators.TracedIterator) or (
        isinstance(value, types.GeneratorType)
        and isinstance(iteration.cursor(trace, value), generators.GeneratorIterator)
    )
    return loops.collect(trace, value) if is_traced else value


def at_trace_time(trace: Trace, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """Run now, and not in the graph. The containers that it is handed are journaled, since it may change them."""
    if Choice in map(type, args):
        return _for_each_option(trace, lambda *args: at_trace_time(trace, function, *args, **kwargs), args)
    for value in (objects.receiver_of(function), *args, *kwargs.values()):
        if structures.is_container(value) or isinstance(value, np.ndarray) and value.dtype != object:
            trace.will_change(value)
    with trace.paused():
        try:
            return native.run(function, *args, **kwargs)
        except Exception as error:
            if any(isinstance(value, GraphValue) for value in args):  # the stand-in may be at fault, not the model
                raise fx.proxy.TraceError(f"{type(error).__name__}: {error}") from error
            raise


def structural(trace: Trace, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """For what only holds its arguments, or passes their items on."""
    return trace.provenance.new(native.run(function, *args, **kwargs))


def getter(trace: Trace, function: Value, owner: Value) -> Value:
    """A call of an `itemgetter` or `attrgetter`."""
    if isinstance(function, operator.itemgetter):
        found = [items.get(trace, owner, key) for key in function.__reduce__()[1]]
    else:
        found = [
            functools.reduce(functools.partial(attributes.get, trace), path.split("."), owner)
            for path in function.__reduce__()[1]
        ]
    return found[0] if len(found) == 1 else tuple(found)


def report(trace: Trace, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """Logging and warnings happen while tracing, unless a graph value is in the message or decides whether they do."""
    is_message = not objects.static_attribute(function, "__name__", "").startswith(("is", "get"))
    if is_message and (trace.open_sites or objects.holds_dynamic((args, kwargs))):
        return None
    return at_trace_time(trace, function, *args, **kwargs)


def memoized(trace: Trace, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """A function under `lru_cache`. What it gives for plain arguments is a constant to the model too."""
    args = tuple([folding.plain_if_rank(trace, item) for item in args])
    kwargs = {name: folding.plain_if_rank(trace, item) for name, item in kwargs.items()}
    if objects.holds_dynamic((args, kwargs)):
        code = objects.static_attribute(function.__wrapped__, "__code__")
        if code in trace.plan.opaque:
            return opaque.call(trace, function, args, kwargs, trace.plan.opaque[code])
        block, start = trace.block, len(trace.block.nodes)
        result = trace.call(function.__wrapped__, *args, **kwargs)
        if code is not None and node_effects.draws_in(trace, block.nodes[start:]):
            trace.plan.opaque[code] = "it draws random numbers, which its cache then keeps"
            trace.signal(Retrace())
        if code is not None:
            cached_results.note(trace, code, result, block.nodes[start:])
        return result
    with own_draws_undone():
        result = at_trace_time(trace, function, *args, **kwargs)
    trace.provenance.add_root(result)
    return result
