"""Private parts of torch's operator registry: schemas, tags and where functions live."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import fx

_OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_NATIVE_HOMES = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")
_FUNCTIONAL_HOMES = (
    "torch.nn.functional",
    "torch.functional",
    "torch._tensor",
    "torch._lobpcg",
    "torch.signal.windows",
)

set_grad_enabled = torch._C._set_grad_enabled
enter_autocast = torch.amp.autocast_mode._enter_autocast
exit_autocast = torch.amp.autocast_mode._exit_autocast
assert_async = torch._assert_async
unwrap_optional = torch.jit._unwrap_optional
ASSERTIONS = (torch._assert, torch._check, torch._check_index, torch._check_type, torch._check_value)


def as_operator(target: Any) -> Any:
    """The registered operator that a target is, or None. `torch.library.custom_op` returns a wrapper of one."""
    if isinstance(target, torch.library.CustomOpDef):
        return target._opoverload
    return target if isinstance(target, _OPERATOR_TYPES) else None


def overloads(operator: Any) -> list[Any]:
    if isinstance(operator, torch._ops.OpOverload):
        return [operator]
    return [getattr(operator, name) for name in operator.overloads()]


def schema(overload: Any) -> Any:
    return overload._schema


def qualified_name(operator: Any) -> tuple[str, str]:
    """The namespace and the name, without an overload's suffix."""
    name = operator._schema.name if isinstance(operator, torch._ops.OpOverload) else operator._qualified_op_name
    namespace, _, name = name.partition("::")
    return namespace, name


@functools.cache
def aten_overloads(name: str) -> list[Any]:
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    return overloads(packet) if isinstance(packet, torch._ops.OpOverloadPacket) else []


def tensor_function_name(target: Any) -> str | None:
    """The name of a function that torch offers for computing on tensors, as opposed to its other functions."""
    name, home = getattr(target, "__name__", None), getattr(target, "__module__", None) or ""
    if not isinstance(name, str):
        return None
    native = getattr(torch._C._VariableFunctions, name, None) is target or home in _NATIVE_HOMES
    if native or home.startswith(_FUNCTIONAL_HOMES) or getattr(torch.Tensor, name, None) is target:
        return name
    return None


def is_composite(overload: Any) -> bool:
    """Whether the operator is written in terms of others. Its schema may then hide that it returns an input."""
    try:
        return overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    except RuntimeError:  # an operator of TorchScript only
        return False


def is_declared_effectful(target: Any) -> bool:
    """Whether `torch.fx.has_side_effect` or torch's registry of effects lists the target."""
    if target in fx.node._side_effectful_functions:
        return True
    registry = sys.modules.get("torch._higher_order_ops.effects")
    if registry is None or not isinstance(target, torch._ops.OpOverload):
        return False
    return hasattr(registry, "_get_effect") and registry._get_effect(target) is not None


def is_declared_impure(module: torch.nn.Module) -> bool:
    return bool(getattr(module, "_is_impure", False))


def version(tensor: torch.Tensor) -> int:
    """A number that grows with each write to the tensor or to a view of it."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def defining_module(custom_op: Any) -> str:
    """The module that has to be imported for a `torch.library.custom_op` to exist."""
    return custom_op._init_fn.__module__
