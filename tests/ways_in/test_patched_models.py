"""The decorator stays right when a model is patched, hooked or copied after its first call."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules import module as registry
from torch.testing import assert_close

import astfx
from tests.capture.comparing import POSITIVE, build


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh()


class Zeroed(Block):
    def forward(self, x):
        return x * 0


class Marker:
    pass


class OtherMarker:
    pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.flatten, self.pool = Block(), nn.Flatten(0), nn.MaxPool1d(1)
        self.unused, self.marker, self.dropout = nn.ReLU(), Marker(), nn.Dropout(0.0)

    def forward(self, x):
        pooled = self.pool(self.dropout(self.block(x)))
        y = self.flatten(pooled[0] + 5 if isinstance(pooled, tuple) else pooled)
        return y * y.dim() + isinstance(self.unused, nn.ReLU) + isinstance(self.marker, Marker)


class OtherNet(Net):
    def forward(self, x):
        return -self.block(x)


CHANGES = {
    "class of a block": lambda model: setattr(model.block, "__class__", Zeroed),
    "class of the root": lambda model: setattr(model, "__class__", OtherNet),
    "class of a leaf": lambda model: setattr(model.flatten, "__class__", nn.Identity),
    "class of a module that is only tested": lambda model: setattr(model.unused, "__class__", nn.Tanh),
    "class of an object": lambda model: setattr(model.marker, "__class__", OtherMarker),
    "setting behind a rank": lambda model: setattr(model.flatten, "start_dim", 1),
    "setting behind a type": lambda model: setattr(model.pool, "return_indices", True),
    "forward of a leaf": lambda model: setattr(model.flatten, "forward", lambda x: x),
    "hook on a leaf": lambda model: model.flatten.register_forward_hook(lambda _, args, result: args[0]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed(change):
    model, eager = astfx.trace(build(Net)), build(Net)
    before = model(POSITIVE)
    change(model)
    change(eager)
    assert not torch.equal(eager(POSITIVE), before)
    assert_close(model(POSITIVE), eager(POSITIVE))


def test_a_table_of_hooks_that_is_replaced():
    model, eager = astfx.trace(build(Net)), build(Net)
    CHANGES["hook on a leaf"](model)
    model(POSITIVE)
    graph, model.flatten._forward_hooks = astfx.graph_of(model), {}
    assert_close(model(POSITIVE), eager(POSITIVE))
    assert astfx.graph_of(model) is not graph


def test_an_override_that_is_added_to_a_class():
    class Inheriting(Block):
        pass

    model = astfx.trace(nn.Sequential(Inheriting()))
    model(POSITIVE)
    Inheriting.forward = Zeroed.forward
    assert_close(model(POSITIVE), POSITIVE * 0)


def test_a_schedule_of_a_float_keeps_the_graph():
    model = astfx.trace(build(Net))
    model(POSITIVE)
    graph, model.dropout.p = astfx.graph_of(model), 1.0
    assert_close(model(POSITIVE), torch.full((8,), 2.0))
    assert astfx.graph_of(model) is graph


def test_a_later_forward_hook_for_all_modules():
    model, seen = astfx.trace(nn.Sequential(Block())), []
    model(POSITIVE)
    graph = astfx.graph_of(model)
    with registry.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
        model(POSITIVE)
    assert seen == ["Linear", "Block", "Sequential"]
    model(POSITIVE)
    assert astfx.graph_of(model) is graph


def test_a_later_backward_hook_for_all_modules():
    model, seen, x = astfx.trace(nn.Sequential(Block())), [], POSITIVE.clone().requires_grad_()
    model(x)
    with registry.register_module_full_backward_pre_hook(lambda module, _: seen.append(type(module).__name__)):
        model(x).sum().backward()
    assert seen == ["Sequential", "Block", "Linear"]


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("duplicate", [copy.copy, lambda model: model._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_on_its_own_layers(duplicate, hooked):
    model = astfx.trace(Block())
    if hooked:
        model.register_forward_hook(lambda *_: None)
    expected, twin = model(POSITIVE), duplicate(model)
    twin._modules = {"linear": nn.Linear(4, 4)}
    assert_close(astfx.symbolic_trace(nn.Sequential(twin))(POSITIVE), twin.linear(POSITIVE).tanh())
    assert_close(twin(POSITIVE), twin.linear(POSITIVE).tanh())
    assert_close(model(POSITIVE), expected)
