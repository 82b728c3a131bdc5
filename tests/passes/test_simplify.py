import copy
import io
import operator
import pickle

import numpy as np
import pytest
import torch
from torch import fx, nn

import astfx
from astfx.ir import checks, ops
from astfx.ir.guards import is_guard
from astfx.ir.regions import Region, all_graphs

X = torch.arange(12.0).reshape(4, 3)
SIZES = [(torch.rand(rows, 3),) for rows in (0, 1, 2, 4, 5, 9, 12)]


def outcome(function, args):
    args = copy.deepcopy(args)
    torch.manual_seed(0)
    try:
        result = function(*args)
    except Exception as error:
        result = type(error), str(error)
    return repr((result, args))


def simplified(model, calls, **options):
    """The graph after the pass, which has to do on each call exactly what it did before."""
    gm = model if isinstance(model, fx.GraphModule) else astfx.symbolic_trace(model, **options)
    before = [outcome(gm, args) for args in calls]
    astfx.simplify(gm)
    for part in all_graphs(gm):
        part.graph.lint()
    assert [outcome(gm, args) for args in calls] == before
    assert not astfx.simplify(gm)
    return gm


def nodes(gm):
    return [node for part in all_graphs(gm) for node in part.graph.nodes]


def count(gm, target):
    return sum(node.target is target or node.target == target for node in nodes(gm))


def regions(gm):
    return sum(isinstance(each, Region) for each in gm.modules())


def test_repeated_reads_are_merged():
    def model(x):
        a = x.view(x.shape[0], x.size(1)) + x.size(0) + x.size()[-1]
        return a.to(x.dtype).to(x.device), torch.ones(x.shape[1], dtype=x.dtype, device=x.device)

    gm = simplified(model, SIZES)
    assert [node.args[1] for node in nodes(gm) if node.target is getattr] == ["shape", "dtype", "device"]
    assert count(gm, "size") == 1 and count(gm, operator.getitem) == 2  # without a rank, -1 is another axis than 1


def test_size_arithmetic_is_folded():
    def model(x):
        n = x.size(0)
        return n + 0, 1 * n, (n + 3) - 3, n - n, (4 * n) // 4, (2 * n + 1) % 2, max(n, 0), min(n + 1, n)

    gm = simplified(model, SIZES)
    (n,) = gm.graph.find_nodes(op="call_method")
    assert gm.graph.output_node().args[0] == (n, n, n, 0, n, 1, n, n) and len(gm.graph.nodes) == 3


def test_arithmetic_on_what_may_be_no_int_stays():
    def model(n, x):
        y = n + 0
        y += 1
        return y, n * 1, n - n, (x.size(0) > 1) + 0, x.size(0) / 2 + 0

    gm = simplified(model, [(True, X), (torch.ones(2), X), (float("inf"), X), (np.ones(2), X)])
    assert count(gm, operator.add) == 3 and count(gm, operator.mul) == count(gm, operator.sub) == 1


def implied_by_arm(x):
    if x.shape[0] > 8:
        x = x.sin() if x.size(0) > 4 else x.cos()
    elif x.size(0) + 1 >= 10:
        x = x.cos()
    return x


def implied_by_check(x):
    assert x.size(0) >= 2, "too short"
    assert x.size(0) != 0
    return x.cos() if x.size(0) == 1 else x.sin()


def sizes_are_not_negative(x):
    y = x.cos() if x.size(0) < 0 else x.sin()
    if x.size(0) != 0:
        y = y.exp() if x.size(0) >= 1 else y.cos()
    return y


def same_test_of_a_tensor(x):
    test = x.sum() > 3
    y = x.sin()
    if test:
        y = y.exp() if test else y.cos()
    return y


def loop_that_never_runs(x):
    assert x.size(0) < 5
    for _ in range(x.size(0) - 7 if x.size(0) > 6 else 0):
        x = x.cos()
    return x


@pytest.mark.parametrize(
    ("model", "left"),
    [
        (implied_by_arm, 1),
        (implied_by_check, 0),
        (sizes_are_not_negative, 1),
        (same_test_of_a_tensor, 1),
        (loop_that_never_runs, 0),
    ],
)
def test_decided_tests_go(model, left):
    gm = simplified(model, SIZES)
    assert regions(gm) == left and not count(gm, "cos")


def test_what_an_arm_shows_stays_in_it():
    def model(x):
        y = x.sin()
        if x.sum() > 5:
            assert x.size(0) > 4
        return y.exp() if x.size(0) > 4 else y.cos()

    assert count(simplified(model, SIZES), "cos") == 1


def grow(tensor):
    tensor.unsqueeze_(0)


astfx.wrap(grow)


def by_method(x):
    before, alias = x.size(0), x.contiguous()
    alias.unsqueeze_(0)
    return before, x.size(0)


def by_data(x):
    before = x.size(0), x.dtype
    x.data = torch.zeros(7, dtype=torch.float64)
    return before, x.size(0), x.dtype


def by_out(x):
    y = x.new_empty(0)
    before = y.size(0)
    torch.add(x, 1, out=y)
    return before, y.size(0)


def by_opaque_call(x):
    before = x.size(0)
    grow(x)
    return before, x.size(0)


def in_an_arm(x):
    before = x.size(0)
    if x.sum() > 4:
        x.unsqueeze_(0)
    return before, x.size(0)


def in_a_later_iteration(x):
    total = x.size(0)
    for _ in range(x.size(1)):
        total = total + x.size(0)
        x.unsqueeze_(0)
    return total


def in_a_list(x):
    rows = x.tolist()
    before = len(rows)
    if rows:
        rows.clear()
        before += 100 if rows else 200
    rows.append(1)
    return before, len(rows)


def in_a_test(x):
    test = x.sum() > 3
    if test:
        test.logical_not_()
        return x.sin() if test else x.cos()
    return x


def after_a_caught_check(x):
    try:
        assert x.size(0) > 4
        y = x.view(9, 3)
    except (AssertionError, RuntimeError):
        y = x
    return y.sin() if x.size(0) > 4 else y.cos()


@pytest.mark.parametrize("example", [None, (X,)], ids=["blind", "example"])
@pytest.mark.parametrize(
    "model",
    [
        by_method,
        by_data,
        by_out,
        by_opaque_call,
        in_an_arm,
        in_a_later_iteration,
        in_a_list,
        in_a_test,
        after_a_caught_check,
    ],
)
def test_what_may_have_changed_is_read_again(model, example):
    gm = simplified(model, SIZES, example_args=example)
    assert [outcome(gm, args) for args in SIZES] == [outcome(model, args) for args in SIZES]


def test_an_unused_node_that_may_raise_stays():
    def model(x):
        x.view(12)
        6 // x.size(0)
        return x

    gm = simplified(model, SIZES)
    assert count(gm, "view") == count(gm, operator.floordiv) == 1


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        assert x.size(0) > 1
        if x.size(0) > 0:
            x = self.up(x).relu()
            if x.sum() > 2:
                x = self.down(x)
        return x.to(self.up.weight.dtype)


def test_a_layer_that_leaves_a_region_is_called_by_name_and_keeps_its_place():
    gm = astfx.symbolic_trace(Layered())
    before = {node.name: dict(node.meta) for node in nodes(gm) if node.op.startswith("call")}
    simplified(gm, SIZES)
    assert [node.target for node in gm.graph.find_nodes(op="call_module")] == ["up", "if_1"]
    for node in gm.graph.nodes:
        if node.op.startswith("call"):
            assert node.meta == {key: value for key, value in before[node.name].items() if key != "module"}
    gm.up = nn.Linear(3, 3).double()
    gm.down.double()
    assert gm(X.double()).dtype is torch.float64


def test_a_shared_region_is_replaced():
    gm = astfx.symbolic_trace(implied_by_arm)
    twin, codes = copy.copy(gm), [part.code for part in all_graphs(gm)]
    assert astfx.simplify(twin)
    assert [part.graph.python_code("self").src for part in all_graphs(gm)] == codes


def test_results_and_operands_that_need_no_region_go():
    def model(x, y):
        n = x.size(0)
        if x.sum() > 4:
            x, m = x.sin() * x.size(0), x.size(0) + 0
        else:
            m = n
        return x, m, y

    gm = simplified(model, [(each, X) for (each,) in SIZES])
    assert [len(part.graph.output_node().args[0]) for part in all_graphs(gm.if_0.then)] == [1]


class Modes(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(Mode() for _ in range(3))

    def forward(self, x):
        x = self.parts[1](self.parts[0](x + 1 if x.dim() == 2 else x))
        x.add_(1)
        return self.parts[2](x)


class Mode(nn.Module):
    def forward(self, x):
        return x.mul(2) if self.training else x.t()


def test_guards_merge_up_to_an_effect():
    gm = simplified(Modes().eval(), [(X,), (X[0],)], example_args=(X,))
    assert [node.target for node in gm.graph.nodes if is_guard(node)] == [checks.guard_all, checks.guard]
    gm.parts.get_submodule("1").train()
    with pytest.raises(astfx.GuardError, match=r"parts\.1\.training"):
        gm(X.clone())


def saved(gm):
    return pickle.loads(pickle.dumps(gm))


def as_source(gm):
    names = {}
    exec(astfx.to_source(gm), names)
    return lambda *args: names["forward"](gm, *args)


def scripted(gm):
    stored = io.BytesIO()
    torch.jit.save(torch.jit.script(gm), stored)
    return torch.jit.load(io.BytesIO(stored.getvalue()))


def exported(gm):
    return torch.export.export(gm, (X.clone(),), dynamic_shapes=({0: torch.export.Dim("rows")},)).module()


@pytest.mark.filterwarnings("ignore:`torch.jit:FutureWarning")
@pytest.mark.parametrize("convert", [saved, as_source, scripted, exported])
def test_merged_guards_go_wherever_graphs_go(convert):
    model = Modes().eval()
    gm = simplified(model, [(X,)], example_args=(X,))
    assert count(gm, checks.guard_all) == 1
    converted = convert(gm)
    assert torch.equal(converted(X[:3].clone()), model(X[:3].clone()))
    with pytest.raises((astfx.GuardError, torch.jit.Error, AssertionError, RuntimeError)):
        converted(X[None])


def test_a_plain_graph():
    def model(x):
        minus_one = x.size(0) - x.shape[0] - 1
        return minus_one ** x.view(x.size(0) + 0, -1), x.shape[0]

    gm = simplified(fx.symbolic_trace(model), [(X,)])
    assert type(gm.graph) is fx.Graph and count(gm, "size") == 1 and not count(gm, operator.sub)
    assert count(gm, ops.pick) == 1  # torch.fx would write `-1 ** view`


def test_other_things_are_refused():
    with pytest.raises(TypeError, match="takes a GraphModule, not Linear"):
        astfx.simplify(nn.Linear(1, 1))


def test_a_dtype_or_a_device_is_followed_through_views_and_conversions():
    def model(x, y):
        x, y = torch.clone(x), torch.clone(y)
        dtype, device = x.dtype, x.device
        steps = torch.arange(3, device=device)
        same = x.t()[0].dtype, y.to(dtype).dtype, (steps[None] <= steps[:, None]).device, y.to(torch.int8).dtype
        return dtype, same, (x + y).dtype, x.view(torch.int32).dtype, x.to(y).dtype, x.to("meta").device

    gm = simplified(model, [(X, X.double()), (X.double(), X.half()), (X.to("meta"), X.long().to("meta"))])
    assert [node.args[1] for node in nodes(gm) if node.target is getattr] == [
        "dtype",
        "device",
        "dtype",
        "dtype",
        "device",
    ]


def test_items_of_an_untyped_argument_keep_their_own_dtypes():
    gm = simplified(lambda xs: (xs[0].dtype, xs[1].dtype, xs[0][0].dtype), [(X,), ([X, X.long()],)])
    assert gm([X, X.long()]) == (torch.float32, torch.int64, torch.float32)


def test_a_dtype_is_not_followed_past_a_change_in_place():
    def model(x):
        x = torch.clone(x)
        view = x.t()
        x.data = x.data.double()
        return view.dtype, x.dtype

    assert simplified(model, [(X,)])(X.clone()) == (torch.float32, torch.float64)
