"""What a staged loop carries from one iteration to the next.

Each slot that the body changes has a template that covers all the values seen in it so far.

    seen            template
    1, 1            Fixed(1), which stays a plain value
    1, 2            Carried(int), a parameter of the body
    (h, 1), (g, 1)  Items of Carried(Tensor) and Fixed(1)
    unbound, x      Sometimes(Carried(Tensor)), which also carries whether it is bound
    relu, gelu      GONE, so the variable holds a Poison

`widen` only ever moves towards GONE, which is why the fixpoint in `staged_loops` ends.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.fx.node import Argument

from astfx import structures
from astfx.analysis.abstract import NOT_NONE, Basis, join, type_of_object
from astfx.capture.state import objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, UNSET, GraphValue, MaybeUnbound, Poison, join_bound, split_bound
from astfx.value import Value


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Value


@dataclass(frozen=True, eq=False)
class Carried:
    """A value of the graph. It has the rank and dtype of its first value while `is_like_first` holds."""

    type: builtins.type | None
    basis: int
    is_like_first: bool = True


@dataclass(frozen=True, eq=False)
class Items:
    example: tuple[Value, ...]
    parts: tuple[Template, ...]


@dataclass(frozen=True, eq=False)
class Sometimes:
    """A variable that may be unbound."""

    inner: Template


class Gone:
    """Something that no graph value can express."""


GONE = Gone()
NOTHING = Fixed(UNSET)
FLAG = Carried(bool, Basis.PROVEN)
Template = Fixed | Carried | Items | Sometimes | Gone


def _type_of(trace: Trace, value: Value) -> tuple[type | None, int]:
    """The value's type and its `Basis`. Peeking is enough, since a use of the carried value records the dependency."""
    if type(value) is GraphValue:
        found = trace.values.peek_inferred_type(value.node)
        return found.type, Basis.PROVEN if found.type in (None, NOT_NONE) else found.basis
    return (None if isinstance(value, GraphValue) else type_of_object(value)), Basis.PROVEN


def _can_carry(value: Value) -> bool:
    return objects.is_data(value) or (structures.is_record(value) and not isinstance(value, BaseException))


def carried_like(trace: Trace, value: Value) -> Carried:
    return Carried(*_type_of(trace, value))


def widen(trace: Trace, template: Template, value: Value) -> Template:
    """The narrowest template that also covers the value; the same object if this one does."""
    if value is UNSET or isinstance(template, Gone):
        return template
    if isinstance(template, Fixed) and objects.same(template.value, value):
        return template
    if isinstance(template, Sometimes):
        inner = widen(trace, template.inner, split_bound(value)[1])
        return template if inner is template.inner else GONE if inner is GONE else Sometimes(inner)
    if isinstance(template, Fixed) and (template.value is UNBOUND or type(template.value) is MaybeUnbound):
        return widen(trace, widen(trace, Sometimes(NOTHING), template.value), value)
    if value is UNBOUND or type(value) is MaybeUnbound:
        return widen(trace, Sometimes(template), value)
    if type(value) is Poison or type(trace.homes.get(id(value))) is Poison:
        return GONE
    if template is NOTHING:
        if objects.is_plain_tuple(value):
            return Items(value, tuple(widen(trace, NOTHING, item) for item in value))
        return carried_like(trace, value) if _can_carry(value) and objects.holds_dynamic(value) else Fixed(value)
    if isinstance(template, Fixed):
        first = template.value
        if objects.is_plain_tuple(first) and type(first) is type(value) and len(first) == len(value):
            return widen(trace, Items(first, tuple(map(Fixed, first))), value)
        return widen(trace, carried_like(trace, first), value) if _can_carry(first) else GONE
    if isinstance(template, Items):
        if type(value) is type(template.example) and len(value) == len(template.parts):
            parts = tuple(widen(trace, part, item) for part, item in zip(template.parts, value))
            return (
                template
                if all(new is old for new, old in zip(parts, template.parts))
                else Items(template.example, parts)
            )
        return (
            widen(trace, Carried(type(template.example), Basis.PROVEN, is_like_first=False), value)
            if _can_carry(template.example)
            else GONE
        )
    if not _can_carry(value):
        return GONE
    cls, basis = _type_of(trace, value)
    if template.type is None or (cls is template.type and basis | template.basis == template.basis):
        return template
    if cls is template.type:
        return Carried(cls, basis | template.basis, template.is_like_first)
    if cls is None or type(None) in (cls, template.type):
        return Carried(None, Basis.PROVEN, template.is_like_first)
    return template if template.type is NOT_NONE else Carried(NOT_NONE, Basis.PROVEN, template.is_like_first)


def as_hint(template: Template) -> Template:
    """The template without the values of one particular run of the loop."""
    if isinstance(template, Sometimes):
        return Sometimes(as_hint(template.inner))
    if isinstance(template, Items):
        return Items(template.example, tuple(map(as_hint, template.parts)))
    return NOTHING if isinstance(template, Fixed) else template


def unlike_first(template: Template, doubted: set[Carried]) -> Template:
    if isinstance(template, Sometimes):
        return Sometimes(unlike_first(template.inner, doubted))
    if isinstance(template, Items):
        return Items(template.example, tuple(unlike_first(part, doubted) for part in template.parts))
    return (
        Carried(template.type, template.basis, is_like_first=False)
        if isinstance(template, Carried) and template in doubted
        else template
    )


def flatten(template: Template, value: Value) -> list[tuple[Carried, Value]]:
    """The parts of the value that the loop carries."""
    if isinstance(template, Carried):
        return [(template, value)]
    if isinstance(template, Sometimes):
        is_bound, inner = split_bound(value)
        return [(FLAG, is_bound), *flatten(template.inner, inner)]
    if isinstance(template, Items):
        items = [UNSET] * len(template.parts) if value is UNSET else value
        return [pair for part, item in zip(template.parts, items) for pair in flatten(part, item)]
    return []


def instantiate(template: Template, name: str, take: Callable[[str], Value], gone: Poison) -> Value:
    """The inverse of `flatten`, with `take` giving each carried part."""
    if isinstance(template, Carried):
        return take(name)
    if isinstance(template, Sometimes):
        is_bound = take(f"has_{name}")
        return join_bound(is_bound, instantiate(template.inner, name, take, gone), name)
    if isinstance(template, Items):
        return structures.like(template.example, [instantiate(part, name, take, gone) for part in template.parts])
    return template.value if isinstance(template, Fixed) else gone


def is_like(trace: Trace, first: Argument, later: Argument) -> bool:
    """Whether what is known of a carried value's first node argument also holds for a later one."""
    before = trace.values.peek(first)
    if before is None:
        return True
    both = join([before, trace.values.peek(later)])
    return (
        both is not None
        and both[1:] == before[1:]
        and isinstance(both.sample, Tensor) == isinstance(before.sample, Tensor)
    )
