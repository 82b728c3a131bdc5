"""NumPy arrays as state, arguments and constants, and the memory that they share with tensors."""

import random

import numpy as np
import torch
from torch import nn

from tests.capture.comparing import (
    NEGATIVE,
    POSITIVE,
    Cases,
    agree,
)
from tests.capture.samples import Stateful

case = Cases()


@case
class NumpyState(Stateful):
    initial = {"counts": np.zeros(4), "view": np.ones(4)}

    def forward(self, x):
        self.counts += 1
        self.view[1:][0] *= 2
        return x * float(self.counts[0]) + float(self.view.sum())


@case
class NumpyStateByFunction(Stateful):
    initial = {"counts": np.zeros(4)}

    def forward(self, x):
        np.add(self.counts, 1, out=self.counts)
        return x * float(self.counts[0])


@case
class NumpyStateByRow(Stateful):
    initial = {"table": np.zeros((2, 2))}

    def forward(self, x):
        row = self.table[0]
        row += 1
        return x * float(self.table[0, 0])


@case
class NumpyStateByUfuncMethod(Stateful):
    initial = {"counts": np.zeros(4)}

    def forward(self, x):
        np.add.at(self.counts, [0, 0], 1)
        return x * float(self.counts[0])


@case
def numpy_array_in_a_branch(x):
    table = np.zeros(3)
    view = table[1:]
    if x.sum() > 0:
        view += 1
    table[0] = len(x)
    view[0] += 5
    return table.copy(), view.copy()


@case
def numpy_constant_is_fresh(x):
    y = torch.as_tensor(np.zeros(4, dtype=np.float32))
    y += x[0]
    mask = np.ones(4)
    np.random.shuffle(mask)
    return y, mask


@case
def numpy_changed_after_use(x):
    weights = np.ones(4, dtype=np.float32)
    a = x * torch.tensor(weights)
    weights *= 2
    return a, x * torch.tensor(weights)


@case.on(refused="a callback of vectorize() draws random numbers")
def callback_that_draws(x):
    return x, np.vectorize(lambda v: v + random.random())(np.zeros(2))


@case.on(refused="a callback of fromfunction() uses a value that depends on the inputs")
def callback_that_uses_a_graph_value(x):
    return np.fromfunction(lambda i: i * len(x), (2,))


@case.on((POSITIVE, np.ones(4)), (NEGATIVE, np.zeros(4)))
def array_argument(x, weights):
    weights += 1
    return x * torch.from_numpy(weights), weights.ndim


@case
class NumpyStateByMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = np.array([3.0, 1.0, 2.0])

    def forward(self, x):
        first = float(self.values[0])
        self.values.sort()
        return x * first


@case
class NumpyStateFilledWithItsOwnValue(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = np.zeros(2)

    def forward(self, x):
        before = float(self.values[0])
        np.copyto(self.values, len(x))
        return x * before + float(self.values[1])


@case
def numpy_output_argument(x):
    out = np.zeros(4, dtype=np.float32)
    np.add(x[0].numpy(), 1, out=out)
    table = np.zeros((2, 2))
    np.fill_diagonal(table, len(x))
    return out.tolist(), table.sum()


@case
def numpy_array_changed_by_a_tensor(x):
    array = np.zeros(4, dtype=np.float32)
    torch.as_tensor(array).add_(x[0])
    return array.tolist()


@case
def numpy_round_trip(x):
    values = x.detach().cpu().numpy()
    table = np.zeros((len(values), 2), dtype=np.float32)
    for i in range(values.shape[0]):
        table[i, 0] = np.linalg.norm(values[i])
    table[table > 5] = -1
    order = np.argsort(values.sum(axis=1))[::-1].copy()
    return torch.from_numpy(table)[order], torch.tensor(np.array([row.max() for row in values]))


@case
def numpy_shares_memory(x):
    x.numpy()[0] = 7
    table = np.ones(4, dtype=np.float32)
    tensor = torch.from_numpy(table)
    table[0] = 5
    tensor += x[-1]
    return tensor * 1, float(table[1])


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
