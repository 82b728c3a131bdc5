"""Stages a branch: runs each arm from the same state, undoes it, and merges what the arms did.

    scale = 1
    if x.max() > 1:
        scale = x.max()
        seen.append(scale)

1. `Fork(trace, test)` sets a mark in the journal.
2. `enter(1)` sends new nodes to the first arm's block, and notes that the test holds there. The arm runs as Python.
3. `leave()` rewinds to the mark. `scale` and `seen` are as before, and the arm keeps a list of its changes.
4. `enter(0)` and `leave()` do the same for the missing `else`.
5. `join()` adds the region's node, and stores in each changed slot what `merging` makes of the arms' values.

An arm that was left can be entered again, which redoes its changes. An arm that raises ends in a node that raises, and
has no part in the merge. If only one arm survives, the test becomes a check and that arm's nodes follow it directly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import TypeAlias

from torch import Tensor, fx

from astfx.capture.builder import folding, lifting, raising
from astfx.capture.builder.side_effects import discovery, write_through
from astfx.capture.interpreter.control.merging import Arm, Merger
from astfx.capture.state import objects
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.blocks import RegionKind, StagedRegion
from astfx.capture.state.journal import Escaped, Flag, LastStore, Mark, PathFact, Slot
from astfx.capture.state.objects import same
from astfx.capture.state.signals import RunTimeError
from astfx.capture.state.trace import Known, Trace
from astfx.capture.state.values import UNBOUND, UNSET, Choice, GraphValue
from astfx.errors import Location
from astfx.structures import LITERALS
from astfx.value import Value

RESULT = "the result"
_DEEPEST_RECURSION = 12
_DEEPEST_NESTING = 80
_MOST_IMPLIED_FACTS = 16
_OUTCOMES = (Known.TRUTH, Known.IS_NONE)

Truth: TypeAlias = bool | GraphValue
"""The outcome of a test: known while tracing, or a graph value that has the same truth."""

Implied = dict[Hashable, tuple[Slot, Value, Value]]
"""For each slot, its merged value, and the value that it has on the one path where some flag is still True."""


def enter_staged(trace: Trace, site: Location | None) -> None:
    """Note that a region begins at this line. The caller pops `trace.open_sites` when it ends."""
    if trace.open_sites.count(site) >= _DEEPEST_RECURSION or len(trace.open_sites) >= _DEEPEST_NESTING:
        trace.unsupported(
            "a function calls itself under a condition that depends on the inputs",
            fix="write the recursion as a while loop",
            sites=[site] if site in trace.open_sites else [],
        )
    trace.open_sites.append(site)


class Fork:
    """Arm i runs when the selector is i; of two arms, arm 1 runs when it is true.

    `touch` journals the variables that an arm may assign directly.
    """

    def __init__(
        self,
        trace: Trace,
        selector: GraphValue,
        count: int = 2,
        touch: Callable[[], None] | None = None,
        mark: Mark | None = None,
    ) -> None:
        self._trace, self.selector, self._touch = trace, selector.node, touch
        if mark is None:
            trace.prepare_for_error()  # a tensor may have no truth
        self._site, self._stack_trace = trace.site(), trace.stack_traces.current()
        enter_staged(trace, self._site)
        self._parent = trace.block
        self._mark = mark or trace.journal.mark()
        self._past = trace.past(self._mark)
        self._restored: list[tuple[Slot, Value, Value]] = []
        self._entered: set[int] = set()
        self.arms = [Arm(index) for index in range(count)]
        self.current: Arm | None = None

    def enter(self, index: int) -> None:
        """Start an arm, or go on with one that was left."""
        trace = self._trace
        arm = self.current = self.arms[index]
        trace.block = arm.block
        if self._touch is not None:
            self._touch()
        trace.journal.redo(arm.changes.values())
        if index not in self._entered:
            self._entered.add(index)
            if len(self.arms) == 2:
                folding.learn_truth(trace, self.selector, bool(index))
            else:
                trace.learn(self.selector, index)
        if index == 1:
            for slot, merged, precise in trace.implied.get(self.selector, {}).values():
                if same(slot.read(), merged):
                    trace.journal.store(slot, precise)
                    self._restored.append((slot, merged, precise))

    def leave(self, error: BaseException | None = None) -> None:
        """Undo the current arm and keep its changes. `error` is the model's exception that ended it, if one did."""
        trace, arm = self._trace, self.current
        assert arm is not None
        write_through.flush(trace)
        if error is not None:
            raising.record_raise(trace, error)
        for slot, merged, precise in self._restored:
            if not isinstance(slot, Flag) and same(slot.read(), precise):
                trace.journal.store(slot, merged)
        self._restored = []
        changes = trace.rewind(self._mark, self._past)
        arm.changes = {key: change for key, change in changes.items() if not discovery.is_memo(trace, change)}
        arm.error = error
        if error is not None:
            trace.errors.abandoned.append(arm.changes)
        trace.block, self.current = self._parent, None

    def run(self, index: int, action: Callable[[], object]) -> None:
        self.enter(index)
        try:
            action()
        except BaseException as error:
            if not is_models_own(error):
                raise
            self.leave(error)
        else:
            self.leave()

    def join(self) -> None:
        """Go on after the branch. If every arm raises, so does this."""
        trace = self._trace
        survivors = [arm for arm in self.arms if arm.error is None]
        if len(survivors) > 1:
            self._merge(survivors)
        elif survivors:
            self._only(survivors[0])
        else:
            self._region()
        trace.open_sites.pop()
        if not survivors:
            raise RunTimeError(None)

    def try_join(self) -> RunTimeError | None:
        """Like `join`, but give the error instead of raising it."""
        try:
            self.join()
        except RunTimeError as error:
            return error
        return None

    def _region(self) -> StagedRegion:
        kind: RegionKind = "if" if len(self.arms) == 2 else "switch"
        staged = StagedRegion(kind, [arm.block for arm in self.arms], self._site, self.selector)
        self._trace.add_region(staged)
        staged.node.meta["stack_trace"] = self._stack_trace
        return staged

    def _only(self, survivor: Arm) -> None:
        """The other arms raise, so this one's nodes can follow the test, outside any region."""
        trace, nodes = self._trace, survivor.block.nodes
        survivor.block.nodes = []
        other = self.arms[not survivor.index]
        if len(self.arms) > 2 or not raising.record_as_check(trace, self.selector, bool(other.index), other.block):
            self._region()
        trace.block.nodes += nodes
        trace.journal.redo(survivor.changes.values())

    def _merge(self, arms: list[Arm]) -> None:
        trace, staged = self._trace, self._region()
        while True:  # an object can escape only inside its own arm, and the merge then starts again
            merger = Merger(trace, staged, arms, self._past)
            slots = {key: change.slot for arm in arms for key, change in arm.changes.items()}
            ordered = sorted(slots.values(), key=lambda slot: slot.name is not RESULT)
            merged = {slot.key: (slot, merger.slot(slot)) for slot in ordered}
            if not merger.to_escape:
                break
            for arm in {arm: None for arm, _ in merger.to_escape}:
                self.enter(arm.index)
                for value in [value for owner, value in merger.to_escape if owner is arm]:
                    arm.escaped[id(value)] = (value, lifting.escape(trace, value))
                self.leave()
        implied = self._implications(arms, merged)
        for slot, value in merger.rewrites:
            slot.write(value)
        for slot, value in merged.values():
            trace.journal.store(slot, value)
        trace.implied.update(implied)

    def _implications(self, arms: list[Arm], merged: dict[Hashable, tuple[Slot, Value]]) -> dict[fx.Node, Implied]:
        """For each merged flag that only one arm leaves true: what the other slots held in that arm.

        A later branch on the flag is on that arm's path again, and can use those values in place of the merged ones. So
        the code after an early `return` still sees plain values. What the arm's own flag implied is carried along.
        """
        found: dict[fx.Node, Implied] = {}
        for flag, value in merged.values():
            live = [arm for arm in arms if arm.value_in(flag) is not False] if isinstance(flag, Flag) else []
            if len(live) != 1 or type(value) is not GraphValue or value.node in found:
                continue
            arm = live[0]
            implied = {key: (slot, after, arm.value_in(slot)) for key, (slot, after) in merged.items()}
            own = arm.value_in(flag)
            inherited = self._trace.implied.get(own.node, {}) if type(own) is GraphValue else {}
            for key, (slot, inner, precise) in _worth_carrying(inherited).items():
                if same(arm.value_in(slot), inner):
                    implied[key] = (slot, merged[key][1] if key in merged else inner, precise)
            found[value.node] = {
                key: entry
                for key, entry in implied.items()
                if not isinstance(entry[0], LastStore)
                and not isinstance(entry[1], Escaped)
                and not same(entry[1], entry[2])
            }
        return found


def _worth_carrying(implied: Implied) -> Implied:
    """What a flag passes on to the next one in a row of exits. The newest entries come first.

    Each exit leaves a flag of its `if` and the outcome of its test behind. Passing all of those on would make N exits
    cost N * N. Forgetting an old outcome is safe: at worst the same test is staged again.
    """
    outcomes = [key for key, (slot, _, _) in implied.items() if _is_outcome(slot)]
    dropped = set(outcomes[_MOST_IMPLIED_FACTS:])
    return {
        key: entry
        for key, entry in implied.items()
        if key not in dropped and not (isinstance(entry[0], Flag) and entry[0].is_retired)
    }


def _is_outcome(slot: Slot) -> bool:
    key = slot.entry if type(slot) is PathFact else None
    return isinstance(key, fx.Node) or (type(key) is tuple and key[0] in _OUTCOMES)


def _staged_value(
    trace: Trace, selector: GraphValue, actions: list[Callable[[], Value]], order: Iterable[int]
) -> Value:
    result = Flag(UNSET, RESULT, trace.journal.clock)
    fork = Fork(trace, selector, len(actions))
    for index in order:
        fork.run(index, lambda index=index: trace.journal.store(result, actions[index]()))  # type: ignore[misc]
    fork.join()
    return result.value


def branch(trace: Trace, test: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """`then() if test else otherwise()`"""
    test = truth(trace, test)
    if type(test) is bool:
        return then() if test else otherwise()
    return _staged_value(trace, test, [otherwise, then], (1, 0))


def over_options(trace: Trace, choice: Choice, use: Callable[[Value], Value]) -> Value:
    """`use(choice)`, with one arm for each of its options."""
    decided = folding.decide(trace, choice)
    if type(decided) is not Choice:
        return use(decided)
    outcomes: list[Value] = [None] * len(decided.options)

    def run(index: int) -> Value:
        outcomes[index] = use(decided.options[index])
        return outcomes[index]

    indices = range(len(outcomes))
    result = _staged_value(trace, decided.selector, [functools.partial(run, index) for index in indices], indices)
    if type(result) is GraphValue and all(type(outcome) is bool for outcome in outcomes):
        trace.option_tests.setdefault(decided.selector.node, []).append((result.node, outcomes))
    return result


def truth(trace: Trace, value: Value) -> Truth:
    """What `if value:` tests. It folds where it can, which may add a guard, and enters `__bool__` or `__len__`."""
    if type(value) in LITERALS:
        return bool(value)
    value = trace.resolve(value, keeps_optional_keys=True)
    if type(value) is Choice:
        return truth(trace, over_options(trace, value, lambda option: truth(trace, option)))
    if isinstance(value, Tensor):
        value = trace.value_of(lifting.tensor(trace, value))
    if type(value) is GraphValue:
        return folding.truth_of_graph_value(trace, value)
    trace.python.note_measured(value)
    for name in ("__bool__", "__len__"):
        method = objects.class_attribute(type(value), name)
        if method is not UNBOUND:
            return truth(trace, trace.call(method, value))
    return True
