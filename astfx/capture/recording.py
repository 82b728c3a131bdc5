"""Calls that become one node: methods of graph values, wrapped functions, and code that stays opaque."""

from __future__ import annotations

import dis
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from astfx.capture import facts, items, kinds, lasting, lifting, loops, objects, settling, state
from astfx.capture.limits import Retrace
from astfx.capture.trace import Trace
from astfx.capture.values import GraphValue, Spread
from astfx.ir import ops
from astfx.rewriting.compiling import all_codes

_ADDERS = {"append": 0, "insert": 1}


def has_spread(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(type(item) is Spread for item in args) or any(type(item) is Spread for item in kwargs.values())


def _packed(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments as one sequence and one mapping."""
    sequence = items.concatenated(trace, args) if has_spread(args, {}) else args
    if not has_spread((), kwargs):
        return sequence, kwargs
    entries = [(item.items,) if type(item) is Spread else (name, item) for name, item in kwargs.items()]
    return sequence, trace.stager.mapping(*entries)


def _collected(trace: Trace, value: Any) -> Any:
    return loops.collect(trace, value) if isinstance(value, Iterator) and not isinstance(value, GraphValue) else value


def function(trace: Trace, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lift: Any = None) -> GraphValue:
    if has_spread(args, kwargs):
        return lifting.record(
            trace, "call_function", ops.call_starred, (target, *_packed(trace, args, kwargs)), lift=lift
        )
    if type(target) is GraphValue or not hasattr(target, "__name__") or isinstance(target, nn.Module):
        return lifting.record(trace, "call_function", ops.call, (target, *args), kwargs, lift)
    return lifting.record(trace, "call_function", target, args, kwargs, lift)


def method(trace: Trace, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method of a tensor or of any graph value."""
    if isinstance(owner, Tensor):
        if name in ("dim", "ndimension"):
            with trace.paused():
                return owner.dim()
        owner = trace.value_of(lifting.tensor(trace, owner))
    if name in ("dim", "ndimension") and (rank := settling.rank_of(trace, owner)) is not None:
        return rank
    if name in facts.RANK_CHANGERS and not trace.plan.ranks_change:
        trace.plan.ranks_change = True
        trace.signal(Retrace())
    kind = trace.kinds.of(owner.node)
    only_reads = kind in kinds.PLAIN or (kind in (Tensor, None, kinds.SOMETHING) and hasattr(Tensor, name))
    lift = lifting.operand if only_reads else lifting.escape
    if kwargs or not all(type(item) is GraphValue or type(item) is int for item in args):
        if has_spread(args, kwargs):
            packed = _packed(trace, args, kwargs)
            result = lifting.record(trace, "call_function", ops.call_method_starred, (owner, name, *packed), lift=lift)
            trace.kinds.set(
                result.node,
                Tensor if only_reads and name in ("view", "reshape", "expand") else None,
                kind is not Tensor,
            )
            return result
        args = tuple([_collected(trace, item) for item in args])
        if name in ("extend", "update") and args and type(trace.resolve(args[0])) is list:
            args = (tuple(trace.resolve(args[0])), *args[1:])  # the list itself is only read
    result = lifting.record(trace, "call_method", name, (owner, *args), kwargs, lift)
    known, given = trace.facts.items.get(owner.node), result.node.args[1:]
    if known is not None and given and name in ("append", "insert", "extend"):
        known += (given[0] if isinstance(given[0], tuple) else [None]) if name == "extend" else [given[_ADDERS[name]]]
    return result


def unseen(trace: Trace, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], why: str = "") -> GraphValue:
    """A call of Python that is not traced. With a reason, it counts as opaque."""
    for module in objects.leaves((target, args, kwargs)):
        if isinstance(module, nn.Module):
            prepare_module(trace, module, target)
    args = tuple([_collected(trace, item) for item in args])
    result = function(trace, target, args, kwargs, lifting.escape)
    trace.facts.forget(result.node)
    trace.kinds.types.pop(result.node, None)
    state.after_unseen_code(trace)
    if why:
        note_opaque(trace, result, target, why)
    return result


def note_opaque(trace: Trace, result: GraphValue, target: Any, why: str) -> None:
    name = (
        "a callable value" if isinstance(target, GraphValue) else getattr(target, "__qualname__", type(target).__name__)
    )
    if trace.options.strict:
        trace.refuse(
            f"{name} would have to stay an opaque call: {why}", "mark it with astfx.wrap, or leave out strict=True"
        )
    trace.note("opaque", f"{name}: {why}", result.node)


def prepare_module(trace: Trace, module: nn.Module, entry: Any) -> None:
    """Whatever attribute the untraced code may assign on the module is state, for traced code may read it."""
    state.before_unseen_code(trace, module)
    if id(module) in trace.model.paths and isinstance(entry, types.FunctionType):
        for name in _assigned_attributes(entry, type(module)):
            if (
                name in vars(module)
                and not state.is_state(trace, module, name)
                or hasattr(module, name)
                and isinstance(getattr(module, name, None), Tensor)
            ):
                lasting.make_state(trace, module, name)


def _assigned_attributes(entry: types.FunctionType, cls: type) -> set[str]:
    """The names after `something.name = `, in the function and in the methods of the class that it names."""
    pending, assigned = [entry], set()
    for each in pending:
        for code in all_codes(each.__code__):
            assigned |= {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
            named = [objects.class_attribute(cls, name) for name in code.co_names] + [
                getattr(each, "__wrapped__", None)
            ]
            pending += [
                f
                for f in named
                if isinstance(f, types.FunctionType) and f not in pending and objects.package_of(f) != "torch"
            ]
    return assigned
