"""Small models with random weights, each with an example and an input of other sizes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


class Subject(NamedTuple):
    model: Any
    example: Any
    other: Any
    block: str = ""
    """The name of the class of its repeated block."""

    def blocks(self) -> list[str]:
        return [name for name, module in self.model.named_modules() if type(module).__name__ == self.block]


def _text(model: nn.Module, block: str) -> Subject:
    return Subject(model.eval(), torch.randint(1, 99, (2, 7)), torch.randint(1, 99, (3, 5)), block)


def bert() -> Subject:
    import transformers

    return _text(transformers.BertModel(transformers.BertConfig(vocab_size=99, **_SIZES)), "BertLayer")


def llama() -> Subject:
    import transformers

    config = transformers.LlamaConfig(vocab_size=99, use_cache=False, **_SIZES)
    return _text(transformers.LlamaForCausalLM(config), "LlamaDecoderLayer")


def vit() -> Subject:
    import transformers

    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **_SIZES))
    return Subject(model.eval(), torch.rand(2, 3, 32, 32), torch.rand(3, 3, 32, 32), "ViTLayer")


def timm_vit() -> Subject:
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(32, 8, embed_dim=32, depth=2, num_heads=4, num_classes=10, dynamic_img_size=True)
    return Subject(model.eval(), torch.rand(2, 3, 32, 32), torch.rand(3, 3, 48, 40), "Block")


def swin() -> Subject:
    from timm.models.swin_transformer import SwinTransformer

    model = SwinTransformer(32, 4, embed_dim=16, depths=(2,), num_heads=(2,), window_size=4, num_classes=10)
    return Subject(model.eval(), torch.rand(2, 3, 32, 32), torch.rand(3, 3, 32, 32))


def retinanet() -> Subject:
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = RetinaNet(backbone, num_classes=3, min_size=64, max_size=96)
    return Subject(model.eval(), [torch.rand(3, 64, 64)], [torch.rand(3, 50, 70)], "BasicBlock")


class Gated(nn.Module):
    """It accepts one image or a batch, and skips a block for dark ones."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.extra = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU())
        self.head = nn.Conv2d(8, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.stem(x[None] if x.dim() == 3 else x)
        if torch.mean(x) > 0.25:
            y = self.extra(y)
        return self.head(y)


def gated() -> Subject:
    return Subject(Gated().eval(), torch.rand(2, 3, 8, 8), torch.rand(3, 3, 10, 10))
