import copy
import pickle
import random
import threading

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import astfx

UP, DOWN = torch.ones(2, 3), -torch.ones(4, 3)
SEEN = []
TOTAL = torch.zeros(())


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        if x.sum() > 0:
            x = self.linear(x)
        return x.relu()


class Messy(Branch):
    """Leaves much behind before proxy tracing fails on it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))
        self.table = torch.ones(3)
        self.history = {"sums": []}

    def forward(self, x):
        self.steps += 1
        for parameter in self.parameters():
            parameter.data.mul_(0.5)
        self.last = x
        self.history["sums"].append(x.sum())
        return super().forward(x + torch.rand(3) * self.table)


class Traceable(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.linear, self.norm, self.drop = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()
        self.register_buffer("steps", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        return self.body(self, x)


def test_fx_runs_first():
    model = Traceable(lambda self, x: self.drop(self.norm(self.linear(x))) + torch.ones(3))
    before, attributes, generator = copy.deepcopy(model.state_dict()), set(vars(model)), torch.get_rng_state()
    traced = astfx.trace_with_fallback(model, example_args=(UP,))
    assert traced.meta["tracer"] == "fx" and "agrees" in traced.meta["tracer_reason"]
    assert set(vars(model)) == attributes and model.training and traced.training
    assert torch.equal(torch.get_rng_state(), generator) and model.linear.weight.grad is None
    assert_close(model.state_dict(), before)
    assert_close(traced.eval()(UP), model.eval()(UP))


def test_astfx_runs_when_fx_fails():
    model = Branch()
    traced = astfx.trace_with_fallback(model)
    assert traced.meta["tracer"] == "astfx" and "control flow" in traced.meta["tracer_reason"]
    for x in (UP, DOWN):
        assert_close(traced(x), model(x))


def test_a_failed_attempt_is_undone():
    model = Messy()
    before, attributes, generator = copy.deepcopy(model.state_dict()), set(vars(model)), torch.get_rng_state()
    assert astfx.trace_with_fallback(model).meta["tracer"] == "astfx"
    assert set(vars(model)) == attributes and model.history == {"sums": []}
    assert torch.equal(torch.get_rng_state(), generator)
    assert_close(model.state_dict(), before)


def counts(self, x):
    self.calls += 1
    return x * 2


def steps(self, x):
    self.steps.add_(1)
    return x * 2


def writes_argument(self, x):
    x += 1
    return x * 2


def no_gradient(self, x):
    with torch.no_grad():
        y = self.linear(x)
    return y + self.linear(x)


def writes_global(self, x):
    SEEN.append(1)
    return x * 2


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda self, x: x + torch.rand(3), "the result differs"),
        (lambda self, x: x + random.random(), "the result differs"),
        (lambda self, x: x * 2 if self.training else x, "after eval()"),
        (lambda self, x: x * 2 if isinstance(x, torch.Tensor) else x, "the result differs"),
        (counts, "self.calls differs"),
        (steps, "self.steps differs"),
        (writes_argument, "argument 0 differs"),
        (no_gradient, "the gradient of linear.weight differs"),
        (writes_global, "the global SEEN differs"),
    ],
)
def test_an_example_exposes_a_wrong_proxy_graph(body, reason):
    model, example = Traceable(body), torch.ones(2, 3)
    assert astfx.trace_with_fallback(model).meta["tracer"] == "fx"
    traced = astfx.trace_with_fallback(model, example_args=(example,))
    assert traced.meta["tracer"] == "astfx" and reason in traced.meta["tracer_reason"]
    assert (model.calls, model.steps.item(), SEEN) == (0, 0, []) and torch.equal(example, UP)


class Slotted:
    __slots__ = ("count",)


class Tallying(Traceable):
    made = 0

    def __init__(self, body):
        super().__init__(body)
        self.slotted = Slotted()
        self.slotted.count = 0


def writes_class(self, x):
    Tallying.made += 1
    return x * 2


def writes_slot(self, x):
    self.slotted.count += 1
    return x * 2


def writes_global_tensor(self, x):
    TOTAL.add_(1)
    return x * 2


@pytest.mark.parametrize(
    ("body", "read"),
    [
        (writes_class, lambda model: Tallying.made),
        (writes_slot, lambda model: model.slotted.count),
        (writes_global_tensor, lambda model: TOTAL.item()),
    ],
)
def test_a_write_outside_the_modules_is_undone_and_noticed(body, read):
    model = Tallying(body)
    traced = astfx.trace_with_fallback(model, example_args=(UP,))
    assert traced.meta["tracer"] == "astfx" and read(model) == 0
    traced(UP)
    assert read(model) == 1


def test_the_attempt_leaves_no_proxy_in_a_new_global():
    def keeps(x):
        global LAST
        LAST = x
        return x * 2

    astfx.trace_with_fallback(keeps)
    assert "LAST" not in globals()


def test_leaf_rules_reach_fx():
    traced = astfx.trace_with_fallback(nn.Sequential(Branch()), leaf_modules=(Branch,))
    assert traced.meta["tracer"] == "fx" and [node.target for node in traced.graph.nodes][1] == "0"


def test_the_attempt_prints_no_proxies(capsys):
    traced = astfx.trace_with_fallback(lambda x: print(x.size(0)), example_args=(UP,))
    assert "what is printed" in traced.meta["tracer_reason"] and capsys.readouterr().out == ""


def test_a_function():
    traced = astfx.trace_with_fallback(lambda x: x * 2 if x.sum() > 0 else -x, example_kwargs={"x": UP})
    assert traced.meta["tracer"] == "astfx"
    assert_close(traced(DOWN), -DOWN)


def test_the_block_restores_torch_and_the_model():
    model, stock = Branch(), fx.Tracer.trace
    attributes = set(vars(model))
    with pytest.raises(KeyError), astfx.fallback():
        with astfx.fallback():
            assert astfx.trace_with_fallback(model).meta["tracer"] == "astfx"
        traced = fx.symbolic_trace(model)
        raise KeyError
    assert fx.Tracer.trace is stock and set(vars(model)) == attributes
    for x in (UP, DOWN):
        assert_close(traced(x), model(x))
    with pytest.raises(fx.proxy.TraceError):
        fx.symbolic_trace(model)


def test_other_threads_do_not_fall_back():
    errors = []

    def trace():
        with pytest.raises(fx.proxy.TraceError) as caught:
            fx.symbolic_trace(Branch())
        errors.append(caught.value)

    with astfx.fallback():
        thread = threading.Thread(target=trace)
        thread.start()
        thread.join()
    assert len(errors) == 1


def test_a_tracer_keeps_its_leaf_rules_and_forgets_its_failed_attempt():
    class Own(fx.Tracer):
        def __init__(self):
            super().__init__()
            self.called = []

        def is_leaf_module(self, module, name):
            return name == "0" or super().is_leaf_module(module, name)

        def call_module(self, module, forward, args, kwargs):
            self.called.append(self.path_of_module(module))
            return super().call_module(module, forward, args, kwargs)

    model, tracer = nn.Sequential(Branch(), Branch()), Own()
    with astfx.fallback():
        traced = fx.GraphModule(model, tracer.trace(model))
    assert tracer.called == ["0", "1", "1.linear"]
    assert traced.graph.find_nodes(op="call_module", target="0")
    assert_close(traced(UP), model(UP))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.relu(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.optional, self.last = Block(), Block(), Block()

    def forward(self, x):
        y = self.first(x)
        if x.mean() > 0:
            y = self.optional(y)
        return self.last(y)


def images():
    torch.manual_seed(0)
    return torch.rand(2, 3, 4, 4), -torch.rand(3, 3, 4, 4)


def test_feature_extraction():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model = Net().eval()
    with astfx.fallback():
        extractor = extraction.create_feature_extractor(model, ["first", "last"])
    for x in images():
        assert_close(dict(extractor(x)), {"first": model.first(x), "last": model(x)})


@pytest.mark.filterwarnings("ignore")
def test_quantization_by_block_name():
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    inputs, model = images(), Net().eval()
    mapping = quantization.QConfigMapping().set_module_name("last", quantization.get_default_qconfig())
    with astfx.fallback():
        prepared = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, inputs[:1])
    for x in inputs:
        prepared(x)
    quantized = quantize_fx.convert_fx(prepared)
    assert "quantized" in type(quantized.last.conv).__module__
    assert "quantized" not in type(quantized.first.conv).__module__
    assert quantized.graph.find_nodes(op="call_function", target=torch.ops.quantized.add_relu)
    for x in inputs:
        assert_close(quantized(x), model(x), atol=0.1, rtol=0)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(3, 3, 3, 3) / 27)
        self.attention = nn.MultiheadAttention(4, 1)

    def forward(self, x):
        if self.weight.shape[-1] > 1:
            x = nn.functional.pad(x, [self.weight.shape[-1] // 2] * 4)
        y = nn.functional.conv2d(x, self.weight, None, (1, 1), (0, 0), (1, 1), 1).flatten(0, 1)
        return self.attention(y, y, y)[0] if x.mean() > 0 else y


@pytest.mark.filterwarnings("ignore")
def test_quantization_keeps_what_regions_and_sizes_need():
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    inputs, model = images(), Padded().eval()
    with astfx.fallback():
        prepared = quantize_fx.prepare_fx(copy.deepcopy(model), quantization.get_default_qconfig_mapping(), inputs[:1])
    for x in inputs:
        prepared(x)
    quantized = quantize_fx.convert_fx(prepared)
    assert quantized.graph.find_nodes(op="call_function", target=torch.ops.quantized.conv2d)
    for x in inputs:
        assert_close(quantized(x), model(x), atol=0.05, rtol=0)


def halve(module, x):
    return halve(module, x / 2) if x.max() > 1 else module.linear(x)


class Halving(Branch):
    """Its recursion stays opaque, so the graph names the whole module."""

    def forward(self, x):
        return halve(self, x)


def layout(model):
    return [(name, module) for name, module in model.named_modules()], list(model.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_quantizing_leaves_the_users_layers():
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    model = nn.Sequential(nn.Linear(3, 3), Halving()).eval()
    before, wanted = layout(model), model(UP)
    with astfx.fallback():
        prepared = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(), (UP,))
    prepared(UP)
    quantized = quantize_fx.convert_fx(prepared)
    assert layout(model) == before and torch.equal(model(UP), wanted)
    assert_close(quantized(UP), wanted, atol=0.1, rtol=0.1)


@pytest.mark.filterwarnings("ignore")
def test_quantizing_leaves_a_librarys_model_whole():
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    model, ids = (
        transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval(),
        torch.eye(7).long(),
    )
    before, wanted = layout(model), model(ids).last_hidden_state
    mapping = quantization.QConfigMapping().set_object_type(nn.Linear, quantization.default_qconfig)
    with astfx.fallback():
        prepared = quantize_fx.prepare_fx(model, mapping, (ids,))
    prepared(ids)
    quantized = quantize_fx.convert_fx(prepared)
    assert layout(model) == before and torch.equal(model(ids).last_hidden_state, wanted)
    assert_close(quantized(ids).last_hidden_state, wanted, atol=0.2, rtol=0.2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("of_graph", [lambda graph: graph, copy.deepcopy])
def test_a_tool_may_swap_any_layer_of_its_graph(of_graph):
    model, tracer = nn.Sequential(Branch(), Halving()), fx.Tracer()
    before = layout(model)
    with astfx.fallback():
        traced = fx.GraphModule(model, of_graph(tracer.trace(model)))
    traced.add_submodule("1.linear", nn.Identity())
    traced.delete_submodule("0.linear")
    assert layout(model) == before and isinstance(traced.get_submodule("1.linear"), nn.Identity)


def test_a_graph_from_the_block_can_be_pickled():
    class Noisy(Branch):
        def forward(self, x):
            return super().forward(x[: len(x)]) + torch.rand(3)

    model = Noisy()
    with astfx.fallback():
        traced = fx.symbolic_trace(model)
    for twin in (pickle.loads(pickle.dumps(traced)), copy.deepcopy(traced)):
        assert astfx.verify(twin, model, (UP,))
