"""`explain`: what astfx did with each line of a model, and whether torch.fx would have managed."""

from __future__ import annotations

import itertools
import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from astfx.analysis.shape_text import shape_text
from astfx.capture.state.notes import Note as TraceNote
from astfx.capture.state.options import Options
from astfx.capture.state.signals import TraceError
from astfx.errors import Location, TraceWarning
from astfx.integrations import checking, proxy
from astfx.ir.codegen import parameter_name
from astfx.ir.nodes import VARIABLE, last_frame
from astfx.ir.regions import all_graphs, region_of
from astfx.passes.shapes import clear_shapes, propagate_shapes
from astfx.quiet import warnings_ignored
from astfx.verification.report import Report

Note = dict[str, Any]
Paint = Callable[[str, str], str]

_MOST_NOTES_ON_A_LINE = 4  # each layer of a deep model may leave its own


@dataclass(frozen=True, repr=False)
class Explanation:
    """The report of `explain`. `str()` gives it as text, and `to_dict()` as JSON data."""

    name: str
    module: fx.GraphModule | None
    """The graph, or None if astfx refuses the model."""
    refusal: TraceError | None
    notes: list[Note]
    fx_status: str
    """What torch.fx does: "fails", "wrong", "agrees", or "unchecked" if it gives a graph and there is no example."""
    fx_reason: str
    verification: Report | None = None
    """With `check=True`, what `verify` says of the graph. The text and the dict show it unless the graph passed."""
    shapes: list[Note] = field(default_factory=list)
    """With `shapes=True`, a note for each argument and each of the model's variables whose shape is known."""

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data."""
        nodes, regions = self._sizes()
        return {
            "name": self.name,
            "traced": self.module is not None,
            "nodes": nodes,
            "regions": regions,
            "refusal": self.refusal and _refusal_as_dict(self.refusal),
            "notes": [dict(note) for note in self.notes if note["kind"] != "guarded"],
            "guards": [dict(note) for note in self.notes if note["kind"] == "guarded"],
            "torch_fx": {"status": self.fx_status, "reason": self.fx_reason},
            **({"shapes": [dict(note) for note in self.shapes]} if self.shapes else {}),
            **({} if self._failed_check is None else {"verification": self._failed_check.to_dict()}),
        }

    def text(self, paint: Paint = lambda role, text: text) -> str:
        """The report for a reader. `paint` may colour a text by its role: a kind of note, "refused" or "place"."""
        if self.refusal is not None:
            parts = [f"{self.name}: {paint('refused', 'refused')}", textwrap.indent(str(self.refusal), "  ")]
        else:
            nodes, regions = self._sizes()
            parts = [f"{self.name}: traced, {_counted(nodes, 'node')}, {_counted(regions, 'region')}"]
        if (failed := self._failed_check) is not None:
            verdict = paint("error", "wrong") if failed.difference else paint("warning", "unchecked")
            parts.append(f"{verdict}: {str(failed).removeprefix(f'{failed.name}: ')}")
        everything = _by_line([*self.notes, *self.shapes])
        for (file, line), group in itertools.groupby(everything, lambda note: (note["file"], note["line"])):
            notes = list(group)
            lines = [paint("place", "arguments and modes")]
            if file:
                lines = [paint("place", f"{_shortened(file)}:{line}") + f" in {notes[0]['function']}"]
                lines += [f"    {notes[0]['source']}"] if notes[0]["source"] else []
            shown = notes[:_MOST_NOTES_ON_A_LINE] if file else notes
            lines += [f"  {paint(note['kind'], note['kind'])}: {note['detail']}" for note in shown]
            if hidden := Counter(note["kind"] for note in notes[len(shown) :]):
                lines.append("  and " + ", ".join(f"{count} more {kind}" for kind, count in hidden.items()))
            parts.append("\n".join(lines))
        if self.refusal is None and not self.notes:
            parts.append("Nothing was staged, checked, guarded, specialized or kept opaque.")
        return "\n\n".join([*parts, self.fx_reason])

    def __repr__(self) -> str:
        return self.text()

    @property
    def _failed_check(self) -> Report | None:
        return None if self.verification else self.verification

    def _sizes(self) -> tuple[int, int]:
        graphs = [] if self.module is None else list(all_graphs(self.module))
        calls = [region_of(node, each) for each in graphs for node in each.graph.nodes]
        return len(calls), sum(region is not None for region in calls)


def explain(
    root: Callable[..., Any],
    concrete_args: dict[str, Any] | None = None,
    *,
    check: bool = False,
    shapes: bool = False,
    **options: Any,
) -> Explanation:
    """Trace as `symbolic_trace` would, and report by source line what became of the model, and why.

    A refusal is part of the report, and is not raised. With an example, torch.fx's graph is checked against eager.
    With `check`, so is astfx's, and a difference is part of the report too.
    With `shapes`, each line also shows the shapes that it assigns: those under `dynamic_shapes`, or else the example's.
    """
    settings = Options(**options)
    if shapes and not settings.has_example:
        raise ValueError("shapes=True needs an example; give example_args or example_kwargs")
    module = refusal = verification = None
    with warnings_ignored(TraceWarning):  # the report says the same
        try:
            module, verification = checking.capture_and_verify(root, concrete_args, settings, check)
        except TraceError as error:
            refusal = error
        attempt = proxy.attempt(root, concrete_args, settings)
    name = type(root).__name__ if isinstance(root, nn.Module) else getattr(root, "__name__", type(root).__name__)
    notes = [] if module is None else _by_line(module.meta["notes"])
    shape_notes = _shapes_of(module, options) if shapes and module is not None else []
    return Explanation(name, module, refusal, notes, attempt.status, attempt.reason, verification, shape_notes)


def _shapes_of(module: fx.GraphModule, options: dict[str, Any]) -> list[Note]:
    if options.get("dynamic_shapes") is not None:
        return _by_line(list(_shape_notes(module)))
    propagate_shapes(module, options.get("example_args") or (), options.get("example_kwargs"), dynamic_shapes={})
    notes = _by_line(list(_shape_notes(module)))
    clear_shapes(module)  # the graph takes other sizes too, for which these would be false
    return notes


def _shape_notes(module: fx.GraphModule) -> Iterator[Note]:
    for node in module.graph.find_nodes(op="placeholder"):
        if shape := shape_text(node):
            yield TraceNote("shape", None, f"{parameter_name(node)} is {shape}").to_dict()
    for node in (node for part in all_graphs(module) for node in part.graph.nodes):
        if VARIABLE in node.meta and (frame := last_frame(node)) and (shape := shape_text(node)):
            place = Location(frame["file"], int(frame["line"]), frame["function"])
            is_assigned_here = node.meta[VARIABLE] in re.findall(r"\w+", frame["text"].partition("=")[0])
            subject = node.meta[VARIABLE] if is_assigned_here else "the result"  # which a caller assigns
            yield TraceNote("shape", place, f"{subject} is {shape}").to_dict()
    if shape := shape_text(module.graph.output_node()):
        yield TraceNote("shape", None, f"the result is {shape}").to_dict()


def _by_line(notes: list[Note]) -> list[Note]:
    """Files in the order that the trace met them, then the guards without a line. Repeated layers count once."""
    distinct = list({tuple(note.items()): note for note in notes}.values())
    files = list(dict.fromkeys(note["file"] for note in distinct))
    return sorted(distinct, key=lambda note: (not note["file"], files.index(note["file"]), note["line"]))


def _refusal_as_dict(error: TraceError) -> dict[str, Any]:
    file, line, function = error.location or ("", 0, "")
    place = {"file": file, "line": line, "function": function, "source": error.location.text if error.location else ""}
    return {"reason": error.reason, **place, "cause": error.cause, "fix": error.fix}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _shortened(file: str) -> str:
    return file.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.path.join(os.getcwd(), ""))
