"""The work of tracing grows no faster than the model. These tests count work; the benchmark times it."""

import itertools
import logging
import random

import pytest
import torch
from torch import nn

import astfx
from astfx.capture.driver import progress
from astfx.capture.interpreter.control.loops import Loop
from benchmarks.speed.constructs import PROGRAMS, model_class

pytestmark = pytest.mark.filterwarnings("ignore::astfx.TraceWarning")

X = torch.ones(3, 4)
PLACES = [
    "specialized lines",
    "specialized branches",
    "opaque functions",
    "opaque layers",
    "memoized draws",
    "watched with statements",
]


def traced(model):
    return astfx.symbolic_trace(model, example_args=(X,))


def graphs(module):
    return [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]


def restarts(caplog, model):
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "astfx"):
        traced(model)
    return [record.getMessage() for record in caplog.records if "starts again" in record.getMessage()]


@pytest.mark.parametrize("construct", PROGRAMS)
def test_a_repeated_construct_gives_what_the_model_gives(construct, tmp_path):
    cls = model_class(construct, 6 if "nested" in construct else 40, tmp_path)
    graph, eager = traced(cls()), cls()
    for x in (X, X / 8, X * 3):
        random.seed(1)
        found = graph(x)
        random.seed(1)
        torch.testing.assert_close(found, eager(x))


@pytest.mark.parametrize("construct", [*PLACES, "cached properties", "lasting attributes"])
def test_more_places_take_no_more_attempts(construct, tmp_path, caplog):
    few, many = (len(restarts(caplog, model_class(construct, count, tmp_path)())) for count in (5, 50))
    assert few == many <= 8


@pytest.mark.parametrize("construct", PLACES)
def test_scouting_gives_the_graph_that_restarting_gives(construct, tmp_path, monkeypatch):
    cls = model_class(construct, 7, tmp_path)
    scouted = [each.code for each in graphs(traced(cls()))]
    monkeypatch.setattr(progress, "_RESTARTS_BEFORE_SCOUTING", 1000)
    assert scouted == [each.code for each in graphs(traced(cls()))]


def test_there_is_no_limit_on_attempts_that_make_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_RESTARTS_BEFORE_SCOUTING", 1000)
    assert len(restarts(caplog, model_class("memoized draws", 210, tmp_path)())) == 210


def test_the_log_says_why_tracing_started_again(tmp_path, caplog):
    (message,) = restarts(caplog, model_class("specialized lines", 1, tmp_path)())
    assert "specialized +1" in message and "a slice of modules" in message


def test_new_state_on_every_attempt_is_refused():
    class Renaming(nn.Module):
        def forward(self, x):
            setattr(self, names[0], x)
            return x

    class Renamer(astfx.Tracer):
        def is_leaf_module(self, module, path):
            names[0] = f"last_{next(numbers)}"
            return False

    names, numbers = [""], itertools.count()
    with pytest.raises(astfx.TraceError, match="does not settle"):
        Renamer().trace(nn.Sequential(Renaming()))


@pytest.mark.parametrize("construct", ["loops nested across calls", "loops with a break nested across calls"])
def test_a_nested_loop_is_traced_once_for_each_pass_around_it(construct, tmp_path, monkeypatch):
    passes, iteration = [], Loop.iteration
    monkeypatch.setattr(Loop, "iteration", lambda loop: passes.append(loop) or iteration(loop))
    traced(model_class(construct, 10, tmp_path)())
    assert 10 <= len(passes) <= 120  # without hints there are over 2,000


def test_one_call_of_a_helper_does_not_widen_the_loop_of_another():
    stack = nn.Sequential(nn.Tanh(), nn.ReLU())

    def helper(x, step):
        depth = 1
        while x.sum() < 20:
            x, depth = x + 1, depth + step
        return x, depth

    def model(x):
        while x.sum() < 30:
            x, _ = helper(x, 1)
            y, depth = helper(x, 0)
            x = x + stack[:depth](y)
        return x

    torch.testing.assert_close(astfx.symbolic_trace(model, strict=True)(X), model(X))


@pytest.mark.parametrize(
    "construct", ["early returns", "one more layer picked by each branch", "shuffled numbers", "sampled numbers"]
)
def test_the_nodes_and_their_arguments_grow_in_proportion(construct, tmp_path):
    def size(count):
        sizes = []

        class Counting(astfx.Tracer):
            def create_node(self, kind, target, args, kwargs, *rest, **more):
                sizes.append(1 + str(args).count(","))
                return super().create_node(kind, target, args, kwargs, *rest, **more)

        Counting().trace(model_class(construct, count, tmp_path)())
        return sum(sizes)

    assert size(200) <= 12 * size(20)
