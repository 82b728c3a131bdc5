"""Types as annotations, in the vocabulary of TorchScript: a size is a `list[int]`. None means unknown."""

from __future__ import annotations

import functools
import numbers
import operator
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Hint: TypeAlias = Any
"""A type annotation as an object, such as `Tensor`, `list[int]` or `int | None`. None stands for an unknown type."""

NONE = type(None)
NUMBER = numbers.Number
"""What `item()` gives: a bool, int or float, depending on the tensor."""

NUMBERS = (bool, int, float, complex, NUMBER)
_PLAIN = (*NUMBERS, str, NONE, range, torch.dtype, torch.device)


def origin(hint: Hint) -> Hint:
    """`typing.get_origin`, with one answer for both spellings of a union."""
    found = typing.get_origin(hint)
    return typing.Union if found is types.UnionType else found


def is_named_tuple(hint: Hint) -> bool:
    return isinstance(hint, type) and origin(hint) is None and issubclass(hint, tuple) and hasattr(hint, "_fields")


def alternatives(hint: Hint) -> tuple[Hint, ...]:
    """The members of a union, or the one type."""
    return typing.get_args(hint) if origin(hint) is typing.Union else (hint,)


def is_optional(hint: Hint) -> bool:
    """Whether a value may be None, and may be something else."""
    return hint is not NONE and NONE in alternatives(hint)


def union(hints: Iterable[Hint]) -> Hint:
    """The type of a value that has one of these types."""
    options = list(dict.fromkeys(option for hint in hints for option in alternatives(hint)))
    if not options or None in options:
        return None
    if NUMBER in options:
        options = [option for option in options if option not in (int, float)]
    return options[0] if len(options) == 1 else functools.reduce(operator.or_, options)


def required(hint: Hint) -> Hint:
    """The type without its None."""
    return union(option for option in alternatives(hint) if option is not NONE) if is_optional(hint) else hint


def generic(container: Hint, parts: Iterable[Hint]) -> Hint:
    """`container[parts]`, which is unknown if a part is."""
    parts = tuple(parts)
    return None if None in parts else container[parts]


def normal(hint: Hint) -> Hint:
    """An annotation in one spelling, or None if it says too little."""
    container, parts = origin(hint), typing.get_args(hint)
    if container is typing.Annotated:
        return normal(parts[0])
    if container is typing.Union:
        return union(map(normal, parts))
    if container is tuple and ... in parts:
        return generic(list, [normal(parts[0])])
    if container in (tuple, list, dict):
        return generic(container, map(normal, parts)) if parts or hint == tuple[()] else None
    if hint is torch.Size:
        return list[int]
    if container is not None or not isinstance(hint, type) or hint in (Any, object, tuple, list, dict):
        return None
    is_legacy_tensor = hint.__module__ == "torch" and "Tensor" in hint.__name__  # `torch.LongTensor` is no subclass
    return Tensor if issubclass(hint, Tensor) or is_legacy_tensor else hint


def annotations_of(definition: object) -> dict[str, Hint]:
    """The annotations of a function or class, in their normal spelling."""
    try:
        return {name: normal(hint) for name, hint in typing.get_type_hints(definition).items()}
    except Exception:  # an annotation is an expression of the user's, and may name what only a type checker imports
        return {}


def fields(hint: Hint) -> tuple[Hint, ...] | None:
    """The types of a tuple's items. An unannotated field is a tensor, as in TorchScript."""
    if is_named_tuple(hint):
        declared = annotations_of(hint)
        return tuple(declared.get(name, Tensor) for name in hint._fields)
    return typing.get_args(hint) if origin(hint) is tuple else None


def field_position(hint: Hint, name: str) -> int | None:
    """The position of the field `name` in a tuple of this type, or None if it cannot be told.

    Results such as that of `x.max(0)` are typed as plain tuples, so their fields are looked up in `torch.return_types`.
    """
    if is_named_tuple(hint):
        return hint._fields.index(name) if name in hint._fields else None
    results = (getattr(cls, "__match_args__", ()) for cls in vars(torch.return_types).values())
    found = {names.index(name) for names in results if name in names and len(names) == len(fields(hint) or ())}
    return found.pop() if len(found) == 1 else None


def of_value(value: object) -> Hint:
    """The type of a real value, or of one that stands for it under torch.export."""
    if isinstance(value, Tensor):
        return Tensor
    if isinstance(value, (torch.SymBool, torch.SymInt, torch.SymFloat)):
        return {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}[type(value)]
    return of_container(value, of_value)


def of_container(value: object, of_part: Callable[[Any], Hint]) -> Hint:
    """The type of a literal, whose parts `of_part` knows."""
    if type(value) in _PLAIN or is_named_tuple(type(value)):
        return type(value)
    if isinstance(value, torch.Size):
        return list[int]
    if isinstance(value, tuple):
        return generic(tuple, map(of_part, value))
    if isinstance(value, list):
        return generic(list, [union(map(of_part, value))])
    if isinstance(value, dict):
        return generic(dict, [union(map(of_part, value)), union(map(of_part, value.values()))])
    return None


_SCRIPT_KINDS = {
    "TensorType": Tensor, "IntType": int, "SymIntType": int, "FloatType": float, "BoolType": bool, "SymBoolType": bool,
    "ComplexType": complex, "StringType": str, "NoneType": NONE, "NumberType": NUMBER, "DeviceObjType": torch.device,
}  # fmt: skip


def of_script_type(found: Any) -> Hint:
    """The annotation for a type in an operator's schema."""
    kind = found.kind()
    parts = [of_script_type(part) for part in found.containedTypes()]
    if kind in ("OptionalType", "UnionType"):
        return union([*parts, NONE] if kind == "OptionalType" else parts)
    container = {"ListType": list, "TupleType": tuple, "DictType": dict}.get(kind)
    return generic(container, parts) if container else _SCRIPT_KINDS.get(kind)
