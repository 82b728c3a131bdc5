"""A path that raises: the node that raises in its place, and the flat check that an arm with nothing else becomes."""

from __future__ import annotations

import builtins

from torch import fx
from torch.fx.node import Argument

from astfx import structures
from astfx.capture.builder import lifting, node_effects
from astfx.capture.state.blocks import Block, inputs_of
from astfx.capture.state.call_stack import PACKAGE, traceback_frames
from astfx.capture.state.journal import Changes
from astfx.capture.state.signals import RunTimeError
from astfx.capture.state.trace import Trace
from astfx.errors import Location
from astfx.ir import checks

_DEFERRABLE_NAMES = {id(function): name for name, function in checks.DEFERRABLE.items()}


class _NotDeferrable(Exception):
    pass


def leave_behind(trace: Trace, changes: Changes) -> None:
    """Note attributes that a path has changed when it raises. They outlive the call, unless a handler resets them."""
    if trace.errors.protections:
        trace.errors.protections[-1].left_behind.update(changes)
    else:
        trace.errors.abandoned.append(changes)


def record_raise(trace: Trace, error: BaseException) -> None:
    """End the current block with a node that raises what the model has just raised."""
    if trace.python.written:
        leave_behind(trace, trace.journal.attributes_to_report())
    if isinstance(error, RunTimeError):
        if error.value is not None:
            lifting.record(trace, "call_function", checks.throw, (error.value,))
        return
    if isinstance(error, StopIteration):
        trace.unsupported("an iterator ends on a condition that depends on the inputs", sites=trace.open_sites)
    cls = type(error)
    cause = error.__cause__
    if isinstance(cause, RunTimeError) and cause.value is not None:  # `raise ... from` an error of a node
        value = lifting.move(trace, error)
        lifting.call(trace, setattr, value, "__cause__", cause.value)
        node = lifting.record(trace, "call_function", checks.throw, (value,)).node
    elif structures.attributes(error).keys() - {"__notes__"} or isinstance(error, (OSError, UnicodeError)):
        node = lifting.record(trace, "call_function", checks.throw, (error,)).node
    else:
        named = cls.__name__ if getattr(builtins, cls.__name__, None) is cls else trace.constant(cls).node
        arguments = [_deferred(lifting.operand(trace, argument), frozenset()) for argument in error.args]
        node = trace.emit("call_function", checks.fail, (named, *arguments)).node
    frames = [entry for entry in traceback_frames(error) if not entry[0].f_code.co_filename.startswith(PACKAGE)]
    site = Location(frames[-1][0].f_code.co_filename, frames[-1][1], frames[-1][0].f_code.co_name) if frames else None
    if error is trace.errors.raised:
        trace.note("checked", f"raises {cls.__name__}", node, site)
    else:
        message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
        trace.note("raises", f"this path cannot run for this model: {cls.__name__}: {message}", node, site)


def _deferred(argument: Argument, inlined: frozenset[fx.Node]) -> checks.Deferred:
    """The argument as `checks.fail` takes it, with the `inlined` nodes left to be computed on failure."""
    if isinstance(argument, tuple):
        return ("tuple_of", *(_deferred(item, inlined) for item in argument))
    if isinstance(argument, list):
        return [_deferred(item, inlined) for item in argument]
    if not isinstance(argument, fx.Node) or argument not in inlined:
        if inlined.intersection(inputs_of(argument)):
            raise _NotDeferrable
        return ("value", argument) if isinstance(argument, (fx.Node, dict)) else argument
    name = f".{argument.target}" if argument.op == "call_method" else _DEFERRABLE_NAMES.get(id(argument.target))
    if name is None or argument.kwargs:
        raise _NotDeferrable
    return (name, *(_deferred(item, inlined) for item in argument.args))


def _inline(step: checks.Deferred, inlined: frozenset[fx.Node]) -> checks.Deferred:
    if isinstance(step, list):
        return [_inline(item, inlined) for item in step]
    if not isinstance(step, tuple):
        return _deferred(step, inlined)
    return (
        _deferred(step[1], inlined) if step[0] == "value" else (step[0], *(_inline(item, inlined) for item in step[1:]))
    )


def _ancestors(node: fx.Node, among: frozenset[fx.Node]) -> set[fx.Node]:
    found = [node]
    for each in found:
        found += [source for source in each.all_input_nodes if source in among and source not in found]
    return set(found)


def record_as_check(trace: Trace, test: fx.Node, raises_if: bool, arm: Block) -> bool:
    """Stand a check in for an arm that only raises, and say whether that was possible."""
    if not arm.nodes or arm.nodes[-1].target is not checks.fail or node_effects.effects_in(trace, arm.nodes[:-1]):
        return False
    *before, fail = arm.nodes
    inlined = frozenset(node for node in before if node.op != "get_attr")
    if node_effects.may_raise(trace, inlined - _ancestors(fail, inlined)):  # its error would come first
        return False
    try:
        arguments = [_inline(step, inlined) for step in fail.args[1:]]
    except _NotDeferrable:
        return False
    # The arm had nothing to prepare for its error, and the state here is not the arm's.
    check = trace.keep(trace.compute(checks.check_not if raises_if else checks.check, test, fail.args[0], *arguments))
    trace.notes[check.node] = trace.notes[fail]
    return True
