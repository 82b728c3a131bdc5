"""How a function stored by `astfx rewrite` notices that a stock torch.fx tracer is calling it."""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar, cast

from astfx.runtime.active import ACTIVE
from astfx.value import Value

Function = TypeVar("Function", bound=Callable[..., Any])

_STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_FORWARD = "__astfx_forward__"


def traceable(fn: Function) -> Function:
    """Wrap a stored function so that it starts a trace of its own when it is handed a `torch.fx.Proxy`."""
    wrapper = functools.update_wrapper(_mirror(cast(FunctionType, fn)), fn)
    wrapper.__astfx_traceable__ = fn  # type: ignore[attr-defined]
    return cast(Function, wrapper)


def stored_function(wrapper: FunctionType) -> FunctionType | None:
    """The function behind `wrapper`, if `traceable` made that.

    The attribute alone does not tell, since `functools.wraps` copies it to the wrapper of every decorator above.
    """
    return wrapper.__dict__.get("__astfx_traceable__") if wrapper.__code__.co_freevars == (_FORWARD,) else None


def flattened(code: CodeType) -> CodeType:
    """`code` taking each parameter by position, `*args` and `**kwargs` as one value each."""
    count = len(_parameters(code))
    return code.replace(co_argcount=count, co_posonlyargcount=0, co_kwonlyargcount=0, co_flags=code.co_flags & ~_STARS)


def _call(fn: Callable[..., Any], args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
    proxy = getattr(sys.modules.get("torch.fx"), "Proxy", None)
    if proxy is not None and ACTIVE.get() is None and _holds(proxy, [*args, *kwargs.values()]):
        return importlib.import_module("astfx.capture.driver.nested_trace").call_under_stock_tracer(fn, args, kwargs)
    return fn(*args, **kwargs)


def _mirror(fn: FunctionType) -> Callable[..., Any]:
    """A wrapper with the very parameters, file, first line and globals of `fn`, which decorators above it inspect.

    Also, torch.fx reads the signature of the function under a root's wrappers. If that has stars or keyword-only
    parameters, it flattens the outermost wrapper's code to match, which breaks a wrapper of `(*args, **kwargs)`.
    """
    code = fn.__code__
    names = _parameters(code)
    positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    has_args, has_kwargs = code.co_flags & inspect.CO_VARARGS, code.co_flags & inspect.CO_VARKEYWORDS

    def forward(*values: Value) -> Value:
        args = values[named] if has_args else ()
        kwargs = values[-1] if has_kwargs else {}
        if type(args) is tuple and type(kwargs) is dict:
            keywords = dict(zip(names[positional:named], values[positional:named]), **kwargs)
            return _call(fn, values[:positional] + args, keywords)
        # One Proxy stands for all of `*args` or `**kwargs`, so `fn` has to be flattened in the same way.
        flat = FunctionType(flattened(code), fn.__globals__, fn.__name__, None, fn.__closure__)
        flat.__astfx_flattened__ = fn  # type: ignore[attr-defined]
        return _call(flat, values, {})

    signature = list(names[:named])
    if has_args or code.co_kwonlyargcount:
        signature.insert(positional, f"*{names[named]}" if has_args else "*")
    if has_kwargs:
        signature.append(f"**{names[-1]}")
    if code.co_posonlyargcount:
        signature.insert(code.co_posonlyargcount, "/")
    mirrored = _forwarding_code(", ".join(signature), ", ".join(names)).replace(
        co_filename=code.co_filename, co_firstlineno=code.co_firstlineno, co_name=code.co_name
    )
    wrapper = FunctionType(mirrored, fn.__globals__, fn.__name__, fn.__defaults__, (CellType(forward),))
    wrapper.__kwdefaults__ = fn.__kwdefaults__
    return wrapper


@functools.lru_cache(maxsize=256)
def _forwarding_code(signature: str, arguments: str) -> CodeType:
    tree = ast.parse(f"lambda {_FORWARD}: lambda {signature}: {_FORWARD}({arguments})", mode="eval")
    for node in ast.walk(tree):  # these columns would mean nothing on the user's line in a traceback
        node.col_offset = node.end_col_offset = -1  # type: ignore[attr-defined]
    code: CodeType = eval(compile(tree, "<astfx>", "eval"), {})(None).__code__
    return code


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _STARS).bit_count()]


def _holds(kind: type, pending: list[Value]) -> bool:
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
