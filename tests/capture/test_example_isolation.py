"""Running the example is like a real call, and leaves no mark on the model, its surroundings or the process."""

import io
import itertools
import queue
import random
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import astfx
import astfx.passes
from astfx import isolation
from astfx.verification import process
from tests.capture.comparing import POSITIVE, agree, ramp, regions

pytestmark = pytest.mark.filterwarnings("ignore::astfx.TraceWarning")
X = POSITIVE


def specialized(model, *example):
    return astfx.symbolic_trace(model, example_args=example or (X,), control_flow="specialize")


@pytest.fixture
def group(monkeypatch):
    """Gives a function that tells how many collectives have been sent."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD._get_sequence_number_for_group
    dist.destroy_process_group()


@astfx.wrap
def summed_over_ranks(x):
    x = x.clone()
    dist.all_reduce(x)
    return x


def reduces_a_count(x):
    count = torch.tensor([float(len(x))])
    dist.all_reduce(count)
    y = x / count
    return y if x.sum() > 0 and y.shape[0] > 1 else x


def gathers(x):
    found = [torch.empty_like(x)]
    dist.all_gather(found, x)
    dist.barrier()
    return found[0] if x.sum() > 0 and torch.cat(found).shape[0] > 1 else -x


def reduces_untraced(x):
    total = summed_over_ranks(x * 2)
    return total if x.sum() > 0 else -x


@pytest.mark.parametrize("model", [reduces_a_count, gathers, reduces_untraced])
def test_a_test_beside_a_collective_is_specialized_without_sending_it(group, model):
    before = group()
    graph = specialized(model)
    assert group() == before
    assert regions(graph) == []
    assert torch.equal(graph(X), model(X))


def reads_a_view_of_the_result(x):
    y = x.clone()
    row = y[0]
    dist.all_reduce(y)
    return x if (row * 2).sum() > 0 else -x


def reads_a_size_that_comes_from_it(x):
    y = x.clone()
    dist.all_reduce(y)
    return x if y.nonzero().shape[0] > 1 else -x


def reads_gathered_objects(x):
    found = [None]
    dist.all_gather_object(found, len(x))
    return x if found[0] > 1 else -x


def reads_the_untraced_result(x):
    return x if summed_over_ranks(x).sum() > 0 else -x


@pytest.mark.parametrize(
    "model",
    [reads_a_view_of_the_result, reads_a_size_that_comes_from_it, reads_gathered_objects, reads_the_untraced_result],
)
def test_a_test_that_depends_on_a_collective_is_refused(group, model):
    before = group()
    with pytest.raises(astfx.TraceError, match="would send the collective"):
        specialized(model)
    assert group() == before


class Drawing(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def forward(self, x):
        is_iterator = hasattr(self.source, "__next__")
        return x * (next(self.source) if is_iterator else self.source.random())


class Gated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        y = self.inner(x)
        return y if y.sum() > 0 else -y


SOURCES = {
    "RandomState": lambda: np.random.RandomState(0),
    "default_rng": lambda: np.random.default_rng(0),
    "Random": lambda: random.Random(0),
    "count": itertools.count,
    "cycle": lambda: itertools.cycle([1, -2]),
    "list iterator": lambda: iter([1, -2]),
}


@pytest.mark.parametrize("leaves", [(), (Drawing,)], ids=["traced", "leaf"])
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_the_models_own_generators_and_iterators_are_not_advanced(make, leaves):
    model = Gated(Drawing(make()))
    graph = astfx.symbolic_trace(model, example_args=(X,), control_flow="specialize", leaf_modules=leaves)
    assert torch.equal(graph(X), Gated(Drawing(make()))(X))


def test_a_python_generator_has_no_copy_so_its_item_is_not_specialized():
    source = (number for number in [1, 2])
    with pytest.raises(astfx.TraceError, match="would use a real generator"):
        specialized(Gated(Drawing(source)))
    assert list(source) == [1, 2]


class Reporting(nn.Module):
    def __init__(self, file):
        super().__init__()
        self.file, self.queue, self.text, self.seen = file, queue.Queue(), io.StringIO(), []

    def forward(self, x):
        self.file.write("called")
        self.text.write("called")
        self.queue.put(x)
        self.seen.append(1)
        print("called")
        sys.stdout.write("called")
        return x * 2


@pytest.mark.parametrize("leaves", [(), (Reporting,)], ids=["traced", "leaf"])
def test_no_real_queue_stream_or_file_is_touched(tmp_path, capsys, leaves):
    with open(tmp_path / "log", "w") as file:
        inner = Reporting(file)
        graph = astfx.symbolic_trace(Gated(inner), example_args=(X,), control_flow="specialize", leaf_modules=leaves)
        assert (file.tell(), inner.queue.qsize(), inner.text.getvalue(), inner.seen) == (0, 0, "", [])
        assert capsys.readouterr().out == ""
        assert torch.equal(graph(X), X * 2)
        assert (file.tell(), inner.queue.qsize()) == (6, 1)


@pytest.mark.parametrize("way", ["traced", "wrapped"])
def test_an_item_of_a_queue_is_not_taken(way):
    jobs = queue.Queue()
    jobs.put(3)

    def take(x):
        return x * jobs.get_nowait()

    with pytest.raises(astfx.TraceError, match="would use a real Queue"):
        specialized(Gated(astfx.wrap(take) if way == "wrapped" else take))
    assert jobs.qsize() == 1


def test_a_tensor_is_not_saved(tmp_path):
    path = str(tmp_path / "x.pt")

    def model(x):
        torch.save(x, path)
        return x if x.sum() > 0 else -x

    graph = specialized(model)
    assert not list(tmp_path.iterdir())
    graph(X)
    assert torch.equal(torch.load(path), X)


DRAWS = {"python": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(()).item()}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_another_threads_draws_are_not_rewound(draw):
    drawn = []

    @astfx.wrap
    def meanwhile(x):
        loader = threading.Thread(target=lambda: drawn.append(draw()))
        loader.start()
        loader.join()
        return x

    specialized(Gated(meanwhile))
    assert drawn
    assert draw() not in drawn


@astfx.wrap
def draws_untraced(x):
    return x * random.random() * np.random.rand() * torch.rand(())


def test_the_examples_draws_are_a_real_calls_and_are_undone_beside_another_thread():
    done = threading.Event()
    idle = threading.Thread(target=done.wait)
    idle.start()

    def model(x):
        y = nn.functional.dropout(x) + torch.rand(4) + torch.randn_like(x) + random.random() + np.random.rand()
        y = draws_untraced(y) + torch.randint(9, ()) + random.random()
        for _ in range(int(y.abs().sum() * 1000) % 50):
            x = x + 1
        return x

    try:
        process.seed(7)
        graph = specialized(model)
        found = graph(X)
    finally:
        done.set()
        idle.join()
    process.seed(7)
    assert torch.equal(found, model(X))


def test_a_function_that_is_wrongly_marked_pure_advances_no_generator(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # an earlier test may have left a library's idle thread
    noisy = astfx.passes.mark_pure(astfx.wrap(lambda x: x + torch.rand(())))
    before = torch.get_rng_state()
    specialized(Gated(noisy))
    assert torch.equal(torch.get_rng_state(), before)


def changes_one_and_reads_the_other(x, y):
    x.neg_()
    return y + 1 if y.sum() > 0 else y - 1


BASE = ramp(4, 8)
LAYOUTS = {
    "strides": (lambda x: x + 1 if x.is_contiguous() else x - 1, lambda: (BASE[:, :4],)),
    "offset": (lambda x: x + 1 if x.storage_offset() else x - 1, lambda: (BASE[1:],)),
    "expanded": (lambda x: x + 1 if x.stride(0) else x - 1, lambda: (BASE[0].expand(3, 8),)),
    "leaf": (lambda x: x + 1 if x.is_leaf else x - 1, lambda: (BASE.clone().requires_grad_(),)),
    "no leaf": (
        lambda x: x + 1 if x.is_leaf or x.is_contiguous() else x - 1,
        lambda: (BASE.clone().requires_grad_()[:, :4],),
    ),
    "views": (changes_one_and_reads_the_other, lambda: (base := BASE.clone(), base[1])),
}


@pytest.mark.parametrize(("model", "example"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_specialized_graph_takes_its_own_example(model, example):
    assert torch.equal(specialized(model, *example())(*example()), model(*example()))


def gate():
    torch.manual_seed(0)
    return Gated(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))


def test_specializing_under_a_checkpoint():
    ours, theirs = gate(), gate()
    checkpoint(astfx.trace(ours, control_flow="specialize"), X, use_reentrant=False).sum().backward()
    theirs(X).sum().backward()
    assert torch.equal(ours.inner[0].weight.grad, theirs.inner[0].weight.grad)


def test_the_callers_hooks_and_modes_do_not_see_the_example():
    packed, products, model = [], [], gate()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.addmm.default and not args[0].is_meta:
                products.append(func)
            return func(*args, **kwargs or {})

    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
        with Products():
            graph = specialized(model)
            assert (packed, products) == ([], [])
            graph(X)
    assert packed
    assert products


def by_size(x):
    return (x.sin() if x.shape[0] > 2 else x.cos()).sum()


def by_value(x):
    return (x.sin() if x.sum() > 0 else x.cos()).sum()


@pytest.mark.parametrize(
    ("transform", "model"),
    [
        (torch.func.grad, by_value),
        (torch.func.jacfwd, by_value),
        (torch.func.vmap, by_size),
        (lambda function: torch.func.vmap(torch.func.grad(function), in_dims=1), by_size),
    ],
)
def test_specializing_under_a_transform(transform, model):
    assert torch.equal(transform(astfx.trace(model, control_flow="specialize"))(X), transform(model)(X))


def sets_the_dtype(x):
    torch.set_default_dtype(torch.float64)
    y = x + 1 if torch.get_default_dtype() is torch.float64 and torch.zeros(1).element_size() == 8 else x - 1
    torch.set_default_dtype(torch.float32)
    return y


def sets_autocast(x):
    torch.set_autocast_enabled("cpu", True)
    y = x + 1 if torch.is_autocast_enabled("cpu") and x.sum() > 0 else x - 1
    torch.set_autocast_enabled("cpu", False)
    return y


def sets_a_backend(x):
    torch.backends.mkldnn.enabled = False
    torch.use_deterministic_algorithms(True)
    y = x + 1 if x.sum() > 0 else x - 1
    torch.use_deterministic_algorithms(False)
    torch.backends.mkldnn.enabled = True
    return y


@pytest.mark.parametrize("model", [sets_the_dtype, sets_autocast, sets_a_backend])
def test_a_setter_before_a_specialized_test_does_not_leak(model):
    agree(model, X, control_flow="specialize", notes=["specialized"])
    assert torch.backends.mkldnn.enabled


def test_a_getter_of_a_setting_that_the_example_leaves_alone_is_refused():
    def model(x):
        torch.use_deterministic_algorithms(True)
        return x if torch.are_deterministic_algorithms_enabled() else -x

    before = isolation.settings()
    with pytest.raises(astfx.TraceError, match="reads a setting"):
        specialized(model)
    assert isolation.settings() == before


def test_traces_on_two_threads_leave_the_warning_filters_and_the_streams():
    first_in, second_in, first_done = (threading.Event() for _ in range(3))
    waits = []

    def trace(arrived, go_on):
        specialized(Gated(astfx.wrap(lambda x: (arrived.set(), waits.append(go_on.wait(20)), x)[2])))

    before = list(warnings.filters), sys.stdout, sys.stderr
    second = threading.Thread(target=lambda: (first_in.wait(20), trace(second_in, first_done)))
    second.start()
    trace(first_in, second_in)
    first_done.set()
    second.join()
    assert all(waits)
    assert (warnings.filters, sys.stdout, sys.stderr) == before


def test_two_traces_of_one_model_take_turns():
    started, graphs = threading.Event(), []

    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = 2

        def forward(self, x):
            self.scale += 1
            y = pause(x) * self.scale
            y = y if y.sum() > 0 else -y
            self.scale -= 1
            return y

    @astfx.wrap
    def pause(x):
        if not started.is_set():
            started.set()
            second.start()
            second.join(0.5)  # long enough for it to read the attribute, if it were let
        return x

    model = Scaled()
    second = threading.Thread(target=lambda: graphs.append(specialized(model)))
    graphs.append(specialized(model))
    second.join()
    assert [graph(X).tolist() for graph in graphs] == [(X * 3).tolist()] * 2
    assert model.scale == 2
