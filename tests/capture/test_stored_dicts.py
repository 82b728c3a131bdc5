"""A dict that the model assigns to an attribute keeps its keys for as long as nothing can change it."""

import copy
import types

import pytest
from torch import nn

import astfx
from tests.capture.comparing import BATCHES, agree


def scaled(x, scale=1, shift=0):
    return x * scale + shift


class PassesThemOn(nn.Module):
    def forward(self, x):
        self.options = {"scale": x.mean()}
        while x.abs().max() > 1:
            x = scaled(x, **self.options).tanh() / 2
        return x


def test_keys_stay_known():
    graph = agree(PassesThemOn)
    graph(BATCHES[1])
    assert graph.options == {"scale": BATCHES[1].mean()}


@astfx.wrap
def add_shift(holder):
    holder.options["shift"] = 3


def changed_here(model, options, x):
    options["shift"] = 3


def changed_in_an_arm(model, options, x):
    if x.sum() > 0:
        options["shift"] = 3


def changed_by_untraced_code(model, options, x):
    add_shift(model.holder)


def changed_through_a_copy(model, options, x):
    copy.copy(model.holder).options["shift"] = 3


def changed_after_a_new_read(model, options, x):
    if x.sum() > 0:
        model.holder.options = {}
    model.holder.options["shift"] = 3


def changed_as_what_a_loop_carries(model, options, x):
    while x.max() > 2:
        options, x = {"scale": x.max()}, x / 2
    options["scale"] = x.min()


def assigned_twice(model, options, x):
    model.other = options


class Changes(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.holder = change, types.SimpleNamespace(options=None)

    def forward(self, x):
        self.holder.options = options = {"scale": x.mean()}
        self.change(self, options, x)
        return x * options["scale"] + options.get("shift", 0)


@pytest.mark.parametrize(
    "change",
    [
        changed_here,
        changed_in_an_arm,
        changed_by_untraced_code,
        changed_through_a_copy,
        changed_after_a_new_read,
        changed_as_what_a_loop_carries,
    ],
)
def test_a_later_change_reaches_both_names(change):
    agree(Changes(change))


def test_two_attributes_hold_one_dict():
    graph = agree(Changes(assigned_twice))
    assert graph.other is graph.holder.options
