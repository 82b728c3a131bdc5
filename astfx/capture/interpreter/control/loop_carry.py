"""What a staged loop carries from one iteration to the next.

Each slot that the body changes has a template that covers all the values seen in it so far.

    seen                    template
    1, 1                    Fixed(1), which stays a plain value
    1, 2                    Carried(int), a parameter of the body
    (h, 1), (g, 1)          Items of Carried(Tensor) and Fixed(1)
    unbound, x              Sometimes(Carried(Tensor)), which also carries whether it is bound
    Out(h, c), Out(g, c)    a Record with the fields Carried(Tensor) and Fixed(c), so the body gets an Out of its own
    {"a": h}, {"b": g}      a Record whose contents are Keyed, with a Sometimes for each key
    [h], [h, g]             Carried(list), so both lists move into the graph
    relu, gelu              GONE, so the variable holds a Poison

A Record is for an object that each iteration makes anew. One that is there before the loop and only changes, as a cache
does, is Fixed, and each of its attributes is a slot with a template of its own.

`widen` only ever moves towards GONE, which is why the fixpoint in `staged_loops` ends.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.fx.node import Argument

from astfx import structures
from astfx.analysis.abstract import NOT_NONE, Basis, join, type_of_object
from astfx.capture.state import objects
from astfx.capture.state.entries import Entries, Pairs, Place, common_order, entries_of, fitted, has_plain_keys
from astfx.capture.state.journal import Escaped
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, UNSET, Choice, GraphValue, MaybeUnbound, Poison, join_bound, split_bound
from astfx.ir import ops
from astfx.value import Value

_DEEPEST_RECORDS = 6  # a structure that holds its own last version would otherwise grow on every pass
_MOST_PLACES = 3  # and so would a dict in which every iteration may move a key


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
class Keyed:
    """The pairs of a dict, or the attributes of an object."""

    keys: tuple[Value, ...]
    parts: tuple[Template, ...]


@dataclass(frozen=True, eq=False)
class Record:
    """An object of this class. Its two parts are its contents and its attributes."""

    cls: type
    parts: tuple[Template, ...]


@dataclass(frozen=True, eq=False)
class Sometimes:
    """A variable, attribute or key that may be unbound."""

    inner: Template


class Gone:
    """Something that no graph value can express."""


GONE = Gone()
NOTHING = Fixed(UNSET)
FLAG = Carried(bool, Basis.PROVEN)
Template = Fixed | Carried | Items | Keyed | Record | Sometimes | Gone

Path = tuple[Hashable, ...]
"""Where a part stands: the key of its slot, and then a position or key for each level."""


def _type_of(trace: Trace, value: Value) -> tuple[type | None, int]:
    """The value's type and its `Basis`. Peeking is enough, since a use of the carried value records the dependency."""
    if type(value) is GraphValue:
        found = trace.values.peek_inferred_type(value.node)
        return found.type, Basis.PROVEN if found.type in (None, NOT_NONE) else found.basis
    if type(value) is Choice and len(found_types := {_type_of(trace, each) for each in value.options}) == 1:
        return found_types.pop()
    return (None if isinstance(value, GraphValue) else type_of_object(value)), Basis.PROVEN


def _can_carry(value: Value) -> bool:
    if type(value) is Choice:
        return all(map(_can_carry, value.options))
    return objects.is_data(value) or (structures.is_record(value) and not isinstance(value, BaseException))


def carried_like(trace: Trace, value: Value) -> Carried:
    return Carried(*_type_of(trace, value))


def _fields(trace: Trace, value: Value) -> tuple[Value, Pairs]:
    return trace.contents(value).read(), tuple(structures.attributes(value).items())


def of_contents(trace: Trace, owner: Value, state: Value) -> Template:
    """The narrowest template for this state of a container."""
    if isinstance(state, Escaped):
        return GONE
    if trace.may_lack_keys(owner) and has_plain_keys(state):
        return _keyed(state)
    return GONE if type(state) is Entries else Items((), tuple(map(Fixed, state)))


def _keyed(pairs: Pairs) -> Keyed:
    return Keyed(tuple([key for key, _ in pairs]), tuple([Fixed(value) for _, value in pairs]))


def _with_parts(template: Items | Keyed | Record, parts: list[Template]) -> Template:
    is_same = all(new is old for new, old in zip(parts, template.parts))
    return template if is_same else dataclasses.replace(template, parts=tuple(parts))


class Widener:
    """`is_old` tells the objects that an iteration has not made. It is None for the values that enter the loop."""

    def __init__(self, trace: Trace, takes_apart: bool, is_old: Callable[[Value], bool] | None = None) -> None:
        self._trace, self._takes_apart, self._is_old = trace, takes_apart, is_old
        self._inside: list[int] = []
        self.poisons: list[Poison] = []
        """Those that it has met, each of which has made a template GONE."""

    def widen(self, template: Template, value: Value) -> Template:
        """The narrowest template that also covers the value; the same object if this one does."""
        if value is UNSET or isinstance(template, Gone):
            return template
        if isinstance(template, Fixed) and objects.same(template.value, value):
            return template
        if isinstance(template, Sometimes):
            inner = self.widen(template.inner, split_bound(value)[1])
            return template if inner is template.inner else GONE if inner is GONE else Sometimes(inner)
        if isinstance(template, Fixed) and (template.value is UNBOUND or type(template.value) is MaybeUnbound):
            return self.widen(self.widen(Sometimes(NOTHING), template.value), value)
        if value is UNBOUND or type(value) is MaybeUnbound:
            return self.widen(Sometimes(template), value)
        if type(self._trace.home_of(value)) is Poison:
            self.poisons.append(self._trace.home_of(value))
            return GONE
        if isinstance(template, Fixed):
            return self._first(value) if template is NOTHING else self._second(template.value, value)
        if isinstance(template, Record):
            return self._record(template, _options(self._trace, value))
        if isinstance(template, Items):
            if type(value) is type(template.example) and len(value) == len(template.parts):
                return _with_parts(template, list(map(self.widen, template.parts, value)))
            return self._whole(type(template.example), value) if _can_carry(template.example) else GONE
        assert isinstance(template, Carried)
        return self._carried(template, value)

    def widen_contents(self, template: Template, owner: Value, state: Value) -> Template:
        """Like `widen`, for the state of a container. GONE says that the container has to move into the graph."""
        if isinstance(state, Escaped) or isinstance(template, Gone):
            return GONE
        if isinstance(template, Keyed):
            if not has_plain_keys(state):
                return GONE
            order = common_order([tuple(zip(template.keys, template.parts)), state])
            if any(type(key) is Place and key.number > _MOST_PLACES for key in order):
                return GONE
            return self._keyed(template, order if len(order) > len(template.keys) else template.keys, state)
        assert isinstance(template, Items)
        if type(state) is Entries or len(state) != len(template.parts) or isinstance(owner, set):
            return GONE
        wider = _with_parts(template, list(map(self.widen, template.parts, state)))
        if isinstance(owner, dict) and not all(map(_has_fixed_key, wider.parts)):  # type: ignore[union-attr]
            return GONE
        return wider

    def _keyed(self, template: Keyed, order: Sequence[Value], pairs: Pairs) -> Template:
        known, given = dict(zip(template.keys, template.parts)), fitted(pairs, order)
        if len(order) > len(template.keys):  # the states seen so far may fit into other places now
            known |= {key: Sometimes(Fixed(None)) for key in order if type(key) is Place}
        parts = [self.widen(known.get(key, Fixed(UNBOUND)), given.get(key, UNBOUND)) for key in order]
        return _with_parts(template, parts) if len(order) == len(template.keys) else Keyed(tuple(order), tuple(parts))

    def _first(self, value: Value) -> Template:
        if objects.is_plain_tuple(value):
            return Items(value, tuple([self.widen(NOTHING, item) for item in value]))
        home = self._trace.home_of(value)
        if structures.is_record(home) and (self._is_old is None or self._is_old(home)):
            return Fixed(value)
        homes = _options(self._trace, value)
        if all(map(self._can_take_apart, homes)):  # a Choice between old objects may be between new ones next time
            widener = self if len(homes) == 1 else self._entering()
            return widener._record(as_hint(self._taken_apart(homes[0])), homes)  # type: ignore[arg-type]
        return carried_like(self._trace, value) if _can_carry(value) and objects.holds_dynamic(value) else Fixed(value)

    def _second(self, first: Value, value: Value) -> Template:
        if objects.is_plain_tuple(first) and type(first) is type(value) and len(first) == len(value):
            return self.widen(Items(first, tuple(map(Fixed, first))), value)
        homes = _options(self._trace, first)
        if all(map(self._can_take_apart, homes)):
            # The next pass has a copy in place of these, so an iteration may as well keep the one that it was given.
            entering = self._entering()._record(self._taken_apart(homes[0]), homes[1:])
            others = [each for each in _options(self._trace, value) if id(each) not in map(id, homes)]
            return self._record(entering, others) if isinstance(entering, Record) else self.widen(entering, value)
        return self.widen(carried_like(self._trace, first), value) if _can_carry(first) else GONE

    def _entering(self) -> Widener:
        """One to which the age of an object makes no difference."""
        widener = Widener(self._trace, self._takes_apart)
        widener._inside = self._inside
        return widener

    def _can_take_apart(self, value: Value) -> bool:
        trace = self._trace
        if not self._takes_apart or not structures.is_record(value) or issubclass(type(value), BaseException):
            return False
        if structures.container_base(type(value)) not in (None, list, *structures.PLAIN_DICTS):
            return False
        is_special = id(value) in trace.python.cached_containers or id(value) in trace.python.tables
        is_too_deep = id(value) in self._inside or len(self._inside) >= _DEEPEST_RECORDS
        return (
            not is_special and not is_too_deep and not objects.defines(type(value), "__next__") and trace.is_own(value)
        )

    def _taken_apart(self, value: Value) -> Record:
        contents, attributes = _fields(self._trace, value)
        return Record(type(value), (of_contents(self._trace, value, contents), _keyed(attributes)))

    def _record(self, template: Record, options: list[Value]) -> Template:
        wider: Template = template
        for option in options:
            is_new = self._is_old is None or not self._is_old(option)
            fits = type(option) is template.cls and is_new and self._can_take_apart(option)
            wider = self._record_fields(wider, option) if fits else GONE  # type: ignore[arg-type]
            if wider is GONE:
                return self._whole(template.cls, *options)
        return wider

    def _record_fields(self, template: Record, value: Value) -> Template:
        (contents, attributes), known = _fields(self._trace, value), template.parts[1]
        assert isinstance(known, Keyed)
        self._inside.append(id(value))
        order = list(dict.fromkeys([*known.keys, *dict(attributes)]))
        parts = [self.widen_contents(template.parts[0], value, contents), self._keyed(known, order, attributes)]
        self._inside.pop()
        return GONE if parts[0] is GONE else _with_parts(template, parts)

    def _whole(self, cls: type, *values: Value) -> Template:
        """For a structure that has turned out to vary."""
        whole: Template = Carried(cls, Basis.PROVEN, is_like_first=False)
        return functools.reduce(self.widen, values, whole)

    def _carried(self, template: Carried, value: Value) -> Template:
        if not _can_carry(value):
            return GONE
        cls, basis = _type_of(self._trace, value)
        if template.type is None or (cls is template.type and basis | template.basis == template.basis):
            return template
        if cls is template.type:
            return Carried(cls, basis | template.basis, template.is_like_first)
        if cls is None or type(None) in (cls, template.type):
            return Carried(None, Basis.PROVEN, template.is_like_first)
        return template if template.type is NOT_NONE else Carried(NOT_NONE, Basis.PROVEN, template.is_like_first)


def _has_fixed_key(pair: Template) -> bool:
    return isinstance(pair, Fixed) or (isinstance(pair, Items) and isinstance(pair.parts[0], Fixed))


def _options(trace: Trace, value: Value) -> list[Value]:
    return [trace.home_of(each) for each in (value.options if type(value) is Choice else (value,))]


def _mapped(template: Template, convert: Callable[[Template], Template]) -> Template:
    """The same structure around converted leaves."""
    if isinstance(template, Sometimes):
        return Sometimes(_mapped(template.inner, convert))
    if isinstance(template, (Items, Keyed, Record)):
        return dataclasses.replace(template, parts=tuple([_mapped(part, convert) for part in template.parts]))
    return convert(template)


def as_hint(template: Template) -> Template:
    """The template without the values of one particular run of the loop."""
    return _mapped(template, lambda leaf: NOTHING if isinstance(leaf, Fixed) else leaf)


def unlike_first(template: Template, doubted: set[Carried]) -> Template:
    return _mapped(template, lambda leaf: dataclasses.replace(leaf, is_like_first=False) if leaf in doubted else leaf)  # type: ignore[type-var]


Leaves = list[tuple[Carried, Value]]


def flatten(trace: Trace, template: Template, value: Value, path: Path, found: list[tuple[Path, Value]]) -> Leaves:
    """The parts of the value that the loop carries. The objects that it takes apart are added to `found`."""
    if isinstance(template, Carried):
        return [(template, value)]
    if isinstance(template, Sometimes):
        is_bound, inner = split_bound(value)
        return [(FLAG, is_bound), *flatten(trace, template.inner, inner, path, found)]
    if isinstance(template, (Fixed, Gone)):
        return []
    steps = template.keys if isinstance(template, Keyed) else range(len(template.parts))
    if value is UNSET:
        value = [UNSET] * len(template.parts)
    elif isinstance(template, Keyed):
        table = fitted(value, template.keys)
        value = [table.get(key, UNBOUND) for key in template.keys]
    elif isinstance(template, Record) and type(value) is Choice:
        rows = [flatten(trace, template, option, path, found) for option in value.options]
        return [(column[0][0], _chosen(value, [item for _, item in column])) for column in zip(*rows)]
    elif isinstance(template, Record):
        found.append((path, trace.home_of(value)))
        value = _fields(trace, trace.home_of(value))
    return [
        leaf
        for step, part, item in zip(steps, template.parts, value)
        for leaf in flatten(trace, part, item, (*path, step), found)
    ]


def _chosen(choice: Choice, options: list[Value]) -> Value:
    """One field of the objects that a Choice is between."""
    given = [each for each in options if each is not UNSET]
    if all(objects.same(each, given[0]) for each in given):
        return given[0] if given else UNSET
    return Choice(choice.selector, [given[0] if each is UNSET else each for each in options], choice.sites)


class Instantiator:
    """The inverse of `flatten`. `take` gives each carried part, and `made` gets the objects that are put together."""

    def __init__(self, trace: Trace, take: Callable[[str], Value], gone: Poison) -> None:
        self._trace, self._take, self._gone = trace, take, gone
        self.made: list[tuple[Path, Value]] = []

    def value(self, template: Template, name: str, path: Path) -> Value:
        if isinstance(template, Carried):
            return self._take(name)
        if isinstance(template, Sometimes):
            is_bound = self._take(f"has_{name}")
            return join_bound(is_bound, self.value(template.inner, name, path), name)
        if isinstance(template, (Fixed, Gone)):
            return template.value if isinstance(template, Fixed) else self._gone
        if isinstance(template, Keyed):
            return entries_of(
                (key, self.value(part, key if type(key) is str else name, (*path, key)))
                for key, part in zip(template.keys, template.parts)
            )
        parts = [self.value(part, name, (*path, index)) for index, part in enumerate(template.parts)]
        if isinstance(template, Items):
            return structures.like(template.example, parts)
        made = self._trace.provenance.new(ops.rebuild(template.cls, None, dict(parts[1])))
        self._trace.contents(made).write(parts[0])
        self.made.append((path, made))
        return made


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
