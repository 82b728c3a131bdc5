"""Export a model with a branch and a loop to ONNX, and run it in onnxruntime. Needs `pip install astfx[onnx]`."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import astfx


class Refiner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.positive = nn.Linear(4, 4)
        self.negative = nn.Linear(4, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.positive(x) if x.sum() > 0 else self.negative(x)
        while y.abs().max() > 1:
            y = y / 2
        return y


def export(model: nn.Module, example: torch.Tensor, path: Path) -> Callable[[torch.Tensor], torch.Tensor]:
    """Write the model to `path`. Returns a function that runs that file."""
    astfx.export_onnx(model.eval(), (example,), f=path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def main() -> None:
    model = Refiner()
    with tempfile.TemporaryDirectory() as folder:
        run = export(model, torch.ones(2, 4), Path(folder) / "refiner.onnx")
        for rows, value in ((1, 0.1), (2, -3.0), (9, 500.0)):
            x = torch.full((rows, 4), value)
            print(f"x = {value}: largest error {(run(x) - model(x)).abs().max():.1e}")


if __name__ == "__main__":
    main()
