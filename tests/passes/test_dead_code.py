import operator
import warnings

import pytest
import torch
import torch.distributed
import torch.nn.functional as F
from torch import fx, nn

from astfx import symbolic_trace
from astfx.ir import checks, modes, ops, regions
from astfx.passes import eliminate_dead_code, mark_pure
from tests.ir.building import assert_agree, body, build, targets

aten, profiler = torch.ops.aten, torch.ops.profiler


@torch.library.custom_op("astfx_tests::fill", mutates_args=["x"])
def custom_fill(x: torch.Tensor) -> None:
    x.fill_(1)


@torch.library.custom_op("astfx_tests::twice", mutates_args=[])
def custom_twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def unknown(x):
    return x


EFFECTS = {
    "in-place method": lambda g, x: x.add_(1),
    "copy_ on a view": lambda g, x: x[0].copy_(x[1]),
    "iadd": lambda g, x: g(operator.iadd, x, 1),
    "setitem": lambda g, x: g(operator.setitem, x, 0, 1),
    "delitem": lambda g, x: g(operator.delitem, x, 0),
    "setattr": lambda g, x: g(setattr, x, "a", 1),
    "append": lambda g, x: x.append(1),
    "list sort": lambda g, x: x.sort(),
    "relu_": lambda g, x: g(torch.relu_, x),
    "inplace by keyword": lambda g, x: g(F.relu, x, inplace=True),
    "inplace by position": lambda g, x: g(F.relu, x, True),
    "inplace layer": lambda g, x: g.run("inplace", x),
    "out": lambda g, x: g(torch.add, x, 1, out=x),
    "aten packet": lambda g, x: g(aten.add_, x, 1),
    "aten overload": lambda g, x: g(aten.add_.Tensor, x, x),
    "custom operator": lambda g, x: g(custom_fill, x),
    "custom packet": lambda g, x: g(torch.ops.astfx_tests.fill, x),
    "init": lambda g, x: g(nn.init.zeros_, x),
    "foreach": lambda g, x: g(torch._foreach_add_, [x], 1),
    "state": lambda g, x: g(ops.write_state, g.root(), "seen", x),
    "BatchNorm": lambda g, x: g.run("norm", x),
    "batch_norm": lambda g, x: g(F.batch_norm, x, x, x, training=True),
    "max_norm": lambda g, x: g.run("table", x),
    "embedding": lambda g, x: g(F.embedding, x, x, max_norm=1.0),
    "Dropout": lambda g, x: g.run("drop", x),
    "dropout": lambda g, x: g(F.dropout, x),
    "rand": lambda g, x: g(torch.rand, 3),
    "bernoulli": lambda g, x: x.bernoulli(),
    "normal_": lambda g, x: x.normal_(),
    "random": lambda g, x: g(ops.draw, "random", "random"),
    "manual_seed": lambda g, x: g(torch.manual_seed, 0),
    "requires_grad_": lambda g, x: x.requires_grad_(),
    "register_hook": lambda g, x: x.register_hook(x),
    "retain_grad": lambda g, x: x.retain_grad(),
    "backward": lambda g, x: x.backward(),
    "all_reduce": lambda g, x: g(torch.distributed.all_reduce, x),
    "print": lambda g, x: g(print, x),
    "warn": lambda g, x: g(warnings.warn, "careful"),
    "_check": lambda g, x: g(torch._check, x),
    "_assert": lambda g, x: g(torch._assert, x, "no"),
    "check": lambda g, x: g(checks.check, x, "ValueError"),
    "guard": lambda g, x: g(checks.guard, x, 1, "x"),
    "profiler exit": lambda g, x: g(profiler._record_function_exit.default, x),
    "unknown function": lambda g, x: g(unknown, x),
    "unknown method": lambda g, x: x.launch(),
}
PURE = {
    "method": lambda g, x: x.relu().sum(),
    "operator": lambda g, x: (x + 1)[0],
    "function": lambda g, x: g(torch.cat, [x, x]),
    "functional": lambda g, x: g(F.relu, x, inplace=False),
    "dropout that is off": lambda g, x: g(F.dropout, x, 0.5, False),
    "tensor sort": lambda g, x: x.relu().sort(),
    "aten": lambda g, x: g(aten.add.Tensor, x, x),
    "custom operator": lambda g, x: g(custom_twice, x),
    "layer": lambda g, x: g.run("linear", x),
    "factory": lambda g, x: g(torch.zeros, 3),
    "counter": lambda g, x: g(operator.iadd, x.size(0), 1),
}


def dropping(statement):
    def forward(g, x):
        statement(g, x)
        return x

    layers = {"inplace": nn.ReLU(True), "norm": nn.BatchNorm1d(2), "drop": nn.Dropout(), "linear": nn.Linear(2, 2)}
    return build(forward, table=nn.Embedding(2, 2, max_norm=1.0), **layers)


@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_stays(name):
    module = dropping(EFFECTS[name])
    before = targets(module)
    assert not eliminate_dead_code(module)
    assert not module.graph.eliminate_dead_code()
    assert targets(module) == before


@pytest.mark.parametrize("name", PURE)
@pytest.mark.parametrize("eliminate", [eliminate_dead_code, lambda module: module.graph.eliminate_dead_code()])
def test_what_is_pure_and_unused_goes(name, eliminate):
    module = dropping(PURE[name])
    assert eliminate(module)
    assert targets(module) == ["x", "output"]


@pytest.mark.parametrize(
    "enter, leave",
    [
        (profiler._record_function_enter, profiler._record_function_exit),
        (profiler._record_function_enter_new, profiler._record_function_exit._RecordFunction),
        (profiler._record_function_enter.default, profiler._record_function_exit.default),
    ],
)
def test_a_bare_graph_keeps_its_profiler_range(enter, leave):
    graph = fx.Graph()
    graph.call_function(leave, (graph.call_function(enter, ("range",)),))
    graph.call_function(torch.zeros, (1,))
    assert eliminate_dead_code(graph)
    assert [node.target for node in graph.nodes] == [enter, leave]


def test_a_plain_graph_module_is_recompiled():
    module = fx.symbolic_trace(lambda x: (x.sin(), x.add_(1), x)[2])
    assert eliminate_dead_code(module)
    assert "sin" not in module.code and "add_" in module.code


def test_the_user_can_declare_a_callable_pure():
    @mark_pure
    def harmless(x):
        return x

    assert eliminate_dead_code(dropping(lambda g, x: g(harmless, x)))
    with pytest.raises(TypeError, match="function or a class, not int"):
        mark_pure(3)


def test_a_region_loses_unused_results_and_operands():
    def forward(g, x, y):
        return g.branch(x.sum() > 0, lambda g, x, y: (y.cos(), x + 1), lambda g, x, y: (y.sin(), x - 1), x, y.exp())[1]

    module = build(forward)
    assert eliminate_dead_code(module)
    assert not {"cos", "sin", "exp"} & set(targets(module))
    assert_agree(module, build(forward), [(torch.ones(2), torch.ones(2)), (-torch.ones(2), torch.ones(2))])
    assert not eliminate_dead_code(module)


def test_an_empty_region_goes_and_one_with_an_effect_stays():
    def forward(g, x):
        g.branch(x.sum() > 0, lambda g, x: (x.cos(),), lambda g, x: (x,), x)
        g.branch(x.mean() > 0, lambda g, x: (x.add_(1),), lambda g, x: (x,), x)
        return x

    module = build(forward)
    eliminate_dead_code(module)
    assert len(list(module.children())) == 1 and "sum" not in targets(module)
    assert_agree(module, build(forward))


def test_a_loop_keeps_only_the_carried_values_that_matter():
    def one_round(g, total, step, idle):
        return total.sum() < 20, total + step, step * 2, idle.cos()

    def forward(g, x):
        return g.loop(x.sum() < 20, one_round, (x, 1, x))[0]

    module = build(forward)
    assert eliminate_dead_code(module)
    assert module.while_0.carried == 2 and "cos" not in targets(module)
    assert_agree(module, build(forward))


def test_inside_try_a_node_matters_by_raising():
    def forward(g, x):
        failed = g.region(regions.Try(body(lambda g, x: (x.view(7), ())[1]), 0), x)[0]
        return g(operator.is_, failed, None)

    module = build(forward)
    eliminate_dead_code(module)
    assert module(torch.ones(7)) and not module(torch.ones(3))


def test_a_mode_stays():
    def forward(g, x):
        mode = g(modes.enter_mode, "no_grad")
        y = x * 2
        g(modes.exit_mode, mode)
        return y

    module = build(forward)
    assert not eliminate_dead_code(module)
    assert not module(torch.ones(1, requires_grad=True)).requires_grad


def test_other_things_are_refused():
    with pytest.raises(TypeError, match="not Linear"):
        eliminate_dead_code(nn.Linear(1, 1))


def test_adding_to_an_argument_of_unknown_type_stays():
    def model(x, seen):
        seen.add(x.size(0))
        return x

    graph, seen = symbolic_trace(model), set()
    eliminate_dead_code(graph)
    graph(torch.ones(3), seen)
    assert seen == {3}
