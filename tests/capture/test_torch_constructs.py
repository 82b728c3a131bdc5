"""torch's own ways to spell control flow and types, and what torch.fx's users expect of a tracer."""

import collections

import pytest
import torch
from torch import fx, nn
from torch.fx.annotate import annotate
from torch.fx.tensor_type import Dyn, TensorType

import astfx
from tests.capture.comparing import NEGATIVE, POSITIVE, SMALL, regions


@pytest.mark.parametrize("x", [POSITIVE, NEGATIVE])
def test_cond_is_a_branch(x):
    graph = astfx.symbolic_trace(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))
    assert regions(graph) == ["If"]
    assert torch.equal(graph(x), x.sin() if x.sum() > 0 else x.cos())


@pytest.mark.parametrize(("x", "doublings"), [(POSITIVE, 1), (SMALL, 7)])
def test_while_loop_is_a_loop(x, doublings):
    def model(x):
        return torch.while_loop(lambda n, y: y.sum() < 16, lambda n, y: (n + 1, y * 2), (torch.tensor(0), x))

    graph = astfx.symbolic_trace(model, strict=True)
    count, y = graph(x)
    assert regions(graph) == ["While"] and count == doublings and torch.equal(y, x * 2**doublings)


def test_annotate_and_tensor_types_reach_the_nodes():
    def model(x: TensorType((2, Dyn)), n):
        return x + annotate(n, int)

    graph = astfx.symbolic_trace(model)
    assert [node.type for node in graph.graph.find_nodes(op="placeholder")] == [TensorType((2, Dyn)), int]
    assert torch.equal(graph(POSITIVE, 2), POSITIVE + 2)


def test_check_mutable_operations_refuses_out():
    tracer = astfx.Tracer()
    tracer.check_mutable_operations = True
    with pytest.raises(astfx.TraceError, match="mutable operation"):
        tracer.trace(lambda x, y: torch.neg(x, out=y))


def test_a_graph_that_returns_a_named_tuple_fits_the_model():
    pair = collections.namedtuple("pair", "first second")

    class Pairing(nn.Module):
        def forward(self, x):
            return pair(x, x + 1)

    model = Pairing()
    result = fx.GraphModule(model, astfx.symbolic_trace(model).graph)(POSITIVE)
    assert type(result) is pair and torch.equal(result.second, POSITIVE + 1)


def test_an_overload_that_the_model_names_first_is_torchs_own():
    torch.library.define("astfx_constructs::unseen", "(Tensor x) -> Tensor")
    graph = astfx.symbolic_trace(lambda x: torch.ops.astfx_constructs.unseen.default(x)).graph
    assert torch.ops.astfx_constructs.unseen.default in [node.target for node in graph.nodes]
