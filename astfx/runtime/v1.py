"""Version 1 of the names that rewritten code spells, as `_fx.<name>`.

Files written by `astfx rewrite` import this module, so nothing here may be removed or change its meaning. Each
function hands over to the running trace, or else does what the syntax that it replaces does.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any

from astfx.runtime import plain, protocol
from astfx.runtime.active import ACTIVE
from astfx.runtime.frame import PlainFrame
from astfx.runtime.patterns import has_keys as has_keys
from astfx.runtime.patterns import is_instance as is_instance
from astfx.runtime.patterns import is_sequence as is_sequence
from astfx.runtime.patterns import item_from_end as item_from_end
from astfx.runtime.patterns import middle_items as middle_items
from astfx.runtime.patterns import other_items as other_items
from astfx.runtime.patterns import positional as positional
from astfx.runtime.protocol import Shape, Targets, Thunk
from astfx.runtime.stored import traceable as traceable
from astfx.value import Value

_active = ACTIVE.get


def Frame(variables: Thunk) -> protocol.Frame:
    """Start a call. The lambda is never called: its closure and names are the function's variables."""
    stager = _active()
    return PlainFrame() if stager is None else stager.frame(variables)


def if_else(test: Value, then: Thunk, otherwise: Thunk) -> Value:
    """`then if test else otherwise`"""
    stager = _active()
    if stager is not None:
        return stager.if_else(test, then, otherwise)
    return then() if test else otherwise()


def and_(first: Value, *rest: Thunk) -> Value:
    """`a and b and ...`, giving the operand that decides."""
    stager = _active()
    if stager is not None:
        return stager.and_(first, *rest)
    for operand in rest:
        if not first:
            break
        first = operand()
    return first


def or_(first: Value, *rest: Thunk) -> Value:
    """`a or b or ...`, giving the operand that decides."""
    stager = _active()
    if stager is not None:
        return stager.or_(first, *rest)
    for operand in rest:
        if first:
            break
        first = operand()
    return first


def all_of(first: Value, *rest: Thunk) -> Value:
    """`a and b and ...` where only its truth matters."""
    stager = _active()
    if stager is not None:
        return stager.all_of(first, *rest)
    return bool(first) and _none_is(False, rest)


def any_of(first: Value, *rest: Thunk) -> Value:
    """`a or b or ...` where only its truth matters."""
    stager = _active()
    if stager is not None:
        return stager.any_of(first, *rest)
    return bool(first) or not _none_is(True, rest)


def _none_is(truth: bool, operands: tuple[Thunk, ...]) -> bool:
    for operand in operands:  # all() over a generator would turn an operand's StopIteration into a RuntimeError
        if bool(operand()) is truth:
            return False
    return True


def chain(first: Value, *links: Any) -> Value:
    """`a < b <= c`. The links alternate between an operator's name and a thunk for its right operand."""
    stager = _active()
    if stager is not None:
        return stager.chain(first, *links)
    outcome = True
    for name, operand in zip(links[::2], links[1::2]):
        if not outcome:
            break
        following = operand()
        outcome, first = plain.BINARY[name](first, following), following
    return outcome


def holds(test: Value, message: Thunk | None = None) -> bool:
    """The test of an `assert`: gives True or raises AssertionError."""
    stager = _active()
    if stager is not None:
        return stager.holds(test, message)
    if test:
        return True
    raise AssertionError() if message is None else AssertionError(message())


def bind(variable: Thunk, value: Value) -> Value:
    """`name := value`, inside a generated lambda. `variable` is `lambda: name`."""
    stager = _active()
    if stager is not None:
        return stager.bind(variable, value)
    return plain.bind(variable, value)


def comprehension(kind: str, items: Generator[Value, None, None]) -> Value:
    """A "list", "set" or "dict" comprehension. The items of a dict are pairs."""
    stager = _active()
    if stager is not None:
        return stager.comprehension(kind, items)
    return plain.comprehension(kind, items)


def generator(items: Generator[Value, None, None]) -> Value:
    """A generator expression."""
    stager = _active()
    if stager is not None:
        return stager.generator(items)
    return items


def over(iterable: Value) -> Iterable[Value]:
    """The iterable of a `for` clause in a comprehension."""
    stager = _active()
    if stager is not None:
        return stager.over(iterable)
    return iterable


def when(test: Value) -> Iterable[object]:
    """The `if` clause of a comprehension, as zero items or one."""
    stager = _active()
    if stager is not None:
        return stager.when(test)
    return (None,) if test else ()


def bound(value: Value) -> Value:
    """A read of a variable that some paths may not have assigned."""
    stager = _active()
    if stager is not None:
        return stager.bound(value)
    return value


def attr(owner: Value, name: str) -> Value:
    """`owner.name`"""
    stager = _active()
    if stager is not None:
        return stager.attr(owner, name)
    return getattr(owner, name)


def method(owner: Value, name: str) -> Value:
    """What to call for `owner.name(...)`."""
    stager = _active()
    if stager is not None:
        return stager.method(owner, name)
    return getattr(owner, name)


def callee(function: Value) -> Value:
    """What to call for `function(...)`. The user's frame makes the call, so `super()` and `locals()` work."""
    stager = _active()
    if stager is not None:
        return stager.callee(function)
    return function


def starred(function: Value) -> Value:
    """What to call for `function(*args, **kwargs)`."""
    stager = _active()
    if stager is not None:
        return stager.starred(function)
    return function


def star(iterable: Value) -> Value:
    """The operand of a `*` in a call or a display."""
    stager = _active()
    if stager is not None:
        return stager.star(iterable)
    return iterable


def keywords(mapping: Value) -> Value:
    """The operand of a `**` in a call."""
    stager = _active()
    if stager is not None:
        return stager.keywords(mapping)
    return mapping


def of(owner: Value, augmented: bool = False) -> Value:
    """What to set or delete an attribute on. An augmented assignment reads the attribute from it first."""
    stager = _active()
    if stager is not None:
        return stager.of(owner, augmented)
    return owner


def at(container: Value, augmented: bool = False) -> Value:
    """What to subscript, in order to read, set or delete an item."""
    stager = _active()
    if stager is not None:
        return stager.at(container, augmented)
    return container


def binary(name: str, left: Value, right: Value) -> Value:
    """A binary operator or one comparison, by its name in `operator`, or "in" or "not in"."""
    stager = _active()
    if stager is not None:
        return stager.binary(name, left, right)
    return plain.BINARY[name](left, right)


def unary(name: str, operand: Value) -> Value:
    """A unary operator: "neg", "pos", "invert" or "not_"."""
    stager = _active()
    if stager is not None:
        return stager.unary(name, operand)
    return plain.UNARY[name](operand)


def field(value: Value, conversion: str, spec: Value) -> Value:
    """`{value!conversion:spec}` in an f-string."""
    stager = _active()
    if stager is not None:
        return stager.field(value, conversion, spec)
    return format(plain.CONVERSIONS[conversion](value), spec)


def join(*parts: Value) -> Value:
    """An f-string, from its literal parts and fields."""
    stager = _active()
    if stager is not None:
        return stager.join(*parts)
    return "".join(parts)


def display(kind: str, items: list[Value]) -> Value:
    """A "list" or "tuple" display with a star, or a "set" display."""
    stager = _active()
    if stager is not None:
        return stager.display(kind, items)
    return plain.CONTAINERS[kind](items)


def mapping(*entries: tuple[Value, ...]) -> Value:
    """A dict display. An entry is `(key, value)`, or `(other,)` for `**other`."""
    stager = _active()
    if stager is not None:
        return stager.mapping(*entries)
    return plain.mapping(*entries)


def unpack(value: Value, shape: Shape) -> Value:
    """What to assign to a tuple of targets."""
    stager = _active()
    if stager is not None:
        return stager.unpack(value, shape)
    return value


def unpacking(items: Iterable[Value], shape: Shape) -> Iterable[Value]:
    """What to iterate over when a loop's target is a tuple."""
    stager = _active()
    if stager is not None:
        return stager.unpacking(items, shape)
    return items


def assigned(targets: Targets, value: Value) -> Value:
    """The value of an assignment, unchanged. A trace learns from this what the model calls its values."""
    stager = _active()
    if stager is not None:
        stager.assigned(targets, value)
    return value


def received(parameters: Targets, values: tuple[Value, ...]) -> None:
    """Like `assigned`, for the parameters of a function that has just been called."""
    stager = _active()
    if stager is not None:
        stager.received(parameters, values)


def exception(error: Value) -> Value:
    """The operand of `raise`, or of its `from`."""
    stager = _active()
    if stager is not None:
        return stager.exception(error)
    return error


def captured(*values: object) -> bool:
    """True: the arguments are the assignments of a `case` pattern that has matched. No trace needs to see this."""
    return True


def without(variables: Value, *reserved: str) -> Value:
    """The result of `locals()`, `vars()` or `dir()`, less the rewriter's own names. No trace needs to see this."""
    if type(variables) not in (list, dict):  # the user has rebound the builtin's name
        return variables
    # In place, since `exec` and later calls share the dict before Python 3.13.
    remove = variables.remove if type(variables) is list else variables.pop
    for name in [name for name in variables if isinstance(name, str) and name.rstrip("0123456789") in reserved]:
        remove(name)
    return variables
