"""Objects that a staged loop carries field by field, and first iterations that are peeled."""

import dataclasses

import pytest
import torch

from tests.capture.comparing import BATCHES, Cases, agree, operations, regions

by_fields, whole = Cases(), Cases()
OBJECT_NODES = {"rebuild", "setattr", "dict", "list"}


@dataclasses.dataclass
class State:
    h: object
    inner: object = None
    count: int = 0


def goes_on(state):
    return state.h.abs().max() > 0.5


@by_fields
def made_anew_in_each_iteration(x):
    state = State(x, State(x * 2))
    while goes_on(state):
        state = State(state.h / 2, State(state.inner.h + state.h), state.count + 1)
    return state.inner.h, state.count


@by_fields
def holds_an_object_that_only_changes(x):
    cache = State(x)
    state = State(x, cache)
    while goes_on(state):
        state.inner.h = torch.cat([state.inner.h, state.h])
        state = State(state.h / 2, state.inner)
    return cache.h, state.inner is cache


@by_fields
def aliases_that_are_only_read(x):
    first = last = state = State(x)
    while goes_on(state):
        last, state = state, State(state.h / 2)
    return first.h, last.h, state.h


@by_fields
def replaced_in_some_iterations(x):
    state = State(x, [State(x)])
    while goes_on(state):
        if state.h.sum() > 6:
            state = State(state.h - 1, [State(state.h)])
        state.h = state.h / 2
        state.inner[0].h = state.inner[0].h + 1
    return state.h, state.inner[0].h


@by_fields
def attribute_appears_in_some_iterations(x):
    state = State(x)
    while goes_on(state):
        state = State(state.h / 2)
        if state.h.sum() > 0:
            state.extra = state.h
    return getattr(state, "extra", x)


@by_fields
def dict_made_anew(x):
    table = {"h": x, "steps": 0}
    while table["h"].abs().max() > 0.5:
        table = {**table, "h": table["h"] / 2, "steps": table["steps"] + 1}
    return table["h"], table["steps"]


@by_fields.each
def test_fields_are_carried(model, calls, options):
    assert OBJECT_NODES.isdisjoint(operations(agree(model, *calls, **options)))


@whole
def changed_after_a_loop_that_may_not_run(x):
    first = state = State(x)
    while goes_on(state):
        state = State(state.h / 2)
    state.h = state.h + 100
    return first.h


@whole
def identity_is_tested(x):
    first = state = State(x)
    while goes_on(state):
        state = State(state.h / 2)
    return state is first


@whole
def two_variables_become_one_object(x):
    left, right = State(x), State(-x)
    while goes_on(left):
        right.h = right.h / 4
        left = right = State(left.h / 2)
    return left.h


@whole
def kept_or_replaced_and_then_changed(x):
    first = state = State(x)
    while goes_on(state):
        if state.h.sum() > 20:
            state = State(state.h)
        state.h = state.h / 2
    return first.h, state.h


@whole
def holds_its_last_version(x):
    state = State(x)
    while goes_on(state):
        state = State(state.h / 2, state)
    return state


@whole
def both_aliases_are_returned(x):
    first = state = State(x)
    while goes_on(state):
        state = State(state.h / 2)
    return first, state


@whole
def poisoned_by_an_earlier_loop(x):
    first = state = State(x)
    while goes_on(state):
        state = State(state.h / 2)
    state.h = state.h + 100
    for _ in range(x.shape[0] - 2):
        first = State(x * 3)
    return first.h


@whole.each
def test_object_whose_identity_matters(model, calls, options):
    assert "rebuild" in operations(agree(model, *calls, **options))


def past_starts_as_none(x, steps):
    past = None
    for _ in range(steps):
        x = x.tanh()
        past = ((x, -x),) if past is None else tuple((torch.cat([k, x]), v + x) for k, v in past)
    return x if past is None else past[0][0]


def keyword_appears(x, steps):
    def step(x, memory=None):
        return (x if memory is None else x + memory).tanh()

    inputs = {"x": x}
    for _ in range(steps):
        inputs["x"] = inputs["memory"] = step(**inputs)
    return inputs["x"]


def empty_cache_fills(x, steps):
    cache = []
    for _ in range(steps):
        x = x.tanh()
        if not cache:
            cache.append(State(x))
        cache[0].h = cache[0].h + x
    return x


def first_iteration_may_leave(x, steps):
    cache = State(None)
    for _ in range(steps):
        x = x.tanh()
        cache.h = x if cache.h is None else cache.h + x
        if cache.h.sum() < 0:
            break
    else:
        x = x + 10
    return x, cache.h


def number_becomes_a_tensor(x, steps):
    total, last = 0, None
    for _ in range(steps):
        last = x = x.tanh()
        total = total + x
    return total, last


@pytest.mark.parametrize(
    ("model", "bodies"),
    [
        (past_starts_as_none, 2),
        (keyword_appears, 2),
        (empty_cache_fills, 2),
        (first_iteration_may_leave, 2),
        (number_becomes_a_tensor, 1),
    ],
)
def test_first_iteration_is_peeled_only_for_a_structure(model, bodies):
    graph = agree(model, *zip(BATCHES, (3, 2, 0, 1)))
    assert operations(graph).count("tanh") == bodies
    assert regions(graph).count("While") == 1
