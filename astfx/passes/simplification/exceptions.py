"""Finds a `try` whose handlers have nothing left to catch, because the checks in its body have been folded."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Container
from typing import Any

from torch import Tensor, fx

from astfx.analysis.operators import row_of
from astfx.ir import checks
from astfx.ir.nodes import calls
from astfx.ir.regions import all_graphs, region_of, result_position
from astfx.passes.simplification.facts import IMMUTABLE, Facts

_Classes = tuple[type, ...]


def catches_nothing(call: fx.Node, body: fx.GraphModule, facts: Facts, removable: Container[fx.Node]) -> bool:
    """Whether each error of the body would only be raised again."""
    caught = _caught(call, facts)
    if caught is None:
        return False
    for part in all_graphs(body):
        for node in part.graph.nodes:
            if node.op.startswith("call") and node not in removable and not _only_passes_on(node, part, facts):
                raised = _raised(node, facts)
                if raised is None or any(issubclass(each, caught) for each in raised):
                    return False
    return True


def _caught(call: fx.Node, facts: Facts) -> _Classes | None:
    """What the `except` clauses name. None if anything else comes first, as the code of a `finally` does."""
    node = call.next
    while node.op == "get_attr" or (result_position(node) is not None and node.args[0] is call):
        node = node.next
    error: Any = node.args[0] if node.target is checks.handler_for else None
    if not isinstance(error, fx.Node) or result_position(error) != 0 or error.args[0] is not call:
        return None
    kinds = [each for kind in node.args[1:] for each in (kind if type(kind) is tuple else (kind,))]
    classes = tuple(facts.effects.static(each) if isinstance(each, fx.Node) else each for each in kinds)
    return classes if all(isinstance(each, type) for each in classes) else None  # type: ignore[return-value]


def _only_passes_on(node: fx.Node, owner: fx.GraphModule, facts: Facts) -> bool:
    """The errors of a region are those of its graphs, unless taking the truth of its test runs the user's code."""
    if region := region_of(node, owner):
        return not region.leading or facts.type_of(node.args[0]) in IMMUTABLE
    return node.target is checks.handler_for


def _raised(node: Any, facts: Facts) -> _Classes | None:
    """None if the node may raise anything."""
    kinds, row = [facts.type_of(each) for each in node.args], row_of(node)
    if row.raises == ():
        return ()
    if node.target is operator.setitem and kinds[:2] == [list, int]:
        return (IndexError,)
    if any(facts.type_of(each) not in (Tensor, *IMMUTABLE) for each in node.all_input_nodes):
        return None
    if calls(node, checks.check, checks.check_not):
        is_plain = kinds[0] in IMMUTABLE and isinstance(node.args[1], str)
        return (getattr(builtins, node.args[1]),) if is_plain else None
    return None if row.raises is None else (*row.raises, AttributeError)
