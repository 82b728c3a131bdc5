"""The names in torch that stock torch.fx is known to handle. They are text, since the rewriter never imports torch."""

from __future__ import annotations

# Each hands a Proxy in its first argument to `__torch_function__`, which records the call.
OPERATIONS = frozenset(
    """
    abs acos add addcdiv addcmul addmm all amax amin any argmax argmin argsort asin atan atan2 baddbmm bmm cdist ceil
    chunk clamp clamp_max clamp_min clip clone cos cosh cross cumprod cumsum diag diag_embed diagonal div dot eq erf exp
    expm1 flatten flip floor full_like gather ge gt index_select isfinite isinf isnan le lerp log log10 log1p log2
    log_softmax logical_and logical_not logical_or logsumexp lt masked_fill masked_select matmul max maximum mean min
    minimum mm movedim mul nan_to_num narrow ne neg norm ones_like outer permute pow prod reciprocal relu
    repeat_interleave reshape roll round rsqrt sigmoid sign sin sinh softmax sort split sqrt square squeeze std sub sum
    swapaxes t tan tanh tile topk transpose tril triu unbind unflatten unsqueeze var view_as_complex view_as_real where
    zeros_like
    """.split()
)
# These look for a Proxy inside their first argument, and refuse one that stands for the whole sequence.
JOINS = frozenset("cat concat concatenate stack hstack vstack".split())
TENSOR_ATTRIBUTES = frozenset("shape ndim dtype device T mT real imag values indices".split())
CONSTANTS = frozenset(
    "bool uint8 int8 int16 int32 int64 int long float16 bfloat16 float32 float64 half float double complex64 "
    "contiguous_format channels_last pi e inf nan".split()
)
_NAMESPACES = frozenset({"torch.nn.functional", "torch.linalg", "torch.special", "torch.fft"})
_NOT_LAYERS = frozenset(
    "Module Sequential ModuleList ModuleDict Parameter ParameterList ParameterDict Buffer DataParallel "
    "UninitializedParameter UninitializedBuffer".split()
)


def is_operation(path: str) -> bool:
    """Whether this function of torch's becomes a node when its first argument is a Proxy."""
    namespace, _, name = path.rpartition(".")
    if namespace == "torch":
        return name in OPERATIONS
    # `fftfreq` takes a size and not a tensor, and a trailing underscore means in place.
    return namespace in _NAMESPACES and not name.endswith(("_", "freq"))


def is_leaf_layer(path: str) -> bool:
    """Whether a call of an instance of this class becomes one `call_module` node."""
    namespace, _, name = path.rpartition(".")
    return namespace == "torch.nn" and name[0].isupper() and name not in _NOT_LAYERS
