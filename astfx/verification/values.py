"""Comparing two values: each is flattened into its leaves by path, and the leaves are compared."""

from __future__ import annotations

import logging
import math
import pickle
import random
import re
import reprlib
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from astfx import structures

Leaves = dict[str, Any]

# A graph runs the model's own kernels, so most results agree to the last bit. These leave room for the same sums in
# another order, as when a library picks another attention kernel while it is traced.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# Another runtime has kernels of its own, and ONNX holds Python's floats as float32.
_WIDE_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_SAMPLE = 4096  # how many elements tell a tensor's typical magnitude
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}
_NEVER_ENTERED = (nn.Module, logging.Logger, logging.Handler, types.ModuleType)


@dataclass(frozen=True)
class Criteria:
    """What counts as agreeing."""

    tolerance: float | None = None
    """The error allowed, relative to an element's magnitude plus its tensor's typical one. None goes by the dtype."""
    results_only: bool = False
    """Only the tensors of the result count, in order, and whether the call raises. This suits an exported model."""
    exact: bool = False
    """Python's floats and all messages of exceptions must be equal, whatever the model raised them for."""
    exported: bool = False
    """With `results_only`: the result's plain numbers count as tensors, and the tolerances allow for other kernels.
    A tensor on the meta device stands for numbers that were drawn at random, so only its dtype and rank count."""

    def tolerance_for(self, dtype: torch.dtype) -> float:
        by_dtype = _WIDE_TOLERANCES if self.exported else _TOLERANCES
        return by_dtype.get(dtype, 0.0) if self.tolerance is None else self.tolerance


DEFAULT = Criteria()
_IDENTICAL = Criteria(tolerance=0.0, exact=True)

_APPROXIMATED = 3e-7  # onnxruntime's sigmoid and tanh are this close, but not in proportion, so 1e-9 may come out as 0


class Mismatch(NamedTuple):
    what: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.what} differs from eager" + (f": {self.detail}" if self.detail else "")


class _Text(str):
    """A leaf that describes something, and is shown without quotes."""

    __repr__ = str.__str__


class _Part(NamedTuple):
    path: str
    value: Any


def frozen(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def itself(tensor: Tensor) -> Tensor:
    return tensor


def flatten(named: Mapping[str, Any], keep: Callable[[Tensor], Tensor] = frozen) -> Leaves:
    """All that can be seen of these values: their types, their leaves, and which of their parts are one object.

    `keep` gives what stands for a tensor. By default that is a copy, so later changes do not show in it.
    """
    leaves: Leaves = {}
    first_seen: dict[int, _Part] = {}

    def inside(part: _Part) -> list[_Part]:
        path, value = part
        if part is root:
            return [_Part(*item) for item in named.items()]
        if isinstance(value, type) or structures.is_atom(value):
            leaves.update({f"the type of {path}": type(value), path: value})
            return []
        leaves[f"the type of {path}"] = type(value)
        if isinstance(value, (Tensor, np.ndarray)) or structures.is_record(value):
            if (first := first_seen.setdefault(id(value), part)) is not part:
                leaves[f"the identity of {path}"] = _Text(f"the same object as {first.path}")
                return []
            leaves[f"the identity of {path}"] = _Text("an object of its own")
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            leaves.update({path: keep(value), f"{path}.requires_grad": value.requires_grad})
            return []
        return [_Part(path + step, item) for step, item in _children(value)]

    root = _Part("", None)
    for _ in structures.walk(root, inside):  # `inside` does the work
        pass
    return leaves


def root_path(leaves: Leaves) -> str:
    """The name under which the value was flattened."""
    return next(iter(leaves)).removeprefix("the type of ")


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    """The step from a value to each of its parts, and that part."""
    if isinstance(value, _NEVER_ENTERED) or (callable(value) and not structures.is_record(value)):
        return
    if (state := generator_state(value)) is not None:
        yield " (its state)", state if isinstance(state, Tensor) else hash(pickle.dumps(state))
    elif isinstance(value, np.ndarray):
        is_numeric = value.dtype.kind in "biufc" and value.dtype.isnative and value.dtype.char not in "gG"
        yield "[...]", torch.from_numpy(np.array(value, order="C")) if is_numeric else value.tolist()
    elif isinstance(value, (tuple, frozenset)) or structures.is_record(value):
        yield from _items(value)
        yield from ((f".{name}", item) for name, item in sorted(structures.attributes(value).items()))
    elif parts := structures.parts(value):
        yield from ((f"[{index}]", item) for index, item in enumerate(parts))
    else:
        yield "", _Text(_text_of(value))
        yield from ((f".{name}", item) for name, item in structures.own_dict(value).items())


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    items = structures.contents(value)
    if items is None:
        return
    if isinstance(value, dict):
        keys = [_text_of(key) for key, _ in items]
        yield ".keys()", _Text(f"[{', '.join(keys)}]")
        # Different keys may read alike, as objects without a `repr` of their own do.
        steps = keys if len(set(keys)) == len(keys) else [f"{key} #{index}" for index, key in enumerate(keys)]
        yield from ((f"[{step}]", item) for step, (_, item) in zip(steps, items))
        return
    yield ".__len__()", len(items)
    ordered = sorted(items, key=_text_of) if isinstance(value, (set, frozenset)) else items
    yield from ((f"[{index}]", item) for index, item in enumerate(ordered))


def _text_of(value: Any) -> str:
    return normalized(repr(value))


def normalized(text: str) -> str:
    """Without what a `repr` tells beyond the value: an object's address, and the name of a tensor's `grad_fn`."""
    return re.sub(r" at 0x\w+|(?<=grad_fn=<)\w+", "", text)


def generator_state(value: Any) -> Any:
    """The state of a random generator of torch, Python or NumPy, or None for any other object."""
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if isinstance(value, random.Random) and type(value) is not random.SystemRandom else None


def difference(found: Any, expected: Any, criteria: Criteria = DEFAULT) -> str:
    """The first way in which a result differs from eager's, or ""."""
    ours, theirs = (flatten({"the result": each}) for each in (found, expected))
    if criteria.results_only:
        ours, theirs = tensors_in_order(ours, criteria), tensors_in_order(theirs, criteria)
    return str(first_mismatch(ours, theirs, criteria) or "")


def tensors_in_order(leaves: Leaves, criteria: Criteria) -> Leaves:
    """A result without its containers and plain values. A tensor that it holds twice counts twice."""
    numbers = {path for path, leaf in leaves.items() if type(leaf) in _DTYPES and f"the type of {path}" in leaves}

    def counts(path: str) -> bool:
        return isinstance(leaves[path], Tensor) or (criteria.exported and path in numbers)

    tensors = []
    for path, leaf in leaves.items():
        if isinstance(leaf, _Text) and path.startswith("the identity of "):
            first = leaf.removeprefix("the same object as ")
            inner = (key for key in leaves if key == first or key.startswith((f"{first}[", f"{first}.")))
            tensors += [leaves[key] for key in inner if counts(key)] if first != leaf else []
        elif counts(path):
            tensors.append(leaf)
    numbered = {f"tensor {index} of the result": tensor for index, tensor in enumerate(tensors)}
    return {"the number of tensors in the result": len(tensors), **numbered}


def _as_tensor(number: Any, other: Any) -> Tensor:
    """A Python float is a double in a file. It has mostly come from float32, and so it is compared as one."""
    if isinstance(number, Tensor):
        return number.float() if type(other) is float and number.dtype == torch.float64 else number
    fits = type(number) is not int or abs(number) < 2**63
    return torch.tensor(number if fits else float(number), dtype=_DTYPES[type(number) if fits else float], device="cpu")


def first_mismatch(found: Leaves, expected: Leaves, criteria: Criteria, scale: float = 0.0) -> Mismatch | None:
    """`scale` is a magnitude beside which rounding errors are small, also in a tensor that is itself smaller."""
    for path in expected | found:
        if path not in found or path not in expected:
            has, leaf = ("the graph", found[path]) if path in found else ("the model", expected[path])
            return Mismatch(path, f"only {has} has it ({_shown(leaf)})")
        if detail := _leaf_difference(found[path], expected[path], criteria, scale):
            return Mismatch(path, detail)
    return None


def are_identical(first: Leaves, second: Leaves) -> bool:
    return first_mismatch(first, second, _IDENTICAL) is None


def is_identical(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, this takes NaNs, and sparse and meta tensors."""
    if nn.parameter.is_lazy(first) or nn.parameter.is_lazy(second):
        return first is second
    return not _tensor_difference(first, second, _IDENTICAL, 0.0)


def _shown(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return "a tensor"
    return leaf.__qualname__ if isinstance(leaf, type) else repr(leaf)[:200] if type(leaf) is _Text else _short(leaf)


_shortener = reprlib.Repr()
_shortener.maxstring = _shortener.maxother = 200
_short = _shortener.repr


def _contrast(found: Any, expected: Any) -> str:
    return f"the graph has {_shown(found)} where the model has {_shown(expected)}"


def _leaf_difference(found: Any, expected: Any, criteria: Criteria, scale: float) -> str:
    if found is expected:
        return ""
    if criteria.exported and all(isinstance(each, Tensor) or type(each) in _DTYPES for each in (found, expected)):
        found, expected = _as_tensor(found, expected), _as_tensor(expected, found)
    if isinstance(found, Tensor) and isinstance(expected, Tensor):
        return _tensor_difference(found, expected, criteria, scale)
    if type(found) is not type(expected):
        return _contrast(found, expected)
    if isinstance(expected, (float, np.floating)) and not criteria.exact:  # it may have come from a float32 tensor
        if math.isclose(found, expected, rel_tol=criteria.tolerance_for(torch.float32)):
            return ""
    if isinstance(expected, (float, complex, np.inexact)):  # the text tells NaNs for equal, and the two zeros apart
        return "" if repr(found) == repr(expected) else _contrast(found, expected)
    return "" if found == expected else _contrast(found, expected)


def dense(tensor: Tensor) -> Tensor:
    """The numbers of any kind of tensor, as an ordinary one."""
    tensor = tensor.detach()
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return tensor.float() if tensor.is_floating_point() and tensor.dtype not in _TOLERANCES else tensor


def _form(tensor: Tensor) -> dict[str, Any]:
    shape = [list(part.shape) for part in tensor.unbind()] if tensor.is_nested else list(tensor.shape)
    return {"shape": shape, "dtype": tensor.dtype, "device": tensor.device, "layout": tensor.layout}


def typical_magnitude(tensor: Tensor) -> float:
    """The median of the finite magnitudes other than zero. A mean would let one masked score of -1e9 excuse all."""
    flat = dense(tensor).flatten()
    if flat.is_meta or not (flat.is_floating_point() or flat.is_complex()):
        return 0.0
    sizes = flat[:: len(flat) // _SAMPLE | 1].abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return sizes.median().item() if len(sizes) else 0.0


def _tensor_difference(found: Tensor, expected: Tensor, criteria: Criteria, scale: float) -> str:
    if criteria.exported and found.is_meta and (found.dtype, found.dim()) == (expected.dtype, expected.dim()):
        return ""
    for (aspect, ours), theirs in zip(_form(found).items(), _form(expected).values()):
        if ours != theirs:
            return f"the graph's {aspect} is {ours} and the model's is {theirs}"
    if expected.is_meta:
        return ""
    found, expected = dense(found), dense(expected)
    if torch.equal(found, expected):
        return ""
    if expected.is_floating_point() or expected.is_complex():
        tolerance = criteria.tolerance_for(expected.real.dtype)
        floor = tolerance and tolerance * max(scale, typical_magnitude(expected))
        if criteria.exported and expected.real.dtype == torch.float32:
            floor = max(floor, _APPROXIMATED)
        wide = torch.promote_types(expected.dtype, torch.float32)
        wrong = ~torch.isclose(found.to(wide), expected.to(wide), rtol=tolerance, atol=floor, equal_nan=True)
    else:
        wrong = found != expected
    if not (count := int(wrong.sum())):
        return ""
    index = tuple(map(int, np.unravel_index(int(wrong.flatten().byte().argmax()), tuple(wrong.shape))))
    contrast = _contrast(found[index].item(), expected[index].item())
    return f"in {count} of {wrong.numel()} elements; at {list(index)} {contrast}" if index else contrast
