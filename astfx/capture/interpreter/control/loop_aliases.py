"""Which of the objects that a loop takes apart may be one and the same.

    best = state = State(h)
    while go(state):
        last, state = state, State(step(state.h))

The body gets a State of its own for each of the three variables. In the first iteration `best` and `state` are really
one object. In the next, `last` is what `state` was, and so it may be `best` too. The passes find such places, and the
objects that are made for them become twins (`state/twins.py`).
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from astfx.capture.interpreter.control.loop_carry import Path
from astfx.capture.state.twins import Twins
from astfx.capture.state.values import Poison
from astfx.value import Value

Placed = list[tuple[Path, Value]]


class Aliases:
    """Classes of places, which are paths, and of objects from before the loop, which go by their ids."""

    def __init__(self, twins: Twins, poison: Poison) -> None:
        self._twins, self._poison = twins, poison
        self._classes: dict[Hashable, frozenset[Hashable]] = {}
        self._older: dict[Hashable, Value] = {}

    def _join(self, keys: Iterable[Hashable]) -> bool:
        classes = {self._classes.get(key, frozenset([key])) for key in keys}
        joined = frozenset[Hashable]().union(*classes)
        self._classes.update(dict.fromkeys(joined, joined))
        return len(classes) > 1

    def note_initial(self, objects: Placed) -> None:
        for path, value in objects:
            self._older.update((id(each), each) for each in self._twins.of(value))
            self._join([path, *map(id, self._twins.of(value))])

    def note_final(self, objects: Placed, given: Placed, old: Iterable[Value]) -> bool:
        """Take in what an iteration leaves, and say whether that is news. It began with the `given` objects.

        `old` has those twins of the objects that are from before the loop.
        """
        self._older.update((id(each), each) for each in old)
        entered = {id(value): path for path, value in given}
        places: dict[int, list[Hashable]] = {}
        for path, value in objects:
            for key in map(id, self._twins.of(value)):
                places.setdefault(key, [entered[key]] if key in entered else [key] if key in self._older else [])
                places[key].append(path)
        return any([self._join(each) for each in places.values()])

    def link(self, objects: Placed) -> None:
        """Make twins of the objects in these places, and of the older ones that they may be."""
        groups: dict[frozenset[Hashable], list[Value]] = {}
        for path, value in objects:
            groups.setdefault(self._classes.get(path, frozenset([path])), []).append(value)
        for keys, members in groups.items():
            self._twins.link([*members, *(self._older[key] for key in keys if key in self._older)], self._poison)
