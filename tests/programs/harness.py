"""Holds one program, in one mode, against its eager run."""

from __future__ import annotations

import contextlib
import random
import traceback
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

import astfx
from astfx.capture.state.blame import is_models_own
from astfx.errors import GuardError, SplitError, TraceWarning
from astfx.rewriting import NotRewritable
from tests.programs import exports, observing
from tests.programs.modes import GUARD_THE_EXAMPLE, MODES, Subject, loaded
from tests.programs.observing import CALLS, Run

VERDICTS = {
    "agrees": "every call agrees with eager",
    "guarded": "calls agree until one raises GuardError, after astfx said that it specialized",
    "refused": "astfx raised TraceError or NotRewritable, or the error that the program raises on the example",
    "mismatch": "a call differs from eager, or tracing changed something",
    "crash": "astfx raised something else while tracing",
}
FAILURES = ("mismatch", "crash")


class Outcome(NamedTuple):
    mode: str
    verdict: str
    detail: str = ""
    trace: str = ""  # the traceback, if there is one


def check(source: str, seed: int, modes: Iterable[str] = MODES) -> list[Outcome]:
    """The program's outcome in each mode. `seed` chooses the inputs."""
    with loaded(source) as module:
        expected = _eager(module, seed)
        return [
            Outcome(mode, *exports.judge(mode, module, seed))
            if mode in exports.TARGETS
            else _judge(mode, module, source, seed, expected)
            for mode in modes
        ]


def eager_errors(source: str, seed: int) -> set[str]:
    """The types of the errors that the program raises by itself."""
    with loaded(source) as module:
        return {type(run.error).__name__ for run in _eager(module, seed) if run.error}


def _build(module: ModuleType) -> Any:
    observing.seed_draws(0)
    return module.build()


def _eager(module: ModuleType, seed: int) -> list[Run]:
    model = _build(module)
    with _warnings():
        return [observing.run(model, model, model, seed, index) for index in range(CALLS)]


@contextlib.contextmanager
def _warnings() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def _surroundings(model: Any) -> dict[str, Any]:
    generators = {"torch's generator": torch.get_rng_state(), "Python's generator": hash(random.getstate())}
    return {**observing.state(model, model), **generators, "grad mode": torch.is_grad_enabled()}


def _raised(mode: str, verdict: str, error: BaseException, context: str = "") -> Outcome:
    summary = error.reason if isinstance(error, astfx.TraceError) else f"{type(error).__name__}: {error}"
    return Outcome(mode, verdict, context + summary.partition("\n")[0], "".join(traceback.format_exception(error)))


def _judge(mode: str, module: ModuleType, source: str, seed: int, expected: list[Run]) -> Outcome:
    model = _build(module)
    with contextlib.ExitStack() as cleanup, _warnings() as caught:
        observing.seed_draws(0)
        before = _surroundings(model)
        try:
            function, owner = MODES[mode](Subject(model, source, seed, cleanup))
        except Exception as error:
            # The graph would end in this error on every path that has not raised another one first.
            is_own = expected[0].error is not None and is_models_own(error)
            return _raised(mode, "refused" if is_own or _is_refusal(error) else "crash", error)
        if mode != "stored" and (changed := observing.difference(before, _surroundings(model))):
            return Outcome(mode, "mismatch", f"tracing changed {changed}")

        for index, wanted in enumerate(expected):
            if (
                mode in ("pruned", "partitioned", "optimized")
                and wanted.error
                and not observing.is_planned(wanted.error)
            ):
                break  # the operation that fails may be dead, and removing it removes its error
            got = observing.run(function, owner, model, seed, index)
            specialized = mode == "specialized" or any(issubclass(each.category, TraceWarning) for each in caught)
            if mode == "partitioned" and index == CALLS - 1 and got.error and not wanted.error:
                break  # this call breaks a guard, and a pure operation that moved ahead of the guard may raise first
            if isinstance(got.error, GuardError) and mode in GUARD_THE_EXAMPLE:
                if index == CALLS - 1:
                    break
                if specialized and index > 0:
                    return _raised(mode, "guarded", got.error)
            if outcome := _compare(mode, index, wanted, got):
                return outcome
    return Outcome(mode, "agrees")


def _is_refusal(error: Exception | None) -> bool:
    return isinstance(error, (NotRewritable, astfx.TraceError, astfx.passes.PassError))


def _compare(mode: str, index: int, wanted: Run, got: Run) -> Outcome | None:
    if (mode == "decorated" and _is_refusal(got.error)) or (mode == "stages" and isinstance(got.error, SplitError)):
        return _raised(mode, "refused", got.error)
    if type(got.error).__name__ != type(wanted.error).__name__:
        context = f"call {index}: expected {repr(wanted.error) if wanted.error else 'no error'}, got "
        return (
            _raised(mode, "mismatch", got.error, context) if got.error else Outcome(mode, "mismatch", context + "none")
        )
    difference = observing.difference(wanted.seen, got.seen)
    return Outcome(mode, "mismatch", f"call {index}: {difference}") if difference else None
