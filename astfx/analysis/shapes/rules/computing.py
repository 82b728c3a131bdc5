"""Elementwise operations, reductions and products."""

from __future__ import annotations

from collections.abc import Sequence

from astfx.analysis.shapes.rules.call import Call, axes, flag, rule
from astfx.analysis.shapes.sizes import Size
from astfx.analysis.shapes.values import Abstract, NoAnswer, TensorValue


@rule("pointwise masked_fill floor_divide polar complex multiply divide subtract true_divide isclose")
def pointwise(call: Call, *args: Abstract, **kwargs: Abstract) -> Abstract:
    shapes = [each.shape for each in (*args, *kwargs.values()) if type(each) is TensorValue]
    return call.typed(call.broadcast(*shapes))


@rule("""to type_as float double half bfloat16 long int short bool byte char cpu cuda contiguous clone detach data
    softmax log_softmax _softmax cumsum cumprod cummax logcumsumexp sort argsort tril triu flip roll normalize dropout
    dropout1d dropout2d dropout3d zeros_like ones_like empty_like full_like rand_like randn_like bernoulli
    gumbel_softmax
    hardswish hardsigmoid hardtanh leaky_relu relu6 elu selu celu mish softplus softsign log_sigmoid _to_copy alias
    scatter scatter_add scatter_reduce index_add index_copy index_fill type""")
def same_shape(call: Call, x: TensorValue, *args: Abstract, **kwargs: Abstract) -> Abstract:
    return call.typed(x.shape)


@rule("layer_norm rms_norm group_norm batch_norm instance_norm prelu")
def normalization(call: Call, x: TensorValue, *args: Abstract, **kwargs: Abstract) -> Abstract:
    if any(type(each) is TensorValue and each.dtype != x.dtype for each in (*args, *kwargs.values())):
        raise NoAnswer
    return call.like(x, x.shape)


def _reduced(call: Call, x: TensorValue, dim: Abstract, keepdim: Abstract) -> Abstract:
    if isinstance(dim, (tuple, list)) and not dim:
        raise NoAnswer  # some operators take this for all axes, and others for none
    gone = range(x.rank) if dim is None else axes(dim, x.rank)
    return call.typed([1 if at in gone else size for at, size in enumerate(x.shape) if flag(keepdim) or at not in gone])


@rule("sum mean amax amin prod any all argmax argmin logsumexp nansum nanmean count_nonzero")
def reduction(call: Call, x: TensorValue, dim: Abstract = None, keepdim: bool = False, **options: Abstract) -> Abstract:
    return _reduced(call, x, dim, keepdim)


@rule("max min")
def extreme(call: Call, x: TensorValue, dim: Abstract = None, keepdim: bool = False) -> Abstract:
    return pointwise(call, x, dim) if type(dim) is TensorValue else _reduced(call, x, dim, keepdim)


@rule("var std var_mean std_mean")
def moment(
    call: Call, x: TensorValue, dim: Abstract = None, unbiased: bool = True, keepdim: bool = False, **options: Abstract
) -> Abstract:
    return _reduced(call, x, dim, keepdim)


@rule("norm linalg_vector_norm")
def norm(
    call: Call, x: TensorValue, p: Abstract = 2, dim: Abstract = None, keepdim: bool = False, **options: Abstract
) -> Abstract:
    return _reduced(call, x, dim, keepdim)


def _product_shape(call: Call, a: TensorValue, b: TensorValue) -> list[Size]:
    return [*call.broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())]


@rule("matmul mm bmm")
def matmul(call: Call, a: TensorValue, b: TensorValue) -> Abstract:
    return call.typed(_product_shape(call, a, b))


@rule("addmm baddbmm")
def add_product(call: Call, bias: TensorValue, a: TensorValue, b: TensorValue, **scales: Abstract) -> Abstract:
    return call.typed(_product_shape(call, a, b))


@rule("outer")
def outer(call: Call, a: TensorValue, b: TensorValue) -> Abstract:
    return call.typed([*a.shape, *b.shape])


@rule("linear")
def linear(call: Call, x: TensorValue, weight: TensorValue, bias: Abstract = None) -> Abstract:
    if bias is not None and bias.rank > 1:
        raise NoAnswer
    return call.typed([*x.shape[:-1], *weight.shape[:-1]])


@rule("_grouped_mm grouped_mm")
def grouped_product(call: Call, a: TensorValue, b: TensorValue, offs: Abstract = None, **options: Abstract) -> Abstract:
    """Its meta kernel takes only the dtypes that the GPU's takes."""
    if (a.rank, b.rank) != (2, 3) or options.get("out_dtype") is not None:
        raise NoAnswer
    return call.copied(a, (a.shape[0], b.shape[2]))


@rule("scaled_dot_product_attention")
def attention(
    call: Call, query: TensorValue, key: TensorValue, value: TensorValue, *args: Abstract, **options: Abstract
) -> Abstract:
    """On empty inputs torch gives the query's batch axes, whatever the others broadcast them to."""
    own = 3 if flag(options.get("enable_gqa", False)) else 2
    batch = call.broadcast(*(tensor.shape[:-own] for tensor in (query, key, value)))
    if not query.rank == key.rank == value.rank:
        raise NoAnswer
    is_filled = all(call.facts.at_most(1, size) for tensor in (query, key, value) for size in tensor.shape)
    sizes = [
        size if is_filled or size == of_query else call.facts.symbols.fresh(hint=call.facts.symbols.hint(size))
        for size, of_query in zip(batch, query.shape)
    ]
    return call.typed([*sizes, *query.shape[-own:-1], value.shape[-1]], query, key, value)


@rule("einsum")
def einsum(call: Call, equation: str, *operands: Abstract) -> Abstract:
    tensors: Sequence[TensorValue] = operands[0] if isinstance(operands[0], (tuple, list)) else operands
    inputs, output = equation.replace(" ", "").replace("...", ".").split("->")
    shapes: dict[str, list[Sequence[Size]]] = {".": []}
    for labels, tensor in zip(inputs.split(","), tensors, strict=True):
        rest = list(tensor.shape)
        for label in labels:
            count = tensor.rank - len(labels) + 1 if label == "." else 1
            shapes.setdefault(label, []).append([rest.pop(0) for _ in range(count)])
    return call.typed([size for label in output for size in call.broadcast(*shapes[label])])
