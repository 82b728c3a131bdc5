"""`draw`: a graph as SVG, PNG or DOT, with regions and modules as nested boxes."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from torch import fx

from astfx.passes.drawing import dot
from astfx.passes.drawing.picture import Picture

_FORMATS: dict[str, Callable[[Picture], str | bytes]] = {
    "svg": dot.to_svg,
    "png": dot.to_png,
    "dot": dot.to_dot,
    "gv": dot.to_dot,
}


def draw(
    module: fx.GraphModule,
    path: str | os.PathLike[str] | None = None,
    *,
    depth: int | None = None,
    format: str | None = None,
    bookkeeping: bool = False,
) -> str | bytes:
    """The picture, as bytes for PNG and else as text. It is also written to `path` if there is one.

    Arrows are labelled with the shapes that the graph has in `meta["val"]`.
    `format` is "svg" or "png", which need Graphviz, or "dot"; the default is the path's suffix, or else "svg".
    `bookkeeping` also draws the guards, and the nodes that only work on sizes, dtypes and devices.
    `depth` is how many levels of modules are opened: 0 draws each child of the root as one box, None opens all.
    """
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"draw takes a GraphModule, not a {type(module).__name__}; trace the model first")
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise ValueError(f"depth must be None or a whole number that is not negative, not {depth!r}")
    format = format or ("svg" if path is None else Path(path).suffix[1:].lower())
    if format not in _FORMATS:
        raise ValueError(f"draw writes 'svg', 'png' or 'dot', not {format!r}")
    drawn = _FORMATS[format](Picture(module, depth, bookkeeping))
    if path is not None:
        Path(path).write_bytes(drawn if isinstance(drawn, bytes) else drawn.encode())
    return drawn
