"""Carries a node's module scopes over to the node that another trace makes of it.

A graph's code calls no blocks, so a tracer that runs it would put every node at the top level.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import fx

from astfx.ir.nodes import RESULT_OF

Scopes = dict[str, tuple[str, Any]]  # as in `nn_module_stack`


def scopes_of(node: fx.Node, prefix: str = "", with_own: bool = True) -> Scopes:
    """The calls around the node, outermost first, with `prefix` before their names. A leaf's own call is the last."""
    stack = node.meta.get("nn_module_stack") or {}
    own = None if with_own or node.op != "call_module" else node.target
    return {prefix + key: (prefix + path, cls) for key, (path, cls) in stack.items() if path and path != own}


def copy_results(node: fx.Node, twin: fx.Node, prefix: str) -> None:
    if RESULT_OF in node.meta:
        twin.meta[RESULT_OF] = {prefix + key: position for key, position in node.meta[RESULT_OF].items()}


@contextlib.contextmanager
def entered(tracer: Any, scopes: Scopes) -> Iterator[None]:
    """The tracer records as it would inside these calls."""
    scope, stack = tracer.scope, tracer.module_stack
    outer, depth = (scope.module_path, scope.module_type), len(stack)
    stack.update(scopes)
    scope.module_path, scope.module_type = next(reversed(scopes.values()), outer)
    try:
        yield
    finally:
        scope.module_path, scope.module_type = outer
        while len(stack) > depth:
            stack.popitem()
