"""What is known at one point of a graph besides its nodes' values, and how the states of two paths are joined."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable

import sympy

from astfx import structures
from astfx.analysis.shapes import values
from astfx.analysis.shapes.facts import Facts
from astfx.analysis.shapes.sizes import ANY_INT, Size, Symbols, Test, is_size, is_symbolic_test
from astfx.analysis.shapes.values import (
    NEVER,
    UNKNOWN,
    VARIES,
    Abstract,
    Many,
    OneOf,
    Real,
    Record,
    Ref,
    Setting,
    TensorValue,
    key_of,
)

Mode = tuple[str, tuple[Abstract, ...], tuple[tuple[str, Abstract], ...]]
"""The arguments of an `enter_mode` node."""

UNKNOWN_MODE: Mode = ("unknown", (), ())

_MOST_OPTIONS = 4


def unknown_test(symbols: Symbols) -> Test:
    return sympy.Eq(symbols.fresh((0, 1), 1), 1, evaluate=False)


def one_item(many: Many, symbols: Symbols) -> Abstract:
    """Any one of the items, with a fresh symbol for each size in which they differ."""

    def instance(value: Abstract) -> Abstract:
        if type(value) is TensorValue:
            return value.sized(symbols.fresh() if size is VARIES else size for size in value.shape)
        if type(value) is Many:
            return Many(value.cls, value.item, symbols.fresh() if value.length is VARIES else value.length)
        return symbols.fresh(ANY_INT) if value is VARIES else values.rebuilt(value, instance)

    return instance(many.item)


@dataclasses.dataclass
class State:
    facts: Facts
    heap: dict[Ref, Abstract] = dataclasses.field(default_factory=dict)
    modes: tuple[Mode, ...] = ()
    required: tuple[Test, ...] = ()
    """What earlier operations needed, such as a size that a convolution fits in. It sharpens later shapes, but decides
    no test, since a pass may remove such an operation and the user may swap its layer."""
    premises: int = 0
    """What the facts and the heap rest on, as in `premises`."""
    maybe_same: dict[Ref, set[Ref]] = dataclasses.field(default_factory=dict)
    """The refs that may be one object, since a join took them together. All states of an analysis share this."""
    changes: list[Ref] = dataclasses.field(default_factory=list)
    """Each ref that was written or forgotten so far, on any path. It is shared too."""

    def fork(self, facts: Facts | None = None) -> State:
        return dataclasses.replace(self, facts=facts or self.facts, heap=dict(self.heap))

    def become(self, other: State) -> None:
        self.facts, self.heap, self.modes, self.premises = other.facts, other.heap, other.modes, other.premises
        self.required = other.required

    def stored(self, value: Abstract) -> Abstract:
        """The value with a new `Ref` in place of each list, dict and object in it."""
        cls = type(value)
        if cls is Record:
            inner = values.rebuilt(value, lambda part: values.rebuilt(part, self.stored))
        elif cls is list or cls is dict:
            inner = values.rebuilt(value, self.stored)
        elif cls is Many and value.cls is list:
            inner = value
        else:
            return values.rebuilt(value, self.stored) if cls is OneOf or isinstance(value, tuple) else value
        ref = Ref()
        self.heap[ref] = inner
        return ref

    def opened(self, value: Abstract) -> Abstract:
        """What a ref holds now, or any other value as it is."""
        return self.heap.get(value, UNKNOWN) if type(value) is Ref else value

    def reachable(self, value: Abstract) -> tuple[Ref, ...]:
        def inside(part: Abstract) -> Abstract:
            return (
                (self.opened(part),)
                if type(part) is Ref
                else ()
                if type(part) is TensorValue
                else [*values.parts(part)]
            )

        return tuple(part for part in structures.walk(value, inside) if type(part) is Ref)

    def resolved(self, value: Abstract, around: tuple[Ref, ...] = ()) -> Abstract:
        """A snapshot of the value without any `Ref`."""
        cls = type(value)
        if cls is Ref:
            return UNKNOWN if value in around else self.resolved(self.opened(value), (*around, value))
        if cls is TensorValue or cls is int:
            return value
        return values.rebuilt(value, lambda part: self.resolved(part, around))

    def write(self, ref: Ref, contents: Abstract) -> None:
        for other in self.maybe_same.get(ref, set()) - {ref}:
            if other in self.heap:
                self._lose(other, keep=contents)
        self.heap[ref] = contents
        self.changes.append(ref)

    def _lose(self, ref: Ref, keep: Abstract) -> None:
        lost, self.heap[ref] = self.heap[ref], UNKNOWN
        self.changes.append(ref)
        kept = {part for part in values.walk(keep) if type(part) is Ref}
        self.forget(tuple(part for part in values.walk(lost) if type(part) is Ref and part not in kept))

    def forget(self, value: Abstract) -> None:
        """Code that the analysis does not follow can reach these objects, and may change them now or later."""
        for part in values.walk(value):
            if type(part) is Ref:
                for ref in self.maybe_same.get(part, (part,)):
                    if self.heap.get(ref, UNKNOWN) is not UNKNOWN:
                        lost, self.heap[ref] = self.heap[ref], UNKNOWN
                        self.changes.append(ref)
                        self.forget(lost)


class Join:
    """Makes values that cover those of two paths. Sizes that differ in the same way get the same new symbol.

    `test` is true on the left path and false on the right one, if such a test is known. `serial` is the number of
    symbols from before the paths parted. With `widens`, ranges are so coarse that a loop's carry soon stops changing.
    """

    def __init__(
        self, left: State, right: State, facts: Facts, serial: int, test: Test | None = None, widens: bool = False
    ) -> None:
        self._left, self._right, self._symbols = left, right, facts.symbols
        self._serial, self._test, self._widens = serial, test, widens
        self._made: dict[Hashable, Abstract] = {}
        self._lost: list[Abstract] = []
        self.takes_left_dtype = False
        """Set this where the paths differ by a setting, and the left is the one that is taken at present."""
        modes = left.modes if key_of(left.modes) == key_of(right.modes) else (UNKNOWN_MODE,)
        premises = left.premises | right.premises
        self.state = dataclasses.replace(left, facts=facts, heap=right.heap | left.heap, modes=modes, premises=premises)
        if left.required is not right.required:
            self.state.required = tuple(test for test in left.required if test in right.required)

    def finish(self, a: Abstract, b: Abstract) -> Abstract:
        """Join the paths' results and their heaps. Afterwards `state` is the state where they meet."""
        result = self.values(a, b)
        for ref, contents in self._left.heap.items():
            other = self._right.heap.get(ref, contents)
            if other is not contents:
                self.state.heap[ref] = self._contents(contents, other)
        self.state.forget(tuple(self._lost))
        return result

    def values(self, a: Abstract, b: Abstract) -> Abstract:
        if a is b or b is NEVER:
            return a
        if a is NEVER:
            return b
        if a is not UNKNOWN and b is not UNKNOWN:
            options = list(a.options if type(a) is OneOf else (a,))
            for other in b.options if type(b) is OneOf else (b,):
                for at, option in enumerate(options):
                    if (merged := self._merged(option, other)) is not NEVER:
                        options[at] = merged
                        break
                else:
                    options.append(other)
            if len(options) <= _MOST_OPTIONS and not any(option is UNKNOWN for option in options):
                return options[0] if len(options) == 1 else OneOf(tuple(options))
        self._lost += a, b
        return UNKNOWN

    def _merged(self, a: Abstract, b: Abstract) -> Abstract:
        """One value of their common kind, or NEVER if they have none."""
        cls = type(a)
        if key_of(a) == key_of(b):
            return a
        if Setting in (cls, type(b)) and key_of(values.unwrapped(a)) == key_of(values.unwrapped(b)):
            return a if cls is Setting else b
        if is_size(a) and is_size(b):
            return self._size(a, b)
        if all(type(each) is bool or is_symbolic_test(each) for each in (a, b)):
            return self._truth(a, b)
        if {cls, type(b)} <= {float, Real}:
            return Real()
        if cls is TensorValue and type(b) is TensorValue:
            is_alike = (a.dtype, a.device) == (b.dtype, b.device)
            if a.rank != b.rank or not (is_alike or self.takes_left_dtype):
                return NEVER
            joined = a.sized(self._size(*pair, is_axis=True) for pair in zip(a.shape, b.shape))
            return joined.replace(requires_grad=True) if b.requires_grad else joined
        if cls is Ref and type(b) is Ref:
            return self._ref(a, b)
        if cls is type(b) and cls is slice:
            return slice(*map(self.values, values.parts(a), values.parts(b)))
        if cls is type(b) and (isinstance(a, tuple) or cls is list) and len(a) == len(b):
            items = list(map(self.values, a, b))
            return items if cls is list else structures.like(a, items)
        if cls is type(b) and cls is dict and list(a) == list(b):
            return {key: self.values(a[key], b[key]) for key in a}
        if cls is type(b) and cls is Record and a.cls is b.cls and a.attributes.keys() == b.attributes.keys():
            attributes = {name: self.values(part, b.attributes[name]) for name, part in a.attributes.items()}
            return Record(a.cls, self._contents(a.contents, b.contents), attributes)
        kinds = {each.cls if type(each) is Many else type(each) for each in (a, b)}
        return self._many(kinds.pop(), a, b) if kinds in ({list}, {tuple}, {range}) else NEVER

    def _contents(self, a: Abstract, b: Abstract) -> Abstract:
        merged = NEVER if a is UNKNOWN or b is UNKNOWN else self._merged(a, b)
        if merged is NEVER:
            self._lost += a, b
        return UNKNOWN if merged is NEVER else merged

    def _ref(self, a: Ref, b: Ref) -> Ref:
        if (a, b) not in self._made:
            ref = self._made[a, b] = Ref()
            same = self.state.maybe_same
            group = {ref, a, b} | same.get(a, set()) | same.get(b, set())
            same.update(dict.fromkeys(group, group))
            self.state.heap[ref] = self._contents(self._left.opened(a), self._right.opened(b))
        return self._made[a, b]

    def _truth(self, a: Test, b: Test) -> Test:
        if self._test is not None and (a, b) == (True, False):
            return self._test
        if ("test", a, b) not in self._made:
            self._made["test", a, b] = unknown_test(self._symbols)
        return self._made["test", a, b]

    def _size(self, a: Size, b: Size, is_axis: bool = False) -> Size:
        if a == b or a is VARIES or b is VARIES:
            return a if a == b else VARIES
        if (a, b) not in self._made:
            self._made[a, b] = self._new_size(a, b, is_axis)
        return self._made[a, b]

    def _new_size(self, a: Size, b: Size, is_axis: bool) -> Size:
        left, right, symbols = self._left.facts, self._right.facts, self._symbols
        are_old = symbols.is_older(a, self._serial) and symbols.is_older(b, self._serial)
        if are_old and right.equal(a, b):
            return a
        if are_old and left.equal(a, b):
            return b
        low, high = min(left.range(a)[0], right.range(b)[0]), max(left.range(a)[1], right.range(b)[1])
        low = max(low, 0) if is_axis else low
        if self._widens:
            return symbols.fresh((min(low, 1) if low >= 0 else -math.inf, math.inf), symbols.hint(b))
        if self._test is None or not are_old:
            return symbols.fresh((low, high), symbols.hint(a))
        for first, second in ((a, b), (b, a)):
            if left.at_most(second, first) and right.at_most(first, second):
                pick = self.state.facts.greatest if first is a else self.state.facts.least
                return pick(a, b)
        takes_left = symbols.holds_at_hints(self._test)
        return symbols.defined((self._test, a, b), (low, high), symbols.hint(a if takes_left else b))

    def _many(self, cls: type, a: Abstract, b: Abstract) -> Many:
        first, second = (each.length if type(each) is Many else len(each) for each in (a, b))
        items = [item for each in (a, b) for item in ([each.item] if type(each) is Many else each)]
        self._lost += items
        return Many(cls, any_of(items, self.state, self._serial), self._size(first, second, is_axis=True))


def any_of(items: list[Abstract], state: State, serial: int | None = None) -> Abstract:
    """The item of a `Many` that covers all these. Sizes in symbols from `serial` on count as differing too.

    An object in a list of unknown length has no identity, so nothing stays known of it.
    """
    symbols = state.facts.symbols
    serial = len(symbols.info) if serial is None else serial

    def without_refs(value: Abstract) -> Abstract:
        return UNKNOWN if type(value) is Ref else values.rebuilt(value, without_refs)

    def general(value: sympy.Basic) -> Abstract:
        if value is VARIES or symbols.is_older(value, serial):
            return value
        return VARIES if is_size(value) else UNKNOWN

    item: Abstract = NEVER
    for each in items:
        item = Join(state, state, state.facts, serial).values(item, without_refs(each))
    return values.map_symbolic(item, general)
