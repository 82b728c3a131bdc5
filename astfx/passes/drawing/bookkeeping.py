"""Finds the nodes that a drawing leaves out: guards, and the work on sizes, dtypes and devices."""

from __future__ import annotations

from collections.abc import Iterable

from torch import fx

from astfx.analysis.operators import row_of
from astfx.ir import checks, ops
from astfx.ir.guards import is_guard
from astfx.ir.nodes import PURE_FORMS, calls, nodes_in

_CHECKS = (checks.check, checks.check_not)
_ON_SIZES = (*PURE_FORMS, range, slice, list, ops.sequence)


def bookkeeping_of(graph: fx.Graph, placeholders: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """`placeholders` are those of a region's graph whose operands are bookkeeping."""
    found = set(placeholders)
    for node in graph.nodes:
        if is_guard(node) or calls(node, checks.check_length) or row_of(node).reads is not None:
            found.add(node)
        elif calls(node, *_CHECKS) or _is_plain(node) or calls(node, *_ON_SIZES):
            inputs = nodes_in(node.args[:1]) if calls(node, *_CHECKS) else node.all_input_nodes
            if inputs and found.issuperset(inputs):
                found.add(node)
    for node in reversed(graph.nodes):  # such as `self.training` before its guard, or a weight whose dtype is read
        is_read = node.op == "get_attr" or _is_plain(node) or calls(node, hasattr, ops.read_state)
        if is_read and node.users and found.issuperset(node.users):
            found.add(node)
    return found


def _is_plain(node: fx.Node) -> bool:
    """Whether it is one of Python's own operations, which make no tensor out of numbers."""
    return node.op == "call_function" and row_of(node).is_foldable
