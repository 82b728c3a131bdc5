"""Arguments and results as a flat list of tensors, and a layout that says where each belongs.

A target knows tensors and numbers, and none of the user's classes. For `Batch(ids=t, extra={"mask": m}, mode="x")`:

    leaves      t, m
    names       batch_ids, batch_extra_mask
    plain form  {"ids": t, "extra": {"mask": m}}

The plain form has only tuples, lists and dicts, so it can be saved, and loaded where `Batch` does not exist.
"""

from __future__ import annotations

import collections
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from astfx import structures
from astfx.analysis.shapes.declaration import Attribute, Item, Path, steps_into
from astfx.ir import ops
from astfx.ir.codegen import is_name
from astfx.ir.regions import LoweringError
from astfx.value import Value

T = TypeVar("T")
Step = Item | Attribute

DYNAMIC = (Tensor, torch.SymInt, torch.SymBool, torch.SymFloat)
_PLAIN_CONSTANTS = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class Layout:
    """This base class is a leaf: a value that may be different in each call."""

    def paths(self) -> Iterator[Path]:
        """The way to each leaf."""
        yield ()

    def names(self, prefix: str, taken: Iterable[str] = ()) -> list[str]:
        """An identifier for each leaf, such as `prefix_layers_0_keys`."""
        return unique_names([[prefix, *words] for words in self.words()], taken)

    def result_names(self, taken: Iterable[str] = ()) -> list[str]:
        """Like `names`, but a result's field stands alone, as in `logits`. Other results are `output`, `output_0`."""
        spelled = [words if words and words[0].isidentifier() else ["output", *words] for words in self.words()]
        return unique_names(spelled, taken)

    def words(self) -> Iterator[list[str]]:
        """For each leaf, the keys and field names that lead to it."""
        yield []

    def build(self, leaves: Iterable[Value]) -> Value:
        """The value with these leaves."""
        return self.fold(iter(leaves), lambda constant: constant, rebuilt)

    def plain(self, leaves: Iterable[Value]) -> Value:
        """The plain form with these leaves."""
        return self.fold(
            iter(leaves), lambda constant: constant if type(constant) in _PLAIN_CONSTANTS else None, plain_from
        )

    def fold(
        self, leaves: Iterator[T], constant: Callable[[Value], T], nested: Callable[[Nested, dict[Step, T]], T]
    ) -> T:
        """Convert the constants, and then each container from its converted parts."""
        return next(leaves)

    def has_objects(self) -> bool:
        """Whether the plain form is not the value itself."""
        return False


@dataclass(frozen=True)
class Constant(Layout):
    """A value that is the same in every call."""

    value: Value

    def paths(self) -> Iterator[Path]:
        return iter(())

    def words(self) -> Iterator[list[str]]:
        return iter(())

    def fold(
        self, leaves: Iterator[T], constant: Callable[[Value], T], nested: Callable[[Nested, dict[Step, T]], T]
    ) -> T:
        return constant(self.value)

    def has_objects(self) -> bool:
        return type(self.value) not in _PLAIN_CONSTANTS


@dataclass(frozen=True)
class Nested(Layout):
    """A tuple, a container or an object."""

    cls: type
    parts: dict[Step, Layout]
    mirrored: tuple[str, ...] = ()
    """The attributes that are also items under the same name, as those of transformers' `ModelOutput` are."""

    def paths(self) -> Iterator[Path]:
        return ((step, *path) for step, part in self.parts.items() for path in part.paths())

    def words(self) -> Iterator[list[str]]:
        fields = getattr(self.cls, "_fields", getattr(self.cls, "__match_args__", ()))
        for step, part in self.parts.items():
            key = key_of(step)
            word = fields[key] if issubclass(self.cls, tuple) and key in range(len(fields)) else str(key)
            yield from ([word, *words] for words in part.words())

    def fold(
        self, leaves: Iterator[T], constant: Callable[[Value], T], nested: Callable[[Nested, dict[Step, T]], T]
    ) -> T:
        return nested(self, {step: part.fold(leaves, constant, nested) for step, part in self.parts.items()})

    def has_objects(self) -> bool:
        return self.cls not in (tuple, list, dict) or any(part.has_objects() for part in self.parts.values())

    def plain_keys(self) -> dict[Step, int | str]:
        """Where the plain form has each part. It lacks the attributes without leaves, which are only settings."""
        keys: dict[Step, int | str] = {}
        for step, part in self.parts.items():
            if isinstance(step, Item) or next(part.paths(), None) is not None:
                key = key_of(step) if type(key_of(step)) in (int, str) else str(key_of(step))
                keys[step] = f"{key}_{len(keys)}" if key in keys.values() else key
        return keys

    def state(self, parts: dict[Step, T]) -> tuple[list[Value] | None, dict[str, T]]:
        """The contents and the attributes, as `ops.rebuild` takes them."""
        items = {step.key: part for step, part in parts.items() if isinstance(step, Item)}
        attributes = {step.name: part for step, part in parts.items() if isinstance(step, Attribute)}
        attributes |= {name: items[name] for name in self.mirrored}
        if issubclass(self.cls, dict):
            return list(items.items()), attributes
        return list(items.values()) if issubclass(self.cls, (tuple, list, collections.deque)) else None, attributes


def key_of(step: Step) -> Value:
    return step.key if isinstance(step, Item) else step.name


def rebuilt(layout: Nested, parts: dict[Step, Value]) -> Value:
    if issubclass(layout.cls, tuple) and not structures.is_python_class(layout.cls):
        return layout.cls(parts.values())  # such as `torch.Size`, which only its own constructor can make
    return ops.rebuild(layout.cls, *layout.state(parts))


def plain_from(layout: Nested, parts: dict[Step, Value]) -> Value:
    keys = layout.plain_keys()
    if issubclass(layout.cls, (tuple, list, collections.deque)) and all(isinstance(step, Item) for step in keys):
        return (tuple if issubclass(layout.cls, tuple) else list)(parts[step] for step in keys)
    return {key: parts[step] for step, key in keys.items()}


def parts_of(value: Value) -> dict[Step, Value] | None:
    """What is directly inside a value, or None if it cannot be put together again from its parts."""
    if isinstance(value, torch.Size):
        return {Item(axis): size for axis, size in enumerate(value)}
    is_bounded = isinstance(value, collections.deque) and value.maxlen is not None
    if not (isinstance(value, tuple) or structures.is_record(value)) or isinstance(value, set) or is_bounded:
        return None
    return dict(steps_into(value))


def split(value: Value, dynamic_numbers: Sequence[Path] = ()) -> tuple[Layout, list[Value]]:
    """The value's layout and its leaves: its tensors, its symbols, and the numbers at the given places."""
    leaves: list[Value] = []

    def visit(value: Value, path: Path, around: tuple[int, ...]) -> Layout:
        if isinstance(value, DYNAMIC) or path in dynamic_numbers:
            leaves.append(value)
            return Layout()
        parts = None if id(value) in around else parts_of(value)
        if parts is None:
            if any(isinstance(each, DYNAMIC) for each in structures.walk(value)):
                problem = "contains itself" if id(value) in around else "has tensors, but no fixed place for each"
                raise LoweringError(
                    f"an exported model cannot take or give a {type(value).__name__} that {problem}; "
                    "pass its tensors in a tuple, a dict or a dataclass"
                )
            return Constant(value)
        names = [step.name for step in parts if isinstance(step, Attribute) and Item(step.name) in parts]
        mirrored = tuple(name for name in names if parts[Attribute(name)] is parts[Item(name)])
        own = {
            step: part for step, part in parts.items() if not (isinstance(step, Attribute) and step.name in mirrored)
        }
        inner = {step: visit(part, (*path, step), (*around, id(value))) for step, part in own.items()}
        return Nested(_THAWED.get(type(value), type(value)), inner, mirrored)

    return visit(value, (), ()), leaves


def update(original: Value, final: Value) -> Value:
    """Give a container the parts of its twin, at any depth, and return it. Any other value gives way to `final`."""
    old, new = parts_of(original), parts_of(final)
    if old is None or new is None or type(original) is not type(final):
        return final
    parts = {step: update(old[step], part) if step in old else part for step, part in new.items()}
    if list(parts) == list(old) and all(parts[step] is old[step] for step in old):
        return original
    if isinstance(original, tuple):
        return final
    contents, attributes = Nested(type(original), {}).state(parts)
    if contents is not None:
        ops.refill(original, contents)
    for name in structures.attributes(original).keys() - attributes.keys():
        ops.delete_state(original, name)
    for name, value in attributes.items():
        structures.store_attribute(original, name, value)
    return original


_THAWED: dict[type, type] = {
    torch.fx.immutable_collections.immutable_list: list,
    torch.fx.immutable_collections.immutable_dict: dict,
}


def unique_names(spelled: Iterable[Sequence[str]], taken: Iterable[str] = ()) -> list[str]:
    """A different identifier for each list of words. The words may be any text, since a dict's keys are."""
    used, names = set(taken), []
    for words in spelled:
        base = re.sub(r"\W", "_", unicodedata.normalize("NFKD", "_".join(words)), flags=re.ASCII)
        name = base = base if is_name(base) and base != "self" else f"input_{base}"
        number = 0
        while name in used:
            number += 1
            name = f"{base}_{number}"
        used.add(name)
        names.append(name)
    return names
