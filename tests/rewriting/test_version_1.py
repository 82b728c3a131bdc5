"""Files that `astfx rewrite` has written keep working."""

import inspect
from pathlib import Path

import pytest

from astfx.rewriting import rewrite, rewritten

STORED = Path(__file__).with_name("fixtures").joinpath("version_1.stored").read_text()
VARIABLES = ["last", "n", "rest", "scale", "squares"]
CALLS = [
    ("control", (0,), [-1]),
    ("control", (1,), [0]),
    ("control", (4,), [0, 2, 3, "all", 3, 2]),
    ("blocks", (0,), ("ZeroDivisionError", "finally")),
    ("blocks", (1,), [1, "finally"]),
    ("blocks", (2,), ("finally",)),
    ("expressions", (0,), (0, "zero", "edge", 0, 0, VARIABLES)),
    ("expressions", (2, 1), (2, 2, "mid", 4, 4, VARIABLES)),
    ("patterns", ((1, 2, 3, 4),), (1, [2, 3], 4)),
    ("patterns", ({"key": 1, "more": 2},), (1, {"more": 2})),
    ("patterns", (5,), 5),
    ("patterns", (-5,), "other"),
]


@pytest.mark.parametrize("name, arguments, expected", CALLS)
def test_it_runs_as_stored_and_with_stage_2(name, arguments, expected, load):
    function = load(STORED)[name]
    assert function(*arguments) == rewritten(function.__astfx_traceable__)(*arguments) == expected


def test_its_assert_raises(load):
    with pytest.raises(AssertionError, match="no number"):
        load(STORED)["expressions"](None)


def test_its_signature_is_the_users(load):
    function = load(STORED)["expressions"]
    assert str(inspect.signature(function)) == "(n, *rest, scale=2)"
    assert function(n=1, scale=7)[0] == 7


def test_it_is_not_rewritten_again():
    assert rewrite(STORED) == STORED
