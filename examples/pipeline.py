"""Train one step of a model that branches on a value as two pipeline stages, in two processes over gloo."""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import astfx

STAGES = MICROBATCHES = 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.positive = nn.Linear(4, 4)
        self.negative = nn.Linear(4, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.sum() > 0:
            return x + self.positive(x).tanh()
        return x - self.negative(x).tanh()


def loss_of(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (output - target).square().sum()


def run_stage(rank: int, rendezvous: str) -> None:
    torch.manual_seed(0)  # both processes build the same model and batch
    model = nn.Sequential(Block(), Block())
    batch, target = torch.cat([torch.rand(3, 4) + 2, -torch.rand(3, 4) - 2]), torch.rand(6, 4)
    piece = astfx.split_at_modules(astfx.symbolic_trace(model), ["1"]).get_submodule(f"submod_{rank}")

    # Each microbatch takes its own arm, so the eager model gets them one by one as well.
    expected = torch.cat([model(part) for part in batch.chunk(MICROBATCHES)])
    gradients = torch.autograd.grad(loss_of(expected, target), list(piece.parameters()))

    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=STAGES)
    stage = PipelineStage(piece, rank, STAGES, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, MICROBATCHES, loss_fn=loss_of, scale_grads=False)
    if rank == 0:
        schedule.step(batch)
    else:
        torch.testing.assert_close(schedule.step(target=target), expected)
    torch.testing.assert_close([parameter.grad for parameter in piece.parameters()], list(gradients))
    print(f"stage {rank}: {len(gradients)} gradients agree with eager\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_stage, ((Path(folder) / "rendezvous").as_uri(),), nprocs=STAGES)


if __name__ == "__main__":
    main()
