"""Prepares the GraphModule that a foreign tool builds from a graph that astfx traced for it.

A tracer returns a bare graph, and the tool calls `fx.GraphModule(model, graph)` itself. The graph is told of its new
owner at that moment, which is the only chance to see the GraphModule before the tool works on it.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import fx, nn

from astfx.ir.graph import Graph, GraphModule
from astfx.torch_private import modules


class _HandedOver(Graph):
    models_modules: weakref.WeakSet[nn.Module]

    @property
    def owning_module(self) -> fx.GraphModule | None:
        return super().owning_module

    @owning_module.setter
    def owning_module(self, owner: fx.GraphModule | None) -> None:
        vars(fx.Graph)["owning_module"].fset(self, owner)
        if owner is None:
            return
        _replace_containers(owner, self.models_modules, {})
        # Each GraphModule has a class of its own. torch's would be loaded from a pickle by proxy tracing its code.
        if type(owner).__bases__ == (fx.GraphModule,):
            type(owner).__bases__ = (GraphModule,)

    def __deepcopy__(self, memo: dict[Any, Any] | None = None) -> Graph:
        return _marked(super().__deepcopy__(memo), self.models_modules)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A loaded graph has nothing in common with the model, and needs none of this."""
        return object.__new__, (Graph,), {name: item for name, item in vars(self).items() if name != "models_modules"}


def hand_over(graph: fx.Graph, root: nn.Module) -> None:
    _marked(graph, weakref.WeakSet(root.modules()))


def _marked(graph: Any, models_modules: weakref.WeakSet[nn.Module]) -> Graph:
    graph.__class__, graph.models_modules = _HandedOver, models_modules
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
