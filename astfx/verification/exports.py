"""The comparison for a model that has left Python: an exported program, or a function around another runtime.

It differs from `verify` in three ways. Nothing can be seen inside the program, so the calls that reach other arms are
found on the traced graph. Any error of the program on a made-up call is a limit. And the program's kernels round
differently, so a call on which rounding decides the result, as it does between two equal scores, proves nothing.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from astfx import interrupts, isolation
from astfx.quiet import warnings_ignored
from astfx.verification import observation, safety
from astfx.verification.calls import Call, Trial
from astfx.verification.comparison import Comparison, compare, is_costly
from astfx.verification.graphs import GraphInspector
from astfx.verification.report import Remark, Report
from astfx.verification.sandbox import Outcome, Sandbox, Side, module_of
from astfx.verification.values import Criteria
from astfx.verification.variations import Variations

_CRITERIA = Criteria(results_only=True, exported=True)
_NUDGES = 3  # how often the model is nudged to see whether rounding decides its result
ROUNDING = "rounding errors decide the model's result, which changes if its numbers move in their last digits"


def compare_export(
    program: Callable[..., Any], model: Callable[..., Any], example: Call, traced: Callable[..., Any], fresh: bool
) -> Report:
    """Compare the numbers in the results, in order. With `fresh`, each call starts from the model's present state."""
    with torch.no_grad():
        trials = _trials_for_arms(traced, example, 6 if is_costly(model, example) else 60)
        method = functools.partial(_ExportComparison, trials, fresh)
        return compare(program, model, example, criteria=_CRITERIA, is_limit=lambda error: True, method=method)


def _trials_for_arms(traced: Callable[..., Any], example: Call, most: int) -> list[Trial]:
    """Made-up calls, each of which takes an arm that neither the example nor the calls before it take."""
    inspector, found = GraphInspector(traced), []

    def search() -> None:
        sandbox = Sandbox(traced, traced, [example])
        side, variations = Side(sandbox, traced, inspector.watch), Variations(example, sandbox.copy)
        first = safety.LineBudget()
        side.run(Trial("the example", example), 0, False, first)
        inspector.cover(inspector.take_new_arms())
        trials = itertools.chain(
            itertools.islice(variations.of_values(), most // 6), variations.far_afield(inspector.thresholds())
        )
        for trial in itertools.islice(filter(functools.partial(_is_no_stranger, example), trials), most):
            if all(arm.ran for arm in inspector.arms()):
                return
            side.reset()
            with contextlib.suppress(isolation.CannotRun), safety.no_device_assertions():
                with safety.no_huge_results(trial.call, example):
                    side.run(trial, 0, False, safety.LineBudget(20 * first.lines + 30_000))
                if arms := inspector.take_new_arms():
                    inspector.cover(arms)
                    found.append(trial)
            inspector.take_new_arms()

    if inspector.arms():
        with contextlib.suppress(isolation.CannotRun), warnings_ignored(), isolation.no_collectives():
            interrupts.shielded(search)
    return found


def _is_no_stranger(example: Call, trial: Trial) -> bool:
    """Runtimes differ in what `max` or `sort` make of a NaN, so a call may have one only where the example does."""
    pairs = zip(trial.call.tensors(), example.tensors())
    return all(new.is_meta or new.isfinite().all() or not old.isfinite().all() for new, old in pairs)


class _ExportComparison(Comparison):
    def __init__(self, trials: Sequence[Trial], fresh: bool, *parts: Any) -> None:
        super().__init__(*parts)
        self._trials, self._fresh = trials, fresh

    def run(self, example: Call, calls: Sequence[Call]) -> None:
        is_large, variations = is_costly(self._function, example), Variations(example, self._sandbox.copy)
        self._try(Trial("the example", example, made_up=False))
        self._try_some(variations.of_values(), 1 if is_large else 3)
        self._try_some(variations.of_sizes(), 2 if is_large else 9)
        self._try_some(variations.of_numbers(), 0 if is_large else 2)
        for trial in self._trials:
            self._try(trial)
        if not self._report.compared:
            self._report.obstacle = ROUNDING

    def _try(self, trial: Trial) -> bool:
        if self._fresh:
            self._start_again()
        return super()._try(trial)

    def _skip(self, trial: Trial, reason: str) -> bool:
        if reason is not ROUNDING:
            return super()._skip(trial, reason)
        self._report.skipped.append(Remark(f"{trial.label} {trial.call}", reason))
        self._start_again()
        return False

    def _confirm(self, trial: Trial, seed: int, first: Outcome) -> str:
        found = self._replay(self._graph, trial, seed, False)[0]
        wrong = self._mismatch(found, first)
        if wrong and wrong.what != observation.EXCEPTION:
            if any(self._mismatch(self._nudged(trial, seed, number), first) for number in range(_NUDGES)):
                # A model that does not even repeat itself is reported as such.
                if not self._mismatch(self._replay(self._model, trial, seed, False)[0], first):
                    return ROUNDING
        return super()._confirm(trial, seed, first)

    def _nudged(self, trial: Trial, seed: int, number: int) -> Outcome:
        """The model's call, with inputs and weights that are off by about as much as rounding errors add up to."""
        noise, call = torch.Generator().manual_seed(number), self._sandbox.copy(trial.call)
        self._model.reset()
        for earlier, its_seed in self._history:
            self._run(self._model, earlier, its_seed)
        twin = module_of(self._model.twin)
        own: Iterable[Tensor] = () if twin is None or twin is self._root else twin.parameters()
        for tensor in (*call.tensors(), *own):
            if tensor.is_floating_point() and tensor.is_contiguous() and not self._sandbox.is_shared(tensor):
                step = max(_CRITERIA.tolerance_for(tensor.dtype) / 200, torch.finfo(tensor.dtype).eps)
                factor = 1 + step * torch.randn(tensor.shape, generator=noise, device="cpu")
                tensor.copy_(
                    (tensor * factor.to(tensor)).where(tensor.abs() < torch.finfo(tensor.dtype).max / 2, tensor)
                )
        return self._run(self._model, trial._replace(call=call), seed)
