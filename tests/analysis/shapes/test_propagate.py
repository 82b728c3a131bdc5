import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.export import Dim

import astfx
from astfx.analysis.shapes.kernels import Kernels
from astfx.analysis.shapes.tensors import Tensors
from astfx.ir.regions import all_graphs
from benchmarks.shapes.watching import Watcher

ROWS = ({0: Dim("n")},)
CALLS = [(sign * torch.rand(rows, 3),) for rows in (4, 0, 1, 2, 8, 9, 13) for sign in (1, -1)]


def noted(model, calls=CALLS, sizes=ROWS, missing=(), **options):
    """The graph with its notes, which have to be true of each call."""
    gm = model if isinstance(model, fx.GraphModule) else astfx.symbolic_trace(model, example_args=calls[0], **options)
    astfx.propagate_shapes(gm, calls[0], dynamic_shapes=sizes)
    watcher = Watcher(gm)
    for args in calls:
        watcher(*copy.deepcopy(args))
    assert watcher.false == []
    assert {node.name for node in watcher.missing} == set(missing)
    return gm


def shown(note):
    return ", ".join(map(str, note.shape)) if isinstance(note, torch.Tensor) else [shown(each) for each in note]


def result(gm):
    return shown(fx.map_arg(gm.graph.output_node().args[0], lambda node: node.meta["val"]))


def nodes(gm, target):
    return [node for part in all_graphs(gm) for node in part.graph.nodes if node.target == target]


def signature(gm):
    (found,) = [node.meta["signature"] for node in gm.graph.nodes if "signature" in node.meta]
    return found


def pads(x):
    if x.size(0) <= 8:
        x = torch.cat([x, x.new_zeros(8 - x.size(0), 3)])
    return x


def test_a_note_is_a_fake_tensor_with_metadata():
    gm = noted(nn.Sequential(nn.Linear(3, 5), nn.Flatten(0)))
    note, metadata = (gm.graph.output_node().args[0].meta[key] for key in ("val", "tensor_meta"))
    assert (type(note).__name__, shown(note), note.device.type) == ("FakeTensor", "5*n", "cpu")
    assert (str(metadata.shape[0]), metadata.dtype, metadata.requires_grad) == ("5*n", torch.float32, True)


@pytest.mark.parametrize(("sizes", "expected"), [(None, "s0, s1"), ({}, "1, 3"), ({"x": {1: Dim("d")}}, "1, d")])
def test_what_varies(sizes, expected):
    assert result(noted(lambda x: x + 1, [(torch.ones(1, 3),)], sizes)) == expected


def test_derived_and_shared_dims():
    n = Dim("n")
    gm = noted(lambda x, y: torch.cat([x, y]), [(torch.ones(2), torch.ones(5))], ([n], [2 * n + 1]))
    assert result(gm) == "3*n + 1"


def test_an_arm_keeps_what_it_learns():
    def model(x):
        if x.size(0) == 1:
            x = x.squeeze(0)[None] * 2
        return pads(x), x[:8]

    gm = noted(model)
    assert shown(nodes(gm, "squeeze")[0].meta["val"]) == "3"
    assert result(gm) == ["Max(8, n), 3", "Min(8, n), 3"]


def test_sizes_that_depend_on_data_are_fresh_each_time():
    def model(x):
        first = x[x[:, 0] > 0]
        return first, x[x[:, 1] > 0.5], first + 1, x if x.sum() > 0 else x[:, :1]

    first, second, same, either = result(noted(model))
    assert first == same != second and first.startswith("u") and either.startswith("n, u")


def test_a_loop_tells_which_axes_grow():
    def model(x):
        total, rows = x, x
        while rows.size(0) < 6:
            total, rows = total * 2, torch.cat([rows, x.new_ones(1, 3)])
        return total, rows

    gm = noted(model)
    found = signature(gm)
    assert sorted(found.growing_axes) == [(), (0,)] and result(gm)[0] == "n, 3"
    assert sorted(shown(found.carried))[1].startswith("u")
    assert (shown(found.operands), found.writes, found.has_unknown_effects) == (["n, 3"], (), False)


def test_a_list_that_a_loop_fills():
    def model(x):
        rows = [x.sum(0)]
        for row in x:
            rows.append(row * 2)
        return torch.stack(rows)

    assert result(noted(model)).endswith(", 3")


def test_a_rank_that_varies_leaves_only_those_nodes_without_a_note():
    gm = noted(lambda x: (x.squeeze().sum(), x.t()), missing=["squeeze"])
    assert result(gm) == ["", "3, n"]


def test_a_tensor_that_is_reshaped_in_place_has_no_note():
    def model(x):
        y = x.clone()
        y.unsqueeze_(0)
        return y + 1

    assert result(noted(model, missing=["clone"])) == "1, n, 3"


def test_a_size_that_is_padded_again_and_again_stays_short():
    def model(x):
        for window in (2, 3, 5, 7, 2, 3):
            x = nn.functional.pad(x, (0, 0, 0, (window - x.size(0) % window) % window))[::2]
        return x

    rows, columns = result(noted(model)).rsplit(", ", 1)
    assert len(rows) < 200 and columns == "3"


def test_autocast_and_no_grad_are_followed():
    def model(x):
        with torch.autocast("cpu"), torch.no_grad():
            low = x @ x.t()
        return low, x @ x.t()

    notes = [node.meta["val"] for node in noted(model, CALLS[:1]).graph.output_node().args[0]]
    assert [note.dtype for note in notes] == [torch.bfloat16, torch.float32]


def test_numpy_numbers_and_starred_calls():
    def model(x):
        return x.reshape(*x.shape[:-1], 1, 3) / np.sqrt(x.size(0))

    assert result(noted(astfx.symbolic_trace(model))) == "n, 1, 3"


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.scales = torch.zeros(0, 3), [torch.ones(3)]

    def forward(self, x):
        self.seen = torch.cat([self.seen, x])
        self.scales = [scale * 2 for scale in self.scales]
        return self.seen * self.scales[0]


def test_state_has_the_sizes_that_any_call_can_leave():
    first, second = result(noted(Remembers())).split(", ")
    assert "u" in first and second == "3"


class Grows(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Buffer(torch.ones(5, 3)), np.sqrt(2)
        self.weight = nn.Parameter(torch.ones(2, 2, 3), requires_grad=False)

    def forward(self, x):
        if x.size(0) > self.table.size(0):
            self.table = nn.Buffer(torch.ones(x.size(0), 3).to(torch.get_default_dtype()))
        return self.table[: x.size(0)] * self.scale, self.weight.view(12).unsqueeze_(0), self.weight + 1


def test_a_buffer_that_grows_and_a_view_that_is_reshaped():
    assert result(noted(Grows(), missing=["view"])) == ["n, 3", "1, 12", "2, 2, 3"]


WIDTHS, calls_made = [2], []


@torch.fx.wrap
def wrapped(x, pad=True):
    return (pads(x) if pad else x)[:, : WIDTHS[-1]]


@torch.fx.wrap
def widens():
    WIDTHS.append(3 if WIDTHS[-1] == 2 else 2)


class Rounds(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.rows = x.size(0)
        return x.round().t()


class Leaf(nn.Module):
    def forward(self, x):
        return x.repeat(2, 1)


def test_code_that_is_called_as_a_whole_is_followed():
    assert result(noted(lambda x: Rounds.apply(wrapped(x)))) == "2, Max(8, n)"
    assert result(noted(nn.Sequential(Leaf()), leaf_modules=[Leaf])) == "2*n, 3"


class Alternates(nn.Module):
    def __init__(self):
        super().__init__()
        self.width = 1

    def forward(self, x):
        self.width = 3 - self.width
        return x[:, : self.width]


@torch.fx.wrap
def lifts(x):
    x.unsqueeze_(0)


@torch.fx.wrap
def refuses(x):
    raise KeyError


def test_effects_of_code_that_is_called_as_a_whole():
    def model(x):
        y = x.clone()
        lifts(y)
        return refuses(x) if x.size(0) > 20 else y + 1, x.size(0)

    noted(model, missing=["clone", "add", "getitem"])
    noted(nn.Sequential(Alternates()), leaf_modules=[Alternates], missing=["_0"])


def test_a_global_that_the_graph_changes_is_not_relied_on():
    def model(x):
        y = wrapped(x)
        widens()
        return y

    gm = astfx.symbolic_trace(model)
    astfx.propagate_shapes(gm, CALLS[0])
    assert WIDTHS == [2] and "val" not in nodes(gm, wrapped)[0].meta


def test_hooks_are_neither_run_nor_trusted():
    model = nn.Sequential(nn.Linear(3, 5))
    gm = fx.symbolic_trace(model)
    model[0].register_forward_hook(lambda layer, args, output: calls_made.append(1) or output[:, :1])
    astfx.propagate_shapes(gm, CALLS[0])
    assert calls_made == [] and "val" not in nodes(gm, "0")[0].meta


def test_nothing_is_run_or_changed():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.GRUCell(4, 2))
    gm, before, draws = astfx.symbolic_trace(model), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    astfx.propagate_shapes(gm, CALLS[0], dynamic_shapes=ROWS)
    assert result(gm) == "n, 2" and torch.equal(draws, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_without_data():
    with torch.device("meta"):
        gm, x = astfx.symbolic_trace(nn.Sequential(nn.Linear(10**6, 10**6))), torch.empty(2, 10**6)
    astfx.propagate_shapes(gm, (x,), dynamic_shapes=ROWS)
    assert result(gm) == "n, 1000000"


def test_graphs_of_torchs_own_tracers():
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Flatten(0))
    assert result(noted(fx.symbolic_trace(model))) == "5*n"
    exported = torch.export.export(model, CALLS[0], dynamic_shapes=ROWS).module()
    astfx.propagate_shapes(exported, CALLS[0], dynamic_shapes=ROWS)
    assert result(exported) == ["5*n"]


def test_repeated_layers_are_analysed_once(monkeypatch):
    computed, compute = [], Tensors._compute
    monkeypatch.setattr(Tensors, "_compute", lambda *args: computed.append(args) or compute(*args))
    monkeypatch.delattr(Kernels, "result")
    noted(nn.Sequential(*[layer for _ in range(20) for layer in (nn.Linear(3, 3), nn.ReLU())]))
    assert len(computed) == 3  # the first input alone needs no gradient


def test_new_notes_replace_the_old_and_leave_copies_alone():
    gm = noted(pads)
    twin = noted(copy.deepcopy(gm), CALLS[:1], {})
    assert (result(gm), result(twin)) == ("Max(8, n), 3", "8, 3")
    assert [shown(nodes(each, "new_zeros")[0].meta["val"]) for each in (gm, twin)] == ["8 - n, 3", "4, 3"]


def test_testing_a_noted_size_changes_no_note():
    gm = noted(lambda x: x + 1)
    assert gm.graph.output_node().args[0].meta["val"].shape[0] == 4
    assert result(gm) == "n, 3"


def saved(gm):
    torch.save(gm, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda gm: pickle.loads(pickle.dumps(gm)), saved])
def test_a_graph_with_shapes_can_be_copied_and_saved(duplicate):
    twin = duplicate(noted(pads))
    assert all(torch.equal(twin(*args), pads(*args)) for args in CALLS)
    assert result(noted(twin)) == "Max(8, n), 3"


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ({"z": None}, ValueError, "names 'z', but the example's arguments are x, y"),
        ((None,), ValueError, "has 1 entries, but needs one for each"),
        ("x", TypeError, "a dict by argument name"),
        ({"x": {2: Dim("n")}}, ValueError, "axis 2 of x, which has 2 axes"),
        ({"x": [None]}, ValueError, "x has 2 axes"),
        ({"x": Dim("n")}, TypeError, "is a dict by axis"),
        ({"x": {0: "n"}}, TypeError, "needs a torch.export.Dim, an int or None for axis 0 of x"),
        ({"x": {0: 5}}, ValueError, "is 4 in the example, but dynamic_shapes fixes it at 5"),
        ({"x": {0: Dim("n", min=5, max=9)}}, ValueError, "allows 5 to 9"),
        ({"x": {1: 2 * Dim("n")}}, ValueError, r"not of the declared form 2\*n"),
        ({"x": [Dim("n")] * 2}, ValueError, "ties axis 0 of x and axis 1 of x"),
        ({"y": {"b": {0: Dim("n")}}}, ValueError, "names 'b' in y"),
    ],
)
def test_a_bad_declaration_is_explained_and_keeps_the_notes(sizes, error, message):
    example = (torch.ones(4, 3), {"a": torch.ones(3)})
    gm = noted(lambda x, y: x + y["a"], [example], {})
    with pytest.raises(error, match=message):
        astfx.propagate_shapes(gm, example, dynamic_shapes=sizes)
    assert result(gm) == "4, 3"


def test_a_bad_example_is_explained():
    gm = astfx.symbolic_trace(lambda x: x.t() if x.dim() == 2 else x, example_args=CALLS[0])
    with pytest.raises(TypeError, match="lacks the argument 'x'"):
        astfx.propagate_shapes(gm)
    with pytest.raises(TypeError, match="is a tuple of arguments"):
        astfx.propagate_shapes(gm, torch.ones(4, 3))
    with pytest.raises(ValueError, match="traced for other calls"):
        astfx.propagate_shapes(gm, (torch.ones(4),))
    with pytest.raises(TypeError, match="trace the model first"):
        astfx.propagate_shapes(nn.ReLU(), CALLS[0])


def test_a_size_that_depends_on_a_remainder():
    def thirds(x):
        return x.tensor_split(3)[1] if len(x) >= 3 else x

    noted(thirds, [(torch.ones(n, 3),) for n in (3, 5, 8)])


def test_notes_stay_true_when_a_region_loses_dead_values():
    def grows(x):
        dead, kept = (x[:1] * 2, x + 1) if x.sum() > 0 else (x[:1] + 1, x * 3)
        for _ in range(len(x)):
            dead, kept = dead + 1, torch.cat([kept, kept], 1)
        return kept

    gm = astfx.symbolic_trace(grows)
    astfx.propagate_shapes(gm, (torch.ones(2, 3),))
    assert astfx.eliminate_dead_code(gm)
    watcher = Watcher(gm)
    watcher(torch.ones(3, 5))
    assert not watcher.false
    branch, loop = (node.meta["signature"] for node in gm.graph.find_nodes(op="call_module"))
    assert (len(branch.operands), len(branch.results)) == (1, 1)
    assert (loop.growing_axes, len(loop.carried), len(loop.operands)) == (((), (1,)), 2, 1)
