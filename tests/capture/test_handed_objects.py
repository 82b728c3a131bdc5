"""What a recorded call does to an object that it is handed is seen by the code after it."""

import queue
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import astfx
from tests.capture.comparing import MIXED, NEGATIVE, POSITIVE, Cases, agree

case = Cases()


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def gathered_sizes(x):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, len(x))
    return found, sum(found)


def gathered_constant(x):
    found = [None]
    dist.all_gather_object(object_list=found, obj="ready")
    return found[0]


def gathered_tensors(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


@pytest.mark.parametrize("model", [gathered_sizes, gathered_constant, gathered_tensors])
def test_a_collective_fills_its_list_when_the_graph_runs(group, model):
    before = group._get_sequence_number_for_group()
    graph = astfx.symbolic_trace(model, example_args=(POSITIVE,), strict=True)
    assert group._get_sequence_number_for_group() == before
    agree(model, POSITIVE, NEGATIVE)
    graph(MIXED)
    assert group._get_sequence_number_for_group() > before


@case
def best_of_a_priority_queue(x):
    nodes = queue.PriorityQueue()
    for position in range(4):
        nodes.put((-x[0, position].item(), position))
    return [nodes.get()[1] for _ in range(2)], nodes.qsize()


@case
def simple_queue_until_it_is_empty(x):
    waiting, total = queue.SimpleQueue(), 0
    for row in x:
        waiting.put(row)
    while not waiting.empty():
        total = total * 2 + waiting.get()
    return total


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)


@case
class GradientOfTheParameters(Stepping):
    def forward(self, x):
        return torch.autograd.grad(self.linear(x).sum(), self.parameters())[0]


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_parameters_are_clipped():
    class Clipping(Stepping):
        def forward(self, x):
            self.zero_grad()
            self.linear(x).sum().backward()
            return nn.utils.clip_grad_norm_(parameters=self.parameters(), max_norm=1.0)

    model = Clipping()
    graph = astfx.symbolic_trace(model, strict=True)
    assert graph(MIXED) == model(MIXED) > 1


def test_a_queue_from_before_the_trace_is_used_by_the_graph_alone():
    results = queue.Queue()

    def model(x):
        results.put(x + 1)
        return results.get() * 2

    graph = astfx.symbolic_trace(model, strict=True)
    assert results.empty()
    assert torch.equal(graph(POSITIVE), model(POSITIVE)) and results.empty()


def test_a_wait_in_an_arm_does_not_block_the_trace():
    never = threading.Event()
    agree(lambda x: x if x.sum() > 0 else never.wait(), POSITIVE, strict=True, refused="waits for another thread")
