"""What has been taken for granted about some nodes, and which of that the graph has come to depend on.

An assumption costs nothing until an answer rests on it. Take `y = x.t()`, with a matrix for `x` in the example. Asking
for the rank of `y` marks the rank of `x` as used, and so the finished graph guards it. If nobody asks, the graph takes
any rank.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, fx

from astfx.analysis.abstract import type_of_object
from astfx.torch_private import tracing


class Assumption(NamedTuple):
    """The aspects are the keywords of `checks.guard_argument`, with the values that they had while tracing."""

    name: str
    aspects: dict[str, Any]
    used: set[str]


def aspects_of(value: Any) -> dict[str, Any]:
    """What may be assumed of a value that is like this one."""
    aspects: dict[str, Any] = {"type": type_of_object(value).__qualname__}
    if isinstance(value, Tensor):
        with tracing.without_torch_function():
            aspects.update(rank=value.dim(), dtype=value.dtype)
    elif isinstance(value, np.ndarray):
        aspects.update(rank=value.ndim)
    return aspects


Sources = Callable[[fx.Node], Iterable[fx.Node]]


class Assumptions(dict[fx.Node, Assumption]):
    def __init__(self) -> None:
        super().__init__()
        self._visited: dict[tuple[Sources, tuple[str, ...]], set[fx.Node]] = defaultdict(set)
        self._later: dict[fx.Node, list[fx.Node]] = {}

    def add(self, node: fx.Node, name: str, **aspects: Any) -> Assumption:
        """`name` stands for the node in the guard's message."""
        return self.setdefault(node, Assumption(name, aspects, set()))

    def use(self, nodes: Iterable[fx.Node], aspects: tuple[str, ...], sources: Sources) -> None:
        """Mark these aspects of the nodes and of all that `sources` leads to. No node is visited twice in a trace."""
        visited, pending = self._visited[sources, aspects], list(nodes)
        while pending:
            node = pending.pop()
            if node not in visited:
                visited.add(node)
                if node in self:
                    self[node].used.update(aspects)
                pending += (*sources(node), *self._later.get(node, ()))

    def add_sources(self, node: fx.Node, later: Iterable[fx.Node]) -> None:
        """What was inferred of the node also rests on these, which did not exist when it may have been used."""
        self._later.setdefault(node, []).extend(later)
        for (sources, aspects), visited in self._visited.items():
            if node in visited:
                self.use(self._later[node], aspects, sources)
