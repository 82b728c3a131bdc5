"""The tests that a `match` statement is lowered to.

They are ordinary Python, and a tracer enters them as it does the user's code. They exist because the user's function
may have rebound `len` or `isinstance`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from astfx.value import Value

# `case int(n)` matches the subject itself.
_SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)
# Py_TPFLAGS_MAPPING. A class that is both a Sequence and a Mapping matches as only one of them.
_MATCHES_AS_MAPPING = 1 << 6


def is_sequence(subject: object, length: int, starred: bool = False) -> bool:
    if not isinstance(subject, Sequence) or isinstance(subject, (str, bytes, bytearray)):
        return False
    if isinstance(subject, Mapping) and type(subject).__flags__ & _MATCHES_AS_MAPPING:
        return False
    if starred:
        return length == 0 or len(subject) >= length  # `[*_]` does not ask for a length
    return len(subject) == length


def item_from_end(subject: Sequence[Value], distance: int) -> Value:
    return subject[len(subject) - distance]  # a Sequence need not take negative indices


def middle_items(subject: Iterable[Value], before: int, after: int) -> list[Value]:
    items = list(subject)
    return items[before : len(items) - after]


def has_keys(subject: object, keys: tuple[Value, ...]) -> bool:
    if not isinstance(subject, Mapping):
        return False
    if isinstance(subject, Sequence) and not type(subject).__flags__ & _MATCHES_AS_MAPPING:
        return False
    if keys and len(subject) < len(keys):
        return False
    for index, key in enumerate(keys):
        if key in keys[:index]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        if key not in subject:
            return False
    return True


def other_items(subject: Mapping[Value, Value], keys: tuple[Value, ...]) -> dict[Value, Value]:
    return {key: subject[key] for key in subject if key not in keys}


def is_instance(subject: object, cls: object, positional: int = 0, named: tuple[str, ...] = ()) -> bool:
    """Whether `subject` is a `cls` and has every attribute that the pattern asks for."""
    if not isinstance(cls, type):
        raise TypeError("called match pattern must be a class")
    if not isinstance(subject, cls):
        return False
    names = _positional_names(cls, positional) + named
    for index, name in enumerate(names):
        if name in names[:index]:
            raise TypeError(f"{cls.__name__}() got multiple sub-patterns for attribute {name!r}")
        if not hasattr(subject, name):
            return False
    return True


def _positional_names(cls: type, count: int) -> tuple[str, ...]:
    if count == 0:
        return ()
    names = getattr(cls, "__match_args__", ())
    if not isinstance(names, tuple):
        raise TypeError(f"{cls.__name__}.__match_args__ must be a tuple (got {type(names).__name__})")
    allowed = 1 if _matches_itself(cls) else len(names)
    if count > allowed:
        plural = "" if allowed == 1 else "s"
        raise TypeError(f"{cls.__name__}() accepts {allowed} positional sub-pattern{plural} ({count} given)")
    return names[:count]


def _matches_itself(cls: type) -> bool:
    return issubclass(cls, _SELF_MATCHING) and not hasattr(cls, "__match_args__")


def positional(subject: Value, cls: Value, index: int) -> Value:
    return subject if _matches_itself(cls) else getattr(subject, cls.__match_args__[index])
