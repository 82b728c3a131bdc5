"""Applies a pass that was written for flat graphs to the root graph and to every region.

A region's graph gets its layers as operands, where a stock pass would not recognize them, and a stock pass knows
nothing of effects. So each graph goes through these steps, shown here for a branch that calls `self.conv`:

1. `binding` makes a view of it, in which `ops.call_module(conv, x)` is an ordinary `call_module` node for "conv", and
   each nested region is an opaque `Sealed` module.
2. `shielding` adds data edges for the view's effects.
3. The pass runs on the view. It may, for example, replace `conv` by a fused layer.
4. `auditing` checks that the effects are still there and in order, and the edges are taken out again.
5. `lifting` moves the layers of the result into one module tree and makes them operands again. The fused layer takes
   the name "conv", or a new one if another graph still calls the old layer.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence

from torch import fx, nn

from astfx.errors import TraceWarning
from astfx.ir import modes, ops, tree
from astfx.ir.graph import copy_graph, with_graph
from astfx.ir.nodes import describe
from astfx.ir.regions import CAUGHT, Try, While, results_of
from astfx.ir.tree import fetch
from astfx.passes import quantizing
from astfx.passes.auditing import audit
from astfx.passes.binding import Binder, Sealed
from astfx.passes.constant_folding import fold_now
from astfx.passes.constraints import Constraints
from astfx.passes.lifting import Outcome, lift, references_in
from astfx.passes.shielding import shield, unshield
from astfx.quiet import warnings_ignored
from astfx.torch_private import graphs, modules, quantization

Pass = Callable[[fx.GraphModule], object]


def apply_pass(module: fx.GraphModule, fx_pass: Pass, *, check: bool = True) -> fx.GraphModule:
    """A new GraphModule: what `fx_pass` makes of the root graph and of each graph in its regions.

    The pass may return a GraphModule or a PassResult, or change its argument and return anything else. Raises
    `astfx.passes.PassError` if it removes a node that has an effect, or moves a node across one. With `check=False`
    the pass may do so, and sees the graphs without the markers that keep it from doing so by accident.
    """
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"apply_pass takes a GraphModule, not {type(module).__name__}")
    if not callable(fx_pass):
        raise TypeError(f"fx_pass must be a function that takes a GraphModule, not {type(fx_pass).__name__}")
    runner = _Runner(module, fx_pass, check)
    outcome = runner.run(module, {})
    if quantization.is_prepared(outcome.result) and not quantization.is_prepared(module):
        for each, floats in _floats(outcome, ()).items():
            if quantization.is_prepared(each):
                quantizing.leave_in_float(each, quantizing.misplaced(each, floats))
    _finish(outcome)
    for message in runner.warnings:
        warnings.warn(message, TraceWarning, stacklevel=2)
    return lift(outcome)


class _Runner:
    def __init__(self, model: fx.GraphModule, fx_pass: Pass, check: bool) -> None:
        self.binder, self.fx_pass, self.check = Binder(model), fx_pass, check
        self.warnings: list[str] = []

    def run(self, module: fx.GraphModule, paths: Mapping[int, str]) -> Outcome:
        """`paths` says which of the model's layers and tensors a region's operands are, by position."""
        view = self.binder.view(module, paths)
        named = [str(node.target) for node in references_in(view.graph)]
        bodies = self._run_regions(module, view)
        constraints = Constraints(module.graph, self.binder.effects, CAUGHT in module.meta) if self.check else None
        if not (quantization.is_prepared(view) and quantizing.uncalibrated_observers(view)):
            return Outcome(module, self._run_view(module, view, bodies, constraints), named)
        # Only its result tells whether the pass is the one that converts, and so needs calibrated observers.
        with warnings_ignored():
            result = self._run_view(module, view, bodies, constraints)
        if not quantization.is_prepared(result):
            view = self.binder.view(module, paths)
            self._leave_uncalibrated(view)
            result = self._run_view(module, view, bodies, constraints)
        return Outcome(module, result, named)

    def _run_regions(self, module: fx.GraphModule, view: fx.GraphModule) -> dict[str, dict[str, Outcome]]:
        """The outcomes of each region's graphs, by the name of its seal."""
        calls, found = {node.name: node for node in module.graph.find_nodes(op="call_module")}, {}
        for node in view.graph.find_nodes(op="call_module"):
            if isinstance(seal := fetch(view, str(node.target)), Sealed):
                region = seal.region[0]
                self.binder.effects.enter(calls[node.name], region)
                inner = {position - region.leading: path for position, path in seal.bound.items()}
                found[str(node.target)] = {name: self.run(body, inner) for name, body in region.graphs().items()}
        return found

    def _leave_uncalibrated(self, view: fx.GraphModule) -> None:
        quantization.renew_notes(view)
        left = quantizing.leave_in_float(view, quantizing.uncalibrated_observers(view))
        if left := [node for node in left if node.name in quantization.observed_names(view)]:
            first = next((node for node in left if node.op == "call_module"), left[0])
            others = f", and so do {len(left) - 1} more operations near it" if len(left) > 1 else ""
            self.warnings.append(
                f"calibration never reached {describe(first)}, so it stays in floating point{others}; "
                "to quantize it, calibrate with inputs that take this path"
            )

    def _run_view(
        self,
        module: fx.GraphModule,
        view: fx.GraphModule,
        bodies: Mapping[str, dict[str, Outcome]],
        constraints: Constraints | None,
    ) -> fx.GraphModule:
        for name, outcomes in bodies.items():
            fetch(view, name).bodies = outcomes
        held = {str(node.target) for node in references_in(view.graph)}
        inputs, outputs = len(view.graph.find_nodes(op="placeholder")), results_of(view.graph)
        if constraints is not None:
            shield(view.graph, constraints)
            view.recompile()
        if quantization.is_prepared(view):
            markers = view.graph.find_nodes(op="call_function", target=ops.after)
            quantization.renew_notes(view, [*markers, *quantizing.separate_reads(view)])
        result = _result_of(self.fx_pass, view)
        if module is not self.binder.model:
            results = results_of(result.graph)
            same_results = isinstance(results, (tuple, list)) and len(results) == len(outputs)
            if not same_results or len(result.graph.find_nodes(op="placeholder")) != inputs:
                raise ValueError(
                    "the pass changed the inputs or outputs of a region's graph, which its caller relies on"
                )
        if constraints is not None:
            audit(result, constraints, held)
        return result


def _result_of(fx_pass: Pass, view: fx.GraphModule) -> fx.GraphModule:
    returned = fx_pass(view)
    returned = returned if isinstance(returned, nn.Module) else getattr(returned, "graph_module", view)
    if not isinstance(returned, fx.GraphModule):
        raise TypeError(f"the pass gave a {type(returned).__name__}, and apply_pass needs a GraphModule")
    if hasattr(returned, "run_folding"):
        fold_now(returned)
    if (last := graphs.last_node(returned.graph)).op != "output":  # torch 2.9 sorts unused nodes behind the output
        last.append(*returned.graph.find_nodes(op="output"))
    return returned


def _floats(outcome: Outcome, given: Sequence[bool]) -> dict[fx.GraphModule, set[fx.Node]]:
    """The nodes that give floating-point tensors, in the result and in those of its regions."""
    found: dict[fx.GraphModule, set[fx.Node]] = {}

    def of_region(call: fx.Node, arguments: Sequence[bool]) -> Sequence[bool] | None:
        if (seal := outcome.seal(call)) is None:
            return None
        region, arms = seal.region[0], []
        for body in seal.bodies.values():
            found.update(_floats(body, arguments[region.leading :]))
            arms.append([isinstance(x, fx.Node) and x in found[body.result] for x in results_of(body.result.graph)])
        results = [all(each) for each in zip(*arms)]
        if isinstance(region, While):  # its body also gives the test, and may never run
            return [first and last for first, last in zip(arguments[1:], results[1:])]
        return [False] * (len(results) + 1) if isinstance(region, Try) else results

    floats = quantizing.floats_in(outcome.result, given, of_region)
    return {**found, outcome.result: floats}


def _finish(outcome: Outcome) -> None:
    """Take the markers out, also of the graphs that the pass made, such as partitions."""
    module = outcome.result
    unshield(module.graph)
    for seal in outcome.seals():
        for body in seal.bodies.values():
            _finish(body)
    if quantization.is_prepared(module):
        quantization.renew_notes(module)
    for call in module.graph.find_nodes(op="call_module"):
        made = fetch(module, str(call.target))
        if call.target in outcome.named_before or not isinstance(made, fx.GraphModule):
            continue
        inner = Outcome(made, made, outcome.named_before)
        _finish(inner)
        if not modes.are_nested(made.graph.nodes, len(made.graph.nodes)):
            call.meta[modes.LEAVES_MODE_OPEN] = True
        parent, name = tree.parent_and_name(module, str(call.target))
        if inner.seals():  # it is sealed in turn, so that the layers of its regions become its operands
            seal = modules.children(parent)[name] = Sealed(None, {}, module)
            seal.bodies = {"body": inner}
        elif type(made).__base__ is fx.GraphModule:  # torch's class would lose effects when it is saved
            modules.children(parent)[name] = with_graph(made, copy_graph(made.graph))
