"""ONNX: how long an export takes beside torch's own, and how fast a whole `generate` runs in onnxruntime."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import astfx
from benchmarks.recipes import build, text_call
from benchmarks.speed.rows import Effort, Measure, Row, at_most, faster
from benchmarks.speed.timing import race
from benchmarks.tracers import in_onnx, session_of

_NEW_TOKENS = 32
_LEAST_SPEEDUP = {"llama": 4, "distilgpt2": 1.2}


def _export(name: str, effort: Effort) -> Iterator[Row]:
    model, (example, *_) = build(name if "/" in name else f"transformers/{name}")
    ours = partial(astfx.export_onnx, model, *example)
    unchecked, checked, theirs = race(
        max(1, effort.rounds // 3), partial(ours, check=False), ours, partial(in_onnx, model, example)
    )
    yield at_most(1.3, unchecked, "torch.onnx", theirs)._replace(detail="check=False")
    yield at_most(1.3, checked, "torch.onnx", theirs)._replace(detail="with its check")


def _generate(name: str, effort: Effort) -> Iterator[Row]:
    """One prompt of 8 tokens, on one thread. distilgpt2 has its pretrained weights, and so needs a download."""
    import transformers

    if name == "distilgpt2":
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    else:
        model = build(f"transformers/{name}+cache").model
    inputs = text_call(1, 8).kwargs
    call = inputs | {"max_new_tokens": _NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}
    session = session_of(astfx.export_onnx(model.generate, kwargs=call, check=False))
    run = partial(session.run, None, {key: tensor.numpy() for key, tensor in inputs.items()})
    if not torch.equal(torch.from_numpy(run()[0]), model.generate(**call)):
        raise RuntimeError("onnxruntime gives other tokens than the model")
    ours, eager = race(effort.rounds, run, partial(model.generate, **call))
    yield faster(_LEAST_SPEEDUP[name], ours, "eager", eager)._replace(detail=f"{_NEW_TOKENS} tokens")


MEASURES = {
    "onnx-export": Measure("export to ONNX", ("llama", "bert", "torchvision/resnet18"), _export),
    "onnx-generate": Measure("`generate` in onnxruntime", tuple(_LEAST_SPEEDUP), _generate),
}
