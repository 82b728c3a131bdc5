"""Reading lists, tuples, ranges and dicts, whose items may be nodes and whose length may depend on the input."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from astfx.ir import checks, ops
from astfx.lowering.normalizing.blocks import Atom
from astfx.lowering.normalizing.specializing import objects, rows, scalars
from astfx.lowering.normalizing.specializing.branches import fork, perform, select
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.rules import STAGED, is_known, rule
from astfx.lowering.normalizing.specializing.values import (
    Array,
    Cell,
    Choice,
    Pieces,
    Raises,
    Range,
    Rows,
    Sizes,
    natively,
    tuple_of,
)
from astfx.lowering.refusing import Refusal
from astfx.value import Value

_MOST_LISTED = 256


def overrides(value: Value, method: str) -> bool:
    """Whether the value's class has its own code for a method of a built-in container."""
    cls = value.cls if type(value) is Cell else type(value)
    return isinstance(getattr(cls, method, None), types.FunctionType)


def contents(builder: Builder, value: Value, method: str = "") -> Value:
    """The tuple, dict, frozenset, `Rows`, `Range` or `Pieces` that the value is or holds, or None for another value."""
    if overrides(value, method):
        return None
    if type(value) is Cell:
        return builder.items(value)
    return value if isinstance(value, (tuple, frozenset, Rows, Range, Pieces)) else None


def iterated(builder: Builder, value: Value, in_any_order: bool = False) -> Value:
    """What a loop over the value gives: a tuple, `Rows`, a `Range` or `Pieces`."""
    value = builder.settled(value)
    if (tensor := builder.tensor(value)) is not None:
        if not tensor.rank:
            raise Raises(TypeError, "iteration over a 0-d tensor")
        if type(count := tensor.shape[0]) is int and count <= _MOST_LISTED:
            return tuple(builder.emit(operator.getitem, value, at) for at in range(count))
        return rows.of_tensor(builder, tuple, value, is_plain=False)
    found = contents(builder, value, "__iter__")
    if found is None and (type(value) in STAGED or isinstance(value, tuple)) and not builder.is_number(value):
        kind = builder.kind(value)
        what = f"a {kind.__name__}" if kind else "an untraced function's result"
        raise Refusal(f"a loop over {what} that is made at run time", "loop over a list, a tuple or a tensor")
    if found is None:
        if hasattr(type(value), "__next__"):
            raise Refusal("a loop over an iterator that outlives the call", "loop over a list, a tuple or a tensor")
        return objects.imported(builder, natively(tuple, 0 if builder.is_number(value) else value))
    if type(value) is Cell and issubclass(value.cls, set) and not in_any_order:
        if not is_known(found):
            raise Refusal("the order of a set whose items depend on the input", "loop over sorted(...) of it")
        return tuple(set(found))
    return tuple(found) if isinstance(found, (tuple, dict, frozenset)) else found


def fixed(builder: Builder, value: Value, use: str) -> tuple[Value, ...]:
    """The items of a sequence whose length has to be known."""
    found = iterated(builder, value)
    if isinstance(found, tuple):
        return found
    if type(count := builder.resolved(rows.length_of(builder, found))) is not int or count > _MOST_LISTED:
        raise rows.refusal(f"{use} a sequence whose length depends on the input", found, fix=rows.FIXED_LENGTH)
    return tuple(_item_of(builder, found, at) for at in range(count))


@rule(len, "__len__")
def length(builder: Builder, value: Value) -> Atom:
    if (tensor := builder.tensor(value)) is not None:
        return builder.size(value, 0) if tensor.rank else natively(len, torch.empty(()))
    if (found := contents(builder, value, "__len__")) is None:
        return NotImplemented
    return rows.length_of(builder, found) if type(found) in STAGED else len(found)


@rule(ops.sequence)
def _sequence(builder: Builder, value: Value) -> Value:
    cls = builder.kind(value)
    is_kept = cls is None or type(value) is Array or issubclass(cls, (Tensor, list, tuple, range, str))
    return value if is_kept else as_list(builder, value)


@rule(list, settles=1)
def as_list(builder: Builder, value: Value = ()) -> Cell:
    users = () if builder.origin is None else builder.origin.users
    found = iterated(builder, value, in_any_order=any(user.target is ops.sorting_order for user in users))
    return builder.listed(found if isinstance(found, tuple) else rows.as_rows(builder, found))


@rule(tuple, torch.Size, iter, named=True)
def _as_tuple(builder: Builder, cls: Any, value: Value = ()) -> Value:
    """An iterator is a list that `next` takes from."""
    if cls is iter:
        return as_list(builder, value)
    found = fixed(builder, value, "a shape from") if cls is torch.Size else iterated(builder, value)
    return tuple_of(cls, found) if isinstance(found, tuple) else rows.as_rows(builder, found)


@rule(range)
def _range(builder: Builder, *bounds: Value) -> Value:
    bounds = tuple(as_index(builder, bound) for bound in bounds)
    if is_known(bounds):
        return natively(range, *bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if type(step) is not int:
        builder.check(builder.calculate(operator.gt, step, 0), ValueError, "the step of this range must be positive")
    return Range(start, stop, step) if step != 0 else natively(range, 0, 0, 0)


@rule(slice, settles=0)
def _slice(builder: Builder, *bounds: Value) -> slice:
    return slice(*bounds)


def as_index(builder: Builder, value: Value) -> Value:
    """A Python int for a tensor or a bool that stands for one. A slice gets such bounds."""
    value = builder.settled(value)
    if type(value) is slice:
        return slice(*(as_index(builder, bound) for bound in (value.start, value.stop, value.step)))
    value = value.tensor if type(value) is Array else value
    is_convertible = type(value) is fx.Node and builder.kind(value) is not None
    return scalars.to_int(builder, operator.index, value) if is_convertible else value


@rule(operator.getitem, settles=1)
def _optional_index(builder: Builder, tensor: Value, index: Value) -> Value:
    """After `best = None` and a search, `x[best]` has another rank if nothing was found, which is hardly meant."""
    options = index.options if type(index) is Choice else ()
    if builder.kind(tensor) is not Tensor or len(options) != 2 or not any(each is None for each in options):
        return NotImplemented
    arm = functools.partial(builder.apply, operator.getitem, tensor, index)
    return fork(builder, index.tests[0], arm, arm, usual=options[0] is not None)


@rule(operator.getitem, "__getitem__", tuple.__getitem__, list.__getitem__, dict.__getitem__, named=True)
def _getitem(builder: Builder, function: Any, container: Value, index: Value) -> Value:
    if type(container) is range and not is_known(index):
        container = Range(container.start, container.stop, container.step)
    found = contents(builder, container, "__getitem__" if function in (operator.getitem, "__getitem__") else "")
    if found is None:
        is_table = isinstance(container, (torch.nn.ModuleList, torch.nn.ParameterList, torch.nn.Sequential, str))
        if not is_table or is_known(index):
            return NotImplemented
        found = iterated(builder, container)
    if type(found) is dict:
        return with_key(builder, found, index, lambda key: found[key], lambda key: _missing(builder, container, key))
    index = as_index(builder, index)
    if type(index) is not slice:
        return _item_of(builder, found, index)
    part = _part_of(builder, found, index)
    return builder.listed(part) if type(container) is Cell else part


def _missing(builder: Builder, table: Cell, key: Value) -> Value:
    if not hasattr(table.cls, "__missing__"):
        raise Raises(KeyError, repr(key) if is_known(key) else "a key is missing")
    if (factory := builder.attributes(table).get("default_factory")) is None:
        return builder.apply("__missing__", table, key)
    value = builder.apply(ops.call, factory)
    builder.change(table, items=builder.items(table) | {key: value})
    return value


def _item_of(builder: Builder, sequence: Value, index: Atom) -> Value:
    if builder.kind(index) not in (int, bool) and type(index) is fx.Node:
        raise Refusal("an index that is an untraced function's result", "let astfx trace that function")
    if isinstance(sequence, tuple):
        if type(index) is not fx.Node:
            return natively(tuple.__getitem__, sequence, index)
        position = rows.position_in(builder, index, len(sequence))
        kinds = {builder.kind(item) for item in sequence}
        if len(kinds) == 1 and kinds <= {int, float} and is_known(sequence) and len(sequence) > 2:
            table = builder.emit(torch.tensor, list(sequence), dtype=torch.int64 if int in kinds else torch.float64)
            builder.selections += 1
            number = builder.emit("item", builder.emit(operator.getitem, table, position))
            if int in kinds:
                builder.describe(number, builder.symbols.fresh((min(sequence), max(sequence)), sequence[0]))
            return number
        return select(builder, position, sequence)
    if type(sequence) is Rows:
        return rows.item(builder, sequence, index)
    position = rows.position_in(builder, index, rows.length_of(builder, sequence))
    if type(sequence) is Range:
        return builder.calculate(operator.add, builder.calculate(operator.mul, position, sequence.step), sequence.start)
    start = builder.calculate(operator.mul, position, sequence.size)
    span = slice(start, builder.calculate(operator.add, start, sequence.size))
    return builder.emit(operator.getitem, sequence.tensor, (*[slice(None)] * sequence.dim, span))


def _part_of(builder: Builder, sequence: Value, span: slice) -> Value:
    if isinstance(sequence, tuple) and is_known(span):
        part = natively(tuple.__getitem__, sequence, span)
        return Sizes(part) if type(sequence) is Sizes else part
    if type(sequence) is Range and span == slice(None, None, -1) and type(sequence.step) is int:
        steps = builder.calculate(operator.sub, rows.length_of(builder, sequence), 1)
        last = builder.calculate(operator.add, builder.calculate(operator.mul, steps, sequence.step), sequence.start)
        return Range(last, builder.calculate(operator.sub, sequence.start, sequence.step), -sequence.step)
    builder.selections += isinstance(sequence, tuple)
    return sequence if sequence == () else rows.sliced(builder, rows.as_rows(builder, sequence), span)


@rule(reversed)
def _reversed(builder: Builder, value: Value) -> Value:
    return _part_of(builder, iterated(builder, value), slice(None, None, -1))


@rule(zip)
def _zip(builder: Builder, *values: Value, strict: bool = False) -> Value:
    return natively(tuple, zip(*(fixed(builder, each, "zip of") for each in values), strict=strict))


@rule(enumerate)
def _enumerate(builder: Builder, value: Value, start: Atom = 0) -> Value:
    items = fixed(builder, value, "enumerate of")
    return tuple((builder.calculate(operator.add, start, at), item) for at, item in enumerate(items))


@rule(itertools.pairwise)
def _pairwise(builder: Builder, value: Value) -> Value:
    if isinstance(items := iterated(builder, value), tuple):
        return tuple(itertools.pairwise(items))
    table = rows.as_rows(builder, items)
    return rows.paired(*(rows.sliced(builder, table, span) for span in (slice(-1), slice(1, None))))


@rule(itertools.product)
def _product(builder: Builder, *values: Value, repeat: int = 1) -> Value:
    factors = [iterated(builder, each) for each in values] * repeat
    if all(isinstance(each, tuple) for each in factors):
        return tuple(itertools.product(*factors))
    if () in factors:
        return ()
    return rows.product(builder, [rows.packed(builder, rows.as_rows(builder, each)) for each in factors])


@rule(bisect.bisect_left, bisect.bisect_right, named=True)
def _bisect(builder: Builder, function: Any, items: Value, item: Value) -> Value:
    relation = operator.lt if function is bisect.bisect_left else operator.le
    before = (
        scalars.truth(builder, builder.apply(relation, each, item)) for each in fixed(builder, items, "bisect of")
    )
    return builder.apply(sum, tuple(before))


@rule(ops.pick, settles=0)
def _pick(builder: Builder, options: Value, index: Value) -> Value:
    return select(builder, builder.settled(index) or 0, fixed(builder, options, "a choice from"))


@rule(checks.check_index)
def _check_index(builder: Builder, index: Value, count: Atom) -> Atom:
    index = as_index(builder, index)
    return rows.position_in(builder, index if type(index) is fx.Node else natively(operator.index, index), count)


@rule(checks.check_key)
def _check_key(builder: Builder, key: Value, keys: tuple[Value, ...]) -> Value:
    return with_key(builder, keys, key, list(keys).index, lambda key: natively({}.__getitem__, "a key is missing"))


def with_key(
    builder: Builder, keys: Any, key: Value, found: Callable[[Value], Value], missing: Callable[[Value], Value]
) -> Value:
    """What `found` gives for the one of the keys that equals `key`, or else what `missing` gives for `key` itself."""
    key = _settled_key(builder, key)
    if is_known(key) and is_known(tuple(keys)):
        return found(key) if natively(operator.contains, keys, key) else missing(key)
    builder.selections += 1

    def among(candidates: Sequence[Value]) -> Value:
        if not candidates:
            return missing(key)
        first, *others = candidates
        return fork(builder, equal(builder, first, key), lambda: found(first), lambda: among(others))

    return among(list(keys))


def _settled_key(builder: Builder, key: Value) -> Value:
    key = builder.settled(key)
    if builder.kind(key) is Tensor or (type(key) in STAGED and type(key) is not fx.Node):
        raise Refusal("a tensor or an object as the key of a dict or a set", "use a number, such as key.item()")
    return tuple_of(type(key), [_settled_key(builder, part) for part in key]) if isinstance(key, tuple) else key


def equal(builder: Builder, a: Value, b: Value) -> Atom:
    """The truth of `a == b`, as a container tests it."""
    return perform(builder, lambda: _equal(builder, builder.settled(a), builder.settled(b)))


def _equal(builder: Builder, a: Value, b: Value) -> Atom:
    if a is b or is_known((a, b)):
        return a is b or natively(bool, natively(operator.eq, a, b))
    if Array in (type(a), type(b)):
        return scalars.truth(builder, builder.apply(operator.eq, a, b))
    kinds = builder.kind(a), builder.kind(b)
    if all(kind in (Tensor, bool, int, float) for kind in kinds):
        found = builder.emit(operator.eq, a, b) if Tensor in kinds else scalars.binary(builder, operator.eq, a, b)
        return scalars.truth(builder, found)
    if None in kinds or overrides(a, "__eq__") or overrides(b, "__eq__"):
        raise Refusal("a comparison of objects that are made at run time", "compare their tensors or numbers")
    if any(issubclass(kind or object, set) for kind in kinds):
        return builder.apply(operator.eq, *(builder.apply(frozenset, each) for each in (a, b)))
    if not any(all(issubclass(kind or object, base) for kind in kinds) for base in (tuple, list, dict)):
        return False
    left, right = contents(builder, a), contents(builder, b)
    if type(left) is dict:
        if left.keys() != right.keys():
            return False
        left, right = tuple(left.values()), tuple(map(right.get, left))
    if isinstance(left, tuple) != isinstance(right, tuple) and () in (left, right):
        return builder.negation(scalars.truth(builder, left or right))
    left, right = fixed(builder, left, "a comparison of"), fixed(builder, right, "a comparison of")
    pairs = (equal(builder, *pair) for pair in zip(left, right))
    return len(left) == len(right) and functools.reduce(builder.both, pairs, True)


@rule(operator.eq, operator.ne, named=True)
def _compare(builder: Builder, function: Any, a: Value, b: Value) -> Value:
    if all(builder.kind(each) in (Tensor, bool, int, float, None) for each in (a, b)) or is_known((a, b)):
        return NotImplemented
    if not any(contents(builder, each) is not None or each is None or type(each) is str for each in (a, b)):
        return NotImplemented
    same = equal(builder, a, b)
    return same if function is operator.eq else builder.negation(same)


@rule(operator.contains, "__contains__")
def _contains(builder: Builder, container: Value, item: Value) -> Value:
    if type(container) is range and not is_known(item):
        container = Range(container.start, container.stop, container.step)
    found = container if builder.kind(container) is Tensor else contents(builder, container, "__contains__")
    if found is None:
        return NotImplemented
    if isinstance(found, (dict, frozenset)):
        item = _settled_key(builder, item)
        if is_known((item, tuple(found))):
            return natively(operator.contains, found, item)
    if type(found) in STAGED:
        if type(found) is not fx.Node:
            found = rows.as_tensor(builder, rows.as_rows(builder, found), "`in`")
        return scalars.truth(builder, builder.emit("any", builder.emit(operator.eq, found, item)))
    return functools.reduce(builder.either, (equal(builder, each, item) for each in found), False)


@rule("index", "count", named=True)
def _search(builder: Builder, method: str, container: Value, item: Value = None, *rest: Value) -> Value:
    if (found := contents(builder, container, method)) is None or rest:
        return NotImplemented
    if type(found) in STAGED:
        matches = builder.emit(operator.eq, rows.as_tensor(builder, rows.as_rows(builder, found), method), item)
    else:
        tests = [equal(builder, each, item) for each in found]
        if is_known(tests):
            return natively(getattr(tests, method), True)
        matches = builder.emit(torch.stack, [scalars.as_tensor(builder, test) for test in tests])
    if method == "index":
        builder.check(builder.emit("item", builder.emit("any", matches)), ValueError, "the item is not in the list")
    return builder.emit("item", builder.emit("sum" if method == "count" else "argmax", builder.emit("long", matches)))


def joined(builder: Builder, a: Value, b: Value) -> Value:
    """The items of two sequences, as a tuple or `Rows`."""
    a, b = iterated(builder, a), iterated(builder, b)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return (*a, *b)
    return rows.concatenated(builder, rows.as_rows(builder, a), rows.as_rows(builder, b))


def _like(builder: Builder, model: Value, items: Value) -> Value:
    if type(model) is Cell:
        return builder.listed(items)
    return Sizes(items) if type(model) is Sizes and isinstance(items, tuple) else items


def _is_sequence(builder: Builder, value: Value) -> bool:
    return issubclass(builder.kind(value) or object, (tuple, list))


@rule(operator.add, operator.iadd, operator.concat, named=True)
def _add(builder: Builder, function: Any, a: Value, b: Value) -> Value:
    if not (_is_sequence(builder, a) and _is_sequence(builder, b)) or (function is operator.iadd and type(a) is Cell):
        return NotImplemented
    if (type(a) is Cell) != (type(b) is Cell):
        raise Raises(TypeError, "a list and a tuple cannot be joined")
    return _like(builder, b if type(b) is Sizes else a, joined(builder, a, b))


@rule(operator.mul, operator.imul, named=True)
def _repeat(builder: Builder, function: Any, a: Value, b: Value) -> Value:
    sequence, count = (a, b) if _is_sequence(builder, a) else (b, a)
    if not _is_sequence(builder, sequence) or (function is operator.imul and type(a) is Cell):
        return NotImplemented
    items, count = fixed(builder, sequence, "a repetition of"), as_index(builder, count)
    if type(count) is not fx.Node or not items:
        return _like(builder, sequence, items and natively(operator.mul, tuple(items), count))
    return _like(builder, sequence, rows.repeated(builder, items, count))
