"""`copy.deepcopy` in a model."""

import copy
import pickle

import pytest
import torch

import astfx


def changes_a_copied_view(x):
    whole = x.detach() + 0
    twin = copy.deepcopy({"whole": whole, "row": whole[0]})
    twin["row"].add_(10)
    return twin["whole"], whole


@pytest.mark.parametrize("example", [None, (torch.zeros(3, 2),)])
def test_copies_of_views_share_their_memory_on_each_call(example):
    graph = astfx.symbolic_trace(changes_a_copied_view, example_args=example, strict=True)
    astfx.eliminate_dead_code(graph)
    for each in (graph, graph, pickle.loads(pickle.dumps(graph))):
        twin, whole = each(torch.ones(2, 1))
        assert (twin.tolist(), whole.tolist()) == ([[11], [1]], [[1], [1]])
