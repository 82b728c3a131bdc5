"""Autocast, generators, streams, the other ways in and export, on a GPU. `analysis/test_devices.py` has the devices."""

import copy
import io

import pytest
import torch
from torch import nn

import astfx

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def inputs():
    x = torch.linspace(0.1, 1, 24, device="cuda").view(6, 4)
    return x, -x[:3], x[:1] * 50


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x) if x.sum() > 0 else x.exp()
        while y.abs().sum() < 40:
            y = y * 2
        return y + torch.arange(4, device=x.device)


def assert_agree(graph, model):
    for x in inputs():
        results = []
        for each in (graph, model):
            torch.manual_seed(7)
            results.append((each(x), torch.rand(2, device="cuda"), torch.rand(2)))
        torch.testing.assert_close(*results)


def in_autocast(x):
    with torch.autocast("cuda"):
        y = x @ x.T
        return y * 2 if y.dtype == torch.float16 and torch.is_autocast_enabled("cuda") else y


def in_the_old_autocast(x):
    with torch.autocast("cuda", dtype=torch.bfloat16), torch.cuda.amp.autocast():
        return x @ x.T


def after_the_autocast_setter(x):
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)
    y = x @ x.T
    torch.set_autocast_enabled("cuda", before)
    return y.float() + 1 if y.dtype == torch.float16 else y


def draws(x):
    return torch.rand_like(x) + torch.randn(4, device=x.device) if x.sum() > 0 else nn.functional.dropout(x)


def seeds(x):
    torch.cuda.manual_seed(3)
    return torch.rand_like(x)


def restores_the_generator(x):
    state = torch.cuda.get_rng_state()
    first = torch.rand_like(x)
    torch.cuda.set_rng_state(state)
    return first - torch.rand_like(x), first


def forks_the_generator(x):
    with torch.random.fork_rng(devices=[x.device]):
        return torch.rand_like(x)


def with_its_own_generator(x):
    return torch.rand(x.shape, device=x.device, generator=torch.Generator(x.device).manual_seed(5))


def on_a_side_stream(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y, is_there = x * 2, torch.cuda.current_stream() == side
    torch.cuda.synchronize()
    return y + is_there


def through_the_cpu(x):
    y = x.cpu() * 2
    return (y + 1 if y.is_cpu else y).to(torch.cuda.current_device())


FUNCTIONS = [
    in_autocast,
    in_the_old_autocast,
    after_the_autocast_setter,
    draws,
    seeds,
    restores_the_generator,
    forks_the_generator,
    with_its_own_generator,
    on_a_side_stream,
    through_the_cpu,
]


@pytest.mark.parametrize("has_example", [True, False])
@pytest.mark.parametrize("model", FUNCTIONS)
def test_graph_agrees_with_eager(model, has_example):
    example, before = inputs()[:1] if has_example else None, torch.cuda.get_rng_state()
    graph = astfx.symbolic_trace(model, example_args=example, strict=True)
    assert torch.equal(torch.cuda.get_rng_state(), before) and not torch.is_autocast_enabled("cuda")
    assert_agree(graph, model)


def test_specializing_leaves_the_gpus_generator():
    example, before = inputs()[:1], torch.cuda.get_rng_state()
    model = lambda x: x + 1 if (x + torch.rand_like(x)).sum() > 0 else x
    graph = astfx.symbolic_trace(model, example_args=example, control_flow="specialize")
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert torch.equal(graph(*example), example[0] + 1)


def test_a_graph_moves_to_the_gpu_and_is_saved_there():
    model = Gate()
    graph = copy.deepcopy(astfx.symbolic_trace(model, example_args=(torch.ones(2, 4),))).cuda()
    file = io.BytesIO()
    torch.save(graph, file)
    file.seek(0)
    assert_agree(torch.load(file, weights_only=False), model.cuda())


def test_the_decorator_follows_the_device_and_autocast():
    model = Gate()
    decorated = astfx.trace(copy.deepcopy(model))
    decorated(torch.ones(2, 4))
    assert_agree(decorated.cuda(), model.cuda())
    with torch.autocast("cuda"):
        assert_agree(decorated, model)


def test_verify_finds_a_frozen_draw_and_leaves_the_generator():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand(4, device="cuda")

    example, frozen, before = inputs()[:1], torch.fx.symbolic_trace(Noisy()), torch.cuda.get_rng_state()
    assert astfx.verify(astfx.symbolic_trace(Noisy()), Noisy(), example).ok
    assert not astfx.verify(frozen, Noisy(), example).ok
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_export_keeps_the_branch_and_the_loop():
    model = Gate().cuda().eval()
    graph = astfx.symbolic_trace(model, example_args=inputs()[:1])
    with torch.no_grad():
        program = torch.export.export(graph, inputs()[:1], dynamic_shapes=({0: torch.export.Dim.AUTO},))
        assert_agree(program.module(), model)
