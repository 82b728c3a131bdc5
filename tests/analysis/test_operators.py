"""The operator table: what is matched, what is derived, and what an operator without a row gets."""

import functools
import operator
import re
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from astfx.analysis.abstract import NOT_NONE
from astfx.analysis.operators import (
    NO_ROW,
    Does,
    Form,
    derivation,
    row_of_attribute,
    row_of_function,
    row_of_method,
    table,
)
from astfx.analysis.operators.row import Operator
from astfx.ir import checks, modes, ops

aten = torch.ops.aten


@pytest.mark.parametrize(
    "spelling",
    [torch.squeeze, Tensor.squeeze, aten.squeeze, aten.squeeze.dim, torch.squeeze_copy, aten.squeeze_copy.dim],
)
def test_every_spelling_has_the_same_row(spelling):
    assert row_of_function(spelling) is row_of_method("squeeze")


def test_attributes_share_the_rows_of_their_methods():
    assert row_of_attribute("shape") is row_of_method("size") and row_of_attribute("ndim") is row_of_method("dim")


def test_an_operator_that_only_ends_in_copy_has_its_own_row():
    assert row_of_function(torch.index_copy).name == "index_copy"


def test_a_function_that_only_claims_to_be_torchs_has_no_row():
    assert row_of_function(functools.wraps(F.relu)(lambda x: (x, x))) is NO_ROW


def test_no_row_means_nothing_is_known():
    assert (NO_ROW.result, NO_ROW.meta, NO_ROW.raises) == (None, None, None)
    assert (NO_ROW.rank, NO_ROW.length, NO_ROW.does) == (Form.GUARDED, Form.GUARDED, Does.ANYTHING)


@pytest.mark.parametrize(
    ("function", "column", "expected"),
    [
        (torch.sin, "result", Tensor),
        (torch.equal, "result", bool),
        (torch.topk, "result", NOT_NONE),
        (F.max_pool2d, "result", NOT_NONE),
        (F.normalize, "result", Tensor),
        (torch.sin, "rank", Form.STATIC),
        (torch.cov, "rank", Form.GUARDED),
        (torch.linalg.qr, "length", Form.STATIC),
        (torch.gradient, "length", Form.GUARDED),
        (aten.unsqueeze_, "changes_shape", True),
        (torch.as_strided_, "changes_shape", True),
        (Tensor.add_, "changes_shape", False),
        (torch.sin, "is_fresh", True),
        (torch.t, "is_fresh", False),
        (np.add, "does", Does.WRITE_OUT),
        (np.save, "does", Does.ANYTHING),
        (operator.concat, "does", Does.NOTHING),
    ],
)
def test_columns_are_derived(function, column, expected):
    assert getattr(row_of_function(function), column) == expected


def test_each_row_of_torchs_names_something():
    homes = (aten, Tensor, torch, F)
    assert [name for name in table.TORCH if not any(hasattr(home, name) for home in homes)] == []


def test_an_operator_cannot_get_two_rows():
    with pytest.raises(ValueError, match="squeeze has two rows"):
        table._torch("squeeze", rank=Form.STATIC)


def test_stock_passes_are_told_of_each_of_astfxs_nodes_that_has_an_effect():
    helpers = {modes.depth, modes.unwind, modes.is_paired, modes.are_nested, checks.parts_of, checks.axis_text}
    own = [
        function
        for home in (checks, modes, ops)
        for name, function in vars(home).items()
        if isinstance(function, types.FunctionType) and function.__module__ == home.__name__ and name[0] != "_"
    ]
    graph = fx.Graph()
    kept = {function for function in own if graph.call_function(function).is_impure()}
    assert kept == {function for function in own if row_of_function(function).does is not Does.NOTHING} - helpers


def test_a_row_prints_only_what_differs_from_the_defaults():
    assert repr(Operator("kron", is_fresh=True, result=int)) == "Operator('kron', result=int, is_fresh=True)"


IDLE_CALLS = """torch.where(x > 0, x, x); x.max(0)[0]; x.min(x); x.clip(max=9); x.take_along_dim(i, 0); i.argsort()
    i.argwhere(); torch.concat([x]); torch.concatenate([x]); torch.vstack([x]); torch.hstack([x]); torch.dstack([x])
    torch.column_stack([x]); x.tile(()); x.repeat_interleave(1); x.fliplr(); x.flipud(); x[0, 0].outer(x[0, 0])
    x.kron(x); x.expand(1, 1, 3).cross(x.expand(1, 1, 3), 2); torch.cdist(x, x); torch.tensordot(x, x, 0)
    x.std(0, False); x.var(0, False); x.isclose(x); x.isfinite(); x.multiply(1); x.divide(1); x.subtract(0)
    x.true_divide(1); F.pad(x, (0, 0)); F.pad(x, (0, 0), 'circular'); F.interpolate(x, 1)
    F.interpolate(x, 1, mode='area'); F.grid_sample(x[None], x.expand(1, 1, 1, 2), align_corners=True); F.normalize(x)
    F.cosine_similarity(x, x); F.one_hot(i); F.relu6(x); F.selu(x); F.prelu(x, x[0, 0]); F.rms_norm(x, (1,))
    F.instance_norm(x.expand(1, 1, 2)); F.avg_pool1d(x, 1); F.max_pool1d(x, 1); F.max_pool3d(x[None], 1)
    F.conv_transpose1d(x, x); F.conv_transpose2d(x, x[None]); F.conv_transpose3d(x[None], x[None, None])"""


def test_operators_that_count_as_copying_do_so_where_they_have_nothing_to_compute():
    x, i = torch.ones(1, 1, 1), torch.zeros(1, 1, 1, dtype=torch.int64)
    for call in re.split(r"\s*[;\n]\s*", IDLE_CALLS):
        assert eval(call).untyped_storage().data_ptr() not in (x.data_ptr(), i.data_ptr()), call
    for name in derivation._ALWAYS_COPYING:
        assert f".{name}(" in IDLE_CALLS and row_of_function(getattr(F, name, None) or getattr(torch, name)).is_fresh
