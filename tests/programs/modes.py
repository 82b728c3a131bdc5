"""The ways into astfx. Each takes a fresh program and gives something to call in its place."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import pickle
import random
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import astfx
from astfx import rewriting
from astfx.ir.regions import all_graphs
from astfx.passes import SplitError
from benchmarks.shapes.watching import Watcher
from tests.programs import stock_passes
from tests.programs.observing import arguments

_numbers = itertools.count()


class FalseNote(Exception):
    pass


class SharedMemory(Exception):
    pass


class Subject(NamedTuple):
    model: Any  # a module or a function
    source: str
    seed: int
    cleanup: contextlib.ExitStack


class Prepared(NamedTuple):
    function: Callable[..., Any]
    owner: Any  # what holds the state and the parameters that calls use


@contextlib.contextmanager
def loaded(source: str) -> Iterator[types.ModuleType]:
    """The source as an imported module. The tracer reads its file, and pickle looks it up by name."""
    name = f"random_program_{os.getpid()}_{next(_numbers)}"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.py")
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            yield module
        finally:
            del sys.modules[name]


def _rewritten(subject: Subject) -> Prepared:
    model = subject.model
    if isinstance(model, nn.Module):
        return Prepared(types.MethodType(rewriting.rewritten(type(model).forward), model), model)
    return Prepared(rewriting.rewritten(model), model)


def _stored(subject: Subject) -> Prepared:
    model = subject.cleanup.enter_context(loaded(rewriting.rewrite(subject.source))).build()
    if isinstance(model, nn.Module):
        model.load_state_dict(subject.model.state_dict())
    return Prepared(model, model)


def _blind(subject: Subject) -> Prepared:
    traced = astfx.symbolic_trace(subject.model)
    traced.graph.lint()
    return Prepared(traced, traced)


def _example(subject: Subject, **options: Any) -> Prepared:
    traced = astfx.symbolic_trace(subject.model, example_args=arguments(subject.seed, 0), **options)
    traced.graph.lint()
    return Prepared(traced, traced)


def _specialized(subject: Subject) -> Prepared:
    return _example(subject, control_flow="specialize")


def _decorated(subject: Subject) -> Prepared:
    return Prepared(astfx.trace(subject.model), subject.model)


def _pruned(subject: Subject) -> Prepared:
    prepared = _example(subject)
    astfx.eliminate_dead_code(prepared.function)
    return prepared


def _simplified(subject: Subject) -> Prepared:
    return _after_simplify(_example(subject))


def _blind_and_simplified(subject: Subject) -> Prepared:
    return _after_simplify(_blind(subject))


def _after_simplify(prepared: Prepared) -> Prepared:
    astfx.simplify(prepared.function)
    for part in all_graphs(prepared.function):
        part.graph.lint()
    return prepared


def _with_shapes(subject: Subject) -> Prepared:
    return _propagated(subject, _example(subject).function)


def _blind_with_shapes(subject: Subject) -> Prepared:
    return _propagated(subject, _blind(subject).function)


def _sized(subject: Subject) -> Prepared:
    """The rows vary within the range that calls have, and for one seed in three `n` is declared too."""
    rows = {0: torch.export.Dim("rows", min=2, max=5)}
    declared = {"x": rows, "y": rows, "mask": None if arguments(subject.seed, 0)[4] is None else rows}
    declared["n"] = None if subject.seed % 3 else torch.export.Dim("n", max=4)
    return _watched(subject, _example(subject, dynamic_shapes=declared).function)


def _propagated(subject: Subject, traced: Any) -> Prepared:
    """For one seed in three all sizes vary, and else only the rows do."""
    example, rows = arguments(subject.seed, 0), {0: torch.export.Dim("rows")}
    declared = (rows, rows, None, None, None if example[4] is None else rows, None) if subject.seed % 3 else None
    astfx.propagate_shapes(traced, example, dynamic_shapes=declared)
    return _watched(subject, traced)


def _watched(subject: Subject, traced: Any) -> Prepared:
    """A call raises if a note is false of it."""
    example = arguments(subject.seed, 0)
    watcher = Watcher(traced)

    def call(*given: Any) -> Any:
        if given[3] != example[3]:  # notes are for calls with the example's flags and structure
            return traced(*given)
        try:
            return watcher(*given)
        finally:
            if watcher.false:
                raise FalseNote(watcher.false[0])

    return Prepared(call, traced)


def _cut_at_random(traced: Any, choices: random.Random, most: int, **options: Any) -> Any:
    nodes = list(traced.graph.nodes)
    cuts = [choices.randrange(len(nodes)) for _ in range(choices.randint(min(1, most), most))]
    pieces = {node: sum(cut <= position for cut in cuts) for position, node in enumerate(nodes)}
    return astfx.split_module(traced, traced, pieces.__getitem__, **options)


def _split(subject: Subject) -> Prepared:
    traced = _example(subject).function
    return Prepared(_cut_at_random(traced, random.Random(subject.seed), 4), traced)


def _in_stages(subject: Subject) -> Prepared:
    """After a refusal other cuts are tried, and at last none. A call raises if it relies on shared memory."""
    traced, choices = _example(subject).function, random.Random(subject.seed)
    for most in (4, 4, 2, 2, 1, 1, 1, 1, 0):
        with contextlib.suppress(SplitError):
            split = _cut_at_random(traced, choices, most, tensors_only=True)
            break
    pieces = [child for name, child in split.named_children() if name.startswith("submod_")]

    def call(*given: Any) -> Any:
        result = (pieces[0] if pieces else split)(*given)
        for piece in pieces[1:]:
            sent = [(tensor, tensor._version) for tensor in result]
            tensors = [*result, *(each for each in given if isinstance(each, torch.Tensor))]
            memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
            result = piece(*result)
            if any(each._version != version and memory.count(at) > 1 for (each, version), at in zip(sent, memory)):
                raise SharedMemory("a piece changed a tensor that in another process would be a copy")
        return result

    return Prepared(call, traced)


def _after_pass(subject: Subject, fx_pass: Callable[[Any], Any]) -> Prepared:
    result = astfx.apply_pass(_example(subject).function, fx_pass)
    return Prepared(result, result)


def _saved(subject: Subject) -> Prepared:
    traced = pickle.loads(pickle.dumps(_example(subject).function))
    return Prepared(traced, traced)


def _source(subject: Subject) -> Prepared:
    return _as_source(_blind(subject).function)


def _simplified_source(subject: Subject) -> Prepared:
    return _as_source(_simplified(subject).function)


def _as_source(traced: Any) -> Prepared:
    scope: dict[str, Any] = {}
    exec(astfx.to_source(traced, source_lines=True), scope)
    return Prepared(types.MethodType(scope["forward"], traced), traced)


MODES: dict[str, Callable[[Subject], Prepared]] = {
    "rewritten": _rewritten,
    "stored": _stored,
    "blind": _blind,
    "example": _example,
    "specialized": _specialized,
    "decorated": _decorated,
    "pruned": _pruned,
    "simplified": _simplified,
    "blind-simplified": _blind_and_simplified,
    "shapes": _with_shapes,
    "blind-shapes": _blind_with_shapes,
    "sized": _sized,
    "split": _split,
    "stages": _in_stages,
    "partitioned": lambda subject: _after_pass(subject, stock_passes.partition_at_random(subject.seed)),
    "optimized": lambda subject: _after_pass(subject, stock_passes.optimize),
    "retraced": lambda subject: _after_pass(subject, stock_passes.retrace),
    "saved": _saved,
    "source": _source,
    "simplified-source": _simplified_source,
}
GUARD_THE_EXAMPLE = frozenset(
    "example specialized pruned simplified shapes sized split stages partitioned optimized retraced saved "
    "simplified-source".split()
)
