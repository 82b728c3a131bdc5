"""Makes a graph save and load its state as the model does, where the model has code of its own for that.

    def set_extra_state(self, state):
        self.scale = state

Such a module is in the graph as itself (see `mirror`), so loading runs this method. It is untraced code that may run
between any two calls. So what it may assign becomes state, and the graph reads `self.scale` instead of folding it.

A loader that replaces layers cannot be followed that way, since the graph holds the code and settings of the old ones.
It gets a warning instead, and what it assigns stays folded.

The root cannot be there as itself. The graph takes all its attributes and hooks, and answers these methods through
`root_model`, an instance of the model's class that has the graph's `__dict__`.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterator

from torch import nn

from astfx.capture.driver.own_methods import warn_at
from astfx.capture.interpreter.calls import opaque
from astfx.capture.interpreter.calls.untraced.reach import Reach
from astfx.capture.state import objects
from astfx.capture.state.trace import Trace
from astfx.errors import Location
from astfx.ir.graph import OWN_CHECKPOINTS, GraphModule
from astfx.ir.root import ROOT_ATTRIBUTE, Root, RootHook
from astfx.torch_private import modules
from astfx.value import Value


def expect_loading(trace: Trace) -> None:
    """Call at the start of an attempt, before the model has read anything."""
    loaders = list(_loaders(trace))
    rebuilding = {id(function): function for function, reach in loaders if _replaces_layers(reach)}
    for function in rebuilding.values():
        code = getattr(inspect.unwrap(function), "__code__", None)
        site = code and Location(code.co_filename, code.co_firstlineno, code.co_name)
        detail = "this loader replaces layers, which the graph does not follow; load the weights before tracing"
        trace.note("differs", detail, site=site)
    for function, reach in loaders:
        if id(function) not in rebuilding:
            opaque.prepare_loader(trace, reach)


def _loaders(trace: Trace) -> Iterator[tuple[Callable[..., Value], Reach]]:
    """Each module's loaders, as the function that modules of one class share, with what a call of it can get to."""
    for module in filter(modules.customises_state_dict, trace.model.modules.values()):
        methods = [(getattr(module, name), False) for name in modules.own_methods(module, modules.LOADING_METHODS)]
        hooks = [pair for pair in modules.loading_hooks(module) if not objects.is_torchs(pair[0])]
        for loader, takes_module in (*methods, *hooks):
            yield getattr(loader, "__func__", loader), Reach(loader, [module] if takes_module else [])


def _replaces_layers(reach: Reach) -> bool:
    reached = (each for each in reach.objects.values() if objects.is_instance(each, nn.Module))
    return any(not reach.assigned_on(module).isdisjoint(modules.children(module)) for module in reached)


def carry_over(root: nn.Module, graph: GraphModule) -> None:
    """Give the graph the root's own ways to save and load, if it has any."""
    if not modules.customises_state_dict(root):
        return
    handle = vars(graph).setdefault(ROOT_ATTRIBUTE, Root(graph, type(root)))
    graph.meta[OWN_CHECKPOINTS] = True

    def rebound(hook: Callable[..., Value], is_bound: bool) -> RootHook:
        if isinstance(hook, types.MethodType) and hook.__self__ is root:
            return RootHook(handle, hook.__func__, 1 + is_bound)
        if isinstance(hook, types.FunctionType) and any(each is root for each in objects.closed_over(hook)):
            warn_at(hook, "this hook closes over the model, so on the graph it still works on the model's attributes")
        return RootHook(handle, hook, int(is_bound))

    modules.copy_state_dict_hooks(root, graph, rebound)
