"""The ONNX value of each fake tensor, which in-place writes and views make a changing one.

    row = y[t]          row = Gather(y, t)
    row += 1            y2 = ScatterElements(y, t, Add(row, 1))
    return y.sum()      ReduceSum(y2)

A write goes back through the views to the tensor that owns the memory. Other views of it are made again when they are
next read.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from astfx.lowering.onnx.writer import Writer
from astfx.lowering.refusing import Refusal
from astfx.torch_private import translation
from astfx.torch_private.translation import Operator
from astfx.value import Value

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.alias.default)


class View(NamedTuple):
    """A tensor that is `op(base, *args, **kwargs)`."""

    op: Operator
    base: Tensor
    args: tuple[Value, ...]
    kwargs: Mapping[str, Value]

    def of(self, base: Tensor) -> Tensor:
        return self.op(base, *self.args, **self.kwargs)

    def written(self, new: Tensor) -> Tensor:
        """The base with these numbers in the view's place."""
        base = self.base
        if self.op in _RESHAPES:
            return new.view(base.shape)
        if self.op in (aten.transpose.int, aten.t.default):
            return self.of(new)
        if self.op is aten.select.int:
            return aten.select_scatter(base, new, *self.args)
        if self.op is aten.slice.Tensor:
            return aten.slice_scatter(base, new, *self.args)
        if new.dtype != base.dtype or self.op is aten.as_strided.default:
            raise Refusal(f"a write through the view {self.op}", "build the result from its parts instead")
        positions = self.of(torch.arange(base.numel(), device=base.device).view(base.shape))
        return base.view(-1).index_put([positions.view(-1)], new.view(-1)).view(base.shape)


class Memory:
    """`names` has the model's names for its tensors, by id. `run` calls a function and translates its operators."""

    def __init__(self, writer: Writer, names: Mapping[int, str], run: Callable[..., Tensor]) -> None:
        self.weights: list[ir.Value] = []
        self.writes = 0
        self._writer, self._names, self._run = writer, names, run
        self._tensors: dict[int, Tensor] = {}  # keeps them alive, so that their ids stay their own
        self._views: dict[int, View] = {}
        self._twins: dict[Hashable, Tensor] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def twin(self, tensor: Tensor) -> Tensor:
        """The fake tensor for a real one. Its value is an initializer of the main graph."""
        if translation.is_fake(tensor):
            return tensor
        with translation.without_modes():
            if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
                raise Refusal("a weight that is sparse, quantized or without data", "make it a dense tensor")
            key = tensor.data_ptr(), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_conj()
            if key not in self._twins:
                twin = self._twins[key] = self._writer.sizes.tensor(tensor.shape, tensor)
                twin.requires_grad = tensor.requires_grad  # the model may read it
                self.weights.append(value := self._writer.value(twin))
                value.name = self._names.get(id(tensor), f"constant_{len(self.weights)}")
                real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
                value.const_value = translation.onnx_tensor(real.detach())
                self._tensors |= {id(tensor): tensor, id(twin): twin}
                self._writer.root.known[id(twin)] = value, None
        return self._twins[key]

    def changed_weights(self) -> list[str]:
        return [
            str(value.name) for value, twin in zip(self.weights, self._twins.values()) if self.read(twin) is not value
        ]

    def add(self, tensor: Tensor, value: ir.Value, view: View | None = None) -> Tensor:
        """Note a new tensor, and where the new symbols in its shape come from."""
        self._tensors[id(tensor)] = tensor
        if view is not None:
            self._views[id(tensor)] = view
            if view.base.requires_grad and (tensor.is_floating_point() or tensor.is_complex()):
                tensor.requires_grad = True
        self._writer.bind_sizes(tensor, value)
        self._set(tensor, value)
        return tensor

    def read(self, tensor: Tensor) -> ir.Value:
        value, source = self._writer.scope.known[id(tensor)]
        if (view := self._views.get(id(tensor))) and self.read(view.base) is not source:
            self._set(tensor, value := self.read(self._run(view.of, view.base)))
        return value

    def write(self, tensor: Tensor, new: Tensor) -> None:
        """From now on the tensor has the numbers of `new`, which has its dtype and its shape."""
        if view := self._views.get(id(tensor)):
            self.write(view.base, self._run(view.written, new))
        else:
            self.writes += 1
            self._set(tensor, self.read(new))

    def _set(self, tensor: Tensor, value: ir.Value) -> None:
        view = self._views.get(id(tensor))
        self._writer.scope.known[id(tensor)] = value, view and self.read(view.base)
