"""Builds unmodified library models, small and with random weights, and the calls to make on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import optional_recipes
from benchmarks.subjects import Call, Subject, call, random_calls


def build(entry: str) -> Subject:
    """The model named `library/name`, in evaluation mode. The same entry always gives the same weights and calls."""
    library, name = entry.split("/")
    torch.manual_seed(0)
    subject = LIBRARIES[library](name)
    _make_responsive(subject.model.eval(), subject.calls[0])
    return subject


@torch.no_grad()
def _make_responsive(model: nn.Module, example: Call) -> None:
    """A fresh model's result may hardly depend on its input, and would then agree with a wrong graph's."""
    for parameter in model.parameters():
        if not parameter.any():  # a gate or head that starts at zero hides everything before it
            parameter.normal_(std=0.05)
    # With their initial statistics, batch norms let the signal fade from layer to layer.
    if norms := [layer for layer in model.modules() if isinstance(layer, (nn.BatchNorm2d, nn.BatchNorm3d))]:
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.train().momentum = 1.0
        example.on(model)
        for norm, momentum in zip(norms, momenta):
            norm.eval().momentum = momentum


def _torchvision(name: str) -> Subject:
    from torchvision import models

    if name in models.list_models(models.detection):
        return _detector(name)
    if name in models.list_models(models.segmentation):
        return Subject(models.get_model(name, weights_backbone=None), random_calls((2, 3, 64, 64), (1, 3, 48, 80)))
    model = models.get_model(name)
    if name in models.list_models(models.optical_flow):
        shapes = [(2, 3, 128, 128), (1, 3, 144, 136)]
        return Subject(model, [call(torch.rand(shape), torch.rand(shape), num_flow_updates=2) for shape in shapes])
    if name in models.list_models(models.video):
        return Subject(model, random_calls((2, 3, 4, 32, 32), (1, 3, 6, 40, 48)))
    if side := getattr(model, "image_size", None):
        return Subject(model, random_calls((2, 3, side, side), (1, 3, side, side)))
    return Subject(model, random_calls((2, 3, 96, 96), (3, 3, 80, 112), (1, 3, 128, 96)))


def _detector(name: str) -> Subject:
    from torchvision import models

    options: dict[str, Any] = {"weights_backbone": None, "num_classes": 4}
    if "ssd" not in name:  # an SSD has one fixed size
        options |= {"min_size": 64, "max_size": 96}
    if "rcnn" in name:
        options |= {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 5}
    else:  # at the usual threshold, random weights detect nothing
        options |= {"score_thresh": 0.0, "topk_candidates": 20, "detections_per_img": 5}
    # Under TorchScript, torchvision resizes by a float32 factor. These sizes round to the same pixel either way.
    batches = [[(60, 80), (72, 52)], [(48, 48), (88, 64)]]
    calls = [call([torch.rand(3, *size) for size in batch]) for batch in batches]
    return Subject(models.get_model(name, **options), calls)


def _timm(name: str) -> Subject:
    import timm

    model = timm.create_model(name)
    if model.pretrained_cfg.get("fixed_input_size"):
        size = model.pretrained_cfg["input_size"]
        return Subject(model, random_calls((2, *size), (1, *size)))
    return Subject(model, random_calls((2, 3, 128, 128), (3, 3, 96, 160), (1, 3, 160, 128)))


# Architectures spell the same size in different ways.
_TINY_SIZES = {
    "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim moe_intermediate_size": 32,
    "intermediate_size shared_expert_intermediate_size hidden_dim d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim": 48,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers": 2,
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads num_experts_per_tok eos_token_id": 2,
    "num_experts num_local_experts": 4,
    "head_dim d_kv d_head rotary_dim": 8,
    "vocab_size": 128,
    "bos_token_id decoder_start_token_id": 1,
    "pad_token_id": 0,
}


def tiny_config(model_type: str, **changes: Any) -> Any:
    """The stock transformers configuration, with two narrow layers and no key-value cache."""
    from transformers import AutoConfig

    stock = AutoConfig.for_model(model_type).to_dict()
    tiny = {key: size for keys, size in _TINY_SIZES.items() for key in keys.split() if type(stock.get(key)) is int}
    if "use_cache" in stock:
        tiny["use_cache"] = False
    return AutoConfig.for_model(model_type, **tiny | changes)


def deep_llama(layers: int) -> nn.Module:
    """The tiny Llama with this many layers, for timing."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(tiny_config("llama", num_hidden_layers=layers)).eval()


def text_call(batch: int, length: int, padding: int = 0, decoder: bool = False) -> Call:
    """Random tokens, of which the first row ends in `padding` masked ones."""
    inputs = {
        "input_ids": torch.randint(3, 100, (batch, length)),
        "attention_mask": torch.ones(batch, length, dtype=torch.long),
    }
    inputs["attention_mask"][0, length - padding :] = 0
    if decoder:
        inputs["decoder_input_ids"] = torch.randint(3, 100, (batch, length - 2))
    return call(**inputs)


def _transformers(name: str) -> Subject:
    """`llama+cache` is `llama` that also returns its key-value cache."""
    import transformers

    model_type, _, cache = name.partition("+")
    config = tiny_config(model_type, **({"use_cache": True} if cache else {}))
    decoder_only = (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        and not config.is_encoder_decoder
    )
    model = (transformers.AutoModelForCausalLM if decoder_only else transformers.AutoModel).from_config(config)
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 64)
        return Subject(model, [call(pixel_values=torch.rand(batch, 3, side, side)) for batch in (2, 1)])
    if model.main_input_name == "input_values":
        return Subject(model, [call(input_values=torch.randn(shape)) for shape in [(2, 2000), (1, 3000)]])
    sizes = [(2, 8, 0), (3, 12, 4), (1, 5, 0)]
    return Subject(model, [text_call(*size, decoder=config.is_encoder_decoder) for size in sizes])


def _diffusers(name: str) -> Subject:
    import diffusers

    rand = torch.rand
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
    prompted = heads | {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}

    def stages(down: str, up: str) -> dict[str, Any]:
        return blocks | {"down_block_types": tuple(down.split()), "up_block_types": tuple(up.split())}

    def steps(batch: int) -> torch.Tensor:
        return torch.randint(1000, (batch,))

    coder = stages("DownEncoderBlock2D DownEncoderBlock2D", "UpDecoderBlock2D UpDecoderBlock2D")
    # Options, and the arguments for a batch size `n` and a side `s`.
    recipes: dict[str, tuple[dict[str, Any], Callable[[int, int], Call]]] = {
        "AutoencoderKL": (coder, lambda n, s: call(rand(n, 3, s, s))),
        "VQModel": (coder, lambda n, s: call(rand(n, 3, s, s))),
        "UNet2DModel": (
            stages("DownBlock2D AttnDownBlock2D", "AttnUpBlock2D UpBlock2D"),
            lambda n, s: call(rand(n, 3, s, s), steps(n)),
        ),
        "UNet2DConditionModel": (
            stages("CrossAttnDownBlock2D DownBlock2D", "UpBlock2D CrossAttnUpBlock2D")
            | {"cross_attention_dim": 8, "attention_head_dim": 2},
            # An odd height takes the path that passes sizes to the upsamplers.
            lambda n, s: call(rand(n, 4, s + n % 2, s), steps(n), rand(n, s // 2, 8)),
        ),
        "DiTTransformer2DModel": (
            heads | {"sample_size": 16, "norm_num_groups": 4},
            lambda n, s: call(rand(n, 4, s, s), steps(n), steps(n)),
        ),
        "SD3Transformer2DModel": (
            prompted | {"caption_projection_dim": 16},
            lambda n, s: call(rand(n, 4, s, s), rand(n, 5, 8), rand(n, 8), steps(n)),
        ),
        "FluxTransformer2DModel": (
            prompted | {"num_single_layers": 1, "axes_dims_rope": (2, 2, 4)},
            lambda n, s: call(rand(n, s, 4), rand(n, 5, 8), rand(n, 8), rand(n), rand(s, 3), rand(5, 3)),
        ),
    }
    options, arguments = recipes[name]
    return Subject(getattr(diffusers, name)(**options), [arguments(2, 16), arguments(1, 24)])


LIBRARIES: dict[str, Callable[[str], Subject]] = {
    "torchvision": _torchvision,
    "timm": _timm,
    "transformers": _transformers,
    "diffusers": _diffusers,
    **optional_recipes.LIBRARIES,
}
