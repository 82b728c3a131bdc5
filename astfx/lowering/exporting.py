"""Runs a graph for torch.export, with `cond` and `while_loop` in place of its regions.

Export records the operators that this interpreter calls on its fake tensors and symbols. A branch whose test is known
just runs the chosen arm. Any other branch, and each loop, goes to `control_flow_ops`. `symbolic` replaces the Python
functions that would ask a symbol for its value, and `watching` refuses a graph that depends on lost aliasing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from astfx.analysis.annotations import Types
from astfx.analysis.execution import run_node, with_values
from astfx.ir import checks, modes, ops
from astfx.ir.graph import Graph, adopt
from astfx.ir.nodes import row_for
from astfx.ir.regions import Checkpoint, If, Region, Switch, Try, While, region_of
from astfx.ir.tree import fetch
from astfx.lowering import symbolic
from astfx.lowering.control_flow_ops import ControlFlowOps
from astfx.lowering.refusing import Inexpressible, cannot_lower
from astfx.lowering.watching import Watch
from astfx.passes.plain_tests import with_plain_tests
from astfx.value import Value

_TARGET = "torch.export"


def run_for_export(module: fx.GraphModule, arguments: Sequence[Value]) -> Value:
    """The module's result for one value per placeholder. Raises LoweringError for what export cannot express."""
    plain, depth = with_plain_tests(module, Types(module)), modes.depth()
    try:
        has_loop = any(isinstance(part, While) for part in module.modules())
        return _Interpreter(has_loop and torch.onnx.is_in_onnx_export()).run_alone(plain, arguments)
    finally:
        modes.unwind(depth)


class _Interpreter:
    def __init__(self, for_onnx_with_loops: bool) -> None:
        self.watch = Watch([])
        self.control_flow = ControlFlowOps(self.run_alone, for_onnx_with_loops)

    def run_alone(self, module: fx.GraphModule, arguments: Sequence[Value]) -> Value:
        """Run a graph that export records as one of its own."""
        outer, self.watch = self.watch, Watch(arguments)
        try:
            return self.run(module, arguments)
        finally:
            self.watch = outer

    def run(self, module: fx.GraphModule, arguments: Sequence[Value]) -> Value:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))
        for node in module.graph.nodes:
            if node.op == "placeholder":
                continue
            args, kwargs = with_values((node.args, node.kwargs), values.__getitem__)
            try:
                # The results of a region that are not read here must not count as read.
                if not (node.args and isinstance(node.args[0], fx.Node) and region_of(node.args[0], module)):
                    self.watch.read(args, kwargs)
                if node.op == "output":
                    return args[0]
                values[node] = self._node(module, node, args, kwargs)
                self.watch.after(args, kwargs)
            except Inexpressible as construct:
                raise cannot_lower(_TARGET, str(construct), node) from None

    def _node(self, module: fx.GraphModule, node: fx.Node, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        target: Any = node.target
        if region := region_of(node, module):
            return self._region(node, region, args)
        if self.control_flow.depth and target is checks.fail:
            return symbolic.require(False, symbolic.message_of(args[0], args[1:]))
        if self.control_flow.depth and target is ops.write_state:
            raise Inexpressible(f"an assignment to {args[1]!r} inside a branch or loop")
        if self.control_flow.depth and target is ops.call_module and any(map(_updates_statistics, args[0].modules())):
            raise Inexpressible("a normalization layer in training mode inside a branch or loop")
        if target is ops.choose and isinstance(args[0], symbolic.DYNAMIC):
            return self._select(node, symbolic.flag(args[0]), args[1:])
        if target is ops.pick and isinstance(args[1], symbolic.DYNAMIC):
            return self._select(node, symbolic.REPLACEMENTS[int](args[1]), args[0])
        if replacement := row_for(node, symbolic.REPLACEMENTS):
            return replacement(*args, **kwargs)
        result = run_node(node, args, kwargs, functools.partial(fetch, module))
        return self.watch.lasting(result) if node.op == "get_attr" or target is ops.read_state else result

    def _select(self, node: fx.Node, selector: Value, options: Sequence[Value]) -> Value:
        """A choice among values that are computed already."""
        kinds = set(map(symbolic.number_dtype, options))
        if isinstance(selector, Tensor) and selector.dtype == torch.bool and len(kinds) == 1 and None not in kinds:
            if_true, if_false = map(symbolic.as_tensor, options)
            if kinds == {torch.bool}:  # onnxruntime has no `Where` for those
                return ((selector & if_true) | (~selector & if_false)).item()
            return torch.where(selector, if_true, if_false).item()
        bodies = [_body_that_returns(position, len(options)) for position in range(len(options))]
        return self.control_flow.branch(node, selector, bodies, options, self.watch)[0]

    def _region(self, call: fx.Node, region: Region, args: Sequence[Value]) -> Sequence[Value]:
        bodies = list(region.graphs().values())
        if isinstance(region, (If, Switch)):
            if not isinstance(args[0], symbolic.DYNAMIC):
                return self.run(bodies[args[0] if isinstance(region, Switch) else not args[0]], args[1:])
            test = symbolic.flag(args[0]) if isinstance(region, If) else args[0]
            return self.control_flow.branch(call, test, bodies, args[1:], self.watch)
        if isinstance(region, While):
            carried, fixed = args[1 : 1 + region.carried], args[1 + region.carried :]
            return self.control_flow.loop(call, bodies[0], args[0], carried, fixed, self.watch)
        if isinstance(region, Try):
            raise Inexpressible("`try`")
        if isinstance(region, Checkpoint) and region.options.get("use_reentrant") is False:
            return self.run(bodies[0], args)
        return region(*args)


def _body_that_returns(position: int, count: int) -> fx.GraphModule:
    graph = Graph(in_region=True)
    graph.output(([graph.placeholder(f"option_{each}") for each in range(count)][position],))
    return adopt(nn.Module(), graph)


def _updates_statistics(layer: nn.Module) -> bool:
    return layer.training and bool(vars(layer).get("track_running_stats"))
