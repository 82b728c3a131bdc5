import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.ir.building import assert_agree


@pytest.mark.filterwarnings("ignore")
def test_quantize_branch():
    pytest.importorskip("torch.ao.quantization.quantize_fx")
    from examples.quantize_branch import Gated, quantize

    torch.manual_seed(0)
    model, batches = Gated(), [torch.randn(4, 3, 8, 8) + shift for shift in (1, -1)]
    quantized = quantize(model, batches)
    assert not any(type(layer) in (nn.Conv2d, nn.BatchNorm2d, nn.Linear) for layer in quantized.modules())
    assert_agree(quantized, model, batches, atol=0.05, rtol=0)


def test_export_onnx(tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    from examples.export_onnx import Refiner, export

    model = Refiner()
    run = export(model, torch.ones(2, 4), tmp_path / "model.onnx")
    assert_agree(run, model, [torch.full((2, 4), value) for value in (0.1, -0.1, -3.0, 500.0)])


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.skipif(torch.__version__ < "2.10", reason="in torch 2.9 these stages abort over gloo, also without astfx")
def test_pipeline():
    script = Path(__file__).parents[2] / "examples" / "pipeline.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert all(f"stage {rank}: 4 gradients agree with eager" in done.stdout for rank in (0, 1))
