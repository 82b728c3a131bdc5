"""What a call that raises leaves behind, and what the handlers around it see."""

import contextlib
import math

import pytest
import torch
from torch import nn

import astfx
from tests.capture.comparing import (
    POSITIVE,
    SMALL,
    Cases,
    agree,
)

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


@contextlib.contextmanager
def forgiving():
    try:
        yield
    except IndexError:
        pass


@contextlib.contextmanager
def noting(log):
    try:
        yield
    finally:
        log.append("left")


@case
def variable_of_a_block_whose_error_a_generator_swallows(x):
    y = -x
    with forgiving():
        y = x * 2
        y = x[1]
    return y


@case.on((POSITIVE, []), (SMALL, []))
def variable_that_is_read_after_a_generator_has_cleaned_up(x, log):
    y = -x
    try:
        with noting(log):
            y = x[1]
    finally:
        log.append(y + 1)
    return y


@case
def exit_from_a_block_whose_error_a_generator_swallows(x):
    for _ in range(2):
        with forgiving():
            x = x[1]
            break
    with forgiving():
        return x[2]
    return -x


@case.on(POSITIVE, SMALL, -SMALL, -POSITIVE)
def finally_that_cancels_the_error_on_one_path(x):
    for _ in range(2):
        try:
            x = x + x[1]
        finally:
            if x.sum() > 0:
                continue
        x = x * 2
    return x


@case.on(POSITIVE, SMALL, -SMALL)
def finally_that_cancels_a_raise_on_one_path(x):
    try:
        raise ValueError("always")
    finally:
        if x.sum() > 0:
            return x * 2


@case
def inner_clauses_that_only_assign(x):
    y, stage = -x, "none"
    try:
        try:
            stage = "body"
            x = x[1]
        except IndexError:
            y = x
            raise
        finally:
            stage = "none"
    except IndexError:
        pass
    return y, stage


@case
def list_that_a_managed_block_changes(x):
    rows = []
    with forgiving():
        rows = [x[0]]
        rows.append(x[1])
    return rows


@pytest.mark.parametrize("example", [True, False])
def test_an_item_that_a_handler_yields_is_not_lost(example):
    def rows(x):
        try:
            y = x[1]
        except IndexError:
            yield x * 2
            raise
        yield y

    def model(x, log):
        for row in rows(x):
            log.append(row)

    agree(model, (POSITIVE, []), (SMALL, []), example=example, refused="a generator yields in an `except`")


def test_a_global_is_written_in_each_round_of_a_loop(monkeypatch):
    def model(x, n):
        global TOTAL
        for index in range(n):
            x = x + x[index]
            TOTAL += 1
        return x

    monkeypatch.setitem(globals(), "TOTAL", 0)
    graph = astfx.symbolic_trace(model)
    with pytest.raises(IndexError):
        graph(POSITIVE, 5)
    assert TOTAL == 2


@case
def variable_that_is_assigned_before_a_raise_in_a_managed_block(x):
    try:
        with forgiving():
            stage = "inside"
            x[1].sum()
            raise KeyError
    except KeyError:
        return x, stage
    return None


@case
def error_that_is_raised_again_inside_another_try(x):
    try:
        x = x[1]
    except IndexError:
        try:
            x = x + 1
            raise
        except ValueError:
            pass
    return x


@case
def variable_that_is_assigned_before_a_test_that_fails(x):
    stage, test = 0, x[:, 0] > 0
    try:
        stage = 1
        if test:
            stage = 2
    except RuntimeError:
        pass
    return stage


@case
def size_of_a_result_that_a_failing_body_leaves_unset(x):
    y = -x
    try:
        y = x[1] * 2
    finally:
        return y, y.size(0)


def test_a_global_is_written_in_a_loop_whose_error_is_swallowed(monkeypatch):
    def model(x, n):
        global TOTAL
        with forgiving():
            for index in range(n):
                TOTAL += 1
                x = x + x[index]
        return TOTAL

    monkeypatch.setitem(globals(), "TOTAL", 0)
    assert astfx.symbolic_trace(model)(POSITIVE, 5) == 3 == TOTAL


@case
def handler_that_fails_before_it_raises_again(x):
    try:
        return x[1]
    except IndexError:
        x.reshape(3, 3)
        raise


@astfx.wrap
def count_and_fail(x):
    global TOTAL
    TOTAL += 1
    return x[5]


def test_a_handler_sees_the_global_that_a_failing_wrapped_function_has_assigned(monkeypatch):
    def model(x):
        try:
            return count_and_fail(x)
        except IndexError:
            return TOTAL

    monkeypatch.setitem(globals(), "TOTAL", 0)
    assert astfx.symbolic_trace(model)(POSITIVE) == 1 == TOTAL


@case
class AttributeThatARaiseLeavesChanged(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.depth = 0

    def forward(self, x):
        self.depth += 1
        if x.sum() < 0:
            raise ValueError("negative")
        self.depth -= 1
        return x + self.depth


def first_row(x):
    try:
        yield x[0]
    except IndexError:
        return


@pytest.mark.parametrize("example", [True, False])
def test_a_generator_does_not_catch_the_errors_of_its_consumer(example):
    def model(x):
        total = 0
        for row in first_row(x):
            total = total + row + x[1]
        return total

    agree(model, POSITIVE, SMALL, example=example, refused="yields inside a `try` or `with` that reacts to errors")


@case
def unused_division(x):
    1 / (len(x) - 3)
    return x


@case
def duck_typing(x):
    found = []
    for value in (x, len(x), x.shape, x.sum()):
        try:
            found.append(len(value))
        except TypeError:
            found.append(getattr(value, "ndim", None))
        try:
            iter(value)
        except TypeError:
            found.append("not iterable")
    return found


@case
def errors_of_plain_values(x):
    try:
        return {2: "a"}[len(x)], [1, 2][len(x) - 1], math.log(x.sum().item())
    except LookupError as error:
        return type(error).__name__


@case
def handler_around_unused_values(x):
    try:
        x.shape[len(x) - 1]
        int(x.sum().log())
    except (IndexError, ValueError):
        return None
    return x


@case
def arm_fails_before_it_raises(x):
    if len(x) > 2:
        x = x[100]
        raise KeyError("never reached")
    return x


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_a_handler_does_not_eat_the_tracers_error():
    layers = nn.Sequential(nn.Tanh())

    def model(x):
        try:
            return layers[: len(x)](x)
        except BaseException:
            return x

    with pytest.raises(astfx.TraceError, match="a slice of modules"):
        astfx.symbolic_trace(model)


def test_tracing_inside_the_handler_of_a_refusal():
    def doubled(x):
        try:
            return x * 2
        finally:
            x.add_(1)

    try:
        raise astfx.TraceError("an earlier trace was refused")
    except astfx.TraceError:
        graph = astfx.symbolic_trace(doubled)
    x = torch.ones(1)
    assert graph(x).item() == 2 and x.item() == 2
