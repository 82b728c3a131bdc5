"""A traced graph, handed to torch.export and torch.compile."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import astfx
from astfx.passes import LoweringError
from tests.deployment.exporting import Settle, Writer, assert_agrees, prompts, scaled, sized


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def by_torch(model, calls, **options):
    program = torch.export.export(astfx.symbolic_trace(model, example_args=calls[0]), calls[0], **options)
    assert_agrees(program.module(), model, calls)
    return program


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        h, out = x.new_zeros(3), torch.zeros_like(x)
        for t in range(x.size(0)):
            h = torch.tanh(self.linear(h) + x[t])
            out[t] = h
            if h.sum() > 2:
                break
        return out


@pytest.mark.parametrize("gradients", [True, False])
def test_a_recurrence_that_fills_its_output(gradients):
    with torch.set_grad_enabled(gradients):
        by_torch(Recurrent(), sized((3, 3), (7, 3)), dynamic_shapes=({0: Dim("steps")},))


def test_tokens_that_grow():
    by_torch(Writer(), [(torch.randint(1, 7, (2, 3)),), *prompts()], dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))


def test_an_arm_for_a_size_of_one_is_kept():
    def model(x):
        return x.reshape(x.size(0), 4) * 2 if x.size(1) == 1 else x.mean(1)

    by_torch(model, sized((2, 5, 4), (2, 1, 4)), dynamic_shapes=({1: Dim.DYNAMIC},))


def test_a_check_does_not_narrow_a_declared_range():
    def model(x):
        assert x.size(0) <= 8, "too long"
        return x + 1

    with pytest.raises(RuntimeError, match="too long"):
        by_torch(model, sized(3, 8), dynamic_shapes=({0: Dim("n")},)).module()(torch.ones(9))


def test_a_graph_inside_a_model_changes_its_argument():
    def inner(x, seen):
        seen.append(x * 2 if x.sum() > 0 else x)

    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            self.inner(x, seen := [x])
            return torch.cat(seen)

    program = torch.export.export(Outer(astfx.symbolic_trace(inner)), (torch.ones(2),))
    assert_agrees(program.module(), Outer(inner), [(torch.ones(2),), (-torch.ones(2),)])


def test_state_that_is_no_buffer_is_refused():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    with pytest.raises(LoweringError, match="calls.*\n.*astfx.export"):
        torch.export.export(astfx.symbolic_trace(Counting()), (torch.ones(2),))


def test_the_module_stack_is_that_of_the_model():
    model = nn.Sequential(nn.Sequential(Settle().mix, nn.Tanh()), nn.Linear(3, 2))

    def paths(source):
        nodes = torch.export.export(source, (torch.ones(2, 3),)).graph.find_nodes
        linears = nodes(op="call_function", target=torch.ops.aten.linear.default)
        return [[path for path, _ in node.meta["nn_module_stack"].values()] for node in linears]

    assert paths(astfx.symbolic_trace(model)) == paths(model) == [["", "0", "0.0"], ["", "1"]]


def test_min_of_a_size_in_a_fresh_process(tmp_path):
    """Export patches `min` and `max`, so a table that is first imported during an export would miss them."""
    (script := tmp_path / "average.py").write_text("""
import astfx, torch

graph = astfx.symbolic_trace(lambda x: x.sum(-1) / min(x.size(-1), 4))
program = torch.export.export(graph, (torch.ones(2, 9),), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
assert program.module()(torch.ones(2, 3)).tolist() == [1, 1]
""")
    subprocess.run([sys.executable, script], check=True)


def compiled(graph, **options):
    return torch.compile(graph, **{"fullgraph": True, "backend": "eager", **options})


carries_numbers = pytest.mark.skipif(torch.__version__ < "2.10", reason="Dynamo cannot read a loop that counts")


@carries_numbers
def test_a_full_graph_has_the_loop_and_the_branch():
    model, calls = Settle(), scaled(9, 0.1, -200) + sized((5, 3), (1, 3))
    assert_agrees(compiled(astfx.symbolic_trace(model)), model, calls)


@carries_numbers
def test_a_full_graph_has_the_models_gradients():
    model, x = Recurrent(), torch.randn(4, 3) / 4
    twin = copy.deepcopy(model)
    compiled(astfx.symbolic_trace(twin), backend="aot_eager")(x).square().sum().backward()
    model(x).square().sum().backward()
    torch.testing.assert_close(twin.linear.weight.grad, model.linear.weight.grad)


def test_a_full_graph_follows_the_mode_and_the_weights():
    class Gate(Settle):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout(1.0)

        def forward(self, x):
            return self.mix(x) + self.drop(x) if x.sum() > 0 else x

    graph, x = astfx.symbolic_trace(Gate()), torch.ones(2, 3)
    run = compiled(graph)
    for change in graph.train, graph.eval, lambda: setattr(graph.mix, "bias", nn.Parameter(torch.ones(3))):
        change()
        torch.testing.assert_close(run(x), graph(x))


def test_plain_compile_takes_a_graph_that_cannot_be_lowered():
    graph = astfx.symbolic_trace(lambda x: x * 2 if x.sum() > 0 else None)
    run = compiled(graph, fullgraph=False)
    assert run(torch.ones(2)).tolist() == [2, 2] and run(-torch.ones(2)) is None
