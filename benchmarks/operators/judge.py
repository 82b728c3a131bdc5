"""Holds the graphs of one call against eager mode."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import astfx
from benchmarks.isolation import describe
from benchmarks.operators.cases import Case, Shown, other_inputs
from benchmarks.operators.outcomes import Verdict
from benchmarks.operators.probes import ASPECTS, Question, answers, apply, probe, questions_about

Finding = tuple[Verdict, str]


class Run(NamedTuple):
    tensors: tuple[Tensor, ...]
    result: Any


def eager_runs(case: Case) -> list[Run]:
    return runs_on(case, case.tensors, other_inputs(case.tensors))


def runs_on(case: Case, example: tuple[Tensor, ...], others: Iterable[tuple[Tensor, ...]]) -> list[Run]:
    """The example's run and then those of the other inputs that eager mode accepts. Empty if it rejects the example."""

    def run(tensors: tuple[Tensor, ...]) -> Run:
        return Run(tensors, _call(lambda *copies: apply(case, copies), tensors))

    try:
        runs = [run(example)]
    except Exception:
        return []
    for tensors in others:
        with suppress(Exception):
            runs.append(run(tensors))
    return runs


def judge(case: Case) -> dict[str, Finding]:
    """A finding for each aspect that the result has."""
    runs = eager_runs(case)
    if not runs:
        return {}
    questions = list(questions_about(runs[0].result))
    groups = {aspect: group for aspect in ASPECTS if (group := [q for q in questions if q.aspect == aspect])}
    hold = partial(_hold, case, runs)
    # One trace is enough if its graph answers every question on every input, because then no guard hid anything.
    if all(_expected(run, questions) is not None for run in runs) and hold(questions)[0] is Verdict.AGREES:
        return dict.fromkeys(groups, (Verdict.AGREES, ""))
    return {aspect: hold(group) for aspect, group in groups.items()}


def _hold(case: Case, runs: list[Run], questions: list[Question]) -> Finding:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", astfx.TraceWarning)
        try:
            graph = _call(
                lambda *copies: astfx.symbolic_trace(probe(case, questions), example_args=copies), case.tensors
            )
        except astfx.TraceError as error:
            return Verdict.NOT_TRACED, describe(error)
        except Exception as error:
            return Verdict.BUG, describe(error, 300)
    finding = _compare(graph, runs, questions)
    warned = [warning.message for warning in caught if isinstance(warning.message, astfx.TraceWarning)]
    # A warning does not excuse a graph that fails.
    return (Verdict.NOT_TRACED, describe(warned[0])) if warned and not finding[0].fails else finding


def _compare(graph: Callable[..., Any], runs: list[Run], questions: list[Question]) -> Finding:
    finding = Verdict.AGREES, ""
    for run in runs:
        expected = _expected(run, questions)
        if expected is None:
            continue
        where = "on the example" if run is runs[0] else f"on {', '.join(repr(Shown(each)) for each in run.tensors)}"
        try:
            found = _call(graph, run.tensors)
        except Exception as error:
            detail = f"{where}: expected an answer, found {describe(error, 300)}"
            if run is runs[0]:
                return Verdict.REFUSES, detail
            if not isinstance(error, astfx.GuardError):
                return Verdict.WRONG, detail
            finding = Verdict.GUARDED, detail
            continue
        for question, right, given in zip(questions, expected, found, strict=True):
            if given is not right:
                return Verdict.WRONG, f"{where}: `{question}` expected {right}, found {given}"
    return finding


def _expected(run: Run, questions: list[Question]) -> list[bool] | None:
    """None if this result lacks what a question reads, as a shorter tuple lacks an item."""
    try:
        return answers(run.result, questions)
    except (IndexError, TypeError, AttributeError):
        return None


def _call(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
    """Every call gets its own copies and the same seed, because an operator may change its arguments or draw."""
    torch.default_generator.manual_seed(0)
    return function(*[tensor.clone() for tensor in tensors])
