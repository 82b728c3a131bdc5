"""Python that is easy to get subtly wrong.

PYTEST_DONT_REWRITE, since the messages of the models' own assertions are compared.
"""

import bisect
import collections
import copy
import dataclasses
import functools
import heapq
import io
import itertools
import json
import math
import operator
import random
import re
import statistics
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astfx
from tests.capture.comparing import (
    BATCHES,
    MIXED,
    NEGATIVE,
    POSITIVE,
    SMALL,
    WHOLE,
    Cases,
    agree,
    ramp,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
case = Cases()
WITH_GRADIENTS = [x.clone().requires_grad_() for x in BATCHES]


class Stateful(nn.Module):
    """A module whose attributes are fresh copies of `initial`."""

    initial = {}

    def __init__(self):
        super().__init__()
        for name, value in copy.deepcopy(self.initial).items():
            setattr(self, name, value)


@case
class IteratorOnSelf(nn.Module):
    def __init__(self):
        super().__init__()
        self._scales = itertools.cycle([1, 2, 3])
        self._steps = (k for k in range(100))

    def forward(self, x):
        return x * next(self._scales) + next(self._steps)


@case.on(refused="an iterator that outlives the call is walked")
class LoopOverAnIteratorOnSelf(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = iter(range(100))

    def forward(self, x):
        for step in self.steps:
            return x * step


@case.on(refused="an iterator that outlives the call is walked")
class SliceOfAnIteratorOnSelf(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = itertools.count()

    def forward(self, x):
        return x * sum(itertools.islice(self.steps, 2))


@case
class NumpyState(Stateful):
    initial = {"counts": np.zeros(4), "view": np.ones(4)}

    def forward(self, x):
        self.counts += 1
        self.view[1:][0] *= 2
        return x * float(self.counts[0]) + float(self.view.sum())


@case
class NumpyStateByFunction(Stateful):
    initial = {"counts": np.zeros(4)}

    def forward(self, x):
        np.add(self.counts, 1, out=self.counts)
        return x * float(self.counts[0])


@case
class NumpyStateByRow(Stateful):
    initial = {"table": np.zeros((2, 2))}

    def forward(self, x):
        row = self.table[0]
        row += 1
        return x * float(self.table[0, 0])


@case
class NumpyStateByUfuncMethod(Stateful):
    initial = {"counts": np.zeros(4)}

    def forward(self, x):
        np.add.at(self.counts, [0, 0], 1)
        return x * float(self.counts[0])


@case
class OwnGenerators(nn.Module):
    def __init__(self):
        super().__init__()
        self._python, self._numpy = random.Random(1), np.random.default_rng(2)
        self._torch = torch.Generator().manual_seed(3)

    def forward(self, x):
        return x * self._python.random() + self._numpy.normal() + torch.rand(4, generator=self._torch)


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


@case.on(refused="uses as a key must be known")
class SwappedBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("a", torch.zeros(4))
        self.register_buffer("b", torch.ones(4))

    def forward(self, x):
        old = self.a
        self.a, self.b = self.b, self.a
        self.a += 1
        return x * old + self.a, [each.sum() for each in self.buffers()]


@case.on(notes=["opaque"])
class SwappedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Tanh(), nn.ReLU()

    def forward(self, x):
        self.a, self.b = self.b, self.a
        return self.a(x)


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
class SettingOfALeaf(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.pool = nn.Dropout(0.5), nn.AvgPool1d(1)

    def forward(self, x):
        old, self.drop.p = self.drop.p, 0.1
        y = self.drop(x)
        self.drop.p = old
        self.pool.kernel_size = (min(len(x), 4),)
        return self.pool(self.drop(y))


@case
class EvalForAWhile(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(4))

    def forward(self, x):
        self.body.eval()
        y = self.body(x)
        self.body.train()
        return y + self.body(x)


@case
class FrozenForAWhile(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        for p in self.parameters():
            p.requires_grad = False
        y = self.linear(x)
        self.linear.requires_grad_(True)
        return y, self.linear(x)


@case
class MovingAverageOfWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            for name, value in self.teacher.state_dict().items():
                value.lerp_(self.student.state_dict()[name], 0.5)
        return self.teacher(x)


@case
class LoadsWeights(MovingAverageOfWeights):
    def forward(self, x):
        y = self.teacher(x)
        self.teacher.load_state_dict(self.student.state_dict())
        return y.detach() + self.teacher(x)


@case
class ResetsWeights(MovingAverageOfWeights):
    def forward(self, x):
        self.teacher.reset_parameters()
        self.student.apply(lambda module: nn.init.normal_(module.weight))
        return self.teacher(self.student(x))


@case
class BorrowsAWeight(MovingAverageOfWeights):
    def forward(self, x):
        own, self.teacher.weight = self.teacher.weight, self.student.weight
        y = self.teacher(x)
        self.teacher.weight = own
        return y + self.teacher(x)


@case
def local_class_that_closes_over_variables(x):
    y, seen = x * 2, []

    class Adder:
        def add(self, value):
            seen.append(value)
            return value + y

    def assign(value):
        nonlocal y
        y = value.sin()

    assign(Adder().add(x))
    return Adder().add(x), seen


@case.on(notes=["opaque"])
class FunctionalCallOfABlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        halved = {name: p / 2 for name, p in self.block.named_parameters()}
        return torch.func.functional_call(self.block, halved, (x,)) + self.block(x)


@case
class FunctionalCall(MovingAverageOfWeights):
    def forward(self, x):
        doubled = {name: p * 2 for name, p in self.student.named_parameters()}
        return torch.func.functional_call(self.teacher, doubled, (x,)) + self.teacher(x)


@case
class TemporaryHook(MovingAverageOfWeights):
    def forward(self, x):
        seen = []
        handle = self.student.register_forward_hook(lambda module, args, output: seen.append(output * 2))
        y = self.teacher(self.student(x))
        handle.remove()
        return self.student(y), seen


@case.on(notes=["opaque"])
class CopiesALayer(MovingAverageOfWeights):
    def forward(self, x):
        twin = copy.deepcopy(self.student)
        twin.weight.data.mul_(2)
        return (twin(x) + self.student(x)).detach()


@case.on(notes=["opaque"], blind=WHOLE)
class InnerOptimization(nn.Module):
    def forward(self, x):
        z = torch.zeros(4, requires_grad=True)
        optimizer = torch.optim.SGD([z], lr=0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            (z - x).pow(2).sum().backward()
            optimizer.step()
        return z.detach()


@case
class TestsABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ready", torch.tensor(False))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))
        self.register_buffer("queue", torch.zeros(0, 4))

    def forward(self, x):
        if not self.ready:
            self.ready.fill_(True)
            x = x * 0
        start = int(self.pointer)
        self.pointer[0] = start + len(x)
        self.queue = torch.cat([self.queue, x])
        return x + start + (1 if self.queue.shape[0] > 4 else 0)


@case
class ResizesABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scratch", torch.zeros(2))

    def forward(self, x):
        before = 1 if self.scratch.shape[0] == 2 else 5
        self.scratch.resize_(len(x)).fill_(1)
        return x * before * (1 if self.scratch.shape[0] == 2 else 7)


@case.on(refused="the cached property 'scale' holds a tensor")
class CachedProperty(Stateful):
    @functools.cached_property
    def scale(self):
        return random.random()

    def forward(self, x):
        return x * self.scale


@case
def mutable_default(x, seen=[]):
    seen.append(1)
    result = x * len(seen)
    seen.pop()
    return result


@case.on(refused="the graph keeps a closure over 'row', which is assigned again later")
def late_binding(x):
    functions = []
    for row in x:
        functions.append(lambda: row * 2)
    return [f() for f in functions]


@case
def closure_sees_later_assignments(x):
    scale = 1
    f = lambda: x * scale
    if x.sum() > 0:
        scale = 2
    x = x + 1
    return f()


@case
def shared_rows(x):
    grid = [[]] * len(x)
    grid[0].append(x)
    return grid


@case
def alias_survives_a_branch(x):
    a, b = [1], [2]
    chosen = a if x.sum() > 0 else b
    chosen.append(x)
    chosen += [3]
    return a, b, chosen is a


@case
def snapshot_of_a_growing_list(x):
    items, snapshots = [], []
    for row in x:
        items.append(row)
        snapshots.append(items[:])
    frozen = [*items]
    items.clear()
    return snapshots, frozen


@case
def alias_inside_a_run_time_list(x):
    record, records = {"n": 0}, []
    for _ in x:
        record["n"] += 1
        records.append(record)
    record["n"] *= 10
    return records


@case
def dict_views_are_live(x):
    table = {"a": x}
    keys, values = table.keys(), table.values()
    if x.sum() > 0:
        table["b"] = -x
    return list(keys), len(values)


@case
def dict_views_are_live_in_a_loop(x):
    table = {}
    keys = table.keys()
    for i in range(len(x)):
        table[i] = i
    return list(keys)


@case
def order_of_keys_depends_on_the_path(x):
    table = {}
    if x.sum() > 0:
        table["a"], table["b"] = 1, 2
    else:
        table["b"], table["a"] = 2, 1
    return list(table), table


@case
def equal_but_different(x):
    if x.sum() > 0:
        a, b, c, d = 1, 0.0, True, (1, 2)
    else:
        a, b, c, d = 1.0, -0.0, 1, torch.Size([1, 2])
    return a, b, c, d, torch.tensor(a)


@case
def sizes_as_keys(x):
    table = {2: "two", len(x): "rows", x.size(1): "columns"}
    return table, len({len(x), 2, 3}), {tuple(x.shape): 1}.get((3, 4)), list(dict.fromkeys([len(x), 2]))


@case
def tensors_as_keys(x):
    y = x.contiguous()
    return len({x, y}), {x: 1}.get(y), y in {x}


@case
def identities(x):
    y, z = x, x.contiguous()
    return id(x) == id(y), id(x) == id(z), id(x) == id(x + 1), x.data_ptr() == x[0].data_ptr()


@case
def comparisons_of_containers(x):
    n = len(x)
    return [n, 4] == list(x.shape), (n,) == [n], (n, 1) < (2, 2), {n} == {2}, {n, 2} == {2}, [n].count(2), {n} <= {2, 3}


@case
def sets_of_sizes(x):
    n = len(x)
    return {1, 2} - {n}, {1, 2} & set(x.shape), {2}.isdisjoint(x.shape), len(set(x.shape)), {n: 1} | {2: 5}


@case
def searching_lists(x):
    items = [1, 2, 3, 5]
    items.remove(len(x))
    items.insert(len(x), 9)
    return items, bisect.bisect([1, 3], len(x)), [5, 3, 2, 1].index(len(x))


@case.on(blind={"notes": ["opaque"]})
def sorting_by_values(x):
    named = [("first", x[0].sum()), ("last", x[-1].max()), ("zero", x.new_zeros(()))]
    named.sort(key=operator.itemgetter(1), reverse=True)
    return [name for name, _ in named], heapq.nsmallest(2, x[0].tolist()), statistics.mean(x.shape)


@case
def iterator_tools(x):
    sizes = list(itertools.accumulate([len(x), 2, x.size(1)]))
    pairs = list(itertools.product([len(x), 1], repeat=2))
    return sizes, pairs, list(itertools.zip_longest([x], [1, 2])), list(itertools.chain.from_iterable([[x], [1]]))


@case.on(notes=["specialized"], guards_fail=[1, 2, 3], blind={"refused": "iterates over a value of unknown length"})
def iterator_tools_on_tensors(x):
    return list(itertools.pairwise(x)), list(itertools.combinations(range(len(x)), 2)), list(itertools.islice(x, 2))


@case.on(notes=["specialized"], guards_fail=[1, 2, 3], blind={"refused": "tests or converts must be known"})
def iterator_tools_that_test(x):
    values = [len(x), 2, 2, 3]
    return [key for key, _ in itertools.groupby(values)], list(itertools.takewhile(lambda v: v < 3, values))


@case
def one_iterator_twice(x):
    rows = iter(x)
    first = next(rows)
    return first, list(zip(rows, rows)), list(rows)


@case
def generator_is_lazy(x):
    y = x.clone()
    sums = (row.sum() for row in y)
    y += 1
    scale = 1
    scaled = (row * scale for row in x)
    scale = 5
    return list(sums), list(scaled), list(sums)


@case.on(
    notes=["specialized"],
    guards_fail=[1, 2, 3],
    blind={"refused": "takes its items from a generator of unknown length"},
)
def generator_sees_the_loop_body(x):
    total = torch.zeros(())
    for value in (row.sum() + total for row in x):
        total += value
    return total


@case.on(
    notes=["specialized"],
    guards_fail=[1, 2, 3],
    blind={"refused": "takes its items from a generator of unknown length"},
)
def map_sees_the_loop_body(x):
    for row in filter(lambda row: row.sum() > 0, x):
        x -= 3
    return x


@case
def coroutine(x):
    def averager():
        total = 0
        while True:
            total = total + (yield total)

    running = averager()
    next(running)
    running.send(x)
    return running.send(x * 2)


@case
def list_changed_while_walked(x):
    items = [1, 2, 3, 4]
    for item in items:
        if item == len(x):
            items.remove(item)
    return items


@case
def range_as_a_value(x):
    steps = range(0, 12, len(x))
    return list(steps[1:]), len(steps), 6 in steps, steps[-1], [k for k in reversed(steps)]


@case
def arithmetic_corners(x):
    n = len(x)
    return -n // 2, -n % 3, n**-1, n / 1, True + (n > 2), ~n, (n > 2) | 0, (n > 2) & True, round(n / 2), pow(n, 2, 3)


@case
def unused_division(x):
    1 / (len(x) - 3)
    return x


@case
def truth_changes_in_place(x):
    flag = x.sum() > 0
    first = 1 if flag else 2
    flag.logical_not_()
    return first, 1 if flag else 2


@case
def truth_of_a_list_changes(x):
    items = [row for row in x if row.sum() > 0]
    first = 1 if items else 2
    items.clear()
    return first, 1 if items else 2, len(items)


@case
def rank_changes_in_a_loop(x):
    ranks = []
    for _ in range(len(x)):
        ranks.append(x.dim())
        x = x[None]
    return ranks, x.dim()


@case
def rank_changes_through_data(x):
    y = x.clone()
    y.data = x.flatten()
    z = torch.empty(0)
    torch.add(x, 1, out=z)
    return y.dim(), z.dim(), len(y.shape)


@case.on(guards_fail=[1], blind=WHOLE)
def rank_depends_on_values(x):
    rows = x[:, 0].gt(0).nonzero().squeeze()
    return rows.dim(), torch.tensor(x[x[:, 0] > 0].tolist()).dim(), torch.zeros([2] * len(x)).dim()


@case
def rank_depends_on_an_index(x):
    return x.view([-1] + [1] * len(x)).dim(), x[(0,) * (len(x) % 2)].ndim, x[0 if len(x) > 2 else slice(None)].dim()


@case
def dtype_depends_on_the_path(x):
    y = x.long() * (2 if x.sum() > 0 else 2.5)
    z = x.double() if len(x) > 2 else x
    return 1 if y.is_floating_point() else 2, 1 if z.dtype == torch.float32 else 2


@case
def type_depends_on_a_value(x):
    n = len(x)
    return isinstance(2 ** (n - 3), int), isinstance(max(n, 2.5), int), isinstance(min(x.sum(), 3), torch.Tensor)


@case.on(guards_fail=[1], blind=WHOLE)
def type_of_items(x):
    total = sum(row.sum() for row in x if row.sum() > 0)
    return torch.is_tensor(total), isinstance(x.long().sum().item(), int), isinstance(x.tolist()[0], list)


@case
def number_of_pieces(x):
    return len(x.chunk(3)), len(x.tensor_split(len(x))), len(torch.where(x > 0)), [len(p) for p in x.chunk(2)]


@case
def list_of_mixed_items(x):
    items = [x]
    for i in range(len(x)):
        items.append(None if i == 2 else x[i])
    items.reverse()
    return [item is None for item in items], items[0] is None or items[0].dim()


@case
def attributes_on_tensors(x):
    y = x + 1
    before = hasattr(y, "tag")
    if len(x) > 2:
        y.tag = len(x)
    return before, getattr(y, "tag", None)


@case.on(*WITH_GRADIENTS, POSITIVE)
def questions_about_gradients(x):
    y = x * 2
    return 1 if y.requires_grad else 2, y.grad_fn is None, x.grad is None, y.is_leaf


@case.on(POSITIVE, ramp(4, 3).T, ramp(1, 4))
def questions_about_strides(x):
    return 1 if x.is_contiguous() else 2, x.stride(), x.T.is_contiguous()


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


@functools.singledispatch
def _describe(value):
    return "other"


_describe.register(int, lambda value: "int")
_describe.register(torch.Tensor, lambda value: "tensor")


@case.on(blind={"refused": "a table is searched for the type of a value, which is not known"})
def single_dispatch(x):
    return _describe(x), _describe(len(x)), _describe(x.shape)


@case.on(notes=["specialized"], guards_fail=[1, 2, 3], blind={"refused": "tests or converts must be known"})
def class_defined_inside(x):
    class Local:
        scale = len(x)
        rows = 1 if x.sum() > 0 else 2

        def run(self):
            return x * self.scale * self.rows

    return Local().run()


@case
def eval_and_locals(x):
    n = len(x)
    if x.sum() > 0:
        n = n * 2
    return eval("x * n"), "{n}".format(**locals())


@case.on(refused="the text given to eval() uses `isinstance`")
def eval_of_a_question(x):
    return eval("isinstance(x, torch.Tensor)"), eval("torch.rand(2)"), eval("random.random()")


@case
def text_tools(x):
    buffer = io.StringIO()
    buffer.write("a")
    if x.sum() > 0:
        buffer.write("b")
    return buffer.getvalue()


@case
def serializing_sizes(x):
    return json.dumps({"shape": list(x.shape)}), re.sub(r"\d", "#", str(x.shape)), str([len(x)]), bin(len(x))


@case
def writes_to_stdout(x):
    sys.stdout.write("called\n")
    return x


@case
def bytes_and_arrays(x):
    data = bytearray(2)
    if x.sum() > 0:
        data[0] = 1
    return bytes(data)


@case
def numpy_array_in_a_branch(x):
    table = np.zeros(3)
    view = table[1:]
    if x.sum() > 0:
        view += 1
    table[0] = len(x)
    view[0] += 5
    return table.copy(), view.copy()


@case
def numpy_constant_is_fresh(x):
    y = torch.as_tensor(np.zeros(4, dtype=np.float32))
    y += x[0]
    mask = np.ones(4)
    np.random.shuffle(mask)
    return y, mask


@case
def numpy_changed_after_use(x):
    weights = np.ones(4, dtype=np.float32)
    a = x * torch.tensor(weights)
    weights *= 2
    return a, x * torch.tensor(weights)


def numpy_calls_back(x):
    return np.vectorize(lambda v: v + random.random())(np.zeros(2)), np.fromfunction(lambda i: i * len(x), (2,))


@pytest.mark.parametrize("example_args", [(POSITIVE,), None])
def test_a_callback_that_numpy_runs_on_graph_values_is_refused(example_args):
    with pytest.raises(astfx.TraceError, match="a graph value was used after its trace ended"):
        astfx.symbolic_trace(numpy_calls_back, example_args=example_args)


@case
def draws_by_other_names(x):
    items = [1, 2, 3]
    return (
        random.choices(items, k=2),
        random.sample(items, 2),
        np.random.choice(items),
        sorted(items, key=lambda _: random.random()),
    )


@case.on(refused="a callback of sub() draws random numbers")
def draws_inside_the_standard_library(x):
    table = collections.defaultdict(random.random)
    return (
        table["a"],
        re.sub("a", lambda match: str(random.random()), "a"),
        heapq.nlargest(1, [1, 2, 3], key=lambda _: random.random()),
    )


@case
def saved_generator_state(x):
    state = torch.get_rng_state()
    first = torch.rand(2)
    torch.set_rng_state(state)
    return first, torch.rand(2)


@case
def default_dtype_for_a_while(x):
    torch.set_default_dtype(torch.float64)
    try:
        y = torch.ones(2)
        return y, 1 if y.dtype == torch.float64 else 2
    finally:
        torch.set_default_dtype(torch.float32)


@case
def backend_flag_for_a_while(x):
    old, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    y = x * torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = old
    return y


@case
def default_device_block(x):
    with torch.device("meta"):
        y = torch.ones(2)
    return y.is_meta, torch.ones(2).is_meta


@case.on(*WITH_GRADIENTS)
def grad_mode_without_a_block(x):
    previous = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    y = x * 2
    torch.set_grad_enabled(previous)
    return y, x * 3


@case.on(*WITH_GRADIENTS)
def saved_tensor_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().round(), lambda t: t):
        return x.sin()


@case
def attention_backend(x):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(x[None], x[None], x[None])


@case
def finally_overrides(x):
    def inner():
        try:
            assert x.sum() > 0
            return 1
        finally:
            if len(x) > 2:
                return 2

    return inner()


@case
def duck_typing(x):
    found = []
    for value in (x, len(x), x.shape, x.sum()):
        try:
            found.append(len(value))
        except TypeError:
            found.append(getattr(value, "ndim", None))
        try:
            iter(value)
        except TypeError:
            found.append("not iterable")
    return found


@case
def errors_of_plain_values(x):
    try:
        return {2: "a"}[len(x)], [1, 2][len(x) - 1], math.log(x.sum().item())
    except LookupError as error:
        return type(error).__name__


@case
def handler_around_unused_values(x):
    try:
        x.shape[len(x) - 1]
        int(x.sum().log())
    except (IndexError, ValueError):
        return None
    return x


@case.on((POSITIVE, [1, 2]), (MIXED, [3, 4]))
def augmented_argument(x, sizes):
    sizes += [len(x)]
    sizes *= 2
    return x


@case.on((POSITIVE, 2), (MIXED, torch.tensor(3)), (SMALL, 2.5), guards_fail=[1, 2], blind=WHOLE)
def number_becomes_a_tensor(x, n):
    n += 1
    return x * n


@case.on((POSITIVE, np.ones(4)), (NEGATIVE, np.zeros(4)))
def array_argument(x, weights):
    weights += 1
    return x * torch.from_numpy(weights), weights.ndim


@case.on((POSITIVE, nn.Tanh()), (MIXED, nn.ReLU()))
def module_argument(x, layer):
    return layer(x), isinstance(layer, nn.Tanh)


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
