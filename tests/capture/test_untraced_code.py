"""Leaves, hooks and wrapped functions that share state with the code that is traced."""

import contextlib
import types

import torch
from torch import fx, nn

import astfx
from tests.capture.comparing import (
    POSITIVE,
    Cases,
    agree,
    build,
)
from tests.capture.samples import Base

case = Cases()


class KeepsWhatAHookSees(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(4, 4)
        self.feats = []
        self.lin.register_forward_hook(self.keep)

    def keep(self, module, args, out):
        self.feats.append(out)

    def forward(self, x):
        self.feats.clear()
        y = self.lin(x)
        return y.sum() + sum(f.sum() for f in self.feats)


def test_leaf_hook_under_the_decorator():
    m = astfx.trace(build(KeepsWhatAHookSees))
    for _ in range(2):
        assert torch.allclose(m(POSITIVE), build(KeepsWhatAHookSees)(POSITIVE))


def test_leaf_hook_under_a_bare_tracer():
    m = build(KeepsWhatAHookSees)
    g = fx.GraphModule(m, astfx.Tracer().trace(m))
    assert torch.allclose(g(POSITIVE), build(KeepsWhatAHookSees)(POSITIVE))


@case
class HookInsideALeaf(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.TransformerEncoderLayer(4, 1, 8, 0.0)
        self.feats = []
        self.enc.linear1.register_forward_hook(self.keep)

    def keep(self, module, args, out):
        self.feats.append(out)

    def forward(self, x):
        self.feats.clear()
        y = self.enc(x)
        return y.sum() + sum(f.sum() for f in self.feats)


@case
class HookUnderNoGrad(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(4, 4)
        self.peak = 1.0
        self.lin.register_forward_hook(self.keep)

    @torch.no_grad()
    def keep(self, module, args, out):
        self.peak = out.abs().max()

    def forward(self, x):
        return self.lin(x) / self.peak


class OwnCallUnderNoGrad(nn.Module):
    @torch.no_grad()
    def __call__(self, x):
        return super().__call__(x * 2)

    def forward(self, x):
        return x + 1


@case
class CallUnderNoGrad(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = OwnCallUnderNoGrad()

    def forward(self, x):
        return self.p(x)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0

    @torch.no_grad()
    def update(self):
        self.n += 1

    def forward(self, x):
        self.update()
        return x


@case.on(leaf_modules=[Codebook])
class LeafHelperUnderNoGrad(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = Codebook()

    def forward(self, x):
        return self.q(x) * self.q.n


EXACT = False


@contextlib.contextmanager
def exact():
    global EXACT
    old, EXACT = (EXACT, True)
    yield
    EXACT = old


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone() if EXACT else x.round()

    @staticmethod
    def backward(ctx, g):
        return g


@case
def temporary_global_around_a_function(x):
    with exact():
        return Round.apply(x)


class NotesTheScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, m):
        m.scale = x.abs().max()
        return x / m.scale

    @staticmethod
    def backward(ctx, g):
        return (g, None)


@case
class FunctionThatAssignsOnAModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, x):
        return NotesTheScale.apply(x, self) * self.scale


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.aux = 0

    def forward(self, x):
        self.aux = x.mean()
        return x


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = Gate()

    def forward(self, x):
        return self.gate(x) * 2


@case.on(leaf_modules=[Mixture])
class ChildOfALeafAssigns(nn.Module):
    def __init__(self):
        super().__init__()
        self.moe = Mixture()

    def forward(self, x):
        return self.moe(x) + self.moe.gate.aux


LOSSES = []


@astfx.wrap
def note(x):
    LOSSES.append(x.sum())
    return x


@case
def wrapped_function_fills_a_global(x):
    LOSSES.clear()
    y = note(x)
    return y + sum(LOSSES)


STEPS = 0


@astfx.wrap
def count_step():
    global STEPS
    STEPS += 1


def test_a_global_that_both_sides_assign(monkeypatch):
    def model(x):
        global STEPS
        STEPS *= 2
        count_step()
        return x * STEPS

    monkeypatch.setitem(globals(), "STEPS", 1)
    graph = astfx.symbolic_trace(model)
    assert [graph(1) for _ in range(3)] == [3, 7, 15]


class KeepsLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = 0.0

    def forward(self, x):
        self.loss = x.sum()
        return x * 2


class KeepsLossThroughSuper(KeepsLoss):
    def forward(self, x):
        return super().forward(x) + 1


class KeepsLossInOwnCall(KeepsLoss):
    def __call__(self, x):
        self.loss = x.mean()
        return x

    def forward(self, x):
        return x


class KeepsLossInStaticMethod(KeepsLoss):
    @staticmethod
    def note(module, x):
        module.loss = x.sum()

    def forward(self, x):
        self.note(self, x)
        return x


class CreatesLoss(nn.Module):
    def forward(self, x):
        self.loss = x.sum()
        return x * 2


class AddsLossOfLeaf(nn.Module):
    def __init__(self):
        super().__init__()
        self.leaf = self.leaf_class()

    def forward(self, x):
        return self.leaf(x) + getattr(self.leaf, "loss", 0)


@case.on(leaf_modules=[KeepsLoss])
class LeafAssignsInItsBaseClass(AddsLossOfLeaf):
    leaf_class = KeepsLossThroughSuper


@case.on(leaf_modules=[KeepsLoss])
class LeafAssignsInItsOwnCall(AddsLossOfLeaf):
    leaf_class = KeepsLossInOwnCall


@case.on(leaf_modules=[KeepsLoss])
class LeafAssignsInAStaticMethod(AddsLossOfLeaf):
    leaf_class = KeepsLossInStaticMethod


@case.on(leaf_modules=[CreatesLoss])
class LeafCreatesAnAttribute(AddsLossOfLeaf):
    leaf_class = CreatesLoss


@astfx.wrap
def _append(items, value):
    items.append(value)


@astfx.wrap
def _bump(owner):
    owner.n += 1


@astfx.wrap
def _bump_by_helper(owner):
    _bump(owner)


@astfx.wrap
def _reverse(owner):
    owner.order.reverse()


@case
class WrappedFunctionReordersTheModulesList(Base):
    def __init__(self):
        super().__init__()
        self.order = [1, 2]

    def forward(self, x):
        _reverse(self)
        return x * self.order[0]


@case
class WrappedFunctionChangesAList(Base):
    def forward(self, x):
        _append(self.log, 1)
        return x * len(self.log)


@case
class WrappedFunctionChangesTheModule(Base):
    def forward(self, x):
        _bump(self)
        return x * self.n


@case
class WrappedFunctionChangesTheModuleThroughAHelper(Base):
    def forward(self, x):
        _bump_by_helper(self)
        return x * self.n


@case
class WrappedFunctionChangesAnObject(Base):
    def __init__(self):
        super().__init__()
        self._meter = types.SimpleNamespace(n=0)

    def forward(self, x):
        _bump(self._meter)
        return x * self._meter.n


class Collecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.last = [], None

    def forward(self, x):
        self.seen.append(len(x))
        self.last = x * 2
        return x


@case.on(leaf_modules=[Collecting])
class ReadsWhatALeafWrote(nn.Module):
    def __init__(self):
        super().__init__()
        self.leaf = Collecting()

    def forward(self, x):
        return self.leaf(x) + self.leaf.last


@case.on(leaf_modules=[Collecting])
class ReadsWhatALeafAppended(ReadsWhatALeafWrote):
    def forward(self, x):
        return self.leaf(x) * len(self.leaf.seen)


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
