"""Imports go one way, and torch's private names are used in one package."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = sorted((ROOT / "astfx").rglob("*.py"))

# What each lower layer may import of astfx besides itself. The public surface, which is not listed, may import all.
MAY_IMPORT = {
    "errors": set(),
    "torch_private": set(),
    "runtime": {"errors"},
    "rewriting": {"errors", "runtime"},
    "ir": {"errors", "torch_private"},
    "passes": {"errors", "torch_private", "ir"},
    "capture": {"errors", "torch_private", "rewriting", "runtime", "ir"},
}
SURFACE = {"__init__", "__main__", "api", "cli", "decorator", "explanation", "fallbacks"}


def layer_of(path):
    return path.relative_to(ROOT / "astfx").parts[0].removesuffix(".py")


def imports(tree):
    """The dotted name of all that is imported, at any depth, with the name that it is bound to."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.asname or alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                (f"{'.' * node.level}{node.module}.{alias.name}", alias.asname or alias.name) for alias in node.names
            )


def imported_by(layer):
    paths = [path for path in FILES if layer_of(path) == layer]
    return {(path.name, name) for path in paths for name, _ in imports(ast.parse(path.read_text()))}


def private_names_of_torch(source):
    tree = ast.parse(source)
    found = {name for name, _ in imports(tree)}
    bound = {"torch": "torch", **{alias: name for name, alias in imports(tree)}}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            found.add(f"{bound.get(first, '')}.{rest}")
    is_private = lambda part: part.startswith("_") and not part.endswith("__")
    return {name for name in found if name.startswith("torch.") and any(map(is_private, name.split(".")))}


def test_every_package_has_a_place():
    assert {layer_of(path) for path in FILES} == MAY_IMPORT.keys() | SURFACE


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_go_one_way(layer):
    own = [(file, name) for file, name in imported_by(layer) if name.startswith(("astfx.", "."))]
    assert [(file, name) for file, name in own if name.split(".")[1] not in {layer, *MAY_IMPORT[layer]}] == []


def test_only_the_rewriter_imports_libcst_and_it_never_imports_torch():
    def importers(package):
        return {layer for layer in MAY_IMPORT for _, name in imported_by(layer) if name.split(".")[0] == package}

    assert importers("libcst") == {"rewriting"}
    assert not importers("torch") & {"rewriting", "runtime", "errors"}


def test_private_names_are_recognised():
    source = "import torch._dynamo\nfrom torch import _C, fx as f\nf._symbolic_trace, torch._ops, torch.__version__"
    assert private_names_of_torch(source) == {"torch._dynamo", "torch._C", "torch.fx._symbolic_trace", "torch._ops"}


def test_torchs_private_names_are_used_in_one_package():
    found = {str(path): private_names_of_torch(path.read_text()) for path in FILES if layer_of(path) != "torch_private"}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("astfx.rewrite('def f(x): return x')", ("torch", "astfx.capture")),
        ("import astfx.ir.saving, astfx.passes", ("libcst", "astfx.capture", "astfx.rewriting")),
        ("import astfx.ir.graph", ("astfx.ir.lowering", "astfx.ir.types", "astfx.passes")),
    ],
)
def test_a_layer_loads_without_the_others(statement, unwanted):
    program = f"import astfx, sys; {statement}; print([name for name in {unwanted} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "[]\n"
