"""What a call that raises leaves behind, and what the handlers around it see."""

import pytest
import torch

import astfx
from tests.capture.comparing import POSITIVE, SMALL, Cases, agree

case = Cases()
TOTAL = 0
LATE = None


def counting(x):
    global TOTAL
    TOTAL += 1
    try:
        y = x[1]
        TOTAL += 10
    finally:
        TOTAL += 100
    return y


@pytest.mark.parametrize("options", [{}, {"example_args": (POSITIVE,)}], ids=["blind", "example"])
def test_a_global_is_written_before_a_node_raises(monkeypatch, options):
    monkeypatch.setitem(globals(), "TOTAL", 0)
    graph = astfx.symbolic_trace(counting, **options)
    graph(POSITIVE)
    assert TOTAL == 111
    with pytest.raises(IndexError):
        graph(SMALL)
    assert TOTAL == 212


def test_a_global_that_only_one_path_defines(monkeypatch):
    def model(x):
        global LATE
        if x.sum() > 0:
            LATE = x * 2
        return x

    monkeypatch.delitem(globals(), "LATE")
    graph = astfx.symbolic_trace(model)
    graph(-POSITIVE)
    assert "LATE" not in globals()
    graph(POSITIVE)
    assert torch.equal(globals().pop("LATE"), POSITIVE * 2)


def test_deleting_a_global_is_refused():
    def model(x):
        global TOTAL
        del TOTAL
        return x

    with pytest.raises(astfx.TraceError, match="'TOTAL' outlives the call and is deleted"):
        astfx.symbolic_trace(model)


@pytest.mark.parametrize(("options", "message"), [({}, "got {} rows"), ({"example_args": (POSITIVE,)}, "got 2 rows")])
def test_an_error_on_every_path_has_a_readable_message(options, message):
    def model(x):
        raise ValueError(f"got {len(x)} rows")

    with pytest.raises(ValueError) as caught:
        astfx.symbolic_trace(model, **options)
    assert str(caught.value) == message


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
