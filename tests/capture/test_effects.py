"""Writes, draws and printing, and the contexts and handlers around them.

PYTEST_DONT_REWRITE, since the messages of the models' own assertions are compared.
"""

import collections
import contextlib
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import astfx
from tests.capture.comparing import BATCHES, MIXED, NEGATIVE, POSITIVE, Cases, agree, operations, regions

case = Cases()
WITH_GRADIENTS = [x.clone().requires_grad_() for x in BATCHES]


@case
def item_assignment(x):
    y = torch.zeros(3, 4)
    y[0] = x[0]
    y[1:, ::2] += 1
    x[x < 0] = 0
    x[0, 0], x[0, 1] = x[0, 1].clone(), x[0, 0].clone()
    return y


@case
def in_place_through_a_view(x):
    row, n = x[0], len(x)
    m = n
    row *= 2
    n += 1
    torch.add(x, 1, out=x)
    return x, n, m


@case
class Counters(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("steps", torch.tensor(0))
        self.calls, self.history, self.best = 0, [], None

    def forward(self, x):
        self.calls += 1
        self.steps += 1
        if x.sum() > 0:
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            self.history.append(len(x))
        if self.best is None or x.min() < self.best:
            self.best = x.min()
        return (x - self.mean) * self.calls + len(self.history)


@case
class StateOfAChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = Counters(), nn.BatchNorm1d(4)

    def forward(self, x):
        for _ in range(len(x)):
            x = self.inner(x)
        self.last = x.detach()
        return self.norm(x) if len(x) > 1 else x * self.inner.calls


@case
class WriteBeforeRaising(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = 0

    def forward(self, x):
        self.seen += 1
        x += 1
        assert x.sum() > 0
        self.seen += 10
        return x


@case
def torch_draws(x):
    noise = torch.rand(4) + torch.randn_like(x) if x.sum() > 0 else torch.empty(4).uniform_()
    torch.rand(2)
    return nn.functional.dropout(x, 0.5) + noise, torch.randperm(len(x))


@case
def python_draws(x):
    order = list(range(4))
    random.shuffle(order)
    f = random.choice([torch.sin, torch.cos, torch.tanh])
    return f(x[:, order]) * random.uniform(0, 1) if random.random() < 0.7 else x + random.randint(0, 9)


@case
def numpy_draws(x):
    return x * np.random.beta(2, 2) + torch.from_numpy(np.random.rand(4)), x[np.random.permutation(len(x))]


@case
def seeded_inside(x):
    generator = torch.Generator().manual_seed(len(x))
    with torch.random.fork_rng():
        torch.manual_seed(3)
        fixed = torch.rand(4)
    return x + fixed + torch.rand(4, generator=generator) + torch.rand(4)


@case
def printing(x):
    print("start")
    for row in x:
        if row.sum() > 0:
            print(row, len(x), sep="|", end=".")
    return x


@case
def containers_under_a_branch(x):
    items, table, seen = [x], {"a": 1}, set()
    if x.sum() > 0:
        items.append(x * 2)
        table["b"] = x
        seen.add(1)
    else:
        del table["a"]
        items[0] = None
    return items, table, len(items), "b" in table, seen


@case
def containers_in_a_loop(x):
    groups, window, counts = collections.defaultdict(list), collections.deque(maxlen=2), collections.Counter()
    for i, row in enumerate(x):
        groups[i % 2].append(row)
        window.append(i)
        counts[int(row[0])] += 1
    return dict(groups), list(window), dict(counts)


@case
def stack_that_shrinks(x):
    pending, total = list(x), 0
    while pending:
        total = total * 2 + pending.pop()
    return total


@case.on(*WITH_GRADIENTS)
def grad_modes(x):
    with torch.no_grad():
        a = x * 2
        with torch.enable_grad():
            b = x * 3
    with torch.set_grad_enabled(len(x) > 2):
        c = x * 4
    with torch.inference_mode():
        d = x * 5
    return a, b, c, d.is_inference(), x * 6


@torch.no_grad()
def _without_gradients(x):
    return x * 2 if x.sum() > 0 else x * 3


@torch.inference_mode()
def _inferred(x):
    return x + 1


@torch.autocast("cpu", dtype=torch.bfloat16)
def _in_low_precision(x):
    return x @ x.T


@torch.profiler.record_function("decorated")
def _profiled(x):
    return x - 1


@case.on(*WITH_GRADIENTS)
def modes_as_decorators(x):
    return _without_gradients(x), _inferred(x).is_inference(), _in_low_precision(x), _profiled(x)


@case
def autocast_blocks(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = x @ x.T
        with torch.autocast(x.device.type, enabled=False):
            high = x @ x.T
        which = 1 if low.dtype == torch.bfloat16 else 2
    return low, high, which


@case.on(*WITH_GRADIENTS)
def exits_from_a_mode(x):
    for row in x:
        with torch.no_grad():
            if row.sum() > 8:
                return row * 2
            if row.sum() < -8:
                break
            assert len(x) > 1, "one row"
    return x * 2


@case.on(*WITH_GRADIENTS)
def context_picked_by_a_value(x):
    with torch.no_grad() if x.sum() > 0 else contextlib.nullcontext():
        y = x * 2
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        return y, x * 3 if len(x) > 2 else x


class Shifted:
    def __init__(self, x):
        self.x = x

    def __enter__(self):
        return self.x.add_(1)

    def __exit__(self, kind, error, traceback):
        self.x.mul_(2)
        return kind is IndexError


@case
def own_context_manager(x):
    y = None
    with Shifted(x) as shifted:
        assert len(x) != 5
        y = shifted[1].clone()
    return y


@contextlib.contextmanager
def _scaled(module, scale):
    old, module.scale = module.scale, scale
    try:
        yield
    finally:
        module.scale = old


@case
class TemporarySetting(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1

    def forward(self, x):
        with _scaled(self, len(x)):
            if x.sum() > 0:
                return x * self.scale
        return x + self.scale


@case
def finally_runs_on_every_exit(x):
    try:
        if x.sum() < 0:
            return x
        y = x[1] * 2
    finally:
        x += 1
    return y


@case.on(torch.eye(2), -torch.eye(3), torch.ones(2, 3))
def error_at_run_time(x):
    try:
        factor = torch.linalg.cholesky(x)
    except torch.linalg.LinAlgError as error:
        return str(error)
    else:
        return factor * 2


@case
def retry_loop(x):
    for rows in (5, 3, 2):
        try:
            return x.view(rows, 4), rows
        except RuntimeError:
            continue
    raise ValueError("nothing fits")


@case
def raised_and_caught(x):
    progress = 0
    try:
        progress = 1
        if x.sum() < 0:
            raise KeyError(len(x))
        progress = 2
        scale = 1 // (len(x) - 1)
    except KeyError as error:
        scale = error.args[0]
    except ZeroDivisionError as error:
        raise RuntimeError("one row") from error
    with contextlib.suppress(IndexError):
        x = x[4]
    return x * scale, progress


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.scale, None


_reverse = Reversed.apply


@case.on(*WITH_GRADIENTS)
def custom_backward(x):
    return Reversed.apply(x, len(x)) if x.sum() > 0 else _reverse(x, 0.5)


@case.on(*WITH_GRADIENTS)
class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.Tanh())

    def block(self, x, scale):
        return self.layers(x) * scale if x.sum() > 0 else x.sin()

    def forward(self, x):
        y = checkpoint(self.block, x, 2, use_reentrant=False)
        return checkpoint_sequential(self.layers, 2, y, use_reentrant=False)


@case.on((POSITIVE, []), (NEGATIVE, []))
class AppendsBeforeATestOfTheMode(nn.Module):
    def forward(self, x, log):
        log.append(1)
        if self.training and x.sum() < 0:
            raise ValueError("negative")
        return x


@case
def device_as_a_context_manager(x):
    with torch.device("cpu"):
        return x + torch.zeros(4)


@case
def print_under_redirect_stdout(x):
    with contextlib.redirect_stdout(None):
        print("hidden")
    return x


def test_set_grad_enabled_as_a_decorator_inside_forward():
    def model(x):
        @torch.set_grad_enabled(False)
        def doubled(tensor):
            return tensor * 2

        return doubled(x) + x

    agree(model, POSITIVE.clone().requires_grad_())


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_checkpoint_is_a_region():
    assert regions(agree(Checkpointed, *WITH_GRADIENTS)).count("Checkpoint") == 2


def test_a_profiler_sees_the_ranges():
    def model(x):
        with torch.profiler.record_function("block"):
            return _profiled(x)

    graph = agree(model)
    with torch.autograd.profiler.profile() as profile:
        graph(POSITIVE)
    assert {"block", "decorated"} <= {event.name for event in profile.function_events}


def test_modes_and_a_try_that_records_nothing_leave_no_region():
    def model(x):
        log = []
        try:
            with torch.no_grad(), torch.autocast("cpu"):
                return x.sin()
        finally:
            log.clear()

    assert regions(agree(model)) == []


CALLS = 0


@pytest.mark.parametrize("options", [{}, {"example_args": (POSITIVE,)}])
def test_globals_cells_and_outer_lists_change_on_each_call(monkeypatch, options):
    monkeypatch.setitem(globals(), "CALLS", 0)
    rows, log = 0, []

    def model(x):
        global CALLS
        nonlocal rows
        CALLS += 1
        rows += len(x)
        log.append(CALLS)
        return x * CALLS + rows

    graph = astfx.symbolic_trace(model, **options)
    assert (CALLS, rows, log) == (0, 0, [])
    graph(NEGATIVE)
    assert torch.equal(graph(MIXED), MIXED * 2 + 8)
    assert (CALLS, rows, log) == (2, 8, [1, 2])


def test_dead_tensor_operations_stay():
    def model(x):
        x.exp()
        return x

    assert operations(agree(model)) == ["exp"]


class _Tapped(nn.Module):
    """Installs a hook at its first call; with `once` off, at every call."""

    def __init__(self, once=True):
        super().__init__()
        self.linear, self.once, self.is_tapped = nn.Linear(4, 4), once, False

    def forward(self, x):
        if not self.is_tapped:
            self.linear.register_forward_hook(lambda module, args, output: output * 2)
            self.is_tapped = self.once
        return self.linear(x)


def test_hooks_installed_at_the_first_call_are_traced_and_not_left_behind():
    model, x = _Tapped(), torch.ones(2, 4)
    graph = astfx.symbolic_trace(model)
    expected = model.linear(x) * 2
    assert not model.is_tapped
    assert torch.equal(graph(x), expected) and torch.equal(graph(x), expected)


def test_hooks_that_pile_up_are_refused():
    with pytest.raises(astfx.TraceError, match="registers hooks that it does not remove"):
        astfx.symbolic_trace(_Tapped(once=False))


def _logs_around_an_error(x, n, log):
    with _bracketed(log):
        log.append(n // 2)
        assert x.sum() > 0, "negative"


@contextlib.contextmanager
def _bracketed(log):
    log.append("in")
    try:
        yield
    finally:
        log.append("out")


def test_an_argument_is_up_to_date_when_the_graph_raises():
    graph, log = astfx.symbolic_trace(_logs_around_an_error, example_args=(torch.ones(2), 3, [])), []
    with pytest.raises(AssertionError, match="negative"):
        graph(-torch.ones(2), 8, log)
    assert log == ["in", 4, "out"]


def _passes_an_inner_handler(x, y):
    kept = x
    try:
        try:
            kept = y
            kept.reshape(7)
        except KeyError:
            kept = -x
    except RuntimeError:
        pass
    return kept


def test_an_outer_handler_sees_what_an_inner_body_assigned():
    x, y = torch.zeros(2), torch.ones(2)
    assert astfx.symbolic_trace(_passes_an_inner_handler)(x, y) is y


def _logs_before_a_try(x, log):
    log.append(3)
    try:
        6 // int(x.sum())
    except ValueError:
        pass


def test_a_change_to_an_argument_comes_before_a_later_try():
    graph, log = astfx.symbolic_trace(_logs_before_a_try, example_args=(torch.ones(2), [])), []
    with pytest.raises(ZeroDivisionError):
        graph(torch.zeros(2), log)
    assert log == [3]


def _asks_for_a_chosen_mode(x):
    with torch.no_grad() if x.sum() > 0 else contextlib.nullcontext():
        return 1 if torch.is_grad_enabled() else 0


def test_a_mode_that_depends_on_the_path_is_not_guarded():
    graph = astfx.symbolic_trace(_asks_for_a_chosen_mode)
    assert (graph(torch.ones(1)), graph(-torch.ones(1))) == (0, 1)
