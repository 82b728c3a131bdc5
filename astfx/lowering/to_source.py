"""A graph as plain Python."""

from __future__ import annotations

from torch import fx

from astfx.analysis.shape_text import has_shapes
from astfx.lowering.readable import write_function
from astfx.lowering.readable.draft import Draft
from astfx.lowering.source import imports_for


def to_source(module: fx.GraphModule, *, shapes: bool = False, source_lines: bool = False) -> str:
    """Imports, and a function `forward(self, ...)` with native `if`, `while`, `for`, `try` and `with`.

    It computes what the graph does when it is called with `module` as `self`.

    Args:
        shapes: note each value's dtype and shape in a comment. The graph must have them, in `meta["val"]`.
        source_lines: note the model's line above the statements that come from it.
    """
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"to_source takes a GraphModule, not {type(module).__name__}")
    if shapes and not has_shapes(module):
        raise ValueError(
            "the graph has no shapes to note; call astfx.propagate_shapes first, or trace with dynamic_shapes"
        )
    draft = Draft(module)
    lookups = draft.look_up_local_objects()
    function = write_function(draft, lookups, shapes=shapes, source_lines=source_lines)
    return "\n".join([*imports_for(draft.globals)[0], "", "", function]).lstrip("\n")
