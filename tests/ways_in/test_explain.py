import json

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
