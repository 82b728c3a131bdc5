"""Modules that change their own modes, tensors and children, or are built in `forward`."""

import pickle

import pytest
import torch
from torch import nn

import astfx
from tests.capture.comparing import BATCHES, POSITIVE, Cases, agree, assert_same_calls, build

case = Cases()


def agree_after(model, change, before=lambda module: module):
    graph = astfx.symbolic_trace(before(build(model)), example_args=(POSITIVE,))
    assert_same_calls(change(graph), change(before(build(model))), BATCHES)


class FreezesItsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(4)

    def forward(self, x):
        self.bn.eval()
        return self.bn(x)


def test_eval_in_forward_traced_in_eval_mode():
    agree_after(FreezesItsNorm, lambda module: module.train(), before=lambda module: module.eval())


class MonteCarloDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.d = nn.Dropout(0.5)

    def forward(self, x):
        self.d.train()
        return self.d(x)


def test_train_in_forward_traced_in_train_mode():
    agree_after(MonteCarloDropout, lambda module: module.eval())


class KeepsItsNormInEvalMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(4)

    def train(self, mode=True):
        super().train(mode)
        self.bn.eval()
        return self

    def forward(self, x):
        return self.bn(x)


def test_what_a_models_own_train_pins_survives_saving():
    graph = pickle.loads(pickle.dumps(astfx.symbolic_trace(KeepsItsNormInEvalMode().eval())))
    assert graph.train().training and not graph.bn.training


def test_a_train_method_that_raises_is_reported():
    class Model(nn.Module):
        def train(self, mode=True):
            raise NotImplementedError("inference only")

        def forward(self, x):
            return x + 1

    with pytest.warns(astfx.TraceWarning, match="ignore the model's own, which raised NotImplementedError"):
        astfx.symbolic_trace(Model())


def test_overridden_train():
    agree_after(KeepsItsNormInEvalMode, lambda module: module.train(), before=lambda module: module.train())


@case
class FlagOnAParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4))

    def forward(self, x):
        if not hasattr(self.w, "ready"):
            self.w.data.mul_(2)
            self.w.ready = True
        return x * self.w


@case
class AttributeOnAParameter(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(4))

    def forward(self, x):
        if not hasattr(self.w, "org"):
            self.w.org = self.w.data.clone()
        self.w.data = self.w.org.sign()
        return x * self.w


@case
class RankOfABufferThatChanges(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(1.0))

    def forward(self, x):
        if self.scale.dim() == 0:
            self.scale.data = x.abs().amax(0)
        return x / self.scale


class NormBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.bn(x)


@case
def eval_of_a_module_built_in_forward(x):
    return NormBlock().eval()(x)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * self.w


@case
def double_of_a_module_built_in_forward(x):
    return Scale().double()(x)


class Blur(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("k", torch.ones(4))

    def forward(self, x):
        return x * self.k


@case.on(POSITIVE.half(), POSITIVE)
class BufferAfterToInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.b = Blur()

    def forward(self, x):
        n = self.b.k.shape[0]
        self.b.to(x.dtype)
        return self.b(x[:, :n])


@case
class WeightOfSpectralNormInARegion(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.spectral_norm(nn.Linear(4, 4))

    def forward(self, x):
        if x.sum() > 0:
            return self.layer(x) + self.layer.weight.sum()
        return x


class HookedRoot(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(4, 4)
        self.register_full_backward_hook(lambda m, gi, go: (gi[0] * 0,))

    def forward(self, x):
        return self.lin(x)


def test_backward_hooks_on_the_root_are_refused():
    with pytest.raises(astfx.TraceError, match="the root module has backward hooks"):
        astfx.symbolic_trace(HookedRoot())


@case
class BufferListedBeforeItIsAssigned(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("m", torch.zeros(4))

    def forward(self, x):
        old = dict(self.named_buffers())
        self.m = x.mean(0)
        return self.m - old["m"]


@case
def to_of_a_module_built_in_forward(x):
    return Blur().to(x.device)(x)


@case
def to_of_a_sequential_built_in_forward(x):
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU()).to(x.device)(x)


class HookThatRemovesItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(4, 4)
        self.h = self.lin.register_forward_pre_hook(self.init)

    def init(self, m, a):
        m.bias.data.sub_(a[0].mean())
        self.h.remove()

    def forward(self, x):
        return self.lin(x)


def test_a_hook_that_removes_itself_is_refused_until_it_has():
    model = HookThatRemovesItself()
    with pytest.raises(astfx.TraceError, match="removes a hook"):
        astfx.symbolic_trace(model)
    model(POSITIVE)
    agree(model)


class FrozenBody(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.BatchNorm1d(4)), nn.Linear(4, 4)
        self.train()

    def train(self, mode=True):
        super().train(mode)
        self.body.eval()
        return self

    def forward(self, x):
        return self.head(self.body(x))


def test_split_graph_keeps_frozen_norms_in_eval_mode():
    split = astfx.split_at_modules(astfx.symbolic_trace(build(FrozenBody)), ["head"])
    torch.testing.assert_close(split.train()(POSITIVE), build(FrozenBody)(POSITIVE))


class KeepsDropoutInItsOwnEval(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout()

    def eval(self):
        super().eval()
        self.dropout.train()
        return self

    def forward(self, x):
        return self.dropout(x)


def test_own_eval_method_comes_along():
    assert_same_calls(
        astfx.symbolic_trace(KeepsDropoutInItsOwnEval()).eval(), KeepsDropoutInItsOwnEval().eval(), [POSITIVE]
    )


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
