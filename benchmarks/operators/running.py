"""Runs the sweep in worker processes, so that neither the database's import nor a crash reaches the caller."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from benchmarks import isolation
from benchmarks.operators import judge, onnx_judge
from benchmarks.operators.cases import Case, cases_of, database, distinct_cases_of
from benchmarks.operators.outcomes import Outcome, Verdict

SAMPLES = 2
ONNX_SAMPLES = 8
BATCH = 24  # A process's first trace is slow, so several operators share one.
SECONDS_PER_SAMPLE = 120
_IMPORTS = [__name__, "astfx.api", "torch.testing._internal.common_methods_invocations"]


class _Plan(NamedTuple):
    samples: int
    device: str
    onnx: bool

    def cases(self, name: str) -> list[Case]:
        return list((distinct_cases_of if self.onnx else cases_of)(name, self.samples, self.device))


def operator_names(pattern: str = "") -> list[str]:
    """The operators in whose names the regular expression is found, such as `add` or `div.floor_rounding`."""
    isolation.preload(_IMPORTS)
    return [name for name in isolation.isolated(_names) if re.search(pattern, name)]


def sweep(
    names: Sequence[str], samples: int | None = None, device: str = "cpu", jobs: int = 1, onnx: bool = False
) -> list[Outcome]:
    """An outcome for each aspect of each call, with up to `samples` samples for each operator and dtype.

    With `onnx` there is one for each call, which is exported and run in onnxruntime.
    """
    plan = _Plan(samples or (ONNX_SAMPLES if onnx else SAMPLES), device, onnx)
    if unknown := set(names) - set(operator_names()):
        raise ValueError(f"torch's OpInfo database has no operator named {', '.join(sorted(unknown))}")
    batches = [names[start : start + BATCH] for start in range(0, len(names), BATCH)]
    with ThreadPoolExecutor(jobs) as pool:
        results = pool.map(partial(_run_batch, plan=plan), batches)
        progress = tqdm(results, total=len(batches), unit="batch", leave=False, disable=None)
        return [outcome for outcomes in progress for outcome in outcomes]


def _run_batch(names: Sequence[str], plan: _Plan) -> list[Outcome]:
    """A batch whose process fails is halved until the operator to blame is alone."""
    try:
        return isolation.isolated(_judge_all, names, plan, seconds=SECONDS_PER_SAMPLE * plan.samples)
    except isolation.ProcessFailed:
        if len(names) == 1:
            return _run_apart(names[0], plan)
    middle = len(names) // 2
    return _run_batch(names[:middle], plan) + _run_batch(names[middle:], plan)


def _run_apart(name: str, plan: _Plan) -> list[Outcome]:
    """Gives each call a process. A crash is astfx's fault unless eager mode crashes on the same inputs."""
    run = partial(isolation.isolated, seconds=SECONDS_PER_SAMPLE)
    try:
        labels = run(_labels, name, plan)
    except isolation.ProcessFailed as error:
        return [Outcome(name, "", "", "all", Verdict.BUG, f"its samples could not be made: {error}")]
    outcomes = []
    for index, (spelling, sample) in enumerate(labels):
        verdict = Verdict.CRASHES
        try:
            run(_run_eagerly, name, plan, index)
            verdict = Verdict.BUG
            outcomes += run(_judge_one, name, plan, index)
        except isolation.ProcessFailed as error:
            outcomes.append(Outcome(name, spelling, sample, "all", verdict, str(error)))
    return outcomes


# The functions below run in a worker.


def _names() -> list[str]:
    return list(database())


def _labels(name: str, plan: _Plan) -> list[tuple[str, str]]:
    return [(case.spelling, str(case)) for case in plan.cases(name)]


def _run_eagerly(name: str, plan: _Plan, index: int) -> None:
    (onnx_judge if plan.onnx else judge).eager_runs(plan.cases(name)[index])


def _judge_one(name: str, plan: _Plan, index: int) -> list[Outcome]:
    return _outcomes(name, plan, plan.cases(name)[index])


def _judge_all(names: Sequence[str], plan: _Plan) -> list[Outcome]:
    cases = ((name, case) for name in names for case in plan.cases(name))
    return [outcome for name, case in cases for outcome in _outcomes(name, plan, case)]


def _outcomes(name: str, plan: _Plan, case: Case) -> list[Outcome]:
    os.environ["ASTFX_FATAL_BUGS"] = "1"
    sample, findings = str(case), (onnx_judge if plan.onnx else judge).judge(case)
    return [Outcome(name, case.spelling, sample, aspect, *finding) for aspect, finding in findings.items()]
