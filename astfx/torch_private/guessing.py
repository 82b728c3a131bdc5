"""A `ShapeEnv` in which no size has a value, and which notes all that it is made to assume."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges


class GuessingEnv(ShapeEnv):
    """All symbols are unbacked, so torch's kernels take their most general path.

    `answer(question)` is called where they have none, and `note(fact)` before the environment learns something.
    """

    answer: Callable[[sympy.Basic], sympy.Basic]
    note: Callable[[sympy.Basic], None]

    def __init__(self) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)
        self._answers: dict[tuple[sympy.Basic, int], sympy.Basic | None] = {}

    def new_integer(self, least: int | None) -> torch.SymInt:
        number = self.create_unbacked_symint()
        if least is not None:
            self.var_to_range[number.node.expr] = ValueRanges(least, int_oo)
        return number

    def known(self, expression: sympy.Basic) -> sympy.Basic | None:
        """The expression's value if what has been assumed decides it."""
        found = self.plainly_known(expression)
        return self._maybe_evaluate_static(expression) if found is None else found

    def plainly_known(self, expression: sympy.Basic) -> sympy.Basic | None:
        """The same by the symbols' ranges alone, which is many times as fast."""
        if expression.is_Atom and not expression.is_Symbol:
            return expression
        key = expression, self._version_counter
        if key not in self._answers:
            found = self.axioms.get(simple := self.replace(expression))
            if found is None and (values := self.bound_sympy(simple)).is_singleton():
                found = values.lower
            self._answers[key] = found
        return self._answers[key]

    def least(self, size: sympy.Basic) -> int:
        lower = self.bound_sympy(size).lower
        return int(lower) if lower.is_Integer and lower > 0 else 0

    def bounds(self, symbol: sympy.Symbol) -> tuple[sympy.Basic, sympy.Basic]:
        return self.var_to_range[symbol].lower, self.var_to_range[symbol].upper

    def evaluate_expr(  # type: ignore[override]
        self,
        expression: sympy.Basic,
        hint: Any = None,
        fx_node: Any = None,
        size_oblivious: bool = False,
        fallback_value: bool | None = None,
        **options: Any,
    ) -> sympy.Basic:
        if fallback_value is not None:
            known = self.plainly_known(expression)
            return fallback_value if known is None else known
        known = self.known(expression)
        return self.answer(expression) if known is None else known

    def guard_or_defer_runtime_assert(self, fact: sympy.Basic, msg: str = "", fx_node: Any = None) -> bool:  # type: ignore[override]
        if (known := self.known(fact)) is not None:
            return bool(known)
        self.note(
            sympy.And(*(part for part in sympy.And.make_args(fact) if self.plainly_known(part) is not sympy.true))
        )
        self.size_like.clear()  # torch would not let such a symbol become 0 or 1
        super().guard_or_defer_runtime_assert(fact, msg)
        for part in sympy.And.make_args(fact):
            if isinstance(part, sympy.Eq):
                self._unify(self.replace(part.lhs - part.rhs))
        return True

    def _unify(self, zero: sympy.Expr) -> None:
        """torch never replaces one unbacked symbol by another, and so would not see that `a * c // b` is `c`."""
        integers = [symbol for symbol in zero.free_symbols if symbol.is_integer]
        for symbol in sorted(integers, key=lambda each: (len(each.name), each.name), reverse=True):
            rest, term = zero.as_independent(symbol, as_Add=True)
            other = -rest if term == symbol else rest if term == -symbol else None
            # `a - b` in place of a size would hide that the size is not negative.
            if other is not None and other.is_integer and self.known(other >= 0) is sympy.true:
                return self._set_replacement(symbol, other, "equal")
