"""The model as the analysis sees it: its weights, its settings, and the attributes that the graph writes."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from astfx import structures
from astfx.analysis.shapes import values
from astfx.analysis.shapes.state import State, any_of, one_item
from astfx.analysis.shapes.values import NEVER, UNKNOWN, Abstract, Held, Many, Ref, Setting, Shape
from astfx.torch_private import modules
from astfx.value import Value

SETTING = 1
"""The premise that dtypes, devices, flags and written attributes are what they are now.

A set of premises is an int. Each other bit stands for the sizes of one weight or layer.
"""
_MOST_ITEMS = 256


def stored_attribute(owner: object, name: str) -> tuple[Value, ...]:
    """What the object itself holds under this name, if anything. No property runs."""
    table = modules.table_holding(owner, name) if isinstance(owner, nn.Module) else structures.own_dict(owner)
    return (table[name],) if name in table else ()


class ModelState:
    """An attribute that the graph writes has, when a call starts, its present value or any that a call can leave.

    So the graph is analysed until no write adds anything to what is assumed of those attributes. Lists from before the
    call are first taken never to change in place. If the analysis meets anything that could do so, it starts again
    with `is_open` set, and then knows nothing of their items.
    """

    def __init__(self) -> None:
        self.names: list[str] = []  # the name of each premise after `SETTING`
        self._bits: dict[str, int] = {}
        self._slots: dict[tuple[int, str], Ref] = {}
        self._assumed: dict[Ref, Abstract] = {}
        self._changing: set[int] = set()  # the ids of the owners of attributes that change
        self._reshaped: set[int] = set()  # the ids of weights whose shape is changed in place
        self.is_open = False
        """Whether the graph may change an object that outlives the call in a way that is not followed."""
        self._is_relied_on = False
        self._lasting: set[Ref] = set()  # the objects that existed before the call
        self._with_objects: set[Ref] = set()  # the slots that the graph has put objects in
        self._start = self._seen = 0  # positions in `State.changes`
        self.is_settled = False

    def premise(self, name: str) -> int:
        if name not in self._bits:
            self.names.append(name)
            self._bits[name] = SETTING << len(self.names)
        return self._bits[name]

    def abstract(self, value: Value) -> Abstract:
        """For a real object that belongs to the model."""
        if isinstance(value, Tensor):
            is_open = id(value) in self._reshaped or nn.parameter.is_lazy(value)
            return UNKNOWN if is_open else values.of_tensor(value)
        if type(value) in structures.LITERALS:
            return Setting(value)
        if type(value) is torch.Size:
            return Setting(Shape(value))
        return tuple(map(self.abstract, value)) if type(value) is tuple else Held(value)

    def start_call(self, state: State) -> None:
        self.is_settled, self._lasting, self._start = True, set(), len(state.changes)
        for slot, assumed in self._assumed.items():
            value = state.stored(one_item(Many(list, assumed, 1), state.facts.symbols))
            state.heap[slot] = [self._keep(value, state)]

    def end_call(self, state: State) -> None:
        if not self._lasting.isdisjoint(state.changes[self._start :]):
            self.open()

    def after_node(self, state: State) -> None:
        """A call may raise at any node, and then leaves the attributes' objects as they are at that moment."""
        if self._seen != len(state.changes):
            self._seen = len(state.changes)
            for slot in self._with_objects:
                if (found := state.heap.get(slot)) is not None:
                    self._assume(slot, found if found is UNKNOWN else found[0], state)

    def read_list(self, items: list[Value], state: State) -> Abstract:
        return self._keep(state.stored(self._with_items(items)), state)

    def _with_items(self, value: Value) -> Abstract:
        is_followed = type(value) is list and not self.is_open and len(value) <= _MOST_ITEMS
        return values.unwrapped(list(map(self.abstract, value)) if is_followed else self.abstract(value))

    def _keep(self, value: Abstract, state: State) -> Abstract:
        """The value existed before the call, and other attributes may hold the same objects."""
        if self.is_open:
            state.forget(value)
        for ref in state.reachable(value):
            self._lasting.add(ref)
            self.rely_on_objects()
        return value

    def rely_on_objects(self) -> None:
        """An answer takes globals and the model's containers to be what they are now."""
        self._is_relied_on = True

    def open(self) -> None:
        self.is_settled &= self.is_open or not self._is_relied_on
        self.is_open = True

    def is_written(self, owner: object, name: str) -> bool:
        return (id(owner), name) in self._slots

    def changes(self, layer: nn.Module) -> bool:
        """Whether the graph gives the layer other settings, or weights of other sizes."""
        if not self._changing and not self._reshaped:
            return False
        tensors = (*layer.parameters(), *layer.buffers())
        return any(id(part) in self._changing for part in layer.modules()) or any(
            id(t) in self._reshaped for t in tensors
        )

    def _slot(self, owner: object, name: str) -> Ref:
        if (id(owner), name) not in self._slots:
            slot = self._slots[id(owner), name] = Ref()
            present = [self._with_items(value) for value in stored_attribute(owner, name)]
            is_absent = not present and isinstance(owner, nn.Module) and not hasattr(type(owner), name)
            self._assumed[slot] = present[0] if present else NEVER if is_absent else UNKNOWN
            self.is_settled = False
        return self._slots[id(owner), name]

    def read(self, owner: object, name: str, state: State) -> Abstract:
        slot = self._slot(owner, name)
        found = state.heap.get(slot, [self._assumed[slot]])
        return UNKNOWN if found is UNKNOWN or found[0] is NEVER or values.VARIES in values.walk(found) else found[0]

    def write(self, owner: object, name: str, value: Abstract, state: State) -> None:
        slot = self._slot(owner, name)
        if not isinstance(owner, nn.Module):
            self.open()
        if self._assume(slot, value, state) and name not in ("training", "momentum", "p"):
            self._changing.add(id(owner))
        if self.is_open:
            state.forget(value)
        elif state.reachable(value):
            self._with_objects.add(slot)
            self.rely_on_objects()
        state.write(slot, [value])

    def forget(self, state: State, name: Hashable = None) -> None:
        """Unknown code may have written any of the attributes, or any of this name."""
        self.open()
        for (_, attribute), slot in self._slots.items():
            if name in (None, attribute):
                self._assume(slot, UNKNOWN, state)
                state.write(slot, [UNKNOWN])

    def _assume(self, slot: Ref, value: Abstract, state: State) -> bool:
        """Whether the value is news. No symbol means in the next call what it means in this one."""
        before = self._assumed[slot]
        value = values.unwrapped(value if self.is_open else state.resolved(value))
        self._assumed[slot] = any_of([before, value], state, serial=0)
        is_news = values.key_of(before) != values.key_of(self._assumed[slot])
        self.is_settled &= not is_news
        return is_news

    def reshape(self, weight: Value) -> None:
        if id(weight) not in self._reshaped:
            self._reshaped.add(id(weight))
            self.is_settled = False

    def give_up(self) -> None:
        self.is_open = True
        self._assumed = dict.fromkeys(self._assumed, UNKNOWN)
