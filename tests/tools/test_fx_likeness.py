"""To another tool, a graph from astfx looks like one from torch.fx."""

import copy
import pickle
import warnings
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

import astfx
from astfx.errors import TraceWarning
from astfx.ir.containers import original_class
from astfx.ir.regions import all_graphs

UP, DOWN = torch.ones(2, 4), -torch.ones(3, 4)
PATTERNS = {
    "relu": lambda x: F.relu(x),
    "relu by keyword": lambda x: F.relu(input=x),
    "silu": lambda x: F.silu(x),
    "softmax": lambda x: F.softmax(x, -1),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "dropout": lambda x: F.dropout(x, 0.5, False),
    "max_pool1d": lambda x: F.max_pool1d(x, 2),
    "max_pool1d with indices": lambda x: F.max_pool1d(x, 2, return_indices=True)[0],
    "interpolate": lambda x: F.interpolate(x[None], scale_factor=2.0),
    "pad": lambda x: F.pad(x, (1, 1)),
    "split": lambda x: torch.split(x, 2, 1)[0],
    "norm": lambda x: torch.norm(x, dim=1),
    "einsum": lambda x: torch.einsum("ab->ba", x),
    "gelu": lambda x: F.gelu(x),
}


def calls(module):
    return [
        (node.target, str(node.args), str(node.kwargs)) for node in module.graph.nodes if node.op.startswith("call")
    ]


@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
def test_a_functional_call_is_recorded_as_by_torch_fx(pattern):
    traced = astfx.symbolic_trace(pattern)
    assert calls(traced) == calls(fx.symbolic_trace(pattern))
    assert_close(traced(UP), pattern(UP))
    assert len(fx.replace_pattern(traced, pattern, lambda x: x.tanh())) == 1


def test_readable_source_leaves_out_default_keywords():
    assert "F.softmax(x, dim=-1)" in astfx.to_source(astfx.symbolic_trace(PATTERNS["softmax"]))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.fc(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Residual(), Residual()])
        self.named = nn.Sequential(OrderedDict(first=Residual(), act=nn.ReLU()))
        self.heads = nn.ModuleDict({"only": Residual()})
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        for layer in self.layers:
            x = layer(x)
        return self.heads["only"](x * torch.tensor(2.0)) if x.sum() > 0 else self.named(x) * self.calls


@pytest.mark.parametrize("again", [lambda graph: graph, copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_blocks_are_indexed_as_in_the_model_and_know_their_class(again):
    traced = again(astfx.symbolic_trace(Net()))
    assert (len(traced.layers), len(traced.layers[1:]), len(traced.named), list(traced.heads)) == (2, 1, 2, ["only"])
    assert traced.layers[-1] is traced.get_submodule("layers.1") and traced.named[0] is traced.named.first
    blocks = (traced.heads["only"], traced.named, traced.layers[0].fc)
    assert list(map(original_class, blocks)) == [Residual, nn.Sequential, nn.Linear]


def test_a_tools_graph_is_indexed_too_and_a_layer_keeps_its_number():
    with astfx.fallback():
        traced = fx.symbolic_trace(Net())
    second = traced.get_submodule("layers.1")
    assert len(traced.layers) == 2 and original_class(second) is Residual
    traced.delete_submodule("layers.0")
    assert traced.layers[1] is second
    with pytest.raises(IndexError):
        traced.layers[0]


def test_a_class_that_cannot_be_loaded_leaves_its_name():
    class Local(Residual):
        pass

    traced = astfx.symbolic_trace(nn.Sequential(Local()))
    assert original_class(copy.deepcopy(traced).get_submodule("0")) is Local
    assert original_class(pickle.loads(pickle.dumps(traced)).get_submodule("0")) == f"{__name__}.Local"


@pytest.mark.filterwarnings("ignore:.*to_folder")
def test_a_folder_does_not_need_the_containers(tmp_path):
    astfx.symbolic_trace(nn.Sequential(nn.Sequential(Residual()))).to_folder(tmp_path / "net")
    assert b"astfx" not in (tmp_path / "net" / "state.pt").read_bytes()


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_a_hook_on_a_block_warns_that_it_will_not_run(kind):
    traced = astfx.symbolic_trace(Net())
    with pytest.warns(TraceWarning, match="never run: the Residual") as caught:
        getattr(traced.layers[0], f"register_{kind}")(print)
    assert caught[0].filename == __file__


class Versioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Residual()

    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        pass

    def forward(self, x):
        return self.block(x) * 2


@pytest.mark.parametrize("path", ["0", "0.block"])
@pytest.mark.parametrize("copied", [lambda graph: graph, copy.deepcopy, astfx.symbolic_trace])
def test_a_hook_on_a_block_that_the_graph_holds_as_itself_warns_at_the_next_call(path, copied):
    model = nn.Sequential(Versioned())
    model[0].register_forward_hook(lambda block, args, result: result + 1)
    traced, wanted = copied(astfx.symbolic_trace(model)), model(UP)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(traced(UP), wanted)
    traced.get_submodule(path).register_forward_hook(print)
    with pytest.warns(TraceWarning, match=f"hook on '{path}' will never run") as caught:
        assert torch.equal(traced(UP), wanted)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("of_graph", [lambda graph: graph, copy.deepcopy])
def test_a_module_is_built_from_the_model_and_the_graph(of_graph):
    model = Net()
    model.layers[0].fc.register_forward_hook(lambda layer, args, result: result * 3)
    eager, other, attributes = copy.deepcopy(model), copy.deepcopy(model), set(vars(model))
    rebuilt = fx.GraphModule(other, of_graph(astfx.symbolic_trace(model).graph))
    for x in (UP, DOWN, UP * 9, DOWN * 9):
        assert_close(rebuilt(x), eager(x))
    assert set(vars(other)) == attributes and (other.calls, model.calls) == (4, 0)
    assert rebuilt.get_parameter("layers.0.fc.weight") is other.layers[0].fc.weight


def test_a_module_of_torchs_class_around_the_graph_can_be_pickled():
    model = Net()
    for module in (
        fx.GraphModule(model, astfx.symbolic_trace(model).graph),
        fx.symbolic_trace(astfx.symbolic_trace(model)),
    ):
        assert_close(pickle.loads(pickle.dumps(module))(DOWN), copy.deepcopy(model)(DOWN))


def test_a_root_that_lacks_a_layer_is_still_an_error():
    with pytest.raises(AttributeError, match="fc"):
        fx.GraphModule(nn.Module(), astfx.symbolic_trace(Residual()).graph)


def scopes(module):
    found = (node.meta.get("nn_module_stack", {}) for node in module.graph.nodes if node.op.startswith("call"))
    return [list(stack.values()) for stack in found]


@pytest.mark.parametrize("trace", [fx.symbolic_trace, astfx.symbolic_trace])
def test_tracing_a_graph_again_keeps_its_scopes(trace):
    model = nn.Sequential(Residual(), nn.Sequential(Residual()))
    traced = astfx.symbolic_trace(model)
    assert scopes(trace(traced)) == scopes(fx.symbolic_trace(model))
    inside, wanted = scopes(trace(nn.Sequential(traced))), scopes(fx.symbolic_trace(nn.Sequential(model)))
    assert [stack[1:] for stack in inside] == [stack[1:] for stack in wanted]


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4, 4))

    def forward(self, x):
        return F.linear(x, self.weight)


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = Functional(), Functional(), Functional()

    def forward(self, x):
        return self.second(self.first(x)) if x.sum() > 0 else self.third(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_branch", [False, True])
def test_a_qconfig_by_block_name_reaches_a_function_in_the_block(has_branch):
    from torch.ao import quantization
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    model = (Choosing() if has_branch else nn.Sequential(OrderedDict(first=Functional(), second=Functional()))).eval()
    mapping = quantization.QConfigMapping().set_module_name("second", quantization.default_qconfig)
    run = astfx.apply_pass if has_branch else lambda graph, step: step(graph)
    prepared = run(astfx.symbolic_trace(model), lambda part: prepare_fx(part, mapping, ()))
    prepared(UP)
    quantized = run(prepared, convert_fx)
    nodes = [node for part in all_graphs(quantized) for node in part.graph.nodes]
    linears = [node.target for node in nodes if node.target in (F.linear, torch.ops.quantized.linear)]
    assert linears[:2] == [F.linear, torch.ops.quantized.linear] and linears[2:] == [F.linear] * has_branch
    assert_close(quantized(UP), model(UP), atol=0.2, rtol=0.05)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("with_tensor", [False, True])
def test_constant_folding_leaves_a_size_a_number(with_tensor):
    from torch.fx.experimental.const_fold import split_const_subgraphs

    class Windows(Functional):
        def forward(self, x):
            rows = x.view(-1, self.weight.shape[0] // 2)
            return rows + self.weight[0, :2] if with_tensor else rows

    model = Windows()
    folded = astfx.apply_pass(astfx.symbolic_trace(model), split_const_subgraphs)
    assert folded.graph.find_nodes(op="call_method", target="view")[0].args[1:] == (-1, 2)
    assert_close(folded(DOWN), model(DOWN))
