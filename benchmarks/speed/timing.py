"""Times contenders in turns and keeps each one's best, since other work on the machine only ever adds time."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable

Work = Callable[[], object]


def seconds(work: Work, clock: Callable[[], float] = time.perf_counter) -> float:
    """One call. Collections that it causes count; garbage from earlier work does not."""
    gc.collect()
    start = clock()
    work()
    return clock() - start


def race(rounds: int, *contenders: Work) -> list[float]:
    """Seconds for each contender, after one call of each to warm up. For work of milliseconds or more.

    These are seconds of processor time: on a busy machine, waiting for a core would cost the longer work more.
    """
    for work in contenders:
        work()
    gc.collect()
    gc.freeze()  # otherwise a full collection walks the imported libraries, at the cost of whoever is running
    try:
        laps = [[seconds(work, time.process_time) for work in contenders] for _ in range(rounds)]
    finally:
        gc.unfreeze()
    return [min(times) for times in zip(*laps)]


def sprint(rounds: int, *contenders: Work) -> list[float]:
    """Seconds for each contender, for work of microseconds: many batches, each shorter than a scheduler's slice."""
    slowest = max(min(_batch(work, 1) for _ in range(5)) for work in contenders)
    calls = max(1, int(1e-3 / slowest))
    laps = [[_batch(work, calls) for work in contenders] for _ in range(40 * rounds)]
    return [min(times) for times in zip(*laps)]


def _batch(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls
