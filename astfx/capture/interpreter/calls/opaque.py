"""Calls of Python that is not traced: leaves, their hooks, wrapped functions, and whatever had to stay opaque.

Such code works on the real objects when the graph runs. So what traced code has assigned must be there for it, and what
it may assign must be read from there: either way, the place becomes state.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn
from torch.jit import ScriptModule

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.builder.side_effects import attribute_state, discovery, write_through
from astfx.capture.interpreter.calls import bytecode, recording
from astfx.capture.state import objects
from astfx.capture.state.journal import Attribute, Global
from astfx.capture.state.provenance import global_names
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue, VarArgs
from astfx.torch_private import modules


def call(trace: Trace, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], why: str = "") -> GraphValue:
    """One node for the call. With a reason, it counts as opaque."""
    prepare(trace, target, args, kwargs)
    args = tuple([recording.without_iterator(trace, item) for item in args])
    kept = len(trace.python.closures)
    result = recording.function(trace, target, args, kwargs, lifting.escape)
    del trace.python.closures[kept:]  # a callback has done its work when the call returns
    trace.values.declare_unknown(result.node)
    trace.values.declare_type(result.node, None)
    forget_state(trace)
    if why:
        report(trace, result, target, why)
    return result


def report(trace: Trace, result: GraphValue, target: Any, why: str) -> None:
    name = (
        "a callable value"
        if isinstance(target, GraphValue)
        else objects.static_attribute(target, "__qualname__", type(target).__name__)
    )
    if trace.options.strict:
        trace.refuse(
            f"{name} would have to stay an opaque call: {why}", "mark it with astfx.wrap, or leave out strict=True"
        )
    trace.note("opaque", f"{name}: {why}", result.node)


def forget_state(trace: Trace) -> None:
    """Call after the node, since what the graph has written so far may be out of date now."""
    attribute_state.forget_all(trace)
    write_through.reload_all(trace)


def prepare(trace: Trace, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Call before the node."""
    arguments = [trace.resolve(each) for each in (*args, *kwargs.values()) if type(each) is not VarArgs]
    for module in structures.leaves((callee, arguments)):
        if isinstance(module, nn.Module):
            prepare_module(trace, module)
    _prepare_for(trace, callee, arguments)


def prepare_module(trace: Trace, module: nn.Module, with_own_hooks: bool = True) -> bool:
    """For a call of the module. Says whether that runs any code that is not torch's."""
    attribute_state.publish_assigned(trace, module)
    callees: list[tuple[Any, nn.Module]] = []
    for each in module.modules() if modules.children(module) else (module,):
        is_python = not isinstance(each, ScriptModule)  # compiled code reaches nothing of Python's
        if is_python and ("forward" in vars(each) or not type(each).__module__.startswith("torch.")):
            callees.append((vars(each).get("forward", type(each).forward), each))
            if not objects.is_torchs(type(each).__call__):
                callees.append((type(each).__call__, each))
        if modules.has_forward_hooks(each) and (with_own_hooks or each is not module):
            hooks = (hook.function for hook in (*modules.pre_hooks(each), *modules.post_hooks(each)))
            callees += [(hook, each) for hook in hooks if not objects.is_torchs(hook)]
    for callee, owner in callees:
        _prepare_for(trace, callee, [owner])
    return bool(callees)


def _as_function(callee: Any) -> tuple[Any, list[Any]]:
    """The Python function that a call ends up in, if any, and what it gets besides the call's arguments."""
    if isinstance(callee, types.MethodType):
        return callee.__func__, [callee.__self__]
    if isinstance(callee, functools.partial):
        function, bound = _as_function(callee.func)
        return function, [*bound, *callee.args, *callee.keywords.values()]
    if isinstance(callee, (types.FunctionType, nn.Module, *structures.DYNAMIC)):
        return callee, []
    return objects.python_method(callee, "__call__"), [callee]


def _prepare_for(trace: Trace, callee: Any, arguments: Iterable[Any]) -> None:
    entry, bound = _as_function(callee)
    if not isinstance(entry, types.FunctionType):
        return
    owners = [each for each in (*bound, *arguments, *objects.closed_over(entry)) if _outlives_call(trace, each)]
    functions = bytecode.reached_from(entry, map(type, owners))
    found = [bytecode.writes_of(function.__code__) for function in functions]
    named = {name for writes in found for name in writes.named}
    assigned = {name for writes in found for name in writes.attributes}
    changes_contents = any(writes.changes_contents for writes in found)
    for owner in owners:
        _prepare_object(trace, owner, assigned, named if changes_contents else None)
    for function, writes in zip(functions, found):
        _prepare_globals(trace, function, writes)
    for change in trace.journal.touched_under(named).values():
        if isinstance(change.slot, (Global, Attribute)):
            discovery.plan_write(trace, change)  # even if the model undoes it later


def _outlives_call(trace: Trace, value: Any) -> bool:
    return id(value) in trace.model.paths or (structures.is_mutable(value) and trace.provenance.is_outside(value))


def _prepare_object(trace: Trace, owner: Any, assigned: set[str], changed: set[str] | None) -> None:
    """`changed` names the attributes whose contents may change; None if no contents do."""
    own = structures.own_dict(owner)
    for name in assigned:
        if name in own or (isinstance(owner, nn.Module) and _may_come_to_be(owner, name)):
            discovery.make_state(trace, owner, name)
    if changed is not None:
        _share(trace, (owner, *(own[name] for name in (changed & own.keys()).difference(modules.BOOKKEEPING))))


def _may_come_to_be(module: nn.Module, name: str) -> bool:
    """Whether an assignment could give the module a tensor or a new attribute under this name."""
    return not objects.defines(type(module), name) and name not in modules.children(module)


def _prepare_globals(trace: Trace, function: types.FunctionType, writes: bytecode.Writes) -> None:
    scope = function.__globals__
    for name in writes.globals & scope.keys():
        discovery.make_variable(trace, Global(scope, name))
    if writes.changes_contents:
        held = [scope[name] for name in global_names(function) if structures.is_container(scope[name])]
        for container in held:
            trace.provenance.add_root(container)
        _share(trace, held)


def _share(trace: Trace, values: Iterable[Any]) -> None:
    for value in values:
        if structures.is_container(value) or isinstance(value, np.ndarray):
            lifting.move(trace, value)
