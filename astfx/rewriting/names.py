"""The identifiers that rewritten code adds to the user's."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import NamedTuple


class Reserved(NamedTuple):
    """Each default is used unless the user's source already spells it."""

    runtime: str = "_fx"
    frame: str = "_f"
    round: str = "_round"  # the unused target of a generated `for`
    subject: str = "_subject"  # numbered from the second `match` of a function on
    value: str = "_value"  # holds a value between its evaluation and its unpacking
    mask: str = "_masked"  # numbered; only ever seen by stage 1

    @classmethod
    def avoiding(cls, source: str) -> Reserved:
        # Trailing digits are dropped, so that a name is also free to be numbered.
        taken = {word.rstrip("0123456789") for word in re.findall(r"\b_\w*", source)}
        return cls(*(unused(name, taken) for name in cls()))


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def is_private(name: str) -> bool:
    return name.startswith("__") and not name.endswith("__")


def mangled(name: str, class_name: str | None) -> str:
    """`name` as the compiler spells it inside the class `class_name`."""
    prefix = (class_name or "").lstrip("_")
    return f"_{prefix}{name}" if prefix and is_private(name) else name
