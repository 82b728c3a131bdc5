"""Decides what happens to a call, and why. The ruling depends on the callee alone, and making it changes nothing.

Each kind of callee has a table, whose first row that applies wins. Where a function comes from is left to `libraries`.

For `self.scale(x)`, where `scale` is a method of the model, `decide` says UNBIND. `dispatch` then asks about the plain
function. It has no rule and is not wrapped, so `_if_function` hands it to `libraries`, which says ENTER.
"""

from __future__ import annotations

import contextvars
import functools
import logging
import multiprocessing.queues
import operator
import queue
import types
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import torch
from torch import nn

from astfx import structures
from astfx.capture.interpreter.calls import c_methods, libraries, stateful
from astfx.capture.interpreter.calls.decisions import Decision, Ruling
from astfx.capture.interpreter.calls.rules import RULES, script_rules, third_party
from astfx.capture.state import objects, wrapping
from astfx.capture.state.objects import is_instance
from astfx.rewriting import is_rewritten
from astfx.runtime.stored import stored_function
from astfx.torch_private import tracing
from astfx.value import Value

_D = Decision
_MEMOIZED = type(functools.cache(len))
_OPERATORS = (*tracing.OPERATOR_CLASSES, tracing.HigherOrderOperator, torch.library.CustomOpDef)
_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
_ORDINARY_METACLASSES = ("enum", "typing", "torch")  # the packages whose metaclasses are not entered


class Marks(NamedTuple):
    """What has been said about particular functions. The integers are their ids."""

    wrapped: Container[int] = ()
    autowrapped: Container[int] = ()
    opaque: Mapping[types.CodeType, str] = {}
    """The functions that an earlier attempt could not trace, each with the reason."""


def decide(callee: Value, marks: Marks) -> Ruling:
    if is_instance(callee, nn.Module):
        return Ruling(_D.MODULE, "it is a module")
    if is_instance(callee, structures.DYNAMIC):
        return Ruling(_D.CALL_VALUE, "it is a value of the graph")
    if is_method(callee):
        return _of_method(callee, callee.__self__, objects.static_attribute(callee, "__name__", ""))
    for judge in _JUDGES:
        if ruling := judge(callee, marks):
            return ruling
    return _of_object(callee)


def is_method(callee: Value) -> bool:
    """Whether it is bound to an object. torch's own functions in C are not, whatever their `__self__` says."""
    if is_instance(callee, (types.BuiltinMethodType, types.MethodWrapperType)):
        is_torchs = str(getattr(callee, "__module__", None)).startswith("torch")
        return objects.receiver_of(callee) is not None and not is_torchs
    return type(callee) is types.MethodType


def _is_apply(owner: Value, name: str) -> bool:
    return name == "apply" and is_instance(owner, type) and issubclass(owner, torch.autograd.Function)


# Methods that get the same treatment whether they are written in Python or in C, with their owner and their name.
_SPECIAL_METHODS: tuple[tuple[Callable[[Value, str], bool], Decision, str], ...] = (
    (lambda owner, _: is_instance(owner, stateful.GENERATORS), _D.RECORD_DRAW, "it belongs to a random generator"),
    (stateful.is_output, _D.RECORD_OUTPUT, "it writes to a stream"),
    (lambda owner, _: is_instance(owner, _QUEUES), _D.RECORD_ON_OBJECT, "it belongs to a queue, which may block"),
    (_is_apply, _D.RECORD_APPLY, "it belongs to an autograd.Function"),
    (lambda owner, _: type(owner) is contextvars.ContextVar, _D.CONTEXT_VARIABLE, "it belongs to a context variable"),
)


def _of_method(method: Value, owner: Value, name: str) -> Ruling:
    for applies, decision, reason in () if is_instance(owner, nn.Module) else _SPECIAL_METHODS:
        if applies(owner, name):
            return Ruling(decision, reason, (owner, name))
    if type(method) is types.MethodType:
        if is_instance(owner, (logging.Logger, logging.LoggerAdapter)):
            return Ruling(_D.REPORT, "it belongs to a logger")
        return Ruling(_D.UNBIND, "it is a method written in Python")
    if name == "__new__":
        return Ruling(_D.ALLOCATE, "it is a constructor written in C")
    if unbound := c_methods.unbound(method, owner):
        return Ruling(_D.C_METHOD, "it is a method written in C", (unbound, owner))
    return Ruling(_D.BY_ARGUMENTS, "it is a function written in C")


def _if_rewritten(callee: Value, marks: Marks) -> Ruling | None:
    is_ready = type(callee) is types.FunctionType and is_rewritten(callee.__code__)
    if is_ready and not callee.__dict__ and not wrapping.is_wrapped_since(callee):
        return Ruling(_D.AS_IS, "it was defined by rewritten code")
    return None


def _if_patched(callee: Value, marks: Marks) -> Ruling | None:
    original = tracing.without_fx_patch(callee)
    return None if original is callee else Ruling(_D.REDIRECT, "a running torch.fx trace has patched it", (original,))


def _if_ruled(callee: Value, marks: Marks) -> Ruling | None:
    cls = type(callee)
    is_hashed_by_user = objects.python_method(callee, "__hash__", "__eq__") and objects.package_of(cls) != "torch"
    has_rule = not is_hashed_by_user and objects.class_attribute(cls, "__hash__") is not None and callee in RULES
    return Ruling(_D.BY_RULE, "the tracer knows what it does") if has_rule else None


def _if_wrapped(callee: Value, marks: Marks) -> Ruling | None:
    is_wrapped = id(callee) in marks.wrapped or (
        type(callee) is types.FunctionType and (id(callee) in marks.autowrapped or wrapping.is_wrapped_since(callee))
    )
    if is_wrapped and objects.package_of(callee) not in ("math", "builtins"):  # torch.fx wraps these by default
        return Ruling(_D.UNSEEN, "it is wrapped", (callee, ""))
    return None


def _if_decorated(callee: Value, marks: Marks) -> Ruling | None:
    behind = tracing.python_behind(callee) or _behind_own_decorator(callee)
    if behind is None or behind is callee:
        return None
    return Ruling(_D.REDIRECT, "it compiles or traces a Python function", (behind,))


def _behind_own_decorator(callee: Value) -> Value:
    """Other decorators copy the attribute that leads from one of astfx's wrappers to the function."""
    if type(callee) is types.FunctionType and objects.package_of(callee) != "astfx":
        return stored_function(callee)
    return structures.own_dict(callee).get("__astfx_traceable__")


def _if_function(callee: Value, marks: Marks) -> Ruling | None:
    if is_instance(callee, types.BuiltinFunctionType):
        return libraries.of_builtin(callee)
    if type(callee) is not types.FunctionType:
        return None
    if name := third_party.name_with_rule(callee):
        return Ruling(_D.BY_RULE, "it has a rule", (name,))
    why = marks.opaque.get(callee.__code__) if marks.opaque else None
    return libraries.of_function(callee) if why is None else Ruling(_D.UNSEEN, why, (callee, why))


def _if_class(callee: Value, marks: Marks) -> Ruling | None:
    if not is_instance(callee, type):
        return None
    if base := third_party.base_with_rule(callee):
        return Ruling(_D.BY_RULE, "its base class has a rule", (base,))
    call = type(callee).__call__
    if type(call) is types.FunctionType and objects.package_of(call) not in _ORDINARY_METACLASSES:
        return Ruling(_D.REDIRECT, "its metaclass defines the call", (types.MethodType(call, callee),))
    return libraries.of_class(callee)


_CALLABLE_OBJECTS: tuple[tuple[type | tuple[type, ...], Decision, str], ...] = (
    (structures.Internal, _D.AS_IS, "it is the tracer's own"),
    (c_methods.UNBOUND_TYPES, _D.C_METHOD, "it is a method written in C"),
    (functools.partial, _D.PARTIAL, "it is a partial"),
    (_MEMOIZED, _D.MEMOIZED, "it is under lru_cache"),
    ((operator.itemgetter, operator.attrgetter), _D.GETTER, "it is a getter"),
    (_OPERATORS, _D.RECORD, "it is an operator of torch's"),
)


def _of_object(callee: Value) -> Ruling:
    for classes, decision, reason in _CALLABLE_OBJECTS:
        if is_instance(callee, classes):
            return Ruling(decision, reason)
    if is_instance(callee, staticmethod):
        return Ruling(_D.REDIRECT, "it is a static method", (callee.__func__,))
    if type(callee) is torch.ScriptMethod:
        return Ruling(_D.REDIRECT, "it is TorchScript", (types.MethodType(script_rules.call_method, callee),))
    if call := objects.python_method(callee, "__call__"):
        return Ruling(_D.REDIRECT, "its class defines the call", (types.MethodType(call, callee),))
    if not callable(callee):
        return Ruling(_D.AS_IS, "it is not callable, and Python will say so")
    return Ruling(_D.BY_ARGUMENTS, "it is an object written in C")


_JUDGES: tuple[Callable[[Value, Marks], Ruling | None], ...] = (
    _if_rewritten,
    _if_patched,
    _if_ruled,
    _if_wrapped,
    _if_decorated,
    _if_function,
    _if_class,
)
