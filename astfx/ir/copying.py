"""Deep copies of a module's state, where `copy.deepcopy` alone fails or loses sharing."""

from __future__ import annotations

import copy
import types
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from astfx import structures
from astfx.torch_private import modules

T = TypeVar("T")

_PREPARED = "astfx prepared modules"


def prepare_memo(module: nn.Module, memo: dict[Any, Any]) -> None:
    """Enter into `memo` the copies of everything below the module that needs special care."""
    seen = memo.setdefault(_PREPARED, set())
    for value in _held_by(module, seen):
        if id(value) in memo:
            continue
        if isinstance(value, types.ModuleType) or type(value) is object:  # a bare object is a sentinel
            memo[id(value)] = value
        elif type(value) is nn.Parameter or (isinstance(value, torch.Tensor) and _defeats_deepcopy(value)):
            memo[id(value)] = _copy_tensor(value, memo)


def _held_by(module: nn.Module, seen: set[int]) -> Iterator[object]:
    """`seen` has the modules that an earlier call has looked into, as it has for the graph of each region."""

    def inside(value: object) -> Sequence[object]:
        if not isinstance(value, nn.Module):
            return structures.parts(value)
        if id(value) in seen:
            return ()
        seen.add(id(value))
        return [item for name, item in vars(value).items() if name not in modules.HOOK_TABLES]

    return structures.walk(module, inside)


def _is_compressed(tensor: torch.Tensor) -> bool:
    return tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def _defeats_deepcopy(tensor: torch.Tensor) -> bool:
    return not tensor.is_leaf or _is_compressed(tensor)


def _copy_tensor(tensor: torch.Tensor, memo: dict[Any, Any]) -> torch.Tensor:
    """A plain tensor's deep copy shares storage with the other copies; a parameter's own does not."""
    data = tensor.detach()
    twin = data.clone() if _is_compressed(data) else copy.deepcopy(data, memo)
    if isinstance(tensor, nn.Parameter):
        twin = nn.Parameter(twin, tensor.requires_grad)
    elif tensor.is_leaf:
        twin.requires_grad_(tensor.requires_grad)
    vars(twin).update(copy.deepcopy(vars(tensor), memo))
    return twin


def copy_constant(value: T, memo: dict[Any, Any]) -> T:
    """A constant that cannot be copied, such as a lock or an open file, is shared."""
    known = set(memo)
    try:
        return copy.deepcopy(value, memo)
    except TypeError:
        for key in set(memo) - known - {id(memo)}:  # half-made copies
            del memo[key]
        return value
