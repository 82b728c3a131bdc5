"""The table of what each of Python's functions means on the values of a graph that is being specialized."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import fx

from astfx import structures
from astfx.lowering.normalizing.specializing.values import Array, Cell, Choice, Pieces, Poison, Range, Rows
from astfx.value import Value

F = TypeVar("F", bound=Callable[..., Any])

STAGED = (fx.Node, Cell, Choice, Poison, Range, Pieces, Rows, Array)
"""The values that Python cannot compute with."""


class Rule(NamedTuple):
    function: Callable[..., Value]
    settles: int | None
    leading: tuple[Hashable, ...]

    def apply(self, builder: object, args: Sequence[Value], kwargs: dict[str, Value]) -> Value:
        """A call that does not fit the rule's parameters is not its own."""
        try:
            return self.function(builder, *self.leading, *args, **kwargs)
        except TypeError:
            try:
                inspect.signature(self.function).bind(builder, *self.leading, *args, **kwargs)
            except TypeError:
                return NotImplemented
            raise


RULES: dict[Hashable, list[Rule]] = {}
"""By the function, or by the name of the method."""


def rule(*targets: Hashable, settles: int | None = None, named: bool = False) -> Callable[[F], F]:
    """A rule takes the builder, with `named` the target, and then the call's arguments.

    It gives `NotImplemented` for a call that is not its own. No argument is a `Choice`, unless `settles` limits that
    promise to so many of the first.
    """

    def register(function: F) -> F:
        for target in targets:
            RULES.setdefault(target, []).append(Rule(function, settles, (target,) if named else ()))
        return function

    return register


def is_known(value: Value) -> bool:
    """Whether Python can compute with the value as it is."""
    return not any(type(leaf) in STAGED for leaf in structures.leaves(value))
