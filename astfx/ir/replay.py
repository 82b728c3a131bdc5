"""Hands a graph's nodes to another tracer, in place of running its code.

Stock fx records only what touches a proxy. If it ran a graph's code, it would freeze `torch.rand(3)`, state and
`training` as constants, and `mask is None` would be answered for the proxy. Nor would it learn which block a node
lies in. So the code of a graph that has such a node, or blocks, starts with a handover:

    def forward(self, x):
        if not torch.jit.is_scripting():
            if replay.wanted(self, x): return replay.run(self, x)
        rand = torch.rand(3)
        ...

Under an fx tracer, `run` copies each node into that tracer's graph, `rand` included, and prefixes the names of
attributes with the module's path in the outer model. Under torch.export it lowers the graph instead, and
so it does under `torch.compile(fullgraph=True)` if a test depends on data.
"""

from __future__ import annotations

import contextlib
import operator
import types
import warnings
from typing import Any

import torch
from torch import fx, nn

from astfx.errors import TraceWarning
from astfx.ir import hooks, ops, scopes
from astfx.ir.nodes import describe, leaves_in, module_calls
from astfx.ir.regions import region_of
from astfx.ir.tree import fetch
from astfx.torch_private import graphs, operators, quantization
from astfx.value import Value

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and_ or_ xor neg invert eq ne lt le gt ge getitem"
_RECORDED_BY_PROXIES = frozenset([*(getattr(operator, name) for name in _OPERATORS.split()), torch.cat, torch.stack])
_CONTAINERS = (list, tuple, dict)


def is_needed(nodes: list[fx.Node]) -> bool:
    """Whether running their code on proxies would lose a node, or the blocks that it lies in."""
    return not all(map(survives_retracing, nodes)) or any(map(module_calls, nodes))


def survives_retracing(node: fx.Node) -> bool:
    """Whether running the node's line on proxies records the same node."""
    target, owner = node.target, node.graph.owning_module
    if node.op in ("placeholder", "output"):
        return True
    if node.op == "get_attr":
        return isinstance(fetch(owner, str(target)), nn.Parameter)
    if not node.all_input_nodes or not node.users:  # the other tracer's plain graph would take it for dead code
        return False
    if node.op == "call_module":
        return region_of(node, owner) is None
    if node.op == "call_method":
        return isinstance(node.args[0], fx.Node) and hasattr(torch.Tensor, str(target))
    if isinstance(target, types.BuiltinFunctionType) and target in _RECORDED_BY_PROXIES:
        return target is not operator.getitem or isinstance(node.args[0], fx.Node)
    function = operators.tensor_function_name(target)
    return function is not None and (function in vars(nn.functional) or hasattr(torch.Tensor, function))


def wanted(module: fx.GraphModule, *arguments: object) -> bool:
    """Whether a call with these arguments comes from an fx tracer, from export, or from Dynamo when it needs help."""
    if torch.compiler.is_dynamo_compiling():
        return hooks.dynamo_needs_lowering(module, arguments)
    for argument in arguments:
        if isinstance(argument, fx.Proxy):
            return True
        if isinstance(argument, _CONTAINERS) and argument and graphs.is_fx_tracing() and _proxies_in(argument):
            return True
    return torch.compiler.is_exporting()


def _proxies_in(value: Value) -> list[fx.Proxy]:
    return [leaf for leaf in leaves_in(value) if isinstance(leaf, fx.Proxy)]


def run(module: fx.GraphModule, *arguments: Value) -> Value:
    """The module's result for one value per placeholder, with its nodes recorded by whoever is tracing."""
    if torch.compiler.is_dynamo_compiling():
        return hooks.run_for_dynamo(module, arguments)
    proxies = _proxies_in(arguments)
    if not proxies:
        return hooks.run_for_export(module, arguments)
    tracer: Any = proxies[0].tracer
    if not all(map(survives_retracing, module.graph.nodes)):
        _make_safe(tracer.graph)
    is_view = getattr(graphs.codegen_of(module.graph), "is_view", False)
    if quantization.is_its_tracer(tracer) and not is_view:
        _warn_of_quantizing(module)
    prefix = "" if getattr(tracer, "root", module) is module else f"{tracer.path_of_module(module)}."
    values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))
    with hooks.naming_features(tracer) if hasattr(tracer, "node_to_qualname") else contextlib.nullcontext():
        for node in module.graph.nodes:
            if node.op == "placeholder":
                continue
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return _without_literals(tracer, args[0]) if is_view and quantization.is_its_tracer(tracer) else args[0]
            values[node] = _record(tracer, module, prefix, node, args, kwargs)


def _without_literals(tracer: Any, result: Value) -> Value:
    """An arm often returns a literal such as `True`, which quantization refuses. `apply_pass` puts it back."""

    def named(leaf: Value) -> Value:
        is_literal = leaf is not None and not isinstance(leaf, fx.Proxy)
        return tracer.create_proxy("call_function", ops.after, (leaf, "result"), {}) if is_literal else leaf

    return fx.node.map_aggregate(result, named)


def _record(
    tracer: Any, module: nn.Module, prefix: str, node: fx.Node, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> Value:
    target = f"{prefix}{node.target}" if node.op in ("get_attr", "call_module") else node.target
    if node.op == "call_module":
        called = module.get_submodule(str(node.target))
        if isinstance(called, fx.GraphModule) or (graphs.is_fx_tracing() and tracer.is_leaf_module(called, target)):
            with scopes.entered(tracer, scopes.scopes_of(node, prefix, with_own=False)):
                result = called(*args, **kwargs)  # through the tracer's own hook, which adds the layer's scope
            if isinstance(result, fx.Proxy) and result.node.target == target:
                _copy_meta(node, result.node, prefix)
            return result
    with scopes.entered(tracer, scopes.scopes_of(node, prefix)):
        proxy = tracer.create_proxy(node.op, target, args, kwargs, name=node.name, type_expr=node.type)
    _copy_meta(node, proxy.node, prefix)
    if "module" in node.meta:
        proxy.node.meta["module"] = prefix + node.meta["module"]
    return proxy


def _copy_meta(node: fx.Node, twin: fx.Node, prefix: str) -> None:
    """The tracer's own notes win, but its stack trace would point at this file."""
    line = {key: value for key, value in node.meta.items() if key == "stack_trace"}
    twin.meta = {**node.meta, **twin.meta, **line}
    scopes.copy_results(node, twin, prefix)


def _warn_of_quantizing(module: fx.GraphModule) -> None:
    effect_of: Any = hooks.effects_of(module)
    for node in module.graph.nodes:
        if region_of(node, module) is not None:
            problem = f"does not look inside {describe(node)}, so the layers there stay in floating point"
        elif node.op != "output" and effect_of(node).writes and not node.users:
            problem = f"loses the write {describe(node)}"
        else:
            continue
        warnings.warn(f"torch's quantization {problem}; run it through astfx.apply_pass", TraceWarning, stacklevel=2)
        return


def _make_safe(graph: fx.Graph) -> None:
    """The stock generator and dead code elimination would change what the copied nodes mean."""
    from astfx.ir.graph import CodeGen, Graph  # they import this module

    if type(graph) is fx.Graph:
        graph.__class__ = Graph
    if graphs.has_plain_codegen(graph):
        graph.set_codegen(CodeGen())
