import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode


def test_swap_attention():
    pytest.importorskip("transformers")
    from examples.swap_attention import small_llama, swap

    model, ids = small_llama(), torch.randint(99, (3, 11))
    swapped = swap(model, ids[:2, :5])
    targets = [node.target for node in swapped.graph.nodes]
    assert targets.count(F.scaled_dot_product_attention) == 2 and F.softmax not in targets
    assert_close(swapped(ids).logits, model(ids).logits)


def test_count_flops():
    pytest.importorskip("transformers")
    from examples.count_flops import count, small_llama

    model, ids = small_llama(), torch.randint(99, (3, 11))
    counted = count(model, ids[:2, :5], {"input_ids": {0: Dim("batch"), 1: Dim("length")}})
    model.set_attn_implementation("eager")  # torch's counter has no formula for the fused kernel on a CPU
    with FlopCounterMode(display=False) as counter:
        model(ids)
    for path in ("model.layers.0.self_attn", "model.layers.1.mlp", "model.layers.1", "lm_head"):
        sizes = {symbol: {"batch": 3, "length": 11}[symbol.name] for symbol in counted[path].free_symbols}
        assert counted[path].subs(sizes) == sum(counter.get_flop_counts()[f"LlamaForCausalLM.{path}"].values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("tool", "model", "result"),
    [
        ("FX quantization", "Llama", "15 of 15 linear layers"),
        ("FX quantization", "BERT", "13 of 13 linear layers"),
        ("`to_hetero`", "GNN with a branch", "equal to eager"),
        ("`to_hetero`", "a layer in a branch", "refused"),
        ("Brevitas `quantize`", "CNN with a branch", "3 convolutions quantized, 0 batch norms left"),
    ],
)
def test_a_row_of_the_table(tool, model, result):
    from benchmarks.tools.__main__ import outcome
    from benchmarks.tools.jobs import JOBS

    job = next(job for job in JOBS if (job.tool, job.model) == (tool, model))
    pytest.importorskip("transformers" if job.package == "torch" else job.package)
    assert result in outcome(job)
