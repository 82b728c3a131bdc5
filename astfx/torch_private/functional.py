"""The form in which torch.fx records a call of one of torch's Python functions.

Such a function hands its arguments to `handle_torch_function`, and a proxy records them as they arrive there. So
`F.softmax(x, -1)` becomes `softmax(x, dim=-1, _stacklevel=3, dtype=None)`, and a pattern matches only that form. To
learn it, a copy of the function is run once for each way of calling it, with markers for arguments.
"""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any, NamedTuple

from torch._jit_internal import boolean_dispatched

_HOMES = ("torch.nn.functional", "torch.functional")
_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_LITERALS = (type(None), bool, int, float, str)


class _Given:
    """Stands for the argument at this position, or with this name."""

    def __init__(self, key: int | str) -> None:
        self.key = key


class _Handed(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _implementation(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> types.FunctionType | None:
    """The code that runs for this call. `max_pool2d` and its kin choose between two functions by a flag."""
    if type(function) is not types.FunctionType:
        return None
    if choice := boolean_dispatched.get(function):
        index, name = int(choice["index"]), str(choice["arg_name"])  # type: ignore[call-overload]
        flag = kwargs.get(name, args[index] if index < len(args) else choice["default"])
        function = choice["if_true" if flag else "if_false"] if type(flag) is bool else None
    return function if getattr(function, "__module__", None) in _HOMES else None


def _bound(function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


@functools.cache
def _template(function: types.FunctionType, count: int, names: tuple[str, ...]) -> _Handed | None:
    """None unless the function hands on exactly the call that it got."""
    if "handle_torch_function" not in function.__code__.co_names:
        return None
    scope = {**function.__globals__, **dict.fromkeys(_TESTS, lambda *_: True)}
    scope["handle_torch_function"] = lambda public, _, /, *args, **kwargs: _Handed(public, args, kwargs)
    twin = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    args, kwargs = tuple(map(_Given, range(count))), {name: _Given(name) for name in names}
    try:
        handed = twin(*args, **kwargs)
        is_same = _bound(function, handed.args, handed.kwargs) == _bound(function, args, kwargs)
    except (TypeError, ValueError, AttributeError):  # the arguments do not fit, or it looks at them first
        return None
    is_plain = all(type(each) in (_Given, *_LITERALS) for each in (*handed.args, *handed.kwargs.values()))
    return handed if is_same and is_plain else None


def as_fx_records(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Handed:
    """The same call, with its arguments by position and by keyword as a proxy would get them."""
    code = _implementation(function, args, kwargs)
    handed = code and _template(code, len(args), tuple(kwargs))
    if not handed or handed.function not in (function, code):
        return _Handed(function, args, kwargs)

    def value(item: Any) -> Any:
        if type(item) is not _Given:
            return item
        return args[item.key] if isinstance(item.key, int) else kwargs[item.key]

    keywords = {name: value(item) for name, item in handed.kwargs.items()}
    return _Handed(handed.function, tuple(map(value, handed.args)), keywords)


def without_defaults(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a person would write."""
    if (code := _implementation(function, args, kwargs)) is None:
        return kwargs
    defaults = {name: each.default for name, each in inspect.signature(code).parameters.items()}
    return {
        name: item
        for name, item in kwargs.items()
        if name not in defaults or type(item) is not type(defaults[name]) or item != defaults[name]
    }
