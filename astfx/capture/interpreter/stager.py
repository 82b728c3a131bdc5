"""The `Stager` of `astfx.runtime.protocol`: where rewritten code meets the tracer.

The rewriter turns `x.relu() + 1` into calls of the runtime, which arrive here as `method(x, "relu")` and
`binary("add", ..., 1)`. The protocol has each method's contract, and this class only hands the work on.

Code that was not rewritten arrives in two other ways. A `GraphValue`'s special methods call the same methods, and an
operation on real tensors, such as `self.weight.t()` inside a library, comes through `__torch_function__`.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NoReturn

from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from astfx import structures
from astfx.capture.builder import folding, lifting
from astfx.capture.builder.side_effects import attribute_state, write_through
from astfx.capture.interpreter.calls import module_calls, recording, varargs
from astfx.capture.interpreter.calls.dispatch import Calls
from astfx.capture.interpreter.control import forks, iteration, loops
from astfx.capture.interpreter.control.frames import Frame
from astfx.capture.interpreter.expressions import (
    attributes,
    comprehensions,
    containers,
    fstrings,
    items,
    logic,
    operators,
)
from astfx.capture.interpreter.expressions.targets import Assigned, Subscripted
from astfx.capture.state import native, variable_names
from astfx.capture.state.call_stack import PACKAGE
from astfx.capture.state.journal import Global, Variable
from astfx.capture.state.signals import RunTimeError
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import Choice, GraphValue, MaybeUnbound
from astfx.ir.nodes import PARAMETER, VARIABLE
from astfx.runtime import plain
from astfx.runtime.protocol import Shape, Thunk
from astfx.value import Value

_CONVERSIONS: dict[str, type | Callable[[Value], int]] = {
    "__bool__": bool,
    "__len__": len,
    "__int__": int,
    "__index__": int,
    "__float__": float,
}
_OPERATOR_METHODS = {f"__{name.rstrip('_')}__": name for name in plain.BINARY}


class Stager(TorchFunctionMode):
    """As a TorchFunctionMode, it also catches the operations on real tensors in code that was not rewritten."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace, trace.stager = trace, self
        calls = Calls(trace)
        self.callee, self.starred = calls.callee, calls.starred
        self.assigned = functools.partial(variable_names.note, VARIABLE)
        self.received = functools.partial(variable_names.note, PARAMETER)

    def __torch_function__(self, function: Value, types: object, args: Value = (), kwargs: Value = None) -> Value:
        caller = sys._getframe(1).f_code.co_filename
        if caller.startswith(PACKAGE) and caller != native.__file__:  # the tracer is looking at a tensor of its own
            return function(*args, **kwargs or {})
        return self.torch_function(function, args, kwargs or {})

    def torch_function(self, function: Value, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        trace, name = self.trace, getattr(function, "__name__", "")
        args, kwargs = module_calls.adopted(trace, (tuple(args), kwargs))
        if name in ("__get__", "__set__"):
            attribute = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
            return (
                attributes.get(trace, args[0], attribute)
                if name == "__get__"
                else attributes.assign(trace, args[0], attribute, args[1])
            )
        is_method = (
            isinstance(function, (types.MethodDescriptorType, types.WrapperDescriptorType))
            or getattr(function, "__module__", None) == "torch._tensor"
        )
        if not is_method or not args or not isinstance(args[0], structures.DYNAMIC):
            return recording.function(trace, function, args, kwargs)
        if name in _OPERATOR_METHODS:
            return operators.binary(trace, _OPERATOR_METHODS[name], *args)
        if name in _CONVERSIONS:
            return self.native_conversion(args[0], _CONVERSIONS[name])
        if name == "__hash__":
            return id(args[0])
        return recording.method(trace, args[0], name, args[1:], kwargs)

    def frame(self, variables: Thunk) -> Frame:
        return Frame(self.trace, variables, sys._getframe(2).f_code)

    def if_else(self, test: Value, then: Thunk, otherwise: Thunk) -> Value:
        return forks.branch(self.trace, test, then, otherwise)

    def and_(self, first: Value, *rest: Thunk) -> Value:
        return logic.short_circuit(self.trace, False, False, first, rest)

    def or_(self, first: Value, *rest: Thunk) -> Value:
        return logic.short_circuit(self.trace, True, False, first, rest)

    def all_of(self, first: Value, *rest: Thunk) -> Value:
        return logic.short_circuit(self.trace, False, True, first, rest)

    def any_of(self, first: Value, *rest: Thunk) -> Value:
        return logic.short_circuit(self.trace, True, True, first, rest)

    def chain(self, first: Value, *links: Value) -> Value:
        return logic.chain(self.trace, first, *links)

    def holds(self, test: Value, message: Thunk | None) -> bool:
        def fail() -> NoReturn:
            native.throw(self.exception(AssertionError() if message is None else AssertionError(message())))

        forks.branch(self.trace, test, lambda: None, fail)
        return True

    def bind(self, variable: Value, value: Value) -> Value:
        code = variable.__code__
        slot = (
            Variable(variable.__closure__[0], code.co_freevars[0], None)
            if code.co_freevars
            else Global(variable.__globals__, code.co_names[0])
        )
        self.trace.journal.store(slot, value)
        return value

    def comprehension(self, kind: str, generator: Generator[Value, None, None]) -> Value:
        return comprehensions.collect(self.trace, kind, generator)

    def generator(self, generator: Generator[Value, None, None]) -> Value:
        return self.trace.provenance.new(generator)

    def over(self, iterable: Value) -> Iterable[Value]:
        return loops.each(self.trace, iterable)

    def when(self, test: Value) -> Iterable[Value]:
        return comprehensions.when(self.trace, test)

    def attr(self, owner: Value, name: str) -> Value:
        return attributes.get(self.trace, owner, name)

    def method(self, owner: Value, name: str) -> Value:
        trace = self.trace
        owner = trace.resolve(owner, keeps_optional_keys=True)
        if type(owner) is Choice:
            return lambda *args, **kwargs: forks.over_options(
                trace, owner, lambda option: self.method(option, name)(*args, **kwargs)
            )
        is_recorded = (
            attributes.python_class(trace, owner) is None
            if type(owner) is GraphValue
            else issubclass(type(owner), Tensor) and hasattr(Tensor, name)
        )
        if is_recorded:
            return lambda *args, **kwargs: recording.method(trace, owner, name, args, kwargs)
        return self.callee(attributes.get(trace, owner, name))

    def star(self, iterable: Value) -> Value:
        return items.star(self.trace, iterable)

    def keywords(self, mapping: Value) -> Value:
        return varargs.keywords(self.trace, mapping)

    def of(self, owner: Value, augmented: bool) -> Value:
        return Assigned(self.trace, owner)

    def at(self, container: Value, augmented: bool) -> Value:
        return Subscripted(self.trace, container, augmented)

    def binary(self, name: str, left: Value, right: Value) -> Value:
        return operators.binary(self.trace, name, left, right)

    def unary(self, name: str, operand: Value) -> Value:
        return operators.unary(self.trace, name, operand)

    def field(self, value: Value, conversion: str, spec: Value) -> Value:
        return fstrings.field(self.trace, value, conversion, spec)

    def join(self, *parts: Value) -> Value:
        return fstrings.join(self.trace, parts)

    def display(self, kind: str, given: list[Value]) -> Value:
        return containers.display(self.trace, kind, given)

    def mapping(self, *entries: tuple[Value, ...]) -> Value:
        return containers.mapping(self.trace, entries)

    def unpack(self, value: Value, shape: Shape) -> Value:
        parts = items.unpack(self.trace, value, shape)
        variable_names.note_unpacked(value, shape, parts)
        return parts

    def unpacking(self, iterations: Iterable[Value], shape: Shape) -> Iterable[Value]:
        return (items.unpack(self.trace, item, shape) for item in iterations)

    def exception(self, error: Value) -> Value:
        trace = self.trace
        error = trace.resolve(error)
        if type(error) is Choice:
            forks.over_options(trace, error, lambda option: native.throw(self.exception(option)))
        if isinstance(error, GraphValue):
            return RunTimeError(error)
        trace.errors.raised = trace.call(error) if isinstance(error, type) else error
        return trace.errors.raised

    def flush(self) -> None:
        write_through.flush(self.trace)

    def move(self, value: Value) -> GraphValue:
        return lifting.move(self.trace, value)

    def up_to_date(self, value: Value) -> Value:
        return attribute_state.up_to_date(self.trace, value)

    def bound(self, value: Value) -> Value:
        return self.trace.resolve(value) if type(value) is MaybeUnbound else value

    # What follows serves code that was not rewritten, through the methods of GraphValue.

    def node_of(self, value: GraphValue) -> fx.Node:
        node = lifting.operand(self.trace, value)
        return node if isinstance(node, fx.Node) else self.trace.compute(lambda value: value, node).node

    def refuse(self, reason: str) -> NoReturn:
        self.trace.unsupported(reason)

    def native_iter(self, value: Value) -> Iterator[Value]:
        return iteration.iterate(self.trace, value)

    def native_hash(self, value: GraphValue) -> int:
        return hash(folding.require(self.trace, value, "a value that code which cannot be rewritten uses as a key"))

    def native_conversion(self, value: Value, convert: Callable[[Value], Value] | None) -> Value:
        converted = value if convert is None else self.trace.call(convert, value)
        return folding.require(self.trace, converted, "a value that code which cannot be rewritten tests or converts")
