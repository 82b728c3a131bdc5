"""`to_source` reads like the model, and does what the graph does in the same order."""

import ast
import functools
import importlib
import inspect
import re
import textwrap
import types
import weakref
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astfx
from astfx.ir.nodes import VARIABLE
from astfx.lowering.readable.wrapping import WIDTH, wrapped
from tests.capture.comparing import assert_same_calls

X = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
CALLS = [X, -X, X / 10, X * 5]


def running(traced, **options):
    scope = {}
    exec(astfx.to_source(traced, **options), scope)
    return types.MethodType(scope["forward"], traced)


def body_of(traced, **options):
    """The statements of `forward`, without the guards."""
    lines = astfx.to_source(traced, **options).partition("def forward")[2].partition(":\n")[2].splitlines()
    return textwrap.dedent("\n".join(line for line in lines if "checks.guard" not in line)).strip()


def assert_reads_as(model, expected, **options):
    traced = astfx.symbolic_trace(model, **options)
    assert body_of(traced) == textwrap.dedent(expected).strip()
    for x in CALLS:
        torch.testing.assert_close(running(traced)(x.clone()), model(x.clone()))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.full((2,), 3.0))

    def forward(self, x):
        residual = x
        x = F.gelu(self.linear(x)) * self.scale
        x += residual
        return x


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, features):
        rows, columns = features.shape
        for layer in self.layers:
            features = layer(features)
        return features.reshape(columns, rows).sum(dim=-1)


def test_names_indices_and_expressions_are_the_models():
    expected = """
        rows, columns = features.shape

        # layers.0: Block
        residual = F.gelu(self.layers[0].linear(features)) * self.layers[0].scale
        residual += features

        # layers.1: Block
        x = F.gelu(self.layers[1].linear(residual)) * self.layers[1].scale
        x += residual

        return x.reshape(columns, rows).sum(dim=-1)
    """
    assert_reads_as(Stack(), expected, example_args=(X,))


def test_nodes_keep_their_names():
    traced = astfx.symbolic_trace(Stack(), example_args=(X,))
    assert [node.name for node in traced.graph.nodes if node.meta.get(VARIABLE) == "x"][:2] == ["mul", "iadd"]


def branches(x):
    if x.sum() > 20:
        x = x.sin()
    elif x.mean() < 0:
        x = -x
    if x.max() > 3:
        return x
    return x * 2


def loops(x):
    steps = 0
    while x.abs().max() > 1:
        x = x / 2
        steps = steps + 1
    total = x[0]
    for row in range(x.shape[0]):
        if x[row].sum() > 0.5:
            break
        total = total + x[row]
    while True:
        total = total.abs() * 2
        if total.sum() > 9:
            break
    return total * steps


def swapping(x):
    a = x.abs()
    b = x.cos()
    while a.sum() < 50:
        a, b = b, a + b.abs() + 1
    return a - b


@pytest.mark.parametrize("function", [branches, loops])
def test_plain_code_comes_back_as_it_was_written(function):
    assert_reads_as(function, inspect.getsource(function).partition("\n")[2], example_args=(X,))


def test_variables_that_trade_places_are_not_merged():
    assert_same_calls(running(astfx.symbolic_trace(swapping)), swapping, CALLS)


def reversed_difference(first, second):
    return second - first


def draws_out_of_order(x):
    return reversed_difference(torch.rand_like(x), torch.randn_like(x))


def errors_out_of_order(x):
    return reversed_difference(x[7], x.view(3))


def read_before_a_write(x):
    return reversed_difference(x.sum(), x.mul_(2).sum())


def choose(test, value):
    return value if test else 0


def drawn_on_both_paths(x):
    return choose(x.size(0) > 5, torch.rand(2)) + torch.rand(2)


def call_on(receiver, argument):
    return receiver.add(argument)


def method_of_nothing(x, other=None):
    return call_on(other, x[7])


@pytest.mark.parametrize("function", [errors_out_of_order, method_of_nothing])
def test_the_first_error_stays_the_first(function):
    with pytest.raises(IndexError):
        running(astfx.symbolic_trace(function))(X)


@pytest.mark.parametrize("function", [draws_out_of_order, read_before_a_write, drawn_on_both_paths])
def test_inlining_keeps_the_order(function):
    assert_same_calls(running(astfx.symbolic_trace(function)), function, CALLS)


def test_a_layer_is_looked_up_after_a_call_that_may_replace_it():
    def replace(x):
        traced.act = nn.Tanh()
        return x

    traced = astfx.symbolic_trace(nn.Sequential(), example_args=(X,))
    traced.act = nn.ReLU()
    output = traced.graph.output_node()
    with traced.graph.inserting_before(output):
        output.args = (traced.graph.call_module("act", (traced.graph.call_function(replace, output.args),)),)
    assert torch.equal(running(traced)(X), X.tanh())


def awkward_names(x):
    torch_ = x + 1
    F, checks, self, getattr, float = torch_ * 2, x * 3, x * 4, x * 5, x * 6
    größe, __debug, _, _1 = x * 7, x * 8, x * 9, x * 10
    assert größe.sum() != 0
    return nn.functional.gelu(F) + checks + self + getattr + float.clamp(max=torch.inf) + größe + __debug + _ + _1


def test_any_name_of_the_model_will_do(tmp_path, monkeypatch):
    traced = astfx.symbolic_trace(awkward_names, example_args=(X,))
    assert "größe = x * 7" in astfx.to_source(traced)
    traced.to_folder(tmp_path / "awkward", "torch_")
    monkeypatch.syspath_prepend(tmp_path)
    for run in (running(traced), importlib.import_module("awkward").torch_()):
        assert torch.equal(run(X), awkward_names(X))


@pytest.mark.parametrize("name", ["class", "a b", "x\nraise SystemExit", "ﬁ", "", "None", "3"])
def test_a_name_in_meta_stays_a_name(name):
    traced = astfx.symbolic_trace(lambda x, fi: x.sin() + fi)
    traced.graph.find_nodes(op="call_method")[0].meta[VARIABLE] = name
    assert torch.equal(running(traced)(X, 2), X.sin() + 2)


@pytest.mark.parametrize("name", ["a\nraise SystemExit", "a\rb", "0", "007", "class", "größe", "'"])
def test_a_modules_name_stays_text(name):
    model = nn.Sequential(nn.Sequential(), nn.Tanh())
    model[0].add_module(name, Block())
    assert torch.equal(running(astfx.symbolic_trace(model), source_lines=True)(X), model(X))


def test_source_lines():
    traced = astfx.symbolic_trace(branches)
    line = branches.__code__.co_firstlineno + 2
    assert f"    # test_source.py:{line}: x = x.sin()\n    x = x.sin()\n" in body_of(traced, source_lines=True)
    node = traced.graph.find_nodes(op="call_module")[0]
    node.meta["stack_trace"] = '  File "a\rraise SystemExit\x0c.py", line 1, in f\n    text\rraise SystemExit\n'
    assert torch.equal(running(traced, source_lines=True)(X), branches(X))


def test_shapes():
    traced = astfx.symbolic_trace(Stack(), example_args=(X,))
    with pytest.raises(ValueError, match="call astfx.propagate_shapes first"):
        astfx.to_source(traced, shapes=True)
    astfx.propagate_shapes(traced, (X,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    notes = re.findall(r"^(\S+).*  # (.*)", body_of(traced, shapes=True), re.MULTILINE)
    assert notes[:3] == [("rows,", "batch, 2"), *[("residual", "float32[batch, 2]")] * 2]
    assert notes[-1] == ("return", "float32[2]")
    assert torch.equal(running(traced, shapes=True)(X), traced(X))


def test_a_size_is_named_after_its_axis():
    def square(x, n):
        return torch.ones(x.size(0), x.size(0)) * n

    traced = astfx.symbolic_trace(square, example_args=(X, 3), dynamic_shapes=({0: torch.export.Dim("b")}, None))
    body = body_of(traced, shapes=True)
    assert body.startswith("# x: float32[b, 2]\nb = ") and "torch.ones(b, b) * n" in body


def test_merged_guards_are_one_to_a_line():
    traced = astfx.symbolic_trace(lambda x, a=None, b=None: x if a is b is None else -x, example_args=(X,))
    astfx.simplify(traced)
    assert "guard_all" in traced.code
    assert "    checks.guard_argument(b, 'b', value=None)\n" in astfx.to_source(traced)
    with pytest.raises(astfx.GuardError, match="argument b"):
        running(traced)(X, b=1)


def test_a_sequence_in_another_order_is_not_indexed():
    traced = astfx.symbolic_trace(Stack(), example_args=(X,))
    traced.layers = nn.Sequential(OrderedDict([("1", traced.layers[1]), ("0", traced.layers[0])]))
    assert torch.equal(running(traced)(X), traced(X))


def test_values_are_let_go_as_in_the_model():
    held = []

    def watch(x):
        held.append(weakref.ref(x))
        alive.append(sum(each() is not None for each in held))

    def deep(x):
        for _ in range(20):
            x = x.sin() + 1
            watch(x)
        return x

    alive = []
    running(astfx.symbolic_trace(deep, leaf_functions=[watch]))(X)
    assert alive == [1] * 20


LONG = "a_rather_long_name_for_a_value"


@pytest.mark.parametrize(
    "statement",
    [
        f"y = f({LONG}, g({LONG}, {LONG}, {LONG}, key={LONG}), text=', ) ] \\' # = if', other=\"'(\")",
        f"y = {LONG} * {LONG} + {LONG} / ({LONG} - {LONG}) ** -1e-05",
        f"y += {LONG}.view({LONG}).transpose({LONG}).permute({LONG})",
        f"return {LONG}, {LONG}, [{LONG}], {{'a': {LONG}, 'b': ({LONG},)}}",
        f"if {LONG}[{LONG}:, {LONG}] <= {LONG} == {LONG}:",
        f"{LONG}[{LONG}, {LONG}] = {LONG} if {LONG} else {LONG}",
    ],
)
def test_a_long_line_is_broken_and_means_the_same(statement):
    lines, ending = wrapped(statement, ""), " pass" * statement.endswith(":")
    assert len(lines) > 1 and max(map(len, lines)) <= WIDTH
    assert ast.dump(ast.parse("\n".join(lines) + ending)) == ast.dump(ast.parse(statement + ending))


def test_a_long_chain_of_calls_is_cut_into_statements():
    def chain(x):
        return functools.reduce(lambda value, _: value.sin(), range(1500), x)

    assert torch.equal(running(astfx.symbolic_trace(chain))(X), chain(X))


def counting(x):
    for _ in range(len(x[2:])):
        x = x + 1
    return x


def test_a_loop_that_does_not_run_has_its_counter_after_a_split():
    traced = astfx.symbolic_trace(counting, example_args=(X,))
    split = astfx.split_module(traced, traced, lambda node: int(node.prev.op == "call_module"))
    assert torch.equal(running(split)(X), X)
