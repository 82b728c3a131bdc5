"""Random draws, and the generators and seeds behind them."""

import collections
import functools
import heapq
import random
import re

import numpy as np
import torch
from torch import distributions, nn

from tests.capture.comparing import MIXED, POSITIVE, Cases, agree
from tests.capture.samples import IMAGES, Base

case = Cases()


@case
class OwnGenerators(nn.Module):
    def __init__(self):
        super().__init__()
        self._python, self._numpy = random.Random(1), np.random.default_rng(2)
        self._torch = torch.Generator().manual_seed(3)

    def forward(self, x):
        return x * self._python.random() + self._numpy.normal() + torch.rand(4, generator=self._torch)


@case
def draws_by_other_names(x):
    items = [1, 2, 3]
    return (
        random.choices(items, k=2),
        random.sample(items, 2),
        np.random.choice(items),
        sorted(items, key=lambda _: random.random()),
    )


@case.on(refused="a callback of sub() draws random numbers")
def draws_inside_the_standard_library(x):
    table = collections.defaultdict(random.random)
    return (
        table["a"],
        re.sub("a", lambda match: str(random.random()), "a"),
        heapq.nlargest(1, [1, 2, 3], key=lambda _: random.random()),
    )


@case
def saved_generator_state(x):
    state = torch.get_rng_state()
    first = torch.rand(2)
    torch.set_rng_state(state)
    return first, torch.rand(2)


@functools.lru_cache
def _noise(owner, length):
    return torch.rand(length, 1)


@case.on(notes=["opaque"])
class MemoizedDrawBySize(Base):
    def forward(self, x):
        return _noise(self, len(x)) - _noise(self, len(x))


@case
class OrderIsShuffled(nn.Module):
    def __init__(self):
        super().__init__()
        self.order, self.positions = [0, 1, 2, 3], np.arange(4)

    def forward(self, x):
        random.shuffle(self.order)
        np.random.shuffle(self.positions)
        return x[:, self.order][:, self.positions]


@case
def seed_is_read(x):
    return torch.initial_seed(), random.Random(len(x)).random(), np.random.RandomState(0).rand()


@case.on(*IMAGES)
def cut_mix(x):
    share = np.random.beta(1, 1)
    width = np.int32(x.size(3) * np.sqrt(1 - share))
    centre = np.random.randint(x.size(3))
    left, right = np.clip(centre - width // 2, 0, x.size(3)), np.clip(centre + width // 2, 0, x.size(3))
    x[..., left:right] = x[torch.randperm(x.size(0))][..., left:right]
    return x, 1 - (right - left) / x.size(3)


@case
class TeacherForcing(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList(nn.GRUCell(4, 4) for _ in range(2))

    def forward(self, x):
        hidden, outputs, current = [None] * len(self.cells), torch.zeros_like(x), x[0]
        for t in range(1, x.size(0)):
            for i, cell in enumerate(self.cells):
                current = hidden[i] = cell(current, hidden[i])
            outputs[t] = current
            current = x[t] if random.random() < 0.5 else current.detach()
        return outputs, hidden


@case
class StochasticDepth(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        kept = [layer for layer in self.layers if not self.training or np.random.rand() > 0.4]
        for layer in kept:
            x = x + layer(x)
        return x, len(kept)


@case
class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        mean, log_scale = self.linear(x).chunk(2, -1)
        posterior = distributions.Normal(mean, log_scale.exp())
        z = posterior.rsample()
        return z, posterior.log_prob(z), distributions.kl_divergence(posterior, distributions.Normal(0.0, 1.0))


@case
def policy(x):
    choice = distributions.Categorical(logits=x)
    action = choice.sample()
    return action, choice.log_prob(action), choice.entropy(), distributions.Bernoulli(x.sigmoid()).sample((2,))


@case.on(POSITIVE, MIXED.abs(), blind=False)
def composed_distributions(x):
    squashed = distributions.TransformedDistribution(distributions.Normal(x, 1), [distributions.TanhTransform()])
    joint = distributions.MultivariateNormal(x, torch.eye(4))
    return squashed.sample(), joint.log_prob(joint.sample()), distributions.Beta(x, 2.0).sample(), joint


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
