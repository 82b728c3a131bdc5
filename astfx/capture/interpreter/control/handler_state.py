"""The state that a handler finds when the body has failed at a node that is not known while tracing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from torch import fx

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.builder.side_effects import arguments, discovery, write_through
from astfx.capture.interpreter.control.forks import RESULT
from astfx.capture.interpreter.control.saved_variables import SavedVariables
from astfx.capture.state.journal import Change, Changes, Contents, Escaped, Flag, Mark, PathFact, Slot
from astfx.capture.state.provenance import Past
from astfx.capture.state.signals import Retrace
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, Poison
from astfx.errors import Location
from astfx.installed import is_installed_file
from astfx.value import Value


class HandlerState:
    """What the body has changed is lost to its handlers, unless the body was watched: then the graph keeps copies."""

    def __init__(self, trace: Trace, site: Location | None) -> None:
        self._trace, self._site = trace, site
        self._changes: Changes = {}
        self._saved: SavedVariables | None = None

    @property
    def is_watched(self) -> bool:
        return self._saved is not None

    @property
    def prologue(self) -> list[fx.Node]:
        """The nodes that have to run before the body."""
        return self._saved.prologue.nodes if self._saved else []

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
            if structures.is_record(slot.read()) and not trace.provenance.is_outside(slot.read()):
                lifting.escape(trace, slot.read())  # before the body, which may fail before it gets to it
        self._saved = SavedVariables(trace, slots, moves_objects)
        trace.errors.watchers.append(self._saved)

    def watch_what_changed(self, past: Past) -> None:
        """For a second run of the body. The containers that it changes move into the graph."""
        changes = [change for change in self._changes.values() if not self._fills_librarys_memo(change)]
        slots = [slot for slot, _, _ in changes if not _is_bookkeeping(slot) and past.has_slot(slot)]
        for slot in slots:
            if isinstance(slot, Contents):
                lifting.move(self._trace, slot.owner)
        self.watch([slot for slot in slots if not isinstance(slot, Contents)])

    def _fills_librarys_memo(self, change: Change) -> bool:
        """Whether a library's `try` only fills a table on first use. Moved, it would make each look-up a branch.

        In the user's own `try`, such an entry may be a note of how far the body has come, which the handler reads.
        """
        in_library = self._site is not None and is_installed_file(self._site.file)
        return in_library and isinstance(change.slot, Contents) and discovery.is_memo(self._trace, change)

    def stop_watching(self) -> None:
        if self._saved is not None:
            self._trace.errors.watchers.remove(self._saved)

    def enter(self, past: Past | None) -> None:
        """Put the state in place. `past` is None for a handler that is only tried out."""
        gone = Poison(lambda: self._complain(may_retry=past is not None))
        for slot, _, _ in self._changes.values():
            if isinstance(slot, PathFact):
                self._trace.journal.store(slot, UNBOUND)
        for change in self._changes.values():
            slot = change.slot
            if not _is_bookkeeping(slot) and not change.is_void and (past is None or past.has_slot(slot)):
                self._lose(change, gone)
        if self._saved is not None:
            self._saved.load(gone)
        for slot, before, after in self._changes.values():
            if slot.key in self._trace.arguments.variables and before is not UNBOUND and arguments.is_flat(after):
                write_through.load(self._trace, slot)  # the real one is up to date, also where untraced code has failed

    def _lose(self, change: Change, gone: Poison) -> None:
        trace, slot = self._trace, change.slot
        origin = trace.arguments.origins.get(id(slot.owner))
        if not isinstance(slot, Contents):
            trace.journal.store(slot, gone)
        elif origin is not None and arguments.is_written_through(change.after):
            trace.journal.store(slot, Escaped(trace.value_of(origin.node)))  # the real argument is up to date
        elif not trace.provenance.is_outside(slot.owner):
            trace.journal.store(slot, Escaped(gone))

    def _complain(self, may_retry: bool) -> NoReturn:
        trace = self._trace
        if may_retry and self._site not in trace.plan.objects_watched:
            trace.plan.objects_watched.add(self._site)
            trace.signal(Retrace(f"a handler of {self._site} reads an object that the body changes"))
        trace.unsupported(
            "a handler reads an object that the body may have changed before it failed", fix="assign it in the handler"
        )


def _is_bookkeeping(slot: Slot) -> bool:
    return isinstance(slot, (PathFact, Flag)) or slot.name is RESULT


def is_poisoned(value: Value) -> bool:
    return isinstance(value.home if isinstance(value, Escaped) else value, Poison)
