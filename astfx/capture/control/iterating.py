"""What `iter` gives while tracing: the walk for each kind of iterable."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import Tensor, nn

from astfx.capture.basics import native, objects
from astfx.capture.basics.values import UNBOUND, Choice, GraphValue
from astfx.capture.control import forks
from astfx.capture.control.generators import GeneratorWalk
from astfx.capture.control.walks import IndexWalk, NativeWalk, RangeWalk, Walk
from astfx.capture.nodes import lifting, queries, settling
from astfx.capture.nodes.trace import Trace
from astfx.ir import ops
from astfx.rewriting import is_rewritten
from astfx.torch_private import modules


def walk(trace: Trace, iterable: Any) -> Walk:
    """What `iter(iterable)` gives while tracing."""
    value = trace.resolve(iterable)
    cls = type(value)
    if cls is list or cls is tuple or cls is str:
        return IndexWalk(trace, value)
    if cls is range:
        return RangeWalk(trace, value.start, value.stop, value.step)
    if isinstance(value, Walk):
        return value
    if cls is Choice:
        merged = forks.over_options(trace, value, lambda option: trace.call(tuple, option))
        return IndexWalk(trace, merged) if type(merged) is Choice else walk(trace, merged)
    if isinstance(value, (GraphValue, Tensor)):
        return _of_graph_value(trace, trace.value_of(lifting.operand(trace, value)))
    if isinstance(value, dict):
        trace.arguments.note_order(value)
    start = objects.class_attribute(cls, "__iter__")
    if start is nn.Sequential.__iter__ or start is nn.ModuleList.__iter__:
        trace.stager.attr(value, modules.CHILDREN)
        return IndexWalk(trace, tuple(modules.children(value).values()))
    if isinstance(start, types.FunctionType):
        iterator = trace.call(start, value)
        if iterator is not value:
            return walk(trace, iterator)
    elif start is UNBOUND and hasattr(cls, "__getitem__") and hasattr(cls, "__len__"):
        return IndexWalk(trace, value)
    elif (iterator := native.run(iter, value)) is not value:
        value = trace.ages.new(iterator)
    return cursor(trace, value)


def cursor(trace: Trace, iterator: Any) -> Walk:
    """The one walk of an iterator."""
    if id(iterator) not in trace.python.cursors:
        if isinstance(iterator, types.GeneratorType):
            runs_model = is_rewritten(iterator.gi_code)
        else:
            runs_model = objects.python_method(iterator, "__next__") is not None
        if not runs_model and trace.ages.is_outside(iterator):
            trace.limit("an iterator that outlives the call is walked", fix="take its items with next()")
        trace.python.cursors[id(iterator)] = (GeneratorWalk if runs_model else NativeWalk)(trace, iterator)
    return trace.python.cursors[id(iterator)]


def _of_graph_value(trace: Trace, value: GraphValue) -> Walk:
    node = value.node
    if node.target is range and (len(node.args) < 3 or type(node.args[2]) is int):
        bounds = [settling.decide(trace, bound) for bound in trace.value_of(node.args)]
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        return RangeWalk(trace, start, stop, step)
    kind = trace.kinds.of(node)
    if kind not in (Tensor, torch.Size, tuple, list, range, str):
        kind = queries.type_of(trace, value)
        if kind is None or not issubclass(kind, (Tensor, tuple, list)):
            value = lifting.call(trace, ops.sequence, value)
    is_fixed = kind is not None and issubclass(kind, (Tensor, tuple, range, str))
    return IndexWalk(trace, value, settling.decide(trace, trace.call(len, value)) if is_fixed else None)
