"""Closures, decorators, memoized and compiled functions, and calls on other threads."""

import functools
import importlib.util
import itertools
import logging
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import astfx
from tests.capture.comparing import (
    BATCHES,
    MIXED,
    POSITIVE,
    Cases,
    agree,
    assert_same_calls,
    call,
    defined,
    operations,
)
from tests.capture.samples import Base

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
case = Cases()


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


@functools.singledispatch
def _describe(value):
    return "other"


_describe.register(int, lambda value: "int")


_describe.register(torch.Tensor, lambda value: "tensor")


@case.on(blind={"refused": "a table is searched for the type of a value, which is not known"})
def single_dispatch(x):
    return _describe(x), _describe(len(x)), _describe(x.shape)


@case
def eval_and_locals(x):
    n = len(x)
    if x.sum() > 0:
        n = n * 2
    return eval("x * n"), "{n}".format(**locals())


@case.on(refused="the text given to eval() uses `isinstance`")
def eval_of_a_question(x):
    return eval("isinstance(x, torch.Tensor)"), eval("torch.rand(2)"), eval("random.random()")


@functools.lru_cache
def _zeros(owner):
    return torch.zeros(4)


@case
class ChangesWhatIsMemoized(Base):
    def forward(self, x):
        return x + _zeros(self).add_(1)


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
def tensor_method_with_a_callback(x):
    scale = len(x)
    return x.clone().apply_(lambda value: value * scale if value > 1 else 0)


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


def _bent(x: torch.Tensor):
    return x.sin() if x.sum() > 0 else x.cos()


@functools.lru_cache
def _positions(length):
    return torch.arange(length)[:, None] * 0.5


@case
def memoized_table(x):
    return x + _positions(len(x)) + _positions(4).T


def _logged(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        logging.getLogger(__name__).debug("%s got %s", function.__name__, args)
        as_tuple = kwargs.pop("as_tuple", False)
        result = function(self, *args, **kwargs)
        return tuple(result.values()) if as_tuple else result

    return wrapper


@case.on(call(POSITIVE, as_tuple=True), call(MIXED, as_tuple=True))
class StackedDecorators(nn.Module):
    @_logged
    @torch.no_grad()
    @_logged
    def forward(self, x, **kwargs):
        return {"hidden": functools.partial(F.softmax, dim=-1)(x, **kwargs)}


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)


def test_two_lambdas_on_one_line():
    first, second = (lambda x: x.sin()), (lambda x: x.cos())
    assert operations(agree(second)) + operations(agree(first)) == ["cos", "sin"]


def test_equal_text_keeps_its_own_globals_and_cells(tmp_path):
    source = "def make(n):\n    return lambda x: x * n + K\nK = {}\n"
    for constant in (1, 2):
        make = defined(tmp_path, source.format(constant), "make")
        for n in (3, 4):
            assert torch.equal(agree(make(n))(MIXED), MIXED * n + constant)


@pytest.mark.filterwarnings("ignore::astfx.TraceWarning")
def test_a_file_edited_since_import_never_gives_the_new_code(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def model(x):\n    return x + 1\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text("def model(x):\n    return x + 2\n")
    assert_same_calls(astfx.symbolic_trace(module.model, example_args=(POSITIVE,)), lambda x: x + 1, BATCHES)


@pytest.mark.parametrize(
    "decorate",
    [
        torch.jit.script,
        torch.jit.script_if_tracing,
        torch.compiler.disable,
        functools.partial(torch.compile, backend="eager"),
    ],
)
def test_compiled_functions_are_traced_through(decorate):
    function = decorate(_bent)
    assert {"sin", "cos"} <= set(operations(agree(lambda x: function(x))))
