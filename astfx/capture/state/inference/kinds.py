"""The types of nodes' values, as far as they follow from the operation alone.

These rules cost next to nothing, so they run for every node. A type is *presumed* when it holds only if an input of
unknown type is a tensor: good enough to say that a value is not None or is a size, but not to answer `isinstance`.
"""

from __future__ import annotations

import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from astfx.ir import checks, ops
from astfx.torch_private import tracing

SOMETHING = object
"""The type of a value that is only known not to be None."""

NUMBERS = (bool, int, float)
PLAIN = frozenset({*NUMBERS, str, torch.Size, torch.dtype, torch.device, range, slice, type})
"""Immutable types that are no tensor."""

_names = str.split
COMPARISONS = frozenset(getattr(operator, name) for name in _names("eq ne lt le gt ge"))
_BINARY = _names("add sub mul matmul truediv floordiv mod pow lshift rshift and_ or_ xor")
IN_PLACE = {getattr(operator, "i" + name.rstrip("_")): getattr(operator, name) for name in _BINARY}
ARITHMETIC = frozenset(getattr(operator, name) for name in (*_BINARY, "neg", "pos", "invert", "abs"))
DIVISIONS = frozenset({operator.truediv, operator.floordiv, operator.mod})

_ATTRIBUTES: dict[str, type] = {
    "shape": torch.Size, "ndim": int, "dtype": torch.dtype, "device": torch.device,
    **dict.fromkeys(_names("requires_grad is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_leaf"), bool),
    **dict.fromkeys(_names("T mT H mH data real imag"), Tensor),
}  # fmt: skip
_METHODS: dict[str, type] = {
    **dict.fromkeys(_names("dim ndimension numel nelement element_size"), int),
    **dict.fromkeys(_names("is_floating_point is_complex is_contiguous equal allclose"), bool),
    **dict.fromkeys(_names("float double half bfloat16 long int short bool byte char cpu cuda new to"), Tensor),
    **dict.fromkeys(_names("item tolist numpy type split chunk unbind max min topk sort nonzero"), SOMETHING),
}
_FUNCTIONS: dict[Any, type] = {
    **{
        cls: cls
        for cls in (bool, int, float, str, list, tuple, dict, set, range, slice, type, torch.Size, torch.device)
    },
    **dict.fromkeys((operator.not_, operator.is_, operator.is_not, operator.contains, isinstance, issubclass), bool),
    **dict.fromkeys((hasattr, callable, ops.has_state, torch.is_floating_point, torch.is_complex), bool),
    **dict.fromkeys((len, operator.index, math.ceil, math.floor, checks.check_index, checks.check_key), int),
    **dict.fromkeys((checks.handler_for, torch.numel), int),
    **dict.fromkeys((math.sqrt, math.log, math.log2, math.exp, math.pow), float),
    **dict.fromkeys((ops.text, repr), str),
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.from_numpy, torch.einsum, torch.Tensor), Tensor),
    **dict.fromkeys((torch.finfo, torch.iinfo, ops.sequence), SOMETHING),
    sorted: list,
}
_SEVERAL_OUTPUTS = (nn.RNNBase, nn.LSTMCell, nn.MultiheadAttention, nn.AdaptiveLogSoftmaxWithLoss, nn.Identity)


@functools.cache
def _method_kind(name: str) -> type | None:
    if name in _METHODS:
        return _METHODS[name]
    return Tensor if hasattr(Tensor, name) and tracing.always_returns_one_tensor(f"aten::{name}") else None


@functools.lru_cache(maxsize=4096)
def _function_kind(function: Any) -> type | None:
    name = getattr(function, "__name__", "")
    if isinstance(function, types.BuiltinFunctionType) and tracing.is_tensor_function(function):
        return Tensor if name != "nonzero" and tracing.always_returns_one_tensor(f"aten::{name}") else None
    if getattr(function, "__module__", None) == "torch.nn.functional":
        return SOMETHING if "max_pool" in name or "attention_forward" in name else Tensor
    return None


def module_kind(module: nn.Module) -> type | None:
    if isinstance(module, _SEVERAL_OUTPUTS) or vars(module).get("return_indices"):
        return None
    return Tensor if type(module).__module__.startswith("torch.nn.modules.") else None


def kind_of_object(value: Any) -> type:
    return Tensor if isinstance(value, Tensor) else type(value)


def is_shape(argument: Any) -> bool:
    """Whether the value is a tensor's shape, or a slice of one."""
    while isinstance(argument, fx.Node) and argument.target is operator.getitem and type(argument.args[1]) is slice:
        argument = argument.args[0]
    if not isinstance(argument, fx.Node):
        return False
    is_size_call = argument.target == "size" and len(argument.args) == 1 and not argument.kwargs
    return is_size_call or (argument.target is getattr and argument.args[1:] == ("shape",))


def is_size(argument: Any, depth: int = 8) -> bool:
    """Whether the value is a size, or a sum or product of sizes, and so is never negative."""
    if not isinstance(argument, fx.Node):
        return type(argument) is int and argument >= 0
    target, args = argument.target, argument.args
    if target is operator.getitem:
        return is_shape(args[0]) and type(args[1]) is int
    if target is operator.add or target is operator.mul or target is operator.floordiv:
        return depth > 0 and all(is_size(each, depth - 1) for each in args)
    return target is len or target == "numel" or (target == "size" and len(args) == 2)


class Kinds:
    def __init__(self) -> None:
        self.types: dict[fx.Node, type] = {}
        self.presumed: set[fx.Node] = set()

    def of(self, argument: Any) -> type | None:
        """The type of a node argument's value, presumed or not."""
        if type(argument) is fx.Node:
            return self.types.get(argument)
        return next((base for base in (list, dict) if isinstance(argument, base)), type(argument))

    def sure(self, argument: Any) -> type | None:
        kind = self.of(argument)
        return None if kind is SOMETHING or (type(argument) is fx.Node and argument in self.presumed) else kind

    def set(self, node: fx.Node, kind: type | None, presumed: bool = False) -> None:
        if kind is not None:
            self.types[node] = kind
            if presumed:
                self.presumed.add(node)

    def common(self, arguments: list[Any]) -> tuple[type | None, bool]:
        """The type that all have, and whether it is presumed."""
        found = {self.of(argument) for argument in arguments}
        if len(found) == 1:
            return found.pop(), any(self.sure(argument) is None for argument in arguments)
        return (None if not found or None in found or type(None) in found else SOMETHING), False

    def infer(self, node: fx.Node) -> None:
        target, args = node.target, node.args
        if node.op == "call_method":
            if self.of(args[0]) in (Tensor, None, SOMETHING):
                sized = int if len(args) > 1 or node.kwargs else torch.Size
                self._derive(node, sized if target == "size" else _method_kind(target), args[0])
        elif node.op == "call_function" and type(target).__hash__ is not None:
            if target in _RULES:
                _RULES[target](self, node)
            else:
                self.set(node, _FUNCTIONS.get(target) or _function_kind(target))

    def _derive(self, node: fx.Node, kind: type | None, source: Any) -> None:
        self.set(node, kind, self.sure(source) is None)

    def _attribute(self, node: fx.Node) -> None:
        if len(node.args) == 2:
            owner, name = node.args
            if self.of(owner) in (Tensor, None, SOMETHING):
                self._derive(node, _ATTRIBUTES.get(name), owner)  # type: ignore[arg-type]
            elif self.of(owner) is torch.device and name == "type":
                self._derive(node, str, owner)

    def _item(self, node: fx.Node) -> None:
        owner, key = node.args
        kind = self.of(owner)
        if (kind is Tensor and self.of(key) is not str) or (
            kind in (torch.Size, tuple, list) and self.of(key) is slice
        ):
            self._derive(node, kind, owner)
        elif kind in (torch.Size, range) and self.of(key) is int:
            self._derive(node, int, owner)

    def _operator(self, node: fx.Node) -> None:
        target, found = IN_PLACE.get(node.target, node.target), [self.of(argument) for argument in node.args]
        kind: type = SOMETHING
        presumed = any(self.sure(argument) is None for argument in node.args)
        if Tensor in found:
            kind, presumed = Tensor, presumed or not all(each is Tensor or each in NUMBERS for each in found)
        elif target in COMPARISONS:
            kind = bool if all(each in PLAIN or each in (tuple, list, type(None)) for each in found) else SOMETHING
        elif all(each in NUMBERS for each in found):
            kind = _number_kind(target, found, node.args[-1])
        elif target is operator.add and found[0] in (torch.Size, list, str):
            kind = found[0]
        self.set(node, kind, presumed)

    def _either(self, node: fx.Node) -> None:
        options = list(node.args[1:] if node.target is ops.choose else node.args)
        if len(options) > 1:
            self.set(node, *self.common(options))


def _number_kind(target: Any, found: list[Any], right: Any) -> type:
    if target is operator.pow:
        return (float if float in found else int) if type(right) is int and right >= 0 else SOMETHING
    if target is operator.truediv or float in found:
        return float
    is_logical = target in (operator.and_, operator.or_, operator.xor) and int not in found
    return bool if is_logical else int


_RULES: dict[Any, Callable[[Kinds, fx.Node], None]] = {
    getattr: Kinds._attribute,
    operator.getitem: Kinds._item,
    **dict.fromkeys((*ARITHMETIC, *COMPARISONS, *IN_PLACE, abs), Kinds._operator),
    **dict.fromkeys((min, max, ops.choose), Kinds._either),
}
