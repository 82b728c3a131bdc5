"""Calls torch.export on a graph in normal form."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from astfx import collector, structures
from astfx.ir import tree
from astfx.ir.graph import holder_of
from astfx.ir.regions import LoweringError, Region
from astfx.lowering.aten.recording import record
from astfx.lowering.inputs import Input
from astfx.lowering.layouts import Layout, Nested, parts_of, split, unique_names
from astfx.lowering.normalizing import Normalized
from astfx.torch_private import exporting, graphs, modules, proxies, shape_env
from astfx.torch_private.shape_env import Assumptions
from astfx.value import Value

_GLOBALS_OF_CODE = ("inf", "nan", "torch", "device", "math", "pytree", "fx_pytree")  # which an argument would hide


class Interface(NamedTuple):
    """How the model is called."""

    signature: inspect.Signature
    inputs: Sequence[Input]
    layout: Nested
    """That of the pair `(args, kwargs)`."""
    model_class: type


class Exported(NamedTuple):
    program: ExportedProgram
    """It takes and gives the plain forms of the arguments and the result."""
    arguments: Nested
    result: Layout
    changed: dict[str, tuple[int | str, int | None]]
    """The lists, dicts and objects that the model changes, by parameter. Each has its position or keyword in the call,
    and its place in `structures.walk` of the result if the model also returns it."""


def remarks_on(normal: Normalized) -> list[str]:
    """What the user has to be told about ways in which the program differs from the model."""
    reset = [f"each call starts from the present value of {', '.join(normal.reset)}"] if normal.reset else []
    return [f"the exported program differs from the model: {each}" for each in (*reset, *normal.notes)]


def state_outside(normal: Normalized, module: nn.Module) -> list[str]:
    """The names of the state that is no buffer or parameter of the module."""
    registered = set(map(id, (*module.parameters(), *module.buffers())))
    return [each.name for each in normal.state if id(tree.fetch(normal.module, each.target)) not in registered]


def export_graph(normal: Normalized, interface: Interface) -> Exported:
    """The graph returns the pair of the model's result and its arguments, as they are after the call."""
    module = normal.module
    for state in normal.state:  # or else running the program would change the model
        parent, name = tree.parent_and_name(module, state.target)
        own = state.value.clone()
        is_weight = name in modules.parameters(parent)
        modules.table_holding(parent, name)[name] = nn.Parameter(own, requires_grad=False) if is_weight else own
    holder = holder_of(module)
    graphs.share_tensor_tables(module, holder)  # export puts its fake tensors into these
    for name, child in list(holder.named_children()):
        if isinstance(child, Region):
            del modules.children(holder)[name]
    return export_function(functools.partial(record, module, holder), holder, interface)


def export_function(
    function: Callable[[list[Value], Assumptions], Value], holder: nn.Module, interface: Interface
) -> Exported:
    """Export a function of the inputs that returns such a pair. The holder of its tensors is what torch exports."""
    inputs, layout = interface.inputs, interface.layout
    args, kwargs = layout.plain(each.example for each in inputs)
    marked = layout.plain(inputs)
    is_input = [isinstance(each, Input) for each in exporting.leaves_of(marked)]
    parameters = unique_names(
        [[name] for name in _names(interface.signature, len(args))], taken=[*kwargs, *_GLOBALS_OF_CODE]
    )
    places = dict(zip([*parameters, *kwargs], [*range(len(args)), *kwargs]))
    found: list[Any] = []

    def forward(self: nn.Module, /, *args: Value, **kwargs: Value) -> Value:
        leaves = [leaf for leaf, wanted in zip(exporting.leaves_of((args, kwargs)), is_input) if wanted]
        if any(axis.symbol for each in inputs for axis in each.axes):
            shape_env.stop_caching_kernels()
        with proxies.unrecorded():
            _impose(inputs, leaves)
        given, named = layout.build(leaves)
        result, finals = function(leaves, assumptions := Assumptions())
        result, outputs = split(result)
        changed = {
            name: (place, _place_in(result.build(outputs), final))
            for (name, place), first, final in zip(places.items(), (*given, *named.values()), finals)
            if parts_of(first) is not None and not _is_alike(first, final)
        }
        found[:] = assumptions, result, changed
        return result.plain(outputs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", *places)])
    forward.__signature__ = signature  # type: ignore[attr-defined]
    # Quantizers select nodes by the name of a module's class, and export takes the root's from this one.
    like = interface.model_class
    members = {"forward": forward, "__module__": like.__module__, "__qualname__": like.__qualname__}
    holder.__class__ = type(like.__name__, (nn.Module,), members)
    sizes = structures.map_leaves(marked, _dims)
    dims = dict(zip(parameters, sizes[0])) | sizes[1]
    try:
        with shape_env.small_sizes_are_symbolic(), collector.paused():
            program = torch.export.export(holder, args, kwargs, dynamic_shapes=dims)
    except Exception as error:
        if not found:
            raise
        cause = str(error).strip().partition("\n")[0]
        raise LoweringError(
            f"torch.export fails on the graph after all of it was recorded\nCause: {type(error).__name__}: {cause}\n"
            "Fix: export to ONNX, which does not go through torch.export, and report this as a bug in astfx"
        ) from error
    shape_env.drop_unused_ranges(program)
    found[0].reword_assertions(program.graph_module)
    return Exported(program, layout, *found[1:])


def _names(signature: inspect.Signature, count: int) -> list[str]:
    """The names of the first positional arguments. Those that go to `*args` are `args_0`, `args_1` and so on."""
    names: list[str] = []
    for name, parameter in signature.parameters.items():
        names += [f"{name}_{each}" for each in range(count)] if parameter.kind is parameter.VAR_POSITIONAL else [name]
    return names[:count]


def _is_alike(one: Value, other: Value) -> bool:
    """Whether the two have the same layout, and the very same tensors."""
    (layout, leaves), (other_layout, other_leaves) = split(one), split(other)
    return list(map(id, leaves)) == list(map(id, other_leaves)) and layout == other_layout


def _place_in(result: Value, part: Value) -> int | None:
    found = enumerate(structures.walk(result))
    return next((place for place, each in found if type(each) is type(part) and _is_alike(each, part)), None)


def _dims(leaf: Value) -> Any:
    """`Dim.AUTO` lets a model need more than was declared. It then raises for the other sizes, as it does in eager."""
    if not isinstance(leaf, Input):
        return None
    if not isinstance(leaf.example, Tensor):
        return None if leaf.axes[0].symbol is None else Dim.AUTO
    # A size that is still 1 is one that the model cannot take larger. It may be there to be broadcast.
    return [Dim.AUTO if axis.symbol and (axis.example, axis.offset) != (1, 0) else Dim.STATIC for axis in leaf.axes]


def _impose(inputs: Sequence[Input], leaves: Sequence[Value]) -> None:
    """Tell export the declared ranges, and which sizes are tied to each other."""
    first: dict[str, Value] = {}
    for declared, leaf in zip(inputs, leaves):
        for axis, size in zip(declared.axes, leaf.shape if isinstance(leaf, Tensor) else [leaf]):
            if axis.symbol is None:
                continue
            value: Value = first.setdefault(axis.symbol, (size - axis.offset) // axis.scale)
            facts = [size == axis.scale * value + axis.offset]
            facts += [value >= axis.low] if axis.low or axis.offset else []
            facts += [] if axis.high is None else [value <= axis.high]
            for fact in facts:
                bool(fact)  # it holds for the example, so asking makes it a guard
