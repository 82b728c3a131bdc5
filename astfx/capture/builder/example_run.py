"""Real values for specializing: the graph so far, run on copies of the example and of the model."""

from __future__ import annotations

import contextlib
import copy
import operator
import random
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument

from astfx import structures
from astfx.analysis.execution import run_node
from astfx.capture.state import objects
from astfx.capture.state.blocks import Block, StagedRegion, as_argument
from astfx.capture.state.journal import Global
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND
from astfx.ir import checks, modes, ops
from astfx.ir.root import ROOT_ATTRIBUTE, Root
from astfx.quiet import warnings_ignored
from astfx.randomness import Generators, generators_restored
from astfx.torch_private import modules

# The first two would outlast the run. Guards hold for the example, but not always for a run that skips some modes.
_SKIPPED = (print, torch.set_default_dtype, checks.guard)
# The modes that decide what a test sees, as managers that can be entered again. Copies must be no inference tensors.
_MODES: dict[str, Callable[..., Any]] = {
    **{kind: modes.MODES[kind] for kind in ("no_grad", "enable_grad", "set_grad_enabled", "autocast")},
    "inference_mode": lambda mode=True: torch.set_grad_enabled(not mode),
}
_ACCESSES = (ops.read_state, ops.has_state, ops.write_state, ops.delete_state)
_NEVER_COPIED = (type, types.FunctionType)


class ExampleRun:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._start_again()

    def _start_again(self) -> None:
        self._done: list[fx.Node] = []
        self._values: dict[fx.Node, Any] = {}
        self._error: Exception | None = None
        self._copies: dict[int, Any] = {}
        self._assigned: dict[tuple[int, str], Any] = {}  # the attributes of what is never copied
        self._variables: dict[Hashable, Any] = {}
        self._root: nn.Module | None = None
        self._generators: Generators | None = None  # as the nodes run so far have left them
        self._modes: list[Any] = []
        self._has_grad = torch.is_grad_enabled()

    def value_of(self, node: fx.Node) -> Any:
        """Run the example up to the newest node, which must be outside all regions. Raises what the example raises."""
        trace = self._trace
        path = trace.block.path_from(trace.root_block) or trace.root_block.nodes
        if path[: len(self._done)] != self._done:  # nodes that have run were dropped, or moved into a region
            self._start_again()
        with trace.paused(), self._resumed(), self._own_variables(), warnings_ignored():
            self._run_all(path[len(self._done) :])
            if self._error is not None:
                raise self._error
            return self._argument(node)

    @contextlib.contextmanager
    def _resumed(self) -> Iterator[None]:
        """The generators and modes as the nodes run so far have left them, for the length of the block."""
        with generators_restored(), torch.set_grad_enabled(torch.is_grad_enabled()):
            if self._generators is not None:
                self._generators.restore()
            for mode in self._modes:
                mode.__enter__()
            torch.set_grad_enabled(self._has_grad)
            try:
                yield
            finally:
                self._generators, self._has_grad = Generators(), torch.is_grad_enabled()
                for mode in reversed(self._modes):
                    mode.__exit__(None, None, None)

    @contextlib.contextmanager
    def _own_variables(self) -> Iterator[None]:
        """Put the example's values in the global and closure variables, where untraced code finds them too."""
        slots, loaded = list(self._trace.plan.variables.values()), self._trace.arguments.variables
        traced = [slot.read() for slot in slots]
        for slot, value in zip(slots, traced):
            if slot.key not in self._variables:
                first = loaded[slot.key][1] if slot.key in loaded else value
                self._variables[slot.key] = first if first is UNBOUND else self._copy(first)
            if isinstance(slot, Global):
                self._copies[id(slot.table)] = slot.table
            slot.write(self._variables[slot.key])
        try:
            yield
        finally:
            for slot, value in zip(slots, traced):
                self._variables[slot.key] = slot.read()
                slot.write(value)

    def _enter_mode(self, kind: str, /, *args: Any, **kwargs: Any) -> Any:
        if kind not in _MODES:
            return None
        self._modes.append(_MODES[kind](*args, **kwargs))
        self._modes[-1].__enter__()
        return self._modes[-1]

    def _exit_mode(self, mode: Any) -> None:
        if mode is not None:
            self._modes.remove(mode)
            mode.__exit__(None, None, None)

    def _run_all(self, nodes: list[fx.Node]) -> None:
        try:
            for node in nodes if self._error is None else ():
                self._done.append(node)
                self._values[node] = self._run(node)
        except Exception as error:
            self._error = error

    def observe(self, node: fx.Node) -> Any:
        """The value of a node outside all regions; None for any other, and if the example fails before it."""
        try:
            return self.value_of(node) if node in self._trace.root_block.nodes else None
        except Exception:
            return None

    def _copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = self._new_copy(value)
        return self._copies[id(value)]

    def _new_copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            twin = value.detach().clone()
            if isinstance(value, nn.Parameter):
                return nn.Parameter(twin, value.requires_grad)
            with torch.enable_grad():
                return twin.requires_grad_().clone() if value.requires_grad else twin  # a leaf may not be changed
        if isinstance(value, nn.Module):
            return modules.with_tensors(value, self._copy)
        if isinstance(value, tuple) and not isinstance(value, torch.Size):
            return structures.like(value, map(self._copy, value))
        if structures.is_record(value) and objects.holds_dynamic(value):
            contents = structures.contents(value)
            state = {name: self._copy(item) for name, item in structures.attributes(value).items()}
            return objects.remade(value, contents and list(map(self._new_copy, contents)), state)
        is_stateful = structures.is_mutable(value) or isinstance(
            value, (torch.Generator, random.Random, np.random.Generator)
        )
        return copy.deepcopy(value) if is_stateful else value

    def _attribute(self, path: str) -> Any:
        model = self._trace.model
        if path in model.additions:
            return self._copy(model.additions[path])
        if self._root is None:
            self._root = self._copy(model.root)
            for twin in self._root.modules():
                vars(twin).update(
                    {name: self._copy(item) for name, item in vars(twin).items() if id(item) in self._trace.plan.shared}
                )
        if path == ROOT_ATTRIBUTE:
            return Root(self._root)
        found: Any = self._root
        for name in path.split("."):
            found = getattr(found, name)
        return found

    def _argument(self, argument: Argument) -> Any:
        def value(leaf: Argument) -> Any:
            if not isinstance(leaf, fx.Node):
                return leaf
            return self._attribute(str(leaf.target)) if leaf.op == "get_attr" else self._values.get(leaf)

        return structures.map_leaves(argument, value)

    def _layer(self, path: str) -> Callable[..., Any]:
        """The hooks of some layers are in the graph, and must not run twice."""
        layer, model = self._attribute(path), self._trace.model
        return layer.forward if id(model.modules.get(path)) in model.unhooked else layer

    def _run(self, node: fx.Node) -> Any:
        trace = self._trace
        if node.op == "placeholder":
            return self._copy(trace.arguments.example[node])
        if node in trace.regions:
            return self._region(trace.regions[node])
        if node in trace.results:
            staged, index = trace.results[node]
            return self._values[staged.node][index]
        if node.op == "get_attr" or any(node.target is skipped for skipped in _SKIPPED):
            return None
        args, kwargs = self._argument(node.args), self._argument(node.kwargs)
        if node.target is modes.enter_mode or node.target is modes.exit_mode:
            return (self._enter_mode if node.target is modes.enter_mode else self._exit_mode)(*args, **kwargs)
        if node.target in _ACCESSES and isinstance(args[0], _NEVER_COPIED):
            return self._access(node.target, *args)
        if node.target is operator.setitem and args[0] is None and node.args[0] in trace.attached:
            return None  # a copy for the handlers of a `try` that is still open
        return run_node(node, args, kwargs, self._layer)

    def _access(self, action: Any, owner: Any, name: str, value: Any = UNBOUND) -> Any:
        key = id(owner), name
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

    def _block(self, block: Block, arguments: Any = ()) -> list[Any]:
        self._values.update(zip(block.parameters, arguments))
        for node in block.nodes:
            self._values[node] = self._run(node)
        return self._argument([*map(as_argument, block.results)])

    def _region(self, staged: StagedRegion) -> list[Any]:
        test, body, values = (
            self._argument(staged.test),
            staged.blocks[0],
            self._argument([*map(as_argument, staged.initial)]),
        )
        if staged.kind in ("if", "switch"):
            return self._block(staged.blocks[bool(test) if staged.kind == "if" else test])
        if staged.kind == "while":
            while test:
                values = self._block(body, values)
                test = self._argument(staged.again)
            return values
        if staged.kind == "transform":
            name, settings, options = staged.settings
            return [
                getattr(torch.func, name)(lambda *given: self._block(body, given)[0], *settings, **options)(*values)
            ]
        depth = len(self._modes)
        try:
            return self._block(body, values)
        except Exception as error:
            if staged.kind != "try" or isinstance(error, fx.proxy.TraceError):
                raise
            for mode in self._modes[depth:][::-1]:
                self._exit_mode(mode)
            return [error]
