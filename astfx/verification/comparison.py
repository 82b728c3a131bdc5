"""Holds any callable against the eager model, call by call. Nothing here knows about graphs.

`graph` is whatever stands in for the model: a GraphModule, an exported program's module, or a function around another
runtime. For the last two, see `exports`.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from torch import Tensor, nn

from astfx import interrupts, isolation
from astfx.errors import GuardError, Location
from astfx.quiet import warnings_ignored
from astfx.verification import locating, observation, origins, safety, values
from astfx.verification.calls import Call, Trial
from astfx.verification.report import Arm, Difference, Remark, Report
from astfx.verification.sandbox import Outcome, Sandbox, Side, module_of
from astfx.verification.values import Criteria, Mismatch
from astfx.verification.variations import Variations

_LARGE = 2**20  # with more elements than this in its weights and example, a model gets fewer calls


class Inspector:
    """What can be seen inside the thing that stands in for the model. This one sees nothing."""

    def watch(self, twin: Any) -> None:
        """Called with each new copy of it."""

    def take_new_arms(self) -> set[str]:
        """The arms that have run since the last time, and are not `covered` yet."""
        return set()

    def cover(self, arms: set[str]) -> None:
        """These arms ran in a call that was compared."""

    def arms(self) -> list[Arm]:
        return []

    def thresholds(self) -> list[float]:
        """The numbers that decide about the arms that are not covered."""
        return []

    def site_of(self, error: Exception) -> locating.Site:
        """Where in the model an error of it belongs."""
        return locating.Site()


def compare(
    graph: Callable[..., Any],
    model: Callable[..., Any],
    example: Call,
    calls: Sequence[Call] = (),
    *,
    criteria: Criteria = values.DEFAULT,
    inspector: Inspector | None = None,
    is_limit: Callable[[Exception], bool] = lambda error: isinstance(error, GuardError),
    method: Callable[..., Comparison] | None = None,
) -> Report:
    """Compare copies of the two on the example, the `calls`, and calls made up from the example.

    `is_limit` tells the errors with which `graph` declines a made-up call that it was not built for. `method` makes
    a `Comparison` that chooses its calls in another way.
    """
    inspector = inspector or Inspector()
    report = Report(type(model).__name__ if isinstance(model, nn.Module) else getattr(model, "__name__", "the model"))
    try:
        with warnings_ignored(), isolation.no_collectives():
            sandbox = Sandbox(model, graph, [example, *calls])
            parts = sandbox, graph, model, criteria, inspector, is_limit, report
            interrupts.shielded(lambda: (method or Comparison)(*parts).run(example, calls))
    except isolation.CannotRun as error:
        report.obstacle = str(error)
    except _Ended:
        pass
    report.arms = inspector.arms()
    return report


def _tensors_of(model: Callable[..., Any], example: Call) -> list[Tensor]:
    root = module_of(model)
    return [*example.tensors(), *(root.parameters() if root is not None else ())]


def is_costly(model: Callable[..., Any], example: Call) -> bool:
    """Whether the model should get fewer calls."""
    return sum(each.numel() for each in _tensors_of(model, example) if not nn.parameter.is_lazy(each)) > _LARGE


class _Ended(Exception):
    """The report has its verdict."""


class Comparison:
    """The two sides make the same calls in step, so that state that goes from call to call is compared too.

    After a call that only one of them finished, both start again from fresh copies.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        graph: Callable[..., Any],
        model: Callable[..., Any],
        criteria: Criteria,
        inspector: Inspector,
        is_limit: Callable[[Exception], bool],
        report: Report,
    ) -> None:
        self._sandbox, self._criteria, self._inspector, self._is_limit = sandbox, criteria, inspector, is_limit
        self._report, self._root, self._graph_root, self._function = report, module_of(model), module_of(graph), model
        self._model, self._graph = Side(sandbox, model), Side(sandbox, graph, inspector.watch)
        self._history: list[tuple[Trial, int]] = []  # the calls since the last fresh start, with their seeds
        self._seeds = itertools.count(0x5EED)
        self._lines = 0  # the most that the model has run in a call that was asked for
        self._suffix = ""

    def run(self, example: Call, calls: Sequence[Call]) -> None:
        if any(tensor.is_meta for tensor in _tensors_of(self._function, example)):
            self._report.notes.append("Tensors on the meta device have no values; their shapes and dtypes count.")
        is_large = is_costly(self._function, example)
        variations = Variations(example, self._sandbox.copy)
        self._try(Trial("the example", example, made_up=False))
        for index, call in enumerate(calls):
            self._try(Trial(f"calls[{index}]", call, made_up=False))
        self._try(Trial("the example once more", example))
        self._try_some(variations.of_values(), 3 if is_large else 8)
        self._try_some(variations.of_sizes(), 3 if is_large else 12)
        self._try_some(itertools.chain(variations.of_numbers(), variations.of_grad_modes()), 4)
        self._search(example, variations, 12 if is_large else 100)
        if self._switch_mode() and self._try(Trial("the example", example)):
            self._try_some(variations.of_values(), 1 if is_large else 4)
            self._try_some(variations.of_sizes(), 0 if is_large else 2)
            self._search(example, variations, 0 if is_large else 100)

    def _try_some(self, trials: Iterable[Trial], wanted: int) -> None:
        """Go on until so many were compared, or three times as many were tried."""
        compared = filter(self._try, itertools.islice(trials, 3 * wanted))
        for _ in itertools.islice(compared, wanted):
            pass

    def _search(self, example: Call, variations: Variations, most: int) -> None:
        """Try calls on the graph alone, which is cheap, and compare those that reach a new arm."""
        for trial in itertools.islice(variations.far_afield(self._inspector.thresholds()), most):
            if all(arm.ran for arm in self._inspector.arms()):
                return
            self._start_again()
            limits = safety.no_huge_results(trial.call, example), safety.LineBudget(self._budget(trial))
            fits = True
            try:
                self._graph.run(trial, 0, False, self._limited(trial, *limits))
            except isolation.CannotRun as stopped:
                fits = not isinstance(stopped, safety.TooLarge)  # a graph that never ends has to be compared
            self._start_again()
            if self._inspector.take_new_arms() and fits:
                self._try(trial)

    def _switch_mode(self) -> bool:
        if self._root is None or self._graph_root is None or self._criteria.results_only:
            return False
        training = not self._root.training
        self._suffix, self._history = f" after {'train' if training else 'eval'}()", []
        try:
            self._model.train(training)
            self._graph.train(training)
        except NotImplementedError:  # an exported program has one mode
            return False
        return True

    def _start_again(self) -> None:
        self._history = []
        self._model.reset()
        self._graph.reset()

    def _budget(self, trial: Trial) -> float:
        return 20 * self._lines + 30_000 if trial.made_up else math.inf

    @contextlib.contextmanager
    def _limited(self, trial: Trial, *others: AbstractContextManager[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for manager in (*([safety.no_device_assertions()] if trial.made_up else []), *others):
                stack.enter_context(manager)
            yield

    def _run(self, side: Side, trial: Trial, seed: int, *during: AbstractContextManager[Any]) -> Outcome:
        return side.run(trial, seed, not self._criteria.results_only, self._limited(trial, *during))

    def _try(self, trial: Trial) -> bool:
        """Whether the call could be compared. A difference ends the whole comparison."""
        trial, seed = trial._replace(label=trial.label + self._suffix), next(self._seeds)
        self._inspector.take_new_arms()
        budget = safety.LineBudget(self._budget(trial))
        try:
            expected = self._run(self._model, trial, seed, budget)
        except isolation.CannotRun as stopped:
            return self._skip(trial, f"the model was stopped: {stopped}")
        self._lines = self._lines if trial.made_up else max(self._lines, budget.lines)
        error = expected.observed.error
        is_accident = error is not None and not origins.is_deliberate(error)
        if error is not None and is_accident and trial.made_up:
            return self._skip(trial, f"the model fails with {origins.brief(error)}")
        try:
            found = self._run(self._graph, trial, seed, safety.LineBudget(100 * budget.lines + 500_000))
        except isolation.CannotRun as stopped:
            self._end(
                trial, Mismatch("the call", f"the model ends, but the graph was stopped: {stopped}"), locating.Site()
            )
        if trial.made_up and found.observed.error is not None and self._is_limit(found.observed.error):
            self._report.limits.append(Remark(f"{trial.label} {trial.call}", origins.brief(found.observed.error)))
            self._start_again()
            return False
        differs = self._mismatch(found, expected) is not None
        del found  # its gradients are as large as the model
        if differs and (reason := self._confirm(trial, seed, expected)):
            return self._skip(trial, reason)
        if error is not None and is_accident and not self._report.compared:
            return self._skip(trial, f"the model itself fails with {origins.brief(error)}")
        self._report.compared.append(f"{trial.label} {trial.call}")
        self._inspector.cover(self._inspector.take_new_arms())
        self._history.append((trial, seed))
        if is_accident:  # how far either had come by then is no part of the promise
            self._start_again()
        return True

    def _skip(self, trial: Trial, reason: str) -> bool:
        if not trial.made_up:
            self._report.obstacle = f"on {trial.label} {reason}"
            raise _Ended
        self._report.skipped.append(Remark(f"{trial.label} {trial.call}", reason))
        self._start_again()
        return False

    def _mismatch(self, found: Outcome, expected: Outcome) -> Mismatch | None:
        error, criteria = expected.observed.error, self._criteria
        if error is not None and (criteria.results_only or not origins.is_deliberate(error)):
            return observation.error_mismatch(found.observed.error, error, criteria)
        if (wrong := observation.mismatch(found.observed, expected.observed, criteria)) or criteria.results_only:
            return wrong
        # The graph need not have what the model leaves alone, and it may have attributes of its own.
        names = [*expected.changed, *(name for name in found.changed if name in expected.state)]
        return observation.state_mismatch(found.state, expected.state, names, criteria) or observation.state_mismatch(
            found.outside, expected.outside, list(expected.outside | found.outside), criteria
        )

    def _replay(self, side: Side, trial: Trial, seed: int, recorded: bool) -> tuple[Outcome, locating.Recording]:
        """The call once more, from fresh copies that have made the same calls before it."""
        side.reset()
        for earlier, its_seed in self._history:
            self._run(side, earlier, its_seed)
        recording = locating.Recording(module_of(side.twin))
        if recorded:
            return side.run(trial, seed, False, self._limited(trial, recording)), recording
        return self._run(side, trial, seed), recording

    def _confirm(self, trial: Trial, seed: int, first: Outcome) -> str:
        """End with the difference, if it is the graph's fault. Otherwise say why the call proves nothing.

        A model may read the clock, or another thread may have drawn from the generators meanwhile.
        """
        expected, found = (self._replay(side, trial, seed, False)[0] for side in (self._model, self._graph))
        unsteady = self._mismatch(first, expected)
        if unsteady and unsteady.what in expected.observed.draws:
            found = found._replace(observed=found.observed._replace(draws=expected.observed.draws))
        elif unsteady:
            return f"the model does not repeat itself under one seed ({unsteady.what} changes)"
        if wrong := self._mismatch(found, expected):
            self._end(trial, wrong, self._locate(trial, seed, wrong, found, expected))
        return ""

    def _locate(self, trial: Trial, seed: int, wrong: Mismatch, found: Outcome, expected: Outcome) -> locating.Site:
        ours, theirs = found.observed.error, expected.observed.error
        if theirs is not None and wrong.what == observation.EXCEPTION:
            return locating.site_of(origins.frames_of(theirs), module_of(self._model.twin))
        if ours is not None and wrong.what == observation.EXCEPTION and any(site := self._inspector.site_of(ours)):
            return site
        model, graph = (self._replay(side, trial, seed, True)[1] for side in (self._model, self._graph))
        tables = (expected.observed.result, *expected.state.values(), *expected.outside.values())
        leaves = [table[wrong.what] for table in tables if wrong.what in table]
        if wrong.what in expected.observed.gradients | found.observed.gradients or wrong.what.endswith("requires_grad"):
            leaves = list(expected.observed.result.values())
        site = locating.parting(model, graph, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
        return site if any(site) else self._definition(wrong.what)

    def _definition(self, what: str) -> locating.Site:
        """Where no tensor tells more: the start of `forward`, in the module that owns the attribute if it is one."""
        path, function = None, self._function
        if self._root is not None:
            owners = (each for each in self._root.named_modules() if f"self.{each[0]}.".replace("..", ".") in what)
            path, module = max(owners, key=lambda each: len(each[0]), default=("", self._root))
            function = module.forward if path or isinstance(function, nn.Module) else function
        code = getattr(inspect.unwrap(function), "__code__", None)
        return locating.Site(path, code and Location(code.co_filename, code.co_firstlineno, code.co_name))

    def _end(self, trial: Trial, wrong: Mismatch, site: locating.Site) -> NoReturn:
        self._report.difference = Difference(wrong.what, wrong.detail, trial.label, trial.call, *site)
        if self._root is not None and self._graph_root is not None and self._root.training != self._graph_root.training:
            self._report.notes.append("One of the two is in training mode, and the other is not.")
        raise _Ended
