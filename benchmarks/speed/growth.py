"""What a model ten times as big costs in time and memory: in tracing, in each pass, and in a decorated call."""

from __future__ import annotations

import copy
import gc
import pickle
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, fx, nn

import astfx
from benchmarks.recipes import deep_llama, text_call
from benchmarks.speed.constructs import PROGRAMS, model_class
from benchmarks.speed.rows import Effort, Measure, Row, duration
from benchmarks.speed.timing import Work, race, sprint
from benchmarks.tracers import with_astfx

_LIMIT = 12
Trace = Callable[[], fx.GraphModule]


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x: Tensor) -> Tensor:
        if x.sum() > 0:
            x = self.linear(x).relu()
        return x - 1


def _blocks(depth: int) -> Trace:
    return partial(astfx.symbolic_trace, nn.Sequential(*(_Block() for _ in range(depth))))


def _llama(depth: int) -> Trace:
    return partial(with_astfx, deep_llama(depth), text_call(2, 8))


def _steps(trace: Trace, calls: int) -> dict[str, Work]:
    graph = trace()
    piece = {node: 3 * index // len(graph.graph.nodes) for index, node in enumerate(graph.graph.nodes)}
    untouched = [copy.deepcopy(graph) for _ in range(calls)]
    return {
        "tracing": trace,
        "eliminate_dead_code": lambda: astfx.eliminate_dead_code(untouched.pop()),  # it works in place
        "split_module": lambda: astfx.split_module(graph, graph, piece.__getitem__),
        "apply_pass": lambda: astfx.apply_pass(graph, lambda part: part),
        "to_source": lambda: astfx.to_source(graph),
        "deepcopy": lambda: copy.deepcopy(graph),
        "pickle": lambda: pickle.loads(pickle.dumps(graph)),
    }


def _peak_bytes(work: Work) -> int:
    """Python's own allocations, which unlike the resident size are exact. Tensors' storage is not among them."""
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _row(detail: str, small: float, large: float, depth: int, show: Callable[[float], str]) -> Row:
    ratio = large / small
    at_large, at_small = f"{10 * depth}: {show(large)}", f"{depth}: {show(small)}"
    return Row(at_large, at_small, f"{ratio:.1f}×", f"≤ {_LIMIT}×", ratio <= _LIMIT, detail)


def _growth(name: str, effort: Effort) -> Iterator[Row]:
    make, depth = (_blocks, 50) if name == "branching blocks" else (_llama, 8)
    if effort.quick:
        depth //= 4
    rounds = max(1, effort.rounds // 2)
    # Each step also runs once to warm up, and once for its memory.
    small, large = (_steps(make(size), rounds + 2) for size in (depth, 10 * depth))
    for step in small:
        yield _row(f"{step}, time", *race(rounds, small[step], large[step]), depth, duration)
        peaks = _peak_bytes(small[step]), _peak_bytes(large[step])
        yield _row(f"{step}, memory", *peaks, depth, _megabytes)


def _repeats(construct: str, effort: Effort) -> Iterator[Row]:
    count = 2 if "nested" in construct else 100 if "numbers" in construct else 20
    if effort.quick:
        count = max(1, count // 4)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", astfx.TraceWarning)
        small, large = (
            partial(
                astfx.symbolic_trace, model_class(construct, size, Path(folder))(), example_args=(torch.ones(3, 4),)
            )
            for size in (count, 10 * count)
        )
        rows = [
            _row("time", *race(effort.rounds, small, large), count, duration),
            _row("memory", _peak_bytes(small), _peak_bytes(large), count, _megabytes),
        ]
    yield from rows


def _megabytes(size: float) -> str:
    return f"{size / 1e6:.2f} MB"


class _Lookup(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.by_key, self.members = {index: index for index in range(size)}, set(range(size))
        self.by_index, self.array = list(range(size)), np.arange(size)

    def forward(self, x: Tensor) -> Tensor:
        return x * (
            self.by_key[3] + self.by_key.get(4, 0) + self.by_index[5] + int(self.array[6]) + (7 in self.members)
        )


def _tables(name: str, effort: Effort) -> Iterator[Row]:
    size = 1_000 if effort.quick else 10_000
    small, large = (partial(astfx.trace(_Lookup(each)), torch.ones(2)) for each in (size, 10 * size))
    yield _row("time", *sprint(effort.rounds, small, large), size, duration)
    yield _row("memory", _peak_bytes(small), _peak_bytes(large), size, lambda size: f"{size:.0f} B")


MEASURES = {
    "growth": Measure("ten times the depth", ("branching blocks", "llama layers"), _growth),
    "repeats": Measure("tracing ten times as many", tuple(PROGRAMS), _repeats),
    "tables": Measure("a decorated call with ten times the entries", ("dict, list, set and array",), _tables),
}
