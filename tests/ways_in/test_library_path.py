"""`library_path`: what a library hears when it asks whether it is being traced."""

import pytest
import torch
from torch import fx

import astfx
from astfx.cli import main

X = torch.tensor([1.0, 2.0])


def asks(x):
    return x + 10 if isinstance(x, fx.Proxy) else x - 10


def with_a_tracer(function, **options):
    tracer = astfx.Tracer(**options)
    graph = tracer.trace(function)
    return fx.GraphModule(tracer.root, graph)


def explained(function, **options):
    return astfx.explain(function, **options).module


@pytest.mark.parametrize("way_in", [astfx.symbolic_trace, with_a_tracer, explained])
def test_a_graph_takes_the_traceable_path_unless_asked(way_in):
    assert way_in(asks)(X).tolist() == [11, 12]
    assert way_in(asks, library_path="eager")(X).tolist() == [-9, -8]


def test_the_decorator_takes_the_eager_path_unless_asked():
    assert astfx.trace(asks)(X).tolist() == [-9, -8]
    assert astfx.trace(asks, library_path="traceable")(X).tolist() == [11, 12]


def test_the_command_line(capsys):
    assert main(["trace", f"{__file__}:asks", "--library-path", "eager"]) == 0
    assert "x - 10" in capsys.readouterr().out


def test_another_value_is_refused():
    with pytest.raises(ValueError, match="library_path must be 'traceable' or 'eager', not 'fast'"):
        astfx.symbolic_trace(asks, library_path="fast")
