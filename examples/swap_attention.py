"""Finds the attention of a Llama by a pattern, and swaps it for torch's fused kernel."""

import torch
import torch.nn.functional as F
from torch import fx
from transformers import LlamaConfig, LlamaForCausalLM

import astfx


def attention(query, key, value, mask, scale, p, training):
    """As the model spells it. A parameter of a pattern matches any value, also a constant."""
    weights = torch.matmul(query, key.transpose(2, 3)) * scale + mask
    weights = F.softmax(weights, dim=-1, dtype=torch.float32).to(query.dtype)
    return torch.matmul(F.dropout(weights, p, training), value)


def fused(query, key, value, mask, scale, p, training):
    return F.scaled_dot_product_attention(query, key, value, mask, dropout_p=p * training, scale=scale)


def swap(model, example):
    graph = astfx.symbolic_trace(model, example_args=(example,))
    return astfx.apply_pass(graph, lambda part: fx.replace_pattern(part, attention, fused))


def small_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=99, num_hidden_layers=2, use_cache=False, attn_implementation="eager", **sizes)
    return LlamaForCausalLM(config).eval()


if __name__ == "__main__":
    model, ids = small_llama(), torch.randint(99, (3, 11))
    swapped = swap(model, torch.randint(99, (2, 5)))
    torch.testing.assert_close(swapped(ids).logits, model(ids).logits)
    count = len(swapped.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention))
    print(f"{count} attentions were swapped, and the logits agree with eager")
