"""`astfx.export`: the program agrees with eager on other sizes and arms than the example's."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import astfx

pytestmark = pytest.mark.filterwarnings("error::astfx.TraceWarning")


def assert_agrees(run, model, calls):
    """Both start from their own state, and see the same calls in order."""
    model = copy.deepcopy(model)
    for call in calls:
        with torch.no_grad():
            got, wanted = run(*copy.deepcopy(call)), model(*copy.deepcopy(call))
        torch.testing.assert_close(tree_leaves(got), tree_leaves(wanted), atol=1e-4, rtol=1e-4)


def exported(model, calls, **options):
    """The program for the first call, after it has agreed on all."""
    program = astfx.export(copy.deepcopy(model), copy.deepcopy(calls[0]), check=False, **options)
    assert_agrees(copy.deepcopy(program).module(), model, calls)
    return program


def sized(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


class Fit(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Conv1d(2, 2, 6)

    def forward(self, x):
        return self.wide(x).mean(-1) if x.size(-1) >= 6 else x.mean(-1)


@pytest.mark.parametrize("lengths", [(9, 3, 6, 20), (3, 9, 1)])
def test_what_an_arm_needs_of_a_size_stays_in_that_arm(lengths):
    exported(Fit(), sized(*[(2, 2, length) for length in lengths]))


def test_sizes_of_one_vary():
    exported(lambda x: x.transpose(0, 1).reshape(-1, x.size(2)).sum(0), sized((1, 1, 4), (3, 5, 4), (2, 1, 4)))
