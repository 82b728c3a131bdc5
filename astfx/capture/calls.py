"""Finds what to call in place of each callee of the model's."""

from __future__ import annotations

import collections
import contextvars
import functools
import logging
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from astfx.capture import (
    attributes,
    construction,
    containers,
    forks,
    items,
    lifting,
    module_calls,
    native,
    objects,
    policy,
    recording,
    sourceless,
    spreads,
    stateful,
    unentered,
    wrapping,
)
from astfx.capture.policy import Decision
from astfx.capture.rules import RULES
from astfx.capture.trace import Trace
from astfx.capture.values import UNBOUND, Choice, GraphValue, Spread
from astfx.ir import replay
from astfx.rewriting import NotRewritable, is_rewritten, rewritten
from astfx.runtime.stored import stored_function
from astfx.torch_private import modules, tracing

_UNBOUND_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_CONTAINERS = (list, dict, set, frozenset, tuple, collections.deque)
_MEMOIZED = type(functools.cache(len))
_ACTIONS: dict[Decision, Callable[..., Any]] = {
    Decision.BY_ARGUMENTS: unentered.by_arguments,
    Decision.AT_TRACE_TIME: unentered.at_trace_time,
    Decision.REPORT: unentered.report,
    Decision.CONSTRUCT: construction.construct,
    Decision.HOLD: unentered.structural,
}
_TAKE_SPREADS = (module_calls.call, unentered.by_arguments, construction.construct, unentered.report, RULES[print])
_ORDINARY_METACLASSES = ("enum", "typing", "torch")  # the packages whose metaclasses are not entered
_partial = functools.partial


class Calls:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._known: dict[int, tuple[Any, Callable[..., Any]]] = {}
        self.entered: list[types.FunctionType] = []
        leaves = (*wrapping.wrapped_functions(), *trace.options.leaf_functions)
        self._wrapped = {id(getattr(each, "__func__", each)): each for each in leaves}
        self._automatic = tracing.autowrapped_ids(trace.tracer)

    def callee(self, function: Any) -> Callable[..., Any]:
        known = self._known.get(id(function))
        if known is not None:
            return known[1]
        trace, cls = self._trace, type(function)
        if cls is types.MethodType:
            return self._bound(function)
        if (
            cls is types.FunctionType
            and is_rewritten(function.__code__)
            and not function.__dict__
            and not wrapping.is_wrapped_since(function)
        ):
            return function
        function = trace.resolve(function)
        if isinstance(function, nn.Module):
            return self._module(function)
        if isinstance(function, objects.DYNAMIC):
            return self._value(function)
        if isinstance(function, (types.BuiltinMethodType, types.MethodWrapperType)):
            owner = objects.receiver_of(function)
            if owner is not None and not str(getattr(function, "__module__", None)).startswith("torch"):
                return self._bound_in_c(function, owner)
        found = self._unbound(function)
        if isinstance(function, (type, types.FunctionType, types.BuiltinFunctionType)):
            self._known[id(function)] = (function, found)
        return found

    def _bound(self, method: types.MethodType) -> Callable[..., Any]:
        trace, owner = self._trace, method.__self__
        if not isinstance(owner, nn.Module):
            if special := self._special_method(owner, method.__name__):
                return special
            if isinstance(owner, (logging.Logger, logging.LoggerAdapter)):
                return _partial(unentered.report, trace, method)
        return types.MethodType(self.callee(method.__func__), owner)

    def _special_method(self, owner: Any, name: str) -> Callable[..., Any] | None:
        """What stands in for a method that becomes a node, whether it is written in Python or in C."""
        if isinstance(owner, stateful.GENERATORS):
            return _partial(stateful.draw, self._trace, owner, name)
        if stateful.is_output(owner, name):
            return _partial(stateful.output, self._trace, owner, name)
        if name == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            return _partial(self._apply, owner)
        return None

    def _apply(self, function: type, /, *args: Any, **kwargs: Any) -> Any:
        trace = self._trace
        result = recording.method(trace, trace.constant(function), "apply", args, kwargs)
        trace.facts.forget(result.node)
        return result

    def _bound_in_c(self, method: Any, owner: Any) -> Callable[..., Any]:
        trace, name = self._trace, method.__name__
        if name == "__new__":
            return _partial(construction.allocate, trace, method)
        if special := self._special_method(owner, name):
            return special
        if isinstance(owner, contextvars.ContextVar):
            return _partial(stateful.context_variable, trace, owner, name)
        if isinstance(owner, type) and name == "fromkeys":
            return _partial(self._from_keys, owner)
        if isinstance(owner, type) and name not in ("__setattr__", "__getattribute__", "__call__"):
            return _partial(unentered.by_arguments, trace, method)
        defining = getattr(method, "__objclass__", None) or next(
            (base for base in type(owner).__mro__ if isinstance(vars(base).get(name), _UNBOUND_C_METHODS)), None
        )
        if defining is None:
            return _partial(unentered.by_arguments, trace, method)
        return _partial(self._method_in_c, vars(defining)[name], owner)

    def _from_keys(self, cls: type, keys: Any, value: Any = None) -> Any:
        return self._trace.call(cls, [(key, value) for key in self._trace.stager.native_iter(keys)])

    def _method_in_c(self, method: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        trace, name = self._trace, method.__name__
        owner = trace.resolve(owner)
        if type(owner) is Choice:
            return forks.over_options(trace, owner, lambda option: self._method_in_c(method, option, *args, **kwargs))
        if isinstance(owner, objects.DYNAMIC):
            return self._trace.stager.torch_function(method, (owner, *args), kwargs)
        if name in ("__setattr__", "__delattr__"):
            return attributes.assign_generic(trace, owner, args[0], (*args, UNBOUND)[1])
        if name == "__getattribute__" and not isinstance(owner, (type, types.ModuleType)):
            found = attributes.generic(trace, owner, *args)
            if found is UNBOUND:
                attributes.throw_missing(owner, args[0])
            return found
        if name == "__call__" and isinstance(owner, type):
            return construction.construct(trace, owner, *args, **kwargs)
        if name in ("__next__", "send") and trace.ages.is_outside(owner):  # it outlives the call
            return lifting.record(trace, "call_method", name, (trace.constant(owner), *args))
        if issubclass(method.__objclass__, _CONTAINERS):
            return containers.call_method(trace, owner, name, method, args, kwargs)
        if (
            isinstance(owner, (BaseException, types.GeneratorType, types.SimpleNamespace))
            or method.__objclass__ is object
        ):
            return native.run(method, owner, *args, **kwargs)
        if isinstance(owner, torch.Generator):
            return lifting.record(trace, "call_method", name, (owner, *args), kwargs)
        return unentered.by_arguments(trace, method.__get__(owner, type(owner)), *args, **kwargs)

    def _module(self, module: nn.Module) -> Callable[..., Any]:
        trace = self._trace
        custom = type(module).__call__
        if custom not in modules.CALL_IMPLEMENTATIONS and objects.package_of(custom) != "torch":
            path = trace.model.paths.get(id(module))
            if not path or not module_calls.is_leaf(trace, module, path):
                return types.MethodType(self.callee(custom), module)
        return _partial(module_calls.call, trace, module)

    def _value(self, value: Any) -> Callable[..., Any]:
        trace = self._trace
        if type(value) is Choice:
            return lambda *args, **kwargs: forks.over_options(
                trace, value, lambda option: self.starred(option)(*args, **kwargs)
            )
        if type(value) is not GraphValue:
            native.throw(TypeError("'Tensor' object is not callable"))
        node = value.node
        if node.target is getattr and node in trace.spare:
            return lambda *args, **kwargs: recording.method(
                trace, trace.value_of(node.args[0]), str(node.args[1]), args, kwargs
            )
        if cls := attributes.python_class(trace, value):
            return types.MethodType(self.callee(cls.__call__), value)
        is_expected = (
            trace.kinds.of(node) is not None
            or node.op == "placeholder"
            or node.target is getattr
            or node.op == "call_method"
        )
        return lambda *args, **kwargs: recording.unseen(
            trace, value, args, kwargs, "" if is_expected else "it is chosen when the graph runs"
        )

    def _unbound(self, function: Any) -> Callable[..., Any]:
        trace = self._trace
        function = tracing.without_fx_patch(function)
        if type(function).__hash__ is not None and function in RULES:
            return _partial(RULES[function], trace)
        if function is eval or function is exec:
            return _partial(sourceless.evaluate, trace, function)
        if function is replay.wanted:
            return lambda *_: False
        is_python = type(function) is types.FunctionType
        if id(function) in self._wrapped or (
            is_python and (id(function) in self._automatic or wrapping.is_wrapped_since(function))
        ):
            if objects.package_of(function) not in ("math", "builtins"):
                return lambda *args, **kwargs: recording.unseen(trace, function, args, kwargs)
        behind = tracing.python_behind(function) or _behind_decorator(function)
        if behind is not None and behind is not function:
            return self.callee(behind)
        if is_python and function.__code__ in trace.plan.opaque:
            return lambda *args, **kwargs: recording.unseen(
                trace, function, args, kwargs, trace.plan.opaque[function.__code__]
            )
        if is_python or isinstance(function, (type, types.BuiltinFunctionType)):
            if metaclass_call := _custom_metaclass_call(function):
                return types.MethodType(self.callee(metaclass_call), function)
            return self._decided(function, policy.decide(function))
        return self._callable_object(function)

    def _callable_object(self, function: Any) -> Callable[..., Any]:
        trace = self._trace
        if isinstance(function, objects.Internal):
            return function  # type: ignore[return-value]
        if isinstance(function, _UNBOUND_C_METHODS):
            return _partial(self._method_in_c, function)
        if isinstance(function, functools.partial):
            return lambda *args, **kwargs: self.starred(function.func)(
                *function.args, *args, **{**function.keywords, **kwargs}
            )
        if isinstance(function, _MEMOIZED):
            return _partial(unentered.memoized, trace, function)
        if isinstance(function, (operator.itemgetter, operator.attrgetter)):
            return _partial(unentered.getter, trace, function)
        if isinstance(function, staticmethod):
            return self.callee(function.__func__)
        decision, method = policy.decide(function), objects.class_attribute(type(function), "__call__")
        if method is UNBOUND:
            native.throw(TypeError(f"{type(function).__name__!r} object is not callable"))
        if decision is not Decision.RECORD and type(method) is types.FunctionType:
            return types.MethodType(self.callee(method), function)
        return self._decided(function, decision)

    def _decided(self, function: Any, decision: Decision) -> Callable[..., Any]:
        trace = self._trace
        if decision is Decision.ENTER:
            return self._entered(function)
        if decision is Decision.RECORD:
            if getattr(function, "__module__", None) == "torch._tensor" and not isinstance(function, type):
                return lambda *args, **kwargs: trace.stager.torch_function(function, args, kwargs)
            return lambda *args, **kwargs: recording.function(trace, function, args, kwargs)
        if decision is Decision.ENTER_IF_NEEDED:
            return lambda *args, **kwargs: (
                self._entered(function)
                if objects.holds_dynamic((args, kwargs))
                else _partial(unentered.by_arguments, trace, function)
            )(*args, **kwargs)
        return function if decision is Decision.AS_IS else _partial(_ACTIONS[decision], trace, function)

    def _entered(self, function: types.FunctionType) -> Callable[..., Any]:
        self._trace.ages.add_function(function)
        self.entered.append(function)
        try:
            return rewritten(function)
        except NotRewritable as error:
            return _partial(sourceless.call, self._trace, function, str(error))

    def starred(self, function: Any) -> Callable[..., Any]:
        """Like `callee`, for a call that may have a Spread among its arguments."""
        found = self.callee(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            if recording.has_spread(args, kwargs):
                return self._with_spread(function, found, args, kwargs)
            return found(*args, **kwargs)

        return call

    def _with_spread(self, function: Any, found: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace = self._trace
        for index, item in enumerate(args):
            if type(item) is Spread and type(item.items) is Choice:

                def expanded(option: Any, index: int = index) -> Any:
                    return self.starred(function)(
                        *args[:index], *items.star(trace, option), *args[index + 1 :], **kwargs
                    )

                return forks.over_options(trace, item.items, expanded)
        while type(found) is types.MethodType and type(function) is not Choice:
            found, args = found.__func__, (found.__self__, *args)
        if type(found) is types.FunctionType and is_rewritten(found.__code__):
            return spreads.call(trace, found, args, kwargs)
        action = getattr(found, "func", None)
        if action is not None and action not in _TAKE_SPREADS:
            is_native = isinstance(function, (type, types.BuiltinFunctionType))
            if is_native and objects.package_of(function) in ("builtins", "torch"):
                result = recording.function(trace, function, args, kwargs)
                if function in (zip, map):
                    trace.kinds.set(result.node, function)
                return result
            trace.limit("a call takes an unknown number of arguments", spreads.first(args, kwargs))
        return found(*args, **kwargs)


def _custom_metaclass_call(callee: Any) -> Any:
    method = type(callee).__call__ if isinstance(callee, type) else None
    is_custom = type(method) is types.FunctionType and objects.package_of(method) not in _ORDINARY_METACLASSES
    return method if is_custom else None


def _behind_decorator(function: Any) -> Any:
    """The function under one of astfx's own wrappers. Other decorators copy the attribute that leads to it."""
    if type(function) is not types.FunctionType:
        return objects.own_dict(function).get("__astfx_traceable__")
    return (
        vars(function).get("__astfx_traceable__")
        if objects.package_of(function) == "astfx"
        else stored_function(function)
    )
