"""The columns that follow from torch's schemas and tags, and from the annotations of its Python functions."""

from __future__ import annotations

import sys
import types
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from astfx.analysis.abstract import NOT_NONE
from astfx.analysis.operators import kernels, schemas, settings, table
from astfx.analysis.operators.row import Device, Does, Form
from astfx.analysis.operators.table import Columns
from astfx.torch_private import operators
from astfx.torch_private.operators import Overload

_EFFECTS_OF_NAMESPACES = {"profiler": Does.SWITCH_MODE, "debugprims": Does.ANYTHING}
_NUMPY_HOMES = ("numpy", "numpy.linalg", "numpy.fft")
_NUMPY_WITH_EFFECTS = tuple(  # how their names start
    "copyto put place fill_diagonal save load from genfrom set apply vectorize piecewise nan_to_num info".split()
)
_ALWAYS_COPYING = frozenset(
    """where max min clip take_along_dim argsort argwhere concat concatenate vstack hstack dstack column_stack tile
    repeat_interleave fliplr flipud outer kron cross cdist tensordot std var isclose isfinite multiply divide subtract
    true_divide pad interpolate grid_sample normalize cosine_similarity one_hot relu6 selu prelu rms_norm instance_norm
    avg_pool1d max_pool1d max_pool3d conv_transpose1d conv_transpose2d conv_transpose3d""".split()
)
"""These are written in terms of others, but make a new tensor even where they have nothing to compute."""


def _has_tag(overloads: Sequence[Overload], *tags: str) -> bool:
    return any(tag.name in tags for overload in overloads for tag in overload.tags)


def without_copy_suffix(name: str) -> str:
    """`squeeze_copy` is `squeeze` with a copy after it, but `index_copy` is an operator of its own."""
    return name.removesuffix("_copy") if _has_tag(operators.aten_overloads(name), "view_copy") else name


def of_aten(name: str) -> Columns:
    """For one of torch's own operations. It may have no schema, as `F.normalize` has none."""
    overloads = schemas.tensor_overloads(name)
    columns: Columns = {
        "result": _result(name, overloads),
        "meta": kernels.as_is,
        "does": Does.AS_SCHEMA_SAYS,
        "is_fresh": name in _ALWAYS_COPYING or _is_fresh(name, overloads),
        "raises": table.OPERATION_ERRORS,
    }
    if _has_tag(overloads, "pointwise"):
        columns["rank"] = Form.STATIC
    if overloads and not any("[]" in kind for each in overloads for kind in _returns(each)):
        columns["length"] = Form.STATIC
    if _has_tag(overloads, "dynamic_output_shape"):
        columns["meta"] = kernels.sized_by_data
    if _has_tag(overloads, "data_dependent_output"):
        columns["meta"] = kernels.reading_data
    if schemas.is_in_place(name) and columns["result"] is Tensor:
        columns |= {"meta": kernels.first_operand, "rank": Form.STATIC, "device": Device.FIRST}
    columns["changes_shape"] = _has_tag(overloads, "inplace_view")
    return columns


def _returns(overload: Overload) -> tuple[str, ...]:
    return tuple(operators.type_text(each.type) for each in operators.schema(overload).returns)


def _result(name: str, overloads: Sequence[Overload]) -> type | None:
    """The type on which all spellings agree. One in Python may do more than the schema says, as `F.max_pool2d` does."""
    found: set[type | None] = set()
    for function in (vars(home).get(name) for home in (nn.functional, torch.functional)):
        if isinstance(function, types.FunctionType):
            if "boolean_dispatch" in function.__qualname__:  # a flag picks between one result and several
                found.add(NOT_NONE)
            elif "return" in function.__annotations__:
                found.add(Tensor if function.__annotations__["return"] in (Tensor, "Tensor") else None)
    # TorchScript registers operations on numbers, lists and dicts under the same names.
    on_tensors = [each for each in overloads if schemas.takes_tensor_first(each)]
    for returns in map(_returns, on_tensors or overloads):
        if returns in (("Tensor",), ("bool",)):
            found.add(Tensor if returns == ("Tensor",) else bool)
        else:
            found.add(NOT_NONE if len(returns) > 1 or returns == ("Tensor[]",) else None)
    return found.pop() if len(found) == 1 else NOT_NONE if found and None not in found else None


def _is_fresh(name: str, overloads: Sequence[Overload]) -> bool:
    """The schema of an operator that is written in terms of others may hide that it returns an operand."""
    if name.startswith("_") or "sparse" in name:
        return False
    plain = [each for each in overloads if not any(argument.is_out for argument in operators.schema(each).arguments)]
    plain = [each for each in plain if "name" not in str(each).rpartition(".")[2].lower()]  # torch 2.9 has named axes
    has_alias = any(result.alias_info for each in plain for result in operators.schema(each).returns)
    return bool(plain) and not has_alias and not any(map(operators.is_composite, plain))


def of_library(namespace: str) -> Columns:
    """For an operator that is registered outside `aten`. Its form comes from its own fake kernel, under a guard."""
    does = Does.ANYTHING if "c10d" in namespace else _EFFECTS_OF_NAMESPACES.get(namespace, Does.AS_SCHEMA_SAYS)
    return {"does": does, "meta": kernels.own_fake_kernel if does is Does.AS_SCHEMA_SAYS else None}


def of_function(function: object) -> Columns | None:
    """For the functions that are known by the module that they are in. None for any other."""
    name = getattr(function, "__name__", "") if isinstance(function, _LIBRARY_FUNCTIONS) else ""
    if _is_in(function, name, "math"):
        return table.MATH
    if _is_in(function, name, "_operator") and name != "call":
        return table.PURE_PYTHON
    if any(_is_in(function, name, home) for home in _NUMPY_HOMES):
        return {
            "does": Does.ANYTHING if name.startswith(_NUMPY_WITH_EFFECTS) else Does.WRITE_OUT,
            "meta": kernels.as_is if isinstance(function, np.ufunc) else None,
            "device": Device.NONE,
            "raises": table.OPERATION_ERRORS,
        }
    if isinstance(function, type(torch.FloatTensor)):  # a legacy constructor
        device = Device.CUDA if function.is_cuda else Device.CPU
        return {
            "result": Tensor,
            "does": Does.NOTHING,
            "meta": None if function.is_cuda else kernels.as_is,
            "device": device,
        }
    if isinstance(function, type) and issubclass(function, tuple) and "_fields" in vars(function):
        return table.PURE_PYTHON
    return settings.of_setting(function)


_LIBRARY_FUNCTIONS = (type, types.FunctionType, types.BuiltinFunctionType, np.ufunc, type(np.sum))


def _is_in(function: object, name: str, module: str) -> bool:
    """Not by `getattr`: NumPy warns when it is asked for a name such as `bytes`."""
    return module in sys.modules and vars(sys.modules[module]).get(name) is function
