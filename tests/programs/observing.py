"""Calls a program on fixed inputs, and notes everything that a caller could see."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import io
import math
import operator
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from tests.programs import grammar

CALLS = 6
"""The first call is the example, and the second repeats it. Only the last differs from it in what may be guarded."""


class Run(NamedTuple):
    error: Exception | None
    seen: dict[str, Any]


def seed_draws(value: int) -> None:
    torch.default_generator.manual_seed(value)
    random.seed(value)


def arguments(seed: int, index: int) -> tuple[Any, ...]:
    """Fresh values for `x, y, n, flag, mask, log`."""
    index = 0 if index == 1 else index
    choices, numbers = random.Random(seed * CALLS + index), torch.Generator().manual_seed(seed * CALLS + index)
    rows, is_last = choices.randint(2, 5), index == CALLS - 1
    x, y, mask = (torch.randn(rows, 3, generator=numbers) + choices.choice((-0.7, 0.7)) for _ in range(3))
    flag, has_mask = (seed % 2 == 0) != is_last, (seed % 4 < 2) != is_last
    return x, y, choices.randint(0, 4), flag, mask if has_mask else None, [7]


def state(owner: Any, model: Any) -> dict[str, Any]:
    """A graph keeps the attributes that it writes. The others stay on the model."""
    seen = {}
    for path in grammar.STATE if isinstance(model, nn.Module) else ():
        for holder in (model, owner):
            with contextlib.suppress(AttributeError):
                seen.update(leaves(operator.attrgetter(path)(holder), f"self.{path}", {}))
    return seen


def run(function: Callable[..., Any], owner: Any, model: Any, seed: int, index: int) -> Run:
    """One call. `owner` has the state and the parameters that `function` uses."""
    given, printed = arguments(seed, index), io.StringIO()
    error = result = None
    seed_draws(index)
    with torch.enable_grad(), contextlib.redirect_stdout(printed):
        try:
            result = function(*given)
        except Exception as raised:
            error = raised
        seen = {"grad mode": torch.is_grad_enabled()}
    tensors: dict[int, tuple[str, torch.Tensor]] = {}
    seen.update(leaves(given, "arguments", tensors))
    seen.update(leaves(result, "result", tensors))
    seen.update(state(owner, model), printed=printed.getvalue(), draws=(torch.rand(()).item(), random.random()))
    if is_planned(error):
        seen["message"] = str(error)
    seen.update(_gradients(owner, [tensor for _, tensor in tensors.values() if tensor.requires_grad]))
    return Run(error, seen)


def is_planned(error: Exception | None) -> bool:
    """Whether a `raise` or an `assert` of the program made this error, rather than an operation that failed."""
    return error is not None and "planned" in str(error)


def difference(expected: dict[str, Any], found: dict[str, Any]) -> str:
    """The first thing that differs, or the empty string."""
    for key in {**expected, **found}:
        wanted, got = expected.get(key, "<absent>"), found.get(key, "<absent>")
        if not _same(wanted, got):
            return " ".join(f"{key}: expected {wanted!r}, got {got!r}".split())
    return ""


def leaves(value: Any, path: str, tensors: dict[int, tuple[str, torch.Tensor]]) -> Iterator[tuple[str, Any]]:
    yield f"type of {path}", type(value).__name__
    if isinstance(value, torch.Tensor):
        yield path, value.detach().clone()
        yield f"{path}.requires_grad", value.requires_grad
        yield f"first alias of {path}", tensors.setdefault(id(value), (path, value))[0]
    elif isinstance(value, (list, tuple, dict)) or dataclasses.is_dataclass(value):
        parts = vars(value) if dataclasses.is_dataclass(value) else value
        parts = parts if isinstance(parts, dict) else dict(enumerate(parts))
        yield f"keys of {path}", list(parts)
        for key, part in parts.items():
            yield from leaves(part, f"{path}[{key!r}]", tensors)
    else:
        yield path, value.__qualname__ if inspect.isroutine(value) else value


def _gradients(owner: Any, results: list[torch.Tensor]) -> dict[str, Any]:
    parameters = dict(owner.named_parameters()) if isinstance(owner, nn.Module) else {}
    if not results or not parameters:
        return {}
    try:
        loss = sum(result.sin().sum() for result in results)
        gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    except RuntimeError:  # an in-place write spoiled a value that backward needs
        return {"backward": "raises"}
    return {f"gradient of {name}": gradient for name, gradient in zip(parameters, gradients) if gradient is not None}


def _same(wanted: Any, got: Any) -> bool:
    if type(wanted) is not type(got):
        return False
    if isinstance(wanted, torch.Tensor):
        alike = wanted.shape == got.shape and wanted.dtype == got.dtype
        return alike and torch.allclose(wanted, got, rtol=1e-4, atol=1e-5, equal_nan=True)
    return wanted == got or (isinstance(wanted, float) and math.isnan(wanted) and math.isnan(got))
