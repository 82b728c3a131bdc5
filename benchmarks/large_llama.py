"""Traces a Llama with the 70B configuration on the meta device, and prints the process's peak memory.

Run it as `python -m benchmarks.large_llama`, on Linux or macOS.
"""

from __future__ import annotations

import sys
import time

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import astfx


def llama_70b() -> nn.Module:
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config).eval()


def meta_tokens(batch: int, length: int) -> torch.Tensor:
    return torch.zeros(batch, length, dtype=torch.long, device="meta")


def _peak_gigabytes() -> float:
    import resource  # not on Windows, where the tests still use the rest of this module

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    model = llama_70b()
    print(f"{sum(p.numel() for p in model.parameters()) / 1e9:.1f}B parameters: {_peak_gigabytes():.2f} GB at most")
    start = time.perf_counter()
    graph = astfx.symbolic_trace(model, example_args=(meta_tokens(2, 2048),))
    elapsed = time.perf_counter() - start
    print(f"traced to {len(graph.graph.nodes)} nodes in {elapsed:.1f} s: {_peak_gigabytes():.2f} GB at most")


if __name__ == "__main__":
    main()
