import pytest
import torch

from astfx.cli import main

MODELS = """\
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout()

    def forward(self, x):
        return {"y": self.drop(x) * 2 if x.sum() > 0 else -x}


def labelled(x):
    return "up" if x.sum() > 0 else "down"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "exported_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)


def test_to_onnx(capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main("export exported_models.py:Net --input batch:2x3 -o net.onnx".split()) == 0
    assert capsys.readouterr().out == "wrote net.onnx\n  input  x: float[batch,3]\n  output y: float[batch,3]\n"
    session = onnxruntime.InferenceSession("net.onnx")
    assert [session.run(["y"], {"x": torch.full((5, 3), at).numpy()})[0].max() for at in (1.0, -3.0)] == [2, 3]


def test_to_a_saved_program():
    assert main("export exported_models.py:Net --input 2x3 -o net.pt2".split()) == 0
    assert torch.export.load("net.pt2").module()(torch.ones(1, 4))["y"].tolist() == [[2] * 4]


def test_a_refusal_leaves_the_old_file(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    (tmp_path / "net.onnx").write_text("old")
    assert main("export exported_models.py:labelled --input 2x3 -o net.onnx".split()) == 1
    assert "ONNX cannot express" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.glob("*net*")] == ["old"] and not list(tmp_path.glob(".astfx*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input 2x3 -o net.pt", "must end in .onnx or .pt2"),
        ("-o net.onnx", "give one with --input"),
        ("--input 2x3 -o net.pt2 --state io", "--state is only for .onnx files"),
        ("--input 2x3 -o nowhere/net.pt2", "no such folder"),
    ],
)
def test_mistakes(options, message, capsys):
    assert main(f"export exported_models.py:Net {options}".split()) == 2
    assert message in capsys.readouterr().err
