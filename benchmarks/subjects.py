"""What a recipe builds: a model, and the calls to make on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)


class Subject(NamedTuple):
    model: nn.Module
    calls: list[Call]  # a tracer may see the first; the others differ from it in sizes and masks


def call(*args: Any, **kwargs: Any) -> Call:
    return Call(args, kwargs)


def random_calls(*shapes: tuple[int, ...]) -> list[Call]:
    return [call(torch.rand(shape)) for shape in shapes]
