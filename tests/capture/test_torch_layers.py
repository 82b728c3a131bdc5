"""TorchScript submodules, and torch's attention layers where they are entered."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import astfx
from tests.capture.comparing import BATCHES, POSITIVE, ramp, regions

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*nested tensors:UserWarning")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(4, 4), 0

    def forward(self, x):
        self.calls += 1
        return self.linear(x) * self.calls

    @torch.jit.export
    def halve(self, x):
        self.calls += 10
        return self.linear(x) / 2


class Around(nn.Module):
    def __init__(self, inner, use):
        super().__init__()
        self.inner, self.use = inner, use

    def forward(self, x):
        return self.use(self.inner, x)


def scripted():
    return torch.jit.script(Counting())


def jit_traced():
    return torch.jit.trace(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), POSITIVE)


def resets(inner, x):
    inner.calls = len(x)
    return inner(x)


USES = {
    "scripted": (scripted, lambda inner, x: inner(x)),
    "jit-traced": (jit_traced, lambda inner, x: inner(x)),
    "in a branch": (scripted, lambda inner, x: inner(x) if x.sum() > 0 else x),
    "its forward": (scripted, lambda inner, x: inner.forward(x)),
    "an exported method": (scripted, lambda inner, x: inner.halve(x) + inner(x)),
    "its child": (scripted, lambda inner, x: inner.linear(x) * inner.linear.bias),
    "an attribute that it assigns": (scripted, lambda inner, x: inner.calls + inner(x) + inner.calls),
    "an attribute that the model assigns": (scripted, resets),
    "its mode": (jit_traced, lambda inner, x: inner(x) * inner.training),
}


@pytest.mark.parametrize(("make", "use"), USES.values(), ids=USES)
def test_a_torchscript_submodule_stays_one_call(make, use):
    def made():
        torch.manual_seed(0)
        return Around(make(), use)

    with pytest.warns(astfx.TraceWarning, match="TorchScript"):
        graph = astfx.symbolic_trace(made(), example_args=(POSITIVE,))
    eager = made()
    for x in BATCHES:
        assert_close(graph(x), eager(x))
    assert_close(graph.state_dict(), eager.state_dict())
    assert_close(graph.double().eval()(POSITIVE.double()), eager.double().eval()(POSITIVE.double()))


@pytest.mark.parametrize("make", [scripted, jit_traced])
def test_the_example_runs_on_a_copy_of_a_torchscript_submodule(make):
    model = Around(make(), lambda inner, x: x * 2 if inner(x).abs().sum() > 0 else x)
    with pytest.warns(astfx.TraceWarning, match="TorchScript"):
        graph = astfx.symbolic_trace(model, example_args=(POSITIVE,), control_flow="specialize")
    assert getattr(model.inner, "calls", 0) == 0 and not regions(graph)
    assert_close(graph(POSITIVE), POSITIVE * 2)


class OwnLayer(nn.TransformerEncoderLayer):
    def forward(self, src, **masks):
        return super().forward(src, **masks) * 2


X = torch.cos(ramp(2, 3, 4, step=1.0))
PADDED, GAPS, EMPTY_ROW = (torch.tensor([[0, 0, 1], row]).bool() for row in ([0, 1, 1], [0, 1, 0], [1, 1, 1]))


def layer(cls=nn.TransformerEncoderLayer):
    return cls(4, 2, 8, batch_first=True)


ATTENTION = {
    "encoder": (lambda: nn.TransformerEncoder(layer(), 2, nn.LayerNorm(4)), 1, "src_key_padding_mask"),
    "encoder of own layers": (lambda: nn.TransformerEncoder(layer(OwnLayer), 2), 1, "src_key_padding_mask"),
    "layer": (layer, 1, "src_key_padding_mask"),
    "attention": (lambda: nn.MultiheadAttention(4, 2, batch_first=True), 3, "key_padding_mask"),
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(("make", "inputs", "keyword"), ATTENTION.values(), ids=ATTENTION)
def test_masked_attention_takes_the_models_path(make, inputs, keyword, gradients):
    model, args = make().eval(), (X,) * inputs
    with torch.set_grad_enabled(gradients):
        graph = astfx.symbolic_trace(model, example_args=args, example_kwargs={keyword: PADDED}, strict=True)
        for mask in (PADDED, GAPS, EMPTY_ROW):
            assert_close(graph(*args, **{keyword: mask}), model(*args, **{keyword: mask}), equal_nan=True)
    with torch.set_grad_enabled(not gradients), pytest.raises(astfx.GuardError, match="is_grad_enabled"):
        graph(*args, **{keyword: PADDED})


def test_attention_without_a_mask_stays_flat_and_holds_in_both_grad_modes():
    model = layer().eval()
    with torch.no_grad():
        graph = astfx.symbolic_trace(model, example_args=(X,))
    assert not regions(graph)
    assert_close(graph(X), model(X))


def test_a_masked_layer_is_exported_on_its_plain_path():
    model, masks = layer().eval(), {"src_key_padding_mask": PADDED}
    with torch.no_grad():
        exported = torch.export.export(
            astfx.symbolic_trace(model, example_args=(X,), example_kwargs=masks), (X,), masks
        )
        assert_close(exported.module()(X, **masks), model(X, **masks))
    assert "_transformer_encoder_layer_fwd" not in exported.graph_module.code
