"""A fact that is folded is either sure or guarded."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astfx
from tests.capture.comparing import (
    MIXED,
    NEGATIVE,
    POSITIVE,
    SMALL,
    WHOLE,
    Cases,
    agree,
    call,
    ramp,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
case = Cases()


@case
def type_of_tolist(x):
    ids = x.argmax(1).squeeze().tolist()
    return ids if isinstance(ids, list) else [ids]


@case.on(POSITIVE, POSITIVE.long(), guards_fail=[1], blind=WHOLE)
def type_of_item(x):
    return isinstance(x.sum().item(), float)


@case.on(np.ones(3), np.ones((2, 3)), guards_fail=[1], blind=WHOLE)
def rank_of_an_array_argument(a):
    if len(a.shape) == 1:
        a = a[None]
    return torch.from_numpy(a)


@case.on((POSITIVE, torch.ones(2, 4, dtype=torch.long)), (POSITIVE, POSITIVE > 1.5), guards_fail=[1], blind=WHOLE)
def rank_after_index_or_mask(x, i):
    y = x[i]
    return y.sum(-1) if y.dim() > 1 else y


@case.on(call(a=POSITIVE, b=NEGATIVE), call(b=NEGATIVE, a=POSITIVE), guards_fail=[1], blind=WHOLE)
def order_of_keywords(**k):
    return torch.cat(list(k.values()))


@case.on((POSITIVE, 3))
def try_len(x, size):
    try:
        len(size)
    except TypeError:
        size = (size, size)
    return x.new_zeros(size)


@case.on((POSITIVE, "auto"))
def try_float(x, text):
    try:
        k = float(text)
    except ValueError:
        k = 1.0
    return x * k


@case
def try_missing_method(x):
    try:
        return x.to_local()
    except AttributeError:
        return x


@case
class FactsOfALeafWithState(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = nn.MSELoss()

    def forward(self, x):
        self.c.reduction = "none"
        loss = self.c(x, x * 2)
        return loss.mean(1) if loss.dim() > 1 else loss


@case
class LeafWithItsOwnForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.layer.forward = lambda x: (x, x)

    def forward(self, x):
        y = self.layer(x)
        return y[0] if isinstance(y, tuple) else y


@case.on(
    (POSITIVE, types.SimpleNamespace(dtype=torch.half)), (POSITIVE, types.SimpleNamespace(dtype=None)), guards_fail=[1]
)
def optional_field_named_like_a_tensors(x, o):
    return x.double() if o.dtype is None else x.to(o.dtype)


@case.on((POSITIVE, True), (POSITIVE, 3), guards_fail=[1], blind=WHOLE)
def bool_of_a_bool_argument(x, flag):
    return x * bool(flag)


class Settings:
    k = 2


DEFAULTS = Settings()


def test_argument_is_a_global():

    def f(x, c):
        return x if c is DEFAULTS else x * c.k

    assert torch.equal(
        astfx.symbolic_trace(f, example_args=(POSITIVE, DEFAULTS))(POSITIVE, DEFAULTS), f(POSITIVE, DEFAULTS)
    )


@case
def nested_autocast(x):
    with torch.autocast("cpu"):
        with torch.autocast("cpu", enabled=False):
            x = x * 2
        return x + 1 if torch.is_autocast_enabled("cpu") else x


def g(x):
    return x * 2 if torch.is_grad_enabled() else x + x


@case
def grad_mode_in_a_reentrant_checkpoint(x):
    return torch.utils.checkpoint.checkpoint(g, x, use_reentrant=True)


@case
class EmptyBufferThatGrows(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("c", torch.empty(0))

    def forward(self, x):
        self.c = x if self.c.dim() == 1 else torch.cat([self.c, x])
        return self.c


FEATURES = {"low": POSITIVE, "high": POSITIVE * 2}


class Batch(dict):
    def to(self, device):
        return Batch({key: None if item is None else item.to(device) for key, item in self.items()})


def masked_after_to(batch):
    batch = batch.to("cpu")
    return batch["x"] + 1 if batch["mask"] is None else batch["x"]


def items_in_reverse(features):
    return [feature for _, feature in reversed(features.items())]


def values_unpacked(features):
    low, high = features.values()
    return high - low


@pytest.mark.parametrize(
    ("model", "given"),
    [
        (masked_after_to, Batch(x=POSITIVE, mask=None)),
        (items_in_reverse, FEATURES),
        (values_unpacked, FEATURES),
    ],
)
def test_dict_argument_without_an_example(model, given):
    agree(model, call(given), example=False)


@astfx.wrap
def of_unknown_type(x):
    return x * 2


@case.on(blind=False)
def functions_that_are_listed_by_the_type_of_a_result(x):
    y, steps = of_unknown_type(x), {"halve": lambda value: value / 2}
    if not isinstance(y, torch.Tensor):
        steps["convert"] = torch.as_tensor
    for step in steps.values():
        y = step(y)
    return y


@case
def rank_changes_in_a_loop(x):
    ranks = []
    for _ in range(len(x)):
        ranks.append(x.dim())
        x = x[None]
    return ranks, x.dim()


@case
def rank_changes_through_data(x):
    y = x.clone()
    y.data = x.flatten()
    z = torch.empty(0)
    torch.add(x, 1, out=z)
    return y.dim(), z.dim(), len(y.shape)


@case.on(guards_fail=[1], blind=WHOLE)
def rank_depends_on_values(x):
    rows = x[:, 0].gt(0).nonzero().squeeze()
    return rows.dim(), torch.tensor(x[x[:, 0] > 0].tolist()).dim(), torch.zeros([2] * len(x)).dim()


@case
def rank_depends_on_an_index(x):
    return x.view([-1] + [1] * len(x)).dim(), x[(0,) * (len(x) % 2)].ndim, x[0 if len(x) > 2 else slice(None)].dim()


@case
def dtype_depends_on_the_path(x):
    y = x.long() * (2 if x.sum() > 0 else 2.5)
    z = x.double() if len(x) > 2 else x
    return 1 if y.is_floating_point() else 2, 1 if z.dtype == torch.float32 else 2


@case
def type_depends_on_a_value(x):
    n = len(x)
    return isinstance(2 ** (n - 3), int), isinstance(max(n, 2.5), int), isinstance(min(x.sum(), 3), torch.Tensor)


@case.on(guards_fail=[1], blind=WHOLE)
def type_of_items(x):
    total = sum(row.sum() for row in x if row.sum() > 0)
    return torch.is_tensor(total), isinstance(x.long().sum().item(), int), isinstance(x.tolist()[0], list)


@case.on(POSITIVE, ramp(4, 3).T, ramp(1, 4))
def questions_about_strides(x):
    return 1 if x.is_contiguous() else 2, x.stride(), x.T.is_contiguous()


@case.on((POSITIVE, 2), (MIXED, torch.tensor(3)), (SMALL, 2.5), guards_fail=[1, 2], blind=WHOLE)
def number_becomes_a_tensor(x, n):
    n += 1
    return x * n


@case.on(
    (POSITIVE, range(2)),
    (NEGATIVE, range(3)),
    (MIXED, slice(1)),
    (MIXED, torch.float64),
    guards_fail=[1, 2, 3],
    blind=WHOLE,
)
def other_arguments(x, what):
    return x[what] if not isinstance(what, torch.dtype) else x.to(what)


@case.on((POSITIVE, 1), (POSITIVE, True), (POSITIVE, 1.0), (POSITIVE, np.int64(1)), guards_fail=[1, 2, 3], blind=WHOLE)
def kinds_of_number(x, n):
    return isinstance(n, bool), type(n) is int, n is True, x.long() * n


@case.on(ramp(2, 2, 2), ramp(2, 1, 2), ramp(1, 1, 1), guards_fail=[1, 2], blind=WHOLE)
def ranks_that_sizes_decide(x):
    return (
        x.squeeze(1).dim(),
        torch.squeeze(x).dim(),
        np.squeeze(x.numpy()).ndim,
        x.squeeze((0, 1)).dim(),
        x.numpy().squeeze().ndim,
    )


@case.on((POSITIVE, 0), (POSITIVE, 1), (POSITIVE, 2))
def ranks_that_numbers_decide(x, n):
    return torch.tensordot(x, x.T if n == 1 else x, dims=n).dim(), len(x.shape[:n]), x.flatten(min(n, 1)).dim()


@case.on((POSITIVE, "ab->a", True), (POSITIVE, "ab->ab", True), (POSITIVE, "ab->a", False))
def ranks_that_settings_decide(x, equation, keep):
    return torch.einsum(equation, x).dim(), x.amax(0, keepdim=keep).dim(), x.argmax(0, keep).dim()


@case.on((POSITIVE, "mean", False), (POSITIVE, "none", False), (POSITIVE, "mean", True))
def types_that_settings_decide(x, reduction, both):
    return F.l1_loss(x, x, reduction=reduction).dim(), torch.is_tensor(x.unique(return_counts=both))


@case.on(POSITIVE, NEGATIVE, MIXED)
def ranks_that_computed_settings_decide(x):
    keep = len(x) > 2
    return x.amax(0, keepdim=keep).dim(), x.var(0, keepdim=keep).dim(), torch.is_tensor(x.unique(return_counts=keep))


@case
def questions_are_about_the_value(x):
    n = x.size(0)
    return x is None, isinstance(n, int), hasattr(x, "node"), hasattr(n, "shape"), type(n) is int, f"{n}", repr(n)


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


class Tagged(torch.Tensor):
    pass


TYPE_TESTS = {
    "is Tensor": lambda x: x * 2 if type(x) is torch.Tensor else x * 3,
    "is Parameter": lambda x: x * 2 if x.__class__ == nn.Parameter else x * 3,
    "is a subclass": lambda x: x * 2 if type(x) is Tagged else x * 3,
    "in a table": lambda x: x * {Tagged: 2}.get(type(x), 3),
    "by name": lambda x: x * len(type(x).__name__),
}


@pytest.mark.parametrize("model", TYPE_TESTS.values(), ids=TYPE_TESTS)
def test_the_exact_class_of_a_tensor_is_not_the_examples(model):
    graph = astfx.symbolic_trace(model, example_args=(POSITIVE,), strict=True)
    for x in (POSITIVE, nn.Parameter(POSITIVE), POSITIVE.as_subclass(Tagged)):
        assert torch.equal(graph(x), model(x))


def test_a_class_that_did_not_exist_while_tracing_fails_a_guard():
    graph = astfx.symbolic_trace(TYPE_TESTS["by name"], example_args=(POSITIVE,))
    with pytest.raises(astfx.GuardError, match="Later"):
        graph(POSITIVE.as_subclass(type("Later", (torch.Tensor,), {})))


def test_a_type_test_that_no_class_of_tensor_changes_leaves_no_node():
    graph = astfx.symbolic_trace(lambda x: x[0] if type(x) in (tuple, list) else -x, example_args=(POSITIVE,))
    assert [node.name for node in graph.graph.nodes] == ["x", "guard_argument", "neg", "output"]


def test_a_type_test_exports_as_for_a_real_tensor():
    graph = astfx.symbolic_trace(TYPE_TESTS["is Tensor"], example_args=(POSITIVE,))
    assert torch.equal(torch.export.export(graph, (POSITIVE,)).module()(POSITIVE), POSITIVE * 2)
