"""A picture of a graph as DOT text, and as the SVG or PNG that Graphviz makes of it."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator

from torch import fx

from astfx.passes.drawing.picture import Box, Group, Picture

BOX_STYLES = {
    "argument": 'fillcolor="#e2f0d9", color="#6a9a4f"',
    "attribute": 'fillcolor="#f2f2f2", color="#a6a6a6", style=filled',
    "layer": 'fillcolor="#dbe9f9", color="#4a7ebb"',
    "collapsed": 'shape=box3d, fillcolor="#c5dbf5", color="#4a7ebb", style=filled',
    "operation": 'fillcolor="white", color="#7f7f7f"',
    "mode": 'fillcolor="#ece3f5", color="#8064a2"',
    "check": 'fillcolor="#fbe3e0", color="#c0504d", fontsize=9',
    "test": 'shape=diamond, fillcolor="#ffe08a", color="#bf9000", style=filled, margin=0.02',
    "join": 'fillcolor="#ffe08a", color="#bf9000"',
    "empty": 'shape=plain, style="", fontcolor="#7f7f7f"',
}
GROUP_STYLES = {
    "module": 'style="rounded,dashed"; color="#4a7ebb"; fontcolor="#2f5b8f"',
    "region": 'style="rounded,filled"; color="#bf9000"; fillcolor="#fff8e1"; fontcolor="#7f6000"',
    "arm": 'style="rounded,filled"; color="#d9c27a"; fillcolor="#fffdf6"; fontcolor="#7f6000"',
}
ARROW_STYLES = {
    "data": [],
    "control": ["style=dashed", 'color="#bf9000"'],
    "back": ["style=dashed", 'color="#bf9000"', "constraint=false", "tailport=e", "headport=e"],
}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_MOST_READABLE_BOXES = 150
_MOST_BOXES_TO_LAY_OUT = 1500  # beyond that, Graphviz would keep a notebook waiting


class GraphvizError(RuntimeError):
    """Graphviz is missing, or failed."""


def to_dot(picture: Picture) -> str:
    numbers: dict[Box | Group, int] = {}
    lines = [
        f"digraph {_quoted(picture.top.title)} {{",
        '  graph [fontname="Helvetica", fontsize=10, labeljust=l, nodesep=0.25, ranksep=0.3, newrank=true];',
        '  node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", height=0.28, width=0.4];',
        '  edge [color="#595959", arrowsize=0.6, fontname="Helvetica", fontsize=8, fontcolor="#595959"];',
        *_members(picture.top, numbers, "  "),
    ]
    for (source, target), arrow in picture.arrows.items():
        # A label pushes its arrow aside, unless the arrow has the weight to stay straight.
        label = [f"label={_quoted(*(f' {shape}' for shape in arrow.shapes))}", "weight=4"] if arrow.shapes else []
        style = ", ".join([*label, *ARROW_STYLES[arrow.kind]])
        lines.append(f"  n{numbers[source]} -> n{numbers[target]}{f' [{style}]' if style else ''};")
    return "\n".join([*lines, "}", ""])


def _members(group: Group, numbers: dict[Box | Group, int], indent: str) -> Iterator[str]:
    for member in group.members:
        number = numbers[member] = len(numbers)
        if isinstance(member, Box):
            yield f"{indent}n{number} [label={_quoted(*member.lines)}, {BOX_STYLES[member.kind]}];"
        else:
            yield f"{indent}subgraph cluster_{number} {{"
            yield f"{indent}  label={_quoted(member.title)}; {GROUP_STYLES[member.kind]};"
            yield from _members(member, numbers, indent + "  ")
            yield f"{indent}}}"


def _quoted(*lines: str) -> str:
    """Graphviz reads backslash escapes and HTML entities even in plain labels, and XML bans control characters."""
    visible = ("".join(each if each.isprintable() else repr(each)[1:-1] for each in line) for line in lines)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in visible) + '"'


def to_svg(picture: Picture) -> str:
    return _laid_out(picture, "-Tsvg").decode()


def to_png(picture: Picture) -> bytes:
    return _laid_out(picture, "-Tpng", "-Gdpi=120")  # at Graphviz's own 96, the shapes are hard to read


def _laid_out(picture: Picture, *options: str) -> bytes:
    """Runs the `dot` program, and raises GraphvizError if it is missing or fails."""
    program = shutil.which("dot")
    if program is None:
        raise GraphvizError("a picture needs the `dot` program, which is not in PATH; install Graphviz, or ask for DOT")
    done = subprocess.run([program, *options], input=to_dot(picture).encode(), capture_output=True)
    if done.returncode:
        message = " ".join(done.stderr.decode(errors="replace").split())
        raise GraphvizError(f"Graphviz failed: {message}; try a smaller depth")
    return done.stdout


def for_notebook(module: fx.GraphModule) -> dict[str, str]:
    """The deepest picture that is small enough to read. Without one, a notebook shows the text."""
    picture = Picture(module, None)
    for depth in (4, 3, 2, 1, 0):
        if _boxes(picture.top) > _MOST_READABLE_BOXES:
            picture = Picture(module, depth)
    try:
        return {"image/svg+xml": to_svg(picture)} if _boxes(picture.top) <= _MOST_BOXES_TO_LAY_OUT else {}
    except GraphvizError:
        return {}


def _boxes(member: Box | Group) -> int:
    return 1 if isinstance(member, Box) else sum(map(_boxes, member.members))
