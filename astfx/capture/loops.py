"""One loop. It runs as Python until its test or an exit turns symbolic, and from there as a While region."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from astfx.capture import carrying, forks, hazards, lasting, lifting, merging, objects, raising
from astfx.capture.blocks import Block, Staged
from astfx.capture.carrying import Carried, Fixed, Items, Template
from astfx.capture.forks import RESULT
from astfx.capture.journal import Changes, Contents, Flag, Knowledge, Mark, Moved, Slot
from astfx.capture.limits import is_models_own
from astfx.capture.scopes import Construct, Scope
from astfx.capture.trace import Trace
from astfx.capture.values import UNBOUND, UNSET, GraphValue
from astfx.capture.walks import GeneratorWalk, Walk, walk

_MOST_PASSES = 24
_LONGEST_ROW = 1024


class While(Walk):
    """The rounds of a `while` statement."""

    bounded = False

    def __init__(self, test: Callable[[], Any]) -> None:
        self.has_next = test  # type: ignore[method-assign]

    def take(self) -> None:
        return None


class Loop(Construct, objects.Internal):
    def __init__(self, scope: Scope, source: Walk, orelse: bool = False) -> None:
        self.scope, self.source, self.orelse = scope, source, orelse
        clock = scope.trace.journal.clock
        self.going = Flag(True, "going", clock)
        self.unbroken = Flag(True, "unbroken", clock)
        self.may_end = False
        """Whether any path leaves the loop other than by `return`."""
        self.error: BaseException | None = None

    def holds(self) -> Iterable[Any]:
        return (self.source,)

    def takes(self, error: BaseException) -> bool:
        """An exception ends the round: only of one path, if a branch was deferred or the loop is staged."""
        scope = self.scope
        if not self.is_staged and scope.open[-1] is self:
            return False
        self.error = scope.join_deferred(error)
        if self.error is not None:
            scope.set(scope.running, False)
        return True

    def rounds(self) -> Iterator[Any]:
        scope, trace, source = self.scope, self.scope.trace, self.source
        scope.open.append(self)
        scope.loops.append(self)
        start, count, staged_rounds = len(trace.block.nodes), 0, 0
        before: tuple[Mark, int] | None = None
        while self.going.value is True or scope.go_on_if(self.going):
            scope.set(scope.running, True)
            first = (scope.mark(), len(trace.block.nodes)) if count == 0 and not source.bounded else None
            test = self._test()
            if before is None and source.ran_ahead():
                before = scope.mark(), start
            if test is False:
                scope.set(self.going, False)
                scope.join_deferred()
                break
            if (test is not True or scope.open[-1] is not self) and not source.bounded:
                yield from self._staged(test)
                break
            if test is not True:
                scope.set(self.going, test)
                scope.go_on_if(self.going)
            yield from self._round()
            self.error = scope.join_deferred(self.error)
            if self.error is not None:
                raise self.error
            if first is not None and type(self.going.value) is not bool and not self._is_specialized():
                trace.journal.rewind(first[0])  # the first round would only repeat the region's body
                del trace.block.nodes[first[1] :]
                scope.touch()
                yield from self._staged(self._test())
                break
            count, staged_rounds = count + 1, staged_rounds + (self.going.value is not True)
            if count > trace.options.max_nodes or staged_rounds > _LONGEST_ROW:
                trace.limit(f"a loop is still running after {count} rounds", fix="if it does end, raise max_nodes")
        self._finish(before)

    def _is_specialized(self) -> bool:
        return bool(self.scope.trace.plan.specialized) and self.scope.trace.site() in self.scope.trace.plan.specialized

    def _test(self) -> Any:
        try:
            test = forks.truth(self.scope.trace, self.source.has_next())
        except BaseException as error:
            if not is_models_own(error) or self.scope.open[-1] is self or self.scope.join_deferred(error):
                raise
            return False
        self.may_end |= test is not True
        return test

    def _round(self) -> Iterator[Any]:
        try:
            item = self.source.take()
        except BaseException as error:
            if not is_models_own(error) or not self.takes(error):
                raise
        else:
            yield item

    def _finish(self, before: tuple[Mark, int] | None) -> None:
        scope, trace = self.scope, self.scope.trace
        scope.join_deferred()
        scope.loops.pop()
        scope.close(self)
        if not self.may_end:
            for flag in scope.flags():
                scope.set(flag, False)
        scope.set(scope.running, scope.unreturned.value)
        if before is not None:  # a generator ran ahead of this loop's body, so it must not have missed anything
            shared = {name for names in self.source.ran_ahead() for name in names}
            changed = [
                change for change in trace.journal.touched_since(before[0]).values() if not objects.same(*change[1:])
            ]
            if any(change.slot.name in shared for change in changed) or hazards.writes_in(
                trace, trace.block.nodes[before[1] :]
            ):
                trace.limit(
                    "a loop with effects takes its items from a generator of unknown length",
                    fix="make it a list first",
                    sites=[trace.site()],
                )

    def _staged(self, test: Any) -> Iterator[Any]:
        if test is not False:
            self.is_staged = True
            self.scope.open.append(self)  # so that a round does not join a branch that is open around the region
            yield from _StagedLoop(self, test).passes()
            self.scope.open.pop()
            self.is_staged = False
        self.scope.set(self.going, False)


class _StagedLoop:
    def __init__(self, loop: Loop, test: Any) -> None:
        self._loop, self._scope, self._trace = loop, loop.scope, loop.scope.trace
        self._site = self._trace.site()
        self._test = lifting.operand(self._trace, test)
        self._gone = merging.lost(
            self._trace, "a variable holds different objects in different rounds of a staged loop", self._site
        )
        self._templates: dict[Hashable, tuple[Slot, Template]] = {}
        for position in loop.source.positions():
            self._templates[position.key] = position, carrying.carried_like(self._trace, position.value)
        hints = self._scope.hints.get(self._site, {})
        for slot in self._scope.variables:
            if slot.key in hints:
                self._templates[slot.key] = slot, carrying.widen(self._trace, hints[slot.key], slot.read())

    def passes(self) -> Iterator[Any]:
        trace, scope, loop = self._trace, self._scope, self._loop
        for _ in range(_MOST_PASSES):
            initial = self._flattened()
            staged = Staged("while", [Block()], self._site, self._test, [argument for _, argument in initial])
            parent, outer = trace.block, scope.mark()
            forks.enter_staged(trace, self._site)
            trace.block = staged.blocks[0]
            self._enter(staged, initial)
            inner = scope.mark()
            yield from loop._round()
            error = self._end_round(staged)
            fits = error is None and all(
                carrying.widen(trace, each, slot.read()) is each for slot, each in self._templates.values()
            )
            final = self._flattened() if fits else []
            changes = trace.rewind(inner, trace.past(inner))
            trace.journal.rewind(outer)
            scope.touch()
            trace.block = parent
            trace.open_sites.pop()
            if error is not None:
                trace.abandoned.append(changes)
                self._finish(staged, initial, {})
                return
            if not self._widen(changes) and fits and self._facts_hold(initial, final):
                self._finish(staged, final, changes)
                return
        trace.limit("the values that a loop carries do not settle", sites=[self._site])

    def _flattened(self) -> list[tuple[Carried, Any]]:
        parts = [
            pair for slot, template in self._templates.values() for pair in carrying.flatten(template, slot.read())
        ]
        return [
            (template, value if value is UNSET else lifting.escape(self._trace, value)) for template, value in parts
        ]

    def _enter(self, staged: Staged, initial: list[tuple[Carried, Any]]) -> None:
        trace, body, pending = self._trace, staged.blocks[0], iter(initial)

        def parameter(name: str) -> GraphValue:
            template, first = next(pending)
            value = trace.compute(_carried, name="carried")
            body.nodes.remove(value.node)
            body.parameters.append(value.node)
            trace.variable_names[value.node] = name
            trace.kinds.set(value.node, template.kind, template.presumed)
            if template.has_facts and first is not UNSET:
                trace.facts.like[value.node] = first
            else:
                trace.facts.forget(value.node)
            return value

        self._write(parameter)

    def _write(self, take: Callable[[str], Any]) -> None:
        for slot, template in self._templates.values():
            self._trace.journal.store(slot, carrying.instantiate(template, slot.name or "item", take, self._gone))

    def _end_round(self, staged: Staged) -> BaseException | None:
        trace, scope, loop = self._trace, self._scope, self._loop
        error, loop.error = scope.join_deferred(loop.error), None
        try:
            if error is None:
                again = Flag(False, "again", trace.journal.clock)
                if scope.go_on_if(loop.going):
                    scope.set(again, loop._test())
                scope.join_deferred()
                staged.again = lifting.operand(trace, again.value)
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
            if isinstance(slot, Flag) or slot.name is RESULT or lasting.is_memo(trace, change):
                continue
            if isinstance(slot, Knowledge):
                if before is not UNBOUND:
                    trace.journal.store(slot, UNBOUND)
                    grew = True
                continue
            known = self._templates[key][1] if key in self._templates else Fixed(slot.read())
            if isinstance(slot, Contents) and not merging.same_layout(slot.owner, [before, after]):
                self._templates.pop(key, None)
                lifting.move(trace, slot.owner)
                if not isinstance(slot.read(), Moved):
                    trace.journal.store(slot, Moved(trace.constant(slot.owner)))
                grew = True
                continue
            wider = carrying.widen(trace, known, after)
            if wider is not known:
                self._templates[key], grew = (slot, wider), True
        for key, (slot, template) in list(self._templates.items()):
            if isinstance(slot, Contents) and (isinstance(slot.read(), Moved) or not isinstance(template, Items)):
                del self._templates[key]
        return grew

    def _facts_hold(self, initial: list[tuple[Carried, Any]], final: list[tuple[Carried, Any]]) -> bool:
        doubted = {
            template
            for (template, first), (_, last) in zip(initial, final)
            if template.has_facts and template is not carrying.FLAG and first is not UNSET and last is not UNSET
            and not carrying.keeps_facts(self._trace, first, last)
        }  # fmt: skip
        for key, (slot, template) in self._templates.items():
            self._templates[key] = slot, carrying.without_facts(template, doubted) if doubted else template
        return not doubted

    def _finish(self, staged: Staged, final: list[tuple[Carried, Any]], changes: Changes) -> None:
        trace, body = self._trace, staged.blocks[0]
        trace.add_region(staged)
        results = iter([trace.add_result(staged, [argument]) for _, argument in final])
        self._write(lambda name: next(results))
        for slot, before, after in changes.values():
            if slot.name is RESULT:  # read only if the last round set it
                trace.journal.store(slot, after)
            elif isinstance(slot, Flag) and slot is not self._loop.going and slot is not self._scope.running:
                staged.initial.append(before)
                with trace.inside(Block()):
                    body.parameters.append(trace.compute(_carried, name=slot.name).node)
                trace.journal.store(slot, trace.add_result(staged, [lifting.operand(trace, after)]))
        self._scope.hints[self._site] = {
            key: carrying.as_hint(template) for key, (_, template) in self._templates.items()
        }


def _carried() -> None:
    """The target of a loop's parameter until assembly."""


def each(trace: Trace, iterable: Any) -> Iterator[Any]:
    """The rounds of a loop that has no variables and no exits, as in a comprehension."""
    return Loop(Scope(trace), walk(trace, iterable)).rounds()


def collect(trace: Trace, iterable: Any) -> Any:
    """`list(iterable)`: a new list, or a graph value if the length is not known."""
    value = trace.resolve(iterable)
    if type(value) in (list, tuple, range):
        return trace.ages.new(list(value))
    start = len(trace.block.nodes)
    source = walk(trace, value)
    if type(value) is GraphValue and not source.bounded and type(getattr(source, "stop", None)) is not int:
        trace.spare.update(node for node in trace.block.nodes[start:] if node.target is not operator.index)
        return lifting.spare(trace, list, value)
    if isinstance(source, GeneratorWalk):
        source.use = "all"
    items = trace.ages.new([])
    extend(trace, items, source)
    return trace.resolve(items)


def extend(trace: Trace, items: list[Any], iterable: Any) -> None:
    """Append item by item, since a generator may look at the list."""
    for item in each(trace, iterable):
        append(trace, items, item)


def append(trace: Trace, items: list[Any], item: Any) -> None:
    if trace.resolve(items) is not items:
        trace.call(items.append, item)
    else:
        trace.will_change(items)
        items.append(item)
