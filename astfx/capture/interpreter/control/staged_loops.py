"""The While region of a loop. What it carries is found by tracing its body until nothing new changes: a fixpoint.

    total = 0
    while x.max() > 1:
        total = total + x
        x = x / 2
        if total.max() > 9:
            break

Each pass traces the body into a new block, undoes it, and widens the templates (`loop_carry`) of the slots it changed.

1. Nothing is carried yet, so the body sees `total` as 0. Both variables change, and get a `Carried` template.
2. Both are parameters of the block now. They end with values that their templates cover, so this pass is kept.

A further pass follows if a carried value turns out to change its type, rank or dtype, a container its length, or if the
body overturns a path fact. Templates only widen, so the passes come to an end.

The body ends by computing `again`: the loop's test where `going` is still true, and False on the paths that took a
`break` or `return`. The other flags need no template, since every iteration starts with all of them true. Those that
the body changes become further results, which tell the code after the loop how the last iteration ended.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Protocol

from astfx import structures
from astfx.analysis.abstract import InferredType
from astfx.capture.builder import lifting, raising
from astfx.capture.builder.side_effects import discovery, write_through
from astfx.capture.interpreter.control import forks, loop_carry, merging
from astfx.capture.interpreter.control.activations import Activation
from astfx.capture.interpreter.control.forks import RESULT, Truth
from astfx.capture.interpreter.control.iterators import TracedIterator
from astfx.capture.interpreter.control.loop_carry import Carried, Fixed, Items, Template
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.blocks import Block, Output, StagedRegion, as_argument
from astfx.capture.state.journal import Attribute, Changes, Contents, Escaped, Flag, LastVariableStore, PathFact, Slot
from astfx.capture.state.loop_hints import LoopHints
from astfx.capture.state.values import UNBOUND, UNSET, GraphValue
from astfx.value import Value

_MOST_PASSES = 24


class RunningLoop(Protocol):
    """What the region needs of the loop that it goes on with."""

    activation: Activation
    source: TracedIterator
    going: Flag
    hints: LoopHints
    error: BaseException | None

    def test(self) -> Truth: ...

    def iteration(self) -> Iterator[Value]: ...


class StagedLoop:
    def __init__(self, loop: RunningLoop, test: Truth) -> None:
        self._loop, self._activation, self._trace = loop, loop.activation, loop.activation.trace
        self._site = self._trace.site()
        self._test = lifting.operand(self._trace, test)
        self._gone = merging.poison(
            self._trace, "a variable holds different objects in different rounds of a staged loop", self._site
        )
        self._templates: dict[Hashable, tuple[Slot, Template]] = {}
        for position in loop.source.positions():
            self._templates[position.key] = position, loop_carry.carried_like(self._trace, position.value)
        self._follow_hints()

    def _follow_hints(self) -> None:
        """Start from what the last visit of this loop ended with."""
        trace, hints, variables = self._trace, self._loop.hints, self._activation.variables
        known = [(slot, hints.variables[slot.name]) for slot in variables if slot.name in hints.variables]
        if hints.attributes:  # an object that the last visit's caller made is gone
            alive = trace.provenance.reachable_now(trace.homes)
            known += [
                (slot, hint)
                for slot, hint in hints.attributes
                if id(slot.owner) not in trace.homes
                and (id(slot.owner) in alive or trace.provenance.is_outside(slot.owner))
            ]
        for slot in variables:
            if slot.name in hints.moved and structures.is_container(slot.read()):
                self._move(slot.read())
        for slot in hints.forgotten.values():
            trace.journal.store(slot, UNBOUND)
        for slot, hint in known:
            self._templates[slot.key] = slot, loop_carry.widen(trace, hint, slot.read())

    def _move(self, container: Value) -> None:
        trace, contents = self._trace, self._trace.contents(container)
        lifting.move(trace, container)
        if not isinstance(contents.read(), Escaped):
            trace.journal.store(contents, Escaped(trace.constant(container)))

    def passes(self) -> Iterator[Value]:
        """Yields the loop's target once for each pass, and leaves the region's results in the slots that it carries."""
        trace, activation, loop = self._trace, self._activation, self._loop
        met = 0 if loop.hints.is_staged_at_once else loop.hints.met  # earlier iterations may have run as Python
        for _ in range(_MOST_PASSES):
            loop.hints.met = met
            initial = self._flattened()
            staged = StagedRegion("while", [Block()], self._site, self._test, [argument for _, argument in initial])
            parent, outer = trace.block, activation.mark()
            forks.enter_staged(trace, self._site)
            trace.block = staged.blocks[0]
            self._enter(staged, initial)
            inner = activation.mark()
            yield from loop.iteration()
            error = self._end_iteration(staged)
            fits = error is None and all(
                loop_carry.widen(trace, each, slot.read()) is each for slot, each in self._templates.values()
            )
            final = self._flattened() if fits else []
            changes = trace.rewind(inner, trace.past(inner))
            trace.journal.rewind(outer)
            activation.touch()
            trace.block = parent
            trace.open_sites.pop()
            if error is not None:
                trace.errors.abandoned.append(changes)
                self._finish(staged, initial, {})
                return
            if not self._widen(changes) and fits and self._stay_like_first(initial, final):
                self._finish(staged, final, changes)
                return
        trace.unsupported("the values that a loop carries do not settle", sites=[self._site])

    def _flattened(self) -> list[tuple[Carried, Output]]:
        """What the carried slots hold now, as one node argument for each parameter of the body."""
        parts = [
            pair for slot, template in self._templates.values() for pair in loop_carry.flatten(template, slot.read())
        ]
        return [
            (template, value if value is UNSET else lifting.escape(self._trace, value)) for template, value in parts
        ]

    def _enter(self, staged: StagedRegion, initial: list[tuple[Carried, Output]]) -> None:
        trace, body, pending = self._trace, staged.blocks[0], iter(initial)

        def parameter(name: str) -> GraphValue:
            template, first = next(pending)
            value = trace.compute(_carried, name="carried")
            body.nodes.remove(value.node)
            body.parameters.append(value.node)
            trace.variable_names[value.node] = name
            is_like_first = template.is_like_first and first is not UNSET
            trace.values.declare_carried(
                value.node, InferredType(template.type, template.basis), as_argument(first), is_like_first
            )
            return value

        self._write(parameter)

    def _write(self, take: Callable[[str], Value]) -> None:
        for slot, template in self._templates.values():
            self._trace.journal.store(slot, loop_carry.instantiate(template, slot.name or "item", take, self._gone))

    def _end_iteration(self, staged: StagedRegion) -> BaseException | None:
        trace, activation, loop = self._trace, self._activation, self._loop
        error, loop.error = activation.join_deferred(loop.error), None
        try:
            if error is None:
                again = Flag(False, "again", trace.journal.clock)
                if activation.go_on_if(loop.going):
                    activation.set(again, loop.test())
                activation.join_deferred()
                staged.again = lifting.operand(trace, again.value)
                write_through.flush(trace)
        except BaseException as raised:
            if not is_models_own(raised):
                raise
            error = raised
        if error is not None:
            raising.record_raise(trace, error)
            staged.again = False
        return error

    def _widen(self, changes: Changes) -> bool:
        """Make the templates cover what an iteration did, and say whether the body has to be traced again."""
        trace, grew = self._trace, False
        for key, change in changes.items():
            slot, before, after = change
            if isinstance(slot, (Flag, LastVariableStore)) or slot.name is RESULT or discovery.is_memo(trace, change):
                continue
            if isinstance(slot, PathFact):
                if slot.read() is not UNBOUND:  # it was known before the loop, and does not hold for every iteration
                    trace.journal.store(slot, UNBOUND)
                    self._loop.hints.forgotten[key], grew = slot, True
                continue
            known = self._templates[key][1] if key in self._templates else Fixed(slot.read())
            if isinstance(slot, Contents) and not merging.same_layout(slot.owner, [before, after]):
                self._templates.pop(key, None)
                self._move(slot.owner)
                self._loop.hints.moved.update(
                    each.name for each in self._activation.variables if each.read() is slot.owner
                )
                grew = True
                continue
            wider = loop_carry.widen(trace, known, after)
            if wider is not known:
                self._templates[key], grew = (slot, wider), True
        for key, (slot, template) in list(self._templates.items()):
            if isinstance(slot, Contents) and (isinstance(slot.read(), Escaped) or not isinstance(template, Items)):
                del self._templates[key]
                grew = True  # this pass has counted its items among the carried values
        return grew

    def _stay_like_first(self, initial: list[tuple[Carried, Output]], final: list[tuple[Carried, Output]]) -> bool:
        """Whether each carried value keeps the rank and dtype of its first. Those that do not lose that claim."""
        doubted = {
            template
            for (template, first), (_, last) in zip(initial, final)
            if template.is_like_first and template is not loop_carry.FLAG and first is not UNSET and last is not UNSET
            and not loop_carry.is_like(self._trace, as_argument(first), as_argument(last))
        }  # fmt: skip
        for key, (slot, template) in self._templates.items():
            self._templates[key] = slot, loop_carry.unlike_first(template, doubted) if doubted else template
        return not doubted

    def _finish(self, staged: StagedRegion, final: list[tuple[Carried, Output]], changes: Changes) -> None:
        trace, body = self._trace, staged.blocks[0]
        for parameter, (_, following) in zip(body.parameters, final):
            trace.values.declare_next(parameter, as_argument(following))
        trace.add_region(staged)
        results = iter([trace.add_result(staged, [argument]) for _, argument in final])
        self._write(lambda name: next(results))
        for slot, before, after in changes.values():
            if slot.name is RESULT:  # read only if the last iteration set it
                trace.journal.store(slot, after)
            elif isinstance(slot, Flag) and slot is not self._loop.going and slot is not self._activation.running:
                staged.initial.append(before)
                with trace.inside(Block()):
                    body.parameters.append(trace.compute(_carried, name=slot.name).node)
                trace.journal.store(slot, trace.add_result(staged, [lifting.operand(trace, after)]))
        self._leave_hints()

    def _leave_hints(self) -> None:
        hints, own = self._loop.hints, {slot.key for slot in self._activation.variables}
        carried = [(slot, loop_carry.as_hint(template)) for slot, template in self._templates.values()]
        hints.variables = {slot.name: hint for slot, hint in carried if slot.key in own}
        hints.attributes = [(slot, hint) for slot, hint in carried if type(slot) is Attribute]


def _carried() -> None:
    """The target of a loop's parameter until assembly."""
