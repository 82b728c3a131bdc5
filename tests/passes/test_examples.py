import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.ir.building import assert_agree


@pytest.mark.filterwarnings("ignore")
def test_quantize_sentiment():
    pytest.importorskip("torch.ao.quantization.quantize_fx")
    transformers = pytest.importorskip("transformers")
    from examples.quantize_sentiment import quantize

    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=50, dim=16, hidden_dim=32, n_layers=1, n_heads=2)
    model, ids = transformers.DistilBertForSequenceClassification(config), torch.randint(50, (3, 9))
    quantized = quantize(model, {"input_ids": ids[:2, :4]})
    assert not any(type(layer) is nn.Linear for layer in quantized.modules())
    torch.testing.assert_close(quantized(input_ids=ids).logits, model(input_ids=ids).logits, atol=1e-3, rtol=0)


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
    pytest.importorskip("transformers")
    script = Path(__file__).parents[2] / "examples" / "pipeline.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [
        "3 losses and 39 gradients agree with eager",
        "stage 0 has the weights of layers 0 and 1",
        "stage 1 has the weights of layers 2 and 3",
    ]
