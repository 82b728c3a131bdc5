"""What the slots hold after a branch, from what each arm left in them.

    one arm         the other       after the branch
    3               3               3
    x + 1           0               a result of the region
    (a, 1)          (b, 1)          (a result, 1), since tuples keep their structure
    Output(y=a)     Output(y=b)     the first arm's object with a result in `y`, if both were made in the arms
    self.left       self.right      a Choice, whose selector is a result
    a               unbound         a MaybeUnbound
    {"x": a}        {"y": b}        one dict, in which both keys are optional
    [f]             [f, g]          one list of objects, in which `g` is optional
    [a]             [a, b]          a list of tensors escapes into the graph, since its length differs

A path fact on which the arms disagree is forgotten.
"""

from __future__ import annotations

import itertools
import operator
import types
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.blocks import Block, Output, StagedRegion, as_argument
from astfx.capture.state.entries import Entries, Pairs, common_order, entries_of, fitted, has_plain_keys
from astfx.capture.state.journal import Attribute, Changes, Contents, Escaped, PathFact, Slot
from astfx.capture.state.objects import same
from astfx.capture.state.provenance import Past
from astfx.capture.state.trace import FactKey, Known, Trace
from astfx.capture.state.values import UNBOUND, UNSET, Choice, GraphValue, MaybeUnbound, Poison, join_bound, split_bound
from astfx.errors import Location
from astfx.ir import ops
from astfx.ir.nodes import calls
from astfx.structures import LITERALS
from astfx.value import Value

_MOST_OPTIONS = 256
_MOST_DATA_OPTIONS = 4
_MOST_TRANSLATED = 4


@dataclass(eq=False)
class Arm:
    index: int
    block: Block = field(default_factory=Block)
    changes: Changes = field(default_factory=dict)
    error: BaseException | None = None
    escaped: dict[int, tuple[Value, Argument]] = field(default_factory=dict)
    """Values that were handed to the graph at the arm's end, by id, each with its node argument."""

    def value_in(self, slot: Slot) -> Value:
        change = self.changes.get(slot.key)
        return slot.read() if change is None else change.after


def poison(trace: Trace, reason: str, site: Location | None) -> Poison:
    """A value whose use ends the attempt, for this reason."""
    where = f" (line {site.line})" if site else ""
    return Poison(lambda: trace.unsupported(reason + where, sites=[site]))


def same_layout(owner: Value, states: list[Value]) -> bool:
    """Whether these states of a container have the same length and keys."""
    if isinstance(owner, list) and Entries in map(type, states):
        return False
    if isinstance(owner, (set, np.ndarray)) or any(
        isinstance(state, Escaped) or len(state) != len(states[0]) for state in states
    ):
        return False
    return not isinstance(owner, dict) or all(
        same(pair[0], first[0]) for state in states for pair, first in zip(state, states[0])
    )


class Merger:
    """One try at merging.

    Objects can only escape in their arm's own state, which is undone by now. So a try that needs this lists them in
    `to_escape` and is void. The fork lets them escape, and tries again with a new Merger.
    """

    def __init__(self, trace: Trace, staged: StagedRegion, arms: list[Arm], past: Past) -> None:
        self._trace, self._staged, self._arms, self._past = trace, staged, arms, past
        self._merged: dict[Hashable, tuple[Value, Value]] = {}
        self._results: dict[tuple[tuple[type, str], ...], GraphValue] = {}
        self._taken: set[int] = set()
        self.to_escape: list[tuple[Arm, Value]] = []
        self.rewrites: list[tuple[Slot, Value]] = []
        """What has to be written in the objects that the arms made."""

    def slot(self, slot: Slot) -> Value:
        values = [arm.value_in(slot) for arm in self._arms]
        if all(same(value, values[0]) for value in values):
            return values[0]
        if isinstance(slot, PathFact):
            return UNBOUND
        if not isinstance(slot, Contents):
            return self.merge(values, slot.name)
        if self._fit_together(slot.owner, values):
            return self._contents(slot.owner, values, "an item")
        if isinstance(slot.owner, list) and (joined := self._optional_items(slot.owner, values)) is not None:
            return joined
        gone = [value for value in values if isinstance(value, Escaped) and isinstance(value.home, Poison)]
        return gone[0] if gone else Escaped(self._result([slot.owner] * len(values)))

    def _fit_together(self, owner: Value, states: list[Value]) -> bool:
        """Whether one state of the container can stand for these."""
        if same_layout(owner, states):
            return True
        is_here = not any(isinstance(state, Escaped) for state in states)
        return is_here and self._trace.may_lack_keys(owner) and all(map(has_plain_keys, states))

    def _contents(self, owner: Value, states: list[Value], name: str) -> tuple[Value, ...]:
        given = [state for state in states if state is not UNSET]
        if same_layout(owner, given) and Entries not in map(type, given):
            return tuple(self._columns(states, name))
        return self._entries(states, common_order(given))

    def _optional_items(self, owner: Value, states: list[Value]) -> Pairs | None:
        """For a list that the arms have added objects to: what it held before, and then each arm's own items.

        In the graph, such objects could no longer be traced into. Tensors, numbers and modules lose nothing there.
        """
        if any(isinstance(state, Escaped) for state in states) or not self._trace.may_lack_items(owner):
            return None
        rows = [[item for _, item in state] if type(state) is Entries else list(state) for state in states]
        shared = min(map(len, rows))
        if not all(same(item, first) for row in rows for item, first in zip(row, rows[0][:shared])):
            return None
        added = [(index, item) for index, row in enumerate(rows) for item in row[shared:]]
        if Entries not in map(type, states) and not any(_is_object(split_bound(item)[1]) for _, item in added):
            return None
        columns = [[item if each == index else UNBOUND for each in range(len(rows))] for index, item in added]
        return entries_of((None, item) for item in (*rows[0][:shared], *(self.merge(each, "item") for each in columns)))

    def _entries(self, states: list[Value], keys: list[Value]) -> Pairs:
        tables: list[Value] = [state if state is UNSET else fitted(state, keys) for state in states]
        columns = {key: [table if table is UNSET else table.get(key, UNBOUND) for table in tables] for key in keys}
        return entries_of((key, self.merge(column, str(key))) for key, column in columns.items())

    def merge(self, values: list[Value], name: str) -> Value:
        """One value for these, one from each arm. The same values give the same object, so aliases stay aliases."""
        if all(same(value, values[0]) for value in values):
            return values[0]
        values = list(map(self._decided, self._arms, values))
        given = [value for value in values if value is not UNSET]
        if all(same(value, given[0]) for value in given):
            return given[0] if given else UNSET
        key = tuple(map(id, values))
        if key not in self._merged:
            self._merged[key] = (self._merge_different(values, name), values)
        return self._merged[key][0]

    def _decided(self, arm: Arm, value: Value) -> Value:
        """What the arm's tests have left of a value: `if cache is None` leaves None, and its `else` the cache."""

        def fact(key: FactKey) -> Value:
            return arm.value_in(PathFact(self._trace.path_facts, key))

        if type(value) is not Choice:
            return None if type(value) is GraphValue and fact((Known.IS_NONE, value.node)) is True else value
        selector, options = value.selector.node, value.options
        left = list(range(len(options))) if fact(selector) is UNBOUND else [fact(selector)]
        for test, outcomes in self._trace.option_tests.get(selector, ()):
            if (holds := fact(test)) is not UNBOUND and len(outcomes) == len(options):
                left = [index for index in left if outcomes[index] is holds] or left
        if len(left) in (1, len(options)):
            return options[left[0]] if len(left) == 1 else value
        kept = set(left)  # the selector keeps its meaning, so a possible option fills the place of each impossible one
        return Choice(
            value.selector, [options[at if at in kept else left[0]] for at in range(len(options))], value.sites
        )

    def _merge_different(self, values: list[Value], name: str) -> Value:
        if any(value is UNBOUND or type(value) is MaybeUnbound for value in values):
            flags, inner = zip(*map(split_bound, values))
            return join_bound(self.merge(list(flags), name), self.merge(list(inner), name), name)
        homes = [self._home(arm, value) for arm, value in zip(self._arms, values)]
        if any(home is not value for home, value in zip(homes, values)):
            return self.merge(homes, name)
        given = [value for value in values if value is not UNSET]
        first = given[0]
        if gone := [value for value in given if type(value) is Poison]:
            return gone[0]
        if all(type(value) is type(first) for value in given):
            if objects.is_plain_tuple(first) and all(len(value) == len(first) for value in given):
                return structures.like(first, self._columns(values, name))
            if structures.is_record(first) and self._can_unite(given):
                return self._unite(values, given, name)
        if all(_is_scalar(value) for value in given) or (GraphValue in map(type, given) and all(map(_is_flat, given))):
            return self._result(values)
        return self._choice(values, name)

    def _home(self, arm: Arm, value: Value) -> Value:
        while not isinstance(value, GraphValue) and type(value) not in LITERALS:
            change = arm.changes.get((id(value), "contents"))
            if change is not None and isinstance(change.after, Escaped):
                value = change.after.home
            elif change is None and id(value) in self._trace.homes and self._trace.entries(value) is None:
                value = self._trace.homes[id(value)]
            else:
                break
        return value

    def _columns(self, rows: list[Value], name: str) -> list[Value]:
        length = next(len(row) for row in rows if row is not UNSET)
        return [self.merge([row if row is UNSET else row[index] for row in rows], name) for index in range(length)]

    def _can_unite(self, given: list[Value]) -> bool:
        if isinstance(given[0], BaseException) or any(
            id(value) in self._taken or self._past.has(value) for value in given
        ):
            return False
        if not structures.is_container(given[0]):
            return True
        states = [self._trace.contents(value).read() for value in given]
        if type(given[0]) is dict:
            return self._fit_together(given[0], states) and not any(
                id(each) in self._trace.python.tables for each in given
            )
        return same_layout(given[0], states)

    def _unite(self, values: list[Value], given: list[Value], name: str) -> Value:
        """The first arm's object stands for all, and the others lead to it."""
        united = given[0]
        self._taken.update(map(id, given))
        for value in given:
            if id(value) in self._trace.twins:
                self._trace.twins.link((united, value), self._trace.twins[id(value)].poison)
        self._merged[tuple(map(id, values))] = (united, values)
        if structures.is_container(united):
            rows = [value if value is UNSET else self._trace.contents(value).read() for value in values]
            self.rewrites.append((self._trace.contents(united), self._contents(united, rows, name)))
        states: list[Value] = [value if value is UNSET else structures.attributes(value) for value in values]
        for attribute in dict.fromkeys(key for state in states if state is not UNSET for key in state):
            column = [state if state is UNSET else state.get(attribute, UNBOUND) for state in states]
            self.rewrites.append((Attribute(united, attribute), self.merge(column, attribute)))
        self.rewrites += [(self._trace.contents(other), Escaped(united)) for other in given if other is not united]
        return united

    def _result(self, values: list[Value]) -> Value:
        arguments: list[Output] = [UNSET] * len(self._staged.blocks)
        for arm, value in zip(self._arms, values):
            if type(value) is GraphValue or type(value) in LITERALS or value is UNSET:
                arguments[arm.index] = value.node if type(value) is GraphValue else value
            elif id(value) in arm.escaped:
                arguments[arm.index] = arm.escaped[id(value)][1]
            else:
                self.to_escape.append((arm, value))
        trace, test = self._trace, self._staged.test
        given = [as_argument(argument) for argument in arguments if argument is not UNSET]
        if self.to_escape:
            return GraphValue(self._staged.node, trace.tracer)  # a stand-in: this try is void
        if all(argument is given[0] for argument in given):
            return trace.value_of(given[0])
        are_opposite = len(arguments) == 2 and type(arguments[0]) is bool and arguments[1] is (not arguments[0])
        is_test = are_opposite and trace.values.is_a_without_guard(test, bool)
        if is_test and arguments[1]:
            return trace.value_of(test)
        if (optional := _tested_for_none(test, arguments)) is not None:
            return trace.value_of(optional)
        key = tuple((type(argument), repr(argument)) for argument in arguments)
        if key not in self._results:
            # A later branch on `not test` shows how the test came out, which one on a result would not.
            made = trace.compute(operator.not_, test) if is_test else trace.add_result(self._staged, arguments)
            self._results[key] = made
        return self._results[key]

    def _choice(self, values: list[Value], name: str) -> Value:
        """One of all the arms' options.

        A long list of options stays in front as it is, so that its selector needs no translating. Otherwise each of N
        branches that adds one option would list all the earlier ones in the graph.
        """
        choices = [value for value in values if type(value) is Choice and len(value.options) > _MOST_TRANSLATED]
        longest = max(choices, key=lambda choice: len(choice.options), default=None)
        options: list[Value] = [] if longest is None else list(longest.options)
        for value in [value for value in values if longest is None or value is not longest]:
            for option in value.options if type(value) is Choice else (value,):
                if option is not UNSET and _position(option, options) is None:
                    options.append(option)
        are_data = all(objects.is_data(option) and not isinstance(option, str) for option in options)
        if are_data and len(options) > _MOST_DATA_OPTIONS:
            return self._result(values)
        if len(options) > _MOST_OPTIONS:
            return poison(
                self._trace, f"{name} is one of more than {_MOST_OPTIONS} objects after a branch", self._staged.site
            )
        labels = (False, True) if len(options) == 2 else range(len(options))

        def label(option: Value) -> int:
            return labels[_position(option, options) or 0]

        selectors: list[Value] = []
        for arm, value in zip(self._arms, values):
            if longest is not None and value is longest:
                selectors.append(longest.selector)
            elif type(value) is Choice:
                with self._trace.inside(arm.block):
                    selector = self._trace.compute(ops.pick, tuple(map(label, value.options)), value.selector.node)
                self._trace.values.declare_one_of(selector.node, labels)
                selectors.append(selector)
            else:
                selectors.append(value if value is UNSET else label(value))
        sites = [site for value in values if type(value) is Choice for site in value.sites]
        return Choice(self._result(selectors), options, list(dict.fromkeys([*sites, self._staged.site])))


def _tested_for_none(test: Argument, arguments: list[Output]) -> fx.Node | None:
    """`x`, if these are the arms of `x if x is not None else None`."""
    if len(arguments) != 2 or not isinstance(test, fx.Node) or not calls(test, operator.is_, operator.is_not):
        return None
    if_none, otherwise = arguments[::-1] if test.target is operator.is_ else arguments
    is_same = test.args[1] is None and if_none is None and otherwise is test.args[0]
    return otherwise if is_same and isinstance(otherwise, fx.Node) else None


def _position(option: Value, options: list[Value]) -> int | None:
    if isinstance(option, (nn.Module, types.FunctionType)):  # only identity counts, which is quick to search for
        found: Iterable[bool] = map(operator.is_, options, itertools.repeat(option))
    else:
        found = map(same, options, itertools.repeat(option))
    return next(itertools.compress(itertools.count(), found), None)


def _is_object(value: Value) -> bool:
    return not objects.is_data(value) and not objects.holds_dynamic(value, kinds=nn.Module)


def _is_scalar(value: Value) -> bool:
    return (
        type(value) is GraphValue or isinstance(value, Tensor) or (type(value) in LITERALS and type(value) is not str)
    )


def _is_flat(value: Value) -> bool:
    """Whether nothing would be gained by keeping it apart from a graph value."""
    return _is_scalar(value) or isinstance(value, (str, np.generic, torch.Size))
