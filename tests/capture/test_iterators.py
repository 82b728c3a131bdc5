"""Generators and iterators, whose items are computed between the rounds of their consumer."""

import itertools
import types

import torch
from tqdm import tqdm

from tests.capture.comparing import POSITIVE, Cases, agree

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


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
