"""Convolutions, pooling and resizing, and the layers of torch.nn."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import nn

from astfx.analysis.shapes.rules.call import Call, flag, rule
from astfx.analysis.shapes.sizes import Size, floor_divide, tidy
from astfx.analysis.shapes.values import Abstract, NoAnswer, OneOf, TensorValue, of_tensor
from astfx.torch_private import operators


def _each(call: Call, setting: Abstract, count: int) -> list[Size]:
    """A setting that is given once for all axes, or for each."""
    sizes = call.integers([setting])
    return sizes * count if len(sizes) == 1 else sizes


def _windows(call: Call, sizes: Sequence[Size], *settings: Abstract, rounds_up: Abstract = False) -> list[Size]:
    """How often a window fits on each axis. The settings are its size, the stride, the padding and the dilation."""
    found = []
    for size, kernel, stride, padding, dilation in zip(
        sizes, *(_each(call, each, len(sizes)) for each in settings), strict=True
    ):
        room = tidy(size + 2 * padding - dilation * (kernel - 1) - 1)
        steps = floor_divide(tidy(room + stride - 1) if flag(rounds_up) else room, stride)
        if rounds_up:  # the last window has to start before the padding at the end
            steps = call.facts.least(steps, floor_divide(tidy(size + padding - 1), stride))
        found.append(tidy(steps + 1))
        call.require_at_least(found[-1], 1)
    return found


@rule("conv1d conv2d conv3d")
def convolution(
    call: Call,
    x: TensorValue,
    weight: TensorValue,
    bias: Abstract = None,
    stride: Abstract = 1,
    padding: Abstract = 0,
    dilation: Abstract = 1,
    groups: Abstract = 1,
) -> Abstract:
    count = weight.rank - 2
    if not call.facts.at_most(1, weight.shape[1]):
        raise NoAnswer  # without input channels there are no output channels either
    sizes: Sequence[Size] = x.shape[-count:]
    if padding != "same":
        sizes = _windows(call, sizes, weight.shape[2:], stride, 0 if padding == "valid" else padding, dilation)
    return call.like(weight, (*x.shape[: -count - 1], weight.shape[0], *sizes), weight, bias)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    call: Call,
    x: TensorValue,
    weight: TensorValue,
    bias: Abstract = None,
    stride: Abstract = 1,
    padding: Abstract = 0,
    output_padding: Abstract = 0,
    groups: Abstract = 1,
    dilation: Abstract = 1,
) -> Abstract:
    count = weight.rank - 2
    settings = (_each(call, each, count) for each in (stride, padding, output_padding, dilation))
    sizes = [
        tidy((size - 1) * step - 2 * border + spread * (kernel - 1) + extra + 1)
        for size, kernel, step, border, extra, spread in zip(x.shape[-count:], weight.shape[2:], *settings, strict=True)
    ]
    return call.like(weight, (*x.shape[: -count - 1], tidy(weight.shape[1] * groups), *sizes), weight, bias)


@rule("grid_sample")
def grid_sample(call: Call, x: TensorValue, grid: TensorValue, *rest: Abstract, **options: Abstract) -> Abstract:
    return call.like(x, (*x.shape[:2], *grid.shape[1:-1]))


@rule("max_pool1d max_pool2d max_pool3d")
def max_pool(
    call: Call,
    x: TensorValue,
    kernel_size: Abstract,
    stride: Abstract = None,
    padding: Abstract = 0,
    dilation: Abstract = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Abstract:
    if flag(return_indices):
        raise NoAnswer
    count = int(call.name[-2])
    stride = kernel_size if stride in (None, (), []) else stride
    sizes = _windows(call, x.shape[-count:], kernel_size, stride, padding, dilation, rounds_up=ceil_mode)
    return call.like(x, (*x.shape[:-count], *sizes))


@rule("avg_pool1d avg_pool2d avg_pool3d")
def average_pool(
    call: Call,
    x: TensorValue,
    kernel_size: Abstract,
    stride: Abstract = None,
    padding: Abstract = 0,
    ceil_mode: bool = False,
    *counting: Abstract,
    **options: Abstract,
) -> Abstract:
    return max_pool(call, x, kernel_size, stride, padding, 1, ceil_mode)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def adaptive_pool(call: Call, x: TensorValue, output_size: Abstract) -> Abstract:
    count = int(call.name[-2])
    wanted = output_size if isinstance(output_size, (tuple, list)) else [output_size] * count
    sizes = [old if new is None else call.integer(new) for old, new in zip(x.shape[-count:], wanted, strict=True)]
    return call.like(x, (*x.shape[:-count], *sizes))


@rule("interpolate")
def interpolate(
    call: Call,
    x: TensorValue,
    size: Abstract = None,
    scale_factor: Abstract = None,
    *rest: Abstract,
    **options: Abstract,
) -> Abstract:
    count = x.rank - 2
    if size is not None:
        return call.like(x, (*x.shape[:2], *_each(call, size, count)))

    def scaled(size: Size, factor: Abstract) -> Size:
        if type(factor) not in (int, float):
            return call.facts.symbols.fresh(hint=call.facts.symbols.hint(size))
        top, bottom = factor.as_integer_ratio()
        if type(size) is int or bottom > 1024:  # then the product in floating point may be rounded
            return int(size * factor) if type(size) is int else call.undecided("scaled", size, factor, hint=size)
        return floor_divide(tidy(size * top), bottom)

    factors = scale_factor if isinstance(scale_factor, (tuple, list)) else [scale_factor] * count
    return call.like(x, (*x.shape[:2], *map(scaled, x.shape[2:], factors)))


def _weights(layer: nn.Module) -> list[Abstract]:
    return [of_tensor(parameter) for parameter in layer.parameters()]


def _in_plain_precision(call: Call, layer: nn.Module, x: TensorValue, shape: Sequence[Size]) -> TensorValue:
    weights = _weights(layer)
    if any(weight.dtype != x.dtype for weight in weights):
        raise NoAnswer
    return call.like(weights[0] if weights else x, shape, *weights)


@rule(nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear)
def linear_layer(call: Call, layer: nn.Linear, x: TensorValue) -> Abstract:
    return _in_plain_precision(call, layer, x, (*x.shape[:-1], *layer.weight.shape[:-1]))


@rule(nn.Embedding)
def embedding_layer(call: Call, layer: nn.Embedding, indices: TensorValue) -> Abstract:
    return call.copied(of_tensor(layer.weight), (*indices.shape, layer.weight.shape[1]))


@rule(nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
def identity_layer(call: Call, layer: nn.Module, x: Abstract) -> Abstract:
    return x


@rule(
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
    *(nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.Sigmoid, nn.Tanh, nn.Softmax, nn.LogSoftmax),
    *(nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.TransformerEncoderLayer, nn.TransformerEncoder, nn.TransformerDecoderLayer, nn.TransformerDecoder),
)
def same_shape_layer(call: Call, layer: nn.Module, x: TensorValue, *rest: Abstract, **options: Abstract) -> Abstract:
    if not x.dtype.is_floating_point:
        raise NoAnswer
    return _in_plain_precision(call, layer, x, x.shape)


@rule(nn.Transformer)
def transformer_layer(
    call: Call, layer: nn.Module, src: TensorValue, tgt: TensorValue, *masks: Abstract, **options: Abstract
) -> Abstract:
    return same_shape_layer(call, layer, tgt)


@rule(nn.Conv1d, nn.Conv2d, nn.Conv3d)
def convolution_layer(call: Call, layer: nn.Conv2d, x: TensorValue) -> Abstract:
    bias = None if layer.bias is None else of_tensor(layer.bias)
    return convolution(call, x, of_tensor(layer.weight), bias, layer.stride, layer.padding, layer.dilation)


@rule(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
def transposed_convolution_layer(call: Call, layer: nn.ConvTranspose2d, x: TensorValue) -> Abstract:
    bias = None if layer.bias is None else of_tensor(layer.bias)
    settings = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
    return transposed_convolution(call, x, of_tensor(layer.weight), bias, *settings)


@rule(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
def pooling_layer(call: Call, layer: nn.MaxPool2d, x: TensorValue) -> Abstract:
    settings = operator.attrgetter("kernel_size", "stride", "padding")(layer)
    dilation, indices = getattr(layer, "dilation", 1), getattr(layer, "return_indices", False)
    return max_pool(call, x, *settings, dilation, layer.ceil_mode, indices)  # type: ignore[call-arg]


@rule(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
def adaptive_pooling_layer(call: Call, layer: nn.AdaptiveAvgPool2d, x: TensorValue) -> Abstract:
    return adaptive_pool(call, x, layer.output_size)


@rule(nn.Upsample, nn.UpsamplingBilinear2d, nn.UpsamplingNearest2d)
def upsampling_layer(call: Call, layer: nn.Upsample, x: TensorValue) -> Abstract:
    return interpolate(call, x, layer.size, layer.scale_factor)


@rule(nn.RNN, nn.GRU, nn.LSTM)
def recurrent_layer(call: Call, layer: Any, x: TensorValue, hx: Abstract = None) -> Abstract:
    """The fake kernel unrolls the sequence, which fixes its length."""
    directions, width = 1 + layer.bidirectional, layer.proj_size or layer.hidden_size
    batch = () if x.rank == 2 else (x.shape[0 if layer.batch_first else 1],)
    output, hidden, cell = (
        _in_plain_precision(call, layer, x, shape)
        for shape in [
            (*x.shape[:-1], directions * width),
            *((directions * layer.num_layers, *batch, size) for size in (width, layer.hidden_size)),
        ]
    )
    return output, (hidden, cell) if type(layer) is nn.LSTM else hidden


@rule("rnn_tanh rnn_relu gru lstm")
def recurrent_function(call: Call, x: TensorValue, hx: Abstract, weights: Abstract, *settings: Abstract) -> Abstract:
    """What a recurrent layer calls when it is entered. The fake kernel takes time for each step."""
    states, (_, _, _, _, is_bidirectional, _) = [hx] if type(hx) is TensorValue else list(hx), settings
    if x.rank != 3:
        raise NoAnswer  # a packed sequence
    output = call.like(x, (*x.shape[:2], tidy(states[0].shape[2] * (1 + flag(is_bidirectional)))), *states, *weights)
    return output, *(call.like(state, state.shape, x, *weights) for state in states)


@rule(nn.RNNCell, nn.GRUCell, nn.LSTMCell)
def recurrent_cell(call: Call, layer: nn.RNNCellBase, x: TensorValue, hx: Abstract = None) -> Abstract:
    hidden = _in_plain_precision(call, layer, x, (*x.shape[:-1], layer.hidden_size))
    return (hidden, hidden) if type(layer) is nn.LSTMCell else hidden


@rule(nn.MultiheadAttention)
def attention_layer(
    call: Call,
    layer: nn.MultiheadAttention,
    query: TensorValue,
    key: TensorValue,
    value: TensorValue,
    key_padding_mask: Abstract = None,
    need_weights: bool = True,
    attn_mask: Abstract = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Abstract:
    output = _in_plain_precision(call, layer, query, query.shape)
    if not flag(need_weights):
        return output, None
    along = int(query.rank == 3 and layer.batch_first)
    batch = query.shape[1 - along : 2 - along] if query.rank == 3 else ()
    heads = () if flag(average_attn_weights) else (layer.num_heads,)
    keys = tidy(key.shape[along] + int(layer.bias_k is not None) + int(layer.add_zero_attn))
    weights = output.sized((*batch, *heads, query.shape[along], keys))
    if along and query == key == value and not all(call.facts.at_most(1, size) for size in query.shape[:2]):
        return output, OneOf((weights, None))  # the fast path of self-attention gives no weights for an empty input
    return output, weights


@rule(operators.FUSED_ENCODER_LAYER)
def fused_encoder_layer(call: Call, x: TensorValue, *weights_and_settings: Abstract) -> Abstract:
    """The fast path of `nn.TransformerEncoderLayer`, which has no fake kernel in torch 2.9."""
    return call.like(x, x.shape).replace(requires_grad=False)
