"""Unmodified library models: traced once, then held against eager with other sizes and masks."""

import pytest
import torch

import astfx
from astfx.ir.regions import If, Switch, While
from astfx.verification.values import difference
from benchmarks.recipes import build
from benchmarks.tracers import with_astfx


def built(entry):
    pytest.importorskip(entry.partition("/")[0])
    return build(entry)


def flow_regions(graph):
    return [module for module in graph.modules() if isinstance(module, (If, Switch, While))]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    "entry",
    [
        "torchvision/resnet18",
        "torchvision/shufflenet_v2_x0_5",
        "torchvision/lraspp_mobilenet_v3_large",
        "torchvision/fasterrcnn_mobilenet_v3_large_320_fpn",
        "timm/convnext_atto",
        "timm/mobilevit_xxs",
        "timm/pvt_v2_b0",
        "transformers/bert",
        "transformers/llama",
        "transformers/mixtral",
        "transformers/t5",
        "transformers/vit",
        "diffusers/AutoencoderKL",
        "diffusers/UNet2DConditionModel",
        "diffusers/FluxTransformer2DModel",
    ],
)
def test_one_graph_holds_for_other_sizes_and_masks(entry):
    model, calls = built(entry)
    graph = with_astfx(model, calls[0], strict=True)
    graph.graph.lint()
    for made in calls:
        assert not difference(made.on(graph), made.on(model))


@pytest.mark.parametrize(
    "entry",
    [
        "torchvision/fasterrcnn_mobilenet_v3_large_320_fpn",
        "timm/mobilevit_xxs",
        "transformers/llama",
        "transformers/mixtral",
        "diffusers/UNet2DConditionModel",
    ],
)
def test_specializing_leaves_no_branch_or_loop(entry):
    model, (example, *others) = built(entry)
    graph = with_astfx(model, example, control_flow="specialize")
    assert not flow_regions(graph)
    assert not difference(example.on(graph), example.on(model))
    for made in others:
        try:
            result = made.on(graph)
        except astfx.GuardError:  # it may refuse a call that takes another path, but never answer it wrongly
            continue
        assert not difference(result, made.on(model))


@pytest.mark.filterwarnings("error::astfx.errors.TraceWarning")
def test_a_loaded_model_traces_without_a_warning(tmp_path):
    """Its `train` looks for kernels, which fails on the meta device, where astfx tries a model's own methods."""
    model, calls = built("transformers/bert")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    graph = astfx.symbolic_trace(loaded, example_args=calls[0].args, example_kwargs=calls[0].kwargs)
    torch.testing.assert_close(calls[1].on(graph)[0], calls[1].on(model)[0])
