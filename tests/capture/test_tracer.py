"""`astfx.Tracer` as a `torch.fx.Tracer`: its hooks, and copies of it."""

import copy
import dataclasses
import inspect
import operator
import pickle

import pytest
import torch
from torch import fx, nn

import astfx
from astfx.capture.state.options import Options
from tests.capture.comparing import BATCHES, POSITIVE, assert_same_calls, build, nodes, operations, regions


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), nn.Parameter(torch.rand(4))

    def forward(self, x):
        return self.linear(x).sin() * self.scale


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Inner(), Inner()

    def forward(self, x):
        x = self.first(x) + x
        return self.second(x) if x.sum() > 0 else x


def traced(tracer, model=Outer):
    graph = tracer.trace(build(model))
    module = fx.GraphModule(tracer.root, graph)
    assert_same_calls(module, build(model), BATCHES)
    return module


def test_a_bare_graph_makes_a_stock_graph_module():
    tracer = astfx.Tracer()
    assert isinstance(tracer, fx.Tracer)
    assert regions(traced(tracer)) == ["If"]


def test_options_are_those_of_symbolic_trace():
    tracer = astfx.Tracer(example_args=(POSITIVE,), control_flow="specialize", leaf_modules=["first"])
    graph = tracer.trace(build(Outer))
    assert [node.target for node in graph.find_nodes(op="call_module")] == ["first", "second.linear"]


def test_is_leaf_module_keeps_modules_whole():
    class Keeping(astfx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, Inner) or super().is_leaf_module(module, name)

    assert "sin" not in operations(traced(Keeping()))


def test_is_leaf_module_opens_torchs_layers():
    class Opening(astfx.Tracer):
        def is_leaf_module(self, module, name):
            return False

    assert operations(traced(Opening())).count("linear") == 2


def test_call_module_sees_every_call():
    class Watching(astfx.Tracer):
        def call_module(self, module, forward, args, kwargs):
            seen.append(self.path_of_module(module))
            return super().call_module(module, forward, args, kwargs)

    seen = []
    traced(Watching())
    assert seen == ["first", "first.linear", "second", "second.linear"]


def test_call_module_may_replace_a_call():
    class Replacing(astfx.Tracer):
        def call_module(self, module, forward, args, kwargs):
            if isinstance(module, Inner):
                return self.create_proxy("call_function", torch.abs, args, kwargs) + 1
            return super().call_module(module, forward, args, kwargs)

    tracer = Replacing()
    graph = tracer.trace(Outer())
    assert_same_calls(fx.GraphModule(tracer.root, graph), lambda x: (x.abs() + 1 + x).abs() + 1, BATCHES)


def test_getattr_sees_parameters():
    class Watching(astfx.Tracer):
        def getattr(self, name, value, cache):
            found = super().getattr(name, value, cache)
            if isinstance(value, nn.Parameter):
                seen.append(found.node.target)
            return found

    seen = []
    traced(Watching())
    assert seen == ["first.scale", "second.scale"]


def test_create_proxy_may_change_a_target():
    class Swapping(astfx.Tracer):
        def create_proxy(self, kind, target, *args, **kwargs):
            return super().create_proxy(kind, "cos" if target == "sin" else target, *args, **kwargs)

    tracer = Swapping()
    graph = tracer.trace(Outer())
    found = operations(fx.GraphModule(tracer.root, graph))
    assert (found.count("cos"), found.count("sin")) == (2, 0)


def test_create_node_may_tag_nodes():
    class Tagging(astfx.Tracer):
        def create_node(self, *args, **kwargs):
            node = super().create_node(*args, **kwargs)
            node.meta["owner"] = self.scope.module_path
            return node

    assert [node.meta["owner"] for node in nodes(traced(Tagging())) if node.target == "sin"] == ["first", "second"]


class Factor:
    def __init__(self, value):
        self.value = value


def test_create_arg_may_lower_an_object():
    class Lowering(astfx.Tracer):
        def create_arg(self, value):
            return value.value if isinstance(value, Factor) else super().create_arg(value)

    graph = Lowering().trace(lambda x: x * Factor(3))
    assert graph.find_nodes(op="call_function", target=operator.mul)[0].args[1] == 3


def test_path_of_module_may_name_a_module():
    class Aliased(nn.Module):
        def __init__(self):
            super().__init__()
            self.old = self.new = nn.Linear(4, 4)

        def forward(self, x):
            return self.old(x)

    class Renaming(astfx.Tracer):
        def path_of_module(self, module):
            return super().path_of_module(module).replace("old", "new")

    assert [node.target for node in Renaming().trace(Aliased()).find_nodes(op="call_module")] == ["new"]


def helper(x):
    return x.exp()


def test_autowrap_functions_stay_calls():
    assert operations(traced(astfx.Tracer(autowrap_functions=(helper,)), lambda x: helper(x))) == ["helper"]


def test_traced_func_name_picks_the_method():
    class Encoding(astfx.Tracer):
        traced_func_name = "encode"

    class Model(nn.Module):
        def encode(self, x):
            return x.cos()

    assert [node.target for node in Encoding().trace(Model()).nodes] == ["x", "cos", "output"]


class Configured(astfx.Tracer):
    def __init__(self, names):
        super().__init__(leaf_functions=[helper])
        self.names = names

    def is_leaf_module(self, module, name):
        return name in self.names or super().is_leaf_module(module, name)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize("has_traced", [False, True])
def test_a_copy_keeps_the_subclass_and_traces_by_itself(duplicate, has_traced):
    tracer = Configured(["first"])
    graph = tracer.trace(Outer()) if has_traced else None
    text, twin = str(graph), duplicate(tracer)
    assert type(twin) is Configured and twin.names == ["first"]
    assert (twin.names is tracer.names) == (duplicate is copy.copy)
    assert operations(traced(twin)).count("sin") == 1
    assert operations(traced(twin, lambda x: helper(x))) == ["helper"]
    assert str(getattr(tracer, "graph", None)) == text


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_made_during_a_trace_traces_afterwards(duplicate, monkeypatch):
    def is_leaf_module(self, module, name):
        twins.append(duplicate(self))
        return astfx.Tracer.is_leaf_module(self, module, name)

    twins = []
    monkeypatch.setattr(Configured, "is_leaf_module", is_leaf_module)
    first = traced(Configured([]))
    assert traced(twins[-1]).code == first.code


def test_a_copy_may_trace_while_the_original_is_tracing():
    class Nesting(astfx.Tracer):
        def is_leaf_module(self, module, name):
            if isinstance(module, Inner):
                inner[name] = [node.name for node in copy.deepcopy(self).trace(module).nodes]
            return super().is_leaf_module(module, name)

    inner = {}
    assert traced(Nesting()).code == traced(astfx.Tracer()).code
    assert inner == dict.fromkeys(("first", "second"), ["x", "linear", "sin", "scale", "mul", "output"])


@pytest.mark.parametrize("way_in", [astfx.symbolic_trace, astfx.Tracer])
def test_every_option_is_a_keyword_with_the_same_default(way_in):
    parameters = inspect.signature(way_in).parameters.values()
    keywords = [(each.name, each.default) for each in parameters if each.kind is each.KEYWORD_ONLY]
    keywords = [each for each in keywords if each != ("check", False)]  # it acts on the finished graph
    assert keywords == [(field.name, field.default) for field in dataclasses.fields(Options)]
