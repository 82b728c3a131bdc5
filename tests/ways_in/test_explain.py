import json

import pytest
import torch
from torch import nn

import astfx


class Checked(nn.Module):
    def forward(self, x):
        assert x.size(0) > 1, "needs a batch"
        if x.dim() == 1:
            x = x[None]
        if x.sum() > 0:
            x = x * 2
        return x


def test_the_report_goes_by_source_line():
    report = astfx.explain(nn.Sequential(Checked(), Checked()), example_args=(torch.ones(2, 3),))
    data = json.loads(json.dumps(report.to_dict()))
    assert [(note["kind"], note["source"]) for note in data["notes"]] == [
        ("checked", 'assert x.size(0) > 1, "needs a batch"'),
        ("staged", "if x.sum() > 0:"),
    ]
    assert data["traced"] and data["regions"] == 2 and data["torch_fx"]["status"] == "fails"
    assert any("rank" in guard["detail"] for guard in data["guards"])
    text = str(report)
    assert f"test_explain.py:{data['notes'][1]['line']} in forward\n    if x.sum() > 0:\n  staged: " in text
    assert "torch.fx fails with TraceError" in text and "\x1b" not in text


def test_repeated_layers_are_cut_short_in_the_text_only():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand(()) if self.training else x

    report = astfx.explain(nn.Sequential(*(Noisy() for _ in range(10))))
    assert "and 6 more guarded" in str(report) and len(report.to_dict()["guards"]) == 10


class Modes(nn.Module):
    def forward(self, x, mask=None):
        if not self.training and mask is None and x.dtype != torch.half:
            x = x.flatten()
        return x[None]


def test_guards_say_what_holds():
    report = astfx.explain(Modes().eval(), example_args=(torch.ones(2, 3),))
    assert {guard["detail"] for guard in report.to_dict()["guards"]} >= {
        "`self.training` is False",
        "`x.dtype` is torch.float32, or the result is the same",
        "mask is None",
    }
    with pytest.raises(astfx.GuardError, match=r"`self.training` at \S+ was False while tracing and is True now"):
        report.module.train()(torch.ones(2, 3))


def test_shapes_are_those_of_the_example():
    report = astfx.explain(Modes().eval(), example_args=(torch.ones(2, 3),), shapes=True)
    assert "    x = x.flatten()\n  shape: x is float32[6]\n" in str(report)
    details = [note["detail"] for note in report.to_dict()["shapes"]]
    assert details == ["x is float32[6]", "x is float32[2, 3]", "the result is float32[1, 6]"]
    assert not any("val" in node.meta for node in report.module.graph.nodes)  # it takes other sizes too
    with pytest.raises(ValueError, match="needs an example"):
        astfx.explain(Modes(), shapes=True)


def test_what_fx_would_do():
    def noisy(x):
        return x + torch.rand(3)

    example = {"example_args": (torch.ones(3),)}
    assert astfx.explain(noisy).fx_status == "unchecked"
    assert astfx.explain(noisy, **example).fx_status == "wrong"
    assert astfx.explain(nn.Linear(3, 3), **example).fx_status == "agrees"


def test_specializing_is_listed_without_a_warning(recwarn):
    report = astfx.explain(Checked(), example_args=(torch.ones(2, 3),), control_flow="specialize")
    assert ("specialized", "if x.sum() > 0:") in [(note["kind"], note["source"]) for note in report.notes]
    assert not [each for each in recwarn if issubclass(each.category, astfx.errors.TraceWarning)]


def test_a_refusal_is_reported():
    def long(x):
        for _ in range(100):
            x = x + 1
        return x

    report = astfx.explain(long, max_nodes=10)
    data = json.loads(json.dumps(report.to_dict()))
    assert not data["traced"] and data["refusal"]["source"] == "x = x + 1"
    assert str(report).startswith("long: refused") and data["refusal"]["reason"] in str(report)
