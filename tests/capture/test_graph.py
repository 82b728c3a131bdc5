"""What the graph looks like: its nodes, their metadata, and how little is in it."""

import inspect
import math
import operator
import types

import pytest
import torch
from torch import Tensor, fx, nn

import astfx
from tests.capture import wrapped_elsewhere
from tests.capture.comparing import MIXED, POSITIVE, agree, nodes, operations, ramp, regions
from tests.capture.wrapped_elsewhere import by_astfx_decorator, by_astfx_name, by_fx_decorator, by_fx_name


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), nn.Parameter(torch.ones(4))
        self.register_buffer("shift", torch.ones(4))
        self.register_buffer("unsaved", torch.ones(4), persistent=False)

    def forward(self, x):
        return torch.relu(self.linear(x) * self.scale + self.shift + self.unsaved)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.unused = nn.Sequential(Block(), Block()), Block()
        self.tied = self.blocks[0].linear

    def forward(self, x: Tensor) -> Tensor:
        x = self.tied(self.blocks(x))
        return torch.cat([x, x[:, :2]], dim=1).view(x.size(0), -1) / math.sqrt(x.shape[1])


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x):
        hidden = self.first(x)
        if x.sum() > 0:
            hidden = self.second(hidden)
        return hidden


def listing(graph):
    return [
        (node.op, node.name, node.target, str(node.args), str(node.kwargs), node.type) for node in graph.graph.nodes
    ]


def without_guards(rows):
    return [row for row in rows if "guard" not in row[1]]


def test_a_plain_model_gives_the_graph_of_torch_fx():
    ours, theirs = agree(Plain, example=False), fx.symbolic_trace(Plain())
    assert isinstance(ours, fx.GraphModule)
    assert without_guards(listing(ours)) == listing(theirs)
    stacks = {node.name: node.meta.get("nn_module_stack") for node in ours.graph.nodes}
    for node in theirs.graph.nodes:
        assert stacks[node.name] == node.meta.get("nn_module_stack")


def test_resnet18_gives_the_graph_of_torch_fx_but_for_iadd():
    with torch.device("meta"):
        model = pytest.importorskip("torchvision").models.resnet18()
    ours, theirs = astfx.symbolic_trace(model), fx.symbolic_trace(model)
    assert str(without_guards(listing(ours))).replace("iadd", "add") == str(listing(theirs))
    assert operations(ours).count("iadd") == 8


@pytest.mark.parametrize("model", [Plain, Gated])
def test_state_dict_keeps_its_keys_and_tensors(model):
    model = model()
    ours, theirs = astfx.symbolic_trace(model).state_dict(keep_vars=True), model.state_dict(keep_vars=True)
    assert list(ours) == list(theirs)
    assert all(ours[key] is theirs[key] for key in theirs)


def test_loaded_weights_and_replaced_layers_reach_a_region():
    graph, other = astfx.symbolic_trace(Gated()), Gated()
    graph.load_state_dict(other.state_dict())
    assert torch.equal(graph(POSITIVE), other(POSITIVE))
    graph.second.linear = other.second.linear = nn.Tanh()
    assert torch.equal(graph(POSITIVE), other(POSITIVE))


def test_nodes_in_a_region_know_their_module_and_line():
    first, second = [node for node in nodes(agree(Gated)) if node.target is torch.relu]
    assert list(first.meta["nn_module_stack"].values()) == [("first", Block)]
    assert list(second.meta["nn_module_stack"].values()) == [("second", Block)]
    lines = second.meta["stack_trace"].splitlines()
    assert [line.strip() for line in lines[1::2]] == [
        "hidden = self.second(hidden)",
        "return torch.relu(self.linear(x) * self.scale + self.shift + self.unsaved)",
    ]
    assert lines[2] == f'  File "{__file__}", line {inspect.getsourcelines(Block.forward)[1] + 1}, in forward'


def test_stack_traces_name_only_the_models_frames():
    def model(x):
        try:
            y = [1, 2][int(x.sum())]
        except IndexError:
            y = 3
        if x.sum() > 1:
            y = y + 1
        return x * y

    traces = "".join(node.stack_trace or "" for node in nodes(agree(model)))
    assert {line.split('"')[1] for line in traces.splitlines()[::2]} == {__file__}


def test_a_region_names_its_line_and_the_variables_of_the_model():
    graph = agree(Gated)
    (region,) = graph.graph.find_nodes(op="call_module", target="if_0")
    assert region.meta["stack_trace"].splitlines()[-1].strip() == "if x.sum() > 0:"
    assert "hidden" in [node.name for node in graph.if_0.then.graph.find_nodes(op="placeholder")]


def test_the_graph_prints(capsys):
    graph = agree(Gated)
    graph.graph.print_tabular()
    assert "first.linear" in capsys.readouterr().out
    assert "self.if_0(" in graph.code
    assert graph.print_readable(print_output=False).count("= torch.relu(") == 2


def test_the_signature_is_the_models():
    def model(x: Tensor, n: int = 2, *rest, flag=False, **others) -> Tensor:
        return x * n

    ours, theirs = inspect.signature(astfx.symbolic_trace(model).forward), inspect.signature(model)
    described = lambda found: [(each.name, each.kind, each.default) for each in found.parameters.values()]
    assert described(ours) == described(theirs)


@pytest.mark.parametrize("example", [True, False])
@pytest.mark.parametrize("function", [by_astfx_decorator, by_astfx_name, by_fx_decorator, by_fx_name])
def test_a_wrapped_function_is_one_call(function, example):
    def model(x):
        return function(x), getattr(wrapped_elsewhere, function.__name__)(x), function(torch.ones(1))

    assert operations(agree(model, example=example)).count(function.__name__) == 3


def test_wrap_works_on_methods_and_local_functions():
    class Model(nn.Module):
        @astfx.wrap
        def method(self, x):
            return x.sin() if x.sum() > 0 else x

        def forward(self, x):
            @astfx.wrap
            def local(y):
                return y + x if y.sum() > 0 else y

            return local(self.method(x))

    graph = agree(Model)
    assert not {"sum", "sin", "add"} & set(operations(graph))


def test_static_configuration_leaves_no_nodes():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.config, self.norm = types.SimpleNamespace(kind="relu", layers=[1, 2], scale=None), None

        def forward(self, x, **kwargs):
            assert self.config.kind in ("relu", "gelu"), f"unknown {self.config.kind}"
            if self.norm is not None or getattr(self.config, "norm", False) or kwargs.get("norm"):
                x = self.norm(x)
            scale = self.config.scale or math.sqrt(max(self.config.layers) * len(self.config.layers))
            return getattr(torch, self.config.kind)(x) * scale

    assert [name for name in operations(agree(Model)) if "guard" not in name] == ["relu", "mul"]


def test_unused_size_arithmetic_is_pruned():
    def model(x):
        batch, width = x.shape
        half, area = width // 2, batch * width + x.numel()
        return x.relu()

    assert [name for name in operations(agree(model)) if "guard" not in name] == ["relu"]


def test_a_size_check_that_only_raises_is_flat():
    def model(x):
        if x.size(0) > 4 or x.size(1) != 4:
            raise ValueError(f"cannot take {x.size(0)} rows")
        if not (0 < x.size(0) < 3 and x.size(1) % 2 == 0):
            raise IndexError("odd")
        return x.relu()

    assert regions(agree(model, POSITIVE, MIXED, ramp(2, 3), ramp(3, 4))) == []


def test_facts_fold_tests_of_rank_type_and_none_after_any_operation():
    def model(x, mask=None):
        for y in (x.nonzero(), x[x > 0][None], x.unique()[:, None], x if x.sum() > 0 else -x, x[: int(x[0, 0])]):
            if y.dim() != 2 or not isinstance(y, Tensor) or y is None or mask is not None:
                x = x.exp()
        return x

    graph = agree(model)
    assert regions(graph) == ["If"]
    assert "exp" not in operations(graph)


def test_a_region_gives_only_what_is_used():
    def model(x):
        if x.sum() > 0:
            same, unused, y = 1, 2, x + 1
        else:
            same, unused, y = 1, 3, x - 1
        return y * same

    graph = agree(model)
    assert len(graph.if_0.then.graph.output_node().args[0]) == 1
    assert graph.graph.find_nodes(op="call_function", target=operator.mul)[0].args[1] == 1


def test_a_model_on_the_meta_device_traces():
    with torch.device("meta"):
        graph = astfx.symbolic_trace(Gated(), example_args=(torch.ones(2, 4),))
    real = Gated()
    graph.load_state_dict(real.state_dict(), assign=True)
    graph.first.unsaved, graph.second.unsaved = real.first.unsaved, real.second.unsaved
    assert torch.equal(graph(MIXED), real(MIXED))
