"""Prepares the GraphModule that a foreign tool builds from a graph that astfx traced for it.

A tracer returns a bare graph, and the tool calls `fx.GraphModule(model, graph)` itself. The graph is told of its new
owner at that moment, which is the only chance to see the GraphModule before the tool works on it.
"""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
from torch import fx, nn

from astfx.analysis.effects import Effects
from astfx.capture.state.call_stack import level_of_caller
from astfx.errors import TraceWarning
from astfx.ir import checks, ops
from astfx.ir.containers import Container, container_for, turn_into
from astfx.ir.graph import Graph, GraphModule
from astfx.ir.nodes import calls, describe
from astfx.torch_private import modules

_ONLY_WRITES = "only_writes"
"""The key in `meta` of a call such as `x.clamp_()` whose result nothing uses."""


class _HandedOver(Graph):
    models_modules: weakref.WeakSet[nn.Module]
    containers: dict[str, Container]
    """An empty one for each of the model's blocks, by name."""
    is_cut = False
    """Whether astfx itself cuts the graph down, and knows which checks it can do without."""

    @property
    def owning_module(self) -> fx.GraphModule | None:
        return super().owning_module

    @owning_module.setter
    def owning_module(self, owner: fx.GraphModule | None) -> None:
        self._set_owner(owner)
        if owner is None:
            return
        _replace_containers(owner, self.models_modules, {})
        for path, made in owner.named_modules():
            if type(made) is nn.Module and path in self.containers:  # torch has made it on the way to a layer
                turn_into(made, self.containers[path])
        # Each GraphModule has a class of its own, which can be given astfx's ways of copying, scripting and export.
        if type(owner).__bases__ == (fx.GraphModule,):
            type(owner).__bases__ = (GraphModule,)

    def erase_node(self, to_erase: fx.Node) -> None:
        """A tool may take each node without users for dead. One that only replaces a node leaves another like it."""
        super().erase_node(to_erase)
        is_check = getattr(to_erase.target, "__module__", None) == checks.__name__ or calls(to_erase, ops.write_state)
        is_check = is_check or _ONLY_WRITES in to_erase.meta
        if is_check and not self.is_cut and not self.find_nodes(op=to_erase.op, target=to_erase.target, sort=False):
            warnings.warn(
                f"the tool has removed {describe(to_erase)} and all nodes like it, so its result no longer makes that "
                "check or write, and may be wrong for inputs or modes other than those that were traced",
                TraceWarning,
                stacklevel=level_of_caller(),
            )

    def __deepcopy__(self, memo: dict[Any, Any] | None = None) -> Graph:
        return _marked(super().__deepcopy__(memo), self.models_modules, self.containers)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A loaded graph has nothing in common with the model, and needs none of this."""
        own = ("models_modules", "containers")
        return object.__new__, (Graph,), {name: item for name, item in vars(self).items() if name not in own}


def hand_over(graph: fx.Graph, root: nn.Module) -> None:
    effects = Effects(root)
    for node in graph.nodes:
        if not node.users and effects.of(node).writes:
            node.meta[_ONLY_WRITES] = True
    containers = {path: container_for(block) for path, block in root.named_modules() if path}
    _marked(graph, weakref.WeakSet(root.modules()), containers)


def _marked(graph: Any, models_modules: weakref.WeakSet[nn.Module], containers: dict[str, Container]) -> Graph:
    graph.__class__, graph.models_modules, graph.containers = _HandedOver, models_modules, containers
    return graph


def _replace_containers(parent: nn.Module, models: weakref.WeakSet[nn.Module], copies: dict[int, nn.Module]) -> None:
    """Put shallow copies in place of those of the model's modules that have children.

    A proxy-traced graph names only layers, so tools freely swap and delete the children of all that it holds. A graph
    of astfx's also names a whole block, for an opaque call or a write to its state, and that block is the user's.
    """
    table = modules.children(parent)
    for name, child in table.items():
        if child is None or not modules.children(child) or isinstance(child, torch.jit.ScriptModule):
            continue
        if id(child) not in copies:
            copies[id(child)] = modules.shallow_copy(child) if child in models else child
            _replace_containers(copies[id(child)], models, copies)
        table[name] = copies[id(child)]
