"""Lengths that follow from the literals in a `view`, and so unroll the loops over them."""

import pytest
import torch

from tests.capture.comparing import agree, ramp, regions

CALLS = (ramp(2, 24), ramp(5, 24), ramp(1, 48))


def lengths(pick):
    return lambda x: [row * 2 for row in pick(x)]


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x.view(len(x), 6, -1).permute([1, 0, 2]).split(2),
        lambda x: x.view(len(x), 6, -1).split(4, dim=-2),
        lambda x: x.reshape((-1, 2, 3)).transpose(0, 2).contiguous(),
        lambda x: torch.cat([x.view(-1, 3), x.view(-1, 3)], dim=1).unbind(1),
        lambda x: x.view(6, -1).split(3)[1][1:],
        lambda x: x.view(2, 3, -1).to(torch.float64)[0],
    ],
)
def test_loop_over_a_spelled_size_is_unrolled(pick):
    assert regions(agree(lengths(pick), *CALLS)) == []


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x.view(len(x), 6, -1).split(2),
        lambda x: x.view(6, -1).transpose(0, 1),
        lambda x: x.view(x.shape),
        lambda x: x.view(6, -1).split(4)[-1],
        lambda x: torch.cat([x.view(2, -1), x.view(2, -1)], dim=len(x) % 2),
        lambda x: x.view(6, -1)[: len(x)],
        lambda x: x.view(2, -1).t_(),
        lambda x: x.numpy().reshape(-1, 2).transpose(1, 0).transpose(0, 1),
    ],
)
def test_any_other_length_stays_symbolic(pick):
    assert regions(agree(lengths(pick), *CALLS)) == ["While"]
