"""Writing back to a mutable argument what the model has done to its stand-in.

`lifting` calls this when a stand-in moves into the graph, and passes in its own `escape` for the values to write.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.fx.node import Argument

from astfx import structures
from astfx.capture.state import objects
from astfx.capture.state.arguments import Origin
from astfx.capture.state.journal import Escaped
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, GraphValue, MaybeUnbound
from astfx.ir import ops
from astfx.value import Value

Escape = Callable[[Trace, Value], Argument]
_CONTENTS = "the contents"


def write_back(
    trace: Trace, origin: Origin, contents: Value, attributes: dict[str, Value], escape: Escape, early: bool = False
) -> None:
    """Make the real argument what its stand-in has become.

    An `early` write keeps the argument right in case the next node raises. It leaves out whatever would have to move
    into the graph, since the stand-in is still in use.
    """
    first, now = {_CONTENTS: origin.contents, **origin.attributes}, {_CONTENTS: contents, **attributes}
    for name in first | now:
        value = now.get(name, UNBOUND)
        if _is_up_to_date(trace, origin, name, first.get(name, UNBOUND), value):
            if not early:
                _move_stand_ins(trace, value, escape)
        elif not early or is_flat(value):
            _write(trace, origin, name, value, escape)


def _is_up_to_date(trace: Trace, origin: Origin, name: str, first: Value, value: Value) -> bool:
    """The real argument holds what was last written on this path, or its first value if no path has written any."""
    remembered = trace.last_stores.get((id(origin.stand_in), name))
    if remembered is not None:
        return objects.same(remembered[0], value)
    return objects.same(first, value) and (name not in origin.written or value is UNBOUND)


def _write(trace: Trace, origin: Origin, name: str, value: Value, escape: Escape) -> None:
    _refuse_maybe(trace, value)
    origin.written.add(name)
    trace.remember((id(origin.stand_in), name), (value,))
    if name is _CONTENTS:
        trace.emit("call_function", ops.refill, (origin.node, [escape(trace, item) for item in value]))
    elif value is UNBOUND:
        trace.emit("call_function", ops.delete_state, (origin.node, name))
    else:
        trace.emit("call_function", ops.write_state, (origin.node, name, escape(trace, value)))


def is_written_through(contents: Value) -> bool:
    return isinstance(contents, Escaped) or is_flat(contents)


def is_flat(value: Value) -> bool:
    """Whether the graph can be given the value without any object having to move there."""
    if type(value) is tuple:
        return all(map(is_flat, value))
    return type(value) is GraphValue or isinstance(value, Tensor) or structures.is_atom(value) or value is UNBOUND


def _move_stand_ins(trace: Trace, value: Value, escape: Escape) -> None:
    if isinstance(value, tuple):
        for item in value:
            _move_stand_ins(trace, item, escape)
    elif id(value) in trace.arguments.origins:
        escape(trace, value)


def _refuse_maybe(trace: Trace, value: Value) -> None:
    if type(value) is MaybeUnbound and trace.path_facts.get(value.is_bound.node) is not True:
        reason = f"an object whose attribute {value.variable!r} is set on some paths only cannot be handed to the graph"
        trace.unsupported(reason, value.is_bound, "set the attribute before the branch")
