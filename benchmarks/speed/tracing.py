"""How long a trace takes: again in one process, and for the first time in a new one."""

from __future__ import annotations

import gc
import os
import sys
import tempfile
from collections.abc import Iterator

import torch
from torch import fx, nn

import astfx
from benchmarks.isolation import isolated
from benchmarks.recipes import Call, build, deep_llama, text_call
from benchmarks.speed.rows import Effort, Measure, Row, at_most, faster
from benchmarks.speed.timing import race, seconds
from benchmarks.tracers import exported, with_astfx

LANGUAGE_MODELS = ("llama", "bert", "t5")
_DEEP = "deep llama"
# What "imports aside" leaves out. Whatever else a first trace imports counts against it, and that includes libcst.
IMPORTS = (
    __name__,
    "astfx.api",
    "torch._dynamo",
    "torch.export._trace",
    *(f"transformers.models.{name}.modeling_{name}" for name in LANGUAGE_MODELS),
)


def _without_example(name: str, effort: Effort) -> Iterator[Row]:
    model = build(f"torchvision/{name}").model
    ours, theirs = race(3 * effort.rounds, lambda: astfx.symbolic_trace(model), lambda: torch.fx.symbolic_trace(model))
    yield at_most(1.25, ours, "torch.fx", theirs)


def _with_example(name: str, effort: Effort) -> Iterator[Row]:
    model, (example, *_) = build(f"transformers/{name}")
    ours, theirs = race(effort.rounds, lambda: with_astfx(model, example), lambda: exported(model, example))
    yield faster(10, ours, "torch.export", theirs)


def with_declared_sizes(model: nn.Module, example: Call) -> fx.GraphModule:
    """For a language model, whose batch size and lengths vary."""
    batch, length, target = torch.export.dims("batch", "length", "target", min=1)
    sizes = {name: (batch, target if name.startswith("decoder") else length) for name in example.kwargs}
    return with_astfx(model, example, dynamic_shapes=sizes)


def _with_sizes(name: str, effort: Effort) -> Iterator[Row]:
    if name == _DEEP:
        layers = 20 if effort.quick else 80
        model, example, rounds = deep_llama(layers), text_call(2, 8), 1
    else:
        (model, (example, *_)), rounds = build(f"transformers/{name}"), effort.rounds
    ours, theirs = race(rounds, lambda: with_declared_sizes(model, example), lambda: exported(model, example))
    row = faster(5 if name == _DEEP else 2, ours, "torch.export", theirs)
    yield row._replace(detail=f"{layers} layers") if name == _DEEP else row


def _first(name: str, effort: Effort) -> Iterator[Row]:
    laps = []
    for _ in range(max(1, effort.rounds // 2)):
        with tempfile.TemporaryDirectory() as cache:
            empty, _ = isolated(_first_here, "astfx", name, cache)
            theirs, _ = isolated(_first_here, "torch.export", name, cache)
            filled, libcst = isolated(_first_here, "astfx", name, cache)
        laps.append((empty, filled, theirs))
    empty, filled, theirs = map(min, zip(*laps))
    yield faster(2, empty, "torch.export", theirs)._replace(detail="empty cache")
    yield faster(5, filled, "torch.export", theirs)._replace(detail="filled cache")
    yield Row("", "", "libcst imported" if libcst else "no libcst", "no libcst", not libcst, "filled cache")


def _first_here(tracer: str, name: str, cache: str) -> tuple[float, bool]:
    """The seconds of this process's first trace, and whether libcst has been imported."""
    os.environ["ASTFX_CACHE_DIR"] = cache
    model, (example, *_) = build(f"transformers/{name}")
    trace = with_astfx if tracer == "astfx" else exported
    gc.collect()
    gc.freeze()  # as in a race
    with torch.no_grad():
        return seconds(lambda: trace(model, example)), "libcst" in sys.modules


MEASURES = {
    "blind": Measure("trace without an example", ("resnet50", "densenet121", "vit_b_32"), _without_example),
    "example": Measure("trace with an example", LANGUAGE_MODELS, _with_example),
    "sized": Measure("trace with declared sizes", (*LANGUAGE_MODELS, _DEEP), _with_sizes),
    "first": Measure("first trace in a process", LANGUAGE_MODELS, _first),
}
