"""`export_onnx`: a model as one ONNX file."""

from __future__ import annotations

import importlib.util
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from astfx.capture.state.call_stack import level_of_caller
from astfx.deployment import files, front
from astfx.errors import TraceWarning
from astfx.lowering.normalizing import normalize
from astfx.value import Value

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch.onnx import ONNXProgram

_log = logging.getLogger(__name__)


def export_onnx(
    model: nn.Module | Callable[..., Any],
    args: Sequence[Value] = (),
    kwargs: Mapping[str, Value] | None = None,
    f: str | os.PathLike[str] | None = None,
    *,
    dynamic_shapes: Any = None,
    state: Literal["reset", "io"] = "reset",
    check: bool = True,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    opset_version: int | None = None,
    external_data: bool = False,
    custom_translation_table: Mapping[Any, Callable[..., Any]] | None = None,
) -> ONNXProgram:
    """The model with its branches, loops and checks as an ONNX model for inference.

    Raises `astfx.passes.LoweringError`, with the model's line, for what ONNX cannot express.

    Args:
        model: a module, a function, a bound method, or a graph from `symbolic_trace`.
        args, kwargs: one call. Its tensors become the inputs, in order, and all else is fixed.
        f: the file to write. It appears, or is replaced, only once the export and its check have succeeded.
        dynamic_shapes: the sizes that vary, spelled as for `torch.export.export`. Left out, all of them do.
        state: what becomes of tensors that one call writes and the next reads. With "reset" each call starts from their
            present values. With "io" they are further inputs and outputs, after the model's own.
        check: hold the result against eager in onnxruntime, also on other sizes and arms, and raise if they differ.
        input_names, output_names: names for the first inputs and outputs, in place of the model's own.
        opset_version: left out, it is the one that `torch.onnx.export` would use.
        external_data: put the weights into a second file, `f` with `.data` added. Above 1.5 GB they always are.
        custom_translation_table: translations for operators, as for `torch.onnx.export`.
    """
    if state not in ("reset", "io"):
        raise ValueError(f"state must be 'reset' or 'io', not {state!r}")
    if external_data and f is None:
        raise ValueError("external_data=True needs a file to write; pass f")
    if f is not None:
        files.destination(f)
    require_packages(check)
    # These need the packages.
    from astfx.deployment.onnx_program import Program, check_in_onnxruntime
    from astfx.lowering.onnx.model import TARGET, opset_for, translate
    from astfx.lowering.onnx.optimizing import optimize

    opset = opset_for(opset_version)
    _log.info("tracing")
    prepared = front.prepare(model, args, kwargs, dynamic_shapes)
    flat = prepared.flat
    with front.for_inference():
        _log.info("lowering")
        normal = normalize(
            flat.module, flat.args, {}, flat.declaration, carries_may_grow=True, state=state, target=TARGET
        )
        kept = normal.state if state == "io" else ()
        _log.info("translating")
        translated = translate(normal.module, flat.inputs, kept, opset, custom_translation_table or {})
    _log.info("optimizing")
    optimize(translated.model, opset)
    _rename(translated.model, input_names, output_names)
    program = Program(translated.model, flat.layout, translated.result, [each.value.clone() for each in kept])

    reset = [*normal.reset, *(each.name for each in normal.state if state == "reset" and each.name not in normal.reset)]
    if reset:
        advice = "; pass state='io' to make it an input and an output" if state == "reset" else ""
        _warn(f"each call of the ONNX model starts from the present value of {', '.join(reset)}{advice}")
    if translated.changed:
        _warn(f"the model changes {', '.join(translated.changed)} in place, which the ONNX model's caller will not see")

    if f is None:
        if check:
            _log.info("checking")
            check_in_onnxruntime(program, prepared, None, fresh=bool(reset))
        return program
    with files.replacing(f) as scratch:
        _log.info("writing")
        program.save(scratch, external_data=external_data)
        if check:
            _log.info("checking")
            check_in_onnxruntime(program, prepared, scratch, fresh=bool(reset))
    return program


def require_packages(check: bool) -> None:
    """Raises ImportError, in one line, if a package of the `onnx` extra is missing."""
    needed = ["onnx", "onnxscript", *(["onnxruntime"] if check else [])]
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise ImportError(f"the export to ONNX needs {' and '.join(missing)}: pip install 'astfx[onnx]'")


def _rename(model: ir.Model, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    from onnx_ir.passes.common import NameFixPass

    graph = model.graph
    for kind, values, names in (("input", graph.inputs, input_names), ("output", graph.outputs, output_names)):
        if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
            raise TypeError(f"{kind}_names must be a list of names, not {names!r}")
        if len(names) > len(values):
            own = ", ".join(str(each.name) for each in values)
            raise ValueError(f"{kind}_names has {len(names)} names, but the model's {kind}s are: {own}")
        for value, name in zip(values, names):
            value.name = name
    every = [str(each.name) for each in (*graph.inputs, *graph.outputs)]
    if repeated := sorted({name for name in every if every.count(name) > 1}):
        raise ValueError(f"two of the model's inputs and outputs would have the name {repeated[0]!r}")
    if input_names or output_names:
        NameFixPass()(model)  # a weight may have had one of the names


def _warn(message: str) -> None:
    warnings.warn(message, TraceWarning, stacklevel=level_of_caller())
