"""The names under which functions, classes and operators can be imported."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from astfx.torch_private import operators

PUBLIC_HOMES = {"_operator": "operator", "torch._ops": "torch.ops"}
_SHARED_GENERATORS = ("random", "numpy.random")  # their functions are methods of one hidden object


def torch_path(target: object) -> str | None:
    """The dotted name under which torch offers this object, if it does."""
    name, home = getattr(target, "__name__", None), getattr(target, "__module__", None) or ""
    if not isinstance(name, str):
        return None
    for private, public in PUBLIC_HOMES.items():
        home = home.replace(private, public)
    for module in (home, "torch", "torch.nn.functional", "torch.Tensor"):
        first, *rest = f"{module}.{name}".split(".")
        found: object = torch if first == "torch" else None
        for part in rest:
            found = getattr(found, part, None)
        if found is target:
            return f"{module}.{name}"
    return None


def locate(target: object) -> tuple[str, str] | None:
    """A module, and the dotted path in it that leads to this very object."""
    if isinstance(target, types.ModuleType):
        return target.__name__, ""
    for module, path in _guesses(target):
        found = sys.modules.get(module)
        with contextlib.suppress(AttributeError):
            found = functools.reduce(getattr, path.split("."), found)
            if found is target or (isinstance(found, (types.MethodType, types.BuiltinMethodType)) and found == target):
                return module, path
    return None


def _guesses(target: object) -> Iterator[tuple[str, str]]:
    if operators.as_operator(target) is target:
        yield "torch", f"ops.{target}"
    name = getattr(target, "__name__", None)
    if isinstance(target, torch.library.CustomOpDef):
        yield from _globals_holding(operators.defining_module(target), target)
    if not isinstance(name, str):
        return
    if path := torch_path(target):
        yield "torch", path.removeprefix("torch.")
    owner = getattr(target, "__self__", None)
    if isinstance(owner, type) and (place := locate(owner)):
        yield place[0], f"{place[1]}.{name}"
    home = getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")
    home, qualified = PUBLIC_HOMES.get(home, home), getattr(target, "__qualname__", name)
    for module in (home, *_SHARED_GENERATORS, "numpy", "types"):
        yield module, qualified
        yield module, name
    for layers in range(1, 4):  # the function that a decorator hides
        yield home, qualified + ".__wrapped__" * layers
    yield from _globals_holding(home, target)


def _globals_holding(module: str, target: object) -> Iterator[tuple[str, str]]:
    names = vars(sys.modules[module]) if module in sys.modules else {}
    return ((module, name) for name, value in list(names.items()) if value is target)


def resolve(module: str, path: str) -> Any:
    """The inverse of `locate`. Saved graphs name this function."""
    parts = path.split(".") if path else []
    match [module, *parts]:
        case ["torch", "ops", library, name, *_] if not hasattr(getattr(torch.ops, library), name):
            with contextlib.suppress(ImportError):
                importlib.import_module(library)  # one such as torchvision registers operators under its own name
    return functools.reduce(getattr, parts, importlib.import_module(module))
