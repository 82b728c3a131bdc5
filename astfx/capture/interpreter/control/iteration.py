"""What `iter` gives while tracing: the iterator for each type of iterable."""

from __future__ import annotations

import types

import torch
from torch import Tensor, nn

from astfx.capture.builder import folding, lifting, queries
from astfx.capture.builder.side_effects import attribute_state
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.generators import GeneratorIterator
from astfx.capture.interpreter.control.iterators import (
    CopyIterator,
    IndexIterator,
    NativeIterator,
    RangeIterator,
    TracedIterator,
    ViewIterator,
)
from astfx.capture.state import native, objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, Choice, GraphValue
from astfx.ir import ops
from astfx.rewriting import is_rewritten
from astfx.torch_private import modules
from astfx.value import Value


def iterate(trace: Trace, iterable: Value) -> TracedIterator:
    """What `iter(iterable)` gives while tracing."""
    value = trace.resolve(iterable)
    cls = type(value)
    if cls is list or cls is tuple or cls is str:
        return IndexIterator(trace, value)
    if cls is range:
        return RangeIterator(trace, value.start, value.stop, value.step)
    if isinstance(value, TracedIterator):
        return taken_over(value)
    if cls is Choice:
        merged = forks.over_options(trace, value, lambda option: trace.call(tuple, option))
        return IndexIterator(trace, merged) if type(merged) is Choice else iterate(trace, merged)
    if isinstance(value, (GraphValue, Tensor)):
        return _of_graph_value(trace, trace.value_of(lifting.operand(trace, value)))
    if isinstance(value, dict):
        trace.arguments.note_order(value)
        value = attribute_state.up_to_date(trace, value)
    start = objects.class_attribute(cls, "__iter__")
    if start is nn.Sequential.__iter__ or start is nn.ModuleList.__iter__:
        trace.stager.attr(value, modules.CHILDREN)
        return IndexIterator(trace, tuple(modules.children(value).values()))
    if isinstance(start, types.FunctionType):
        iterator = trace.call(start, value)
        if iterator is not value:
            return iterate(trace, iterator)
    elif start is UNBOUND and objects.defines(cls, "__getitem__") and objects.defines(cls, "__len__"):
        return IndexIterator(trace, value)
    elif (iterator := native.run(iter, value)) is not value:
        value = trace.provenance.new(iterator)
    return cursor(trace, value)


def cursor(trace: Trace, iterator: Value) -> TracedIterator:
    """The one TracedIterator that stands for a Python iterator, so that all its consumers share a position."""
    if id(iterator) not in trace.python.cursors:
        if isinstance(iterator, types.GeneratorType):
            runs_model = is_rewritten(iterator.gi_code)
        else:
            runs_model = objects.python_method(iterator, "__next__") is not None
        if not runs_model and trace.provenance.is_outside(iterator):
            trace.unsupported("an iterator that outlives the call is walked", fix="take its items with next()")
        trace.python.cursors[id(iterator)] = (GeneratorIterator if runs_model else NativeIterator)(trace, iterator)
    return taken_over(trace.python.cursors[id(iterator)])


def taken_over(iterator: TracedIterator) -> TracedIterator:
    """The iterator, for a consumer that starts now. An earlier one must have left it where Python would."""
    if (doubt := iterator.doubt()) is not None:
        iterator.trace.unsupported(doubt.reason, fix="put its items in a list, and index that", sites=doubt.sites)
    return iterator


def _of_graph_value(trace: Trace, value: GraphValue) -> TracedIterator:
    node = value.node
    if node.target is range and (len(node.args) < 3 or type(node.args[2]) is int):
        bounds = [folding.decide(trace, bound) for bound in trace.value_of(node.args)]
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        return RangeIterator(trace, start, stop, step)
    # A sparse tensor has `values` too, but a receiver that is only presumed to be a tensor is far more often a dict.
    if node.op == "call_method" and node.target in ("values", "items") and len(node.args) == 1:
        if not trace.values.is_a(node.args[0], Tensor):
            return ViewIterator(trace, value)
    cls = trace.values.peek_type(node)
    if not trace.values.is_a(node, Tensor, torch.Size, tuple, list, range, str, presume=True):
        cls = queries.type_of(trace, value)
        if cls is None or not issubclass(cls, (Tensor, tuple, list)):
            if cls is not None and issubclass(cls, (dict, set)):
                return CopyIterator(trace, value)
            value = lifting.call(trace, ops.sequence, value)
    is_fixed = cls is not None and issubclass(cls, (Tensor, tuple, range, str))
    return IndexIterator(trace, value, folding.decide(trace, trace.call(len, value)) if is_fixed else None)
