"""The functions that are traced. Each applies an operator and branches on questions about its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from benchmarks.operators.cases import Case, fill

ASPECTS = ("type", "rank", "length", "dtype", "device")
TYPES = (Tensor, tuple, list, bool, int, float, complex)
MAX_ITEMS = 4


class Question(NamedTuple):
    """Whether an aspect of the result, or of the item of it that `path` leads to, is `value`."""

    aspect: str
    path: tuple[int, ...]
    value: Any

    def __str__(self) -> str:
        part = "r" + "".join(f"[{index}]" for index in self.path)
        if self.aspect == "type":
            return f"isinstance({part}, {self.value.__name__})"
        read = {"rank": f"{part}.ndim", "length": f"len({part})"}.get(self.aspect, f"{part}.{self.aspect}")
        return f"{read} == {self.value}"


def questions_about(result: Any, path: tuple[int, ...] = ()) -> Iterator[Question]:
    for kind in TYPES:
        yield Question("type", path, kind)
    if isinstance(result, Tensor):
        yield Question("rank", path, result.ndim)
        yield Question("dtype", path, result.dtype)
        yield Question("device", path, result.device)
        if result.ndim:
            yield Question("length", path, len(result))
    elif isinstance(result, (tuple, list)):
        yield Question("length", path, len(result))
        for index, item in enumerate(result[:MAX_ITEMS]):
            yield from questions_about(item, (*path, index))


def apply(case: Case, tensors: Sequence[Tensor]) -> Any:
    args = fill(case.args, tensors)
    kwargs = {name: fill(value, tensors) for name, value in case.kwargs.items()}
    if not isinstance(case.target, str):
        return case.target(*args, **kwargs)
    if callable(getattr(Tensor, case.target)):
        return getattr(args[0], case.target)(*args[1:], **kwargs)
    return getattr(args[0], case.target)


def answers(result: Any, questions: Sequence[Question]) -> list[bool]:
    found = []
    for aspect, path, value in questions:
        part = result
        for index in path:
            part = part[index]
        if aspect == "type":
            holds = isinstance(part, value)
        elif aspect == "rank":
            holds = part.ndim == value
        elif aspect == "length":
            holds = len(part) == value
        elif aspect == "dtype":
            holds = part.dtype == value
        else:
            holds = part.device == value
        # Returning the test would only record it. A branch makes the tracer settle it from what it has inferred.
        found.append(True if holds else False)
    return found


def probe(case: Case, questions: Sequence[Question]) -> Callable[..., list[bool]]:
    def function(*tensors: Tensor) -> list[bool]:
        return answers(apply(case, tensors), questions)

    return function
