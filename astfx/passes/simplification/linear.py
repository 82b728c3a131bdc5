"""Integers as sums of multiples of nodes, so that `(n + 1) - n` is 1, and `n > 8` decides `n - 1 >= 4`."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import fx

Terms = frozenset[tuple[fx.Node, int]]
"""Nodes with their coefficients, none of which is 0."""


class Linear(NamedTuple):
    """The sum of the terms and the offset. Equal sums compare equal."""

    terms: Terms
    offset: int = 0

    @staticmethod
    def of(value: fx.Node | int) -> Linear:
        return Linear(frozenset([(value, 1)])) if isinstance(value, fx.Node) else Linear(frozenset(), value)

    def plus(self, other: Linear) -> Linear:
        total = dict(self.terms)
        for node, factor in other.terms:
            total[node] = total.get(node, 0) + factor
        return Linear(frozenset(term for term in total.items() if term[1]), self.offset + other.offset)

    def times(self, factor: int) -> Linear:
        return Linear(frozenset((node, own * factor) for node, own in self.terms if factor), self.offset * factor)

    def minus(self, other: Linear) -> Linear:
        return self.plus(other.times(-1))

    def divided(self, divisor: int) -> tuple[Linear, int] | None:
        """The quotient and the remainder, if the divisor goes into every coefficient."""
        if not divisor or any(factor % divisor for _, factor in self.terms):
            return None
        quotient, remainder = divmod(self.offset, divisor)
        return Linear(frozenset((node, factor // divisor) for node, factor in self.terms), quotient), remainder


class Range(NamedTuple):
    """The integers from `low` to `high`, both included."""

    low: float = -math.inf
    high: float = math.inf

    def plus(self, other: Range) -> Range:
        return Range(self.low + other.low, self.high + other.high)

    def times(self, factor: int) -> Range:
        """The factor is not 0."""
        return Range(*sorted((self.low * factor, self.high * factor)))

    def within(self, other: Range) -> Range:
        return Range(max(self.low, other.low), min(self.high, other.high))
