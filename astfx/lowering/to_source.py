"""A graph as plain Python."""

from __future__ import annotations

from torch import fx

from astfx.ir.lowering.source import local_objects
from astfx.lowering.source import SourceWriter, imports_for


def to_source(module: fx.GraphModule) -> str:
    """Imports, and a function `forward(self, ...)` with native `if`, `while`, `for`, `try` and `with`.

    It computes what the graph does when it is called with `module` as `self`.
    """
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"to_source takes a GraphModule, not {type(module).__name__}")
    writer = SourceWriter(module)
    function = writer.function()
    imports, nameless = imports_for(writer.globals)
    if nameless:
        # A signature is evaluated before there is a `self` to ask, so it does without such annotations.
        lookup = writer.reference(local_objects)
        fetched = [f"    {name} = {lookup}(self)[{name!r}]" for name in nameless]
        header = f"def forward({writer.signature(writer.placeholders, annotated=False)}):"
        function = "\n".join([header, *fetched, function.partition("\n")[2]])
        imports, _ = imports_for(writer.globals)
    return "\n".join([*imports, "", "", function]).lstrip("\n")
