"""The rewriter's errors."""

from __future__ import annotations


class NotRewritable(Exception):
    """A function cannot be rewritten. `str()` gives the reason, and `no_source` says that no source was found."""

    def __init__(self, reason: str, no_source: bool = False) -> None:
        super().__init__(reason)
        self.no_source = no_source


class BrokenRewrite(RuntimeError):
    """Valid source was rewritten into invalid source, which is a bug in astfx."""
