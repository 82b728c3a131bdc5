"""Which form a construct takes, and how one that has none is refused."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import astfx
from astfx.ir import ops
from astfx.ir.regions import If, LoweringError, While
from astfx.lowering.normalizing.specializing import builder
from tests.normalizing import programs
from tests.normalizing.support import Lowered, assert_same

X = torch.arange(12.0).view(4, 3) - 3


def test_a_test_that_the_declared_sizes_decide_leaves_no_branch():
    def model(x):
        return x + 1 if len(x) > 2 else x

    long = {"x": {0: torch.export.Dim("rows", min=3)}}
    assert [Lowered(model, (X,), dynamic_shapes=each).count(If) for each in (None, long, {})] == [1, 0, 0]


def test_the_guards_of_declared_sizes_become_checks():
    rows, count = torch.export.Dim("rows", max=5), torch.export.Dim("count", max=3)
    traced = astfx.symbolic_trace(lambda x, n: x * n, example_args=(X, 2), dynamic_shapes=({0: rows}, count))
    lowered = Lowered(traced, (X, 2), dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, torch.export.Dim.DYNAMIC))
    assert_same(lowered(X[:2], 3), X[:2] * 3)
    for args in ((X.repeat(2, 1), 2), (X, 4)):
        with pytest.raises(RuntimeError, match="not what dynamic_shapes declared"):
            lowered(*args)


def test_a_long_loop_of_known_length_stays_a_loop():
    def model(x):
        for row in x:
            x = x + row.sin()
        return x

    assert [Lowered(model, (torch.ones(n, 2),), dynamic_shapes={}).count(While) for n in (3, 300)] == [0, 1]


def test_a_decoding_step_copies_its_cache_once():
    build, calls = programs.PROGRAMS["DecodingWithACache"]
    (loop,) = [each for each in Lowered(build(), calls()[0]).normal.module.modules() if isinstance(each, While)]
    copying = [
        node.target for node in loop.body.graph.nodes if node.target in (torch.cat, "index_copy", nn.functional.pad)
    ]
    assert copying == ["index_copy"] * 3  # the keys, the values and the tokens


def test_a_bound_that_is_hidden_in_tensors_is_found():
    def model(x):
        limit, unfinished = x.size(1) + 5, torch.ones(len(x), dtype=torch.bool)
        while unfinished.max() != 0:
            x = torch.cat([x, x[:, -1:] + 1], 1)
            unfinished = unfinished & ~(torch.full((len(x),), x.size(1) >= limit) | (x[:, -1] > 4))
        return x

    lowered = Lowered(model, (X,))
    for x in (X, X - 100, X[:1, :1]):
        assert_same(lowered(x), model(x))


def test_a_bound_on_the_length_of_a_slice_is_found():
    def model(x):
        slots, used = torch.zeros(len(x) + 3), 1
        while len(slots[:used]) < len(slots):
            x, used = torch.cat([x, x[-1:] + 1]), used + 1
        return x

    lowered = Lowered(model, (X,))
    for x in (X, X[:1]):
        assert_same(lowered(x), model(x))


def grows_without_a_bound(x):
    while x.sum() < 100:
        x = torch.cat([x, x[-1:] + 1])
    return x


def test_max_rounds_bounds_a_loop_that_has_no_bound():
    lowered = Lowered(grows_without_a_bound, (X,), max_rounds=3)
    assert_same(lowered(X), grows_without_a_bound(X))
    with pytest.raises(RuntimeError, match="max_rounds"):
        lowered(X - 5)


def test_checks_stay_and_raise_the_models_error():
    def model(x):
        if x.min() < -5:
            raise ValueError("too small")
        return x

    lowered = Lowered(model, (X,))
    assert lowered.count(If) == 0
    with pytest.raises(ValueError, match="too small"):
        lowered(X - 9)


def test_a_result_that_only_an_empty_input_lacks_becomes_a_check():
    def model(x):
        last = None
        for row in x:
            last = row * 2
        return last

    lowered = Lowered(model, (X,))
    assert_same(lowered(X[:1]), X[0] * 2)
    assert not lowered.normal.notes
    with pytest.raises(RuntimeError, match="not exported"):
        lowered(X[:0])


def test_keeping_only_the_examples_arm_is_noted():
    def model(x):
        return x.sum(0) if len(x) > 5 else x

    lowered = Lowered(model, (X,))
    assert "len(x) > 5" in lowered.normal.notes[0]
    with pytest.raises(RuntimeError, match="not exported"):
        lowered(X.repeat(2, 1))


def test_a_context_manager_that_swallows_nothing_is_lowered():
    class Counting(contextlib.AbstractContextManager):
        exits = 0

        def __exit__(self, *error):
            self.exits += 1

    def model(x):
        with Counting() as counting:
            y = x[2] * 2
        return y + counting.exits

    assert_same(Lowered(model, (X,))(X * 3), X[2] * 6 + 1)


def test_einops_which_rewords_its_errors_is_lowered():
    einops = pytest.importorskip("einops")

    def model(x):
        return einops.rearrange(x, "(a b) c -> b a c", b=2)

    lowered = Lowered(model, (X,))
    assert_same(lowered(X.repeat(3, 2)), model(X.repeat(3, 2)))
    with pytest.raises(RuntimeError, match="EinopsError"):
        lowered(X[:3])


def test_a_function_that_cannot_be_traced_keeps_its_write_inside_a_branch():
    class Doubling:
        def __call__(self, tensor):
            tensor.mul_(2)

    bump = astfx.wrap(Doubling())

    def model(x):
        y = x + 0
        if x.sum() > 0:
            bump(y)
        return y

    lowered = Lowered(model, (X,))
    assert lowered.count(ops.call) == 1
    assert_same((lowered(X), lowered(-X)), (X * 2, -X))


def sometimes_none(x):
    return x if x.sum() > 0 else None


def text(x):
    return f"{len(x)} rows"


def caught(x):
    try:
        return x.view(2, -1)
    except RuntimeError:
        return x


def list_of_any_length(x):
    rows = []
    for row in x:
        rows.append(row)
    return rows


def written_while_listed(x):
    h, seen = x[0].clone(), []
    for row in x:
        h += row
        seen.append(h)
    return torch.stack(seen)


def drawn_by_python(x):
    return x * random.random()


def written_through_an_array(x):
    table = np.ones(3, dtype=np.float32)
    torch.from_numpy(table[1:]).add_(1)
    return x * torch.from_numpy(table)


def mode_by_data(x):
    with torch.autocast("cpu", enabled=bool(x.sum() > 0)):
        return (x @ x.t()).float()


def gradients_by_data(x):
    weight = torch.ones(3, requires_grad=True)
    with torch.set_grad_enabled(bool(x.sum() > 0)):
        y = x * weight
    return y * y.requires_grad


def array_that_is_changed(x):
    values = x.numpy()
    values += 1
    return x


def array_with_several_indices(x):
    return torch.from_numpy(x.numpy()[np.arange(len(x) - 3), 0])


class Numbered(nn.Module):
    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()

    def forward(self, x):
        return x * next(self.numbers)


@pytest.mark.parametrize(
    ("model", "construct", "line"),
    [
        (sometimes_none, "sometimes None", "x.sum() > 0"),
        (text, "a string that depends on the input", "rows"),
        (caught, "`try`", "x.view(2, -1)"),
        (list_of_any_length, "length depends on the input", "for row in x"),
        (written_while_listed, "an in-place write", "h += row"),
        (written_through_an_array, "an in-place write", "add_(1)"),
        (mode_by_data, "autocast with a setting that depends on the input", "torch.autocast"),
        (gradients_by_data, "a question about gradients", "y.requires_grad"),
        (array_that_is_changed, "of a value that depends on the input", "values += 1"),
        (array_with_several_indices, "of a value that depends on the input", "np.arange"),
        (drawn_by_python, "Python's or NumPy's generator", "random.random()"),
        (Numbered(), "which it may change", "next(self.numbers)"),
        (grows_without_a_bound, "max_rounds=", "while x.sum() < 100"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_refusal_names_the_construct_the_line_and_a_fix(model, construct, line):
    with pytest.raises(LoweringError) as refusal:
        Lowered(model, (X,), target="the target")
    message = str(refusal.value)
    assert message.startswith("the target cannot express") and "\nFix: " in message
    assert construct in message and line in message.partition("test_forms.py")[2]


def test_a_pyramid_of_any_depth_is_lowered_where_tensors_may_grow():
    def model(x):
        levels = [x[None]]
        while min(levels[-1].shape[1:]) > 1:
            levels.append(nn.functional.avg_pool2d(levels[-1], 2))
        y = levels.pop()
        for level in reversed(levels):
            y = level + nn.functional.interpolate(y[None], level.shape[1:])[0]
        return y

    lowered = Lowered(model, (X,), carries_may_grow=True)
    for x in (X, X[:1], X.repeat(3, 5)):
        assert_same(lowered(x), model(x))


def test_tensors_of_a_list_that_do_not_fit_together_raise():
    def model(x):
        return torch.cat([x[: int(n), : int(m)] for n, m, _ in x], 1)

    fitting, other = (torch.tensor([[2.0, 1, 0], [n, 2, 0]]) for n in (2, 1))
    lowered = Lowered(model, (fitting,))
    assert_same(lowered(fitting), model(fitting))
    with pytest.raises(RuntimeError, match="equal sizes"):
        lowered(other)


def test_forms_that_multiply_with_each_iteration_end_in_a_refusal(monkeypatch):
    def model(x):
        found = []
        for row in x:
            if row[0] > 0:
                found.append([row if row[1] > 0 else row[0]])
        return sum(each.sum() for (each,) in found)

    monkeypatch.setattr(builder, "_SPARE_STEPS", 500)
    with pytest.raises(LoweringError, match="a list of varying length"):
        Lowered(model, (X,))
