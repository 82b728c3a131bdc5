"""Reads and writes the nodes that hold guards. One node may hold several, as `checks.guard_all` does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from astfx.ir import checks
from astfx.ir.nodes import calls

FUNCTIONS = (*checks.GUARDS.values(), checks.guard_all)
"""The targets of all nodes that raise GuardError and do nothing else."""


class Guard(NamedTuple):
    """One call of a function in `checks.GUARDS`, with node arguments."""

    function: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def is_guard(node: fx.Node) -> bool:
    return node.op == "call_function" and calls(node, *FUNCTIONS)


def guards_in(node: Any) -> list[Guard]:
    """The guards that a node tests, in order. Most nodes have none."""
    if node.target is checks.guard_all:
        return [Guard(checks.GUARDS[name], tuple(args), kwargs) for name, kwargs, *args in node.args]
    return [Guard(node.target, node.args, node.kwargs)] if is_guard(node) else []


def set_guards(node: fx.Node, guards: Sequence[Guard]) -> None:
    """Make the node test these, of which there is at least one."""
    if len(guards) == 1:
        node.target, node.args, node.kwargs = guards[0].function, guards[0].args, dict(guards[0].kwargs)
    else:
        rows: Any = tuple((guard.function.__name__, dict(guard.kwargs), *guard.args) for guard in guards)
        node.target, node.args, node.kwargs = checks.guard_all, rows, {}
