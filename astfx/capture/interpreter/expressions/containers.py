"""The methods of lists, dicts, sets and deques. They run as Python while no graph value decides what they do."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import NamedTuple

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.builder.side_effects import attribute_state, cached_results
from astfx.capture.interpreter.control import forks, loops
from astfx.capture.interpreter.expressions import items, operators, optional_keys
from astfx.capture.state import native, objects
from astfx.capture.state.entries import Entries
from astfx.capture.state.tables import by_name
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, Choice, GraphValue, VarArgs
from astfx.ir import ops
from astfx.value import Value

_names = str.split
_READERS = frozenset(
    _names(
        "keys values items copy get index count union intersection difference symmetric_difference issubset issuperset"
    )
    + _names("isdisjoint __len__ __iter__ __reversed__ __eq__ __ne__ __repr__ __reduce_ex__ __reduce__ __add__ __or__")
)
_KEYED = (dict, set, frozenset)


class _Method(NamedTuple):
    """A method in C, with its container and its keyword arguments."""

    trace: Trace
    owner: Value
    name: str
    unbound: Callable[..., Value]
    keywords: dict[str, Value]

    def run(self, *args: Value) -> Value:
        if self.name not in _READERS:
            self.trace.will_change(self.owner)
            cached_results.note_change(self.trace, self.owner)
        result = native.run(self.unbound, self.owner, *args, **self.keywords)
        return self.trace.provenance.new(result) if self.name == "copy" else result

    def record(self, *args: Value) -> Value:
        """A container that the graph is to change has to move there."""
        if self.name in _READERS:
            return lifting.record(self.trace, "call_method", self.name, (self.owner, *args), self.keywords)
        name = self.name if self.name != "__init__" else "update" if isinstance(self.owner, _KEYED) else "extend"
        moved = lifting.move(self.trace, self.owner)
        if objects.python_method(self.owner, name):  # a call by name would run the subclass's method instead
            given = (self.unbound, moved, *args)
            return lifting.record(self.trace, "call_function", ops.call, given, self.keywords, lifting.escape)
        return self.trace.stager.method(moved, name)(*args, **self.keywords)


def call_method(
    trace: Trace,
    owner: Value,
    name: str,
    method: Callable[..., Value],
    args: tuple[Value, ...],
    kwargs: dict[str, Value],
) -> Value:
    """`method(owner, *args, **kwargs)`, for a method that is written in C."""
    owner = trace.resolve(owner, keeps_optional_keys=name == "update" or not kwargs)
    if isinstance(owner, GraphValue):
        return trace.stager.method(owner, name)(*args, **kwargs)
    if name in ("update", "__init__") and _fills_with_optional_keys(trace, owner, args):
        for source in (*args, kwargs):
            optional_keys.update(trace, owner, _pairs(trace, owner, source))
        return None
    if trace.entries(owner) is not None:
        return optional_keys.call_method(trace, owner, name, *args)
    if name in ("keys", "values", "items", "__iter__", "__reversed__", "popitem") and isinstance(owner, dict):
        trace.arguments.note_order(owner)
    if name in _SUBSCRIPTS:
        return _SUBSCRIPTS[name](trace, owner, method, *args)
    handler = _handler_for(owner, name) if args else _WITHOUT_ARGUMENTS.get(name, _Method.run)
    return handler(_Method(trace, owner, name, method, kwargs), *args)


def _optional_entries(trace: Trace, source: Value) -> Entries | None:
    """Those of a dict with optional keys, of its `items()`, or of an optional keyword."""
    found = optional_keys.viewed(trace, source)
    if found is not None and (found[1] == "items" or issubclass(type(source), dict)):
        return trace.entries(found[0])
    return source if type(source) is Entries else None


def _fills_with_optional_keys(trace: Trace, owner: Value, args: tuple[Value, ...]) -> bool:
    """Whether a dict is filled from a dict, and one of the two has optional keys."""
    if type(owner) not in structures.PLAIN_DICTS or len(args) > 1:
        return False
    if args and _optional_entries(trace, args[0]) is not None:
        return True
    return trace.entries(owner) is not None and all(type(trace.home_of(each)) is dict for each in args)


def _pairs(trace: Trace, owner: Value, source: Value) -> list[tuple[Value, Value]]:
    entries = _optional_entries(trace, source)
    return _filling(trace, owner, source) if entries is None else optional_keys.in_order(trace, entries)


def _handler_for(owner: Value, name: str) -> Callable[..., Value]:
    if isinstance(owner, collections.defaultdict) and name == "__init__":  # its first argument is a factory
        return _Method.run
    if isinstance(owner, dict):
        return _OF_DICTS.get(name, _Method.run)
    return _OF_SETS.get(name, _fill) if isinstance(owner, (set, frozenset)) else _OF_SEQUENCES.get(name, _Method.run)


def _by_key(method: _Method, key: Value, *rest: Value) -> Value:
    """A method whose first argument is a key or a position."""
    trace, owner = method.trace, method.owner
    if trace.reads is not None:
        trace.reads.note_item(owner, key)
    key = items.plain_key(trace, key)
    if type(key) is Choice:
        return forks.over_options(trace, key, lambda each: call_method(*method[:4], (each, *rest), method.keywords))
    if method.name == "get" and (items.is_open(key) or id(owner) in trace.python.tables):
        found = operators.contains_natively(trace, owner, key, dict.__contains__)
        return forks.branch(
            trace, found, lambda: items.get_natively(trace, owner, key, dict.__getitem__), lambda: (*rest, None)[0]
        )
    needs_graph = items.is_open(key) if isinstance(owner, _KEYED) else objects.holds_dynamic(key)
    return (method.record if needs_graph else method.run)(key, *rest)


def _search(method: _Method, wanted: Value, *bounds: Value) -> Value:
    """`index`, `count` or `remove`, which compare the items with what is wanted."""
    trace, owner = method.trace, method.owner
    trace.twins.tell_apart(wanted, *owner)
    if method.name != "remove" and not bounds and all(_is_number(trace, item) for item in (*owner, wanted)):
        matches = [operators.binary(trace, "eq", item, wanted) for item in owner]
        if not objects.holds_dynamic(matches):
            return native.run(getattr(matches, method.name), True)
    stops_at_once = method.name != "count" and any(objects.same(first, wanted) for first in list(owner)[:1])
    needs_graph = objects.holds_dynamic((owner, wanted, bounds)) and not stops_at_once
    return (method.record if needs_graph else method.run)(wanted, *bounds)


def _fill(method: _Method, source: Value, *rest: Value) -> Value:
    """A method whose first argument is an iterable."""
    if method.name == "extend" and isinstance(method.owner, list) and objects.is_plain_iterator(source):
        return loops.extend(method.trace, method.owner, source)
    filling = _filling(method.trace, method.owner, source)
    if method.trace.twins and not isinstance(filling, GraphValue):
        for key in _keys_among(method.owner, filling):
            method.trace.twins.identify(key)
    needs_graph = isinstance(filling, GraphValue) or items.is_open(_keys_among(method.owner, filling))
    return (method.record if needs_graph else method.run)(filling, *rest)


def _sort(method: _Method) -> None:
    trace = method.trace
    items.assign(trace, method.owner, slice(None), trace.call(sorted, method.owner, **method.keywords))


def _read_all(method: _Method) -> Value:
    return method._replace(owner=attribute_state.up_to_date(method.trace, method.owner)).run()


_WITHOUT_ARGUMENTS = by_name(
    {_sort: "sort", _read_all: "keys items values copy __len__ __iter__ __reversed__ __repr__"}
)
_OF_DICTS = by_name({_by_key: "get pop setdefault move_to_end", _fill: "update __init__"})
_OF_SETS: dict[str, Callable[..., Value]] = by_name(
    {_by_key: "add discard remove", _Method.run: "__eq__ __ne__ __reduce_ex__"}
)
_OF_SEQUENCES = by_name(
    {_by_key: "pop insert rotate", _search: "index count remove", _fill: "extend extendleft __init__"}
)


def _keys_among(owner: Value, filling: Value) -> Value:
    """The parts of a filling that the container will hash."""
    if isinstance(owner, dict):
        return [key for key, _ in filling]
    return filling if isinstance(owner, (set, frozenset)) else ()


def _is_number(trace: Trace, value: Value) -> bool:
    return trace.values.is_a(value.node, int, presume=True) if type(value) is GraphValue else type(value) is int


def _filling(trace: Trace, owner: Value, source: Value) -> Value:
    """The items to put in a container (pairs, for a dict), or a graph value."""
    if not isinstance(owner, dict):
        return loops.collect(trace, source)
    source = trace.resolve(source)
    if type(source) is GraphValue:
        return source
    if type(source) is Choice:
        return trace.value_of(lifting.operand(trace, source))
    if isinstance(source, dict) and objects.class_attribute(type(source), "__iter__") in (
        dict.__iter__,
        collections.OrderedDict.__iter__,
    ):
        return list(structures.contents(attribute_state.up_to_date(trace, source)) or ())
    if objects.defines(type(source), "keys"):
        return [
            (key, items.get(trace, source, key)) for key in loops.collect(trace, trace.stager.method(source, "keys")())
        ]
    pairs = loops.collect(trace, source)
    return (
        pairs if isinstance(pairs, GraphValue) else [tuple(items.unpack(trace, pair, (None, None))) for pair in pairs]
    )


_SUBSCRIPTS: dict[str, Callable[..., Value]] = {
    "__getitem__": lambda trace, owner, method, key: items.get_natively(trace, owner, key, method),
    "__setitem__": lambda trace, owner, method, key, value: items.assign_natively(trace, owner, key, value, method),
    "__delitem__": lambda trace, owner, method, key: items.assign_natively(trace, owner, key, UNBOUND, method),
    "__contains__": lambda trace, owner, method, key: operators.contains_natively(trace, owner, key, method),
}


def construct(trace: Trace, cls: type, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    """A list, dict, set or deque, or an instance of a subclass with no constructor of its own."""
    if issubclass(cls, collections.defaultdict):
        made = trace.provenance.new(native.run(cls, *args[:1]))
        call_method(trace, made, "update", dict.update, args[1:], kwargs)
    else:
        made = trace.provenance.new(native.run(cls))
        call_method(trace, made, "__init__", cls.__init__, args, kwargs)
    return made


def display(trace: Trace, kind: str, given: list[Value]) -> Value:
    """A list, tuple or set written with a star or with items that are not constants."""
    if any(type(item) is VarArgs for item in given):
        whole = items.concatenated(trace, given)
        return lifting.removable_call(trace, {"list": list, "tuple": tuple, "set": set}[kind], whole)
    if kind == "set":
        return construct(trace, set, (given,), {})
    return tuple(given) if kind == "tuple" else trace.provenance.new(given)


def _update(trace: Trace, table: Value, source: Value) -> None:
    source = trace.resolve(source, keeps_optional_keys=True)
    if type(source) is Choice:
        forks.over_options(trace, source, lambda option: _update(trace, table, option))
    else:
        call_method(trace, table, "update", dict.update, (source,), {})


def mapping(trace: Trace, entries: tuple[tuple[Value, ...], ...]) -> Value:
    made = trace.provenance.new({})
    for entry in entries:
        if len(entry) == 1:
            _update(trace, made, entry[0])
        else:
            items.assign(trace, made, *entry)
    return made
