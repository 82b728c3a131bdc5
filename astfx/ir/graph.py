"""The Graph and GraphModule that astfx makes."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import sys
import textwrap
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from astfx.ir import containers, copying, hooks, rebuilding, saving, tree
from astfx.ir.codegen import CodeGen
from astfx.ir.portable import as_global, by_name
from astfx.ir.regions import CAUGHT, Region
from astfx.ir.root import ROOT_ATTRIBUTE, Root, root_model
from astfx.torch_private import graphs, modules
from astfx.torch_private.entry_points import set_tracer_class, tracer_class
from astfx.value import Value

PINNED_MODES = "pinned_modes"
"""The key in `meta` for the modes that particular modules have after `train(True)`, `train(False)` and `eval()`.

Under True, False and "eval" it has the modes by qualified name.
"""
OWN_CHECKPOINTS = "own_checkpoints"
"""The key in `meta` that is true if the graph saves and loads its state by the methods of the model's class."""
SHARED_GLOBALS = "shared_globals"
"""The key in `meta` for the constants that the graph changes and that its copies share with it.

Under the name of each it has the global by which a loaded graph finds it again, or None if there is no such global.
"""
GlobalName = tuple[str, str]  # a Python module, and a dotted name in it
_OWNER = vars(fx.Graph)["owning_module"]
_CONSTRUCTOR = fx.GraphModule.__init__.__code__


def _as_the_model(name: str) -> Callable[..., Any]:
    """A method of nn.Module, which the model's class answers in a graph that has `OWN_CHECKPOINTS`."""

    @functools.wraps(getattr(nn.Module, name))
    def method(self: GraphModule, *args: Value, **kwargs: Value) -> Value:
        handle = vars(self).get(ROOT_ATTRIBUTE)
        if handle and handle.module is self and self.meta.get(OWN_CHECKPOINTS):
            return getattr(root_model(handle), name)(*args, **kwargs)
        return getattr(nn.Module, name)(self, *args, **kwargs)

    return method


class Graph(fx.Graph):
    """An fx.Graph that writes its code with astfx's generator, and knows the effects of its nodes."""

    source: fx.GraphModule | None = None
    """For a deep copy, the module that has the regions and constants that it names."""

    def __init__(self, *args: Any, in_region: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        generator = CodeGen()
        generator.in_region = in_region
        self.set_codegen(generator)

    def _set_owner(self, owner: fx.GraphModule | None) -> None:
        _OWNER.fset(self, owner)
        # torch would save the code and trace it on loading. Each GraphModule has a class of its own.
        if isinstance(owner, fx.GraphModule) and type(owner).__reduce__ is fx.GraphModule.__reduce__:
            type(owner).__reduce__ = _saved_as_astfxs  # type: ignore[method-assign, assignment]

    owning_module = property(_OWNER.fget, _set_owner)  # type: ignore[assignment]

    @property
    def nodes(self) -> Any:
        nodes = super().nodes
        if (reader := sys._getframe(1)).f_code is _CONSTRUCTOR and (owner := self.owning_module or self.source):
            return rebuilding.nodes_to_copy(nodes, owner, reader.f_locals["root"], reader.f_locals["self"])
        return nodes

    def create_node(
        self,
        op: str,
        target: fx.node.Target,
        args: Any = None,
        kwargs: Any = None,
        name: str | None = None,
        type_expr: object = None,
    ) -> fx.Node:
        args, kwargs = args or (), kwargs or {}
        if isinstance(args, tuple) and isinstance(kwargs, dict) and not graphs.has_node_hooks(self):
            return graphs.create_node(self, op, target, args, kwargs, name, type_expr)
        return super().create_node(op, target, args, kwargs, name, type_expr)

    def eliminate_dead_code(self, is_impure_node: Callable[[fx.Node], bool] | None = None) -> bool:
        """Remove this graph's pure, unused nodes. `astfx.eliminate_dead_code` also looks into regions."""
        owner = self.owning_module
        if owner is not None and owner.meta.get(CAUGHT):
            return False
        is_kept = is_impure_node or hooks.effects_of(owner)
        before = len(self.nodes)
        for node in reversed(self.nodes):
            if not node.users and node.op not in ("placeholder", "output") and not is_kept(node):
                self.erase_node(node)
        return len(self.nodes) < before

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {} if self.owning_module is None else hooks.notebook_picture(self.owning_module)

    def __deepcopy__(self, memo: dict[Any, Any] | None = None) -> Graph:
        source = None if memo else self.owning_module or self.source  # else its module is being copied too
        twin = copy_graph(self, memo)
        twin.source = source
        set_tracer_class(twin, tracer_class(self))
        return twin


def empty_like(graph: fx.Graph) -> Graph:
    """A graph without nodes that takes its arguments in the same way."""
    twin = Graph()
    if not graphs.has_plain_codegen(graph):
        twin.set_codegen(copy.copy(graphs.codegen_of(graph)))
    return twin


def copy_graph(graph: fx.Graph, copies: dict[Any, Any] | None = None) -> Graph:
    """The same nodes under the same names. `copies` is filled with each node's copy."""
    twin, copies = empty_like(graph), {} if copies is None else copies
    for node in graph.nodes:
        copies[node] = copies[id(node)] = twin.node_copy(node, copies.__getitem__)
    return twin


class GraphModule(fx.GraphModule):
    """A traced model, or the body of one of its regions."""

    state_dict, load_state_dict = _as_the_model("state_dict"), _as_the_model("load_state_dict")
    _load_from_state_dict = _as_the_model(modules.LOAD_OWN_STATE)  # a module that holds the graph calls this one

    @property
    def graph(self) -> fx.Graph:
        # torch.export never calls a GraphModule. It interprets the nodes, which would ask tensors for their values,
        # and passes keywords by position. Its one way in is this property, so it gets a graph that makes the call.
        if torch.compiler.is_exporting() and (keywords := graphs.keywords_of_export(sys._getframe(1))) is not None:
            return _graph_that_calls(self, keywords)
        return graphs.graph_of(self)

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        if not isinstance(graph, fx.Graph):
            raise TypeError(f"a GraphModule's graph is an fx.Graph, not {type(graph).__name__}")
        graphs.attach(self, graph)

    def recompile(self) -> fx.graph.PythonCode:
        code = graphs.recompile_quickly(self) or super().recompile()
        if containers.OWN_BLOCKS in vars(self):  # each graph has a class of its own, so no other pays for this
            type(self).__call__ = containers.call_watching_hooks  # type: ignore[assignment]
        return code

    def train(self, mode: bool = True) -> GraphModule:
        """Leaves in the other mode those modules that the model's own `train` leaves there."""
        super().train(mode)
        return self._pinned(mode)

    def eval(self) -> GraphModule:
        """Like `train`, for the model's own `eval`."""
        return self.train(False)._pinned("eval")

    def _pinned(self, switch: bool | str) -> GraphModule:
        for path, training in self.meta.get(PINNED_MODES, {}).get(switch, {}).items():
            if isinstance(module := tree.fetch(self, path), nn.Module):
                module.training = training
        return self

    def delete_all_unused_submodules(self) -> None:
        """Keeps all that a module operand holds: torch's version drops `MultiheadAttention.out_proj`."""
        if self.graph.find_nodes(op="call_function", target=root_model):
            return
        used = {str(node.target) for node in self.graph.nodes if node.op in ("call_module", "get_attr")}
        on_the_way = {prefix for path in used for prefix in tree.prefixes(path)}
        pending = [("", self)]
        while pending:
            prefix, parent = pending.pop()
            for name, child in list(modules.children(parent).items()):
                if prefix + name not in on_the_way:
                    del modules.children(parent)[name]
                elif prefix + name not in used:
                    pending.append((f"{prefix}{name}.", child))

    def __copy__(self) -> GraphModule:
        twin = with_graph(self, copy_graph(self.graph))
        handle = vars(self).get(ROOT_ATTRIBUTE)
        if handle and handle.module is self and not any(isinstance(each, fx.GraphModule) for each in self.children()):
            vars(twin)[ROOT_ATTRIBUTE] = Root(twin, handle.model_class)
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> GraphModule:
        twin = memo[id(self)] = graphs.blank_graph_module(type(self), type(self).__name__)
        for name in self.meta.get(SHARED_GLOBALS, {}).keys() & vars(self).keys():
            memo.setdefault(id(vars(self)[name]), vars(self)[name])
        copying.prepare_memo(self, memo)
        for name, value in state_of(self).items():
            duplicate = copying.copy_constant if name.startswith("_constant") else copy.deepcopy
            vars(twin)[name] = duplicate(value, memo)
        graph = copy_graph(self.graph, memo)
        twin.meta = copy.deepcopy(self.meta, memo)
        twin.graph = graph
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        encoder, generator = saving.Encoder(), graphs.codegen_of(self.graph)
        shared = self.meta.get(SHARED_GLOBALS, {})
        saved = {
            "attributes": {
                name: as_global(shared[name], value) if shared.get(name) else by_name(value)
                for name, value in state_of(self).items()
            },
            "nodes": encoder.nodes(self.graph),
            "meta": encoder.meta(self.meta),
            "in_region": getattr(generator, "in_region", False),
            "generator": None if type(generator) is CodeGen or graphs.has_plain_codegen(self.graph) else generator,
        }
        needs_class = self.meta.get(OWN_CHECKPOINTS) or self.graph.find_nodes(op="call_function", target=root_model)
        if needs_class and ROOT_ATTRIBUTE in vars(self):
            saved["needs"] = vars(self)[ROOT_ATTRIBUTE].model_class  # its absence must fail now, not in a call
        return start_loading, (saving.FORMAT_VERSION, type(self).__name__), saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved["attributes"], meta=saving.loaded_meta(saved["meta"]))
        graph = Graph(in_region=saved["in_region"])
        if saved["generator"] is not None:
            graph.set_codegen(saved["generator"])
        saving.build_nodes(graph, saved["nodes"])
        self.graph = graph

    def __prepare_scriptable__(self) -> nn.Module:
        return hooks.scriptable(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return hooks.notebook_picture(self)

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        """Write a package whose `module_name` is this model as plain Python, with its state beside it."""
        hooks.write_folder(self, folder, module_name)

    def print_readable(self, print_output: bool = True, *args: Any, **options: Any) -> str:
        """The annotated code of this graph, and below it that of its regions and pieces."""
        options.pop("fast_sympy_print", None)
        options.update(zip(("include_stride", "include_device", "colored"), args))
        text = _listing(self, type(self).__name__, options)
        if print_output:
            print(text)
        return text


def _saved_as_astfxs(module: fx.GraphModule) -> tuple[Any, ...]:
    """A module of another class loads as astfx's, with the graph that it has now."""
    holder = holder_of(module)
    for name in [name for name, value in vars(holder).items() if isinstance(value, fx.Graph)]:
        del vars(holder)[name]
    twin = adopt(holder, copy_graph(module.graph), type(module).__name__)
    twin.meta = getattr(module, "meta", {})  # a subclass may have skipped the constructor
    return twin.__reduce__()


def _graph_that_calls(module: fx.GraphModule, keywords: list[str]) -> fx.Graph:
    signature = inspect.signature(module.forward)

    def lowered(*args: Value, **kwargs: Value) -> Value:
        del vars(module)["forward"]
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return hooks.run_for_export(module, list(bound.arguments.values()))

    def call(values: list[Any]) -> Any:
        positional = len(values) - len(keywords)
        # The code of a simple graph has no handover, and export would not see the model's modules in it.
        vars(module)["forward"] = lowered
        try:
            return module(*values[:positional], **dict(zip(keywords, values[positional:])))
        finally:
            vars(module).pop("forward", None)

    graph = fx.Graph()
    graph.output(graph.call_function(call, (graph.placeholder("*values"),)))
    return graph


def _listing(module: nn.Module, name: str, options: dict[str, Any]) -> str:
    base, parts = type(module).__name__, []
    if isinstance(module, fx.GraphModule):
        base, parts = "torch.nn.Module", [module.graph.python_code("self", verbose=True, **options).src.strip("\n")]
    for child_name, child in module.named_children():
        if isinstance(child, (Region, fx.GraphModule)):
            parts.append(_listing(child, child_name, options))
    return f"class {name}({base}):\n" + textwrap.indent("\n\n".join(part.rstrip() for part in parts), "    ") + "\n"


def start_loading(version: int, class_name: str) -> GraphModule:
    """Saved graphs name this function. It runs before anything else of the graph is read."""
    saving.check_version(version)
    return graphs.blank_graph_module(GraphModule, class_name)


def state_of(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, without those that hold a graph."""
    return {name: value for name, value in vars(module).items() if name not in graphs.GRAPH_MODULE_ATTRIBUTES}


def adopt(holder: nn.Module, graph: fx.Graph, class_name: str = "GraphModule") -> GraphModule:
    """A GraphModule that takes over all of `holder`'s attributes, whether or not the graph names them.

    torch's constructor copies only what the graph names, and turns plain tensors into buffers. Either would
    change `state_dict`.
    """
    module = graphs.blank_graph_module(GraphModule, class_name)
    vars(module).update(state_of(holder))
    graphs.attach(module, graph)
    return module


def holder_of(module: nn.Module) -> nn.Module:
    """A plain module with tables of its own, which hold the same children, tensors and attributes."""
    holder = nn.Module()
    vars(holder).update(state_of(module))
    return modules.shallow_copy(holder)


def with_graph(module: fx.GraphModule, graph: fx.Graph, holder: nn.Module | None = None) -> GraphModule:
    """A GraphModule with this one's name, `meta` and, unless `holder` has others, attributes."""
    twin = adopt(holder_of(module) if holder is None else holder, graph, type(module).__name__)
    twin.meta = dict(module.meta)
    return twin
