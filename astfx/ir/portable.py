"""Stand-ins that pickle an object in a better way than its own, and load as the object itself."""

from __future__ import annotations

import io
import pickle
import sys
import types
from collections.abc import Callable

import torch
from torch import fx, nn

from astfx.ir.naming import locate, resolve
from astfx.ir.tree import fetch

_PLAIN = (str, int, float, bool, bytes, type(None))


class _Reduced:
    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.reduced = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.reduced


def by_name(value: object) -> object:
    """Save a function, class, operator or Python module as its name, if it has one.

    Pickle cannot find many of torch's functions, and would give `random.random` a generator of its own.
    """
    named = isinstance(value, types.ModuleType) or (callable(value) and not isinstance(value, nn.Module))
    place = locate(value) if named else None
    return value if place is None else _Reduced(resolve, *place)


def as_global(place: tuple[str, str], value: object) -> object:
    """Save an object so that it loads as this global, or as a copy where the loading process has no such global."""
    is_there = fetch(sys.modules.get(place[0]), place[1]) is value
    return if_loadable(_Reduced(resolve, *place), value) if is_there else value


class _DetailPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> types.NotImplementedType:
        fake = isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, nn.Parameter)
        if fake or isinstance(value, (fx.Node, fx.Graph, nn.Module, torch.SymInt, torch.SymBool, torch.SymFloat)):
            raise pickle.PicklingError("a detail does not drag a graph or a model along")
        return NotImplemented


def if_loadable(value: object, otherwise: object = None) -> object:
    """Save a detail that the graph runs without. Where it cannot be saved or loaded, `otherwise` takes its place."""
    if type(value) in _PLAIN:
        return value
    buffer = io.BytesIO()
    try:
        _DetailPickler(buffer, protocol=4).dump(value)
    except Exception:  # pickling runs the object's own code, which may raise anything
        return otherwise
    return _Reduced(load_detail, buffer.getvalue(), otherwise)


def load_detail(pickled: bytes, otherwise: object) -> object:
    """Unpickle what `if_loadable` saved, or give `otherwise` if that fails. Saved graphs name this function."""
    try:
        return pickle.loads(pickled)
    except Exception:
        return otherwise
