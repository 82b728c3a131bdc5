"""One line of the speed table, and the ways of holding a measurement against a target."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Row(NamedTuple):
    astfx: str
    beside: str
    result: str
    target: str = ""
    met: bool | None = None  # None where there is no target
    detail: str = ""  # tells the rows of one subject apart


class Effort(NamedTuple):
    rounds: int
    quick: bool


class Measure(NamedTuple):
    title: str
    subjects: Sequence[str]
    run: Callable[[str, Effort], Iterable[Row]]


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.2f} µs"


def at_most(limit: float, ours: float, peer: str, theirs: float) -> Row:
    ratio = ours / theirs
    return Row(duration(ours), f"{peer} {duration(theirs)}", f"{ratio:.2f}× the time", f"≤ {limit:g}×", ratio <= limit)


def faster(least: float, ours: float, peer: str, theirs: float) -> Row:
    ratio = theirs / ours
    return Row(duration(ours), f"{peer} {duration(theirs)}", f"{ratio:.1f}× as fast", f"≥ {least:g}×", ratio >= least)
