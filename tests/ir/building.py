"""Builds graphs by hand, so that these tests say exactly which nodes a pass gets."""

import copy
import inspect

import torch
from torch import fx, nn

from astfx.ir import ops, regions
from astfx.ir.graph import Graph, adopt
from astfx.ir.root import ROOT_ATTRIBUTE, Root, root_module


class Builder:
    """What a function given to `build` gets as its first argument."""

    def __init__(self, graph, holder):
        self.tracer = fx.proxy.GraphAppendingTracer(graph)
        self.holder = holder

    def __call__(self, function, /, *args, **kwargs):
        if isinstance(function, str):
            return self.tracer.create_proxy("call_method", function, args, kwargs)
        return self.tracer.create_proxy("call_function", function, args, kwargs)

    def get(self, path):
        return self.tracer.create_proxy("get_attr", path, (), {})

    def run(self, path, *args):
        return self.tracer.create_proxy("call_module", path, args, {})

    def leaf(self, module, *args):
        return self(ops.call_module, module, *args)

    def root(self):
        return self(root_module, self.get(ROOT_ATTRIBUTE))

    def region(self, region, *args):
        name = f"{type(region).__name__.lower()}_{len(list(self.holder.children()))}"
        self.holder.add_module(name, region)
        return self.run(name, *args)

    def branch(self, test, then, orelse, *operands):
        return self.region(regions.If(body(then), body(orelse)), test, *operands)

    def loop(self, test, one_round, carried, *operands):
        return self.region(regions.While(body(one_round), len(carried)), test, *carried, *operands)


def _fill(function, graph, holder):
    builder, arguments = Builder(graph, holder), []
    signature = inspect.signature(function)
    for parameter in list(signature.parameters.values())[1:]:
        hint = None if parameter.annotation is parameter.empty else parameter.annotation
        node = graph.placeholder(parameter.name, hint, parameter.default)
        if parameter.kind is parameter.KEYWORD_ONLY:
            node.meta["keyword_only"] = True
        arguments.append(fx.Proxy(node, builder.tracer))
    named = dict(zip(list(signature.parameters)[1:], arguments))
    result = builder.tracer.create_arg(function(builder, **named))
    output = graph.output(
        result, None if signature.return_annotation is signature.empty else signature.return_annotation
    )
    if isinstance(result, tuple) and getattr(function, "unused", None):
        output.meta[regions.UNUSED] = function.unused
    return adopt(holder, graph)


def body(function):
    return _fill(function, Graph(in_region=True), nn.Module())


def build(function, buffers=None, **attributes):
    holder = nn.Module()
    for name, value in attributes.items():
        setattr(holder, name, value)
    for name, value in (buffers or {}).items():
        holder.register_buffer(name, value)
    module = _fill(function, Graph(), holder)
    if any(node.target == ROOT_ATTRIBUTE for node in module.graph.nodes):
        vars(module)[ROOT_ATTRIBUTE] = Root(module)
    return module


def unused(*positions):
    def mark(function):
        function.unused = positions
        return function

    return mark


def gated():
    """`a(x)` or `b(x)` by the sign of the sum, then a loop that doubles until the result is large."""

    def forward(g, x):
        y = g.branch(
            x.sum() > 0,
            lambda g, x, a, b: (g.leaf(a, x).relu(),),
            lambda g, x, a, b: (g.leaf(b, x),),
            x,
            g.get("a"),
            g.get("b"),
        )[0]

        def one_round(g, y, steps):
            y = y * 2 + 0.1
            return y.abs().sum() < 30, y, steps + 1

        looped = g.loop(y.abs().sum() < 30, one_round, (y, 0))
        return looped[0] * looped[1]

    torch.manual_seed(0)
    return build(forward, a=nn.Linear(3, 3), b=nn.Linear(3, 3))


GATED_INPUTS = [torch.full((2, 3), value) for value in (1.0, -1.0, 5.0, -300.0)]


def targets(module):
    return [node.target for graph in regions.all_graphs(module) for node in graph.graph.nodes]


def assert_agree(found, expected, inputs=GATED_INPUTS, **tolerances):
    for arguments in inputs:
        arguments = arguments if isinstance(arguments, tuple) else (arguments,)
        outcomes = []
        for function in (found, expected):
            own = copy.deepcopy(arguments)
            torch.manual_seed(1)
            outcomes.append((function(*own), [each for each in own if isinstance(each, torch.Tensor)]))
        torch.testing.assert_close(*outcomes, **tolerances)
