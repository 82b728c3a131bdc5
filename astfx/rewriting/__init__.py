"""From a function's source to code that calls `astfx.runtime`. docs/rewriting.md describes the two stages.

Importing this package is cheap: it never imports torch, and imports libcst only when there is control flow to lower.
"""

from astfx.rewriting.errors import NotRewritable
from astfx.rewriting.functions import is_rewritten, original_code, rewritten
from astfx.rewriting.source_to_source import rewrite

__all__ = ["NotRewritable", "is_rewritten", "original_code", "rewrite", "rewritten"]
