"""Ctrl-C, or a signal handler's exception, comes through as it is and leaves nothing changed."""

import random
import signal
import sys

import pytest
import torch

import astfx
from tests.capture import interrupting
from tests.capture.comparing import POSITIVE


@pytest.mark.parametrize("name", interrupting.MODELS)
def test_ctrl_c_leaves_nothing_changed(name):
    outcomes = [interrupting.harm(name, moment) for moment in interrupting.moments(name, 30)]
    assert sum(bool(struck) for _, struck in outcomes) >= 25
    assert [outcome for outcome in outcomes if outcome[0]] == []


def test_a_cleanup_that_is_interrupted_each_time_does_not_hold_up_the_others(monkeypatch):
    getstate = random.getstate

    def interrupted():
        if torch.is_autocast_enabled("cpu"):
            raise KeyboardInterrupt
        return getstate()

    traced = interrupting.Modes()
    before = interrupting.world(traced)["modes"]
    monkeypatch.setattr(random, "getstate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        astfx.symbolic_trace(traced, example_args=(POSITIVE,), control_flow="specialize")
    assert interrupting.world(traced)["modes"] == before


@pytest.fixture
def timeout():
    error = TimeoutError("too slow")

    def handler(*_):
        raise error

    previous = signal.signal(signal.SIGTERM, handler)
    yield error
    assert signal.signal(signal.SIGTERM, previous) is handler


def helper(x):
    try:
        y = x.cumsum(0).roll(7)
    except Exception:
        y = x
    return y if y.dim() == 2 and y.sum() > 0 else -y


def model(x):
    return helper(x) + 1


WAYS_IN = {
    "symbolic_trace": lambda: astfx.symbolic_trace(model, example_args=(POSITIVE,), control_flow="specialize"),
    "Tracer": lambda: astfx.Tracer(example_args=(POSITIVE,), control_flow="specialize").trace(model),
    "decorator": lambda: astfx.trace(model, control_flow="specialize")(POSITIVE),
}


def signalled_in(function_name, action):
    def on_call(frame, event, _):
        if frame.f_code.co_name == function_name:
            sys.settrace(None)
            signal.raise_signal(signal.SIGTERM)

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        action()
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize("place", ["helper", "emit", "run_operator", "run_node", "_confined", "finish"])
def test_a_handlers_exception_comes_through_as_it_is(timeout, way, place):
    with pytest.raises(TimeoutError) as raised:
        signalled_in(place, WAYS_IN[way])
    assert raised.value is timeout
    assert timeout.args == ("too slow",)


def test_a_handlers_exception_is_no_failure_of_proxy_tracing(timeout):
    with pytest.raises(TimeoutError) as raised:
        signalled_in("helper", lambda: astfx.trace_with_fallback(model))
    assert raised.value is timeout


def test_a_decorated_call_does_not_go_on_in_eager_mode(timeout):
    calls = []
    decorated = astfx.trace(lambda x: (calls.append(1), x + 1)[1])
    with pytest.raises(TimeoutError):
        signalled_in("emit", lambda: decorated(POSITIVE))
    assert calls == []


def test_a_handlers_exception_is_no_difference_from_eager(timeout):
    slow = astfx.wrap(lambda x: (signal.raise_signal(signal.SIGTERM), x)[1])
    graph = astfx.symbolic_trace(lambda x: slow(x))
    with pytest.raises(TimeoutError):
        astfx.verify(graph, lambda x: x, (POSITIVE,))


def test_a_handlers_exception_comes_through_though_the_model_swallows_it(timeout):
    @astfx.wrap
    def stubborn(x):
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException:
            return -x
        return x

    with pytest.raises(TimeoutError):
        astfx.symbolic_trace(
            lambda x: x if stubborn(x).sum() > 0 else -x, example_args=(POSITIVE,), control_flow="specialize"
        )


def test_a_handler_that_does_not_raise_runs_once_and_changes_nothing():
    calls, graphs = [], []
    previous = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    try:
        signalled_in("emit", lambda: graphs.append(WAYS_IN["symbolic_trace"]()))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert calls == [1]
    assert torch.equal(graphs[0](POSITIVE), model(POSITIVE))
