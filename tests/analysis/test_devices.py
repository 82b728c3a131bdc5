"""Devices follow torch's rules. Each test runs with the meta device, and with a GPU where there is one."""

import pytest
import torch
from torch import nn

import astfx
from tests.capture.comparing import regions

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
ON_CPU = torch.ones(4)

PLACEMENTS = {
    "to a tensor": lambda x, name: ON_CPU.to(x),
    "to a tensor's device": lambda x, name: ON_CPU.to(x.device, torch.float64),
    "to a name": lambda x, name: ON_CPU.to(name),
    "to a keyword": lambda x, name: ON_CPU.to(dtype=torch.int32, device=torch.device(name)),
    "to a dtype": lambda x, name: ON_CPU.to(x.dtype),
    "to the CPU with an index": lambda x, name: ON_CPU.to("cpu:0"),
    "type_as": lambda x, name: ON_CPU.type_as(x),
    "type": lambda x, name: x.type(torch.float64),
    "a CPU scalar first": lambda x, name: ON_CPU.sum() * x,
    "CPU indices": lambda x, name: x[torch.tensor([0])],
    "view_as": lambda x, name: ON_CPU.view_as(x[0]),
    "expand_as": lambda x, name: ON_CPU.expand_as(x),
    "new_zeros": lambda x, name: x.new_zeros(2),
    "like": lambda x, name: torch.zeros_like(x),
    "like, elsewhere": lambda x, name: torch.zeros_like(x, device="cpu"),
    "a factory of its sizes": lambda x, name: torch.zeros(x.shape),
    "a factory on its device": lambda x, name: torch.arange(x.size(0), device=x.device),
    "as_tensor": lambda x, name: torch.as_tensor(x),
    "a tensor of its size": lambda x, name: torch.tensor([x.size(0)]),
    "a list that a loop fills": lambda x, name: torch.stack([row * 2 for row in x]),
    "one of several results": lambda x, name: x.max(0)[1],
}


@pytest.fixture(params=["meta", pytest.param("cuda", marks=NO_GPU)])
def name(request):
    return request.param


def branching_on(place, name):
    def model(x):
        y = place(x, name)
        return x + 1 if y.device == x.device else x.sum(), x * 2 if y.device == ON_CPU.device else x.sum()

    return model


def assert_same_arms(graph, model, x):
    assert [each.dim() for each in graph(x)] == [each.dim() for each in model(x)]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_device_is_folded_as_torch_has_it(placement, name):
    model, x = branching_on(PLACEMENTS[placement], name), torch.ones(3, 4, device=name)
    graph = astfx.symbolic_trace(model, example_args=(x,), strict=True)
    assert "If" not in regions(graph)
    assert_same_arms(graph, model, x)


def test_a_factory_inside_a_device_block(name):
    def place(x, name):
        with torch.device(name):
            return torch.zeros(2)

    model, x = branching_on(place, name), torch.ones(3, 4, device=name)
    assert_same_arms(astfx.symbolic_trace(model, example_args=(x,), strict=True), model, x)


def test_arms_that_leave_a_tensor_on_different_devices(name):
    model = branching_on(lambda x, name: x if len(x) > 2 else ON_CPU, name)
    graph = astfx.symbolic_trace(model, example_args=(torch.ones(3, 4, device=name),), strict=True)
    for rows in (3, 1):
        assert_same_arms(graph, model, torch.ones(rows, 4, device=name))


def test_a_folded_device_is_guarded(name):
    graph = astfx.symbolic_trace(lambda x: x + 1 if x.relu().is_cpu else x, example_args=(torch.ones(2),))
    with pytest.raises(astfx.GuardError, match="a device"):
        graph(torch.ones(2, device=name))


@NO_GPU
@pytest.mark.parametrize("move", [lambda y: y.cuda(), lambda y: y.cuda(0), lambda y: y.to(0), lambda y: y.to("cuda")])
def test_cuda_means_the_current_gpu(move):
    class Model(nn.Module):
        def forward(self, x):
            return x + 1 if move(ON_CPU).device == torch.device("cuda", 0) else x

    x = torch.ones(2)
    graph = astfx.symbolic_trace(Model(), example_args=(x,))
    assert regions(graph) == [] and torch.equal(graph(x), x + 1)
