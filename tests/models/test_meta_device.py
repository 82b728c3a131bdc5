"""A model far too large for memory traces on the meta device."""

import pytest
import torch

import astfx


@torch.no_grad()
def test_llama_70b():
    pytest.importorskip("transformers")
    from benchmarks.large_llama import llama_70b, meta_tokens

    model = llama_70b()
    graph = astfx.symbolic_trace(model, example_args=(meta_tokens(2, 2048),), strict=True)

    assert sum(parameter.numel() for parameter in graph.parameters()) > 70e9
    assert all(tensor.is_meta for tensor in graph.state_dict().values())
    called = {node.target for node in graph.graph.nodes if node.op == "call_module"}
    assert {name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)} <= called
    assert graph(meta_tokens(3, 100)).logits.shape == (3, 100, model.config.vocab_size)
