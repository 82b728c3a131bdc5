"""Drops the guards that earlier ones imply, and merges the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, fx

from astfx.analysis.operators import row_of
from astfx.ir import checks
from astfx.ir.guards import Guard, guards_in, is_guard, set_guards
from astfx.ir.nodes import calls, nodes_in
from astfx.ir.regions import CAUGHT
from astfx.ir.tree import MISSING
from astfx.passes.simplification import numpy_constants
from astfx.passes.simplification.facts import IMMUTABLE, Facts
from astfx.passes.simplification.rules import are_same
from astfx.value import Value

_TYPES = {each.__name__: each for each in (Tensor, bool, int, float, str, tuple, torch.Size, type(None))}


def still_needed(guard: Guard, facts: Facts) -> Guard | None:
    """The guard without what is known to hold, or None if that is all of it. Notes what it shows."""
    if guard.function is checks.guard:
        return None if _shown_before(guard.args[0], "value", guard.args[1], facts) else guard
    if guard.function is checks.guard_argument:
        subject = guard.args[0]
        left = {name: each for name, each in guard.kwargs.items() if not _shown_before(subject, name, each, facts)}
        return guard._replace(kwargs=left) if left else None
    if guard.function is checks.guard_sizes:
        for subject, _, axes, *kind in guard.args:
            _shown_before(subject, "type", kind[0] if kind else "Tensor", facts)
            if not kind:
                _shown_before(subject, "rank", len(axes), facts)
    elif guard.function is checks.guard_shape:
        _shown_before(guard.args[0], "rank", len(guard.args[1]), facts)
    return guard


def _shown_before(subject: Any, aspect: str, expected: Value, facts: Facts) -> bool:
    """Whether the subject is known to have this aspect. From here on it is."""
    if aspect == "value" and _are_equal(facts.constant(subject), facts.constant(expected)):
        return True
    if not isinstance(subject, fx.Node) or (expected := facts.constant(expected)) is MISSING:
        return False
    if aspect == "type" and (computed := numpy_constants.value_of(subject, facts)) is not MISSING:
        return checks.type_name(computed) == expected
    if aspect == "type" and expected in _TYPES:
        # The tracer guards a result of an operator whose row it does not trust, so only another guard counts.
        is_known = facts.get("type", facts.number(subject)) is _TYPES[expected]
        facts.put(_TYPES[expected], "type", facts.number(subject))
        return is_known
    if aspect == "value":
        return _value_shown_before(subject, expected, facts)
    if aspect in ("rank", "dtype") or (aspect == "length" and facts.type_of(subject) in (tuple, torch.Size)):
        is_known = are_same(facts.aspect(subject, aspect), expected)
        facts.learn_aspect(subject, aspect, expected)
        return is_known
    return False


def _value_shown_before(subject: fx.Node, expected: Value, facts: Facts) -> bool:
    """A guard lets a value of another type pass if it is equal, as a NumPy integer is, and takes -0.0 for 0.0."""
    if type(expected) is bool and facts.type_of(subject) is bool:
        is_known = facts.truth(subject) is expected
        facts.learn_truth(subject, expected)
        return is_known
    is_exact = facts.type_of(subject) is type(expected) and type(expected) in IMMUTABLE - {float}
    if expected is None or is_exact:
        facts.learn_constant(subject, expected)
        return False
    is_known = _are_equal(facts.get("guarded", facts.number(subject), facts.contents), expected)
    facts.put(expected, "guarded", facts.number(subject), facts.contents)
    if type(expected) is bool:
        facts.learn_truth(subject, expected)
    return is_known


def _are_equal(found: Value, expected: Value) -> bool:
    if isinstance(found, tuple) and isinstance(expected, tuple):
        return len(found) == len(expected) and all(map(_are_equal, found, expected))
    return found is not MISSING and are_same(found, expected)


def merge_guards(module: fx.GraphModule, may_pass: Callable[[fx.Node], bool], removable: Container[fx.Node]) -> bool:
    """Move each guard up into the one before it, if it may pass all nodes between. Returns whether any moved.

    The reads that it tests move with it, if they are bookkeeping that needs no protection by the earlier guard.
    """
    is_caught, has_changed = module.meta.get(CAUGHT), False
    group: _Group | None = None
    for node in list(module.graph.nodes):
        if is_guard(node):
            if group is not None and group.take(node):
                has_changed = True
                continue
            if group is not None:
                group.close()
            group = _Group(node, removable)
        elif group is not None and (not may_pass(node) or (is_caught and node not in removable)):
            group.close()  # inside a `try`, a node that raises first keeps the call from ever reaching the guard
            group = None
        elif group is not None:
            group.later.add(node)
    if group is not None:
        group.close()
    return has_changed


class _Group:
    """A guard's node, and the guards that have joined it."""

    def __init__(self, node: fx.Node, removable: Container[fx.Node]) -> None:
        self._node, self._removable = node, removable
        self._guards: list[Guard] = []
        self._protected: set[fx.Node] = set()
        self.later: set[fx.Node] = set()
        self._add(node)
        self._own = len(self._guards)

    def _add(self, node: fx.Node) -> None:
        for guard in guards_in(node):
            self._guards.append(guard)
            self._protected.update(nodes_in(guard.args) if guard.function is not checks.guard else ())

    def take(self, node: fx.Node) -> bool:
        needed, pending = set(), [each for each in node.all_input_nodes if each in self.later]
        while pending:
            if (each := pending.pop()) not in needed:
                if not self._may_move_up(each):
                    return False
                needed.add(each)
                pending += [source for source in each.all_input_nodes if source in self.later]
        if node.users:
            return False
        for each in sorted(needed):
            self._node.prepend(each)
        self.later -= needed
        self._add(node)
        node.graph.erase_node(node)
        return True

    def _may_move_up(self, node: fx.Node) -> bool:
        """A position such as `shape[1]` may be valid only thanks to a guard of the rank."""
        if node not in self._removable or node.op == "call_module" or node.target is operator.getitem:
            return False
        if calls(node, operator.is_, operator.is_not):
            return True
        is_position = row_of(node).name == "size" and node.op == "call_method"
        return not is_position and self._protected.isdisjoint(node.all_input_nodes)

    def close(self) -> None:
        if len(self._guards) > self._own:
            set_guards(self._node, self._guards)
