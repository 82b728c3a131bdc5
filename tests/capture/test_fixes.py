"""Each fix that a refusal or a warning suggests is followed here, and has to give a graph that is right."""

import functools
import inspect
import itertools
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import fx, nn

import astfx
from astfx.capture.state import fixes
from astfx.errors import Location
from tests.capture.comparing import BATCHES, POSITIVE, SMALL, agree, build, defined, regions

WRAP = "move this into a function and mark that with @astfx.wrap"
WRAP_ALL = "move all the code that makes and uses it into a function and mark that with @astfx.wrap"
SPECIALIZE = ", for a graph that is specialized to the example"
ROWS = []


def fix_for(model, example=True, **options):
    with pytest.raises(astfx.TraceError) as refusal:
        astfx.symbolic_trace(build(model), example_args=(POSITIVE,) if example else None, **options)
    return refusal.value.fix


def follows(fix, refused, **options):
    """The decorated model is `refused` after the change that its `fix` asks for. It has to be whole."""

    def add(changed):
        ROWS.append(pytest.param(fix, refused, changed, options, id=changed.__name__))
        return changed

    return add


def as_one_call(function):
    """A model whose whole body has moved into a wrapped function."""
    twin = astfx.wrap(types.FunctionType(function.__code__, function.__globals__))
    model = lambda x: twin(x)
    model.__name__ = f"{function.__name__}_wrapped"
    return model


def wrapping_helps(fix):
    return lambda function: follows(fix, function)(as_one_call(function)) and function


# Other options

LAYERS = nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.ReLU())


def sliced(x):
    return LAYERS[: len(x)](x)


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"example": False}, "give an example"),
        ({"strict": True}, "leave out strict=True"),
        ({"example": False, "strict": True}, "give an example and leave out strict=True"),
    ],
)
def test_the_options_under_which_a_line_is_specialized(options, change):
    assert fix_for(sliced, **options) == f"{change}{SPECIALIZE}; or {WRAP}"
    agree(sliced, POSITIVE, -POSITIVE, notes=["specialized"])
    agree(as_one_call(sliced), **options)


def test_strict_is_named_where_a_callee_could_stay_opaque():
    model = lambda x: sliced(x) + 1
    assert fix_for(model, example=False, strict=True) == f"leave out strict=True; or {WRAP}"
    agree(model, example=False, notes=["opaque"])


def test_a_trace_that_stock_tracing_starts_has_no_options_to_change():
    decorated = astfx.trace(sliced)
    with pytest.raises(astfx.TraceError) as refusal:
        fx.symbolic_trace(lambda x: decorated(x))
    assert refusal.value.fix == WRAP


def area(height, width=1):
    return height * width


def test_an_example_is_only_asked_of_someone_who_gave_none():
    of_shape, of_data = (lambda x: area(*x.shape)), (lambda x: area(*x[:2, 0]))
    assert fix_for(of_shape, example=False) == "give an example, or spell the arguments out"
    agree(of_shape)
    assert fix_for(of_data) == "spell the arguments out"
    agree(lambda x: area(x[0, 0], x[1, 0]) if len(x) > 1 else area(x[0, 0]))


BY_TYPE = {torch.Tensor: 1, int: 2}


def test_a_table_by_type():
    of_argument = lambda x: x * BY_TYPE[type(x)]
    assert fix_for(of_argument, example=False) == "give an example, or test the value with isinstance() instead"
    agree(of_argument)
    agree(lambda x: x * (2 if isinstance(x, int) else 1), example=False)


class WithBackwardHook(nn.Module):
    def __init__(self, registered=True):
        super().__init__()
        layer = nn.Sequential(nn.Linear(4, 4))
        layer.register_full_backward_hook(lambda *_: None)
        self.inner = layer if registered else [layer]

    def forward(self, x):
        return self.inner(x) if isinstance(self.inner, nn.Module) else self.inner[0](x)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_each_kind_of_opaque_callee_is_told_its_own_way_to_become_a_leaf(tmp_path):
    assert fix_for(WithBackwardHook, strict=True) == "leave out strict=True; or pass leaf_modules=['inner']"
    agree(WithBackwardHook, strict=True, leaf_modules=["inner"])
    agree(WithBackwardHook, notes=["opaque"])

    assert fix_for(WithBackwardHook(False), strict=True) == f"leave out strict=True; or {WRAP}"
    hidden = WithBackwardHook(False)
    wrapped = astfx.wrap(lambda x: hidden.inner[0](x))
    assert torch.equal(astfx.symbolic_trace(lambda x: wrapped(x), strict=True)(SMALL), hidden(SMALL))

    sourceless = eval("lambda x: 0 if x is None else -x")
    assert fix_for(lambda x: sourceless(x), strict=True) == "leave out strict=True; or name it in leaf_functions"
    agree(lambda x: sourceless(x), strict=True, leaf_functions=[sourceless])


def test_specializing_everything():
    source = (number for number in itertools.count())
    branching, drawing = (lambda x: x if x.sum() > 0 else -x), (lambda x: x if next(source) < 0 else -x)
    assert fix_for(branching, example=False, control_flow="specialize") == "pass example_args"
    agree(branching, POSITIVE, SMALL, control_flow="specialize", notes=["specialized"])
    assert fix_for(drawing, control_flow="specialize") == 'use control_flow="keep"'
    assert regions(astfx.symbolic_trace(drawing, control_flow="keep")) == ["If"]


def test_control_flow_keep_is_not_suggested_to_someone_who_has_it():
    source = (1 for _ in itertools.count())
    model = lambda x: LAYERS[: next(source)](x)
    assert fix_for(model) == WRAP
    wrapped = astfx.wrap(model)
    assert torch.equal(astfx.symbolic_trace(lambda x: wrapped(x))(SMALL), SMALL.tanh())


def test_an_example_that_the_model_fails_on():
    model = lambda x: LAYERS[: len(x[2])](x)
    assert fix_for(model) == "give an example that the model runs on"
    agree(model, BATCHES[1], notes=["specialized"])


def long_sum(x):
    count = 0
    while count < 50:
        count += 1
    return x + count


def long_chain(x):
    return functools.reduce(lambda y, _: y.sin(), range(50), x)


@pytest.mark.parametrize(("model", "fix"), [(long_sum, "if it does end"), (long_chain, "if that is intended")])
def test_more_nodes(model, fix):
    assert fix_for(model, max_nodes=30) == f"{fix}, raise max_nodes"
    agree(model, max_nodes=300)


# Wrapping the right amount of code


def carries_a_function(x):
    step = torch.sin
    for row in x:
        x = step(row)
        step = functools.partial(torch.add, row)
    return x


def test_an_object_that_a_loop_cannot_carry_needs_the_whole_loop_wrapped():
    line = carries_a_function.__code__.co_firstlineno + 2
    wrap = (
        f"move this, together with the whole statement at line {line}, into a function and mark that with @astfx.wrap"
    )
    assert fix_for(carries_a_function, strict=True) == f"leave out strict=True{SPECIALIZE}; or {wrap}"
    agree(carries_a_function, POSITIVE, -POSITIVE, notes=["specialized"])
    agree(as_one_call(carries_a_function), strict=True)


count_of = astfx.wrap(lambda items: len(items))
call_it = astfx.wrap(lambda function: function())


@wrapping_helps(WRAP_ALL)
def hands_over_a_cycle(x):
    items = [x]
    items.append(items)
    return x * count_of(items)


@wrapping_helps(WRAP_ALL)
def hands_over_a_shared_variable(x):
    def double():
        nonlocal x
        x = x * 2

    call_it(double)
    return x


@wrapping_helps(WRAP)
def starts_a_thread(x):
    found = []
    thread = threading.Thread(target=lambda: found.append(x + 1))
    thread.start()
    thread.join()
    return found[0]


@wrapping_helps(WRAP)
def calls_back_from_numpy(x):
    return np.fromfunction(lambda i: i * len(x), (2,))


@wrapping_helps(WRAP)
def enters_a_function_mode(x):
    with torch.overrides.BaseTorchFunctionMode():
        return x + 1


def test_nobody_is_asked_to_edit_an_installed_library(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    library = defined(
        folder,
        f"import numpy as np\n{inspect.getsource(calls_back_from_numpy).partition(chr(10))[2]}",
        "calls_back_from_numpy",
    )
    assert fix_for(library) == "call the library from a function of your own, and mark that with @astfx.wrap"
    own = astfx.wrap(lambda x: library(x))
    agree(lambda x: own(x), strict=True)


def test_a_statement_in_another_file_is_named_with_its_file():
    assert "the whole statement at b.py:7," in fixes.wrap(Location("a.py", 3), [Location("b.py", 7)])


# Changes to the code


def recursive(x):
    return recursive(x / 2) if x.abs().max() > 1 else x


@follows("write the recursion as a while loop", recursive, example=False)
def recursion_as_a_loop(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


@follows("write a while loop", lambda x: sum(iter([0, 1, 2].pop, 0), x))
def sentinel_as_a_loop(x):
    items = [0, 1, 2]
    while (item := items.pop()) != 0:
        x = x + item
    return x


@follows("write it as plain code", lambda x: eval("isinstance(x, torch.Tensor)"))
def eval_as_code(x):
    return isinstance(x, torch.Tensor)


def closures(late):
    def binds_early(x):
        y, scale = x * torch.ones(1, requires_grad=True), 1
        y.register_hook(
            (lambda gradient: gradient * scale) if late else (lambda gradient, scale=scale: gradient * scale)
        )
        scale = len(x)
        return y

    return binds_early


follows("pass it as a default argument", closures(True))(closures(False))


def scaled_rows(consume):
    def rows_first(x):
        settings, rows = types.SimpleNamespace(scale=1), []
        for row in consume(row * settings.scale for row in x):
            settings.scale += 1
            rows.append(row)
        return rows

    return rows_first


follows("make it a list first", scaled_rows(iter), example=False)(scaled_rows(list))


def reuses_an_iterator(x):
    numbers = iter(range(20))
    return sum(number * row for number, row in zip(numbers, x)) + next(numbers)


@follows("put its items in a list, and index that", reuses_an_iterator, example=False)
def indexes_a_list(x):
    numbers = list(range(20))
    return sum(number * row for number, row in zip(numbers, x)) + numbers[len(x) + 1]


def skipping(consume):
    def skips_in_a_list(x):
        multiples = iter(consume(x * factor for factor in range(3)))
        if x.sum() > 0:
            next(multiples)
        return next(multiples)

    return skips_in_a_list


follows("make it a list first", skipping(iter), example=False)(skipping(list))


def yields_in_a_try(x):
    def rows():
        try:
            yield x[1]
        except IndexError:
            return

    return sum((row + x[0] for row in rows()), x)


@follows("yield after that statement", yields_in_a_try)
def yields_after_the_try(x):
    def rows():
        try:
            row = x[1]
        except IndexError:
            return
        yield row

    return sum((row + x[0] for row in rows()), x)


def handling(assigns):
    def assigns_in_the_handler(x):
        function = torch.sin
        try:
            function = torch.cos
            return x[2]
        except IndexError:
            if assigns:
                function = torch.cos
            return function(x)

    return assigns_in_the_handler


follows("assign it in the handler", handling(False))(handling(True))


def viewing(copies):
    def copies_the_view(x):
        table = np.zeros(3, dtype=[("count", int)])
        rest = table[1:].copy() if copies else table[1:]
        return x + count_of(table) + len(rest)

    return copies_the_view


follows("copy the view", viewing(False))(viewing(True))


def yields_in_a_handler(x):
    def rows():
        try:
            y = x[1]
        except IndexError:
            yield x[0]
        else:
            yield y

    for row in rows():
        x = x + row
    return x


@follows("yield after the `try`", yields_in_a_handler)
def yields_afterwards(x):
    def rows():
        try:
            y = x[1]
        except IndexError:
            y = x[0]
        yield y

    for row in rows():
        x = x + row
    return x


def abandoning(end):
    def model(x):
        def steps():
            with torch.no_grad():
                yield x + 1
                yield x * 2

        rest = steps()
        for first in rest:
            break
        end(rest)
        return first + x

    return model


follows("run it to its end, or call its close()", abandoning(lambda rest: None))(abandoning(lambda rest: rest.close()))
follows("run it to its end, or call its close()", abandoning(lambda rest: None))(abandoning(list))


class WalksItsIterator(nn.Module):
    def __init__(self):
        super().__init__()
        self._steps = iter(range(100))

    def forward(self, x):
        for step in self._steps:
            return x * step


@follows("take its items with next()", WalksItsIterator)
class TakesFromItsIterator(WalksItsIterator):
    def forward(self, x):
        return x * next(self._steps)


def sometimes_set(always):
    def model(x, box):
        if always:
            box.last = None
        if x.sum() > 0:
            box.last = x
        return x

    return model


def test_an_attribute_that_only_one_path_gives_an_argument():
    calls = [(x, types.SimpleNamespace()) for x in BATCHES]
    with pytest.raises(astfx.TraceError, match="Fix: set the attribute before the branch"):
        astfx.symbolic_trace(sometimes_set(False), example_args=calls[0])
    agree(sometimes_set(True), *calls)


def forgetting(deletes):
    last = 0

    def model(x):
        nonlocal last
        if deletes:
            del last
        else:
            last = None
        return x

    return model


follows("set it to None instead", forgetting(True))(forgetting(False))


def with_out(x):
    return torch.add(x, 1, out=torch.empty_like(x))


def test_a_mutable_operation_that_the_tracer_rules_out():
    tracer = astfx.Tracer()
    tracer.check_mutable_operations = True
    with pytest.raises(astfx.TraceError, match="Fix: assign its result"):
        tracer.trace(with_out)
    assert torch.equal(fx.GraphModule(nn.Module(), tracer.trace(lambda x: torch.add(x, 1)))(SMALL), with_out(SMALL))


def test_source_that_is_in_no_file(tmp_path):
    source, scope = (
        "class model(nn.Module):\n    def forward(self, x):\n        return 0 if x is None else -x\n",
        {"nn": nn},
    )
    exec(source, scope)
    assert fix_for(scope["model"]) == "define the model in a file"
    agree(defined(tmp_path, source))


class NamedGraph(nn.Module):
    def __init__(self):
        super().__init__()
        self.graph = nn.Linear(4, 4)

    def forward(self, x):
        return self.graph(x)


def test_a_child_with_a_name_of_the_graph_modules():
    assert fix_for(NamedGraph) == "rename it, or trace nn.Sequential(model)"
    agree(nn.Sequential(NamedGraph()))


def test_a_function_that_changes_what_stock_tracing_gave_it():
    appending = astfx.trace(lambda items: items.append(items[0] + 1))

    def model(x):
        appending(items := [x])
        return items[-1]

    with pytest.raises(astfx.TraceError, match="Fix: trace the whole model with astfx"):
        fx.symbolic_trace(model)
    agree(model)


# Preparing the model


class RemovesItsHook(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self._handle = self.linear.register_forward_pre_hook(self._once)

    def _once(self, module, args):
        self._handle.remove()

    def forward(self, x):
        return self.linear(x)


class Tables:
    @functools.cached_property
    def scale(self):
        return torch.arange(4)


class CachesATensor(nn.Module):
    def __init__(self):
        super().__init__()
        self._tables = Tables()

    def forward(self, x):
        return x * self._tables.scale


@pytest.mark.parametrize("make", [lambda: nn.Sequential(nn.LazyLinear(2)), RemovesItsHook, CachesATensor])
def test_running_the_model_once(make):
    model = make()
    with pytest.raises(astfx.TraceError, match="Fix: run (the model|it) once before tracing it"):
        astfx.symbolic_trace(model)
    model(POSITIVE)
    agree(model)


def test_hooks_for_all_modules():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert fix_for(LAYERS) == "remove it while tracing"
    agree(LAYERS)


def test_backward_hooks_on_the_root():
    model, seen = nn.Sequential(nn.Tanh()), []
    hook = lambda module, inputs, outputs: seen.append(inputs[0])
    x = POSITIVE.clone().requires_grad_()
    with model.register_full_backward_hook(hook):
        assert fix_for(model) == "remove them, and register them on the graph"
        model(x).sum().backward()
    graph = astfx.symbolic_trace(model)
    graph.register_full_backward_hook(hook)
    graph(x).sum().backward()
    assert torch.equal(*seen)


def hooking(removes):
    class Hooking(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x):
            handle = self.linear.register_forward_hook(lambda module, args, y: y + x)
            y = self.linear(x)
            if removes:
                handle.remove()
            return y

    return Hooking


follows("remove them before forward returns, or register them before tracing", hooking(False))(hooking(True))


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def train(self, mode=True):
        self.scale = 1.0 if mode else 0.5
        return super().train(mode)

    def forward(self, x):
        return x * self.scale


def test_a_method_that_does_not_come_along():
    with pytest.warns(astfx.TraceWarning, match="set its mode before tracing it, or name '0' in leaf_modules"):
        graph = astfx.symbolic_trace(nn.Sequential(Scaling()).eval())
    assert torch.equal(graph(SMALL), SMALL / 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        graph = astfx.symbolic_trace(nn.Sequential(Scaling()), leaf_modules=["0"])
    assert torch.equal(graph.eval()(SMALL), SMALL / 2)


def test_the_root_cannot_be_a_leaf():
    with pytest.warns(astfx.TraceWarning, match=r"set its mode before tracing it\.$"):
        astfx.symbolic_trace(Scaling())


@pytest.mark.parametrize(("fix", "refused", "changed", "options"), ROWS)
def test_the_suggested_change_gives_a_whole_graph(fix, refused, changed, options):
    assert fix_for(refused, **options).split("; or ")[-1] == fix
    agree(changed, **options)
