"""A graph in normal form as an ONNX model: its inputs, its outputs and its state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, fx

from astfx.analysis.shapes.declaration import Item, Path
from astfx.ir import modes
from astfx.ir.regions import LoweringError
from astfx.lowering import spelling
from astfx.lowering.inputs import Input
from astfx.lowering.layouts import Constant, Layout, Nested, split, unique_names
from astfx.lowering.normalizing import State
from astfx.lowering.onnx.interpreter import TARGET, Interpreter
from astfx.lowering.onnx.operators import Operators
from astfx.lowering.onnx.optimizing import unlogged
from astfx.lowering.onnx.sizes import Sizes
from astfx.lowering.onnx.writer import Writer
from astfx.torch_private import translation
from astfx.torch_private.shape_env import expression_of
from astfx.torch_private.symbolic import failures_unlogged
from astfx.value import Value

__all__ = ["TARGET"]


class Result(NamedTuple):
    layout: Layout
    """Its leaves are the model's first outputs. The new state follows them."""
    complex_ones: frozenset[int]
    """The positions of the outputs that hold complex numbers, as pairs along a last axis."""


class Translated(NamedTuple):
    model: ir.Model
    """It is not optimized yet, and has the opset that torch.onnx's translations are written for."""
    result: Result
    changed: tuple[str, ...]
    """The names of the inputs that the graph writes to, which in ONNX no caller sees."""
    reset: tuple[str, ...]
    """Those of the weights that it writes to. A graph in normal form has none."""


def opset_for(version: int | None) -> int:
    if version is None:
        return translation.DEFAULT_OPSET
    if type(version) is not int or not translation.BASE_OPSET <= version <= onnx.defs.onnx_opset_version():
        limits = f"from {translation.BASE_OPSET} to {onnx.defs.onnx_opset_version()}"
        raise ValueError(f"opset_version must be an int {limits}, not {version!r}")
    return version


def translate(
    module: fx.GraphModule,
    inputs: Sequence[Input],
    state: Sequence[State],
    opset: int,
    custom: Mapping[Any, Callable[..., Any]],
) -> Translated:
    """The `state` becomes further inputs and outputs. Raises LoweringError for what ONNX cannot express."""
    writer, depth = Writer(translation.Translator(opset, custom), Sizes()), modes.depth()
    operators = Operators(writer, _names_of_tensors(module))
    interpreter, memory = Interpreter(writer, operators), operators.memory
    specs = [*inputs, *(Input(each.name, each.value, each.axes) for each in state)]
    try:
        with failures_unlogged(), unlogged(), writer.sizes.world.mode, translation.whole_operators(), operators:
            given = [_input(each, writer, operators) for each in specs]
            arguments = [
                each if isinstance(spec.example, Tensor) else operators.item(each, spec.example)
                for spec, each in zip(specs, given)
            ]
            sources = list(map(memory.read, given))
            _impose(specs, arguments, writer)
            result = interpreter.run(module, arguments)
            result, *following = result if state else (result,)
            writer.origin = None
            layout, leaves = split(result, list(_numbers_in(split(result)[0])))
            results = [*map(interpreter.tensor, leaves), *following]
            outputs = [_output(memory.read(each), each, writer) for each in results]
            changed = [spec.name for spec, each, old in zip(inputs, given, sources) if memory.read(each) is not old]
    finally:
        modes.unwind(depth)
    if not outputs:
        raise LoweringError(
            f"ONNX cannot express a model without outputs, and this one returns {result!r}\n"
            "Fix: return a tensor or a number"
        )
    names = [each.name for each in inputs]
    names += unique_names([[each.name] for each in state], names)
    next_names = unique_names([[name, "next"] for name in names[len(inputs) :]], names)
    for value, name in zip(sources + outputs, names + layout.result_names(names + next_names) + next_names):
        value.name = name
    for value, tensor in zip(sources, given):
        writer.described(value, tensor)  # with the sizes that have turned out to be fixed or equal
    graph = ir.Graph(sources, outputs, nodes=writer.root.nodes, initializers=memory.weights, name="main_graph")
    functions = list(writer.translator.functions.values())
    model = ir.Model(graph, ir_version=translation.IR_VERSION, producer_name="astfx", functions=functions)
    translation.add_opset_imports(model)
    complex_ones = frozenset(at for at, each in enumerate(results) if each.is_complex())
    return Translated(model, Result(layout, complex_ones), tuple(changed), tuple(memory.changed_weights()))


def _names_of_tensors(module: fx.GraphModule) -> dict[int, str]:
    return {id(tensor): name for name, tensor in (*module.named_buffers(), *module.named_parameters())}


def _input(given: Input, writer: Writer, operators: Operators) -> Tensor:
    if isinstance(given.example, Tensor):
        shape = [axis.example if axis.symbol is None else writer.sizes.fresh(axis.example) for axis in given.axes]
        tensor = writer.sizes.tensor(shape, given.example)
    else:
        tensor = writer.sizes.scalar(torch.int64)
    for position, (axis, size) in enumerate(zip(given.axes, tensor.shape)):
        if axis.symbol is not None:
            name = axis.symbol if (axis.scale, axis.offset) == (1, 0) else f"{given.name}_{position}"
            writer.size_names[expression_of(size)] = name
    return operators.memory.add(tensor, writer.value(tensor))


def _impose(inputs: Sequence[Input], arguments: Sequence[Value], writer: Writer) -> None:
    """Check the declared ranges, and the sizes that are tied to each other."""
    first: dict[str, Value] = {}
    for declared, argument in zip(inputs, arguments):
        for axis, size in zip(declared.axes, argument.shape if isinstance(argument, Tensor) else [argument]):
            if axis.symbol is not None:
                value: Value = first.setdefault(axis.symbol, (size - axis.offset) // axis.scale)
                writer.sizes.assume(size == axis.scale * value + axis.offset)
                writer.sizes.assume(value >= axis.low)
                writer.sizes.assume(axis.high is None or value <= axis.high)
    writer.check_facts()


def _numbers_in(layout: Layout, path: Path = ()) -> Iterator[Path]:
    """The places of the results that are always the same number. One in a plain object is only a setting."""
    if isinstance(layout, Constant) and spelling.number_dtype(layout.value):
        yield path
    if isinstance(layout, Nested):
        for step, part in layout.parts.items():
            if isinstance(step, Item) or dataclasses.is_dataclass(layout.cls):
                yield from _numbers_in(part, (*path, step))


def _output(value: ir.Value, tensor: Tensor, writer: Writer) -> ir.Value:
    """The value, made to depend on the checks. It is stacked alone, and the token picks it out again."""
    writer.check_facts()
    if (token := writer.scope.token) is None:
        return writer.described(writer.add("Identity", value), tensor)
    stacked = writer.add("Unsqueeze", value, writer.constant([0]))
    return writer.described(writer.add("Gather", stacked, writer.add("Squeeze", token)), tensor)
