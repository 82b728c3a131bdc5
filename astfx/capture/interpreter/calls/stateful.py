"""Methods of objects whose state the journal cannot see: random generators, streams and context variables."""

from __future__ import annotations

import contextvars
import io
import operator
import random
import sys

import numpy as np
from torch import nn

from astfx import structures
from astfx.capture.builder import folding, lifting
from astfx.capture.interpreter.calls import recording
from astfx.capture.interpreter.expressions import items
from astfx.capture.state import native, objects
from astfx.capture.state.journal import ContextVariable, Global
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, GraphValue
from astfx.ir import ops
from astfx.value import Value

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SHARED_GENERATORS = {id(random.random.__self__): "random", id(np.random.rand.__self__): "numpy.random"}  # type: ignore[attr-defined]


def draw(trace: Trace, generator: Value, name: str, /, *args: Value, **kwargs: Value) -> Value:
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
    if id(generator) in _SHARED_GENERATORS:
        return recording.function(trace, ops.draw, (_SHARED_GENERATORS[id(generator)], name, *args), kwargs)
    return lifting.record(trace, "call_method", name, (trace.constant(generator), *args), kwargs)


def _draw_positions(trace: Trace, generator: Value, name: str, population: Value, args: Value, kwargs: Value) -> Value:
    """Drawing positions takes the same numbers as drawing items, and leaves the items plain objects."""
    options = tuple(population)
    if name == "choice":
        return items.get(trace, options, draw(trace, generator, name, range(len(options))))
    positions = lifting.removable_call(trace, list, range(len(options)))
    drawn = draw(trace, generator, name, positions, *args, **kwargs)
    count = (
        len(options)
        if name == "shuffle"
        else folding.require(trace, (*args, *kwargs.values())[0], "the size of a sample")
    )
    order, pick = positions if name == "shuffle" else drawn, items.picker(trace, options)
    picked = [pick(lifting.removable_call(trace, operator.getitem, order, index)) for index in range(count)]
    return items.assign(trace, population, slice(None), picked) if name == "shuffle" else picked


def method_of_object(trace: Trace, owner: Value, name: str, /, *args: Value, **kwargs: Value) -> Value:
    """A method of an object from before the trace whose state only the graph may touch, such as a queue."""
    return lifting.record(trace, "call_method", name, (trace.constant(owner), *args), kwargs, lifting.escape)


def collective(trace: Trace, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """Most collectives write to the tensors in their lists. Those that send objects put new items there."""

    def handed(value: Value) -> Value:
        return lifting.move(trace, value) if "object" in function.__name__ and type(value) is list else value

    given = [handed(trace.resolve(value)) for value in (*args, *kwargs.values())]
    result = recording.function(trace, function, tuple(given[: len(args)]), dict(zip(kwargs, given[len(args) :])))
    for value in given:
        if type(value) is GraphValue:
            trace.values.add_items(value.node, [result.node])  # nothing is known of what the list holds now
    return result


def is_output(owner: Value, name: str) -> bool:
    return name in ("write", "writelines", "flush") and isinstance(owner, io.IOBase)


def standard_stream(trace: Trace, stream: Value) -> GraphValue | None:
    """The graph value for what was `sys.stdout` or `sys.stderr` when tracing began; None for any other object."""
    if stream is None:
        return None
    changes = trace.journal.touched_under(("stdout", "stderr")) if id(sys) in trace.python.written else {}
    for name in ("stdout", "stderr"):
        slot = Global(vars(sys), name)
        change = changes.get(slot.key)
        if stream is (slot.read() if change is None else change.before):
            return trace.compute(ops.imported, "sys", name)
    return None


def output(trace: Trace, stream: io.IOBase, name: str, /, *args: Value) -> GraphValue:
    """A write to a stream, which is an effect as `print` is. One in memory can be read back, so it is lifted."""
    standard = standard_stream(trace, stream)
    is_in_memory = standard is None and objects.is_instance(stream, (io.StringIO, io.BytesIO))
    receiver = stream if is_in_memory else trace.constant(stream) if standard is None else standard
    return lifting.record(trace, "call_method", name, (receiver, *args))


class _Token(structures.Internal):
    def __init__(self, before: Value) -> None:
        self.old_value = before

    def holds(self) -> Value:
        return (self.old_value,)


def context_variable(trace: Trace, variable: contextvars.ContextVar[Value], name: str, *args: Value) -> Value:
    slot = ContextVariable(variable, trace.python.context_values)
    before = slot.read()
    if name == "get" and before is UNBOUND:
        before = native.run(variable.get, *args)
        trace.provenance.add_root(before)
    if name == "get":
        return before
    trace.journal.store(slot, args[0] if name == "set" else args[0].old_value)
    return _Token(before) if name == "set" else None
