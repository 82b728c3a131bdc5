"""Regions: each arm is analysed under its own condition, and a loop's body until what it carries stops changing."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import sympy
from torch import fx
from torch.fx.node import Argument

from astfx.analysis.shapes import values
from astfx.analysis.shapes.facts import negated
from astfx.analysis.shapes.model_state import SETTING
from astfx.analysis.shapes.sizes import Symbols, Test, is_size
from astfx.analysis.shapes.state import Join, State
from astfx.analysis.shapes.values import NEVER, UNKNOWN, Abstract, NoAnswer, OneOf, Ref, Setting, TensorValue
from astfx.ir.regions import UNUSED, Checkpoint, If, Region, Switch, Transform, Try, While

_MOST_ITERATIONS = 8


class Walker(Protocol):
    """What the regions need of the interpreter."""

    symbols: Symbols
    premises: dict[fx.Node, int]
    carries: dict[fx.Node, tuple[Abstract, ...]]

    def argument(self, argument: Argument) -> Abstract: ...
    def truth(self, value: Abstract, state: State) -> Test: ...
    def run_inner(
        self, call: fx.Node, module: fx.GraphModule, operands: Sequence[Abstract], state: State
    ) -> Abstract: ...


def run_region(walker: Walker, call: fx.Node, region: Region, state: State) -> Abstract:
    args = [state.stored(walker.argument(each)) for each in call.args]
    graphs = list(region.graphs().values())
    if type(region) is If:
        return _branch(walker, call, graphs, args, state)
    if type(region) is Switch:
        index = args[0] if is_size(args[0]) else walker.symbols.fresh((0, len(graphs) - 1), 0)
        tests = [state.facts.compare(operator.eq, index, number) for number in range(len(graphs))]
        return _arms(walker, call, list(zip(tests, graphs)), args[1:], state)
    if type(region) is While:
        return _loop(walker, call, region, args, state)
    if type(region) is Try:
        return _attempt(walker, call, region, args, state)
    if type(region) is Checkpoint:
        return walker.run_inner(call, graphs[0], args, state)
    if type(region) is Transform:
        return _transform(walker, call, region, args, state)
    state.forget(args)
    return UNKNOWN


def _branch(walker: Walker, call: fx.Node, graphs: list[fx.GraphModule], args: list[Abstract], state: State) -> Any:
    test = walker.truth(args[0], state)
    arms = [(test, graphs[0]), (negated(test), graphs[1])]
    if type(args[0]) is not Setting:
        return _arms(walker, call, arms, args[1:], state)
    # A test of a dtype or of `training` may go the other way after `half()` or `train()`. Sizes that both arms agree
    # on hold then too. Where they have too little in common, the notes are those of the arm that is taken now.
    arms = arms if args[0].value else arms[::-1]
    serial, (taken, other) = len(walker.symbols.info), (state.fork(), state.fork())
    result = walker.run_inner(call, arms[0][1], args[1:], taken)
    other_result = walker.run_inner(call, arms[1][1], args[1:], other)
    if result is NEVER or other_result is NEVER:
        state.become(other if result is NEVER else taken)
        return other_result if result is NEVER else result
    join = Join(taken, other, state.facts, serial)
    join.takes_left_dtype = True
    joined = join.finish(result, other_result)
    if _vagueness(join.state.resolved(joined)) <= _vagueness(taken.resolved(result)):
        state.become(join.state)
        return joined
    state.become(taken)
    state.premises |= SETTING
    walker.premises[call] |= SETTING
    return result


def _vagueness(value: Abstract) -> int:
    """How many of the value's parts can have no note."""
    options = [part for part in values.walk(value) if type(part) is OneOf]
    with_tensors = [each for each in options if any(type(part) is TensorValue for part in values.walk(each))]
    return len(with_tensors) + sum(part is UNKNOWN for part in values.walk(value))


def _arms(
    walker: Walker, call: fx.Node, arms: list[tuple[Test, fx.GraphModule]], operands: list[Abstract], state: State
) -> Abstract:
    serial, outcomes = len(walker.symbols.info), []
    for test, graph in arms:
        if facts := state.facts.assume(test):
            inside = state.fork(facts)
            if (result := walker.run_inner(call, graph, _narrowed(call, graph, operands), inside)) is not NEVER:
                outcomes.append((result, inside, test))
    if not outcomes:
        return NEVER
    result, joined, test = outcomes[0]
    for other, inside, _ in outcomes[1:]:
        join = Join(joined, inside, state.facts, serial, test if len(outcomes) == 2 else None)
        result, joined = join.finish(result, other), join.state
    state.become(joined)
    return result


def _narrowed(call: fx.Node, arm: fx.GraphModule, operands: list[Abstract]) -> list[Abstract]:
    """In the arms of `if x is None`, an `x` that may be None or a tensor is one or the other."""
    test, is_negated = call.args[0], False
    while isinstance(test, fx.Node) and test.target is operator.not_:
        test, is_negated = test.args[0], not is_negated
    is_identity = isinstance(test, fx.Node) and (test.target is operator.is_ or test.target is operator.is_not)
    region = call.graph.owning_module.get_submodule(str(call.target))  # type: ignore[union-attr]
    if not isinstance(test, fx.Node) or not is_identity or test.args[1] is not None or type(region) is not If:
        return operands
    is_none = (arm is region.graphs()["then"]) == ((test.target is operator.is_) != is_negated)

    def narrowed(argument: Argument, value: Abstract) -> Abstract:
        if argument is not test.args[0] or type(value) is not OneOf:
            return value
        rest = tuple(option for option in value.options if option is not None)
        return None if is_none else rest[0] if len(rest) == 1 else OneOf(rest)

    return list(map(narrowed, call.args[1:], operands))


def _loop(walker: Walker, call: fx.Node, region: While, args: list[Abstract], state: State) -> Abstract:
    """Each round joins the carry with what the body makes of it. A size that differs becomes a symbol of its own."""
    count, serial, old_refs = region.carried, len(walker.symbols.info), list(state.heap)
    unused = call.meta.get(UNUSED, ())
    carry = tuple(NEVER if at in unused else each for at, each in enumerate(args[1 : count + 1]))
    first_test = walker.truth(args[0], state)
    if state.facts.assume(first_test) is None:
        return carry
    head = state.fork()

    def fixed() -> list[Abstract]:  # they are read anew, since the body may reshape one in place
        return [
            walker.argument(argument) if isinstance(argument, fx.Node) else value
            for argument, value in zip(call.args[count + 1 :], args[count + 1 :])
        ]

    def form() -> Hashable:
        return _form((carry, tuple(old_refs), tuple(fixed())), head, serial, set(old_refs))

    for iteration in range(_MOST_ITERATIONS + 1):
        if iteration == _MOST_ITERATIONS:
            head.forget((carry, tuple(old_refs)))
            carry = (UNKNOWN,) * count
        before, inside = form(), head.fork(head.facts.assume(first_test))
        walker.carries[call] = head.resolved(carry)
        result = walker.run_inner(call, region.graphs()["body"], [*carry, *fixed()], inside)
        if result is NEVER:
            break
        join = Join(head, inside, state.facts, serial, widens=True)
        carry, head = join.finish(carry, tuple(result[1:])), join.state
        if form() == before:
            break
    if state.facts.assume(negated(first_test)) is None:  # it runs at least once, so the body has the last word
        inside.facts = state.facts
        state.become(inside)
        return NEVER if result is NEVER else tuple(result[1:])
    state.become(head)
    return carry


def _form(value: Abstract, state: State, serial: int, old_refs: set[Ref]) -> Hashable:
    """Equal for values that differ only in which new symbols and which new objects they have."""
    symbols = state.facts.symbols
    numbers: dict[Hashable, Hashable] = {}

    def renamed(part: Abstract) -> Abstract:
        if type(part) is Ref:
            if part in numbers:
                return numbers[part]
            numbers[part] = part if part in old_refs else f"object {len(numbers)}"
            return numbers[part], renamed(state.opened(part))
        if type(part) is values.Real:
            return "float", renamed(part.ratio)
        if isinstance(part, sympy.Basic) and part is not values.VARIES and not symbols.is_older(part, serial):
            kind = (part.is_Symbol, state.facts.range(part)) if is_size(part) else None
            return numbers.setdefault(part, len(numbers)), kind
        return values.rebuilt(part, renamed)

    return values.key_of(renamed(value)), state.modes


def _attempt(walker: Walker, call: fx.Node, region: Try, args: list[Abstract], state: State) -> Abstract:
    """The body may stop anywhere, so nothing that it learns holds afterwards, and what it changes is unknown."""
    inside, changes = state.fork(), len(state.changes)
    result = walker.run_inner(call, region.graphs()["body"], args, inside)
    state.heap = inside.heap | state.heap
    state.forget(tuple(ref for ref in state.changes[changes:] if ref in state.heap))
    state.premises |= inside.premises
    return UNKNOWN, *((NEVER,) * region.results if result is NEVER else result)


def _transform(walker: Walker, call: fx.Node, region: Transform, args: list[Abstract], state: State) -> Abstract:
    arguments, operands = args[: region.arguments], args[region.arguments :]
    is_vmap = region.name == "vmap"
    names = ("in_dims", "out_dims") if is_vmap else ("argnums", "has_aux")
    first, second = ({**dict(zip(names, region.settings)), **region.options}.get(name, 0) for name in names)
    batch: list[Abstract] = []

    def without_batch(value: Abstract, dim: Any) -> Abstract:
        if dim is None:
            return value
        if type(value) is tuple:
            return tuple(map(without_batch, value, dim if type(dim) is tuple else [dim] * len(value)))
        if type(value) is not TensorValue or type(dim) is not int or not -value.rank <= dim < value.rank:
            state.forget(value)
            return UNKNOWN
        shape = list(value.shape)
        batch.append(shape.pop(dim))
        return value.sized(shape)

    def with_batch(value: Abstract, dim: Any) -> Abstract:
        if type(value) is tuple:
            return tuple(map(with_batch, value, dim if type(dim) is tuple else [dim] * len(value)))
        if type(value) is not TensorValue or type(dim) is not int or not batch:
            raise NoAnswer
        at = dim % (value.rank + 1)
        return value.sized((*value.shape[:at], batch[0], *value.shape[at:]))

    given = without_batch(tuple(arguments), first) if is_vmap else arguments
    result = walker.run_inner(call, region.graphs()["body"], [*given, *operands], state)
    if result is NEVER:
        return NEVER
    try:
        return (
            with_batch(result[0], second) if is_vmap else _derivative(region.name, result[0], given, first, second),
        )
    except NoAnswer:
        state.forget(result)
        return (UNKNOWN,)


def _derivative(name: str, result: Abstract, arguments: Sequence[Abstract], position: Any, has_aux: Any) -> Abstract:
    by = arguments[position] if type(position) is int else None
    if has_aux or type(by) is not TensorValue or type(result) is not TensorValue or by.dtype != result.dtype:
        raise NoAnswer
    orders = {"grad": 1, "grad_and_value": 1, "jacrev": 1, "jacfwd": 1, "hessian": 2}
    if name not in orders:
        raise NoAnswer
    derivative = result.sized(result.shape + by.shape * orders[name])
    return (derivative, result) if name == "grad_and_value" else derivative
