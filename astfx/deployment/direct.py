"""The last resort of `export`: where astfx refuses a model that torch.export takes, the user gets torch's program.

torch follows the example's path and asserts the sizes that lead there, so it takes a model whose result is None for
some sizes. It would also freeze a draw from Python's generator or a counter, and drop a handler. So it gets no model
that is known to have one of those.
"""

from __future__ import annotations

import inspect
from typing import Any

from torch import fx, nn

from astfx import isolation
from astfx.deployment.front import Model
from astfx.ir import ops
from astfx.ir.graph import GraphModule, holder_of
from astfx.ir.nodes import calls
from astfx.ir.regions import Try, all_graphs, region_of
from astfx.lowering.aten.program import Exported, Interface, export_function
from astfx.lowering.inputs import inputs_of
from astfx.quiet import warnings_ignored
from astfx.torch_private import graphs
from astfx.torch_private.shape_env import Assumptions
from astfx.value import Value
from astfx.verification.calls import Call
from astfx.verification.sandbox import Sandbox, module_of

_FROZEN = (ops.draw, ops.write_state, ops.delete_state, ops.text, str, repr, format)


def export(model: Model, traced: fx.GraphModule | None, example: Call, dynamic_shapes: Any) -> Exported | None:
    """torch's program for a copy of the model, or None if there is none that can be trusted."""
    if isinstance(model, GraphModule) or (traced is not None and _would_be_frozen(traced)):
        return None
    try:
        sandbox = Sandbox(model, model, [])
    except isolation.CannotRun:
        return None
    try:
        with warnings_ignored(), isolation.captured_output():
            return _export(sandbox.copy(model), example, dynamic_shapes)
    except Exception:
        return None  # astfx's own refusal says more
    finally:
        sandbox.world.restore()


def _would_be_frozen(traced: fx.GraphModule) -> bool:
    nodes = ((node, part) for part in all_graphs(traced) for node in part.graph.nodes)
    return any(calls(node, *_FROZEN) or isinstance(region_of(node, part), Try) for node, part in nodes)


def _export(model: Model, example: Call, dynamic_shapes: Any) -> Exported:
    signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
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
