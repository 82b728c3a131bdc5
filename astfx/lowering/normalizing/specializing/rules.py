"""The table of what each of Python's functions means on the values of a graph that is being specialized."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from torch import fx

from astfx import structures
from astfx.lowering.normalizing.specializing.values import Cell, Choice, Pieces, Poison, Range, Rows
from astfx.value import Value

F = TypeVar("F", bound=Callable[..., Any])

STAGED = (fx.Node, Cell, Choice, Poison, Range, Pieces, Rows)
"""The values that Python cannot compute with."""


class Rule(NamedTuple):
    function: Callable[..., Value]
    settles: int | None


RULES: dict[Hashable, list[Rule]] = {}
"""By the function, or by the name of the method."""


def rule(*targets: Hashable, settles: int | None = None, named: bool = False) -> Callable[[F], F]:
    """A rule takes the builder, with `named` the target, and then the call's arguments.

    It gives `NotImplemented` for a call that is not its own. No argument is a `Choice`, unless `settles` limits that
    promise to so many of the first.
    """

    def register(function: F) -> F:
        for target in targets:
            bound = _with_target(function, target) if named else function
            RULES.setdefault(target, []).append(Rule(bound, settles))
        return function

    return register


def _with_target(function: Callable[..., Value], target: Hashable) -> Callable[..., Value]:
    return lambda builder, /, *args, **kwargs: function(builder, target, *args, **kwargs)


def is_known(value: Value) -> bool:
    """Whether Python can compute with the value as it is."""
    return not any(type(leaf) in STAGED for leaf in structures.leaves(value))
