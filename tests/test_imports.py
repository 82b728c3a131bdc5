"""Imports go one way, and torch's private names are used in one package."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "astfx").rglob("*.py"))
}

BASE = {"errors", "torch_private", "structures", "randomness", "quiet", "value", "interrupts", "isolation", "installed"}
BASE |= {"collector"}
# What each package may import of astfx besides itself. The public surface, which is not listed, may import all.
MAY_IMPORT = {
    "errors": set(),
    "torch_private": set(),
    "structures": {"value"},
    "interrupts": set(),
    "installed": set(),
    "quiet": {"interrupts"},
    "collector": {"interrupts"},
    "isolation": {"interrupts", "torch_private", "value"},
    "value": set(),
    "randomness": {"interrupts", "isolation", "torch_private", "value"},
    "runtime": {"errors", "value"},
    "rewriting": {"errors", "quiet", "runtime"},
    "ir": BASE,
    "analysis": BASE | {"ir"},
    "capture": BASE | {"rewriting", "runtime", "ir", "analysis"},
    "passes": BASE | {"ir", "analysis"},
    "lowering": BASE | {"ir", "analysis", "passes"},
    "verification": BASE | {"ir", "analysis"},
    "integrations": BASE | {"rewriting", "runtime", "ir", "analysis", "capture", "passes", "lowering", "verification"},
}
SURFACE = {"", "__main__", "api", "cli", "decorator", "deployment", "explanation", "fallbacks"}

# These only keep a released import path working. Nothing in astfx imports them.
RELEASED_PATHS = {
    "astfx.capture.basics",
    "astfx.capture.basics.options",
    "astfx.capture.tracer",
    "astfx.fallbacks",
    "astfx.ir.drawing",
    "astfx.ir.effects",
    "astfx.ir.effects.aliases",
    "astfx.ir.effects.rules",
    "astfx.ir.types",
}
# The only imports that go upward. Each happens inside a function, when it is first needed.
UPWARD = {
    # torch and IPython call hooks on the GraphModule, and an export traces the functions that a graph calls whole.
    "astfx.ir.hooks": {"analysis", "passes", "lowering", "integrations", "api", "capture"},
    "astfx.runtime.stored": {"capture"},  # a stored function that meets a proxy starts a trace
    "astfx.analysis.shapes.callees": {"api"},  # code that the graph calls as a whole is traced for its shapes
    "astfx.passes": {"lowering"},  # `astfx.passes.to_source` is a released name
}
# Inside the tracer, each of these imports only those before it.
CAPTURE_LAYERS = ["state", "builder", "interpreter", "driver"]


def package_of(module, level=1):
    return "".join(module.split(".")[level : level + 1])


def imports(tree):
    """The dotted name of all that is imported by a statement, at any depth, with the name that it is bound to."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, alias.asname or alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                (f"{'.' * node.level}{node.module}.{alias.name}", alias.asname or alias.name) for alias in node.names
            )


def names_imported(source):
    """Those of the statements, and each string that is the name of one of astfx's modules, as `import_module` takes."""
    tree = ast.parse(source)
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    by_string = {text for text in texts if re.fullmatch(r"astfx(\.\w+)+", text) and text in FILES}
    return by_string | {name for name, _ in imports(tree)}


def modules_imported(module):
    names = names_imported(FILES[module].read_text())
    assert not [name for name in names if name.startswith(".")], f"{module} has a relative import"
    return {name if name in FILES else name.rpartition(".")[0] for name in names if name.startswith("astfx.")}


IMPORTS = {module: modules_imported(module) for module in FILES if module not in RELEASED_PATHS}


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


def test_imports_inside_functions_and_by_string_are_seen():
    source = "def f():\n    from astfx.ir import ops\n    return import_module('astfx.passes.split')"
    assert names_imported(source) == {"astfx.ir.ops", "astfx.passes.split"}


def test_every_package_has_a_place():
    assert set(map(package_of, FILES)) <= MAY_IMPORT.keys() | SURFACE


def test_imports_go_one_way():
    upward = {
        module: set(map(package_of, others)) - {package_of(module), *MAY_IMPORT[package_of(module)]}
        for module, others in IMPORTS.items()
        if package_of(module) in MAY_IMPORT
    }
    assert {module: packages for module, packages in upward.items() if packages} == UPWARD


def test_nothing_imports_a_path_that_is_only_kept_for_users():
    assert {module: others & RELEASED_PATHS for module, others in IMPORTS.items() if others & RELEASED_PATHS} == {}


def test_a_layer_of_the_tracer_imports_only_those_before_it():
    ranks = {module: CAPTURE_LAYERS.index(package_of(module, 2)) for module in IMPORTS if "astfx.capture." in module}
    assert [
        (module, other) for module in ranks for other in IMPORTS[module] if ranks.get(other, 0) > ranks[module]
    ] == []


def test_the_modules_of_the_tracer_and_the_analysis_form_no_cycle():
    inner = {module: others for module, others in IMPORTS.items() if package_of(module) in ("capture", "analysis")}
    assert set(graphlib.TopologicalSorter(inner).static_order()) >= set(inner)


def test_only_the_rewriter_imports_libcst_and_it_never_imports_torch():
    def importers(package):
        found = {module: names_imported(path.read_text()) for module, path in FILES.items()}
        return {package_of(module) for module in found for name in found[module] if name.split(".")[0] == package}

    assert importers("libcst") - SURFACE == {"rewriting"}
    assert not importers("torch") & {"rewriting", "runtime", "errors"}


def test_private_names_are_recognised():
    source = "import torch._dynamo\nfrom torch import _C, fx as f\nf._symbolic_trace, torch._ops, torch.__version__"
    assert private_names_of_torch(source) == {"torch._dynamo", "torch._C", "torch.fx._symbolic_trace", "torch._ops"}


def test_torchs_private_names_are_used_in_one_package():
    found = {
        module: private_names_of_torch(FILES[module].read_text())
        for module in FILES
        if package_of(module) != "torch_private"
    }
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("astfx.rewrite('def f(x): return x')", ("torch", "astfx.capture")),
        ("import astfx.ir.saving, astfx.passes", ("libcst", "astfx.capture", "astfx.rewriting")),
        ("import astfx.ir.graph", ("astfx.analysis", "astfx.lowering", "astfx.passes")),
    ],
)
def test_a_layer_loads_without_the_others(statement, unwanted):
    program = f"import astfx, sys; {statement}; print([name for name in {unwanted} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "[]\n"
