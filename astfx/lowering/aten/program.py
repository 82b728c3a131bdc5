"""Calls torch.export on a graph in normal form."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from astfx import structures
from astfx.ir.graph import holder_of
from astfx.ir.regions import Region
from astfx.lowering.aten.recording import record
from astfx.lowering.inputs import Input
from astfx.lowering.layouts import Layout, Nested, split, unique_names
from astfx.torch_private import exporting, graphs, modules, shape_env
from astfx.value import Value


class Exported(NamedTuple):
    program: ExportedProgram
    """It takes and gives the plain forms of the arguments and the result."""
    result: Layout


def export_graph(
    module: fx.GraphModule, inputs: Sequence[Input], layout: Nested, names: Sequence[str], like: type
) -> Exported:
    """`layout` is that of `(args, kwargs)`, `names` are those of `args`, and `like` is the model's class."""
    holder = holder_of(module)
    graphs.share_tensor_tables(module, holder)  # export puts its fake tensors into these
    for name, child in list(holder.named_children()):
        if isinstance(child, Region):
            del modules.children(holder)[name]
    return export_function(lambda *leaves: record(module, leaves, holder), holder, inputs, layout, names, like)


def export_function(
    function: Callable[..., Value],
    holder: nn.Module,
    inputs: Sequence[Input],
    layout: Nested,
    names: Sequence[str],
    like: type,
) -> Exported:
    """Export a function of the inputs, which uses the holder's tensors. The holder becomes the exported module."""
    args, kwargs = layout.plain(each.example for each in inputs)
    marked = layout.plain(inputs)
    is_input = [isinstance(each, Input) for each in exporting.leaves_of(marked)]
    results: list[Layout] = []

    def forward(self: nn.Module, /, *args: Value, **kwargs: Value) -> Value:
        leaves = [leaf for leaf, wanted in zip(exporting.leaves_of((args, kwargs)), is_input) if wanted]
        _impose(inputs, leaves)
        result, outputs = split(function(*leaves))
        results.append(result)
        return result.plain(outputs)

    parameters = unique_names([[name] for name in names], taken=kwargs)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", *parameters, *kwargs)])
    forward.__signature__ = signature  # type: ignore[attr-defined]
    # Quantizers select nodes by the name of a module's class, and export takes the root's from this one.
    members = {"forward": forward, "__module__": like.__module__, "__qualname__": like.__qualname__}
    holder.__class__ = type(like.__name__, (nn.Module,), members)
    sizes = structures.map_leaves(marked, _dims)
    with shape_env.small_sizes_are_symbolic():
        program = torch.export.export(holder, args, kwargs, dynamic_shapes=dict(zip(parameters, sizes[0])) | sizes[1])
    return Exported(program, results[-1])


def _dims(leaf: Value) -> Any:
    """`Dim.AUTO` lets a model need more than was declared. It then raises for the other sizes, as it does in eager."""
    if not isinstance(leaf, Input):
        return None
    dims = [None if axis.symbol is None else Dim.AUTO for axis in leaf.axes]
    return dims if isinstance(leaf.example, Tensor) else dims[0]


def _impose(inputs: Sequence[Input], leaves: Sequence[Value]) -> None:
    """Tell export the declared ranges, and which sizes are tied to each other."""
    first: dict[str, Value] = {}
    for declared, leaf in zip(inputs, leaves):
        for axis, size in zip(declared.axes, leaf.shape if isinstance(leaf, Tensor) else [leaf]):
            if axis.symbol is None:
                continue
            value = first.setdefault(axis.symbol, (size - axis.offset) // axis.scale)
            facts = [size == axis.scale * value + axis.offset]
            facts += [value >= axis.low] if axis.low or axis.offset else []
            facts += [] if axis.high is None else [value <= axis.high]
            for fact in facts:
                bool(fact)  # it holds for the example, so asking makes it a guard
