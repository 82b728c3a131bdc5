"""Ways of writing that are common in model libraries: enums, lazy tables, starred calls and class defaults."""

import enum

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import astfx
from tests.capture.comparing import POSITIVE, agree, defined, operations


class Sign(enum.Enum):
    NEGATIVE = 0
    POSITIVE = 1


class Lenient(enum.Enum):
    NEGATIVE = 0
    POSITIVE = 1

    @classmethod
    def _missing_(cls, value):
        return cls.POSITIVE


def test_finding_a_member_by_a_computed_value_is_not_opaque():
    def model(x):
        return x * 2 if Sign(int(x.sum() > 0)) is Sign.POSITIVE else x - 1

    agree(model, strict=True)


def test_an_enum_with_a_fallback_of_its_own_is_opaque():
    def model(x):
        return x * 2 if Lenient(7 * int(x.sum() > 0)) is Lenient.POSITIVE else x - 1

    agree(model, notes=["opaque"])


FILLS_A_TABLE = """
KERNELS = {}

def model(x):
    try:
        if "double" not in KERNELS:
            KERNELS["double"] = torch.add
        return KERNELS["double"](x, x).view(2, 4)
    except RuntimeError as error:
        raise ValueError("not eight elements") from error
"""


def test_a_table_that_a_library_fills_inside_try_stays_out_of_the_graph(tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    graph = agree(defined(installed, FILLS_A_TABLE), strict=True)
    assert "add" in operations(graph) and "setitem" not in operations(graph)


def test_a_handler_of_the_users_sees_how_far_the_body_has_filled_a_table(tmp_path):
    source = """
STAGES = {}

def model(x):
    try:
        STAGES["began"] = "yes"
        return x.view(2, 4)
    except RuntimeError:
        return x + len(STAGES)
"""
    graph = astfx.symbolic_trace(defined(tmp_path, source), example_args=(POSITIVE,))
    assert_close(graph(torch.zeros(3)), torch.ones(3))


class NotesItsInput(nn.Module):
    input_dtype = None

    def __init__(self):
        super().__init__()
        self.dtype = None  # the graph leaves it out, and its name and value resemble the default's

    def forward(self, x):
        self.input_dtype = x.dtype
        return x * 2


@pytest.mark.parametrize("place", [lambda module: module, nn.Sequential], ids=["root", "child"])
def test_verify_does_not_take_a_class_default_for_another_attribute(place):
    model = place(NotesItsInput())
    graph = astfx.symbolic_trace(model, example_args=(POSITIVE,))
    assert astfx.verify(graph, model, (POSITIVE,)).status == "agrees"


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


def test_too_few_starred_arguments_in_an_arm_are_the_models_own_error():
    def model(x):
        if x.sum() > 1000:
            return Pair(*[x])[0]
        return Pair(*[x, x * 2])[1]

    graph = agree(model, strict=True)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'second'"):
        graph(POSITIVE * 1000)
