"""`export_onnx`: a model as one ONNX file."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import fx, nn

from astfx.capture.state.call_stack import level_of_caller
from astfx.capture.state.signals import TraceError
from astfx.deployment import direct, files, front
from astfx.errors import TraceWarning
from astfx.ir.regions import LoweringError
from astfx.lowering.inputs import Flat, flatten
from astfx.lowering.layouts import Nested
from astfx.lowering.normalizing import Normalized, normalize
from astfx.value import Value
from astfx.verification.calls import Call

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch.onnx import ONNXProgram

    from astfx.lowering.onnx.model import Translated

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
    from astfx.lowering.onnx.model import opset_for
    from astfx.lowering.onnx.optimizing import optimize

    example, opset = front.example_of(model, args, kwargs), opset_for(opset_version)
    with front.for_inference():
        lowered = _lower(model, example, dynamic_shapes, state, opset, custom_translation_table or {})
    translated, reset = lowered.translated, (*lowered.normal.reset, *lowered.translated.reset)
    _log.info("optimizing")
    optimize(translated.model, opset)
    _rename(translated.model, input_names, output_names)
    program = Program(
        translated.model, lowered.arguments, translated.result, [each.value for each in lowered.normal.state]
    )

    with contextlib.ExitStack() as stack:
        path = None if f is None else stack.enter_context(files.replacing(f))
        if path is not None:
            _log.info("writing")
            program.save(path, external_data=external_data)
        if check or lowered.refusal:
            _log.info("checking")
            try:
                check_in_onnxruntime(program, path, model, example, lowered.traced or model, fresh=bool(reset))
            except LoweringError as difference:
                raise lowered.refusal or difference from None  # a refusal names the line
        # Where warnings are errors, the old file stays.
        for remark in _remarks(lowered, reset, state):
            warnings.warn(remark, TraceWarning, stacklevel=level_of_caller())
    return program


class _Lowered(NamedTuple):
    translated: Translated
    arguments: Nested
    normal: Normalized
    traced: fx.GraphModule | None
    refusal: Exception | None = None
    """Why the model has no normal form, if it was translated without one."""


def _lower(
    model: front.Model, example: Call, dynamic_shapes: Any, state: Literal["reset", "io"], *options: Any
) -> _Lowered:
    from astfx.lowering.onnx.model import TARGET, translate

    traced = None
    try:
        _log.info("tracing")
        traced = front.trace(model, example)
        _log.info("lowering")
        flat = front.widened(flatten(traced, *example, dynamic_shapes))
        normal = normalize(
            flat.module, flat.args, {}, flat.declaration, carries_may_grow=True, state=state, target=TARGET
        )
        _log.info("translating")
        return _Lowered(translate(normal.module, flat.inputs, normal.state, *options), flat.layout, normal, traced)
    except (TraceError, LoweringError) as error:
        refusal = error

    def as_it_is(flat: Flat) -> _Lowered:
        translated = translate(flat.module, flat.inputs, (), *options)
        return _Lowered(translated, flat.layout, Normalized(flat.module), traced, refusal)

    if found := direct.translate(model, traced, example, dynamic_shapes, as_it_is):
        return found
    raise refusal


def _remarks(lowered: _Lowered, reset: Sequence[str], state: str) -> Iterator[str]:
    """How the ONNX model differs from the model."""
    if lowered.refusal:
        yield f"the ONNX model has only the example's path, and fails on sizes that take another: {lowered.refusal}"
    yield from (f"the ONNX model differs from the model: {note}" for note in lowered.normal.notes)
    if reset:
        advice = "; pass state='io' to make it an input and an output" if state == "reset" else ""
        yield f"each call of the ONNX model starts from the present value of {', '.join(reset)}{advice}"
    if changed := lowered.translated.changed:
        yield f"the model changes {', '.join(changed)} in place, which the ONNX model's caller will not see"


def require_packages(check: bool) -> None:
    """Raises ImportError, in one line, if a package of the `onnx` extra is missing."""
    needed = ["onnx", "onnxscript", *(["onnxruntime"] if check else [])]
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        message = f"the export to ONNX needs {' and '.join(missing)}: pip install 'astfx[onnx]'"
        raise ModuleNotFoundError(message, name=missing[0])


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
