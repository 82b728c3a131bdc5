"""What `export_onnx` returns, and its check in onnxruntime. Importing this needs the `onnx` extra."""

from __future__ import annotations

import contextlib
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.onnx import ONNXProgram

from astfx.capture.state.call_stack import level_of_caller
from astfx.deployment import checking, front
from astfx.deployment.objects import inputs_for
from astfx.errors import TraceWarning
from astfx.ir.regions import LoweringError
from astfx.lowering.layouts import Nested
from astfx.lowering.onnx.model import TARGET, Result
from astfx.lowering.onnx.optimizing import drawn_values
from astfx.torch_private import translation
from astfx.value import Value
from astfx.verification.calls import Call


class Program(ONNXProgram):
    """An ONNXProgram that takes the model's own arguments, objects included, or else one tensor for each input.

    With `state="io"`, the state follows the positional arguments.
    """

    def __init__(self, model: ir.Model, arguments: Nested, result: Result, state: Sequence[Tensor]) -> None:
        super().__init__(model, None)
        self.arguments, self.result = arguments, result
        self.initial_state = tuple(state)
        """The values at export of the inputs that `state="io"` adds."""

    def __call__(self, *args: Value, **kwargs: Value) -> Sequence[Tensor]:
        if not kwargs and len(args) == len(self.model.graph.inputs) and all(map(torch.is_tensor, args)):
            return super().__call__(*args)
        count = len(args) - len(self.initial_state)
        return super().__call__(*inputs_for(self.arguments, args[:count], kwargs), *args[count:])


def check_in_onnxruntime(
    program: Program, path: Path | None, model: front.Model, example: Call, graph: front.Model, fresh: bool
) -> None:
    """Raise LoweringError if the program, which is saved at `path` if that is given, differs from the model."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a call that the model refuses is no news
    options.intra_op_num_threads = torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        if path is None:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "model.onnx")
            program.save(path)
        try:
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            cause = str(error).replace(str(path), path.name).strip()
            if "NOT_IMPLEMENTED" not in cause and "is not a registered function/op" not in cause:
                raise LoweringError(
                    f"the export to {TARGET} fails its check: onnxruntime cannot load it\nCause: {cause}\n"
                    "Fix: if the file is for another runtime, pass check=False; otherwise report this as a bug in astfx"
                ) from None
            message = f"the export to {TARGET} could not be checked, because onnxruntime lacks a kernel: {cause}"
            return warnings.warn(message, TraceWarning, stacklevel=level_of_caller())
        with front.for_inference():
            run = _Stateful(runner(session, program), program.initial_state)
            checking.check(run, model, *example, graph=graph, target=TARGET, fresh=fresh)


class _Stateful(nn.Module):
    """Hands each call the state that the one before it gave. The comparison resets a module by copying it."""

    def __init__(self, run: Any, state: Sequence[Tensor]) -> None:
        super().__init__()
        self.run, self.state = run, [each.clone() for each in state]

    def forward(self, /, *args: Value, **kwargs: Value) -> Value:
        result, self.state = self.run(args, kwargs, self.state)
        return result


def runner(session: Any, program: Program) -> Any:
    """A function of a call's arguments and the state, which gives the model's result and the next state."""
    graph, arguments, (layout, complex_ones) = program.model.graph, program.arguments, program.result
    names, drawn = [each.name for each in graph.inputs], drawn_values(graph)
    is_drawn = [each in drawn for each in graph.outputs]

    def run(args: Value, kwargs: Value, state: Sequence[Tensor]) -> tuple[Value, list[Tensor]]:
        tensors = [torch.as_tensor(each) for each in (*inputs_for(arguments, args, kwargs), *state)]
        real = [
            (torch.view_as_real(each.resolve_conj()) if each.is_complex() else each).contiguous() for each in tensors
        ]
        found = session.run_with_ort_values(None, dict(zip(names, map(translation.to_ort_value, real))))
        outputs = [translation.from_ort_value(each).clone(memory_format=torch.contiguous_format) for each in found]
        outputs = [torch.view_as_complex(each) if at in complex_ones else each for at, each in enumerate(outputs)]
        # onnxruntime has a generator of its own, and the comparison takes a meta tensor for numbers that were drawn.
        results = [each.to("meta") if is_drawn[at] else each for at, each in enumerate(outputs)]
        return layout.build(results), outputs[len(outputs) - len(state) :]

    return run
