import copy
import operator
import pickle
from typing import Dict, List, NamedTuple, Optional, Tuple  # noqa: UP035

import pytest
import torch
from torch import Tensor, fx, nn

from astfx.ir import modes, ops
from astfx.passes import SplitError, split_at_modules, split_module
from tests.ir.building import assert_agree, build, gated

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
X = torch.arange(12.0).view(4, 3)


def shatter(module, **options):
    """One piece for each node, so that every value crosses a cut."""
    position = {node: index for index, node in enumerate(module.graph.nodes)}
    return split_module(module, module, position.__getitem__, **options)


def by_name(module, **partitions):
    return split_module(module, module, lambda node: partitions[node.name])


class Pair(NamedTuple):
    values: Tensor
    count: int


def measured(x):
    return x.size(0), x + 1


def with_tuple(g, t: Tuple[Tensor, int]):  # noqa: UP006
    return t[0] * t[-1]


def with_tuple_slice(g, t: tuple[Tensor, int, float]):
    return t[:2][0] + t[1:][1]


def with_list(g, items: List[Tensor]):  # noqa: UP006
    return g(torch.cat, items[1:]) + items[-1].sum()


def with_dict(g, table: Dict[str, List[int]], x):  # noqa: UP006
    return x * table["sizes"][0]


def with_named_tuple(g, pair: Pair):
    return pair.values * pair.count + pair[1]


def with_optional(g, t: tuple[Tensor, Optional[Tensor]]):  # noqa: UP045
    return g(nn.functional.linear, t[0], t[0], t[1])


def with_result(g, x) -> tuple[Tensor, int]:
    return x + 1, x.dim()


def with_list_built(g, x):
    sizes = g(list, [])
    sizes.append(x.size(0))
    return x.sum() * sizes[0]


TYPED = {
    "Tuple": (with_tuple, ((X, 2),)),
    "tuple slice": (with_tuple_slice, ((X, 2, 0.5),)),
    "List": (with_list, ([X, X, X],)),
    "Dict": (with_dict, ({"sizes": [3]}, X)),
    "NamedTuple": (with_named_tuple, (Pair(X, 2),)),
    "Optional": (with_optional, ((X, None),)),
    "result": (with_result, (X,)),
    "built list": (with_list_built, (X,)),
    "size": (lambda g, x: x.view(x.size(0) * x.size()[1], -1), (X,)),
    "shape": (lambda g, x: x.new_ones(x.shape[:1]) / (x.shape[-1] / 2), (X,)),
    "chunk": (lambda g, x: x.chunk(2)[0] + g(torch.split, x, 2)[-1], (X,)),
    "max": (lambda g, x: x.max(0).values + x.max() + g(torch.max, x, x)[0] + g(torch.topk, x, 1)[1][0], (X,)),
    "item": (lambda g, x: x * (x.sum().item() + 1), (X,)),
    "dtype": (lambda g, x: g(torch.ones, 3, dtype=x.dtype, device=x.device), (X,)),
    "comparison": (lambda g, x: x.sum(0, x.dim() > 1), (X,)),
    "default": (lambda g, x, power=2: x**power, (X,)),
    "unannotated function": (lambda g, x: g(measured, x)[1] * g(measured, x)[0], (X,)),
    "LSTM": (lambda g, x: g.run("lstm", x)[1][0], (X,)),
}


@pytest.mark.parametrize("name", TYPED)
def test_every_piece_scripts(name):
    forward, arguments = TYPED[name]
    module = build(forward, lstm=nn.LSTM(3, 2))
    split = shatter(module)
    for piece in split.children():
        assert all(node.type is not None for node in piece.graph.nodes)
        torch.jit.script(piece)
    assert_agree(torch.jit.script(split), module, [arguments])


def test_the_example_gives_types():
    module = build(lambda g, items, n: items[0] * n)
    module.meta["example"] = ([X.to("meta")],), {"n": 2}
    first, second = shatter(module).children()
    assert [node.type for node in first.graph.nodes] == [list[Tensor], Tensor, Tensor]
    assert [node.type for node in second.graph.find_nodes(op="placeholder")] == [Tensor, int]


def test_a_graph_with_regions_splits_scripts_and_saves():
    module = gated()
    split = shatter(module)
    assert_agree(split, module)
    assert_agree(torch.jit.script(split), module)
    assert_agree(pickle.loads(pickle.dumps(split)), module)


def test_a_plain_graph_splits_as_torch_does_it():
    module = fx.symbolic_trace(nn.Sequential(nn.Sequential(nn.Linear(3, 3)), nn.ReLU()))
    ours, theirs = {}, {}

    def callback(node):
        return int(node.target == "1")

    split = split_module(module, module, callback, ours)
    stock = fx.passes.split_module.split_module(module, module, callback, theirs)
    assert ours == theirs and list(split.state_dict()) == list(stock.state_dict())
    assert_agree(split, module)


def test_the_options_of_torch():
    split = shatter(build(lambda g, x: x + 1), keep_original_input_name=False, partition_affix="pp", tuple_return=True)
    assert split.submod_pp_1(arg_0=1) == (2,) and split(1) == 2


def test_pure_nodes_may_be_interleaved():
    module = build(lambda g, x: x.sin().relu_() + x.cos().abs_() + x.tan())
    assert_agree(by_name(module, sin=0, relu_=0, cos=1, abs_=1, add=2, tan=0, add_1=2), module)


def test_an_effect_decides_the_order_of_the_pieces():
    module = build(lambda g, x, y: (y.cos(), x.sin(), x.add_(1)))
    split = by_name(module, cos=0, sin=1, add_=0)
    assert [node.target for node in split.graph.find_nodes(op="call_module")] == ["submod_1", "submod_0"]
    assert_agree(split, module, [(X, X + 1)])


@pytest.mark.parametrize(
    "forward, partitions",
    [
        (lambda g, x: x.sin().cos().tan(), {"sin": 0, "cos": 1, "tan": 0}),
        (lambda g, x: (x.sin(), x.add_(1), x.cos()), {"sin": 0, "add_": 1, "cos": 0}),
        (lambda g, x: (x.bernoulli(), g(torch.rand, 1), g(print)), {"bernoulli": 0, "rand": 1, "print_1": 0}),
        (lambda g, x: ((y := x.sin()).t().zero_(), y.cos()), {"sin": 0, "t": 0, "zero_": 1, "cos": 0}),
    ],
)
def test_a_partition_that_changes_the_meaning_is_refused(forward, partitions):
    with pytest.raises(SplitError, match="cycle") as refusal:
        by_name(build(forward), **partitions)
    assert all(f"`{name}`" in str(refusal.value) for name in list(partitions)[-2:])


def test_a_layer_that_updates_its_statistics_keeps_its_place():
    def forward(g, x):
        return g.get("norm.running_mean").sin(), g.run("norm", x), g.get("norm.running_mean").cos()

    with pytest.raises(SplitError, match="because of an effect"):
        by_name(build(forward, norm=nn.BatchNorm1d(3)), sin=0, norm=1, cos=0)


def inside(kind, *args):
    def forward(g, x):
        mode = g(modes.enter_mode, kind, *args)
        y = (x @ x.t()) @ g(torch.rand, 4, 4)
        g(modes.exit_mode, mode)
        return y, x * g(torch.rand, 1)

    return build(forward)


@pytest.mark.parametrize("mode", [("no_grad",), ("autocast", "cpu"), ("fork_rng", [])])
def test_a_cut_inside_a_mode(mode):
    module, x = inside(*mode), X.clone().requires_grad_()
    split = shatter(module)
    assert_agree(split, module, [X])
    assert [each.requires_grad for each in split(x)] == [each.requires_grad for each in module(x)]
    with pytest.raises(RuntimeError):
        split(X[:2])
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and modes.depth() == 0


def test_each_piece_enters_the_mode_itself():
    piece = shatter(inside("no_grad")).submod_3
    assert not piece(X.clone().requires_grad_(), X.t()).requires_grad


def test_signature_training_meta_and_ties_survive():
    def forward(g, x, scale=2, *, shift):
        return g.run("a_0", g.run("a.0", x)) * scale + shift + g.get("a.training")

    module = build(forward, a=nn.Sequential(nn.Linear(3, 3)), a_0=nn.Linear(3, 3)).eval()
    module.a_0.weight = module.a[0].weight
    module.meta["origin"] = "test"
    for split in (shatter(module), split_module(module, module, lambda node: 0)):
        assert split.meta["origin"] == "test" and not any(part.training for part in split.modules())
        assert len(list(split.parameters())) == 3
        torch.testing.assert_close(split(X, shift=1), module(X, shift=1))
        torch.testing.assert_close(copy.deepcopy(split).train()(X, shift=1), module(X, shift=2))
        with pytest.raises(TypeError, match="positional"):
            split(X, 2, 1)


def test_pieces_share_a_buffer_after_to():
    module = build(lambda g, x: (g.get("total").add_(x), g.get("total") * 1)[1], {"total": torch.zeros(1)})
    split = shatter(module).double()
    assert [split(torch.ones(1)).item() for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("finish", [lambda split: split, copy.deepcopy, torch.jit.script])
def test_pieces_share_the_state_of_the_root(finish):
    def forward(g, x):
        g(ops.write_state, g.root(), "seen", g(operator.add, g(ops.read_state, g.root(), "seen"), 1))
        return x * g(ops.read_state, g.root(), "seen")

    split = finish(shatter(build(forward, seen=0)))
    assert [split(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]


def test_the_state_of_the_root_stays_shared_with_the_uncut_graph():
    def forward(g, x):
        g(ops.write_state, g.root(), "total", g(ops.read_state, g.root(), "total") + x)

    module = build(forward, {"total": torch.zeros(1)})
    split = shatter(module)
    for each in (split, copy.deepcopy(split), pickle.loads(pickle.dumps(split))):
        each.double()(torch.ones(1))
        assert [(buffer.item(), buffer.dtype) for buffer in each.buffers()] == [(1, torch.float64)]
    assert module.total == 1


def test_split_at_modules():
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.ReLU(), nn.Linear(3, 3)), nn.Tanh())
    split = split_at_modules(fx.symbolic_trace(model), ["1", "2"])
    assert [len(list(piece.children())) for piece in split.children()] == [1, 2, 1]
    assert_agree(split, model)
    with pytest.raises(SplitError, match="'9': there is no such module"):
        split_at_modules(fx.symbolic_trace(model), ["9"])


def test_bad_arguments():
    with pytest.raises(TypeError, match="not Linear"):
        split_module(nn.Linear(1, 1), None, lambda node: 0)
    with pytest.raises(TypeError, match="gave None for `sum_1`"):
        split_module(gated(), None, lambda node: None)
