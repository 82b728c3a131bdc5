"""Operations on a dict in which some keys are there on some paths only (`state/entries.py`).

    inputs = {"x": x}
    if x.sum() > 0:
        inputs["mask"] = mask

    "mask" in inputs            the branch's test
    inputs["mask"]              a check that raises KeyError, and then `mask`
    inputs.get("mask", ones)    a branch between the two
    for key in inputs: ...      two unrolled iterations, of which the second is under a branch
    step(**inputs)              see `calls/varargs.py`

Any operation that is not here, or a key that depends on the inputs, moves the dict into the graph. A list with
optional items can be appended to, measured and iterated.
"""

from __future__ import annotations

import functools
import gc
import operator
from collections.abc import Callable, Iterable

from astfx import structures
from astfx.capture.builder import folding
from astfx.capture.builder.side_effects import cached_results
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.iterators import TracedIterator
from astfx.capture.state import native, objects
from astfx.capture.state.entries import KEY_TYPES, Entries, Place, entries_of, has_plain_keys, key_of, next_place
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, MaybeUnbound, join_bound, split_bound
from astfx.value import Value

Table = dict[Value, Value]


def _table(trace: Trace, owner: Value) -> Table:
    """A copy of the dict's entries, with the values as they are stored."""
    return dict(trace.contents(owner).read())


def _write(trace: Trace, owner: Value, pairs: Iterable[tuple[Value, Value]]) -> None:
    trace.will_change(owner)
    cached_results.note_change(trace, owner)
    trace.contents(owner).write(entries_of(pairs))


def on_this_path(trace: Trace, stored: Value) -> Value:
    """The stored value: plain or UNBOUND where the tests so far have decided whether its key is there."""
    if type(stored) is not MaybeUnbound:
        return stored
    return join_bound(folding.fold(trace, stored.is_bound), stored.value, stored.variable)


def _find(trace: Trace, owner: Value, key: Value) -> Value:
    return on_this_path(trace, _table(trace, owner).get(key, UNBOUND))


def or_else(trace: Trace, stored: Value, otherwise: Callable[[], Value]) -> Value:
    """The value where its key is there, and the result of `otherwise` on the other paths."""
    is_there, value = split_bound(stored)
    return forks.branch(trace, is_there, lambda: value, otherwise)


def _contains(trace: Trace, owner: Value, key: Value) -> Value:
    return split_bound(_find(trace, owner, key))[0]


def _get_item(trace: Trace, owner: Value, key: Value) -> Value:
    return or_else(trace, _find(trace, owner, key), lambda: native.throw(KeyError(key)))


def _get(trace: Trace, owner: Value, key: Value, default: Value = None) -> Value:
    return or_else(trace, _find(trace, owner, key), lambda: default)


def _set_item(trace: Trace, owner: Value, key: Value, value: Value) -> None:
    table = _table(trace, owner)
    stored = table.get(key, UNBOUND)
    if type(stored) is MaybeUnbound:
        is_there = split_bound(on_this_path(trace, stored))[0]
        if is_there is True:  # the flag is kept, so that merging with the other paths needs no new one
            value = MaybeUnbound(stored.is_bound, value, stored.variable)
        elif key != next(reversed(table)):
            place = next_place(key, table), MaybeUnbound(stored.is_bound, None, stored.variable)
            table = dict(place if each == key else (each, held) for each, held in table.items())
    table[key] = value
    _write(trace, owner, table.items())


def _pop(trace: Trace, owner: Value, key: Value, *default: Value) -> Value:
    value = _get(trace, owner, key, *default) if default else _get_item(trace, owner, key)
    table = _table(trace, owner)
    if key in table:
        _write(trace, owner, [(each, held) for each, held in table.items() if key_of(each) != key])
    return value


def _delete_item(trace: Trace, owner: Value, key: Value) -> None:
    _pop(trace, owner, key)


def _set_default(trace: Trace, owner: Value, key: Value, default: Value = None) -> Value:
    value = _get(trace, owner, key, default)
    _set_item(trace, owner, key, value)
    return value


def _length(trace: Trace, owner: Value) -> Value:
    entries = trace.contents(owner).read()
    flags = [split_bound(on_this_path(trace, stored))[0] for key, stored in entries if type(key) is not Place]
    known = sum(flag for flag in flags if type(flag) is bool)
    unknown = [flag for flag in flags if type(flag) is not bool]
    return functools.reduce(functools.partial(trace.stager.binary, "add"), unknown, known)


def _copy(trace: Trace, owner: Value) -> Value:
    made = trace.provenance.new(native.run(type(owner)) if type(owner) in structures.PLAIN_DICTS else {})
    _write(trace, made, trace.contents(owner).read())
    return made


def _append(trace: Trace, owner: Value, item: Value) -> None:
    _write(trace, owner, [*trace.contents(owner).read(), (None, item)])


_SUBSCRIPTS = {f"__{name}__": getattr(operator, name) for name in ("getitem", "setitem", "delitem", "contains")}
_OF_LISTS: dict[str, Callable[..., Value]] = {"append": _append, "__len__": _length}
_BY_KEY: dict[str, Callable[..., Value]] = {
    "__contains__": _contains,
    "__getitem__": _get_item,
    "__setitem__": _set_item,
    "__delitem__": _delete_item,
    "get": _get,
    "pop": _pop,
    "setdefault": _set_default,
}
_WITHOUT_ARGUMENTS: dict[str, Callable[..., Value]] = {
    "__len__": _length,
    "copy": _copy,
    "clear": lambda trace, owner: _write(trace, owner, ()),
    **{name: lambda trace, owner, name=name: structures.view(owner, name) for name in ("keys", "values", "items")},
}


def call_method(trace: Trace, owner: Value, name: str, *args: Value) -> Value:
    """One of the built-in methods, on a container that has optional entries."""
    is_plain = type(owner) in structures.PLAIN_DICTS  # OrderedDict's methods call those of a subclass
    if isinstance(owner, list):
        if name in _OF_LISTS:
            return _OF_LISTS[name](trace, owner, *args)
    elif is_plain or name not in ("pop", "setdefault", "copy"):
        if not args and name in _WITHOUT_ARGUMENTS:
            return _WITHOUT_ARGUMENTS[name](trace, owner)
        if args and name in _BY_KEY and type(key := folding.decide(trace, args[0])) in KEY_TYPES:
            return _BY_KEY[name](trace, owner, key, *args[1:])
    if name in _SUBSCRIPTS and type(owner) in (list, *structures.PLAIN_DICTS):
        return trace.call(_SUBSCRIPTS[name], trace.resolve(owner), *args)
    if type(owner) not in (list, *structures.PLAIN_DICTS) and objects.python_method(owner, name):
        trace.without_optional_entries()  # in the graph, the class's own method would be called a second time
    return trace.stager.method(trace.resolve(owner), name)(*args)


def in_order(trace: Trace, entries: Entries, keeps_absent: bool = False) -> list[tuple[Value, Value]]:
    """Each key with its stored value. One with several places comes once for each, and is there in one at most."""
    table, placed, found = dict(entries), dict[Value, Value](), []
    for entry, stored in entries:
        key, (is_there, value) = key_of(entry), split_bound(on_this_path(trace, stored))
        is_here = _choose(trace, placed.get(key, False), False, is_there)
        if type(entry) is Place:
            placed[key] = _choose(trace, placed.get(key, False), True, is_there)
            value = split_bound(table.get(key, UNBOUND))[1]
        if is_here is not False or keeps_absent:
            found.append((key, join_bound(is_here, value, str(key))))
    return found


def _choose(trace: Trace, test: Value, then: Value, otherwise: Value) -> Value:
    return forks.branch(trace, test, lambda: then, lambda: otherwise)


def update(trace: Trace, owner: Value, pairs: Iterable[tuple[Value, Value]]) -> None:
    """Store each pair in a dict, on the paths where it is there."""
    for key, stored in pairs:
        is_there, value = split_bound(stored)
        if trace.may_lack_keys(owner) and type(key) in KEY_TYPES and _lacks_for_sure(trace, owner, key):
            _write(trace, owner, [*trace.contents(owner).read(), (key, stored)])
        else:
            store = functools.partial(trace.call, structures.container_base(type(owner)).__setitem__, owner, key, value)
            forks.branch(trace, is_there, store, lambda: None)


def _lacks_for_sure(trace: Trace, owner: Value, key: Value) -> bool:
    if trace.home_of(owner) is not owner:
        return False
    state = trace.contents(owner).read()
    return has_plain_keys(state) and key not in dict(state)


def viewed(trace: Trace, value: Value) -> tuple[Value, str] | None:
    """For a container with optional entries or a view of one: the container, and "keys", "values" or "items"."""
    value = trace.home_of(value)
    kind = structures.DICT_VIEWS.get(type(value))
    owner = value if kind is None else trace.home_of(gc.get_referents(value)[0])
    if trace.entries(owner) is None or objects.python_method(owner, "__iter__"):
        return None
    return owner, kind or ("values" if isinstance(owner, list) else "keys")


class EntryIterator(TracedIterator):
    """Only for a `for` loop, which skips an item that is a MaybeUnbound on the paths where it is not there."""

    has_optional_items = True

    def __init__(self, trace: Trace, owner: Value, kind: str) -> None:
        self.trace, self._owner, self._kind = trace, owner, kind
        entries = trace.contents(owner).read()
        self._flags = [(key, split_bound(stored)[0]) for key, stored in in_order(trace, entries, keeps_absent=True)]
        self._first, self._position = self._presence(), 0  # the loop is unrolled, so it never goes back
        trace.arguments.note_order(dict(entries))

    def holds(self) -> Iterable[object]:
        return (self._owner,)

    def _presence(self) -> Value:
        entries = self.trace.entries(self._owner)
        return entries and tuple([(key, split_bound(stored)[0]) for key, stored in entries])

    def has_next(self) -> bool:
        if not objects.same(self._presence(), self._first):
            self.trace.without_optional_entries()
        return self._position < len(self._flags)

    def take(self) -> Value:
        (key, is_there), entries = self._flags[self._position], self.trace.contents(self._owner).read()
        value = split_bound(entries[self._position][1] if isinstance(self._owner, list) else dict(entries)[key])[1]
        self._position += 1
        return join_bound(is_there, {"keys": key, "values": value, "items": (key, value)}[self._kind], "item")
