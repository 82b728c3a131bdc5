"""Parameters and buffers that `forward` reads, changes, replaces or lends."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import astfx
from tests.capture.comparing import (
    POSITIVE,
    Cases,
    agree,
)
from tests.capture.samples import Base, StudentAndTeacher

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
case = Cases()


@case
class SwappedBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("a", torch.zeros(4))
        self.register_buffer("b", torch.ones(4))

    def forward(self, x):
        old = self.a
        self.a, self.b = self.b, self.a
        self.a += 1
        return x * old + self.a, [each.sum() for each in self.buffers()]


@case
class FrozenForAWhile(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        for p in self.parameters():
            p.requires_grad = False
        y = self.linear(x)
        self.linear.requires_grad_(True)
        return y, self.linear(x)


@case
class MovingAverageOfWeights(StudentAndTeacher):
    def forward(self, x):
        with torch.no_grad():
            for name, value in self.teacher.state_dict().items():
                value.lerp_(self.student.state_dict()[name], 0.5)
        return self.teacher(x)


@case
class LoadsWeights(StudentAndTeacher):
    def forward(self, x):
        y = self.teacher(x)
        self.teacher.load_state_dict(self.student.state_dict())
        return y.detach() + self.teacher(x)


@case
class ResetsWeights(StudentAndTeacher):
    def forward(self, x):
        self.teacher.reset_parameters()
        self.student.apply(lambda module: nn.init.normal_(module.weight))
        return self.teacher(self.student(x))


@case
class BorrowsAWeight(StudentAndTeacher):
    def forward(self, x):
        own, self.teacher.weight = self.teacher.weight, self.student.weight
        y = self.teacher(x)
        self.teacher.weight = own
        return y + self.teacher(x)


@case.on(notes=["opaque"])
class FunctionalCallOfABlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        halved = {name: p / 2 for name, p in self.block.named_parameters()}
        return torch.func.functional_call(self.block, halved, (x,)) + self.block(x)


@case
class FunctionalCall(StudentAndTeacher):
    def forward(self, x):
        doubled = {name: p * 2 for name, p in self.student.named_parameters()}
        return torch.func.functional_call(self.teacher, doubled, (x,)) + self.teacher(x)


@case
class BranchesOnABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ready", torch.tensor(False))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))
        self.register_buffer("queue", torch.zeros(0, 4))

    def forward(self, x):
        if not self.ready:
            self.ready.fill_(True)
            x = x * 0
        start = int(self.pointer)
        self.pointer[0] = start + len(x)
        self.queue = torch.cat([self.queue, x])
        return x + start + (1 if self.queue.shape[0] > 4 else 0)


@case
class ResizesABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scratch", torch.zeros(2))

    def forward(self, x):
        before = 1 if self.scratch.shape[0] == 2 else 5
        self.scratch.resize_(len(x)).fill_(1)
        return x * before * (1 if self.scratch.shape[0] == 2 else 7)


@case
class TwoNamesForOneBuffer(Base):
    def __init__(self):
        super().__init__()
        self.alias, self.listed = self.table, [self.table]

    def forward(self, x):
        self.table = self.table + 1
        return x * self.alias + self.listed[0] + self.table


@case
class BufferStartsAsNone(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        self.mean = x.mean(0) if self.mean is None else (self.mean + x.mean(0)) / 2
        return x - self.mean


@case
class ParameterIsReplaced(Base):
    def forward(self, x):
        self.linear.bias = nn.Parameter(x[0].detach() + self.linear.bias.detach())
        return self.linear(x).detach()


@case
class PrunedInForward(Base):
    def forward(self, x):
        with torch.no_grad():
            self.linear.weight[self.linear.weight.abs() < 0.1 * len(x)] = 0
            self.norm.running_mean.zero_()
        self.norm.momentum = 1 / (1 + self.norm.num_batches_tracked.item())
        return self.norm(self.linear(torch.cat([x, -x])))


@case
class CastsItself(Base):
    def forward(self, x):
        self.linear.double()
        return 1 if self.linear.weight.dtype == torch.float64 else 2, self.linear(x.double()).detach()


@case
class WeightsAsNumbers(Base):
    def forward(self, x):
        self.table += 1
        values = self.table.tolist()
        return x * values[0] + float(self.table[1]) + np.asarray(self.table)[2].item(), f"{self.table}", max(self.table)


@case
class ParametersReachedIndirectly(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.listed = [self.linear.bias]

    def forward(self, x):
        weight = self.linear.weight
        return (lambda: x @ weight)() + self.listed[0] + sum(p.norm() for p in self.parameters())


@case
class PowerIteration(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.raw = nn.Parameter(self.linear._parameters.pop("weight").data)
        self.u = nn.Parameter(torch.randn(4), requires_grad=False)

    def forward(self, x):
        self.u.data = F.normalize(self.raw.data @ self.raw.data.T @ self.u.data, dim=0)
        setattr(self.linear, "weight", self.raw / self.u.dot(self.raw @ self.u))
        return self.linear.forward(x)


@case
class DataDependentInitialization(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.initialized = nn.Parameter(torch.zeros(4)), False

    def forward(self, x):
        if not self.initialized:
            self.shift.data.copy_(-x.mean(0))
            self.initialized = True
        return x + self.shift


@case
class MovesItsTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.anchors, self.grids = torch.ones(4, dtype=torch.float64), [torch.zeros(1)] * 2

    def forward(self, x):
        self.anchors = self.anchors.to(x.device).type_as(x)
        for i in range(2):
            if self.grids[i].shape != x.shape:
                self.grids[i] = torch.rand_like(x)
            x = x + self.grids[i]
        return x * self.anchors.to(next(iter(self.grids)).device)


@case
class WeightsChangedThroughData(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        self.linear.weight.data.clamp_(-0.3, 0.3)
        self.linear.bias.data = self.linear.bias.data * 0.5
        self.linear.weight.data[0] += 0.01
        return self.linear(x)


class _Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


class Parametrized(nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.linear = apply(nn.Linear(4, 4))

    def forward(self, x):
        return self.linear(x) + self.linear.weight.sum()


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_such_parameters_are_read_by_name():
    graph = agree(ParametersReachedIndirectly)
    assert {node.target for node in graph.graph.find_nodes(op="get_attr")} == {"linear.weight", "linear.bias"}


@pytest.mark.parametrize(
    "apply",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: parametrize.register_parametrization(layer, "weight", _Symmetric()),
    ],
)
def test_parametrizations(apply):
    agree(type("Model", (Parametrized,), {"__init__": lambda self: Parametrized.__init__(self, apply)}))


def test_a_lazy_module_is_refused_until_it_has_run():
    model = nn.Sequential(nn.LazyLinear(3))
    with pytest.raises(astfx.TraceError, match="run the model once"):
        astfx.symbolic_trace(model, example_args=(POSITIVE,))
    assert model[0].has_uninitialized_params()
    model(POSITIVE)
    agree(model)
