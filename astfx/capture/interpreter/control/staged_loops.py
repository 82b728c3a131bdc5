"""The While region of a loop. Its body is traced again until the templates of what it carries stop widening."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

from astfx import structures
from astfx.analysis.abstract import InferredType
from astfx.capture.builder import lifting, raising
from astfx.capture.builder.side_effects import discovery, write_through
from astfx.capture.interpreter.control import forks, loop_carry, merging
from astfx.capture.interpreter.control.activations import Activation
from astfx.capture.interpreter.control.forks import RESULT
from astfx.capture.interpreter.control.iterators import TracedIterator
from astfx.capture.interpreter.control.loop_carry import Carried, Fixed, Items, Template
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.blocks import Block, StagedRegion
from astfx.capture.state.journal import Attribute, Changes, Contents, Escaped, Flag, LastVariableStore, PathFact, Slot
from astfx.capture.state.loop_hints import LoopHints
from astfx.capture.state.values import UNBOUND, UNSET, GraphValue

_MOST_PASSES = 24


class RunningLoop(Protocol):
    """What the region needs of the loop that it goes on with."""

    activation: Activation
    source: TracedIterator
    going: Flag
    hints: LoopHints
    error: BaseException | None

    def test(self) -> Any: ...

    def iteration(self) -> Iterator[Any]: ...


class StagedLoop:
    def __init__(self, loop: RunningLoop, test: Any) -> None:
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

    def _move(self, container: Any) -> None:
        trace, contents = self._trace, self._trace.contents(container)
        lifting.move(trace, container)
        if not isinstance(contents.read(), Escaped):
            trace.journal.store(contents, Escaped(trace.constant(container)))

    def passes(self) -> Iterator[Any]:
        trace, activation, loop = self._trace, self._activation, self._loop
        met = 0 if loop.hints.is_staged_at_once else loop.hints.met  # earlier rounds may have run as Python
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
            if not self._widen(changes) and fits and self._facts_hold(initial, final):
                self._finish(staged, final, changes)
                return
        trace.unsupported("the values that a loop carries do not settle", sites=[self._site])

    def _flattened(self) -> list[tuple[Carried, Any]]:
        parts = [
            pair for slot, template in self._templates.values() for pair in loop_carry.flatten(template, slot.read())
        ]
        return [
            (template, value if value is UNSET else lifting.escape(self._trace, value)) for template, value in parts
        ]

    def _enter(self, staged: StagedRegion, initial: list[tuple[Carried, Any]]) -> None:
        trace, body, pending = self._trace, staged.blocks[0], iter(initial)

        def parameter(name: str) -> GraphValue:
            template, first = next(pending)
            value = trace.compute(_carried, name="carried")
            body.nodes.remove(value.node)
            body.parameters.append(value.node)
            trace.variable_names[value.node] = name
            is_like_first = template.has_facts and first is not UNSET
            trace.values.declare_carried(value.node, InferredType(template.kind, template.basis), first, is_like_first)
            return value

        self._write(parameter)

    def _write(self, take: Callable[[str], Any]) -> None:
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
        """Make the templates cover what a round did, and say whether the body has to be traced again."""
        trace, grew = self._trace, False
        for key, change in changes.items():
            slot, before, after = change
            if isinstance(slot, (Flag, LastVariableStore)) or slot.name is RESULT or discovery.is_memo(trace, change):
                continue
            if isinstance(slot, PathFact):
                if slot.read() is not UNBOUND:  # it was known before the loop, and does not hold for every round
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

    def _facts_hold(self, initial: list[tuple[Carried, Any]], final: list[tuple[Carried, Any]]) -> bool:
        doubted = {
            template
            for (template, first), (_, last) in zip(initial, final)
            if template.has_facts and template is not loop_carry.FLAG and first is not UNSET and last is not UNSET
            and not loop_carry.keeps_facts(self._trace, first, last)
        }  # fmt: skip
        for key, (slot, template) in self._templates.items():
            self._templates[key] = slot, loop_carry.without_facts(template, doubted) if doubted else template
        return not doubted

    def _finish(self, staged: StagedRegion, final: list[tuple[Carried, Any]], changes: Changes) -> None:
        trace, body = self._trace, staged.blocks[0]
        for parameter, (_, following) in zip(body.parameters, final):
            trace.values.declare_next(parameter, following)
        trace.add_region(staged)
        results = iter([trace.add_result(staged, [argument]) for _, argument in final])
        self._write(lambda name: next(results))
        for slot, before, after in changes.values():
            if slot.name is RESULT:  # read only if the last round set it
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
