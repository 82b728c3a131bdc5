"""Traces the `generate` of pretrained DistilGPT2 into one graph, and holds its tokens against eager's.

The graph has the whole decoding loop, with the cache and the stopping rule. The batch size, the length of the prompt,
its padding and the number of new tokens are inputs. Needs transformers, and downloads the model (350 MB) on the first
run.
"""

import functools

import torch
from torch import fx
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationMixin

import astfx

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The best way to learn a new language is", "Once upon a time"]


def trace(model: GenerationMixin, pad_token_id: int) -> fx.GraphModule:
    """Sizes and numbers stay symbolic, so any tokens serve as the example. The partial's options are constants."""
    tokens = torch.ones(1, 3, dtype=torch.long)
    example = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "max_new_tokens": 2}
    generate = functools.partial(model.generate, pad_token_id=pad_token_id)
    return astfx.symbolic_trace(generate, example_kwargs=example, strict=True)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    graph = trace(model, tokenizer.pad_token_id)

    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    tokens = graph(**prompts, max_new_tokens=20)
    for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
        print(repr(text))

    expected = model.generate(**prompts, max_new_tokens=20, pad_token_id=tokenizer.pad_token_id)
    torch.testing.assert_close(tokens, expected)
    print("The tokens are those of the model's own generate().")


if __name__ == "__main__":
    main()
