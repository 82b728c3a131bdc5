"""What makes a translated model smaller and faster."""

from __future__ import annotations

import contextlib
import logging
from collections import ChainMap
from collections.abc import Hashable, Iterator
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import onnxscript.version_converter
from onnx_ir.passes import common as passes

from astfx.lowering.onnx.writer import ALWAYS_FAILS
from astfx.torch_private import translation

_LARGE = 1024
_DRAWS = {
    *(f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")),
    "Bernoulli",
    "Multinomial",
    "Dropout",
}


def optimize(model: ir.Model, opset: int) -> None:
    """Convert the model to this opset, and optimize it, in place."""
    with _without_shapes(model.graph), unlogged():
        onnxscript.version_converter.convert_version(model, opset, fallback=True)
        _simplify(model)


@contextlib.contextmanager
def _without_shapes(graph: ir.Graph) -> Iterator[None]:
    """A value's shape may rest on a check or on an arm's condition, and the optimizer would pass it back to its source.

    After `if n == 1: y = Identity(x)` it would take `n` to be 1 everywhere. So it gets only the ranks.
    """
    shapes = {value: value.shape for node in graph.all_nodes() for value in node.outputs if value.const_value is None}
    results = [value.shape for value in graph.outputs]
    for value, shape in shapes.items():
        value.shape = None if shape is None else ir.Shape([None] * len(shape))
    yield
    for value, shape in (*shapes.items(), *zip(graph.outputs, results)):
        if shape is not None and value.producer() is not None:
            value.shape = shape


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """The libraries log a warning for each thing that they leave as it is."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("onnx_ir", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _simplify(model: ir.Model) -> None:
    """onnxscript's optimizer without its rewrite rules, which try each pattern on each node and change results.

    They take `x + 1e-9` for `x`. Runtimes make the fusions that matter when they load the model.
    """
    onnxscript.optimizer.inline(model)
    passes.RemoveUnusedNodesPass()(model)
    _merge_equal_nodes(model.graph, ChainMap())
    weights = _with_transposes_shared(model.graph)
    # Folding would store a weight once more for each form in which it is used.
    onnxscript.optimizer.fold_constants_ir(
        model, onnx_shape_inference=True, should_fold=lambda node: None if weights.isdisjoint(node.inputs) else False
    )
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
    )(model)
    _merge_equal_nodes(model.graph, ChainMap())
    ir.passes.Sequential(passes.RemoveUnusedNodesPass(), passes.OutputFixPass(), passes.NameFixPass())(model)


def _merge_equal_nodes(graph: ir.Graph, earlier: ChainMap[Hashable, ir.Node]) -> None:
    """onnx-ir's own pass leaves subgraphs alone, though a loop's body is where it matters."""
    for node in graph:
        if bodies := _bodies_of(node):
            for body in bodies:
                _merge_equal_nodes(body, earlier.new_child())
        elif (
            node.op_type not in _DRAWS and not node.domain and not any(each.is_graph_output() for each in node.outputs)
        ):
            settings = tuple((name, _hashable(each.value)) for name, each in node.attributes.items())
            first = earlier.setdefault((node.op_type, tuple(node.inputs), settings, len(node.outputs)), node)
            if first is not node:
                for own, other in zip(node.outputs, first.outputs):
                    own.replace_all_uses_with(other)
                graph.remove(node, safe=True)


def _hashable(setting: object) -> Hashable:
    if isinstance(setting, ir.TensorProtocol):
        return setting.dtype, str(setting.shape), setting.tobytes()
    return repr(setting)


def _bodies_of(node: ir.Node) -> list[ir.Graph]:
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def _with_transposes_shared(graph: ir.Graph) -> set[ir.Value]:
    """Transpose each weight once, in the main graph, or store it transposed if nothing else uses it.

    Gives the weights that are large enough to matter.
    """
    weights: Any = graph.initializers.values()
    for weight in list(weights):
        users = [use.node for use in weight.uses()]
        transposes = [node for node in users if node.op_type == "Transpose" and len(weight.shape or ()) == 2]
        transposes = [node for node in transposes if list(node.attributes.get_ints("perm", (1, 0))) == [1, 0]]
        if not transposes:
            continue
        shared = ir.Value(name=f"{weight.name}.T", type=weight.type, shape=ir.Shape(weight.shape[::-1]))
        if len(transposes) == len(users):
            shared.const_value = translation.onnx_tensor(weight.const_value.raw.t())
            graph.register_initializer(shared)
        else:
            graph.insert_before(graph[0], ir.node("Transpose", [weight], {"perm": [1, 0]}, outputs=[shared]))
        for node in transposes:
            node.outputs[0].replace_all_uses_with(shared)
    return {each for each in weights if each.const_value.size > _LARGE}


def drawn_values(graph: ir.Graph) -> set[ir.Value]:
    """The values of the main graph that depend on random numbers."""
    drawn: set[ir.Value] = set()
    for node in graph:
        inner = [each for body in _bodies_of(node) for each in body.all_nodes()]
        if any(_draws(each) or not drawn.isdisjoint(each.inputs) for each in (node, *inner)):
            drawn.update(node.outputs)
    return drawn


def _draws(node: ir.Node) -> bool:
    return node.op_type in _DRAWS and ALWAYS_FAILS not in node.metadata_props
