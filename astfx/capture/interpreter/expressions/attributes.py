"""Reading, testing and assigning attributes."""

from __future__ import annotations

import copy
import functools
import threading
import types
import weakref
from typing import NoReturn

import numpy as np
from torch import Tensor, nn

from astfx import structures
from astfx.analysis.abstract import NOT_NONE
from astfx.capture.builder import lifting, queries
from astfx.capture.builder.side_effects import attribute_state, discovery
from astfx.capture.interpreter.control import forks
from astfx.capture.state import native, objects
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.journal import Attribute, Global
from astfx.capture.state.model import qualified
from astfx.capture.state.objects import class_attribute
from astfx.capture.state.recorder import overrides
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, Choice, GraphValue, MaybeUnbound
from astfx.structures import LITERALS
from astfx.torch_private import modules
from astfx.value import Value

_NATIVE_LOOKUP = (type, types.ModuleType, threading.local, *weakref.ProxyTypes, structures.Internal)
_TABLES = frozenset({"__dict__", *modules.TABLES, *modules.HOOK_TABLES})
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_C_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)


def throw_missing(owner: Value, name: str) -> NoReturn:
    native.throw(AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}", name=name, obj=owner))


def _is_data_descriptor(defined: Value) -> bool:
    return objects.defines(type(defined), "__set__")


def _is_slot(defined: Value) -> bool:
    return isinstance(defined, types.MemberDescriptorType) and objects.defines(defined.__objclass__, "__slots__")


def get(trace: Trace, owner: Value, name: str) -> Value:
    """`owner.name`"""
    if type(owner) in LITERALS:
        return native.run(getattr, owner, name)
    owner = trace.resolve(owner, keeps_optional_keys=True)
    cls = type(owner)
    if cls is GraphValue:
        return _of_graph_value(trace, owner, name)
    if cls is Choice:
        return forks.over_options(trace, owner, lambda option: get(trace, option, name))
    if issubclass(cls, Tensor):  # not `isinstance`, which would run a configuration's own `__getattribute__`
        return _of_tensor(trace, owner, name)
    value = find(trace, owner, name)
    if value is UNBOUND:
        throw_missing(owner, name)
    if type(value) is MaybeUnbound:
        return trace.require_bound(value, "AttributeError", f"{cls.__name__!r} object has no attribute {name!r}")
    return value


def find(trace: Trace, owner: Value, name: str) -> Value:
    """The attribute of a plain object, or UNBOUND. A class's own `__getattr__` may raise instead."""
    cls = type(owner)
    if cls is super or cls is SuperOfGraphValue:
        return _of_super(trace, owner, name)
    if issubclass(cls, _NATIVE_LOOKUP):
        return _natively(trace, owner, name)
    custom, fallback = _lookup_methods(cls)
    if fallback is UNBOUND:
        return generic(trace, owner, name) if custom is None else _customized(trace, custom, owner, name)
    try:
        value = generic(trace, owner, name) if custom is None else _customized(trace, custom, owner, name)
    except AttributeError as error:  # Python goes on to `__getattr__` also when a property has raised this
        if not is_models_own(error):
            raise
        value = UNBOUND
    if value is UNBOUND:
        return of_tables(trace, owner, name) if fallback is nn.Module.__getattr__ else trace.call(fallback, owner, name)
    return value


def _customized(trace: Trace, getattribute: types.FunctionType, owner: Value, name: str) -> Value:
    """A read through a class's own `__getattribute__`."""
    own = structures.own_dict(owner).get(name, UNBOUND)
    if own is UNBOUND or objects.holds_dynamic(own) or attribute_state.is_state(trace, owner, name):
        return trace.call(getattribute, owner, name)
    return _noted(trace, owner, name, native.run(getattr, owner, name))  # spares entering it for each setting


def _lookup_methods(cls: type) -> tuple[Value, Value]:
    custom = cls.__getattribute__ if type(cls) is type else class_attribute(cls, "__getattribute__")
    fallback = getattr(cls, "__getattr__", UNBOUND) if type(cls) is type else class_attribute(cls, "__getattr__")
    return (custom if type(custom) is types.FunctionType else None), fallback


def _noted(trace: Trace, owner: Value, name: str, value: Value) -> Value:
    if trace.reads is not None:
        trace.reads.note_attribute(owner, name)
    return value


def _natively(trace: Trace, owner: Value, name: str) -> Value:
    if trace.plan.state:
        for holder in owner.__mro__ if isinstance(owner, type) else (owner,):
            if attribute_state.is_state(trace, holder, name):
                return attribute_state.read(trace, holder, name)
    if isinstance(owner, types.ModuleType) and objects.package_of(type(owner)) == "torch":
        if _is_data_descriptor(setting := class_attribute(type(owner), name)):  # as `torch.backends.cudnn.enabled` is
            return _described(trace, setting, owner, name)
    value = vars(owner).get(name, UNBOUND) if type(owner) is types.ModuleType else UNBOUND
    if value is UNBOUND:
        with trace.paused():  # a lazy module may import half a library here
            value = native.run(getattr, owner, name, UNBOUND)
    if not callable(value) and type(value) not in LITERALS and type(value) is not types.ModuleType:
        if id(owner) not in trace.python.written and not isinstance(owner, structures.Internal):
            trace.provenance.add_root(value)
    return _noted(trace, owner, name, value)


def generic(trace: Trace, owner: Value, name: str) -> Value:
    """What `object.__getattribute__` finds, or UNBOUND."""
    if name in _TABLES:
        return _own_table(trace, owner, name)
    defined, own = class_attribute(type(owner), name), structures.own_dict(owner)
    is_overriding = (
        defined is not UNBOUND and _is_data_descriptor(defined) and objects.defines(type(defined), "__get__")
    )
    if attribute_state.is_state(trace, owner, name) and (not is_overriding or _is_slot(defined)):
        return _state(trace, owner, name, defined)
    if name in own and not is_overriding:
        if name == "training" and isinstance(owner, nn.Module):
            return _training(trace, owner)
        alias = trace.model.path_of_alias(owner, name, own[name])
        if alias and name not in trace.python.written.get(id(owner), ()):
            return _noted(trace, owner, name, trace.get_attr(alias, own[name]))
        if type(own[name]) is np.ndarray:
            discovery.share_if_view_of_tensor(trace, own[name])
        return _noted(trace, owner, name, own[name])
    _noted(trace, owner, name, None)
    return _of_class(trace, owner, name, defined)


def _state(trace: Trace, owner: Value, name: str, defined: Value) -> Value:
    """An attribute that is state. Where the graph's copy of a module has none, the model's class may have one."""
    if not attribute_state.may_fall_back_on_class(trace, owner, name):
        return attribute_state.read(trace, owner, name)
    return forks.branch(
        trace,
        attribute_state.has(trace, owner, name),
        lambda: attribute_state.read(trace, owner, name),
        lambda: _of_class(trace, owner, name, defined),
    )


def _of_class(trace: Trace, owner: Value, name: str, defined: Value) -> Value:
    """What the instance gets for what its class has `defined` under the name."""
    if defined is UNBOUND:
        return UNBOUND
    if type(defined) is types.FunctionType:
        return types.MethodType(defined, owner)
    if not objects.defines(type(defined), "__get__"):
        return _natively(trace, type(owner), name)
    return _described(trace, defined, owner, name)


def _own_table(trace: Trace, owner: Value, name: str) -> Value:
    try:
        table = object.__getattribute__(owner, name)
    except AttributeError:
        return UNBOUND
    # Its keys differ from path to path. An object from before the call gets such attributes as state instead.
    if isinstance(table, dict) and MaybeUnbound in map(type, table.values()) and trace.is_own(owner):
        return get(trace, lifting.move(trace, owner), name)
    trace.python.tables[id(table)] = owner
    return _noted(trace, owner, name, table)


def _described(trace: Trace, descriptor: Value, owner: Value, name: str) -> Value:
    getter = type(descriptor).__get__
    if isinstance(descriptor, functools.cached_property):
        return _cached(trace, descriptor.func, owner, name)
    if type(getter) is types.FunctionType:
        return trace.call(getter, descriptor, owner, type(owner))
    if isinstance(descriptor, property) and descriptor.fget is not None:
        return trace.call(descriptor.fget, owner)
    if isinstance(descriptor, types.MemberDescriptorType):
        return Attribute(owner, name).read() if _is_slot(descriptor) else getattr(owner, name, UNBOUND)
    return native.run(getter, descriptor, owner, type(owner))


def _cached(trace: Trace, function: Value, owner: Value, name: str) -> Value:
    """A `cached_property` that has no value yet. An object from outside the trace is left without one."""
    key, is_outside = (id(owner), name), trace.provenance.is_outside(owner)
    if attribute_state.is_state(trace, owner, name):  # the graph fills it, as the model would
        value = trace.call(function, owner)
        store(trace, owner, name, value)
        return value
    if key in trace.plan.cached:
        trace.provenance.add_root(trace.plan.cached[key])
        return trace.plan.cached[key]
    value = trace.call(function, owner)
    if not is_outside:
        store(trace, owner, name, value)
    elif objects.holds_dynamic(value) and id(owner) in trace.model.paths:
        discovery.make_state(trace, owner, name)
    elif objects.holds_dynamic(value):
        trace.unsupported(f"the cached property {name!r} holds a tensor", fix="run the model once before tracing it")
    elif structures.is_container(value) and objects.is_data(value):  # the model may go on to change it
        trace.plan.cached[key] = copy.deepcopy(value)
        trace.is_outdated = True
        return _cached(trace, function, owner, name)
    return value


def note_members(trace: Trace, module: nn.Module) -> None:
    """For code that looks through the module's tables unseen. Buffers that are state change on every call."""
    if trace.reads is not None:
        for name in (modules.CHILDREN, modules.PARAMETERS, *(() if trace.plan.state else (modules.BUFFERS,))):
            _noted(trace, module, name, None)
        _noted(trace, module, modules.LIST_LENGTH, None)


def note_copied(trace: Trace, value: Value, deeply: bool) -> None:
    """A copy's attributes are the original's as they were, so reading them is reading those."""
    if trace.reads is not None:
        for each in filter(structures.is_record, structures.walk(value) if deeply else (value,)):
            _noted(trace, each, "__dict__", None)


def of_tables(trace: Trace, module: nn.Module, name: str) -> Value:
    """A module's parameter, buffer or child, or UNBOUND."""
    if attribute_state.is_state(trace, module, name):
        return attribute_state.read(trace, module, name)
    value = modules.table_holding(module, name).get(name, UNBOUND)
    if isinstance(value, nn.Parameter) and id(module) in trace.model.paths:
        if overrides(trace.tracer, "getattr"):
            value = trace.tracer.getattr(name, value, trace.tensors.parameter_proxies)
            trace.sweep()
            return (
                trace.value_of(value.node)
                if hasattr(type(value), "__torch_function__") and not isinstance(value, Tensor)
                else value
            )
        lifting.tensor(trace, value)  # torch.fx names a parameter where it is read
    return value


def _training(trace: Trace, module: nn.Module) -> Value:
    path = trace.model.paths.get(id(module))
    if path is None or "training" in trace.python.written.get(id(module), ()):
        return _noted(trace, module, "training", module.training)
    value = trace.get_attr(qualified(path, "training"), module.training)
    if trace.options.training == "guard":
        trace.foldable[value.node] = f"`{qualified(path or 'self', 'training')}`"
    return _noted(trace, module, "training", value)


class SuperOfGraphValue(structures.Internal):
    """What `super()` gives in a method whose object lives in the graph. Python's own would reject the stand-in."""

    def __init__(self, this_class: type, instance: GraphValue, its_class: type) -> None:
        self.__thisclass__, self.__self__, self.__self_class__ = this_class, instance, its_class


def _of_super(trace: Trace, proxy: Value, name: str) -> Value:
    order = proxy.__self_class__.__mro__ if proxy.__self_class__ else ()
    for base in order[order.index(proxy.__thisclass__) + 1 :] if order else ():
        if name in vars(base):
            if isinstance(vars(base)[name], property) and not isinstance(proxy.__self__, type):
                return trace.call(vars(base)[name].fget, proxy.__self__)
            if type(proxy) is not super and type(vars(base)[name]) in _METHODS:
                return types.MethodType(vars(base)[name], proxy.__self__)
            break
    if type(proxy) is not super:
        proxy = native.run(super, proxy.__thisclass__, proxy.__self_class__)
    return native.run(getattr, proxy, name, UNBOUND)


def _of_tensor(trace: Trace, tensor: Tensor, name: str) -> Value:
    is_own = name in structures.own_dict(tensor) or name in ("__class__", "__dict__") or not hasattr(type(tensor), name)
    if (is_own and name not in trace.plan.tensor_attributes) or (name == "ndim" and not trace.plan.ranks_change):
        with trace.paused():
            return _noted(trace, tensor, name, native.run(getattr, tensor, name))
    return _of_graph_value(trace, trace.value_of(lifting.tensor(trace, tensor)), name)


def python_class(trace: Trace, value: GraphValue) -> type | None:
    """The class of an object of the model's that has moved into the graph."""
    cls = trace.values.peek_type(value.node)
    if cls is None or issubclass(cls, (Tensor, nn.Module)) or not structures.is_python_class(cls):
        return None
    return cls if trace.values.is_a(value.node, cls) else None


def _of_graph_value(trace: Trace, value: GraphValue, name: str) -> Value:
    if name == "ndim" and (rank := queries.rank_of(trace, value)) is not None:
        return rank
    if name == "__class__":
        return trace.call(type, value)
    if cls := python_class(trace, value):
        defined = class_attribute(cls, name)
        if type(defined) is types.FunctionType:
            return types.MethodType(defined, value)
        if isinstance(defined, property):
            return trace.call(defined.fget, value)
    found = trace.emit("call_function", getattr, (value.node, name))
    likely = trace.values.peek_type(value.node)
    if callable(getattr(Tensor if likely in (None, NOT_NONE) else likely, name, None)):
        trace.removable.add(found.node)  # a call of it will name the method itself
    return found


def has(trace: Trace, owner: Value, name: str) -> Value:
    """`hasattr(owner, name)`, as a bool or a graph value."""
    owner = trace.resolve(owner, keeps_optional_keys=True)
    if type(owner) is Choice:
        return forks.over_options(trace, owner, lambda option: has(trace, option, name))
    if type(owner) is GraphValue:
        return _graph_value_has(trace, owner, name)
    if isinstance(owner, Tensor) and name in trace.plan.tensor_attributes:
        return lifting.removable_call(trace, hasattr, owner, name)
    if isinstance(owner, Tensor):
        return hasattr(type(owner), name) or name in structures.own_dict(owner)
    if attribute_state.is_state(trace, owner, name):
        is_on_class = objects.defines(type(owner), name) and not _is_data_descriptor(class_attribute(type(owner), name))
        return is_on_class or attribute_state.has(trace, owner, name)
    value = find_quietly(trace, owner, name)
    return value.is_bound if type(value) is MaybeUnbound else value is not UNBOUND


def find_quietly(trace: Trace, owner: Value, name: str) -> Value:
    try:
        return find(trace, owner, name)
    except AttributeError as error:
        if not is_models_own(error):
            raise
        return UNBOUND


def _graph_value_has(trace: Trace, value: GraphValue, name: str) -> Value:
    kind = queries.type_of(trace, value)
    if kind is not None and (hasattr(kind, name) or not kind.__dictoffset__):
        return hasattr(kind, name)
    test = trace.compute(hasattr, value.node, name)
    if kind is Tensor and name not in trace.plan.tensor_attributes:
        is_there = name in structures.own_dict(trace.values.peek_object(value.node))
        trace.make_foldable(test.node, is_there, f"whether a tensor has the attribute {name!r}")
    return test


def get_or(trace: Trace, owner: Value, name: str, default: Value) -> Value:
    """`getattr(owner, name, default)`"""
    owner = trace.resolve(owner, keeps_optional_keys=True)
    if isinstance(owner, structures.DYNAMIC) or attribute_state.is_state(trace, owner, name):
        return forks.branch(trace, has(trace, owner, name), lambda: get(trace, owner, name), lambda: default)
    value = find_quietly(trace, owner, name)
    if type(value) is MaybeUnbound:
        return forks.branch(trace, value.is_bound, lambda: value.value, lambda: default)
    return default if value is UNBOUND else value


def assign(trace: Trace, owner: Value, name: str, value: Value) -> None:
    """`owner.name = value`, or for UNBOUND `del owner.name`."""
    owner = trace.resolve(owner, keeps_optional_keys=True)
    given = () if value is UNBOUND else (value,)
    if type(owner) is Choice:
        forks.over_options(trace, owner, lambda option: assign(trace, option, name, value))
    elif isinstance(owner, structures.DYNAMIC):
        if name == "data":
            discovery.expect_ranks_to_change(trace)
        elif not hasattr(Tensor, name) and name not in trace.plan.tensor_attributes and _may_be_tensor(trace, owner):
            trace.plan.tensor_attributes.add(name)
            trace.is_outdated = True
        lifting.record(
            trace, "call_function", setattr if given else delattr, (owner, name, *given), lift=lifting.escape
        )
    else:
        custom = class_attribute(type(owner), "__setattr__" if given else "__delattr__")
        if type(custom) is types.FunctionType or objects.static_attribute(custom, "__name__") in (
            "__setitem__",
            "__delitem__",
        ):
            trace.call(custom, owner, name, *given)
        else:
            assign_generic(trace, owner, name, value)


def _may_be_tensor(trace: Trace, value: Value) -> bool:
    return type(value) is not GraphValue or trace.values.peek_type(value.node) in (None, NOT_NONE, Tensor)


def assign_generic(trace: Trace, owner: Value, name: str, value: Value) -> None:
    """What `object.__setattr__` does."""
    defined, given = class_attribute(type(owner), name), () if value is UNBOUND else (value,)
    setter = class_attribute(type(defined), "__set__" if given else "__delete__")
    if isinstance(defined, property) and (accessor := defined.fset if given else defined.fdel):
        trace.call(accessor, owner, *given)
    elif type(setter) is types.FunctionType:
        trace.call(setter, defined, owner, *given)
    elif setter is not UNBOUND and not _is_slot(defined):
        if trace.provenance.is_outside(owner) and isinstance(defined, _C_DESCRIPTORS):
            trace.unsupported(f"the built-in attribute {name!r} of a {type(owner).__name__} is assigned")
        native.run(setter, defined, owner, *given)
    elif setter is UNBOUND and not isinstance(owner, threading.local) and not type(owner).__dictoffset__:
        throw_missing(owner, name)
    else:
        store(trace, owner, name, value)


def assign_on_module(trace: Trace, module: nn.Module, name: str, value: Value) -> None:
    """What `nn.Module.__setattr__` does."""
    if _is_data_descriptor(class_attribute(type(module), name)):
        assign_generic(trace, module, name, value)
    elif (table := _table_for(trace, module, value)) is not None and not attribute_state.is_state(trace, module, name):
        if modules.table_holding(module, name) is vars(module):
            store(trace, module, name, UNBOUND, vars(module))
        store(trace, module, name, value, table)
    else:
        store(trace, module, name, value)


def _table_for(trace: Trace, module: nn.Module, value: Value) -> dict[str, Value] | None:
    """Where a module registers the value, if it does. A layer or parameter that the graph makes counts as one."""
    cls: Value = type(value)
    if cls is GraphValue and isinstance(value.node.target, type):
        cls = value.node.target
    if issubclass(cls, nn.Module):
        return modules.children(module)
    return modules.parameters(module) if issubclass(cls, nn.Parameter) else None


def store(trace: Trace, owner: Value, name: str, value: Value, table: dict[str, Value] | None = None) -> None:
    """Put the value in the object's own storage, with no descriptor or `__setattr__` involved."""
    if name == "training" and id(owner) in trace.model.paths:
        discovery.make_state(trace, owner, name)  # even if it has that value now: `train()` may come between two calls
    if attribute_state.is_state(trace, owner, name):
        attribute_state.write(trace, owner, name, value)
        return
    if table is None and isinstance(owner, (types.ModuleType, types.FunctionType, threading.local)):
        table = vars(owner)
    elif (
        table is None
        and not isinstance(owner, (type, nn.Module))
        and not _is_data_descriptor(class_attribute(type(owner), name))
    ):
        table = structures.own_dict(owner)
    slot = Global(vars(owner), name) if type(owner) is types.ModuleType else Attribute(owner, name, table)
    slot.born = slot.born or trace.provenance.born(owner)
    if isinstance(owner, (type, types.ModuleType, threading.local)):
        trace.provenance.add_root(owner)
    if slot.born in (None, -1) and not objects.same(slot.read(), value):
        trace.python.written.setdefault(id(owner), set()).add(name)
    trace.note_change(owner)
    trace.journal.store(slot, value)
