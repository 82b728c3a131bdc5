"""Calls of Python that is not traced: leaves, their hooks, wrapped functions, and whatever had to stay opaque.

Such code works on the real objects when the graph runs. So what traced code has assigned must be there for it, and what
it may assign must be read from there: either way, the place becomes state.

    y = self.leaf(x)            # its forward does `self.count += 1`
    return y * self.leaf.count

1. Before the node, `prepare` asks `untraced/reach.py` what the leaf can get to and may change. That finds `count`,
   which goes into the plan, so tracing starts again.
2. After the node, `forget_state` drops what the trace knows of all state, so `self.leaf.count` is a new read.

What the code provably leaves alone, such as `self.leaf.out_features`, stays folded.
"""

from __future__ import annotations

import threading
import types
from collections.abc import Iterable

from torch import nn
from torch.jit import ScriptModule

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.builder.side_effects import attribute_state, discovery, write_through
from astfx.capture.interpreter.calls import recording
from astfx.capture.interpreter.calls.untraced.reach import Reach, is_known_library
from astfx.capture.interpreter.calls.untraced.writes import Writes
from astfx.capture.state import fixes, objects
from astfx.capture.state.journal import Attribute, Global, Variable
from astfx.capture.state.plan import ANYTHING
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue, VarArgs
from astfx.rewriting import is_rewritten
from astfx.torch_private import modules
from astfx.value import Value


def call(trace: Trace, target: Value, args: tuple[Value, ...], kwargs: dict[str, Value], why: str = "") -> GraphValue:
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


def report(trace: Trace, result: GraphValue, target: Value, why: str) -> None:
    name = (
        "a callable value"
        if isinstance(target, GraphValue)
        else objects.static_attribute(target, "__qualname__", type(target).__name__)
    )
    if trace.options.strict:
        trace.refuse(
            f"{name} would have to stay an opaque call: {why}", f"leave out strict=True; or {_as_leaf(trace, target)}"
        )
    trace.note("opaque", f"{name}: {why}", result.node)


def _as_leaf(trace: Trace, target: Value) -> str:
    """How the user can ask for this call to stay one node."""
    if path := trace.model.paths.get(id(target)):
        return f"pass leaf_modules=[{path!r}]"
    if objects.is_instance(target, (types.FunctionType, types.BuiltinFunctionType)):
        return "name it in leaf_functions"
    return fixes.wrap(trace.site())


def forget_state(trace: Trace) -> None:
    """Call after the node, since what the graph has written so far may be out of date now."""
    attribute_state.forget_all(trace)
    write_through.reload_all(trace)


def prepare(trace: Trace, callee: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> None:
    """Call before the node, so that whatever the callee shares with traced code lives in the graph."""
    arguments = _resolved(trace, (*args, *kwargs.values()))
    for module in structures.leaves((callee, arguments)):
        if objects.is_instance(module, nn.Module):
            attribute_state.publish_assigned(trace, module)
    if objects.is_instance(callee, nn.Module):
        _prepare_module(trace, callee, arguments, set())
    else:
        _prepare_call(trace, Reach(callee, arguments), set())


def prepare_loader(trace: Trace, reach: Reach) -> None:
    """Like `prepare`, for code that runs between calls of the model.

    What a `forward` of the model's changes is found when the model is traced, so those are not searched again.
    """
    _prepare_call(trace, reach, set(trace.model.paths))


def prepare_module(
    trace: Trace, module: nn.Module, with_own_hooks: bool = True, arguments: Iterable[Value] = ()
) -> bool:
    """Like `prepare`, for a call of the module. Says whether that runs any code that is not torch's."""
    return _prepare_module(trace, module, arguments, set(), with_own_hooks)


def _resolved(trace: Trace, arguments: Iterable[Value]) -> list[Value]:
    return [trace.resolve(each) for each in arguments if type(each) is not VarArgs]


def _prepare_module(
    trace: Trace, module: nn.Module, arguments: Iterable[Value], done: set[int], with_own_hooks: bool = True
) -> bool:
    """`done` has the ids of the modules that this call has been prepared for already."""
    attribute_state.publish_assigned(trace, module)
    callees: list[tuple[Value, nn.Module]] = []
    for each in module.modules() if modules.children(module) else (module,):
        if id(each) in done:
            continue
        done.add(id(each))
        is_python = not isinstance(each, ScriptModule)  # compiled code reaches nothing of Python's
        if is_python and ("forward" in vars(each) or not type(each).__module__.startswith("torch.")):
            callees.append((vars(each).get("forward", type(each).forward), each))
        if modules.has_forward_hooks(each) and (with_own_hooks or each is not module):
            hooks = (hook.function for hook in (*modules.pre_hooks(each), *modules.post_hooks(each)))
            callees += [(hook, each) for hook in hooks if not objects.is_torchs(hook)]
    for callee, owner in callees:  # the module may hand its arguments on to any of its children
        _prepare_call(trace, Reach(callee, [owner, *_resolved(trace, arguments)]), done)
    return bool(callees)


def _prepare_call(trace: Trace, reach: Reach, done: set[int]) -> None:
    for value in reach.from_outside:
        if not structures.is_atom(value):
            trace.provenance.add_root(value)
    for function, writes in reach.functions.items():
        _prepare_variables(trace, function, writes)
        if writes.changes_ranks:
            discovery.expect_ranks_to_change(trace)
    for owner in reach.objects.values():
        if assigned := reach.assigned_on(owner):
            _prepare_attributes(trace, owner, assigned)
        if objects.is_instance(owner, nn.Module) and id(owner) not in done and not _is_running(trace, owner):
            _prepare_module(trace, owner, reach.arguments, done)
    for container in reach.changed_containers():
        if trace.provenance.is_outside(container):
            lifting.move(trace, container)
    named = {name for writes in reach.functions.values() for name in writes.named}
    for change in trace.journal.touched_under(named).values():
        if isinstance(change.slot, (Global, Attribute)):
            discovery.plan_write(trace, change)  # the callee reads it, so it counts even if the model undoes it later


def _is_running(trace: Trace, module: nn.Module) -> bool:
    """Whether its `forward` is being traced, as that of `self` is in `helper(self, x)`. The helper will not call it."""
    path = trace.model.paths.get(id(module))
    return path == "" or any(path == entered for entered, _ in trace.tracer.module_stack.values())


def _prepare_variables(trace: Trace, function: types.FunctionType, writes: Writes) -> None:
    _prepare_globals(trace, function.__globals__, writes.globals)
    if writes.nonlocals and not is_rewritten(function.__code__):  # `lifting` deals with a closure made while tracing
        trace.provenance.add_root(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if name in writes.nonlocals and trace.provenance.is_outside(cell):
                discovery.make_variable(trace, Variable(cell, name, None))


def _prepare_globals(trace: Trace, scope: dict[str, Value], assigned: set[str]) -> None:
    for name, value in list(scope.items()) if assigned else ():
        if name in assigned or (ANYTHING in assigned and structures.is_atom(value) and not name.startswith("__")):
            discovery.make_variable(trace, Global(scope, name))


def _prepare_attributes(trace: Trace, owner: Value, assigned: set[str]) -> None:
    if objects.is_instance(owner, types.ModuleType):
        if not is_known_library(str(vars(owner).get("__name__")).partition(".")[0]):
            _prepare_globals(trace, structures.own_dict(owner), assigned)
        return
    is_class = objects.is_instance(owner, type)
    if not is_class and id(owner) not in trace.model.paths:
        is_open = objects.is_instance(owner, (nn.Module, threading.local)) or structures.is_record(owner)
        if not is_open or type(owner) in (list, dict, set) or not trace.provenance.is_outside(owner):
            return
    if is_class:
        for base in owner.__mro__ if not is_known_library(objects.package_of(owner)) else ():
            for name, value in vars(base).items():
                if attribute_state.may_be_assigned(name, value, assigned):
                    discovery.make_state(trace, base, name)
        return
    own = structures.attributes(owner)
    for name, value in own.items():
        if attribute_state.may_be_assigned(name, value, assigned):
            discovery.make_state(trace, owner, name)
    discovery.expect_attributes(trace, owner, assigned - own.keys())
