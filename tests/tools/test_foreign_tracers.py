"""`fallback()` with an example and options, and with tracers that have habits of their own."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import astfx
from astfx.errors import TraceWarning

UP, DOWN = torch.ones(2, 3), -torch.ones(4, 3)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(x) * 2 if x.sum() > 0 else -x


class ByRank(Gate):
    def forward(self, x):
        return self.linear(x) if x.dim() == 2 else x


def layers(module):
    return [node.target for node in module.graph.find_nodes(op="call_module")]


@pytest.mark.parametrize("example", [{"example_args": (UP,)}, {"example_kwargs": {"x": UP}}])
def test_an_example_folds_what_it_decides_also_in_a_copy(example):
    model = ByRank()
    with astfx.fallback(**example):
        traced = fx.symbolic_trace(copy.deepcopy(model))
    assert layers(traced) == ["linear"]
    assert_close(traced(DOWN), model(DOWN))


def test_a_proxy_graph_that_differs_from_eager_falls_back():
    def noisy(x):
        return x + torch.rand(3)

    with astfx.fallback((UP,)):
        traced = fx.symbolic_trace(noisy)
    assert traced.graph.find_nodes(op="call_function", target=torch.rand)


def test_a_proxy_graph_that_agrees_is_kept_with_its_constants():
    class Plain(Gate):
        def forward(self, x):
            return self.linear(x) + torch.ones(3)

    model = Plain()
    with astfx.fallback((UP,)):
        traced = fx.symbolic_trace(model)
    assert type(traced.graph) is fx.Graph and not traced.graph.find_nodes(op="call_function", target=torch.ones)
    assert_close(traced(DOWN), model(DOWN))


def test_a_part_of_the_model_is_traced_without_an_example_that_is_not_its_own():
    model = nn.Sequential(nn.Embedding(5, 3), ByRank())
    with astfx.fallback((torch.zeros(2, 7, dtype=torch.long),)), pytest.warns(TraceWarning, match="ByRank is traced"):
        traced = fx.symbolic_trace(model[1])
    for x in (UP, UP[None]):
        assert_close(traced(x), model[1](x))


def test_the_options_of_symbolic_trace():
    model = nn.Sequential(Gate(), ByRank())
    with astfx.fallback(leaf_modules=[Gate]):
        assert layers(traced := fx.symbolic_trace(model)) == ["0", "1"] and type(traced.graph) is fx.Graph
    with astfx.fallback((UP,), control_flow="specialize", check=True):
        assert layers(traced := fx.symbolic_trace(model)) == ["0.linear", "1.linear"]
    with pytest.raises(astfx.GuardError):
        traced(DOWN)
    with astfx.fallback((UP,), dynamic_shapes={}):
        assert fx.symbolic_trace(lambda x: x * 2).graph.output_node().args[0].meta["val"].shape == (2, 3)


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"colour": 1}, TypeError, "colour"),
        ({"check": True}, ValueError, "example"),
        ({"example_args": UP}, TypeError, "tuple"),
    ],
)
def test_bad_options_are_refused_on_entry(options, error, match):
    with pytest.raises(error, match=match), astfx.fallback(**options):
        pass


class Noting(fx.Tracer):
    def __init__(self):
        super().__init__()
        self.nodes, self.names, self.kinds = [], [], {}

    def create_node(self, *args, **kwargs):
        node = super().create_node(*args, **kwargs)
        self.nodes.append(node)
        self.names.append(node.name)
        self.kinds[node] = node.op
        return node


def test_a_tracers_tables_have_just_the_nodes_of_its_graph():
    tracer = Noting()
    with astfx.fallback((UP,)):
        graph = tracer.trace(nn.Sequential(Gate(), ByRank()))
    assert set(tracer.nodes) == set(tracer.kinds) == set(graph.nodes)
    assert set(tracer.names) == set(tracer.node_name_to_scope) == {node.name for node in graph.nodes}


def own_tracer():
    class Own(fx.Tracer):
        def trace(self, root, concrete_args=None):
            self.root, self.graph, self.tensor_attrs = root, fx.Graph(), {}
            forward, args = self.create_args_for_root(type(root).forward, True, concrete_args)
            self.create_node("output", "output", (self.create_arg(forward(*args)),), {})
            return self.graph

    return Own


@pytest.mark.parametrize("is_defined_inside", [False, True])
def test_a_tracer_with_a_trace_of_its_own_falls_back(is_defined_inside):
    model, cls = Gate(), own_tracer()
    with astfx.fallback():
        cls = own_tracer() if is_defined_inside else cls
        traced = fx.GraphModule(model, cls().trace(model))
    for x in (UP, DOWN):
        assert_close(traced(x), model(x))
    assert not hasattr(cls.trace, "__wrapped__") and "__init_subclass__" not in vars(fx.Tracer)


def test_a_tracer_that_calls_super_keeps_its_own_errors():
    class Picky(fx.Tracer):
        def trace(self, root, concrete_args=None):
            raise KeyError(len(super().trace(root, concrete_args).find_nodes(op="call_module")))

    with astfx.fallback(), pytest.raises(KeyError, match="1"):
        Picky().trace(Gate())


def test_a_tool_that_drops_the_guards_is_warned():
    with astfx.fallback((UP,)):
        graph = fx.symbolic_trace(ByRank()).graph
    with pytest.warns(TraceWarning, match="the tool has removed `guard_argument`"):
        for node in [node for node in graph.nodes if node.op == "call_function" and not node.users]:
            graph.erase_node(node)


def test_a_tool_that_drops_a_write_is_warned():
    def clipped(x):
        y = x * len(x)
        y.clamp_(max=1)
        return y

    with astfx.fallback():
        graph = fx.symbolic_trace(clipped).graph
    with pytest.warns(TraceWarning, match="the tool has removed `clamp_`"):
        graph.erase_node(*graph.find_nodes(op="call_method", target="clamp_"))
