"""Private parts of torch's operator registry: schemas, tags and where functions live."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

_OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_NATIVE_HOMES = tuple(f"torch._C.{name}" for name in "_nn _linalg _fft _special _sparse".split())
_FUNCTIONAL_HOMES = ("torch.nn.functional", "torch.functional", "torch._lobpcg", "torch.signal.windows.windows")

Overload = torch._ops.OpOverload
FUSED_ENCODER_LAYER = "_transformer_encoder_layer_fwd"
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
    if not isinstance(target, (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)):
        return None
    name, home = target.__name__, getattr(target, "__module__", None)
    if isinstance(target, types.BuiltinFunctionType):
        is_torchs = home in _NATIVE_HOMES or getattr(torch._C._VariableFunctions, name, None) is target
    else:  # a decorator's wrapper claims the name and the module of what it wraps, so those prove nothing
        is_torchs = getattr(sys.modules[home] if home in _FUNCTIONAL_HOMES else torch.Tensor, name, None) is target
    return name if is_torchs else None


def type_text(kind: Any) -> str:
    """How a schema spells the type of an argument or a result, as in `Tensor[]`."""
    return kind.str()


def run_with_unknown_sizes(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], size: int) -> Any:
    """The result of a fake kernel that makes up symbols, on meta tensors and with `size` for each symbol."""
    from torch._subclasses.fake_tensor import FakeTensorMode  # these take a second to import
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def blank(tensor: torch.Tensor, device: str) -> torch.Tensor:
        shape = [each if isinstance(each, int) else size for each in tensor.shape]
        return torch.empty(shape, dtype=tensor.dtype, device=device)

    with FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False):
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: blank(tensor, "cpu"), (args, kwargs))
        result = run(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda tensor: blank(tensor, "meta"), result)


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
