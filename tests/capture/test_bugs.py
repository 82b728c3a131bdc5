"""A bug in astfx is named as one, and never passes for a limit of the model."""

import pytest
import torch

import astfx
from astfx.analysis.values import Values
from astfx.capture.builder.finishing import assembly
from astfx.capture.state.blame import InternalError

X = torch.ones(2, 3)


def scaled(x):
    return x * x.dim()


def guarded(x):
    try:
        return scaled(x)
    except Exception:
        return x


@pytest.fixture
def bug(monkeypatch):
    monkeypatch.setattr(Values, "rank_of", lambda *_: {}["planted"])


@pytest.mark.parametrize("model", [scaled, guarded])
def test_a_bug_is_fatal_in_the_tests(bug, model):
    with pytest.raises(InternalError, match="KeyError at astfx/.*planted"):
        astfx.symbolic_trace(model, example_args=(X,))


def test_a_user_is_told_that_it_is_a_bug(bug, monkeypatch):
    monkeypatch.delenv("ASTFX_FATAL_BUGS")
    with pytest.raises(astfx.TraceError, match="a bug in astfx, not a limit of the model") as refusal:
        astfx.symbolic_trace(scaled, example_args=(X,))
    assert "report it" in refusal.value.fix and isinstance(refusal.value.__cause__, KeyError)


def test_a_bug_that_can_be_worked_around_is_still_named(bug, monkeypatch):
    monkeypatch.delenv("ASTFX_FATAL_BUGS")
    with pytest.warns(astfx.TraceWarning, match="scaled: tracing met a bug in astfx"):
        graph = astfx.symbolic_trace(guarded, example_args=(X,))
    assert torch.equal(graph(X), X * 2)


def test_a_bug_in_finishing_the_graph_is_named_too(monkeypatch):
    monkeypatch.delenv("ASTFX_FATAL_BUGS")
    monkeypatch.setattr(assembly.Assembly, "finish", lambda self: [][0])
    with pytest.raises(astfx.TraceError, match="a bug in astfx.*IndexError"):
        astfx.symbolic_trace(scaled)
