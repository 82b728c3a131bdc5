"""The ways to trace `generate`, its options, and the libraries that wrap it."""

import functools

import pytest
import torch

import astfx
from astfx.verification.values import difference
from tests.capture.comparing import nodes, regions
from tests.models.test_generate_families import PROMPTS, language_model, transformers

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

ENDS = {"eos_token_id": list(range(2, 128, 8)), "pad_token_id": 0}


def calls(**options):
    """Each option has one value for each prompt."""
    return [
        {"input_ids": ids, "attention_mask": mask, **dict(zip(options, values))}
        for (ids, mask), *values in zip(PROMPTS, *options.values())
    ]


def whole(root, calls):
    graph = astfx.symbolic_trace(root, example_kwargs=calls[0], strict=True)
    for given in calls:
        torch.manual_seed(1)
        expected = root(**given)
        torch.manual_seed(1)
        assert not difference(graph(**given), expected)
    return graph


def llama():
    model = language_model("llama", num_hidden_layers=1)
    model.generation_config.update(**ENDS)
    return model


def test_numbers_are_inputs():
    given = calls(max_new_tokens=[4, 9, 1], do_sample=[True] * 3, temperature=[0.7, 1.0, 3.0], top_k=[9, 2, 0])
    graph = whole(llama().generate, given)
    assert [node.target for node in nodes(graph)].count("lm_head") == 2


def test_number_of_beams_as_an_input_keeps_both_searches():
    graph = whole(llama().generate, calls(max_new_tokens=[4, 6, 3], num_beams=[2, 1, 3]))
    assert regions(graph).count("While") == 2


def test_partial_fixes_options_and_keeps_the_weights():
    model = llama()
    options = {"num_beams": 2, "return_dict_in_generate": True, "output_scores": True}
    graph = whole(functools.partial(model.generate, **options), calls(max_new_tokens=[4, 7, 1]))
    assert [node.target for node in nodes(graph)].count("lm_head") == 2
    assert graph.state_dict().keys() == model.state_dict().keys()


def test_processors_and_stopping_criteria():
    class Tilt(transformers.LogitsProcessor):
        def __call__(self, ids, scores):
            return scores + ids.size(1) * torch.arange(scores.size(1)) / 100

    class StopAtOdd(transformers.StoppingCriteria):
        def __call__(self, ids, scores, **kwargs):
            return (ids[:, -2:] % 2 == 1).all(1)

    generate = functools.partial(
        llama().generate,
        logits_processor=transformers.LogitsProcessorList([Tilt()]),
        stopping_criteria=transformers.StoppingCriteriaList([StopAtOdd()]),
        bad_words_ids=[[127], [125, 126]],
        encoder_no_repeat_ngram_size=2,
        min_new_tokens=2,
    )
    whole(generate, calls(max_new_tokens=[4, 12, 9]))


@pytest.mark.filterwarnings("ignore:Position ids")
def test_prefix_tuning():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    whole(model.generate, calls(max_new_tokens=[4, 9, 1]))


def test_whisper_with_long_form_audio():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "vocab_size": 48, "num_mel_bins": 4, "max_source_positions": 10, "init_std": 0.5}
    sizes |= {f"{part}_{size}": 1 for part in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    tokens = {"pad_token_id": 20, "bos_token_id": 20, "eos_token_id": 20, "decoder_start_token_id": 21}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **tokens)).eval()
    model.generation_config = transformers.GenerationConfig(**tokens, no_timestamps_token_id=30)
    given = [
        {"input_features": torch.randn(batch, 4, frames), "attention_mask": torch.ones(batch, frames, dtype=torch.long)}
        for batch, frames in [(1, 20), (2, 20), (2, 50)]  # a window has 20 frames
    ]
    whole(functools.partial(model.generate, return_timestamps=True, max_new_tokens=6), given)


def test_example():
    from examples.generate import trace

    model = language_model("gpt2")
    graph = trace(model, pad_token_id=0)
    for given in calls(max_new_tokens=[4, 20, 1]):
        assert graph(**given).tolist() == model.generate(**given, pad_token_id=0).tolist()
