"""The inputs on which the ONNX model of an operator must agree with eager mode."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks.operators.cases import Case, other_inputs

Tensors = tuple[Tensor, ...]

_LARGE = 16  # The samples lie within 9 of 0, and exp overflows at 89.


def inputs_for(case: Case) -> Iterator[Tensors | None]:
    """The example, and then other inputs. None stands for those on which the operator's result is not specified."""
    large = tuple(each * _LARGE if each.is_floating_point() else each for each in case.tensors)
    rules = [rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, case.operator)]
    for tensors in (case.tensors, *other_inputs(case.tensors), large):
        yield rules[0](case, tensors) if rules else tensors


def _without_ties(case: Case, tensors: Tensors) -> Tensors | None:
    first, *rest = tensors
    if case.kwargs.get("stable"):
        return tensors
    ranks = first.flatten().argsort().argsort().view(first.shape)
    return None if first.dtype == torch.bool else (ranks.to(first.dtype), *rest)


def _sorted(case: Case, tensors: Tensors) -> Tensors:
    if case.operator == "bucketize":
        return *tensors[:-1], tensors[-1].sort().values
    values, order = tensors[0].sort()
    return (values, *tensors[1:]) if case.kwargs.get("sorter") is None else (*tensors[:-1], order)


def _not_tiny(case: Case, tensors: Tensors) -> Tensors | None:
    return tensors if tensors is case.tensors or all(each.numel() > 1 or not each.dim() for each in tensors) else None


def _with_matching_channels(case: Case, tensors: Tensors) -> Tensors | None:
    """The kernels read as many statistics as they need, however many there are."""
    return _not_tiny(case, tensors) if all(len(each) == tensors[0].size(1) for each in tensors[1:]) else None


_RULES: dict[str, Callable[[Case, Tensors], Tensors | None]] = {
    r"(new_)?empty.*": lambda case, tensors: None,
    r"sort|argsort|topk|kthvalue|(nan)?median|mode": _without_ties,
    r"searchsorted|bucketize": _sorted,
    # The runtime's maximum may pass over NaN, as docs/onnx.md says.
    r"masked\.(arg|a)(max|min)": lambda case, tensors: tuple(each.nan_to_num() for each in tensors),
    # An int to a negative power is a division, here by zero.
    r"pow|__rpow__": lambda case, tensors: tuple(
        each if each.is_floating_point() or each.is_complex() else each | (each == 0) for each in tensors
    ),
    # With no or one element, eager mode gives unset memory, rounding errors, or another shape or dtype than otherwise.
    r".*margin_loss|.*pixel_unshuffle|trapz|trapezoid|addmv|bincount": _not_tiny,
    r".*batch_norm(_legit|_with_update)?": _with_matching_channels,
    # Eager mode takes the process down on other offsets and pivots, or reads past their end.
    r"_segment_reduce.*|.*embedding_bag|linalg.ldl_solve": lambda case, tensors: (
        tensors if tensors is case.tensors else None
    ),
    # With no elements, eager mode takes the process down in the first, and onnxruntime in the second.
    r".*_attention_for_cpu|einsum": _not_tiny,
    # A window may lie wholly in the padding, for which the runtime gives the least float and not -inf.
    r".*\.max_pool.d": _not_tiny,
}
