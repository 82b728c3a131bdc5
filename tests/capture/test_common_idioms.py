"""Idioms that turn up in many repositories."""

import argparse
import collections
import math
import random
import time
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.capture.comparing import MIXED, NEGATIVE, POSITIVE, Cases, agree, call, ramp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
case = Cases()
IMAGES = [ramp(2, 2, 4, 4).sin(), ramp(1, 2, 5, 7).cos(), ramp(3, 2, 6, 3).sin()]
LABELLED = [(x, torch.arange(len(x)) % 3) for x in (POSITIVE, NEGATIVE, MIXED)]


@case.on(*IMAGES)
class LayersByName(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = argparse.Namespace(depth=2, activation="relu")
        self.conv0, self.conv1 = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)

    def forward(self, x):
        features = collections.OrderedDict()
        for name, layer in self._modules.items():
            x = features[name] = layer(x)
        for i in range(self.options.depth):
            x = eval("F." + self.options.activation)(self.__getattr__("conv%d" % i)(x))
            x = eval(f"self.conv{i}")(x) + getattr(self, "conv{}".format(i)).bias.sum()
        return x, features


@case.on(*IMAGES)
def same_padding(x):
    height, width = x.size()[-2:]
    pads = [max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0) for size in (width, height)]
    if any(pad > 0 for pad in pads):
        x = F.pad(x, [side for pad in pads for side in (pad // 2, pad - pad // 2)])
    return F.avg_pool2d(x, 3, 2)


@case.on(*IMAGES)
def resizing(x):
    y = F.interpolate(x, scale_factor=0.5)
    if y.shape[2:] != torch.Size([2, 2]):
        y = F.interpolate(y, size=tuple(int(s * 1.5) for s in x.shape[2:]), mode="bilinear")
    return F.max_pool2d(y, kernel_size=y.size()[2:]).squeeze(), (np.array(x.shape[2:]) // 2).tolist()


@case.on(*IMAGES)
def cut_mix(x):
    share = np.random.beta(1, 1)
    width = np.int32(x.size(3) * np.sqrt(1 - share))
    centre = np.random.randint(x.size(3))
    left, right = np.clip(centre - width // 2, 0, x.size(3)), np.clip(centre + width // 2, 0, x.size(3))
    x[..., left:right] = x[torch.randperm(x.size(0))][..., left:right]
    return x, 1 - (right - left) / x.size(3)


@case.on(*IMAGES)
def coordinate_grid(x):
    n, _, h, w = x.shape
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, w), np.linspace(-1, 1, h)), -1).astype("float32")
    ys, xs = torch.meshgrid([torch.arange(h), torch.arange(w)], indexing="ij")
    return F.grid_sample(x, torch.from_numpy(grid).expand(n, -1, -1, -1), align_corners=True), ys * w + xs


@case.on(*IMAGES)
def shifted_windows(x):
    mask, count = torch.zeros(x.shape[2:]), 0
    for rows in (slice(0, -2), slice(-2, None)):
        for columns in (slice(0, x.size(3) // 2), slice(x.size(3) // 2, None)):
            mask[rows, columns] = count
            count += 1
    return x * mask


@case.on(*IMAGES)
def any_rank(x):
    order = list(range(x.dim()))
    order[1], order[-1] = order[-1], order[1]
    shape = list(x.size())
    shape[1] = 1
    shape.insert(0, -1)
    scale = x.mean(tuple(range(1, x.ndim)))
    while scale.dim() < x.dim():
        scale = scale.unsqueeze(-1)
    return x.permute(*order), x.reshape(shape), x * scale, x.new_ones((x.shape[0],) + (1,) * (x.ndim - 1))


@case.on(*LABELLED)
def loss_per_class(x, labels):
    losses, total, count = {}, 0.0, 0
    for label in labels.unique():
        rows = x[labels == label]
        if len(rows) < 2:
            continue
        total += rows.var(0).mean()
        count += 1
        losses[f"class_{label.item()}"] = total.item()
    return total / count if count else torch.tensor(0.0), losses


@case.on(*LABELLED)
def mining_pairs(x, labels):
    distances, found = torch.cdist(x, x), []
    for i in range(len(x)):
        others = [j for j in range(len(x)) if labels[j] != labels[i]]
        if not others:
            continue
        found.append(distances[i, random.choice(others)] + distances[i][others].min())
    return sum(found) / len(found)


@case.on(*LABELLED)
def grouping_by_label(x, labels):
    groups = {}
    for row, label in zip(x, labels.tolist()):
        groups.setdefault(label, []).append(row)
    return [torch.stack(groups[key]).mean(0) for key in sorted(groups, key=lambda key: -len(groups[key]))]


@case
def guarding_against_nan(x):
    y = x.log()
    if torch.isnan(y).any() or not math.isfinite(y.sum()):
        print("not finite:", y.shape)
        y[y != y] = 0
    return y


@case
def sinkhorn(x):
    kernel, u, error = x.sigmoid(), torch.ones(len(x)), float("inf")
    for step in range(100):
        previous = u
        u = 1 / (kernel @ (1 / (kernel.T @ u)))
        error = (u - previous).abs().sum().item()
        if error < 1e-3:
            break
    return u, step


@case
def dynamic_programme(x):
    n, m = x.shape
    table = [[0.0] * (m + 1) for _ in range(n + 1)]
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            table[i][j] = x[i - 1, j - 1] + min(table[i - 1][j], table[i][j - 1])
    return table[-1][-1]


@case
class BeamSearch(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 4)

    def forward(self, x):
        beams, done = [([0], 0.0)], []
        for row in x:
            candidates = []
            for tokens, score in beams:
                values, indices = (row + self.embedding(torch.tensor(tokens[-1]))).log_softmax(0).topk(2)
                candidates += [(tokens + [i], score + v) for v, i in zip(values.tolist(), indices.tolist())]
            beams = sorted(candidates, key=lambda beam: beam[1], reverse=True)[:2]
            done.extend(beam for beam in beams if beam[0][-1] == 3)
        return beams, done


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
class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = (nn.ModuleList(nn.Linear(4, 4) for _ in range(2)) for _ in range(2))

    def forward(self, x):
        skips = []
        for layer in self.down:
            if x.sum() > 0:
                skips.append(x)
            x = layer(x)
        for layer in self.up[::-1]:
            x = layer(x + skips.pop() if skips else x)
        return x


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def update(self, value, n=1):
        self.total += value * n
        self.count += n

    @property
    def mean(self):
        return self.total / max(self.count, 1)


@case
class KeepsStatistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.meter, self.meters, self.step = Meter(), collections.defaultdict(Meter), 0

    def forward(self, x):
        start = time.time()
        self.meter.update(x.mean().item(), len(x))
        self.meters["max"].update(x.max().item())
        self.step += 1
        if self.step % 2 == 0:
            print(f"step {self.step}: {self.meter.mean:.3f}")
        return x * min(1.0, self.step / 3) - self.meters["max"].mean, time.time() >= start


@case
class CollectsFeaturesByHooks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.features = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2)), {}
        for name, layer in self.body.named_children():
            layer.register_forward_hook(lambda module, args, output, name=name: self.features.__setitem__(name, output))

    def forward(self, x):
        self.features.clear()
        self.body(x)
        return [self.features[name] for name in ("0", "2")]


@case
class AuxiliaryLosses(nn.Module):
    class Layer(nn.Linear):
        def forward(self, x):
            self.loss = x.pow(2).mean()
            return super().forward(x)

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(self.Layer(4, 4), nn.Tanh(), self.Layer(4, 4))

    def forward(self, x):
        return self.body(x), sum(each.loss for each in self.modules() if hasattr(each, "loss"))


@case
class ClearsItsChildren(AuxiliaryLosses):
    def forward(self, x):
        self.apply(lambda module: setattr(module, "loss", 0))
        return self.body(x), self.body[0].loss + self.body[1].loss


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
class WrappedForDevices(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        device = torch.device("cuda" if x.is_cuda else "cpu")
        dtype = next(self.parameters()).dtype
        return self.body(x.cuda(x.get_device()) if x.is_cuda else x.to(device, dtype)) * torch.finfo(dtype).eps


@case.on(call(POSITIVE, dims=1), call(MIXED, dims=0))
def normalizing_arguments(x, dims, scale=None):
    dims = (dims,) if isinstance(dims, int) else tuple(dims)
    scale = scale or x.size(-1) ** -0.5
    return x.sum(dims) * scale, float(Fraction(len(x), 2))


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
