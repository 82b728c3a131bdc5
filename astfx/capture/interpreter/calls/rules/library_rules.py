"""What the standard library and NumPy do while tracing."""

from __future__ import annotations

import array
import concurrent.futures
import copy
import dataclasses
import functools
import io
import itertools
import operator
import queue
import random
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import nn

from astfx import structures
from astfx.capture.builder import folding, lifting, queries
from astfx.capture.builder.side_effects import attribute_state
from astfx.capture.interpreter.calls import recording
from astfx.capture.interpreter.calls.native_calls import at_trace_time, by_arguments, report, structural
from astfx.capture.interpreter.calls.rules.registry import RULES, rule
from astfx.capture.interpreter.calls.stateful import GENERATORS
from astfx.capture.interpreter.control import iteration, iterators, zipping
from astfx.capture.interpreter.expressions import attributes, items
from astfx.capture.state import native, objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue, MaybeUnbound
from astfx.ir import ops
from astfx.structures import DYNAMIC, LITERALS

_BUFFERS = (io.StringIO, io.BytesIO, bytearray, array.array)  # the journal cannot undo a change to these
_QUEUES = (queue.Queue, queue.LifoQueue, queue.PriorityQueue, queue.SimpleQueue)


def _needs_tracing(trace: Trace, iterable: Any) -> bool:
    """Whether iterating over it natively would bypass the tracer."""
    if isinstance(iterable, (*DYNAMIC, types.GeneratorType)):
        return True
    if isinstance(iterable, Iterator) and trace.provenance.is_outside(iterable):
        return True
    return structures.is_record(iterable) and not structures.is_container(iterable)


def _iterator_tool(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def prepared(value: Any) -> Any:
        value = trace.resolve(value)
        is_iterable_module = isinstance(value, nn.Module) and hasattr(value, "__iter__")
        if callable(value) and not is_iterable_module and not isinstance(value, GraphValue):
            return trace.stager.callee(value)
        if type(value) in LITERALS or (type(value) is GraphValue and trace.values.peek_type(value.node) is int):
            return folding.require(trace, value, f"a count given to {function.__name__}()")
        return iteration.iterate(trace, value) if _needs_tracing(trace, value) else value

    return native.run(
        function,
        *map(prepared, args),
        **{name: value if name in ("fillvalue", "initial") else prepared(value) for name, value in kwargs.items()},
    )


for _name, _tool in vars(itertools).items():
    if isinstance(_tool, (type, types.BuiltinFunctionType)) and not _name.startswith("_"):
        RULES[_tool] = lambda trace, /, *args, _tool=_tool, **kwargs: _iterator_tool(trace, _tool, *args, **kwargs)
RULES[itertools.count] = lambda trace, start=0, step=1: iterators.RangeIterator(trace, start, None, step)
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
    return zipping.ZipIterator(
        trace, [iterators.RangeIterator(trace, 0, folding.decide(trace, times), 1)], _Constant(value)
    )


class _Constant(structures.Internal):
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
    return iteration.iterate(
        trace, trace.stager.display("list", [item for each in iterables for item in items.star(trace, each)])
    )


def _finite_tool(function: Any) -> None:
    @rule(function)
    def apply(trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
        """Over data of unknown length, the graph runs the tool itself."""
        given = [trace.resolve(each) for each in args]
        is_open = any(type(each) is GraphValue and queries.length_of(trace, each) is None for each in given)
        if not is_open or not objects.is_data((given, kwargs)):
            return _iterator_tool(trace, function, *args, **kwargs)
        return iteration.iterate(
            trace, lifting.removable_call(trace, list, lifting.call(trace, function, *given, **kwargs))
        )


for _name in "product pairwise combinations combinations_with_replacement permutations accumulate zip_longest".split():
    _finite_tool(getattr(itertools, _name))


@rule(copy.copy, distribute=True, takes_optional_keys=True)
def _copy(trace: Trace, value: Any) -> Any:
    if type(value) is dict and trace.entries(value) is not None:
        return trace.stager.method(value, "copy")()
    value = trace.resolve(value)
    if isinstance(value, DYNAMIC):
        return lifting.call(trace, copy.copy, value)
    attributes.note_copied(trace, value, deeply=False)
    if custom := objects.python_method(value, "__copy__"):
        return trace.call(custom, value)
    if trace.has_state(value):
        attribute_state.forget_all(trace)  # the copy leads to the same containers
        return lifting.call(trace, copy.copy, value)
    if structures.is_record(value) and trace.depends_on_graph(value):
        return trace.provenance.new(objects.remade(value, structures.contents(value), structures.attributes(value)))
    twin = at_trace_time(trace, copy.copy, value)
    return twin if twin is value else trace.provenance.new(twin)


_GRAPH_MEMO = -1
"""The key, which is no object's id, under which a memo of `deepcopy` holds its counterpart in the graph."""


def _may_lack_attributes(value: Any) -> bool:
    return MaybeUnbound in map(type, structures.attributes(value).values())


@rule(copy.deepcopy)
def _deepcopy(trace: Trace, value: Any, memo: dict[int, Any] | None = None) -> Any:
    value, memo = trace.resolve(value), {} if memo is None else memo
    key = id(value.node if type(value) is GraphValue else value)
    if not memo and not isinstance(value, nn.Module):
        # Each tensor is copied by a node of its own. Only with one memo do views of one tensor stay such.
        copied = [each for each in structures.walk(value) if issubclass(type(each), DYNAMIC)]
        if len(copied) > 1:
            memo[_GRAPH_MEMO] = lifting.call(trace, dict)
    if key not in memo:
        attributes.note_copied(trace, value, deeply=True)
        if isinstance(value, (*DYNAMIC, nn.Module)) or trace.has_state(value) or _may_lack_attributes(value):
            shared = [memo[_GRAPH_MEMO]] if _GRAPH_MEMO in memo else []
            memo[key] = lifting.call(trace, copy.deepcopy, value, *shared)
        elif not trace.depends_on_graph(value) and not objects.holds_dynamic(value, kinds=nn.Module):
            twin = at_trace_time(trace, copy.deepcopy, value)
            memo[key] = twin if twin is value else trace.provenance.new(twin)
        elif custom := objects.python_method(value, "__deepcopy__"):
            memo[key] = trace.call(custom, value, memo)
        elif isinstance(value, tuple):
            return structures.like(value, [_deepcopy(trace, item, memo) for item in value])
        else:
            contents = structures.contents(value)
            state = {name: _deepcopy(trace, item, memo) for name, item in structures.attributes(value).items()}
            memo[key] = trace.provenance.new(
                objects.remade(value, contents and [_deepcopy(trace, item, memo) for item in contents], state)
            )
    return memo[key]


@rule(dataclasses.fields, distribute=True, takes_optional_keys=True)
def _fields(trace: Trace, value: Any) -> Any:
    cls = folding.require(trace, trace.call(type, value), "a dataclass") if type(value) is GraphValue else value
    return native.run(dataclasses.fields, cls)


@rule(dataclasses.is_dataclass, distribute=True, takes_optional_keys=True)
def _is_dataclass(trace: Trace, value: Any) -> Any:
    if type(value) is not GraphValue:
        return dataclasses.is_dataclass(value)
    cls = queries.type_of(trace, value)
    return (
        lifting.removable_call(trace, dataclasses.is_dataclass, value) if cls is None else dataclasses.is_dataclass(cls)
    )


RULES[warnings.warn] = lambda trace, /, *args, **kwargs: report(trace, warnings.warn, *args, **kwargs)


@rule(open)
def _open(trace: Trace, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    if type(mode) is not str or set(mode) & set("wax+"):
        trace.unsupported("the model writes to a file that it opens")
    return by_arguments(trace, open, file, mode, *args, **kwargs)


@rule(threading.Thread.start, concurrent.futures.ThreadPoolExecutor.submit)
def _in_another_thread(trace: Trace, /, *args: Any, **kwargs: Any) -> None:
    trace.unsupported("the model runs code in another thread")


@rule(threading.Condition.wait, threading.Event.wait, threading.Thread.join)
def _wait(trace: Trace, /, *args: Any, **kwargs: Any) -> None:
    """Both arms of a branch are traced, so a wait that the model never gets to would block for ever."""
    trace.unsupported("the model waits for another thread")


def _numpy_draw(name: str) -> None:
    """For those of `numpy.random`'s functions that are no method of its generator."""
    RULES[getattr(np.random, name)] = lambda trace, /, *args, **kwargs: recording.function(
        trace, ops.draw, ("numpy.random", name, *args), kwargs
    )


for _name in ("seed", "sample", "ranf"):
    _numpy_draw(_name)


def _fresh_each_call(function: Callable[..., Any]) -> None:
    RULES[function] = lambda trace, /, *args, **kwargs: recording.function(trace, function, args, kwargs)


for _source in (*GENERATORS, np.random.default_rng, random.SystemRandom, *_BUFFERS, *_QUEUES):
    _fresh_each_call(_source)
