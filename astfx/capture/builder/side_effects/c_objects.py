"""Objects written in C that have state of their own, such as a hash, a `bytearray` or a `StringIO`.

The tracer can neither copy such an object nor undo a change to it. So once the graph gets to use one, the graph has to
be its only user, and that takes a new attempt:

    digest = hashlib.md5()                  # attempt 1 runs this, and notes the line
    digest.update(x.numpy().tobytes())      # a graph value is fed to it, so that line goes into the plan
    return digest.hexdigest()               # attempt 2 records all three calls

One that is older than the trace becomes a constant of the graph, as a list that outlives a call does.
"""

from __future__ import annotations

import random
import threading
import types
import weakref

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.signals import Retrace
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue
from astfx.value import Value

# Their objects never change, or have a treatment of their own, as tensors, arrays and random generators do.
_STATELESS_PACKAGES = frozenset(
    "torch numpy astfx re _sre _struct datetime zoneinfo typing types operator _contextvars".split()
)
_HANDLED_ELSEWHERE = (
    random.Random,
    threading.local,
    weakref.ref,
    types.ModuleType,
    tuple,
    frozenset,
    structures.Internal,
)


def is_stateful(value: object) -> bool:
    cls = type(value)
    package = objects.package_of(cls)
    if package == "builtins" and not structures.is_python_class(cls):
        return cls is bytearray or cls is memoryview
    if package in _STATELESS_PACKAGES or callable(value) or issubclass(cls, (*_HANDLED_ELSEWHERE, *structures.DYNAMIC)):
        return False
    is_iterator = objects.defines(cls, "__next__") and not objects.defines(cls, "write")
    return not is_iterator and not structures.is_atom(value) and not structures.is_mutable(value)


def is_made_by_graph(trace: Trace, made: object) -> bool:
    """Call with the result of a call that has run while tracing. Says whether the call must be recorded instead."""
    if type(made) in structures.LITERALS or not is_stateful(made) or trace.provenance.is_outside(made):
        return False
    origin = trace.python.c_origins.setdefault(id(made), (trace.site(), type(made)))
    if trace.provenance.born(made) is None:
        trace.provenance.new(made)
    return origin in trace.plan.c_objects


def move(trace: Trace, value: Value) -> GraphValue:
    """The graph value for a stateful object that the graph is about to use. This attempt is outdated afterwards."""
    if trace.provenance.is_outside(value):
        trace.plan.shared[id(value)] = value
        trace.is_outdated = True
        return trace.homes.setdefault(id(value), trace.constant(value))
    origin = trace.python.c_origins.get(id(value))
    if origin is None or origin in trace.plan.c_objects:
        trace.unsupported(f"a {type(value).__name__} that a library has made is given a value of the graph")
    trace.plan.c_objects.add(origin)
    trace.signal(Retrace(f"the graph has to make a {type(value).__name__} itself"))


def may_change_now(trace: Trace, value: object) -> bool:
    """Whether a change may be made while tracing: the object is this call's own, and no arm or loop has to undo it."""
    if trace.provenance.is_outside(value):
        return False
    return not trace.open_sites or trace.provenance.born(value) == trace.journal.clock
