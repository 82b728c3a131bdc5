"""The values of nodes that are the same on every call, computed only when Python needs them.

A scheduler hands a table of constants to NumPy, and a decoder asks whether its list of stop tokens has a negative one.
Weights never count as constants for a test, since a user may load others into the exported model.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, fx

from astfx.analysis.execution import run_node, with_values
from astfx.analysis.operators import row_of
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.plan import Remedy
from astfx.value import Value

_UNINITIALIZED = ("empty", "empty_like", "new_empty", "empty_strided")


def if_constant(builder: Builder, node: fx.Node) -> Tensor | None:
    """The value of a tensor that is made from literals alone, unless the plan says that it changes later."""
    needed = _ancestors(builder, node, with_held=False)
    if needed is None or builder.plan.wants(Remedy.UNFOLD, builder.origin):
        return None
    return _computed(builder, node, needed)


def constant(builder: Builder, node: fx.Node) -> Value:
    """The value of a node that depends on no input, or None. It may depend on the model's own tensors."""
    needed = _ancestors(builder, node, with_held=True)
    return None if needed is None else _computed(builder, node, needed)


def _ancestors(builder: Builder, node: fx.Node, with_held: bool) -> list[fx.Node] | None:
    program = builder.program
    found, pending = {node}, [node]
    while pending:
        info = program.info[current := pending.pop()]
        if current.op == "get_attr":
            held = program.held[current]
            is_real = type(held) in (Tensor, torch.nn.Parameter) and not held.is_meta
            if not (is_real and (with_held or current in builder.constants)):
                return None
        elif not info.is_static or info.draws or info.is_effect or row_of(current).name in _UNINITIALIZED:
            return None
        if current in builder.written:
            return None
        pending += [each for each in current.all_input_nodes if each not in found]
        found.update(current.all_input_nodes)
    return sorted(found, key=lambda each: program.info[each].serial)


def _computed(builder: Builder, node: fx.Node, needed: list[fx.Node]) -> Value:
    known = dict(builder.constants)
    try:
        with torch.no_grad():
            for each in needed:
                if each.op == "get_attr":
                    known[each] = builder.program.held[each].detach()
                elif each not in known:
                    known[each] = run_node(each, *with_values((each.args, each.kwargs), known.__getitem__))
    except Exception:  # the node will raise this when the graph runs
        return None
    builder.program.folded.update((each, builder.origin) for each in needed if isinstance(known[each], Tensor))
    builder.constants.update((each, known[each]) for each in needed if each.op != "get_attr")
    return known[node]


def as_constant(builder: Builder, tensor: Tensor) -> fx.Node:
    """The node for a tensor that Python has made just now. The model would make a new one on each call."""
    held = builder.held(tensor.detach().clone())
    builder.constants[held] = builder.program.held[held]
    return builder.emit("clone", held)


def from_array(builder: Builder, array: np.ndarray) -> fx.Node:
    """`torch.from_numpy`. The tensor is a copy, so it must not be written to if anything else can see the array."""
    is_seen = note_use(builder, array) or id(_base(builder, array)) in builder.owners
    node = as_constant(builder, torch.from_numpy(array.copy()))
    builder.array_tensors.append((_base(builder, array), node))
    if is_seen:
        builder.program.folded[node] = None
    return node


def note_use(builder: Builder, array: np.ndarray) -> bool:
    """Whether a tensor has been made from the array, which then must never be written to."""
    base = _base(builder, array)
    tensors = [node for other, node in builder.array_tensors if other is base]
    builder.program.folded.update(dict.fromkeys(tensors))
    return bool(tensors)


def _base(builder: Builder, array: np.ndarray) -> np.ndarray:
    return next((_base(builder, base) for view, base in builder.array_bases if view is array), array)
