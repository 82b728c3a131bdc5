import copy
import io
import pickle
import types

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.export import Dim

import astfx
from astfx.ir.regions import Region, all_graphs

BATCH, LENGTH = Dim("batch", min=1), Dim("length", min=2, max=64)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        batch, length, width = x.shape
        assert length <= 64 and width == self.qkv.weight.size(1)
        qkv = self.qkv(x)
        q, k, v = qkv.view(qkv.size(0), qkv.size(1), 3, 2, qkv.size(2) // 6).permute(2, 0, 3, 1, 4).unbind(0)
        scores = q @ k.transpose(-1, -2)
        if scores.size(-1) > 1:
            scores = scores.tril()
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, width))


def traced(model, args, dynamic_shapes, calls=(), **options):
    """The graph, which has to agree with the model on the example and on the calls."""
    gm = astfx.symbolic_trace(model, example_args=args, dynamic_shapes=dynamic_shapes, **options)
    for part in all_graphs(gm):
        part.graph.lint()
    for each in (args, *calls):
        torch.testing.assert_close(gm(*copy.deepcopy(each)), model(*copy.deepcopy(each)))
    return gm


def attention():
    model = Attention().eval()
    calls = [(torch.rand(1, 2, 8),), (torch.rand(3, 64, 8),)]
    return model, traced(model, (torch.rand(2, 5, 8),), {"x": {0: BATCH, 1: LENGTH}}, calls)


def regions(gm):
    return sum(isinstance(each, Region) for each in gm.modules())


def targets(gm):
    return [getattr(node.target, "__name__", node.target) for node in gm.graph.nodes if node.op.startswith("call")]


def rows(*counts):
    return [(torch.rand(count, 3),) for count in counts]


def test_what_the_declaration_and_the_weights_decide_is_folded():
    _, gm = attention()
    assert not regions(gm) and not {"check", "check_length", "floordiv", "gt", "le"} & set(targets(gm))
    assert targets(gm)[0] in ("guard_sizes", "guard_all") and targets(gm).count("size") == 2


def test_the_nodes_have_their_shapes():
    _, gm = attention()
    notes = {node.name: node.meta.get("val") for node in gm.graph.nodes}
    assert str(list(notes["x"].shape)) == str(list(notes["out"].shape)) == "[batch, length, 8]"
    assert str(list(notes["tril"].shape)) == "[batch, 2, length, length]"


def test_a_test_that_the_range_leaves_open_stays():
    def model(x):
        if x.size(0) > 4:
            x = x + 1
        if x.size(0) > 1 and x.size(1) == 3:
            x = x * 2
        return x

    assert regions(traced(model, *rows(3), ({0: Dim("n", min=2)},), rows(2, 4, 5))) == 1
    assert regions(traced(model, *rows(3), ({0: Dim("n", min=2, max=4)},), rows(2, 4))) == 0
    assert targets(traced(model, *rows(3), {})) == ["guard_sizes", "mul"]


def test_sizes_of_zero_and_one_are_in_the_range():
    def model(x):
        return x.sum(0) if x.size(0) > 1 else x.new_full((3,), x.size(0))

    assert regions(traced(model, *rows(3), ({0: Dim("n")},), rows(0, 1, 2))) == 1


def test_axes_with_one_dim_are_equal_and_derived_dims_divide():
    def model(x, y):
        assert y.size(0) % 2 == 0 and y.size(0) // 2 == x.size(0)
        return x + y[::2]

    n = Dim("n")
    gm = traced(model, (torch.rand(2), torch.rand(4)), ({0: n}, {0: 2 * n}), [(torch.rand(3), torch.rand(6))])
    assert targets(gm) == ["guard_sizes", "getitem", "add"]
    with pytest.raises(astfx.GuardError, match=r"axis 0 of argument y has size 5.*2\*n.*argument x has size 3"):
        gm(torch.rand(3), torch.rand(5))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (torch.rand(2, 5, 9), "axis 2 of argument x has size 9, but dynamic_shapes leaves it fixed at 8"),
        (torch.rand(2, 65, 8), "axis 1 of argument x has size 65, .* with 2 <= length <= 64"),
        (torch.rand(0, 5, 8), "axis 0 of argument x has size 0, .* with batch >= 1"),
        (torch.rand(5, 8), "argument x is a tensor of rank 2, but was traced as a tensor of rank 3"),
        (None, "argument x is of type NoneType"),
    ],
)
def test_the_guard_names_what_breaks_the_declaration(given, message):
    with pytest.raises(astfx.GuardError, match=message):
        attention()[1](given)


def test_tensors_inside_arguments_are_guarded():
    def model(batch, *rest, extra):
        return batch["ids"][1] * batch["ids"][1].size(1) + rest[0].size(0) + extra.scale.size(0)

    def call(ids=3, rest=2, scale=4):
        extra = types.SimpleNamespace(scale=torch.ones(scale))
        return ({"ids": [None, torch.ones(2, ids)]}, torch.ones(rest)), {"extra": extra}

    args, kwargs = call()
    gm = astfx.symbolic_trace(model, example_args=args, example_kwargs=kwargs, dynamic_shapes={})
    assert gm(*args, **kwargs).tolist() == [[9.0] * 3] * 2 and "size" not in targets(gm)
    for changed, name in {"ids": r"batch\['ids'\]\[1\]", "rest": r"rest\[0\]", "scale": "extra.scale"}.items():
        args, kwargs = call(**{changed: 5})
        with pytest.raises(astfx.GuardError, match=f"argument {name} has size 5"):
            gm(*args, **kwargs)


def test_an_int_stays_symbolic_unless_it_is_declared():
    def model(x, n):
        return x + n if n > 0 else x - 1

    x = torch.rand(2)
    assert regions(traced(model, (x, 3), {}, [(x, -1), (x, 5)])) == 1
    gm = traced(model, (x, 3), {"n": Dim("n", min=1)}, [(x, 1), (x, 5)])
    assert not regions(gm)
    with pytest.raises(astfx.GuardError, match="argument n is 0"):
        gm(x, 0)


def test_a_loop_over_a_fixed_size_is_unrolled():
    def model(x):
        total = x[:, :1]
        for column in range(x.size(1)):
            total = torch.cat([total, x[:, column : column + 1] * total.size(1)], 1)
        for row in range(x.size(0)):
            total = total + row
        return total

    gm = traced(model, *rows(2), ({0: BATCH},), rows(1, 4))
    assert regions(gm) == 1 and targets(gm).count("cat") == 3
    assert not regions(traced(model, *rows(2), {}))


def test_a_size_that_depends_on_data_is_not_folded():
    def model(x):
        kept = x[x > 0]
        return kept * 2 if kept.size(0) > 1 else kept

    calls = [(torch.tensor([-1.0, -1, 1]),), (torch.tensor([-1.0, -1, -1]),)]
    assert regions(traced(model, (torch.ones(3),), {}, calls)) == 1


def test_a_size_is_read_again_after_a_change_in_place():
    def model(x):
        y = x.clone()
        alias, before = y.contiguous(), y.size(0)
        alias.t_()
        return before, y.size(0)

    assert traced(model, *rows(2), {})(*rows(2)[0]) == (2, 3)


def test_another_dtype_or_a_layer_of_the_same_sizes_still_works():
    model, gm = attention()
    gm.qkv = model.qkv = nn.Linear(8, 24, bias=False)
    x = torch.rand(2, 3, 8, dtype=torch.float64)
    torch.testing.assert_close(gm.double()(x), model.double()(x))


def test_a_layer_that_gives_other_sizes_is_noticed():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(3, 4)

        def forward(self, x):
            y = self.up(x)
            return y * 2 if y.size(1) > 4 else y / y.size(1)

    gm = traced(Model(), *rows(2), ({0: BATCH},), rows(5))
    assert not regions(gm)
    gm.up = nn.Linear(3, 6)
    with pytest.raises(astfx.GuardError, match=r"has the shape \(2, 6\), but the graph relies on \(2, 4\)"):
        gm(*rows(2)[0])


def test_the_graph_saves_splits_scripts_and_verifies():
    model, gm = attention()
    x, buffer = torch.rand(3, 4, 8), io.BytesIO()
    torch.save(gm, buffer)
    buffer.seek(0)
    others = [
        copy.deepcopy(gm),
        pickle.loads(pickle.dumps(gm)),
        torch.load(buffer, weights_only=False),
        astfx.split_at_modules(gm, ["out"]),
        torch.jit.script(gm),
        fx.Interpreter(gm).run,
    ]
    for other in others:
        torch.testing.assert_close(other(x), model(x))
        with pytest.raises(Exception, match="argument x"):
            other(torch.rand(3, 65, 8))
    assert astfx.verify(gm, model, (x,)).ok


def test_the_graph_exports():
    model, gm = attention()
    sizes = {"x": {0: Dim("batch", min=1), 1: LENGTH}}
    program = torch.export.export(gm, (torch.rand(2, 5, 8),), dynamic_shapes=sizes)
    x = torch.rand(3, 7, 8)
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("check", [False, True])
def test_a_tracer_takes_the_option(check):
    class Model(nn.Module):
        def forward(self, x):
            if x.size(1) > 2:
                x = x + 1
            return x * 2 if x.sum() > 0 else x

    model = Model()
    tracer = astfx.Tracer(example_args=rows(2)[0], dynamic_shapes=({0: BATCH},), check=check)
    gm = fx.GraphModule(model, tracer.trace(model))
    assert regions(gm) == 1
    for x in (torch.ones(4, 3), torch.full((1, 3), -2.0)):
        torch.testing.assert_close(gm(x), model(x))


def test_explain_reports_the_guard_and_not_what_was_folded():
    report = astfx.explain(Attention(), example_args=(torch.rand(2, 5, 8),), dynamic_shapes=({0: BATCH, 1: LENGTH},))
    assert "x has sizes (batch, length, 8)" in str(report)
    assert not [note for note in report.notes if note["kind"] in ("staged", "checked")]


def test_a_graph_from_torch_fx_is_narrowed_too():
    gm = astfx.trace_with_fallback(lambda x: x / x.size(1), example_args=rows(2)[0], dynamic_shapes=({0: BATCH},))
    assert gm.meta["tracer"] == "fx" and targets(gm) == ["guard_sizes", "truediv"]
    assert gm(torch.ones(1, 3)).tolist() == [[pytest.approx(1 / 3)] * 3]


def test_a_declaration_needs_an_example_that_fits():
    with pytest.raises(ValueError, match="give example_args"):
        astfx.symbolic_trace(Attention(), dynamic_shapes={})
    with pytest.raises(ValueError, match="axis 1 of x is 1 in the example, but dynamic_shapes allows 2 to 64"):
        astfx.symbolic_trace(Attention(), example_args=(torch.rand(2, 1, 8),), dynamic_shapes=({1: LENGTH},))


def test_sizes_that_depend_on_a_dtype_are_not_taken_for_granted():
    picked = traced(lambda x, index: x[index].size(0), (torch.rand(3), torch.tensor([0, 1, 1])), {})
    with pytest.raises(astfx.GuardError, match=r"has the shape \(1,\)"):
        picked(torch.rand(3), torch.tensor([True, False, False]))
    halves = traced(lambda x: x.view(torch.int16).size(0), (torch.rand(4),), {})
    with pytest.raises(astfx.GuardError, match=r"has the shape \(16,\)"):
        halves(torch.rand(4).double())


def test_what_only_a_layer_implies_of_an_argument_is_guarded():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(1, 1, 7)

        def forward(self, x):
            return self.conv(x).sum() / x[:, :5].size(1)

    gm = traced(Model(), (torch.rand(1, 9),), ({1: LENGTH},), [(torch.rand(1, 7),)])
    gm.conv = nn.Conv1d(1, 1, 1)
    with pytest.raises(astfx.GuardError, match=r"has the shape \(1, 3\)"):
        gm(torch.rand(1, 3))


def test_guards_of_layers_share_a_node():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(3, 4), nn.Linear(3, 2)

        def forward(self, x):
            left, right = self.left(x), self.right(x)
            both = torch.cat([left / left.size(1), right], 1)
            return both / both.size(1)

    gm = traced(Model(), *rows(2), ({0: BATCH},), rows(5))
    assert targets(gm)[2:] == ["left", "right", "guard_all", "truediv", "cat", "truediv"]
    gm.right = nn.Linear(3, 3)
    with pytest.raises(astfx.GuardError, match="the tensor `right`"):
        gm(*rows(2)[0])


def test_numpy_arithmetic_on_fixed_sizes_is_folded():
    def model(x):
        if (np.array(x.shape[1:]) % np.power(3, 1) > 0).any():
            raise ValueError("not a multiple of 3")
        padded = x.new_zeros(x.size(0), int(np.ceil(x.size(1) / 2)) * 2)
        return padded + 1 if padded.size(1) == 4 else padded

    assert targets(traced(model, *rows(2), ({0: BATCH},), rows(5))) == ["guard_sizes", "size", "new_zeros", "add"]


def test_an_array_that_is_written_to_is_not_folded():
    def model(x):
        sizes = np.array(x.shape)
        sizes += 1
        return x * int(sizes.sum())

    assert traced(model, *rows(2), {})(torch.ones(2, 3)).tolist() == [[7.0] * 3] * 2


class Unfit(Exception):
    pass


def test_a_try_goes_only_if_nothing_is_left_to_catch():
    def model(x, caught=Unfit):
        try:
            if x.size(1) != 3:
                raise Unfit
            return x.view(2, 3)
        except caught:
            return x.sum()

    assert not regions(traced(model, *rows(2), ({0: BATCH},)))
    assert regions(traced(model, *rows(2), ({1: BATCH},), [(torch.rand(2, 4),)]))
    assert regions(traced(lambda x: model(x, (Unfit, RuntimeError)), *rows(2), ({0: BATCH},), rows(3)))


def test_einops_leaves_only_its_operations(monkeypatch):
    einops = pytest.importorskip("einops")
    monkeypatch.setattr("einops._backends._type2backend", {})  # as before its first use

    def model(x):
        return einops.rearrange(x, "b (h d) -> h b d", h=3)

    assert targets(traced(model, *rows(2), ({0: BATCH},), rows(5))) == ["guard_sizes", "size", "reshape", "permute"]


def test_the_example_may_leave_out_a_concrete_argument():
    def model(x, scaled):
        return x * x.size(0) if scaled else x

    gm = astfx.symbolic_trace(model, {"scaled": True}, example_args=(torch.ones(2),), dynamic_shapes={})
    assert gm(torch.ones(2), True).tolist() == [2.0, 2.0] and "size" not in targets(gm)


def test_a_region_that_loses_a_result_has_notes_for_the_rest():
    def model(x):
        width = 3
        if x.sum() > 0:
            x, width = x + 1, x.size(1)
        return x * width

    (call,) = traced(model, *rows(2), {}).graph.find_nodes(op="call_module")
    assert [each.shape for each in call.meta["val"]] == [(2, 3)] and len(call.meta["signature"].results) == 1
