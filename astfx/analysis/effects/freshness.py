"""Which calls surely give a result that shares no memory with their inputs."""

from __future__ import annotations

import functools
import operator
import types
from typing import Any

import torch
from torch import fx, nn

from astfx.analysis.effects import rules, schemas
from astfx.ir.nodes import calls
from astfx.torch_private import operators

_ARITHMETIC = frozenset(
    getattr(operator, name) for name in "add sub mul truediv floordiv mod pow matmul neg eq ne lt le gt ge".split()
)
_FUNCTIONS = (len, int, float, bool, isinstance, operator.not_, operator.is_, operator.is_not)
_ATTRIBUTES = ("shape", "dtype", "device", "ndim")
# The schema of a composite may hide that it returns an input, so only these are trusted.
_COMPOSITES = frozenset(
    "linear conv1d conv2d conv3d matmul layer_norm group_norm batch_norm softmax log_softmax max_pool2d square size "
    "dim numel item adaptive_avg_pool2d scaled_dot_product_attention".split()
)
_UNDECLARED_ALIASES = frozenset("dequantize index resize resize_as unsafe_split unsafe_split_with_sizes".split())
_LAYER_HOMES = frozenset(
    f"torch.nn.modules.{name}" for name in "linear conv batchnorm normalization activation pooling sparse loss".split()
)


def is_arithmetic(target: Any) -> bool:
    """Whether this is an operator whose result is fresh on tensors and numbers, though not on lists."""
    return isinstance(target, types.BuiltinFunctionType) and target in _ARITHMETIC


def of_call(node: fx.Node) -> bool:
    """For a call of a function or a method."""
    target = node.target
    if calls(node, *_FUNCTIONS):
        return True
    if target is getattr:
        return node.args[1] in _ATTRIBUTES
    name = target if isinstance(target, str) else operators.tensor_function_name(target)
    if name is None or "out" in node.kwargs or (node.op == "call_method" and not hasattr(torch.Tensor, name)):
        return False
    if isinstance(target, types.FunctionType) and schemas.bind(node, schemas.parameters_of(target)).get("inplace"):
        return False
    return _of_operation(name)


@functools.cache
def _of_operation(name: str) -> bool:
    if name in _COMPOSITES:
        return True
    if name in _UNDECLARED_ALIASES or name.startswith("_") or "sparse" in name:
        return False
    overloads = [
        overload
        for overload in schemas.tensor_overloads(name)
        if not any(each.is_out for each in operators.schema(overload).arguments)
    ]
    aliasing = any(each.alias_info for overload in overloads for each in operators.schema(overload).returns)
    return bool(overloads) and not aliasing and not any(map(operators.is_composite, overloads))


def of_layer(layer: nn.Module) -> bool:
    """For any call of this layer."""
    passes_input_on = isinstance(layer, nn.Identity) or vars(layer).get("inplace") or rules.has_hooks(layer)
    return type(layer).__module__ in _LAYER_HOMES and not passes_input_on
