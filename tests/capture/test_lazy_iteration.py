"""Generators, `zip` and dict views hand over their items at the moments at which Python's do."""

import functools

import torch

from tests.capture.comparing import BATCHES, NEGATIVE, POSITIVE, Cases, agree, ramp, regions

case = Cases()

VALUES = ramp(4, start=-0.25)
# In the second and third call, an index after the deciding one is out of range. In the last, it is reached.
INDEXED = [(VALUES, torch.tensor(index)) for index in ([0, 2, 3], [2, 9], [0, 3, 9], [0, 1], [0, 9, 2])]


@case.on(*INDEXED)
def any_stops_at_its_item(x, index):
    return x + any(x[i] > 0 for i in index)


@case.on(*INDEXED)
def all_stops_at_its_item(x, index):
    return x + all(x[i] <= 0 for i in index)


@case.on(*INDEXED)
def next_stops_at_its_item(x, index):
    return next((x[i] for i in index if x[i] > 0), x.sum())


@case.on(*INDEXED)
def any_leaves_all_its_clauses(x, index):
    return x + any(x[i + shift] > 0 for shift in range(len(index)) for i in index)


@case.on(*INDEXED)
def any_leaves_an_unrolled_clause(x, index):
    return x + any(x[i * scale] > 0 for scale in (1, 5) for i in index)


@case
def next_picks_a_function(x):
    return next((function for function in (torch.sin, torch.cos) if function(x).sum() > 0), torch.tanh)(x)


@case
def next_of_pairs_that_may_have_none(x):
    found = next(((number, row) for number, row in enumerate(x) if row.sum() > 2), None)
    return x if found is None else found[1] * found[0]


@case
def next_raises_for_no_item(x):
    return next(row for row in x if row.sum() > 0)


@case.on(*INDEXED)
def any_leaves_clauses_that_unpack(x, index):
    return x + any(x[i + k] > 0 for k, _ in enumerate(index) for i, _ in zip(index, index))


@case
def any_draws_no_more_than_it_needs(x):
    return x + any(torch.rand_like(row).sum() > 2 for row in x)


@case.on(ramp(4, 2), -ramp(3, 2), ramp(5, 2, start=-1.0))
def next_leaves_a_shared_iterator_after_its_item(x):
    rows = iter(x)
    first = next((row for row in rows if row.sum() > 0), x[0])
    return first + sum(row for row in rows)


@case.on(*INDEXED)
def resumed_after_next(x, index):
    picks = (x[i] for i in index)
    return next(picks) + next(picks)


def _picks(x, index):
    for i in index:
        yield x[i]


@case.on(*INDEXED)
def break_before_a_failing_item(x, index):
    for pick in _picks(x, index):
        if pick > 0:
            break
    return pick


@case.on(*INDEXED)
def return_before_a_failing_item(x, index):
    for number, pick in enumerate(x[i] for i in index):
        if pick > 0:
            return pick * number
    return x.sum()


@case.on(*INDEXED)
def any_of_a_generator_function(x, index):
    return x + any(pick > 0 for pick in _picks(x, index))


@case.on(*INDEXED)
def zip_ends_before_a_failing_item(x, index):
    return x + sum(pick for _, pick in zip(range(1), _picks(x, index)))


@case.on(POSITIVE, notes=["specialized"], blind={"refused": "a generator with effects"})
def the_loop_reads_what_the_generator_counts(x):
    count, total = 0, 0

    def rows():
        nonlocal count
        for row in x:
            count += 1
            yield row

    for row in rows():
        total = total + row * count
    return total


@case.on(ramp(3, 2), notes=["specialized"], blind={"refused": "has run ahead"})
def an_iterator_is_used_after_a_generator_on_it(x):
    rows = iter(x)
    for doubled in (row * 2 for row in rows):
        break
    return doubled + next(rows)


def _changed_later(x):
    first = x.sum()
    yield first
    yield x.sum() - 1
    first.sub_(100)


@case
def max_compares_before_the_change(x):
    return max(_changed_later(x))


@case
def min_with_a_key_and_a_default(x):
    running = torch.zeros(4)
    return min((running.add_(row) * 1 for row in x if row.sum() > 0), key=lambda t: (t - running / 2).sum(), default=x)


@case
def max_of_no_items_raises(x):
    running = torch.zeros(())
    return max(running.add_(row.sum()) for row in x if row.sum() > 0)


@case
def sum_adds_before_the_change(x):
    running = torch.zeros(4)
    return sum(running.add_(row) for row in x)


@case
def reduce_combines_before_the_change(x):
    running = torch.zeros(4)
    return functools.reduce(lambda a, b: a * 0.5 + b, (running.add_(row) for row in x))


@case
def zip_calls_a_map_before_the_generator_after_it(x):
    pairs = zip(map(torch.rand_like, [x, x, x]), (torch.randn_like(x) for _ in range(2)))
    return [a - b for a, b in pairs]


@case.on(POSITIVE, notes=["specialized"], blind={"refused": "used again after a zip()"})
def zip_takes_an_extra_item(x):
    numbers = iter(range(20))
    for _ in zip(numbers, x):
        pass
    return x + next(numbers)


@case.on(ramp(2, 4), ramp(3, 4), ramp(1, 4), guards_fail=[2])
def zip_would_draw_for_a_dropped_item(x):
    return [noise + row for noise, row in zip(map(torch.rand_like, [x[0], x[0]]), x)]


@case.on(ramp(2, 4), ramp(3, 4), ramp(1, 4), guards_fail=[2])
def zip_would_not_ask_a_generator(x):
    return [noise + row for row, noise in zip(x, (torch.rand(4) for _ in range(2)))]


@case.on({"a": POSITIVE, "b": NEGATIVE})
def a_loop_over_values(table):
    return sum(value.sum() for value in table.values())


@case.on({"a": POSITIVE, "b": NEGATIVE})
def a_loop_over_values_sees_its_assignments(table):
    total = 0
    for value in table.values():
        table["b"] = value * 2
        total = total + value.sum()
    return total


@case.on({"a": POSITIVE, "b": NEGATIVE})
def a_loop_over_items_sees_an_update(table):
    total = 0
    for key, value in table.items():
        table.update(b=value * 2)
        total = total + value.sum() * len(key)
    return total


@case.each
def test_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_only_a_generator_that_is_left_early_gets_a_try_region():
    def to_the_end(x):
        total = 0
        for number, row in enumerate(row * 2 for row in x):
            total = total + row * number
        return total

    assert "Try" not in regions(agree(to_the_end, *BATCHES))
    assert "Try" not in regions(agree(any_stops_at_its_item, *INDEXED))
    assert "Try" in regions(agree(break_before_a_failing_item, *INDEXED))
