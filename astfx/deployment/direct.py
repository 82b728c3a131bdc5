"""The last resort of an export: where astfx refuses a model that torch's exporter takes, it runs on fake tensors.

torch follows the example's path and asserts the sizes that lead there, so it takes a model whose result is None for
some sizes. It would also freeze a draw from Python's generator or a counter, and drop a handler. So it gets no model
that is known to have one of those.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import fx, nn

from astfx import isolation
from astfx.deployment.front import Model
from astfx.ir import ops
from astfx.ir.graph import Graph, GraphModule, adopt, holder_of
from astfx.ir.nodes import calls
from astfx.ir.regions import Try, all_graphs, region_of
from astfx.lowering.aten.program import Exported, Interface, export_function
from astfx.lowering.inputs import Flat, inputs_of
from astfx.lowering.spelling import no_python_draws
from astfx.quiet import warnings_ignored
from astfx.torch_private import graphs
from astfx.torch_private.shape_env import Assumptions
from astfx.value import Value
from astfx.verification.calls import Call
from astfx.verification.sandbox import Sandbox, module_of

T = TypeVar("T")

_FROZEN = (ops.draw, ops.write_state, ops.delete_state, ops.text, str, repr, format)


def export(model: Model, traced: fx.GraphModule | None, example: Call, dynamic_shapes: Any) -> Exported | None:
    """torch's program for a copy of the model, or None if there is none that can be trusted."""
    return _on_a_copy(model, traced, lambda twin: _export(twin, example, dynamic_shapes))


def translate(
    model: Model, traced: fx.GraphModule | None, example: Call, dynamic_shapes: Any, function: Callable[[Flat], T]
) -> T | None:
    """The same for a back end that takes a graph. It gets one whose only node calls a copy of the model."""

    def with_graph(twin: Model) -> T:
        inputs, layout = inputs_of(_signature(twin), *example, dynamic_shapes)

        def call(*leaves: Value) -> Value:
            args, kwargs = layout.build(leaves)
            return twin(*args, **kwargs)

        graph = Graph()
        graph.output(graph.call_function(call, tuple(graph.placeholder(each.name) for each in inputs)))
        return function(Flat(adopt(holder_of(module_of(twin) or nn.Module()), graph), inputs, layout))

    return _on_a_copy(model, traced, with_graph)


def _on_a_copy(model: Model, traced: fx.GraphModule | None, function: Callable[[Model], T]) -> T | None:
    if isinstance(model, GraphModule) or (traced is not None and _would_be_frozen(traced)):
        return None
    try:
        sandbox = Sandbox(model, model, [])
    except isolation.CannotRun:
        return None
    try:
        with warnings_ignored(), isolation.captured_output(), no_python_draws():
            return function(sandbox.copy(model))
    except Exception:
        return None  # astfx's own refusal says more
    finally:
        sandbox.world.restore()


def _would_be_frozen(traced: fx.GraphModule) -> bool:
    nodes = ((node, part) for part in all_graphs(traced) for node in part.graph.nodes)
    return any(calls(node, *_FROZEN) or isinstance(region_of(node, part), Try) for node, part in nodes)


def _signature(model: Model) -> inspect.Signature:
    return inspect.signature(model.forward if isinstance(model, nn.Module) else model)


def _export(model: Model, example: Call, dynamic_shapes: Any) -> Exported:
    signature = _signature(model)
    inputs, layout = inputs_of(signature, *example, dynamic_shapes)
    owner = module_of(model) or nn.Module()
    holder = holder_of(owner)
    graphs.share_tensor_tables(owner, holder)

    def call(leaves: list[Value], assumptions: Assumptions) -> Value:
        args, kwargs = layout.build(leaves)
        result = model(*args, **kwargs)
        assumptions.assert_guards()
        return result, (*args, *kwargs.values())

    return export_function(call, holder, Interface(signature, inputs, layout, type(owner)))
