"""What users stored with the release opens whole, and computes what its model computes. See make_fixtures.py."""

import functools
import importlib.util
import os
import pickle
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import astfx
from astfx.ir.regions import all_graphs
from tests.capture.comparing import BATCHES, MIXED, NEGATIVE, POSITIVE, SMALL, assert_same_calls, build

FIXTURES = Path(__file__).with_name("fixtures")
SAVED = ["Control", "Transforms", "Modes", "State", "Checks", "Raising", "Objects", "Choices", "Opaque"]
CALLS = [*BATCHES, MIXED[:4]]


@pytest.fixture
def imported(monkeypatch):
    """Import a file under a name, for one test."""

    def imported(name, path):
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return imported


@pytest.fixture(autouse=True)
def models(tmp_path, imported):
    return imported("stored_models", shutil.copy(FIXTURES / "stored_models.source", tmp_path / "stored_models.py"))


@pytest.fixture
def eager(models):
    return lambda name: models.built(getattr(models, name))


def load(name):
    path = FIXTURES / name
    return torch.load(path, weights_only=False) if path.suffix == ".pt" else pickle.loads(path.read_bytes())


def assert_same_results(stored, model):
    """For what holds its parameters and attributes under other names than the model."""
    assert_same_calls(functools.partial(stored), functools.partial(model), CALLS)


def stored_forward(name):
    scope = {}
    exec((FIXTURES / f"{name}.to_source").read_text(), scope)
    return scope["forward"]


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_graph_agrees_with_its_model(name, eager):
    graph = load(f"{name}.pt")
    assert graph.state_dict().keys() == eager(name).state_dict().keys()
    assert_same_calls(graph, eager(name), CALLS)


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_graph_can_be_pruned_and_saved_again(name, eager):
    graph = load(f"{name}.pt")
    astfx.eliminate_dead_code(graph)
    assert_same_calls(pickle.loads(pickle.dumps(graph)), eager(name), CALLS)


def test_the_saved_graphs_have_every_kind_of_region():
    children = [child for name in SAVED for part in all_graphs(load(f"{name}.pt")) for child in part.children()]
    classes = {type(child) for child in children if not isinstance(child, torch.nn.Linear)}
    names = ["If", "Switch", "While", "Try", "Checkpoint", "Transform"]
    assert classes == {getattr(astfx.ir.regions, name) for name in names}


def test_a_saved_graph_keeps_its_notes_and_stack_traces():
    graph = load("Opaque.pt")
    assert [note["file"] for note in graph.meta["notes"] if note["kind"] == "opaque"] == ["stored_models.py"]
    (sine,) = graph.graph.find_nodes(op="call_method", target="sin")
    assert sine.meta["stack_trace"].splitlines()[-1].strip() == "return self.head(x.sin())"


def test_no_detail_is_dropped_in_loading(monkeypatch):
    """A type or an entry of `meta` that does not load is left out in silence, so here such a failure raises."""
    details = []
    monkeypatch.setattr("astfx.ir.portable.load_detail", lambda pickled, _: details.append(pickle.loads(pickled)))
    for name in [*SAVED, "split"]:
        load(f"{name}.pt")
    assert details


def test_guards_on_arguments(eager):
    graph, shared = load("Arguments.pickle"), [1]
    calls = [(POSITIVE, [1], [], True), (NEGATIVE, [5], [], True), (POSITIVE, [1], [], False)]
    assert_same_calls(graph, eager("Arguments"), calls, guards_fail=[2])
    with pytest.raises(astfx.GuardError):
        graph(POSITIVE, shared, shared, True)


def test_guards_on_values(eager):
    assert_same_calls(load("Specialized.pickle"), eager("Specialized"), [POSITIVE, SMALL, NEGATIVE], guards_fail=[2])


def test_a_split_graph(eager):
    split = load("split.pt")
    assert [name for name, _ in split.named_children() if name.startswith("submod")] == ["submod_0", "submod_1"]
    assert_same_results(split, eager("State"))


@pytest.mark.parametrize("name", SAVED)
def test_source_runs_on_its_saved_graph(name, eager):
    assert_same_results(functools.partial(stored_forward(name), load(f"{name}.pt")), eager(name))


def test_source_finds_its_local_objects(models):
    """Such a graph cannot be saved, so its user traces the model again to have a `self`."""
    model, leaf = models.with_a_local_function()
    graph = astfx.symbolic_trace(model, leaf_functions=[leaf])
    assert_same_results(functools.partial(stored_forward("local_function"), graph), model)


@pytest.mark.parametrize("name", ["Control", "State"])
def test_a_package_from_to_folder(name, eager, imported, tmp_path):
    (folder := tmp_path / "package").mkdir()
    for path in (FIXTURES / f"{name}.to_folder").iterdir():
        shutil.copy(path, folder / path.stem)
    package = imported(f"stored_{name}", folder / "__init__.py")
    del sys.modules[f"stored_{name}.module"]
    model = getattr(package, name)()
    assert model.state_dict().keys() == eager(name).state_dict().keys()
    assert_same_results(model, eager(name))


@pytest.mark.parametrize("trace", [lambda model: model, torch.fx.symbolic_trace, astfx.symbolic_trace])
def test_a_rewritten_module_runs_and_is_traced(trace):
    original, rewritten = (runpy.run_path(str(FIXTURES / f"rewritten.{end}"))["Model"] for end in ("source", "stored"))
    assert_same_results(trace(build(rewritten).eval()), build(original).eval())


@pytest.mark.parametrize("name", ["tracer.pickle", "used_tracer.pickle"])
def test_a_tracer_keeps_its_options(name, eager):
    tracer, model = load(name), torch.nn.Sequential(eager("Specialized"), eager("Control"))
    assert type(tracer) is astfx.Tracer
    graph = torch.fx.GraphModule(model, tracer.trace(model))
    assert [node.target for node in graph.graph.find_nodes(op="call_module")] == ["1"]
    assert_same_calls(functools.partial(graph), functools.partial(model), [POSITIVE, SMALL, NEGATIVE], guards_fail=[2])
    with pytest.raises(astfx.TraceError, match="past 50 nodes"):
        tracer.trace(lambda x: [x + step for step in range(60)])


def test_a_decorated_module_traces_again(eager):
    model = load("decorated.pickle")
    assert_same_results(model, eager("Control"))
    assert len(list(all_graphs(astfx.graph_of(model)))) > 1


def test_an_error_keeps_its_parts(models):
    error = load("error.pickle")
    assert type(error) is astfx.TraceError and "calls itself" in error.reason
    assert str(error).startswith(f"stored_models.py:{models.refused.__code__.co_firstlineno + 1}: {error.reason}")
    assert error.fix and str(error).endswith(f"Fix: {error.fix}")


@pytest.mark.parametrize("name", ["split.pt", "used_tracer.pickle", "decorated.pickle", "error.pickle"])
def test_a_file_opens_in_a_process_that_has_not_imported_astfx(name, tmp_path):
    loading = "torch.load(file, weights_only=False)" if name.endswith(".pt") else "pickle.load(file)"
    program = f"import pickle, sys, torch; file = open(sys.argv[1], 'rb'); print(type({loading}).__name__)"
    environment = {**os.environ, "PYTHONPATH": str(Path(astfx.__file__).parents[1])}
    command = [sys.executable, "-c", program, FIXTURES / name]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == type(load(name)).__name__, done.stderr
