"""What recorded nodes may do besides giving a value: have an effect, or raise."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from astfx.analysis.effects import Effects
from astfx.capture.state.blocks import nested_nodes
from astfx.capture.state.inference import kinds
from astfx.capture.state.trace import Trace
from astfx.ir import checks, modes, ops

_GUARDS = (checks.guard, checks.guard_argument, checks.guard_distinct)
_RAISERS = {checks.check: 1, checks.check_not: 1, checks.fail: 0}  # the position of the error's class
_HARMLESS = (*_GUARDS, modes.enter_mode, modes.exit_mode)
_OF_OPERATIONS = (
    RuntimeError, NotImplementedError, torch.linalg.LinAlgError, torch.OutOfMemoryError,
    IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError, OverflowError,
)  # fmt: skip
_OF_CHECKS = {
    checks.check_length: (ValueError, TypeError),
    checks.check_index: (IndexError, TypeError),
    checks.check_key: (KeyError, TypeError),
}
_INSPECTIONS = (operator.is_, operator.is_not, isinstance, type)
_NEVER_RAISE = (*_INSPECTIONS, ops.has_state, ops.write_state, *_HARMLESS)
_PURE_ON_PLAIN = (
    operator.getitem,
    operator.not_,
    operator.contains,
    min,
    max,
    bool,
    int,
    float,
    torch.Size,
    torch.finfo,
    ops.choose,
)
_TOTAL_ON: dict[Any, Any] = {len: (torch.Size, str, range), int: (int, bool), float: kinds.NUMBERS}
_READS_OF_SIZE = ("size", "dim", "numel", "ndimension", "nelement")


def _is_among(target: Any, functions: Iterable[Any]) -> bool:
    return any(target is function for function in functions)


def effects_in(trace: Trace, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes that have an effect, guards and modes aside."""
    effects = Effects(trace.model.root)
    attached = {node for group in trace.attached.values() for node in group}
    with trace.paused():
        return [
            node
            for node in nested_nodes(nodes, trace.regions)
            if node in attached
            or (node not in trace.removable and not _is_among(node.target, _HARMLESS) and effects.of(node))
        ]


def writes_in(trace: Trace, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The effects whose order matters to other code: all but checks and the filling of run-time lists."""
    return [
        node
        for node in effects_in(trace, nodes)
        if getattr(node.target, "__module__", None) != checks.__name__
        and not (node.target in ("append", "extend") and trace.kinds.of(node.args[0]) is list)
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
    """Whether the node only reads or computes sizes, dtypes and the like, and is of no account when unused."""
    target, kind_of = node.target, trace.kinds.of
    if kind_of(node) not in kinds.PLAIN and target is not torch.finfo:
        return False
    if node.op == "call_method":
        return target in _READS_OF_SIZE or target == "is_floating_point"
    if node.op != "call_function":
        return False
    if _is_among(target, (getattr, len, *_INSPECTIONS)):
        return True
    if _is_among(target, kinds.DIVISIONS) and (isinstance(node.args[1], fx.Node) or not node.args[1]):
        return False
    is_pure = target in kinds.ARITHMETIC or target in kinds.COMPARISONS or _is_among(target, _PURE_ON_PLAIN)
    return is_pure and all(kind_of(each) in kinds.PLAIN for each in node.all_input_nodes)


def is_total(trace: Trace, node: fx.Node) -> bool:
    """Whether the node is cheap and can neither raise nor have an effect, so that it may run on any path."""
    target, args, kind_of = node.target, node.args, trace.kinds.of
    if node.op == "get_attr" or _is_among(target, _INSPECTIONS):
        return True
    if target is ops.choose or target is ops.pick:
        return target is ops.pick or kind_of(args[0]) in kinds.PLAIN
    if not is_size_arithmetic(trace, node) or target is len or target is int or target is operator.pow:
        return False
    if node.op == "call_method" or target is getattr:
        return trace.kinds.sure(args[0]) is Tensor and (target != "size" or _has_position(trace, node))
    if target is operator.getitem:
        return not isinstance(args[0], fx.Node) or _has_position(trace, node)
    return target is operator.eq or target is operator.ne or all(kind_of(each) in kinds.NUMBERS for each in args)


def _has_position(trace: Trace, node: fx.Node) -> bool:
    if len(node.all_input_nodes) > 1:
        return False
    owner, own = trace.facts.of(node.args[0]), trace.facts.of(node)
    if owner is None or own is None or owner.doubtful or owner.open_ended:
        return False
    trace.facts.rely(node, "type", "rank")
    return True


def _errors_of(trace: Trace, node: fx.Node) -> tuple[type[BaseException], ...] | None:
    """The classes of exception that a node may raise; None if it may raise anything."""
    target = node.target
    if node in trace.removable or node.op in ("placeholder", "get_attr") or _is_among(target, _NEVER_RAISE):
        return ()
    if node in trace.notes and trace.notes[node].kind == "opaque":
        return None
    if _is_among(target, _RAISERS):
        error: Any = node.args[_RAISERS[target]]  # type: ignore[index]
        return (getattr(builtins, error) if isinstance(error, str) else trace.facts.objects[error],)
    if _is_among(target, _OF_CHECKS):
        return _OF_CHECKS[target]  # type: ignore[index]
    found = [trace.kinds.sure(each) for each in node.all_input_nodes]
    if node.op == "call_module":
        return _OF_OPERATIONS if node in trace.facts.leaves else None
    if all(kind in kinds.PLAIN for kind in found) and is_size_arithmetic(trace, node):
        trace.facts.rely(node, "type")
        if target in _TOTAL_ON and found and found[0] not in _TOTAL_ON[target]:
            return _OF_OPERATIONS
        return (IndexError,) if target is operator.getitem else ()
    if node.op == "call_method" and found[:1] == [Tensor] and not hasattr(Tensor, str(target)):
        return None
    if node.op == "call_method" or target is getattr or target is operator.getitem or target is operator.setitem:
        receiver = trace.kinds.of(node.args[0])
        is_plain = receiver in (Tensor, torch.Size, tuple, list) and (target is not getattr or trace.kinds.of(node))
        if not is_plain and (fact := trace.facts.of(node)) is not None and not fact.optional:
            trace.facts.rely(node, "type")
            is_plain = True
        return _OF_OPERATIONS if is_plain else None
    home = getattr(target, "__module__", None) or ""
    return _OF_OPERATIONS if home.startswith(("torch", "_operator", "math", "builtins", "numpy")) else None


def may_raise(trace: Trace, nodes: Iterable[fx.Node], wanted: Any = Exception) -> bool:
    """Whether any of the nodes may raise an exception that `except wanted` would catch."""
    if not any(issubclass(kind, Exception) or kind is BaseException for kind in _flat(wanted)):
        return False
    for node in nested_nodes(nodes, trace.regions):
        errors = _errors_of(trace, node)
        if (errors is None and wanted is not StopIteration) or any(issubclass(error, wanted) for error in errors or ()):
            return True
    return any(
        node in trace.regions and trace.kinds.of(trace.regions[node].test) is not bool for node in nodes
    ) and issubclass(RuntimeError, wanted)


def _flat(wanted: Any) -> list[type]:
    return [kind for part in wanted for kind in _flat(part)] if isinstance(wanted, tuple) else [wanted]
