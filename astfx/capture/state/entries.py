"""The contents of a dict whose keys are known, though some are there on some paths only.

    inputs = {"x": x}
    if mask is not None:
        inputs["mask"] = mask   # Entries: ("x", x), ("mask", MaybeUnbound(mask is not None, mask))
    inputs["scale"] = 2         # ..., ("scale", 2)
    inputs["mask"] = ones       # ("x", x), (Place("mask"), MaybeUnbound(...)), ("scale", 2), ("mask", ones)

The last line leaves `mask` second on one path and last on the other. The `Place` keeps that order exact.

A list of objects can have optional items in the same way. Its entries all have the key None.

The real dict holds none of this, so that code which knows nothing of optional keys cannot take one for present. Its
entries are its home in `Trace.homes`, and `Trace.resolve` moves it into the graph unless asked to keep them.
`expressions/optional_keys.py` has the operations that do ask.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from astfx.capture.state.values import UNBOUND, MaybeUnbound
from astfx.value import Value

KEY_TYPES = frozenset({str, int, type(None)})
"""The keys that such a dict may have. No two of different types are equal, as 1 and True would be."""

Pairs = tuple[tuple[Value, Value], ...]


class Entries(tuple[tuple[Value, Value], ...]):
    """Pairs of a key and a value, in which a MaybeUnbound value marks an optional key."""


@dataclass(frozen=True, eq=False)
class Place:
    """In place of a key: on the paths where this entry is there, the key stands here and not further on."""

    key: Value


def entries_of(pairs: Iterable[tuple[Value, Value]]) -> Pairs:
    """The pairs less the absent ones: Entries if any is optional, and otherwise a plain tuple."""
    kept = tuple([(key, value) for key, value in pairs if value is not UNBOUND])
    return Entries(kept) if any(type(value) is MaybeUnbound or type(key) is Place for key, value in kept) else kept


def common_order(states: Sequence[Pairs]) -> list[Value] | None:
    """All the keys of these states of a dict, in an order that agrees with each; None if there is no such order."""
    order: list[Value] = []
    for state in states:
        position = 0
        for key, _ in state:
            if type(key) not in KEY_TYPES and type(key) is not Place:
                return None
            if key not in order:
                order.insert(position, key)
            elif order.index(key) < position:
                return None
            position = order.index(key) + 1
    return order
