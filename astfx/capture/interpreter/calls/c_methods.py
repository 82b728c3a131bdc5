"""Methods that are written in C, and so would read or change their object unseen."""

from __future__ import annotations

import collections
import itertools
import types
from collections.abc import Callable

import torch

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.interpreter.calls import construction, native_calls
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.expressions import attributes, containers, prelude
from astfx.capture.state import native, objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, Choice, GraphValue
from astfx.ir import ops
from astfx.value import Value

UNBOUND_TYPES = (types.MethodDescriptorType, types.WrapperDescriptorType)
_CONTAINERS = (list, dict, set, frozenset, tuple, collections.deque)
_CLASS_METHODS = {"fromkeys": dict, "from_iterable": itertools.chain}
_ONLY_HOLD = (BaseException, types.GeneratorType, types.SimpleNamespace)  # they never look into what they are given


def unbound(method: Value, owner: Value) -> Value:
    """What the owner's class defines for this bound method. None for a class method, or one that no class lists."""
    name = method.__name__
    if isinstance(owner, type) and name in _CLASS_METHODS:
        return vars(_CLASS_METHODS[name]).get(name)
    if isinstance(owner, type) and name not in ("__setattr__", "__getattribute__", "__call__"):
        return None
    bases = [method.__objclass__] if hasattr(method, "__objclass__") else type(owner).__mro__
    return next((vars(base)[name] for base in bases if isinstance(vars(base).get(name), UNBOUND_TYPES)), None)


def call(trace: Trace, method: Value, owner: Value, /, *args: Value, **kwargs: Value) -> Value:
    """`method(owner, *args, **kwargs)`"""
    owner, name = trace.resolve(owner, keeps_optional_keys=True), method.__name__
    if type(owner) is Choice:
        return forks.over_options(trace, owner, lambda option: call(trace, method, option, *args, **kwargs))
    if type(owner) is GraphValue and (cls := attributes.python_class(trace, owner)):
        if objects.class_attribute(cls, name) is not method:  # a call by name would run the subclass's method instead
            return lifting.record(trace, "call_function", ops.call, (method, owner, *args), kwargs, lifting.escape)
    if isinstance(owner, structures.DYNAMIC):
        return trace.stager.torch_function(method, (owner, *args), kwargs)
    if name in _BY_NAME and _BY_NAME[name][0](trace, owner):
        return _BY_NAME[name][1](trace, owner, *args, **kwargs)
    if issubclass(method.__objclass__, _CONTAINERS):
        return containers.call_method(trace, owner, name, method, args, kwargs)
    if isinstance(owner, _ONLY_HOLD) or method.__objclass__ is object:
        return native.run(method, owner, *args, **kwargs)
    if isinstance(owner, torch.Generator):
        return lifting.record(trace, "call_method", name, (owner, *args), kwargs)
    return native_calls.by_arguments(trace, method.__get__(owner, type(owner)), *args, **kwargs)


def _get_attribute(trace: Trace, owner: Value, name: str) -> Value:
    found = attributes.generic(trace, owner, name)
    if found is UNBOUND:
        attributes.throw_missing(owner, name)
    return found


def _delete_attribute(trace: Trace, owner: Value, name: str) -> None:
    attributes.assign_generic(trace, owner, name, UNBOUND)


def _from_keys(trace: Trace, cls: type, keys: Value, value: Value = None) -> Value:
    made = trace.call(cls)
    for key in trace.stager.native_iter(keys):
        trace.stager.at(made, False)[key] = value
    return made


def _advance(name: str) -> Callable[..., Value]:
    return lambda trace, iterator, *args: lifting.record(trace, "call_method", name, (trace.constant(iterator), *args))


def _always(trace: Trace, owner: object) -> bool:
    return True


def _is_class(trace: Trace, owner: object) -> bool:
    return isinstance(owner, type)


def _is_instance(trace: Trace, owner: object) -> bool:
    return not isinstance(owner, (type, types.ModuleType))


def _outlives_call(trace: Trace, owner: object) -> bool:
    return trace.provenance.is_outside(owner)


# For which owners a method of this name has a stand-in, and the stand-in.
_BY_NAME: dict[str, tuple[Callable[[Trace, object], bool], Callable[..., Value]]] = {
    "__setattr__": (_always, attributes.assign_generic),
    "__delattr__": (_always, _delete_attribute),
    "__getattribute__": (_is_instance, _get_attribute),
    "__call__": (_is_class, construction.construct),
    "fromkeys": (_is_class, _from_keys),
    "from_iterable": (_is_class, lambda trace, cls, iterables: trace.call(prelude.chained, iterables)),
    "__next__": (_outlives_call, _advance("__next__")),
    "send": (_outlives_call, _advance("send")),
}
