"""Carries out the policy: finds what to call in place of each callee of the model's.

What it gives is called from the model's own frame, so entering a function adds no frame of the tracer's.
"""

from __future__ import annotations

import functools
import logging
import types
from collections.abc import Callable

from astfx.capture.interpreter.calls import (
    c_methods,
    construction,
    module_calls,
    native_calls,
    opaque,
    policy,
    recording,
    resuming,
    settings,
    sourceless,
    stateful,
    varargs,
)
from astfx.capture.interpreter.calls.decisions import Decision
from astfx.capture.interpreter.calls.rules import RULES, third_party
from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.expressions import attributes, items
from astfx.capture.state import native, objects, wrapping
from astfx.capture.state.signals import Retrace
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import Choice, GraphValue, VarArgs
from astfx.rewriting import NotRewritable, is_rewritten, rewritten
from astfx.torch_private import functional, tracing
from astfx.value import Value

_log = logging.getLogger(__name__)
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType)
_RESUMABLE = (Decision.ENTER, Decision.ENTER_IF_NEEDED, Decision.MEMOIZED)


class Calls:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._known: dict[int, tuple[Value, Callable[..., Value]]] = {}
        leaves = [
            objects.static_attribute(each, "__func__", each)
            for each in (*wrapping.wrapped_functions(), *trace.options.leaf_functions)
        ]
        self._marks = policy.Marks(
            {id(each): each for each in leaves}, tracing.autowrapped_ids(trace.tracer), trace.plan.opaque
        )

    def callee(self, function: Value) -> Callable[..., Value]:
        known = self._known.get(id(function))
        if known is not None:
            return known[1]
        function = self._trace.resolve(function, keeps_optional_keys=True)
        decision, reason, operands = policy.decide(function, self._marks)
        found = self._stand_in(decision, *(operands or (function,)))
        if self._trace.recover is not None and decision in _RESUMABLE and (code := _code_of(function)) is not None:
            return functools.partial(_resumable, self._trace, code, functools.partial(self._as_planned, function))
        if found is not function and isinstance(function, _DEFINITIONS) and not policy.is_method(function):
            _log.debug("%s: %s, since %s", function.__qualname__, decision.value, reason)
            self._known[id(function)] = (function, found)
        return found

    def _as_planned(self, function: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        """Make the call in the way that the plan says now, which for a scout may differ from a moment ago."""
        decision, _, operands = policy.decide(function, self._marks)
        found = self._stand_in(decision, *(operands or (function,)))
        if recording.has_varargs(args, kwargs):
            return self._with_varargs(function, found, args, kwargs)
        return native.run(found, *args, **kwargs)

    def _stand_in(self, decision: Decision, subject: Value, *operands: Value) -> Callable[..., Value]:
        match decision:
            case Decision.AS_IS:
                return subject
            case Decision.REDIRECT:
                return self.callee(subject)
            case Decision.UNBIND:
                return types.MethodType(self.callee(subject.__func__), subject.__self__)
            case Decision.ENTER:
                return _entered(self._trace, subject)
            case Decision.BY_RULE:
                return functools.partial(RULES[subject], self._trace)
            case Decision.MODULE if custom := module_calls.custom_call(self._trace, subject):
                return types.MethodType(self.callee(custom), subject)
        return functools.partial(_HANDLERS[decision], self._trace, subject, *operands)

    def starred(self, function: Value) -> Callable[..., Value]:
        """Like `callee`, for a call that may have a VarArgs among its arguments."""
        found = self.callee(function)

        def call(*args: Value, **kwargs: Value) -> Value:
            if recording.has_varargs(args, kwargs):
                return self._with_varargs(function, found, args, kwargs)
            plain = found.__func__ if type(found) is types.MethodType else found
            if type(plain) is types.FunctionType and is_rewritten(plain.__code__):
                return native.run(found, *args, **kwargs)  # arguments that do not fit are the model's own error
            return found(*args, **kwargs)

        if type(function) in (types.FunctionType, types.BuiltinFunctionType) or (
            type(function) is types.MethodType and type(function.__func__) is types.FunctionType
        ):  # Python names the callee in its error for a keyword that is given twice
            call.__qualname__, call.__module__ = function.__qualname__, function.__module__
        return call

    def _with_varargs(self, function: Value, found: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        trace, given = self._trace, args
        for index, item in enumerate(args):
            if type(item) is VarArgs and type(item.items) is Choice:

                def expanded(option: Value, index: int = index) -> Value:
                    return self.starred(function)(
                        *args[:index], *items.star(trace, option), *args[index + 1 :], **kwargs
                    )

                return forks.over_options(trace, item.items, expanded)
        while type(found) is types.MethodType:
            found, args = found.__func__, (found.__self__, *args)
        is_entered = type(found) is types.FunctionType and is_rewritten(found.__code__)
        if varargs.has_optional(kwargs):
            if is_entered and varargs.takes_optional(found, args, kwargs):
                return varargs.call_with_optional(trace, found, args, kwargs)
            if _passes_keywords_on(trace, found, args):
                return found(*args, **kwargs)
            return varargs.fork_on_keyword(trace, function, given, kwargs)
        if is_entered:
            return varargs.call(trace, found, args, kwargs)
        if type(found) is functools.partial and found.func not in _TAKE_VARARGS:
            return varargs.record(trace, function, args, kwargs)
        return found(*args, **kwargs)


def _passes_keywords_on(trace: Trace, found: Value, args: tuple[Value, ...]) -> bool:
    """Whether the stand-in only leads to a further call, which will deal with the optional keywords."""
    if type(found) is not functools.partial:
        return False
    if found.func is module_calls.call:
        return module_calls.is_entered(trace, (*found.args, *args)[1])
    return found.func in (_partial, _resumable)


def _entered(trace: Trace, function: types.FunctionType) -> Callable[..., Value]:
    trace.provenance.add_function(function)
    try:
        found = rewritten(function)
    except NotRewritable as error:
        return functools.partial(sourceless.call, trace, function, str(error))
    trace.provenance.add_rewrite(found.__code__)
    return found


def _code_of(function: Value) -> types.CodeType | None:
    """The code by which the plan knows a function, or the function under a cache."""
    inner = function if type(function) is types.FunctionType else objects.static_attribute(function, "__wrapped__")
    return objects.static_attribute(inner, "__code__")


def _resumable(
    trace: Trace, code: types.CodeType, call: Callable[..., Value], /, *args: Value, **kwargs: Value
) -> Value:
    return resuming.call(trace, code, lambda: call(args, kwargs))


def _enter_if_needed(trace: Trace, function: types.FunctionType, /, *args: Value, **kwargs: Value) -> Value:
    options = [option for item in args for option in (item.options if type(item) is Choice else (item,))]
    if trace.depends_on_graph((options, kwargs)):
        return _entered(trace, function)(*args, **kwargs)
    return native_calls.by_arguments(trace, function, *args, **kwargs)


def _record(trace: Trace, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    if not recording.has_varargs(args, kwargs):
        function, args, kwargs = functional.as_fx_records(function, args, kwargs)
    return recording.function(trace, function, args, kwargs)


def _record_method(trace: Trace, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    return trace.stager.torch_function(function, args, kwargs)


def _record_apply(trace: Trace, cls: Value, name: str, /, *args: Value, **kwargs: Value) -> Value:
    for function in (cls.forward, cls.setup_context):
        opaque.prepare(trace, function, args, kwargs)
    result = recording.method(trace, trace.constant(cls), name, args, kwargs)
    trace.values.declare_unknown(result.node)
    opaque.forget_state(trace)
    return result


def _unseen(trace: Trace, function: Value, why_opaque: str, /, *args: Value, **kwargs: Value) -> Value:
    return opaque.call(trace, function, args, kwargs, why_opaque)


def _partial(trace: Trace, partial: functools.partial[Value], /, *args: Value, **kwargs: Value) -> Value:
    return trace.stager.starred(partial.func)(*partial.args, *args, **{**partial.keywords, **kwargs})


def _call_value(trace: Trace, value: Value, /, *args: Value, **kwargs: Value) -> Value:
    if type(value) is Choice:
        return forks.over_options(trace, value, lambda option: trace.stager.starred(option)(*args, **kwargs))
    if type(value) is not GraphValue:
        native.throw(TypeError("'Tensor' object is not callable"))
    node = value.node
    if node.target is getattr and node in trace.removable:
        return recording.method(trace, trace.value_of(node.args[0]), str(node.args[1]), args, kwargs)
    if cls := attributes.python_class(trace, value):
        return trace.stager.starred(cls.__call__)(value, *args, **kwargs)
    is_expected = (
        trace.values.peek_type(node) is not None or node.op in ("placeholder", "call_method") or node.target is getattr
    )
    if (
        not is_expected
        and trace.options.has_example
        and trace.values.inference.has_failed
        and not trace.plan.observes_facts
    ):
        trace.plan.observes_facts = True  # the choice may only hang on a type that stand-ins could not give
        trace.signal(Retrace("a callee is only known once the example has run"))
    return opaque.call(trace, value, args, kwargs, "" if is_expected else "it is chosen when the graph runs")


# A handler takes the trace, the ruling's operands, and the call's arguments. Those of this table also take a VarArgs.
_WITH_VARARGS: dict[Decision, Callable[..., Value]] = {
    Decision.ENTER_IF_NEEDED: _enter_if_needed,
    Decision.CONSTRUCT: construction.construct,
    Decision.MODULE: module_calls.call,
    Decision.RECORD: _record,
    Decision.RECORD_METHOD: _record_method,
    Decision.CHANGE_SETTING: settings.change,
    Decision.UNSEEN: _unseen,
    Decision.CALL_VALUE: _call_value,
    Decision.BY_ARGUMENTS: native_calls.by_arguments,
    Decision.REPORT: native_calls.report,
    Decision.PARTIAL: _partial,
}
_HANDLERS: dict[Decision, Callable[..., Value]] = {
    **_WITH_VARARGS,
    Decision.ALLOCATE: construction.allocate,
    Decision.RECORD_APPLY: _record_apply,
    Decision.RECORD_DRAW: stateful.draw,
    Decision.READ_SETTING: settings.read,
    Decision.COLLECTIVE: stateful.collective,
    Decision.RECORD_ON_OBJECT: stateful.method_of_object,
    Decision.UNSUPPORTED: lambda trace, reason, /, *args, **kwargs: trace.unsupported(reason),
    Decision.RECORD_OUTPUT: stateful.output,
    Decision.AT_TRACE_TIME: native_calls.at_trace_time,
    Decision.HOLD: native_calls.structural,
    Decision.MEMOIZED: native_calls.memoized,
    Decision.GETTER: native_calls.getter,
    Decision.CONTEXT_VARIABLE: stateful.context_variable,
    Decision.C_METHOD: c_methods.call,
}
_TAKE_VARARGS = (*_WITH_VARARGS.values(), RULES[print], third_party.SilentBar, _resumable)
