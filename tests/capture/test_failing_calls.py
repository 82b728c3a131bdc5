"""What a call leaves behind, and what it raises, when one of its operations fails."""

import contextlib

import pytest
import torch
from torch import nn

from tests.capture.comparing import BATCHES, NEGATIVE, POSITIVE, Cases, agree, operations, ramp, regions

case = Cases()

FITS, MISFITS = ramp(4, 2), ramp(3, 2)
PRODUCTS = [(POSITIVE, FITS, []), (POSITIVE, MISFITS, []), (NEGATIVE, FITS, []), (NEGATIVE, MISFITS, [])]


class Recording:
    def __init__(self, log):
        self.log = log

    def __enter__(self):
        self.name = "manager"

    def __exit__(self, cls, error, traceback):
        self.log.append((self.name, error is None))


@contextlib.contextmanager
def recording(log):
    try:
        yield
    finally:
        log.append("generator")


@case.on(*PRODUCTS)
def a_stack_runs_its_callback(x, w, log):
    with contextlib.ExitStack() as stack:
        stack.callback(log.append, 1)
        return x @ w


@case.on(*PRODUCTS)
def a_stack_runs_only_what_it_has_by_then(x, w, log):
    with contextlib.ExitStack() as stack:
        stack.callback(log.append, 1)
        y = x @ w
        stack.callback(log.append, 2)
        y = y + 1
    return y


@case.on(*PRODUCTS)
def a_stack_suppresses(x, w, log):
    y = x
    with contextlib.ExitStack() as stack:
        stack.enter_context(Recording(log))
        stack.enter_context(contextlib.suppress(RuntimeError))
        y = x @ w
    return y


@case.on(*PRODUCTS)
def a_stack_of_all_sorts(x, w, log):
    with contextlib.ExitStack() as stack:
        for manager in (Recording(log), torch.no_grad(), recording(log), Recording(log)):
            stack.enter_context(manager)
        y = x @ w
    return y


@case.on(*PRODUCTS)
def a_stack_with_an_early_return(x, w, log):
    with contextlib.ExitStack() as stack:
        stack.enter_context(Recording(log))
        if x.sum() < 0:
            return x
        return x @ w


@case.on(PRODUCTS[0], PRODUCTS[2])
def a_stack_that_hands_its_callbacks_on(x, w, log):
    with contextlib.ExitStack() as stack:
        stack.callback(log.append, 1)
        y = x @ w
        later = stack.pop_all()
    log.append(0)
    later.close()
    return y


@case
def an_unused_size_that_does_not_exist(x):
    if x.sum() < 0:
        x.size(5)
    return x + 1


@case
def an_unused_item_of_a_shape_that_does_not_exist(x):
    if x.sum() < 0:
        x.shape[2]
    return x + 1


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_busy = False


@case.on(POSITIVE, NEGATIVE, POSITIVE)
class RaisesPastAHandlerWhileBusy(Busy):
    def forward(self, x):
        if self.is_busy:
            return x
        self.is_busy = True
        try:
            if x.sum() < 0:
                raise ValueError("negative")
        except KeyError:
            pass
        self.is_busy = False
        return x + 1


class ResetsInFinally(Busy):
    def forward(self, x):
        self.is_busy = True
        try:
            if x.sum() < 0:
                raise ValueError("negative")
        finally:
            self.is_busy = False
        return x + 1


@case.each
def test_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_an_attribute_that_finally_resets_is_no_state():
    assert operations(agree(ResetsInFinally, *BATCHES)) == ["guard_argument", "sum", "lt", "check_not", "add"]


def test_a_stack_whose_callbacks_show_nothing_leaves_no_region():
    def model(x):
        calls = []
        with contextlib.ExitStack() as stack:
            stack.callback(calls.append, 1)
            stack.enter_context(torch.no_grad())
            y = x * 2
        return y + len(calls)

    assert regions(agree(model, *BATCHES)) == []


def test_an_unused_size_that_the_example_has_leaves_no_node():
    def model(x):
        rows, _ = x.size(0), x.shape[1]
        return x / rows

    assert [name for name in operations(agree(model, *BATCHES)) if name != "guard_argument"] == ["size", "truediv"]


def test_an_error_keeps_the_cause_that_a_node_raised():
    def model(x, w):
        try:
            return x @ w
        except RuntimeError as error:
            raise ValueError("the sizes do not fit") from error

    graph = agree(model, (POSITIVE, FITS), (POSITIVE, MISFITS))
    with pytest.raises(ValueError, match="do not fit") as raised:
        graph(POSITIVE, MISFITS)
    assert "cannot be multiplied" in str(raised.value.__cause__)
