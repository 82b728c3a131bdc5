"""`verify` leaves the model, the graph, the example and the process as it found them."""

import copy
import itertools
import random
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import astfx
from astfx import isolation
from astfx.verification.values import difference
from tests.capture.comparing import state_of

X = torch.linspace(0.5, 2, 8).view(2, 4)
CALLS, SEEN, TOTAL = 0, [], torch.zeros(())


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
        self.generator, self.history = torch.Generator().manual_seed(1), []

    def forward(self, x):
        global CALLS
        CALLS += 1
        SEEN.append(x.size(0))
        TOTAL.add_(1)
        x += 1
        self.history.append(x.size(0))
        print("called")
        noise = torch.rand(4, generator=self.generator) + random.random() + np.random.rand()
        return self.drop(self.norm(self.linear(x))) * CALLS + noise + TOTAL


def everything(*models):
    return (
        [state_of(model) for model in models],
        [parameter.grad for model in models for parameter in model.parameters()],
        (CALLS, list(SEEN), TOTAL.item()),
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        (isolation.settings(), list(warnings.filters), sys.gettrace(), sys.stdout, sys.stderr),
    )


@pytest.mark.parametrize("is_wrong", [False, True])
def test_nothing_is_changed(is_wrong, capsys):
    model, example = Busy(), X.clone()
    graph = astfx.symbolic_trace(Busy() if is_wrong else model, example_args=(example,))
    before = everything(model, graph)
    report = astfx.verify(graph, model, (example,))
    assert report.status == ("differs" if is_wrong else "agrees"), report
    assert everything(model, graph) == before and torch.equal(example, X) and capsys.readouterr() == ("", "")


def test_an_interrupt_changes_nothing():
    class Interrupted(Busy):
        def forward(self, x):
            super().forward(x)
            torch.set_grad_enabled(False)
            raise KeyboardInterrupt

    model = Interrupted()
    before = everything(model)
    with pytest.raises(KeyboardInterrupt):
        astfx.verify(model, model, (X,))
    assert everything(model) == before


def test_a_setting_that_is_left_changed_is_a_difference_and_is_put_back():
    def careless(x):
        torch.set_default_dtype(torch.float64)
        return x

    assert astfx.verify(lambda x: x, careless, (X,)).difference.what == "the default dtype"
    assert torch.get_default_dtype() is torch.float32


class Locked(Busy):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Uncopyable(Busy):
    def __deepcopy__(self, memo):
        raise RuntimeError("no copies")


class Singleton(Busy):
    def __deepcopy__(self, memo):
        return self


class Closing(Busy):
    """A copy's lambda would still call the original's layer."""

    def __init__(self):
        super().__init__()
        self.project = lambda x: self.norm(self.linear(x))

    def forward(self, x):
        return self.project(super().forward(x))


@pytest.mark.parametrize("cls", [Locked, Uncopyable, Singleton, Closing])
def test_a_model_that_cannot_be_copied_whole(cls):
    model = cls()
    graph, wrong = (astfx.symbolic_trace(each, example_args=(X,)) for each in (model, cls()))
    before = everything(model, graph)
    report = astfx.verify(graph, model, (X,))
    assert report.ok, report
    assert astfx.verify(wrong, model, (X,)).difference
    assert everything(model, graph) == before


def test_state_that_copies_share_with_the_model():
    class Sharing(nn.Module):
        def __init__(self):
            super().__init__()
            self.count, self.me, self.local = 0, [weakref.proxy(self)], threading.local()
            self.local.count = 0

        def forward(self, x):
            self.me[0].count += 1
            self.local.count += 1
            return x * self.count * self.local.count

    model = Sharing()
    assert astfx.verify(astfx.symbolic_trace(model), model, (X,)).ok and (model.count, model.local.count) == (0, 0)


def test_an_object_that_the_graph_holds_under_another_name():
    class Drawing(nn.Module):
        def __init__(self):
            super().__init__()
            self.source = random.Random(0)

        def forward(self, x):
            return x * self.source.random()

    model = Drawing()
    assert astfx.verify(astfx.symbolic_trace(model), model, (X,)).ok
    assert model.source.random() == random.Random(0).random()


def test_a_function_leaves_what_it_closes_over():
    norm, array, generator = nn.BatchNorm1d(4), np.zeros(2), np.random.default_rng(0)
    before = copy.deepcopy((norm.state_dict(), array, generator))

    def function(x):
        array[0] += generator.random()
        return norm(x) * array[0]

    assert astfx.verify(function, function, (X,)).ok
    assert not difference((norm.state_dict(), array, generator), before)


def test_a_global_in_another_of_the_users_files(tmp_path, monkeypatch):
    (tmp_path / "counting_helper.py").write_text("COUNT = 0\ndef count():\n    global COUNT\n    COUNT += 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    helper = __import__("counting_helper")
    found = astfx.verify(lambda x: None, lambda x: helper.count(), (X,)).difference
    assert found.what == "the global COUNT" and sys.modules.pop("counting_helper").COUNT == 0


def test_an_iterator_that_cannot_be_copied_is_not_advanced():
    class Fed(nn.Module):
        def __init__(self, numbers):
            super().__init__()
            self.numbers = numbers

        def forward(self, x):
            return x * next(self.numbers)

    copyable, single = Fed(iter(range(1000))), Fed(each for each in itertools.count())
    assert astfx.verify(copyable, copyable, (X,)).ok and next(copyable.numbers) == 0
    report = astfx.verify(single, single, (X,))
    assert report.status == "unchecked" and "generator that cannot be copied" in str(report)
    assert next(single.numbers) == 0


def test_another_thread_keeps_its_output_and_raises_no_false_alarm(capsys):
    turns = itertools.count(1)

    def disturb():
        print("from the other thread")
        torch.rand(next(turns))

    class Elsewhere(threading.Thread):
        run = staticmethod(disturb)

    # The thread belongs to no model, so it is hidden from `verify` behind a method of a built-in object.
    start = {"start": lambda: [(thread := Elsewhere()).start(), thread.join()]}.items().mapping

    def model(x):
        start["start"]()
        return x * 2

    assert astfx.verify(model, model, (X,)).ok
    assert "from the other thread" in capsys.readouterr().out


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_no_collective_is_sent():
    from torch import distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def sometimes(x):
        if x.sum() < 0:
            distributed.all_reduce(x)
        return x * 2

    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        report = astfx.verify(sometimes, sometimes, (X,))
        assert report.ok and "collective allreduce" in report.skipped[0].reason
        report = astfx.verify(sometimes, sometimes, (-X,))
        assert report.status == "unchecked" and "collective allreduce" in str(report)
    finally:
        distributed.destroy_process_group()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    class Positions(nn.Module):
        """A longer input makes an index out of range, which must not reach the GPU."""

        def __init__(self):
            super().__init__()
            self.table, self.drop = nn.Embedding(2, 4), nn.Dropout()

        def forward(self, x):
            return self.drop(x + self.table(torch.arange(x.size(0), device=x.device)))

    model, x = Positions().cuda(), X.cuda()
    before = torch.cuda.get_rng_state()
    report = astfx.verify(astfx.symbolic_trace(model), model, (x,))
    assert report.ok and "IndexError" in report.skipped[0].reason and torch.equal(torch.cuda.get_rng_state(), before)
    found = astfx.verify(lambda x: [torch.rand_like(x), x][1], lambda x: x, (x,)).difference
    assert found.what == "the next draw of torch's generator on cuda:0"
