"""What a traced graph does when `torch.export.export` or `torch.onnx.export` calls it.

Export is then tracing already, so the arguments and the weights are fake tensors. Tracing pauses while the passes run.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from astfx.analysis.shapes.declaration import Axis
from astfx.errors import TraceWarning
from astfx.ir.regions import LoweringError
from astfx.lowering.aten.program import remarks_on, state_outside
from astfx.lowering.aten.recording import record
from astfx.lowering.inputs import Input, declaration_of, with_flat_inputs
from astfx.lowering.layouts import DYNAMIC, split, update
from astfx.lowering.normalizing import Normalized, normalize
from astfx.lowering.normalizing.results import StateMode
from astfx.lowering.onnx import tokens
from astfx.torch_private import exporting, shape_env
from astfx.torch_private.shape_env import Assumptions, expression_of, settled
from astfx.value import Value


def run_for_export(module: fx.GraphModule, arguments: Sequence[Value]) -> Value:
    """The module's result for one value per placeholder. Raises LoweringError for what export cannot express."""
    layout, leaves = split(tuple(arguments))
    leaves, assumptions = list(map(settled, leaves)), Assumptions()
    # A tensor that is passed twice is one input, since the model may write to it.
    given = {id(each): each for each in leaves if isinstance(each, DYNAMIC)}
    with shape_env.small_sizes_are_symbolic(), assumptions.small_sizes_allowed():
        axes = {key: _axes(each, assumptions) for key, each in given.items()}
        with exporting.paused():
            inputs = {key: _input(f"input_{at}", given[key], axes[key]) for at, key in enumerate(given)}
            values = layout.build(inputs.get(id(each), each) for each in leaves)
            normal = _normalized(module, values, list(inputs.values()))
            if torch.onnx.is_in_onnx_export() and tokens.has_checks(normal.module):
                tokens.with_token(normal.module)
        result, finals, *token = record(normal.module, module, list(given.values()), assumptions)
        if torch.onnx.is_in_onnx_export():
            result = tokens.depending_on(
                token[0] if token else None, result, _guards(list(given.values()), assumptions)
            )
    for argument, final in zip(arguments, finals):
        update(argument, final)  # the code that called the graph may go on to read it
    return result


def _guards(given: Sequence[Value], assumptions: Assumptions) -> list[Value]:
    """The tests for what export has assumed of the sizes of these arguments."""
    sizes = {expression_of(size): size for each in given for size in getattr(each, "shape", [each])}
    return [shape_env.computed(fact, sizes) for fact in assumptions.asserted() if fact.free_symbols <= sizes.keys()]


def _axes(value: Value, assumptions: Assumptions) -> tuple[Axis, ...]:
    if isinstance(value, (torch.SymBool, torch.SymFloat)):
        raise LoweringError("a traced graph cannot be exported with a symbolic bool or float; pass it as a tensor")
    axes = []
    for size in map(expression_of, value.shape if isinstance(value, Tensor) else [value]):
        low, high = assumptions.bounds(size)
        symbol = str(size) if size.free_symbols else None
        axes.append(Axis(int(assumptions.typical(size)), symbol, low or 0, high))
    return tuple(axes)


def _input(name: str, value: Value, axes: tuple[Axis, ...]) -> Input:
    sizes = [axis.example for axis in axes]
    example = torch.empty(sizes, dtype=value.dtype, device=value.device) if isinstance(value, Tensor) else sizes[0]
    return Input(name, example, axes)


def _normalized(module: fx.GraphModule, values: Sequence[Value], inputs: Sequence[Input]) -> Normalized:
    for_onnx = torch.onnx.is_in_onnx_export()
    target = "torch.onnx.export" if for_onnx else "torch.export"
    flat, examples = with_flat_inputs(module, values, inputs, watched=values), [each.example for each in inputs]
    state: StateMode = "reset" if for_onnx else "buffers"
    normal = normalize(flat, examples, {}, declaration_of(inputs), state=state, target=target)
    if new := state_outside(normal, module):
        raise LoweringError(
            f"{target} cannot express a write to {new[0]!r}, which is no buffer and which the next call reads\n"
            "Fix: use astfx.export, which makes it one"
        )
    for remark in remarks_on(normal):
        warnings.warn(remark, TraceWarning, stacklevel=1)
    return normal
