"""The options of `symbolic_trace`, their guards, and the steps from folding down to refusing."""

import functools
import inspect
import pickle
import warnings

import pytest
import torch
from torch import Tensor, fx, nn

import astfx
from astfx import GuardError, TraceError, TraceWarning, symbolic_trace
from tests.capture.comparing import (
    BATCHES,
    MIXED,
    NEGATIVE,
    POSITIVE,
    agree,
    assert_same_calls,
    build,
    call,
    operations,
    ramp,
    regions,
)

GUARDED = {
    "rank": (lambda x: x * x.dim(), POSITIVE, MIXED.double(), ramp(3)),
    "dtype": (lambda x: x + 1 if x.dtype == torch.float32 else x, POSITIVE, ramp(3), POSITIVE.double()),
    "type": (lambda x: 1 if isinstance(x, Tensor) else 2, POSITIVE, ramp(3).long(), 3),
    "none": (lambda x: 1 if x is None else 2, None, None, POSITIVE),
    "bool": (lambda x: 1 if x else 2, True, True, False),
    "str": (lambda x: 1 if x == "sum" else 2, "sum", "sum", "mean"),
    "length": (lambda x: sum(x), [1, 2], [3, 4], [1, 2, 3]),
    "keys": (lambda x: list(x.values()), {"a": 1}, {"a": 2}, {"b": 1}),
    "device": (lambda x: 1 if x.device.type == "cpu" else 2, POSITIVE, ramp(3).long(), POSITIVE.to("meta")),
    "layout": (lambda x: 1 if x.is_sparse else 2, POSITIVE, MIXED, POSITIVE.to_sparse()),
}


@pytest.mark.parametrize(("model", "example", "alike", "unlike"), GUARDED.values(), ids=GUARDED)
def test_a_fact_that_was_used_is_guarded_and_no_other(model, example, alike, unlike):
    graph = agree(model, (example,), (alike,))
    assert regions(graph) == []
    with pytest.raises(GuardError):
        graph(unlike)


def test_sizes_numbers_and_unused_facts_stay_free():
    def model(x, n, scale, flag, mode):
        return (x.sum(0, keepdim=flag) * scale if n > 1 else x), mode

    agree(model, (POSITIVE, 2, 0.5, True, "a"), (ramp(3).double(), 3, 1.5, False, "b"), (MIXED, 0, 2.0, True, "c"))


def test_an_argument_that_was_left_out_is_guarded():
    graph = agree(lambda x, mask=None: x if mask is None else x * mask, POSITIVE, call(MIXED, mask=None))
    with pytest.raises(GuardError, match="argument mask was None while tracing"):
        graph(POSITIVE, POSITIVE)


def test_one_tensor_twice_in_the_example_does_not_tie_the_arguments():
    agree(lambda a, b: a - b if a is not b else a, (POSITIVE, POSITIVE), (POSITIVE, POSITIVE * 2))


def test_two_lists_of_the_example_may_not_become_one():
    def model(a, b):
        a[0] = a[0] + 1
        return b[0] * 2

    graph, shared = agree(model, ([POSITIVE], [MIXED])), [POSITIVE]
    with pytest.raises(GuardError):
        graph(shared, shared)


@pytest.mark.parametrize("concrete", [{"n": 2}, (fx.PH, 2)])
def test_concrete_args_fold_and_are_guarded(concrete):
    def model(x, n):
        for _ in range(n):
            x = x.sin()
        return x

    graph = agree(model, (POSITIVE, 2), (MIXED, 2), example=False, concrete_args=concrete)
    assert operations(graph).count("sin") == 2
    with pytest.raises(GuardError, match="argument n was 2 while tracing and is 3 now"):
        graph(POSITIVE, 3)


def test_concrete_args_give_a_structure_with_placeholders():
    model, concrete = lambda batch: [value * 2 for value in batch.values()], {"batch": {"a": fx.PH, "b": fx.PH}}
    graph = agree(model, {"a": POSITIVE, "b": MIXED}, {"a": 1, "b": NEGATIVE}, example=False, concrete_args=concrete)
    assert regions(graph) == []


def looping(x):
    while x.abs().max() > 4:
        x = x / 2
    return x


class Noisy(nn.Module):
    def __init__(self, branches=True):
        super().__init__()
        self.linear, self.branches = nn.Linear(4, 4), branches

    def forward(self, x):
        x = nn.functional.dropout(self.linear(x.to(self.linear.weight.dtype)), training=self.training)
        x = x + torch.ones(4, dtype=x.dtype, device=x.device)
        return x + torch.randn_like(x) if self.branches and self.training else x


def test_a_test_of_training_is_folded_and_guarded():
    graph = agree(Noisy)
    assert regions(graph) == []
    with pytest.raises(GuardError, match=r"`self\.training` at test_options\.py:\d+ was True"):
        graph.eval()(POSITIVE)


@pytest.mark.parametrize("nested", [False, True])
def test_training_both_stages_the_test(nested):
    model = nn.Sequential(Noisy()) if nested else Noisy()
    assert_same_calls(agree(model, training="both").eval(), build(model).eval(), BATCHES)


@pytest.mark.parametrize("change", [nn.Module.eval, nn.Module.double, nn.Module.half])
def test_training_and_dtypes_stay_live_as_values(change):
    model = Noisy(branches=False)
    assert_same_calls(change(agree(model)), change(build(model)), BATCHES)


def test_devices_stay_live_as_values():
    assert agree(Noisy).to("meta")(POSITIVE.to("meta")).is_meta


def test_ambient_modes_stay_live_as_values_and_are_guarded_in_tests():
    handed_on = agree(lambda x: (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
    tested = agree(lambda x: x if torch.is_grad_enabled() else -x)
    with torch.no_grad(), torch.autocast("cpu"):
        assert handed_on(POSITIVE) == (False, True)
        with pytest.raises(GuardError, match="is_grad_enabled"):
            tested(POSITIVE)


@pytest.mark.parametrize("how", ["class", "instance", "name"])
def test_leaf_modules(how):
    model = nn.Sequential(nn.Sequential(Noisy()))
    leaf = {"class": Noisy, "instance": model[0][0], "name": "0.0"}[how]
    graph = symbolic_trace(model, leaf_modules=[leaf])
    assert operations(graph) == ["0.0"]
    assert_same_calls(graph, build(model), BATCHES)


def test_leaf_functions():
    assert operations(agree(lambda x: looping(x), leaf_functions=[looping], strict=True)) == ["looping"]


def test_a_bound_method_is_a_root():
    model = Noisy()
    graph = symbolic_trace(model.forward)
    assert list(graph.state_dict()) == list(model.state_dict())
    assert_same_calls(graph, build(model), BATCHES)


def test_a_test_against_proxy_is_true():
    assert symbolic_trace(lambda x: isinstance(x, fx.Proxy))(POSITIVE) is True


@pytest.mark.parametrize(
    ("root", "options", "error", "message"),
    [
        (looping, {"control_flow": "flat"}, ValueError, "'keep' or 'specialize'"),
        (looping, {"training": True}, ValueError, "'guard' or 'both'"),
        (looping, {"example_args": POSITIVE}, TypeError, r"write \(x,\)"),
        (looping, {"example_args": (1, 2)}, TypeError, "does not fit the signature"),
        (looping, {"example_args": ()}, TypeError, "lacks the argument 'x'"),
        (looping, {"example_kwargs": [1]}, TypeError, "must be a dict"),
        (looping, {"concrete_args": {"y": 1}}, TypeError, "'y', which is not a parameter"),
        (looping, {"concrete_args": (1, 2)}, TypeError, "concrete_args"),
        (looping, {"leaf_modules": Noisy}, TypeError, "must be a tuple"),
        (looping, {"max_nodes": 0}, ValueError, "positive integer"),
        (Noisy, {}, TypeError, "make an instance"),
        (3, {}, TypeError, "a module or a function"),
    ],
)
def test_bad_arguments_are_named(root, options, error, message):
    with pytest.raises(error, match=message):
        symbolic_trace(root, **options)


class Sliced(nn.Module):
    """No graph value can stand for a slice of modules."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.ReLU())

    def head(self, x):
        return self.layers[: len(x)](x)

    def forward(self, x):
        y = self.head(x.sin()) + self.head(x)
        return y.cos() if x.sum() > 0 else y


SLICE_LINE = inspect.getsourcelines(Sliced.head)[1] + 1


def warned(root, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph = symbolic_trace(root, **options)
    (warning,) = caught
    assert warning.category is TraceWarning and warning.filename == __file__
    return graph, str(warning.message)


def test_what_cannot_be_staged_is_specialized_with_one_warning():
    graph, message = warned(Sliced(), example_args=(POSITIVE,))
    assert "specialized to the example" in message and message.count(f"{__file__}:{SLICE_LINE}") == 1
    assert_same_calls(graph, Sliced(), [POSITIVE, -POSITIVE])
    with pytest.raises(GuardError, match=f":{SLICE_LINE} was 2 while tracing and is 3 now"):
        graph(NEGATIVE)


def test_without_an_example_the_smallest_callee_stays_opaque_with_one_warning():
    graph, message = warned(Sliced())
    assert "opaque" in message and "Sliced.head" in message
    assert {"sin", "cos", "head"} <= set(operations(graph))
    assert_same_calls(graph, Sliced(), BATCHES)


@pytest.mark.parametrize(("options", "kind"), [({"example_args": (POSITIVE,)}, "specialized"), ({}, "opaque")])
def test_explain_lists_these_steps_and_strict_refuses_them(options, kind):
    assert kind in [note["kind"] for note in astfx.explain(Sliced(), **options).to_dict()["notes"]]
    with pytest.raises(TraceError, match="a slice of modules"):
        symbolic_trace(Sliced(), strict=True, **options)


def test_a_refusal_gives_place_source_cause_and_fix():
    with pytest.raises(fx.proxy.TraceError) as caught:
        symbolic_trace(Sliced().head)
    assert str(caught.value).splitlines() == [
        f"{__file__}:{SLICE_LINE}: a slice of modules or other objects has bounds that depend on the inputs",
        "    return self.layers[: len(x)](x)",
        "Why: the value depends on the argument 'x'",
        "Fix: give an example, for a graph that is specialized to the example; "
        "or move this into a function and mark that with @astfx.wrap",
    ]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_an_arm_that_cannot_run_for_this_model_raises_when_taken():
    class Model(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else self.missing(x)

    graph = agree(Model)
    assert [note["kind"] for note in graph.meta["notes"] if "missing" in note["source"]] == ["raises"]


def test_a_limit_of_the_tracer_never_becomes_a_raising_node():
    layers = nn.Sequential(nn.Tanh())
    with pytest.raises(TraceError, match="a slice of modules"):
        symbolic_trace(lambda x: x if x.sum() > 0 else layers[: len(x)](x))


def test_a_model_that_always_raises_raises_at_its_own_line():
    def model(x):
        return {}["key"]

    with pytest.raises(KeyError) as caught:
        symbolic_trace(model)
    assert (__file__, model.__code__.co_firstlineno) in [(str(entry.path), entry.lineno) for entry in caught.traceback]


def test_without_an_example_a_decorator_gets_optional_arguments_by_keyword():
    def with_default_scale(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **{"scale": 3, **kwargs})

        return wrapper

    @with_default_scale
    def scaled(x, scale=1):
        return x * scale

    assert astfx.symbolic_trace(scaled)(torch.ones(1), scale=5).item() == 5
