"""From the model's values to the arguments of nodes.

An *operand* is only read, so a list goes in as a snapshot. A value that *escapes* may be kept or changed by the
graph, so a mutable object moves there: from then on, all that the model does with it is recorded.

    parts = [a, b]
    y = torch.cat(parts)    # an operand: the node gets `[a, b]`, and `parts` stays a Python list
    wrapped(parts)          # it escapes: a node builds the list, and `trace.homes` maps `parts` to that node
    len(parts)              # `trace.resolve` finds the home, so this is a node too

An object has at most one home on each path, which is what keeps its aliases in step.
"""

from __future__ import annotations

import collections
import enum
import functools
import types
from collections.abc import Callable, ItemsView, KeysView, Sequence, ValuesView
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument, Target

from astfx import structures
from astfx.capture.builder.side_effects import c_objects, discovery
from astfx.capture.builder.side_effects.arguments import write_back
from astfx.capture.state import fixes, objects
from astfx.capture.state.entries import Entries, key_of
from astfx.capture.state.journal import Escaped
from astfx.capture.state.recorder import overrides
from astfx.capture.state.trace import Known, Trace
from astfx.capture.state.values import UNBOUND, Choice, GraphValue, MaybeUnbound, VarArgs, split_bound
from astfx.errors import Location
from astfx.ir import ops
from astfx.ir.root import ROOT_ATTRIBUTE, root_model, root_module
from astfx.rewriting import is_rewritten
from astfx.structures import LITERALS
from astfx.torch_private import modules
from astfx.value import Value

Lift = Callable[[Trace, Value], Argument]


class Liftable(structures.Internal):
    """An object of the tracer's that knows its own form in the graph."""

    def lifted(self, trace: Trace) -> Argument:
        raise NotImplementedError


def record(
    trace: Trace, op: str, target: Target, args: Value, kwargs: Value = None, lift: Lift | None = None
) -> GraphValue:
    lift = lift or operand
    lifted = tuple([lift(trace, argument) for argument in args])
    return trace.emit(op, target, lifted, {name: lift(trace, item) for name, item in kwargs.items()} if kwargs else {})


def call(trace: Trace, function: Value, /, *args: Value, **kwargs: Value) -> GraphValue:
    """Record a call that only reads its arguments."""
    return record(trace, "call_function", function, args, kwargs)


def removable_call(trace: Trace, function: Value, /, *args: Value) -> GraphValue:
    """Like `call`, for a node that stays only if something uses it."""
    return trace.compute(function, *[operand(trace, argument) for argument in args])


def operand(trace: Trace, value: Value) -> Any:
    """The node argument for a value that the node only reads. A list or dict stays plain, and goes in as it is now."""
    cls = type(value)
    if cls is GraphValue:
        return value.node
    if cls in LITERALS:
        return value
    value = trace.resolve(value, keeps_optional_keys=True)
    if trace.entries(value) is not None:
        return _build(trace, value, operand) if isinstance(value, dict) else move(trace, value).node
    if type(value) is list:
        return [operand(trace, item) for item in value]
    if type(value) is dict and all(type(key) in LITERALS for key in value):
        return {key: operand(trace, item) for key, item in trace.stager.up_to_date(value).items()}
    if type(value) is torch.Size:
        return tuple(value)
    if structures.is_record(value) and trace.is_own(value) and not _goes_to_hook(trace, value):
        return _build(trace, value, operand)
    return _lift(trace, value, operand)


def escape(trace: Trace, value: Value) -> Argument:
    """The node argument for a value that the node may keep or change. Mutable objects in it move into the graph."""
    return value if type(value) in LITERALS else _lift(trace, trace.resolve(value), escape)


def move(trace: Trace, value: Value) -> GraphValue:
    """The graph value that a mutable object is from now on."""
    if trace.entries(value) is not None:
        return trace.value_of(_mutable(trace, value))
    value = trace.resolve(value)
    if _is_view(value):
        move(trace, value.base)
        return trace.resolve(value)
    if not isinstance(value, GraphValue) and trace.provenance.is_outside(value) and id(value) not in trace.plan.shared:
        if id(value) in trace.python.tables:
            trace.unsupported("an object's __dict__ is used with a key that depends on the inputs")
        trace.plan.shared[id(value)] = value
        trace.is_outdated = True
    return trace.value_of(escape(trace, value))


def _cannot_hand_over(trace: Trace, what: str, sites: Sequence[Location | None] = ()) -> NoReturn:
    """A wrapped function could not be given the object either, so it has to make the object too."""
    fix = fixes.wrap(trace.site(), what="all the code that makes and uses it")
    trace.unsupported(f"{what} cannot be handed to the graph", fix=fix, sites=sites)


def _is_view(value: Value) -> bool:
    return type(value) is np.ndarray and type(value.base) is np.ndarray and not value.dtype.hasobject


def _goes_to_hook(trace: Trace, value: Value) -> bool:
    if objects.defines(type(value), "__fx_create_arg__"):
        return True
    return not structures.is_container(value) and overrides(trace.tracer, "create_arg")


def _lift(trace: Trace, value: Value, lift: Lift) -> Argument:
    cls = type(value)
    if cls in LITERALS:
        return value
    if cls is Choice:
        return _choice(trace, value, lift)
    if isinstance(value, fx.Proxy):
        return value.node
    if isinstance(value, Tensor):
        return tensor(trace, value)
    if cls is tuple:
        return tuple([lift(trace, item) for item in value])
    if cls is slice:
        return slice(lift(trace, value.start), lift(trace, value.stop), lift(trace, value.step))
    if cls is torch.Size:
        return trace.compute(torch.Size, list(value)).node
    if isinstance(value, (tuple, frozenset)):
        return _build(trace, value, lift)
    if isinstance(value, nn.Module):
        return module(trace, value)
    if isinstance(value, Liftable):
        return value.lifted(trace)
    if structures.is_atom(value):
        return trace.constant(value).node
    if _goes_to_hook(trace, value):
        try:
            return _from_hook(trace, value)
        except NotImplementedError:
            pass
    if structures.is_mutable(value):
        return _mutable(trace, value)
    return _other(trace, value)


def _from_hook(trace: Trace, value: Value) -> Argument:
    try:
        return trace.tracer.create_arg(value)
    finally:
        trace.sweep()


def _choice(trace: Trace, value: Choice, lift: Lift) -> fx.Node:
    options = tuple([lift(trace, option) for option in value.options])
    if trace.values.is_a_without_guard(value.selector.node, bool):
        return trace.compute(ops.choose, value.selector.node, options[1], options[0]).node
    node = trace.compute(ops.pick, options, value.selector.node).node
    trace.values.declare_one_of(node, options)
    return node


def tensor(trace: Trace, value: Tensor) -> fx.Node:
    """The node for a real tensor: a read by its name if the model holds it, and a constant otherwise."""
    place = trace.model.places.get(id(value))
    if place is None:
        return trace.constant(value).node
    if place.name in vars(place.owner) and any(
        objects.is_torchs(hook.function) for hook in modules.pre_hooks(place.owner)
    ):
        discovery.make_state(trace, place.owner, place.name)  # such as the weight that `spectral_norm` assigns
    if (id(place.owner), place.name) in trace.plan.state:
        # Another name for the tensor goes on meaning it when this one is assigned.
        for other in trace.model.places_of(value):
            if (id(other.owner), other.name) not in trace.plan.state:
                return trace.get_attr(other.path, value).node
        return operand(trace, trace.stager.attr(place.owner, place.name))
    return trace.get_attr(place.path, value).node


def root_handle(trace: Trace) -> fx.Node:
    return trace.get_attr(ROOT_ATTRIBUTE, trace.model).node


def state_owner(trace: Trace, value: object) -> Argument:
    """The argument that names an object whose attributes the graph reads or writes."""
    path = trace.model.paths.get(id(value))
    if path is None:
        return escape(trace, value)
    return trace.get_attr(path, value).node if path else trace.compute(root_module, root_handle(trace)).node


def module(trace: Trace, value: nn.Module) -> fx.Node:
    """The node for a module that is handed on. The graph then holds it as itself, and not as a plain container."""
    path = trace.model.paths.get(id(value))
    if path is None:
        if any(objects.holds_dynamic(item, kinds=fx.Proxy) for item in vars(value).values()):
            _cannot_hand_over(trace, f"a {type(value).__name__} that was built from graph values")
        return trace.constant(value).node
    trace.model.whole[id(value)] = value
    return trace.get_attr(path, value).node if path else trace.compute(root_model, root_handle(trace)).node


def _mutable(trace: Trace, value: Value) -> fx.Node:
    if trace.provenance.is_outside(value):
        return trace.constant(value).node
    if _is_view(value):
        return (trace.constant(value) if trace.provenance.is_outside(value.base) else move(trace, value)).node
    trace.poison_twins(value)
    slot, origin = trace.contents(value), trace.arguments.origins.get(id(value))
    if origin is not None:
        state = structures.contents(value), structures.attributes(value)
        node = origin.node
        trace.journal.store(slot, Escaped(GraphValue(node, trace.tracer)))
        write_back(trace, origin, *state, escape)
        return node
    if isinstance(value, np.ndarray):
        node = trace.compute(np.array, trace.constant(value.copy("K")).node).node
        trace.values.declare_object(node, value.copy())
    else:
        if trace.path_facts.get((Known.BUILDING, id(value))):
            _cannot_hand_over(trace, f"a {type(value).__name__} that contains itself")
        trace.learn((Known.BUILDING, id(value)), True)
        node = _build(trace, value, escape)
        trace.learn((Known.BUILDING, id(value)))
    trace.values.declare_type(node, type(value))
    if type(value) is list and trace.entries(value) is None:
        trace.values.declare_list(node, node.args[0])  # type: ignore[arg-type]
    elif not isinstance(value, np.ndarray):
        trace.values.declare_unknown(node)
    trace.journal.store(slot, Escaped(GraphValue(node, trace.tracer)))
    return node


def _build(trace: Trace, value: Value, lift: Lift) -> fx.Node:
    cls, contents, attributes = type(value), structures.contents(value), structures.attributes(value)
    items: Any
    if (entries := trace.entries(value)) is not None:
        items = _present_items(trace, entries, isinstance(value, dict), lift)
    else:
        items = None if contents is None else [lift(trace, item) for item in contents]
        if cls in structures.PLAIN_DICTS and all(type(key) in LITERALS for key, _ in items) and not attributes:
            return trace.compute(cls, dict(items)).node
    if cls in (list, dict, set, frozenset) or (cls.__module__ == "torch.return_types" and not attributes):
        return trace.compute(cls, items).node
    if "_fields" in vars(cls) and issubclass(cls, tuple) and not attributes:  # as torch.fx has a named tuple
        node = trace.compute(cls, *items or (), name=cls.__name__.lower()).node
        trace.values.declare_type(node, cls)
        return node
    if cls is collections.deque:
        return trace.compute(cls, items, value.maxlen).node
    state: Value = {name: lift(trace, split_bound(item)[1]) for name, item in attributes.items()}
    if conditions := {name: item.is_bound.node for name, item in attributes.items() if type(item) is MaybeUnbound}:
        state = trace.compute(ops.present, state, conditions).node
    node = trace.compute(ops.rebuild, trace.constant(cls).node, items, state, name=cls.__name__.lower()).node
    trace.values.declare_type(node, cls)
    return node


def _present_items(trace: Trace, entries: Entries, has_keys: bool, lift: Lift) -> fx.Node:
    """The items or pairs that are there. A key with an earlier place comes twice, and its last value counts."""
    rows = []
    for key, stored in entries:
        is_there, value = split_bound(stored)
        item = (key_of(key), value) if has_keys else value
        rows.append((operand(trace, is_there), lift(trace, item)))
    return trace.compute(ops.present_items, rows).node


def _other(trace: Trace, value: Value) -> fx.Node:
    if isinstance(value, types.ModuleType):
        return trace.compute(ops.imported, value.__name__).node
    if isinstance(value, types.MethodType) and not isinstance(value.__self__, (type, enum.Enum)):
        return trace.compute(types.MethodType, escape(trace, value.__func__), escape(trace, value.__self__)).node
    if isinstance(value, functools.partial):
        arguments = tuple([escape(trace, item) for item in (value.func, *value.args)])
        keywords = {name: escape(trace, item) for name, item in value.keywords.items()}
        return trace.emit("call_function", functools.partial, arguments, keywords, removable=True).node
    if isinstance(value, types.FunctionType) and is_rewritten(value.__code__):
        return _closure(trace, value)
    if type(value) in structures.DICT_VIEWS:
        viewed = escape(trace, dict(value.mapping))
        return trace.emit("call_method", structures.DICT_VIEWS[type(value)], (viewed,), removable=True).node
    if isinstance(value, (KeysView, ValuesView, ItemsView)):
        return trace.compute(list, [escape(trace, item) for item in value]).node
    if c_objects.is_stateful(value):
        return c_objects.move(trace, value).node
    if isinstance(value, (structures.Internal, VarArgs)) or objects.defines(type(value), "__next__"):
        _cannot_hand_over(trace, "an iterator or a context manager", trace.open_sites)
    return trace.constant(value).node


def _closure(trace: Trace, function: types.FunctionType) -> fx.Node:
    """A function defined while tracing, made again on each call around what its variables hold now."""
    cells = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        held = next(iter(objects.cell_contents(cell)), UNBOUND)
        if held is UNBOUND or held is function or objects.assigns_free_variable(function.__code__, name):
            _cannot_hand_over(trace, f"a closure that shares the variable {name!r}")
        cells.append(escape(trace, held))
        trace.python.closures.append((cell, held, name))
    bare = types.FunctionType(
        function.__code__, function.__globals__, None, None, tuple(types.CellType() for _ in cells)
    )
    defaults = escape(trace, function.__defaults__), escape(trace, function.__kwdefaults__)
    return trace.compute(ops.closure, trace.constant(bare).node, cells, *defaults).node
