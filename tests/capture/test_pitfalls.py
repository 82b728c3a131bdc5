"""What has made earlier converters silently wrong."""

import functools
import importlib.util
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import astfx
from tests.capture.comparing import BATCHES, MIXED, POSITIVE, Cases, agree, assert_same_calls, defined, operations

case = Cases()


def _push(items, value):
    items.append(value)


@case
def mutation_through_an_alias_or_helper(x):
    items = []
    holder = {"alias": items}
    if x.sum() > 0:
        _push(holder["alias"], x)
    return len(items), items


@case
def arm_fails_before_it_raises(x):
    if len(x) > 2:
        x = x[100]
        raise KeyError("never reached")
    return x


def _reusing(x):
    x = x.clone()
    for _ in range(3):
        yield x
        x.mul_(2)


@case
def generator_changes_what_it_yielded(x):
    return sum(_reusing(x)), functools.reduce(torch.maximum, _reusing(x), -x), sum(n / 4 for n in range(3))


@case
def constants_are_made_anew(x):
    total, literal = torch.zeros(4), torch.tensor([1.0, 2.0])
    total += x[0]
    literal *= 2
    return total, literal, torch.rand(2), random.random()


@case
class ParametersReachedIndirectly(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.listed = [self.linear.bias]

    def forward(self, x):
        weight = self.linear.weight
        return (lambda: x @ weight)() + self.listed[0] + sum(p.norm() for p in self.parameters())


def test_such_parameters_are_read_by_name():
    graph = agree(ParametersReachedIndirectly)
    assert {node.target for node in graph.graph.find_nodes(op="get_attr")} == {"linear.weight", "linear.bias"}


@case
def augmented_assignment_is_in_place(x):
    y = x
    y += 1
    return x


@case
def mode_is_restored_when_the_body_raises(x):
    with torch.no_grad(), torch.autocast("cpu"):
        return x[1]


@case
def questions_are_about_the_value(x):
    n = x.size(0)
    return x is None, isinstance(n, int), hasattr(x, "node"), hasattr(n, "shape"), type(n) is int, f"{n}", repr(n)


@case
def shape_is_read_when_evaluated(x):
    before, rank = x.shape, x.dim()
    x.unsqueeze_(0)
    return before, rank, x.shape, x.dim()


def test_a_handler_does_not_eat_the_tracers_error():
    layers = nn.Sequential(nn.Tanh())

    def model(x):
        try:
            return layers[: len(x)](x)
        except BaseException:
            return x

    with pytest.raises(astfx.TraceError, match="a slice of modules"):
        astfx.symbolic_trace(model)


@case
def operands_run_once_or_not_at_all(x):
    a = 0 < x.add_(1).sum() < 30
    b = x.sum() > 25 and x.mul_(2).sum() > 0
    return a, b, x.sum() > 0 or x.sub_(3)


@case
def else_is_skipped_by_an_exit(x):
    for _ in range(2):
        try:
            if x.sum() > 20:
                break
            if x.sum() < 0:
                continue
        except KeyError:
            pass
        else:
            x += 1
    else:
        x *= 2
    return x


def _double_output(module, args, output):
    return output * 2


def _shift_input(module, args, kwargs):
    return (args[0] + 1,), kwargs


@case
class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), 0
        for module in (self, self.block, self.block[0]):
            module.register_forward_hook(_double_output)
            module.register_forward_pre_hook(_shift_input, with_kwargs=True)
        self.block[1].register_forward_hook(self.count)

    def count(self, module, args, output):
        self.seen += 1

    def forward(self, x):
        return checkpoint(self.block[0], x, use_reentrant=False) + (self.block(x) if x.sum() > 0 else x) * self.seen


@case
class BackwardHooks(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.linear.register_full_backward_pre_hook(lambda module, gradients: (gradients[0] * 3,))

    def forward(self, x):
        y = self.linear(x)
        y.register_hook(lambda gradient: gradient * len(x))
        return y


class _Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.__scale = 2

    def forward(self, x):
        return x * self.__scale if x.sum() > 0 else x


@case
class PrivateNames(_Base):
    def __init__(self):
        super().__init__()
        self.__scale = 5

    def forward(self, x):
        return [super(PrivateNames, self).forward(x) + self.__scale for _ in range(1)], super().forward(x)


@case
def bound_on_one_arm(x):
    if x.sum() > 0:
        y = x * 2
    if len(x) > 2:
        return x
    return y


@case
def read_while_unbound(x):
    if x.sum() > 0:
        y = x * 2
    return y


@case
def text_in_column_zero(x):
    def inner():
        return """a
b
        c"""

    return x * len(inner()), inner()


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_two_lambdas_on_one_line():
    first, second = (lambda x: x.sin()), (lambda x: x.cos())
    assert operations(agree(second)) + operations(agree(first)) == ["cos", "sin"]


def test_equal_text_keeps_its_own_globals_and_cells(tmp_path):
    source = "def make(n):\n    return lambda x: x * n + K\nK = {}\n"
    for constant in (1, 2):
        make = defined(tmp_path, source.format(constant), "make")
        for n in (3, 4):
            assert torch.equal(agree(make(n))(MIXED), MIXED * n + constant)


@pytest.mark.filterwarnings("ignore::astfx.TraceWarning")
def test_a_file_edited_since_import_never_gives_the_new_code(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def model(x):\n    return x + 1\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text("def model(x):\n    return x + 2\n")
    assert_same_calls(astfx.symbolic_trace(module.model, example_args=(POSITIVE,)), lambda x: x + 1, BATCHES)


def test_a_sum_over_a_generator_of_unknown_length_that_reuses_its_tensor_is_refused():
    def reusing(x):
        for _ in range(len(x)):
            yield x
            x.mul_(2)

    with pytest.raises(astfx.TraceError, match="a generator with effects"):
        astfx.symbolic_trace(lambda x: sum(reusing(x)))
