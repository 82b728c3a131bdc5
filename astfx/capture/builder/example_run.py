"""Real values for specializing: the graph so far, run on copies of the example and of the model.

    h = self.dropout(self.linear(x))
    if h.sum() > 0:      # to be specialized
        h = h * 2
    while h.max() > 1:   # and this too

The model's Python only ever holds graph values. When the first test needs a real one, `value_of` runs the nodes that
are recorded so far, and keeps their values. The second test then runs only the nodes that have been added since. If
nodes that have run are taken back, as when a `try` body is traced again, the run starts over.

The run must be like a real call, or the graph would refuse its own example, and yet leave no mark. So it has copies of
what it touches (`example_copies.py`), random generators of its own, and its own torch settings, which are in force only
while it runs. What would reach the outside is left out, and what depends on that is unknown (`example_limits.py`).
"""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from astfx import interrupts, isolation, structures
from astfx.analysis.effects import Effects
from astfx.analysis.effects.rules import PURE, Effect, of_layer
from astfx.analysis.execution import run_node
from astfx.analysis.operators import row_of
from astfx.capture.builder import example_limits
from astfx.capture.builder.example_copies import Copies, Disconnected, Withheld
from astfx.capture.state.blocks import Block, StagedRegion, as_argument, nested_nodes
from astfx.capture.state.journal import Global
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND
from astfx.ir import checks, modes, ops
from astfx.ir.nodes import calls
from astfx.ir.root import ROOT_ATTRIBUTE, Root
from astfx.quiet import warnings_ignored
from astfx.randomness import PrivateGenerators
from astfx.torch_private import threads
from astfx.value import Value

# The modes and setters that change what a run computes. All that they change is among `isolation.settings`.
_MODES: dict[str, Callable[..., AbstractContextManager[object]]] = {
    **{kind: modes.MODES[kind] for kind in ("no_grad", "enable_grad", "set_grad_enabled", "autocast")},
    "inference_mode": lambda mode=True: torch.set_grad_enabled(not mode),  # copies must be no inference tensors
}
_SETTERS = (torch.set_grad_enabled, torch.set_default_dtype, torch.set_autocast_enabled, torch.set_autocast_dtype)
_GETTERS = (torch.is_grad_enabled, torch.get_default_dtype, torch.is_autocast_enabled, torch.get_autocast_dtype)
_FULLY_KEPT = ("no_grad", "enable_grad", "set_grad_enabled", "autocast", "record_function", "fork_rng")
_ACCESSES = (ops.read_state, ops.has_state, ops.write_state, ops.delete_state)
_NEVER_COPIED = (type, types.FunctionType, types.ModuleType)
_REARRANGING = (operator.getitem, operator.is_, operator.is_not, len, isinstance, type)


class Unavailable(Exception):
    """The value depends on something that the example's run must not do."""


class ExampleRun:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._start_again()

    def _start_again(self) -> None:
        self._done: list[fx.Node] = []
        self._values: dict[fx.Node, Value] = {}
        self._error: Exception | None = None
        self._copies, self._unknowns = Copies(), example_limits.Unknowns()
        self._effects = Effects(self._trace.model.root)
        self._assigned: dict[tuple[int, str], Value] = {}  # attributes that cannot be stored on their owner
        self._variables: dict[Hashable, Value] = {}
        self._generators = PrivateGenerators()
        self._settings: dict[str, Value] = {}  # as the nodes run so far have left them
        self._modes: list[tuple[str, AbstractContextManager[object]]] = []
        self._has_skipped_setter = False

    def value_of(self, node: fx.Node) -> Value:
        """Run the example up to the newest node, which must be outside all regions.

        Raises what the example raises, or `Unavailable`.
        """
        value = self._advance_to(node)
        if reason := self._unknowns.in_structure(value) or self._unknowns.in_numbers(value):
            raise Unavailable(reason)
        return value

    def observe(self, node: fx.Node) -> Value:
        """A value of the node's type and sizes. None if it is in a region, or if the example cannot give one."""
        try:
            value = self._advance_to(node) if node in self._trace.root_block.nodes else None
        except Exception:
            return None
        return None if self._unknowns.in_structure(value) else value

    def _advance_to(self, node: fx.Node) -> Value:
        trace = self._trace
        path = trace.block.path_from(trace.root_block) or trace.root_block.nodes
        if path[: len(self._done)] != self._done:  # nodes that have run were dropped, or moved into a region
            self._start_again()
        with trace.paused(), warnings_ignored(), self._own_settings(), self._own_variables():
            with self._generators.stray_draws_undone():
                self._run_all(path[len(self._done) :])
            if self._error is not None:
                raise self._error
            return self._argument(node)

    @contextlib.contextmanager
    def _own_settings(self) -> Iterator[None]:
        """The settings as the nodes run so far have left them, outside the caller's checkpoint and transforms."""
        stacks = threads.Stacks()
        with isolation.settings_restored(), interrupts.undoing(stacks.restore):
            stacks.step_outside()
            isolation.apply_settings(self._settings)
            try:
                yield
            finally:
                self._settings = isolation.settings()

    @contextlib.contextmanager
    def _own_variables(self) -> Iterator[None]:
        """Put the example's values in the global and closure variables, where untraced code finds them too."""
        slots, loaded = list(self._trace.plan.variables.values()), self._trace.arguments.variables
        traced = [slot.read() for slot in slots]

        def restore() -> None:
            for slot, value in zip(slots, traced):
                slot.write(value)

        with interrupts.undoing(restore):
            for slot, value in zip(slots, traced):
                if slot.key not in self._variables:
                    first = loaded[slot.key][1] if slot.key in loaded else value
                    self._variables[slot.key] = first if first is UNBOUND else self._copy(first)
                if isinstance(slot, Global):
                    self._copies.keep(slot.table)
                slot.write(self._variables[slot.key])
            try:
                yield
            finally:
                self._variables.update({slot.key: slot.read() for slot in slots})

    def _run_all(self, nodes: list[fx.Node]) -> None:
        try:
            for node in nodes if self._error is None else ():
                self._done.append(node)
                self._values[node] = self._run(node)
        except Exception as error:
            self._error = error

    def _copy(self, value: Value) -> Value:
        return self._copies.of(value)

    def _attribute(self, path: str) -> Value:
        model = self._trace.model
        found = self._copy(model.root)  # first, so that a constant which holds a layer gets that layer's one copy
        if path in model.additions:
            return self._copy(model.additions[path])
        if path == ROOT_ATTRIBUTE:
            return Root(found)
        for name in path.split("."):
            self._copies.separate(found, name)
            found = getattr(found, name)
        return found

    def _argument(self, argument: Argument) -> Value:
        def value(leaf: Argument) -> Value:
            if not isinstance(leaf, fx.Node):
                return leaf
            return self._attribute(str(leaf.target)) if leaf.op == "get_attr" else self._values.get(leaf)

        return structures.map_leaves(argument, value)

    def _layer(self, path: str) -> Callable[..., Value]:
        """The hooks of some layers are in the graph, and must not run twice."""
        layer, model = self._attribute(path), self._trace.model
        return layer.forward if id(model.modules.get(path)) in model.unhooked else layer

    def _run(self, node: fx.Node) -> Value:
        trace = self._trace
        if node.op == "placeholder":
            return self._copy(trace.arguments.example[node])
        if node in trace.regions:
            return self._region(trace.regions[node])
        if node in trace.results:
            staged, index = trace.results[node]
            results = self._values[staged.node]
            return results if type(results) is Withheld else results[index]
        # Guards hold for the example, but not always for a run that leaves some modes out.
        if node.op == "get_attr" or calls(node, print, checks.guard):
            return None
        args, kwargs = self._argument(node.args), self._argument(node.kwargs)
        if node.target is modes.exit_mode:
            return self._exit_mode(*args)
        if calls(node, *_ACCESSES):
            return self._access(node, *args)
        if node.target is operator.setitem and args[0] is None and node.args[0] in trace.attached:
            return None  # a copy for the handlers of a `try` that is still open
        if node.target is ops.imported and args in (("sys", "stdout"), ("sys", "stderr")):
            return Disconnected("stream")
        try:
            return self._call(node, args, kwargs)
        except isolation.CannotRun as stopped:
            return self._leave_out([node], str(stopped))

    def _call(self, node: fx.Node, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        """Raises CannotRun for a call that must not be made, or whose result would rest on unknown values."""
        effect, row = self._effect_of(node), row_of(node)
        if reason := self._unknowns.in_structure((args, kwargs)):
            raise isolation.CannotRun(reason)
        if node.target is modes.enter_mode:
            return self._enter_mode(*args, **kwargs)
        if node.target is ops.draw:
            return getattr(self._generators.named(args[0]), args[1])(*args[2:], **kwargs)
        if node.target is torch.manual_seed:
            return self._generators.manual_seed(*args, **kwargs)
        if effect.ambient and not calls(node, *_SETTERS, torch.set_rng_state):
            self._has_skipped_setter = True
            return Withheld("it would change a setting of torch's")
        if row.reads_setting and not calls(node, *_GETTERS) and self._lacks_settings():
            return Withheld("it reads a setting of torch's that the model changes")
        if node.target is getattr:
            self._copies.separate(args[0], args[1])
        callee, given = self._callee(node, args)
        if effect.unknown or effect.ordered:
            if found := example_limits.obstacle(callee, given, kwargs):
                self._unknowns.mark(found[1], found[0])
                return Withheld(found[0])
        if effect.unknown:
            self._copies.separate_all((callee, args, kwargs))
        reason = self._unknowns.in_numbers((callee, args, kwargs))
        if reason and row.reads is None and not (calls(node, *_REARRANGING) and not isinstance(args[0], Tensor)):
            return self._on_unknown_numbers(node, args, kwargs, reason)
        return self._confined(node, args, kwargs)

    def _effect_of(self, node: fx.Node) -> Effect:
        """Unlike a pass, this has the values at hand, so it need not suspect a tensor of being something else."""
        if node.op == "call_module":
            return of_layer(self._attribute(str(node.target)), node.args)
        return PURE if row_of(node).reads is not None else self._effects.of(node)

    def _callee(self, node: fx.Node, args: tuple[Value, ...]) -> tuple[Value, Sequence[Value]]:
        if node.op == "call_module":
            return self._attribute(str(node.target)), args
        if node.op == "call_method":
            return getattr(args[0], str(node.target)), args[1:]
        return (args[0], args[1:]) if calls(node, ops.call, ops.call_module) else (node.target, args)

    def _confined(self, node: fx.Node, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        """Run the node so that it sends nothing, prints nothing, and advances no global generator."""
        effect, run = self._effect_of(node), functools.partial(run_node, node, args, kwargs, self._layer)
        if effect.unknown:
            with isolation.no_collectives(), isolation.captured_output(), self._generators.in_place_of_globals():
                return run()
        if effect.ordered:
            with isolation.no_collectives(), isolation.intercepted(self._generators.run_operator):
                return run()
        return run()

    def _on_unknown_numbers(
        self, node: fx.Node, args: tuple[Value, ...], kwargs: dict[str, Value], reason: str
    ) -> Value:
        """One of torch's operations still gives the right sizes. Other code might branch on the numbers."""
        effect = self._effect_of(node)
        if effect.unknown:
            raise isolation.CannotRun(reason)
        try:
            with isolation.intercepted(example_limits.keeping_sizes_right(reason)):
                result = self._confined(node, args, kwargs)
        except Exception:  # the wrong numbers may be the cause
            raise isolation.CannotRun(reason) from None
        withheld = self._leave_out([node], reason)
        if not all(isinstance(leaf, Tensor) for leaf in structures.leaves(result)):
            return withheld
        self._unknowns.mark(result, reason)
        return result

    def _leave_out(self, nodes: list[fx.Node], reason: str) -> Withheld:
        """The result of nodes that do not run. What they might have written to is unknown from here on."""
        for node in nested_nodes(nodes, self._trace.regions):
            effect = PURE if node in self._trace.results else self._effect_of(node)
            if calls(node, ops.write_state, ops.delete_state):
                owner, name = self._argument(node.args[:2])
                self._assigned[id(owner), name] = Withheld(reason)
                continue
            self._unknowns.mark(self._argument(node.all_input_nodes if effect.unknown else effect.writes), reason)
            if node.op == "call_module" and (effect.unknown or effect.own_state):
                self._unknowns.mark(list(self._attribute(str(node.target)).buffers()), reason)
        return Withheld(reason)

    def _enter_mode(self, kind: str, /, *args: Value, **kwargs: Value) -> Value:
        manager = _MODES[kind](*args, **kwargs) if kind in _MODES else contextlib.nullcontext()
        manager.__enter__()
        self._modes.append((kind, manager))
        return manager

    def _exit_mode(self, manager: Value) -> None:
        if any(each is manager for _, each in self._modes):
            self._modes = [mode for mode in self._modes if mode[1] is not manager]
            manager.__exit__(None, None, None)

    def _lacks_settings(self) -> bool:
        """Whether the model has changed a setting that this run has left as it was."""
        return self._has_skipped_setter or any(kind not in _FULLY_KEPT for kind, _ in self._modes)

    def _access(self, node: fx.Node, owner: Value, name: str, value: Value = UNBOUND) -> Value:
        """A read or write of state. It goes to a table if the owner is the model's own, or the value is unknown."""
        action, key = node.target, (id(owner), name)
        if type(owner) is Withheld:
            return owner
        is_real = isinstance(owner, _NEVER_COPIED) or self._copies.is_shared(owner)
        if not is_real and type(value) is not Withheld and key not in self._assigned:
            self._copies.separate(owner, name)
            return run_node(node, (owner, name) if value is UNBOUND else (owner, name, value), {})
        if action is ops.write_state or action is ops.delete_state:
            self._assigned[key] = value
            return None
        if key not in self._assigned:
            self._assigned[key] = self._copy(getattr(owner, name, UNBOUND))
        if action is ops.has_state:
            return self._assigned[key] is not UNBOUND
        if self._assigned[key] is UNBOUND:
            raise AttributeError(name)
        return self._assigned[key]

    def _block(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        self._values.update(zip(block.parameters, arguments))
        for node in block.nodes:
            self._values[node] = self._run(node)
        return self._argument([*map(as_argument, block.results)])

    def _region(self, staged: StagedRegion) -> list[Value] | Withheld:
        try:
            return self._blocks_of(staged)
        except isolation.CannotRun as stopped:
            return self._leave_out([staged.node], str(stopped))

    def _test(self, argument: Argument) -> Value:
        value = self._argument(argument)
        if reason := self._unknowns.in_structure(value) or self._unknowns.in_numbers(value):
            raise isolation.CannotRun(reason)
        return value

    def _blocks_of(self, staged: StagedRegion) -> list[Value]:
        test, body = self._test(staged.test), staged.blocks[0]
        values = self._argument([*map(as_argument, staged.initial)])
        if staged.kind in ("if", "switch"):
            return self._block(staged.blocks[bool(test) if staged.kind == "if" else test])
        if staged.kind == "while":
            while test:
                values = self._block(body, values)
                test = self._test(staged.again)
            return values
        if staged.kind == "transform":
            name, settings, options = staged.settings
            transformed = getattr(torch.func, name)(lambda *given: self._block(body, given)[0], *settings, **options)
            return [transformed(*self._test([*map(as_argument, staged.initial)]))]
        depth = len(self._modes)
        try:
            return self._block(body, values)
        except Exception as error:
            if staged.kind != "try" or isinstance(error, fx.proxy.TraceError):
                raise
            for _, manager in self._modes[depth:][::-1]:
                self._exit_mode(manager)
            return [error]
