"""What a trace read from Python and folded, so that the decorator can tell when its graph has gone stale.

    def forward(self, x):
        return self.block(x) * SCALES[self.kind]

While this is traced, `trace.reads` notes the attributes `block` and `kind`. Afterwards `Assumptions` finds the dict
that holds each of them, and the globals that each entered function names, and keeps what they hold now. `changed`
compares all of that before each call. It runs none of the model's code, and has to be cheap beside the call itself.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import nn

from astfx import structures
from astfx.capture.builder.finishing.layer_settings import LayerSettings
from astfx.capture.builder.finishing.lookups import Lookups
from astfx.capture.state import objects
from astfx.capture.state.model import qualified
from astfx.capture.state.provenance import global_names
from astfx.capture.state.reads import INDEXED, KEYED, Reads
from astfx.capture.state.trace import Trace
from astfx.capture.state.values import UNBOUND
from astfx.torch_private import modules
from astfx.value import Value

_SMALL = 32  # comparing this many items costs less than reading the source to see which of them matter


class Assumptions:
    """Make this after the journal is rewound. It keeps the model's objects alive, but not the trace.

    A container is compared whole, unless every read of it only looked items up. Then just those items are compared.
    """

    def __init__(self, trace: Trace) -> None:
        reads = trace.reads or Reads()
        self._entries: list[tuple[Mapping[str, object], str, object, str]] = []  # table, name, value, label
        self._containers: list[tuple[object, Sequence[object], str]] = []  # container, contents, label
        self._queries: list[tuple[Callable[[], object], object, str]] = [
            (query, value, "a mode of torch") for query, value in reads.settings
        ]
        self._assigned = set(trace.plan.state_names)
        # The graph reads these when it runs, so they may change.
        self._live: set[Hashable] = {*trace.plan.state, *trace.plan.variables, *trace.plan.shared}
        self._seen: set[Hashable] = set()
        self._classes: list[tuple[object, type, str]] = []  # instance, class, label
        self._layers: list[tuple[LayerSettings, str]] = []  # settings, the layer's name
        for path, module in trace.model.modules.items():  # a mere `isinstance` reads no attribute
            self._class(module, f"`{path or 'self'}`")
        for module in filter(trace.provenance.is_outside, reads.called.values()):
            for each in module.modules() if id(module) in trace.model.whole else (module,):
                self._call(trace, each)
        lookups = Lookups(trace.provenance.entered)
        for owner, name, readers in reads.attributes.values():
            is_definition = isinstance(owner, (type, types.ModuleType))
            if (id(owner), name) not in self._live and (is_definition or trace.provenance.is_outside(owner)):
                described = getattr(owner, "__name__", "") if is_definition else type(owner).__name__
                label = f"`{qualified(trace.model.paths.get(id(owner), described) or 'self', name)}`"
                self._class(owner, f"the owner of {label}")
                for value in self._attribute(owner, name, label):
                    by_key = _is_table(value, reads) and all(each and lookups.on_line(*each, name) for each in readers)
                    self._inside(value, label, reads if by_key else None)
        for function in dict.fromkeys(trace.provenance.entered):
            for name, value, label in self._variables(function):
                by_key = _is_table(value, reads) and lookups.in_function(function, name)
                self._inside(value, label, reads if by_key else None)
        # Most containers are empty tables of hooks, and one call of `any` tests all of those.
        self._empty = [container for container, contents, _ in self._containers if not contents]
        self._filled = [row for row in self._containers if row[1]]
        self._tensors = []
        if trace.tensors.are_guarded:
            tensors = (*trace.model.root.parameters(), *trace.model.root.buffers())
            self._tensors = [(tensor, tensor.dtype, tensor.device, tensor.shape) for tensor in tensors]

    def _class(self, value: object, label: str) -> None:
        """Watch the class of an object, which code that patches a model may assign."""
        if (isinstance(value, nn.Module) or structures.is_record(value)) and self._is_new((id(value), type)):
            self._classes.append((value, type(value), f"the class of {label}"))

    def _call(self, trace: Trace, module: nn.Module) -> None:
        """Watch what decides how a call of the module is traced, whether it was entered or is a leaf."""
        if not self._is_new((id(module), "()")):
            return
        path = trace.model.paths.get(id(module), type(module).__name__) or "self"
        self._class(module, f"`{path}`")
        is_layer = type(module).__module__.startswith("torch.") and not isinstance(module, torch.jit.ScriptModule)
        for table in modules.CALL_HOOK_TABLES:
            self._inside(vars(module)[table], f"the hooks of `{path}`")
            if not is_layer:  # `LayerSettings` sees more cheaply that a table was replaced
                self._entry(vars(module), table, f"the hooks of `{path}`")
        for name in ("__call__", "forward"):
            self._inherited(type(module), name, f"`{path}.{name}`")
        if is_layer:
            self._layers.append((LayerSettings(module, trace.plan.state_names.get(id(module), ())), path))
            if modules.children(module) and id(module) in trace.model.whole:
                self._inside(modules.children(module), f"`{path}`")

    def _attribute(self, owner: object, name: str, label: str) -> Iterator[object]:
        """Watch the places where the attribute is looked for, and give what they hold."""
        if name == "__dict__":
            if structures.is_record(owner) and id(owner) not in self._assigned:
                self._inside(structures.own_dict(owner), label)
            return
        if isinstance(owner, nn.Module):
            yield self._entry(modules.table_holding(owner, name), name, label)
        elif not isinstance(owner, type):
            yield self._entry(structures.own_dict(owner), name, label)
        member = objects.class_attribute(type(owner), name)
        if isinstance(member, types.MemberDescriptorType):
            self._queries.append((lambda: getattr(owner, name, UNBOUND), getattr(owner, name, UNBOUND), label))
            yield getattr(owner, name, UNBOUND)
        yield self._inherited(owner if isinstance(owner, type) else type(owner), name, label)

    def _inherited(self, cls: type, name: str, label: str) -> object:
        """Watch the class that defines the name, and those that could come to override it. Gives the value."""
        for count, base in enumerate(cls.__mro__):
            if name in vars(base):
                for subclass in cls.__mro__[:count]:
                    self._entry(vars(subclass), name, label, subclass)
                return self._entry(vars(base), name, label, base)
        return UNBOUND

    def _variables(self, function: types.FunctionType) -> Iterator[tuple[str, object, str]]:
        """Watch the global and closure variables that the function names. Gives their names, values and labels."""
        for name in global_names(function):
            label = f"the global `{name}`"
            yield name, self._entry(function.__globals__, name, label), label
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if name != "__class__" and id(cell) not in self._live:
                held, label = objects.cell_contents(cell), f"the closure variable `{name}`"
                if self._is_new(id(cell)):
                    self._queries.append((functools.partial(objects.cell_contents, cell), held, label))
                yield from ((name, value, label) for value in held)

    def _is_new(self, key: Hashable) -> bool:
        is_new = key not in self._seen and key not in self._live
        self._seen.add(key)
        return is_new

    def _entry(self, table: Mapping[str, object], name: str, label: str, owner: type | None = None) -> object:
        """Watch `table[name]`, even if it is absent, and give its value. State is not watched, and gives UNBOUND."""
        key = id(table if owner is None else owner), name  # a class gives a new view of its table each time
        if self._is_new(key):
            self._entries.append((table, name, table.get(name, UNBOUND), label))
        return UNBOUND if key in self._live else table.get(name, UNBOUND)

    def _inside(self, value: object, label: str, reads: Reads | None = None) -> None:
        """Watch the containers and arrays in the value. With `reads`, only the items that were looked up in it."""
        if reads is None:
            for _ in structures.walk(value, functools.partial(self._watch_contents, label)):
                pass
        elif id(value) not in self._live and self._is_new((id(value), None)):
            for key in reads.keys.get(id(value), ()):
                item = _item(value, key)
                self._queries.append((functools.partial(_item, value, key), item, f"the contents of {label}"))
                self._inside(item, label)

    def _watch_contents(self, label: str, value: object) -> Sequence[object]:
        """Gives the items to go on with. The attributes of other objects are noted one by one as they are read."""
        self._class(value, label)
        if isinstance(value, tuple):
            return structures.contents(value) or ()
        if isinstance(value, np.ndarray) and self._is_new(id(value)):
            self._queries.append((value.tobytes, value.tobytes(), label))
        elif structures.is_container(value) and self._is_new(id(value)):
            self._containers.append((value, structures.contents(value) or (), label))
            return self._containers[-1][1]
        return ()

    def changed(self) -> str | None:
        """A description of one thing that is no longer as the trace found it, or None."""
        for instance, cls, label in self._classes:
            if type(instance) is not cls:
                return label
        for settings, path in self._layers:
            if setting := settings.changed():
                return f"`{path}.{setting}`"
        for table, name, value, label in self._entries:
            if table.get(name, UNBOUND) is not value and not objects.same(table.get(name, UNBOUND), value):
                return label
        for container, contents, label in self._containers if any(self._empty) else self._filled:
            if (contents or container) and not objects.same(structures.contents(container), contents):
                return f"the contents of {label}"
        for query, value, label in self._queries:
            if not objects.same(query(), value):
                return label
        for tensor, dtype, device, shape in self._tensors:
            if tensor.dtype is not dtype or tensor.shape != shape or tensor.device != device:
                return "the dtype, device or size of a parameter or buffer"
        return None


def _is_table(value: Value, reads: Reads) -> bool:
    """Whether it is a big container whose lookups, if any, each depended on one item."""
    if type(value) is np.ndarray:
        is_big = value.size > _SMALL and not value.dtype.hasobject
    else:
        is_big = type(value) in (*KEYED, *INDEXED) and len(value) > _SMALL
    return is_big and id(value) not in reads.whole


def _item(table: Value, key: Value) -> object:
    """What a lookup finds, in a form that `objects.same` can compare."""
    if isinstance(table, set):
        return key in table
    if isinstance(table, dict):
        return table.get(key, UNBOUND)
    try:
        found = table[key]
    except (IndexError, TypeError):
        return UNBOUND
    return (found.dtype, found.shape, found.tobytes()) if isinstance(table, np.ndarray) else found
