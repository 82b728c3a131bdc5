"""Which calls `verify` makes, and what it makes of each."""

import copy
import inspect
import json
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import astfx
from astfx.verification.calls import Call
from astfx.verification.comparison import compare
from astfx.verification.values import Criteria
from astfx.verification.variations import Variations

X = torch.linspace(0.5, 2, 8).view(2, 4)


def verified(model, *example, calls=(), **options):
    return astfx.verify(astfx.symbolic_trace(model, example_args=example, **options), model, example, calls=calls)


def labels(remarks):
    return [each.call.partition(" (")[0] for each in remarks]


def shifted(x, by=0):
    return x + by


def wrong_at_77(x, by=0):
    return x + (by if by != 77 else 0)


@pytest.mark.parametrize(
    "given", [(X, 77), {"x": X, "by": 77}, SimpleNamespace(args=[X], kwargs={"by": 77}), Call((X,), {"by": 77})]
)
def test_the_forms_of_a_call(given):
    assert astfx.verify(wrong_at_77, shifted, (X,)).ok
    assert astfx.verify(wrong_at_77, shifted, (X,), calls=[(X, 1), given]).difference.label == "calls[1]"


def test_without_an_example_the_first_call_is_one():
    assert astfx.verify(shifted, shifted, calls=[(X,)]).ok
    assert "missing 1 required positional argument" in str(astfx.verify(shifted, shifted))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"example_args": X}, "for one argument write (x,)"),
        ({"example_kwargs": [X]}, "example_kwargs must be a dict"),
        ({"calls": X}, "calls must be a list of calls"),
        ({"calls": {"x": X}}, "calls must be a list of calls"),
        ({"calls": [(X,), X]}, "calls[1] must be a tuple of arguments"),
        ({"calls": [[X]]}, "calls[0] must be a tuple of arguments"),
        ({"traced": torch.fx.Graph()}, "make a GraphModule of it"),
        ({"model": nn.ReLU}, "not the class ReLU"),
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises(TypeError) as caught:
        astfx.verify(**{"traced": shifted, "model": shifted} | arguments)
    assert words in str(caught.value)


def test_integers_stay_within_the_examples_range():
    def looks_up(ids):
        return torch.arange(20.0)[ids]

    def wrong_outside(ids):
        return looks_up(ids.clamp(3, 9))

    report = astfx.verify(wrong_outside, looks_up, (torch.tensor([[3, 9, 4], [5, 5, 8]]),))
    assert report.ok and not report.skipped and any(each.startswith("other values") for each in report.compared)


def test_axes_of_one_size_change_together_also_inside_objects():
    def masked(batch):
        return batch.x * batch.mask[:, None]

    report = verified(masked, SimpleNamespace(x=X, mask=torch.tensor([True, False])))
    assert report.ok and not report.skipped and any("size 3 in place of 2" in each for each in report.compared)


def test_a_size_that_the_model_cannot_take_proves_nothing():
    layer = nn.Linear(4, 3)
    report = astfx.verify(lambda x: layer(x[:, :4]) if x.size(1) >= 4 else None, lambda x: layer(x), (X,))
    assert report.ok and "size 5 in place of 4" in labels(report.skipped)


def test_a_guard_is_a_limit_on_a_made_up_call_and_a_difference_on_a_given_one():
    def gate(x):
        return x * 2 if x.sum() > 0 else x

    report = verified(gate, X, control_flow="specialize")
    assert report.ok and "the opposite signs" in labels(report.limits) and "The graph refuses:" in str(report)
    assert "raises GuardError" in verified(gate, X, calls=[(-X,)], control_flow="specialize").difference.detail


def test_state_starts_again_after_a_call_that_only_one_side_finished():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = 0

        def forward(self, x):
            y = x * 2 if x.sum() > 0 else x
            self.count += 1
            return y * self.count

    report = verified(Counting(), X, control_flow="specialize")
    assert report.ok and report.limits


def test_an_assert_is_matched():
    def positive(x):
        assert x.sum() > 0, "must be positive"
        return x

    assert any(each.startswith("the opposite signs") for each in verified(positive, X).compared)
    assert astfx.verify(lambda x: x, positive, (X,)).difference.label == "the opposite signs"


def test_a_call_on_which_the_model_never_ends_is_given_up():
    def grows(x):
        while x.sum() < 100:
            x = x * 2
        return x

    report = verified(grows, X)
    assert report.ok and "still running" in report.skipped[labels(report.skipped).index("the opposite signs")].reason


def test_an_arm_that_never_ran_is_named_by_its_line():
    def rare(x):
        if x.sum().sin() > 2:
            x = x.cos()
        return x

    report = verified(rare, X)
    line = inspect.getsourcelines(rare)[1] + 2
    assert report.ok and f"Never ran, so not checked:\n  {__file__}:{line}: x = x.cos()" in str(report)
    arms = json.loads(json.dumps(report.to_dict()))["arms"]
    assert [(arm["ran"], arm["line"], arm["test"]["line"]) for arm in arms] == [
        (False, line, line - 1),
        (True, line - 1, line - 1),
    ]


def test_a_model_that_does_not_repeat_itself_is_unchecked():
    def timed(x):
        return x, time.perf_counter_ns()

    report = astfx.verify(timed, timed, (X,))
    assert not report.ok and report.status == "unchecked" and "does not repeat itself" in str(report)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def encode(self, x):
        y = self.norm(self.linear(x))
        return y.relu() if x.sum() > 0 else y

    def forward(self, x):
        return {"code": self.encode(x)}


def test_a_bound_method():
    model = Coder()
    report = verified(model.encode, X)
    assert report.ok and any("after eval()" in each for each in report.compared)
    assert astfx.verify(astfx.symbolic_trace(model.encode), Coder().encode, (X,)).difference


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_compared_whatever_the_callers_mode(mode):
    layer = nn.Linear(4, 4)
    with mode():
        assert verified(Coder(), X).ok
        found = astfx.verify(lambda x: (layer(x) + layer(x).detach()) / 2, lambda x: layer(x), (X,)).difference
    assert found.what.startswith("the gradient of")


def test_gradients_through_a_reentrant_checkpoint():
    def checkpointed(function):
        return lambda x: torch.utils.checkpoint.checkpoint(function, x, use_reentrant=True)

    example = (X.clone().requires_grad_(),)
    assert astfx.verify(checkpointed(lambda x: x + x), checkpointed(lambda x: x * 2), example).ok
    found = astfx.verify(checkpointed(lambda x: x + x.detach()), checkpointed(lambda x: x * 2), example).difference
    assert found.what == "the gradient of argument 0"


class Counted(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.count = inner, 0

    def forward(self, x):
        self.count += 1
        return self.inner(x) * self.count


@pytest.mark.parametrize("duplicate", [lambda graph: graph, copy.deepcopy])
def test_a_graph_that_was_split_has_the_models_state_under_other_names(duplicate):
    model = Counted(nn.Sequential(Counted(nn.Linear(4, 4)), nn.BatchNorm1d(4)))
    report = astfx.verify(duplicate(astfx.split_at_modules(astfx.symbolic_trace(model), ["inner.1"])), model, (X,))
    assert report.ok, report


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_a_scripted_graph():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    assert astfx.verify(torch.jit.script(astfx.symbolic_trace(model)), model, (X,)).ok


def test_a_lazy_layer_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(3))
    assert astfx.verify(torch.fx.symbolic_trace(model), model, (X,)).ok and model[0].has_uninitialized_params()


def test_the_meta_device_compares_shapes():
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Linear(4, 2**30)), torch.ones(2, 4)
    report = verified(model, x)
    assert report.ok and "meta device" in str(report)
    assert "shape" in astfx.verify(lambda x: model(x)[:2], lambda x: model(x), (x,)).difference.detail


def test_another_runtime_is_compared_by_its_results_alone():
    model = Coder().eval()

    def runtime(x):
        return [model(x)["code"].detach()]

    loose = Criteria(results_only=True)
    assert compare(runtime, model, Call((X,), {}), criteria=loose).ok
    assert compare(runtime, model, Call((X,), {})).difference
    assert compare(lambda x: runtime(x.abs()), model, Call((X,), {}), criteria=loose).difference


def test_an_exported_program():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval()
    exported = torch.export.export(model, (X,)).module()
    report = compare(
        exported, model, Call((X,), {}), is_limit=lambda error: "size" in str(error) or "shape" in str(error)
    )
    assert report.ok and "size 3 in place of 2" in labels(report.limits)


@pytest.mark.parametrize(("name", "dtype"), [("attention_mask", torch.long), ("keep", torch.bool)])
def test_a_mask_of_ones_is_padded(name, dtype):
    def model(x, **masks):
        return x * masks[name]

    def forgets_the_mask(x, **masks):
        return x * 1

    report = compare(forgets_the_mask, model, Call((X,), {name: torch.ones(2, 4, dtype=dtype)}))
    assert report.difference.label == "a padded mask"


def test_a_huge_threshold_does_not_become_an_argument():
    """A graph may compare a size with 2**31. As a number of steps, that would take all the machine's memory."""
    trials = Variations(Call((X, 3), {}), copy.deepcopy).far_afield([100, 2**31])
    assert {trial.call.args[1] for trial in trials} == {3, 101}
