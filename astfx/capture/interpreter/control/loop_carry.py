"""What a staged loop carries from round to round.

Each changed slot has a template that covers all the values seen in it so far. The body is traced again until no
template has to widen.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from astfx import structures
from astfx.analysis.abstract import NOT_NONE, Basis, join, type_of_object
from astfx.capture.state import objects
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, UNSET, GraphValue, MaybeUnbound, Poison, join_bound, split_bound


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any


@dataclass(frozen=True, eq=False)
class Carried:
    """A value of the graph. It has the rank and dtype of its first value while `has_facts` holds."""

    kind: type | None
    basis: int
    has_facts: bool = True


@dataclass(frozen=True, eq=False)
class Items:
    example: tuple[Any, ...]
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


def _kind(trace: Trace, value: Any) -> tuple[type | None, int]:
    """The value's type and its `Basis`. Peeking is enough, since a use of the carried value records the dependency."""
    if type(value) is GraphValue:
        found = trace.values.peek_inferred_type(value.node)
        return found.type, Basis.PROVEN if found.type in (None, NOT_NONE) else found.basis
    return (None if isinstance(value, GraphValue) else type_of_object(value)), Basis.PROVEN


def _can_carry(value: Any) -> bool:
    return objects.is_data(value) or (structures.is_record(value) and not isinstance(value, BaseException))


def carried_like(trace: Trace, value: Any) -> Carried:
    return Carried(*_kind(trace, value))


def widen(trace: Trace, template: Template, value: Any) -> Template:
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
            widen(trace, Carried(type(template.example), Basis.PROVEN, has_facts=False), value)
            if _can_carry(template.example)
            else GONE
        )
    if not _can_carry(value):
        return GONE
    kind, basis = _kind(trace, value)
    if template.kind is None or (kind is template.kind and basis | template.basis == template.basis):
        return template
    if kind is template.kind:
        return Carried(kind, basis | template.basis, template.has_facts)
    if kind is None or type(None) in (kind, template.kind):
        return Carried(None, Basis.PROVEN, template.has_facts)
    return template if template.kind is NOT_NONE else Carried(NOT_NONE, Basis.PROVEN, template.has_facts)


def as_hint(template: Template) -> Template:
    """The template without the values of one particular run of the loop."""
    if isinstance(template, Sometimes):
        return Sometimes(as_hint(template.inner))
    if isinstance(template, Items):
        return Items(template.example, tuple(map(as_hint, template.parts)))
    return NOTHING if isinstance(template, Fixed) else template


def without_facts(template: Template, doubted: set[Carried]) -> Template:
    if isinstance(template, Sometimes):
        return Sometimes(without_facts(template.inner, doubted))
    if isinstance(template, Items):
        return Items(template.example, tuple(without_facts(part, doubted) for part in template.parts))
    return (
        Carried(template.kind, template.basis, has_facts=False)
        if isinstance(template, Carried) and template in doubted
        else template
    )


def flatten(template: Template, value: Any) -> list[tuple[Carried, Any]]:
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


def instantiate(template: Template, name: str, take: Callable[[str], Any], gone: Poison) -> Any:
    """The inverse of `flatten`, with `take` giving each carried part."""
    if isinstance(template, Carried):
        return take(name)
    if isinstance(template, Sometimes):
        is_bound = take(f"has_{name}")
        return join_bound(is_bound, instantiate(template.inner, name, take, gone), name)
    if isinstance(template, Items):
        return structures.like(template.example, [instantiate(part, name, take, gone) for part in template.parts])
    return template.value if isinstance(template, Fixed) else gone


def keeps_facts(trace: Trace, first: Any, later: Any) -> bool:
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
