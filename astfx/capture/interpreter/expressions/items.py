"""Subscripts, stars and unpacking."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, fx, nn

from astfx import structures
from astfx.capture.builder import folding, lifting, queries
from astfx.capture.builder.side_effects import attribute_state, c_objects, cached_results
from astfx.capture.interpreter.control import forks, loops
from astfx.capture.interpreter.expressions import attributes, optional_keys
from astfx.capture.state import fixes, native, objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, Choice, GraphValue, VarArgs
from astfx.ir import checks
from astfx.runtime.protocol import Shape
from astfx.structures import LITERALS
from astfx.value import Value

_MOST_REPEATED = 16
_MODULE_LISTS = (nn.ModuleList, nn.Sequential, nn.ParameterList)
_MODULE_DICTS = (nn.ModuleDict, nn.ParameterDict)
_TORCH_GETTERS = frozenset(cls.__getitem__ for cls in (*_MODULE_LISTS, *_MODULE_DICTS))


def plain_key(trace: Trace, key: Value) -> Value:
    """The index or key with as much made plain as guards allow."""
    if type(key) in LITERALS:
        return key
    if type(key) is slice:
        return slice(*(plain_key(trace, part) for part in structures.parts(key)))
    if type(key) is tuple:
        return tuple([plain_key(trace, part) for part in key])
    key = folding.decide(trace, key)
    trace.twins.identify(key)
    return key


def is_open(key: Value) -> bool:
    return objects.holds_dynamic(key, kinds=fx.Proxy)


def get(trace: Trace, container: Value, key: Value) -> Value:
    """`container[key]`"""
    container = trace.resolve(container, keeps_optional_keys=True)
    cls = type(container)
    if trace.reads is not None:
        trace.reads.note_item(container, key)
    if cls is Choice:
        return forks.over_options(trace, container, lambda option: get(trace, option, key))
    if isinstance(container, structures.DYNAMIC):
        found = lifting.call(trace, operator.getitem, container, key)
        return found if type(key) is slice else _as_choice(trace, found)
    custom = None if cls in (list, tuple, dict) else objects.python_method(container, "__getitem__")
    if custom and custom not in _TORCH_GETTERS and objects.package_of(custom) not in ("typing", "os", "enum"):
        return trace.call(custom, container, key)
    return get_natively(trace, container, key, operator.getitem)


def _as_choice(trace: Trace, item: GraphValue) -> Value:
    """An item of a run-time list that has only ever held modules is one of those, so a call of it can be traced."""
    held = trace.values.peek_items(item.node.args[0]) or ()
    known = [trace.values.peek_object(each) for each in held]
    if not known or not all(isinstance(each, nn.Module) for each in known):
        return item
    options = tuple(dict.fromkeys(known))
    return _one_of(trace, lifting.call(trace, checks.check_key, item, options), options)


def get_natively(trace: Trace, container: Value, key: Value, getter: Callable[..., Value]) -> Value:
    key = plain_key(trace, key)
    if type(key) is Choice:
        return forks.over_options(trace, key, lambda option: get_natively(trace, container, option, getter))
    if trace.entries(container) is not None:
        return optional_keys.call_method(trace, container, "__getitem__", key)
    is_mapping = isinstance(container, (dict, *_MODULE_DICTS))
    if is_mapping and (missing := objects.python_method(container, "__missing__")):
        plain = dict(dict.items(container))
        is_there = trace.stager.binary("in", key, plain)
        return forks.branch(
            trace, is_there, lambda: get(trace, plain, key), lambda: trace.call(missing, container, key)
        )
    if type(key) not in LITERALS and (is_open(key) or (not is_mapping and objects.holds_dynamic(key))):
        return _by_graph_key(trace, container, key) if is_mapping else _by_graph_index(trace, container, key)
    if isinstance(container, nn.Module):
        attributes.note_members(trace, container)
        with trace.paused():
            return native.run(getter, container, key)
    if (owner := attribute_state.owner_of_entry(trace, container, key)) is not None:
        return attribute_state.read(trace, owner, key)
    if isinstance(container, collections.defaultdict) and key not in container and container.default_factory:
        value = trace.call(container.default_factory)
        assign_natively(trace, container, key, value, dict.__setitem__)
    return native.run(getter, container, key)


def _one_of(trace: Trace, selector: GraphValue, options: Sequence[Value]) -> Value:
    return options[0] if len(options) == 1 else Choice(selector, options, [trace.site()])


def _by_graph_index(trace: Trace, container: Value, index: Value) -> Value:
    if isinstance(container, (np.ndarray, str, range)):
        return lifting.call(trace, operator.getitem, container, index)
    items = list(container)
    if type(index) is slice or (type(index) is GraphValue and trace.values.is_a(index.node, slice)):
        if isinstance(container, nn.Module) or not objects.is_data(items):
            bound = index.stop if type(index) is slice else index
            trace.specialize_line("a slice of modules or other objects has bounds that depend on the inputs", bound)
            return get_natively(trace, container, index, operator.getitem)
        return lifting.record(
            trace,
            "call_function",
            operator.getitem,
            (container if type(container) is tuple else lifting.removable_call(trace, list, tuple(items)), index),
            lift=lifting.escape,
        )
    if not items:
        native.throw(IndexError("index out of range"))
    if _are_numeric(items):
        found = lifting.call(trace, operator.getitem, tuple(items), index)
        trace.values.declare_one_of(found.node, found.node.args[0])  # type: ignore[arg-type]
        return found
    return _one_of(trace, lifting.call(trace, checks.check_index, index, len(items)), items)


def _are_numeric(items: Sequence[Value]) -> bool:
    return all(type(item) is GraphValue or isinstance(item, (Tensor, int, float)) for item in items)


def picker(trace: Trace, options: tuple[Value, ...]) -> Callable[[Value], Value]:
    """A function that gives `options[index]`, for many indices. A long tuple is listed in the graph only once."""
    if len(options) <= _MOST_REPEATED:
        return lambda index: get(trace, options, index)
    if not _are_numeric(options):
        return lambda index: _one_of(trace, lifting.call(trace, checks.check_index, index, len(options)), options)
    table = lifting.removable_call(trace, tuple, options)
    kinds = set(map(type, options))

    def pick(index: Value) -> GraphValue:
        found = trace.compute(operator.getitem, table.node, lifting.operand(trace, index))
        if kinds <= {bool, int, float}:
            trace.values.declare_type(found.node, next(iter(kinds)) if len(kinds) == 1 else None)
        else:
            trace.values.declare_one_of(found.node, table.node.args[0])  # type: ignore[arg-type]
        return found

    return pick


def _refuse_registry(trace: Trace, container: Value, key: Value) -> None:
    if type(key) is GraphValue and key.node.target is type and trace.provenance.is_outside(container):
        fix = fixes.example_or(trace.options, "test the value with isinstance() instead")
        trace.unsupported("a table is searched for the type of a value, which is not known", key, fix)


def _by_graph_key(trace: Trace, container: Value, key: Value) -> Value:
    _refuse_registry(trace, container, key)
    if isinstance(container, collections.defaultdict):
        return lifting.call(trace, operator.getitem, lifting.move(trace, container), key)
    if not len(container):
        native.throw(KeyError(key))
    return _one_of(trace, lifting.call(trace, checks.check_key, key, tuple(container.keys())), list(container.values()))


def assign(trace: Trace, container: Value, key: Value, value: Value) -> None:
    """`container[key] = value`, or for UNBOUND `del container[key]`."""
    container, given = trace.resolve(container, keeps_optional_keys=True), () if value is UNBOUND else (value,)
    if type(container) is Choice:
        forks.over_options(trace, container, lambda option: assign(trace, option, key, value))
    elif isinstance(container, structures.DYNAMIC):
        _record_assignment(trace, container, key, given)
    elif custom := objects.python_method(container, "__setitem__" if given else "__delitem__"):
        trace.call(custom, container, key, *given)
    else:
        assign_natively(trace, container, key, value, operator.setitem if given else operator.delitem)


def _record_assignment(trace: Trace, container: Value, key: Value, given: tuple[Value, ...]) -> None:
    owner = lifting.operand(trace, container)
    lift = lifting.operand if trace.values.is_a(owner, Tensor, presume=True) else lifting.escape
    arguments = (owner, lifting.operand(trace, key), *(lift(trace, value) for value in given))
    trace.emit("call_function", operator.setitem if given else operator.delitem, arguments)
    trace.values.add_items(owner, arguments[2:])


def assign_natively(trace: Trace, container: Value, key: Value, value: Value, setter: Callable[..., Value]) -> None:
    key, given = plain_key(trace, key), () if value is UNBOUND else (value,)
    if trace.entries(container) is not None:
        optional_keys.call_method(trace, container, "__setitem__" if given else "__delitem__", key, *given)
        return
    if id(container) in trace.python.tables and type(key) is str:
        attributes.store(trace, trace.python.tables[id(container)], key, value, container)
        return
    if c_objects.is_stateful(container) and (
        objects.holds_dynamic((key, given)) or not c_objects.may_change_now(trace, container)
    ):
        _record_assignment(trace, container, key, given)
        return
    if type(key) is slice and given and isinstance(container, list):
        given = (loops.collect(trace, value),)
    stays_plain = not is_open(key) and (isinstance(container, dict) or not objects.holds_dynamic(key))
    _refuse_registry(trace, container, key)
    if isinstance(container, np.ndarray):
        stays_plain = stays_plain and not objects.holds_dynamic(given)
    elif type(key) is slice:
        stays_plain = stays_plain and not any(isinstance(each, GraphValue) for each in given)
    if stays_plain or not structures.is_mutable(container):
        trace.will_change(container)
        cached_results.note_change(trace, container)
        native.run(setter, container, key, *given)
    else:
        _record_assignment(trace, lifting.move(trace, container), key, given)


def star(trace: Trace, iterable: Value) -> Sequence[Value]:
    """The items for a `*`; one VarArgs if their number is not known."""
    value = trace.resolve(iterable)
    if type(value) in (tuple, list):
        return value
    if type(value) is Choice:
        return [VarArgs(value)]
    items = loops.collect(trace, value)
    return [VarArgs(items)] if isinstance(items, GraphValue) else items


def concatenated(trace: Trace, items: Sequence[Value]) -> GraphValue:
    """The run-time list of these items, some of which are VarArgs."""
    runs: list[Value] = []
    for item in items:
        if type(item) is VarArgs:
            runs.append(
                item.items
                if len(items) == 1 and trace.values.is_a(item.items.node, list, presume=True)
                else lifting.removable_call(trace, list, item.items)
            )
        elif runs and type(runs[-1]) is list:
            runs[-1].append(item)
        else:
            runs.append([item])
    lifted = [[lifting.escape(trace, item) for item in run] if type(run) is list else run.node for run in runs]
    for following in lifted[1:]:
        lifted[0] = trace.compute(operator.add, lifted[0], following).node
    return trace.value_of(lifted[0])


def unpack(trace: Trace, value: Value, shape: Shape) -> Sequence[Value]:
    """What to assign to a tuple of targets."""
    value = trace.resolve(value)
    starred = shape.index("*") if "*" in shape else None
    if type(value) is Choice and starred is None:
        items = forks.over_options(trace, value, lambda option: _exactly(trace, option, len(shape)))
    elif type(value) is GraphValue and queries.length_of(trace, value) is None or isinstance(value, Tensor):
        items = _of_unknown_length(trace, value, len(shape), starred)
    else:
        items = value if type(value) in (tuple, list) else loops.collect(trace, value)
        if isinstance(items, GraphValue):
            items = _of_unknown_length(trace, items, len(shape), starred)
    if not any(type(part) is tuple for part in shape):
        return items
    fits = len(items) == len(shape) if starred is None else len(items) >= len(shape) - 1
    if not fits:  # the assignment itself will raise
        return items
    items = list(items)
    for index, part in enumerate(shape):
        if type(part) is tuple:
            position = index if starred is None or index < starred else index - len(shape)
            items[position] = unpack(trace, items[position], part)
    return items


def _exactly(trace: Trace, value: Value, count: int) -> tuple[Value, ...]:
    items = tuple(unpack(trace, value, (None,) * count))
    if len(items) != count:
        native.throw(ValueError(f"expected {count} values to unpack, got {len(items)}"))
    return items


def _of_unknown_length(trace: Trace, value: Value, targets: int, starred: int | None) -> list[Value]:
    node = lifting.operand(trace, value)
    is_view = node.op == "call_method" and node.target in structures.DICT_VIEWS.values()
    if is_view or trace.values.peek_type(node) not in (None, Tensor, torch.Size, tuple, list, object):
        value = lifting.removable_call(trace, list, value)
    if starred is None:
        lifting.call(trace, checks.check_length, value, targets)
        return [lifting.removable_call(trace, operator.getitem, value, index) for index in range(targets)]
    after = targets - starred - 1
    if targets > 1:
        lifting.call(trace, checks.check_length, value, targets - 1, True)
    middle = lifting.removable_call(
        trace, list, lifting.removable_call(trace, operator.getitem, value, slice(starred or None, -after or None))
    )
    head, tail = (
        [lifting.removable_call(trace, operator.getitem, value, index) for index in part]
        for part in (range(starred), range(-after, 0))
    )
    return [*head, VarArgs(middle), *tail]
