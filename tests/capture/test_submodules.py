"""Layers that are chosen, swapped, wrapped or built in `forward`, and torch's own layers as the root."""

import argparse
import collections
import copy
import functools

import pytest
import torch
import torch.nn.functional as F  # noqa: F401  (a model names it in the text that it gives to eval)
from torch import nn
from torch.nn.utils import rnn

from tests.capture.comparing import (
    BATCHES,
    MIXED,
    POSITIVE,
    Cases,
    agree,
    call,
)
from tests.capture.samples import IMAGES, SEQUENCES, Base, StudentAndTeacher

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
case = Cases()


@case.on(notes=["opaque"])
class SwappedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Tanh(), nn.ReLU()

    def forward(self, x):
        self.a, self.b = self.b, self.a
        return self.a(x)


@case
class SettingOfALeaf(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.pool = nn.Dropout(0.5), nn.AvgPool1d(1)

    def forward(self, x):
        old, self.drop.p = self.drop.p, 0.1
        y = self.drop(x)
        self.drop.p = old
        self.pool.kernel_size = (min(len(x), 4),)
        return self.pool(self.drop(y))


@case
class EvalForAWhile(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(4))

    def forward(self, x):
        self.body.eval()
        y = self.body(x)
        self.body.train()
        return y + self.body(x)


@case.on(notes=["opaque"])
class CopiesALayer(StudentAndTeacher):
    def forward(self, x):
        twin = copy.deepcopy(self.student)
        twin.weight.data.mul_(2)
        return (twin(x) + self.student(x)).detach()


@case.on((POSITIVE, nn.Tanh()), (MIXED, nn.ReLU()))
def module_argument(x, layer):
    return layer(x), isinstance(layer, nn.Tanh)


@case
class ForwardIsReplaced(Base):
    def __init__(self):
        super().__init__()
        self.linear.forward = functools.partial(lambda original, x: original(x) * 2, self.linear.forward)
        self.forward = self.other

    def other(self, x):
        return self.linear(x) + 1


@case
class CustomCall(Base):
    def __call__(self, x):
        return super().__call__(x + 1) * 2

    def forward(self, x):
        return self.linear(x)


@case
class SwitchesToEvalForGood(Base):
    def forward(self, x):
        if len(x) == 3:
            self.norm.eval()
        return self.norm(x), self.norm.training


@case
class LeafIsMadeInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        flag = x.sum()
        before = 1 if flag else 2
        self.relu(flag)
        return before, 1 if flag else 2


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


@case
class WrappedForDevices(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        device = torch.device("cuda" if x.is_cuda else "cpu")
        dtype = next(self.parameters()).dtype
        return self.body(x.cuda(x.get_device()) if x.is_cuda else x.to(device, dtype)) * torch.finfo(dtype).eps


@case.on((SEQUENCES[0], torch.tensor([2, 3])), (SEQUENCES[2], torch.tensor([1, 2, 2, 1])), blind=False)
class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, bidirectional=True)

    def forward(self, x, lengths):
        self.lstm.flatten_parameters()
        packed, (hidden, _) = self.lstm(rnn.pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False))
        padded, _ = rnn.pad_packed_sequence(rnn.PackedSequence(packed.data * 2, *packed[1:]))
        return padded, hidden, packed, rnn.pad_sequence([x[:n, i] for i, n in enumerate(lengths.tolist())])


@case
def modules_built_on_the_spot(x):
    y = nn.Softmax(dim=1)(nn.Linear(x.size(1), 3).to(x.device)(x))
    y = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Dropout(0.2))(y)
    return nn.AvgPool1d(len(x))(y.T[None]), nn.MSELoss()(y, y * 2)


@case.on(notes=["opaque"])
class LayerBuiltAtTheFirstCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = None

    def forward(self, x):
        if self.linear is None:
            self.linear = nn.Linear(x.size(1), 2)
        return self.linear(x)


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


@pytest.mark.parametrize("example", [True, False])
def test_multihead_attention_as_the_root(example):
    calls = [call(x, x * 2, x * 3, key_padding_mask=x[..., 0].T > 0.99) for x in SEQUENCES]
    graph = agree(nn.MultiheadAttention(4, 2, dropout=0.1), *calls, example=example)
    assert "in_proj_weight" in [node.target for node in graph.graph.find_nodes(op="get_attr")]


@pytest.mark.parametrize("training", [True, False])
def test_transformer_as_the_root(training):
    calls = [call(x, x[1:], tgt_mask=nn.Transformer.generate_square_subsequent_mask(len(x) - 1)) for x in SEQUENCES]
    agree(nn.Transformer(4, 2, 1, 1, 8).train(training), *calls)


@pytest.mark.parametrize(
    ("layer", "calls"),
    [
        (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), SEQUENCES),
        (nn.BatchNorm1d(4, momentum=None), BATCHES),
        (nn.GRU(4, 3, 2), SEQUENCES),
        (nn.LSTM(4, 3), SEQUENCES),
        (nn.ConvTranspose1d(1, 2, 3), [x[:, None] for x in BATCHES]),
        (nn.InstanceNorm1d(1, track_running_stats=True), [x[:, None] for x in BATCHES]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_torchs_layers_as_the_root(layer, calls):
    agree(layer, *calls)
