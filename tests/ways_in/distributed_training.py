"""Trains a decorated model and a plain one in two processes, and compares them. `test_distributed.py` runs this."""

import copy
import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import astfx


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(4, 4), nn.Parameter(torch.rand(4))

    def forward(self, x):
        y = self.linear(x) * self.gain
        return x + (y.tanh() if x.sum() > 0 else y.sin())


@astfx.trace
class DecoratedBlock(Block):
    pass


class Net(nn.Module):
    def __init__(self, block):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.ModuleList([block(), block()]), nn.Linear(4, 2)
        self.shift = nn.Parameter(torch.rand(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, doubled=False):
        x = x + self.shift if x.sum() > 0 else x - self.shift
        for block in self.blocks:
            x = block(x)
        self.calls += 1
        return self.head(x * 2 if doubled else x)


class Named(Net):
    """Its last line cannot be traced without knowing what the blocks give."""

    def forward(self, x, doubled=False):
        y = super().forward(x, doubled)
        return getattr(y, f"{y.sum().item() > 0}".replace("True", "sin").replace("False", "cos"))()


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def sharded_at_root(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def train(model, rank):
    """From the third step on, only rank 1 passes another flag, and then another rank of tensor."""
    optimizer, seen, group = torch.optim.SGD(model.parameters(), 0.05), [], dist.group.WORLD
    start = group._get_sequence_number_for_group()
    for step in range(5):
        torch.manual_seed(10 * step + rank)
        x = torch.randn(3 + step, 4) + (-1) ** (step + rank) * 2
        optimizer.zero_grad()
        loss = model(x[None] if rank and step == 3 else x, doubled=bool(rank and step == 2)).square().mean()
        loss.backward()
        gradients = [each.grad.to_local() if isinstance(each, DTensor) else each.grad for each in model.parameters()]
        seen.append(copy.deepcopy([loss.detach(), *gradients, *model.buffers()]))
        optimizer.step()
    collectives = group._get_sequence_number_for_group() - start
    assert collectives >= 5
    return seen, collectives


def run(rank, rendezvous):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2, timeout=timeout)
    for wrap in (DistributedDataParallel, sharded, sharded_at_root):
        expected = train(wrap(Net(Block)), rank)
        for way in ("before", "after", "blocks", "both", "specialized"):
            model = Net(DecoratedBlock if way in ("blocks", "both") else Block)
            if way in ("before", "both", "specialized"):
                astfx.trace(model, control_flow="specialize" if way == "specialized" else "keep")
            wrapped = wrap(model)
            if way == "after":
                astfx.trace(wrapped)
            decorated, graphs = model.blocks[0] if way == "blocks" else wrapped, set()
            hook = wrapped.register_forward_hook(lambda *_, of=decorated, seen=graphs: seen.add(astfx.graph_of(of)))
            torch.testing.assert_close(train(wrapped, rank), expected)
            hook.remove()
            print(f"{wrap.__name__} {way}: rank {rank} ran {len(graphs)} graphs\n", end="", flush=True)
    with pytest.warns(astfx.TraceWarning, match="runs without a graph, since it cannot be traced around its sharded"):
        torch.testing.assert_close(train(astfx.trace(sharded(Named(Block))), rank), train(sharded(Named(Block)), rank))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=2, start_method="fork")
