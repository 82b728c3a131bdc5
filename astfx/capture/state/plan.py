"""What earlier attempts have found out, which the next one starts from."""

from __future__ import annotations

import types
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from astfx.capture.state.journal import Slot
from astfx.errors import Location
from astfx.value import Value

ANYTHING = "<anything>"
"""Among the names that untraced code assigns, it stands for one that is computed when the code runs."""


@dataclass
class Plan:
    """What earlier attempts found out. It only grows, so the attempts end."""

    state: dict[tuple[int, str], object] = field(default_factory=dict)
    """Attributes that outlive a call, by their owner's id and their name; the value is the owner."""
    state_names: dict[int, set[str]] = field(default_factory=dict)
    """The names in `state` for each owner's id, since that is asked for every layer and object."""
    escaping_dicts: set[str] = field(default_factory=set)
    """The names of the state that cannot be given a copy of the model's dict, since one of the two may change later."""
    expected: dict[int, set[str]] = field(default_factory=dict)
    """By an object's id, the attributes that untraced code may give it. Each becomes state if traced code reads it."""
    absence_shows: set[tuple[int, str]] = field(default_factory=set)
    """The state that the model deletes, or that it seeks in `__dict__` while the owner's class has that name too."""
    shared: dict[int, Value] = field(default_factory=dict)
    """Containers that outlive a call and that the graph changes."""
    c_objects: set[tuple[Location | None, type]] = field(default_factory=set)
    """The lines at which the graph, and not the tracer, makes a stateful object of a class written in C."""
    specialized: dict[Location, str] = field(default_factory=dict)
    opaque: dict[types.CodeType, str] = field(default_factory=dict)
    variables: dict[Hashable, Slot] = field(default_factory=dict)
    """The slots of global and closure variables that outlive a call."""
    watched: set[Location | None] = field(default_factory=set)
    """The `with` and `try` statements that cannot be run again by themselves, and whose handlers show."""
    objects_watched: set[Location | None] = field(default_factory=set)
    """Those whose handlers read containers or objects that the body assigns, which therefore move into the graph."""
    whole_objects: set[Location | None] = field(default_factory=set)
    """The staged loops that cannot carry objects field by field, since their identity matters."""
    containers_escape: bool = False
    """Whether no container gets optional entries, as when the model changes one while it iterates over it."""
    generators: set[tuple[Literal["mutating", "resumed", "left"], types.CodeType]] = field(default_factory=set)
    """Generators that change tensors between items, are resumed after `any` or `next`, or are left before their end."""
    tensor_attributes: set[str] = field(default_factory=set)
    """The names of the attributes that the model gives to tensors."""
    cached: dict[tuple[int, str], Value] = field(default_factory=dict)
    """The containers that cached properties would have kept, by their owner's id and their name."""
    set_up: Any = None
    """The hooks that the model installs at its first call."""
    hooks_stay: bool = False
    no_extra_arguments: bool = False
    observes_facts: bool = False
    """Whether facts that stand-ins cannot give are taken from a run of the example."""
    ranks_change: bool = False
    """Whether the model changes a tensor's rank or sizes in place, or its `data`."""

    def count_places(self) -> int:
        """How many entries it has of the kinds that end the attempt that finds them."""
        return len(self.specialized) + len(self.opaque) + len(self.watched) + len(self.objects_watched)
