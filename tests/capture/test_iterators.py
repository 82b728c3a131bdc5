"""Generators and iterators, whose items are computed between the rounds of their consumer."""

import functools
import itertools
import types

import pytest
import torch
from torch import nn
from tqdm import tqdm

import astfx
from tests.capture.comparing import (
    POSITIVE,
    Cases,
    agree,
)

case = Cases()
TRACKED = POSITIVE.clone().requires_grad_()


@torch.no_grad()
def doublings(x):
    for _ in range(2):
        x = x * 2
        yield x


@case.on(TRACKED)
def generator_decorated_with_no_grad(x):
    return [step + x for step in doublings(x)]


@case
def stop_iteration_passes_through_an_inner_try(x):
    scales = iter([2])
    try:
        while True:
            try:
                x = x + 1
            except RuntimeError:
                raise
            else:
                x = x * next(scales)
    except StopIteration:
        return x


@case.on(TRACKED, refused="abandoned inside a `with` or `try`")
def generator_abandoned_inside_no_grad(x):
    def steps():
        with torch.no_grad():
            yield x + 1
            yield x * 2

    for step in steps():
        break
    return step + x


@case.on(refused="abandoned inside a `with` or `try`")
def generator_abandoned_before_its_finally(x):
    closed = []

    def steps():
        try:
            yield x
            yield x * 2
        finally:
            closed.append(True)

    for step in steps():
        break
    return step * len(closed)


@case.on(TRACKED, notes=["specialized"], blind={"refused": "a generator with effects yields under a condition"})
def generator_of_unknown_length_yields_inside_no_grad(x):
    def rows():
        for row in x:
            with torch.no_grad():
                yield row

    return [row * 2 for row in rows()]


@case.on(refused="takes its items from a generator of unknown length")
def loop_changes_an_object_that_its_generator_reads(x):
    def scaled(settings):
        for row in x:
            yield row * settings.scale

    settings, rows = types.SimpleNamespace(scale=1), []
    for row in scaled(settings):
        settings.scale += 1
        rows.append(row)
    return rows


@case.on(
    notes=["specialized"], guards_fail=[1, 2, 3], blind={"refused": "a generator with effects yields under a condition"}
)
def generator_yields_a_list_that_it_goes_on_filling(x):
    def prefixes():
        seen = []
        for row in x:
            seen.append(row)
            yield seen

    return [torch.stack(prefix) for prefix in prefixes()]


@case
def dropout_on_chunks_from_a_generator(x):
    def chunks():
        for start in range(0, len(x), 2):
            yield x[start : start + 2]

    return torch.cat([torch.dropout(chunk, 0.5, True) for chunk in chunks()])


@case
def zip_consumes_one_more_item_of_a_longer_iterator(x):
    activations = iter([torch.sin, torch.cos, torch.tanh, torch.exp])
    for activation, scale in zip(activations, [1, 2]):
        x = activation(x) * scale
    return next(activations)(x)


@case
def pairwise_over_rows(x):
    return [later - earlier for earlier, later in itertools.pairwise(x)]


@case
def progress_bar_around_a_loop(x):
    for _ in tqdm(range(3), disable=True):
        x = x * 2
    return x


@case.on(TRACKED)
def generator_that_is_closed_inside_no_grad(x):
    def steps():
        with torch.no_grad():
            yield x + 1
            yield x * 2

    source = steps()
    first = next(source)
    source.close()
    return first + x


@case
def progress_bar_that_is_updated(x):
    with tqdm(total=len(x), disable=True) as bar:
        for row in x:
            x = x + row
            bar.update()
    return x


@case.on(notes=["specialized"], guards_fail=[3], blind={"refused": "an item of a comprehension raises"})
def item_that_raises_under_a_filter(x):
    def reject():
        raise ValueError("too small")

    return sum((reject() for _ in range(2) if x.abs().max() < 0.1), x)


@case
class IteratorOnSelf(nn.Module):
    def __init__(self):
        super().__init__()
        self._scales = itertools.cycle([1, 2, 3])
        self._steps = (k for k in range(100))

    def forward(self, x):
        return x * next(self._scales) + next(self._steps)


@case.on(refused="an iterator that outlives the call is walked")
class LoopOverAnIteratorOnSelf(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = iter(range(100))

    def forward(self, x):
        for step in self.steps:
            return x * step


@case.on(refused="an iterator that outlives the call is walked")
class SliceOfAnIteratorOnSelf(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = itertools.count()

    def forward(self, x):
        return x * sum(itertools.islice(self.steps, 2))


@case
def iterator_tools(x):
    sizes = list(itertools.accumulate([len(x), 2, x.size(1)]))
    pairs = list(itertools.product([len(x), 1], repeat=2))
    return sizes, pairs, list(itertools.zip_longest([x], [1, 2])), list(itertools.chain.from_iterable([[x], [1]]))


@case.on(notes=["specialized"], guards_fail=[1, 2, 3], blind={"refused": "iterates over a value of unknown length"})
def iterator_tools_on_tensors(x):
    return list(itertools.pairwise(x)), list(itertools.combinations(range(len(x)), 2)), list(itertools.islice(x, 2))


@case.on(notes=["specialized"], guards_fail=[1, 2, 3], blind={"refused": "tests or converts must be known"})
def iterator_tools_that_test(x):
    values = [len(x), 2, 2, 3]
    return [key for key, _ in itertools.groupby(values)], list(itertools.takewhile(lambda v: v < 3, values))


@case
def one_iterator_twice(x):
    rows = iter(x)
    first = next(rows)
    return first, list(zip(rows, rows)), list(rows)


@case
def generator_is_lazy(x):
    y = x.clone()
    sums = (row.sum() for row in y)
    y += 1
    scale = 1
    scaled = (row * scale for row in x)
    scale = 5
    return list(sums), list(scaled), list(sums)


@case.on(
    notes=["specialized"],
    guards_fail=[1, 2, 3],
    blind={"refused": "takes its items from a generator of unknown length"},
)
def generator_sees_the_loop_body(x):
    total = torch.zeros(())
    for value in (row.sum() + total for row in x):
        total += value
    return total


@case.on(
    notes=["specialized"],
    guards_fail=[1, 2, 3],
    blind={"refused": "takes its items from a generator of unknown length"},
)
def map_sees_the_loop_body(x):
    for row in filter(lambda row: row.sum() > 0, x):
        x -= 3
    return x


@case
def coroutine(x):
    def averager():
        total = 0
        while True:
            total = total + (yield total)

    running = averager()
    next(running)
    running.send(x)
    return running.send(x * 2)


@case
class SendsToItsOwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self._steps = (k for k in range(100))

    def forward(self, x):
        return x * self._steps.send(None)


@case.on(refused="an iterator that outlives the call is walked")
class WalksItsOwnGenerator(SendsToItsOwnGenerator):
    def forward(self, x):
        return x * next(zip(self._steps, "a"))[0]


def _reusing(x):
    x = x.clone()
    for _ in range(3):
        yield x
        x.mul_(2)


@case
def generator_changes_what_it_yielded(x):
    return sum(_reusing(x)), functools.reduce(torch.maximum, _reusing(x), -x), sum(n / 4 for n in range(3))


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_a_sum_over_a_generator_of_unknown_length_that_reuses_its_tensor_is_refused():
    def reusing(x):
        for _ in range(len(x)):
            yield x
            x.mul_(2)

    with pytest.raises(astfx.TraceError, match="a generator with effects"):
        astfx.symbolic_trace(lambda x: sum(reusing(x)))
