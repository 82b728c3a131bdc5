"""transformers' `generate` is one graph, whichever way a family of models keeps its cache."""

import copy
import pickle

import pytest
import torch
from torch import nn

import astfx
from astfx.passes import eliminate_dead_code
from benchmarks.recipes import tiny_config
from tests.capture.comparing import nodes, operations, regions

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

RUN_TIME_OBJECTS = {"rebuild", "setattr", "dict", "list", "present_items", "isinstance"}


def language_model(name, **changes):
    torch.manual_seed(0)
    config = tiny_config(name, use_cache=True, **changes)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    model.generation_config.decoder_start_token_id = 1
    for parameter in model.parameters():  # with small weights, a model repeats one token whatever its cache holds
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.3)
    return model


class Generate(nn.Module):
    """An eighth of the tokens end a sequence, so the number of steps differs between calls."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, {"eos_token_id": list(range(2, 128, 8)), "pad_token_id": 0, **options}

    def forward(self, ids, mask):
        return self.model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=8, **self.options)


def prompt(batch, length, padding=0):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :padding] = 0
    return torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(length)) * mask, mask


PROMPTS = [prompt(2, 6), prompt(3, 9, padding=4), prompt(1, 1), prompt(2, 13)]


def assert_same_tokens(graph, model):
    for given in PROMPTS:
        torch.manual_seed(1)
        expected = model(*given)
        torch.manual_seed(1)
        assert torch.equal(graph(*given), expected)


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("gpt2", {}, {"use_cache": False}),
        ("qwen2", {}, {"do_sample": True, "top_k": 20, "repetition_penalty": 1.5}),
        ("mixtral", {"sliding_window": 4}, {}),
        ("t5", {}, {"num_beams": 3}),
        ("phi3", {"original_max_position_embeddings": 10}, {}),  # it starts a new cache when it gets past that length
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_one_loop_that_carries_tensors(name, changes, options):
    model = Generate(language_model(name, **changes), **options)
    graph = astfx.symbolic_trace(model, example_args=PROMPTS[0], strict=True)
    assert regions(graph).count("While") == 1
    assert RUN_TIME_OBJECTS.isdisjoint(operations(graph))
    stacks = [node.meta.get("nn_module_stack", {}) for node in nodes(graph) if node.op.startswith("call_")]
    layers = [path for stack in stacks for path, _ in stack.values()]
    assert layers.count("model.lm_head") == 2  # once for the prompt and once in the loop
    assert_same_tokens(graph, model)


def test_static_cache():
    model = Generate(language_model("llama"), cache_implementation="static")
    assert_same_tokens(astfx.symbolic_trace(model, example_args=PROMPTS[0], strict=True), copy.deepcopy(model))


def test_passes_saving_and_source():
    model = Generate(language_model("llama", num_hidden_layers=1))
    graph = astfx.symbolic_trace(model, example_args=PROMPTS[0], strict=True)
    eliminate_dead_code(graph)
    astfx.simplify(graph)
    assert_same_tokens(pickle.loads(pickle.dumps(graph)), model)
    scope = {}
    exec(astfx.to_source(graph), scope)
    assert_same_tokens(lambda *given: scope["forward"](graph, *given), model)


def test_hand_written_loop_carries_a_model_output():
    class Decode(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = language_model("llama")

        @torch.no_grad()
        def forward(self, ids, steps):
            output = self.model(input_ids=ids, use_cache=True)
            for _ in range(steps):
                token = output.logits[:, -1:].argmax(-1)
                ids = torch.cat([ids, token], 1)
                output = self.model(input_ids=token, past_key_values=output.past_key_values, use_cache=True)
            return ids

    model = Decode().eval()
    graph = astfx.symbolic_trace(model, example_args=(PROMPTS[0][0], 4), strict=True)
    assert RUN_TIME_OBJECTS.isdisjoint(operations(graph))
    for (ids, _), steps in zip(PROMPTS, (4, 9, 0, 1)):
        assert torch.equal(graph(ids, steps), model(ids, steps))
