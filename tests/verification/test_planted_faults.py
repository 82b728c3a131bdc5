"""`verify` finds each of these faults in a graph, and names the call and the line."""

import json
import operator
import random

import pytest
import torch
from torch import fx, nn

import astfx
from astfx.ir import checks, ops
from astfx.ir.regions import If, all_graphs

X = torch.linspace(0.5, 2, 8).view(2, 4)
LOG = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x).tanh()
        return y * 0.25


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block = nn.Linear(4, 4), Block()
        self.register_buffer("steps", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        if x.size(0) == 1:
            raise ValueError("needs a batch")
        self.steps.add_(1)
        self.calls += 1
        print("rows:", x.size(0))
        y = self.block(self.first(x)) + torch.rand(4)
        if x.sum() > 0:
            y = y + 11
        else:
            y = y - 12
        if x.mean() > 5000:
            y = y * 13
        if x.size(0) > 40:
            y = y * 14
        if not self.training:
            y = y * 15
        while x.abs().max() > 50:
            x, y = x / 16, y + 17
        return [y.sin(), y.detach() + x.flip(0), x.size(1)]


def traced(model):
    return astfx.symbolic_trace(model, example_args=(X,), training="both")


def node_where(graph, test):
    return next(node for each in all_graphs(graph) for node in each.graph.nodes if test(node))


def calling(graph, target):
    return node_where(graph, lambda node: node.target == target)


def constant(old, new):
    def plant(graph):
        node = node_where(graph, lambda node: any(type(each) is type(old) and each == old for each in node.args))
        node.update_arg(node.args.index(old), new)

    return plant


def dropped(target):
    def plant(graph):
        node = calling(graph, target)
        node.replace_all_uses_with(node.args[0])
        node.graph.erase_node(node)

    return plant


def replaced(target, function):
    def plant(graph):
        node = calling(graph, target)
        node.op, node.target = "call_function", function

    return plant


def swapped_arms(graph):
    region = next(each for each in graph.modules() if isinstance(each, If))
    region.then, region.orelse = region.orelse, region.then


def tuple_for_list(graph):
    output = graph.graph.output_node()
    output.args = (tuple(output.args[0]),)


def detached_tanh(x):
    return x.tanh().detach()


def steeper_tanh(x):
    return x.tanh() + (x - x.detach())


def doubled_sin(x):
    return x.sin().double()


def frozen_rand(size):
    return torch.full((size,), 0.5)


def wasteful_sin(x):
    random.random()
    return x.sin()


def flip_of_two_rows(x, axis):
    return torch.cat([x[1:], x[:1]])


def flip_in_place(x, axis):
    return x.copy_(x.flip(axis))


FAULTS = {
    # The fault, then what differs, on which call, and a part of the line at which the two part.
    "wrong constant": (constant(0.25, 0.251), "the result[0]", "the example", "return y * 0.25"),
    "swapped arms": (swapped_arms, "the result[0]", "the example", "y = y + 11"),
    "in the other arm": (constant(12, 2), "the result[0]", "the opposite signs", "y = y - 12"),
    "in a distant arm": (constant(13, 2), "the result[0]", "values around 10000", "y = y * 13"),
    "in an arm for long inputs": (constant(14, 2), "the result[0]", "size 41 in place of 2", "y = y * 14"),
    "in the other mode": (constant(15, 2), "the result[0]", "the example after eval()", "y = y * 15"),
    "in a loop that the example skips": (constant(17, 2), "the result[0]", "large", "y + 17"),
    "at another size": (replaced("flip", flip_of_two_rows), "the result[1]", "size 3 in place of 2", "x.flip(0)"),
    "frozen draw": (replaced(torch.rand, frozen_rand), "the result[0]", "the example", "torch.rand(4)"),
    "extra draw": (replaced("sin", wasteful_sin), "the next draw of Python's generator", "the example", "def forward"),
    "dropped write to a buffer": (dropped("add_"), "self.steps", "the example", "self.steps.add_(1)"),
    "dropped write to an attribute": (dropped(ops.write_state), "self.calls", "the example", "def forward"),
    "dropped print": (dropped(print), "what is printed", "the example", "def forward"),
    "dropped check": (dropped(checks.check_not), "the exception", "size 1 in place of 2", "raise ValueError"),
    "wrong error": (constant("ValueError", "KeyError"), "the exception", "size 1 in place of 2", "raise ValueError"),
    "wrong message": (constant("needs a batch", "no"), "the exception", "size 1 in place of 2", "raise ValueError"),
    "error of its own": (replaced("tanh", operator.index), "the exception", "the example", "self.linear(x).tanh()"),
    "lost gradient": (replaced("tanh", detached_tanh), "the result[0].requires_grad", "the example", "y * 0.25"),
    "wrong gradient": (replaced("tanh", steeper_tanh), "the gradient of first.weight", "the example", ""),
    "wrong container": (tuple_for_list, "the type of the result", "the example", "def forward"),
    "wrong dtype": (replaced("sin", doubled_sin), "the result[0]", "the example", "y.sin()"),
    "changed argument": (replaced("flip", flip_in_place), "argument 0", "the example", ""),
    "endless loop": (constant(16, 1), "the call", "large", ""),
}


def verified(plant):
    torch.manual_seed(0)
    model = Net()
    graph = traced(model)
    plant(graph)
    for each in all_graphs(graph):
        each.recompile()
    return astfx.verify(graph, model, (X,))


def test_the_graph_without_a_fault_agrees_and_runs_every_arm():
    report = verified(lambda graph: None)
    assert report.ok and report, report
    assert len(report.arms) == 9 and all(arm.ran for arm in report.arms)
    assert "Arms and loop bodies that ran: 9 of 9" in str(report)


@pytest.mark.parametrize(("plant", "what", "label", "line"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found(plant, what, label, line):
    report = verified(plant)
    assert not report.ok and not report and report.status == "differs"
    found = json.loads(json.dumps(report.to_dict()))["difference"]
    assert found["what"] == what and found["call"].startswith(label) and line in found["source"], report


def test_a_difference_names_its_module_and_gives_a_call_that_shows_it():
    report = verified(constant(0.25, 0.5))
    assert report.difference.module == "block" and torch.equal(report.difference.call.args[0], X)
    assert f"They part in the module block at {__file__}:{report.difference.location.line}" in str(report)
    assert verified(constant(12, 2)).difference.call.args[0].sum() < 0


def logs(x):
    LOG.append(x.size(0))
    return x


def scales(x, times):
    return x * times


def spreads(x):
    return x * 2


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return x * self.count


def stale_count(model):
    """It keeps the count, but multiplies by the first."""
    graph = astfx.symbolic_trace(model)
    calling(graph, operator.mul).update_arg(1, 1)
    graph.recompile()
    return graph


@pytest.mark.parametrize(
    ("make", "model", "example", "what", "label"),
    [
        (fx.symbolic_trace, logs, (X,), "the global LOG", "the example"),
        (lambda _: lambda x, times: x * 3, scales, (X, 3), "the result", "smaller numbers"),
        (lambda _: lambda x: x + x.detach(), spreads, (X,), "the gradient of argument 0", "inputs that need gradients"),
        (lambda _: lambda x: x.sort()[0] * 2, spreads, (torch.arange(10),), "the result", "other values"),
        (stale_count, Counter(), (X,), "the result", "the example once more"),
    ],
)
def test_faults_beyond_one_call_of_a_module(make, model, example, what, label):
    graph = make(model)
    LOG.clear()
    found = astfx.verify(graph, model, example).difference
    assert (found.what, found.label) == (what, label) and LOG == []


def test_a_plain_graph_is_located_by_the_models_own_lines():
    model = nn.Sequential(nn.ReLU(), Block())
    graph = fx.symbolic_trace(model)
    assert astfx.verify(graph, model, (X,)).ok
    constant(0.25, 0.5)(graph)
    graph.recompile()
    found = astfx.verify(graph, model, (X,)).difference
    assert (found.module, found.location.text) == ("1", "return y * 0.25")


@pytest.mark.parametrize(
    ("dtype", "rounding", "fault"),
    [
        (torch.float64, 1e-13, 1e-8),
        (torch.float32, 1e-6, 2e-4),
        (torch.float16, 1e-3, 2e-2),
        (torch.bfloat16, 8e-3, 0.1),
    ],
)
@pytest.mark.parametrize("scale", [1e-3, 1.0])
def test_the_tolerance_fits_the_dtype_and_the_scale(dtype, rounding, fault, scale):
    def off_by(error):
        return lambda x: (x.detach().double().sigmoid() * scale * (1 + error) + scale).to(dtype)

    assert astfx.verify(off_by(rounding), off_by(0), (X.to(dtype),)).ok
    assert astfx.verify(off_by(fault * 2), off_by(0), (X.to(dtype),)).difference


def test_a_huge_element_does_not_excuse_the_others():
    def masked(factor):
        return lambda x: torch.cat([x.flatten() * factor, torch.tensor([-1e30])])

    assert astfx.verify(masked(1.001), masked(1), (X,)).difference.label == "the example"
