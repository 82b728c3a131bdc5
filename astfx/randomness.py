"""Drawing random numbers without leaving a mark on the global generators.

Putting a generator back also takes back what other threads have drawn from it meanwhile, and a data loader would then
get the same numbers twice. So draws go to private copies where that can be arranged. Where it cannot, as in code that
is not traced, only the generators that this thread has drawn from are put back.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import pickle
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType

import numpy as np
import torch

from astfx import interrupts, isolation
from astfx.torch_private import threads, tracing
from astfx.value import Value

Generator = ModuleType | random.Random | np.random.RandomState | torch.Generator
_PYTHON, _NUMPY = "random", "numpy.random"
_NUMPY_METHODS = frozenset(name for name in np.random.__all__ if name.islower())


def _global_generators() -> dict[str, Generator]:
    """By the name of their module, or for torch's by their device."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return {
        _PYTHON: random,  # the module has a generator's methods
        _NUMPY: np.random.rand.__self__,  # type: ignore[attr-defined]
        **{str(each.device): each for each in (torch.default_generator, *on_gpus)},
    }


def _state_of(generator: Generator) -> Value:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, (ModuleType, random.Random)) else generator.get_state()


def _set_state(generator: Generator, state: Value) -> None:
    generator.setstate(state) if isinstance(generator, (ModuleType, random.Random)) else generator.set_state(state)


def _comparable(state: Value) -> object:
    """A tensor's bytes are read directly, since an operator would be seen by the caller's modes and transforms."""
    if isinstance(state, torch.Tensor):
        with tracing.without_torch_function():
            return ctypes.string_at(state.data_ptr(), state.numel())
    return pickle.dumps(state) if isinstance(state, dict) else state


def _copy_of(generator: Generator) -> Generator:
    if isinstance(generator, ModuleType):
        return copy.copy(generator.random.__self__)
    return generator.clone_state() if isinstance(generator, torch.Generator) else copy.deepcopy(generator)


class Generators:
    """The state of Python's, NumPy's and torch's global generators."""

    def __init__(self) -> None:
        self._generators = _global_generators()
        self._states = {name: _state_of(each) for name, each in self._generators.items()}

    def advanced(self) -> set[str]:
        """The names of those that are in another state now, whichever thread has drawn from them."""
        pairs = self._generators.items()
        return {name for name, each in pairs if _comparable(_state_of(each)) != _comparable(self._states[name])}

    def have_advanced(self) -> bool:
        return bool(self.advanced())

    def restore(self, names: Iterable[str] | None = None) -> None:
        for name in self.advanced() if names is None else names:
            _set_state(self._generators[name], self._states[name])


@contextlib.contextmanager
def generators_restored() -> Iterator[Generators]:
    """For a block that seeds all the generators anyway. Any other should use `own_draws_undone`."""
    before = Generators()
    with interrupts.undoing(before.restore):
        yield before


def _draws(operator: threads.Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


class _Draws:
    """Finds out which global generators this thread draws from. None of them tells, so it watches the calls."""

    def __init__(self) -> None:
        self.before, self._seen = Generators(), set[str]()
        # Without another thread, or without a way to watch, every change counts as this thread's.
        self._can_watch = sys.getprofile() is None
        self.is_alone = threading.active_count() == 1

    def own(self) -> set[str]:
        advanced = self.before.advanced()
        if self.is_alone or not self._can_watch:
            return advanced
        return {name for name in advanced if (name if name in (_PYTHON, _NUMPY) else "torch") in self._seen}

    def undo(self) -> None:
        self.before.restore(self.own())

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with isolation.intercepted(self._on_operator), interrupts.undoing(self._stop):
            if self._can_watch:
                sys.setprofile(self._on_call)
            yield

    def _stop(self) -> None:
        if self._can_watch:
            sys.setprofile(None)

    def _on_operator(self, operator: threads.Operator, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        if _draws(operator):
            self._seen.add("torch")
        return operator(*args, **kwargs)

    def _on_call(self, frame: FrameType, event: str, callee: object) -> None:
        if event == "c_call":
            owner = getattr(callee, "__self__", None)
            if owner is random.random.__self__:  # type: ignore[attr-defined]
                self._seen.add(_PYTHON)
            elif type(owner) is torch.Generator and "get_state" not in str(callee):
                self._seen.add("torch")
        elif event == "call":
            if frame.f_code is threading.Thread.start.__code__:
                self.is_alone = False
            # NumPy's methods are compiled in a way that a profiler does not see, but their callers name them.
            elif not _NUMPY_METHODS.isdisjoint(frame.f_code.co_names):
                if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("astfx", "torch", "random"):
                    self._seen.add(_NUMPY)


@contextlib.contextmanager
def own_draws_undone() -> Iterator[Generators]:
    """Put back the global generators that this thread draws from in the block, and touch no other."""
    draws = _Draws()
    with interrupts.undoing(draws.undo), draws.watched():
        yield draws.before


_with_generator = functools.cache(threads.overload_with_generator)


class PrivateGenerators:
    """Gives a run the numbers that it would get from the global generators. Each is copied at its first use."""

    def __init__(self) -> None:
        self._copies: dict[str, Generator] = {}
        self._unwatched: _Draws | None = None

    @contextlib.contextmanager
    def stray_draws_undone(self) -> Iterator[None]:
        """Code may draw though it was declared pure. That goes unwatched, so it is undone only with no other thread."""
        draws = self._unwatched = _Draws()
        with interrupts.undoing(draws.undo):
            yield

    def named(self, name: str) -> Generator:
        """The copy for "random", "numpy.random" or a device."""
        if name not in self._copies:
            self._copies[name] = _copy_of(_global_generators()[name])
        return self._copies[name]

    def manual_seed(self, seed: int) -> torch.Generator:
        """Like `torch.manual_seed`, which would also leave the seed waiting for each device that is not yet in use."""
        copies = [self.named(name) for name in _global_generators() if name not in (_PYTHON, _NUMPY)]
        return next(iter([each.manual_seed(int(seed)) for each in copies if isinstance(each, torch.Generator)]))

    def run_operator(self, operator: threads.Operator, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        """An interceptor that hands a private generator to each operator that draws."""
        given = (*args, *kwargs.values())
        if not _draws(operator) or any(isinstance(each, torch.Generator) for each in given):
            return operator(*args, **kwargs)
        device = kwargs.get("device") or next((each.device for each in given if torch.is_tensor(each)), "cpu")
        if (overload := _with_generator(operator)) is not None and str(device) in _global_generators():
            return overload(*args, **kwargs | {"generator": self.named(str(device))})
        with self.in_place_of_globals():
            return operator(*args, **kwargs)

    @contextlib.contextmanager
    def in_place_of_globals(self) -> Iterator[None]:
        """For code that can only draw from the global generators. They go on from where the copies have got to."""
        draws, real, lent = _Draws(), _global_generators(), set(self._copies)
        with interrupts.undoing(lambda: draws.before.restore(lent | draws.own())):
            for name in lent:
                _set_state(real[name], _state_of(self._copies[name]))
            try:
                with draws.watched():
                    yield
            finally:
                if self._unwatched is not None:
                    self._unwatched.is_alone &= draws.is_alone
                self._copies |= {name: _copy_of(real[name]) for name in lent | draws.own()}
