"""The walk over one graph's nodes, with the checks, guards and modes that change what is known after them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx, nn
from torch.fx.node import Argument

from astfx import structures
from astfx.analysis.effects import Effects
from astfx.analysis.effects.rules import has_hooks
from astfx.analysis.operators import row_of
from astfx.analysis.shapes import containers, control_flow, numbers, values
from astfx.analysis.shapes.callees import Callees
from astfx.analysis.shapes.calls import Calls
from astfx.analysis.shapes.facts import Facts, negated
from astfx.analysis.shapes.kernels import MODES_THAT_MATTER
from astfx.analysis.shapes.model_state import SETTING, ModelState, stored_attribute
from astfx.analysis.shapes.sizes import Symbols, Test, floor_divide, is_size, tidy
from astfx.analysis.shapes.state import UNKNOWN_MODE, Mode, State
from astfx.analysis.shapes.values import (
    NEVER,
    UNKNOWN,
    Abstract,
    Held,
    NoAnswer,
    OneOf,
    Ref,
    Setting,
    Shape,
    TensorValue,
)
from astfx.ir import checks, guards, modes, ops
from astfx.ir.nodes import row_for
from astfx.ir.regions import UNUSED, Region, all_graphs
from astfx.ir.tree import MISSING, fetch
from astfx.torch_private import operators


class Finding(NamedTuple):
    """What was found for one node, as of the moment after it ran."""

    value: Abstract
    """It holds no `Ref`."""
    facts: Facts
    premises: int
    refs: tuple[Ref, ...] = ()
    """The objects that `value` is a snapshot of."""
    time: int = 0
    """How many changes to objects came before it."""


class _Entered(NamedTuple):
    """The value of an `enter_mode` node, in a `Held`."""

    mode: Mode | None


class Interpreter:
    def __init__(self, root: fx.GraphModule, symbols: Symbols) -> None:
        self.symbols, self.model, self.effects = symbols, ModelState(), Effects(root)
        self.findings: dict[fx.Node, Finding] = {}
        self.values: dict[fx.Node, Abstract] = {}
        self.premises: dict[fx.Node, int] = {}
        self.reshaped: set[fx.Node] = set()
        """The nodes whose tensors may be given another shape in place, so that no one shape is theirs."""
        self.teachers: set[fx.Node] = set()
        """The nodes after which more is known of the sizes than before."""
        self.callers: dict[fx.Graph, set[fx.Node]] = {}
        self.carries: dict[fx.Node, tuple[Abstract, ...]] = {}
        """For each loop, what covers its carried values at the start of every iteration."""
        self.stopped_at: fx.Node | None = None
        self.failed_guard: guards.Guard | None = None
        self._calls = Calls(symbols, self.model, self._reshape)
        self._callees, self._running = Callees(), set[fx.GraphModule]()
        self._prefix = ""  # the qualified name of the GraphModule whose graph is running

    def argument(self, argument: Argument) -> Abstract:
        cls = type(argument)
        if cls is fx.Node:
            return self.values[argument]  # type: ignore[index]
        if cls in structures.LITERALS:
            return argument
        if cls is torch.Size:
            return Shape(argument)  # type: ignore[arg-type]
        if isinstance(argument, (list, dict)):
            argument = list(argument) if isinstance(argument, list) else dict(argument)
        elif not isinstance(argument, (tuple, slice)):
            return self.model.abstract(argument)
        return values.rebuilt(argument, self.argument)

    def run(self, module: fx.GraphModule, operands: Sequence[Abstract], premises: int, state: State) -> Abstract:
        """What the graph returns, or NEVER if it always raises."""
        given = iter(operands)
        for node in module.graph.nodes:
            rests_on = premises | state.premises
            for used in node.all_input_nodes:
                rests_on |= self.premises[used]
            self.premises[node] = rests_on
            facts, required = state.facts, state.required
            value = next(given, UNKNOWN) if node.op == "placeholder" else self._value(node, module, state)
            self.model.after_node(state)
            if value is NEVER and self._stops(node):
                self.stopped_at = node
                return NEVER
            if state.facts is not facts or node.op == "call_method" and node.target in containers.WRITERS:
                state.premises |= self.premises[node]
            if state.facts is not facts or state.required is not required:
                self.teachers.add(node)
            self._keep(node, value, state)
            if node.op == "output":
                return self.values[node]
        return None

    def _stops(self, node: fx.Node) -> bool:
        """Whether a node without a value ends the path. One that nobody reads is only handed on."""
        if node.op == "placeholder" or node.target is ops.choose or node.target is ops.pick:
            return False
        return node.target is not operator.getitem or not isinstance(self.argument(node.args[0]), tuple)

    def _keep(self, node: fx.Node, value: Abstract, state: State) -> None:
        if type(value) is TensorValue or type(value) is Shape or value is None or is_size(value):
            self.values[node] = value
            self.findings[node] = Finding(value, state.facts, self.premises[node])
            return
        value = self.values[node] = state.stored(value)
        refs = state.reachable(value)
        snapshot = state.resolved(value) if refs else value
        self.findings[node] = Finding(snapshot, state.facts, self.premises[node], refs, len(state.changes))

    def _value(self, node: fx.Node, module: fx.GraphModule, state: State) -> Abstract:
        if node.op == "get_attr":
            return self._attribute(node, module, state)
        args = tuple(map(self.argument, node.args))
        if node.op == "output":
            unused = node.meta.get(UNUSED)
            return tuple(NEVER if at in unused else each for at, each in enumerate(args[0])) if unused else args[0]
        kwargs = {name: self.argument(value) for name, value in node.kwargs.items()}
        if node.op == "call_module":
            called = fetch(module, str(node.target))
            if isinstance(called, Region) and not has_hooks(called):
                return control_flow.run_region(self, node, called, state)
            args = (self._attribute(node, module, state), *args)
        elif guards.is_guard(node):
            return self._guards(node, state)
        elif node.op == "call_function" and (handler := row_for(node, _STATEMENTS)):
            return handler(self, node, state, *args, **kwargs)
        if (node.op == "call_module" or node.target is ops.call_module) and type(args[0]) is Held:
            if self._can_enter(args[0].value, len(args) - 1) and not kwargs:
                return self._enter(node, args[0].value, args[1:], state)
        if found := self._callees.entered(node, args, kwargs):
            if self._may_follow(args) and found[0] not in self._running:
                return self._run_callee(node, *found, state)
            if any(row_of(each).changes_shape for part in all_graphs(found[0]) for each in part.graph.nodes):
                for used in node.all_input_nodes:
                    self._reshape(used, UNKNOWN, UNKNOWN, state)
        changes = len(state.changes)
        value = self._calls.result(node, args, kwargs, state)
        self.premises[node] |= self._calls.premises
        if len(state.changes) != changes:
            state.premises |= self.premises[node] & ~SETTING if node.target is ops.write_state else self.premises[node]
        return value

    def _attribute(self, node: fx.Node, module: fx.GraphModule, state: State) -> Abstract:
        path, _, name = str(node.target).rpartition(".")
        owner = fetch(module, path)
        if self.model.is_written(owner, name):
            self.premises[node] |= SETTING
            return self.model.read(owner, name, state)
        found = stored_attribute(owner, name) or (getattr(owner, name, MISSING),)
        if isinstance(found[0], (torch.Tensor, nn.Module, tuple)):
            self.premises[node] |= self.model.premise(self._prefix + str(node.target))
        if type(found[0]) is np.float64:
            return values.Real(None, float(found[0]))
        if type(found[0]) is list and not self.model.is_open:
            self.premises[node] |= SETTING
            return self.model.read_list(found[0], state)
        return UNKNOWN if found[0] is MISSING else self.model.abstract(found[0])

    @staticmethod
    def _can_enter(called: object, count: int) -> bool:
        if not isinstance(called, fx.GraphModule) or has_hooks(called):
            return False
        inputs = called.graph.find_nodes(op="placeholder")
        return len(inputs) == count and not any(str(each.target).startswith("*") for each in inputs)

    def _enter(self, node: fx.Node, called: fx.GraphModule, args: Sequence[Abstract], state: State) -> Abstract:
        """A graph that is a layer of this one, such as a piece of a split graph."""
        outer = self._prefix
        self._prefix += f"{node.meta.get('module', node.target)}."
        try:
            return self.run_inner(node, called, args, state)
        finally:
            self._prefix = outer

    def _may_follow(self, args: Sequence[Abstract]) -> bool:
        """Whether what called code reads from outside is sure to be as it is now."""
        layer = args[0].value if args and type(args[0]) is Held else None
        return not self.model.is_open and not (isinstance(layer, nn.Module) and self.model.changes(layer))

    def _run_callee(self, node: fx.Node, graph: fx.GraphModule, operands: list[Abstract], state: State) -> Abstract:
        """The call stays, and runs whatever its code is by then, so nothing that it gives counts as a constant."""
        self.model.rely_on_objects()
        stored = [state.stored(each) for each in operands]
        inside, changes = state.fork(), len(state.changes)
        self._running.add(graph)
        result = self.run_inner(node, graph, stored, inside)
        self._running.remove(graph)
        self.premises[node] |= SETTING
        if result is NEVER:  # it may be a guard of its graph that fails, which the code itself does not have
            state.forget(tuple(stored))
            self.model.forget(state)
            return UNKNOWN
        state.premises |= SETTING if any(ref in state.heap for ref in state.changes[changes:]) else 0
        state.heap, state.modes = inside.heap, inside.modes
        return result

    def run_inner(self, call: fx.Node, module: fx.GraphModule, operands: Sequence[Abstract], state: State) -> Abstract:
        self.callers.setdefault(module.graph, set()).add(call)
        result = self.run(module, [state.stored(each) for each in operands], self.premises[call], state)
        self.premises[call] |= state.premises | self.premises.get(module.graph.output_node(), 0)
        return result

    def truth(self, value: Abstract, state: State) -> Test:
        """Whether the value is true, on any call. So that of a `Setting` is open."""
        if type(value) is OneOf:
            verdicts = {self.truth(option, state) for option in value.options}
            return verdicts.pop() if len(verdicts) == 1 else numbers.truth(state.facts, UNKNOWN)
        return numbers.truth(state.facts, state.opened(value))

    def _assume(self, test: Test, state: State) -> Abstract:
        facts = state.facts.assume(test)
        state.facts = facts or state.facts
        return None if facts else NEVER

    def _check(self, node: fx.Node, state: State, holds: Abstract, *error: Abstract, **message: Abstract) -> Abstract:
        if not (numbers.is_test(holds) or is_size(holds)):
            return None
        test = self.truth(holds, state)
        return self._assume(negated(test) if node.target is checks.check_not else test, state)

    def _guards(self, node: fx.Node, state: State) -> Abstract:
        for guard in guards.guards_in(node):
            if handler := _GUARDS.get(guard.function):
                args, kwargs = self.argument((guard.args, dict(guard.kwargs)))
                if handler(self, next(iter(guard.args), None), state, *args, **kwargs) is NEVER:
                    self.failed_guard = guard
                    return NEVER
        return None

    def _guard_sizes(self, subject: Argument, state: State, /, *tensors: Abstract, **ranges: Abstract) -> Abstract:
        first: dict[str, Abstract] = {}
        for tensor, _, axes, *_ in tensors:
            if type(tensor) is not TensorValue:
                continue
            if tensor.rank != len(axes):
                return NEVER
            for size, axis in zip(tensor.shape, axes):
                relations: list[tuple[Callable[..., object], Abstract]] = [(operator.eq, axis)]
                if type(axis) is not int:
                    symbol, scale, offset = checks.parts_of(axis)
                    value = first.setdefault(symbol, floor_divide(tidy(size - offset), scale))
                    wanted = zip((operator.eq, operator.ge, operator.le), (value, *ranges[symbol]))
                    relations = [(test, tidy(scale * each + offset)) for test, each in wanted if each is not None]
                if any(self._assume(state.facts.compare(test, size, other), state) for test, other in relations):
                    return NEVER
        return None

    def _guard_shape(self, subject: Argument, state: State, tensor: Abstract, expected: Any, what: str) -> Abstract:
        if type(tensor) is not TensorValue:
            return None
        pairs = [pair for pair in zip(tensor.shape, expected) if pair[1] is not None]
        fails = any(self._assume(state.facts.compare(operator.eq, *pair), state) for pair in pairs)
        return NEVER if fails or tensor.rank != len(expected) else None

    def _guard(self, subject: Argument, state: State, value: Abstract, expected: Abstract, what: Any = "") -> Abstract:
        if not values.is_known(expected):
            return None
        if numbers.is_test(value) or is_size(value) or type(value) is Shape:
            try:
                return self._assume(numbers.compare(operator.eq, state.facts, value, expected), state)
            except NoAnswer:
                return None
        is_open = value is UNKNOWN or type(value) in (Setting, OneOf, values.Real)
        is_exact = expected is None or type(expected) in (bool, str) or type(values.unwrapped(value)) is type(expected)
        if isinstance(subject, fx.Node) and is_open and is_exact and type(expected) not in (list, dict):
            self.values[subject] = expected
        return None

    def _guard_argument(
        self, subject: Argument, state: State, value: Abstract, name: str, /, **aspects: Any
    ) -> Abstract:
        if type(value) is OneOf and isinstance(subject, fx.Node) and "rank" in aspects:
            fitting = [each for each in value.options if type(each) is TensorValue and each.rank == aspects["rank"]]
            self.values[subject] = containers.either(state, fitting) if fitting else value
        if type(value) is TensorValue and aspects.get("rank", value.rank) != value.rank:
            return NEVER
        if "length" in aspects:
            return self._check_length(subject, state, value, aspects["length"])
        return self._guard(subject, state, value, aspects["value"]) if "value" in aspects else None

    def _check_length(self, node: Argument, state: State, items: Abstract, length: Any, at_least: Any = False) -> Any:
        found = (
            containers.length(state, items)
            if type(state.opened(items)) in (values.Many, TensorValue, tuple, list, Shape)
            else None
        )
        if found is None or not is_size(length):
            return None
        return self._assume(state.facts.compare(operator.ge if at_least else operator.eq, found, length), state)

    def _enter_mode(self, node: fx.Node, state: State, kind: Abstract, /, *args: Abstract, **kwargs: Abstract) -> Any:
        if type(kind) is str and kind not in MODES_THAT_MATTER:
            return Held(_Entered(None))
        mode = values.unwrapped((kind, args, tuple(kwargs.items())))
        if not values.is_known(mode):
            mode = UNKNOWN_MODE if kind in ("autocast", "device") else ("enable_grad", (), ())
        state.modes += (mode,)
        return Held(_Entered(mode))

    def _exit_mode(self, node: fx.Node, state: State, entered: Abstract) -> None:
        if type(entered) is not Held:
            state.modes += (UNKNOWN_MODE,) if any(mode[0] in ("autocast", "device") for mode in state.modes) else ()
        elif entered.value.mode in state.modes:
            at = len(state.modes) - 1 - state.modes[::-1].index(entered.value.mode)
            state.modes = state.modes[:at] + state.modes[at + 1 :]

    def _reshape(self, target: Argument, old: Abstract, new: Abstract, state: State) -> None:
        """Other nodes may hold the same tensor, and nothing stays known of those that could."""

        def could_be_it(value: Abstract) -> bool:
            tensors = (part for part in values.walk(value) if type(part) is TensorValue)
            return any(type(old) is not TensorValue or _may_be_alike(each, old, state.facts) for each in tensors)

        is_same_shape = type(old) is type(new) is TensorValue and (old.shape, old.dtype) == (new.shape, new.dtype)
        if not is_same_shape and isinstance(target, fx.Node):
            origins = self._origins(target)
            for node, value in self.values.items():
                if could_be_it((value, self.findings[node].value)):
                    if None in (others := self._origins(node)) | origins or others & origins:
                        self.values[node] = value if type(value) is Ref else UNKNOWN
                        self.reshaped.add(node)
            for ref, contents in list(state.heap.items()):
                if could_be_it(contents):
                    state.forget(ref)
            for origin in origins:
                if isinstance(origin, fx.Node) and origin.op == "get_attr" and could_be_it(self.findings[origin].value):
                    self.model.reshape(self.effects.attribute(origin))
            if None in origins:
                self.model.forget(state)
        if isinstance(target, fx.Node) and type(self.findings[target].value) is TensorValue:
            self.values[target] = new

    def _origins(self, start: fx.Node) -> set[fx.Node | str | None]:
        """The nodes that may have made the node's tensors. None stands for any, and all arguments count as one."""

        def sources(node: fx.Node) -> Sequence[fx.Node]:
            if node.op == "placeholder":
                return [used for call in self.callers.get(node.graph, ()) for used in (call, *call.all_input_nodes)]
            inner = [graph.output_node() for graph, calls in self.callers.items() if node in calls]
            return () if self.effects.is_fresh(node) else (*node.all_input_nodes, *inner)

        found: set[fx.Node | str | None] = set()
        for node in structures.walk(start, sources):
            value = self.findings[node].value if node in self.findings else None
            if node.op == "placeholder" and node.graph not in self.callers:
                found.add("argument")
            elif (
                value is UNKNOWN
                or node.target is ops.read_state
                or (node in self.findings and self.findings[node].refs)
            ):
                found.add(None)
            elif any(type(part) is TensorValue for part in values.walk(value)):
                found.add(node)
        return found


def _may_be_alike(a: TensorValue, b: TensorValue, facts: Facts) -> bool:
    return (a.rank, a.dtype) == (b.rank, b.dtype) and not any(
        values.VARIES not in pair and facts.differ(*pair) for pair in zip(a.shape, b.shape)
    )


def _raises(*args: Abstract) -> Abstract:
    return NEVER


def _handler(self: Interpreter, node: fx.Node, state: State, error: Abstract, *kinds: Abstract) -> Abstract:
    return 0 if error is None else self.symbols.fresh((0, len(kinds)), 0)


def _default_dtype(self: Interpreter, node: fx.Node, state: State) -> Abstract:
    return UNKNOWN if UNKNOWN_MODE in state.modes else Setting(torch.get_default_dtype())


def _weight(self: Interpreter, node: fx.Node, state: State, data: Abstract = None, *rest: Any, **options: Any) -> Any:
    """`nn.Parameter(data)` and `nn.Buffer(data)`."""
    if type(data) is not TensorValue:
        return UNKNOWN
    return data if node.target is nn.Buffer else data.replace(requires_grad=False not in (*rest, *options.values()))


def _set_gradients(self: Interpreter, node: fx.Node, state: State, enabled: Abstract) -> Abstract:
    state.modes += (("set_grad_enabled", (enabled is not False,), ()),)
    return UNKNOWN


_GUARDS: dict[Any, Callable[..., Abstract]] = {
    checks.guard: Interpreter._guard,
    checks.guard_argument: Interpreter._guard_argument,
    checks.guard_sizes: Interpreter._guard_sizes,
    checks.guard_shape: Interpreter._guard_shape,
}
_STATEMENTS: dict[Any, Callable[..., Abstract]] = {
    **dict.fromkeys((checks.check, checks.check_not, *operators.ASSERTIONS), Interpreter._check),
    **dict.fromkeys((checks.fail, checks.throw), _raises),
    **dict.fromkeys((torch.set_grad_enabled, operators.set_grad_enabled), _set_gradients),
    checks.check_length: Interpreter._check_length,
    checks.handler_for: _handler,
    torch.get_default_dtype: _default_dtype,
    **dict.fromkeys((nn.Parameter, nn.Buffer), _weight),
    print: lambda *arguments, **options: None,
    modes.enter_mode: Interpreter._enter_mode,
    modes.exit_mode: Interpreter._exit_mode,
}
