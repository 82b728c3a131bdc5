"""Recipes for packages that no extra of astfx installs. The coverage benchmark skips those that are missing."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.subjects import Subject, call, random_calls


class _Suppressed(nn.Module):
    """A detector followed by its non-maximum suppression, which the library offers as a function."""

    def __init__(self, detector: nn.Module, suppress: Callable[..., list[torch.Tensor]]) -> None:
        super().__init__()
        self.detector = detector
        self.suppress = suppress

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        # At the usual threshold, random weights detect nothing.
        return self.suppress(self.detector(images), conf_thres=0.0, max_det=5)


def _ultralytics(name: str) -> Subject:
    """`yolov8n+nms` is `yolov8n` followed by non-maximum suppression."""
    # Importing the package would otherwise test the network and write to the user's settings.
    with tempfile.TemporaryDirectory() as settings:
        os.environ.update(YOLO_OFFLINE="1", YOLO_CONFIG_DIR=settings)
        from ultralytics.nn.tasks import DetectionModel
        from ultralytics.utils.nms import non_max_suppression

    architecture, _, nms = name.partition("+")
    model = DetectionModel(f"{architecture}.yaml", nc=3, verbose=False)
    calls = random_calls((2, 3, 64, 64), (1, 3, 96, 64))
    return Subject(_Suppressed(model, non_max_suppression) if nms else model, calls)


def _kornia(name: str) -> Subject:
    from kornia import augmentation

    steps = [
        augmentation.RandomHorizontalFlip(p=0.5),
        augmentation.RandomAffine(degrees=20, p=0.8),
        augmentation.Normalize(mean=0.5, std=0.25),
    ]
    return Subject(getattr(augmentation, name)(*steps), random_calls((2, 3, 16, 16), (3, 3, 12, 20)))


def _brevitas(name: str) -> Subject:
    from brevitas import nn as quantized

    layer = getattr(quantized, name)(3, 4, kernel_size=3, weight_bit_width=4)
    model = nn.Sequential(quantized.QuantIdentity(return_quant_tensor=True), layer, quantized.QuantReLU(bit_width=4))
    calls = random_calls((2, 3, 8, 8), (1, 3, 6, 10))
    calls[0].on(model)  # the activations' scales come from statistics that are collected in training mode
    return Subject(model, calls)


def _peft(name: str) -> Subject:
    """A Llama with the adapter of this name."""
    import peft
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, use_cache=False, **sizes))
    model = peft.get_peft_model(base, peft.get_peft_config({"peft_type": name.upper(), "task_type": "CAUSAL_LM"}))
    return Subject(model, [call(input_ids=torch.randint(128, shape)) for shape in [(2, 8), (3, 12)]])


def _torch_geometric(name: str) -> Subject:
    from torch_geometric.nn import models

    calls = [call(torch.rand(nodes, 8), torch.randint(nodes, (2, edges))) for nodes, edges in [(6, 14), (9, 20)]]
    return Subject(getattr(models, name)(8, 16, num_layers=2, out_channels=3), calls)


def _monai(name: str) -> Subject:
    from monai.networks import nets

    options = {"channels": (4, 8, 16), "strides": (2, 2), "num_res_units": 1}
    model = getattr(nets, name)(spatial_dims=3, in_channels=1, out_channels=2, **options)
    return Subject(model, random_calls((2, 1, 16, 16, 16), (1, 1, 8, 16, 24)))


class _NeuralODE(nn.Module):
    def __init__(self, solve: Callable[..., torch.Tensor], method: str) -> None:
        super().__init__()
        self.field = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.solve = solve
        self.method = method

    def derivative(self, time: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        return self.field(state)

    def forward(self, state: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        return self.solve(self.derivative, state, times, method=self.method, rtol=1e-4, atol=1e-5)


def _torchdiffeq(name: str) -> Subject:
    """A small neural ODE, integrated by the solver of this name."""
    from torchdiffeq import odeint

    calls = [call(torch.rand(batch, 4), torch.linspace(0, end, n)) for batch, end, n in [(2, 1, 3), (3, 4, 5)]]
    return Subject(_NeuralODE(odeint, name), calls)


def _x_transformers(name: str) -> Subject:
    import x_transformers

    layers = getattr(x_transformers, name)(dim=32, depth=2, heads=2, rotary_pos_emb=True)
    model = x_transformers.TransformerWrapper(num_tokens=128, max_seq_len=32, attn_layers=layers)
    return Subject(model, [call(torch.randint(128, shape)) for shape in [(2, 8), (3, 12)]])


LIBRARIES: dict[str, Callable[[str], Subject]] = {
    "ultralytics": _ultralytics,
    "kornia": _kornia,
    "brevitas": _brevitas,
    "peft": _peft,
    "torch_geometric": _torch_geometric,
    "monai": _monai,
    "torchdiffeq": _torchdiffeq,
    "x_transformers": _x_transformers,
}
