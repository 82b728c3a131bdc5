"""The rewrite rules for single nodes. To add a case, add a function under `@rule(...)`.

A rule gives the value that takes the node's place, or MISSING if it does not apply. It may apply only if the node can
neither raise nor have an effect there. A rule sees its node after `Facts.add`, with all arguments already simplified.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from astfx.analysis.abstract import NUMBERS
from astfx.analysis.execution import run_node
from astfx.analysis.operators import Metadata, row_of
from astfx.ir import checks, ops
from astfx.ir.nodes import calls, nodes_in
from astfx.ir.tree import MISSING
from astfx.passes.simplification.facts import COMPARISONS, IMMUTABLE, LITERALS, Facts, constant_of
from astfx.value import Value

Rule = Callable[[Any, Facts], Value]
_RULES: dict[int | None, list[Rule]] = defaultdict(list)  # by the id of the target
_LARGEST = 2**63  # `10 ** 10 ** 10` and `"a" * 2 ** 40` are left to the graph, on the paths that get there


def rule(*targets: object) -> Callable[[Rule], Rule]:
    """The rule is for calls of these functions. Without any, it is for every node that has a row in the table."""

    def register(function: Rule) -> Rule:
        for key in map(id, targets) if targets else [None]:
            _RULES[key].append(function)
        return function

    return register


def replacement(node: fx.Node, facts: Facts) -> Value:
    """What the first rule that applies gives, or MISSING."""
    for each in (*_RULES[None], *_RULES.get(id(node.target), ())):
        if (value := each(node, facts)) is not MISSING:
            return value
    return MISSING


@rule()
def _constant_operands(node: fx.Node, facts: Facts) -> Value:
    """`8 // 2` is 4."""
    return evaluate(node, facts.constant(node.args))


def evaluate(node: fx.Node, operands: Value) -> Value:
    """The node's immutable result for these constant arguments, or MISSING."""
    if operands is MISSING or node.kwargs:
        return MISSING
    is_of_size = node.op == "call_method" and type(operands[0]) is torch.Size
    if not (row_of(node).is_foldable or is_of_size or calls(node, range, torch.Size)):
        return MISSING
    if calls(node, operator.pow, operator.lshift, operator.mul) and not _stays_small(node, operands):
        return MISSING
    if calls(node, operator.is_, operator.is_not) and None not in operands:
        return MISSING  # equal numbers need not be one object
    if node.target is torch.device and type(operands[0]) is not str:
        return MISSING  # a bare index names whichever accelerator the machine has
    try:
        return constant_of(run_node(node, operands, {}), lambda _: MISSING)
    except Exception:  # the graph raises it, when it gets there
        return MISSING


def _stays_small(node: fx.Node, operands: tuple[Value, ...]) -> bool:
    are_numbers = all(type(each) in NUMBERS and abs(each) < _LARGEST for each in operands)
    return are_numbers and (node.target is operator.mul or abs(operands[1]) <= 64)


@rule()
def _guarded_metadata(node: fx.Node, facts: Facts) -> Value:
    """After `guard_argument(x, rank=2)`, `x.dim()` and `len(x.shape)` are 2."""
    row = row_of(node)
    if row.reads is Metadata.RANK and node.args:
        return facts.aspect(node.args[0], "rank")
    if row.name == "dtype" and node.target is getattr:
        origin = facts.origin(node.args[0], "dtype")
        return origin if type(origin) is torch.dtype else facts.aspect(node.args[0], "dtype")
    return _length(node.args[0], facts) if node.target is len else MISSING


def _items(sequence: Value, facts: Facts) -> tuple[Value, ...] | None:
    """The items of a tuple that is spelled out, or of a `torch.Size` that is made from one."""
    if isinstance(sequence, fx.Node) and sequence.target is torch.Size and len(sequence.args) == 1:
        sequence = sequence.args[0]
        return sequence if type(sequence) is tuple and all(facts.type_of(each) is int for each in sequence) else None
    return sequence if type(sequence) is tuple else None


def _length(sequence: Value, facts: Facts) -> Value:
    if (items := _items(sequence, facts)) is not None:
        return len(items)
    if isinstance(value := facts.constant(sequence), tuple):
        return len(value)
    tensor = facts.shape_of(sequence)
    return facts.aspect(sequence, "length") if tensor is MISSING else facts.get("rank", *tensor)


@rule(operator.getitem)
def _item_of_tuple(node: Any, facts: Facts) -> Value:
    """`(a, b)[1]` is `b`."""
    items, index = _items(node.args[0], facts), node.args[1]
    return items[index] if items is not None and type(index) is int and -len(items) <= index < len(items) else MISSING


@rule()
def _fixed_integer(node: fx.Node, facts: Facts) -> Value:
    """`n - n` is 0."""
    value = facts.linear(node)
    return MISSING if value is None or value.terms else value.offset


@rule(*COMPARISONS, operator.is_, operator.is_not, operator.not_, bool)
def _decided_test(node: fx.Node, facts: Facts) -> Value:
    """`n > 4` is True where `n > 8` has held."""
    outcome = facts.truth(node) if facts.type_of(node) is bool else None
    return MISSING if outcome is None else outcome


@rule(operator.eq, operator.ne)
def _compared_with_itself(node: fx.Node, facts: Facts) -> Value:
    """`x.shape == x.shape` is True. A float may be NaN."""
    left, right = node.args
    is_reflexive = facts.type_of(left) in IMMUTABLE and facts.type_of(left) is not float
    return node.target is operator.eq if left is right and is_reflexive else MISSING


@rule(operator.is_, operator.is_not)
def _tensor_is_not_none(node: fx.Node, facts: Facts) -> Value:
    is_decided = node.args[1] is None and facts.is_proven(node.args[0], Tensor)
    return node.target is operator.is_not if is_decided else MISSING


@rule(bool)
def _bool_of_bool(node: fx.Node, facts: Facts) -> Value:
    return node.args[0] if node.args and facts.type_of(node.args[0]) is bool else MISSING


@rule(min, max)
def _decided_extreme(node: fx.Node, facts: Facts) -> Value:
    """`max(n, 0)` is `n` for a size."""
    if len(node.args) != 2 or node.kwargs:
        return MISSING
    left, right = map(facts.linear, node.args)
    if left is None or right is None:
        return MISSING
    low, high = facts.range_of(left.minus(right))
    return node.args[(low >= 0) == (node.target is min)] if low >= 0 or high <= 0 else MISSING


@rule(ops.choose)
def _decided_choice(node: fx.Node, facts: Facts) -> Value:
    test, if_true, if_false = node.args
    if (outcome := facts.truth(test)) is not None:
        return if_true if outcome else if_false
    return if_true if facts.type_of(test) in IMMUTABLE and are_same(if_true, if_false) else MISSING


@rule(ops.pick)
def _decided_pick(node: Any, facts: Facts) -> Value:
    options, index = node.args[0], facts.constant(node.args[1])
    return options[index or 0] if isinstance(options, (tuple, list)) and index is not MISSING else MISSING


@rule(checks.check, checks.check_not)
def _passing_check(node: fx.Node, facts: Facts) -> Value:
    return None if facts.truth(node.args[0]) is (node.target is checks.check) else MISSING


@rule(checks.check_length)
def _known_length(node: fx.Node, facts: Facts) -> Value:
    is_sequence = facts.type_of(node.args[0]) in (tuple, torch.Size, Tensor)
    return None if is_sequence and _length(node.args[0], facts) == node.args[1] else MISSING


@rule(checks.check_index, checks.check_key)
def _constant_position(node: fx.Node, facts: Facts) -> Value:
    if (operands := facts.constant(node.args)) is MISSING:
        return MISSING
    try:
        return run_node(node, operands, {})
    except (LookupError, TypeError):
        return MISSING


@rule(checks.handler_for)
def _no_error(node: fx.Node, facts: Facts) -> Value:
    return 0 if node.args[0] is None else MISSING


@rule(operator.setitem)
def _store_that_nobody_reads(node: Any, facts: Facts) -> Value:
    """A list that only a handler would have read is left over when its `try` goes."""
    cells, index, _ = node.args
    if not _is_new_list(cells) or type(index) is not int or not 0 <= index < len(cells.args[0]):
        return MISSING
    stores = [each for each in cells.users if each.target is operator.setitem and type(each.args[1]) is int]
    is_unread = len(stores) == len(cells.users) and not any(cells in nodes_in(each.args[2]) for each in stores)
    return None if is_unread else MISSING


def _is_new_list(node: Value) -> bool:
    return isinstance(node, fx.Node) and node.target is list and len(node.args) == 1 and isinstance(node.args[0], list)


def are_same(first: Value, second: Value) -> bool:
    """Whether two arguments are one node, or literals that nothing can tell apart."""
    return first is second or (type(first) is type(second) and type(first) in LITERALS and repr(first) == repr(second))


def learn_from(node: Any, facts: Facts) -> None:
    """Note what holds after the node, since it has not raised."""
    if node.op == "call_method" and node.target == "size" and isinstance(node.args[0], fx.Node):
        facts.learn_aspect(node.args[0], "sizes", True)
    elif calls(node, checks.check, checks.check_not):
        facts.learn_truth(node.args[0], node.target is checks.check)
    elif node.target is checks.check_length and len(node.args) == 2 and not node.kwargs:
        if (tensor := facts.shape_of(node.args[0])) is not MISSING:
            facts.put(node.args[1], "rank", *tensor)
        elif isinstance(node.args[0], fx.Node):
            facts.learn_aspect(node.args[0], "length", node.args[1])


_TOTAL_ON_INTEGERS = (operator.add, operator.sub, operator.mul, operator.neg, min, max, *COMPARISONS)


def cannot_raise(node: Any, facts: Facts) -> bool:
    """Whether the node is bookkeeping that always succeeds here, and so may go if nothing uses it."""
    args, row = node.args, row_of(node)
    if node.op == "get_attr" or calls(node, operator.is_, operator.is_not, ops.pick, type) or _is_new_list(node):
        return True
    if not args or node.kwargs or not (row.is_droppable or calls(node, hasattr, range)):
        return False
    if (read := facts.axis_read_by(node)) is not None:
        rank = facts.get("rank", *read[0])
        return rank is not MISSING and 0 <= read[1] < rank
    kinds = [facts.type_of(each) for each in args]
    if node.target is len:
        return kinds[0] in (torch.Size, tuple, list, str)
    if row.reads is not None or node.target is hasattr:
        is_tensor = facts.is_proven(args[0], Tensor) or (row.name == "size" and facts.aspect(args[0], "sizes") is True)
        return is_tensor and (len(args) == 1 or calls(node, getattr, hasattr))
    if node.target is operator.getitem:
        bounds = facts.constant(args[1])
        return kinds[0] is torch.Size and type(bounds) is slice and bounds.step is None and _are_indices(bounds)
    if calls(node, bool, operator.not_, ops.choose):
        return kinds[0] in IMMUTABLE
    if calls(node, operator.eq, operator.ne):
        return all(kind in IMMUTABLE or facts.constant(each) is not MISSING for kind, each in zip(kinds, args))
    if node.target is torch.Size:
        return _items(node, facts) is not None
    are_integers = all(kind is int or kind is bool for kind in kinds)
    if calls(node, operator.floordiv, operator.mod, operator.truediv):
        return are_integers and type(args[1]) is int and args[1] != 0
    if node.target is range:
        return are_integers and len(args) <= 2
    return are_integers and calls(node, *_TOTAL_ON_INTEGERS) and (len(args) == 2 or node.target is operator.neg)


def _are_indices(bounds: slice) -> bool:
    return all(each is None or type(each) is int for each in (bounds.start, bounds.stop))
