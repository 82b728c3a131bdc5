"""Inside the tracer too, imports go one way."""

import ast
import graphlib
from pathlib import Path

import pytest

from tests.test_imports import imports

CAPTURE = Path(__file__).parents[2] / "astfx" / "capture"
LAYERS = ["basics", "inference", "nodes", "control", "expressions", "calls", "finishing"]
FILES = {".".join(path.relative_to(CAPTURE).with_suffix("").parts): path for path in CAPTURE.rglob("*.py")}


def rank(module):
    """The modules that are in no package come last."""
    layer = module.partition(".")[0]
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


def imported_by(module):
    names = [name.removeprefix("astfx.capture.") for name, _ in imports(ast.parse(FILES[module].read_text()))]
    return {found for name in names for found in (name, name.rpartition(".")[0]) if found in FILES}


def test_every_package_is_a_layer():
    assert {path.parent.name for path in CAPTURE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    edges = [(module, other) for module in FILES if module.startswith(layer) for other in imported_by(module)]
    assert edges and [(module, other) for module, other in edges if rank(other) > rank(module)] == []


def test_there_is_no_cycle():
    order = graphlib.TopologicalSorter({module: imported_by(module) for module in FILES}).static_order()
    assert set(order) == set(FILES)
