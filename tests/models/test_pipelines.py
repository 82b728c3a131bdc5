"""The `__call__` of a diffusers pipeline is one graph, from prompt embeddings to an image."""

import pytest
import torch

import astfx
from tests.capture.comparing import nodes

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

NO_TEXT = {"text_encoder": None, "tokenizer": None}


def autoencoder():
    return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, shift_factor=0.1).eval()


def stable_diffusion():
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(4,),
        layers_per_block=1,
        sample_size=4,
        down_block_types=("CrossAttnDownBlock2D",),
        mid_block_type=None,
        up_block_types=("UpBlock2D",),
        cross_attention_dim=8,
        norm_num_groups=2,
        attention_head_dim=2,
    ).eval()
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    scheduler = diffusers.UniPCMultistepScheduler()
    pipeline = diffusers.StableDiffusionPipeline(autoencoder(), unet=unet, scheduler=scheduler, **NO_TEXT, **unchecked)
    return pipeline, "unet.conv_in", lambda embeds: {"negative_prompt_embeds": -embeds}


def flux():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, axes_dims_rope=(2, 2, 4), guidance_embeds=True, **sizes
    ).eval()
    scheduler, parts = diffusers.FlowMatchEulerDiscreteScheduler(), {"text_encoder_2": None, "tokenizer_2": None}
    pipeline = diffusers.FluxPipeline(scheduler, autoencoder(), transformer=transformer, **NO_TEXT, **parts)
    return pipeline, "transformer.x_embedder", lambda embeds: {"pooled_prompt_embeds": embeds[:, 0]}


@pytest.mark.parametrize("build", [stable_diffusion, flux])
def test_from_embeddings_to_images(build):
    torch.manual_seed(0)
    pipeline, first_layer, more = build()
    calls = [
        {"prompt_embeds": embeds, "num_inference_steps": steps, "guidance_scale": guidance, **more(embeds)}
        | {"height": height, "width": 8, "output_type": "pt"}
        for embeds, steps, guidance, height in [
            (torch.randn(2, 5, 8), 3, 7.5, 8),
            (torch.randn(1, 7, 8), 5, 3.0, 16),
            (torch.randn(3, 4, 8), 2, 1.0, 8),  # which switches guidance off
        ]
    ]
    graph = astfx.symbolic_trace(pipeline, example_kwargs=calls[0], strict=True)
    assert [node.target for node in nodes(graph)].count(first_layer) == 1
    assert f"{first_layer}.weight" in graph.state_dict()
    for given in calls:
        torch.manual_seed(1)
        expected = pipeline(**given).images
        torch.manual_seed(1)
        torch.testing.assert_close(graph(**given).images, expected)
