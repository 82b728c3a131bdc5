"""Makes the code that Dynamo reads in place of a traced graph's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx, nn

from astfx.analysis.shapes.declaration import Axis
from astfx.ir import checks, ops
from astfx.ir.graph import Graph, adopt
from astfx.ir.nodes import calls
from astfx.ir.regions import If, LoweringError, Region, While, region_of
from astfx.ir.tree import fetch
from astfx.lowering import spelling
from astfx.lowering.aten.program import state_outside
from astfx.lowering.dynamo import operators
from astfx.lowering.inputs import Input, declaration_of, with_flat_inputs
from astfx.lowering.normalizing import normalize
from astfx.torch_private import exporting, modules
from astfx.value import Value

Described: TypeAlias = tuple[Any, ...]
"""An argument as a constant: its kind, such as "tensor" or "list", and what is known of it."""

Path = tuple[str, ...]

_TARGET = "torch.compile(fullgraph=True)"
_TYPICAL = 8  # for a size that Dynamo keeps symbolic


class Converted(NamedTuple):
    forward: Callable[..., Value]
    """It takes None, the held objects and the inputs, and gives the result and the arguments as they are afterwards."""
    held: tuple[Path, ...]
    """Where the module has the layers and tensors that are used."""
    settings: tuple[tuple[Path, Value], ...]
    """The plain attributes that it was made for, such as `training`."""


def convert(module: fx.GraphModule, arguments: Described) -> Converted | None:
    """None if no test depends on data, so that Dynamo can read the module as it is."""
    if not any(region_of(node, module) or calls(node, checks.check, checks.check_not) for node in module.graph.nodes):
        return None
    inputs: list[Input] = []
    with exporting.paused():
        try:
            values = _value(arguments, inputs)
        except LoweringError:
            return None
        flat, examples = with_flat_inputs(module, values, inputs, watched=values), [each.example for each in inputs]
        normal = normalize(flat, examples, {}, declaration_of(inputs), target=_TARGET, keeps_gradients=True)
    if not normal.reads_values:
        return None
    if lost := [*normal.reset, *state_outside(normal, module)]:
        raise LoweringError(f"{_TARGET} cannot express a write to {lost[0]!r}\nFix: make it a buffer of fixed shape")
    held: list[Path] = []
    return Converted(_function(normal.module, module, held), tuple(held), tuple(_settings(module)))


def _value(described: Described, inputs: list[Input]) -> Value:
    kind, *known = described
    if kind in ("tensor", "int"):
        name, sizes = f"input_{len(inputs)}", known[2] if known else [None]
        axes = tuple(Axis(_TYPICAL, f"{name}_{at}") if size is None else Axis(size) for at, size in enumerate(sizes))
        example = torch.empty([each.example for each in axes], dtype=known[0], device=known[1]) if known else _TYPICAL
        inputs.append(Input(name, example, axes))
        return inputs[-1]
    if kind == "object":
        raise LoweringError(f"{_TARGET} takes no {known[0]} for a graph with a test on a tensor's value")
    if kind == "dict":
        return {key: _value(item, inputs) for key, item in known[0]}
    return (
        known[0]
        if kind == "constant"
        else {"list": list, "tuple": tuple}[kind](_value(each, inputs) for each in known[0])
    )


def _settings(module: nn.Module) -> list[tuple[Path, Value]]:
    return [
        ((*filter(None, path.split(".")), name), value)
        for path, part in module.named_modules()
        if not isinstance(part, Region) and (part is module or not isinstance(part, fx.GraphModule))
        for name, value in vars(part).items()
        if type(value) in (bool, int, float, str, type(None)) and value == value and name not in _BOOKKEEPING
    ]


_BOOKKEEPING = (modules.BOOKKEEPING | set(vars(fx.GraphModule({}, fx.Graph())))) - {"training"}


def _function(normal: fx.GraphModule, original: nn.Module, held: list[Path]) -> Callable[..., Value]:
    """The graph's `forward`, which does not use `self`. What the original has under the same name goes into `held`."""
    graph, copies, found = Graph(in_region=True), dict[fx.Node, Any](), dict[str, Any]()
    for node in normal.graph.nodes:
        if node.op in ("get_attr", "call_module") and not region_of(node, normal) and node.target not in found:
            own, theirs = fetch(normal, node.target), fetch(original, node.target)
            if own is theirs or (isinstance(own, nn.Module) and type(own) is type(theirs)):
                held.append(tuple(node.target.split(".")))
                own = graph.placeholder(f"held_{len(held)}")
            found[node.target] = own
    for node in normal.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        region = region_of(node, normal)
        bodies: list[Any] = [_function(each, original, []) for each in region.graphs().values()] if region else []
        if isinstance(region, If):
            copies[node] = graph.call_function(operators.branch, (args[0], *bodies, *args[1:]))
        elif isinstance(region, While):
            copies[node] = graph.call_function(operators.loop, (args[0], *bodies, region.carried, *args[1:]))
        elif node.op == "get_attr":
            copies[node] = found[node.target]
        elif node.op == "call_module":
            copies[node] = graph.call_function(ops.call_module, (found[node.target], *args), kwargs)
        elif calls(node, checks.check):
            copies[node] = graph.call_function(operators.check, (args[0], spelling.message_of(*args[1:])))
        else:
            copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
    return type(adopt(nn.Module(), graph)).forward
