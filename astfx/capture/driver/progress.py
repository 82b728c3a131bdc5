"""Whether the attempts are getting anywhere.

A model has only so many lines, functions and objects, so an attempt that adds one of those to the plan is progress, and
there is no limit on such attempts. A model can also hand the tracer new objects or names on every attempt, for example
from a cache that is keyed by the time. Those never run out, so they do not count.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from astfx import structures
from astfx.capture.state.signals import TraceError
from astfx.capture.state.trace import Trace

# An attempt may find something real that does not count, such as an attribute that the model has yet to create.
_PATIENCE = 20
_RESTARTS_BEFORE_SCOUTING = 3  # a scout costs a whole attempt, which a model with one or two such places is spared


class Progress:
    def __init__(self) -> None:
        self._counted: set[Hashable] = set()
        self._sizes: dict[str, int] = {}
        self._first_objects: dict[int, object] | None = None
        self._idle = self._place_count = self._restarts = 0
        self.needs_scout = False
        """Whether the next attempt should be a scout, since one after another has been cut short."""

    def review(self, trace: Trace) -> str:
        """Call after each attempt that gave no graph. Says what it added to the plan, or refuses to go on."""
        before = len(self._counted)
        self._counted.update(_places(trace), self._objects(trace))
        self._idle = 0 if len(self._counted) > before else self._idle + 1
        has_new_place, self._place_count = trace.plan.count_places() > self._place_count, trace.plan.count_places()
        self._restarts += has_new_place
        self.needs_scout = has_new_place and self._restarts >= _RESTARTS_BEFORE_SCOUTING and not trace.has_ended
        added = self._additions(trace)
        if self._idle > _PATIENCE:
            raise TraceError(
                f"tracing does not settle, since every attempt meets new state ({added})",
                fix="look for state that the model creates anew on each call",
            )
        return added

    def _objects(self, trace: Trace) -> list[Hashable]:
        """The plan's state, as far as it was there when the first of it was found."""
        plan = trace.plan
        attributes = [*plan.state, *plan.cached]
        if not (attributes or plan.shared or plan.variables):
            return []
        if self._first_objects is None:
            self._first_objects = trace.provenance.outside()
        old = self._first_objects
        return [
            *(
                (owner, name if name in structures.own_dict(old[owner]) else None)
                for owner, name in attributes
                if owner in old
            ),
            *(container for container in plan.shared if container in old),
            *(slot.name for slot in plan.variables.values()),
        ]

    def _additions(self, trace: Trace) -> str:
        values = {field.name: getattr(trace.plan, field.name) for field in dataclasses.fields(trace.plan)}
        sizes = {name: len(value) if isinstance(value, (dict, set)) else bool(value) for name, value in values.items()}
        earlier, self._sizes = self._sizes, sizes
        grown = [f"{name} +{more}" for name, size in sizes.items() if (more := size - earlier.get(name, 0))]
        return ", ".join(grown) or "nothing"


def _places(trace: Trace) -> list[Hashable]:
    """The plan's entries that stand for a place in the source."""
    plan = trace.plan
    return [
        *(("specialized", site) for site in plan.specialized),
        *(("watched", site) for site in plan.watched),
        *(("objects watched", site) for site in plan.objects_watched),
        *(("whole objects", site) for site in plan.whole_objects),
        *((trait, code.co_filename, code.co_firstlineno) for trait, code in plan.generators),
        *(("opaque", code.co_filename, code.co_firstlineno, code.co_name) for code in plan.opaque),
    ]
