"""What a traced graph does when Dynamo calls it. Dynamo traces all that is not marked as a constant."""

from __future__ import annotations

import itertools
import logging
import types
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from astfx.errors import GuardError
from astfx.ir.regions import LoweringError
from astfx.lowering.dynamo.converting import Described, convert
from astfx.torch_private import dynamo
from astfx.value import Value

_log = logging.getLogger(__name__)

# Dynamo's guards name what it has read, so a converted graph has to be reachable for as long as its module lives.
_converted = types.SimpleNamespace()
_numbers = itertools.count()


def is_needed(module: fx.GraphModule, arguments: Sequence[Value]) -> bool:
    """Whether Dynamo has to be given the normal form. If not, it reads the module's own code."""
    return _makes_whole_graph() and bool(_name(module, arguments, []))


def run(module: fx.GraphModule, arguments: Sequence[Value]) -> Value:
    leaves: list[Value] = []
    converted = getattr(_converted, _name(module, arguments, leaves))
    for path, value in converted.settings:
        # This cannot fail now. But Dynamo guards what is compared, and compiles again when that has changed.
        assert _fetch(module, path) == value
    result, finals = converted.forward(None, *[_fetch(module, path) for path in converted.held], *leaves)
    for argument, final in zip(arguments, finals):
        _update(argument, final)
    return result


def _name(module: fx.GraphModule, arguments: Sequence[Value], leaves: list[Value]) -> str:
    """Asking for the module's `id` makes Dynamo guard it."""
    return _name_for(id(module), _described(tuple(arguments), leaves))


@torch.compiler.assume_constant_result
def _makes_whole_graph() -> bool:
    return dynamo.makes_whole_graph()


@torch.compiler.assume_constant_result
def _name_for(identity: int, arguments: Described) -> str:
    """Where `_converted` has the graph for such a call, or the empty string if there is none."""
    module = dynamo.module_of_caller()
    known, key = dynamo.notes_on_graph(), (identity, repr(arguments), torch.is_grad_enabled())
    if key not in known:
        try:
            converted = convert(module, arguments)
        except (LoweringError, GuardError) as error:
            _log.warning("%s", error)  # Dynamo may still manage, and if not, this says more than its error
            converted = None
        known[key] = "" if converted is None else f"graph_{next(_numbers)}"
        if converted is not None:
            setattr(_converted, known[key], converted)
            weakref.finalize(module, delattr, _converted, known[key])
    return known[key]


def _described(value: Value, leaves: list[Value]) -> Described:
    """The value as a constant. The tensors and the symbolic ints in it are added to `leaves`."""
    if isinstance(value, Tensor):
        leaves.append(value)
        sizes = tuple(dynamo.guard_scalar(size) if dynamo.has_static_value(size) else None for size in value.shape)
        return "tensor", value.dtype, value.device, sizes
    if isinstance(value, (int, torch.SymInt)) and not dynamo.has_static_value(value):
        leaves.append(value)
        return ("int",)
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return "constant", dynamo.guard_scalar(value)
    if type(value) is dict:
        return "dict", tuple((key, _described(item, leaves)) for key, item in value.items())
    if type(value) is tuple or type(value) is list:
        return type(value).__name__, tuple(_described(item, leaves) for item in value)
    if value is None or isinstance(value, (str, torch.dtype, torch.device)):
        return "constant", value
    return "object", type(value).__name__


def _fetch(owner: Value, path: tuple[str, ...]) -> Value:
    for name in path:
        owner = getattr(owner, name)
    return owner


def _update(original: Value, final: Value) -> Value:
    """Like `layouts.update`, for what `_described` knows."""
    if type(original) is dict and type(final) is dict:
        items = {key: _update(original.get(key), item) for key, item in final.items()}
        if list(items) != list(original) or any(item is not original[key] for key, item in items.items()):
            original.clear()
            original.update(items)
    elif type(original) is type(final) and (type(final) is list or type(final) is tuple):
        parts = [_update(original[at], item) if at < len(original) else item for at, item in enumerate(final)]
        if len(parts) != len(original) or any(new is not old for new, old in zip(parts, original)):
            if type(final) is tuple:
                return final
            original[:] = parts
    else:
        return final
    return original
