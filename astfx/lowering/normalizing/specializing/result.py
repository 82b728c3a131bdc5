"""What a call returns, as the argument of an output node. Its structure has to be the same on every call."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, fx

from astfx import structures
from astfx.ir import ops
from astfx.lowering.normalizing.specializing import scalars, sequences
from astfx.lowering.normalizing.specializing.branches import perform
from astfx.lowering.normalizing.specializing.builder import Builder
from astfx.lowering.normalizing.specializing.rules import STAGED
from astfx.lowering.normalizing.specializing.values import Cell, Choice, Sizes
from astfx.lowering.refusing import Refusal
from astfx.value import Value


def as_output(builder: Builder, value: Value, made: dict[Cell, Value] | None = None) -> Value:
    """`made` has the objects so far, so that one which the result holds twice is one. None marks those under way."""
    made = {} if made is None else made
    value = _one_form(builder, value)
    add = builder.program.adding_to(builder.block.statements, builder.origin)
    if type(value) is fx.Node or type(value) in structures.LITERALS:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {as_output(builder, key): as_output(builder, item, made) for key, item in value.items()}
    if type(value) is not Cell:
        if type(value) not in STAGED and not isinstance(value, tuple):
            return builder.held(value)
        items: Value = tuple(
            as_output(builder, item, made) for item in sequences.fixed(builder, value, "a result that is")
        )
        if type(value) is Sizes or hasattr(value, "n_fields"):
            return add(torch.Size if type(value) is Sizes else type(value), items)
        return (
            add(ops.rebuild, type(value), items, {}) if isinstance(value, tuple) and type(value) is not tuple else items
        )
    if value in made:
        if made[value] is None:
            raise Refusal("a result that contains itself", "return its tensors")
        return made[value]
    made[value] = None
    held, attributes = (_one_form(builder, each) for each in _one_form(builder, builder.stored(value)))
    items = None if held is None else as_output(builder, held, made)
    if value.cls in (list, dict):
        made[value] = value.cls(items)
        return made[value]
    contents = list(items.items()) if isinstance(items, dict) else items
    own = {name: each for name, each in attributes.items() if name != "maxlen"}
    made[value] = add(ops.rebuild, value.cls, contents, as_output(builder, own, made))
    return made[value]


def _one_form(builder: Builder, value: Value) -> Value:
    """A number is promoted where other paths give a float or a tensor without axes, as in `total = 0`."""
    value = builder.resolved(value)
    if type(value) is not Choice:
        return builder.settled(value)
    # Tensors and lists that were kept apart for the sake of a write can now be merged.
    if type(merged := perform(builder, lambda: builder.settled(value))) is not Choice:
        return merged
    options = list(map(builder.resolved, value.options))
    tensors = [each for each in map(builder.tensor, options) if each is not None]
    if len(tensors) <= 1 and all(builder.is_number(each) or builder.kind(each) is Tensor for each in options):
        if not tensors:
            widest = float if float in map(builder.kind, options) else int
            return builder.apply(widest, value)
        if not tensors[0].rank and (tensors[0].dtype.is_floating_point or float not in map(builder.kind, options)):

            def promoted() -> Value:
                own = builder.settled(value)
                if builder.kind(own) is Tensor:
                    return own
                return builder.emit("to", scalars.as_tensor(builder, own), tensors[0].device, tensors[0].dtype)

            return perform(builder, promoted)
    kinds = " and sometimes ".join(dict.fromkeys(_described(builder, each) for each in options))
    # To keep one arm would hide that the model has no result there, unless only a corner case takes the other.
    is_plain = any(each is None or type(each) is str for each in options)
    regions = value.regions & builder.plan.corner_cases if is_plain else value.regions
    place = min(value.regions, key=lambda each: each.name, default=None)
    fix = "return tensors of one dtype and rank on every path, with a flag or an empty tensor where there is nothing"
    raise Refusal(f"a result that is sometimes {kinds}", fix, place, frozenset(regions))


def _described(builder: Builder, value: Value) -> str:
    if (tensor := builder.tensor(value)) is not None:
        return f"a {str(tensor.dtype).removeprefix('torch.')} tensor with {tensor.rank} axes"
    if type(value) is dict:
        return f"has the keys {list(value)}"
    if isinstance(value, tuple):
        return f"a sequence of {len(value)} items"
    return (
        repr(value) if value is None or type(value) is str else f"a {getattr(builder.kind(value), '__name__', 'value')}"
    )
