"""The decisions of a trace that `explain` reports."""

from __future__ import annotations

from typing import Literal, NamedTuple

from astfx.errors import Location

NoteKind = Literal["staged", "checked", "raises", "guarded", "specialized", "opaque", "proxied", "differs", "shape"]


class Note(NamedTuple):
    """A decision that `explain` reports."""

    kind: NoteKind
    location: Location | None
    detail: str

    def to_dict(self) -> dict[str, str | int]:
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
