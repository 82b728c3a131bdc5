"""Analysing a graph under a declaration, and the questions that can be asked of the result."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from astfx import isolation, structures
from astfx.analysis.shapes import notes, values
from astfx.analysis.shapes.declaration import Attribute, Axis, Declaration, Item, Path, bind, steps_into
from astfx.analysis.shapes.facts import Facts
from astfx.analysis.shapes.interpreter import Finding, Interpreter
from astfx.analysis.shapes.model_state import SETTING
from astfx.analysis.shapes.sizes import ANY_INT, Size, Symbols, is_size, is_symbolic_test, tidy
from astfx.analysis.shapes.state import State
from astfx.analysis.shapes.values import NEVER, UNKNOWN, Abstract, Many, Real, Record, Setting, Shape, TensorValue
from astfx.ir.guards import is_guard
from astfx.ir.regions import Region, While, all_graphs, region_of
from astfx.ir.tree import MISSING
from astfx.quiet import warnings_ignored
from astfx.torch_private import symbolic
from astfx.value import Value

_MOST_RUNS = 6


def analyse(
    module: fx.GraphModule, args: Sequence[Value], kwargs: Mapping[str, Value] | None, declaration: Declaration
) -> Shapes:
    """What holds of the nodes on every call that has the example's structure and the declared sizes."""
    symbols = Symbols()
    interpreter = Interpreter(module, symbols)
    start = State(Facts(symbols))
    operands = _Inputs(declaration, start).of_call(module, args, kwargs)
    with isolation.settings_restored(), warnings_ignored(), symbolic.failures_unlogged():
        for run in range(_MOST_RUNS * 2):
            if run >= _MOST_RUNS:
                interpreter.model.give_up()
            state = start.fork()
            interpreter.model.start_call(state)
            interpreter.findings.clear()
            interpreter.values.clear()
            result = interpreter.run(module, operands, 0, state)
            interpreter.model.end_call(state)
            if interpreter.model.is_settled:
                break
    return Shapes(module, interpreter, state, result is NEVER)


class _Inputs:
    """The abstract values of the arguments."""

    def __init__(self, declaration: Declaration, state: State) -> None:
        self._state, self._symbols = state, state.facts.symbols
        self._declared = {
            (each.parameter, each.path): [self._size(axis) for axis in each.axes] for each in declaration.inputs
        }
        self._objects: dict[int, Abstract] = {}

    def _size(self, axis: Axis) -> Size:
        if axis.symbol is None:
            return axis.example
        range = max(axis.low, -(axis.offset // axis.scale)), math.inf if axis.high is None else axis.high
        symbol = self._symbols.named(axis.symbol, range, (axis.example - axis.offset) // axis.scale)
        return tidy(axis.scale * symbol + axis.offset)

    def of_call(self, module: fx.GraphModule, args: Sequence[Value], kwargs: Mapping[str, Value] | None) -> list[Any]:
        signature = inspect.signature(module.forward)
        given, operands = bind(signature, args, kwargs), []
        declared = {parameter for parameter, _ in self._declared}
        for name, parameter in signature.parameters.items():
            own_name = name if name in declared else name.strip("_")  # generated code spells `self` as `self_`
            if name in given:
                operands.append(self._value(given[name], own_name, ()))
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                operands.append(() if parameter.kind is parameter.VAR_POSITIONAL else self._state.stored({}))
            elif parameter.default is parameter.empty:
                raise TypeError(f"the example lacks the argument {name!r}")
            else:
                operands.append(self._value(parameter.default, own_name, ()))
        if symbolic.flattens_inputs(module.graph):
            named = dict(zip(signature.parameters, map(self._state.resolved, operands)))
            return list(module.graph.process_inputs(*named.values()))
        return operands

    def _value(self, value: Value, parameter: str, path: Path) -> Abstract:
        sizes = self._declared.get((parameter, path))
        if isinstance(value, Tensor):
            tensor = values.of_tensor(value)
            return UNKNOWN if tensor is UNKNOWN or sizes is None else tensor.sized(sizes)
        if type(value) is int:
            return sizes[0] if sizes else self._symbols.named(self._symbols.free_name("n"), ANY_INT, value)
        if type(value) is float:
            return Real(None, value)
        if type(value) is torch.Size:
            return Shape(self._symbols.named(self._symbols.free_name("n"), (0, math.inf), size) for size in value)
        if type(value) in structures.LITERALS:
            return Setting(value)
        if id(value) in self._objects:
            return self._objects[id(value)]
        is_plain = isinstance(value, (tuple, list, dict)) or structures.contents(value) is None
        if not is_plain or not (isinstance(value, tuple) or structures.is_record(value)):
            return UNKNOWN
        self._objects[id(value)] = UNKNOWN  # for a cycle
        parts = {step: self._value(part, parameter, (*path, step)) for step, part in steps_into(value)}
        items = {step.key: part for step, part in parts.items() if isinstance(step, Item)}
        attributes = {step.name: part for step, part in parts.items() if isinstance(step, Attribute)}
        contents = items if isinstance(value, dict) else list(items.values()) if isinstance(value, list) else None
        if isinstance(value, tuple):
            del self._objects[id(value)]
            return structures.like(value, items.values())
        found = contents if type(value) in (list, dict) else Record(type(value), contents, attributes)
        self._objects[id(value)] = self._state.stored(found)
        return self._objects[id(value)]


class Shapes:
    """Answers hold on every call that reaches the node, as long as the checks and guards before it stay in place."""

    def __init__(self, module: fx.GraphModule, found: Interpreter, state: State, always_raises: bool) -> None:
        self._module, self._found = module, found
        self._last_changes = {ref: time for time, ref in enumerate(state.changes)}
        self._shared = {graph for graph, calls in found.callers.items() if len(calls) > 1}
        for graph, calls in found.callers.items():  # outer graphs come first
            if any(call.graph in self._shared for call in calls):
                self._shared.add(graph)
        is_refused = always_raises and found.stopped_at is not None and is_guard(found.stopped_at)
        self.failed_guard = found.failed_guard if is_refused else None
        """The guard that ends every call, if there is one."""

    def _finding(self, node: fx.Node) -> Finding | None:
        """A graph that is called from two places has two sets of shapes, and so gets neither."""
        return None if node.graph in self._shared else self._found.findings.get(node)

    def is_reached(self, node: fx.Node) -> bool:
        """False if the node cannot run, or always raises, under the declaration and with the model as it is now."""
        return node in self._found.findings

    def teaches(self, node: fx.Node) -> bool:
        """Whether later answers may rest on this node's not having raised."""
        return node in self._found.teachers

    def constant(self, node: fx.Node) -> Value:
        """The node's value if it is always the same plain one, and else MISSING.

        It rests on the declaration and on the weights' sizes, and on no dtype, device, flag or written attribute.
        """
        finding = self._finding(node)
        if finding is None or finding.premises & SETTING or finding.refs:
            return MISSING

        def plain(value: Abstract) -> Value:
            if is_size(value) or is_symbolic_test(value):
                found = finding.facts.simplified(value) if is_size(value) else finding.facts.decide(value)
                return MISSING if type(found) not in (int, bool) else found
            if type(value) in (tuple, Shape):
                items = [plain(item) for item in value]
                if any(item is MISSING for item in items):
                    return MISSING
                return tuple(items) if type(value) is tuple else torch.Size(items)
            return value if type(value) in structures.LITERALS else MISSING

        return plain(finding.value)

    def value(self, node: fx.Node) -> Abstract:
        """The abstract value in its simplest form, or UNKNOWN if its sizes rest on a dtype, a device or a flag.

        Within one iteration of every loop, equal expressions are equal sizes.
        """
        finding = self._finding(node)
        if finding is None or finding.premises & SETTING or node in self._found.reshaped:
            return UNKNOWN
        return notes.simplified(finding.value, finding.facts)

    def note(self) -> None:
        """Write the notes into the graph and those of its regions, in place of any earlier ones."""
        writer = notes.Notes(self._found.symbols)
        with warnings_ignored():
            for part in all_graphs(self._module):
                for node in part.graph.nodes:
                    for key in notes.KEYS:
                        node.meta.pop(key, None)
                    if (finding := self._finding(node)) is None or node.op == "output":
                        continue
                    is_changed = any(self._last_changes.get(ref, -1) >= finding.time for ref in finding.refs)
                    if not is_changed and node not in self._found.reshaped:
                        writer.write(node, finding.value, finding.facts)
                    if region := region_of(node, part):
                        node.meta[notes.SIGNATURE] = self._signature(node, region, finding, writer)

    def _signature(self, call: fx.Node, region: Region, finding: Finding, writer: notes.Notes) -> notes.Signature:
        def of_argument(argument: Any) -> Abstract:
            found = self._found.findings
            return found[argument].value if isinstance(argument, fx.Node) else self._found.argument(argument)

        def noted(some: Any) -> tuple[Any, ...]:
            return tuple(None if each is NEVER else writer.if_known(each, finding.facts) for each in some)

        arguments = [of_argument(each) for each in call.args[region.leading :]]
        count = region.carried if isinstance(region, While) else 0
        carried = self._found.carries.get(call, arguments[:count])
        effect = self._found.effects.of(call)
        return notes.Signature(
            operands=noted(arguments[count:]),
            carried=noted(carried),
            results=noted(finding.value) if type(finding.value) is tuple else (),
            growing_axes=tuple(map(_growing_axes, arguments, carried)),
            writes=tuple(at for at, each in enumerate(call.args) if any(each is node for node in effect.writes)),
            is_ordered=effect.ordered,
            has_unknown_effects=effect.unknown,
        )


def _growing_axes(first: Abstract, carried: Abstract) -> tuple[int, ...]:
    if type(first) is type(carried) is TensorValue:
        return tuple(at for at, size in enumerate(carried.shape) if size != first.shape[at])
    return (0,) if type(carried) is Many and carried != first else ()
