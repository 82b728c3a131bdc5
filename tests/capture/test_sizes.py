"""Sizes that stay symbolic through padding, resizing and reshaping."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import Variable

from tests.capture.comparing import (
    POSITIVE,
    Cases,
    agree,
    ramp,
)
from tests.capture.samples import IMAGES, SEQUENCES

case = Cases()


@case
def number_of_pieces(x):
    return len(x.chunk(3)), len(x.tensor_split(len(x))), len(torch.where(x > 0)), [len(p) for p in x.chunk(2)]


@case.on(POSITIVE, ramp(0, 4), ramp(2, 0), ramp(1, 1))
def empty_tensors(x):
    return [row.sum() for row in x], x.sum(0).squeeze().dim(), len(x.chunk(2, 1)), torch.tensor(list(x.shape)).dim()


@case
def shape_is_read_when_evaluated(x):
    before, rank = x.shape, x.dim()
    x.unsqueeze_(0)
    return before, rank, x.shape, x.dim()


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


@case
def legacy_constructors(x):
    n = x.size(0)
    noise = Variable(torch.FloatTensor(n, 4).normal_(), requires_grad=False).type_as(x)
    mask = x.data.new(x.size()).fill_(1) + torch.Tensor(n, 1).zero_() + torch.Tensor([n])
    return noise * mask, torch.LongTensor(range(n)), x.type(torch.LongTensor), torch.FloatTensor(x.size()).fill_(2)


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_einops():
    einops = pytest.importorskip("einops")

    def model(x):
        y = einops.rearrange(x, "t b (h d) -> b h t d", h=2)
        return einops.reduce(y, "b h t d -> b d", "mean"), einops.repeat(y, "b h t d -> (b n) h t d", n=len(x))

    agree(model, *SEQUENCES)
