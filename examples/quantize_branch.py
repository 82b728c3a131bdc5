"""Quantize a model that branches on a value, with torch's own FX quantization."""

import torch
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

import astfx


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bright = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.dark = nn.Conv2d(3, 8, 3)
        self.head = nn.Linear(8, 4)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        if image.mean() > 0:
            features = self.bright(image)
        else:
            features = self.dark(image)
        return self.head(features.mean((2, 3)))


def quantize(model: nn.Module, calibration: list[torch.Tensor]) -> torch.fx.GraphModule:
    mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
    graph = astfx.symbolic_trace(model.eval())
    observed = astfx.apply_pass(graph, lambda part: prepare_fx(part, mapping, example_inputs=()))
    for batch in calibration:  # an arm that no batch takes stays uncalibrated
        observed(batch)
    return astfx.apply_pass(observed, convert_fx)


def main() -> None:
    torch.manual_seed(0)
    model, batches = Gated(), [torch.randn(4, 3, 8, 8) + shift for shift in (1, -1)]
    quantized = quantize(model, batches)
    print(astfx.to_source(quantized))
    for batch in batches:
        print(f"largest error: {(quantized(batch) - model(batch)).abs().max():.4f}")


if __name__ == "__main__":
    main()
