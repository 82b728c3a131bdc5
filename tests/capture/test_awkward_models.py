"""Modules whose state, structure or callees are easy to get subtly wrong."""

import collections
import copy
import functools
import itertools
import random
import threading
import types
import weakref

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
    WHOLE,
    Cases,
    agree,
    assert_same_calls,
    build,
    ramp,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
case = Cases()


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("table", torch.ones(4))
        self.n, self.log, self.plain = 0, [], torch.ones(4)


@astfx.wrap
def _append(items, value):
    items.append(value)


@astfx.wrap
def _bump(owner):
    owner.n += 1


@astfx.wrap
def _bump_by_helper(owner):
    _bump(owner)


@astfx.wrap
def _reverse(owner):
    owner.order.reverse()


@case
class WrappedFunctionReordersTheModulesList(Base):
    def __init__(self):
        super().__init__()
        self.order = [1, 2]

    def forward(self, x):
        _reverse(self)
        return x * self.order[0]


@case
class WrappedFunctionChangesAList(Base):
    def forward(self, x):
        _append(self.log, 1)
        return x * len(self.log)


@case
class WrappedFunctionChangesTheModule(Base):
    def forward(self, x):
        _bump(self)
        return x * self.n


@case
class WrappedFunctionChangesTheModuleThroughAHelper(Base):
    def forward(self, x):
        _bump_by_helper(self)
        return x * self.n


@case
class WrappedFunctionChangesAnObject(Base):
    def __init__(self):
        super().__init__()
        self._meter = types.SimpleNamespace(n=0)

    def forward(self, x):
        _bump(self._meter)
        return x * self._meter.n


class Collecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.last = [], None

    def forward(self, x):
        self.seen.append(len(x))
        self.last = x * 2
        return x


@case.on(leaf_modules=[Collecting])
class ReadsWhatALeafWrote(nn.Module):
    def __init__(self):
        super().__init__()
        self.leaf = Collecting()

    def forward(self, x):
        return self.leaf(x) + self.leaf.last


@case.on(leaf_modules=[Collecting])
class ReadsWhatALeafAppended(ReadsWhatALeafWrote):
    def forward(self, x):
        return self.leaf(x) * len(self.leaf.seen)


class Remembering(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, record):
        record["rows"] = len(x)
        return x.clone()


@case
def function_fills_a_dict(x):
    record = {}
    return Remembering.apply(x, record) * record["rows"]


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
class TwoNamesForOneBuffer(Base):
    def __init__(self):
        super().__init__()
        self.alias, self.listed = self.table, [self.table]

    def forward(self, x):
        self.table = self.table + 1
        return x * self.alias + self.listed[0] + self.table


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
class ForwardIsReplaced(Base):
    def __init__(self):
        super().__init__()
        self.linear.forward = functools.partial(lambda original, x: original(x) * 2, self.linear.forward)
        self.forward = self.other

    def other(self, x):
        return self.linear(x) + 1


@case
class CustomCall(Base):
    def __call__(self, x):
        return super().__call__(x + 1) * 2

    def forward(self, x):
        return self.linear(x)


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
class BufferStartsAsNone(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        self.mean = x.mean(0) if self.mean is None else (self.mean + x.mean(0)) / 2
        return x - self.mean


@case
class ParameterIsReplaced(Base):
    def forward(self, x):
        self.linear.bias = nn.Parameter(x[0].detach() + self.linear.bias.detach())
        return self.linear(x).detach()


@case
class PrunedInForward(Base):
    def forward(self, x):
        with torch.no_grad():
            self.linear.weight[self.linear.weight.abs() < 0.1 * len(x)] = 0
            self.norm.running_mean.zero_()
        self.norm.momentum = 1 / (1 + self.norm.num_batches_tracked.item())
        return self.norm(self.linear(torch.cat([x, -x])))


@case
class SwitchesToEvalForGood(Base):
    def forward(self, x):
        if len(x) == 3:
            self.norm.eval()
        return self.norm(x), self.norm.training


@case
class LeafIsMadeInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        flag = x.sum()
        before = 1 if flag else 2
        self.relu(flag)
        return before, 1 if flag else 2


@case
class CastsItself(Base):
    def forward(self, x):
        self.linear.double()
        return 1 if self.linear.weight.dtype == torch.float64 else 2, self.linear(x.double()).detach()


@case
class ReadsGradients(Base):
    def forward(self, x):
        first = self.linear.weight.grad is None
        self.linear(x).sum().backward()
        return first, sum(p.grad.norm() for p in self.parameters() if p.grad is not None)


@case
class WeightsAsNumbers(Base):
    def forward(self, x):
        self.table += 1
        values = self.table.tolist()
        return x * values[0] + float(self.table[1]) + np.asarray(self.table)[2].item(), f"{self.table}", max(self.table)


@functools.lru_cache
def _zeros(owner):
    return torch.zeros(4)


@case
class ChangesWhatIsMemoized(Base):
    def forward(self, x):
        return x + _zeros(self).add_(1)


@functools.lru_cache
def _noise(owner, length):
    return torch.rand(length, 1)


@case.on(notes=["opaque"])
class MemoizedDrawBySize(Base):
    def forward(self, x):
        return _noise(self, len(x)) - _noise(self, len(x))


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
class CounterInAClosure(nn.Module):
    def __init__(self):
        super().__init__()
        n = 0

        def step():
            nonlocal n
            n += 1
            return n

        step.calls = 0
        self._step, self._ids = step, itertools.count().__next__

    def forward(self, x):
        self._step.calls += 1
        return x * self._step() + self._step.calls


@case
class BoundNextOfAnIterator(CounterInAClosure):
    def forward(self, x):
        return x * self._ids()


@case
class SendsToItsOwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self._steps = (k for k in range(100))

    def forward(self, x):
        return x * self._steps.send(None)


@case.on(refused="an iterator that outlives the call is walked")
class WalksItsOwnGenerator(SendsToItsOwnGenerator):
    def forward(self, x):
        return x * next(zip(self._steps, "a"))[0]


@case
class LeastRecentlyUsed(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = collections.OrderedDict(a=1, b=2, c=3)

    def forward(self, x):
        key = next(iter(self.cache))
        self.cache.move_to_end(key)
        return x * self.cache[key]


@case
class OrderIsShuffled(nn.Module):
    def __init__(self):
        super().__init__()
        self.order, self.positions = [0, 1, 2, 3], np.arange(4)

    def forward(self, x):
        random.shuffle(self.order)
        np.random.shuffle(self.positions)
        return x[:, self.order][:, self.positions]


@case
class NumpyStateByMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = np.array([3.0, 1.0, 2.0])

    def forward(self, x):
        first = float(self.values[0])
        self.values.sort()
        return x * first


@case
class NumpyStateFilledWithItsOwnValue(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = np.zeros(2)

    def forward(self, x):
        before = float(self.values[0])
        np.copyto(self.values, len(x))
        return x * before + float(self.values[1])


@case
def numpy_output_argument(x):
    out = np.zeros(4, dtype=np.float32)
    np.add(x[0].numpy(), 1, out=out)
    table = np.zeros((2, 2))
    np.fill_diagonal(table, len(x))
    return out.tolist(), table.sum()


@case
def numpy_array_changed_by_a_tensor(x):
    array = np.zeros(4, dtype=np.float32)
    torch.as_tensor(array).add_(x[0])
    return array.tolist()


@case
def torch_function_changes_a_list(x):
    pieces = [x.clone(), x.clone()]
    torch._foreach_add_(pieces, 1)
    return pieces


@case
def tensor_method_with_a_callback(x):
    scale = len(x)
    return x.clone().apply_(lambda value: value * scale if value > 1 else 0)


@case.on(*[x.clone().requires_grad_() for x in BATCHES])
def gradient_hook_in_a_branch(x):
    y = x * 2
    if x.sum() > 0:
        scale = len(x)
        y.register_hook(lambda gradient: gradient * scale)
    return y


@case.on(
    *[x.clone().requires_grad_() for x in BATCHES],
    refused="the graph keeps a closure over 'scale', which is assigned again later",
)
def gradient_hook_sees_later_values(x):
    y, scale = x * 2, 1
    y.register_hook(lambda gradient: gradient * scale)
    scale = len(x)
    return y


@case.on(*[x.clone().requires_grad_() for x in BATCHES])
def forward_mode_derivative(x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x))
        return torch.autograd.forward_ad.unpack_dual(dual.sin()).tangent


@case.on(notes=["opaque"])
def functional_derivatives(x):
    jacobian = torch.autograd.functional.jacobian(lambda y: y.sin() * len(x), x[0])
    return jacobian, torch.func.jvp(torch.sin, (x,), (x,)), torch.func.vjp(torch.sin, x)[1](x)


@case
def forked(x):
    return torch.jit.wait(torch.jit.fork(lambda y: y * len(x) + torch.rand(4), x))


@case.on(refused="the model runs code in another thread")
def in_a_thread(x):
    found = []
    thread = threading.Thread(target=lambda: found.append(torch.rand(4)))
    thread.start()
    thread.join()
    return x + found[0]


@case
def seed_is_read(x):
    return torch.initial_seed(), random.Random(len(x)).random(), np.random.RandomState(0).rand()


@case
def copies_of_an_object(x):
    state = types.SimpleNamespace(items=[1], x=x)
    shallow, deep = copy.copy(state), copy.deepcopy(state)
    if x.sum() > 0:
        state.items.append(2)
    return shallow.items, deep.items, copy.copy(state.items), copy.deepcopy([state.items, state.items])


@case
def branch_inside_checkpoint_changes_a_list(x):
    seen = []

    def block(y):
        seen.append(y.sum())
        return y.sin()

    return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False), seen


@case.on((POSITIVE, {"scale": 2}), (NEGATIVE, {"scale": 3}))
def argument_is_kept_for_later(x, options, _kept=types.SimpleNamespace()):
    _kept.options = options
    options["scale"] += 1
    result = x * _kept.options["scale"]
    del _kept.options
    return result


@case.on((POSITIVE, {1, 2}), (NEGATIVE, {3}), (MIXED, frozenset({5})))
def set_argument(x, wanted):
    return len(x) in wanted, len(wanted)


@case.on(
    (POSITIVE, range(2)),
    (NEGATIVE, range(3)),
    (MIXED, slice(1)),
    (MIXED, torch.float64),
    guards_fail=[1, 2, 3],
    blind=WHOLE,
)
def other_arguments(x, what):
    return x[what] if not isinstance(what, torch.dtype) else x.to(what)


@case.on((POSITIVE, 1), (POSITIVE, True), (POSITIVE, 1.0), (POSITIVE, np.int64(1)), guards_fail=[1, 2, 3], blind=WHOLE)
def kinds_of_number(x, n):
    return isinstance(n, bool), type(n) is int, n is True, x.long() * n


@case.on(POSITIVE, ramp(0, 4), ramp(2, 0), ramp(1, 1))
def empty_tensors(x):
    return [row.sum() for row in x], x.sum(0).squeeze().dim(), len(x.chunk(2, 1)), torch.tensor(list(x.shape)).dim()


@case.on(ramp(2, 2, 2), ramp(2, 1, 2), ramp(1, 1, 1), guards_fail=[1, 2], blind=WHOLE)
def ranks_that_sizes_decide(x):
    return (
        x.squeeze(1).dim(),
        torch.squeeze(x).dim(),
        np.squeeze(x.numpy()).ndim,
        x.squeeze((0, 1)).dim(),
        x.numpy().squeeze().ndim,
    )


@case.on((POSITIVE, 0), (POSITIVE, 1), (POSITIVE, 2))
def ranks_that_numbers_decide(x, n):
    return torch.tensordot(x, x.T if n == 1 else x, dims=n).dim(), len(x.shape[:n]), x.flatten(min(n, 1)).dim()


@case.on((POSITIVE, "ab->a", True), (POSITIVE, "ab->ab", True), (POSITIVE, "ab->a", False))
def ranks_that_settings_decide(x, equation, keep):
    return torch.einsum(equation, x).dim(), x.amax(0, keepdim=keep).dim(), x.argmax(0, keep).dim()


@case.on((POSITIVE, "mean", False), (POSITIVE, "none", False), (POSITIVE, "mean", True))
def types_that_settings_decide(x, reduction, both):
    return F.l1_loss(x, x, reduction=reduction).dim(), torch.is_tensor(x.unique(return_counts=both))


@case.on(POSITIVE, NEGATIVE, MIXED)
def ranks_that_computed_settings_decide(x):
    keep = len(x) > 2
    return x.amax(0, keepdim=keep).dim(), x.var(0, keepdim=keep).dim(), torch.is_tensor(x.unique(return_counts=keep))


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda graph: graph])
@pytest.mark.parametrize("model", [ReturnsItsOwnState, ListIsReplacedAndChanged, SharedChild, LeastRecentlyUsed])
def test_state_carries_on_in_a_copy_of_the_graph(model, duplicate):
    graph, eager = astfx.symbolic_trace(build(model)), build(model)
    assert_same_calls(graph, eager, BATCHES[:2])
    assert_same_calls(duplicate(graph), eager, BATCHES)
