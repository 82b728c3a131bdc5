"""`export`: a model as an `ExportedProgram`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from astfx.capture.state.call_stack import level_of_caller
from astfx.deployment import checking, front
from astfx.deployment.objects import with_objects
from astfx.errors import TraceWarning
from astfx.lowering.aten.program import export_graph
from astfx.lowering.normalizing import normalize
from astfx.value import Value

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
    prepared = front.prepare(model, args, kwargs, dynamic_shapes)
    flat = prepared.flat
    with front.for_inference():
        normal = normalize(flat.module, flat.args, {}, flat.declaration, max_rounds=max_rounds, target=_TARGET)
        names = _names(inspect.signature(prepared.traced.forward), len(prepared.args))
        exported = export_graph(normal.module, flat.inputs, flat.layout, names, _class_of(model))
    program = with_objects(exported.program, flat.layout, exported.result)
    if normal.reset:
        message = f"each call of the program starts from the present value of {', '.join(normal.reset)}"
        warnings.warn(message, TraceWarning, stacklevel=level_of_caller())
    if check:
        with front.for_inference():
            run, fresh = program.module(), bool(normal.reset)
            checking.check(
                run, model, prepared.args, prepared.kwargs, graph=prepared.traced, target=_TARGET, fresh=fresh
            )
    return program


def _names(signature: inspect.Signature, count: int) -> list[str]:
    """The names of the first positional arguments. Those that go to `*args` are `args_0`, `args_1` and so on."""
    names: list[str] = []
    for name, parameter in signature.parameters.items():
        names += [f"{name}_{each}" for each in range(count)] if parameter.kind is parameter.VAR_POSITIONAL else [name]
    return names[:count]


def _class_of(model: object) -> type:
    owner = getattr(model, "__self__", model)
    return type(owner) if isinstance(owner, nn.Module) else fx.GraphModule
