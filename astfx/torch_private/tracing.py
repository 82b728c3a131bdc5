"""Private names that capture needs: fx's registry, operator schemas, and classes that torch does not export."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx import _symbolic_trace
from torch.utils._python_dispatch import TorchDispatchMode

without_torch_function = torch._C.DisableTorchFunction
OPERATOR_CLASSES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
HigherOrderOperator = torch._ops.HigherOrderOperator
TensorBase = torch._C.TensorBase
PLACEHOLDER_MARK = _symbolic_trace.PHBase
ASSERTS = (torch._assert,)
CHECKS = {
    torch._check: RuntimeError,
    torch._check_value: ValueError,
    torch._check_index: IndexError,
    torch._check_type: TypeError,
    torch._check_not_implemented: NotImplementedError,
}
AUTOWRAP_ATTRIBUTES = ("_autowrap_search", "_autowrap_function_ids")
check_with = torch._check_with
MODE_ENTRIES = (
    torch.overrides.TorchFunctionMode.__enter__,
    TorchDispatchMode.__enter__,
    torch._C._push_on_torch_function_stack,
    torch._C._push_on_torch_dispatch_stack,
)
"""The ways to put a function mode or a dispatch mode on torch's stacks."""
cond_operator = torch.ops.higher_order.cond
ScriptFunction = torch._C.ScriptFunction
TORCH_FUNCTION_TESTS = (
    torch._C._has_torch_function,
    torch._C._has_torch_function_unary,
    torch._C._has_torch_function_variadic,
)


def fx_wrapped_functions() -> Iterator[Any]:
    """What the names given to `torch.fx.wrap` stand for right now."""
    for (_, name), scope in list(_symbolic_trace._wrapped_fns_to_patch.items()):
        if name in scope:
            yield without_fx_patch(scope[name])


def without_fx_patch(function: Any) -> Any:
    """While a stock tracer runs, wrapped functions and `math` are replaced by recording stand-ins."""
    if type(function) is types.FunctionType and function.__code__.co_filename == _symbolic_trace.__file__:
        return vars(function).get("__wrapped__", function)
    return function


def autowrapped_ids(tracer: Any) -> set[int]:
    return getattr(tracer, "_autowrap_function_ids", set())


def python_behind(function: Any) -> Any:
    """The Python function that `torch.compile`, `torch.compiler.disable` or `torch.jit.script` stands in for."""
    if type(function) is types.MethodType:
        return python_behind(function.__func__)
    scope = function.__globals__ if type(function) is types.FunctionType else None
    if scope is not None and not str(scope.get("__name__")).startswith(("torch._dynamo", "torch._compile")):
        return None  # another decorator has only copied the attributes
    try:
        attributes = object.__getattribute__(function, "__dict__")  # this runs no `__getattr__` of the user's
    except AttributeError:
        return None
    return attributes.get("_torchdynamo_orig_callable") or attributes.get("_torchdynamo_inline")


def any_autocast() -> bool:
    return torch._C._is_any_autocast_enabled()


def rename_node(node: fx.Node, name: str) -> None:
    node.name = node.graph._graph_namespace.create_name(name, None)
    node.graph._graph_namespace._rename_object(node, node.name)


def describe_mode(manager: Any) -> tuple[str, tuple[Any, ...], dict[str, Any]] | None:
    """The kind and arguments with which `modes.enter_mode` makes a manager like this one."""
    if type(manager) in (torch.no_grad, torch.enable_grad):
        return type(manager).__name__, (), {}
    if type(manager) in (torch.set_grad_enabled, torch.inference_mode):
        return type(manager).__name__, (manager.mode,), {}
    if isinstance(manager, torch.autocast):
        options = {"dtype": manager.fast_dtype, "enabled": manager._enabled, "cache_enabled": manager._cache_enabled}
        return "autocast", (manager.device,), options
    if type(manager) is torch.profiler.record_function:
        return "record_function", (manager.name, manager.args), {}
    return ("device", (manager,), {}) if type(manager) is torch.device else None
