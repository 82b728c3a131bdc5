"""The verdict on the note of one call of an operator: true, false or missing."""

from __future__ import annotations

import contextlib
import itertools
import warnings

import torch
from torch import fx

import astfx
from benchmarks.operators.cases import Case, cases_of, fill, other_inputs
from benchmarks.shapes.watching import Watcher


def judge_all(names: list[str], samples: int, calls: int) -> list[tuple[str, str]]:
    warnings.simplefilter("ignore")
    cases = [(name, case) for name in names for case in itertools.islice(cases_of(name, samples, "cpu"), calls)]
    judged = [(f"{name} [{case.spelling}] {case}", _judge(case)) for name, case in cases]
    return [(found[0], f"{label} {found[1]}") for label, found in judged if found]


def _judge(case: Case) -> tuple[str, str] | None:
    """None for a call that eager mode rejects."""
    graph = fx.Graph()
    inputs = [graph.placeholder(f"x{number}") for number in range(len(case.tensors))]
    args, kwargs = fill(case.args, inputs), {name: fill(value, inputs) for name, value in case.kwargs.items()}
    try:
        op = "call_method" if isinstance(case.target, str) else "call_function"
        graph.output(graph.create_node(op, case.target, args, kwargs))
        watcher = Watcher(fx.GraphModule(torch.nn.Module(), graph))
        watcher(*[tensor.clone() for tensor in case.tensors])
    except Exception:
        return None
    watcher.missing.clear()
    astfx.propagate_shapes(watcher.module, case.tensors)
    for tensors in [case.tensors, *other_inputs(case.tensors)]:
        with contextlib.suppress(Exception):
            watcher(*[tensor.clone() for tensor in tensors])
        if watcher.false:
            return "false", f"\n    on {[list(tensor.shape) for tensor in tensors]}, {watcher.false[0]}"
    return ("missing" if watcher.missing else "true"), ""
