"""Train a Llama as pipeline stages, in two processes over gloo. Neither process ever holds the other's weights."""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import astfx

CUTS = ["model.layers.2"]
STAGES, MICROBATCHES = len(CUTS) + 1, 2
CONFIG = LlamaConfig(
    vocab_size=99,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    use_cache=False,
)

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # tokens, their padding mask, and the targets


class Llama(LlamaForCausalLM):
    """The last stage has to return tensors, and not a ModelOutput."""

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return super().forward(tokens, mask).logits


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def own_piece(rank: int, checkpoint: Path, example: Batch) -> torch.fx.GraphModule:
    """This process's part of the model, with its weights."""
    with torch.device("meta"):
        model = Llama(CONFIG)
    model.model.rotary_emb = LlamaRotaryEmbedding(CONFIG)  # no checkpoint has its frequencies, so it is built for real
    graph = astfx.symbolic_trace(model, example_args=example[:2])
    piece = astfx.split_at_modules(graph, CUTS, tensors_only=True).get_submodule(f"submod_{rank}")
    astfx.load_piece(piece, torch.load(checkpoint, mmap=True))
    real = [name for name, layer in model.model.layers.named_children() if not layer.mlp.up_proj.weight.is_meta]
    print(f"stage {rank} has the weights of layers {' and '.join(real)}\n", end="", flush=True)
    return piece


def train_stage(rank: int, folder: Path, batches: list[Batch]) -> None:
    piece = own_piece(rank, folder / "checkpoint.pt", batches[0])
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=STAGES)
    # Every process has to take part in making a group, also one that is not in it.
    ends = dist.new_group([0, STAGES - 1])
    schedule = ScheduleGPipe(PipelineStage(piece, rank, STAGES, torch.device("cpu")), MICROBATCHES, loss_fn=loss_of)
    optimizer, losses = torch.optim.SGD(piece.parameters(), 0.1), []
    for tokens, mask, targets in batches:
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(tokens, mask)
        elif rank < STAGES - 1:
            schedule.step()
        else:
            schedule.step(target=targets, losses=(parts := []))
            losses.append(torch.stack(parts).mean().item())
        for name in piece.meta["shared_parameters"]:  # the embedding, which is also the last stage's head
            dist.all_reduce(piece.get_parameter(name).grad, group=ends)
        optimizer.step()
    gradients = {name: parameter.grad for name, parameter in piece.named_parameters()}
    torch.save({"losses": losses, "gradients": gradients}, folder / f"stage_{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def train_eagerly(model: nn.Module, batches: list[Batch]) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for tokens, mask, targets in batches:
        optimizer.zero_grad()
        loss = loss_of(model(tokens, mask).logits, targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.manual_seed(0)
    model, texts = LlamaForCausalLM(CONFIG), torch.randint(99, (3, 4, 9))
    batches = [(text[:, :-1], (torch.arange(8) < torch.randint(4, 9, (4, 1))).long(), text[:, 1:]) for text in texts]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save(model.state_dict(), folder / "checkpoint.pt")
        torch.multiprocessing.spawn(train_stage, (folder, batches), nprocs=STAGES)
        stages = [torch.load(folder / f"stage_{rank}.pt") for rank in range(STAGES)]

    torch.testing.assert_close(stages[-1]["losses"], train_eagerly(model, batches), rtol=1e-5, atol=1e-5)
    gradients = {name: gradient for stage in stages for name, gradient in stage["gradients"].items()}
    expected = {name: parameter.grad for name, parameter in model.named_parameters(remove_duplicate=False)}
    torch.testing.assert_close(gradients, expected)
    print(f"{len(batches)} losses and {len(gradients)} gradients agree with eager")


if __name__ == "__main__":
    main()
