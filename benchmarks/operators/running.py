"""Runs the sweep in worker processes, so that neither the database's import nor a crash reaches the caller."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tqdm import tqdm

from benchmarks import isolation
from benchmarks.operators.cases import Case, cases_of, database
from benchmarks.operators.judge import eager_runs, judge
from benchmarks.operators.outcomes import Outcome, Verdict

SAMPLES = 2
BATCH = 24  # A process's first trace is slow, so several operators share one.
SECONDS_PER_SAMPLE = 120
_IMPORTS = [__name__, "astfx.api", "torch.testing._internal.common_methods_invocations"]


def operator_names(pattern: str = "") -> list[str]:
    """The operators in whose names the regular expression is found, such as `add` or `div.floor_rounding`."""
    isolation.preload(_IMPORTS)
    return [name for name in isolation.isolated(_names) if re.search(pattern, name)]


def sweep(names: Sequence[str], samples: int = SAMPLES, device: str = "cpu", jobs: int = 1) -> list[Outcome]:
    """An outcome for each aspect of each call, with up to `samples` samples for each operator and dtype."""
    if unknown := set(names) - set(operator_names()):
        raise ValueError(f"torch's OpInfo database has no operator named {', '.join(sorted(unknown))}")
    batches = [names[start : start + BATCH] for start in range(0, len(names), BATCH)]
    with ThreadPoolExecutor(jobs) as pool:
        results = pool.map(partial(_run_batch, samples=samples, device=device), batches)
        progress = tqdm(results, total=len(batches), unit="batch", leave=False, disable=None)
        return [outcome for outcomes in progress for outcome in outcomes]


def _run_batch(names: Sequence[str], samples: int, device: str) -> list[Outcome]:
    """A batch whose process fails is halved until the operator to blame is alone."""
    try:
        return isolation.isolated(_judge_all, names, samples, device, seconds=SECONDS_PER_SAMPLE * samples)
    except isolation.ProcessFailed:
        if len(names) == 1:
            return _run_apart(names[0], samples, device)
    middle = len(names) // 2
    return _run_batch(names[:middle], samples, device) + _run_batch(names[middle:], samples, device)


def _run_apart(name: str, samples: int, device: str) -> list[Outcome]:
    """Gives each call a process. A crash is astfx's fault unless eager mode crashes on the same inputs."""
    run = partial(isolation.isolated, seconds=SECONDS_PER_SAMPLE)
    try:
        labels = run(_labels, name, samples, device)
    except isolation.ProcessFailed as error:
        return [Outcome(name, "", "", "all", Verdict.BUG, f"its samples could not be made: {error}")]
    outcomes = []
    for index, (spelling, sample) in enumerate(labels):
        verdict = Verdict.CRASHES
        try:
            run(_run_eagerly, name, samples, device, index)
            verdict = Verdict.BUG
            outcomes += run(_judge_one, name, samples, device, index)
        except isolation.ProcessFailed as error:
            outcomes.append(Outcome(name, spelling, sample, "all", verdict, str(error)))
    return outcomes


# The functions below run in a worker.


def _names() -> list[str]:
    return list(database())


def _labels(name: str, samples: int, device: str) -> list[tuple[str, str]]:
    return [(case.spelling, str(case)) for case in cases_of(name, samples, device)]


def _run_eagerly(name: str, samples: int, device: str, index: int) -> None:
    eager_runs(list(cases_of(name, samples, device))[index])


def _judge_one(name: str, samples: int, device: str, index: int) -> list[Outcome]:
    return _outcomes(name, list(cases_of(name, samples, device))[index])


def _judge_all(names: Sequence[str], samples: int, device: str) -> list[Outcome]:
    cases = ((name, case) for name in names for case in list(cases_of(name, samples, device)))
    return [outcome for name, case in cases for outcome in _outcomes(name, case)]


def _outcomes(name: str, case: Case) -> list[Outcome]:
    os.environ["ASTFX_FATAL_BUGS"] = "1"
    sample = str(case)
    return [Outcome(name, case.spelling, sample, aspect, *finding) for aspect, finding in judge(case).items()]
