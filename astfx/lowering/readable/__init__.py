"""Writes a graph as Python that reads like the model.

`draft` writes one statement for each node, each with a variable of its own. The other steps work on its syntax tree,
where Python's order of evaluation is plain to see.

    draft                  inlining               variables, idioms
    _1 = self.norm(x)
    _2 = _1.relu()         _2 = self.norm(x).relu()       h = self.norm(x).relu()
    _3 = _2.sum()
    _4 = _3 > 0
    if _4:                 if _2.sum() > 0:               if h.sum() > 0:
        _6 = -_2               _6 = -_2                       h = -h
        _5 = _6                _5 = _6
    else:                  else:
        _5 = _2                _5 = _2

`layout` then prints the tree, with comments and with long lines broken.
"""

from __future__ import annotations

from collections.abc import Sequence

from astfx.lowering.readable import idioms, inlining, variables
from astfx.lowering.readable.draft import Draft
from astfx.lowering.readable.layout import Layout


def write_function(
    draft: Draft, preamble: Sequence[str] = (), *, shapes: bool = False, source_lines: bool = False
) -> str:
    """The text of `forward`. The globals that it needs are in `draft.globals`."""
    function = draft.tree
    idioms.return_from_arms(function.body, draft)
    inlining.inline_temporaries(function, draft)
    layout = Layout(draft, shapes, source_lines)
    read_once = idioms.only_reads(function)
    variables.choose_names(function, draft)
    idioms.tidy(function, read_once)
    return layout.text(function, preamble)
