"""Binary and unary operators, with `is` and `in`."""

from __future__ import annotations

import collections
import operator
import types
from collections.abc import Iterator, KeysView

import numpy as np
import torch
from torch import Tensor, nn

from astfx import structures
from astfx.analysis.abstract import NUMBERS, PLAIN
from astfx.analysis.sizes import is_shape, is_size, least_size
from astfx.capture.builder import lifting, queries
from astfx.capture.builder.side_effects import attribute_state, c_objects, cached_results
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.expressions import attributes, items, optional_keys, prelude
from astfx.capture.state import native, objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, Choice, GraphValue
from astfx.ir.nodes import PURE_FORMS
from astfx.runtime import plain
from astfx.structures import DYNAMIC, LITERALS
from astfx.value import Value

_REFLECTED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_IN_PLACE_METHODS = {(list, "iadd"): "extend", (dict, "ior"): "update", (set, "ior"): "update"}
_NOT_IN_PLACE = {function.__name__: pure.__name__ for function, pure in PURE_FORMS.items()}


def binary(trace: Trace, name: str, left: Value, right: Value) -> Value:
    if type(left) in LITERALS and type(right) in LITERALS:
        return native.run(plain.BINARY[name], left, right)
    is_identity, is_search = name in ("is_", "is_not"), name in ("in", "not in")
    if is_search and (viewed := optional_keys.viewed(trace, right)) is not None and viewed[1] == "keys":
        right = viewed[0] if type(viewed[0]) in structures.PLAIN_DICTS else right
    left = trace.resolve(left, keeps_optional_keys=is_identity)
    right = trace.resolve(right, keeps_optional_keys=is_identity or is_search)
    if type(left) is Choice and not (type(right) is GraphValue and _is_plain_data(left)):
        return forks.over_options(trace, left, lambda option: binary(trace, name, option, right))
    if type(right) is Choice and not (type(left) is GraphValue and _is_plain_data(right)):
        return forks.over_options(trace, right, lambda option: binary(trace, name, left, option))
    if is_identity:
        return _identity(trace, left, right, name == "is_")
    if is_search:
        found = _contains(trace, right, left)
        return found if name == "in" else unary(trace, "not_", found)
    if type(left) is dict or type(right) is dict:
        left = left if name in _NOT_IN_PLACE else attribute_state.up_to_date(trace, left)
        right = attribute_state.up_to_date(trace, right)
    result = _by_methods(trace, name, left, right)
    if result is not NotImplemented:
        return result
    if trace.twins and name in _REFLECTED:
        trace.twins.tell_apart(*structures.walk((left, right)))
    if name in _NOT_IN_PLACE and type(left) is bytearray:
        if isinstance(right, DYNAMIC) or not c_objects.may_change_now(trace, left):
            return lifting.call(trace, plain.BINARY[name], left, right)
    if name in _NOT_IN_PLACE and not isinstance(left, DYNAMIC) and structures.is_mutable(left):
        return _in_place(trace, name, left, right)
    if isinstance(left, DYNAMIC) or isinstance(right, DYNAMIC):
        return _record(trace, name, left, right)
    if objects.holds_dynamic((left, right)) and (name in _REFLECTED or not isinstance(left, (tuple, list, dict, int))):
        return _of_containers(trace, name, left, right)
    if type(left) is torch.Size or type(right) is torch.Size:
        return _of_sizes(trace, name, left, right)
    return native.run(plain.BINARY[name], left, right)


def _is_plain_data(choice: Choice) -> bool:
    return all(structures.is_atom(option) or isinstance(option, DYNAMIC) for option in choice.options)


def _python_method(value: Value, name: str) -> Value:
    if isinstance(value, DYNAMIC) or type(value) in LITERALS:
        return None
    method = objects.python_method(value, f"__{name}__")
    return method if method is not None and not structures.is_atom(value) else None


def _by_methods(trace: Trace, name: str, left: Value, right: Value) -> Value:
    """The operator as the operands' own Python methods define it, or NotImplemented."""
    bare = _NOT_IN_PLACE.get(name, name).rstrip("_")
    if bare == "ne" and not _python_method(left, "ne") and _python_method(left, "eq"):
        return unary(trace, "not_", binary(trace, "eq", left, right))
    attempts = [(left, name.rstrip("_"), right), (left, bare, right), (right, _REFLECTED.get(bare, "r" + bare), left)]
    for owner, method_name, other in attempts[name not in _NOT_IN_PLACE :]:
        method = _python_method(owner, method_name)
        if method is not None and (result := trace.call(method, owner, other)) is not NotImplemented:
            return result
    return NotImplemented


def _in_place(trace: Trace, name: str, left: Value, right: Value) -> Value:
    method = _IN_PLACE_METHODS.get((structures.container_base(type(left)), name))
    if method is not None:
        trace.stager.method(left, method)(right)
    elif isinstance(right, DYNAMIC) or (isinstance(left, (np.ndarray, set)) and objects.holds_dynamic(right)):
        return lifting.call(trace, plain.BINARY[name], lifting.move(trace, left), right)
    else:
        trace.will_change(left)
        cached_results.note_change(trace, left)
        return native.run(plain.BINARY[name], left, right)
    return left


def _record(trace: Trace, name: str, left: Value, right: Value) -> Value:
    node = left.node if type(left) is GraphValue else None
    if name in _NOT_IN_PLACE and (
        not isinstance(left, DYNAMIC) or trace.values.is_a(node, *PLAIN, tuple, presume=True)
    ):
        name = _NOT_IN_PLACE[name]
    for fold in (_equality, _comparison_of_size, _absorbed, _joined):
        if (known := fold(trace, name, left, right)) is not None:
            return known
    keeps_items = (
        isinstance(left, (list, tuple)) or isinstance(right, (list, tuple)) or trace.values.peek_type(node) is list
    )
    lifted = [
        _with_items_escaped(trace, side) if keeps_items and name not in _REFLECTED else lifting.operand(trace, side)
        for side in (left, right)
    ]
    result = trace.emit("call_function", plain.BINARY[name], tuple(lifted))
    trace.values.add_items(node, lifted[1] if isinstance(lifted[1], (list, tuple)) else [None])
    return result


def _with_items_escaped(trace: Trace, value: Value) -> Value:
    return [lifting.escape(trace, item) for item in value] if type(value) is list else lifting.escape(trace, value)


def _equality(trace: Trace, name: str, left: Value, right: Value) -> bool | None:
    """`x == None` and `x == "text"`, where the type of `x` decides."""
    value, other = (left, right) if type(left) is GraphValue else (right, left)
    if name in ("eq", "ne") and type(value) is GraphValue and (other is None or type(other) is str):
        if trace.values.is_a(value.node, Tensor, *NUMBERS, torch.Size):
            return name == "ne"
    return None


def _comparison_of_size(trace: Trace, name: str, left: Value, right: Value) -> bool | None:
    """A size is never negative, so `size + 2 > 0` holds on every call."""
    if name not in _REFLECTED or type(right) is not int or type(left) is not GraphValue:
        return None
    least = least_size(left.node)
    is_decided = right < least or (right == least and name in ("lt", "ge"))
    is_known = is_decided and is_size(left.node) and trace.values.is_a_without_guard(left.node, int)
    return plain.BINARY[name](least, right) if is_known else None


def _absorbed(trace: Trace, name: str, left: Value, right: Value) -> bool | None:
    """`flag | True` and `flag & False`"""
    outcome = name == "or_"
    if name in ("or_", "and_") and (left is outcome or right is outcome):
        if all(trace.values.is_a(lifting.operand(trace, side), bool) for side in (left, right)):
            return outcome
    return None


def _joined(trace: Trace, name: str, left: Value, right: Value) -> Value:
    """A plain tuple plus a tuple of the graph's whose length is known."""
    if name != "add":
        return None
    sides = [left, right]
    index = 0 if type(left) is GraphValue else 1
    if (
        type(sides[1 - index]) is not tuple
        or type(sides[index]) is not GraphValue
        or trace.values.peek_type(sides[index].node) is torch.Size
    ):
        return None
    if queries.length_of(trace, sides[index]) is None or queries.type_of(trace, sides[index]) is not tuple:
        return None
    sides[index] = trace.call(tuple, sides[index])
    return sides[0] + sides[1]


def _of_containers(trace: Trace, name: str, left: Value, right: Value) -> Value:
    """A comparison of, or `%` on, plain objects that hold graph values."""
    if name in ("eq", "ne"):
        go_by_items = any(
            isinstance(left, base) and isinstance(right, base) and len(left) == len(right)
            for base in (tuple, list, dict, (set, frozenset), collections.deque)
        ) or any(isinstance(left, base) and isinstance(right, base) for base in (types.SimpleNamespace, slice))
        if not go_by_items and not isinstance(left, np.ndarray) and not isinstance(right, np.ndarray):
            return (left is right) == (name == "eq")
    return lifting.call(trace, plain.BINARY[name], left, right)


def _of_sizes(trace: Trace, name: str, left: Value, right: Value) -> Value:
    if not objects.holds_dynamic((left, right)):
        return native.run(plain.BINARY[name], left, right)
    return lifting.record(
        trace, "call_function", plain.BINARY[_NOT_IN_PLACE.get(name, name)], (left, right), lift=lifting.escape
    )


def _identity(trace: Trace, left: Value, right: Value, wanted: bool) -> Value:
    if not isinstance(left, GraphValue):
        if not isinstance(right, GraphValue):
            return _identity_of_objects(trace, left, right, wanted)
        left, right = right, left
    known = None
    if type(left) is GraphValue:
        if right is None:
            known = queries.is_none(trace, left)
        elif type(right) is GraphValue:
            known = True if left.node is right.node else None
        elif not isinstance(right, GraphValue) and not isinstance(right, (torch.dtype, type)):
            kind = queries.type_of(trace, left)
            known = False if kind is not None and not isinstance(right, kind) else None
    if known is not None:
        return known == wanted
    lifted = lifting.escape(trace, left), lifting.escape(trace, right)
    return trace.compute(operator.is_ if wanted else operator.is_not, *lifted)


def _identity_of_objects(trace: Trace, left: Value, right: Value, wanted: bool) -> Value:
    """An argument's stand-in is a copy, while the argument itself may be an object that the model knows."""
    for stand_in, other in ((left, right), (right, left)) if type(left) is type(right) else ():
        if id(stand_in) in trace.arguments.origins and trace.provenance.is_outside(other):
            argument = trace.arguments.origins[id(stand_in)].node
            return trace.compute(operator.is_ if wanted else operator.is_not, argument, trace.constant(other).node)
    trace.twins.tell_apart(left, right)
    return (left is right) == wanted


def _contains(trace: Trace, container: Value, item: Value) -> Value:
    if trace.reads is not None:
        trace.reads.note_item(container, item, is_search=True)
    if type(container) is GraphValue and type(item) is int and item < 0:
        if is_shape(container.node) and trace.values.is_a_without_guard(container.node, torch.Size):
            return False
    if isinstance(container, DYNAMIC):
        return lifting.call(trace, operator.contains, container, item)
    if isinstance(container, nn.Module):
        attributes.note_members(trace, container)
    method = _python_method(container, "contains")
    if method is not None and not isinstance(container, nn.ModuleDict):
        return trace.call(method, container, item)
    if isinstance(container, Iterator) or objects.class_attribute(type(container), "__contains__") is UNBOUND:
        return trace.call(prelude.contains, container, item)
    return contains_natively(trace, container, item, operator.contains)


def _goes_by_identity(value: Value) -> bool:
    return structures.is_record(value) and objects.class_attribute(type(value), "__eq__") is object.__eq__


def contains_natively(trace: Trace, container: Value, item: Value, test: Value) -> Value:
    if isinstance(container, (list, tuple)) and _goes_by_identity(item):  # the graph would compare copies
        return trace.call(prelude.contains, container, item)
    if trace.entries(container) is not None:
        return optional_keys.call_method(trace, container, "__contains__", item)
    is_keyed = isinstance(container, (dict, set, frozenset, KeysView, nn.ModuleDict))
    if is_keyed or isinstance(container, str):
        item = items.plain_key(trace, item)
    if type(item) is Choice:
        return forks.over_options(trace, item, lambda option: contains_natively(trace, container, option, test))
    if isinstance(container, (str, range, np.ndarray)):
        return (
            lifting.call(trace, operator.contains, container, item)
            if objects.holds_dynamic(item)
            else native.run(test, container, item)
        )
    if is_keyed and not items.is_open(item):
        if (owner := attribute_state.owner_of_entry(trace, container, item)) is not None:
            return attribute_state.has_own(trace, owner, item)
        return native.run(test, container, item)
    members = tuple(container)
    trace.twins.tell_apart(item, *members)
    if not members or not objects.holds_dynamic((item, members)):
        return bool(members) and native.run(test, container, item)
    if item is None:
        return trace.call(any, [_identity(trace, trace.resolve(member), None, True) for member in members])
    if objects.same(members[0], item):
        return True
    if is_keyed and not trace.values.is_a(lifting.operand(trace, item), *PLAIN, tuple, presume=True):
        return lifting.call(
            trace, operator.contains, lifting.removable_call(trace, set, members), item
        )  # a tensor goes by its hash
    return lifting.call(trace, operator.contains, members, item)


def unary(trace: Trace, name: str, operand: Value) -> Value:
    function = operator.abs if name == "abs" else plain.UNARY[name]
    if type(operand) in LITERALS:
        return native.run(function, operand)
    operand = trace.resolve(operand, keeps_optional_keys=name == "not_")
    if type(operand) is Choice:
        return forks.over_options(trace, operand, lambda option: unary(trace, name, option))
    if name == "not_" and not isinstance(operand, DYNAMIC):
        operand = forks.truth(trace, operand)
    if isinstance(operand, DYNAMIC):
        return lifting.call(trace, function, operand)
    method = _python_method(operand, name)
    return native.run(function, operand) if method is None else trace.call(method, operand)
