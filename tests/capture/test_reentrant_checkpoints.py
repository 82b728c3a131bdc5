"""A reentrant checkpoint gives gradients only to what its function returns."""

import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import astfx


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
    with pytest.warns(astfx.TraceWarning, match=r"test_reentrant_checkpoints.py:20: a tensor leaves this checkpoint"):
        astfx.symbolic_trace(with_a_side_loss(True, True), example_args=example)


@pytest.mark.parametrize(("is_reentrant", "is_used", "gradient"), [(False, True, 6), (True, False, 4)])
def test_otherwise_the_gradient_is_the_models(is_reentrant, is_used, gradient):
    with warnings.catch_warnings():
        warnings.simplefilter("error", astfx.TraceWarning)
        graph = astfx.symbolic_trace(with_a_side_loss(is_reentrant, is_used), example_args=EXAMPLE)
    x = torch.ones(2, requires_grad=True)
    graph(x).backward()
    assert x.grad.tolist() == [gradient, gradient]
