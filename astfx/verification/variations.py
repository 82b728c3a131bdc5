"""Calls that are made up from the example: other values, other signs and other sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from astfx.verification.calls import Call, Trial

Axes = frozenset[tuple[int, int]]
"""Axes that change together, each as the number of a tensor and its position there."""

_FEW_ELEMENTS = 2**16  # a made-up call may always be this large, and otherwise a few times the example
_LONG = 2048  # the same for the length of one axis


class Variations:
    """`copy(call, memo)` copies a call with some of its tensors replaced, as `copy.deepcopy` does."""

    def __init__(self, example: Call, copy: Callable[[Call, dict[int, Any]], Call]) -> None:
        self._example, self._copy = example, copy
        self._tensors = [each for each in example.tensors() if _is_ordinary(each)]
        self._noise = torch.Generator().manual_seed(0)

    def of_values(self) -> Iterator[Trial]:
        """The most telling come first."""
        if not any(map(_has_numbers, self._tensors)):
            return
        yield self._mapped("other values", self._resampled)
        if masks := [id(each) for each in self._full_masks()]:
            yield self._mapped("a padded mask", lambda x: _padded(x) if id(x) in masks else x)
        if floats := [each for each in self._tensors if each.is_floating_point()]:
            yield self._scaled("the opposite signs", -1)
            yield self._on_floats("larger values of both signs", lambda x: self._normal(x) * 10 * _magnitude(x))
            yield self._on_floats("small positive values", lambda x: self._normal(x).abs() * 0.01)
            yield self._on_floats("large positive values", lambda x: self._normal(x).abs() * 100 + 10)
            yield self._scaled("zeros", 0)
        if len(floats) > 1:
            yield self._mapped("one input negated", lambda x: _keeping_gaps(x, -x) if x is floats[0] else x)
        yield self._mapped("yet other values", self._resampled)

    def of_numbers(self) -> Iterator[Trial]:
        """Python's own numbers among the arguments."""
        for label, step in (("smaller numbers", -1), ("larger numbers", 1)):

            def moved(value: Any, step: int = step) -> Any:
                if type(value) is int:
                    return value + step if value + step > 0 or value < 0 else value
                return value * 1.5**step if type(value) is float else value

            yield from self._with_arguments(label, moved)

    def of_grad_modes(self) -> Iterator[Trial]:
        if any(each.is_floating_point() and not each.requires_grad for each in self._tensors):
            yield self._mapped("inputs that need gradients", lambda x: x, gradients=True)._replace(grad_mode=True)
        is_on = torch.is_grad_enabled()
        yield Trial(f"gradients {'off' if is_on else 'on'}", self._example, grad_mode=not is_on)

    def of_sizes(self) -> Iterator[Trial]:
        """Each group of axes a little longer, then much shorter, then much longer."""
        groups = self._groups()
        for resize in (lambda size: size + 1, lambda size: 1 if size <= 8 else size // 2, lambda size: 2 * size + 2):
            for axes, size in groups.items():
                yield from self._resized(axes, size, resize(size))

    def far_afield(self, thresholds: Sequence[float]) -> Iterator[Trial]:
        """Calls for reaching the arms that the others miss. `thresholds` are the numbers that the graph tests for."""
        has_floats = any(each.is_floating_point() and _has_numbers(each) for each in self._tensors)
        for threshold in thresholds:
            for value in dict.fromkeys([threshold * 2, threshold, threshold / 2] if has_floats and threshold else []):
                yield self._around(value)
            if type(threshold) is int and threshold > 1:
                for (axes, size), length in itertools.product(self._groups().items(), (threshold, threshold + 1)):
                    yield from self._resized(axes, size, length)
            if type(threshold) is int and 1 < threshold <= _LONG:  # the number may be a size, or a count of steps
                yield from self._with_arguments(f"the number {threshold + 1}", _replacing(int, threshold + 1))
        yield from self._with_arguments("the opposite flags", lambda x: not x if type(x) is bool else x)
        if not all(each.is_floating_point() for each in self._tensors):
            yield self._mapped("the least integers", lambda x: _filled(x, torch.amin))
            yield self._mapped("the greatest integers", lambda x: _filled(x, torch.amax))
        if has_floats:
            yield from map(self._around, (1.0, -1.0, 0.1, -0.1, 10.0, -10.0, 1e4, -1e4, 1e-6))
            yield self._on_floats("NaNs", lambda x: torch.full_like(x, torch.nan))
            yield self._on_floats("infinities", lambda x: torch.full_like(x, torch.inf))

    def _full_masks(self) -> list[Tensor]:
        """Masks that are all ones, which their own range would never vary. Other integers might not be valid as 0."""
        named = [id(value) for name, value in self._example.kwargs.items() if name.endswith("mask")]
        masks = [each for each in self._tensors if each.dtype is torch.bool or id(each) in named]
        return [each for each in masks if _has_numbers(each) and each.dim() and each.size(-1) > 1 and (each == 1).all()]

    def _mapped(self, label: str, convert: Callable[[Tensor], Tensor], gradients: bool = False) -> Trial:
        memo = {}
        with torch.inference_mode(False):
            for tensor in self._tensors:
                with torch.no_grad():
                    made = convert(tensor).to(tensor.dtype).clone()
                memo[id(tensor)] = made.requires_grad_(tensor.requires_grad or (gradients and made.is_floating_point()))
        return Trial(label, self._copy(self._example, memo))

    def _on_floats(self, label: str, convert: Callable[[Tensor], Tensor]) -> Trial:
        def converted(tensor: Tensor) -> Tensor:
            return _keeping_gaps(tensor, convert(tensor)) if tensor.is_floating_point() and tensor.numel() else tensor

        return self._mapped(label, lambda tensor: converted(tensor) if _has_numbers(tensor) else tensor)

    def _scaled(self, label: str, factor: float) -> Trial:
        return self._on_floats(label, lambda x: x * factor)

    def _around(self, value: float) -> Trial:
        return self._on_floats(f"values around {value:g}", lambda x: (1 + self._normal(x) / 20) * value)

    def _with_arguments(self, label: str, convert: Callable[[Any], Any]) -> Iterator[Trial]:
        args, kwargs = self._example
        call = Call(tuple(map(convert, args)), {name: convert(value) for name, value in kwargs.items()})
        if any(new is not old for new, old in zip(call.named().values(), self._example.named().values())):
            yield Trial(label, call)

    def _normal(self, like: Tensor) -> Tensor:
        noise = torch.randn(like.shape, generator=self._noise, device="cpu")
        return noise.to(like.device)

    def _resampled(self, tensor: Tensor) -> Tensor:
        """Values from the tensor's own range, which for integers may be all that is valid: tokens, labels, indices."""
        if not _has_numbers(tensor):
            return tensor
        if tensor.is_complex():
            return tensor * (1 + self._normal(tensor) / 2)
        wide = tensor.cpu().double()
        share = torch.rand(tensor.shape, generator=self._noise, dtype=torch.float64, device="cpu")
        if not tensor.is_floating_point():
            low, high = wide.min().item(), wide.max().item()
            drawn = (low + share * (high - low + 1)).floor().clamp(low, high).to(tensor)
            return drawn if max(-low, high) < 2**53 else tensor  # larger integers would be rounded
        finite = wide[~_gaps(tensor).cpu()]
        low, high = (finite.min().item(), finite.max().item()) if len(finite) else (0.0, 0.0)
        if low == high:
            low, high = (low / 2, low * 1.5) if low else (-1.0, 1.0)
        return _keeping_gaps(tensor, (low + share * (high - low)).to(tensor))

    def _groups(self) -> dict[Axes, int]:
        """Axes of one size are likely to be one dimension, such as the batch. Those at one position are more so."""
        by_size: dict[Any, set[tuple[int, int]]] = {}
        for finely in (False, True):
            for number, tensor in enumerate(self._tensors):
                for axis, size in enumerate(tensor.shape):
                    by_size.setdefault((size, finely and axis + 1), set()).add((number, axis))
        return {frozenset(axes): size for (size, _), axes in by_size.items() if size}

    def _resized(self, axes: Axes, size: int, length: int) -> Iterator[Trial]:
        numbers = {id(tensor): number for number, tensor in enumerate(self._tensors)}

        def own_axes(tensor: Tensor) -> list[int]:
            return [axis for number, axis in axes if number == numbers[id(tensor)]]

        def resized(tensor: Tensor) -> Tensor:
            changed = own_axes(tensor)
            for axis in changed:
                tensor = tensor.index_select(axis, torch.arange(length, device=tensor.device) % size)
            # Repeated rows would hide a fault that mixes them up. Integers keep their pattern, such as a mask's.
            return self._resampled(tensor) if changed and tensor.is_floating_point() else tensor

        before = sum(tensor.numel() for tensor in self._tensors)
        after = sum(tensor.numel() * (length / size) ** len(own_axes(tensor)) for tensor in self._tensors)
        if length != size and after <= max(3 * before, _FEW_ELEMENTS) and length <= max(3 * size, _LONG):
            yield self._mapped(f"size {length} in place of {size}", resized)


def _is_ordinary(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or isinstance(tensor, nn.Parameter)
    return type(tensor) is Tensor and tensor.layout is torch.strided and not is_special


def _has_numbers(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.numel() > 0


def _gaps(tensor: Tensor) -> Tensor:
    """Where the tensor marks something as missing, as an additive mask does with -inf or the least float."""
    return ~(tensor.abs() < torch.finfo(tensor.dtype).max / 2)


def _keeping_gaps(tensor: Tensor, other: Tensor) -> Tensor:
    return torch.where(_gaps(tensor), tensor, other.to(tensor.dtype))


def _padded(mask: Tensor) -> Tensor:
    """The mask with the second half of its first row left out."""
    padded = mask.clone(memory_format=torch.contiguous_format)
    padded.view(-1, mask.size(-1))[0, (mask.size(-1) + 1) // 2 :] = 0
    return padded


def _magnitude(tensor: Tensor) -> float:
    return tensor.masked_fill(_gaps(tensor), 0).abs().max().item() or 1.0


def _filled(tensor: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    return pick(tensor).expand_as(tensor) if is_integer and _has_numbers(tensor) else tensor


def _replacing(cls: type, new: Any) -> Callable[[Any], Any]:
    return lambda value: new if type(value) is cls else value
