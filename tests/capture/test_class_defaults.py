"""State whose first value comes from the module's class, which the graph's plain containers do not have."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import astfx
from tests.capture.comparing import BATCHES, POSITIVE, Cases, agree, assert_same_calls, regions

case = Cases()


@case
class Head(nn.Module):
    shape = None
    grid = torch.empty(0)

    def forward(self, x):
        if self.shape != x.shape:
            self.grid = torch.arange(x.shape[0]).unsqueeze(1)
            self.shape = x.shape
        return x + self.grid


@case
class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@case
class Inherited(nn.Sequential):
    def __init__(self):
        super().__init__(type("Derived", (Counter,), {"calls": 5})(), Counter(), Head())


@case
class GrowingList(nn.Module):
    seen = []

    def forward(self, x):
        self.seen = [*self.seen, x.shape[0]]
        return x * sum(self.seen)


@case
class Deleted(nn.Module):
    scale = 2

    def forward(self, x):
        y = x * self.scale
        if self.scale == 2:
            self.scale = 3
        else:
            del self.scale
        return y * self.scale, hasattr(self, "scale")


@case
class DeletedAtOnce(nn.Module):
    scale = 2

    def __init__(self):
        super().__init__()
        self.scale = 7

    def forward(self, x):
        y = x * self.scale
        if "scale" in vars(self):
            del self.scale
        return y


@case
class SoughtInDict(nn.Module):
    scale = 2

    def forward(self, x):
        if "scale" not in self.__dict__:
            self.scale = 5
            return x
        return x * self.scale


@case
class ResetCachedProperty(nn.Module):
    calls = 0

    @functools.cached_property
    def scale(self):
        return self.calls * 2

    def forward(self, x):
        self.calls += 1
        y = x * self.scale
        if self.calls % 2 == 0:
            self.scale = 10
        return y


@case
class PropertyOverItsOwnName(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = 1

    @property
    def level(self):
        return self.__dict__["level"] * 2

    @level.setter
    def level(self, value):
        self.__dict__["level"] = value

    def forward(self, x):
        self.level = self.level + 1
        return x * self.level


@case.each
def test_agrees(model, calls, options):
    agree(model, *calls, **options)


def test_plain_default_needs_no_branch():
    assert regions(agree(Counter)) == []


@pytest.mark.parametrize("model", [Head, Counter, Deleted])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_copy_of_the_graph(model, clone):
    graph = astfx.symbolic_trace(nn.Sequential(model()), example_args=(POSITIVE,))
    assert_same_calls(clone(graph), nn.Sequential(model()), BATCHES)


def test_class_attribute_that_changes_too():
    def make():
        class Shared(nn.Module):
            level = 1

            def forward(self, x):
                type(self).level += 1
                if x.sum() < 0:
                    self.level = 100
                return x * self.level

        return Shared()

    graph, eager = astfx.symbolic_trace(make()), make()
    assert all(torch.equal(graph(x), eager(x)) for x in (POSITIVE, POSITIVE, -POSITIVE, POSITIVE))


@pytest.mark.parametrize("model", [Head, Counter, Deleted, SoughtInDict])
def test_under_the_decorator(model):
    decorated, eager = astfx.trace(type("Decorated", (model,), {"forward": model.forward}))(), model()
    for x in BATCHES:
        torch.testing.assert_close(decorated(x), eager(x))
        assert [name in vars(decorated) for name in ("scale", "calls")] == [
            name in vars(eager) for name in ("scale", "calls")
        ]
