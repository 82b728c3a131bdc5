"""The nesting of nodes while tracing.

All nodes are recorded in one flat fx graph, so that a tracer's hooks see them and their names are unique. Blocks say
which region each belongs to; `assembly` turns them into graphs at the end. A node in no block is discarded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar, cast

from torch import fx
from torch.fx.node import Argument

from astfx.capture.state.values import Marker
from astfx.errors import Location
from astfx.value import Value

Nested = TypeVar("Nested")
RegionKind: TypeAlias = Literal["if", "switch", "while", "try", "checkpoint", "transform"]

Output: TypeAlias = "Argument | Marker"
"""A node argument, or UNSET on a path where nothing will read it."""


class Block:
    """A run of nodes. `results` holds one node argument for each result of its region, or UNSET.

    A block that `follows` another runs right after it, and is kept apart only because it may yet be moved or dropped.
    """

    __slots__ = ("follows", "nodes", "parameters", "results")

    def __init__(self, nodes: Iterable[fx.Node] = (), follows: Block | None = None) -> None:
        self.nodes, self.follows = list(nodes), follows
        self.parameters: list[fx.Node] = []
        self.results: list[Output] = []

    def path_from(self, root: Block) -> list[fx.Node] | None:
        """The nodes from the start of `root` to the end of this block; None if a region lies between."""
        if self is root:
            return self.nodes
        before = None if self.follows is None else self.follows.path_from(root)
        return None if before is None else before + self.nodes


@dataclass(eq=False)
class StagedRegion:
    """A region while it is traced. For a branch, the block at position i runs when the test or index is i.

    A loop's result i starts as `initial[i]` and reaches the body as parameter i; `again` is the body's next test.
    For a checkpoint or a transform, `initial` holds the arguments, which reach the body as its parameters.
    """

    kind: RegionKind
    blocks: list[Block]
    site: Location | None
    test: Argument = None
    """What picks the arm of a branch, or says whether a loop runs its first iteration."""
    initial: list[Output] = field(default_factory=list)
    again: Argument = None
    settings: tuple[Value, ...] = ()
    """The last arguments for the constructor of the region's class in `ir.regions`."""
    node: fx.Node = field(init=False, repr=False)
    """The call of the region, from `Recorder.add_region` on. Assembly gives it its arguments."""
    results: list[fx.Node] = field(default_factory=list)
    differentiable: set[fx.Node] | None = None
    """For a reentrant checkpoint, what its function returns. In the model, nothing else in it has a gradient."""


def map_nodes(nested: Nested, replace: Callable[[fx.Node], Argument]) -> Nested:
    """`fx.node.map_arg`, for node arguments that may have UNSET among them."""
    return cast("Nested", fx.node.map_arg(cast("Argument", nested), replace))


def as_argument(output: Output) -> Argument:
    """What stands for an output in the graph, where UNSET is None."""
    return None if isinstance(output, Marker) else output


def inputs_of(argument: Output | Sequence[object]) -> list[fx.Node]:
    """The nodes inside a node argument."""
    if isinstance(argument, fx.Node):
        return [argument]
    found: list[fx.Node] = []
    map_nodes(argument, found.append)
    return found


def nested_nodes(nodes: Iterable[fx.Node], regions: dict[fx.Node, StagedRegion]) -> Iterator[fx.Node]:
    """The nodes, with those of their regions in place of the regions."""
    for node in nodes:
        if node in regions:
            for block in regions[node].blocks:
                yield from nested_nodes(block.nodes, regions)
        else:
            yield node
