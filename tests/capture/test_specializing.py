"""`control_flow="specialize"`: the example's path, with guards."""

import contextlib

import pytest
import torch
from torch import nn

from astfx import GuardError, TraceError, symbolic_trace
from tests.capture.comparing import MIXED, NEGATIVE, POSITIVE, SMALL, agree, assert_same_calls, ramp, regions

CALLS = 0


def specialized(model, *calls):
    return agree(model, *calls, control_flow="specialize", notes=["specialized"])


def looping(x):
    for row in x:
        if row.sum() > 0:
            x = x + 1
    while x.abs().max() > 4:
        x = x / 2
    return x if len(x) > 1 and x.sum() > 0 else -x


@pytest.mark.filterwarnings("error::astfx.TraceWarning")
def test_specialize_gives_a_flat_guarded_graph():
    graph = symbolic_trace(looping, example_args=(POSITIVE,), control_flow="specialize")
    assert regions(graph) == []
    assert_same_calls(graph, looping, [POSITIVE, POSITIVE + 0.1])
    for other in (-POSITIVE, POSITIVE * 9, ramp(3, 4)):
        with pytest.raises(GuardError, match=r"test_specializing\.py:\d+"):
            graph(other)


def test_specialize_keeps_sizes_symbolic_where_nothing_tests_them():
    model = lambda x: x.view(len(x), 2, -1) if x.size(1) == 4 else x
    assert regions(agree(model, control_flow="specialize", notes=["specialized"])) == []


def test_specialize_leaves_the_model_and_the_generators_alone():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(4), 0

        def forward(self, x):
            self.calls += 1
            print("called")
            y = self.norm(x.add_(torch.rand(4)))
            return y if y.sum() < 100 else -y

    assert regions(agree(Model, POSITIVE, MIXED, control_flow="specialize", notes=["specialized"])) == []


def test_specialize_needs_an_example():
    with pytest.raises(TraceError, match="needs an example"):
        symbolic_trace(looping, control_flow="specialize")


def test_specializing_follows_the_draws_that_the_example_would_make():
    def model(x):
        for _ in range(8):
            if torch.rand(()) < 0.5:
                x = x + 1
        return x

    torch.manual_seed(0)
    graph = symbolic_trace(model, example_args=(torch.zeros(1),), control_flow="specialize")
    result = graph(torch.zeros(1))
    torch.manual_seed(0)
    assert 0 < result.item() == model(torch.zeros(1)).item() < 8


def second_row(x):
    y = x * 2
    try:
        y = y + 1
        y = y + x[1]
        if y.sum() > 0:
            y = y.sqrt()
    except KeyError:
        y = None
    except IndexError:
        if y.sum() > 0:
            y = -y
    else:
        y = y / 2
    finally:
        x.add_(1)
    return y


@pytest.mark.parametrize(("example", "alike", "unlike"), [(POSITIVE, ramp(3, 4), SMALL), (SMALL, SMALL * 2, POSITIVE)])
def test_the_handler_that_the_example_takes_is_guarded(example, alike, unlike):
    graph = specialized(second_row, example, alike)
    assert set(regions(graph)) == {"Try"}
    for other in (unlike, -99 * example):
        with pytest.raises(GuardError):
            graph(other.clone())


def test_a_manager_that_swallows_errors_is_kept():
    def model(x):
        with contextlib.suppress(IndexError):
            x = x[5]
        return x

    with pytest.raises(GuardError):
        specialized(model, torch.ones(2), torch.zeros(3))(torch.ones(6))


def test_an_outer_handler_takes_the_examples_error():
    def model(x):
        try:
            try:
                x = x[7]
            except ValueError:
                x = x * 3
            x = x + 1
        except IndexError:
            x = x - 1
        return x

    specialized(model, POSITIVE, NEGATIVE)


def test_the_example_runs_once_though_a_body_is_traced_twice():
    def model(x):
        try:
            x.add_(1)
            y = x[3] if x.max() < 4 else x
        except IndexError:
            y = -x
        return y if x.max() < 4 else y * 2

    specialized(model, POSITIVE, POSITIVE + 0.1)


def test_a_mode_and_a_value_are_tested_on_one_line():
    class Model(nn.Module):
        def forward(self, x):
            return x * 2 if self.training and x.sum() > 0 else x

    assert regions(specialized(Model, POSITIVE, ramp(3, 4))) == []


def test_the_example_runs_on_a_copy_of_a_global():
    def model(x):
        global CALLS
        CALLS += 1
        x = x * CALLS
        return x if CALLS < 3 else -x

    graph = symbolic_trace(model, example_args=(POSITIVE,), control_flow="specialize")
    assert CALLS == 0
    assert torch.equal(graph(POSITIVE), POSITIVE) and torch.equal(graph(POSITIVE), POSITIVE * 2)
    with pytest.raises(GuardError):
        graph(POSITIVE)


def count_call():
    global CALLS
    CALLS += 1
    return CALLS


def test_a_wrapped_function_runs_on_the_examples_globals(monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    options = {"example_args": (POSITIVE,), "control_flow": "specialize", "leaf_functions": [count_call]}
    graph = symbolic_trace(lambda x: x if count_call() == 1 else -x, **options)
    assert CALLS == 0 and torch.equal(graph(POSITIVE), POSITIVE)


def test_an_example_that_the_model_fails_on_is_refused():
    with pytest.raises(TraceError, match=r"the example fails before it: IndexError"):
        symbolic_trace(lambda x: x if x[9].sum() > 0 else -x, example_args=(POSITIVE,), control_flow="specialize")


def test_the_example_runs_in_the_models_own_modes():
    class Model(nn.Linear):
        def forward(self, x):
            with torch.set_grad_enabled(bool(x.sum() < 0)):
                y = super().forward(x)
                y = y + 1 if y.requires_grad else y
                y = y * 2 if torch.is_grad_enabled() else y
            z = super().forward(x)
            return y, z + 1 if z.requires_grad else z

    assert regions(specialized(Model(4, 4), POSITIVE, ramp(3, 4))) == []
    assert regions(specialized(Model(4, 4), NEGATIVE, -POSITIVE)) == []


def test_an_outer_handler_sees_what_an_inner_body_has_assigned():
    def model(x):
        count = 0
        try:
            try:
                count += 1
                x = x + 1
            except ValueError:
                pass
            x = x[7]
        except IndexError:
            pass
        return x, count

    assert specialized(model, POSITIVE, NEGATIVE)(POSITIVE)[1] == 1
