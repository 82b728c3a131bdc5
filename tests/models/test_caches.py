"""Key-value caches as results and as arguments."""

import copy

import pytest
import torch

import astfx
from astfx.verification.values import difference
from benchmarks.recipes import build, text_call, tiny_config
from benchmarks.tracers import with_astfx

transformers = pytest.importorskip("transformers")
# The name that every supported version of transformers takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
@torch.no_grad()
def test_cache_as_a_result(name):
    model, calls = build(f"transformers/{name}+cache")
    graph = with_astfx(model, calls[0], strict=True)
    results = [made.on(graph) for made in calls]  # all first, so that a cache shared between calls would show
    for result, made in zip(results, calls):
        assert isinstance(result.past_key_values, transformers.Cache)
        assert not difference(result, made.on(model))


def continuation(model, batch, cached, new, padding=0):
    _, inputs = text_call(batch, cached + new)
    tokens, mask = inputs["input_ids"], inputs["attention_mask"]
    mask[0, :padding] = 0
    cache = model(input_ids=tokens[:, :cached], attention_mask=mask[:, :cached]).past_key_values
    return {"input_ids": tokens[:, cached:], "attention_mask": mask, "past_key_values": cache}


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@torch.no_grad()
def test_cache_as_an_argument(name):
    model = build(f"transformers/{name}+cache").model
    example = continuation(model, batch=2, cached=4, new=1)
    before = copy.deepcopy(example)
    graph = astfx.symbolic_trace(model, example_kwargs=example, strict=True)
    assert not difference(example, before)

    for inputs in (example, continuation(model, 3, 7, 1, padding=2), continuation(model, 1, 2, 3)):
        eager_inputs = copy.deepcopy(inputs)
        result = graph(**inputs)
        assert not difference(result, model(**eager_inputs))
        assert result.past_key_values is inputs["past_key_values"]


def test_decoding_example():
    from examples.decode_with_cache import decode, trace

    torch.manual_seed(0)
    # With the usual small weights, a random model repeats one token whatever its cache holds.
    model = transformers.GPT2LMHeadModel(tiny_config("gpt2", use_cache=True, initializer_range=0.5)).eval()
    prompt = torch.randint(3, 100, (2, 6))
    tokens = torch.cat(list(decode(*trace(model), prompt, 20)), dim=1)

    expected = prompt
    for _ in range(20):
        expected = torch.cat([expected, model(expected, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    assert tokens.unique().numel() > 5
    assert tokens.tolist() == expected[:, 6:].tolist()
