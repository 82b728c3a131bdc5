"""`check=True`."""

import pytest
import torch
from torch import fx, nn

import astfx
from astfx.capture.driver.tracer import Tracer

X = torch.linspace(0.5, 2, 8).view(2, 4)


def with_a_faulty_traceable_path(x):
    if isinstance(x, fx.Proxy):
        return x * 2
    return x * 2 if x.sum() > 0 else -x


def test_a_right_graph_passes():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    traced = astfx.symbolic_trace(model, example_args=(X,), check=True)
    assert traced.meta["library_path"] == "traceable" and torch.equal(traced.eval()(X), model.eval()(X))


@pytest.mark.parametrize("way_in", [astfx.symbolic_trace, astfx.trace_with_fallback, astfx.explain])
def test_a_check_needs_an_example(way_in):
    with pytest.raises(ValueError, match="needs example_args"):
        way_in(nn.ReLU(), check=True)


@pytest.mark.parametrize("way_in", [astfx.symbolic_trace, astfx.trace_with_fallback])
def test_the_eager_path_is_tried_after_a_difference(way_in):
    assert torch.equal(way_in(with_a_faulty_traceable_path, example_args=(X,))(-X), -X * 2)
    traced = way_in(with_a_faulty_traceable_path, example_args=(X,), check=True)
    assert traced.meta["library_path"] == "eager" and torch.equal(traced(-X), X)


def test_a_library_whose_traceable_path_fails():
    transformers = pytest.importorskip("transformers")
    if "glm4_moe_lite" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    from benchmarks.recipes import build, text_call

    model, calls = build("transformers/glm4_moe_lite")
    traced = astfx.symbolic_trace(model, example_args=calls[0].args, example_kwargs=calls[0].kwargs, check=True)
    assert traced.meta["library_path"] == "eager"
    longer = text_call(3, 11)
    torch.testing.assert_close(longer.on(traced)[0], longer.on(model)[0])


def shifts(x):
    y = x.cos()
    return y + 1


@pytest.fixture
def faulty_tracer(monkeypatch):
    """Every trace gets a wrong constant."""
    create_node = Tracer.create_node

    def faulty(self, kind, target, args, *rest, **options):
        if kind == "output":
            node = args[0]
            node.update_arg(1, 2)
        return create_node(self, kind, target, args, *rest, **options)

    monkeypatch.setattr(Tracer, "create_node", faulty)


def test_a_difference_raises_with_its_line(faulty_tracer):
    with pytest.raises(astfx.TraceError, match="the result differs from eager") as caught:
        astfx.symbolic_trace(shifts, example_args=(X,), check=True)
    assert caught.value.location.text == "return y + 1" and "on the example (float32[2, 4])" in caught.value.cause


def test_explain_reports_a_difference(faulty_tracer):
    assert "verification" not in astfx.explain(shifts, example_args=(X,)).to_dict()
    report = astfx.explain(shifts, example_args=(X,), check=True)
    assert "wrong: the result differs from eager" in str(report)
    assert report.to_dict()["verification"]["difference"]["source"] == "return y + 1"


@pytest.mark.parametrize("command", ["trace", "explain"])
def test_the_commands_check_unless_told_not_to(faulty_tracer, command, capsys, monkeypatch):
    from astfx.cli import main, targets

    monkeypatch.setattr(targets, "build", lambda *_: shifts)
    assert main([command, "file.py:shifts", "-i", "2x4"]) == 1
    assert "differs from eager" in "".join(capsys.readouterr())
    assert main([command, "file.py:shifts", "-i", "2x4", "--no-check"]) == main([command, "file.py:shifts"]) == 0


def test_a_graph_that_cannot_be_checked_comes_with_a_warning():
    with pytest.warns(astfx.TraceWarning, match="could not be checked.*the model itself fails") as caught:
        astfx.symbolic_trace(nn.Sequential(nn.Linear(3, 3)), example_args=(X,), check=True)
    assert caught[0].filename == __file__


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(4, 4), 0

    def forward(self, x):
        self.calls += 1
        return self.linear(x) * self.calls if x.sum() > 0 else x


def test_a_tracer_checks_its_graph():
    model = Counts()
    graph = astfx.Tracer(example_args=(X,), check=True).trace(model)
    assert model.calls == 0 and graph.owning_module is None
    assert torch.equal(fx.GraphModule(model, graph)(X), model.linear(X))


def test_a_tracer_tries_the_eager_path():
    tracer = astfx.Tracer(example_args=(X,), check=True)
    graph = tracer.trace(with_a_faulty_traceable_path)
    assert torch.equal(fx.GraphModule(tracer.root, graph)(-X), X)


def test_a_tracers_check_sees_what_its_subclass_does():
    class Swaps(astfx.Tracer):
        def create_node(self, kind, target, *args, **kwargs):
            return super().create_node(kind, torch.cos if target is torch.sin else target, *args, **kwargs)

    with pytest.raises(astfx.TraceError, match="fails its check"):
        Swaps(example_args=(X,), check=True).trace(lambda x: torch.sin(x))
    with pytest.raises(ValueError, match="needs example_args"):
        Swaps(check=True)
