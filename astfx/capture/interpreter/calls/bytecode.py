"""What a function that is not traced may change, as far as its instructions show."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from astfx.capture.state import objects
from astfx.rewriting.compiling import all_codes

_MUTATORS = frozenset(
    "append appendleft extend extendleft insert pop popleft popitem remove discard clear update setdefault add "
    "sort reverse rotate move_to_end difference_update intersection_update symmetric_difference_update".split()
)
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")


class Writes(NamedTuple):
    named: frozenset[str]
    attributes: frozenset[str]
    globals: frozenset[str]
    changes_contents: bool


@functools.lru_cache(maxsize=1024)
def writes_of(outermost: types.CodeType) -> Writes:
    """For one function, with those that it defines."""
    steps = [step for code in all_codes(outermost) for step in dis.get_instructions(code)]
    named = frozenset(name for code in all_codes(outermost) for name in code.co_names)
    return Writes(
        named,
        frozenset(step.argval for step in steps if step.opname == "STORE_ATTR"),
        frozenset(step.argval for step in steps if step.opname == "STORE_GLOBAL"),
        bool(named & _MUTATORS) or any(step.opname in _ITEM_STORES for step in steps),
    )


def reached_from(entry: types.FunctionType, classes: Iterable[type]) -> list[types.FunctionType]:
    """The function, what it wraps, and what it names among these classes' methods and its module's functions."""
    found, classes = [entry], list(classes)
    for function in found:
        scope, named = function.__globals__, writes_of(function.__code__).named
        methods = [method for cls in classes for name in named for method in _definitions(cls, name)]
        helpers = [each for each in map(scope.get, named) if getattr(_unwrapped(each), "__globals__", None) is scope]
        for callee in (vars(function).get("__wrapped__"), *methods, *helpers):
            if inspect.isfunction(callee) and callee not in found and not objects.is_torchs(callee):
                found.append(callee)
    return [function for function in found if objects.package_of(function) != "torch"]


def _definitions(cls: type, name: str) -> list[Any]:
    """Those of the bases too, which `super()` leads to."""
    found = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
    return [each.fget if isinstance(each, property) else getattr(each, "__func__", each) for each in found]


def _unwrapped(value: Any) -> Any:
    return inspect.unwrap(value) if inspect.isfunction(value) else None
