"""One value, and one heap, that cover what several paths leave behind.

    one path        another         merged
    3               3               3
    x + 1           y               a result of the region
    (a, 1)          (b, 1)          (a result, 1), and likewise for lists, dicts and objects
    None            x               a `Choice`: a flag, and a result that is a dummy on the first path
    [a]             [a, b]          after a branch a `Choice`, and in a loop `Rows`

A branch merges its arms. A loop merges what it starts with, what its body was given and what that left, until the
`description` of the merged value stays the same.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from astfx.analysis.shapes import numbers
from astfx.analysis.shapes.facts import negated
from astfx.analysis.shapes.sizes import Size, tidy
from astfx.analysis.shapes.values import UNKNOWN, Abstract, Real, TensorValue
from astfx.lowering.normalizing.blocks import Atom, Block
from astfx.lowering.normalizing.specializing import rows
from astfx.lowering.normalizing.specializing.builder import Builder, Path, constant_key, is_same
from astfx.lowering.normalizing.specializing.values import (
    UNREAD,
    Array,
    Attribute,
    Cell,
    Choice,
    Column,
    Contents,
    Pieces,
    Poison,
    Range,
    Rows,
    tuple_of,
)
from astfx.lowering.refusing import Refusal
from astfx.value import Value

_MOST_FORMS = 12
_MOST_LENGTHS = 2
"""After a branch, a list with more possible lengths than this becomes `Rows`, if its items allow that."""


@dataclass
class Outcome:
    """What one path left: its value, what holds at its end, and the block to which conversions may be added."""

    value: Value
    path: Path
    block: Block


@dataclass(frozen=True)
class Mark:
    """The moment at which the paths parted. Whatever has a lower serial existed before."""

    node: int
    symbol: int
    cell: int

    @staticmethod
    def now(builder: Builder) -> Mark:
        return Mark(len(builder.program.info), len(builder.symbols.info), builder.cell_serial())


@dataclass
class Leaf:
    """A tensor or a number that crosses the border: the node for it, and what each path gives."""

    node: fx.Node
    sources: list[Atom]


class Merger:
    """Use it while the builder is where the paths parted. It leaves the merged heap in `heap`.

    `test` is that of a branch, whose first path runs if it is true; a loop has none. `perform` is `branches.perform`.
    A loop's outcomes are its start, what its body was given and what that left, and `rounds` has how many iterations
    came before that run of the body. With `keeps_apart`, a tensor from before the branch stays an option of its own,
    so that a write reaches it.
    """

    def __init__(
        self,
        builder: Builder,
        outcomes: Sequence[Outcome],
        mark: Mark,
        perform: Callable[[Builder, Callable[[], Value]], Value],
        test: fx.Node | None = None,
        keeps_apart: bool = False,
        rounds: Size | None = None,
    ) -> None:
        self._builder, self._outcomes, self._mark, self._perform = builder, outcomes, mark, perform
        self._test, self._keeps_apart = test, keeps_apart
        self._regions = frozenset([] if builder.origin is None else [builder.origin])
        self._made: dict[Hashable, Any] = {}
        self._cells: dict[Cell, list[Value]] = {}
        self.leaves: list[Leaf] = []
        self.description: list[object] = []
        self.is_irregular = False
        """Whether the paths differ in their tensors or structures. A loop may get rid of that by peeling."""
        self.has_choice = False
        self.has_flat_rows = False
        """Whether a list has tensors that differ in several sizes, of which little stays known."""
        self._rounds = rounds
        self.rounds: Any = None if rounds is None else builder.fresh_size(hint=1)
        """In a loop, the symbol for the number of iterations so far. `counter` is the node that has it."""
        self.counter: Any = None if rounds is None else builder.variable(self.rounds)
        self.heap: dict[Cell, Contents | Poison] = {}
        self.value = self._merge([outcome.value for outcome in outcomes])
        self._merge_heaps()

    @contextlib.contextmanager
    def _on(self, position: int) -> Iterator[None]:
        outcome = self._outcomes[position]
        with self._builder.inside(outcome.block, outcome.path):
            yield

    def _each(self, function: Callable[[Value], Value], found: Sequence[Value]) -> list[Value]:
        """The function's result on each path that gives a value."""
        results = []
        for position, value in enumerate(found):
            with self._on(position):
                results.append(value if value is UNREAD else function(value))
        return results

    def _merge_heaps(self) -> None:
        heaps = [outcome.path.heap for outcome in self._outcomes]
        old = {cell for heap in heaps for cell in heap if cell.serial < self._mark.cell}
        for cell in sorted(old, key=lambda cell: (cell.serial, cell.name)):
            found = [heap.get(cell, cell.initial) for heap in heaps]
            if all(contents is found[0] for contents in found):
                self.heap[cell] = found[0]  # type: ignore[assignment]
            else:
                self.description.append(cell)
                before = self.is_irregular, self.has_choice
                self.heap[cell] = self._merge(found)
                if cell.cls is Attribute and cell not in self._builder.first_reads:  # the body only writes it
                    self.is_irregular, self.has_choice = before
        for cell, sources in self._cells.items():
            possible = {each for source in sources if source is not UNREAD for each in (source, *source.twins)}
            others = {other for other, theirs in self._cells.items() if possible.intersection(theirs)} - {cell}
            older = {each for each in possible if each.serial < self._mark.cell}
            self.description.append((frozenset(older), len(others)))
            cell.twins |= others | older
            for twin in older:
                twin.twins.add(cell)

    def _is_outer(self, value: Value) -> bool:
        """Whether the value is available where the paths meet."""
        if type(value) is fx.Node:
            return self._builder.program.info[value].serial < self._mark.node
        if type(value) is Cell:
            return value.serial < self._mark.cell
        return all(map(self._is_outer, (*parts_of(value), *(value if type(value) is dict else ()))))

    def _merge(self, found: Sequence[Value]) -> Value:
        self._builder.spend()
        given = [value for value in found if value is not UNREAD]
        if not given or (all(is_same(value, given[0]) for value in given) and self._is_outer(given[0])):
            first = given[0] if given else UNREAD
            self.description.append(constant_key(first) or (type(first), type(first) in (fx.Node, Cell) and first))
            return first
        resolved = self._each(self._builder.resolved, found)
        if any(new is not old for new, old in zip(resolved, found)):
            return self._merge(resolved)
        if poisons := [value for value in given if type(value) is Poison]:
            self.description.append(Poison)
            return poisons[0]
        options = [option for value in given for option in (value.options if type(value) is Choice else [value])]
        if (stacked := self._as_rows(found, options)) is not None:
            return stacked
        kinds = list(dict.fromkeys(map(self._kind, options)))
        tables = [option for option in options if type(option) is dict]
        if self._test is None and len(kinds) > _MOST_FORMS // 2 and any(type(kind) is tuple for kind in kinds):
            self.description.append(Poison)
            construct, fix = "a variable that a loop keeps giving other types or ranks", "keep them the same"
            return Poison(Refusal(construct, fix, self._builder.origin, self._regions))
        if self._test is None and (
            len(tables) > _MOST_FORMS or not all(self._is_outer(tuple(each)) for each in tables)
        ):
            self.description.append(Poison)
            construct, fix = "a dict to which a loop keeps adding keys", "use a list, or a tensor that the key indexes"
            return Poison(Refusal(construct, fix, self._builder.origin, self._regions))
        return self._of_one_kind(found, given[0]) if len(kinds) == 1 else self._choice(found, kinds)

    def _kind(self, value: Value) -> Any:
        """Equal for values that one value can cover."""
        builder = self._builder
        if type(tensor := builder.abstract(value)) is TensorValue:
            is_apart = self._keeps_apart and self._is_outer(value)
            return value if is_apart else (tensor.dtype, tensor.device, tensor.rank)
        if type(value) is fx.Node or builder.is_number(value):
            return builder.kind(value)
        if type(value) is Cell:
            return value if value.initial is not None else (Cell, value.cls)
        if isinstance(value, tuple):
            return type(value), len(value)
        if type(value) is dict:
            return dict, *value
        if type(value) is Array:
            return Array, value.cls, self._kind(value.tensor)
        if type(value) in (Pieces, Column):
            return (Pieces, value.dim) if type(value) is Pieces else Column
        return type(value) if type(value) in (slice, Range, Rows) else constant_key(value) or id(value)

    def _of_one_kind(self, found: Sequence[Value], first: Value) -> Value:
        if any(type(value) is Choice for value in found):  # an earlier branch has kept its options apart
            return self._merge(self._each(lambda value: self._performed(lambda settled: settled, value), found))
        if type(first) is fx.Node or self._builder.is_number(first):
            return self._leaf(found)
        if type(first) is Cell:
            return self._cell(found, first)
        self.description.append((type(first), tuple(first) if type(first) is dict else len(parts_of(first))))
        count = len(parts_of(first))
        table = [[UNREAD] * count if value is UNREAD else parts_of(value) for value in found]
        parts = [self._merge(column) for column in zip(*table)]
        if type(first) is dict:
            return dict(zip(first, parts))
        return tuple_of(type(first), parts) if isinstance(first, tuple) else type(first)(*parts)

    def _performed(self, function: Callable[[Value], Value], value: Value) -> Value:
        """The function's results for each option of a `Choice`, merged even if this region keeps its own apart."""
        builder = self._builder
        chosen, builder.plan.chosen = builder.plan.chosen, set()
        try:
            return self._perform(builder, lambda: function(builder.settled(value)))
        finally:
            builder.plan.chosen = chosen

    def _cell(self, found: Sequence[Value], first: Cell) -> Cell:
        key = Cell, *found
        if key not in self._made:
            cell = self._made[key] = Cell(first.cls, self._builder.cell_serial())
            self._cells[cell] = list(found)
            cell.frozen_by = next((each.frozen_by for each in found if each is not UNREAD and each.frozen_by), None)
            self.heap[cell] = self._merge(self._each(self._builder.stored, found))
        self.description.append((first.cls, list(self._cells).index(self._made[key])))
        return self._made[key]

    def _choice(self, found: Sequence[Value], kinds: list[Hashable]) -> Choice:
        builder = self._builder
        self.has_choice = True
        self.is_irregular |= any(kind not in (bool, int, float, constant_key(None)) for kind in kinds)
        self.description.append((Choice, len(kinds)))

        def option_of(kind: Hashable, value: Value) -> Value:
            fitting = [
                each for each in (value.options if type(value) is Choice else [value]) if self._kind(each) == kind
            ]
            if len(fitting) < 2:
                return fitting[0] if fitting else UNREAD
            return self._performed(lambda settled: settled if self._kind(settled) == kind else UNREAD, value)

        def is_of(kind: Hashable, value: Value) -> Atom:
            if type(value) is not Choice:
                return self._kind(value) == kind
            holds: Atom = self._kind(value.options[-1]) == kind
            for test, option in reversed(list(zip(value.tests, value.options))):
                fits = self._kind(option) == kind
                holds = builder.either(test, holds) if fits else builder.both(builder.negation(test), holds)
            return holds

        tests = [self._merge(self._each(lambda value: is_of(kind, value), found)) for kind in kinds[:-1]]  # noqa: B023
        options = [self._merge(self._each(lambda value: option_of(kind, value), found)) for kind in kinds]  # noqa: B023
        regions = self._regions.union(*(value.regions for value in found if type(value) is Choice))
        return Choice(tuple(tests), tuple(options), regions)

    def _as_rows(self, found: Sequence[Value], options: list[Value]) -> Value:
        """The merged sequence, if the values are sequences whose length has to become a number of the graph."""
        builder = self._builder
        if not any(type(option) in (tuple, Rows) for option in options):
            return None
        sequences = [option for option in options if type(option) in (tuple, Rows)]
        lengths = {len(each) if type(each) is tuple else None for each in sequences}
        if None not in lengths and (len(lengths) <= (1 if self._test is None else _MOST_LENGTHS) or self._keeps_apart):
            return None
        if len(sequences) < len(options):
            return None
        regions = self._regions.union(*(each.regions for each in sequences if type(each) is Rows))
        cls = next((each.cls for each in sequences if type(each) is Rows), tuple)

        def unpacked(value: Value) -> Rows:
            return dataclasses.replace(rows.as_rows(builder, value, cls), regions=regions)

        try:
            given = self._each(lambda value: self._performed(unpacked, value), found)
            present = [builder.settled(each) for each in given if each is not UNREAD]
            forms = self._each(lambda each: rows.forms_in(builder, each), given)
            layouts = [layout for each in forms if each is not UNREAD for layout in each]
            layout = rows.common_layout(layouts, self._is_usable, *present)
            if any(form.is_flat for form in layout.forms):
                if None not in lengths and self._test is not None:
                    return None
                self.has_flat_rows = True
            given = self._each(lambda each: rows.packed(builder, each, layout), given)
        except Refusal as refusal:
            if None not in lengths and self._test is not None:
                return None
            refusal.node, refusal.regions = refusal.node or builder.origin, refusal.regions | regions
            self.is_irregular = True
            self.description.append(Poison)
            return Poison(refusal)
        sizes = {size for each in layouts for form in each.forms for size in form.shape}
        self.is_irregular |= any(size in builder.symbols.broadcasts and not self._is_usable(size) for size in sizes)
        self.description.append((Rows, layout.skeleton))
        keeps_apart, self._keeps_apart = self._keeps_apart, False
        count, columns = self._merge([each if each is UNREAD else (each.count, each.columns) for each in given])
        self._keeps_apart = keeps_apart
        return Rows(cls, count, layout.skeleton, columns, (), regions)

    def _is_usable(self, size: Size) -> bool:
        return self._builder.symbols.is_older(size, self._mark.symbol) and self._builder.can_spell(size)

    def _leaf(self, found: Sequence[Value]) -> Atom:
        builder = self._builder
        key = fx.Node, *(constant_key(value) or value for value in found)
        if key not in self._made:
            first = next(value for value in found if value is not UNREAD)
            kind = builder.kind(first)
            sources = list(found)
            for position in (position for position, value in enumerate(found) if value is UNREAD):
                with self._on(position):
                    sources[position] = self._dummy(first, found)
            abstract = self._cover(kind, sources)
            if self._test is not None and kind in (bool, int, float) and all(map(self._is_outer, sources)):
                self._made[key] = builder.chosen(self._test, sources[0], sources[1], abstract), -1
            else:
                self._made[key] = builder.variable(abstract), len(self.leaves)
                self.leaves.append(Leaf(self._made[key][0], sources))
        node, position = self._made[key]
        self.description.append((fx.Node, position, builder.kind(node)))
        return node

    def _dummy(self, like: Atom, found: Sequence[Value]) -> Atom:
        """A value for a path that gives none. It has the others' sizes where it can, so that they stay known."""
        builder = self._builder
        if builder.is_number(like):
            return like if type(like) is not fx.Node else builder.kind(like)()  # type: ignore[misc]
        if type(tensor := builder.abstract(like)) is not TensorValue:
            construct = "a value of unknown type, such as an untraced function's result, that only some paths assign"
            raise Refusal(construct, "assign a tensor of the same dtype and rank before the branch or loop")
        shapes = [builder.abstract(value).shape for value in found if value is not UNREAD]
        sizes = [next((size for size in column if self._is_usable(size)), None) for column in zip(*shapes)]
        self.is_irregular |= None in sizes
        spelled = [0 if size is None else builder.spelled(size) for size in sizes]
        spelled = [self._not_negative(size) for size in spelled]
        return builder.emit(torch.zeros, spelled, dtype=tensor.dtype, device=tensor.device)

    def _not_negative(self, size: Atom) -> Atom:
        """A size such as `n - 8` is only one on the path that it comes from."""
        builder = self._builder
        return (
            size if builder.path.facts.at_most(0, builder.abstract(size)) else builder.calculate(torch.sym_max, size, 0)
        )

    def _cover(self, kind: type | None, sources: list[Atom]) -> Abstract:
        found = list(map(self._builder.abstract, sources))
        if kind is Tensor:
            shape = [self._size(column, is_axis=True) for column in zip(*(each.shape for each in found))]
            return found[0].sized(shape).replace(requires_grad=any(each.requires_grad for each in found))
        if kind is int:
            return self._size(tuple(found), is_axis=False)
        return self._truth(found) if kind is bool else Real() if kind is float else UNKNOWN

    def _truth(self, found: list[Abstract]) -> Abstract:
        """`a and b` stays a conjunction, which is how a loop with a `break` still shows its bound."""
        builder = self._builder
        if self._test is None or not any(each is False for each in found):
            return builder.unknown_test()
        test, other = builder.abstract(self._test), found[found[0] is False]
        parts = other.args if isinstance(other, sympy.And) else [other]
        known = [part for part in parts if builder.symbols.is_older(part, self._mark.symbol)]
        known += [] if len(known) == len(parts) else [builder.unknown_test()]
        result = negated(test) if found[0] is False else test
        for part in known:
            result = numbers.both(result, part)
        return result

    def _size(self, sizes: tuple[Size, ...], is_axis: bool) -> Size:
        builder, symbols = self._builder, self._builder.symbols
        facts = [outcome.path.facts for outcome in self._outcomes]
        for size in dict.fromkeys(sizes):
            if symbols.is_older(size, self._mark.symbol) and all(map(lambda f, s: f.equal(s, size), facts, sizes)):
                self.description.append(size)
                return size
        key = int, *(each.simplified(size) for each, size in zip(facts, sizes))
        if (step := self._step(sizes)) is not None:
            self.description.append((key[1], step))
            return tidy(key[1] + step * self.rounds)
        if key not in self._made:
            lows, highs = zip(*(each.range(size) for each, size in zip(facts, sizes)))
            low, high = max(min(lows), 0) if is_axis else min(lows), max(highs)
            if self._test is None:  # so coarse a range that a loop's description soon stays the same
                low, high = min(low, 1) if low >= 0 else -math.inf, math.inf
            made = symbols.fresh((low, high), symbols.hint(sizes[0]))
            if self._test is not None and type(made) is not int:
                builder.ceilings[made], builder.choosers[made] = key[1:], builder.abstract(self._test)
            self._made[key] = made, (len(self._made), low)
        self.description.append(self._made[key][1])
        return self._made[key][0]

    def _step(self, sizes: tuple[Size, ...]) -> Size | None:
        """What each iteration adds to a size, if that is always the same.

        All such sizes are then spelled with one symbol, so a mask is known to stay one longer than a cache.
        """
        if self._rounds is None:
            return None
        (first, given, left), facts = sizes, self._outcomes[-1].path.facts
        step = facts.simplified(tidy(left - given))
        is_linear = (
            self._is_usable(first) and self._is_usable(step) and facts.equal(given, tidy(first + step * self._rounds))
        )
        return step if is_linear else None


def parts_of(value: Value) -> Sequence[Value]:
    """The values directly inside one that is no cell."""
    if type(value) in (Choice, Rows):
        return (*value.tests, *value.options) if type(value) is Choice else (value.count, value.columns, value.tail)
    if type(value) is slice:
        return value.start, value.stop, value.step
    if type(value) in (Range, Pieces, Column, Array):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(value.values()) if type(value) is dict else value if isinstance(value, tuple) else ()
