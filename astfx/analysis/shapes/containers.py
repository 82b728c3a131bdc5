"""Python's operations on tuples, shapes, lists, dicts and plain objects."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from astfx.analysis.shapes import numbers, values
from astfx.analysis.shapes.facts import negated
from astfx.analysis.shapes.sizes import ANY_INT, Size, ceil_divide, is_size, product, tidy
from astfx.analysis.shapes.state import Join, State, any_of, one_item
from astfx.analysis.shapes.values import (
    NEVER,
    UNKNOWN,
    VARIES,
    Abstract,
    Held,
    Many,
    NoAnswer,
    Real,
    Record,
    Ref,
    Shape,
    TensorValue,
    no_answer,
)
from astfx.ir import checks, ops

_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}


def either(state: State, options: Any) -> Abstract:
    """A value that covers all these, which exist side by side on one path."""
    result: Abstract = NEVER
    for option in options:
        if result is NEVER:
            result = option
        else:
            join = Join(state, state, state.facts, len(state.facts.symbols.info))
            result = join.finish(result, option)
            state.become(join.state)
    return result


def _overrides(cls: type, name: str) -> bool:
    """Whether the user's Python runs for this special method."""
    return isinstance(inspect.getattr_static(cls, name, None), types.FunctionType)


def has_plain_attributes(cls: type) -> bool:
    return not _overrides(cls, "__getattribute__")


def _contents(state: State, value: Abstract, method: str | None) -> Abstract:
    """The tuple, list or dict that an object is, unless its class gives the method another meaning."""
    opened = state.opened(value)
    cls = opened.cls if type(opened) is Record else type(opened)
    if method and (type(opened) is Record or isinstance(opened, tuple)) and _overrides(cls, method):
        raise NoAnswer
    if cls in _VIEWS:
        entries = _contents(state, opened.attributes["mapping"], None)
        return list(getattr(entries, _VIEWS[cls])()) if type(entries) is dict else no_answer()
    return opened.contents if type(opened) is Record else opened


def _view(cls: type, state: State, value: Abstract) -> Record:
    """It refers to its dict, since it shows later changes too."""
    return Record(cls, None, {"mapping": value}) if type(_contents(state, value, _VIEWS[cls])) is dict else no_answer()


def _items(state: State, value: Abstract) -> Abstract:
    """What iterating gives, as a list or a `Many`."""
    found = _contents(state, value, "__iter__")
    if type(found) is TensorValue and found.rank:
        row, count = found.sized(found.shape[1:]), found.shape[0]
        return [row] * count if type(count) is int else Many(list, row, count)
    if type(found) is Many:
        return Many(list, found.item, found.length)
    if isinstance(found, (tuple, list, dict, range, str)):
        return list(found)
    raise NoAnswer


def length(state: State, value: Abstract) -> Size:
    try:
        found = _contents(state, value, "__len__")
    except NoAnswer:
        found = UNKNOWN
    if type(found) is Many:
        return found.length
    if type(found) is TensorValue and found.rank:
        return found.shape[0]
    if isinstance(found, (tuple, list, dict, range, str)):
        return len(found)
    return state.facts.symbols.fresh()


def _item(state: State, value: Abstract, index: Abstract, method: str | None = "__getitem__") -> Abstract:
    found = _contents(state, value, method)
    if type(found) is dict:
        if not values.is_known(index):
            return either(state, found.values())
        if type(state.opened(value)) is Record and index not in found:
            raise NoAnswer
        return found.get(index, NEVER)
    is_number = is_size(index) or type(index) in (bool, TensorValue)
    if type(found) is Many and (is_number or type(index) is slice):
        symbols = state.facts.symbols
        return one_item(found, symbols) if is_number else Many(found.cls, found.item, symbols.fresh())
    if not isinstance(found, (tuple, list, range, str)):
        raise NoAnswer
    if type(index) is slice and values.is_known(index):
        return Shape(found[index]) if type(found) is Shape else found[index]
    if type(index) is int:
        return found[index] if -len(found) <= index < len(found) else NEVER
    if type(index) is slice and type(found) in (tuple, list):
        return _many(state, type(found), list(found), state.facts.symbols.fresh((0, len(found))))
    if not is_number:
        raise NoAnswer
    return state.facts.symbols.fresh((min(found), max(found))) if type(found) is range else either(state, found)


def _many(state: State, cls: type, items: list[Abstract], count: Size) -> Many:
    state.forget(items)
    return Many(cls, any_of(items, state), count)


def _joined(state: State, cls: type, a: Abstract, b: Abstract) -> Abstract:
    """Two results of `_items`, one after the other."""
    if type(a) is list and type(b) is list:
        return cls(a + b)
    items = [item for each in (a, b) for item in ([each.item] if type(each) is Many else each)]
    return _many(state, list if cls is list else tuple, items, tidy(length(state, a) + length(state, b)))


def _sequence_class(state: State, value: Abstract) -> type | None:
    opened = state.opened(value)
    cls = opened.cls if type(opened) is Many else type(opened)
    return cls if cls in (tuple, list, Shape) else None


def _add(state: State, a: Abstract, b: Abstract) -> Abstract:
    kinds = [_sequence_class(state, each) for each in (a, b)]
    if None in kinds or kinds.count(list) == 1:
        raise NoAnswer
    found = _joined(state, list if list in kinds else tuple, _items(state, a), _items(state, b))
    return Shape(found) if Shape in kinds and type(found) is tuple and all(map(is_size, found)) else found


def _multiply(state: State, a: Abstract, b: Abstract) -> Abstract:
    items, count = (b, a) if is_size(a) else (a, b)
    cls = _sequence_class(state, items)
    if cls is None or not is_size(count) or type(found := _items(state, items)) is Many:
        raise NoAnswer
    if type(count) is int:
        return cls(found * count)
    return _many(state, list if cls is list else tuple, found, product([len(found), state.facts.greatest(count, 0)]))


def _converted(cls: type, state: State, value: Abstract = ()) -> Abstract:
    found = _items(state, value)
    if type(found) is Many:
        return Many(list if cls is list else tuple, found.item, found.length)
    if cls is Shape and not all(map(is_size, found)):
        raise NoAnswer
    return cls(found)


def _dict(state: State, value: Abstract = (), /, **entries: Abstract) -> Abstract:
    found = _contents(state, value, "keys")
    pairs = found.items() if type(found) is dict else _items(state, value)
    if type(pairs) is Many or not all(type(pair) is tuple and values.is_known(pair[0]) for pair in pairs):
        raise NoAnswer
    return dict(pairs, **entries)


def _range(state: State, *bounds: Abstract) -> Abstract:
    facts = state.facts
    if not all(map(is_size, bounds)):
        return Many(range, VARIES, facts.symbols.fresh())
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if type(step) is not int or step == 0:
        return Many(range, VARIES, facts.symbols.fresh())
    return Many(range, VARIES, facts.greatest(ceil_divide(tidy((stop - start) * (step // abs(step))), abs(step)), 0))


def _sequence(state: State, value: Abstract) -> Abstract:
    opened = state.opened(value)
    is_kept = isinstance(opened, (TensorValue, list, tuple, range, str, Many))
    is_copied = type(opened) is dict or (type(opened) is Record and opened.cls in (*_VIEWS, OrderedDict))
    return value if is_kept else _converted(list, state, value) if is_copied else no_answer()


def _contains(state: State, value: Abstract, item: Abstract) -> Abstract:
    found = _contents(state, value, "__contains__")
    if not isinstance(found, (tuple, list, dict)):
        raise NoAnswer
    misses = (numbers.compare(operator.ne, state.facts, each, item) for each in found)
    return negated(functools.reduce(numbers.both, misses, True))


def _attribute(state: State, value: Abstract, name: Abstract, *default: Abstract) -> Abstract:
    found = state.opened(value)
    if type(found) is Record and name in found.attributes and has_plain_attributes(found.cls):
        declared = inspect.getattr_static(found.cls, name, None)
        if not hasattr(type(declared), "__set__") or isinstance(declared, types.MemberDescriptorType):
            return found.attributes[name]
    if isinstance(found, tuple) and name in getattr(type(found), "__match_args__", ()):
        return found[type(found).__match_args__.index(name)]  # type: ignore[attr-defined]
    if type(found) is slice and name in ("start", "stop", "step"):
        return getattr(found, name)
    raise NoAnswer


def _type(state: State, value: Abstract) -> type:
    """A tensor may be of a subclass."""
    found = state.opened(value)
    if type(found) in (Many, Record):
        return found.cls
    if numbers.is_number(found):
        return int if is_size(found) else bool if numbers.is_test(found) else float
    if isinstance(found, (tuple, list, dict, slice)) or values.is_known(found):
        return torch.Size if type(found) is Shape else type(found)
    return torch.Tensor if type(found) is TensorValue else no_answer()


def _is_instance(state: State, value: Abstract, kinds: Abstract) -> Abstract:
    cls, given = _type(state, value), kinds if type(kinds) is tuple else (kinds,)
    classes = tuple(each.value for each in given if type(each) is Held and isinstance(each.value, type))
    is_plain = len(classes) == len(given) and all(type(each) is type or each is torch.Tensor for each in classes)
    may_be_subclass = cls is torch.Tensor or cls is float  # NumPy's float64 is one
    if not is_plain or (may_be_subclass and any(each is not cls and issubclass(each, cls) for each in classes)):
        raise NoAnswer
    return issubclass(cls, classes)


def _has_attribute(state: State, value: Abstract, name: Abstract) -> Abstract:
    """One that its class lacks may have been set on the tensor itself."""
    return type(value) is TensorValue and type(name) is str and hasattr(torch.Tensor, name) or no_answer()


def _rebuild(state: State, cls: Abstract, contents: Abstract, attributes: Abstract) -> Abstract:
    attributes = state.opened(attributes)
    if type(cls) is not Held or type(attributes) is not dict:
        raise NoAnswer
    if issubclass(cls.value, tuple):
        items = _items(state, contents)
        return tuple.__new__(cls.value, items) if type(items) is list and not attributes else no_answer()
    if contents is not None:
        is_dict, is_list = issubclass(cls.value, dict), issubclass(cls.value, list)
        contents = _dict(state, contents) if is_dict else _items(state, contents) if is_list else no_answer()
    return Record(cls.value, contents, attributes)


def _choose(state: State, test: Abstract, if_true: Abstract, if_false: Abstract) -> Abstract:
    holds = numbers.truth(state.facts, state.opened(test))
    yes, no = state.facts.assume(holds), state.facts.assume(negated(holds))
    if yes is None or no is None:
        return if_true if no is None else if_false
    if numbers.is_test(if_true) and numbers.is_test(if_false) and numbers.is_test(test):
        if if_false is False or if_false == holds:
            return numbers.both(holds, if_true)
        if if_true is True or if_true == holds:
            return negated(numbers.both(negated(holds), negated(if_false)))
    join = Join(state.fork(yes), state.fork(no), state.facts, len(state.facts.symbols.info), holds)
    result = join.finish(if_true, if_false)
    state.become(join.state)
    return result


def _position(state: State, index: Abstract, count: Abstract) -> Abstract:
    if type(index) is int and type(count) is int:
        return index % count if -count <= index < count else NEVER
    return state.facts.symbols.fresh((0, state.facts.range(count)[1] - 1 if is_size(count) else float("inf")), 0)


def _shape_product(state: State, shape: Abstract) -> Abstract:
    return product(shape) if type(shape) is Shape else no_answer()


def _copy(state: State, value: Abstract) -> Abstract:
    found = state.opened(value)
    return found if type(found) in (list, dict, Many) else no_answer()


def _get(state: State, value: Abstract, key: Abstract, default: Abstract = None) -> Abstract:
    found = state.opened(value)
    return found.get(key, default) if type(found) is dict and values.is_known(key) else no_answer()


READERS: dict[Any, Callable[..., Abstract]] = {
    operator.getitem: _item,
    **dict.fromkeys((tuple.__getitem__, list.__getitem__, dict.__getitem__), functools.partial(_item, method=None)),
    **{cls: functools.partial(_converted, cls) for cls in (list, tuple)},
    torch.Size: functools.partial(_converted, Shape),
    len: length,
    dict: _dict,
    OrderedDict: lambda state, *given, **entries: Record(OrderedDict, _dict(state, *given, **entries), {}),
    range: _range,
    slice: lambda state, *bounds: slice(*bounds),
    getattr: _attribute,
    ops.read_state: _attribute,
    hasattr: _has_attribute,
    isinstance: _is_instance,
    torch.is_tensor: lambda state, value: _type(state, value) is torch.Tensor,
    operator.add: _add,
    operator.mul: _multiply,
    operator.contains: _contains,
    ops.sequence: _sequence,
    ops.rebuild: _rebuild,
    ops.choose: _choose,
    ops.pick: lambda state, options, index: _item(state, options, 0 if index is None or index is NEVER else index),
    ops.given_or: lambda state, given, default: default if given is ... else given,
    checks.check_index: _position,
    "numel": _shape_product,
    "copy": _copy,
    "get": _get,
    **{name: functools.partial(_view, cls) for cls, name in _VIEWS.items()},
}
"""By function or by the name of a method. Each takes the state, and then the call's arguments."""


def _mutable(state: State, value: Abstract, *classes: type) -> Abstract:
    found = state.opened(value)
    cls = found.cls if type(found) is Many else type(found)
    return found if type(value) is Ref and cls in classes else no_answer()


def _extend(state: State, target: Ref, more: Abstract) -> None:
    state.write(target, _joined(state, list, _mutable(state, target, list), _items(state, more)))


def _insert(state: State, target: Ref, index: Abstract, item: Abstract) -> None:
    found = _mutable(state, target, list)
    if type(found) is list and type(index) is int:
        state.write(target, [*found[:index], item, *found[index:]])
    else:
        state.write(target, _joined(state, list, found, Many(list, any_of([item], state), 1)))
        state.forget(item)


def _pop(state: State, target: Ref, index: Abstract = -1) -> Abstract:
    found = _mutable(state, target, list)
    item = _item(state, target, index)
    if type(found) is list and type(index) is int and item is not NEVER:
        state.write(target, [each for at, each in enumerate(found) if at != index % len(found)])
    else:
        items = [found.item] if type(found) is Many else found
        state.write(target, _many(state, list, items, tidy(length(state, target) - 1)))
    return item


def _set_item(state: State, target: Ref, index: Abstract, item: Abstract) -> None:
    found = _mutable(state, target, list, dict)
    if type(found) is dict:
        state.write(target, {**found, index: item} if values.is_known(index) else no_answer())
    elif type(index) is not slice and index is not UNKNOWN:
        if type(found) is Many:
            state.write(target, _many(state, list, [found.item, item], found.length))
        elif type(index) is int:
            state.write(target, [item if at in (index, index + len(found)) else old for at, old in enumerate(found)])
        else:
            state.write(target, [either(state, [old, item]) for old in found])
    else:
        raise NoAnswer


def _refill(state: State, target: Ref, contents: Abstract) -> None:
    found = _mutable(state, target, list, dict)
    state.write(target, _dict(state, contents) if type(found) is dict else _items(state, contents))


def _write_attribute(state: State, target: Ref, name: Abstract, value: Abstract) -> None:
    found = _mutable(state, target, Record)
    state.write(target, Record(found.cls, found.contents, {**found.attributes, name: value}))


def _set_attribute(state: State, target: Ref, name: Abstract, value: Abstract) -> None:
    cls = _mutable(state, target, Record).cls
    if type(name) is not str or hasattr(cls, name) or _overrides(cls, "__setattr__"):
        raise NoAnswer
    _write_attribute(state, target, name, value)


def _tell_autograd(state: State, context: Ref, *arguments: Abstract) -> None:
    if _mutable(state, context, Record).cls is not FunctionCtx:
        raise NoAnswer


def _add_in_place(state: State, target: Ref, more: Abstract) -> Ref:
    _extend(state, target, more)
    return target


WRITERS: dict[Any, Callable[..., Abstract]] = {
    "append": lambda state, target, item: _extend(state, target, (item,)),
    "extend": _extend,
    "insert": _insert,
    "pop": _pop,
    "clear": lambda state, target: _refill(state, target, ()),
    operator.iadd: _add_in_place,
    operator.setitem: _set_item,
    ops.refill: _refill,
    ops.write_state: _write_attribute,
    setattr: _set_attribute,
    **dict.fromkeys(("save_for_backward", "mark_dirty", "mark_non_differentiable"), _tell_autograd),
}
"""Like `READERS`, for what changes its first argument."""

STORING = frozenset([*WRITERS, ops.rebuild, ops.given_or, dict, OrderedDict])
"""These put their arguments somewhere as they are, and compute nothing from those that are a `Setting`."""


def data_of(state: State, tensor: TensorValue) -> Abstract:
    """What `tolist()` gives, and `item()` of a tensor without axes."""
    kind = tensor.dtype
    if tensor.rank == 0 and kind is torch.bool:
        return numbers.truth(state.facts, UNKNOWN)
    if tensor.rank == 0:
        return Real() if kind.is_floating_point else UNKNOWN if kind.is_complex else state.facts.symbols.fresh(ANY_INT)
    row, count = tensor.sized(tensor.shape[1:]), tensor.shape[0]
    if type(count) is int and tensor.rank == 1 and count <= 256:
        return [data_of(state, row) for _ in range(count)]
    is_integer = not (kind.is_floating_point or kind.is_complex or kind is torch.bool)
    item = UNKNOWN if row.rank else VARIES if is_integer else Real() if kind.is_floating_point else UNKNOWN
    return Many(list, item, count)
