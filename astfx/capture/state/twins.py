"""Objects that are separate while tracing, but may be one object when the model runs.

    first = state = State(h)
    while go(state):
        state = State(step(state.h))
    state.h = 0
    return first.h

The loop carries `state` field by field, so its body and the code after it each get a new State (`loop_carry`). If the
loop never runs, the one after it is really `first`. That does no harm while both are only read. A change to one poisons
its twins, so the last line ends the attempt. So does asking whether the two are the same. In the next attempt, that
loop carries its objects whole, as values of the graph.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from astfx.capture.state.values import Poison
from astfx.value import Value


class Group(NamedTuple):
    members: tuple[Value, ...]
    poison: Poison
    """What the others become when one is changed."""


class Twins(dict[int, Group]):
    """The group of each such object, by its id."""

    def link(self, linked: Iterable[Value], poison: Poison) -> None:
        members = {id(each): each for value in linked for each in self.of(value)}
        if len(members) > 1:
            self.update(dict.fromkeys(members, Group(tuple(members.values()), poison)))

    def of(self, value: Value) -> tuple[Value, ...]:
        """The object and its twins."""
        return self[id(value)].members if id(value) in self else (value,)

    def tell_apart(self, *values: Value) -> None:
        """Call before the identities of these objects are compared with each other."""
        seen: dict[int, Value] = {}
        for value in values if self else ():
            group = self.get(id(value))
            if group is not None and seen.setdefault(id(group), value) is not value:
                group.poison.complain()

    def identify(self, value: Value) -> None:
        """Call before an object's identity is used in any other way, as a key for instance."""
        if id(value) in self:
            self[id(value)].poison.complain()
