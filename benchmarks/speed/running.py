"""How long a graph takes to run. The models are tiny, so that overhead is not lost in arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import astfx
from astfx.ir.regions import If, While
from benchmarks.recipes import Subject, build, call
from benchmarks.speed.rows import Effort, Measure, Row, at_most, duration
from benchmarks.speed.timing import race, sprint
from benchmarks.speed.tracing import LANGUAGE_MODELS, with_declared_sizes
from benchmarks.tracers import with_astfx

_LOOP_ROUNDS = 100
_LONG_INPUT = 4096


def _graph(name: str, effort: Effort) -> Iterator[Row]:
    model, (example, *_) = _mlp() if name == "mlp" else build(f"transformers/{name}")
    contenders = [with_astfx(model, example), model]
    if name == "mlp":  # torch.fx cannot trace the others
        contenders.append(torch.fx.symbolic_trace(model))
    ours, eager, *others = sprint(effort.rounds, *(partial(example.on, contender) for contender in contenders))
    yield at_most(1, ours, "eager", eager)
    for theirs in others:
        yield at_most(1.1, ours, "torch.fx", theirs)


def _simplified(name: str, effort: Effort) -> Iterator[Row]:
    model, (example, *_) = build(f"transformers/{name}")
    simplified = with_astfx(model, example)
    astfx.simplify(simplified)
    contenders = simplified, with_declared_sizes(model, example), model
    *ours, eager = sprint(effort.rounds, *(partial(example.on, contender) for contender in contenders))
    for seconds, detail in zip(ours, ("simplify", "dynamic_shapes")):
        yield at_most(0.75, seconds, "eager", eager)._replace(detail=detail)


def _mlp() -> Subject:
    return Subject(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval(), [call(torch.rand(2, 8))])


def _branch(x: Tensor, n: int) -> Tensor:
    if n > 0:
        x = x.neg()
    return x


def _loop(x: Tensor, n: int) -> Tensor:
    while n > 0:
        x, n = x.neg(), n - 1
    return x


def _region(name: str, effort: Effort) -> Iterator[Row]:
    function, kind, n = (_branch, If, 1) if name == "one If" else (_loop, While, _LOOP_ROUNDS)
    graph = astfx.symbolic_trace(function)
    if not any(isinstance(module, kind) for module in graph.modules()):
        raise RuntimeError(f"the graph has no {kind.__name__} to measure")
    x = torch.rand(2)
    # `forward`, because nn.Module's own call is no part of the region's cost.
    times = sprint(effort.rounds, partial(graph.forward, x, n), partial(function, x, n))
    ours, eager = (time / n for time in times)
    extra = (ours - eager) * 1e6
    yield Row(duration(ours), f"eager {duration(eager)}", f"{extra:.2f} µs more", "< 5 µs", extra < 5)


def _decorated(name: str, effort: Effort) -> Iterator[Row]:
    model, (example, *_) = build(f"transformers/{name}")
    decorated = astfx.trace(build(f"transformers/{name}").model)
    ours, eager = sprint(effort.rounds, partial(example.on, decorated), partial(example.on, model))
    yield at_most(1.1, ours, "eager", eager)


def _long_input(name: str, effort: Effort) -> Iterator[Row]:
    """Here attention takes most of the time, so what counts is whether the graph builds a mask that eager does not."""
    model, (example, *_) = build(f"transformers/{name}")
    ids = example.kwargs["input_ids"][:1].repeat(1, _LONG_INPUT)[:, :_LONG_INPUT]
    long = call(input_ids=ids, attention_mask=torch.ones_like(ids))
    contenders = {
        "`@astfx.trace`": astfx.trace(build(f"transformers/{name}").model),
        **{
            f'`"{path}"` path': astfx.symbolic_trace(model, example_kwargs=example.kwargs, library_path=path)
            for path in ("eager", "traceable")
        },
    }
    eager, *times = race(effort.rounds, *(partial(long.on, each) for each in (model, *contenders.values())))
    *fast, traceable = (
        at_most(1.05, ours, "eager", eager)._replace(detail=detail) for detail, ours in zip(contenders, times)
    )
    yield from (*fast, traceable._replace(target="", met=None))


MEASURES = {
    "run": Measure("run the graph", (*LANGUAGE_MODELS, "mlp"), _graph),
    "simplified": Measure("run the simplified graph", ("llama",), _simplified),
    "region": Measure("run a region", ("one If", "one loop round"), _region),
    "decorator": Measure("call through `@astfx.trace`", ("llama",), _decorated),
    "long": Measure(f"run on {_LONG_INPUT:,} tokens", ("llama",), _long_input),
}
