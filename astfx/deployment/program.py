"""`export`: a model as an `ExportedProgram`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from astfx.capture.state.call_stack import level_of_caller
from astfx.capture.state.signals import TraceError
from astfx.deployment import checking, direct, front, objects
from astfx.errors import TraceWarning
from astfx.ir.regions import LoweringError
from astfx.lowering.aten.program import Exported, Interface, export_graph, remarks_on
from astfx.lowering.inputs import flatten
from astfx.lowering.normalizing import Normalized, normalize
from astfx.value import Value
from astfx.verification.calls import Call
from astfx.verification.sandbox import module_of

_TARGET = "torch.export"


def export(
    model: nn.Module | Callable[..., Any],
    args: Sequence[Value] = (),
    kwargs: Mapping[str, Value] | None = None,
    *,
    dynamic_shapes: Any = None,
    max_rounds: int | None = None,
    check: bool = True,
) -> ExportedProgram:
    """The model with its branches and loops as a program for inference, which needs neither astfx nor its code.

    Raises `astfx.passes.LoweringError`, with the model's line, for what a program cannot express.

    Args:
        model: a module, a function, a bound method, or a graph from `symbolic_trace`.
        args, kwargs: one call. The program takes the same arguments, with other tensors.
        dynamic_shapes: the sizes that vary, spelled as for `torch.export.export`. Left out, all of them do.
        max_rounds: the most iterations of a loop that makes a list or a tensor grow, and has no bound of its own.
        check: hold the program against eager, also on other sizes and arms, and raise if they differ.
    """
    example, traced = front.example_of(model, args, kwargs), None
    with front.for_inference():
        try:
            traced = front.trace(model, example)
            exported, normal = _export_graph(model, traced, example, dynamic_shapes, max_rounds)
            remarks, fresh = remarks_on(normal), bool(normal.reset)
        except (TraceError, LoweringError) as refusal:
            if not (found := direct.export(model, traced, example, dynamic_shapes)):
                raise
            exported, fresh, check = found, False, True
            remarks = [f"torch.export alone made this program, so it may hold only for the example's path: {refusal}"]
        program = objects.program_of(exported)
        if check:
            run = objects.ForComparison(program)
            checking.check(run, model, *example, graph=traced or model, target=_TARGET, fresh=fresh)
    for remark in (*remarks, *objects.lost_changes(exported)):
        warnings.warn(remark, TraceWarning, stacklevel=level_of_caller())
    return program


def _export_graph(
    model: front.Model, traced: fx.GraphModule, example: Call, dynamic_shapes: Any, max_rounds: int | None
) -> tuple[Exported, Normalized]:
    flat = front.widened(flatten(traced, *example, dynamic_shapes, with_arguments=True))
    normal = normalize(flat.module, flat.args, {}, flat.declaration, max_rounds=max_rounds, target=_TARGET)
    interface = Interface(inspect.signature(traced.forward), flat.inputs, flat.layout, type(module_of(model) or traced))
    return export_graph(normal, interface), normal
