"""The methods of lists, dicts, sets and deques. They run as Python while no graph value decides what they do."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from astfx.capture import forks, items, lifting, loops, native, objects, operators
from astfx.capture.trace import Trace
from astfx.capture.values import UNBOUND, Choice, GraphValue, Spread

_names = str.split
_READERS = frozenset(
    _names(
        "keys values items copy get index count union intersection difference symmetric_difference issubset issuperset"
    )
    + _names("isdisjoint __len__ __iter__ __reversed__ __eq__ __ne__ __repr__ __reduce_ex__ __reduce__ __add__ __or__")
)
_KEYED = frozenset(_names("get pop setdefault add discard remove move_to_end"))
_INDEXED = frozenset(_names("pop insert rotate"))
_SEARCHES = frozenset(_names("index count remove"))
_FILLERS = frozenset(_names("extend extendleft update __init__"))


def call_method(
    trace: Trace, owner: Any, name: str, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`method(owner, *args, **kwargs)`, for a method that is written in C."""
    owner = trace.resolve(owner)
    if isinstance(owner, GraphValue):
        return trace.stager.method(owner, name)(*args, **kwargs)
    if name in _SUBSCRIPTS:
        return _SUBSCRIPTS[name](trace, owner, method, *args)
    if name in ("items", "values", "copy"):
        owner = _up_to_date(trace, owner)
    is_keyed = isinstance(owner, (dict, set, frozenset))
    if args and name in (_KEYED if is_keyed else _INDEXED):
        key = items.plain_key(trace, args[0])
        if type(key) is Choice:
            return forks.over_options(
                trace, key, lambda option: call_method(trace, owner, name, method, (option, *args[1:]), kwargs)
            )
        args = (key, *args[1:])
        if name == "get" and (items.is_open(key) or id(owner) in trace.python.tables):
            found = operators.contains_natively(trace, owner, key, dict.__contains__)
            return forks.branch(
                trace, found, lambda: items.get_natively(trace, owner, key, dict.__getitem__), lambda: (*args, None)[1]
            )
        needs_graph = items.is_open(key) or (not is_keyed and objects.holds_dynamic(key))
    elif name in _SEARCHES:
        if name != "remove" and len(args) == 1 and all(_is_number(trace, item) for item in (*owner, *args)):
            matches = [operators.binary(trace, "eq", item, args[0]) for item in owner]
            if not objects.holds_dynamic(matches):
                return native.run(getattr(matches, name), True)
        needs_graph = objects.holds_dynamic((owner, args)) and not any(
            objects.same(first, args[0]) for first in list(owner)[:1] if name != "count"
        )
    elif name == "extend" and isinstance(owner, list) and objects.is_plain_iterator(args[0]):
        return loops.extend(trace, owner, args[0])
    elif name == "sort":
        return items.assign(trace, owner, slice(None), trace.call(sorted, owner, **kwargs))
    elif args and _takes_items(owner, name):
        args = (_filling(trace, owner, args[0]), *args[1:])
        needs_graph = isinstance(args[0], GraphValue) or items.is_open(_keys_among(owner, args[0]))
    else:
        needs_graph = False
    if needs_graph and name in _READERS:
        return lifting.record(trace, "call_method", name, (owner, *args), kwargs)
    if needs_graph:
        filler = ("update" if is_keyed else "extend") if name == "__init__" else name
        return trace.stager.method(lifting.move(trace, owner), filler)(*args, **kwargs)
    if name not in _READERS:
        trace.will_change(owner)
    result = native.run(method, owner, *args, **kwargs)
    return trace.ages.new(result) if name == "copy" else result


def _takes_items(owner: Any, name: str) -> bool:
    """Whether the method's first argument is an iterable. That of `defaultdict()` is a factory."""
    if name == "__init__" and isinstance(owner, collections.defaultdict):
        return False
    return name in _FILLERS or isinstance(owner, (set, frozenset))


def _keys_among(owner: Any, filling: Any) -> Any:
    """The parts of a filling that the container will hash."""
    if isinstance(owner, dict):
        return [key for key, _ in filling]
    return filling if isinstance(owner, (set, frozenset)) else ()


def _is_number(trace: Trace, value: Any) -> bool:
    return (trace.kinds.of(value.node) if type(value) is GraphValue else type(value)) is int


def _up_to_date(trace: Trace, table: Any) -> Any:
    """An object's `__dict__` with the graph's values for those attributes that the graph writes."""
    if id(table) not in trace.python.tables or not any(
        (id(trace.python.tables[id(table)]), key) in trace.plan.state for key in table
    ):
        return table
    return trace.ages.new(type(table)((key, items.get(trace, table, key)) for key in table))


def _filling(trace: Trace, owner: Any, source: Any) -> Any:
    """The items to put in a container (pairs, for a dict), or a graph value."""
    source = trace.resolve(source)
    if not isinstance(owner, dict):
        return loops.collect(trace, source)
    if type(source) is GraphValue:
        return source
    if type(source) is Choice:
        return trace.value_of(lifting.operand(trace, source))
    if isinstance(source, dict) and objects.class_attribute(type(source), "__iter__") in (
        dict.__iter__,
        collections.OrderedDict.__iter__,
    ):
        return list(objects.contents(_up_to_date(trace, source)) or ())
    if hasattr(type(source), "keys"):
        return [
            (key, items.get(trace, source, key)) for key in loops.collect(trace, trace.stager.method(source, "keys")())
        ]
    pairs = loops.collect(trace, source)
    return (
        pairs if isinstance(pairs, GraphValue) else [tuple(items.unpack(trace, pair, (None, None))) for pair in pairs]
    )


_SUBSCRIPTS: dict[str, Callable[..., Any]] = {
    "__getitem__": lambda trace, owner, method, key: items.get_natively(trace, owner, key, method),
    "__setitem__": lambda trace, owner, method, key, value: items.assign_natively(trace, owner, key, value, method),
    "__delitem__": lambda trace, owner, method, key: items.assign_natively(trace, owner, key, UNBOUND, method),
    "__contains__": lambda trace, owner, method, key: operators.contains_natively(trace, owner, key, method),
}


def construct(trace: Trace, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A list, dict, set or deque, or an instance of a subclass with no constructor of its own."""
    if issubclass(cls, collections.defaultdict):
        made = trace.ages.new(native.run(cls, *args[:1]))
        call_method(trace, made, "update", dict.update, args[1:], kwargs)
    else:
        made = trace.ages.new(native.run(cls))
        call_method(trace, made, "__init__", cls.__init__, args, kwargs)
    return made


def display(trace: Trace, kind: str, given: list[Any]) -> Any:
    """A list, tuple or set written with a star or with items that are not constants."""
    if any(type(item) is Spread for item in given):
        whole = items.concatenated(trace, given)
        return lifting.spare(trace, {"list": list, "tuple": tuple, "set": set}[kind], whole)
    if kind == "set":
        return construct(trace, set, (given,), {})
    return tuple(given) if kind == "tuple" else trace.ages.new(given)


def mapping(trace: Trace, entries: tuple[tuple[Any, ...], ...]) -> Any:
    made = trace.ages.new({})
    for entry in entries:
        if len(entry) == 1:
            call_method(trace, made, "update", dict.update, entry, {})
        else:
            items.assign(trace, made, *entry)
    return made
