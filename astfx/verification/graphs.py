"""`verify`, which adds to the comparison what only a graph can tell: the arms that ran, and the node that raised."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from astfx import structures
from astfx.errors import Location
from astfx.ir import nodes
from astfx.ir.regions import If, Switch, While, region_of
from astfx.ir.tree import fetch
from astfx.torch_private.entry_points import node_position
from astfx.verification import origins
from astfx.verification.calls import example_call, given_calls
from astfx.verification.comparison import Inspector, compare
from astfx.verification.locating import Site
from astfx.verification.report import Arm, Report

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in ', re.MULTILINE)
_KINDS = {If: "arm", Switch: "arm", While: "loop body"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def verify(
    traced: Callable[..., Any],
    model: Callable[..., Any],
    example_args: Sequence[Any] = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    calls: Iterable[Any] = (),
) -> Report:
    """Run copies of a graph and its model side by side, and report whether they agree. Both are left as they were.

    Args:
        traced: a GraphModule from astfx or torch.fx, or any other callable that should do what the model does.
        model: a module, a function, or a bound method.
        example_args, example_kwargs: one call. Others are made up from it, with other values, signs and sizes.
        calls: further calls. Each is a tuple of arguments, a dict of keyword arguments, or an object with `args` and
            `kwargs`.
    """
    for name, given in (("traced", traced), ("model", model)):
        if not callable(given) or isinstance(given, type):
            hint = "; make a GraphModule of it first" if isinstance(given, fx.Graph) else ""
            kind = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
            raise TypeError(f"{name} must be a module or a function, not {kind}{hint}")
    example, others = example_call(example_args, example_kwargs), given_calls(calls)
    if others and not example.named():
        example, *others = others
    return compare(traced, model, example, others, inspector=GraphInspector(traced))


class _Arm(NamedTuple):
    kind: str
    call: fx.Node
    graph: fx.GraphModule


def _graphs_in(module: Any, prefix: str = "") -> Iterator[tuple[str, fx.Node, Any, fx.GraphModule]]:
    """Each graph that the module calls at any depth: its name, the calling node, the called module, and itself."""
    for node in module.graph.find_nodes(op="call_module") if isinstance(module, fx.GraphModule) else ():
        region, called = region_of(node, module), fetch(module, str(node.target))
        inner = {f".{name}": graph for name, graph in region.graphs().items()} if region else {"": called}
        for step, graph in inner.items():
            if isinstance(graph, fx.GraphModule):
                yield f"{prefix}{node.target}{step}", node, called, graph
                yield from _graphs_in(graph, f"{prefix}{node.target}{step}.")


def _arms_of(module: Any) -> dict[str, _Arm]:
    found = _graphs_in(module)
    return {
        name: _Arm(_KINDS[type(called)], node, graph) for name, node, called, graph in found if type(called) in _KINDS
    }


def _location(node: fx.Node) -> Location | None:
    frame = nodes.last_frame(node)
    return frame and Location(frame["file"], int(frame["line"]))


def _start(arm: _Arm) -> Location | None:
    """The arm's first line in the function that has its test. The node's own line may be deep in a callee."""
    test = _location(arm.call)
    depth = len(_FRAME.findall(arm.call.meta.get("stack_trace") or ""))
    lines = []
    for node in arm.graph.graph.nodes:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "") if node.op.startswith("call") else []
        if frames:
            file, line = frames[min(depth, len(frames)) - 1]
            lines.append(Location(file, int(line)))
    return next((each for each in lines if test is None or each[:2] != test[:2]), next(iter(lines), None))


class GraphInspector(Inspector):
    def __init__(self, traced: Any) -> None:
        self._arms = _arms_of(traced)
        self._places = {name: (_location(arm.call), _start(arm)) for name, arm in self._arms.items()}
        self._ran: set[str] = set()
        self._covered: set[str] = set()

    def watch(self, twin: Any) -> None:
        for name, arm in _arms_of(twin).items():
            if arm.graph is not self._arms[name].graph:  # a graph that cannot be copied is left alone
                vars(arm.graph)["forward"] = self._noting(name, arm.graph.forward)

    def _noting(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*operands: Any) -> Any:
            self._ran.add(name)
            return forward(*operands)

        return noted

    def take_new_arms(self) -> set[str]:
        new, self._ran = self._ran - self._covered, set()
        return new

    def cover(self, arms: set[str]) -> None:
        self._covered |= arms

    def arms(self) -> list[Arm]:
        return [Arm(name, arm.kind, *self._places[name], name in self._covered) for name, arm in self._arms.items()]

    def thresholds(self) -> list[float]:
        tests = [arm.call.args[0] for name, arm in self._arms.items() if name not in self._covered]
        compared = (node.args for node in structures.walk(tests, _operands) if _is_comparison(node))
        numbers = (each for args in compared for each in args if type(each) in (int, float) and math.isfinite(each))
        return list(dict.fromkeys(numbers))

    def site_of(self, error: Exception) -> Site:
        for frame, line in origins.frames_of(error):
            module = frame.f_locals.get("self")
            if isinstance(module, fx.GraphModule) and frame.f_code is type(module).forward.__code__:
                if (position := node_position(module, line)) is not None:
                    node = list(module.graph.nodes)[position]
                    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                    return Site(paths[-1] if paths else "", _location(node))
        return Site()


def _operands(value: Any) -> Sequence[Any]:
    """The nodes behind a test, as far back as its comparisons."""
    if isinstance(value, fx.Node):
        return () if _is_comparison(value) else value.all_input_nodes
    return value if isinstance(value, list) else ()


def _is_comparison(node: Any) -> bool:
    return isinstance(node, fx.Node) and getattr(node.target, "__name__", node.target) in _COMPARISONS
