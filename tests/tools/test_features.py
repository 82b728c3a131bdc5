"""torchvision's feature extraction, under `fallback()` and on a traced graph."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import astfx

extraction = pytest.importorskip("torchvision.models.feature_extraction")
pytestmark = pytest.mark.filterwarnings("ignore:.*nodes obtained by tracing")

UP, DOWN = torch.ones(2, 4), -torch.ones(3, 4)


def under_fallback(model, names, **options):
    with astfx.fallback(**options):
        return extraction.create_feature_extractor(model, names)


def of_graph(model, names, **options):
    return extraction.create_feature_extractor(astfx.symbolic_trace(model, **options), names)


both_ways = pytest.mark.parametrize("extract", [under_fallback, of_graph])


def hooked(model, name, *args):
    seen = []
    with model.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[-1].clone())):
        model(*args)
    return seen[-1]


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.fc, self.other = body, nn.Linear(4, 4), nn.Linear(4, 4)
        self.gain, self.calls = nn.Parameter(torch.full((4,), 7.0)), 0

    def forward(self, x):
        return self.body(self, x)


def residual(self, x):
    return x + self.fc(x)


def ends_in_branch(self, x):
    y = self.fc(x)
    return self.other(y) * self.gain if x.sum() > 0 else y


def ends_in_check(self, x):
    y = self.fc(x) * 2
    assert y.size(-1) == 4
    return y


def ends_in_mode(self, x):
    with torch.no_grad():
        return self.fc(x) + len(x)


def ends_in_state(self, x):
    y = self.fc(x) * len(x)
    self.last = self.other(y)
    return y


def only_looks(self, x):
    assert x.size(-1) == 4
    return x


def has_two_results(self, x):
    y, z = (self.fc(x), x * 3) if x.sum() > 0 else (x * 2, x * 4)
    self.last = z
    return y


def loops(self, x):
    for _ in range(len(x)):
        x = self.fc(x)
    return x


@both_ways
@pytest.mark.parametrize(
    "body", [residual, ends_in_branch, ends_in_check, ends_in_mode, ends_in_state, only_looks, has_two_results, loops]
)
def test_a_blocks_feature_is_what_it_returns(extract, body):
    model = nn.Sequential(nn.Sequential(Block(residual), Block(body)), Block(ends_in_branch)).eval()
    extractor = extract(model, ["0.0", "0.1", "1"])
    outer = extract(model, ["0"])
    for x in (UP, DOWN):
        assert_close({**extractor(x), **outer(x)}, {name: hooked(model, name, x) for name in ("0.0", "0.1", "1", "0")})


def returns_pair(self, x):
    extra = x * len(x)
    y = self.fc(x)
    assert y.size(-1) == 4
    return y, extra


@both_ways
def test_of_several_results_the_feature_is_the_first(extract):
    model = nn.Sequential(Block(returns_pair))
    assert_close(extract(model, ["0"])(UP)["0"], model(UP)[0])


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.fc, self.twice = Block(lambda self, x: self.fc(x) * self.gain), nn.Linear(4, 4), nn.Tanh()

    def forward(self, x):
        return self.twice(self.twice(self.fc(self.block(x))) if x.sum() > 0 else x)


@both_ways
@pytest.mark.parametrize("name", ["block", "block.fc", "fc", "twice"])
def test_a_module_that_runs_in_a_branch_is_refused_by_name(extract, name):
    with pytest.raises(ValueError, match=f"'{name}' is not present"):
        extract(Optional(), [name])


def in_place(self, x):
    y = self.fc(x)
    y += x
    return F.relu(y, inplace=True) * len(x)


@both_ways
def test_a_feature_is_not_changed_by_later_writes(extract):
    model = nn.Sequential(Block(in_place))
    found = extract(model, ["0.fc", "0.add", "0"])(DOWN)
    assert_close(dict(found), {"0.fc": model[0].fc(DOWN), "0.add": model[0].fc(DOWN) + DOWN, "0": model(DOWN)})


@both_ways
def test_what_follows_the_last_feature_does_not_run(extract):
    model = nn.Sequential(Block(ends_in_mode), nn.BatchNorm1d(4), Block(ends_in_check), Block(loops))
    extractor = extract(model, ["0.fc"])
    assert [name for name, _ in extractor.named_parameters()] == ["0.fc.weight", "0.fc.bias"]
    assert not extractor(UP)["0.fc"].requires_grad and torch.is_grad_enabled()


def counts(self, x):
    y = self.fc(x * self.calls * len(x))
    self.calls += 1
    return y


def test_state_that_a_feature_reads_is_still_written():
    model = nn.Sequential(Block(counts))
    eager, extractor = copy.deepcopy(model), under_fallback(model, ["0.fc"])
    for _ in range(3):
        assert_close(extractor(UP)["0.fc"], eager(UP))


def test_every_listed_name_can_be_extracted():
    model = nn.Sequential(Block(ends_in_check), Optional(), Block(ends_in_branch))
    with astfx.fallback():
        names, _ = extraction.get_graph_node_names(model)
        found = extraction.create_feature_extractor(model, names)(UP)
    assert list(found) == names and "0.mul" in names and not any("check" in name or "gain" in name for name in names)


def only_in_training(self, x):
    return self.fc(x) * len(x) if self.training else self.other(x)


@pytest.mark.parametrize("again", [lambda module: module, copy.deepcopy])
def test_only_one_mode_falls_back(again):
    model = nn.Sequential(Block(only_in_training))
    extractor = again(under_fallback(model, ["0"]))
    for mode in (False, True):
        assert_close(extractor.train(mode)(UP)["0"], copy.deepcopy(model).train(mode)(UP))


def test_an_extractor_can_be_pickled():
    model = nn.Sequential(Block(ends_in_branch)).eval()
    extractor = pickle.loads(pickle.dumps(under_fallback(model, ["0"])))
    for x in (UP, DOWN):
        assert_close(extractor(x)["0"], model(x))


class Detector(Block):
    def forward(self, images, targets=None):
        if self.training and targets is None:
            raise ValueError("training needs targets")
        features = self.fc(torch.stack([image for image in images]))
        return (features - targets).sum() if self.training else features.argmax()


def test_training_needs_more_arguments_than_the_example_has():
    model, images = Detector(None).eval(), list(UP)
    extractor = under_fallback(model, ["fc"], example_args=(images,))
    assert_close(extractor(images)["fc"], model.fc(UP))
    assert_close(extractor.train()(images, UP)["fc"], model.fc(UP))


@both_ways
def test_the_blocks_of_a_librarys_vision_transformer(extract):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    model = transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=2, **sizes)).eval()
    names = [name for name, module in model.named_modules() if type(module).__name__ in ("ViTLayer", "ViTEmbeddings")]
    extractor, x = extract(model, names, example_args=(torch.rand(2, 3, 8, 8),)), torch.rand(3, 3, 8, 8)
    assert len(names) == 3
    assert_close(dict(extractor(x)), {name: hooked(model, name, x) for name in names})


class Rectified(nn.Module):
    """torch.fx traces this by itself."""

    def __init__(self):
        super().__init__()
        self.first, self.relu, self.last = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.relu(self.first(x))
        hidden.clamp_(max=0.1)
        return self.last(hidden)


@pytest.mark.parametrize("options", [{}, {"example_args": (torch.ones(2, 4),)}])
def test_writes_are_respected_also_in_the_tools_own_graph(options):
    model, x = Rectified(), torch.linspace(-3, 3, 20).view(5, 4)
    extractor = under_fallback(model, ["first", "last"], **options)
    for each in (extractor, copy.deepcopy(extractor).eval()):
        assert_close(dict(each(x)), {"first": model.first(x), "last": model(x)})
