"""What the methods of `nn.Module` do while tracing."""

from __future__ import annotations

import functools

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from astfx.capture.builder import lifting
from astfx.capture.builder.side_effects import attribute_state
from astfx.capture.builder.side_effects.discovery import make_state
from astfx.capture.interpreter.calls import hooks, module_calls
from astfx.capture.interpreter.calls.rules.registry import RULES, rule
from astfx.capture.interpreter.expressions import attributes
from astfx.capture.state import native
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, GraphValue
from astfx.ir import ops
from astfx.torch_private import modules
from astfx.value import Value

_KEEP_DTYPES = ("cpu", "cuda")
_OF_GRADIENTS = ("requires_grad_", "zero_grad")

for _implementation in modules.CALL_IMPLEMENTATIONS:
    RULES[_implementation] = module_calls.call
RULES[nn.Module.register_forward_hook] = functools.partial(hooks.register, is_pre=False)
RULES[nn.Module.register_forward_pre_hook] = functools.partial(hooks.register, is_pre=True)
RULES[nn.Module.__setattr__] = attributes.assign_on_module
RULES[nn.Module.__delattr__] = lambda trace, module, name: attributes.store(trace, module, name, UNBOUND)


@rule(nn.Module.__getattr__)
def _module_attribute(trace: Trace, module: nn.Module, name: str) -> Value:
    value = attributes.of_tables(trace, module, name)
    if value is UNBOUND:
        attributes.throw_missing(module, name)
    return value


@rule(nn.Module.__init__)
def _module_init(trace: Trace, module: nn.Module, *args: Value, **kwargs: Value) -> None:
    with trace.paused():
        nn.Module.__init__(module, *args, **kwargs)


@rule(nn.Module.add_module, nn.Module.register_module)
def _add_module(trace: Trace, module: nn.Module, name: str, child: Value) -> None:
    attributes.store(trace, module, name, child, modules.children(module))


@rule(nn.Module.register_parameter)
def _register_parameter(trace: Trace, module: nn.Module, name: str, param: Value) -> None:
    attributes.store(trace, module, name, param, modules.parameters(module))


@rule(nn.Module.register_buffer)
def _register_buffer(trace: Trace, module: nn.Module, name: str, tensor: Value, persistent: Value = True) -> None:
    """A new buffer of the model's is registered when the graph runs, so that it gets into `state_dict` as in eager."""
    if id(module) not in trace.model.paths or name in modules.buffers(module):
        attributes.store(trace, module, name, tensor, modules.buffers(module))
        return
    make_state(trace, module, name)
    trace.emit(
        "call_method",
        "register_buffer",
        (lifting.state_owner(trace, module), name, lifting.operand(trace, tensor), persistent),
    )
    trace.remember((id(module), name), tensor)


@rule(nn.Module.children)
def _children(trace: Trace, module: nn.Module) -> Value:
    """torch's version hashes them, which a layer that the graph makes does not allow."""
    attributes.note_members(trace, module)
    children = {id(child): child for child in modules.children(module).values() if child is not None}
    return trace.call(iter, list(children.values()))


def _listing(name: str) -> None:
    """Register the rule for `parameters`, `named_modules` or another method that lists a module's parts."""

    @rule(getattr(nn.Module, name))
    def listed(trace: Trace, module: nn.Module, *args: Value, **kwargs: Value) -> Value:
        """A tensor that the model assigns is read now, since its name may mean another by the time that it is used."""

        def current(tensor: Value) -> Value:
            place = trace.model.places.get(id(tensor))
            is_state = place is not None and attribute_state.is_state(trace, place.owner, place.name)
            return trace.value_of(lifting.tensor(trace, tensor)) if is_state else tensor

        for each in module.modules() if trace.reads is not None and id(module) in trace.model.paths else ():
            attributes.note_members(trace, each)
        for each in module.modules() if trace.python.written and "buffers" in name else ():
            for key in trace.python.written.get(id(each), set()) & modules.buffers(each).keys():
                if id(each) in trace.model.paths and isinstance(modules.buffers(each)[key], GraphValue):
                    make_state(trace, each, key)  # torch hashes the buffers, which a graph value does not allow
        found = native.run(getattr(nn.Module, name), module, *args, **kwargs)
        if not trace.plan.state or "parameters" not in name and "buffers" not in name:
            return trace.provenance.new(found)
        rows = [(row[0], current(row[1])) if type(row) is tuple else current(row) for row in native.run(list, found)]
        return trace.call(iter, rows)


def _conversion(name: str) -> None:
    """Register the rule for `to`, `half` or a like method. On a module that outlives the call, it is an effect."""

    @rule(getattr(nn.Module, name))
    def convert(trace: Trace, module: nn.Module, *args: Value, **kwargs: Value) -> Value:
        if id(module) not in trace.model.paths and not trace.provenance.is_outside(module):
            _convert_parts(trace, module, name, args, kwargs)
        elif any(True for _ in module.parameters()) or any(True for _ in module.buffers()):
            attribute_state.publish_assigned(trace, module)
            if name not in _OF_GRADIENTS:
                _expect_new_buffers(trace, module)
                trace.tensors.dtypes_change |= name not in _KEEP_DTYPES
            lifting.record(trace, "call_method", name, (module, *args), kwargs)
            attribute_state.forget_all(trace)
        return None if name == "zero_grad" else module


def _expect_new_buffers(trace: Trace, module: nn.Module) -> None:
    """A conversion changes a parameter in place, but replaces a buffer."""
    for each in module.modules():
        for name, buffer in modules.buffers(each).items():
            if buffer is not None:
                make_state(trace, each, name)


def _convert_parts(trace: Trace, module: nn.Module, name: str, args: hooks.Args, kwargs: hooks.Kwargs) -> None:
    """For a module that was built in this call, and may hold graph values."""
    for child in modules.children(module).values():
        if child is not None:
            trace.stager.method(child, name)(*args, **kwargs)
    for table in (modules.parameters(module), modules.buffers(module)):
        for key, tensor in list(table.items()):
            if isinstance(tensor, (GraphValue, Tensor)):
                converted = lifting.call(trace, ops.converted, tensor, name, *args, **kwargs)
                trace.values.declare_type(converted.node, Tensor)
                attributes.store(trace, module, key, converted, table)


for _name in "parameters named_parameters buffers named_buffers modules named_modules named_children".split():
    _listing(_name)
for _name in ("to", "float", "double", "half", "bfloat16", "type", *_KEEP_DTYPES, *_OF_GRADIENTS):
    _conversion(_name)
RULES[nn.RNNBase.flatten_parameters] = lambda trace, module: None  # it only lays the weights out for cuDNN


@rule(RemovableHandle.remove)
def _remove_hook(trace: Trace, handle: RemovableHandle) -> None:
    """For a hook from before the trace. Those that the call itself registers have a `hooks.Handle`."""
    if not isinstance(handle, RemovableHandle) or handle.id in (handle.hooks_dict_ref() or ()):
        trace.refuse("the model removes a hook, so its calls differ from each other", "run it once before tracing it")
