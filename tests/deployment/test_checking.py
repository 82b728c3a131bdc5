"""The check of an export, with plain functions standing in for the exported program."""

import pytest
import torch
from torch import nn

import astfx
from astfx.deployment.checking import check
from astfx.deployment.files import replacing
from astfx.passes import LoweringError

X = torch.rand(2, 3, generator=torch.Generator().manual_seed(0))


def checked(run, model, x=X, **options):
    return check(run, model, (x,), None, graph=astfx.symbolic_trace(model), target="ONNX", **options)


def rare_arm(x):
    return x * 2 if x.max() > 5000 else x + 1


@pytest.mark.parametrize(
    ("run", "model", "call"),
    [
        (lambda x: x + 1, rare_arm, "values around 10000"),
        (lambda x: x.sum(1) / 3, lambda x: x.mean(1), "size 4 in place of 3"),
        (lambda x: (x, 2), lambda x: (x, x.size(0)), "size 3 in place of 2"),
        (lambda x: x.view(7), lambda x: x, "the example"),
    ],
    ids=["arm", "size", "number", "example"],
)
def test_a_difference_is_an_error(run, model, call):
    with pytest.raises(LoweringError, match=f"fails its check: on {call}"):
        checked(run, model)


def test_a_length_that_would_fill_the_memory_is_not_tried():
    def model(x):
        count = len(x)
        x = x * 2 if count > 1000 else x
        return x + x.new_zeros(count, count, count // 2).sum()  # 2 GB for the first length that takes the arm

    graph, x = astfx.symbolic_trace(model), torch.rand(4)
    report = astfx.verify(graph, model, (x,))
    assert report.ok and [arm.ran for arm in report.arms] == [False, True]
    assert not any("1001" in call for call in checked(model, model, x).compared)


def test_a_refused_call_is_a_limit():
    report = checked(lambda x: x.view(2, 3) * 1.00001, lambda x: x * 1)
    assert report.ok and "size 3 in place of 2" in report.limits[0].call


def test_a_check_that_the_program_dropped_is_an_error():
    def model(x):
        assert x.min() >= 0
        return x

    with pytest.raises(LoweringError, match="raises nothing where the model raises AssertionError"):
        checked(lambda x: x, model)


def test_a_tie_that_rounding_decides_gives_a_warning_and_no_error():
    with pytest.warns(astfx.TraceWarning, match=r"another result than eager on the example .*rounding errors decide"):
        report = checked(lambda x: x.size(0) - 1 - x.flip(0).argmax(), lambda x: x.argmax(), torch.ones(6))
    assert report.ok and "rounding" in report.skipped[0].reason


@pytest.mark.filterwarnings("error::astfx.TraceWarning")
def test_a_tie_that_both_decide_alike_gives_no_warning():
    assert not checked(lambda x: x.argmax(), lambda x: x.argmax(), torch.ones(6)).skipped


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_state_goes_from_call_to_call_unless_it_is_reset():
    model = Counting()
    assert checked(Counting(), model).ok and checked(lambda x: x, model, fresh=True).ok
    with pytest.raises(LoweringError, match="other values"):
        checked(lambda x: x, model)
    assert model.calls == 0


def test_drawn_numbers_count_by_dtype_and_rank():
    def model(x):
        return x + torch.rand_like(x), x * 2

    assert checked(lambda x: (x.to("meta"), x * 2), model).ok
    for wrong in (lambda x: (x.to("meta"), x * 3), lambda x: (x[0].to("meta"), x * 2)):
        with pytest.raises(LoweringError):
            checked(wrong, model)


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "net.onnx"
    path.write_text("old")
    path.chmod(0o640)
    with pytest.raises(KeyError), replacing(path) as scratch:
        scratch.write_text("half")
        raise KeyError
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
    with replacing(path) as scratch:
        scratch.write_text("new")
        scratch.with_name("weights").write_text("data")
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"net.onnx": "new", "weights": "data"}
    assert path.stat().st_mode & 0o777 == 0o640
