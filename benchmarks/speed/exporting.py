"""How long an export takes beside torch's own, and how fast a whole `generate` runs in onnxruntime."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import astfx
from benchmarks.recipes import build, deep_llama, text_call
from benchmarks.speed.rows import Effort, Measure, Row, at_most, faster
from benchmarks.speed.timing import race
from benchmarks.tracers import exported, in_onnx, session_of

_EXPORTED = ("llama", "bert", "torchvision/resnet18")
_DEEP = "llama of 12 layers"
_NEW_TOKENS = 32
_LEAST_SPEEDUP = {"llama": 4, "distilgpt2": 1.2}
_EXPORTERS = {"torch.onnx": (astfx.export_onnx, in_onnx), "torch.export": (astfx.export, exported)}


def _export(beside: str, name: str, effort: Effort) -> Iterator[Row]:
    if name == _DEEP:
        model, example, rounds = deep_llama(12), text_call(2, 8), 1
    else:
        (model, (example, *_)), rounds = build(name if "/" in name else f"transformers/{name}"), effort.rounds // 3
    ours, torchs = partial(_EXPORTERS[beside][0], model, *example), partial(_EXPORTERS[beside][1], model, example)
    unchecked, checked, theirs = race(max(1, rounds), partial(ours, check=False), ours, torchs)
    yield at_most(1.3, unchecked, beside, theirs)._replace(detail="check=False")
    yield at_most(1.3, checked, beside, theirs)._replace(detail="with its check")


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
    "export": Measure("export to a program", (*_EXPORTED, _DEEP), partial(_export, "torch.export")),
    "onnx-export": Measure("export to ONNX", _EXPORTED, partial(_export, "torch.onnx")),
    "onnx-generate": Measure("`generate` in onnxruntime", tuple(_LEAST_SPEEDUP), _generate),
}
