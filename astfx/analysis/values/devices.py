"""The devices of nodes' tensors, by torch's own rules. Whoever folds one guards it, since `to()` can move a graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from astfx.analysis.abstract import PLAIN
from astfx.analysis.operators import Device, Metadata, row_of
from astfx.analysis.values.declarations import Declarations
from astfx.analysis.values.types import Types
from astfx.ir.nodes import first_argument, nodes_in
from astfx.torch_private import tracing

_CPU = torch.device("cpu")
_Place = torch.device | Device | None
"""A device; `Device.NONE` for a value that holds no tensor and names no device; or None if it is not known."""


class Devices:
    def __init__(self, declared: Declarations, types: Types) -> None:
        self._declared, self._types = declared, types
        self._known: dict[fx.Node, _Place] = {}
        self.defaults_change = False
        """Whether the model switches the default device or the current accelerator."""

    def of(self, node: fx.Node) -> torch.device | None:
        """The device of the node's tensors, or None if that is not known."""
        pending, entered = [node], set()
        with tracing.without_torch_function():
            while pending:
                top = pending[-1]
                if top not in self._known and top not in entered:
                    entered.add(top)
                    pending += [each for each in self._sources(top) if each not in entered]
                elif pending.pop() not in self._known:
                    self._known[top] = self._infer(top)
        found = self._known[node]
        return found if isinstance(found, torch.device) else None

    def _holds_no_tensor(self, node: fx.Node) -> bool:
        kind = self._types.of(node).type
        return kind in PLAIN and kind not in (torch.device, str) or row_of(node).device is Device.NONE

    def _sources(self, node: fx.Node) -> Sequence[fx.Node]:
        if self._holds_no_tensor(node):
            return ()
        # Untraced code is taken to leave its result with its operands. The guard tells if it does not.
        return node.all_input_nodes if node in self._declared.unknown else self._declared.sources(node)

    def _infer(self, node: fx.Node) -> _Place:
        declared = self._declared
        if self._holds_no_tensor(node):
            return Device.NONE
        if node in declared.objects:
            value = declared.objects[node]
            return value.device if isinstance(value, Tensor) else Device.NONE
        if (one_of := declared.options(node)) is not None and node not in declared.unknown:
            found = {self._known.get(each) for each in nodes_in(list(one_of.options))} - {Device.NONE}
            return found.pop() if len(found) == 1 else None if found else Device.NONE
        if node in declared.items:  # a list is taken to keep to the device of its tensors so far
            found = {self._known.get(each) for each in nodes_in(declared.items[node])} - {Device.NONE, None}
            return found.pop() if len(found) == 1 else None
        return None if node.op == "placeholder" else self._of_call(node)

    def _of_call(self, node: fx.Node) -> _Place:
        row, first = row_of(node), first_argument(node)
        if node.target is torch.device:
            return self._named(first) if len(node.args) == 1 else None
        if row.device is Device.CUDA:
            named = (*node.args[1:], node.kwargs.get("device"))[0] if node.op == "call_method" else None
            return self._named(
                "cuda" if named is None else torch.device("cuda", named) if type(named) is int else named
            )
        if node.kwargs.get("device") is not None:
            return self._named(node.kwargs["device"])
        if row.device is Device.CPU:
            return _CPU
        if row.device is Device.NAMED:
            other = (*node.args[1:], *(node.kwargs[key] for key in ("other", "tensor") if key in node.kwargs), None)[0]
            if (
                other is not None
                and self._types.of(other).type is not torch.dtype
                and self._named(other) is not Device.NONE
            ):
                return self._named(other)
        if row.device in (Device.FIRST, Device.NAMED) or row.reads is Metadata.DEVICE:
            return self._common(nodes_in(first))
        if row.device is Device.OF_DATA:
            kind = self._types.of(first).type
            return None if kind is None else self._common(nodes_in(first)) if kind is Tensor else self._default()
        found = self._common([each for each in node.all_input_nodes if self._types.of(each).type not in PLAIN])
        if found is Device.NONE and row.result is Tensor:
            return self._default()
        return None if row.device is Device.MIXED and found != _CPU else found

    def _common(self, nodes: Sequence[fx.Node]) -> _Place:
        """torch lets scalars and indices on the CPU mix with the tensors of one other device, and nothing else."""
        found = [place for place in map(self._known.get, nodes) if place is not Device.NONE]
        elsewhere = set(found) - {_CPU, None}
        if elsewhere:
            return elsewhere.pop() if len(elsewhere) == 1 else None
        return found[0] if found else Device.NONE  # the first operand is seldom a mere scalar

    def _default(self) -> _Place:
        return None if self.defaults_change else self._named(torch.get_default_device())

    def _named(self, argument: Argument) -> _Place:
        """Where a tensor lies that is sent to this device or tensor. A tensor sent to "cuda" says "cuda:0"."""
        if isinstance(argument, fx.Node):
            if argument not in self._declared.objects or isinstance(self._declared.objects[argument], Tensor):
                return self._known.get(argument)
            argument = self._declared.objects[argument]
        if isinstance(argument, type(torch.FloatTensor)):
            argument = "cuda" if argument.is_cuda else _CPU
        if type(argument) not in (str, int, torch.device):
            return Device.NONE
        try:
            device = torch.device(argument)  # type: ignore[arg-type]
        except RuntimeError:  # it is no device here, so this path raises when it runs
            return None
        if device.type in ("cpu", "meta"):
            return torch.device(device.type)
        if device.index is not None:
            return device
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        if self.defaults_change or accelerator is None or accelerator.type != device.type:
            return None
        return torch.device(device.type, torch.accelerator.current_device_index())
