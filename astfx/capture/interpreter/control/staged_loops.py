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
body overturns a path fact. Templates only widen, so the passes come to an end. If the first pass fills an empty
structure, the region is put off until one iteration has run (`peeling`).

The body ends by computing `again`: the loop's test where `going` is still true, and False on the paths that took a
`break` or `return`. The other flags need no template, since every iteration starts with all of them true. Those that
the body changes become further results, which tell the code after the loop how the last iteration ended.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, NoReturn, Protocol

from astfx import structures
from astfx.analysis.abstract import InferredType
from astfx.capture.builder import lifting, raising
from astfx.capture.builder.side_effects import discovery, write_through
from astfx.capture.interpreter.control import forks, loop_carry, merging, peeling
from astfx.capture.interpreter.control.activations import Activation
from astfx.capture.interpreter.control.forks import RESULT, Truth
from astfx.capture.interpreter.control.iterators import TracedIterator
from astfx.capture.interpreter.control.loop_aliases import Aliases, Placed
from astfx.capture.interpreter.control.loop_carry import Carried, Fixed, Instantiator, Template, Widener
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.blocks import Block, Output, StagedRegion, as_argument
from astfx.capture.state.journal import (
    Attribute,
    Change,
    Changes,
    Contents,
    Escaped,
    Flag,
    LastVariableStore,
    PathFact,
    Slot,
)
from astfx.capture.state.loop_hints import LoopHints
from astfx.capture.state.provenance import Past
from astfx.capture.state.signals import Retrace
from astfx.capture.state.values import UNBOUND, UNSET, GraphValue, Poison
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


class Flat(NamedTuple):
    """What the carried slots hold: one node argument for each parameter of the body, and the objects taken apart."""

    leaves: list[tuple[Carried, Output]]
    objects: Placed


class StagedLoop:
    """With `may_peel`, it gives up after one pass if the loop is better peeled, and says so in the hints."""

    def __init__(self, loop: RunningLoop, test: Truth, may_peel: bool) -> None:
        self._loop, self._activation, self._trace = loop, loop.activation, loop.activation.trace
        self._site, self._may_peel = self._trace.site(), may_peel
        self._test = lifting.operand(self._trace, test)
        self._takes_apart = self._site not in self._trace.plan.whole_objects
        self._has_taken_apart = False
        self._gone = Poison(self._complain)
        self._causes: list[Poison] = []
        """What other constructs have poisoned, and this loop would have carried."""
        self._aliases = Aliases(self._trace.twins, self._gone)
        self._spoilt: dict[Hashable, Change] = {}
        """The objects from before the loop that an iteration poisons, since it changes a twin of theirs."""
        self._templates: dict[Hashable, tuple[Slot, Template]] = {}
        for position in loop.source.positions():
            self._templates[position.key] = position, loop_carry.carried_like(self._trace, position.value)
        self._follow_hints()

    def _complain(self) -> NoReturn:
        trace = self._trace
        if self._has_taken_apart:
            trace.plan.whole_objects.add(self._site)
            trace.signal(Retrace(f"the loop at {self._site} has to carry its objects whole"))
        if self._causes:  # such as an inner loop, which may yet carry its objects whole
            self._causes.pop().complain()  # only once, since that one may name this loop in turn
        reason = "a variable holds different objects in different rounds of a staged loop"
        merging.poison(trace, reason, self._site).complain()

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
        self._templates.update((slot.key, (slot, hint)) for slot, hint in known)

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
            initial = self._initial()
            staged = StagedRegion("while", [Block()], self._site, self._test, [each for _, each in initial.leaves])
            parent, outer, twins = trace.block, activation.mark(), dict(trace.twins)
            forks.enter_staged(trace, self._site)
            trace.block = staged.blocks[0]
            given = self._enter(staged, initial)
            inner = activation.mark()
            for _, made in given:  # they belong to the iteration, so what it does to them is not undone
                trace.provenance.new(made)
            yield from loop.iteration()
            error = self._end_iteration(staged)
            ends = {key: slot.read() for key, (slot, _) in self._templates.items()}
            final = self._flattened() if error is None and self._covers(ends) else None
            past = trace.past(inner)
            changes = trace.rewind(inner, past)
            trace.journal.rewind(outer)
            activation.touch()
            trace.block = parent
            trace.open_sites.pop()
            has_aliases = final is not None and self._note_aliases(final, given, past)
            trace.twins.clear()  # the twins that this pass has made are gone with it
            trace.twins.update(twins)
            if error is not None:
                trace.errors.abandoned.append(changes)
                self._finish(staged, initial, {})
                return
            if self._may_peel and any(peeling.settles_structure(trace, each) for each in changes.values()):
                loop.hints.is_peeled = True
                return
            self._may_peel = False
            grew = self._widen(changes, ends, past) or has_aliases
            if not grew and final is not None and self._stay_like_first(initial, final):
                self._finish(staged, final, changes)
                return
        trace.unsupported("the values that a loop carries do not settle", sites=[self._site])

    def _widened(self, widener: Widener, slot: Slot, template: Template, value: Value) -> Template:
        if isinstance(slot, Contents):
            wider = widener.widen_contents(template, slot.owner, value)
        else:
            wider = widener.widen(template, value)
        self._causes = self._causes or [each for each in widener.poisons if each is not self._gone]
        return wider

    def _covers(self, values: dict[Hashable, Value]) -> bool:
        widener = Widener(self._trace, self._takes_apart)
        return all(
            self._widened(widener, slot, template, values[key]) is template
            and not (isinstance(slot, Contents) and isinstance(values[key], Escaped))
            for key, (slot, template) in self._templates.items()
        )

    def _initial(self) -> Flat:
        """Lifting one value may move an object that another holds, so this goes on until all is covered."""
        widener = Widener(self._trace, self._takes_apart)
        while True:
            for key, (slot, template) in list(self._templates.items()):
                self._templates[key] = slot, self._widened(widener, slot, template, slot.read())
                if isinstance(slot, Contents) and self._templates[key][1] is loop_carry.GONE:
                    del self._templates[key]
            if (initial := self._flattened()) is not None:
                self._aliases.note_initial(initial.objects)
                return initial

    def _flattened(self) -> Flat | None:
        """None if that has moved an object which the templates take apart."""
        trace, objects = self._trace, Placed()
        leaves = [
            leaf
            for key, (slot, template) in self._templates.items()
            for leaf in loop_carry.flatten(trace, template, slot.read(), (key,), objects)
        ]
        lifted = [(template, value if value is UNSET else lifting.escape(trace, value)) for template, value in leaves]
        owners = [slot.owner for slot, _ in self._templates.values() if isinstance(slot, Contents)]
        if any(trace.home_of(each) is not each for each in (*owners, *(value for _, value in objects))):
            return None
        return Flat(lifted, objects)

    def _note_aliases(self, final: Flat, given: Placed, past: Past) -> bool:
        twins = [twin for _, value in final.objects for twin in self._trace.twins.of(value) if twin is not value]
        return self._aliases.note_final(final.objects, given, filter(past.has, twins))

    def _enter(self, staged: StagedRegion, initial: Flat) -> Placed:
        trace, body, pending = self._trace, staged.blocks[0], iter(initial.leaves)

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

        return self._write(parameter)

    def _write(self, take: Callable[[str], Value]) -> Placed:
        """Put the carried values in their slots, and give the objects that were made for that."""
        trace, instantiator = self._trace, Instantiator(self._trace, take, self._gone)
        for key, (slot, template) in self._templates.items():
            trace.journal.store(slot, instantiator.value(template, slot.name or "item", (key,)))
        for slot, _, poisoned in self._spoilt.values():
            if not isinstance(slot.read(), Escaped):
                trace.journal.store(slot, poisoned)
        self._has_taken_apart |= bool(instantiator.made)
        self._aliases.link(instantiator.made)
        return instantiator.made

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

    def _widen(self, changes: Changes, ends: dict[Hashable, Value], past: Past) -> bool:
        """Make the templates cover what an iteration did, and say whether the body has to be traced again."""
        trace, grew = self._trace, False
        known = dict(self._templates)
        for key, change in changes.items():
            slot, _, after = change
            if isinstance(slot, (Flag, LastVariableStore)) or slot.name is RESULT or discovery.is_memo(trace, change):
                continue
            if isinstance(slot, PathFact):
                if slot.read() is not UNBOUND:  # it was known before the loop, and does not hold for every iteration
                    trace.journal.store(slot, UNBOUND)
                    self._loop.hints.forgotten[key], grew = slot, True
                continue
            if isinstance(after, Escaped) and type(after.home) is Poison:
                self._spoilt[key], grew = change, True
                known.pop(key, None)
                self._templates.pop(key, None)
                continue
            ends[key] = after
            if key not in known and isinstance(slot, Contents):
                known[key] = slot, loop_carry.of_contents(trace, slot.owner, slot.read())
            known.setdefault(key, (slot, Fixed(slot.read())))
        widener = Widener(trace, self._takes_apart, past.has)
        wider = {
            key: (slot, found)
            for key, (slot, template) in known.items()
            if (found := self._widened(widener, slot, template, ends[key])) is not template or found is loop_carry.GONE
            if key not in self._templates or found is not template
        }
        replaced = self._newly_taken_apart(wider)
        for key, (slot, template) in wider.items():
            if id(slot.owner) in replaced:  # the next pass will change the object that stands for it
                continue
            self._templates[key] = slot, template
            if isinstance(slot, Contents) and template is loop_carry.GONE:
                del self._templates[key]
                self._move(slot.owner)
                self._loop.hints.moved.update(
                    each.name for each in self._activation.variables if each.read() is slot.owner
                )
        return grew or bool(wider)

    def _newly_taken_apart(self, wider: dict[Hashable, tuple[Slot, Template]]) -> set[int]:
        """The ids of the objects from before the loop that this pass has seen as they are, and the next will not."""
        objects, widener = Placed(), Widener(self._trace, self._takes_apart)
        for key, (slot, template) in wider.items():
            if key not in self._templates and template is not loop_carry.GONE:
                covering = self._widened(widener, slot, template, slot.read())
                loop_carry.flatten(self._trace, covering, slot.read(), (key,), objects)
        return {id(value) for _, value in objects}

    def _stay_like_first(self, initial: Flat, final: Flat) -> bool:
        """Whether each carried value keeps the rank and dtype of its first. Those that do not lose that claim."""
        doubted = {
            template
            for (template, first), (_, last) in zip(initial.leaves, final.leaves)
            if template.is_like_first and template is not loop_carry.FLAG and first is not UNSET and last is not UNSET
            and not loop_carry.is_like(self._trace, as_argument(first), as_argument(last))
        }  # fmt: skip
        for key, (slot, template) in self._templates.items():
            self._templates[key] = slot, loop_carry.unlike_first(template, doubted) if doubted else template
        return not doubted

    def _finish(self, staged: StagedRegion, final: Flat, changes: Changes) -> None:
        trace, body = self._trace, staged.blocks[0]
        for parameter, (_, following) in zip(body.parameters, final.leaves):
            trace.values.declare_next(parameter, as_argument(following))
        trace.add_region(staged)
        results = iter([trace.add_result(staged, [argument]) for _, argument in final.leaves])
        made = self._write(lambda name: next(results))
        if any(change.slot.name is RESULT for change in changes.values()):  # what it returns may hold these
            self._aliases.link([*made, *final.objects])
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
