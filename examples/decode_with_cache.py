"""Decodes 20 tokens with pretrained DistilGPT2 through two traced graphs, and holds them against eager's.

One graph reads the prompt and returns a key-value cache. The other takes one token and that cache, whatever its length.
Needs transformers, and downloads the model (350 MB) on the first run.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import astfx

MODEL = "distilbert/distilgpt2"
PROMPT = "The best way to learn a new language is"


def next_inputs(output: Any, mask: Tensor) -> dict[str, Any]:
    """The call that follows `output` in greedy decoding."""
    token = output.logits[:, -1:].argmax(-1)
    mask = torch.cat([mask, torch.ones_like(token)], dim=1)
    cache = "cache" if "cache" in output else "past_key_values"  # transformers has renamed it
    return {"input_ids": token, "attention_mask": mask, cache: output[cache]}


@torch.no_grad()
def trace(model: nn.Module) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The graphs for the prompt and for a step. Sizes stay symbolic, so any tokens serve as the example."""
    tokens = torch.ones(1, 3, dtype=torch.long)
    example = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    prompt_graph = astfx.symbolic_trace(model, example_kwargs=example)
    step_example = next_inputs(prompt_graph(**example), example["attention_mask"])
    return prompt_graph, astfx.symbolic_trace(model, example_kwargs=step_example)


@torch.no_grad()
def decode(read_prompt: Callable[..., Any], step: Callable[..., Any], prompt: Tensor, count: int) -> Iterator[Tensor]:
    inputs, run = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}, read_prompt
    for _ in range(count):
        inputs, run = next_inputs(run(**inputs), inputs["attention_mask"]), step
        yield inputs["input_ids"]


def main() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL).eval()
    prompt = tokenizer(PROMPT, return_tensors="pt")

    prompt_graph, step_graph = trace(model)
    print(f"The prompt's graph has {len(prompt_graph.graph.nodes)} nodes, and a step's {len(step_graph.graph.nodes)}.")
    tokens = torch.cat(list(decode(prompt_graph, step_graph, prompt.input_ids, 20)), dim=1)
    print(repr(PROMPT + tokenizer.decode(tokens[0])))

    expected = model.generate(**prompt, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    torch.testing.assert_close(tokens, expected[:, prompt.input_ids.size(1) :])
    print(f"All {tokens.size(1)} tokens are those of the model's own generate().")


if __name__ == "__main__":
    main()
