"""What the tests of torch.export's programs share."""

import copy

import torch
from torch import nn

import astfx
from astfx import structures


def numbers_in(result):
    return [each for each in structures.walk(result) if isinstance(each, (torch.Tensor, int, float))]


def assert_agrees(run, model, calls):
    """Both start from their own state, and see the same calls in order."""
    model = copy.deepcopy(model)
    for call in calls:
        with torch.no_grad():
            got, wanted = run(*copy.deepcopy(call)), model(*copy.deepcopy(call))
        torch.testing.assert_close(numbers_in(got), numbers_in(wanted), atol=1e-4, rtol=1e-4)


def exported(model, calls, **options):
    """The program for the first call, after it has agreed on all."""
    program = astfx.export(model, copy.deepcopy(calls[0]), **{"check": False, **options})
    assert_agrees(copy.deepcopy(program).module(), model, calls)
    return program


def sized(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


def scaled(*factors):
    return [(torch.randn(2, 3) * factor,) for factor in factors]


class Settle(nn.Module):
    """A loop with a branch inside."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 3)

    def forward(self, x):
        x, rounds = self.mix(x), 0
        while x.abs().max() > 1:
            x = x / 4 if x.sum() > 0 else -x / 2
            rounds += 1
        return x * rounds


class Writer(nn.Module):
    """Greedy decoding, with tokens that grow and tied weights."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 6), nn.Linear(6, 7)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        while tokens.size(1) < 10:
            chosen = self.head(self.embed(tokens).mean(1).sin()).argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, chosen], 1)
            if (chosen == 0).all():
                break
        return tokens


def prompts():
    return [(torch.randint(1, 7, shape),) for shape in ((1, 3), (2, 1), (3, 12))]
