"""Where tracing has to stop, what it leaves behind, and code that has no source."""

import concurrent.futures
import copy
import gc
import pickle
import py_compile
import runpy
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import astfx
from astfx import TraceError, TraceWarning, symbolic_trace
from tests.capture.comparing import (
    BATCHES,
    MIXED,
    POSITIVE,
    agree,
    assert_same_calls,
    build,
    modes,
    operations,
    regions,
    state_of,
)


def halved(x):
    return halved(x / 2) + 1 if x.abs().max() > 1 else x


def ping(x):
    return pong(x / 2) if x.abs().max() > 1 else x


def pong(x):
    return ping(x / 3) * 2


@pytest.mark.parametrize("function", [halved, ping])
def test_recursion_under_a_symbolic_condition_stays_opaque(function):
    graph = agree(lambda x: function(x.exp()), example=False, notes=["opaque"])
    assert operations(graph) == ["exp", function.__name__]


def test_a_root_that_recurses_is_specialized_or_refused():
    with pytest.raises(TraceError, match="calls itself"):
        symbolic_trace(halved)
    graph = agree(halved, POSITIVE, -POSITIVE, notes=["specialized"])
    with pytest.raises(astfx.GuardError):
        graph(POSITIVE * 100)


def test_static_recursion_unrolls():
    def power(x, n=60):
        return x if n == 0 else power(x.sin(), n - 1)

    assert operations(agree(lambda x: power(x))) == ["sin"] * 60


def test_endless_recursion_is_refused():
    def model(x):
        return model(x)

    with pytest.raises(TraceError, match="nest too deeply"):
        symbolic_trace(model)


def grows(x):
    while True:
        x = x + 1


def spins(x):
    n = 0
    while n >= 0:
        n += 1
    return x


def feeds_itself(x):
    items = [0]
    for item in items:
        items.append(item)
    return x


def collects_for_ever(x):
    def numbers():
        while True:
            yield 1

    return x * sum(numbers())


@pytest.mark.parametrize("model", [grows, spins, feeds_itself, collects_for_ever])
def test_an_endless_loop_is_refused(model):
    with pytest.raises(TraceError, match="max_nodes"):
        symbolic_trace(model, max_nodes=300)


def test_max_nodes_is_adjustable():
    def model(x):
        for _ in range(20):
            x = x.sin().cos()
        return x

    with pytest.raises(TraceError, match="past 30 nodes"):
        symbolic_trace(model, max_nodes=30)
    assert len(operations(symbolic_trace(model, max_nodes=50))) == 40


class Busy(nn.Module):
    def __init__(self, error=None):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.register_buffer("total", torch.zeros(()))
        self.calls, self.error = 0, error

    def forward(self, x):
        self.calls += 1
        self.total += x.sum()
        if self.error:
            self.norm.eval()
            self.extra, self.linear.weight.data = [x], x
            with torch.no_grad(), torch.autocast("cpu"):
                torch.manual_seed(0)
                if x.sum() > 0 and self.error is not ValueError:
                    self.calls = -1
                    raise self.error if self.error is not TraceError else nn.Sequential()[: len(x)]
                raise ValueError
        for _ in range(len(x)):
            x = self.norm(self.linear(x)) if x.sum() > 0 else x + 1
        return x * self.calls


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, TraceError])
def test_a_failure_leaves_all_as_it_was(error):
    model = Busy(error)

    def world():
        stack = torch.overrides._get_current_function_mode_stack()
        return state_of(model), model.norm.training, modes(), torch.get_rng_state().tolist(), stack, nn.Module.__call__

    before = world()
    with pytest.raises(error):
        symbolic_trace(model, strict=True)
    assert world() == before
    agree(Busy)


@pytest.mark.parametrize("after", [3, 6, 10, 14])
def test_an_interrupt_between_any_two_nodes_leaves_all_as_it_was(after):
    class Interrupted(astfx.Tracer):
        def create_node(self, *args, **kwargs):
            if len(self.graph.nodes) == after:
                raise KeyboardInterrupt
            return super().create_node(*args, **kwargs)

    model = Busy()
    before = state_of(model), set(vars(model))
    with pytest.raises(KeyboardInterrupt):
        Interrupted().trace(model)
    assert (state_of(model), set(vars(model))) == before
    assert_same_calls(symbolic_trace(build(model)), model, BATCHES)


def test_eight_threads_trace_while_others_run_eagerly():
    models, reference, barrier = [build(Busy) for _ in range(12)], build(Busy), threading.Barrier(12)
    expected = [reference(x) for x in BATCHES * 3]

    def work(index):
        barrier.wait()
        run = symbolic_trace(models[index], example_args=(POSITIVE,)) if index < 8 else models[index]
        return [run(x) for x in BATCHES * 3]

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        for found in pool.map(work, range(12)):
            torch.testing.assert_close(found, expected)


def test_traces_keep_neither_models_nor_examples_nor_graphs():
    def trace_once():
        model, example = Busy(), POSITIVE.clone()
        graph = symbolic_trace(model, example_args=(example,))
        closure = lambda x: model.linear(x) if x.sum() > 0 else x
        symbolic_trace(closure)
        with pytest.raises(TraceError, match="grown past 8 nodes"):
            symbolic_trace(model, max_nodes=8)
        return [weakref.ref(each) for each in (model, model.linear.weight, example, graph, closure)]

    references = [each for _ in range(5) for each in trace_once()]
    gc.collect()
    assert [each() for each in references if each() is not None] == []


def test_repeated_traces_do_not_pile_up_objects():
    def count_after(traces):
        for _ in range(traces):
            symbolic_trace(lambda x: x.sin() if x.sum() > 0 else x, example_args=(POSITIVE,))
        gc.collect()
        gc.collect()  # the first pass lets go of the graphs' source
        return len(gc.get_objects())

    before = count_after(20)
    assert count_after(1000) - before < 500


HOSTILE = ["it's", 'a "b"', "line\nbreak", "class", "0", "a b", "back\\slash", "{x}", "é", '"); raise SystemExit #']


@pytest.mark.parametrize("name", HOSTILE)
def test_names_and_strings_stay_text(name):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({name: nn.Linear(4, 4)})
            self.add_module(name, nn.Tanh())
            self.register_buffer(f"{name}_", torch.ones(4))
            setattr(self, f"{name}__", 0)

        def forward(self, x, table):
            setattr(self, f"{name}__", getattr(self, f"{name}__") + 1)
            if len(x) == 1:
                raise ValueError(f"{name} {len(x)}")
            y = self.layers[name](x) * getattr(self, f"{name}_")
            y = self.layers[name](y) if x.sum() > 0 else y
            return {name: getattr(self, name)(y), f"{name}.{name}": table[name]}, dict(**{name: y})

    graph = agree(Model, *[(x, {name: 1}) for x in BATCHES])
    assert torch.equal(copy.deepcopy(graph)(MIXED, {name: 1})[0][name], graph(MIXED, {name: 1})[0][name])


def test_parameters_may_be_named_like_what_generated_code_uses():
    def model(torch_, getattr, len, operator, astfx, inf, input, if_0, device=None):
        y = torch.add(torch_, getattr) if torch_.shape[0] > len else torch_ * operator
        return y.clamp(max=float("inf")) + astfx + inf + input + if_0

    agree(model, *[(x, 1, 2, 3, 4, 5, 6, 7) for x in BATCHES])


def test_children_may_be_named_like_what_a_graph_module_has():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.if_0, self.graph = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.graph(x) if x.sum() > 0 else self.if_0(-x)

    agree(nn.Sequential(Model()))
    with pytest.raises(TraceError, match="'graph' would hide"):
        symbolic_trace(Model())


def test_literals_survive_generated_code():
    values = float("nan"), -float("inf"), -0.0, 1e-320, 2**70, 1 - 2j, b"\0'", ..., slice(1, None), range(3), (1,), ()
    graph = agree(lambda x: (values, (-2) ** x.size(0), -(2 ** x.size(0)), torch.float16, torch.device("cpu")))
    assert repr(pickle.loads(pickle.dumps(graph))(POSITIVE)[0]) == repr(values)


def executed(source, name="model"):
    scope = {"torch": torch, "nn": nn}
    exec(source, scope)
    return scope[name]


def test_code_without_source_is_traced_with_proxies_and_says_so():
    source = """
class model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        total = torch.zeros(4)
        total += self.linear(x).sum(0) * self.linear.bias
        return total + torch.rand(4)
"""
    with pytest.warns(TraceWarning, match="traced with proxies"):
        symbolic_trace(executed(source)())
    assert {"zeros", "iadd", "linear", "rand"} <= set(operations(agree(executed(source), notes=["proxied"])))


@pytest.mark.parametrize(
    "body",
    [
        "x * 2 if x.sum() > 0 else x",
        "x * 2 if isinstance(x, torch.Tensor) else x",
        "x if x.grad is None else -x",
        "[row * 2 for row in x]",
        "x * len(x) + int(x.sum())",
        "f'{x.shape}'",
        "'%s' % x.size(0)",
        "x * __import__('random').random()",
        "x * (x.__class__ == torch.Tensor)",
        "x * (x.size(0) in (1, 2))",
        "x * torch.is_tensor(x)",
        "x * {2: 5}.get(x.size(0), 1)",
    ],
)
def test_a_callee_without_source_is_never_wrong(body):
    callee = executed(f"def model(x):\n    return {body}")
    graph = agree(lambda x: callee(x.sin() + x), example=False, notes=["opaque"])
    assert "sin" in operations(graph)


def test_a_root_without_source_calls_code_that_has_some():
    root = executed("def model(x, f):\n    return f(x) + 1")
    callee = lambda x: x.sin() if x.sum() > 0 else x
    assert regions(agree(lambda x: root(x, callee), notes=["proxied"])) == ["If"]


def test_a_root_without_source_that_branches_is_refused():
    with pytest.raises(TraceError, match="cannot be rewritten"):
        symbolic_trace(executed("def model(x):\n    return x if x.sum() > 0 else -x"))


def test_a_module_that_is_only_bytecode(tmp_path):
    source = tmp_path / "gone.py"
    source.write_text("def plain(x):\n    return x.cos()\ndef branching(x):\n    return x if x.sum() > 0 else -x\n")
    compiled = py_compile.compile(source, tmp_path / "gone.pyc")
    source.unlink()
    plain, branching = map(runpy.run_path(str(compiled)).get, ("plain", "branching"))
    graph = agree(lambda x: branching(plain(x)), example=False, notes=["proxied", "opaque"])
    assert operations(graph) == ["cos", "branching"]


def test_python_dash_c():
    program = "import astfx, torch; print(astfx.symbolic_trace(lambda x: x.abs() + 1)(torch.tensor(-2)))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout == "tensor(3)\n"
    assert "traced with proxies" in done.stderr or sys.version_info >= (3, 13)  # which keeps the source of -c
