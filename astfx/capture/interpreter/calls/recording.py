"""Calls that become one node: methods of graph values, wrapped functions, and code that stays opaque."""

from __future__ import annotations

import types
from typing import Any

from torch import Tensor, nn

from astfx.analysis.abstract import NOT_NONE, PLAIN, derived_type
from astfx.analysis.operators import Metadata, kernels, row_of_function, row_of_method
from astfx.capture.builder import lifting, queries
from astfx.capture.builder.side_effects import discovery
from astfx.capture.interpreter.control import loops
from astfx.capture.interpreter.expressions import items, prelude
from astfx.capture.state import objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue, VarArgs
from astfx.ir import ops
from astfx.rewriting import is_rewritten

_ADDERS = {"append": 0, "insert": 1}


def has_varargs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(type(item) is VarArgs for item in args) or any(type(item) is VarArgs for item in kwargs.values())


def _packed(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments as one sequence and one mapping."""
    sequence = items.concatenated(trace, args) if has_varargs(args, {}) else args
    if not has_varargs((), kwargs):
        return sequence, kwargs
    parts = [item.items if type(item) is VarArgs else {name: item} for name, item in kwargs.items()]
    return sequence, joined_keywords(trace, parts)


def joined_keywords(trace: Trace, parts: list[Any]) -> Any:
    """One dict for the keywords of a call. Where a dict of the graph's could repeat a keyword, that is checked."""
    parts = [part for part in parts if type(part) is not dict or part]
    if len(parts) > 1 and GraphValue in map(type, parts) and {*map(type, parts)} <= {GraphValue, dict}:
        return trace.call(prelude.keywords_of, parts)
    return trace.stager.mapping(*((part,) for part in parts))


def without_iterator(trace: Trace, value: Any) -> Any:
    return loops.collect(trace, value) if objects.is_plain_iterator(value) else value


def function(trace: Trace, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lift: Any = None) -> GraphValue:
    if kwargs.get("out") is not None or row_of_function(target).changes_shape:
        discovery.expect_ranks_to_change(trace)
    if target is nn.Parameter:
        trace.tensors.makes_parameters = True
    elif isinstance(target, type) and issubclass(target, Tensor) and target not in (Tensor, nn.Buffer):
        trace.tensors.has_subclasses = True  # `nn.Buffer` only marks a plain tensor
    if trace.tracer.check_mutable_operations and kwargs.get("out") is not None:
        trace.refuse(
            "a mutable operation, with `out=`, is used while `check_mutable_operations` is set", "assign its result"
        )
    if objects.package_of(target) == "torch" and any(map(objects.is_plain_iterator, (*args, *kwargs.values()))):
        # As with `clip_grad_norm_(self.parameters(), 1)`: torch takes all the items.
        args = tuple([without_iterator(trace, item) for item in args])
        kwargs = {name: without_iterator(trace, item) for name, item in kwargs.items()}
    if has_varargs(args, kwargs):
        return lifting.record(
            trace, "call_function", ops.call_starred, (target, *_packed(trace, args, kwargs)), lift=lift
        )
    is_closure = type(target) is types.FunctionType and is_rewritten(target.__code__)  # made anew on each call
    if (
        is_closure
        or type(target) is GraphValue
        or not objects.static_attribute(target, "__name__")
        or isinstance(target, nn.Module)
    ):
        return lifting.record(trace, "call_function", ops.call, (target, *args), kwargs, lift)
    return lifting.record(trace, "call_function", target, args, kwargs, lift)


def method(trace: Trace, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method of a tensor or of any graph value."""
    row = row_of_method(name)
    if isinstance(owner, Tensor):
        if row.reads is Metadata.RANK and not trace.plan.ranks_change:
            with trace.paused():
                return owner.dim()
        owner = trace.value_of(lifting.tensor(trace, owner))
    if row.reads is Metadata.RANK and (rank := queries.rank_of(trace, owner)) is not None:
        return rank
    if row.changes_shape:
        discovery.expect_ranks_to_change(trace)
    kind = trace.values.peek_type(owner.node)
    if name == "extend" and kind is list and objects.is_plain_iterator(args[0]):
        for item in loops.each(trace, args[0]):  # a generator may look at the list
            method(trace, owner, "append", (item,), {})
        return None
    trace.tensors.has_subclasses |= name == "as_subclass"
    only_reads = kind in PLAIN or (kind in (Tensor, None, NOT_NONE) and hasattr(Tensor, name))
    lift = lifting.operand if only_reads else lifting.escape
    if kwargs or not all(type(item) is GraphValue or type(item) is int for item in args):
        if has_varargs(args, kwargs):
            packed = _packed(trace, args, kwargs)
            result = lifting.record(trace, "call_function", ops.call_method_starred, (owner, name, *packed), lift=lift)
            if only_reads and row.meta is kernels.reshape:
                receiver = trace.values.peek_inferred_type(owner.node)
                trace.values.declare_type(result.node, derived_type(Tensor, [receiver], [owner.node]))
            return result
        args = tuple([without_iterator(trace, item) for item in args])
        if name in ("extend", "update") and args and type(trace.resolve(args[0])) is list:
            args = (tuple(trace.resolve(args[0])), *args[1:])  # the list itself is only read
    result = lifting.record(trace, "call_method", name, (owner, *args), kwargs, lift)
    given = result.node.args[1:]
    if given and name in _ADDERS:
        trace.values.add_items(owner.node, given[_ADDERS[name] :])
    elif given and name == "extend":
        trace.values.add_items(owner.node, given[0] if isinstance(given[0], tuple) else [None])
    return result
