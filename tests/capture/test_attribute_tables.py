"""Code that looks at all of an object's attributes at once, while the graph assigns some of them."""

import copy
import json

import pytest
import torch
from torch import nn

import astfx
from tests.capture.comparing import NEGATIVE, POSITIVE, agree

USES = {
    "len": lambda each: len(vars(each)),
    "truth": lambda each: 1 if vars(each) else 2,
    "values": lambda each: sum(vars(each).values()),
    "keys": lambda each: sum(len(key) for key in vars(each)),
    "keywords": lambda each: (lambda **given: sum(given.values()))(**vars(each)),
    "equal": lambda each: int(vars(each) == {"a": 1}),
    "dir": lambda each: int("b" in dir(each)),
}
COPIES = {
    "json": lambda each: len(json.dumps(vars(each))),
    "deepcopy": lambda each: sum(vars(copy.deepcopy(each)).values()),
}
CALLS = NEGATIVE, POSITIVE, NEGATIVE, POSITIVE


class Settings:
    def __init__(self):
        self.a = 1


class Changes(nn.Module):
    def __init__(self, use, change, is_local=False):
        super().__init__()
        self.settings, self.use, self.change, self.is_local = Settings(), use, change, is_local

    def forward(self, x):
        settings = Settings() if self.is_local else self.settings
        if x.sum() > 0:
            self.change(settings)
        return x + self.use(settings)


def increase(settings):
    settings.a += 50


def create(settings):
    settings.b = 5


def delete(settings):
    if hasattr(settings, "a"):
        del settings.a


@pytest.mark.parametrize("use", [*USES, *COPIES])
def test_the_values_are_those_of_this_call(use):
    agree(Changes((USES | COPIES)[use], increase), *CALLS)


@pytest.mark.parametrize("use", [*USES, *COPIES])
def test_an_object_of_this_call_has_the_attributes_of_its_path(use):
    agree(Changes((USES | COPIES)[use], create, is_local=True), *CALLS)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("change", [create, delete])
def test_attributes_that_come_or_go_between_calls_are_not_listed(use, change):
    with pytest.raises(astfx.TraceError, match="comes or goes between calls"):
        astfx.symbolic_trace(Changes(USES[use], change))


def test_a_keyword_that_two_dicts_give_is_an_error():
    def total(**given):
        return sum(given.values())

    traced = astfx.symbolic_trace(lambda a, b: total(x=1, **a, **b))
    assert traced({"y": torch.ones(())}, {"z": 2}) == 4
    for a, b in (({"y": 1}, {"y": 2}), ({"x": 1}, {})):
        with pytest.raises(TypeError, match="multiple values for a keyword argument"):
            traced(a, b)
