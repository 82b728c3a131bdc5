"""Each shape rule against torch itself, at every combination of a few small sizes."""

import contextlib
import itertools
import re
import warnings

import pytest
import torch
from torch import fx, nn

import astfx
from astfx.analysis.shapes.kernels import Kernels
from astfx.analysis.shapes.rules import RULES
from benchmarks.shapes.watching import Watcher

aten, F = torch.ops.aten, nn.functional

# A line of calls follows the inputs that they take. A letter is an axis that varies, `i:` makes indices, and a lone
# `n` is an int.
CALLS = {
    "x=a,b y=c,d": """x + y; x > y; x.masked_fill(y > 0, 1); torch.floor_divide(x, y); torch.polar(x, y)
        torch.complex(x, y); x.multiply(y); x.divide(y); x.subtract(y); x.true_divide(y); x.isclose(y)
        (x > 0) & (y > 0); torch.max(x, y); torch.where(x > 0, x, y); x @ y; x.mm(y)
        x.masked_select(y > 0); torch.cat([x, y]); torch.concat((x, y), dim=-1); torch.concatenate([x, y], axis=1)
        torch.stack([x, y], -1); x.view_as(y); x.reshape_as(y); x.expand_as(y); F.linear(x, y); x.type_as(y)
        torch.einsum('...i,...i->...', x, y); torch.einsum('ij,jk->ki', [x, y])""",
    "x=a,b": """x.to(torch.int32); x.float(); x.double(); x.half(); x.bfloat16(); x.long(); x.int(); x.short()
        x.bool(); x.byte(); x.char(); x.cpu(); x.contiguous(); x.clone(); x.detach(); x.data; x.softmax(1)
        x.log_softmax(0); aten._softmax(x, 1, False); x.cumsum(0); x.cumprod(1); x.cummax(1); x.logcumsumexp(0)
        x.sort(); x.argsort(); x.tril(); x.triu(1); x.flip(0); x.roll(1, 0); F.normalize(x); F.dropout(x)
        F.dropout1d(x); F.dropout2d(x[None, None]); F.dropout3d(x[None, None]); torch.zeros_like(x)
        torch.ones_like(x); torch.empty_like(x); torch.full_like(x, 2); torch.rand_like(x); torch.randn_like(x)
        x.sigmoid().bernoulli(); F.gumbel_softmax(x); F.hardswish(x); F.hardsigmoid(x); F.hardtanh(x); F.leaky_relu(x)
        F.relu6(x); F.elu(x); F.selu(x); F.celu(x); F.mish(x); F.softplus(x); F.softsign(x); F.logsigmoid(x)
        aten._to_copy(x); aten.alias(x); x.type(torch.int64); x.sum(); x.mean(0); x.amax(-1, True); x.amin((0, 1))
        x.prod(1); x.any(0); x.all(); x.argmax(1, keepdim=True); x.argmin(); x.logsumexp(0); x.nansum(1)
        x.nanmean(1); x.count_nonzero(0); x.max(1); x.min(); x.var(0); x.std(1, False, True); torch.var_mean(x, 1)
        torch.std_mean(x); x.norm(2, 1); torch.linalg.vector_norm(x, dim=0, keepdim=True); x.nonzero(); x.argwhere()
        torch.where(x > 0); x[x > 0]; x.histc(4); x.view(-1); x.reshape(2, -1); aten._unsafe_view(x, [-1, 1])
        x.unflatten(1, (-1, 2)); x.flatten(); x.expand(2, -1, -1); x.transpose(0, 1); x.swapaxes(0, -1)
        x.swapdims(1, 1); x.mT; x.mH; x.t(); x.T; x.H; x.permute(1, 0); x[None].movedim(0, 2); x.moveaxis((0,), (1,))
        x.unsqueeze(-1); x[:, None].squeeze(1); x.select(1, 0); x.repeat(2, 1, 3); x.tile((2,)); x.unfold(1, 2, 2)
        x.repeat_interleave(2, 0); x.repeat_interleave(3); F.pad(x, (1, -1, 0, 2)); aten.constant_pad_nd(x, [2, 0])
        x[1:, :-1]; x[:2, -2:]; x[::2, 1:-1:3]; x[-3:2]; x[..., None, 0]; x[0]; x[[0, 0], :]
        aten.slice(x, 1, 1, 2**63 - 1); x.new_zeros(x.shape); x.new_ones(3, x.size(0)); x.new_empty(())
        x.new_full((x.size(1),), 1); x.new_tensor([[x.size(0), 2]]); torch.as_tensor(x); torch.tensor(x.shape)
        torch.rnn_tanh(x[..., None], x[:1, :, None], [x.new_ones(1, 1)] * 2, False, 1, 0.0, False, False, False)
        torch.rnn_relu(x[..., None], x[:1, :, None], [x.new_ones(1, 1)] * 2, False, 1, 0.0, False, False, False)
        torch.gru(x[..., None], x[:1, :, None], [x.new_ones(3, 1)] * 2, False, 1, 0.0, False, False, False)
        torch.lstm(x[..., None], [x[:1, :, None]] * 2, [x.new_ones(4, 1)] * 2, False, 1, 0.0, False, False, False)
        fused_encoder_layer(torch, x)
        x.split([1, x.size(1) - 1], 1); aten.split_with_sizes(x, [x.size(0), 0]); x.repeat(1, 2).chunk(2, 1)
        torch.cat(x.chunk(3, 1), 1); torch.cat(x.split(2)); torch.stack(x.unbind(), 1); x.chunk(3)[0]
        aten.unbind(x[None])
        x.split(2, 1)[-1]; torch.cat([x, torch.tensor([])]); torch.outer(x[0], x[:, 0])
        torch.meshgrid(x[0], x[:, 0], x[0, 0], indexing='xy'); torch.meshgrid([x[0], x[:, 0]], indexing='ij')""",
    "x=a,b n": """x[n:]; x[:n]; x[n : n + 2]; x[:, ::n]; x[n]; x.reshape(n, -1); x.reshape(n, x.size(1))
        x.expand(n, x.size(1)); x.broadcast_to((n, 2, 2)); x.narrow(1, 0, n); x.topk(n); x.split(n)[0]
        torch.zeros(n, 2); torch.ones((n,)); torch.empty(size=[n]); torch.rand(n); torch.randn(2, n)
        torch.full((n,), 1.5); torch.arange(n); torch.arange(x.size(0), n, -2); torch.arange(1, x.size(0), n)
        torch.arange(0, n, 0.5); torch.linspace(0, 1, n); F.pad(x, (n, 0)); torch.scalar_tensor(n)""",
    "x=a,b y=i:c,d": """x[y]; x[:, y]; x[y, y]; x[None].expand(2, -1, -1)[y, :, y]; aten.index(x, [None, y])
        x.gather(1, y); x.index_select(1, y[0]); F.embedding(y, x); aten.embedding(x, y); F.one_hot(y, 3); F.one_hot(y)
        y[0].bincount(minlength=2); x.scatter(1, y, 1.0); x.scatter_add(1, y, x); x.scatter_reduce(1, y, x, 'sum')
        x.index_add(0, y[0], x); x.index_copy(0, y[0], x); x.index_fill(0, y[0], 1); x.repeat_interleave(y[0], 0)""",
    "x=a,b,4 y=c,4,2": """x.bmm(y); x @ y; torch.baddbmm(x[..., :2], x, y); torch.addmm(y[0, 0], x[0], y[0])
        F.scaled_dot_product_attention(x, y.mT, y.mT); x @ y[0, :, 0]; x[0, 0] @ y""",
    "x=a,2,b y=2": """F.layer_norm(x.mT, (2,), y); F.rms_norm(x.mT, (2,)); F.group_norm(x, 2, y); F.prelu(x, y)
        F.batch_norm(x, y, y); F.instance_norm(x); F.conv1d(x, y.expand(3, 2, 2), None, 2, 1, 2)
        F.conv1d(x, y.expand(3, 2, 2), padding='same'); F.max_pool1d(x, 3, 2, 1, ceil_mode=True); F.avg_pool1d(x, 2)
        F.adaptive_avg_pool1d(x, 3); F.interpolate(x, 5); F.interpolate(x, scale_factor=1.5)
        F.interpolate(x, scale_factor=0.7); F.pad(x, (1, 1), 'reflect')
        F.conv_transpose1d(x, y.expand(2, 3, 2), stride=3, dilation=2)""",
    "x=1,2,a,b y=3,2,2,2": """F.conv2d(x, y, stride=(1, 2), padding='valid'); F.conv3d(x[:, :, None], y[:, :, None])
        F.max_pool2d(x, 2, dilation=2); F.max_pool3d(x, 2); F.avg_pool2d(x, 2, 3, 1, True); F.avg_pool3d(x, 2)
        F.adaptive_avg_pool2d(x, (None, 2)); F.adaptive_avg_pool3d(x, 1)
        F.grid_sample(x, x.permute(0, 3, 2, 1)); F.conv_transpose2d(x, y.transpose(0, 1), None, 2, 1, 1)
        F.conv_transpose3d(x[:, :, None], y[:2, :, None], groups=2)""",
}
SAME_SHAPE = """Identity Dropout Dropout1d Dropout2d Dropout3d AlphaDropout ReLU ReLU6 LeakyReLU PReLU ELU SELU GELU
    SiLU Mish Softplus Hardswish Hardsigmoid Hardtanh Sigmoid Tanh Softmax LogSoftmax"""
LAYERS = {
    "x=a,b,4": "; ".join(f"nn.{name}()(x)" for name in SAME_SHAPE.split())
    + """; nn.Linear(4, 3)(x); nn.modules.linear.NonDynamicallyQuantizableLinear(4, 3)(x); nn.LayerNorm(4)(x)
        nn.RMSNorm(4)(x); nn.RNN(4, 3, 2)(x); nn.GRU(4, 3, batch_first=True, bidirectional=True)(x)
        nn.LSTM(4, 3, proj_size=2)(x); nn.LSTM(4, 3)(x[0]); nn.TransformerEncoderLayer(4, 2, 4)(x)
        nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4), 1)(x)""",
    "x=a,b,4 y=c,b,4": """nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True)(x, y, y)
        nn.MultiheadAttention(4, 2, batch_first=True)(x, x, x, average_attn_weights=False)[0]
        nn.MultiheadAttention(4, 2, batch_first=True)(x, x[:, :1], x[:, :1], average_attn_weights=False)
        nn.MultiheadAttention(4, 2)(x, y, y, need_weights=False); nn.TransformerDecoderLayer(4, 2, 4)(x, y)
        nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 4), 1)(x, y); nn.Transformer(4, 2, 1, 1, 4)(x, y)""",
    "x=a,4": "nn.RNNCell(4, 3)(x); nn.GRUCell(4, 3)(x[0]); nn.LSTMCell(4, 3)(x)",
    "x=i:a,b": "nn.Embedding(3, 4)(x)",
    "x=a,2,b": """nn.GroupNorm(1, 2)(x); nn.BatchNorm1d(2)(x); nn.SyncBatchNorm(2)(x); nn.InstanceNorm1d(2)(x)
        nn.Conv1d(2, 3, 2, 2, 1, padding_mode='reflect')(x); nn.MaxPool1d(2, ceil_mode=True)(x); nn.AvgPool1d(3, 2)(x)
        nn.AdaptiveAvgPool1d(2)(x); nn.Upsample(scale_factor=2)(x); nn.ConvTranspose1d(2, 3, 3, 2, 1, 1)(x)""",
    "x=1,2,a,b": """nn.BatchNorm2d(2)(x); nn.BatchNorm3d(2)(x[..., None]); nn.InstanceNorm2d(2)(x)
        nn.InstanceNorm3d(1)(x); nn.Conv2d(2, 4, 3, padding='same', groups=2)(x); nn.Conv3d(1, 2, 2)(x)
        nn.MaxPool2d(3, 2, 1)(x); nn.MaxPool3d(2)(x); nn.AvgPool2d(2, ceil_mode=True)(x); nn.AvgPool3d(2)(x)
        nn.AdaptiveAvgPool2d(1)(x); nn.AdaptiveAvgPool3d((1, None, 2))(x); nn.UpsamplingBilinear2d(size=(3, 4))(x)
        nn.UpsamplingNearest2d(scale_factor=(2, 0.5))(x); nn.ConvTranspose2d(2, 4, 2, groups=2)(x)
        nn.ConvTranspose3d(1, 2, 2, dilation=2)(x)""",
}
OF_OTHER_PACKAGES = {"torchvision::nms", "_grouped_mm", "grouped_mm", "cuda"}


def lines_of(table):
    return [(inputs, call.strip()) for inputs, calls in table.items() for call in re.split("[;\n]", calls)]


def arguments(inputs, sizes):
    for each in inputs.split():
        kind, _, axes = each.partition("=")[2].rpartition(":")
        shape = [sizes.get(axis) if axis.isalpha() else int(axis) for axis in axes.split(",") if axis]
        yield sizes["n"] if each == "n" else torch.randint(2, shape) if kind == "i" else torch.randn(shape)


class _Layers:
    """Stands for `torch.nn`, and makes each layer that is called a leaf of the graph."""

    def __init__(self, root, tracer, path="nn"):
        self.root, self.tracer, self.path = root, tracer, path

    def __getattr__(self, name):
        return _Layers(self.root, self.tracer, f"{self.path}.{name}")

    def __call__(self, *args, **kwargs):
        if self.path:
            self.root.layer = eval(self.path)(*(self.root.layer if type(x) is _Layers else x for x in args), **kwargs)
            return _Layers(self.root, self.tracer, "")
        return self.tracer.create_proxy("call_module", "layer", args, kwargs)


class _Functions:
    """Stands for `torch`, so that a factory is a node too."""

    def __init__(self, tracer):
        self.tracer = tracer

    def __getattr__(self, name):
        found = getattr(torch, name)
        record = lambda *args, **kwargs: self.tracer.create_proxy("call_function", found, args, kwargs)
        return record if callable(found) else found


def graph_of(inputs, call):
    graph, root = fx.Graph(), nn.Module()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    names = {each[0]: fx.Proxy(graph.placeholder(each[0]), tracer) for each in inputs.split()}
    result = eval(call, {**globals(), **names, "nn": _Layers(root, tracer), "torch": _Functions(tracer)})
    graph.output(result.node)
    return fx.GraphModule(root, graph).eval()


def fused_encoder_layer(torch, x):
    attention, dense = (x.new_ones(6, 2), x.new_ones(6)), (x.new_ones(2, 2), x.new_ones(2))
    rest = *attention, *dense, False, False, 1e-5, *[x.new_ones(2)] * 4, *dense, *dense
    return torch._transformer_encoder_layer_fwd(x[..., None].repeat(1, 1, 2), 2, 1, *rest)


def faults(inputs, call):
    """What is false or missing, with notes that are made once, for all sizes."""
    letters = sorted({*re.findall(r"\b[a-dn]\b", inputs)})
    watcher, returned = Watcher(graph_of(inputs, call)), 0
    dims = {letter: torch.export.Dim(letter) for letter in "abcd"}
    declared = [
        [*map(dims.get, re.split("[=:]", each)[-1].split(","))] if each != "n" else None for each in inputs.split()
    ]
    astfx.propagate_shapes(watcher.module, tuple(arguments(inputs, dict.fromkeys(letters, 4))), dynamic_shapes=declared)
    sizes = {1: range(8), 2: (0, 1, 2, 3, 4, 7), 3: (0, 1, 2, 3), 4: (0, 1, 2)}[len(letters)]
    for point in itertools.product(*((-1, *sizes) if letter == "n" else sizes for letter in letters)):
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
            watcher(*arguments(inputs, dict(zip(letters, point))))
            returned += 1
    return watcher.false[:1] + [f"{node} has no note" for node in watcher.missing[:1]] + ["never ran"] * (not returned)


@pytest.fixture
def answered(monkeypatch):
    """The keys of the rules that have given an answer."""
    found = set()

    def spy(key, rule, *args, **kwargs):
        result = rule(*args, **kwargs)
        found.add(key)
        return result

    for key, rule in RULES.items():
        monkeypatch.setitem(RULES, key, lambda *args, _key=key, _rule=rule, **kw: spy(_key, _rule, *args, **kw))
    return found


@pytest.mark.parametrize(("table", "kind"), [(CALLS, str), (LAYERS, type)], ids=["operators", "layers"])
@torch.no_grad()
def test_every_rule_is_true_at_all_sizes(answered, table, kind):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {call: problems for inputs, call in lines_of(table) if (problems := faults(inputs, call))}
    assert found == {}
    assert {key for key in RULES if isinstance(key, kind)} - answered <= OF_OTHER_PACKAGES


def test_a_false_rule_is_noticed(monkeypatch):
    monkeypatch.setitem(RULES, "getitem", lambda call, x, index: x.sized((2, x.shape[1])))
    assert "is noted as" in faults("x=a,b", "x[:2]")[0]


@pytest.mark.parametrize(
    "call",
    [
        "x.diagonal()",
        "x.diag()",
        "x.diff()",
        "torch.kron(x, x)",
        "torch.fft.rfft(x)",
        "x.unique()",
        "torch.linalg.qr(x)",
        "x.tensor_split([2], 1)",
        "F.unfold(x[None, None], 2)",
        "nn.ReflectionPad1d(1)(x)",
    ],
)
def test_an_operator_without_a_rule_is_true_at_all_sizes(monkeypatch, call):
    asked, result = [], Kernels.result
    monkeypatch.setattr(Kernels, "result", lambda *args: asked.append(args) or result(*args))
    assert faults("x=a,b", call) == [] and asked
