"""The guard that holds each call to the declaration."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from astfx.analysis.shapes import Attribute, Axis, Declaration, Item
from astfx.analysis.shapes.declaration import Path, bind, steps_into
from astfx.ir import checks
from astfx.ir.codegen import parameter_name
from astfx.ir.guards import is_guard
from astfx.ir.nodes import calls
from astfx.value import Value

_Place = tuple[str, Path]
_ITEM_GETTERS = (operator.getitem, tuple.__getitem__, list.__getitem__, dict.__getitem__)


def add_guard(
    module: fx.GraphModule, args: Sequence[Value], kwargs: Mapping[str, Value], declaration: Declaration
) -> None:
    """Put `checks.guard_sizes` after the guards of the arguments' structure, and before all that the model does."""
    if not declaration.inputs:
        return
    graph, example = module.graph, bind(inspect.signature(module.forward), args, kwargs)
    nodes, first = _entry_nodes(graph, declaration)
    rows: list[Any] = []
    ranges: dict[str, Any] = {}
    with graph.inserting_before(first):
        for each in declaration.inputs:
            node, value = nodes[each.parameter, ()], example[each.parameter]
            for depth, step in enumerate(each.path, 1):
                if (place := (each.parameter, each.path[:depth])) not in nodes:
                    nodes[place] = _follow(node, value, step)
                node, value = nodes[place], dict(steps_into(value))[step]
            rows.append((node, each.name, tuple(map(_spelled, each.axes)), *(() if each.is_tensor else ("int",))))
            ranges.update({axis.symbol: (axis.low, axis.high) for axis in each.axes if axis.symbol})
            _drop_implied_guards(node)
        graph.call_function(checks.guard_sizes, tuple(rows), ranges)


def _entry_nodes(graph: fx.Graph, declaration: Declaration) -> tuple[dict[_Place, fx.Node], fx.Node]:
    """The nodes that take the arguments apart, and the first node after them."""
    wanted = {(each.parameter, each.path[:depth]) for each in declaration.inputs for depth in range(len(each.path) + 1)}
    tensors = {(each.parameter, each.path) for each in declaration.inputs}
    places: dict[fx.Node, _Place] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            places[node] = parameter_name(node), ()
        elif (place := _place_of(node, places)) is not None and places[node.args[0]] not in tensors:
            places[node] = place
        elif not (node.op == "get_attr" or is_guard(node) or node.target is operator.is_):
            break
    return {place: each for each, place in places.items() if place in wanted}, node


def _place_of(node: Any, places: dict[fx.Node, _Place]) -> _Place | None:
    if not calls(node, getattr, *_ITEM_GETTERS) or len(node.args) != 2 or not isinstance(node.args[0], fx.Node):
        return None
    if node.args[0] not in places or type(node.args[1]) not in (int, str):
        return None
    parameter, path = places[node.args[0]]
    return parameter, (*path, (Attribute if node.target is getattr else Item)(node.args[1]))


def _follow(node: fx.Node, value: Value, step: Item | Attribute) -> fx.Node:
    if isinstance(step, Attribute):
        return node.graph.call_function(getattr, (node, step.name))
    # A subclass may give `[]` another meaning.
    base: Any = next((base for base in (tuple, list, dict) if isinstance(value, base)), type(value))
    getter = operator.getitem if type(value).__getitem__ is base.__getitem__ else base.__getitem__
    key: Any = step.key
    return node.graph.call_function(getter, (node, key))


def _spelled(axis: Axis) -> checks.Axis:
    if axis.symbol is None:
        return axis.example
    return axis.symbol if (axis.scale, axis.offset) == (1, 0) else (axis.symbol, axis.scale, axis.offset)


def _drop_implied_guards(node: fx.Node) -> None:
    """The declaration covers an argument's type and rank, and its guard has the more telling message."""
    for user in list(node.users):
        if user.target is checks.guard_argument and user.args[0] is node:
            user.kwargs = {aspect: value for aspect, value in user.kwargs.items() if aspect not in ("type", "rank")}
            if not user.kwargs:
                node.graph.erase_node(user)


def notes(declaration: Declaration) -> list[dict[str, Any]]:
    """What `explain` says of the guard."""
    nowhere = {"kind": "guarded", "file": "", "line": 0, "function": "", "source": ""}
    found = []
    for each in declaration.inputs:
        sizes = ", ".join(checks.axis_text(_spelled(axis)) for axis in each.axes)
        found.append(
            {**nowhere, "detail": f"{each.name} " + (f"has sizes ({sizes})" if each.is_tensor else f"is {sizes}")}
        )
    return found
