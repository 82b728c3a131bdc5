"""The one walker has no depth limit, and ends on cycles."""

import collections
import types

import torch

from astfx import structures
from tests.capture.comparing import agree, ramp


def test_walk_goes_deeper_than_pythons_stack():
    nested = leaf = torch.ones(1)
    for _ in range(5000):
        nested = [nested]
    assert list(structures.walk(nested))[-1] is leaf


def test_walk_meets_each_reference_and_looks_inside_once():
    box = types.SimpleNamespace(item=1)
    box.itself = box
    assert [each is box for each in structures.walk(box)] == [True, False, True]


def test_walk_runs_none_of_the_objects_code():
    class Touchy(dict):
        def __getattribute__(self, name):
            raise AssertionError(name)

    assert list(structures.walk(Touchy(key=7)))[-2:] == ["key", 7]


def test_leaves_come_in_order():
    assert list(structures.leaves((1, [2, {"a": 3}], slice(4, None)))) == [1, 2, 3, 4, None, None]


def test_map_leaves_keeps_tuples_and_cycles():
    pair = collections.namedtuple("pair", "a b")
    items = [pair(1, 2)]
    items.append(items)
    twin = structures.map_leaves(items, lambda leaf: -leaf, {})
    assert type(twin[0]) is pair and twin[0] == (-1, -2) and twin[1] is twin is not items


def test_a_graph_value_is_found_at_any_depth():
    def model(x):
        nested = x
        for _ in range(30):
            nested = [nested]
        return f"{nested}"

    agree(model, ramp(2), ramp(3))


def test_a_cycle_among_settings_is_plain():
    settings = types.SimpleNamespace(scale=2)
    settings.parent = settings
    agree(lambda x: x * len(f"{settings}"), ramp(2), ramp(3))
