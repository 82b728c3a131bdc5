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

from astfx.capture.state.values import UNBOUND, MaybeUnbound, join_bound, split_bound
from astfx.value import Value

KEY_TYPES = frozenset({str, int, type(None)})
"""The keys that such a dict may have. No two of different types are equal, as 1 and True would be."""

Pairs = tuple[tuple[Value, Value], ...]


class Entries(tuple[tuple[Value, Value], ...]):
    """Pairs of a key and a value, in which a MaybeUnbound value marks an optional key."""


@dataclass(frozen=True)
class Place:
    """In place of a key: on the paths where this entry is there, the key stands here and not further on.

    A key's places are numbered, so that each pass over a loop's body comes to the same ones.
    """

    key: Value
    number: int


def next_place(key: Value, entries: Iterable[Value]) -> Place:
    return Place(key, 1 + max((each.number for each in entries if type(each) is Place and each.key == key), default=0))


def key_of(entry: Value) -> Value:
    return entry.key if type(entry) is Place else entry


def has_plain_keys(state: Pairs) -> bool:
    return all(type(key_of(entry)) in KEY_TYPES for entry, _ in state)


def entries_of(pairs: Iterable[tuple[Value, Value]]) -> Pairs:
    """The pairs less the absent ones: Entries if any is optional, and otherwise a plain tuple."""
    kept = tuple([(key, value) for key, value in pairs if value is not UNBOUND])
    return Entries(kept) if any(type(value) is MaybeUnbound or type(key) is Place for key, value in kept) else kept


def common_order(states: Sequence[Pairs]) -> list[Value]:
    """An order of entries into which each of these states of a dict fits. A key that comes again leaves a Place.

    For the keys `a b` and `b a`, it is `Place(b) a b`.
    """
    keys: list[Value] = []
    for state in states:
        position = 0
        for entry, _ in state:
            try:
                position = keys.index(key_of(entry), position)
            except ValueError:
                keys.insert(position, key_of(entry))
            position += 1
    last, order = {key: position for position, key in enumerate(keys)}, list[Value]()
    for position, key in enumerate(keys):
        order.append(key if position == last[key] else next_place(key, order))
    return order


def fitted(state: Pairs, order: Sequence[Value]) -> dict[Value, Value]:
    """What the state stores for the entries of an order that it fits into."""
    found, free = {key: stored for key, stored in state if type(key) is not Place}, iter(order)
    for entry, stored in state if Place in map(type, order) else ():
        taken = next(each for each in free if key_of(each) == key_of(entry))
        if type(taken) is Place:
            found[taken] = join_bound(split_bound(stored)[0], None, str(taken.key))
    return found
