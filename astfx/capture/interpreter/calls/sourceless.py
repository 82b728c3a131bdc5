"""Functions that cannot be rewritten. One that proxies can trace faithfully runs on them; any other stays opaque."""

from __future__ import annotations

import dis
import sys
import types
from collections.abc import Iterable, Iterator

from torch import nn
from torch.fx.node import Argument

from astfx import structures
from astfx.capture.builder import folding, lifting
from astfx.capture.interpreter.calls import construction, opaque
from astfx.capture.interpreter.control import iteration
from astfx.capture.interpreter.expressions import attributes
from astfx.capture.state import native, objects
from astfx.capture.state.provenance import global_names
from astfx.capture.state.trace import Trace
from astfx.rewriting.compiling import all_codes
from astfx.value import Value

_BLIND_STEPS = (
    "IS_OP",
    "POP_JUMP_IF_NONE",
    "POP_JUMP_IF_NOT_NONE",
    "_IF_NONE",
    "_IF_NOT_NONE",
    "MATCH_",
    "BEFORE_WITH",
    "SETUP_",
    "PUSH_EXC",
    "LOAD_SPECIAL",
)
_WRITING_STEPS = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE_ATTR", "YIELD_VALUE")
_BLIND_NAMES = frozenset(
    "isinstance hasattr getattr setattr type callable id str repr print super random time "
    "set_grad_enabled manual_seed __class__ is_tensor".split()
)
_SAFE_PACKAGES = ("torch", "math", "operator", "_operator", "builtins")


class Watched(lifting.Liftable):
    """Stands in for a module, so that what such a function does with it still goes through the tracer."""

    def __init__(self, trace: Trace, value: Value) -> None:
        vars(self).update(_trace=trace, _value=value)

    def holds(self) -> Iterable[Value]:
        return (self._value,)

    def lifted(self, trace: Trace) -> Argument:
        return lifting.escape(trace, self._value)

    def __getattr__(self, name: str) -> Value:
        return _watch(self._trace, attributes.get(self._trace, self._value, name))

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        return _watch(self._trace, self._trace.call(self._value, *_unwatch(args), **_unwatch(kwargs)))

    def __getitem__(self, key: Value) -> Value:
        return _watch(self._trace, self._trace.stager.at(self._value, False)[key])

    def __iter__(self) -> Iterator[Value]:
        return (_watch(self._trace, item) for item in iteration.iterate(self._trace, self._value))

    def __len__(self) -> int:
        return len(self._value)

    def __bool__(self) -> bool:
        return bool(self._value)


def _watch(trace: Trace, value: Value) -> Value:
    if isinstance(value, (nn.Module, types.MethodType, types.FunctionType)):
        return Watched(trace, value)
    if structures.is_mutable(value) and trace.provenance.is_outside(value):
        trace.will_change(value)
        return Watched(trace, value)
    return value


def _unwatch(value: Value) -> Value:
    if type(value) is Watched:
        return value._value
    if type(value) is dict:
        return {key: _unwatch(item) for key, item in value.items()}
    return tuple(map(_unwatch, value)) if type(value) is tuple else value


def _obstacle_in(outermost: types.CodeType) -> str:
    for code in all_codes(outermost):
        for step in dis.get_instructions(code):
            is_own_cell = step.opname == "STORE_DEREF" and step.argval in code.co_cellvars
            is_expression = step.opname == "YIELD_VALUE" and code.co_name == "<genexpr>"
            if any(part in step.opname for part in _BLIND_STEPS) or (
                step.opname in _WRITING_STEPS and not is_own_cell and not is_expression
            ):
                return "uses `is`, `with`, `try`, `match` or `yield`, or assigns outside itself"
        if names := _BLIND_NAMES.intersection(code.co_names):
            return f"uses `{min(names)}`"
        if any(isinstance(text, str) and ("%s" in text or "%r" in text) for text in code.co_consts):
            return "formats with `%`"
    return ""


def evaluate(run: Value, trace: Trace, source: Value, /, *scopes: Value) -> Value:
    """`eval` or `exec`, whose code has no source to rewrite either."""
    caller, code = sys._getframe(1), folding.require(trace, source, f"the text given to {run.__name__}()")
    if isinstance(code, str):
        code = native.run(compile, code.lstrip(" \t") if run is eval else code, "<string>", run.__name__)
    if found := _obstacle_in(code):
        trace.unsupported(f"the text given to {run.__name__}() {found}", fix="write it as plain code")
    return native.run(run, code, *(scopes or (caller.f_globals, caller.f_locals)))


def _obstacle(function: types.FunctionType, seen: set[types.CodeType]) -> str:
    """Something in the function, or in one that it names, that a proxy would answer wrongly or not notice."""
    seen.add(function.__code__)
    if found := _obstacle_in(function.__code__):
        return found
    named = [function.__globals__[name] for name in global_names(function)]
    for value in (*named, *objects.closed_over(function)):
        package = value.__name__.partition(".")[0] if isinstance(value, types.ModuleType) else objects.package_of(value)
        if isinstance(value, types.FunctionType) and package != "torch":
            if value.__code__ not in seen and (found := _obstacle(value, seen)):
                return found
        elif (
            package not in _SAFE_PACKAGES
            and not structures.is_atom(value)
            and not isinstance(value, (tuple, *structures.DYNAMIC))
        ):
            return f"refers to a {type(value).__name__} that is not an argument"
    return ""


def call(trace: Trace, function: types.FunctionType, reason: str, /, *args: Value, **kwargs: Value) -> Value:
    if construction.is_dataclass_initializer(function, args):
        return construction.initialize_dataclass(trace, function, *args, **kwargs)
    if objects.package_of(function).startswith("namedtuple_"):
        return native.run(function, *args, **kwargs)
    is_generated = (
        function.__name__.startswith("__") and args and objects.defines(type(args[0]), "__dataclass_fields__")
    )
    if is_generated and (function.__name__ in ("__setattr__", "__delattr__") or not objects.holds_dynamic(args)):
        return native.run(function, *args, **kwargs)
    obstacle = _obstacle(function, set())
    if obstacle:
        if args and args[0] is trace.model.root and trace.site() is None:
            trace.refuse(
                f"{function.__qualname__} cannot be rewritten ({reason}), and it {obstacle}",
                "define the model in a file",
            )
        return opaque.call(trace, function, args, kwargs, f"{reason}, and it {obstacle}")
    trace.note("proxied", f"{function.__qualname__} was traced with proxies: {reason}")
    for value in (*args, *kwargs.values()):
        if structures.is_container(value):
            trace.will_change(value)
    watched = (
        [_watch(trace, trace.resolve(value)) for value in args],
        {name: _watch(trace, value) for name, value in kwargs.items()},
    )
    return _unwatch(native.run(function, *watched[0], **watched[1]))
