"""Notices where export's copies of tensors would behave differently from the model's aliases."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from astfx.ir.nodes import leaves_in
from astfx.lowering.refusing import Inexpressible
from astfx.torch_private import operators


def _tensors_in(*values: Any) -> list[Tensor]:
    return [operators.base_of(value) for value in leaves_in(values) if isinstance(value, Tensor)]


class Watch:
    """A region's result is a copy, where the model may have one tensor under two names. Notices when that shows."""

    _PROBLEM = "an in-place change of a tensor that a branch or loop may have passed on under a second name"

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._lasting = {id(tensor): tensor for tensor in _tensors_in(arguments)}
        self._groups: dict[int, list[Tensor]] = {}
        self._versions: dict[int, int] = {}
        self._stale: dict[int, Tensor] = {}

    def lasting(self, value: Any) -> Any:
        """Note a value that somebody can look at after the call."""
        self._lasting.update({id(tensor): tensor for tensor in _tensors_in(value)})
        return value

    def may_be_one(self, pairs: Iterable[tuple[int, int]], inputs: Sequence[Any], results: Sequence[Any]) -> None:
        """Note which results of a region may be one of its inputs, or an earlier result, given as `~position`."""
        for source, position in pairs:
            tensors = _tensors_in(inputs[source] if source >= 0 else results[~source], results[position])
            groups = [self._groups.setdefault(id(tensor), [tensor]) for tensor in tensors]
            largest = max(groups, key=len, default=[])
            for group in groups:
                if self._groups[id(group[0])] is not largest:
                    largest += group
                    self._groups.update({id(tensor): largest for tensor in group})
            self._versions.update({id(tensor): operators.version(tensor) for tensor in tensors})

    def read(self, *values: Any) -> None:
        """Refuse a copy that has missed a write to its twin."""
        if self._stale and any(id(tensor) in self._stale for tensor in _tensors_in(values)):
            raise Inexpressible(f"a read after {self._PROBLEM}")

    def after(self, *values: Any) -> None:
        """Look for writes to a node's arguments."""
        for tensor in _tensors_in(values) if self._groups else ():
            if self._versions.get(id(tensor), operators.version(tensor)) != operators.version(tensor):
                self._versions[id(tensor)] = operators.version(tensor)
                self._outdate(other for other in self._groups[id(tensor)] if other is not tensor)

    def spoil(self, values: Sequence[Any]) -> None:
        """The model writes to these, and the exported program to copies."""
        for tensor in _tensors_in(values):
            self._outdate(self._groups.get(id(tensor), [tensor]))

    def _outdate(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) in self._lasting:
                raise Inexpressible(f"{self._PROBLEM}, and that is an argument or belongs to the model")
            self._stale[id(tensor)] = tensor
