"""Attributes of a module that one call writes and the next reads."""

import collections
import copy
import functools
import heapq
import random
import threading
import time
import types
import weakref

import pytest
import torch
from torch import nn

import astfx
from tests.capture.comparing import (
    BATCHES,
    NEGATIVE,
    POSITIVE,
    Cases,
    agree,
    assert_same_calls,
    build,
    operations,
)
from tests.capture.samples import Base, Stateful

case = Cases()


@case
class NestedState(Stateful):
    initial = {"stats": {"inner": {"n": 0}, "seen": []}, "config": types.SimpleNamespace(step=0)}

    def forward(self, x):
        self.stats["inner"]["n"] += 1
        self.stats["seen"] += [len(x)]
        self.config.step += 2
        return x * self.stats["inner"]["n"] + sum(self.stats["seen"]) + self.config.step


@case
class FirstCallFlagInANestedDict(Stateful):
    initial = {"stats": {"flags": {}}}

    def forward(self, x):
        if "warm" not in self.stats["flags"]:
            self.stats["flags"]["warm"] = True
            return x * 0
        return x


@case
class FirstCallFlagInANestedSet(Stateful):
    initial = {"config": types.SimpleNamespace(done=set())}

    def forward(self, x):
        if "first" not in self.config.done:
            self.config.done.add("first")
            return x * 0
        return x


@case
class Queue(Stateful):
    initial = {"recent": collections.deque(maxlen=2), "heap": [], "order": [1, 2, 3]}

    def forward(self, x):
        self.recent.append(x.mean())
        heapq.heappush(self.heap, -len(x))
        self.order.reverse()
        return x * sum(self.recent) + self.heap[0] * self.order[0]


@case.on(notes=["opaque"])
class Toggle(Stateful):
    initial = {"flip": False, "a": torch.sin, "b": torch.cos}

    def forward(self, x):
        self.flip = not self.flip
        self.a, self.b = self.b, self.a
        return self.a(x) if self.flip else -self.b(x)


@case
class DeletedAttribute(Stateful):
    def forward(self, x):
        if hasattr(self, "carry"):
            x = x + self.carry
            del self.carry
        else:
            self.carry = x.sum()
        return x


@case
class WrittenThroughTheDict(Stateful):
    initial = {"n": 0}

    def forward(self, x):
        self.__dict__["n"] += 1
        return x * vars(self).get("n") + self.n


@case
class UpdatedThroughTheDict(Stateful):
    initial = {"n": 0}

    def forward(self, x):
        self.n += 1
        return x * sum(value for name, value in vars(self).items() if name == "n")


@case
class CachedProperty(Stateful):
    @functools.cached_property
    def scale(self):
        return random.random()

    def forward(self, x):
        return x * self.scale


@case
class ReturnsItsOwnState(Base):
    def forward(self, x):
        self.log.append(x.sum())
        self.plain += 1
        return self.log, self.plain, self.table, self.linear.weight


@case
class ListIsReplacedAndChanged(Base):
    def forward(self, x):
        old = self.log
        if len(self.log) >= 2:
            self.log = []
        self.log.append(len(x))
        return list(old), list(self.log)


@case
class ListIsClearedFirst(Base):
    def forward(self, x):
        self.log.clear()
        self.log.append(x * 2)
        return self.log[0] + len(self.log)


@case
class WritesWhatWasThere(Base):
    def forward(self, x):
        before = self.n
        if x.sum() > 0:
            self.n = 1
        else:
            self.n = 0
        return x * before


@case
class SharedChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = self.b = WritesWhatWasThere()

    def forward(self, x):
        return self.a(x) + self.b(-x) + self.a.n


class Child(nn.Module):
    def __init__(self, parent):
        super().__init__()
        vars(self)["_parent"] = weakref.proxy(parent)

    def forward(self, x):
        self._parent.n += 1
        return self._parent.linear(x) * self._parent.n


@case
class ChildWritesToItsParent(Base):
    def __init__(self):
        super().__init__()
        self.child = Child(self)

    def forward(self, x):
        return self.child(x) + self.n


@case
class LayersInAPlainList(nn.Module):
    def __init__(self):
        super().__init__()
        self._layers = [nn.Linear(4, 4).requires_grad_(False), WritesWhatWasThere(), nn.Dropout()]

    def forward(self, x):
        for layer in self._layers:
            x = layer(x)
        return x


@case
class PropertyWithASetter(Base):
    @property
    def count(self):
        return self.n

    @count.setter
    def count(self, value):
        self.n = min(value, 2)

    def forward(self, x):
        self.count += 1
        return x * self.count


@case
class ThreadLocalState(Base):
    def __init__(self):
        super().__init__()
        self._local = threading.local()
        self._lock = threading.Lock()

    def forward(self, x):
        with self._lock:
            self._local.n = getattr(self._local, "n", 0) + 1
        return x * self._local.n


@case
class LeastRecentlyUsed(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = collections.OrderedDict(a=1, b=2, c=3)

    def forward(self, x):
        key = next(iter(self.cache))
        self.cache.move_to_end(key)
        return x * self.cache[key]


@case.on((POSITIVE, {"scale": 2}), (NEGATIVE, {"scale": 3}))
def argument_is_kept_for_later(x, options, _kept=types.SimpleNamespace()):
    _kept.options = options
    options["scale"] += 1
    result = x * _kept.options["scale"]
    del _kept.options
    return result


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def update(self, value, n=1):
        self.total += value * n
        self.count += n

    @property
    def mean(self):
        return self.total / max(self.count, 1)


@case
class KeepsStatistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.meter, self.meters, self.step = Meter(), collections.defaultdict(Meter), 0

    def forward(self, x):
        start = time.time()
        self.meter.update(x.mean().item(), len(x))
        self.meters["max"].update(x.max().item())
        self.step += 1
        if self.step % 2 == 0:
            print(f"step {self.step}: {self.meter.mean:.3f}")
        return x * min(1.0, self.step / 3) - self.meters["max"].mean, time.time() >= start


@case
class AuxiliaryLosses(nn.Module):
    class Layer(nn.Linear):
        def forward(self, x):
            self.loss = x.pow(2).mean()
            return super().forward(x)

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(self.Layer(4, 4), nn.Tanh(), self.Layer(4, 4))

    def forward(self, x):
        return self.body(x), sum(each.loss for each in self.modules() if hasattr(each, "loss"))


@case
class ClearsItsChildren(AuxiliaryLosses):
    def forward(self, x):
        self.apply(lambda module: setattr(module, "loss", 0))
        return self.body(x), self.body[0].loss + self.body[1].loss


@case
class CachedByShape(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask, self.tables = None, {}

    def forward(self, x):
        if self.mask is None or self.mask.shape != x.shape:
            self.mask = torch.rand_like(x)
        if len(x) not in self.tables:
            self.tables[len(x)] = torch.rand(len(x), 1)
        if not hasattr(self, "first"):
            self.first = x[0].clone()
        return x * self.mask + self.tables[len(x)] + self.first


@case
class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.refresh(2)

    def refresh(self, length):
        self.length = length
        self.register_buffer("angles", torch.outer(torch.arange(length) / length, torch.ones(4)), persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.refresh(len(x))
        return x * self.angles[: len(x)].cos()


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda graph: graph])
@pytest.mark.parametrize("model", [ReturnsItsOwnState, ListIsReplacedAndChanged, SharedChild, LeastRecentlyUsed])
def test_state_carries_on_in_a_copy_of_the_graph(model, duplicate):
    graph, eager = astfx.symbolic_trace(build(model)), build(model)
    assert_same_calls(graph, eager, BATCHES[:2])
    assert_same_calls(duplicate(graph), eager, BATCHES)


def test_method_that_is_patched_and_put_back_is_no_state():
    class Patches(nn.Module):
        def step(self, x):
            return x + 1

        def forward(self, x):
            original, self.step = self.step, torch.sin
            x = self.step(x)
            self.step = original
            return self.step(x)

    model = Patches()
    graph = astfx.symbolic_trace(model)
    assert operations(graph) == ["sin", "add"] and "step" not in vars(model)
    assert torch.equal(graph(POSITIVE), POSITIVE.sin() + 1)
