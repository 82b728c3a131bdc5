"""However untraced code spells a write, traced code sees it, and what it provably leaves alone stays folded."""

import collections
import functools
import heapq
import importlib
import logging
import operator
import types

import numpy as np
import pytest
import torch
from torch import nn

import astfx
from tests.capture import counted_elsewhere
from tests.capture.comparing import POSITIVE, agree, operations, regions


class Meter:
    def __init__(self):
        self.total = 0

    def note(self):
        self.total += 1

    def __setitem__(self, key, value):
        self.total += value


class Leaf(nn.Module):
    inherited = 0

    def __init__(self, write):
        super().__init__()
        self.write, self.key = write, "count"
        self.count, self.sizes, self._meter = 0, [1, 3], Meter()
        self.log, self.table = [], {"rows": []}
        self._nested = types.SimpleNamespace(meters=[Meter()], array=np.zeros(2), mapping=collections.UserDict())

    @property
    def history(self):
        return self.log

    def forward(self, x):
        self.write(self)
        return x


class Reader(nn.Module):
    def __init__(self, write, is_leaf):
        super().__init__()
        self.leaf, self.is_leaf = Leaf(write), is_leaf

    def forward(self, x):
        leaf, nested = self.leaf, self.leaf._nested
        before = leaf.count
        x = leaf(x) if self.is_leaf else untraced(leaf.write, leaf, x)
        counts = (leaf.count, leaf.inherited, leaf._meter.total, nested.meters[0].total, getattr(leaf, "made", 0))
        lengths = (len(leaf.log), len(leaf.table["rows"]), len(nested.mapping), getattr(nested, "made", 0))
        return x * before, counts, lengths, float(nested.array[0])


@astfx.wrap
def untraced(write, owner, x):
    write(owner)
    return x


def through_dict(owner):
    owner.__dict__["count"] += 1


def through_alias(owner):
    seen = owner.log
    seen += [1]


def through_property(owner):
    seen = owner.history
    seen += [1]


def through_loop(owner):
    for rows in owner.table.values():
        rows += [1]


def through_display(owner):
    both = [owner.log, owner.table["rows"]]
    both[1] += [1]


def through_choice(owner):
    seen = owner.log if owner.count == 0 else []
    seen += [1]


def through_result(owner):
    seen = log_of(owner)
    seen += [1]


def log_of(owner):
    return owner.log


def through_special_method(owner):
    owner._meter[0] = 2


def over_a_class_default(owner):
    owner.inherited += 1


def into_an_array(owner):
    owner._nested.array[0] += 1


def into_a_user_dict(owner):
    mapping = owner._nested.mapping
    mapping[len(mapping)] = 0


def creates_an_attribute(owner):
    owner._nested.made = getattr(owner._nested, "made", 0) + 1


WRITES = {
    "setattr": lambda owner: setattr(owner, "count", owner.count + 1),
    "computed_name": lambda owner: setattr(owner, owner.key, owner.count + 1),
    "computed_new_name": lambda owner: setattr(owner, "".join(["ma", "de"]), 3),
    "object_setattr": lambda owner: object.__setattr__(owner, "count", owner.count + 1),
    "vars": lambda owner: vars(owner).update(count=owner.count + 1),
    "other_module": lambda owner: counted_elsewhere.bump(owner),
    "partial": functools.partial(counted_elsewhere.bump),
    "method": lambda owner: owner._meter.note(),
    "nested_object": lambda owner: owner._nested.meters[0].note(),
    "nested_list": lambda owner: owner.table["rows"].append(1),
    "unbound_method": lambda owner: list.append(owner.log, 1),
    "heap": lambda owner: heapq.heappush(owner.log, 1),
    "operator": lambda owner: operator.iadd(owner.log, [1]),
} | {
    each.__name__: each
    for each in (
        *(through_dict, through_alias, through_property, through_loop, through_display, through_choice, through_result),
        *(through_special_method, over_a_class_default, into_an_array, into_a_user_dict, creates_an_attribute),
    )
}


@pytest.mark.parametrize("is_leaf", [True, False], ids=["leaf", "wrapped"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_write_is_seen(write, is_leaf):
    graph, eager = astfx.symbolic_trace(Reader(write, is_leaf), leaf_modules=[Leaf]), Reader(write, is_leaf)
    for _ in range(3):
        torch.testing.assert_close(graph(POSITIVE), eager(POSITIVE))


def test_nonlocal():
    count = 0

    @astfx.wrap
    def step():
        nonlocal count
        count += 1

    def model(x):
        step()
        return x * count

    graph = astfx.symbolic_trace(model)
    assert [graph(1) for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("spelling", ["helper", "attribute"])
def test_global_of_another_module(monkeypatch, spelling):
    def by_attribute():
        counted_elsewhere.CALLS += 1

    step = astfx.wrap(by_attribute if spelling == "attribute" else lambda: counted_elsewhere.count_call())

    def model(x):
        step()
        return x * counted_elsewhere.CALLS

    monkeypatch.setattr(counted_elsewhere, "CALLS", 0)
    graph = astfx.symbolic_trace(model)
    assert [graph(1) for _ in range(3)] == [1, 2, 3]


def test_class_attribute():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return x

    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x) * Counting.calls + self[0].calls

    graph = astfx.symbolic_trace(Model(Counting()), leaf_modules=[Counting])
    assert [graph(1) for _ in range(3)] == [2, 4, 6]


class Appends(nn.Module):
    def forward(self, x, log):
        log += [1]
        return x


class HandsItsListToALeaf(nn.Module):
    def __init__(self):
        super().__init__()
        self.leaf, self.log = Appends(), []

    def forward(self, x):
        return self.leaf(x, self.log) * len(self.log)


def test_argument_of_a_leaf():
    agree(HandsItsListToALeaf, leaf_modules=[Appends])


@astfx.wrap
def add_axis(x):
    x.unsqueeze_(0)


def test_rank_changed_in_place():
    def model(x):
        y = x + 1
        add_axis(y)
        return y * y.dim() if y.ndim == 3 else y

    agree(model)


@astfx.wrap
def ordinary(owner, x, sizes):
    parts = []
    for part in torch.split(x, sizes, dim=1):
        part = part * owner.count
        part += 1
        part[:, 0] *= 2
        parts.append(part)
    shape = list(x.shape)
    shape[0] = -1
    out = torch.cat(parts, 1).view(shape)
    out += owner._meter.total + Meter().total + owner.config.width
    return out


class Config:
    def __init__(self, **settings):
        self.__dict__.update(settings)

    def __setattr__(self, name, value):
        super().__setattr__(name, value)


class Ordinary(Leaf):
    def __init__(self):
        super().__init__(None)
        self.config = Config(width=2)

    def forward(self, x):
        setattr(self, "last", x)
        return ordinary(self, x, self.sizes)


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.leaf = Ordinary()

    def forward(self, x):
        x = ordinary(self.leaf, self.leaf(x), self.leaf.sizes)
        for size in self.leaf.sizes:
            x = x * size if self.leaf.count + self.leaf._meter.total + self.leaf.config.width == 2 else x
        return x


def test_configuration_stays_folded():
    graph = agree(Configured, leaf_modules=[Ordinary])
    assert regions(graph) == []
    assert operations(graph) == ["leaf", "ordinary", "mul", "mul"]


LIBRARY = """
import copy


class Config:
    def __init__(self):
        self.depth, self.scale = 2, 3.0

    def variant(self, **settings):
        twin = copy.copy(self)
        for name in settings:
            setattr(twin, name, settings[name])
        return twin
"""


@astfx.wrap
def scaled_as_a_variant(config, x):
    return x * config.variant(scale=2.0).scale


def test_a_computed_write_in_a_librarys_method_leaves_the_model_folded(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "configuring.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    config = importlib.import_module("configuring").Config()

    def model(x):
        x = scaled_as_a_variant(config, x)
        for _ in range(config.depth):
            x = x + config.scale
        return x

    graph = astfx.symbolic_trace(model)
    assert [node.args[1] for node in graph.graph.nodes if node.target is operator.add] == [3.0, 3.0]
    assert graph(torch.ones(1)).item() == 8


LOGGER = logging.getLogger("untraced")


@astfx.wrap
def logs_and_assigns_by_name(settings, name, x):
    LOGGER.debug("level %s", getattr(LOGGER, "level", 0))
    setattr(settings, name, 2.0)
    return x


def test_loggers_do_not_become_state():
    settings = types.SimpleNamespace(scale=1.0)
    graph = astfx.symbolic_trace(
        lambda x: logs_and_assigns_by_name(settings, "scale", x) * settings.scale + LOGGER.level
    )
    assert graph(torch.ones(1)).item() == 2
    assert [node.args[1] for node in graph.graph.nodes if node.target is operator.add] == [0]
