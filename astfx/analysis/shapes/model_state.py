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


def stored_attribute(owner: object, name: str) -> tuple[Value, ...]:
    """What the object itself holds under this name, if anything. No property runs."""
    table = modules.table_holding(owner, name) if isinstance(owner, nn.Module) else structures.own_dict(owner)
    return (table[name],) if name in table else ()


class ModelState:
    """An attribute that the graph writes has, when a call starts, its present value or any that a call can leave.

    So the graph is analysed until no write adds anything to what is assumed of those attributes.
    """

    def __init__(self) -> None:
        self.names: list[str] = []  # the name of each premise after `SETTING`
        self._bits: dict[str, int] = {}
        self._slots: dict[tuple[int, str], Ref] = {}
        self._assumed: dict[Ref, Abstract] = {}
        self._changing: set[int] = set()  # the ids of the owners of attributes that change
        self._reshaped: set[int] = set()  # the ids of weights whose shape is changed in place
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
        self.is_settled = True
        for slot, assumed in self._assumed.items():
            state.heap[slot] = [one_item(Many(list, assumed, 1), state.facts.symbols)]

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
            present = [values.unwrapped(self.abstract(value)) for value in stored_attribute(owner, name)]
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
        if self._assume(slot, value, state) and name not in ("training", "momentum", "p"):
            self._changing.add(id(owner))
        state.forget(value)
        state.write(slot, [value])

    def forget(self, state: State, name: Hashable = None) -> None:
        """Unknown code may have written any of the attributes, or any of this name."""
        for (_, attribute), slot in self._slots.items():
            if name in (None, attribute):
                self._assume(slot, UNKNOWN, state)
                state.write(slot, [UNKNOWN])

    def _assume(self, slot: Ref, value: Abstract, state: State) -> bool:
        """Whether the value is news. No symbol means in the next call what it means in this one."""
        before = self._assumed[slot]
        self._assumed[slot] = any_of([before, values.unwrapped(value)], state, serial=0)
        is_news = values.key_of(before) != values.key_of(self._assumed[slot])
        self.is_settled &= not is_news
        return is_news

    def reshape(self, weight: Value) -> None:
        if id(weight) not in self._reshaped:
            self._reshaped.add(id(weight))
            self.is_settled = False

    def give_up(self) -> None:
        self._assumed = dict.fromkeys(self._assumed, UNKNOWN)
