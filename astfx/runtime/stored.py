"""How a function stored by `astfx rewrite` notices that a stock torch.fx tracer is calling it."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from astfx.runtime.active import ACTIVE

Function = TypeVar("Function", bound=Callable[..., Any])


def traceable(fn: Function) -> Function:
    """Wrap a stored function so that it starts a trace of its own when it is handed a `torch.fx.Proxy`."""

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        proxy = getattr(sys.modules.get("torch.fx"), "Proxy", None)
        if proxy is not None and ACTIVE.get() is None and _holds(proxy, [*args, *kwargs.values()]):
            return importlib.import_module("astfx.capture.guest").call_under_stock_tracer(fn, args, kwargs)
        return fn(*args, **kwargs)

    wrapper.__astfx_traceable__ = fn  # type: ignore[attr-defined]
    return cast(Function, wrapper)


def _holds(kind: type, pending: list[Any]) -> bool:
    # The base classes' own methods read the items, so that no code of the user's runs for this search.
    seen: set[int] = set()
    while pending:
        value = pending.pop()
        cls = type(value)
        if issubclass(cls, kind):
            return True
        if issubclass(cls, (tuple, list, dict)) and id(value) not in seen:
            seen.add(id(value))
            if issubclass(cls, dict):
                pending.extend(dict.values(value))
            else:
                pending.extend(list.__iter__(value) if issubclass(cls, list) else tuple.__iter__(value))
    return False
