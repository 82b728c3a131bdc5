"""Making and changing lists, dicts, sets and objects. A change gives the cell new contents, and adds no node."""

from __future__ import annotations

import collections
import copy
import dataclasses
import operator
import types
from typing import Any

import torch

from astfx import structures
from astfx.ir import ops
from astfx.lowering.normalizing.specializing import rows, scalars, sequences
from astfx.lowering.normalizing.specializing.branches import fork
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.rules import is_known, rule
from astfx.lowering.normalizing.specializing.sequences import fixed, with_key
from astfx.lowering.normalizing.specializing.values import ABSENT, Cell, Rows, natively, tuple_of
from astfx.lowering.refusing import Refusal
from astfx.value import Value

_OF_LISTS = "append appendleft extend extendleft insert pop popleft clear reverse rotate copy sort remove"
_OF_DICTS = "keys values items get setdefault update popitem move_to_end"
_OF_SETS = "add discard union intersection difference issubset issuperset isdisjoint"
_OWN_COPYING = "__copy__ __deepcopy__ __reduce__ __reduce_ex__ __getstate__ __setstate__".split()
_SPELLINGS = {
    operator.setitem: "__setitem__",
    operator.delitem: "__delitem__",
    operator.iadd: "__iadd__",
    operator.iconcat: "__iadd__",
    operator.imul: "__imul__",
    operator.ior: "__ior__",
    next: "__next__",
}


def _pairs(builder: Builder, value: Value) -> list[tuple[Value, ...]]:
    value = builder.settled(value)
    if type(value) is Cell and type(items := builder.items(value)) is dict:
        return list(items.items())
    return [fixed(builder, pair, "a dict from") for pair in fixed(builder, value, "a dict from")]


def _stored_form(builder: Builder, cls: type, contents: Value) -> Value:
    """What a cell of this class holds, from any iterable."""
    if issubclass(cls, dict):
        table: dict[Value, Value] = {}
        for key, value in _pairs(builder, contents):
            if not is_known(key := builder.settled(key)) and table:
                raise Refusal("a dict whose keys depend on the input", "use a tensor that the number indexes")
            table[key] = value
        return table
    if issubclass(cls, (set, frozenset)):
        return _distinct(builder, sequences.iterated(builder, contents, in_any_order=True))
    return builder.items(sequences.as_list(builder, contents))


@rule(dict, collections.OrderedDict, set, frozenset, named=True, settles=1)
def _new(builder: Builder, cls: type, contents: Value = (), /, **entries: Value) -> Value:
    items = _stored_form(builder, cls, contents)
    return _frozen(builder, items) if cls is frozenset else builder.make(cls, items | entries if entries else items)


@rule(collections.deque)
def _new_deque(builder: Builder, iterable: Value = (), maxlen: Value = None) -> Value:
    cell = builder.make(collections.deque, (), {"maxlen": maxlen})
    _of_list(builder, cell, (), "extend", iterable)
    return cell


@rule(ops.rebuild)
def _rebuild(builder: Builder, cls: type, contents: Value, attributes: Value) -> Value:
    if issubclass(cls, tuple):
        return tuple_of(cls, fixed(builder, contents, f"a {cls.__name__} from"))
    items = None if contents is None else _stored_form(builder, cls, contents)
    if issubclass(cls, frozenset):
        return _frozen(builder, items)
    return builder.make(cls, items, dict(builder.items(attributes)))


@rule(types.SimpleNamespace, settles=0)
def _namespace(builder: Builder, /, **attributes: Value) -> Value:
    return builder.make(types.SimpleNamespace, None, attributes)


@rule(ops.refill)
def _refill(builder: Builder, container: Cell, contents: Value) -> None:
    builder.change(container, items=_stored_form(builder, container.cls, contents))
    builder.path.assigned |= {container}


@rule(copy.copy, copy.deepcopy, named=True)
def _copy(builder: Builder, function: Any, value: Value) -> Value:
    copies: dict[Value, Value] = {}

    def copied(own: Value, is_inner: bool = True) -> Value:
        if is_inner and function is copy.copy:
            return own
        if structures.is_atom(own := builder.settled(own)) or builder.is_number(own):
            return own
        if type(own) is dict:
            return {key: copied(item) for key, item in own.items()}
        if isinstance(own, tuple):
            return tuple_of(type(own), map(copied, own))
        is_plain = type(own) is Cell and not any(sequences.overrides(own, name) for name in _OWN_COPYING)
        if not is_plain and (builder.kind(own) is not torch.Tensor or function is copy.copy):
            raise Refusal(
                f"{function.__name__}() of an object that is no tensor or plain data", "copy it before the export"
            )
        if own not in copies and is_plain:
            copies[own] = builder.make(own.cls, copied(builder.items(own)), copied(builder.attributes(own)))
        elif own not in copies:
            copies[own] = builder.emit("clone", own)
        return copies[own]

    return copied(value, is_inner=False)


@rule(operator.or_)
def _union(builder: Builder, a: Value, b: Value) -> Value:
    if type(a) is not Cell or a.cls not in (dict, set):
        return NotImplemented
    return builder.apply(operator.ior, builder.apply("copy", a), b)


@rule(vars)
def _vars(builder: Builder, owner: Value) -> Value:
    if type(owner) is not Cell:
        return builder.apply(getattr, owner, "__dict__")
    table = builder.make(dict, builder.attributes(owner))
    table.frozen_by = Refusal("a change of an object through vars()", "assign to its attribute")
    return table


@rule(*f"{_OF_LISTS} {_OF_DICTS} {_OF_SETS}".split(), *_SPELLINGS, *_SPELLINGS.values(), named=True, settles=1)
def _method(builder: Builder, target: Any, cell: Value, /, *args: Value, **kwargs: Value) -> Value:
    name = _SPELLINGS.get(target, target)
    if type(cell) is not Cell or sequences.overrides(cell, name) or structures.container_base(cell.cls) is None:
        return NotImplemented
    items = builder.items(cell)
    if name == "copy":
        return builder.make(cell.cls, items, builder.attributes(cell))
    if type(items) is dict:
        return _of_dict(builder, cell, items, name, *args, **kwargs)
    return (_of_set if issubclass(cell.cls, set) else _of_list)(builder, cell, items, name, *args, **kwargs)


def _distinct(builder: Builder, items: Value) -> Value:
    """The items of a set. They are numbers if they depend on the input."""
    if isinstance(items, tuple):
        items = tuple(map(builder.settled, items))
        if is_known(items):
            return tuple(natively(dict.fromkeys, items))
    table = rows.packed(builder, rows.as_rows(builder, items))
    if not (column := rows.only_column(builder, table, "a set")).is_plain:
        raise Refusal("a set of tensors", "use a list, or a set of their item()")
    unique = builder.apply(torch.unique, column.data)
    return dataclasses.replace(rows.of_tensor(builder, list, unique, is_plain=True), regions=table.regions)


def _frozen(builder: Builder, items: Value) -> frozenset[Value]:
    if not is_known(items):
        raise rows.refusal(
            "this use of a set whose items depend on the input", items, fix="use torch.unique or torch.isin"
        )
    return frozenset(items)


def _of_set(builder: Builder, cell: Cell, items: Value, name: str, /, *args: Value) -> Value:
    if name == "add":
        is_there = builder.apply(operator.contains, cell, *args)
        return fork(
            builder, is_there, lambda: None, lambda: builder.change(cell, items=sequences.joined(builder, items, args))
        )
    if name in ("update", "__ior__"):
        for each in args:
            items = sequences.joined(builder, items, sequences.iterated(builder, each, in_any_order=True))
        builder.change(cell, items=_distinct(builder, items))
        return None if name == "update" else cell
    own = set(_frozen(builder, items))
    if name in ("discard", "remove"):
        given = list(_frozen(builder, tuple(map(builder.settled, args))))
    else:
        given = [_frozen(builder, _stored_form(builder, set, each)) for each in args]
    result = natively(getattr(own, name), *given)
    if len(own) < len(items):
        builder.change(cell, items=tuple(each for each in items if each in own))
    return builder.make(set, tuple(result)) if type(result) is set else result


def _of_dict(
    builder: Builder, cell: Cell, items: dict[Value, Value], name: str, /, *args: Value, **kwargs: Value
) -> Value:
    def run(*given: Value) -> Value:
        own = collections.OrderedDict(items)
        result = natively(getattr(own, name), *given, **kwargs)
        if name not in ("get", *structures.DICT_VIEWS.values()):
            builder.change(cell, items=dict(own))
        return cell if result is own else tuple(result) if type(result) in structures.DICT_VIEWS else result

    if name in ("update", "__ior__"):
        given = [_stored_form(builder, dict, each) for each in args]
        if not is_known([tuple(each) for each in (items, *given)]):
            raise Refusal("a dict whose keys depend on the input", "use a tensor that the number indexes")
        return run(*given)
    if not args or name == "popitem":
        return run(*args)
    return with_key(builder, items, args[0], lambda key: run(key, *args[1:]), lambda key: run(key, *args[1:]))


def _of_list(builder: Builder, cell: Cell, items: Value, name: str, /, *args: Value, **kwargs: Value) -> Value:
    result = cell if name in ("__iadd__", "__imul__") else None
    maxlen = builder.attributes(cell).get("maxlen") if issubclass(cell.cls, collections.deque) else None
    if name in ("pop", "popleft", "__next__"):
        default = args[0] if args and name == "__next__" else ABSENT
        if name == "__next__" and not builder.decided(scalars.truth(builder, items)):
            return natively(next, iter(())) if default is ABSENT else default
        index = sequences.as_index(builder, args[0] if args else -1) if name == "pop" else 0
        result, name, args = builder.apply(operator.getitem, items, index), "__delitem__", (index,)
    if name in ("append", "extend", "__iadd__"):
        changed = sequences.joined(builder, items, args if name == "append" else args[0])
    elif name in ("appendleft", "extendleft"):
        changed = sequences.joined(builder, args if name == "appendleft" else builder.apply(reversed, args[0]), items)
    elif name in ("reverse", "sort", "__imul__"):
        function = {"reverse": reversed, "sort": sorted, "__imul__": operator.mul}[name]
        changed = sequences.iterated(builder, builder.apply(function, items, *args, **kwargs))
    elif name == "remove":
        return _of_list(builder, cell, items, "__delitem__", builder.apply("index", items, *args))
    elif name == "clear":
        changed = ()
    else:
        changed = _at_index(builder, items, name, sequences.as_index(builder, args[0] if args else 1), *args[1:])
    if maxlen is not None:
        changed = builder.apply(operator.getitem, changed, slice(maxlen) if "left" in name else slice(-maxlen, None))
    builder.change(cell, items=dataclasses.replace(changed, cls=list) if type(changed) is Rows else tuple(changed))
    return result


def _at_index(builder: Builder, items: Value, name: str, index: Value, *value: Value) -> Value:
    """The items after `insert`, `rotate`, an assignment or a deletion."""
    if type(index) is slice and value:
        value = (fixed(builder, value[0], "an assignment of"),)
    if isinstance(items, tuple) and is_known(index):
        own = collections.deque(items) if name == "rotate" else list(items)
        natively(getattr(own, name), index, *value)
        return tuple(own)
    if type(index) is slice or name == "rotate":
        raise rows.refusal("a change of a slice of a list of varying length", items, fix=rows.FIXED_LENGTH)
    builder.selections += isinstance(items, tuple)
    if isinstance(items, tuple) and name == "__setitem__":
        position = rows.position_in(builder, index, len(items))
        tests = [builder.calculate(operator.eq, position, at) for at in range(len(items))]
        return tuple(builder.apply(ops.choose, test, value[0], old) for test, old in zip(tests, items))
    table = rows.as_rows(builder, items)
    if name == "__setitem__":
        return rows.replaced(builder, table, index, value[0])
    if name == "__delitem__" and type(index) is int and -len(table.tail) <= index < 0:
        return dataclasses.replace(table, tail=_at_index(builder, table.tail, name, index))
    start = end = index
    if name == "__delitem__":
        start = rows.position_in(builder, index, rows.length(builder, table))
        end = builder.calculate(operator.add, start, 1)
    before = sequences.joined(builder, rows.sliced(builder, table, slice(start)), value)
    return sequences.joined(builder, before, rows.sliced(builder, table, slice(end, None)))
