import functools

import pytest
import torch

import astfx
from tests.normalizing.programs import PROGRAMS
from tests.normalizing.support import Lowered, assert_same


@pytest.mark.parametrize("carries_may_grow", [False, True], ids=["fixed", "growing"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_normal_form_agrees_with_eager(name, carries_may_grow):
    build, calls = PROGRAMS[name]
    lowered, model = Lowered(build(), calls()[0], carries_may_grow=carries_may_grow), build()
    for own, given in zip(calls(), calls()):
        with torch.no_grad():
            assert_same((lowered(*given), given), (model(*own), own))


@pytest.mark.parametrize("name", ["tiles", "beams_reordered_and_written", "PackedAndSorted"])
def test_the_forms_that_need_most_of_a_target_run_in_onnxruntime(name):
    pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
    build, calls = PROGRAMS[name]
    exported = astfx.export_onnx(build(), calls()[0], check=False)
    for args in calls():
        with torch.no_grad():
            assert_same(exported(*args), build()(*args))


def test_the_beam_search_of_transformers():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32, initializer_range=0.5)
    model = transformers.GPT2LMHeadModel(config).eval()
    search = functools.partial(model.generate, num_beams=2, max_new_tokens=5, eos_token_id=3, pad_token_id=0)
    masks = torch.tensor([[0, 1, 1], [1, 1, 1]]), torch.tensor([[1]]), torch.ones(3, 6, dtype=torch.long)
    calls = [{"input_ids": torch.randint(4, 32, mask.shape) * mask, "attention_mask": mask} for mask in masks]
    lowered = Lowered(search, (), calls[0])
    for call in calls:
        assert torch.equal(lowered(**call), search(**call))
