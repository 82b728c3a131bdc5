"""Private parts of torch.onnx: its translations, its decompositions and its type promotion, for one operator at a time.

Importing this needs the `onnx` extra.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import onnxscript
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._prims_common import is_contiguous_or_false
from torch.onnx._internal.exporter import (
    _building,
    _constants,
    _core,
    _decomp,
    _ir_passes,
    _onnx_program,
    _registration,
    _tensors,
)
from torch.onnx._internal.fx.passes import type_promotion
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

__all__ = ["TorchDispatchMode"]

Operator = torch._ops.OpOverload

BASE_OPSET: int = _constants.TORCHLIB_OPSET
"""The translations are written for this opset, and converted afterwards."""
DEFAULT_OPSET: int = torch.onnx._constants.ONNX_DEFAULT_OPSET
IR_VERSION: int = _constants.ONNX_IR_VERSION

onnx_dtype: Callable[[torch.dtype], ir.DataType] = _core.torch_dtype_to_onnx_dtype
onnx_tensor: Callable[[Tensor], ir.TensorProtocol] = _core.TorchTensor
to_ort_value: Callable[[Tensor], Any] = _onnx_program._to_ort_value
from_ort_value: Callable[[Any], Tensor] = _onnx_program._from_ort_value
add_opset_imports: Callable[[ir.Model], None] = _ir_passes.add_opset_imports
is_contiguous: Callable[[Tensor], bool] = is_contiguous_or_false
"""Whether a fake tensor is contiguous for all sizes."""
need: Callable[[Any], None] = torch._check
"""Has the symbols' environment assume a test."""
need_true: Callable[[Tensor, str], None] = torch._assert_async
"""Fails with the message, at run time, unless the tensor's one element is true."""
complex_fft: Callable[..., Tensor] = torch.ops.aten._fft_c2c.default
innermost_mode: Callable[[], object] = _get_current_dispatch_mode
without_modes: Callable[[], contextlib.AbstractContextManager[object]] = _disable_current_modes


@contextlib.contextmanager
def whole_operators() -> Iterator[None]:
    """A dispatch mode sees `linear` and its like, which autograd would take apart first. Symbols work as indices."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), enable_python_dispatcher(), _NonStrictTorchFunctionHandler():
        yield


class Promotion(NamedTuple):
    """The dtypes that an operator's arguments must have, since ONNX promotes none."""

    args: Mapping[int, torch.dtype]
    kwargs: Mapping[str, torch.dtype]


@functools.cache
def _tables(opset: int, has_torchvision: bool) -> tuple[Any, dict[Any, Callable[..., Any]], Any]:
    """They take a second to make, and change only when a library that has translations brings its operators."""
    registry = _registration.ONNXRegistry.from_torchlib(opset)
    translated = set(_decomp.get_onnx_implemented_overloads(registry))
    return registry, _decomp.create_onnx_friendly_decomposition_table(translated), type_promotion.TypePromotionTable()


class Translator:
    """`custom` has the user's own translations, as for `torch.onnx.export`."""

    def __init__(self, opset: int, custom: Mapping[Any, Callable[..., Any]]) -> None:
        self.opset = max(opset, BASE_OPSET)
        self.functions: dict[ir.OperatorIdentifier, ir.Function] = {}
        self.custom = custom
        self._opset = onnxscript.values.Opset("", self.opset)
        self._registry, self._decompositions, self._promotions = _tables(
            self.opset, hasattr(torch.ops.torchvision, "nms")
        )

    def value(self, name: str) -> ir.Value:
        """A value of the class that the translations expect."""
        return _tensors.SymbolicTensor(self._opset, name)

    def translation(self, op: Operator, is_complex: bool) -> Callable[..., Any] | None:
        if op in self.custom and not is_complex:
            return self.custom[op]
        if op.namespace == "onnx":
            return functools.partial(self._onnx_operator, op)
        # torch.onnx always takes such an operator apart, so its translation is not to be relied on.
        if is_composite(op) and (op.is_view or torch.Tag.maybe_aliasing_or_mutating in op.tags):
            return None
        found = (each.onnx_function for each in self._registry.get_decomps(op) if each.is_complex == is_complex)
        return next(found, None)

    def _onnx_operator(self, op: Operator, *inputs: ir.Value | None, **attributes: Any) -> Any:
        name, version = _core._parse_onnx_op(op)
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        outputs = [self.value("") for _ in op._schema.returns]
        node = ir.node(name, inputs, attributes, outputs=outputs, version=version)
        _core.current_tracer.nodes.append(node)  # type: ignore[union-attr]
        return outputs if len(outputs) > 1 else outputs[0]

    def decomposition(self, op: Operator) -> Callable[..., Any] | None:
        """A function that computes the operator with others. It may return NotImplemented."""
        return op.decompose if is_composite(op) else self._decompositions.get(op)

    def promotion(self, op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Promotion:
        if (rule := self._promotions.get_rule(op.overloadpacket)) is None:
            return Promotion({}, {})
        found = rule.preview_type_promotion(args, kwargs)
        return Promotion(found.args_dtypes, found.kwargs_dtypes)

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[ir.Node]]:
        """The results of a translation, and its nodes. Tensors and symbols have been replaced by values already."""
        named = {name: -1 if name == "dtype" and each is None else _converted(each) for name, each in kwargs.items()}
        recorder: Any = _building.OpRecorder(self._opset, {})  # type: ignore[abstract]
        with onnxscript.evaluator.default_as(recorder):
            outer, _core.current_tracer = _core.current_tracer, recorder
            try:
                results = function(*map(_converted, args), **named)
            finally:
                _core.current_tracer = outer
        for key, used in recorder.functions.items():
            if key not in self.functions:
                is_ready = isinstance(used, ir.Function)
                self.functions[key] = used if is_ready else ir.serde.deserialize_function(used.to_function_proto())
        return results, recorder.nodes


def _converted(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return list(map(_converted, argument))
    if isinstance(argument, (torch.device, torch.memory_format, torch.layout)):
        return str(argument)
    return onnx_dtype(argument) if isinstance(argument, torch.dtype) else argument


def reference(op: Operator) -> Callable[..., Any]:
    """torch's way to compute the operator with others, which torch.onnx passes over if it has a translation."""
    return torch._decomp.decomposition_table.get(op) or op.decompose


@functools.cache
def is_composite(op: Operator) -> bool:
    """Whether torch itself computes the operator with others."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return key in op.py_kernels or (torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(key))


def overload_for(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Operator:
    """The overload of the same operator that takes these arguments."""
    return type_promotion.find_compatible_op_overload(op.overloadpacket, tuple(args), dict(kwargs))


def writes(op: Operator) -> bool:
    return op._schema.is_mutable


@functools.cache
def functional_form(op: Operator) -> tuple[Operator, str | None] | None:
    """For `add_` or `add.out`, the operator that returns what they write, and the keyword of `out` if they have one."""
    parameters = op._schema.arguments
    written = [each for each in parameters if each.alias_info and each.alias_info.is_write]
    if len(written) != 1 or torch.Tag.inplace_view in op.tags or str(written[0].type) != "Tensor":
        return None
    out = written[0].name if written[0].kwarg_only else None
    if out is None and written[0].name != parameters[0].name:
        return None
    wanted = [str(each.type) for each in parameters if each.name != out]
    name = op.overloadpacket.__name__.removesuffix("_")
    for spelling in (f"{name}_functional", name, name.replace("__i", "__") + "_"):
        packet = getattr(getattr(torch.ops, op.namespace), spelling, None)
        for twin in (getattr(packet, each) for each in packet.overloads()) if packet else ():
            if not writes(twin) and [str(each.type) for each in twin._schema.arguments] == wanted:
                return twin, out
    return None


def fake_tensor(
    mode: Any, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Several times as fast as `torch.empty_strided` under the fake mode."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        blank = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return torch._subclasses.FakeTensor(mode, blank, device)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)
