"""Holds a graph against the eager model, in everything that a caller can observe."""

import collections
import contextlib
import copy
import io
import random
import re
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, fx, nn

import astfx
from astfx.ir.regions import all_graphs, region_of


def ramp(*shape, start=1.0, step=0.25):
    return (torch.arange(torch.Size(shape).numel()) * step + start).view(shape)


POSITIVE, NEGATIVE = ramp(2, 4), -ramp(3, 4)
MIXED = torch.cos(ramp(5, 4, step=1.0) * 2) * 3
SMALL = ramp(1, 4, start=0.01, step=0.02)
BATCHES = (POSITIVE, NEGATIVE, MIXED, SMALL)


class Call(NamedTuple):
    args: tuple
    kwargs: dict


def call(*args, **kwargs):
    return Call(args, kwargs)


def _as_call(given):
    return given if isinstance(given, Call) else Call(given if type(given) is tuple else (given,), {})


class _Numbers:
    def __init__(self, tensor):
        self.values = tensor.detach().to_dense().clone()

    def __eq__(self, other):
        mine, theirs = self.values, other.values
        if (mine.dtype, mine.shape) != (theirs.dtype, theirs.shape):
            return False
        return torch.allclose(mine, theirs, atol=1e-6, equal_nan=True)

    def __repr__(self):
        return f"{self.values.dtype}{self.values.tolist()}"


def picture(value, seen=None):
    """A comparable copy of a value: its types, its numbers, and which of its parts are one object."""
    seen, cls = {} if seen is None else seen, type(value)
    if isinstance(value, tuple):
        return cls, [picture(item, seen) for item in value]
    if isinstance(value, (type, nn.Module)) or callable(value):
        return value if isinstance(value, type) else cls
    if not isinstance(value, (Tensor, np.ndarray, list, dict, set, collections.deque)) and not hasattr(
        value, "__dict__"
    ):
        return cls, re.sub(" at 0x\\w+", "", repr(value))
    if id(value) in seen:
        return "the same as", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, Tensor):
        return cls, value.requires_grad, _Numbers(value)
    if isinstance(value, np.ndarray):
        return cls, _Numbers(torch.tensor(value.copy()))
    items = value.items() if isinstance(value, dict) else sorted(value, key=repr) if isinstance(value, set) else value
    contents = (
        [picture(item, seen) for item in items] if isinstance(value, (list, dict, set, collections.deque)) else []
    )
    return cls, contents, {name: picture(item, seen) for name, item in getattr(value, "__dict__", {}).items()}


def state_of(model):
    """Every parameter, buffer and public attribute, by its qualified name."""
    if not isinstance(model, nn.Module):
        return {}
    found = {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    for path, module in model.named_modules():
        found |= {f"{path}.{name}".lstrip("."): item for name, item in vars(module).items() if name[0] != "_"}
    is_of_graph = lambda name: isinstance(model, fx.GraphModule) and name.endswith("meta")
    return {name: picture(item) for name, item in found.items() if not is_of_graph(name)}


def seed(number):
    torch.default_generator.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def _next_draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def modes():
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")


def _tensors_in(value):
    if isinstance(value, (tuple, list, dict)):
        return [each for item in (value.values() if isinstance(value, dict) else value) for each in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def observe(model, given, number=0):
    """All that one call does, but for the model's state."""
    given, printed = copy.deepcopy(_as_call(given)), io.StringIO()
    leaves = {str(index): each for index, each in enumerate(_tensors_in(given)) if each.requires_grad}
    if isinstance(model, nn.Module):
        leaves |= {name: each for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    result = error = gradients = None
    seed(number)
    with contextlib.redirect_stdout(printed):
        try:
            result = model(*given.args, **given.kwargs)
        except Exception as raised:
            error = type(raised), str(raised)
        values = picture((result, given.args, given.kwargs))
        losses = [each.float().sin().sum() for each in _tensors_in(result) if each.requires_grad]
        if losses and leaves:
            found = torch.autograd.grad(sum(losses), list(leaves.values()), allow_unused=True, retain_graph=True)
            gradients = dict(zip(leaves, map(picture, found)))
    return {
        "error": error,
        "result and arguments": values,
        "gradients": gradients,
        "draws": _next_draws(),
        "printed": printed.getvalue(),
        "modes": modes(),
    }


def assert_same_calls(graph, eager, calls, guards_fail=()):
    """`guards_fail` has the indices of the calls for which the graph must raise GuardError."""
    for number, given in enumerate(calls):
        before = state_of(eager)
        expected, found = observe(eager, given, number), observe(graph, given, number)
        assert number or expected["error"] is None, f"the model itself fails on the first call: {expected['error']}"
        if number in guards_fail:
            assert found["error"] and found["error"][0] is astfx.GuardError, f"call {number} passes the guards"
            continue
        for aspect in expected:
            assert found[aspect] == expected[aspect], f"call {number}, {aspect}: {found[aspect]} != {expected[aspect]}"
        after, state = state_of(eager), state_of(graph)
        for name in after.keys() | before.keys():
            if after.get(name) != before.get(name) or name in state:
                assert state.get(name) == after.get(name), (
                    f"call {number}, {name}: {state.get(name)} != {after.get(name)}"
                )


def build(model):
    """A function as it is, a copy of a module, or a new instance of a class."""
    seed(1234)
    return model() if isinstance(model, type) else copy.deepcopy(model)


def agree(model, *calls, example=True, notes=(), guards_fail=(), refused=None, **options):
    """Trace the model, check that this changed nothing, and compare the calls. The first is the example.

    The graph must be whole and hold for every call, unless the test gives the exact other outcome. `notes` names the
    steps down the ladder that tracing takes ("specialized", "opaque" or "proxied"), `guards_fail` has the indices of
    the calls that raise GuardError, and `refused` is a part of the reason for which tracing raises TraceError.
    """
    calls, traced = calls or BATCHES, build(model)
    first = copy.deepcopy(_as_call(calls[0]))
    if example:
        options |= {"example_args": first.args, "example_kwargs": first.kwargs}
    seed(99)
    before = state_of(traced), picture(tuple(first)), _next_draws(), modes(), ""
    seed(99)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("ignore", astfx.TraceWarning)
        with pytest.raises(astfx.TraceError) if refused else contextlib.nullcontext() as refusal:
            graph = astfx.symbolic_trace(traced, **options)
    after = state_of(traced), picture(tuple(first)), _next_draws(), modes(), printed.getvalue()
    assert after == before, "tracing changed something"
    if refused:
        assert refused in refusal.value.reason, refusal.value.reason
        assert refusal.value.fix
        return None
    steps = [note for note in graph.meta["notes"] if note["kind"] in {"specialized", "opaque", "proxied"}]
    assert {note["kind"] for note in steps} == set(notes), [(note["kind"], note["detail"]) for note in steps]
    for each in all_graphs(graph):
        each.graph.lint()
    assert_same_calls(graph, build(model), calls, guards_fail)
    return graph


WHOLE = {"notes": (), "guards_fail": (), "refused": None}


class Cases:
    """A table of models. `@case` adds one that takes `BATCHES`, and `@case.on(...)` one with other calls or options.

    Each model is traced with an example and blind, that is without one. `blind=False` leaves out the second, and
    `blind=WHOLE` or `blind={"refused": ...}` gives it an outcome of its own in place of that in the options.
    """

    def __init__(self):
        self._rows = []

    def __call__(self, model):
        return self.on()(model)

    def on(self, *calls, blind=True, **options):
        def add(model):
            rows = {"example": options}
            if blind:
                rows["blind"] = options | {"example": False} | ({} if blind is True else WHOLE | blind)
            self._rows += [pytest.param(model, calls, row, id=f"{model.__name__}-{way}") for way, row in rows.items()]
            return model

        return add

    def each(self, test):
        return pytest.mark.parametrize(("model", "calls", "options"), self._rows)(test)


def nodes(graph):
    """The nodes of a GraphModule and of all its regions."""
    return [node for each in all_graphs(graph) for node in each.graph.nodes]


def operations(graph):
    """The names of what the graph and its regions call."""
    return [getattr(node.target, "__name__", node.target) for node in nodes(graph) if node.op.startswith("call_")]


def regions(graph):
    """The class names of all regions."""
    found = [region_of(node, each) for each in all_graphs(graph) for node in each.graph.nodes]
    return [type(region).__name__ for region in found if region is not None]


def defined(tmp_path, source, name="model"):
    """What a file with this source defines under the name."""
    path = tmp_path / f"generated_{len(list(tmp_path.iterdir()))}.py"
    path.write_text(source)
    scope = {"__name__": path.stem, "torch": torch, "nn": nn}
    exec(compile(source, str(path), "exec"), scope)
    return scope[name]
