"""Calls that become one node: methods of graph values, wrapped functions, and code that stays opaque."""

from __future__ import annotations

import dis
import inspect
import types
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from astfx.capture.basics import objects
from astfx.capture.basics.limits import Retrace
from astfx.capture.basics.values import GraphValue, Spread
from astfx.capture.control import loops
from astfx.capture.expressions import items
from astfx.capture.inference import facts, kinds
from astfx.capture.nodes import lasting, lifting, settling, state
from astfx.capture.nodes.trace import Trace
from astfx.ir import ops
from astfx.rewriting import is_rewritten
from astfx.rewriting.compiling import all_codes
from astfx.torch_private import modules

_MUTATORS = frozenset(
    "append appendleft extend extendleft insert pop popleft popitem remove discard clear update setdefault add "
    "sort reverse rotate move_to_end difference_update intersection_update symmetric_difference_update".split()
)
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
    return loops.collect(trace, value) if objects.is_plain_iterator(value) else value


def expect_ranks_to_change(trace: Trace) -> None:
    if not trace.plan.ranks_change:
        trace.plan.ranks_change = True
        trace.signal(Retrace())


def function(trace: Trace, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lift: Any = None) -> GraphValue:
    if kwargs.get("out") is not None:
        expect_ranks_to_change(trace)
    if isinstance(target, type) and issubclass(target, Tensor) and target is not Tensor:
        trace.tensors.has_subclasses = True
    trace.tensors.dtypes_change |= target is torch.set_default_dtype
    if has_spread(args, kwargs):
        return lifting.record(
            trace, "call_function", ops.call_starred, (target, *_packed(trace, args, kwargs)), lift=lift
        )
    is_closure = type(target) is types.FunctionType and is_rewritten(target.__code__)  # made anew on each call
    if is_closure or type(target) is GraphValue or not hasattr(target, "__name__") or isinstance(target, nn.Module):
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
    if name in facts.RANK_CHANGERS:
        expect_ranks_to_change(trace)
    kind = trace.kinds.of(owner.node)
    if name == "extend" and kind is list and objects.is_plain_iterator(args[0]):
        for item in loops.each(trace, args[0]):  # a generator may look at the list
            method(trace, owner, "append", (item,), {})
        return None
    trace.tensors.has_subclasses |= name == "as_subclass"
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
    if known is not None and given:
        if name in _ADDERS:
            known.append(given[_ADDERS[name]])
        elif name == "extend":
            known += given[0] if isinstance(given[0], tuple) else [None]
    return result


def unseen(trace: Trace, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], why: str = "") -> GraphValue:
    """A call of Python that is not traced. With a reason, it counts as opaque."""
    for module in objects.leaves((target, args, kwargs)):
        if isinstance(module, nn.Module):
            prepare_module(trace, module, target)
    if isinstance(target, types.FunctionType):
        for argument in map(trace.resolve, (*args, *kwargs.values())):
            if objects.is_mutable(argument) and trace.ages.is_outside(argument):
                _prepare_object(trace, argument, _writes_of(target, type(argument)))
    args = tuple([_collected(trace, item) for item in args])
    kept = len(trace.python.closures)
    result = function(trace, target, args, kwargs, lifting.escape)
    del trace.python.closures[kept:]  # a callback has done its work when the call returns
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
        _prepare_object(trace, module, _writes_of(entry, type(module)))


class _Writes(NamedTuple):
    """What the instructions of a function, and of the functions that it names, suggest that it changes."""

    assigned: set[str]
    named: set[str]
    changes_contents: bool


def _prepare_object(trace: Trace, owner: Any, writes: _Writes) -> None:
    own = objects.own_dict(owner)
    for name in writes.assigned:
        if name in own or (isinstance(owner, nn.Module) and isinstance(getattr(owner, name, None), Tensor)):
            lasting.make_state(trace, owner, name)
    if writes.changes_contents:
        for held in (owner, *(own[name] for name in (writes.named & own.keys()).difference(modules.BOOKKEEPING))):
            if objects.is_container(held) or isinstance(held, np.ndarray):
                lifting.move(trace, held)


def _writes_of(entry: types.FunctionType, cls: type) -> _Writes:
    pending, assigned, stores_items = [entry], set(), False
    named: set[str] = set()
    for each in pending:
        for code in all_codes(each.__code__):
            steps = list(dis.get_instructions(code))
            assigned |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
            stores_items |= any(step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE") for step in steps)
            named.update(code.co_names)
            callees = [objects.class_attribute(cls, name) for name in code.co_names]
            helpers = filter(inspect.isfunction, map(each.__globals__.get, code.co_names))
            callees += [f for f in helpers if f.__globals__ is each.__globals__]
            pending += [
                f
                for f in dict.fromkeys(f for f in (*callees, vars(each).get("__wrapped__")) if inspect.isfunction(f))
                if f not in pending and objects.package_of(f) != "torch"
            ]
    return _Writes(assigned, named, stores_items or bool(named & _MUTATORS))
