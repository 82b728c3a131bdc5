"""Attributes that outlive a call, which the graph reads and writes."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from astfx.capture.builder import lifting
from astfx.capture.builder.side_effects import discovery
from astfx.capture.state.journal import Attribute
from astfx.capture.state.model import qualified
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND
from astfx.ir import ops
from astfx.torch_private import modules


def is_state(trace: Trace, owner: Any, name: str) -> bool:
    return (id(owner), name) in trace.plan.state


def owner_of_entry(trace: Trace, table: Any, key: Any) -> Any:
    """The object whose attribute `table[key]` is, if the table is its `__dict__` and the attribute is state."""
    owner = trace.python.tables.get(id(table))
    return owner if owner is not None and type(key) is str and is_state(trace, owner, key) else None


def _at_start(owner: Any, name: str) -> Any:
    return Attribute(owner, name).read()


def read(trace: Trace, owner: Any, name: str) -> Any:
    key = (id(owner), name)
    if key in trace.last_stores:
        return trace.last_stores[key]
    value = trace.emit("call_function", ops.read_state, (lifting.state_owner(trace, owner), name), name=name)
    first = _at_start(owner, name)
    if first is not UNBOUND:
        trace.removable.add(value.node)
    if (
        isinstance(first, Tensor)
        and isinstance(owner, nn.Module)
        and modules.table_holding(owner, name) is not vars(owner)
    ):
        trace.values.declare_type(value.node, Tensor)
        path = qualified(trace.model.paths.get(id(owner), ""), name)
        if first.numel():
            trace.values.declare_example(value.node, path, first)
        else:  # it only holds the place of a tensor that is to come
            trace.values.assumptions.add(value.node, path, type="Tensor")
    trace.remember(key, value)
    return value


def has(trace: Trace, owner: Any, name: str) -> Any:
    if (id(owner), name) in trace.last_stores:
        return True
    return trace.compute(ops.has_state, lifting.state_owner(trace, owner), name)


def write(trace: Trace, owner: Any, name: str, value: Any) -> None:
    """Record the assignment, or for UNBOUND the deletion. The real object is left alone."""
    holder = lifting.state_owner(trace, owner)
    if value is UNBOUND:
        trace.emit("call_function", ops.delete_state, (holder, name))
    else:
        trace.emit("call_function", ops.write_state, (holder, name, lifting.escape(trace, value)))
    trace.remember((id(owner), name), value)


def publish_assigned(trace: Trace, module: nn.Module) -> None:
    """Code that is not traced will look at the module, so whatever the model has assigned on it has to be there."""
    for each in module.modules() if trace.python.written else ():
        for name in trace.python.written.get(id(each), ()):
            discovery.make_state(trace, each, name)


def forget_all(trace: Trace) -> None:
    for key in [key for key in trace.last_stores if key in trace.plan.state]:
        trace.remember(key)
