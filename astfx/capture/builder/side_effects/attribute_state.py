"""Attributes that outlive a call, which the graph reads and writes.

    self.steps += 1         # read_state(self, "steps"), add, write_state(self, "steps", ...)
    return x * self.steps   # no second read: `trace.last_stores` has what was written

The real object is never changed while tracing. `last_stores` is valid only until untraced code runs, so whoever records
such a call must call `forget_all` after it.

An object that is assigned to state escapes, except for a flat dict, which is likely to be passed on with `**`:

    self.options = {"scale": scale}     # the graph assigns a copy, and the keys stay known
    return self.block(x, **self.options)

That holds for as long as neither the dict nor its copy can change. Otherwise it escapes in the next attempt.
"""

from __future__ import annotations

import operator
from typing import cast

from torch import Tensor, nn
from torch.fx.node import Argument

from astfx import structures
from astfx.capture.builder import lifting
from astfx.capture.builder.side_effects import discovery
from astfx.capture.state import objects
from astfx.capture.state.journal import Attribute
from astfx.capture.state.model import qualified
from astfx.capture.state.plan import ANYTHING
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND, GraphValue
from astfx.ir import ops
from astfx.torch_private import modules
from astfx.value import Value


def is_state(trace: Trace, owner: object, name: str) -> bool:
    """Whether the graph reads and writes this attribute. What untraced code may create becomes state here."""
    if (id(owner), name) in trace.plan.state:
        return True
    if id(owner) not in trace.plan.expected:
        return False
    value = Attribute(owner, name).read()
    present = objects.class_attribute(type(owner), name) if value is UNBOUND else value
    if is_assigned := may_be_assigned(name, present, trace.plan.expected[id(owner)]):
        discovery.make_state(trace, owner, name)
    return is_assigned


def may_be_assigned(name: str, present: Value, assigned: set[str]) -> bool:
    """Whether untraced code that assigns these names may replace an attribute that now has the `present` value.

    Layers stay as they are, or the trace could not follow calls of them. So do functions under a computed name.
    """
    if objects.is_instance(present, nn.Module) or objects.is_instance(present, property):
        return False
    if name in assigned:
        return True
    is_code = callable(present) or objects.defines(type(present), "__get__")
    is_bookkeeping = name in modules.BOOKKEEPING or name == "training" or name.startswith(("__", "_abc_"))
    return ANYTHING in assigned and not is_code and not is_bookkeeping


def owner_of_entry(trace: Trace, table: Value, key: Value) -> Value:
    """The object whose attribute `table[key]` is, if the table is its `__dict__` and the attribute is state."""
    owner = trace.python.tables.get(id(table))
    return owner if owner is not None and type(key) is str and is_state(trace, owner, key) else None


def up_to_date(trace: Trace, value: Value) -> Value:
    """For code that reads all of an object's `__dict__`: a copy that has the graph's values for its state.

    Any other value is returned as it is.
    """
    if (owner := trace.python.tables.get(id(value))) is None:
        return value
    for name in sorted(trace.plan.state_names.get(id(owner), ())) if value is structures.own_dict(owner) else ():
        if Attribute(owner, name).read() is UNBOUND or (id(owner), name) in trace.plan.absence_shows:
            trace.unsupported(
                f"all attributes of a {type(owner).__name__} are listed, and {name!r} comes or goes between calls",
                fix="give the attribute a first value such as None, and never delete it",
            )
    state = {key for key in value if owner_of_entry(trace, value, key) is not None}
    if not state:
        return value
    entries = [(key, read(trace, owner, key) if key in state else item) for key, item in value.items()]
    return trace.provenance.new(type(value)(entries))


def class_defaults(trace: Trace, module: nn.Module) -> dict[str, Value]:
    """What the graph's copy of a module starts with, for the state that the module so far takes from its class."""
    return {
        name: objects.class_attribute(type(module), name)
        for name in sorted(trace.plan.state_names.get(id(module), ()))
        if name not in vars(module) and _has_copyable_default(trace, module, name)
    }


def _has_copyable_default(trace: Trace, module: nn.Module, name: str) -> bool:
    """Whether the model could not tell if the instance, and not its class, held the default."""
    default = objects.class_attribute(type(module), name)
    return not (
        default is UNBOUND
        or objects.defines(type(default), "__get__")
        or objects.is_instance(default, (nn.Module, nn.Parameter))
        or (id(module), name) in trace.plan.absence_shows
        or any(is_state(trace, base, name) for base in type(module).__mro__)
    )


def may_fall_back_on_class(trace: Trace, owner: object, name: str) -> bool:
    """Whether a read has to test for the attribute, since the graph's copy of a module lacks the model's class."""
    if id(owner) not in trace.model.paths or not objects.defines(type(owner), name):
        return False
    module = cast(nn.Module, owner)
    is_always_own = name in vars(module) and (id(owner), name) not in trace.plan.absence_shows
    return not is_always_own and not _has_copyable_default(trace, module, name)


def _note_absence_shows(trace: Trace, owner: object, name: str) -> None:
    if (id(owner), name) not in trace.plan.absence_shows:
        trace.plan.absence_shows.add((id(owner), name))
        trace.is_outdated = True


def read(trace: Trace, owner: object, name: str) -> Value:
    """The attribute's value on this path: what the graph last wrote or read there, or else a new read."""
    key = (id(owner), name)
    if key in trace.last_stores:
        return trace.last_stores[key]
    if any(name == copied for _, copied in trace.python.copied_dicts.values()):
        trace.give_up_copy(name)
    value = trace.emit("call_function", ops.read_state, (lifting.state_owner(trace, owner), name), name=name)
    first = Attribute(owner, name).read()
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


def has(trace: Trace, owner: object, name: str) -> bool | GraphValue:
    if (id(owner), name) in trace.last_stores:
        return True
    return trace.compute(ops.has_state, lifting.state_owner(trace, owner), name)


def has_own(trace: Trace, owner: object, name: str) -> bool | GraphValue:
    """`name in vars(owner)`, which unlike `has` does not see the class."""
    if (id(owner), name) in trace.last_stores or not objects.defines(type(owner), name):
        return has(trace, owner, name)
    _note_absence_shows(trace, owner, name)
    table = trace.compute(ops.read_state, lifting.state_owner(trace, owner), "__dict__")
    return trace.compute(operator.contains, table.node, name)


def write(trace: Trace, owner: object, name: str, value: Value) -> None:
    """Record the assignment, or for UNBOUND the deletion. The real object is left alone."""
    holder = lifting.state_owner(trace, owner)
    if value is UNBOUND:
        _note_absence_shows(trace, owner, name)
        trace.emit("call_function", ops.delete_state, (holder, name))
    else:
        trace.emit("call_function", ops.write_state, (holder, name, _assigned(trace, name, value)))
    trace.remember((id(owner), name), value)


def _assigned(trace: Trace, name: str, value: Value) -> Argument:
    is_flat = type(value) is dict and all(
        type(key) is str and (type(item) in (GraphValue, *structures.LITERALS) or isinstance(item, Tensor))
        for key, item in value.items()
    )
    if not is_flat or name in trace.plan.escaping_dicts or trace.open_sites or not trace.is_own(value):
        return lifting.escape(trace, value)
    if any(id(value) in table for table in (trace.python.copied_dicts, trace.python.tables, trace.homes, trace.twins)):
        return lifting.escape(trace, value)
    trace.python.copied_dicts[id(value)] = value, name
    return lifting.removable_call(trace, dict, value).node


def publish_assigned(trace: Trace, module: nn.Module) -> None:
    """Code that is not traced will look at the module, so whatever the model has assigned on it has to be there."""
    for each in module.modules() if trace.python.written else ():
        for name in trace.python.written.get(id(each), ()):
            discovery.make_state(trace, each, name)


def forget_all(trace: Trace) -> None:
    """Call after a node that may assign state, so that the next use of each attribute reads it again."""
    for _, name in trace.python.copied_dicts.values():
        trace.give_up_copy(name)
    for key in [key for key in trace.last_stores if key in trace.plan.state]:
        trace.remember(key)
