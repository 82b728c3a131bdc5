"""The operator table: what is matched, what is derived, and what an operator without a row gets."""

import functools
import operator
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from astfx.analysis.abstract import NOT_NONE
from astfx.analysis.operators import NO_ROW, Does, Form, row_of_attribute, row_of_function, row_of_method, table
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
