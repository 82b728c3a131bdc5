"""A model's own ways to load, convert and switch itself, and what copies of its graph share."""

import copy
import pickle
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import astfx
from astfx.ir import ops
from tests.capture.comparing import POSITIVE, agree


class Scaled(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale, self.offset, self.linear = scale, 2, nn.Linear(4, 4)
        self.register_buffer("saved", torch.tensor(scale))

    def forward(self, x):
        return self.linear(x) * self.scale + self.offset if self.scale < 5 else x


class ExtraState(Scaled):
    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


class ExtraStateByName(ExtraState):
    def set_extra_state(self, state):
        for name, value in state.items():
            setattr(self, name, value)


class OwnLoader(Scaled):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self.scale = self.saved.item()


class PreHook(Scaled):
    def __init__(self, scale=1.0):
        super().__init__(scale)
        self.register_load_state_dict_pre_hook(PreHook.before)

    def before(self, state, prefix, *_):
        self.scale = state[f"{prefix}saved"].item()


class PostHook(Scaled):
    def __init__(self, scale=1.0):
        super().__init__(scale)
        self.register_load_state_dict_post_hook(self.after)

    def after(self, module, keys):
        self.scale = module.saved.item()


WAYS = {"graph": lambda graph: graph, "copy": copy.deepcopy, "pickle": lambda graph: pickle.loads(pickle.dumps(graph))}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("place", [lambda module: module, nn.Sequential], ids=["root", "child"])
@pytest.mark.parametrize("cls", [ExtraState, ExtraStateByName, OwnLoader, PreHook, PostHook])
def test_a_graph_loads_as_the_model_does(cls, place, way):
    graph = way(astfx.symbolic_trace(place(cls()), example_args=(POSITIVE,), strict=True))
    for trained in (place(cls(3.0)), place(cls(7.0))):
        graph.load_state_dict(trained.state_dict())
        assert_close(graph(POSITIVE), trained(POSITIVE))
        assert_close(graph.state_dict(), trained.state_dict())
    nn.Sequential(graph).load_state_dict(nn.Sequential(trained := place(cls(4.0))).state_dict())
    assert_close(graph(POSITIVE), trained(POSITIVE))


def test_what_loading_does_not_assign_is_still_folded():
    graph = agree(nn.Sequential(ExtraState()))
    assert {node.args[1] for node in graph.graph.find_nodes(op="call_function", target=ops.read_state)} == {"scale"}


def test_a_loading_hook_is_not_taken_to_run_the_model():
    class Resets(PostHook):
        def forward(self, x):
            if x is None:
                self.offset = 0.0
            return super().forward(x) + self.offset

    model = Resets()
    model.offset = 5.0
    graph = astfx.symbolic_trace(model, example_args=(POSITIVE,))
    assert_close(graph(POSITIVE), model(POSITIVE))
    assert {node.args[1] for node in graph.graph.find_nodes(op="call_function", target=ops.read_state)} == {"scale"}


def test_a_loader_that_replaces_a_layer_is_reported_and_leaves_the_graph_whole():
    class Rebuilds(nn.Module):
        def __init__(self, has_layer):
            super().__init__()
            self.has_layer = has_layer
            self.build()

        def build(self):
            self.layer = nn.Linear(4, 4) if self.has_layer else None

        def _load_from_state_dict(self, *args):
            self.build()
            super()._load_from_state_dict(*args)

        def forward(self, x):
            return x if self.layer is None else self.layer(x)

    model = nn.Sequential(Rebuilds(False), Rebuilds(True))
    with pytest.warns(astfx.TraceWarning, match=r"test_own_methods.py:\d+: this loader replaces layers") as warned:
        graph = astfx.symbolic_trace(model, example_args=(POSITIVE,))
    assert len(warned) == 1
    assert [node.op for node in graph.graph.nodes] == ["placeholder", "call_module", "output"]
    assert_close(graph(POSITIVE), model(POSITIVE))


def test_a_loading_hook_that_closes_over_the_root_is_reported():
    model = Scaled()
    model.register_load_state_dict_post_hook(lambda *_: setattr(model, "scale", 2.0))
    with pytest.warns(astfx.TraceWarning, match="closes over the model"):
        astfx.symbolic_trace(model)


class Grid(nn.Module):
    def __init__(self):
        super().__init__()
        self.grid, self.norm, self.dtype = torch.full((4,), 1 / 3), nn.LayerNorm(4), torch.float32

    def forward(self, x):
        return self.norm(x.to(self.norm.weight.dtype)).to(self.dtype), self.grid * 3


class ConvertsItsGrid(Grid):
    def _apply(self, convert):
        self.grid = convert(self.grid)
        return super()._apply(convert)


@pytest.mark.parametrize("place", [lambda module: module, nn.Sequential], ids=["root", "child"])
def test_a_plain_tensor_that_apply_converts(place):
    model = place(ConvertsItsGrid())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        graph = astfx.symbolic_trace(model)
    assert list(graph.state_dict()) == list(model.state_dict())
    assert_close(copy.deepcopy(graph).double()(POSITIVE), model.double()(POSITIVE))


class KeepsItsNormInFloat(Grid):
    def half(self):
        super().half()
        self.norm.float()
        return self


class NotesItsDtype(Grid):
    def to(self, target):
        self.dtype = target if isinstance(target, torch.dtype) else self.dtype
        return super().to(target)


class FreezesInTraining(Grid):
    def train(self, mode=True):
        self.norm.requires_grad_(False)
        return super().train(mode)


class EmptiesItsCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.cache = nn.Parameter(torch.ones(4)), None

    def train(self, mode=True):
        self.cache = None
        return super().train(mode)

    def forward(self, x):
        if self.cache is None:
            self.cache = self.weight.detach() * 2
        return x * self.cache


@pytest.mark.parametrize(
    ("cls", "method", "lost"),
    [
        (KeepsItsNormInFloat, "half", "norm.weight"),
        (NotesItsDtype, "to", "dtype"),
        (FreezesInTraining, "train", "norm.weight"),
        (EmptiesItsCache, "train", "cache"),
    ],
)
def test_a_method_that_does_not_come_along_is_reported_at_its_line(cls, method, lost):
    with pytest.warns(astfx.TraceWarning, match=f"{cls.__name__}.{method}.* `{lost}`") as caught:
        astfx.symbolic_trace(cls())
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, vars(cls)[method].__code__.co_firstlineno)]


class ConvertsAHelper(Grid):
    def __init__(self):
        super().__init__()
        self.helpers, self.conversions = [nn.Linear(4, 4)], []

    def half(self):
        self.helpers[0].half()
        self.conversions.append("half")
        return super().half()


def test_a_change_that_forward_does_not_read_is_neither_reported_nor_made():
    model = ConvertsAHelper()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        astfx.symbolic_trace(model)
    assert model.helpers[0].weight.dtype == torch.float32 and not model.conversions


class KeepsTheOriginal(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.full((4,), 1 / 3))
        self.original = self.table

    def forward(self, x):
        self.table.add_(x[0])
        return self.table * 1, self.original * 1


def test_a_plain_attribute_is_not_converted_with_the_buffer_that_it_holds():
    agree(KeepsTheOriginal)
    graph, eager = astfx.symbolic_trace(KeepsTheOriginal()), KeepsTheOriginal()
    assert_close(graph.double()(POSITIVE), eager.double()(POSITIVE))


LOG = []
NESTED = {"sizes": []}


class Logs(nn.Module):
    totals = []

    def __init__(self):
        super().__init__()
        self.own = []

    def forward(self, x):
        for log in (LOG, NESTED["sizes"], self.totals, self.own):
            log.append(len(x))
        return x * len(LOG)


@pytest.fixture
def logs():
    yield LOG, NESTED["sizes"], Logs.totals
    for log in (LOG, NESTED["sizes"], Logs.totals):
        log.clear()


def test_a_copy_changes_the_same_globals(logs):
    model = Logs()
    copy.deepcopy(astfx.symbolic_trace(model))(POSITIVE)
    assert logs == ([2], [2], [2]) and model.own == []


def test_a_loaded_graph_finds_its_globals_by_name(logs, monkeypatch):
    saved = pickle.dumps(astfx.symbolic_trace(Logs()))
    LOG.append(0)
    assert_close(pickle.loads(saved)(POSITIVE), POSITIVE * 2)
    assert LOG == [0, 2] and Logs.totals == [2]
    monkeypatch.delattr(sys.modules[__name__], "LOG")
    assert_close(pickle.loads(saved)(POSITIVE), POSITIVE)
    monkeypatch.undo()


def test_a_check_leaves_shared_globals_alone(logs):
    astfx.symbolic_trace(Logs(), example_args=(POSITIVE,), check=True)
    assert logs == ([], [], [])
