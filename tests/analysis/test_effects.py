"""Writes that no schema shows."""

import pytest
import torch
import torch.nn.functional as F

import astfx
from tests.capture.comparing import ramp


def with_max_norm_zero(table):
    F.embedding(torch.tensor([0]), table, max_norm=0.0)
    return table


def array_method_with_positional_out(x):
    array = x.numpy()
    array[:1].clip(0, 0.1, array[1:])
    return x


@pytest.mark.parametrize("model", [with_max_norm_zero, array_method_with_positional_out])
def test_dead_code_elimination_keeps_the_write(model):
    graph = astfx.symbolic_trace(model)
    astfx.eliminate_dead_code(graph)
    assert torch.equal(graph(ramp(2, 4)), model(ramp(2, 4))) and not torch.equal(graph(ramp(2, 4)), ramp(2, 4))
