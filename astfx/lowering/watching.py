"""Notices where export's copies of tensors would behave differently from the model's aliases.

`cond` and `while_loop` always return copies, where the model may have one tensor under two names:

    h = x * 2
    y = h if test else h + 1
    y.add_(1)
    return h

In the model the write changes `h` when the test is true. In the exported program it never would. So `may_be_one` puts
`h` and `y` in one group, `after` sees by the version counter that `y` was written and marks `h` as stale, and `read`
refuses the `return`. Had nothing read `h` again, the export would be right, and it would go through. An argument or a
tensor of the model is refused as soon as it is stale, because the caller can read it afterwards.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor

from astfx.ir.nodes import leaves_in
from astfx.lowering.refusing import Inexpressible
from astfx.torch_private import operators
from astfx.value import Value


def _tensors_in(*values: Value) -> list[Tensor]:
    return [operators.base_of(value) for value in leaves_in(values) if isinstance(value, Tensor)]


class Watch:
    """Tracks, for one recorded graph, the tensors that may be aliases and those that have missed a write."""

    _PROBLEM = "an in-place change of a tensor that a branch or loop may have passed on under a second name"

    def __init__(self, arguments: Sequence[Value]) -> None:
        self._lasting = {id(tensor): tensor for tensor in _tensors_in(arguments)}
        self._groups: dict[int, list[Tensor]] = {}
        self._versions: dict[int, int] = {}
        self._stale: dict[int, Tensor] = {}

    def lasting(self, value: Value) -> Value:
        """Note that the value's tensors outlive the call, so that none may become stale. Returns the value."""
        self._lasting.update({id(tensor): tensor for tensor in _tensors_in(value)})
        return value

    def may_be_one(self, pairs: Iterable[tuple[int, int]], inputs: Sequence[Value], results: Sequence[Value]) -> None:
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

    def read(self, *values: Value) -> None:
        """Raise Inexpressible if one of these values holds a stale tensor."""
        if self._stale and any(id(tensor) in self._stale for tensor in _tensors_in(values)):
            raise Inexpressible(f"a read after {self._PROBLEM}")

    def after(self, *values: Value) -> None:
        """Call with a node's arguments after it has run. The possible aliases of each that it wrote become stale."""
        for tensor in _tensors_in(values) if self._groups else ():
            if self._versions.get(id(tensor), operators.version(tensor)) != operators.version(tensor):
                self._versions[id(tensor)] = operators.version(tensor)
                self._outdate(other for other in self._groups[id(tensor)] if other is not tensor)

    def spoil(self, values: Sequence[Value]) -> None:
        """Mark these values and their aliases as stale: the model writes to them, but export wrote to copies."""
        for tensor in _tensors_in(values):
            self._outdate(self._groups.get(id(tensor), [tensor]))

    def _outdate(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) in self._lasting:
                raise Inexpressible(f"{self._PROBLEM}, and that is an argument or belongs to the model")
            self._stale[id(tensor)] = tensor
