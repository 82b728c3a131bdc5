"""Holds a graph against the eager model, in everything that a caller can observe."""

import contextlib
import copy
import io
import warnings

import pytest
import torch
from torch import Tensor, nn

import astfx
from astfx import isolation
from astfx.ir.regions import all_graphs, region_of
from astfx.verification import observation, process
from astfx.verification.calls import Call
from astfx.verification.process import seed
from astfx.verification.values import Criteria


def ramp(*shape, start=1.0, step=0.25):
    return (torch.arange(torch.Size(shape).numel()) * step + start).view(shape)


POSITIVE, NEGATIVE = ramp(2, 4), -ramp(3, 4)
MIXED = torch.cos(ramp(5, 4, step=1.0) * 2) * 3
SMALL = ramp(1, 4, start=0.01, step=0.02)
BATCHES = (POSITIVE, NEGATIVE, MIXED, SMALL)


def call(*args, **kwargs):
    return Call(args, kwargs)


def _as_call(given):
    return given if isinstance(given, Call) else Call(given if type(given) is tuple else (given,), {})


STRICT = Criteria(tolerance=1e-6, exact=True)


def state_of(model):
    """A copy of every parameter, buffer and public attribute, which `==` compares exactly."""
    attributes = observation.attributes_by_name(model) if isinstance(model, nn.Module) else {}
    is_public = lambda name, item: isinstance(item, Tensor) or name.rpartition(".")[2][0] != "_"
    return _State(observation.state({name: item for name, item in attributes.items() if is_public(name, item)}))


class _State(dict):
    __ne__ = object.__ne__

    def __eq__(self, other):
        return not observation.changed(self, other)


def modes():
    return isolation.settings()


def _observe(model, given, number):
    weights = dict(model.named_parameters(remove_duplicate=False)) if isinstance(model, nn.Module) else {}
    return observation.observe(model, copy.deepcopy(_as_call(given)), number, weights)


def assert_same_calls(graph, eager, calls, guards_fail=()):
    """`guards_fail` has the indices of the calls for which the graph must raise GuardError."""
    after = state_of(eager)
    for number, given in enumerate(calls):
        expected, found = _observe(eager, given, number), _observe(graph, given, number)
        before, after = after, state_of(eager)
        assert number or expected.error is None, f"the model itself fails on the first call: {expected.error!r}"
        assert observation.BACKWARD_ERROR not in expected.gradients, f"the model's backward fails on call {number}"
        if number in guards_fail:
            assert type(found.error) is astfx.GuardError, f"call {number} passes the guards"
            continue
        state = state_of(graph)
        names = [*observation.changed(before, after), *(name for name in after if name in state)]
        wrong = observation.mismatch(found, expected, STRICT) or observation.state_mismatch(state, after, names, STRICT)
        assert not wrong, f"call {number}: {wrong}"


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
    arguments = lambda: _State(observation.state({"the example": tuple(first)}))
    seed(99)
    before = state_of(traced), arguments(), process.next_draws(), modes(), ""
    seed(99)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("ignore", astfx.TraceWarning)
        with pytest.raises(astfx.TraceError) if refused else contextlib.nullcontext() as refusal:
            graph = astfx.symbolic_trace(traced, **options)
    after = state_of(traced), arguments(), process.next_draws(), modes(), printed.getvalue()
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
