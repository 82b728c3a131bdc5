"""What is decided for each kind of callee."""

import functools
import logging
import operator
import random
import textwrap

import numpy as np
import pytest
import torch
from torch import nn

import astfx
from astfx.capture.interpreter.calls.decisions import Decision
from astfx.capture.interpreter.calls.policy import Marks, decide


def helper(x):
    return x + 1


class Square(torch.autograd.Function):
    pass


class Callable:
    def __call__(self, x):
        return x


@pytest.mark.parametrize(
    ("callee", "decision"),
    [
        (helper, Decision.ENTER),
        (torch.add, Decision.RECORD),
        (torch.ops.aten.add.Tensor, Decision.RECORD),
        (nn.functional.relu, Decision.RECORD),
        (torch.Tensor.split, Decision.RECORD_METHOD),
        (Square.apply, Decision.RECORD_APPLY),
        (random.random, Decision.RECORD_DRAW),
        (random.randint, Decision.RECORD_DRAW),
        (len, Decision.BY_RULE),
        (locals, Decision.AS_IS),
        (np.sqrt, Decision.BY_ARGUMENTS),
        (textwrap.indent, Decision.ENTER_IF_NEEDED),
        (logging.getLogger().info, Decision.REPORT),
        (ValueError, Decision.HOLD),
        (Callable, Decision.CONSTRUCT),
        (Callable(), Decision.REDIRECT),
        (Callable().__call__, Decision.UNBIND),
        (nn.ReLU(), Decision.MODULE),
        ([].append, Decision.C_METHOD),
        (functools.partial(helper), Decision.PARTIAL),
        (functools.cache(helper), Decision.MEMOIZED),
        (operator.itemgetter(0), Decision.GETTER),
    ],
    ids=lambda value: value.name if isinstance(value, Decision) else "",
)
def test_a_callee_gets_its_decision(callee, decision):
    assert decide(callee, Marks()).decision is decision


def test_marks_come_before_entering():
    assert decide(helper, Marks(wrapped={id(helper)}))[:2] == (Decision.UNSEEN, "it is wrapped")
    assert decide(helper, Marks(opaque={helper.__code__: "it recurses"}))[:2] == (Decision.UNSEEN, "it recurses")


def test_the_log_says_what_was_decided_and_why(caplog):
    with caplog.at_level(logging.DEBUG, "astfx"):
        astfx.symbolic_trace(lambda x: helper(x))
    assert "helper: rewrite it and trace its body, since it is the model's own Python" in caplog.messages
