"""The state that a handler finds when the body has failed at a node that is not known while tracing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import fx

from astfx.capture.basics import objects
from astfx.capture.basics.ages import Past
from astfx.capture.basics.journal import Change, Changes, Contents, Flag, Knowledge, Mark, Moved, Slot
from astfx.capture.basics.limits import Retrace
from astfx.capture.basics.values import UNBOUND, Lost
from astfx.capture.control.forks import RESULT
from astfx.capture.control.scratch import Scratch
from astfx.capture.nodes import arguments, lifting, write_through
from astfx.capture.nodes.trace import Trace
from astfx.errors import Location


class Aftermath:
    """What the body has changed is lost to its handlers, unless the body was watched: then the graph keeps copies."""

    def __init__(self, trace: Trace, site: Location | None) -> None:
        self._trace, self._site = trace, site
        self._changes: Changes = {}
        self._scratch: Scratch | None = None

    @property
    def is_watched(self) -> bool:
        return self._scratch is not None

    @property
    def prologue(self) -> list[fx.Node]:
        """The nodes that have to run before the body."""
        return self._scratch.prologue.nodes if self._scratch else []

    def note_changes(self, mark: Mark, abandoned: Iterable[Changes]) -> None:
        """Call at the body's end, with the changes of its paths that raised. Those are the ones that handlers see."""
        self._changes = self._trace.journal.touched_since(mark)
        for changes in abandoned:
            for key, change in changes.items():
                if key not in self._changes or self._changes[key].is_void:
                    self._changes[key] = change

    def watch(self, slots: list[Slot]) -> None:
        trace = self._trace
        moves_objects = self._site in trace.plan.objects_watched
        for slot in slots if moves_objects else ():
            if objects.is_record(slot.read()) and not trace.ages.is_outside(slot.read()):
                lifting.escape(trace, slot.read())  # before the body, which may fail before it gets to it
        self._scratch = Scratch(trace, slots, moves_objects)
        trace.errors.watchers.append(self._scratch)

    def watch_what_changed(self, past: Past) -> None:
        """For a second run of the body. The containers that it changes move into the graph."""
        slots = [slot for slot, _, _ in self._changes.values() if not _is_bookkeeping(slot) and past.has_slot(slot)]
        for slot in slots:
            if isinstance(slot, Contents):
                lifting.move(self._trace, slot.owner)
        self.watch([slot for slot in slots if not isinstance(slot, Contents)])

    def stop_watching(self) -> None:
        if self._scratch is not None:
            self._trace.errors.watchers.remove(self._scratch)

    def enter(self, past: Past | None) -> None:
        """Put the state in place. `past` is None for a handler that is only tried out."""
        gone = Lost(lambda: self._complain(may_retry=past is not None))
        for slot, _, _ in self._changes.values():
            if isinstance(slot, Knowledge):
                self._trace.journal.store(slot, UNBOUND)
        for change in self._changes.values():
            slot = change.slot
            if not _is_bookkeeping(slot) and not change.is_void and (past is None or past.has_slot(slot)):
                self._lose(change, gone)
        if self._scratch is not None:
            self._scratch.load(gone)
        for slot, before, after in self._changes.values():
            if slot.key in self._trace.arguments.variables and before is not UNBOUND and arguments.is_flat(after):
                write_through.load(self._trace, slot)  # the real one is up to date, also where untraced code has failed

    def _lose(self, change: Change, gone: Lost) -> None:
        trace, slot = self._trace, change.slot
        origin = trace.arguments.origins.get(id(slot.owner))
        if not isinstance(slot, Contents):
            trace.journal.store(slot, gone)
        elif origin is not None and arguments.is_written_through(change.after):
            trace.journal.store(slot, Moved(trace.value_of(origin.node)))  # the real argument is up to date
        elif not trace.ages.is_outside(slot.owner):
            trace.journal.store(slot, Moved(gone))

    def _complain(self, may_retry: bool) -> None:
        trace = self._trace
        if may_retry and self._site not in trace.plan.objects_watched:
            trace.plan.objects_watched.add(self._site)
            trace.signal(Retrace())
        trace.limit(
            "a handler reads an object that the body may have changed before it failed", fix="assign it in the handler"
        )


def _is_bookkeeping(slot: Slot) -> bool:
    return isinstance(slot, (Knowledge, Flag)) or slot.name is RESULT


def is_lost(value: Any) -> bool:
    return isinstance(value.home if isinstance(value, Moved) else value, Lost)
