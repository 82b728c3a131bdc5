"""Source text, TorchScript, torch.export, and the stock tools that consume a GraphModule."""

import ast
import copy
import importlib
import operator

import pytest
import torch
from torch import Tensor, fx, nn

import astfx
from astfx.ir import checks, modes, ops, regions
from astfx.passes import LoweringError, to_source
from tests.ir.building import GATED_INPUTS, assert_agree, body, build, gated, targets, unused

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


def from_source(module):
    scope = {}
    exec(to_source(module), scope)
    return lambda *arguments: scope["forward"](module, *arguments)


def exported(module):
    return torch.export.export(module, (GATED_INPUTS[0].clone(),)).module()


def switch(g, x):
    cases = [body(lambda g, x: (x + 1,)), body(lambda g, x: (x * 3,)), body(lambda g, x: (-x,))]
    return g.region(regions.Switch(cases), g(int, x[0, 0].abs()) % 3, x)[0]


def counted(g, x):
    def one_round(g, i, total, x, n):
        following = i + 1
        return following < n, following, total + x[i] * i

    n = x.size(0)
    return g.loop(g(operator.lt, 0, n), one_round, (0, x[0]), x, n)[1]


def early_return(g, x):
    first = g.branch(x.sum() > 0, lambda g, x: (True, x * 2), unused(1)(lambda g, x: (False, None)), x)
    return g.branch(first[0], lambda g, x, y: (y + 1,), lambda g, x, y: (x.cos(),), x, first[1])[0]


def writing(g, x):
    y = x.clone()
    g.branch(x.sum() > 0, lambda g, y: (y[0].add_(1), ())[1], lambda g, y: (), y)
    return y


def accumulating(g, x):
    def one_round(g, total, log):
        total = g(operator.iadd, total, 7)
        log.add_(1)
        return total.sum() < 50, total

    log = g(torch.zeros, 1)
    return g.loop(x.sum() < 50, one_round, (x.clamp(min=-5),), log)[0] + log


def nested(g, x):
    def one_round(g, x):
        y = g.branch(x.sum() > 8, lambda g, x: (x * 2,), lambda g, x: (x.abs() + 1,), x)[0]
        return y.sum() < 100, y

    return g.loop(x.sum() < 100, one_round, (x,))[0]


def without_grad(g, x):
    mode = g(modes.enter_mode, "no_grad")
    y = x[:, 1:] * 2
    g(modes.exit_mode, mode)
    return y


def checkpointed(g, x):
    return g.region(regions.Checkpoint(body(lambda g, x, y: (x * y,)), 1, {"use_reentrant": False}), x, x + 1)[0]


def catching(g, x):
    failed = g.region(regions.Try(body(lambda g, x: (x.view(g(int, x.sum())),)), 1), x)[0]
    return x * g(operator.is_, failed, None)


def mapped(g, x):
    return g.region(regions.Transform(body(lambda g, row, x: (row * x.sum(),)), 1, "vmap", (), {}), x, x)[0]


EVERYWHERE = [switch, counted, early_return, writing, accumulating, nested, without_grad, checkpointed]


@pytest.mark.parametrize("lower", [from_source, torch.jit.script, exported, fx.symbolic_trace])
@pytest.mark.parametrize("forward", [None, *EVERYWHERE])
def test_a_lowered_graph_agrees(forward, lower):
    module = gated() if forward is None else build(forward)
    assert_agree(lower(module), module)


@pytest.mark.parametrize(
    "forward, syntax",
    [(switch, ast.If), (counted, ast.For), (nested, ast.While), (without_grad, ast.With), (catching, ast.Try)],
)
def test_source_has_native_control_flow(forward, syntax):
    source = to_source(build(forward))
    assert any(isinstance(node, syntax) for node in ast.walk(ast.parse(source))) and "self." not in source


@pytest.mark.parametrize("forward", [catching, mapped, lambda g, x: g(lambda y: y + 1, x)])
def test_source_runs_what_other_formats_cannot(forward):
    assert_agree(from_source(build(forward)), build(forward))


def test_source_of_loops_nested_deeper_than_python_allows():
    def level(depth):
        def one_round(g, x):
            return False, g.loop(True, level(depth - 1), (x,))[0] if depth else x + 1

        return one_round

    module = build(lambda g, x: g.loop(True, level(25), (x,))[0])
    assert from_source(module)(1) == 2


def test_text_stays_text():
    text = "'\"\n{0}); raise SystemExit #"
    module = build(lambda g, x: g(checks.check, x, "ValueError", ("text", text, ("value", x))))
    for run in (module, from_source(module)):
        with pytest.raises(ValueError) as raised:
            run(0)
        assert str(raised.value) == text.format(0)


@pytest.mark.parametrize("lower", [torch.jit.script, exported])
def test_a_check_survives(lower):
    lowered = lower(build(lambda g, x: (g(checks.check, x.sum() > 0, "ValueError", "negative"), x + 1)[1]))
    assert lowered(GATED_INPUTS[0]).sum() == 12
    with pytest.raises(Exception, match="negative"):
        lowered(GATED_INPUTS[1])


def branching(then, orelse, **attributes):
    def forward(g, x):
        return g.branch(x.sum() > 0, then, orelse, x, *map(g.get, attributes))[0]

    return build(forward, **attributes)


def aliased(g, x):
    y = x * 2
    g.branch(x.sum() > 0, lambda g, y: (y,), lambda g, y: (y + 1,), y)[0].add_(1)
    return y


@pytest.mark.parametrize(
    "lower, module, construct",
    [
        (torch.jit.script, build(catching), "`try`"),
        (torch.jit.script, build(mapped), "vmap"),
        (torch.jit.script, branching(lambda g, x: (x,), lambda g, x: (1,)), "Tensor or int"),
        (torch.jit.script, build(lambda g, x: g(ops.draw, "random", "random")), "draw"),
        (exported, build(catching), "`try`"),
        (exported, build(lambda g, x: x * g(ops.draw, "random", "random")), "draw"),
        (exported, branching(lambda g, x: (x,), lambda g, x: (None,)), "sometimes None"),
        (exported, branching(lambda g, x: (x,), lambda g, x: (x[0],)), "sometimes a float32 tensor with 1 ax"),
        (exported, branching(lambda g, x, n: (g.leaf(n, x),), lambda g, x, n: (x,), n=nn.BatchNorm1d(3)), "eval"),
        (lambda module: torch.jit.trace(module, GATED_INPUTS[0]), gated(), "only one path"),
    ],
)
def test_what_cannot_be_lowered_is_named(lower, module, construct):
    with pytest.raises(LoweringError, match=construct):
        lower(module)


def shrinking(g, x):
    return g.loop(True, lambda g, x: (x.sum() > 0, x[1:]), (x,))[0]


slices_nothing = pytest.mark.skipif(torch.__version__ < "2.10", reason="`x[1:]` of no rows gets the length -1")


@pytest.mark.parametrize("forward", [aliased, pytest.param(shrinking, marks=slices_nothing)])
def test_export_of_a_second_name_and_of_a_carry_that_shrinks(forward):
    assert_agree(exported(build(forward)), build(forward))


def test_script_takes_an_optional_argument_into_a_branch():
    def forward(g, x, mask: Tensor | None = None):
        given = g(operator.is_not, mask, None)
        return g.branch(given, lambda g, x, mask: (x * mask,), lambda g, x, mask: (x,), x, mask)[0], given

    module = build(forward)
    assert_agree(torch.jit.script(module), module, [GATED_INPUTS[2], (GATED_INPUTS[2], GATED_INPUTS[1])])


def test_script_leaves_the_graph_alone_and_keeps_its_keys():
    module = gated()
    before = list(module.named_modules())
    assert list(torch.jit.script(module).state_dict()) == list(module.state_dict())
    assert list(module.named_modules()) == before


def test_export_with_a_dynamic_size():
    module = build(counted)
    program = torch.export.export(module, (torch.ones(3, 2),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert_agree(program.module(), module, [torch.rand(rows, 2) for rows in (2, 5)])


def test_strict_export():
    module = build(nested)
    assert_agree(torch.export.export(module, (GATED_INPUTS[0],), strict=True).module(), module)


@pytest.mark.parametrize(
    "tool",
    [
        lambda module: torch.compile(module, backend="eager"),
        lambda module: fx.Interpreter(module).run,
        lambda module: fx.Transformer(module).transform(),
        lambda module: fx.symbolic_trace(nn.Sequential(module)),
        lambda module: fx.GraphModule(module, copy.deepcopy(module.graph)),
        copy.copy,
    ],
)
def test_stock_tools(tool):
    assert_agree(tool(gated()), gated())


def test_retracing_freezes_nothing():
    module = build(lambda g, x: x * g(torch.rand, 3) * g.get("training"))
    again = fx.symbolic_trace(module)
    assert targets(again) == targets(module)
    assert not again.eval()(torch.ones(3)).any()


def test_to_folder(tmp_path, monkeypatch):
    module = gated()
    module.to_folder(tmp_path / "written_model", "Gated")
    monkeypatch.syspath_prepend(tmp_path)
    loaded = importlib.import_module("written_model").Gated()
    assert_agree(loaded, module)
    assert list(loaded.state_dict()) == list(module.state_dict())


def test_a_hook_on_a_region_runs():
    module, seen = gated(), []
    module.if_2.register_forward_hook(lambda region, arguments, results: seen.append(len(results)))
    module(GATED_INPUTS[0])
    assert seen == [1]


def test_deleting_unused_submodules_keeps_an_operand_whole():
    attention = nn.MultiheadAttention(3, 1)
    module = branching(lambda g, x, a: (g.leaf(a, x, x, x)[0],), lambda g, x, a: (x,), a=attention)
    module.spare = nn.ReLU()
    module.delete_all_unused_submodules()
    assert not hasattr(module, "spare") and module(GATED_INPUTS[0]).shape == (2, 3)


def test_script_of_abs():
    def distance(x):
        return abs(x) * abs(x.size(0) - 4)

    scripted = torch.jit.script(astfx.symbolic_trace(distance))
    assert scripted(-torch.ones(2)).tolist() == [2, 2] and scripted(torch.ones(7)).tolist() == [3] * 7
