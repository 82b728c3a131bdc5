"""Branches, loops and exits that depend on the inputs.

PYTEST_DONT_REWRITE, since the messages of the models' own assertions are compared.
"""

import itertools
import math

import pytest
import torch
from torch import nn

from tests.capture.comparing import (
    BATCHES,
    MIXED,
    NEGATIVE,
    POSITIVE,
    Cases,
    agree,
    defined,
    operations,
    ramp,
    regions,
)

case = Cases()
COUNTS = [(POSITIVE, 3), (NEGATIVE, 0), (MIXED, 1), (MIXED, 6), (POSITIVE, -1)]


@case
def elif_chain(x):
    if x.sum() > 10:
        y = x * 2
    elif x.sum() < -10:
        y = x - 1
    elif x.size(0) == 1:
        y = x.exp()
    else:
        y = -x
    return y


@case
def arms_of_different_types(x):
    if x.sum() > 10:
        return x, [1]
    return None if x.sum() < -10 else {"rows": len(x)} if len(x) > 1 else "one"


@case
def logic_gives_its_operands(x):
    n = x.size(0) - 2
    return n and x, n or "none", not n, (x.sum() > 0 and x.max()) or x.min()


@case
def logic_short_circuits(x):
    return x.size(0) > 2 and x[2].sum() < 0, x.size(0) < 5 or x[4, 0].item()


@case
def comparison_chain(x):
    return x + 1 if 1 < x.size(0) <= 3 != x.size(1) else x - 1


@case
def match_on_sizes(x):
    match x.shape:
        case (1, _):
            return x[0]
        case (2 | 3 as rows, columns) if x.sum() > 0:
            return x * rows + columns
        case (rows, *rest):
            return rows, rest


@case
def match_on_classes(x):
    match {"value": x if x.sum() > 0 else len(x), "other": 1}:
        case {"value": int(n), **rest}:
            return n, rest
        case {"value": torch.Tensor(shape=shape)}:
            return shape


@case
def assertion(x):
    assert x.sum() > 0, f"a sum of {x.sum():.2f} over {x.shape}"
    assert len(x) != 1
    return x


class ShapeError(ValueError):
    def __init__(self, rows, limit):
        super().__init__(f"{rows} rows, but at most {limit}")


@case
def raises(x):
    if len(x) > 4:
        raise ShapeError(len(x), 4)
    if x.sum() < 0:
        raise KeyError("negative", len(x))
    if len(x) == 1:
        raise NotImplementedError
    return x


@case
def while_with_counter(x):
    steps = 0
    while x.abs().max() > 0.5:
        x, steps = x / 2, steps + 1
    return x, steps


@case
def while_true(x):
    while True:
        x = x.abs() * 2
        if x.sum() > 100:
            return x


@case.on(*COUNTS)
def range_with_exits(x, n):
    for i in range(n):
        if i == 1:
            continue
        if i > 3:
            break
        x = x + i
    else:
        x = -x
    return x


@case.on(*COUNTS)
def loop_variable_after_the_loop(x, n):
    for i in range(n, 0, -2):
        x = x * i
    return x, i


@case
def while_else(x):
    n = len(x)
    while n:
        n -= 1
        if x[n].sum() > 8:
            break
    else:
        return None
    return n


@case
def over_rows(x):
    total = 0
    for i, (a, b) in enumerate(zip(x, reversed(x)), 1):
        total = total + i * a * b.flip(0)
    return total


@case
def over_a_shape(x):
    product = 1
    for size in reversed(x.shape):
        product = product * 10 + size
    return product


@case.on(([POSITIVE, NEGATIVE],), ([MIXED, POSITIVE],))
def over_a_list(xs):
    return [x.sum() * i for i, x in enumerate(xs) if x.sum() > 0]


@case
def strict_zip(x):
    return [a * b for a, b in zip(x, (1, 2), strict=True)][-1] if len(x) == 2 else [a for a, _ in zip(x, "abc")]


@case
def comprehensions(x):
    rows = [row * k for row in x if row.sum() > 0 for k in range(len(x))]
    return rows, {i: row.max() for i, row in enumerate(x)}, {int(v) for v in x[0]}, tuple(r.min() for r in x)


@case
def walrus_in_comprehension(x):
    last = None
    return [last for row in x if (last := row.sum()) > 0], last


@case
def return_from_nested_loops(x):
    for i in range(x.size(0)):
        for j in range(x.size(1)):
            if x[i, j] < -2:
                return i, j
            if j > i:
                break
    return -1


@case
def static_loop_with_staged_exit(x):
    for scale in (2, 3, 4):
        x = x * scale
        if x.sum() > 50:
            break
    return x, scale


@case
def swapped_in_a_loop(x):
    a, b, c = x, x + 1, None
    for _ in range(len(x)):
        a, b, c = b, a, a
    return a, b, c


@case
def generator_with_branch(x):
    def pieces():
        yield x
        if x.sum() > 0:
            yield x * 2
        for row in x:  # noqa: UP028
            yield row

    return sum(piece.sum() for piece in pieces())


@case
def first_match(x):
    return next((i for i, row in enumerate(x) if row.sum() > 6), None)


@case
def counting_for_ever(x):
    for i in itertools.count():
        if (x.abs() * i).sum() > 30:
            return i


@case
def closure_written_in_an_arm(x):
    total = 0

    def add(value):
        nonlocal total
        if value > 0:
            total += value

    for row in x:
        add(row.sum())
    return total


@case
class ChosenFromList(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(4, 2), nn.Tanh(), nn.Sequential(nn.Linear(4, 3), nn.ReLU())])

    def forward(self, x):
        return self.heads[int(x.sum() > 0)](x), self.heads[-(len(x) % 3)](x)


@case.on((POSITIVE, "a"), (POSITIVE, "a"), (MIXED, "a"))
class ChosenFromDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 2), "b": nn.Linear(4, 3)})

    def forward(self, x, task):
        return self.heads[task](x), self.heads["a" if len(x) > 2 else "b"](x)


@case
def callable_picked_in_an_arm(x):
    if x.sum() > 0:
        f = torch.sin
    else:
        f = lambda v: v + x
    return f(x) * f(x + 1)


@case
class AdaptiveDepth(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        for depth, layer in enumerate(self.layers):
            x = x + layer(x)
            if x.abs().max() > 4:
                break
        return x, depth


@case.on(ramp(3, 2, 4), ramp(1, 5, 4), ramp(6, 1, 4))
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 3)

    def forward(self, x):
        state, outputs = None, []
        for t in range(x.size(0)):
            state = self.cell(x[t], state)
            outputs.append(state[0])
        return torch.stack(outputs), state


@case
def list_that_a_loop_changes_and_replaces(x):
    rows, totals = [x], [0]
    for row in x:
        rows[0] = row * 2
        rows = [row]
        totals[0] += 1
    return rows, totals


@case
def size_of_a_variable_that_an_early_return_leaves_unset(x):
    for row in x:
        if row.sum() < 0:
            return 0
        y = row * 2
    if len(x) > 2:
        return 1
    return y.size(0)


@case
def truth_changes_in_place(x):
    flag = x.sum() > 0
    first = 1 if flag else 2
    flag.logical_not_()
    return first, 1 if flag else 2


@case
def truth_of_a_list_changes(x):
    items = [row for row in x if row.sum() > 0]
    first = 1 if items else 2
    items.clear()
    return first, 1 if items else 2, len(items)


@case
def operands_run_once_or_not_at_all(x):
    a = 0 < x.add_(1).sum() < 30
    b = x.sum() > 25 and x.mul_(2).sum() > 0
    return a, b, x.sum() > 0 or x.sub_(3)


@case
def bound_on_one_arm(x):
    if x.sum() > 0:
        y = x * 2
    if len(x) > 2:
        return x
    return y


@case
def read_while_unbound(x):
    if x.sum() > 0:
        y = x * 2
    return y


@case
def guarding_against_nan(x):
    y = x.log()
    if torch.isnan(y).any() or not math.isfinite(y.sum()):
        print("not finite:", y.shape)
        y[y != y] = 0
    return y


@case
def finally_overrides(x):
    def inner():
        try:
            assert x.sum() > 0
            return 1
        finally:
            if len(x) > 2:
                return 2

    return inner()


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_static_loops_unroll():
    def model(x):
        for i in range(3):
            x = x.sin() if i % 2 else x.cos()
        return x

    assert operations(agree(model)) == ["cos", "sin", "cos"]


def test_without_an_example_a_list_may_have_any_length():
    agree(over_a_list, ([POSITIVE],), ([],), (list(BATCHES),), ((MIXED, POSITIVE),), example=False)


def test_without_an_example_a_key_may_be_any():
    agree(ChosenFromDict, (POSITIVE, "a"), (POSITIVE, "b"), (POSITIVE, "c"), example=False)


@pytest.mark.parametrize("example", [True, False])
def test_thirty_levels_of_branches(tmp_path, example):
    lines = [f"{' ' * level}if n > {level}:\n{' ' * level} x = x + {level}\n" for level in range(1, 31)]
    model = defined(tmp_path, f"def model(x, n):\n{''.join(lines)} return x\n")
    assert len(regions(agree(model, *[(POSITIVE, n) for n in (0, 7, 30, 31)], example=example))) == 30


def test_thirty_levels_of_branches_and_loops(tmp_path):
    heads = ["if n > {0}:", "for i{0} in range(min(n - {0}, 1)):"]
    lines = [f"{' ' * k}{heads[k % 2].format(k)}\n{' ' * k} x = x + {k}\n" for k in range(1, 31)]
    model = defined(tmp_path, f"def model(x, n):\n{''.join(lines)} return x\n")
    assert len(regions(agree(model, *[(POSITIVE, n) for n in (0, 7, 30, 31)]))) == 30


@pytest.mark.parametrize("arm", ["x = x + {0}", "return x + {0}"])
@pytest.mark.parametrize("test", ["n == {0}", "x.sum() < {0}"])
def test_two_hundred_elif_arms(tmp_path, test, arm):
    lines = [f" {'el' * bool(k)}if {test.format(k)}:\n  {arm.format(k)}\n" for k in range(200)]
    model = defined(tmp_path, f"def model(x, n):\n{''.join(lines)} return x\n")
    agree(model, *[(torch.tensor([n - 0.5]), n) for n in (0, 100, 199, 200)])


@pytest.mark.parametrize("example", [True, False])
def test_a_loop_over_one_of_two_lists(example):
    def model(x):
        rows = [x, x * 2] if x.sum() > 0 else [x]
        table = {"a": x}
        if x.mean() > 1:
            table = {"a": x, "b": -x}
        return [row + k for k, row in zip(range(len(x)), rows)], sum(table.values())

    agree(model, example=example)


def test_two_hundred_early_returns_in_a_row():
    def model(x):
        for k in range(200):
            if x.sum() < k:
                return k
        return x

    agree(model, *[torch.tensor([n - 0.5]) for n in (0, 100, 199, 200)])
