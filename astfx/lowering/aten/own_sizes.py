"""Gives an arm sizes of its own, so that what it needs of them is not asked of every call.

torch has one set of assumptions for the whole program:

    if x.size(1) >= 6:
        y = conv(x)     # torch concludes that x.size(1) >= 6, always

So an arm that teaches torch anything about an outer size starts like this:

    n = torch.scalar_tensor(x.size(1)).item()   # to torch a new number, which depends on data
    assert n >= 6                               # the arm's condition
    y = conv(x.index_select(1, torch.arange(n)))

This costs a copy, but it is part of the program. So it still holds when ONNX or AOTInductor trace the program again.
"""

from __future__ import annotations

from collections.abc import Sequence

import sympy
import torch
from torch import Tensor

from astfx.lowering import spelling
from astfx.lowering.aten.bodies import Operand, sizes_in
from astfx.torch_private import operators
from astfx.torch_private.shape_env import Assumptions, computed, expression_of
from astfx.value import Value

Wanted = dict[sympy.Symbol, int | None]
"""The outer symbols that an arm replaces, each with the one value that the arm can take, if it has only one."""


class OwnSizes:
    """It is made inside the arm, from the arm's inputs. `inputs` has them with their new sizes."""

    def __init__(self, inputs: Sequence[Operand], wanted: Wanted, assumptions: Assumptions) -> None:
        self._wanted = wanted
        self._values: dict[sympy.Basic, Value] = {
            expression_of(each): each for each in inputs if isinstance(each, torch.SymInt)
        }
        for symbol, fixed in wanted.items():
            self._values[symbol] = _own(self._values[symbol], fixed, assumptions)
        self._outer = {expression_of(self._values[symbol]): symbol for symbol in wanted if wanted[symbol] is None}
        self.inputs = [self._resized(each) for each in inputs]

    def _resized(self, operand: Operand) -> Operand:
        for axis, size in enumerate(sizes_in([operand])):
            if size.free_symbols & self._wanted.keys():
                own = computed(size, self._values)
                if not isinstance(operand, Tensor):
                    return own
                operand = operand.index_select(axis, torch.arange(own, device=operand.device))
        return operand

    def inner(self, fact: sympy.Basic) -> sympy.Basic | None:
        """A fact about outer sizes as one about own sizes, or None if it names any other."""
        if not fact.free_symbols <= self._wanted.keys():
            return None
        return fact.xreplace({symbol: expression_of(self._values[symbol]) for symbol in self._wanted})

    def outer(self, size: sympy.Basic) -> sympy.Basic:
        """A size in the outer graph's symbols, as far as it has any."""
        return size.xreplace(self._outer)

    def found_fixed(self) -> Wanted:
        """The own sizes for which the arm has turned out to take only one value."""
        found = {symbol: expression_of(self._values[symbol]) for symbol in self._outer.values()}
        return {symbol: int(size) for symbol, size in found.items() if size.is_Integer}


def _own(size: torch.SymInt, fixed: int | None, assumptions: Assumptions) -> torch.SymInt | int:
    if fixed is not None:
        # torch learns nothing from an assertion on a tensor.
        operators.assert_async(spelling.flag(size == fixed), f"this path needs a size of {fixed}")
        return fixed
    own: torch.SymInt = spelling.as_tensor(size).item()  # type: ignore[assignment]
    assumptions.liken(expression_of(own), expression_of(size))
    return own
