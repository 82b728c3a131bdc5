"""What `dynamic_shapes=` does to a graph: guard the declaration, fold what follows from it, and simplify.

`entry` adds the guard. `folding` is the walk of `simplify` with the answers of the shape analysis, `trust` says
which of them need no guard, `spelling` turns them into node arguments, and `loops` counts the iterations of a loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from astfx.analysis.shapes import Declaration, analyse
from astfx.ir import checks
from astfx.ir.nodes import last_frame
from astfx.ir.regions import all_graphs, region_of
from astfx.passes.declared_sizes import entry
from astfx.passes.declared_sizes.folding import Folder
from astfx.passes.simplification.driver import Simplifier, run_round
from astfx.value import Value

__all__ = ["apply_declaration"]


def apply_declaration(
    module: fx.GraphModule, args: Sequence[Value], kwargs: Mapping[str, Value], declaration: Declaration
) -> None:
    """Narrow the graph, in place, to the calls that the declaration allows. Its nodes get their shapes."""
    entry.add_guard(module, args, kwargs, declaration)
    while True:
        shapes = analyse(module, args, kwargs, declaration)
        shapes.note()
        folder = Folder(module, shapes)
        has_changed = run_round(folder)
        folder.finish()
        if not folder.has_unrolled:  # else each iteration now has sizes of its own, which the analysis has not seen
            break
    while has_changed:
        has_changed = run_round(Simplifier(module))
    if len(list(all_graphs(module))) > 1:  # a region may have lost operands or results, which its notes list
        analyse(module, args, kwargs, declaration).note()
    module.recompile()
    if "notes" in module.meta:
        module.meta["notes"] = [*_current_notes(module), *entry.notes(declaration)]


def _current_notes(module: fx.GraphModule) -> list[dict[str, Any]]:
    """What `explain` reports, without the regions and checks that are gone."""
    left = set()
    for part in all_graphs(module):
        for node in part.graph.nodes:
            is_check = getattr(node.target, "__module__", None) == checks.__name__
            if (is_check or region_of(node, part)) and (frame := last_frame(node)):
                left.add(("checked" if is_check else "staged", frame["file"], int(frame["line"])))
    return [
        note
        for note in module.meta["notes"]
        if note["kind"] not in ("checked", "staged") or (note["kind"], note["file"], note["line"]) in left
    ]
