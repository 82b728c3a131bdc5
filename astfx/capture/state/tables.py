"""Writing a table by name as rows of one value and its names."""

from __future__ import annotations

from typing import TypeVar

Value = TypeVar("Value")


def by_name(rows: dict[Value, str]) -> dict[str, Value]:
    return {name: value for value, names in rows.items() for name in names.split()}
