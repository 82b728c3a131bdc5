"""Quantize a pretrained DistilBERT, and compare its answers with the float model's. It downloads 270 MB."""

import torch
from torch import nn
from torch.ao.quantization import QConfigMapping, per_channel_dynamic_qconfig
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

import astfx

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SUBJECTS = ["The film", "Her second novel", "Dinner at the harbour", "This keyboard", "The whole trip"]
VERDICTS = [
    "was a delight from start to finish.",
    "left me bored and a little angry.",
    "is better than it has any right to be.",
    "promises a lot and delivers little.",
    "was fine, I suppose.",
    "is not bad at all.",
    "has its moments, but they are few.",
    "took a while to win me over.",
    "is something that I would not recommend to anyone.",
    "was neither good nor bad.",
    "made my week.",
    "could have been so much more.",
]


def quantize(model: nn.Module, example: dict[str, torch.Tensor]) -> torch.fx.GraphModule:
    graph = astfx.symbolic_trace(model.eval(), example_kwargs=example)
    mapping = QConfigMapping().set_global(per_channel_dynamic_qconfig)
    observed = astfx.apply_pass(graph, lambda part: prepare_fx(part, mapping, example_inputs=()))
    return astfx.apply_pass(observed, convert_fx)


@torch.no_grad()
def main() -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSequenceClassification.from_pretrained(NAME)
    batches = [
        dict(tokenizer([f"{subject} {verdict}" for verdict in VERDICTS], padding=True, return_tensors="pt"))
        for subject in SUBJECTS
    ]
    quantized = quantize(model, batches[0])
    same = torch.cat([quantized(**each).logits.argmax(-1) == model(**each).logits.argmax(-1) for each in batches])
    print(f"the quantized model agrees with the float model on {int(same.sum())} of {len(same)} sentences")


if __name__ == "__main__":
    main()
