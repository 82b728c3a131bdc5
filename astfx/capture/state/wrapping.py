"""The functions that stay one call in a graph."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from astfx.torch_private import tracing

Wrapped = TypeVar("Wrapped", bound=Callable[..., Any] | str)

_functions: weakref.WeakSet[object] = weakref.WeakSet()
_builtins: list[object] = []  # these allow no weak reference
_names: dict[tuple[int, str], dict[str, object]] = {}


def wrap(function: Wrapped) -> Wrapped:
    """Keep each call of a function as one node, and do not trace its body.

    Use it as a decorator at any scope, or call it with a function or with the name of a global of the calling module.
    """
    if isinstance(function, str):
        scope = sys._getframe(1).f_globals
        _names[id(scope), function] = scope
    elif isinstance(function, (staticmethod, classmethod, types.MethodType)):
        _functions.add(function.__func__)
    elif not callable(function):
        raise TypeError(f"astfx.wrap takes a function or its name, not a {type(function).__name__}")
    else:
        try:
            _functions.add(function)
        except TypeError:
            _builtins.append(function)
    return function


def is_wrapped_since(function: types.FunctionType) -> bool:
    """For a function defined while tracing, which `wrapped_functions` cannot have listed."""
    return function in _functions


def wrapped_functions() -> Iterator[object]:
    """All that is wrapped now, by astfx or by torch.fx. A name stands for what its global holds at this moment."""
    yield from (*list(_functions), *_builtins, *tracing.fx_wrapped_functions())
    yield from (scope[name] for (_, name), scope in list(_names.items()) if name in scope)
