"""The arguments of one call."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from astfx import structures


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        named = (f"{name}={_summary(value)}" for name, value in self.kwargs.items())
        return f"({', '.join([*map(_summary, self.args), *named])})"

    def named(self) -> dict[str, Any]:
        """Each argument under the name that reports give it."""
        return {f"argument {name}": value for name, value in (*enumerate(self.args), *self.kwargs.items())}

    def tensors(self) -> list[torch.Tensor]:
        """The tensors in the arguments at any depth, each once."""
        return list({id(each): each for each in structures.walk(self) if isinstance(each, torch.Tensor)}.values())


class Trial(NamedTuple):
    """A call, and how it is made."""

    label: str
    call: Call
    made_up: bool = True
    """Nobody asked for this call, so the model need not accept it, and the graph may refuse it."""
    grad_mode: bool | None = None
    """None leaves the mode as the caller has it."""


def example_call(args: Any, kwargs: Any) -> Call:
    if args is not None and type(args) not in (tuple, list):
        raise TypeError(
            f"example_args must be a tuple of arguments, not a {type(args).__name__}; for one argument write (x,)"
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"example_kwargs must be a dict, not a {type(kwargs).__name__}")
    return Call(tuple(args or ()), dict(kwargs or {}))


def given_calls(calls: Any) -> list[Call]:
    """The `calls` of `verify`."""
    if isinstance(calls, (torch.Tensor, Mapping, str)) or hasattr(calls, "kwargs") or not hasattr(calls, "__iter__"):
        raise TypeError(f"calls must be a list of calls, not a {type(calls).__name__}; for one call write [(x,)]")
    return [_as_call(given, index) for index, given in enumerate(calls)]


def _as_call(given: Any, index: int) -> Call:
    if isinstance(getattr(given, "args", None), (tuple, list)) and isinstance(getattr(given, "kwargs", None), Mapping):
        return Call(tuple(given.args), dict(given.kwargs))
    if type(given) is tuple:
        return Call(given, {})
    if isinstance(given, Mapping) and all(isinstance(key, str) for key in given):
        return Call((), dict(given))
    raise TypeError(
        f"calls[{index}] must be a tuple of arguments, a dict of keyword arguments, or an object with .args and "
        f".kwargs, not a {type(given).__name__}; for one argument write (x,)"
    )


class _Summary(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, torch.Tensor):
            return f"{str(x.dtype).removeprefix('torch.')}{'[nested]' if x.is_nested else list(x.shape)}"
        is_plain = structures.is_atom(x) or type(x) in (tuple, list, dict)
        return super().repr1(x, level) if is_plain else type(x).__name__


_summary = _Summary().repr
