"""The rows that are written out. `row.Operator` explains the columns, and docs/architecture.md how to add a row.

Each operator is named once. A row of torch's lists only what torch's schemas and tags do not tell, and `derivation`
fills in the rest. It is found under its `aten` name from every spelling: `x.squeeze()`, `torch.squeeze(x)`,
`torch.ops.aten.squeeze.default(x)` and `torch.squeeze_copy(x)` share the row "squeeze". Another library's operator goes
by "namespace::name". All other functions are keyed by the object itself.
"""

from __future__ import annotations

import builtins
import math
import operator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from astfx.analysis.abstract import NOT_NONE
from astfx.analysis.operators import forms, kernels, result_types
from astfx.analysis.operators.row import Device, Does, Form, Metadata, Operator
from astfx.ir import checks, guards, modes, ops, root
from astfx.ir.nodes import PURE_FORMS
from astfx.torch_private import operators as private

Columns = dict[str, Any]
"""Some of the fields of an `Operator`, by name."""

OPERATION_ERRORS = (
    RuntimeError, NotImplementedError, torch.linalg.LinAlgError, torch.OutOfMemoryError,
    IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError, OverflowError,
)  # fmt: skip
"""What an operation of torch's or of Python's may raise."""

TORCH: dict[str, Columns] = {}
TENSOR_ATTRIBUTES: dict[str, str] = {}
"""For each attribute of tensors that has a row, the row's name."""
CONTAINER_METHODS: dict[str, Operator] = {}
FUNCTIONS: dict[int, tuple[object, Operator]] = {}
"""By the function's id. The function is kept too, so that no other can get that id."""

PURE_PYTHON: Columns = {
    "does": Does.NOTHING,
    "rank": Form.STATIC,
    "length": Form.STATIC,
    "ignores_flags": True,
    "raises": OPERATION_ERRORS,
}
"""Where a row of Python's own starts from."""


def _torch(names: str, **columns: object) -> None:
    Operator(names, **columns)  # type: ignore[arg-type]  # a misspelled column fails here, and not at its first use
    for name in names.split():
        if TORCH.setdefault(name, columns) is not columns:
            raise ValueError(f"{name} has two rows")


def _attributes(names: str, **columns: object) -> None:
    _torch(names, **{"does": Does.NOTHING, "meta": kernels.attribute, "rank": Form.STATIC, **columns})
    TENSOR_ATTRIBUTES.update({name: name for name in names.split()})


def _functions(*functions: object, **columns: object) -> None:
    for function in functions:
        row = Operator(getattr(function, "__name__", ""), **{**PURE_PYTHON, **columns})
        if FUNCTIONS.setdefault(id(function), (function, row))[1] is not row:
            raise ValueError(f"{row.name} has two rows")


def _of(module: ModuleType, names: str) -> list[object]:
    return [getattr(module, name) for name in names.split()]


STATIC, VARIABLE = Form.STATIC, Form.VARIABLE
_STATISTICS = ("running_mean", "running_var")

# fmt: off

# What tensors tell about themselves
_READ: Columns = {"does": Does.NOTHING, "is_fresh": True, "is_droppable": True}
_torch("size", result_rule=result_types.size, length=STATIC, reads=Metadata.SIZE, **_READ)
_torch("numel nelement", result=int, reads=Metadata.SIZE, **_READ)
_torch("dim ndimension", result=int, reads=Metadata.RANK, **_READ)
_torch("is_floating_point is_complex", result=bool, reads=Metadata.DTYPE, **_READ)
_torch("element_size", result=int, reads=Metadata.DTYPE, **_READ)
TENSOR_ATTRIBUTES.update(shape="size", ndim="dim")
_attributes("dtype", result=torch.dtype, reads=Metadata.DTYPE, **_READ)
_attributes("device", result=torch.device, reads=Metadata.DEVICE, **_READ)
_attributes("is_cuda is_cpu is_meta is_mps is_xpu is_xla", result=bool, reads=Metadata.DEVICE, **_READ)
_attributes("is_sparse is_nested is_quantized is_mkldnn", result=bool, reads=Metadata.LAYOUT, **_READ)
_attributes("layout", result=torch.layout, reads=Metadata.LAYOUT, **_READ)
_attributes("requires_grad is_leaf", result=bool, is_droppable=True)
_attributes("T mT H mH data real imag", result=Tensor)

# Data that goes to Python
_torch("item", result=NOT_NONE, meta=kernels.reading_data, device=Device.NONE, is_fresh=True)
_torch("tolist", result=NOT_NONE, meta=kernels.reading_data, device=Device.NONE, length=VARIABLE)
_torch("numpy", result=NOT_NONE, meta=kernels.to_numpy, device=Device.NONE, rank=STATIC)
_torch("is_nonzero", meta=kernels.reading_data)

# Conversions and factories
_torch("to", result=Tensor, rank=STATIC, meta=kernels.to, device=Device.NAMED, ignores_flags=True)
_torch("type_as", rank=STATIC, device=Device.NAMED)
_torch("type", result=NOT_NONE, rank=STATIC, meta=kernels.cast, device=Device.NAMED)
_torch("float double half bfloat16 long int short bool byte char", result=Tensor, rank=STATIC)
_torch("cpu", result=Tensor, rank=STATIC, meta=kernels.first_operand, device=Device.CPU)
_torch("cuda", result=Tensor, rank=STATIC, meta=kernels.first_operand, device=Device.CUDA)
_torch("pin_memory", rank=STATIC, meta=kernels.first_operand)
_torch("from_numpy", result=Tensor, rank=STATIC, meta=kernels.from_numpy, device=Device.CPU)
_torch("tensor as_tensor", result=Tensor, rank=STATIC, device=Device.OF_DATA)
_torch("new new_tensor", result=Tensor, device=Device.FIRST)
_torch("zeros ones empty full arange eye linspace logspace rand randn randint randperm scalar_tensor", rank=STATIC)
_torch("zeros_like ones_like empty_like full_like rand_like randn_like randint_like", rank=STATIC)
_torch("new_zeros new_ones new_empty new_full view_as reshape_as expand_as", rank=STATIC, device=Device.FIRST)
_torch("promote_types can_cast", is_foldable=True)

# Views and rearrangements
_torch("view reshape expand", rank=forms.rank_of_reshape, meta=kernels.reshape)
_torch("cat concat concatenate", rank=forms.rank_of_concatenation)
_torch("flatten", rank=forms.rank_of_flatten)
_torch("squeeze", rank=forms.rank_of_squeeze)
_torch("""permute transpose t swapaxes swapdims movedim moveaxis unsqueeze unflatten narrow select contiguous detach
    flip roll repeat tile unfold broadcast_to view_as_real view_as_complex stack pad triu tril
    pixel_shuffle pixel_unshuffle""", rank=STATIC)
_torch("split split_with_sizes", rank=STATIC, length=forms.length_of_split, meta=kernels.split)
_torch("chunk", rank=STATIC, length=forms.length_of_chunk)
_torch("unbind tensor_split hsplit vsplit dsplit unsafe_chunk", rank=STATIC, length=VARIABLE)
_torch("unsafe_split unsafe_split_with_sizes", rank=STATIC, length=VARIABLE, is_fresh=False)
_torch("meshgrid broadcast_tensors", result=NOT_NONE, rank=STATIC, length=STATIC)
_torch("detach_", changes_shape=False)

# Indexing, and sizes that depend on data
_torch("gather index_select scatter scatter_add scatter_reduce index_add index_copy masked_scatter topk", rank=STATIC)
_torch("masked_fill masked_fill_ fill_ requires_grad_", rank=STATIC, ignores_flags=True)
_torch("where", rank=STATIC, length=STATIC, meta=kernels.sized_by_data, ignores_flags=True)
_torch("nonzero", result=NOT_NONE, rank=STATIC, length=STATIC)  # `as_tuple` is in no schema
_torch("unique unique_consecutive", result=NOT_NONE, rank=STATIC, length=STATIC, meta=kernels.sized_by_data)
_torch("argwhere masked_select bincount repeat_interleave one_hot", rank=STATIC)
_torch("index dequantize resize_as", is_fresh=False)  # their schemas hide that they may return an operand

# Reductions. Newer releases of torch tag them, and the older ones do not.
_torch("sum mean max min amax amin prod std var norm any all argmax argmin logsumexp", rank=forms.rank_of_reduction)
_torch("tensordot", rank=forms.rank_of_contraction)
_torch("cumsum cumprod argsort multinomial", rank=STATIC)

# The functions of layers. Those written in terms of others may hide an alias, so only these are trusted to be fresh.
_torch("""linear matmul conv1d conv2d conv3d layer_norm group_norm softmax log_softmax square adaptive_avg_pool2d
    max_pool2d""", rank=STATIC, is_fresh=True)
_torch("scaled_dot_product_attention", rank=forms.rank_of_attention, is_fresh=True)
_torch("addbmm_", changes_shape=True)  # it resizes an operand that only broadcasts to the result
_torch("""mm bmm addmm baddbmm outer conv_transpose1d conv_transpose2d conv_transpose3d rms_norm normalize glu prelu
    interpolate grid_sample avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool3d adaptive_avg_pool1d polar complex
    floor_divide hardswish log_sigmoid multiply divide subtract""", rank=STATIC)
_torch("einsum", result=Tensor, rank=STATIC)
_torch("upsample upsample_nearest upsample_bilinear", result=Tensor, rank=STATIC)
_torch("dropout", rank=STATIC, ignores_flags=True)
_torch("dropout1d dropout2d dropout3d gumbel_softmax", rank=STATIC, draws=True)
_torch("""multi_head_attention_forward lobpcg fractional_max_pool2d fractional_max_pool3d
    fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices""", draws=True)
_torch("batch_norm", rank=STATIC, is_fresh=True, ignores_flags=True, hidden_write=("training", _STATISTICS))
# The statistics that these return have a dtype that depends on the device.
_torch("native_batch_norm cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index",
    rank=VARIABLE, hidden_write=("training", _STATISTICS))
_torch("native_layer_norm native_group_norm _native_batch_norm_legit _batch_norm_with_update", rank=VARIABLE)
_torch("batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts",
    hidden_write=("input", _STATISTICS))
_torch("instance_norm", rank=STATIC, hidden_write=("use_input_stats", _STATISTICS))
_torch("embedding", rank=STATIC, hidden_write=("max_norm", ("weight",)))
_torch("embedding_bag", hidden_write=("max_norm", ("weight",)))
_torch("lstm gru rnn_tanh rnn_relu", meta=kernels.recurrent)
_torch("_pad_packed_sequence _pack_padded_sequence", meta=None, device=Device.MIXED)

# Methods that call back into Python, and those whose names other classes use for a write
_torch("""backward register_hook register_post_accumulate_grad_hook module_load apply_ map_ map2_
    triplet_margin_with_distance_loss""", does=Does.ANYTHING, meta=None, raises=None)
_torch("sort add", rank=STATIC, writes_other_receivers=True)
_torch("put resize", writes_other_receivers=True, is_fresh=False)

# The rest of torch
_functions(torch.Size, result=torch.Size, meta=kernels.as_is, is_droppable=True)
_functions(torch.device, result=torch.device, meta=kernels.as_is, is_foldable=True)
_functions(torch.finfo, result=NOT_NONE, meta=kernels.as_is, is_foldable=True, is_droppable=True)
_functions(torch.iinfo, result=NOT_NONE, meta=kernels.as_is, is_foldable=True)
_functions(Tensor, torch.FloatTensor, torch.LongTensor,
    result=Tensor, meta=kernels.as_is, rank=Form.GUARDED, device=Device.CPU)
_functions(nn.Parameter, torch.autograd.Variable, meta=kernels.first_operand, does=Does.ANYTHING)
_functions(torch.is_tensor, result=bool)
_functions(torch.is_storage, torch.typename)
_functions(*_of(torch, "sym_int sym_float sym_max sym_min sym_not sym_ite"))
_functions(nn.utils.rnn.pad_sequence, meta=kernels.as_is)
_functions(*_of(nn.utils.rnn, "pack_padded_sequence pack_sequence"), meta=kernels.as_is, device=Device.MIXED)
_functions(nn.utils.rnn.pad_packed_sequence, meta=kernels.pad_packed, device=Device.MIXED)
_functions(*private.ASSERTIONS, does=Does.KEEP_ORDER)
_functions(private.enter_autocast, private.exit_autocast, torch.set_grad_enabled, does=Does.SWITCH_MODE)

# Python's operators. They are fresh on tensors and numbers, and `Effects.is_fresh` sees to lists.
_PLAIN: Columns = {"meta": kernels.as_is, "is_foldable": True, "is_droppable": True}
_functions(*_of(operator, "eq ne lt le gt ge"), result_rule=result_types.comparison, is_fresh=True, **_PLAIN)
_functions(*_of(operator, "add sub truediv floordiv mod pow matmul neg"),
    result_rule=result_types.arithmetic, is_fresh=True, **_PLAIN)
_functions(operator.mul, result_rule=result_types.arithmetic, is_fresh=True, length=VARIABLE, **_PLAIN)
_functions(*_of(operator, "lshift rshift and_ or_ xor pos invert abs"), result_rule=result_types.arithmetic, **_PLAIN)
_functions(*PURE_FORMS, result_rule=result_types.arithmetic, meta=kernels.in_place_operator, length=VARIABLE,
    device=Device.FIRST, does=Does.WRITE_FIRST)
_functions(operator.getitem, result_rule=result_types.item, rank=forms.rank_of_item, length=forms.length_of_item,
    meta=kernels.index, is_foldable=True, is_droppable=True)
_functions(tuple.__getitem__, list.__getitem__, dict.__getitem__, vars)
_functions(operator.setitem, operator.delitem, operator.iconcat, does=Does.WRITE_FIRST)
_functions(operator.is_, operator.is_not, result=bool, raises=(), is_fresh=True, **_PLAIN)
_functions(operator.contains, result=bool, **_PLAIN)
_functions(operator.truth, result=bool, meta=kernels.reading_data)
_functions(operator.index, result=int, meta=kernels.reading_data, is_foldable=True)

# Python's builtins
_CONVERTS: Columns = {"meta": kernels.reading_data, "is_fresh": True, "is_foldable": True, "is_droppable": True}
_functions(bool, operator.not_, result=bool, **_CONVERTS)
_functions(int, result=int, **_CONVERTS)
_functions(float, result=float, **_CONVERTS)
_functions(len, result=int, reads=Metadata.SIZE, is_fresh=True, **_PLAIN)
_functions(getattr, result_rule=result_types.attribute, meta=kernels.attribute, is_foldable=True, is_droppable=True)
_functions(isinstance, result=bool, raises=(), is_fresh=True, **_PLAIN)
_functions(type, result=type, raises=(), meta=kernels.as_is, is_droppable=True)
_functions(min, max, result_rule=result_types.one_of_operands, **_PLAIN)
_functions(abs, result_rule=result_types.arithmetic, meta=kernels.as_is, is_foldable=True)
_functions(round, meta=kernels.as_is, is_foldable=True)
_functions(sum, divmod, pow, meta=kernels.as_is)
for _cls in (str, tuple):
    _functions(_cls, result=_cls, meta=kernels.as_is, is_foldable=True)
for _type in (list, range, slice):
    _functions(_type, result=_type, meta=kernels.as_is)
for _container in (dict, set):
    _functions(_container, result=_container)
_functions(sorted, result=list)
_functions(repr, format, result=str)
_functions(*_of(builtins, "issubclass hasattr callable any all"), result=bool)
_functions(*_of(builtins, "chr complex enumerate frozenset id iter ord reversed zip"))
_functions(setattr, delattr, next, does=Does.WRITE_FIRST, raises=None)
_functions(print, does=Does.KEEP_ORDER)

MATH: Columns = {**PURE_PYTHON, "meta": kernels.as_is, "is_foldable": True}
_functions(*_of(math, "ceil floor trunc gcd"), result=int, **MATH)
_functions(*_of(math, "sqrt exp log log2 log10 pow sin cos tan tanh fabs"), result=float, **MATH)
_functions(*_of(math, "isnan isinf isfinite"), result=bool, **MATH)

# The methods that change a built-in container. Their effect is all that is known of them.
for _name in (
    *"append appendleft extend extendleft insert pop popleft popitem remove discard clear update setdefault".split(),
    *"reverse rotate move_to_end __setitem__ __delitem__ __setattr__ __delattr__ __next__ __idiv__".split(),
    *(f"__{function.__name__}__" for function in (*PURE_FORMS, operator.iconcat)),
):
    CONTAINER_METHODS[_name] = Operator(_name, does=Does.WRITE_FIRST, raises=OPERATION_ERRORS)

# astfx's own nodes. One that calls unknown code, such as `ops.call`, has no row.
_functions(ops.choose, result_rule=result_types.one_of_operands, raises=None, **_PLAIN)
_functions(ops.text, result=str, raises=None, meta=kernels.as_is, is_foldable=True)
_functions(ops.sequence, result=NOT_NONE, raises=None, meta=kernels.as_is)
_functions(*_of(ops, "pick given_or closure imported sorting_order read_state rebuild array_view"), raises=None)
_functions(ops.present, ops.present_items, raises=None)
_functions(root.root_module, root.root_model, raises=None)
_functions(ops.class_position, result=int, meta=kernels.position, raises=())
_functions(ops.after, does=Does.KEEP_ORDER, raises=())
_functions(ops.has_state, result=bool, raises=())
_functions(ops.write_state, does=Does.WRITE_FIRST, raises=())
_functions(ops.delete_state, ops.refill, does=Does.WRITE_FIRST, raises=None)
_functions(modes.enter_mode, modes.exit_mode, does=Does.SWITCH_MODE, raises=())
_functions(checks.type_name, result=str)
_functions(*guards.FUNCTIONS, does=Does.KEEP_ORDER, raises=())  # no handler sees it
_functions(*_of(checks, "fail check check_not throw"), does=Does.KEEP_ORDER, raises=None)
_functions(checks.check_length, does=Does.KEEP_ORDER, raises=(ValueError, TypeError))
_functions(checks.check_index, result=int, meta=kernels.position, does=Does.KEEP_ORDER, raises=(IndexError, TypeError))
_functions(checks.check_key, result=int, meta=kernels.position, does=Does.KEEP_ORDER, raises=(KeyError, TypeError))
_functions(checks.handler_for, result=int, does=Does.KEEP_ORDER, raises=None)

# fmt: on
