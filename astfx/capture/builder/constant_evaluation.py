"""Computing, while tracing, a plain value that depends only on things that a guard can hold fixed."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.inference import kinds
from astfx.capture.state.inference.facts import Fact
from astfx.capture.state.trace import Trace
from astfx.ir import ops

ARGUMENT = ""
"""In `Facts.foldable`, marks an argument, whose guard stands at the start of the graph."""

_MOST_NODES = 64
_SCALAR_FUNCTIONS = frozenset(
    {*kinds.ARITHMETIC, *kinds.COMPARISONS, operator.not_, operator.is_, operator.is_not, operator.contains}
    | {operator.getitem, operator.index, getattr, len, bool, int, float, str, min, max, abs, round, tuple, isinstance}
    | {ops.text, ops.choose, torch.finfo, torch.iinfo, torch.device, torch.promote_types}
)
_DTYPE_READS = frozenset({"dtype", "is_floating_point", "is_complex", "element_size"})
_SIZE_READS = frozenset({"shape", "size", "numel", "nelement", "len"})
_DEVICE_TESTS = {
    "is_cuda": "cuda",
    "is_cpu": "cpu",
    "is_meta": "meta",
    "is_mps": "mps",
    "is_xpu": "xpu",
    "is_xla": "xla",
}
_ORDINARY = {"is_sparse": False, "is_nested": False, "is_quantized": False, "is_mkldnn": False, "layout": torch.strided}


class NotConstant(Exception):
    """The value depends on something that only a call supplies."""


class ConstantEvaluator:
    """Computes a plain expression of modes, dtypes, devices, weights' sizes and `bool` or `str` arguments."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._visited = 0
        self.unguarded: list[str] = []
        self.arguments: list[fx.Node] = []

    def run(self, argument: Any) -> tuple[Any, Hashable]:
        """The value, and a key that is equal for the same expression."""
        if isinstance(argument, (tuple, list)):
            pairs = [self.run(item) for item in argument]
            values = [value for value, _ in pairs]
            return (tuple(values) if isinstance(argument, tuple) else values), tuple(key for _, key in pairs)
        if not isinstance(argument, fx.Node):
            if isinstance(argument, dict) or (
                isinstance(argument, slice) and objects.holds_dynamic(argument, kinds=fx.Node)
            ):
                raise NotConstant
            return argument, repr(argument)
        self._visited += 1
        if self._visited > _MOST_NODES:
            raise NotConstant
        return self._node(argument)

    def _node(self, node: fx.Node) -> tuple[Any, Hashable]:
        trace = self._trace
        if node in trace.path_facts:
            return trace.path_facts[node], node
        if node in trace.facts.foldable:
            described = trace.facts.foldable[node]
            if described is ARGUMENT:
                self.arguments.append(node)
            else:
                self.unguarded.append(described)
            return trace.facts.objects[node], node
        if node.op == "get_attr" and node.target in trace.model.additions:
            constant = trace.model.additions[node.target]
            if structures.is_atom(constant) or isinstance(constant, type):
                return constant, node
        if node.op not in ("call_function", "call_method") or node in trace.results or not node.args:
            raise NotConstant
        first, target = node.args[0], node.target
        name: Any = target if node.op == "call_method" else getattr(target, "__name__", "")
        if target is getattr:
            name = node.args[1]
        if isinstance(first, fx.Node) and isinstance(name, str):
            found = self._of_tensor(node, first, name)
            if found is not None:
                return found
        if node.kwargs or not (
            node.op == "call_method" or target in _SCALAR_FUNCTIONS or objects.package_of(target) == "math"
        ):
            raise NotConstant
        args, key = self.run(node.args)
        if node.op == "call_method" and not isinstance(args[0], (str, torch.Size)):
            raise NotConstant
        try:
            return (getattr(args[0], name)(*args[1:]) if node.op == "call_method" else target(*args)), (target, key)  # type: ignore
        except Exception:
            raise NotConstant from None

    def _of_tensor(self, node: fx.Node, tensor: fx.Node, name: str) -> tuple[Any, Hashable] | None:
        trace, facts = self._trace, self._trace.facts
        if name in _SIZE_READS and tensor.op == "get_attr" and len(node.all_input_nodes) == 1:
            if trace.plan.ranks_change:
                raise NotConstant
            what, fact = f"the size of {tensor.target}", facts.of(node)
        elif (
            name in _DTYPE_READS
            and trace.kinds.of(tensor) is not torch.dtype
            and (tensor in facts.objects or not trace.tensors.uses_autocast)
        ):
            whole = None if trace.tensors.dtypes_change else facts.of(tensor)
            if whole is None or whole.doubtful or not isinstance(whole.sample, Tensor):
                return None
            what, fact = "a dtype", facts.of(node)
        elif name in _ORDINARY and facts.of(tensor) is not None:
            what, fact = "a tensor's layout", Fact(_ORDINARY[name])
        elif name == "device" or name in _DEVICE_TESTS:
            device = self._device(tensor)
            what, fact = "a device", Fact(device if name == "device" else device.type == _DEVICE_TESTS[name])
        else:
            return None
        if fact is None:
            raise NotConstant
        self.unguarded.append(what)
        trace.tensors.are_guarded = True
        return fact.sample, (name, tensor, repr(node.args[1:]))

    def _device(self, tensor: fx.Node) -> torch.device:
        """Follow first operands back to a real tensor or to an operation that names its device."""
        trace, trail = self._trace, []
        while tensor not in trace.facts.devices:
            trail.append(tensor)
            named = tensor.kwargs.get("device") or {"cpu": "cpu", "cuda": "cuda:0"}.get(tensor.target)  # type: ignore
            if tensor.target == "to" and tensor.args[1:] and trace.kinds.of(tensor.args[1]) in (str, torch.device):
                named = tensor.args[1]
            sources = trace.facts.alternatives(tensor) if tensor in trace.results else tensor.all_input_nodes
            sources = [*sources, trace.facts.like.get(tensor)]
            sources = [
                each for each in sources if isinstance(each, fx.Node) and trace.kinds.of(each) not in kinds.PLAIN
            ]
            if isinstance(trace.facts.objects.get(tensor), Tensor):
                with trace.paused():
                    trace.facts.devices[tensor] = trace.facts.objects[tensor].device
            elif named is not None:
                trace.facts.devices[tensor] = torch.device(ConstantEvaluator(trace).run(named)[0])
            elif sources:
                tensor = sources[0]
            elif tensor.op == "call_function" and trace.kinds.sure(tensor) is Tensor:
                trace.facts.devices[tensor] = torch.get_default_device()
            else:
                raise NotConstant
        trace.facts.devices.update(dict.fromkeys(trail, trace.facts.devices[tensor]))
        return trace.facts.devices[tensor]
