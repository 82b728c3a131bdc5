"""The habits of model libraries and of papers' repositories."""

import contextvars
import dataclasses
import functools
import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.autograd import Variable
from torch.nn.utils import parametrizations, parametrize, rnn

import astfx
from tests.capture.comparing import BATCHES, MIXED, NEGATIVE, POSITIVE, Cases, agree, call, operations, ramp

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")
case = Cases()
SEQUENCES = [ramp(3, 2, 4).sin(), ramp(5, 1, 4).cos(), ramp(2, 4, 4).sin()]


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


@case
def legacy_constructors(x):
    n = x.size(0)
    noise = Variable(torch.FloatTensor(n, 4).normal_(), requires_grad=False).type_as(x)
    mask = x.data.new(x.size()).fill_(1) + torch.Tensor(n, 1).zero_() + torch.Tensor([n])
    return noise * mask, torch.LongTensor(range(n)), x.type(torch.LongTensor), torch.FloatTensor(x.size()).fill_(2)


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


@case
def vectorized(x):
    outer = torch.vmap(lambda row, scale: torch.outer(row, row) * scale, in_dims=(0, None))(x, 2.0)
    return outer, torch.func.grad(lambda y: (y * x).sin().sum())(x)


@case
class GradientPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        x = x.detach().requires_grad_(True)
        (gradient,) = torch.autograd.grad(self.critic(x).sum(), x, create_graph=True)
        return (gradient.norm(dim=1) - 1).pow(2).mean()


def _bent(x: torch.Tensor):
    return x.sin() if x.sum() > 0 else x.cos()


@pytest.mark.parametrize(
    "decorate",
    [
        torch.jit.script,
        torch.jit.script_if_tracing,
        torch.compiler.disable,
        functools.partial(torch.compile, backend="eager"),
    ],
)
def test_compiled_functions_are_traced_through(decorate):
    function = decorate(_bent)
    assert {"sin", "cos"} <= set(operations(agree(lambda x: function(x))))


@functools.lru_cache
def _positions(length):
    return torch.arange(length)[:, None] * 0.5


@case
def memoized_table(x):
    return x + _positions(len(x)) + _positions(4).T


SCALE = contextvars.ContextVar("scale", default=1)


def _scaled(x):
    return x * SCALE.get()


@case
def context_variable(x):
    token = SCALE.set(len(x))
    try:
        inside = _scaled(x)
    finally:
        SCALE.reset(token)
    return inside, _scaled(x)


def _logged(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        logging.getLogger(__name__).debug("%s got %s", function.__name__, args)
        as_tuple = kwargs.pop("as_tuple", False)
        result = function(self, *args, **kwargs)
        return tuple(result.values()) if as_tuple else result

    return wrapper


@case.on(call(POSITIVE, as_tuple=True), call(MIXED, as_tuple=True))
class StackedDecorators(nn.Module):
    @_logged
    @torch.no_grad()
    @_logged
    def forward(self, x, **kwargs):
        return {"hidden": functools.partial(F.softmax, dim=-1)(x, **kwargs)}


def test_einops():
    einops = pytest.importorskip("einops")

    def model(x):
        y = einops.rearrange(x, "t b (h d) -> b h t d", h=2)
        return einops.reduce(y, "b h t d -> b d", "mean"), einops.repeat(y, "b h t d -> (b n) h t d", n=len(x))

    agree(model, *SEQUENCES)


class _Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


class Parametrized(nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.linear = apply(nn.Linear(4, 4))

    def forward(self, x):
        return self.linear(x) + self.linear.weight.sum()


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


@case
class CachedByShape(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask, self.tables = None, {}

    def forward(self, x):
        if self.mask is None or self.mask.shape != x.shape:
            self.mask = torch.rand_like(x)
        if len(x) not in self.tables:
            self.tables[len(x)] = torch.rand(len(x), 1)
        if not hasattr(self, "first"):
            self.first = x[0].clone()
        return x * self.mask + self.tables[len(x)] + self.first


@case
class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.refresh(2)

    def refresh(self, length):
        self.length = length
        self.register_buffer("angles", torch.outer(torch.arange(length) / length, torch.ones(4)), persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.refresh(len(x))
        return x * self.angles[: len(x)].cos()


@case
class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        mask, result = F.one_hot(chosen, 3).permute(2, 1, 0), torch.zeros_like(x)
        for index in mask.sum((1, 2)).nonzero():
            rank, rows = torch.where(mask[index[0]])
            result.index_add_(0, rows, self.experts[index](x[rows]) * weights[rows, rank, None])
        start, pieces = 0, []
        for expert, count in zip(self.experts, chosen[:, 0].bincount(minlength=3).tolist()):
            if count == 0:
                continue
            pieces.append(expert(x[start : start + count]))
            start += count
        return result, torch.cat(pieces)


@dataclasses.dataclass
class Cache:
    keys: list

    def update(self, key, layer):
        if layer == len(self.keys):
            self.keys.append(key)
        else:
            self.keys[layer] = torch.cat([self.keys[layer], key])
        return self.keys[layer]


@case.on((POSITIVE, Cache([MIXED])), (NEGATIVE, Cache([POSITIVE])))
def key_value_cache(x, cache):
    for layer in range(2):
        x = (x @ cache.update(x, layer).T).softmax(-1) @ cache.keys[layer]
    return x, cache


@case.on(([POSITIVE, MIXED],), ([NEGATIVE, POSITIVE],))
def results_per_image(images):
    counts, results = [len(image) for image in images], []
    for boxes in torch.cat(images).split(counts):
        keep = torch.where(boxes[:, 0] > 0)[0]
        if keep.numel() == 0:
            results.append({"boxes": boxes.new_empty(0, 4)})
            continue
        results.append({"boxes": boxes[keep], "best": boxes[keep].amax(1).argmax().item()})
    return results


@case
def greedy_suppression(x):
    order, keep = x[:, 0].argsort(descending=True), []
    while order.numel() > 0:
        best = order[0]
        keep.append(best.item())
        order = order[1:][(x[order[1:]] - x[best]).norm(dim=1) > 2.1]
    return torch.tensor(keep)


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
