"""Traces one model once with one tracer, and holds the graph against eager on every call."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

import astfx
from astfx.lowering.layouts import split
from astfx.verification.values import Criteria, difference
from benchmarks.isolation import describe
from benchmarks.recipes import Call, build
from benchmarks.tracers import TRACERS

_TOLERANCE = 1e-3  # one for all tracers, some of which decompose operators and so round differently

VERDICTS = {
    "whole": "every call agrees with eager",
    "opaque": "every call agrees, but astfx warns that it kept some of the model's Python as one call",
    "narrow": "the example agrees, and a call with other sizes or masks raises",
    "refused": "tracing raises, or the graph raises on the example",
    "wrong": "a call silently gives another result",
    "unjudged": "the process ran out of time or died, or eager itself fails or differs in float64",
}


class Verdict(NamedTuple):
    kind: str
    reason: str = ""


@torch.no_grad()
def judge(entry: str, tracer: str) -> Verdict:
    """Raises if the model cannot be built or run in eager mode."""
    model, calls = build(entry)
    # A model may keep state from a call, which the tracer should not find there.
    reference = copy.deepcopy(model)
    expected = [_run(reference, made) for made in calls]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", astfx.TraceWarning)
            graph = TRACERS[tracer](model, copy.deepcopy(calls[0]))
    except Exception as error:
        return Verdict("refused", describe(error))

    raised = []
    for index, (made, wanted) in enumerate(zip(calls, expected)):
        try:
            result = _run(graph, made)
        except Exception as error:
            if index == 0:
                return Verdict("refused", f"on the example, {describe(error)}")
            raised.append(f"call {index + 1}: {describe(error)}")
        else:
            if "onnx" in tracer:  # a file has only the tensors, and a ModelOutput's each once
                wanted = split(wanted)[1]
            # Only astfx promises eager's containers; the others may give a dict for a dataclass.
            criteria = Criteria(_TOLERANCE, results_only=tracer != "astfx", exported="onnx" in tracer)
            if found := difference(result, wanted, criteria):
                kind = "unjudged" if _is_decided_by_rounding(reference, made, criteria) else "wrong"
                return Verdict(kind, f"call {index + 1}: {found}")
    if raised:
        return Verdict("narrow", raised[0])
    for warning in caught:
        if warning.category is astfx.TraceWarning and "opaque" in str(warning.message).partition("\n")[0]:
            return Verdict("opaque", describe(warning.message))
    return Verdict("whole")


def _is_decided_by_rounding(model: torch.nn.Module, made: Call, criteria: Criteria) -> bool:
    """Whether eager differs from itself in float64, as a deep network with random weights may."""

    def converted(value: Any, dtype: torch.dtype) -> Any:
        return pytree.tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value)

    exact = _run(copy.deepcopy(model).double(), converted(made, torch.float64))
    return bool(difference(converted(split(exact)[1], torch.float32), split(_run(model, made))[1], criteria))


@torch.no_grad()
def verify(entry: str) -> tuple[str, str]:
    """What `astfx.verify` says of astfx's graph, and the first line of each warning that tracing gave."""
    model, (example, *others) = build(entry)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", astfx.TraceWarning)
        graph = TRACERS["astfx"](model, copy.deepcopy(example))
    report = astfx.verify(graph, model, *example, calls=others)
    given = [str(warning.message).partition("\n")[0] for warning in caught if warning.category is astfx.TraceWarning]
    return str(report).partition("\n")[0], " ".join(given)


def _run(model: Callable[..., Any], made: Call) -> Any:
    torch.manual_seed(1)
    # TorchScript would spend its second call optimizing, which says nothing about what it captured.
    with torch.jit.optimized_execution(False):
        return copy.deepcopy(made).on(model)
