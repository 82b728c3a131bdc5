"""Computing, while tracing, a plain value that depends only on things that a guard can hold fixed.

For `x.dtype == torch.float16 and not self.training`, the evaluator goes from each test's node back through its
arguments until it meets a dtype, a mode or the like. It takes their present values, runs the nodes in between, and
reports what it took, so that `folding.fold` can put one guard on the result. If it meets a tensor's data, it raises
`NotConstant`.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from astfx import structures
from astfx.analysis.execution import run_node
from astfx.analysis.operators import Metadata, row_of
from astfx.capture.state import objects
from astfx.capture.state.trace import Trace
from astfx.ir.nodes import VARIABLE
from astfx.value import Value

_MOST_NODES = 64  # a larger expression is left to the graph


class NotConstant(Exception):
    """The value depends on something that only a call supplies."""


class ConstantEvaluator:
    """Computes a plain expression of modes, dtypes, devices, weights' sizes and `bool` or `str` arguments."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._visited = 0
        self.unguarded: list[str] = []
        """Descriptions of the modes, dtypes and the like that the value rests on."""
        self.findings: list[str] = []
        """What each of those is now, as a sentence."""
        self.arguments: list[fx.Node] = []
        """The `bool` and `str` arguments that it rests on."""

    def run(self, argument: Argument) -> tuple[Value, Hashable]:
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

    def _node(self, node: fx.Node) -> tuple[Value, Hashable]:
        trace = self._trace
        if node in trace.path_facts:
            return trace.path_facts[node], node
        if node in trace.foldable:
            described = trace.foldable[node]
            if described is None:
                self.arguments.append(node)
            else:
                self.unguarded.append(described)
                found = trace.values.peek_object(node)
                answer = f": {'yes' if found else 'no'}" if described.startswith("whether ") else f" is {found!r}"
                self.findings.append(described + answer)
            return trace.values.peek_object(node), node
        if node.op == "get_attr" and node.target in trace.model.additions:
            constant = trace.model.additions[node.target]
            if structures.is_atom(constant) or isinstance(constant, type):
                return constant, node
        if node.op not in ("call_function", "call_method") or node in trace.results or not node.args:
            raise NotConstant
        row = row_of(node)
        if row.reads is not None and isinstance(node.args[0], fx.Node):
            found = self._metadata(node, node.args[0], row.reads)
            if found is not None:
                return found
        if node.kwargs or not (node.op == "call_method" or node.target is getattr or row.is_foldable):
            raise NotConstant
        args, key = self.run(node.args)
        if node.op == "call_method" and not isinstance(args[0], (str, torch.Size)):
            raise NotConstant
        try:
            return run_node(node, args, {}), (node.target, key)
        except Exception:  # the graph will raise it, on the paths that get there
            raise NotConstant from None

    def _metadata(self, node: fx.Node, tensor: fx.Node, read: Metadata) -> tuple[Value, Hashable] | None:
        """What a node reads of a tensor. It only peeks, since `fold` puts a guard on the whole expression."""
        trace, values = self._trace, self._trace.values
        if read is Metadata.SIZE and tensor.op == "get_attr" and len(node.all_input_nodes) == 1:
            if trace.plan.ranks_change:
                raise NotConstant
            what, value = f"the size of {tensor.target}", self._sample(node)
        elif read is Metadata.DTYPE and self._has_steady_dtype(tensor):
            what, value = "a dtype", self._sample(node)
        elif read is Metadata.LAYOUT and values.peek(tensor) is not None:
            what, value = "a tensor's layout", self._sample(node)
        elif read is Metadata.DEVICE:
            if (device := values.devices.of(tensor)) is None:
                raise NotConstant
            what, value = "a device", device if node.args[1] == "device" else node.args[1] == f"is_{device.type}"
        else:
            return None
        self.unguarded.append(what)
        self.findings.append(f"{_spelled(node)} is {value!r}")
        trace.tensors.are_guarded = True
        return value, (node.target, tensor, repr(node.args[1:]), repr(node.kwargs))

    def _has_steady_dtype(self, tensor: fx.Node) -> bool:
        trace = self._trace
        if trace.tensors.dtypes_change or (trace.tensors.uses_autocast and trace.values.peek_object(tensor) is None):
            return False
        known = trace.values.peek(tensor)
        return known is not None and not known.rank_varies and isinstance(known.sample, Tensor)

    def _sample(self, node: fx.Node) -> Value:
        known = self._trace.values.peek(node)
        if known is None:
            raise NotConstant
        return known.sample


def _spelled(read: fx.Node) -> str:
    """A read of a tensor's property as the model might write it, such as `x.dtype` or `proj.weight.size(0)`."""
    owner, rest = read.all_input_nodes[0], read.args[1:]
    name = str(owner.target if owner.op in ("get_attr", "placeholder") else owner.meta.get(VARIABLE, "tensor"))
    if read.target is getattr:
        return f"`{name}.{rest[0]}`"
    if read.op == "call_method":
        return f"`{name}.{read.target}({', '.join(map(repr, rest))})`"
    return f"`{getattr(read.target, '__name__', read.target)}({', '.join([name, *map(repr, rest)])})`"
