import copy
import operator

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.optimization import fuse
from torch.fx.passes.shape_prop import ShapeProp

from astfx.ir import ops
from astfx.passes import apply_pass
from tests.ir.building import GATED_INPUTS, assert_agree, build, gated, targets

IMAGES = [torch.rand(2, 2, 4, 4), -torch.rand(2, 2, 4, 4)]


def convolutional(shared=False):
    def forward(g, x):
        def then(g, x, conv, norm):
            return (g.leaf(norm, g.leaf(conv, x)),)

        y = g.branch(x.sum() > 0, then, lambda g, x, conv, norm: (x,), x, g.get("block.0"), g.get("block.1"))[0]
        return g.run("block.0", y) if shared else y

    norm = nn.BatchNorm2d(2)
    norm.running_mean.fill_(0.5)
    return build(forward, block=nn.Sequential(nn.Conv2d(2, 2, 1), norm)).eval()


@pytest.mark.parametrize("shared", [False, True])
def test_fusion_reaches_into_a_branch(shared):
    module = convolutional(shared)
    before = copy.deepcopy(module)
    fused = apply_pass(module, fuse)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fused.modules())
    assert sum(isinstance(layer, nn.Conv2d) for layer in fused.modules()) == 1 + shared
    assert_agree(fused, before, IMAGES)
    assert_agree(module, before, IMAGES)


def test_replace_pattern_reaches_into_a_loop():
    def replace(graph):
        return fx.replace_pattern(graph, lambda x: x.abs().sum(), lambda x: x.norm(1))

    replaced = apply_pass(gated(), replace)
    assert "abs" not in targets(replaced) and targets(replaced).count("norm") == 2
    assert_agree(replaced, gated())


@pytest.mark.parametrize("fx_pass", [copy.deepcopy, fx.symbolic_trace, lambda graph: fx.Transformer(graph).transform()])
def test_a_pass_that_only_copies_changes_nothing(fx_pass):
    module = convolutional(shared=True)
    result = apply_pass(module, fx_pass)
    assert result.block[0] is module.block[0] and list(result.state_dict()) == list(module.state_dict())
    assert_agree(result, module, IMAGES)


def test_a_pass_may_run_the_root_graph():
    def propagate(graph):
        if graph.meta.get("is_root"):
            ShapeProp(graph).propagate(GATED_INPUTS[0])

    module = gated()
    module.meta["is_root"] = True
    assert apply_pass(module, propagate).graph.output_node().meta["tensor_meta"].shape == (2, 3)


def test_retracing_an_arm_without_operands_freezes_nothing():
    module = build(lambda g, x: g.branch(x.sum() > 0, lambda g: (g(torch.rand, 1),), lambda g: (0,))[0])
    assert_agree(apply_pass(module, fx.symbolic_trace), module)


def test_a_pass_sees_add_only_where_that_is_the_same():
    def forward(g, x):
        return g(operator.iadd, x.sin().half() * 1, x), g(operator.iadd, x, 1)

    seen, module = [], build(forward)
    result = apply_pass(module, lambda graph: seen.extend(targets(graph)))
    assert seen.count(operator.add) == seen.count(operator.iadd) == 1
    assert_agree(result, module)


def test_the_result_owns_its_state():
    module = build(lambda g: g(ops.write_state, g.root(), "seen", g(ops.read_state, g.root(), "seen") + 1), seen=0)
    result = apply_pass(module, copy.deepcopy)
    result()
    assert (result.seen, module.seen) == (1, 0)


@pytest.mark.filterwarnings("ignore")
def test_quantization_reaches_into_regions():
    quantize_fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
    mapping = torch.ao.quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)

    def one_round(g, y, count, layer):
        return count + 1 < 2, g.leaf(layer, y), count + 1

    def forward(g, x):
        looped = g.loop(x.sum() > 0, one_round, (g.run("layer", x), 0), g.get("layer"))
        return looped[0] + looped[1]

    torch.manual_seed(0)
    module, inputs = build(forward, layer=nn.Linear(3, 3)).eval(), GATED_INPUTS[:2]
    prepared = apply_pass(module, lambda graph: quantize_fx.prepare_fx(graph, mapping, ()))
    assert_agree(prepared, module, inputs)
    quantized = apply_pass(prepared, quantize_fx.convert_fx)
    assert not any(type(layer) is nn.Linear for layer in quantized.modules())
    assert_agree(quantized, module, inputs, atol=0.1, rtol=0)


def test_a_pass_that_changes_a_regions_outputs_is_refused():
    def unwrap(graph):
        graph.graph.output_node().args = (None,)

    with pytest.raises(ValueError, match="inputs or outputs of a region"):
        apply_pass(gated(), unwrap)
