"""Control flow in the graph: stateless containers of child graphs.

A region is called with the model's modules and tensors as operands, so it owns no state. All its
graphs take the same operands in the same order, and return a tuple.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import fx, nn
from torch.jit import is_tracing

from astfx.ir import modes
from astfx.ir.tree import fetch
from astfx.torch_private import modules
from astfx.value import Value

R = TypeVar("R", bound="Region")

UNUSED = "unused"
"""The key in `meta` for the positions of the Nones that nobody reads: in an output, or among a loop's first values."""

CAUGHT = "errors_are_caught"
"""The key in a graph's `meta` which says that a Try surrounds it, so that any node matters by raising."""

PIECE = "is_piece"
"""The key in a graph's `meta` which says that `split_module` made it, as one piece of another graph."""


class LoweringError(RuntimeError):
    """A graph holds a construct that the format it is lowered to cannot express."""


class Region(nn.Module):
    """Base of the containers. Its children are its graphs."""

    _is_impure = True  # stock dead code elimination cannot see inside, so it has to keep the call
    leading = 0  # how many arguments of a call come before the operands

    def __init__(self, **graphs: fx.GraphModule) -> None:
        super().__init__()
        modules.children(self).update(graphs)

    def __call__(self, *arguments: Value, **by_name: Value) -> Value:
        """Skips nn.Module's call machinery, which costs as much as the rest of a branch, unless a hook needs it."""
        if by_name or modules.has_forward_hooks(self):
            return super().__call__(*arguments, **by_name)
        return self.forward(*arguments)

    def graphs(self) -> dict[str, fx.GraphModule]:
        """The child graphs by name, in the order of their arms."""
        return modules.children(self)

    @property
    def varying(self) -> int:
        """How many of the first operands reach the graphs as other values than were passed."""
        return getattr(self, "carried", 0) + getattr(self, "arguments", 0)

    def with_graphs(self: R, graphs: Mapping[str, fx.GraphModule], **settings: object) -> R:
        """A region like this one. Graphs made from a graph share its regions, so passes replace and never edit them."""
        twin = modules.shallow_copy(self)
        twin.graphs().update(graphs)
        vars(twin).update(settings)
        return twin

    def _record(self, *arguments: Value) -> Value:
        """What a call does under another tracer, which would otherwise keep only the path that it saw."""
        proxy = next((argument for argument in arguments if isinstance(argument, fx.Proxy)), None)
        if proxy is None:
            raise LoweringError(
                f"torch.jit.trace would keep only one path through this {type(self).__name__} region; "
                "use torch.jit.script or torch.export"
            )
        tracer: Any = proxy.tracer
        return tracer.create_proxy("call_module", tracer.path_of_module(self), arguments, {})


class If(Region):
    """`if_0(test, *operands)` runs `then` or `orelse`."""

    leading = 1

    def __init__(self, then: fx.GraphModule, orelse: fx.GraphModule) -> None:
        super().__init__(then=then, orelse=orelse)

    def forward(self, test: Value, *operands: Value) -> tuple[Value, ...]:
        if isinstance(test, fx.Proxy) or is_tracing():
            return self._record(test, *operands)
        return self.graphs()["then" if test else "orelse"].forward(*operands)


class Switch(Region):
    """`switch_0(index, *operands)` runs the graph `case_<index>`."""

    leading = 1

    def __init__(self, cases: Sequence[fx.GraphModule]) -> None:
        super().__init__(**{f"case_{index}": case for index, case in enumerate(cases)})

    def forward(self, index: int, *operands: Value) -> tuple[Value, ...]:
        if isinstance(index, fx.Proxy) or is_tracing():
            return self._record(index, *operands)
        return self.graphs()[f"case_{index}"].forward(*operands)


class While(Region):
    """`while_0(test, *carried, *operands)` gives the last carried values.

    The body takes `(*carried, *operands)` and returns `(test, *carried)`.
    """

    leading = 1

    def __init__(self, body: fx.GraphModule, carried: int) -> None:
        super().__init__(body=body)
        self.carried = carried

    def forward(self, test: Value, *operands: Value) -> tuple[Value, ...]:
        if isinstance(test, fx.Proxy) or is_tracing():
            return self._record(test, *operands)
        body = self.graphs()["body"].forward
        carried, fixed = operands[: self.carried], operands[self.carried :]
        while test:
            results = body(*carried, *fixed)
            test, carried = results[0], results[1:]
        return tuple(carried)


class Try(Region):
    """`try_0(*operands)` gives `(None, *results)`, or `(error, None, ...)` when the body raises.

    The handlers are ordinary branches on that error, after the region.
    """

    def __init__(self, body: fx.GraphModule, results: int) -> None:
        super().__init__(body=body)
        self.results = results
        for graph in all_graphs(body):
            graph.meta[CAUGHT] = True

    def forward(self, *operands: Value) -> tuple[Value, ...]:
        if is_tracing() or any(isinstance(operand, fx.Proxy) for operand in operands):
            return self._record(*operands)
        depth = modes.depth()
        try:
            return (None, *self.graphs()["body"].forward(*operands))
        except Exception as error:
            modes.unwind(depth)
            return (error, *[None] * self.results)


class Checkpoint(Region):
    """`checkpoint_0(*arguments, *operands)` runs the body under activation checkpointing.

    Only the first `arguments` values are passed through torch, as the model passed them: the
    reentrant variant decides by those whether there are gradients at all.
    """

    def __init__(self, body: fx.GraphModule, arguments: int, options: dict[str, Any]) -> None:
        super().__init__(body=body)
        self.arguments = arguments
        self.options = options

    def forward(self, *operands: Value) -> tuple[Value, ...]:
        if any(isinstance(operand, fx.Proxy) for operand in operands):
            return self._record(*operands)
        body, fixed = self.graphs()["body"].forward, operands[self.arguments :]
        return torch.utils.checkpoint.checkpoint(
            lambda *arguments: body(*arguments, *fixed), *operands[: self.arguments], **self.options
        )


class Transform(Region):
    """`vmap_0(*arguments, *operands)` gives `(torch.func.<name>(body, *settings, **options)(*arguments),)`.

    The body returns a 1-tuple with the function's result.
    """

    def __init__(
        self, body: fx.GraphModule, arguments: int, name: str, settings: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        super().__init__(body=body)
        self.arguments = arguments
        self.name = name
        self.settings = settings
        self.options = options

    def forward(self, *operands: Value) -> tuple[Value, ...]:
        if any(isinstance(operand, fx.Proxy) for operand in operands):
            return self._record(*operands)
        body, fixed = self.graphs()["body"].forward, operands[self.arguments :]
        transform = getattr(torch.func, self.name)
        function = transform(lambda *arguments: body(*arguments, *fixed)[0], *self.settings, **self.options)
        return (function(*operands[: self.arguments]),)


def region_of(node: fx.Node, owner: nn.Module | None) -> Region | None:
    """The region that a node of `owner`'s graph calls, if it calls one."""
    if node.op != "call_module":
        return None
    called = fetch(owner, str(node.target))
    return called if isinstance(called, Region) else None


def results_of(graph: fx.Graph) -> Any:
    """What a graph returns, as an argument: for a region's graph, a tuple."""
    return graph.output_node().args[0]


def result_position(user: fx.Node) -> int | None:
    """Which result a user of a region's call picks, or None if it takes them all."""
    index = user.args[1] if user.target is operator.getitem else None
    return index if isinstance(index, int) and index >= 0 else None


def all_graphs(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """The module and the graphs of all its regions, outermost first."""
    yield module
    for node in module.graph.find_nodes(op="call_module"):
        if region := region_of(node, module):
            for child in region.graphs().values():
                yield from all_graphs(child)
