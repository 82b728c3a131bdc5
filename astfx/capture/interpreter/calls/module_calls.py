"""Calling and building modules.

A call of a module goes one of three ways. Take this model, where `block` is the user's class and `linear` is torch's:

    def forward(self, x):
        return nn.ReLU()(self.linear(self.block(x)))

1. `block` is *entered*: its hooks and its `forward` are traced, under its name in `nn_module_stack`.
2. `linear` is a *leaf*, and becomes one `call_module` node. The user's forward hooks on it are traced around that node,
   since they may write to variables that traced code reads. The graph then gets a copy of the layer without them.
3. The ReLU is *unregistered*: the graph has no name for it, so it is entered. With weights it would be a constant.

Where that would change the order of the hooks, they all stay on the leaf. A module that cannot be entered is recorded
like a leaf, and reported as opaque.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import NoReturn

import torch
from torch import fx, nn

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.interpreter.calls import hooks, opaque, recording, retracing, varargs
from astfx.capture.interpreter.calls.hooks import Args, Kwargs
from astfx.capture.interpreter.expressions import attributes, prelude
from astfx.capture.state import native, objects
from astfx.capture.state.recorder import overrides
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue
from astfx.ir.containers import call_watching_hooks
from astfx.ir.nodes import RESULT_OF
from astfx.ir.regions import Region
from astfx.randomness import own_draws_undone
from astfx.torch_private import modules
from astfx.torch_private.modules import Hook
from astfx.value import Value

_TORCH_LAYERS = ("torch.nn", "torch.ao.nn")


def is_torch_layer(module: nn.Module) -> bool:
    """torch.fx's rule for a leaf, less the layers that hold code of the user's."""
    if not type(module).__module__.startswith(_TORCH_LAYERS) or isinstance(module, nn.Sequential):
        return False
    return not modules.children(module) or all(type(each).__module__.startswith("torch.") for each in module.modules())


def is_named_leaf(wanted: Iterable[type[nn.Module] | nn.Module | str], module: nn.Module, path: str) -> bool:
    """Whether the option `leaf_modules` names the module, by its class, its identity or its path."""
    return any(
        isinstance(module, each) if isinstance(each, type) else each is module or each == path for each in wanted
    )


def is_leaf(trace: Trace, module: nn.Module, path: str) -> bool:
    """Whether calls of the module stay one node. A region of an earlier trace does, since it holds graphs."""
    if isinstance(module, Region) or (
        trace.options.leaf_modules and is_named_leaf(trace.options.leaf_modules, module, path)
    ):
        return True
    return trace.tracer.is_leaf_module(module, path)


def _why_opaque(trace: Trace, module: nn.Module) -> str:
    """Why the module cannot be entered, or "" if it can."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is a TorchScript module"
    if modules.has_backward_hooks(module):
        return "it has backward hooks"
    if module is not trace.model.root and objects.is_distributed(module):
        return "its call exchanges weights or gradients with other ranks"
    if trace.plan.opaque:
        return trace.plan.opaque.get(getattr(type(module).forward, "__code__", None), "")  # type: ignore[arg-type]
    return ""


def is_entered(trace: Trace, module: nn.Module) -> bool:
    """Whether it is a part of the model whose `forward` is traced."""
    path = trace.model.paths.get(id(module))
    return path is not None and not (path and is_leaf(trace, module, path)) and not _why_opaque(trace, module)


def custom_call(trace: Trace, module: nn.Module) -> Callable[..., Value] | None:
    """The `__call__` that the module's class has of its own, if that is to be traced; else None."""
    custom = type(module).__call__
    if custom in (*modules.CALL_IMPLEMENTATIONS, call_watching_hooks) or objects.is_torchs(custom):
        return None
    path = trace.model.paths.get(id(module))
    return None if path and is_leaf(trace, module, path) else custom


def call(trace: Trace, module: nn.Module, /, *args: Value, **kwargs: Value) -> Value:
    """Trace what `nn.Module.__call__` does, and give its result. The arguments may include a VarArgs."""
    if trace.reads is not None:
        trace.reads.note_call(module)
    if modules.without_compilation(module) is not module:
        return _compiled(trace, module, args, kwargs)
    path, tracer = trace.model.paths.get(id(module)), trace.tracer
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        trace.refuse(
            f"the lazy module {path or type(module).__name__!r} has no parameters yet",
            "run the model once before tracing it",
        )
    if not path:
        return (_root if path == "" else _unregistered)(trace, module, args, kwargs)
    if overrides(tracer, "path_of_module"):
        path = tracer.path_of_module(module)
    why = ""
    if is_leaf(trace, module, path) or (why := _why_opaque(trace, module)):
        return _hooked_leaf(trace, module, path, why, args, kwargs)
    return _entered(trace, module, path, args, kwargs)


def _compiled(trace: Trace, wrapper: nn.Module, args: Args, kwargs: Kwargs) -> Value:
    """What `torch.compile` returns is a module with hooks of its own, whose `forward` calls the module inside."""
    inner, path = modules.without_compilation(wrapper), trace.model.paths.get(id(wrapper))
    if modules.has_backward_hooks(wrapper):
        if inner is trace.model.root:
            _refuse_backward_hooks(trace)
        if path:
            return _hooked_leaf(trace, wrapper, path, "it has backward hooks", args, kwargs)
        return opaque.call(trace, wrapper, args, kwargs, "it has backward hooks")
    return _with_hooks(trace, wrapper, inner, args, kwargs)


def _refuse_backward_hooks(trace: Trace) -> NoReturn:
    trace.refuse("the root module has backward hooks", "remove them, and register them on the graph")


def _root(trace: Trace, module: nn.Module, args: Args, kwargs: Kwargs) -> Value:
    if modules.has_backward_hooks(module):
        _refuse_backward_hooks(trace)
    return run(trace, module, args, kwargs)


def _entered(trace: Trace, module: nn.Module, path: str, args: Args, kwargs: Kwargs) -> Value:
    trace.model.entered[path] = module
    outer, trace.stack_traces.callers = trace.stack_traces.callers, (sys._getframe(), trace.stack_traces.current())
    try:
        return _on_module_stack(
            trace, module, path, lambda *args, **kwargs: run(trace, module, args, kwargs), args, kwargs
        )
    finally:
        trace.stack_traces.callers = outer


def _hooked_leaf(trace: Trace, leaf: nn.Module, path: str, why: str, args: Args, kwargs: Kwargs) -> Value:
    """Record the leaf, and trace around its node those hooks that need not stay on it."""
    if not modules.has_forward_hooks(leaf) and not trace.python.hooks:
        return _leaf(trace, leaf, path, why, args, kwargs)
    if trace.python.hooks and any(trace.python.hooks.get(id(inner)) for inner in leaf.modules() if inner is not leaf):
        trace.unsupported("a hook is registered inside a layer that stays one call")
    can_unhook = not trace.plan.hooks_stay and not why and hooks.is_traceable_around(leaf)

    def stays(hook: Hook) -> bool:
        return not can_unhook or objects.is_torchs(hook.function)

    if not hooks.registered_fit_around(trace, leaf, stays):
        if why or modules.has_backward_hooks(leaf) or not is_torch_layer(leaf):
            trace.unsupported("a hook is registered between those of a layer that stays one call")
        return _entered(trace, leaf, path, args, kwargs)  # then all its hooks are traced, in their order
    before, after = (
        [hook for hook in listed(leaf) if not stays(hook)] for listed in (modules.pre_hooks, modules.post_hooks)
    )
    if before or after:
        trace.model.unhooked[id(leaf)] = leaf
    hooks.with_registered(trace, leaf, before, after)
    if not before and not after:
        return _leaf(trace, leaf, path, why, args, kwargs)
    record = _Call(lambda *args, **kwargs: _leaf(trace, leaf, path, why, args, kwargs))
    return trace.call(prelude.call_with_hooks, leaf, record, before, after, args, kwargs)


class _Call(structures.Internal):
    """A function of the tracer's that rewritten code calls as it is, also with a VarArgs."""

    def __init__(self, function: Callable[..., Value]) -> None:
        self._function = function

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        return self._function(*args, **kwargs)


def _on_module_stack(
    trace: Trace, module: nn.Module, path: str, forward: Callable[..., Value], args: Args, kwargs: Kwargs
) -> Value:
    """Call `forward` so that its nodes name this module in their `nn_module_stack`, as in torch.fx."""
    tracer = trace.tracer
    scope, stack = tracer.scope, tracer.module_stack
    outer, depth = (scope.module_path, scope.module_type), len(stack)
    try:
        if overrides(tracer, "call_module"):
            return _through_tracer(trace, module, forward, args, kwargs)
        calls = tracer.num_calls.get(path, 0)
        tracer.num_calls[path] = calls + 1
        scope.module_path, scope.module_type = path, type(module)
        key = f"{path}@{calls}" if calls else path
        stack[key] = (path, type(module))
        result = forward(*args, **kwargs)
        if forward != trace.emit:
            _mark_result(result, key)
        return result
    finally:
        scope.module_path, scope.module_type = outer
        while len(stack) > depth:
            stack.popitem()


def _mark_result(result: Value, key: str) -> None:
    """A block's result need not be its last node, and tools that cut a graph at a block have to know which it is."""
    for position, value in enumerate(result if type(result) in (tuple, list) else (result,)):
        if type(value) is GraphValue:
            value.node.meta[RESULT_OF] = {key: position, **value.node.meta.get(RESULT_OF, {})}


def _through_tracer(
    trace: Trace, module: nn.Module, forward: Callable[..., Value], args: Args, kwargs: Kwargs
) -> Value:
    """Let a subclass's `call_module` make the call. It may add nodes of its own, which `sweep` takes in."""

    def swept(*args: Value, **kwargs: Value) -> Value:
        trace.sweep()
        return forward(*adopted(trace, args), **adopted(trace, kwargs))

    result = trace.tracer.call_module(module, swept, args, kwargs)
    trace.sweep()
    return adopted(trace, result)


def adopted(trace: Trace, value: Value) -> Value:
    """The value with graph values in place of the proxies that a tracer's own code made."""
    if isinstance(value, fx.Proxy) and not isinstance(value, GraphValue):
        node = value.node
        trace.sweep()
        return GraphValue(node, trace.tracer)
    if isinstance(value, (tuple, list, dict)) and any(
        isinstance(leaf, fx.Proxy) and not isinstance(leaf, GraphValue) for leaf in structures.leaves(value)
    ):
        if isinstance(value, dict):
            return type(value)({key: adopted(trace, item) for key, item in value.items()})
        converted = [adopted(trace, item) for item in value]
        return structures.like(value, converted) if isinstance(value, tuple) else converted
    return value


def _leaf(trace: Trace, module: nn.Module, path: str, why: str, args: Args, kwargs: Kwargs) -> Value:
    """Record the `call_module` node. `why` is the reason for which the call is opaque, or "" for a true leaf."""
    trace.model.whole[id(module)] = module
    with_own_hooks = id(module) not in trace.model.unhooked
    runs_python = opaque.prepare_module(trace, module, with_own_hooks, (*args, *kwargs.values()))
    is_torch = type(module).__module__.startswith(_TORCH_LAYERS) and "forward" not in vars(module)
    result = _record_leaf(trace, module, path, lifting.operand if is_torch else lifting.escape, args, kwargs)
    if type(result) is GraphValue and result.node.op == "call_module":
        if is_torch and _is_as_built(trace, module):
            trace.values.declare_layer(result.node, module)
        else:
            trace.values.declare_unknown(result.node)
    if runs_python or modules.has_forward_hooks(module):  # torch's own hooks assign the weight
        opaque.forget_state(trace)
    if why:
        opaque.report(trace, result, module, why)
    return result


def _record_leaf(trace: Trace, module: nn.Module, path: str, lift: lifting.Lift, args: Args, kwargs: Kwargs) -> Value:
    if recording.has_varargs(args, kwargs):
        return recording.function(trace, module, args, kwargs, lift)
    lifted = tuple([lift(trace, item) for item in args]), {name: lift(trace, item) for name, item in kwargs.items()}
    if not overrides(trace.tracer, "call_module"):
        return _on_module_stack(trace, module, path, trace.emit, ("call_module", path, *lifted), {})

    def forward(*args: Value, **kwargs: Value) -> Value:
        return lifting.record(trace, "call_module", path, args, kwargs)

    trace.prepare_for_error()
    return _on_module_stack(trace, module, path, forward, trace.value_of(lifted[0]), dict(trace.value_of(lifted[1])))


def _is_as_built(trace: Trace, layer: nn.Module) -> bool:
    """Whether running the layer on meta tensors tells the type and rank of its results.

    It does not if the model assigns one of the layer's settings, or if a hook that stays on it may replace the result.
    """
    if any(name != "training" for name in trace.plan.state_names.get(id(layer), ())):
        return False
    if not modules.has_forward_hooks(layer) or id(layer) in trace.model.unhooked:
        return True
    return all(objects.is_torchs(hook.function) for hook in modules.post_hooks(layer))


def run(trace: Trace, module: nn.Module, args: Args, kwargs: Kwargs) -> Value:
    """Trace the module's hooks and its `forward`."""
    forward = attributes.get(trace, module, "forward")
    if hasattr(type(forward), "__astfx_method_of__"):  # a decorated instance's, which its shallow copies hold too
        forward = forward.__astfx_method_of__(module)
    if modules.has_global_hooks():
        trace.refuse("a hook is registered for all modules", "remove it while tracing")
    if isinstance(module, fx.GraphModule):
        return retracing.with_scopes(trace, module, lambda: _with_hooks(trace, module, forward, args, kwargs))
    return _with_hooks(trace, module, forward, args, kwargs)


def _with_hooks(trace: Trace, module: nn.Module, forward: Callable[..., Value], args: Args, kwargs: Kwargs) -> Value:
    if not modules.has_forward_hooks(module) and id(module) not in trace.python.hooks:
        return trace.stager.starred(forward)(*args, **kwargs)
    before, after = modules.pre_hooks(module), modules.post_hooks(module)
    hooks.with_registered(trace, module, before, after)
    kwargs = varargs.as_mapping(trace, kwargs) if varargs.has_optional(kwargs) else kwargs
    return trace.call(prelude.call_with_hooks, module, forward, before, after, args, kwargs)


def _has_own_tensors(module: nn.Module) -> bool:
    return any(item is not None for table in (modules.parameters, modules.buffers) for item in table(module).values())


def _unregistered(trace: Trace, module: nn.Module, args: Args, kwargs: Kwargs) -> Value:
    """A module that is no part of the model: one made on the spot, or kept in a plain list or a global."""
    if modules.has_backward_hooks(module):
        return opaque.call(trace, module, args, kwargs, "it has backward hooks")
    if (
        not is_torch_layer(module)
        or not any(map(_has_own_tensors, module.modules()))
        or trace.python.hooks.get(id(module))
    ):
        return run(trace, module, args, kwargs)
    runs_python = opaque.prepare_module(trace, module)
    result = recording.function(trace, module, args, kwargs)
    if runs_python:
        opaque.forget_state(trace)
        return result
    trace.values.declare_layer(result.node, module)
    return result


def build_layer(trace: Trace, cls: type[nn.Module], args: Args, kwargs: Kwargs) -> Value:
    """One of torch's layers. If it has weights, each call of the model draws new ones, so the graph has to as well."""
    if not objects.holds_dynamic((args, kwargs), kinds=fx.Proxy):
        with trace.paused(), own_draws_undone():
            module = native.run(cls, *args, **kwargs)
        given = {
            id(each)
            for leaf in structures.leaves((args, kwargs))
            if isinstance(leaf, nn.Module)
            for each in leaf.modules()
        }
        if not any(id(each) not in given and _has_own_tensors(each) for each in module.modules()):
            return trace.provenance.new(module)
    built = lifting.record(trace, "call_function", cls, args, kwargs, lifting.escape)
    trace.values.declare_type(built.node, cls)
    trace.values.declare_unknown(built.node)
    return built
