"""`draw`: a graph as SVG or DOT, with regions and modules as nested boxes."""

from __future__ import annotations

import os
from pathlib import Path

from torch import fx

from astfx.passes.drawing import dot
from astfx.passes.drawing.picture import Picture

_FORMATS = {"svg": dot.to_svg, "dot": dot.to_dot, "gv": dot.to_dot}


def draw(
    module: fx.GraphModule,
    path: str | os.PathLike[str] | None = None,
    *,
    depth: int | None = None,
    format: str | None = None,
) -> str:
    """The picture as text, which is also written to `path` if there is one.

    `format` is "svg", which needs Graphviz, or "dot"; the default is the path's suffix, or else "svg".
    `depth` is how many levels of modules are opened: 0 draws each child of the root as one box, None opens all.
    """
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"draw takes a GraphModule, not a {type(module).__name__}; trace the model first")
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise ValueError(f"depth must be None or a whole number that is not negative, not {depth!r}")
    format = format or ("svg" if path is None else Path(path).suffix[1:].lower())
    if format not in _FORMATS:
        raise ValueError(f"draw writes 'svg' or 'dot', not {format!r}")
    text = _FORMATS[format](Picture(module, depth))
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text
