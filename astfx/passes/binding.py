"""One graph of a model as an ordinary GraphModule, which is all that stock passes understand."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.node import Target

from astfx.analysis.effects import Effects
from astfx.analysis.effects.present import PresentEffects
from astfx.ir import ops, tree
from astfx.ir.graph import Graph, adopt, empty_like
from astfx.ir.nodes import calls
from astfx.ir.regions import Region, region_of
from astfx.ir.tree import fetch
from astfx.passes.constraints import OUT_OF_PLACE, fixed_types, is_private
from astfx.torch_private import graphs, modules, quantization
from astfx.value import Value

ORIGIN = "original_node"
"""The key in `meta` for the name of the node that this one was before the pass."""

WAS_IN_PLACE = "was_in_place"
"""The key in `meta` of an `add` or `mul` that the model spells `+=` or `*=`."""


add_numbers, multiply_numbers = operator.add, operator.mul  # stored partitions may name these


class Sealed(nn.Module):
    """Stands for a region while a pass runs. It has the region's modules already, so the pass sees no use of them.

    Without a region, it stands for a graph that the pass made and that calls regions, such as a partition.
    """

    _is_impure = True

    def __init__(self, region: Region | None, bound: Mapping[int, str], model: nn.Module, origin: str = "") -> None:
        super().__init__()
        self.origin = origin  # the name of the region's call, which a pass that drops `meta` cannot lose
        self.region: list[Any] = [region]  # in a list, or it would be a child
        self.bound = dict(bound)  # the paths of the arguments that the call leaves out, by position
        self.values = {position: fetch(model, path) for position, path in sorted(bound.items())}
        self.bodies: dict[str, Any] = {}  # what the pass made of the region's graphs

    def __deepcopy__(self, memo: dict[int, object]) -> Sealed:
        return self

    def forward(self, *arguments: Value) -> Value:
        for argument in arguments:
            if isinstance(argument, fx.Proxy):
                tracer: Any = argument.tracer
                return tracer.create_proxy("call_module", tracer.path_of_module(self), arguments, {})
        complete = list(arguments)
        for position, value in self.values.items():
            complete.insert(position, value)
        return self.region[0](*complete)


class Binder:
    """Makes the views that a pass gets of one model's graphs."""

    def __init__(self, model: fx.GraphModule) -> None:
        self.model = model
        # Quantization converts a model to one for inference, whichever mode the model is in.
        self.effects: Effects = PresentEffects(model, as_in_eval=quantization.is_prepared(model))
        self._fixed = fixed_types(model.graph, self.effects)  # any other has to be read where the model reads it

    def view(self, module: fx.GraphModule, paths: Mapping[int, str]) -> fx.GraphModule:
        """The graph with `get_attr` and `call_module` nodes in place of the operands whose `paths` are known."""
        graph = empty_like(module.graph) if module is self.model else Graph()
        holder = nn.Module().train(self.model.training)
        placeholders = list(module.graph.find_nodes(op="placeholder"))
        known = {placeholders[position]: path for position, path in paths.items()}
        copies = {node: graph.node_copy(node) for node in placeholders if node not in known}
        if not copies and module is not self.model:
            graph.placeholder("nothing")  # a pass that traces again needs a proxy to find its tracer by

        def value(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.create_node("get_attr", known[node], name=node.name, type_expr=node.type)
                copies[node].meta = dict(node.meta)
            return copies[node]

        for node in module.graph.nodes:
            if node.op == "get_attr" and node.users and isinstance(fetch(module, str(node.target)), self._fixed):
                known[node] = str(node.target)
            elif node.op != "placeholder":
                args, op, target = node.args, node.op, self._plain_target(node)
                if region := region_of(node, module):
                    bound = self._bound_arguments(node, region, known)
                    target = tree.free_name(holder, str(target).replace(".", "_"))
                    modules.children(holder)[target] = Sealed(region, bound, self.model, node.name)
                    args = tuple(argument for position, argument in enumerate(args) if position not in bound)
                elif target is ops.call_module and isinstance(args[0], fx.Node) and args[0] in known:
                    op, target, args = "call_module", known[args[0]], args[1:]
                args, kwargs = fx.node.map_arg((args, node.kwargs), value)
                twin = copies[node] = graph.create_node(op, target, args, kwargs, node.name, node.type)
                twin.meta = {**node.meta, ORIGIN: node.name}
                if node.op == "call_function" and target is not node.target and target in OUT_OF_PLACE.values():
                    twin.meta[WAS_IN_PLACE] = True
        self._hold_targets(graph, holder, is_prepared=quantization.is_prepared(module))
        vars(graphs.codegen_of(graph))["is_view"] = True
        view = adopt(holder, graph, type(module).__name__)
        view.meta = dict(module.meta)
        return view

    @staticmethod
    def _bound_arguments(call: fx.Node, region: Region, known: Mapping[fx.Node, str]) -> dict[int, str]:
        arguments = list(enumerate(call.args))[region.leading + region.varying :]
        return {position: known[each] for position, each in arguments if isinstance(each, fx.Node) and each in known}

    def _plain_target(self, node: fx.Node) -> Target:
        is_renamed = calls(node, *OUT_OF_PLACE) and is_private(node.args[0], self.effects)
        return OUT_OF_PLACE[node.target] if is_renamed else node.target

    def _hold_targets(self, graph: fx.Graph, holder: nn.Module, is_prepared: bool) -> None:
        """Passes assign to a layer's parent, so the holder gets containers of its own.

        Converting a prepared graph also takes the `qconfig` off each layer, which another graph may still need.
        """
        called = {str(node.target) for node in graph.find_nodes(op="call_module")}
        named = {*called, *(str(node.target) for node in graph.find_nodes(op="get_attr"))}
        for path in sorted(named):
            if is_prepared and called.intersection(tree.prefixes(path)) and isinstance(fetch(self.model, path), Tensor):
                self._hold_apart(path, graph, holder)
            elif not isinstance(modules.children(holder).get(path), Sealed):
                tree.copy_path(self.model, path, holder)
                held = fetch(holder, path)
                if isinstance(held, nn.Module) and (is_prepared or path not in called):
                    parent, name = tree.parent_and_name(holder, path)
                    own = modules.with_tensors(held, lambda each: each) if is_prepared else tree.own_containers(held)
                    modules.children(parent)[name] = own

    def _hold_apart(self, path: str, graph: fx.Graph, holder: nn.Module) -> None:
        """A quantized layer has no `weight` to read, so the graph's own reads get the tensor under another name."""
        name = tree.free_name(holder, tree.free_name(self.model, path.replace(".", "_")))
        tree.put(holder, name, fetch(self.model, path), like=tree.parent_and_name(self.model, path))
        for node in graph.find_nodes(op="get_attr"):
            if node.target == path:
                node.target = name
