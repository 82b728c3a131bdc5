import copy
import functools
import gc
import inspect
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import astfx
from astfx.decorator.cache import MOST_GRAPHS
from astfx.decorator.restarting import has_guard_after_effect
from astfx.errors import TraceWarning
from astfx.ir import checks
from tests.ir.building import build

UP, DOWN = torch.ones(2, 3), -torch.ones(4, 3)
GAIN = 2.0

pytestmark = pytest.mark.filterwarnings("error::astfx.errors.TraceWarning")


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(()))
        self.calls = 0
        self.scale = 2

    def forward(self, x, shift=None):
        self.calls += 1
        self.total += x.sum().detach()
        if x.sum() > 0:
            x = self.linear(x) * self.scale
        if self.training:
            x = x * GAIN
        if x.dim() == 1:
            x = x + 100
        return x if shift is None else x + shift


@astfx.trace
class Decorated(Plain):
    """Its forward is inherited."""


def pair(kind):
    """A decorated module, and a plain one with the same weights."""
    model, twin = Decorated() if kind == "class" else astfx.trace(Plain()), Plain()
    twin.load_state_dict(model.state_dict())
    return model, twin


def agree(model, twin, *args, **kwargs):
    assert_close(model(*args, **kwargs), twin(*args, **kwargs))
    assert model.calls == twin.calls
    assert_close(model.total, twin.total)


@pytest.fixture(params=["class", "instance"])
def models(request):
    return pair(request.param)


def test_calls_run_one_graph_and_state_stays_on_the_module(models):
    model, twin = models
    agree(model, twin, UP)
    graph = astfx.graph_of(model)
    agree(model, twin, DOWN)
    agree(model, twin, x=UP)
    assert astfx.graph_of(model) is graph and isinstance(graph, fx.GraphModule)
    assert model.calls == 3 and list(model.state_dict()) == list(twin.state_dict())
    assert isinstance(model, Plain) and "__astfx_decoration__" not in vars(Plain.forward)
    assert list(inspect.signature(model.forward).parameters) == ["x", "shift"]


def test_training_with_an_optimizer(models):
    for each in models:
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for x in (UP, UP * 2):
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
    assert_close(models[0].state_dict(), models[1].state_dict())


CHANGES = {
    "mode": lambda model: model.eval(),
    "attribute": lambda model: setattr(model, "scale", 5),
    "state": lambda model: setattr(model, "calls", 40),
    "buffer": lambda model: setattr(model, "total", torch.tensor(9.0)),
    "submodule": lambda model: setattr(model, "linear", nn.Tanh()),
    "submodule that is no leaf": lambda model: setattr(model, "linear", nn.Sequential(nn.Tanh(), nn.ReLU())),
    "parameter": lambda model: setattr(model.linear, "bias", nn.Parameter(torch.ones(3))),
    "hook on a submodule": lambda model: model.linear.register_forward_hook(lambda _, args, out: out + 1),
    "hook on the root": lambda model: model.register_forward_hook(lambda _, args, out: out + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_stale_answer_after_a_change(models, change):
    agree(*models, UP)
    for each in models:
        CHANGES[change](each)
    agree(*models, UP)


def test_no_stale_answer_for_other_arguments(models):
    for args in [(UP,), (UP[0],), (UP, UP), (UP, 3), (UP, None), (UP,)]:
        agree(*models, *args)
    agree(*(each.double() for each in models), UP.double())


def test_no_stale_answer_after_a_global_changes(models, monkeypatch):
    agree(*models, UP)
    monkeypatch.setitem(globals(), "GAIN", 7.0)
    agree(*models, UP)


def test_no_stale_answer_after_a_closure_changes():
    step = 1

    @astfx.trace
    def function(x):
        return x + step

    assert_close(function(UP), UP + 1)
    step = 5
    assert_close(function(UP), UP + 5)


def test_switching_back_reuses_the_graph(models):
    model, _ = models
    model(UP)
    graph = astfx.graph_of(model)
    model.eval()(UP)
    assert astfx.graph_of(model) is not graph
    model.train()(UP)
    assert astfx.graph_of(model) is graph


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_decorated_and_independent(models, duplicate):
    agree(*models, UP)
    model, twin = map(duplicate, models)
    agree(model, twin, UP)
    assert (models[0].calls, model.calls) == (1, 2)
    assert astfx.graph_of(model) is not astfx.graph_of(models[0])


def test_a_shallow_copy_has_its_own_graph():
    model = Decorated()
    model(UP)
    twin = copy.copy(model)
    twin(UP)
    assert (model.calls, twin.calls) == (1, 2)


def test_graphs_do_not_keep_the_module_alive():
    model = Decorated()
    model(UP)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("decorate", [astfx.trace, lambda cls: cls])
def test_a_subclass_calls_super(decorate):
    @decorate
    class Child(Decorated):
        def forward(self, x):
            return super().forward(x) + 1

    model, twin = Child(), Plain()
    twin.load_state_dict(model.state_dict())
    for x in (UP, DOWN):
        assert_close(model(x), twin(x) + 1)
    assert model.calls == 2


def test_an_edit_of_the_graph_takes_effect():
    @astfx.trace
    def function(x):
        return torch.relu(x)

    function(DOWN)
    graph = astfx.graph_of(function)
    (node,) = graph.graph.find_nodes(op="call_function", target=torch.relu)
    node.target = torch.neg
    graph.recompile()
    assert_close(function(DOWN), -DOWN)


def test_a_method_with_stars_and_keywords():
    class Model(nn.Module):
        @astfx.trace(strict=True)
        def forward(self, x, /, y=2, *rest, power=1, **extra):
            return (x if x.sum() > 0 else -x) ** power * y + sum(rest) + sum(extra.values())

    model = Model()
    assert_close(model(DOWN), -DOWN * 2)
    assert_close(model(UP * 2, 3, UP, UP, power=2, z=UP), UP * 15)
    assert_close(model(UP, y=5), UP * 5)
    assert astfx.graph_of(model.forward) is astfx.graph_of(model)


def test_many_retraces_warn_with_the_cause_and_old_graphs_go():
    @astfx.trace
    def function(x, name):
        return x + len(name)

    function(UP, "")
    first = weakref.ref(astfx.graph_of(function))
    with pytest.warns(TraceWarning, match="the value of argument name changed from 'x+' to 'x+'") as caught:
        for length in range(1, MOST_GRAPHS + 3):
            assert_close(function(UP, "x" * length), UP + length)
    gc.collect()
    assert len(caught) == 1 and first() is None


@pytest.mark.filterwarnings("ignore::astfx.errors.TraceWarning")
def test_specializing_keeps_a_graph_for_each_path():
    @astfx.trace(control_flow="specialize")
    def function(x):
        return x * 2 if x.sum() > 0 else x - 1

    graphs = []
    for x, expected in [(UP, UP * 2), (DOWN, DOWN - 1), (UP, UP * 2)]:
        assert_close(function(x), expected)
        graphs.append(astfx.graph_of(function))
    assert graphs[0] is graphs[2] and graphs[0] is not graphs[1]


def test_an_effect_before_a_specialized_branch_runs_once():
    model, twin = astfx.trace(Plain(), control_flow="specialize"), Plain()
    twin.load_state_dict(model.state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (UP, DOWN, UP):
            agree(model, twin, x)
    assert any("runs without its graph" in str(each.message) for each in caught)


def test_a_guard_in_a_loop_in_a_branch_comes_after_the_last_round():
    def one_round(g, x):
        g(checks.guard, x.sum() < 9, True, "the test")
        return x.add_(1).sum() < 9, x

    def forward(g, x):
        return g.branch(x.sum() > 0, lambda g, x: (g.loop(True, one_round, (x,))[0],), lambda g, x: (x,), x)[0]

    assert has_guard_after_effect(build(forward))


def test_a_first_call_that_raises_has_its_effects_once():
    @astfx.trace
    def function(x, mode):
        x.add_(1)
        if mode != "fine":
            raise KeyError(mode)
        return x

    x = torch.zeros(2)
    with pytest.raises(KeyError):
        function(x, "other")
    assert_close(function(x, "fine"), torch.full((2,), 2.0))


def test_lazy_modules_get_their_parameters_first():
    model = astfx.trace(nn.Sequential(nn.LazyLinear(2)))
    assert_close(model(UP), model(UP))
    assert astfx.graph_of(model).graph.find_nodes(op="call_module", target="0")


def test_threads_share_a_decorated_function():
    @astfx.trace
    def function(x):
        return x * 2 if x.sum() > 0 else x - 1

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(function, [UP, DOWN] * 8)), [UP * 2, DOWN - 1] * 8)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, *, scale=2):
        return self.linear(x) * scale if x.sum() > 0 else -x


@astfx.trace
class DecoratedGate(Gate):
    pass


@pytest.mark.parametrize("tracer", [fx.symbolic_trace, astfx.symbolic_trace])
@pytest.mark.parametrize("build", [DecoratedGate, lambda: astfx.trace(Gate())])
def test_tracers_see_through_a_decorated_block(tracer, build):
    model = nn.Sequential(nn.Tanh(), build(), nn.Tanh())
    traced = tracer(model)
    for x in (UP, DOWN):
        assert_close(traced(x), model(x))


@pytest.mark.parametrize("tracer", [fx.symbolic_trace, astfx.symbolic_trace, lambda function: function])
def test_a_decorator_between_two_uses_is_kept(tracer):
    inner = astfx.trace(lambda x: x * 2 if x.sum() > 0 else x)
    outer = astfx.trace(functools.wraps(inner)(lambda x: inner(x) + 1))
    assert_close(tracer(lambda x: outer(x))(UP), UP * 3)


def test_stock_fx_takes_a_decorated_root():
    model = DecoratedGate()
    traced = fx.symbolic_trace(model)
    for x in (UP, DOWN):
        assert_close(traced(x, scale=3), model(x, scale=3))


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: astfx.trace(3), TypeError, "not 3"),
        (lambda: astfx.trace(dict), TypeError, "nn.Module subclass"),
        (lambda: astfx.trace(nn.ModuleList()), TypeError, "ModuleList has no forward"),
        (lambda: astfx.trace(lambda: (yield)), TypeError, "cannot be suspended"),
        (lambda: astfx.trace(example_args=(UP,)), TypeError, "first call is the example"),
        (lambda: astfx.trace(stricct=True), TypeError, "no option 'stricct'"),
        (lambda: astfx.trace(control_flow="flat"), ValueError, "control_flow"),
        (lambda: astfx.graph_of(Plain()), TypeError, "Plain.forward is not decorated"),
        (lambda: astfx.graph_of(Decorated), TypeError, "each instance"),
        (lambda: astfx.graph_of(Decorated()), ValueError, "no graph yet"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_a_guard_that_fails_at_the_start_of_a_region_with_effects_starts_the_call_again():
    @astfx.trace
    def bump(x, count):
        try:
            known = torch.sin, torch.cos
            steps = known[:count]
            x[1] += len(steps)
        except IndexError:
            return None
        return x

    with pytest.warns(astfx.TraceWarning, match="specialized"):
        assert [bump(torch.zeros(2), count).tolist() for count in (1, 2)] == [[0, 1], [0, 2]]
