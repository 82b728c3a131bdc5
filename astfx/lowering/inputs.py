"""Gives a graph one placeholder for each tensor of an example call.

For `forward(batch, scale=2)` and the example `{"ids": t}`, the flat graph starts with

    def forward(self, batch_ids):
        batch = ops.rebuild(dict, [("ids", batch_ids)], {})

and has `2` wherever it had `scale`. The arguments' containers have become local objects, so the passes that take local
objects apart need no second case for them.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument

from astfx import structures
from astfx.analysis.execution import run_node, with_values
from astfx.analysis.shapes.declaration import Axis, Declaration, DeclaredInput, Item, Path, declare, name_of, steps_into
from astfx.ir import checks, ops, tree
from astfx.ir.codegen import parameter_name
from astfx.ir.graph import Graph, GraphModule, adopt, holder_of
from astfx.ir.nodes import calls
from astfx.ir.regions import LoweringError, Region
from astfx.ir.root import ROOT_ATTRIBUTE, Root
from astfx.lowering.layouts import Nested, Step, key_of, rebuilt, split, unique_names
from astfx.torch_private import modules
from astfx.value import Value


@dataclass(frozen=True, eq=False)
class Input(structures.Internal):
    """A tensor, or an int that was declared to vary, whose one axis then stands for its value."""

    name: str
    example: Tensor | int
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Flat:
    module: GraphModule
    """It shares its tensors with the traced graph, and none of its modules."""
    inputs: tuple[Input, ...]
    layout: Nested
    """That of the pair `(args, kwargs)`. Its leaves are the inputs, in order."""

    @property
    def args(self) -> tuple[Tensor | int, ...]:
        return tuple(each.example for each in self.inputs)

    @property
    def declaration(self) -> Declaration:
        return declaration_of(self.inputs)


def declaration_of(inputs: Sequence[Input]) -> Declaration:
    return Declaration(
        tuple(DeclaredInput(each.name, (), each.axes, isinstance(each.example, Tensor)) for each in inputs)
    )


def flatten(
    module: fx.GraphModule,
    args: Sequence[Value],
    kwargs: Mapping[str, Value],
    dynamic_shapes: Any = None,
    with_arguments: bool = False,
) -> Flat:
    """The graph for calls that are like this one. Raises GuardError if it was traced for another kind of call.

    With `with_arguments` it returns the pair of its result and all its arguments, as they are after the call.
    """
    signature = inspect.signature(module.forward)
    inputs, layout = inputs_of(signature, args, kwargs, dynamic_shapes)
    marked_args, marked_kwargs = layout.build(inputs)
    bound = signature.bind(*marked_args, **marked_kwargs)
    bound.apply_defaults()
    values = [bound.arguments[parameter_name(node)] for node in module.graph.find_nodes(op="placeholder")]
    watched = [*marked_args, *marked_kwargs.values()] if with_arguments else None
    return Flat(with_flat_inputs(module, values, inputs, watched), inputs, layout)


def inputs_of(
    signature: inspect.Signature, args: Sequence[Value], kwargs: Mapping[str, Value], dynamic_shapes: Any
) -> tuple[tuple[Input, ...], Nested]:
    """The inputs of a call, with copies of its tensors, and the layout of `(args, kwargs)`."""
    declared = {(each.parameter, each.path): each for each in declare(signature, args, kwargs, dynamic_shapes).inputs}
    places: dict[Path, tuple[str, Path]] = {
        (Item(0), Item(index)): _place_of(signature, index) for index in range(len(args))
    }
    places |= {(Item(1), Item(key)): _place_of(signature, key) for key in kwargs}
    numbers = [
        (*start, *path[len(inside) :])
        for (parameter, path), each in declared.items()
        for start, (name, inside) in places.items()
        if not each.is_tensor and name == parameter and path[: len(inside)] == inside
    ]
    layout, leaves = split((tuple(args), dict(kwargs)), numbers)
    assert isinstance(layout, Nested)
    for start, (parameter, inside) in places.items():
        _check_constants((args, kwargs)[key_of(start[0])][key_of(start[1])], name_of(parameter, inside))
    inputs, spelled = [], []
    for path, words, leaf in zip(layout.paths(), layout.words(), leaves):
        parameter, inside = places[path[:2]]
        place = (parameter, (*inside, *path[2:]))
        if place not in declared:
            raise LoweringError(f"{name_of(*place)} is a nested tensor, which cannot be exported; pad it")
        first = [words[1]] if path[0] == Item(1) else [parameter, *(str(key_of(step)) for step in inside)]
        spelled.append([*first, *words[2:]])
        inputs.append(Input("", leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, declared[place].axes))
    return tuple(dataclasses.replace(each, name=name) for each, name in zip(inputs, unique_names(spelled))), layout


def _place_of(signature: inspect.Signature, argument: int | str) -> tuple[str, Path]:
    """The parameter that gets the argument at this position or keyword, and where in `*args` or `**kwargs` it is."""
    by_kind = {each.kind: name for name, each in signature.parameters.items()}
    if isinstance(argument, str):
        named = signature.parameters.get(argument)
        if named is not None and named.kind in (named.POSITIONAL_OR_KEYWORD, named.KEYWORD_ONLY):
            return argument, ()
        return by_kind[inspect.Parameter.VAR_KEYWORD], (Item(argument),)
    positional = [name for name, each in signature.parameters.items() if each.kind < each.VAR_POSITIONAL]
    if argument < len(positional):
        return positional[argument], ()
    return by_kind[inspect.Parameter.VAR_POSITIONAL], (Item(argument - len(positional)),)


def _check_constants(argument: Value, name: str) -> None:
    """An array is data, so a user would not expect the example's numbers to be built into the program."""
    if any(isinstance(each, np.ndarray) for each in structures.walk(argument)):
        raise LoweringError(f"the argument {name} holds a NumPy array, which cannot be an input; pass a tensor")


def with_flat_inputs(
    module: fx.GraphModule, values: Sequence[Value], inputs: Sequence[Input], watched: Sequence[Value] | None = None
) -> GraphModule:
    """The module with these inputs. `values` has one for each of its own placeholders, with `Input`s as leaves.

    The caller cannot see what the new module does to the lists, dicts and objects among its arguments. If some of the
    values, or of the items of `*args` and `**kwargs`, are `watched`, it returns the pair of its result and those.
    """
    holder, graph = private_holder(module), Graph()
    placeholders = {each: graph.placeholder(each.name) for each in inputs}

    def constant(value: Value) -> Argument:
        if isinstance(value, Input):
            return placeholders[value]
        if type(value) in structures.LITERALS or isinstance(value, (slice, type)):
            return value
        vars(holder)[name := tree.free_name(holder, "_constant_argument")] = value
        return graph.create_node("get_attr", name)

    def nested(layout: Nested, parts: dict[Step, Argument]) -> Argument:
        if layout.cls is tuple:
            return tuple(parts.values())
        if issubclass(layout.cls, tuple) and not structures.is_python_class(layout.cls):
            return graph.call_function(layout.cls, (tuple(parts.values()),))
        contents, attributes = layout.state(parts)
        if issubclass(layout.cls, dict):
            contents = [(constant(key), part) for key, part in contents or ()]
        state: Value = (layout.cls, contents, attributes)
        return graph.call_function(ops.rebuild, state)

    made: dict[int, Argument] = {}

    def argument(value: Value, is_starred: bool = False) -> Argument:
        if is_starred:
            return nested(Nested(type(value), {}), {step: argument(part) for step, part in steps_into(value)})
        if id(value) not in made:
            made[id(value)] = split(value)[0].fold(iter(()), constant, nested)
        return made[id(value)]

    own = dict(zip(module.graph.find_nodes(op="placeholder"), values))
    copies: dict[fx.Node, Any] = {node: argument(each, str(node.target)[0] == "*") for node, each in own.items()}
    known = {node: split(each)[0].fold(iter(()), _example_of, rebuilt) for node, each in own.items()}
    for node in module.graph.nodes:
        if node in copies:
            continue
        if calls(node, checks.guard_argument) and _is_settled(node, known, copies):
            run_node(node, *with_values((node.args, node.kwargs), known.__getitem__))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    if watched is not None:
        output = graph.output_node()
        output.args, output.type = ((output.args[0], tuple(made.get(id(each)) for each in watched)),), None
    flat = adopt(holder, graph, type(module).__name__)
    flat.meta = dict(module.meta)
    if (root := vars(flat).get(ROOT_ATTRIBUTE)) and root.module is holder:
        root.module = flat
    return flat


def _example_of(value: Value) -> Value:
    return value.example if isinstance(value, Input) else value


def _is_settled(guard: fx.Node, known: dict[fx.Node, Value], copies: dict[fx.Node, Any]) -> bool:
    """Whether the example decides the guard for every call. Only sizes, and the values of inputs, can change."""
    if not all(each in known for each in guard.all_input_nodes):
        return False
    subject = copies[guard.args[0]] if isinstance(guard.args[0], fx.Node) else None
    is_input = isinstance(subject, fx.Node) and subject.op == "placeholder"
    return not (is_input and guard.kwargs.keys() & {"length", "value"})


def private_holder(module: fx.GraphModule) -> nn.Module:
    """The module's attributes in a tree of shallow copies, so that assignments leave the original alone."""
    holder = holder_of(module)
    copies: dict[int, nn.Module] = {id(module): holder}

    def twin(original: nn.Module | None) -> nn.Module | None:
        if original is None or isinstance(original, (Region, fx.GraphModule, torch.jit.ScriptModule)):
            return copies.get(id(original), original)
        if id(original) not in copies:
            copies[id(original)] = modules.shallow_copy(original)
            own_children(copies[id(original)])
        return copies[id(original)]

    def own_children(parent: nn.Module) -> None:
        modules.children(parent).update({name: twin(child) for name, child in modules.children(parent).items()})

    own_children(holder)
    if root := vars(holder).get(ROOT_ATTRIBUTE):
        vars(holder)[ROOT_ATTRIBUTE] = Root(twin(root.module) or root.module, root.model_class)
    return holder
