"""Calls of Python that the tracer did not enter, such as functions under `torch.fx.wrap`.

An exporter would run such a function once and freeze its branches. So it is traced after all, on an example made from
what is known of its arguments. If that fails too, it stays one call, which the back end runs on symbolic sizes.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from astfx import structures
from astfx.analysis.shapes.state import State
from astfx.analysis.shapes.tensors import Tensors
from astfx.analysis.shapes.values import UNKNOWN
from astfx.ir import hooks, ops
from astfx.lowering.normalizing.specializing import operations, sequences
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.rules import STAGED, is_known
from astfx.lowering.normalizing.specializing.values import Array, Cell, Sizes, tuple_of
from astfx.lowering.refusing import Refusal
from astfx.torch_private import operators
from astfx.value import Value

_FIX = "see why it is not traced with astfx.explain, or make it a custom operator (torch.library.custom_op)"
_DEEPEST = 12


def call(builder: Builder, function: Any, args: Sequence[Value], kwargs: dict[str, Value]) -> Value:
    args, kwargs = list(map(builder.settled, args)), {key: builder.settled(each) for key, each in kwargs.items()}
    name = getattr(function, "__qualname__", type(function).__name__)
    _require_unchanged(builder, name, (function, args, kwargs))
    inner, leading = _behind(function, len(args))
    if isinstance(inner, (types.FunctionType, nn.Module)) and len(builder.entered) < _DEEPEST:
        if (traced := _traced(builder, inner, [*leading, *args], kwargs)) is not None:
            return builder.enter(*traced)
    return call_as_it_is(builder, function, name, args, kwargs)


class _Context:
    """What the `forward` of an autograd.Function gets where there will be no backward pass."""

    def __init__(self, count: int) -> None:
        self.needs_input_grad = (False,) * count

    save_for_backward = save_for_forward = mark_dirty = mark_non_differentiable = set_materialize_grads = staticmethod(
        lambda *ignored: None
    )


def _behind(function: Any, count: int) -> tuple[Any, list[Value]]:
    """The function that a method runs, and the arguments that it gets first."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and function.__name__ == "apply":
        takes_context = owner.setup_context is torch.autograd.Function.setup_context
        return None if torch.is_grad_enabled() else owner.forward, [_Context(count)] * takes_context
    return (function.__func__, [owner]) if isinstance(function, types.MethodType) else (function, [])


def _require_unchanged(builder: Builder, name: str, reached: Value) -> None:
    """The function will look at the real objects, which lack what the graph has assigned."""

    def inside(value: Value) -> Sequence[Value]:
        if isinstance(value, nn.Module):
            return list(vars(value).values())
        if type(value) in (Cell, types.MethodType):
            return [builder.stored(value)] if type(value) is Cell else [value.__self__, value.__func__]
        if isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            used = [value.__globals__[each] for each in value.__code__.co_names if each in value.__globals__]
            return [*cells, *(each for each in used if not isinstance(each, types.FunctionType))]
        return () if type(value) in STAGED else structures.parts(value)

    changed = {*builder.assigned_names, *(id(cell.real) for cell in builder.path.heap if cell.initial is not None)}
    if changed and any(id(each) in changed for each in structures.walk(reached, inside)):
        raise Refusal(f"a call of {name}, which is not traced and may read what the model has assigned", _FIX)


def _traced(
    builder: Builder, function: Any, args: Sequence[Value], kwargs: dict[str, Value]
) -> tuple[fx.GraphModule, list[Value]] | None:
    """The function's graph, and a value for each of its placeholders."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        given = signature.bind(*args, **kwargs).arguments
        examples = inspect.BoundArguments(signature, {key: _example(builder, each) for key, each in given.items()})
    except (TypeError, ValueError, Refusal):
        return None
    fixed = {key: each for key, each in examples.arguments.items() if _is_fixed(given[key])}
    if (graph := hooks.trace_inside(function, fixed, examples.args, examples.kwargs)) is None:
        return None
    bound = inspect.signature(graph.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    operands = bound.arguments.values()
    return graph, [builder.make(dict, each) if type(each) is dict else each for each in operands]


def _is_fixed(value: Value) -> bool:
    return type(value) not in (tuple, dict) and is_known(value)


def _example(builder: Builder, value: Value) -> Value:
    """A real value that is like this one."""
    value = builder.settled(value)
    if (tensor := builder.tensor(value)) is not None:
        sizes = [max(builder.symbols.hint(size), 0) for size in tensor.shape]
        return torch.zeros(sizes, dtype=tensor.dtype, device=tensor.device)
    if type(value) is fx.Node:
        if builder.kind(value) is None:
            raise ValueError
        if builder.kind(value) is bool:
            return builder.decided(value)
        return builder.symbols.hint(builder.abstract(value)) if builder.kind(value) is int else 1.0
    if type(value) is dict:
        return {key: _example(builder, item) for key, item in value.items()}
    if type(value) is Cell:
        items = builder.items(value)
        if items is not None:
            items = (
                _example(builder, items)
                if type(items) is dict
                else _example(builder, sequences.fixed(builder, value, ""))
            )
        attributes = _example(builder, builder.attributes(value))
        return ops.rebuild(value.cls, list(items.items()) if type(items) is dict else items, attributes)
    if type(value) in STAGED or isinstance(value, tuple):
        items = [_example(builder, item) for item in sequences.fixed(builder, value, "")]
        return torch.Size(items) if type(value) is Sizes else tuple_of(builder.kind(value), items)
    return value


def call_as_it_is(builder: Builder, function: Any, name: str, args: Sequence[Value], kwargs: dict[str, Value]) -> Value:
    """Only a function of tensors and literals can stay a call, and it must not give the same result each time."""
    for each in structures.leaves((args, kwargs)):
        if (type(each) is Cell and not issubclass(each.cls, (list, dict))) or isinstance(each, (np.ndarray, Array)):
            kind = getattr(builder.kind(each), "__name__", "")
            raise Refusal(f"a call of {name}, which is not traced, with a {kind}", _FIX)
    given = (
        operations.as_argument(builder, tuple(args)),
        {key: operations.as_argument(builder, each) for key, each in kwargs.items()},
    )
    if not any(builder.kind(each) is Tensor for each in structures.leaves(given)):
        raise Refusal(f"a call of {name}, which is not traced and whose result it would freeze", _FIX)

    def watched(*own: Value, **named: Value) -> Value:
        before = list(map(id, structures.leaves((own, named))))
        tensors = [each for each in structures.leaves((own, named)) if isinstance(each, Tensor)]
        versions = list(map(operators.version, tensors))
        result = function(*own, **named)
        written.update(at for at, each in enumerate(tensors) if operators.version(each) != versions[at])
        changes.append(before != list(map(id, structures.leaves((own, named)))))
        return result

    changes: list[bool] = []
    written: set[int] = set()
    abstract_args, abstract_kwargs = structures.map_leaves(given, builder.abstract)
    found = Tensors(builder.symbols).of_function(
        watched, abstract_args, abstract_kwargs, State(builder.path.facts, modes=builder.path.modes)
    )
    if any(changes):
        raise Refusal(f"a call of {name}, which is not traced and changes a list or a dict", _FIX)
    node = builder.emit(
        ops.call_module if isinstance(function, nn.Module) else ops.call, builder.held(function), *given[0], **given[1]
    )
    builder.describe(node, found)
    given_tensors = [each for each in structures.leaves(given) if builder.kind(each) is Tensor]
    builder.program.info[node].writes = tuple(given_tensors[at] for at in sorted(written))
    builder.note_writes(node)
    return node if found is UNKNOWN else operations.taken_apart(builder, node, found)
