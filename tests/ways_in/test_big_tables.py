"""A decorated call checks the items of a table that its trace looked up, and all of a table that had any other use."""

import json
import logging

import numpy as np
import pytest
import torch
from torch import nn

import astfx
from astfx.decorator import keys

X = torch.ones(2)
SIZE = 100
GLOBAL = {}


def a_dict():
    return {index: index for index in range(SIZE)}


class Holder(nn.Module):
    def __init__(self, table, use):
        super().__init__()
        self.table = self.alias = table
        self.use = use

    def forward(self, x):
        return x * self.use(self)


def through_a_local(model):
    table = model.table
    return table[3]


def local_also_measured(model):
    table = model.table
    return table[3] + sum(table.values())


@pytest.fixture
def is_traced(caplog):
    """Makes a call, holds it against eager, and says whether it was traced."""

    def check(model):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "astfx"):
            found = model(X)
        torch.testing.assert_close(found, Holder.forward(model, X))
        return bool(caplog.records)

    return check


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (a_dict, lambda model: model.table[3]),
        (a_dict, lambda model: model.table.get(3, 0)),
        (a_dict, through_a_local),
        (lambda: list(range(SIZE)), lambda model: model.table[3 - SIZE]),
        (lambda: np.arange(SIZE), lambda model: int(model.table[3])),
        (lambda: np.ones((SIZE, 2)), lambda model: float(model.table[3].sum())),
        (lambda: GLOBAL.update(a_dict()) or GLOBAL, lambda model: GLOBAL[3]),
    ],
)
def test_only_the_item_that_was_read_is_checked(make, use, is_traced):
    model = astfx.trace(Holder(make(), use))
    assert is_traced(model)
    model.table[50] = -1
    assert not is_traced(model)
    model.table[3] = 7
    assert is_traced(model)


def test_a_member_that_was_missing_is_checked(is_traced):
    model = astfx.trace(Holder(set(range(SIZE)), lambda model: 2 if -1 in model.table else 3))
    assert is_traced(model)
    model.table.add(-2)
    assert not is_traced(model)
    model.table.add(-1)
    assert is_traced(model)


def test_a_container_inside_an_item_is_checked(is_traced):
    model = astfx.trace(Holder({**a_dict(), 3: [1]}, lambda model: sum(model.table[3])))
    assert is_traced(model)
    model.table[3].append(5)
    assert is_traced(model)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (a_dict, lambda model: model.table[3] + sum(model.table.values())),
        (a_dict, lambda model: model.table[3] + sum(model.alias.values())),
        (a_dict, lambda model: model.table[3] + sum(getattr(model, "TABLE".lower()).values())),
        (a_dict, lambda model: model.table[3] + len(json.dumps([model.table]))),
        (a_dict, lambda model: model.table[int(X.sum()) * 25]),
        (a_dict, local_also_measured),
        (lambda: list(range(SIZE)), lambda model: model.table[3] + (50 in model.table)),
        (lambda: list(range(SIZE)), lambda model: sum(model.table[40:60])),
        (lambda: np.arange(SIZE), lambda model: int(model.table[3] + model.table.sum())),
    ],
)
def test_any_other_use_reads_the_whole_table(make, use, is_traced):
    model = astfx.trace(Holder(make(), use))
    assert is_traced(model)
    model.table[50] = -1000
    assert is_traced(model)


def nested(depth, item):
    for _ in range(depth):
        item = [item]
    return item


def innermost(items):
    while isinstance(items[0], list):
        items = items[0]
    return items


def test_a_change_at_any_depth_is_seen(is_traced):
    model = astfx.trace(Holder(nested(30, 2), lambda model: innermost(model.table)[0]))
    assert is_traced(model)
    innermost(model.table)[0] = 5
    assert is_traced(model)


def test_arguments_are_told_apart_at_any_depth():
    old, new = (keys.key_of(("x",), (nested(2000, word),), {}) for word in "ab")
    assert keys.difference(old, new) == f"the value of argument x{'[0]' * 2000} changed from 'a' to 'b'"
