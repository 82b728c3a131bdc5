"""transformers' `generate` as one graph: how long it takes to trace, and to run."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import astfx
from benchmarks.recipes import build
from benchmarks.speed.rows import Effort, Measure, Row, at_most, duration
from benchmarks.speed.timing import race

_NEW_TOKENS = 32
_MOST_SECONDS = 2


def _generate(name: str, effort: Effort) -> Iterator[Row]:
    model, (example, *_) = build(f"transformers/{name}+cache")

    class Generate(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return self.model.generate(
                input_ids=input_ids, attention_mask=attention_mask, max_new_tokens=_NEW_TOKENS, eos_token_id=None
            )

    eager = Generate()
    trace = partial(astfx.symbolic_trace, eager, example_kwargs=example.kwargs, strict=True)
    (seconds,) = race(effort.rounds, trace)
    yield Row(duration(seconds), "", "", f"< {_MOST_SECONDS} s", seconds < _MOST_SECONDS, "tracing")
    graph = trace()
    if not torch.equal(example.on(graph), example.on(eager)):
        raise RuntimeError("the graph gives other tokens than the model")
    ours, theirs = race(3 * effort.rounds, partial(example.on, graph), partial(example.on, eager))
    yield at_most(0.8, ours, "eager", theirs)._replace(detail=f"running for {_NEW_TOKENS} tokens")


MEASURES = {"generate": Measure("`generate`", ("llama",), _generate)}
