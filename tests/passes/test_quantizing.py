"""torch's FX quantization, through `apply_pass` and under `fallback()`."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.testing import assert_close

import astfx
from astfx.analysis.effects.rules import is_observer
from benchmarks.recipes import build

quantize_fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def static():
    return quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)


def dynamic():
    return quantization.QConfigMapping().set_object_type(nn.Linear, quantization.default_dynamic_qconfig)


def with_training():
    mapping = quantization.get_default_qat_qconfig_mapping(torch.backends.quantized.engine)
    return mapping.set_object_type(nn.Embedding, None)


def prepared_from(graph, mapping):
    prepare = quantize_fx.prepare_qat_fx if graph.training else quantize_fx.prepare_fx
    return astfx.apply_pass(graph, lambda part: prepare(part, mapping, ()))


def through_apply_pass(model, inputs):
    prepared = prepared_from(astfx.symbolic_trace(model, example_args=inputs[:1]), static())
    for x in inputs:
        prepared(x)
    return prepared, astfx.apply_pass(prepared, quantize_fx.convert_fx)


def under_fallback(model, inputs):
    with astfx.fallback():
        prepared = quantize_fx.prepare_fx(copy.deepcopy(model), static(), inputs[:1])
    for x in inputs:
        prepared(x)
    return prepared, quantize_fx.convert_fx(copy.deepcopy(prepared))


def weighted(module, quantized):
    kinds = torch.ao.nn.quantized if quantized else nn
    return [name for name, layer in module.named_modules() if isinstance(layer, (kinds.Linear, kinds.Conv2d))]


def error(got, wanted):
    return float(((got - wanted).norm() / wanted.norm()).detach())


class Writing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.first(x)
        before = self.last(y)
        y.view(len(x), 2, 2).transpose(1, 2)[:, 0].add_(3)
        y.clamp_(min=0)
        return torch.cat([before, self.last(y), y])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        rows = torch.cat([torch.arange(len(x)), torch.arange(len(x))]).view(-1) * 1 + 0
        sizes = [x.size(0) * 2] + [-1]
        return self.fc(x)[rows].reshape(sizes) * (x.size(1) + x.size(0))


@pytest.mark.parametrize("route", [through_apply_pass, under_fallback])
@pytest.mark.parametrize("cls", [Writing, Counting])
def test_writes_and_integers_come_through(cls, route):
    model, inputs = cls().eval(), tuple(torch.randn(n, 4) for n in (300, 5))
    prepared, quantized = route(model, inputs)
    assert weighted(quantized, True) == weighted(model, False)
    observed = []
    for observer in filter(is_observer, prepared.modules()):
        observer.register_forward_pre_hook(lambda _, given: observed.append(given[0].dtype))
    for x in inputs:
        assert error(quantized(x), model(x)) < 0.05
        assert_close(prepared(x), model(x))
    assert set(observed) == {torch.float32}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.bright, self.dark, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        if x.mean() > 0:
            return self.head(x), self.bright(x)
        return self.head(x), self.dark(x).relu()


def test_an_arm_that_calibration_missed_stays_in_floating_point():
    model, x = Gated().eval(), torch.rand(20, 4)
    with pytest.warns(astfx.TraceWarning, match=r"calibration never reached .*test_quantizing.py:\d+: .*self.dark"):
        prepared, quantized = through_apply_pass(model, (x,))
    assert_close(quantized(-x), model(-x))
    assert "bright" in weighted(quantized, True) and 0 < error(quantized(x)[1], model(x)[1]) < 0.05

    prepared(-x)  # converting has left the prepared graph as it was
    with warnings.catch_warnings():
        warnings.simplefilter("error", astfx.TraceWarning)
        quantized = astfx.apply_pass(prepared, quantize_fx.convert_fx)
    assert not weighted(quantized, False) and error(quantized(-x)[1], model(-x)[1]) < 0.05


def test_another_pass_leaves_uncalibrated_observers_in_place():
    prepared = prepared_from(astfx.symbolic_trace(Gated().eval()), static())
    copied = astfx.apply_pass(prepared, copy.deepcopy)
    assert sum(map(is_observer, copied.modules())) == sum(map(is_observer, prepared.modules())) > 0


def test_layers_that_the_tool_skips_are_named():
    with pytest.warns(astfx.TraceWarning, match=r"(?s)inside a branch.*bright: .*test_quantizing.py.*dark: "):
        under_fallback(Gated().eval(), (torch.rand(20, 4),))
    assert quantize_fx.prepare.__module__.startswith("torch.")


@pytest.mark.parametrize(("cls", "message"), [(Gated, "does not look inside `if_0`"), (Writing, "loses the write")])
def test_quantizing_a_graph_without_apply_pass_warns(cls, message):
    with pytest.warns(astfx.TraceWarning, match=message):
        quantize_fx.prepare_fx(astfx.symbolic_trace(cls().eval()), static(), ())


def test_training_one_arm_and_serving_another():
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))

        def forward(self, x, target=None):
            return self.net(x) if target is None else nn.functional.mse_loss(self.net(x), target)

    model, x, target = Learner(), torch.randn(32, 4), torch.full((32, 2), 3.0)
    prepared = prepared_from(astfx.symbolic_trace(model), with_training())
    untrained = error(model(x), target)
    optimizer = torch.optim.SGD(prepared.parameters(), 0.05)
    for _ in range(10):
        optimizer.zero_grad()
        prepared(x, target).backward()
        optimizer.step()
    with pytest.warns(astfx.TraceWarning, match="calibration never reached"):
        quantized = astfx.apply_pass(prepared.eval(), quantize_fx.convert_fx)
    assert_close(quantized(x), model(x))  # as under torch.fx, training has changed the model's own weights
    assert error(model(x), target) < untrained


@pytest.mark.parametrize(
    ("entry", "mapping"),
    [
        ("transformers/bert", dynamic),
        ("transformers/llama", with_training),
        ("transformers/mixtral", static),
        ("torchvision/resnet18", static),
        ("torchvision/resnet18", with_training),
    ],
)
def test_library_models(entry, mapping):
    pytest.importorskip(entry.partition("/")[0])
    model, calls = build(entry)
    graph = astfx.symbolic_trace(model, example_args=calls[0].args, example_kwargs=calls[0].kwargs, training="both")
    prepared = prepared_from(copy.deepcopy(graph).train(mapping is with_training), mapping())
    for call in calls:
        call.on(prepared)
    quantized = astfx.apply_pass(prepared.eval(), quantize_fx.convert_fx)
    assert weighted(quantized, True) and not weighted(quantized, False)
    for call in calls:
        assert error(call.on(quantized)[0], call.on(model)[0]) < 0.2


class Scaling(Counting):
    def forward(self, x):
        return self.fc(x * x.size(1))


class Padding(Counting):
    def forward(self, x):
        return self.fc(torch.cat([self.fc(x), torch.zeros(2, 4)]))


class Tied(Counting):
    def forward(self, x):
        return nn.functional.linear(self.fc(x.to(self.fc.weight.dtype)), self.fc.weight) + self.fc.bias


@pytest.mark.parametrize("cls", [Scaling, Padding, Tied])
def test_a_layer_is_quantized_whatever_stands_around_it(cls):
    model, inputs = cls().eval(), tuple(torch.randn(n, 4) for n in (300, 5))
    _, quantized = through_apply_pass(model, inputs)
    assert weighted(quantized, True) == ["fc"] and not weighted(quantized, False)
    assert error(quantized(inputs[1]), model(inputs[1])) < 0.05


def test_a_fused_layer_at_the_input_is_quantized_after_training():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(300, 4)
    prepared = prepared_from(astfx.symbolic_trace(model, example_args=(x,), training="both"), with_training())
    prepared(x)
    quantized = astfx.apply_pass(prepared.eval(), quantize_fx.convert_fx)
    assert weighted(quantized, True) == ["0"] and error(quantized(x), model(x)) < 0.05


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.cell = nn.LSTM(4, 4), nn.LSTMCell(4, 4)

    def forward(self, x):
        encoded, (hidden, memory) = self.encoder(x)
        state, steps = (hidden[0], memory[0]), []
        for step in range(len(x)):
            state = self.cell(x[step] + encoded[step], state)
            steps.append(state[0])
        return torch.stack(steps)


def test_a_recurrent_decoder_is_quantized_dynamically():
    model, x = Recurrent().eval(), torch.randn(5, 2, 4)
    mapping = quantization.QConfigMapping().set_global(quantization.per_channel_dynamic_qconfig)
    prepared = prepared_from(astfx.symbolic_trace(model, example_args=(x[:3],)), mapping)
    quantized = astfx.apply_pass(prepared, quantize_fx.convert_fx)
    assert type(quantized.encoder) is torch.ao.nn.quantized.dynamic.LSTM
    assert type(quantized.cell) is torch.ao.nn.quantized.dynamic.LSTMCell
    assert error(quantized(x), model(x)) < 0.05


class Masking(Counting):
    def forward(self, x):
        return (self.fc(x) + torch.full_like(x, -torch.inf).triu(1)).softmax(-1)


def test_scores_with_a_mask_of_infinities_are_not_observed():
    model, x = Masking(), torch.randn(4, 4)
    prepared = prepared_from(astfx.symbolic_trace(model, example_args=(x,), training="both"), with_training())
    prepared(x)
    assert error(astfx.apply_pass(prepared.eval(), quantize_fx.convert_fx)(x), model(x)) < 0.05
