"""The decisions of a trace that `explain` reports."""

from __future__ import annotations

from typing import Any, NamedTuple

from astfx.errors import Location


class Note(NamedTuple):
    """A decision that `explain` reports. The kinds are staged, checked, raises, guarded, specialized and opaque."""

    kind: str
    location: Location | None
    detail: str

    def to_dict(self) -> dict[str, Any]:
        file, line, function = self.location or ("", 0, "")
        source = self.location.text if self.location else ""
        return {
            "kind": self.kind,
            "file": file,
            "line": line,
            "function": function,
            "source": source,
            "detail": self.detail,
        }
