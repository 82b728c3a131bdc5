"""What the standard library and NumPy do while tracing."""

from __future__ import annotations

import array
import concurrent.futures
import contextvars
import copy
import dataclasses
import functools
import io
import itertools
import operator
import pickle
import random
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from astfx.capture import attributes, forks, hazards, items, lifting, loops, native, objects, recording, settling, walks
from astfx.capture.builtin_rules import RULES, rule
from astfx.capture.concrete import generators_restored
from astfx.capture.journal import ContextVariable
from astfx.capture.limits import Retrace
from astfx.capture.objects import DYNAMIC, LITERALS
from astfx.capture.trace import Trace
from astfx.capture.values import UNBOUND, Choice, GraphValue
from astfx.ir import ops

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_BUFFERS = (io.StringIO, io.BytesIO, bytearray, array.array)  # the journal cannot undo a change to these
_CHANGE_THEIR_FIRST = frozenset(
    "heappush heappop heappushpop heapreplace heapify insort_left insort_right".split()
    + "copyto fill_diagonal place put put_along_axis putmask at".split()
)
SHARED_GENERATORS = {id(random.random.__self__): "random", id(np.random.rand.__self__): "numpy.random"}  # type: ignore[attr-defined]


def by_arguments(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The default for code that is not entered: run it on plain values, and record it on any others."""
    owner = objects.receiver_of(function)
    if all(type(item) in LITERALS for item in args) and not kwargs and not isinstance(owner, np.ndarray):
        return native.run(function, *args)
    if not recording.has_spread(args, kwargs):
        args = tuple([_without_iterator(trace, item) for item in args])
        kwargs = {name: _without_iterator(trace, item) for name, item in kwargs.items()}
    at = next((index for index, item in enumerate(args) if type(item) is Choice), None)
    if at is not None:
        before, after = args[:at], args[at + 1 :]
        return forks.over_options(
            trace, args[at], lambda each: by_arguments(trace, function, *before, each, *after, **kwargs)
        )
    if not objects.holds_dynamic((args, kwargs)):
        if any(isinstance(each, (types.FunctionType, types.MethodType)) for each in (*args, *kwargs.values())):
            return _with_callback(trace, function, args, kwargs)
        return at_trace_time(trace, function, *args, **kwargs)
    if getattr(function, "__name__", "") in _CHANGE_THEIR_FIRST and args and objects.is_mutable(args[0]):
        args = (lifting.move(trace, args[0]), *args[1:])
    if isinstance(kwargs.get("out"), np.ndarray):
        kwargs["out"] = lifting.move(trace, kwargs["out"])
    if owner is not None and not isinstance(owner, type):
        receiver = lifting.move(trace, owner) if isinstance(owner, np.ndarray) else owner
        return lifting.record(trace, "call_method", function.__name__, (receiver, *args), kwargs)
    package = objects.package_of(function) or ("numpy" if isinstance(function, np.ufunc) else "")
    if package in ("torch", "numpy", "math", "builtins", "cmath"):
        return recording.function(trace, function, args, kwargs)
    return recording.unseen(
        trace, function, args, kwargs, "" if objects.is_standard(package) else "it is not written in Python"
    )


def _with_callback(trace: Trace, function: Any, args: Any, kwargs: Any) -> Any:
    """The callback runs now and not in the graph, which is sound unless it draws numbers."""

    def states() -> Any:
        with trace.paused():
            return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()

    before = states()
    with generators_restored():
        result, after = at_trace_time(trace, function, *args, **kwargs), states()
    if after != before:
        trace.limit(f"a callback of {getattr(function, '__name__', 'a library')}() draws random numbers")
    return result


def _without_iterator(trace: Trace, value: Any) -> Any:
    value = trace.resolve(value)
    is_traced = isinstance(value, walks.Walk) or (
        isinstance(value, types.GeneratorType) and isinstance(walks.cursor(trace, value), walks.GeneratorWalk)
    )
    return loops.collect(trace, value) if is_traced else value


def at_trace_time(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run now, and not in the graph. The containers that it is handed are journaled, since it may change them."""
    for value in (getattr(function, "__self__", None), *args, *kwargs.values()):
        if objects.is_container(value) or isinstance(value, np.ndarray) and value.dtype != object:
            trace.will_change(value)
    with trace.paused():
        if any(isinstance(value, GraphValue) for value in args):
            return function(*args, **kwargs)  # an error may then be the stand-in's fault, not the model's
        return native.run(function, *args, **kwargs)


def structural(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For what only holds its arguments, or passes their items on."""
    return trace.ages.new(native.run(function, *args, **kwargs))


def _iterator_tool(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def prepared(value: Any) -> Any:
        value = trace.resolve(value)
        if (
            isinstance(value, nn.Module)
            and hasattr(value, "__iter__")
            or not callable(value)
            or isinstance(value, GraphValue)
        ):
            is_number = type(value) is GraphValue and trace.kinds.of(value.node) is int
            if is_number or type(value) in LITERALS:
                return settling.require(trace, value, f"a count given to {function.__name__}()")
            return (
                walks.walk(trace, value)
                if isinstance(value, (*DYNAMIC, types.GeneratorType))
                or (isinstance(value, Iterator) and trace.ages.is_outside(value))
                or objects.is_record(value)
                and not objects.is_container(value)
                else value
            )
        return trace.stager.callee(value)

    return native.run(
        function,
        *map(prepared, args),
        **{name: value if name in ("fillvalue", "initial") else prepared(value) for name, value in kwargs.items()},
    )


for _name, _tool in vars(itertools).items():
    if isinstance(_tool, (type, types.BuiltinFunctionType)) and not _name.startswith("_"):
        RULES[_tool] = lambda trace, /, *args, _tool=_tool, **kwargs: _iterator_tool(trace, _tool, *args, **kwargs)
RULES[itertools.count] = lambda trace, start=0, step=1: walks.RangeWalk(trace, start, None, step)
for _holder in (
    slice,
    functools.partial,
    operator.itemgetter,
    operator.attrgetter,
    operator.methodcaller,
    types.SimpleNamespace,
    types.MethodType,
    object,
):
    RULES[_holder] = lambda trace, /, *args, _holder=_holder, **kwargs: structural(trace, _holder, *args, **kwargs)


@rule(itertools.repeat)
def _repeat(trace: Trace, value: Any, times: Any = None) -> Any:
    return walks.ZipWalk(trace, [walks.RangeWalk(trace, 0, settling.decide(trace, times), 1)], Constant(value))


class Constant(objects.Internal):
    def __init__(self, value: Any) -> None:
        self._value = value

    def holds(self) -> Any:
        return (self._value,)

    def __call__(self, *_: Any) -> Any:
        return self._value


@rule(itertools.chain)
def _chain(trace: Trace, *iterables: Any) -> Any:
    if not any(isinstance(trace.resolve(each), DYNAMIC) for each in iterables):
        return _iterator_tool(trace, itertools.chain, *iterables)
    return walks.walk(
        trace, trace.stager.display("list", [item for each in iterables for item in items.star(trace, each)])
    )


def getter(trace: Trace, function: Any, owner: Any) -> Any:
    """A call of an `itemgetter` or `attrgetter`."""
    if isinstance(function, operator.itemgetter):
        found = [items.get(trace, owner, key) for key in function.__reduce__()[1]]
    else:
        found = [
            functools.reduce(functools.partial(attributes.get, trace), path.split("."), owner)
            for path in function.__reduce__()[1]
        ]
    return found[0] if len(found) == 1 else tuple(found)


@rule(copy.copy, distribute=True)
def _copy(trace: Trace, value: Any) -> Any:
    if isinstance(value, DYNAMIC):
        return lifting.call(trace, copy.copy, value)
    custom = objects.class_attribute(type(value), "__copy__")
    if type(custom) is types.FunctionType:
        return trace.call(custom, value)
    if objects.is_record(value) and objects.holds_dynamic(value):
        return trace.ages.new(ops.rebuild(type(value), objects.contents(value), objects.attributes(value)))
    twin = at_trace_time(trace, copy.copy, value)
    return twin if twin is value else trace.ages.new(twin)


@rule(copy.deepcopy)
def _deepcopy(trace: Trace, value: Any, memo: dict[int, Any] | None = None) -> Any:
    value, memo = trace.resolve(value), {} if memo is None else memo
    key = id(value.node if type(value) is GraphValue else value)
    if key not in memo:
        if isinstance(value, (*DYNAMIC, nn.Module)):
            memo[key] = lifting.call(trace, copy.deepcopy, value)
        elif not objects.holds_dynamic(value):
            twin = at_trace_time(trace, copy.deepcopy, value)
            memo[key] = twin if twin is value else trace.ages.new(twin)
        elif isinstance(value, tuple):
            return objects.like(value, [_deepcopy(trace, item, memo) for item in value])
        else:
            contents = objects.contents(value)
            state = {name: _deepcopy(trace, item, memo) for name, item in objects.attributes(value).items()}
            memo[key] = trace.ages.new(
                ops.rebuild(type(value), contents and [_deepcopy(trace, item, memo) for item in contents], state)
            )
    return memo[key]


@rule(dataclasses.fields, distribute=True)
def _fields(trace: Trace, value: Any) -> Any:
    cls = settling.require(trace, trace.call(type, value), "a dataclass") if type(value) is GraphValue else value
    return native.run(dataclasses.fields, cls)


@rule(dataclasses.is_dataclass, distribute=True)
def _is_dataclass(trace: Trace, value: Any) -> Any:
    if type(value) is not GraphValue:
        return dataclasses.is_dataclass(value)
    cls = settling.type_of(trace, value)
    return lifting.spare(trace, dataclasses.is_dataclass, value) if cls is None else dataclasses.is_dataclass(cls)


def report(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Logging and warnings happen while tracing, unless a graph value is in the message or decides whether they do."""
    is_message = not getattr(function, "__name__", "").startswith(("is", "get"))
    if is_message and (trace.open_sites or objects.holds_dynamic((args, kwargs))):
        return None
    return at_trace_time(trace, function, *args, **kwargs)


RULES[warnings.warn] = lambda trace, /, *args, **kwargs: report(trace, warnings.warn, *args, **kwargs)


def memoized(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function under `lru_cache`. What it gives for plain arguments is a constant to the model too."""
    args = tuple([settling.plain_if_rank(trace, item) for item in args])
    kwargs = {name: settling.plain_if_rank(trace, item) for name, item in kwargs.items()}
    if objects.holds_dynamic((args, kwargs)):
        code = getattr(function.__wrapped__, "__code__", None)
        if code in trace.plan.opaque:
            return recording.unseen(trace, function, args, kwargs, trace.plan.opaque[code])
        block, start = trace.block, len(trace.block.nodes)
        result = trace.call(function.__wrapped__, *args, **kwargs)
        if code is not None and hazards.draws_in(trace, block.nodes[start:]):
            trace.plan.opaque[code] = "it draws random numbers, which its cache then keeps"
            trace.signal(Retrace())
        return result
    result = at_trace_time(trace, function, *args, **kwargs)
    trace.ages.add_root(result)
    return result


def draw(trace: Trace, generator: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A method of a random generator."""
    population = trace.resolve(args[0]) if args else None
    if (
        name in ("choice", "sample", "shuffle")
        and isinstance(population, (list, tuple, nn.Module))
        and isinstance(generator, random.Random)
    ):
        return _draw_positions(trace, generator, name, population, args[1:], kwargs)
    if name == "shuffle":
        args = (lifting.move(trace, population), *args[1:])
    if id(generator) in SHARED_GENERATORS:
        return recording.function(trace, ops.draw, (SHARED_GENERATORS[id(generator)], name, *args), kwargs)
    return lifting.record(trace, "call_method", name, (trace.constant(generator), *args), kwargs)


def _draw_positions(trace: Trace, generator: Any, name: str, population: Any, args: Any, kwargs: Any) -> Any:
    """Drawing positions takes the same numbers as drawing items, and leaves the items plain objects."""
    options = tuple(population)
    if name == "choice":
        return items.get(trace, options, draw(trace, generator, name, range(len(options))))
    positions = lifting.spare(trace, list, range(len(options)))
    drawn = draw(trace, generator, name, positions, *args, **kwargs)
    count = (
        len(options)
        if name == "shuffle"
        else settling.require(trace, (*args, *kwargs.values())[0], "the size of a sample")
    )
    picked = [
        items.get(
            trace, options, lifting.spare(trace, operator.getitem, positions if name == "shuffle" else drawn, index)
        )
        for index in range(count)
    ]
    return items.assign(trace, population, slice(None), picked) if name == "shuffle" else picked


def is_output(owner: Any, name: str) -> bool:
    return name in ("write", "writelines", "flush") and isinstance(owner, io.IOBase)


def output(trace: Trace, stream: Any, name: str, /, *args: Any) -> Any:
    """A write to a stream, which is an effect as `print` is."""
    standard = [each for each in ("stdout", "stderr") if stream is getattr(sys, each)]
    receiver = trace.compute(ops.imported, "sys", standard[0]) if standard else trace.constant(stream)
    return lifting.record(trace, "call_method", name, (receiver, *args))


@rule(open)
def _open(trace: Trace, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    if type(mode) is not str or set(mode) & set("wax+"):
        trace.limit("the model writes to a file that it opens")
    return by_arguments(trace, open, file, mode, *args, **kwargs)


@rule(threading.Thread.start, concurrent.futures.ThreadPoolExecutor.submit)
def _in_another_thread(trace: Trace, /, *args: Any, **kwargs: Any) -> None:
    trace.limit("the model runs code in another thread")


def _fresh_each_call(function: Callable[..., Any]) -> None:
    RULES[function] = lambda trace, /, *args, **kwargs: recording.function(trace, function, args, kwargs)


for _source in (*GENERATORS, np.random.default_rng, random.SystemRandom, *_BUFFERS):
    _fresh_each_call(_source)


class _Token(objects.Internal):
    def __init__(self, before: Any) -> None:
        self.old_value = before

    def holds(self) -> Any:
        return (self.old_value,)


def context_variable(trace: Trace, variable: contextvars.ContextVar[Any], name: str, *args: Any) -> Any:
    slot = ContextVariable(variable, trace.context_values)
    before = slot.read()
    if name == "get" and before is UNBOUND:
        before = native.run(variable.get, *args)
        trace.ages.add_root(before)
    if name == "get":
        return before
    trace.journal.store(slot, args[0] if name == "set" else args[0].old_value)
    return _Token(before) if name == "set" else None
