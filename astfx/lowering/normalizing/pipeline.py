"""The passes in their order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import fx

from astfx.ir.regions import If, While, all_graphs, region_of
from astfx.lowering.normalizing.results import Normalized
from astfx.lowering.refusing import cannot_lower
from astfx.value import Value


def normalize(
    gm: fx.GraphModule,
    args: Sequence[Value],
    kwargs: Mapping[str, Value] | None,
    declaration: Any,
    *,
    carries_may_grow: bool = False,
    max_rounds: int | None = None,
    state: Literal["buffers", "reset", "io"] = "buffers",
    target: str = "torch.export",
) -> Normalized:
    """The graph in normal form. Raises LoweringError, which names `target`, for what has no such form."""
    for part in all_graphs(gm):
        for node in part.graph.nodes:
            region = region_of(node, part)
            if region is not None and not isinstance(region, (If, While)):
                raise cannot_lower(target, f"a {type(region).__name__} region", node)
    return Normalized(gm)
