"""What a model ten times as deep costs in time and memory, in tracing and in each pass."""

from __future__ import annotations

import copy
import gc
import pickle
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor, fx, nn

import astfx
from benchmarks.recipes import text_call, tiny_config
from benchmarks.speed.rows import Effort, Measure, Row, duration
from benchmarks.speed.timing import Work, race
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
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(tiny_config("llama", num_hidden_layers=depth)).eval()
    return partial(with_astfx, model, text_call(2, 8))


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
        yield _row(f"{step}, memory", *peaks, depth, lambda size: f"{size / 1e6:.2f} MB")


MEASURES = {"growth": Measure("ten times the depth", ("branching blocks", "llama layers"), _growth)}
