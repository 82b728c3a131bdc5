"""The types of all values in a graph and its regions: from annotations, from the example, and by inference."""

from __future__ import annotations

import operator
import typing
from typing import Any

from torch import Tensor, fx, nn

from astfx.analysis.annotations import annotated_locals, hints
from astfx.analysis.annotations import rules as type_rules
from astfx.analysis.annotations.hints import Hint
from astfx.analysis.effects import Effects
from astfx.ir import ops
from astfx.ir.codegen import parameter_name
from astfx.ir.regions import Region, Transform, Try, While
from astfx.ir.tree import MISSING

_MOST_WIDENINGS = 4  # a loop's types settle in a pass or two, or never


class Types:
    """`types.of(argument)` is an annotation, or None where nothing is known.

    An argument of the model that nothing describes is a tensor, as in TorchScript. So these types are for
    annotating, and must not decide what a graph computes.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.effects = Effects(module)
        self.results: dict[fx.Node, list[Hint]] = {}  # of a region's call, one by one: some may be unknown
        self._types: dict[fx.Node, Hint] = {}
        self._layers: dict[nn.Module, Hint] = {}
        self._made_by: dict[fx.Node, fx.Node] = {}  # the node that made an empty list or dict
        self._filled: dict[fx.Node, Hint] = {}
        arguments = _argument_types(module)
        self._walk(module.graph, arguments)
        if self._filled:  # what an empty container holds shows only where it is filled
            self._walk(module.graph, arguments)

    def of(self, value: object) -> Hint:
        """The type of a node, or of a literal that may hold nodes."""
        if isinstance(value, fx.Node):
            return self._types.get(value)
        return Tensor if isinstance(value, Tensor) else hints.of_container(value, self.of)

    def _walk(self, graph: fx.Graph, arguments: list[Hint]) -> Any:
        """Returns what the graph returns, as an argument."""
        self._types.update(zip(graph.find_nodes(op="placeholder"), arguments))
        for node in graph.nodes:
            if node.op == "output":
                self._types[node] = hints.normal(node.type) or self.of(node.args[0])
                return node.args[0]
            if node.op != "placeholder":
                inferred = self._infer(node)
                self._types[node] = hints.normal(node.type) or inferred or _recorded(node)

    def _infer(self, node: fx.Node) -> Hint:
        first = node.args[0] if node.args else None
        if node.op == "get_attr":
            return hints.of_value(self.effects.attribute(node))
        if (called := self.effects.called_module(node)) is not None:
            return self._of_call(node, called)
        if node.target is operator.getitem and isinstance(first, fx.Node) and isinstance(node.args[1], int):
            if first in self.results:
                return self.results[first][node.args[1]]
        if node.target is ops.read_state and (owner := self.effects.static(first)) is not MISSING:
            return hints.of_value(getattr(owner, str(node.args[1]), MISSING))
        if (node.target is list or node.target is dict) and not first and not node.kwargs:
            self._made_by[node] = node
            return self._filled.get(node)
        if isinstance(first, fx.Node) and first in self._made_by:
            self._note_filling(node, self._made_by[first])
        return (type_rules.of_method if node.op == "call_method" else type_rules.of_function)(node, self.of)

    def _note_filling(self, node: fx.Node, container: fx.Node) -> None:
        found = None
        if node.target in ("append", "insert"):
            found = hints.generic(list, [self.of(node.args[-1])])
        elif node.target == "extend" or node.target is operator.iadd:
            found = hints.generic(list, [type_rules.element_type(self.of(node.args[1]))])
        elif node.target is operator.setitem and container.target is dict:
            found = hints.generic(dict, map(self.of, node.args[1:]))
        if found is not None:
            self._filled.setdefault(container, found)

    def _of_call(self, node: fx.Node, called: nn.Module) -> Hint:
        if isinstance(called, Region):
            self.results[node] = self._of_region(node, called)
            return hints.generic(tuple, self.results[node])
        if isinstance(called, fx.GraphModule) and node.op == "call_module" and not node.kwargs:
            given = [self.of(argument) for argument in node.args]
            declared = [hints.normal(each.type) for each in called.graph.find_nodes(op="placeholder")]
            self._walk(called.graph, [hint or passed for hint, passed in zip(declared, given)] + declared[len(given) :])
            return self.of(called.graph.output_node())
        if called not in self._layers:
            self._layers[called] = type_rules.of_layer(called)
        return self.of(node.args[-1]) if type(called) is nn.Identity and node.args else self._layers[called]

    def _of_region(self, call: fx.Node, region: Region) -> list[Hint]:
        self.effects.enter(call, region)
        operands = call.args[region.leading :]
        arguments = [self.of(operand) for operand in operands]
        bodies = [body.graph for body in region.graphs().values()]
        for body in bodies:
            for inner, outer in zip(body.find_nodes(op="placeholder"), operands):
                if isinstance(outer, fx.Node) and outer in self._made_by:
                    self._made_by[inner] = self._made_by[outer]
        if isinstance(region, While):
            return self._of_loop(bodies[0], arguments, region.carried)
        results = [hints.union(map(self.of, arms)) for arms in zip(*[self._walk(body, arguments) for body in bodies])]
        if isinstance(region, Try):
            return [None, *(hints.union([result, hints.NONE]) for result in results)]
        return [None] if isinstance(region, Transform) else results

    def _of_loop(self, body: fx.Graph, arguments: list[Hint], count: int) -> list[Hint]:
        carried, fixed = arguments[:count], arguments[count:]
        for _ in range(_MOST_WIDENINGS):
            results = self._walk(body, carried + fixed)[1:]
            widened = [hints.union([before, self.of(after)]) for before, after in zip(carried, results)]
            if widened == carried:
                return carried
            carried = widened
        self._walk(body, [None] * count + fixed)  # a tuple that grows with each iteration has no type
        return [None] * count


def _recorded(node: fx.Node) -> Hint:
    """What the user's annotation of a local, or an earlier run that left its values in `meta`, says."""
    if node.op != "get_attr" and (declared := annotated_locals.type_of(node)):
        return declared
    for key in ("val", "example_value"):
        if node.meta.get(key) is not None:
            return hints.of_value(node.meta[key])
    return hints.normal(node.meta.get("type"))


def _argument_types(module: fx.GraphModule) -> list[Hint]:
    example: Any = module.meta.get("example") or ((), {})
    args, kwargs = example
    found: list[Hint] = []
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if str(node.target).startswith("*"):
            args = ()
            found.append(None)
            continue
        default = node.args[0] if node.args and node.args[0] is not ... else MISSING
        value = args[position] if position < len(args) else kwargs.get(parameter_name(node), default)
        hint = hints.normal(node.type) or (_recorded(node) if value is MISSING else hints.of_value(value))
        if hint is hints.NONE or (hint is None and value is MISSING and node.type in (None, typing.Any)):
            hint = Tensor
        found.append(hints.union([hint, hints.NONE]) if default is None or value is None else hint)
    return found
