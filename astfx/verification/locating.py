"""Finds the line of the model at which it and the graph part.

Both are run again while each tensor that they compute is noted by a fingerprint. From the value that differs, the
search goes back through the model's operations for as long as the graph has no tensor like their results. The earliest
of those had operands that the graph has too, so that is where the two part. Nothing here needs the graph's nodes.
"""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from astfx import structures
from astfx.errors import Location
from astfx.verification import origins, values


class Site(NamedTuple):
    module: str | None = None
    location: Location | None = None


class _Fingerprint(NamedTuple):
    form: tuple[Any, ...]
    weighted_sum: float
    norm: float

    def matches(self, other: _Fingerprint) -> bool:
        return abs(self.weighted_sum - other.weighted_sum) <= 1e-5 * self.norm


class _Operation(NamedTuple):
    site: Site
    operands: list[_Fingerprint]
    results: list[_Fingerprint]


def _fingerprints(value: Any) -> list[_Fingerprint]:
    found = []
    for tensor in (each for each in structures.leaves(value) if isinstance(each, Tensor)):
        try:
            flat = values.dense(tensor).flatten().cpu()
            flat = (flat.real + flat.imag if flat.is_complex() else flat).double().nan_to_num(0.5, 1.5, -2.5)
            total, norm = (flat * torch.arange(len(flat), device="cpu").cos()).sum().item(), flat.norm().item()
            found.append(
                _Fingerprint((tensor.shape, tensor.dtype), *((total, norm) if math.isfinite(norm) else (0, 0)))
            )
        except (RuntimeError, ValueError):  # it has no numbers to read, as on the meta device or under `vmap`
            continue
    return found


def site_of(frames: Iterable[tuple[FrameType, int]], root: nn.Module | None) -> Site:
    """The innermost of the model's modules and lines among these frames, which go from the inside out."""
    paths = {} if root is None else {id(module): path for path, module in root.named_modules()}
    return _site(frames, paths)


def _site(frames: Iterable[tuple[FrameType, int]], paths: dict[int, str]) -> Site:
    module = location = None
    for frame, line in frames:
        if frame.f_globals.get("__name__") == "astfx.verification.observation":  # the call was made here
            break
        if location is None and origins.is_models(frame):
            location = origins.location_of(frame, line)
        if module is None and "self" in frame.f_code.co_varnames[:1]:
            module = paths.get(id(frame.f_locals.get("self")))
    return Site(module, location)


class Recording(TorchFunctionMode):
    """Notes each of torch's operations in the block. `root` gives the modules their names."""

    def __init__(self, root: nn.Module | None = None) -> None:
        super().__init__()
        self._paths = {} if root is None else {id(module): path for path, module in root.named_modules()}
        self.operations: list[_Operation] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _fingerprints((args, kwargs))
        result = func(*args, **kwargs or {})
        made = args[:1] if func is Tensor.__setitem__ else result
        tracked = [each.requires_grad for each in structures.leaves(made) if isinstance(each, Tensor)]
        if results := _fingerprints(made):
            # A lost or an extra `detach` changes no number.
            results += [each._replace(form=(*each.form, flag)) for each, flag in zip(results, tracked)]
            self.operations.append(_Operation(_site(_stack(), self._paths), operands, results))
        return result


def _stack() -> Iterable[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back


def parting(model: Recording, graph: Recording, differing: list[Tensor]) -> Site:
    """`differing` has the model's tensors that the graph got wrong, where those are known."""
    known = defaultdict(list)
    for operation in graph.operations:
        for each in (*operation.operands, *operation.results):
            known[each.form].append(each)

    def is_unmatched(operation: _Operation) -> bool:
        return not all(any(map(each.matches, known[each.form])) for each in operation.results)

    wanted, earliest, last = set(_fingerprints(differing)), None, None
    for operation in reversed(model.operations):
        if wanted.intersection(operation.results):
            wanted.difference_update(operation.results)
            last = last or operation
            if is_unmatched(operation) and known:
                earliest = operation
                wanted.update(operation.operands)
    anywhere = next(filter(is_unmatched, model.operations), None) if known else None
    found = earliest or anywhere or last
    return found.site if found else Site()
