"""What recorded nodes may do besides giving a value: have an effect, or raise."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import Tensor, fx

from astfx.analysis.abstract import NUMBERS, PLAIN
from astfx.analysis.effects import Effects
from astfx.analysis.operators import row_of
from astfx.analysis.operators.table import OPERATION_ERRORS
from astfx.capture.state.blocks import nested_nodes
from astfx.capture.state.trace import Trace
from astfx.ir import checks, modes, ops
from astfx.ir.nodes import calls

Catchable: TypeAlias = "type[BaseException] | tuple[Catchable, ...]"
"""What an `except` clause names."""

_GUARDS = (checks.guard, checks.guard_argument, checks.guard_distinct)
_RAISERS = {checks.check: 1, checks.check_not: 1, checks.fail: 0}  # the position of the error's class
_HARMLESS = (*_GUARDS, modes.enter_mode, modes.exit_mode)
_INSPECTIONS = (operator.is_, operator.is_not, isinstance, type)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_TOTAL_ON: dict[object, tuple[type, ...]] = {len: (torch.Size, str, range), int: (int, bool), float: NUMBERS}


def effects_in(trace: Trace, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes that have an effect, guards and modes aside."""
    effects = Effects(trace.model.root)
    attached = {node for group in trace.attached.values() for node in group}
    with trace.paused():
        return [
            node
            for node in nested_nodes(nodes, trace.regions)
            if node in attached or (node not in trace.removable and not calls(node, *_HARMLESS) and effects.of(node))
        ]


def writes_in(trace: Trace, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The effects whose order matters to other code: all but checks and the filling of run-time lists."""
    return [
        node
        for node in effects_in(trace, nodes)
        if getattr(node.target, "__module__", None) != checks.__name__
        and not (node.target in ("append", "extend") and trace.values.is_a(node.args[0], list))
    ]


def changes_values(trace: Trace, nodes: Iterable[fx.Node]) -> bool:
    """Whether any of the nodes does more than to draw numbers, check or print."""
    effects = Effects(trace.model.root)
    with trace.paused():
        return any(effects.of(node)._replace(ordered=False) for node in writes_in(trace, nodes))


def draws_in(trace: Trace, nodes: Iterable[fx.Node]) -> bool:
    effects = Effects(trace.model.root)
    with trace.paused():
        return any(effects.of(node).ordered for node in writes_in(trace, nodes))


def is_size_arithmetic(trace: Trace, node: fx.Node) -> bool:
    """Whether the node only reads or computes sizes, dtypes and the like, and is of no account when unused.

    It peeks at types, since with tensors in place of the numbers these operators would have no effect either.
    """
    row, type_of = row_of(node), trace.values.peek_type
    if not row.is_droppable or (type_of(node) not in PLAIN and node.target is not torch.finfo):
        return False
    if row.reads is not None or calls(node, getattr, *_INSPECTIONS):
        return True
    if calls(node, *_DIVISIONS) and (isinstance(node.args[1], fx.Node) or not node.args[1]):
        return False
    return all(type_of(each) in PLAIN for each in node.all_input_nodes)


def may_miss(trace: Trace, node: fx.Node) -> bool:
    """Whether size arithmetic asks for a position, as `x.size(5)` or `shape[5]` does, that is not known to exist.

    It peeks, so a position that the example's rank has is taken to exist. Otherwise every unused size of an ordinary
    model would leave a node or a guard.
    """
    is_size = node.op == "call_method" and node.target in ("size", "stride") and len(node.args) + len(node.kwargs) > 1
    is_item = node.target is operator.getitem and not isinstance(node.args[1], slice)
    return (is_size or is_item) and trace.values.peek(node) is None


def is_total(trace: Trace, node: fx.Node) -> bool:
    """Whether the node is cheap and can neither raise nor have an effect, so that it may run on any path."""
    args, values = node.args, trace.values
    if node.op == "get_attr" or calls(node, ops.pick, *_INSPECTIONS):
        return True
    if node.target is ops.choose:
        return values.peek_type(args[0]) in PLAIN
    if not is_size_arithmetic(trace, node) or calls(node, len, int, operator.pow):
        return False
    if row_of(node).reads is not None or node.target is getattr:
        return values.is_a(args[0], Tensor) and (node.target != "size" or values.is_valid_position(node))
    if node.target is operator.getitem:
        return not isinstance(args[0], fx.Node) or values.is_valid_position(node)
    return calls(node, operator.eq, operator.ne) or all(values.peek_type(each) in NUMBERS for each in args)


def _errors_of(trace: Trace, node: fx.Node) -> tuple[type[BaseException], ...] | None:
    """The classes of exception that a node may raise; None if it may raise anything."""
    target, row, values = node.target, row_of(node), trace.values
    if node in trace.removable or node.op in ("placeholder", "get_attr") or row.raises == ():
        return ()
    if node in trace.notes and trace.notes[node].kind == "opaque":
        return None
    if calls(node, *_RAISERS):
        error = node.args[_RAISERS[target]]  # type: ignore[index]
        return (getattr(builtins, error) if isinstance(error, str) else values.peek_object(error),)
    if node.op == "call_module":
        return OPERATION_ERRORS if values.calls_known_layer(node) else None
    if is_size_arithmetic(trace, node) and all(values.is_a(each, *PLAIN) for each in node.all_input_nodes):
        if target in _TOTAL_ON and values.peek_type(node.args[0]) not in _TOTAL_ON[target]:
            return OPERATION_ERRORS
        return (IndexError,) if target is operator.getitem else ()
    if node.op == "call_method" or calls(node, getattr, operator.getitem, operator.setitem):
        return OPERATION_ERRORS if _is_found(trace, node) else None
    return row.raises


def _is_found(trace: Trace, node: fx.Node) -> bool:
    """Whether an attribute, a method or an item is looked up on a receiver that raises no error of its own for it."""
    values, receiver = trace.values, node.args[0]
    if node.op == "call_method" and values.peek_type(receiver) is Tensor and not hasattr(Tensor, str(node.target)):
        return False
    has_attribute = node.target is not getattr or values.peek_type(node) is not None
    is_plain = has_attribute and values.is_a(receiver, Tensor, torch.Size, tuple, list, presume=True)
    return is_plain or values.is_valid_access(node)


def may_raise(trace: Trace, nodes: Iterable[fx.Node], wanted: Catchable = Exception) -> bool:
    """Whether any of the nodes may raise an exception that `except wanted` would catch."""
    if not any(issubclass(cls, Exception) or cls is BaseException for cls in _flat(wanted)):
        return False
    for node in nested_nodes(nodes, trace.regions):
        errors = _errors_of(trace, node)
        if (errors is None and wanted is not StopIteration) or any(issubclass(error, wanted) for error in errors or ()):
            return True
    return any(
        node in trace.regions and not trace.values.is_a(trace.regions[node].test, bool, presume=True) for node in nodes
    ) and issubclass(RuntimeError, wanted)


def _flat(wanted: Catchable) -> list[type]:
    return [cls for part in wanted for cls in _flat(part)] if isinstance(wanted, tuple) else [wanted]
