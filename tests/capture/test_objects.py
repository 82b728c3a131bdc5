"""Objects that look plain while tracing, though the graph changes them or what they hold."""

import collections
import copy
import dataclasses
import functools
import itertools
import math
import types

import numpy as np
import pytest
import torch
from torch import nn

import astfx
from tests.capture.comparing import (
    MIXED,
    NEGATIVE,
    POSITIVE,
    Cases,
    agree,
)

case = Cases()


@case
def list_of_moved_arrays(x):
    out = []
    for k in range(2):
        m = np.zeros(4)
        m[: x.shape[0]] = k + 1
        out.append(m)
    return torch.tensor(np.array(out))


@case
class SharedArrayInAList(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = np.zeros(2)

    def forward(self, x):
        self.c[0] += 1
        return x.sum() * np.concatenate([self.c, [1.0]]).sum()


@case
class CopyOfAnObjectWithState(nn.Module):
    def __init__(self):
        super().__init__()
        self.st = types.SimpleNamespace(step=0)

    def forward(self, x):
        self.st.step += 1
        return x * copy.copy(self.st).step


@case
class DeepcopyAroundASharedList(nn.Module):
    def __init__(self):
        super().__init__()
        self.st = {"l": []}

    def forward(self, x):
        self.st["l"].append(x.sum())
        return x * len(copy.deepcopy(self.st)["l"])


class Schedule(nn.Module):
    def __float__(self):
        return 0.5 if self.training else 1.0


class UsesASchedule(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = Schedule()

    def forward(self, x):
        return x * float(self.rate)


def test_the_mode_that_a_conversion_reads_is_guarded():
    graph = agree(UsesASchedule)
    with pytest.raises(astfx.GuardError, match="rate.training"):
        graph.eval()(POSITIVE)


class Warmup:
    def __init__(self):
        self.n = 0

    def __float__(self):
        return self.n / 10


@case
class FloatOfAnObjectWithState(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = Warmup()

    def forward(self, x):
        self.w.n += 1
        return x * float(self.w)


class Step:
    def __init__(self):
        self.n = 0

    def __str__(self):
        return str(self.n)


@case
class StrOfAnObjectWithState(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = Step()

    def forward(self, x):
        self.w.n += 1
        print(f"step {self.w}")
        return x


def test_numpy_seed():

    def f(x):
        np.random.seed(0)
        return x + np.random.rand()

    g = astfx.symbolic_trace(f)
    assert torch.equal(g(POSITIVE), g(POSITIVE))


def test_numpy_sample():

    def f(x):
        return x + np.random.sample()

    g = astfx.symbolic_trace(f)
    assert not torch.equal(g(POSITIVE), g(POSITIVE))


@case
def write_through_reshape(x):
    a = np.zeros(4)
    g = a.reshape(2, 2)
    g[0, 0] = x.sum().item()
    return torch.from_numpy(a)


@case
def write_through_a_row_of_a_loop(x):
    a = np.zeros((2, 2))
    for row in a:
        row[0] = x.sum().item()
    return torch.from_numpy(a)


@case
def from_numpy_of_a_view(x):
    a = np.zeros((2, 4), dtype="float32")
    torch.from_numpy(a[0]).add_(x[0])
    return torch.from_numpy(a)


@case.on((POSITIVE, collections.deque([torch.tensor(1.0), torch.tensor(2.0)], maxlen=2)))
def deque_argument(x, h):
    h.append(x.sum())
    return torch.stack(list(h)).mean()


@case
def copy_of_a_deque(x):
    q = collections.deque([x, x], maxlen=2)
    r = copy.copy(q)
    r.append(x)
    return len(r)


class CachesAList(nn.Module):
    @functools.cached_property
    def seen(self):
        return []

    def forward(self, x):
        self.seen.append(1)
        return x * len(self.seen)


def test_a_cached_list_keeps_its_changes():
    graph = astfx.symbolic_trace(CachesAList())
    assert [graph(1) for _ in range(3)] == [1, 2, 3]


class Counter:
    def __init__(self):
        self.i = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.i += 1
        return self.i


@case
class IteratorClassWithState(nn.Module):
    def __init__(self):
        super().__init__()
        self.it = Counter()

    def forward(self, x):
        return x * next(self.it) + self.it.i


@case.on(notes=["opaque"])
class DeepcopyOfAListOfModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)

    def forward(self, x):
        (c,) = copy.deepcopy([self.a])
        self.a.weight.data.add_(1)
        return c(x).detach()


class DetachesWhenCopied:
    def __init__(self, t):
        self.t = t

    def __deepcopy__(self, memo):
        return DetachesWhenCopied(self.t.detach() * 1)


@case.on(POSITIVE.clone().requires_grad_())
def own_deepcopy(x):
    return copy.deepcopy(DetachesWhenCopied(x * 2)).t


@case
def dict_view_in_text(x):
    d = {"a": x}
    print(d.keys())
    return f"{d.values()}"


@case
def dict_view_in_math(x):
    return math.prod({"a": x.shape[0], "b": 2}.values())


@functools.lru_cache
def projection(n):
    return torch.randn(n)


def test_lru_cache_draws_while_tracing():

    def f(x):
        return x * projection(4)

    a = torch.get_rng_state()
    astfx.symbolic_trace(f)
    assert torch.equal(a, torch.get_rng_state())


@case
def chained_subscript_of_an_array(x):
    a = np.zeros((2, 2))
    a[0][1] = x.sum().item()
    return torch.from_numpy(a)


@case.on(blind=False)
def reversed_tensor(x):
    return x + reversed(x)


@case
def chain_from_iterable(x):
    return torch.cat(list(itertools.chain.from_iterable(zip([x, x], [x * 2, x]))))


@case
def product_of_sizes(x):
    t = 0
    for i, j in itertools.product(range(x.shape[0]), range(x.shape[1])):
        t = t + x[i, j]
    return t


@case
class TracingLeavesAnArrayChangedAfterARowOfItIsUsed(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = np.zeros((2, 4))

    def forward(self, x):
        self.counts[0, 1] += 1
        return x + torch.tensor(self.counts[0]).float()


class TensorWritesThroughARowOfAnArray(nn.Module):
    def __init__(self):
        super().__init__()
        self.sums = np.zeros((2, 4), np.float32)

    def forward(self, x):
        return x + torch.from_numpy(self.sums[0]).add_(x[0])


@case
def reshaped_array_returned_twice(x):
    grid = np.arange(4.0).reshape(2, 2)
    return grid, grid


def test_a_tensor_writes_through_a_row_of_an_array():
    model = TensorWritesThroughARowOfAnArray()
    astfx.symbolic_trace(model)(POSITIVE)
    assert model.sums.tolist() == [POSITIVE[0].tolist(), [0, 0, 0, 0]]


@case
def attributes_on_tensors(x):
    y = x + 1
    before = hasattr(y, "tag")
    if len(x) > 2:
        y.tag = len(x)
    return before, getattr(y, "tag", None)


class Tagged(torch.Tensor):
    def doubled(self):
        return self * 2


@case
def tensor_subclass(x):
    y = x.as_subclass(Tagged) + 1
    return y.doubled(), isinstance(y, Tagged), type(y) is Tagged, isinstance(nn.Parameter(x), nn.Parameter)


class Verbose:
    def __init__(self, x):
        self.x = x

    def __repr__(self):
        return f"Verbose({len(self.x)})"

    def __bool__(self):
        return bool(self.x.sum() > 0)

    def __eq__(self, other):
        return len(self.x) == other

    def __getitem__(self, index):
        return self.x[index]

    def __index__(self):
        return len(self.x)

    def __radd__(self, other):
        return other + self.x


@case.on(notes=["specialized"], guards_fail=[1, 2, 3], blind={"refused": "tests or converts must be known"})
def special_methods(x):
    v = Verbose(x)
    return f"{v}", str(v), "%s" % v, 1 if v else 2, v == 2, 2 in [v], sum([v]), list(range(v)), [0] * v


@case.on(max_nodes=300, refused="the graph has grown past 300 nodes")
def iteration_by_getitem(x):
    return [row * 2 for row in Verbose(x)]


class Options(dict):
    __getattr__ = dict.get
    __setattr__ = dict.__setitem__

    def __missing__(self, key):
        return key * 2


@case
def dict_with_attributes(x):
    options = Options(a=x)
    if x.sum() > 0:
        options.b = 2
    return options.a, options.b, options[3], options[len(x)]


@dataclasses.dataclass(order=True, slots=True)
class Ranked:
    score: object
    name: str = "item"


@case.on(notes=["opaque"])
def generated_methods(x):
    a, b = Ranked(len(x)), Ranked(2, "other")
    if x.sum() > 0:
        a.name = "other"
    return a == b, a < b, repr(a), max(a, b).name


@case.on(notes=["specialized"], guards_fail=[1, 2, 3], blind={"refused": "tests or converts must be known"})
def class_defined_inside(x):
    class Local:
        scale = len(x)
        rows = 1 if x.sum() > 0 else 2

        def run(self):
            return x * self.scale * self.rows

    return Local().run()


@case
def copies_of_an_object(x):
    state = types.SimpleNamespace(items=[1], x=x)
    shallow, deep = copy.copy(state), copy.deepcopy(state)
    if x.sum() > 0:
        state.items.append(2)
    return shallow.items, deep.items, copy.copy(state.items), copy.deepcopy([state.items, state.items])


class _Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.__scale = 2

    def forward(self, x):
        return x * self.__scale if x.sum() > 0 else x


@case
class PrivateNames(_Base):
    def __init__(self):
        super().__init__()
        self.__scale = 5

    def forward(self, x):
        return [super(PrivateNames, self).forward(x) + self.__scale for _ in range(1)], super().forward(x)


@dataclasses.dataclass
class Cache:
    keys: list

    def update(self, key, layer):
        if layer == len(self.keys):
            self.keys.append(key)
        else:
            self.keys[layer] = torch.cat([self.keys[layer], key])
        return self.keys[layer]


@case.on((POSITIVE, Cache([MIXED])), (NEGATIVE, Cache([POSITIVE])))
def key_value_cache(x, cache):
    for layer in range(2):
        x = (x @ cache.update(x, layer).T).softmax(-1) @ cache.keys[layer]
    return x, cache


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
