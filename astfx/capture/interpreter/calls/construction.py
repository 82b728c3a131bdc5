"""Calling a class."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import types

from torch import Tensor, nn

from astfx import structures
from astfx.capture.interpreter.calls import module_calls, recording
from astfx.capture.interpreter.control import loops
from astfx.capture.interpreter.expressions import attributes, containers
from astfx.capture.state import native, objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import GraphValue
from astfx.value import Value


def has_python_constructor(cls: type) -> bool:
    return any(type(method) is types.FunctionType for method in (cls.__new__, cls.__init__)) or (  # type: ignore[misc]
        structures.is_python_class(cls) and not issubclass(cls, enum.Enum)
    )


def construct(trace: Trace, cls: type, /, *args: Value, **kwargs: Value) -> Value:
    """What `type.__call__` does, for a class written in Python."""
    if issubclass(cls, Tensor):
        return recording.function(trace, cls, args, kwargs)
    if (
        issubclass(cls, nn.Module)
        and cls.__module__.startswith("torch.nn.")
        and not issubclass(cls, (nn.Sequential, nn.ModuleList, nn.ModuleDict))
    ):
        return module_calls.build_layer(trace, cls, args, kwargs)
    initializer = cls.__init__
    if type(cls.__new__) is types.FunctionType:
        made = trace.stager.starred(cls.__new__)(cls, *args, **kwargs)
    elif type(initializer) is not types.FunctionType and issubclass(cls, (list, dict, set)):
        return containers.construct(trace, cls, args, kwargs)
    else:
        made = allocate(trace, cls.__new__, cls, *args, **kwargs)
    if isinstance(trace.resolve(made), cls) and initializer is not object.__init__:
        trace.stager.starred(initializer)(made, *args, **kwargs)
    return made


def allocate(trace: Trace, new: Value, cls: type, /, *args: Value, **kwargs: Value) -> Value:
    """A `__new__` that is written in C."""
    if issubclass(cls, (tuple, frozenset)) and args:
        args = (loops.collect(trace, args[0]),)
        if isinstance(args[0], GraphValue):
            trace.unsupported(f"a {cls.__name__} is made from a sequence of unknown length", args[0])
    elif issubclass(cls, (int, float, str)) and objects.holds_dynamic(args):
        trace.unsupported(f"a {cls.__name__} is made from a graph value", args[0])
    return trace.provenance.new(
        native.run(new, cls) if new is object.__new__ else native.run(new, cls, *args, **kwargs)
    )


def is_dataclass_initializer(function: types.FunctionType, args: tuple[Value, ...]) -> bool:
    return function.__name__ == "__init__" and bool(args) and objects.defines(type(args[0]), "__dataclass_fields__")


def initialize_dataclass(
    trace: Trace, function: types.FunctionType, instance: Value, /, *args: Value, **kwargs: Value
) -> None:
    """The generated `__init__`, which has no source to rewrite."""
    bases = (base for base in type(instance).__mro__ if "__init__" in vars(base))
    cls = next((base for base in bases if inspect.unwrap(vars(base)["__init__"]) is function), type(instance))
    signature = inspect.signature(function)
    given = native.run(signature.bind, instance, *args, **kwargs).arguments
    fields = {field.name: field for field in dataclasses.fields(cls)}
    is_frozen = cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
    for name, field in fields.items():
        if name in given:
            value = given[name]
        elif field.default_factory is not dataclasses.MISSING:
            value = trace.call(field.default_factory)
        elif field.default is not dataclasses.MISSING and (field.init or objects.defines(cls, "__slots__")):
            value = field.default
        else:
            continue
        (attributes.assign_generic if is_frozen else attributes.assign)(trace, instance, name, value)
    if objects.defines(cls, "__post_init__"):
        extras = [
            given.get(name, each.default) for name, each in list(signature.parameters.items())[1:] if name not in fields
        ]
        trace.stager.method(instance, "__post_init__")(*extras)
