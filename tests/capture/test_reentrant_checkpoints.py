"""Where a checkpoint makes the model's gradients other than its code suggests, tracing says so."""

import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import astfx
from astfx import collector


def with_a_side_loss(is_reentrant, is_used):
    def model(x):
        losses = []

        def block(y):
            losses.append((y * y).sum())
            return (y * 2, y.size(0)) if y.sum() > 0 else (y * 3, 1)

        y, count = checkpoint(block, x, use_reentrant=is_reentrant)
        return y.sum() * count + (losses[0] if is_used else 0)

    return model


EXAMPLE = (torch.ones(2, requires_grad=True),)


@pytest.mark.parametrize("example", [None, EXAMPLE])
def test_a_tensor_that_leaves_by_another_way_is_reported_at_its_line(example):
    with pytest.warns(astfx.TraceWarning, match=r"test_reentrant_checkpoints.py:21: a tensor leaves this checkpoint"):
        astfx.symbolic_trace(with_a_side_loss(True, True), example_args=example)


@pytest.mark.parametrize(("is_reentrant", "is_used", "gradient"), [(False, True, 6), (True, False, 4)])
def test_otherwise_the_gradient_is_the_models(is_reentrant, is_used, gradient):
    with warnings.catch_warnings():
        warnings.simplefilter("error", astfx.TraceWarning)
        graph = astfx.symbolic_trace(with_a_side_loss(is_reentrant, is_used), example_args=EXAMPLE)
    x = torch.ones(2, requires_grad=True)
    graph(x).backward()
    assert x.grad.tolist() == [gradient, gradient]


class Stack(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.layers, self.step = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2)), step

    def forward(self, x):
        return self.step(self.layers, x)


def over_the_loops_layer(layers, x):
    for layer in layers:
        x = checkpoint(lambda y: layer(y).tanh(), x, use_reentrant=False)
    return x


def through_a_helper(layers, x):
    def scaled(y):
        return y * scale

    scale = 2.0
    x = checkpoint(lambda y: scaled(layers[0](y)).tanh(), x, use_reentrant=False)
    scale = 3.0
    return x * scale


@pytest.mark.parametrize(("step", "name"), [(over_the_loops_layer, "layer"), (through_a_helper, "scale")])
def test_a_closure_whose_variable_changes_before_the_backward_pass_is_reported(step, name):
    with pytest.warns(astfx.TraceWarning, match=rf"checkpoints.py:\d+: .* with a later value of '{name}'"):
        astfx.symbolic_trace(Stack(step))


def by_a_factory(layers, x):
    def calling(layer):
        return lambda y: layer(y).tanh()

    for layer in layers:
        x = checkpoint(calling(layer), x, use_reentrant=False)
    return x


def under_staged_control_flow(layers, x):
    scale = x.mean()
    for _ in range(x.size(0)):
        x = checkpoint(lambda y: layers[1](y) * scale, x, use_reentrant=False)
    if x.sum() > 0:
        shift = scale + 1
        return checkpoint(lambda y: layers[0](y) * scale + shift, x, use_reentrant=False)
    return x


@pytest.mark.parametrize("step", [by_a_factory, under_staged_control_flow])
def test_a_closure_whose_variables_stay_is_not_reported(step):
    model = Stack(step)
    with warnings.catch_warnings():
        warnings.simplefilter("error", astfx.TraceWarning)
        graph = astfx.symbolic_trace(model)
    assert astfx.verify(graph, model, (torch.ones(3, 2),)).ok


def test_a_made_up_call_that_fails_in_a_checkpoint_leaves_no_hooks_behind():
    model = Stack(by_a_factory)
    graph = astfx.symbolic_trace(model)
    with collector.paused():  # or else a collection might end the checkpoint
        assert astfx.verify(graph, model, (torch.ones(3, 2),)).ok
        x = torch.full((5,), 3.0, requires_grad=True)
        (x * x).sum().backward()
    assert x.grad.tolist() == [6] * 5
