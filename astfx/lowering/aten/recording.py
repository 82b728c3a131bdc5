"""Runs a graph in normal form on torch.export's fake tensors, so that export records its operators."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Sequence

import sympy
import torch
from torch import Tensor, fx, nn

from astfx.analysis.execution import run_graph
from astfx.analysis.shapes.sizes import is_long
from astfx.ir import checks, modes
from astfx.ir.nodes import calls, calls_operator
from astfx.ir.regions import LoweringError, While, region_of
from astfx.ir.tree import fetch
from astfx.lowering import spelling
from astfx.lowering.aten import assuming, indexing, repairs
from astfx.lowering.aten.control_flow import ControlFlow
from astfx.lowering.aten.known_results import KnownResults
from astfx.torch_private import exporting, operators, proxies
from astfx.torch_private.shape_env import Assumptions, expression_of
from astfx.torch_private.symbolic import Max, Min, failures_unlogged
from astfx.value import Value

_MOST_PARTS = 16  # enough for `ceil(height * 0.5 / 32) * 32`


def record(module: fx.GraphModule, place: nn.Module, arguments: Sequence[Value], assumptions: Assumptions) -> Value:
    """The module's result for one value per placeholder. `place` stands for it in the module that is exported."""
    depth = modes.depth()
    try:
        with failures_unlogged():
            result = _Recorder(place, assumptions).run(module, arguments)
    finally:
        modes.unwind(depth)
    assumptions.assert_guards()
    for repair in repairs.ALL:
        repair(*proxies.recorded_so_far())
    return result


class _Recorder:
    def __init__(self, place: nn.Module, assumptions: Assumptions) -> None:
        self._assumptions, self._control_flow = assumptions, ControlFlow(assumptions)
        self._callers, path = proxies.place_of(place)
        self._prefix = f"{path}." if path else ""

    def run(self, module: fx.GraphModule, arguments: Sequence[Value]) -> Value:
        return run_graph(module.graph, arguments, functools.partial(self._step, module))

    def _step(self, module: fx.GraphModule, node: fx.Node, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        last = proxies.last_recorded()
        try:
            result = self._node(module, node, args, kwargs)
        except LoweringError:
            raise
        except Exception as error:
            raise spelling.explained(error, node, "torch.export") from error
        self._note_origin(node, proxies.recorded_after(last))
        return result

    def _node(self, module: fx.GraphModule, node: fx.Node, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        if region := region_of(node, module):
            bodies = [functools.partial(self.run, graph) for graph in region.graphs().values()]
            if isinstance(region, While):
                return self._control_flow.loop(args[0], bodies[0], region.carried, args[1:])
            return self._control_flow.branch(args[0], bodies[0], bodies[1], args[1:])
        if calls(node, checks.check):
            return self._check(args[0], spelling.message_of(*args[1:]))
        if calls(node, operator.getitem, operator.setitem) and isinstance(args[0], Tensor):
            args = assuming.run_kernel(functools.partial(indexing.simplified, *args), self._assumptions)
        if calls(node, operator.lt, operator.le, operator.gt, operator.ge):  # torch gives its bools no order
            args = tuple(
                spelling.as_tensor(each, torch.int64).item() if isinstance(each, torch.SymBool) else each
                for each in args
            )
        run = functools.partial(spelling.run, node, args, kwargs, functools.partial(fetch, module))
        if spelling.is_torchs(module, node, args):
            with KnownResults(self._assumptions):
                result = assuming.run_kernel(run, self._assumptions)
            if isinstance(result, Tensor) and not node.users:  # so it is there for an effect, as `batch_norm` may be
                proxies.keep(result)
            return self._as_plain_size(result)
        with contextlib.nullcontext() if calls_operator(node) else spelling.no_python_draws():
            result = self._as_plain_size(run())
        if isinstance(result, (torch.SymBool, torch.SymInt)) and not all(
            calls(each, checks.check) for each in node.users
        ):
            for part in expression_of(result).find(lambda each: each.is_Relational or isinstance(each, (Min, Max))):
                self._assumptions.tested |= part.free_symbols
        return result

    def _as_plain_size(self, value: Value) -> Value:
        """A new symbol for an int whose formula would do harm, and any other value as it is.

        A body cannot take the float that an int is made of. And torch goes through the whole formula of a size for each
        question about a later tensor, which takes minutes after a detector's resizing.
        """
        if not isinstance(value, torch.SymInt):
            return value
        formula = expression_of(value)
        if not all(each.is_integer for each in formula.free_symbols):
            return spelling.as_tensor(value).item()
        is_worth_keeping = not is_long(formula, _MOST_PARTS) and self._assumptions.has_examples(formula)
        if is_worth_keeping or all(each.is_integer for each in sympy.preorder_traversal(formula)):
            return value
        own = spelling.as_tensor(value).item()
        self._assumptions.liken(expression_of(own), formula)
        return own

    def _check(self, holds: Value, message: str) -> None:
        """torch learns from an assertion on a symbol. It needs that only for a size that depends on data.

        For any other it would narrow the range that the user has asked for, and that for all paths.
        """
        fact = expression_of(holds) if isinstance(holds, (bool, torch.SymBool)) else None
        known = None if fact is None else self._assumptions.decide(fact)
        if known is None and fact is not None and self._assumptions.is_about_data_sizes(fact):
            mark = self._assumptions.mark()
            exporting.assert_scalar(holds, message)
            self._assumptions.note_message(mark, message)
            proxies.keep_message()
        elif not known:
            operators.assert_async(spelling.flag(holds), message)

    def _note_origin(self, node: fx.Node, recorded: list[fx.Node]) -> None:
        """Give export's nodes the model's modules and lines, in place of this interpreter's."""
        if not recorded:
            return
        stack = self._callers | {
            self._prefix + key: (self._prefix + path, proxies.class_name(cls))
            for key, (path, cls) in node.meta.get("nn_module_stack", {}).items()
        }
        innermost = next(reversed(stack.values()), ("", ""))[0]
        for each in recorded:
            # A layer of torch's may call layers of its own, which only export has seen.
            seen = proxies.own_stack(each.meta.get("nn_module_stack", {})).items()
            inside = {
                key: entry for key, entry in seen if entry[0] and entry[0].startswith(innermost and f"{innermost}.")
            }
            each.meta["nn_module_stack"] = stack | inside
            if trace := node.meta.get("stack_trace"):
                each.meta["stack_trace"] = trace
