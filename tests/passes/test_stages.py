"""Where `split_at_modules` cuts, how its first piece is called, and pieces that hand on only tensors."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn

import astfx
from astfx.passes import SplitError

X = torch.arange(12.0).view(4, 3) - 4
SMALL = {"vocab_size": 99, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(3, 3)

    def forward(self, x):
        return x + self.inner(x.tanh())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.unused = nn.Linear(3, 3), nn.ModuleList([Block(), Block()]), Block()

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x


class Around(nn.Module):
    """Hands what `before` gives to `after`, with the layer `cut` between them."""

    def __init__(self, before, after):
        super().__init__()
        self.before, self.cut, self.after = before, nn.Linear(3, 3), after

    def forward(self, x):
        value = self.before(x)
        return self.after(self.cut(x), value)


def stages(model, at="cut"):
    return astfx.split_at_modules(astfx.symbolic_trace(model, example_args=(X.clone(),)), at, tensors_only=True)


def run_apart(split, *args, **kwargs):
    """As in separate processes: each piece gets new leaf tensors, and nothing else."""
    first, *others = split.children()
    result = first(*args, **kwargs)
    for piece in others:
        assert all(type(each) is torch.Tensor and each.is_contiguous() for each in result)
        result = piece(*(each.detach().clone().requires_grad_(each.requires_grad) for each in result))
    return result


@pytest.mark.parametrize("at", ["blocks.*", "*.[01]", Block, re.compile(r"blocks\.\d"), ["blocks", "blocks.1"]])
@pytest.mark.parametrize("finish", [lambda graph: graph, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_patterns_and_classes(at, finish):
    model = Stack()
    split = astfx.split_at_modules(finish(astfx.symbolic_trace(model)), at)
    names = [[name for name, _ in piece.named_children()] for piece in split.children()]
    assert names == [["stem"], ["blocks_0_inner"], ["blocks_1_inner"]]
    assert "tanh" not in split.submod_0.code
    torch.testing.assert_close(split(X), model(X))


@pytest.mark.parametrize(
    "at, why",
    [
        ("unused", "'unused': it never runs"),
        ("layers.*", r"'layers\.\*': no module that runs matches it"),
        (nn.Conv2d, "Conv2d: no module that runs matches it"),
        ([3], "3: give a module's name, a pattern or a class"),
        ("blocks.0.inner", "lies inside 'blocks.0', whose call is one node"),
    ],
)
def test_a_place_that_is_not_there(at, why):
    with pytest.raises(SplitError, match=why):
        astfx.split_at_modules(astfx.symbolic_trace(Stack(), leaf_modules=[Block]), at)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(3, 3), nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        choice, out = self.router(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (choice == number).nonzero()[:, 0]
            if rows.numel() > 0:
                out.index_add_(0, rows, expert(x[rows]))
        return out[: min(3, x.size(0))]


@pytest.mark.parametrize("tensors_only", [False, True])
def test_one_piece_for_each_expert(tensors_only):
    model = Experts()
    split = astfx.split_at_modules(astfx.symbolic_trace(model), nn.Linear, tensors_only=tensors_only)
    assert [sum(isinstance(each, nn.Linear) for each in piece.modules()) for piece in split.children()] == [1] * 4
    for x in (torch.randn(n, 3) * 5 for n in (1, 20)):
        torch.testing.assert_close(run_apart(split, x) if tensors_only else split(x), model(x))


@pytest.mark.parametrize("tensors_only", [False, True])
def test_the_first_piece_has_the_models_signature(tensors_only):
    class Many(Stack):
        def forward(self, late, x, scale=2, *more, shift, **named):
            return self.blocks[0](x * scale + more[0] + shift + named["bias"]) + late

    model, args, kwargs = Many(), (X + 1, X, 3, X + 2), {"shift": X + 3, "bias": X + 4}
    graph = astfx.symbolic_trace(model, example_args=args, example_kwargs=kwargs)
    split = astfx.split_at_modules(graph, Block, tensors_only=tensors_only)
    result = split.submod_0(*args, **kwargs)
    torch.testing.assert_close(result[-1] if tensors_only else result, 6 * X + 9)
    for each in (split, pickle.loads(pickle.dumps(split))):
        torch.testing.assert_close(each(*args, **kwargs), model(*args, **kwargs))


def test_the_first_piece_does_not_demand_what_only_later_ones_use():
    class Two(Stack):
        def forward(self, x, late):
            return self.blocks[0](self.stem(x)) + late

    model = Two()
    split = astfx.split_at_modules(astfx.symbolic_trace(model), Block)
    for first in (split.submod_0(X), split.submod_0(X, X)):
        torch.testing.assert_close(split.submod_1(first, X), model(X, X))


def none_or_tensor(x):
    return x.cos() if x.sum() > 0 else None


CROSSING = {
    "sizes": (lambda x: (x.t().shape, x.size(0) // 2), lambda y, v: y.reshape(v[0])[:, : v[1]]),
    "dtype and device": (lambda x: (x.double().dtype, x.device), lambda y, v: y.to(v[1], v[0]) * torch.finfo(v[0]).eps),
    "numbers": (lambda x: (x.sum().item(), x.argmax().item(), bool(x.sum() > 0)), lambda y, v: (y, *v)),
    "a count": (lambda x: (x > 0).nonzero().size(0), lambda y, count: y * count),
    "None or a tensor": (none_or_tensor, lambda y, value: y if value is None else y + value),
    "items": (lambda x: (x.chunk(2), x.max(0)), lambda y, v: y[0] + v[0][1].sum() + v[1].values),
    "a view": (lambda x: x.t().expand(2, -1, -1), lambda y, view: y @ view),
    "written": (lambda x: x.sin(), lambda y, value: value.relu_().add_(y)),
    "reshaped": (lambda x: ((z := x.sin()).shape, z.unsqueeze_(0)), lambda y, v: y.view(v[0]) + v[1]),
}


@pytest.mark.parametrize("name", CROSSING)
def test_values_cross_as_tensors(name):
    model = Around(*CROSSING[name])
    split = stages(model)
    for x in (X, -torch.rand(7, 3), torch.rand(2, 3).requires_grad_()):
        expected, got = model(x), run_apart(split, x)
        torch.testing.assert_close([got, split(x)], [expected] * 2)
        assert repr(got).partition("grad_fn")[0] == repr(expected).partition("grad_fn")[0]
    assert name != "numbers" or list(map(type, got[1:])) == [float, int, bool]


def test_sizes_do_not_travel_as_data():
    """A pipeline first runs its stages on uninitialized tensors."""
    split = stages(Around(*CROSSING["sizes"]))
    sent = split.submod_0(X)
    assert sum(each.numel() for each in sent) == X.numel()
    assert split.submod_1(*map(torch.empty_like, sent)).shape == (3, 2)


def test_gradients_can_be_sent_back():
    split = stages(Around(lambda x: x.sin(), lambda y, value: y.sum() + value.sum()))
    sent = [each.detach().requires_grad_() for each in split.submod_0(X)]
    gradients = torch.autograd.grad(split.submod_1(*sent), sent)
    assert all(each.is_contiguous() for each in gradients) and gradients[1].eq(1).all()


def test_a_value_passes_through_the_pieces_between():
    class Skip(Stack):
        def forward(self, x, scale):
            return super().forward(x) * scale + x[: self.stem.weight.size(0)].sum()

    model = Skip()
    split = astfx.split_at_modules(astfx.symbolic_trace(model, example_args=(X, 2)), Block, tensors_only=True)
    torch.testing.assert_close(run_apart(split, X, 5), model(X, 5))
    assert list(split.submod_1.state_dict()) == ["blocks.0.inner.weight", "blocks.0.inner.bias"]
    gradients = [torch.autograd.grad(each(X, 5).sum(), model.stem.weight) for each in (split, model)]
    torch.testing.assert_close(*gradients)


def two_views(x):
    base = x.sin()
    return base, base[0]


@pytest.mark.parametrize(
    "before, after, why",
    [
        (lambda x: x.unbind(0), lambda y, rows: y + torch.stack(rows), "`unbind` .* is of type list, and `stack`"),
        (lambda x: f"{x.sum()}", lambda y, text: (y, text), "is of type str"),
        (two_views, lambda y, v: v[0] + v[1].add_(y[0]), r"share memory with `\w+` .* and `add_` .* changes it"),
        (lambda x: x.t(), lambda y, view: view.add_(y.t()), "share memory with the caller's arguments"),
        (lambda x: x.sin().requires_grad_(), lambda y, z: torch.autograd.grad((y * z).sum(), z), "computes gradients"),
    ],
)
def test_what_cannot_cross_is_refused(before, after, why):
    with pytest.raises(SplitError, match=why):
        stages(Around(before, after))


def test_state_that_changes_stays_in_one_piece():
    norm = nn.BatchNorm1d(3)
    with pytest.raises(SplitError, match="`_0` .*may change state of the model that `_0_1`"):
        stages(nn.Sequential(norm, nn.Linear(3, 3), norm), "1")

    class Counting(Stack):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            x = super().forward(x)
            self.calls = self.calls + 1
            return x * self.calls

    model = Counting()
    split = stages(copy.deepcopy(model), Block)
    torch.testing.assert_close([run_apart(split, X) for _ in range(2)], [model(X) for _ in range(2)])


@astfx.wrap
def shifted(y, value):
    return y + (value.add_(1) if y.size(0) > 4 else value)


@astfx.wrap
def rows_of(x):
    return [*map(abs, x)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_unknown_code_is_watched_when_the_pieces_run(mode):
    model = Around(lambda x: x[:], lambda y, value: shifted(y, value))
    split = stages(model)
    with mode():
        torch.testing.assert_close(run_apart(split, X), model(X))
        with pytest.raises(SplitError, match="`getitem` .*was changed in place"):
            run_apart(split, torch.ones(5, 3))


def test_a_value_of_unknown_type_is_checked_when_the_pieces_run():
    split = stages(Around(lambda x: rows_of(x), lambda y, rows: y + torch.stack(rows)))
    with pytest.raises(SplitError, match="`rows_of` .* is of type list"):
        split(X)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(3, 3, bias=False), Block(), nn.Linear(3, 3)
        self.last.weight = self.first.weight
        self.middle.register_buffer("scale", torch.full((3,), 2.0), persistent=False)

    def forward(self, x):
        return self.last(self.middle(self.first(x)) * self.middle.scale)


def test_a_piece_loads_only_its_own_weights():
    model = Tied()
    checkpoint = {key: value for key, value in model.state_dict().items() if key != "last.weight"}
    with torch.device("meta"):
        empty = Tied()
    with pytest.raises(ValueError, match=r"middle\.scale is on the meta device, and is no part of the model's check"):
        astfx.load_piece(stages(empty, Block).submod_1, checkpoint)
    empty.middle.scale = model.middle.scale
    split = stages(empty, [Block, "last"])
    shared = [piece.meta["shared_parameters"] for piece in split.children()]
    assert shared == [{"first.weight": (0, 2)}, {}, {"last.weight": (0, 2)}]

    with pytest.raises(KeyError, match=r"has no 'first\.weight' or 'last\.weight'"):
        astfx.load_piece(split.submod_2, {"last.bias": model.last.bias})
    with pytest.raises(ValueError, match=r"'last\.bias' has the shape \(1,\)"):
        astfx.load_piece(split.submod_2, {**checkpoint, "last.bias": torch.ones(1)})
    assert empty.last.weight.is_meta
    astfx.load_piece(split.submod_2, checkpoint)
    assert empty.middle.inner.weight.is_meta and empty.first.weight is empty.last.weight
    astfx.load_piece(split.submod_1, checkpoint)
    torch.testing.assert_close(run_apart(split, X), model(X))


def test_a_llama_with_a_mask_and_a_cache():
    transformers = pytest.importorskip("transformers")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()
    ids = torch.randint(99, (2, 5))
    graph = astfx.symbolic_trace(model, example_args=(ids, torch.ones_like(ids)))
    ids, mask = torch.randint(99, (3, 4)), torch.ones(3, 4).triu().long()
    assert (3, 4, 16) in [
        each.shape for each in astfx.split_at_modules(graph, "*.layers.1").submod_0(ids, mask) if torch.is_tensor(each)
    ]
    split = astfx.split_at_modules(graph, type(model.model.layers[0]), tensors_only=True)
    assert sorted(key for piece in split.children() for key in piece.state_dict()) == sorted(model.state_dict())
    (logits, cache), expected = run_apart(split, ids, attention_mask=mask).to_tuple(), model(ids, mask).to_tuple()
    torch.testing.assert_close([logits, cache.layers[0].keys], [expected[0], expected[1].layers[0].keys])


class Memory:
    def __init__(self, last=None, slots=None):
        self.last, self.slots = last, slots

    def update(self, value):
        return value + 1


def test_an_object_that_nested_loops_carry_is_not_taken_for_a_test():
    def forward(x, n):
        past = None
        for _ in range(n):
            for _ in range(x.size(0) - 1):
                memory = Memory() if past is None else past
                past = Memory(memory.update(x), slots=x)
        return x * 2

    split = astfx.split_module(astfx.symbolic_trace(forward, example_args=(X, 2)), None, lambda node: 0)
    torch.testing.assert_close(split(X, 2), X * 2)
