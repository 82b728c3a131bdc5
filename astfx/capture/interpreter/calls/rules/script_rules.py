"""The attributes and methods of a module from `torch.jit.script` or `torch.jit.trace`.

They live in C++, where the journal cannot undo a write, and where the module's compiled code may assign any of them. So
nothing of them is folded but the module's structure: each read, write and call is a node.
"""

from __future__ import annotations

import torch
from torch import nn

from astfx.capture.builder import lifting
from astfx.capture.interpreter.calls import opaque
from astfx.capture.interpreter.calls.rules.registry import rule
from astfx.capture.state import native
from astfx.capture.state.trace import Trace
from astfx.torch_private import modules
from astfx.value import Value


@rule(*(cls.__getattr__ for cls in modules.SCRIPT_CLASSES))
def _attribute(trace: Trace, module: nn.Module, name: str) -> Value:
    with trace.paused():
        value = native.run(getattr, module, name)
    if name in modules.parameters(module) or not modules.is_script_attribute(module, name):
        return value
    return lifting.call(trace, getattr, module, name)


@rule(*(cls.__setattr__ for cls in modules.SCRIPT_CLASSES))
def _assign(trace: Trace, module: nn.Module, name: str, value: Value) -> None:
    lifting.call(trace, setattr, module, name, value)


def call_method(method: torch.ScriptMethod, /, *args: Value, **kwargs: Value) -> Value:
    """Stands for `ScriptMethod.__call__`, which has no hash and so cannot have a rule."""
    return method(*args, **kwargs)


@rule(call_method)
def _call_method(trace: Trace, method: torch.ScriptMethod, /, *args: Value, **kwargs: Value) -> Value:
    """The node goes through the module where it can, so that a copy of the graph calls its own."""
    why = "it is a method of a TorchScript module"
    owner = next((each for each in trace.model.modules.values() if modules.owns_script_method(each, method)), None)
    if owner is None:
        return opaque.call(trace, method, args, kwargs, why)
    result = lifting.record(trace, "call_method", method.name, (owner, *args), kwargs, lifting.escape)
    trace.values.declare_unknown(result.node)
    trace.values.declare_type(result.node, None)
    opaque.report(trace, result, method, why)
    return result
