"""Files that `astfx rewrite` has written keep working."""

import functools
import inspect
import traceback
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


@pytest.mark.parametrize("name", ["control", "expressions"])
def test_decorators_see_the_users_file_parameters_and_globals(name, load):
    namespace = load(STORED)
    wrapper, function = namespace[name], namespace[name].__astfx_traceable__
    assert inspect.getsourcefile(wrapper) == namespace["__file__"]
    assert inspect.getfullargspec(wrapper) == inspect.getfullargspec(function)
    assert wrapper.__globals__ is namespace


def test_its_traceback_shows_the_users_lines(load):
    with pytest.raises(AssertionError) as caught:
        load(STORED)["expressions"](None)
    lines = [frame.line for frame in traceback.extract_tb(caught.tb) if frame.name == "expressions"]
    assert lines[0] == "@_fx.traceable" and lines[1].startswith("assert _fx.holds(")


def test_rewriting_sees_through_traceable_but_not_through_a_decorator_above_it(load):
    inner = load(STORED)["patterns"]

    @functools.wraps(inner)
    def outer(subject):
        return "outer", inner(subject)

    assert rewritten(inner).__code__ is rewritten(inner.__astfx_traceable__).__code__
    assert rewritten(outer)(5) == ("outer", 5)


def test_it_is_not_rewritten_again():
    assert rewrite(STORED) == STORED
