"""What a drawing of a graph shows: boxes in nested groups, and arrows. `dot` turns it into text for Graphviz."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from astfx.analysis.effects import Effects
from astfx.ir import checks, modes, ops, root
from astfx.ir.codegen import Printer
from astfx.ir.nodes import calls, calls_operator, last_frame, nodes_in
from astfx.ir.regions import If, Region, Switch, While, region_of

_LONGEST_LINE = 44
_Scope = tuple[str, str, str]  # one call of a module: a key of its own, the module's path, and its class


@dataclass(eq=False)
class Box:
    """A node, or a whole module. The kinds are those of `dot.BOX_STYLES`."""

    kind: str
    lines: list[str]


@dataclass(eq=False)
class Group:
    """A module, a region, or one graph of a region."""

    kind: str
    title: str
    members: list[Box | Group] = field(default_factory=list)
    scopes: dict[str, Box | Group] = field(default_factory=dict)


_Sources = tuple[Box, ...]  # where a value is drawn as coming from


class Picture:
    """Modules more than `depth` calls below the root are one box each, with all that they contain."""

    def __init__(self, module: fx.GraphModule, depth: int | None) -> None:
        self.top = Group("module", type(module).__name__)
        self.arrows: dict[tuple[Box, Box], str] = {}  # the kinds are those of `dot.ARROW_STYLES`
        self._depth = depth
        self._effects = Effects(module)
        self._printer = _ArgumentPrinter(())
        self._graph(module, self.top, (), None)

    def _graph(
        self, module: fx.GraphModule, group: Group, outer: Sequence[_Scope], operands: Sequence[_Sources] | None
    ) -> _Sources:
        """Draw a graph, and give the sources of its results. A region's placeholders stand for `operands`."""
        placeholders = module.graph.find_nodes(op="placeholder")
        sources = self._arguments(module.graph) if operands is None else dict(zip(placeholders, operands))
        for node in module.graph.nodes:
            if node in sources:
                continue
            inputs = _union(sources[each] for each in node.all_input_nodes)
            if node.op == "output" and operands is not None:
                return inputs
            if self._is_plumbing(node):
                sources[node] = inputs
                continue
            scopes = self._scopes(node, outer)
            place = self._place(group, scopes, len(outer))
            region = region_of(node, module)
            if isinstance(place, Box):
                box = place
            elif region is not None:
                sources[node] = (self._region(node, region, place, scopes, sources),)
                continue
            else:
                place.members.append(box := self._box(node))
            self._connect(inputs, box)
            sources[node] = (box,)
        return ()

    def _region(
        self, node: fx.Node, region: Region, place: Group, scopes: Sequence[_Scope], sources: dict[fx.Node, _Sources]
    ) -> Box:
        arguments = [_union(sources[each] for each in nodes_in(argument)) for argument in node.args]
        operands = arguments[region.leading :]
        frame = Group("region", _title(node, region))
        place.members.append(frame)
        self._effects.enter(node, region)
        word = type(region).__name__.lower()
        head, end = Box("test", [word]), Box("join", [f"end {word}"])
        if region.leading:
            frame.members.append(head)
            self._connect(arguments[0], head)
        if isinstance(region, While):
            self._connect(_union(operands[: region.carried]), head)
            self._connect([end], head, "back")
            operands[: region.carried] = [(head,)] * region.carried
        for name, body in region.graphs().items():
            if isinstance(region, (If, Switch)):
                frame.members.append(arm := Group("arm", {"orelse": "else"}.get(name, name.replace("_", " "))))
                self._join_arm(head, arm, self._graph(body, arm, scopes, operands), end)
            else:
                self._connect(self._graph(body, frame, scopes, operands), end)
        frame.members.append(end)
        return end

    def _join_arm(self, head: Box, arm: Group, results: _Sources, end: Box) -> None:
        if not arm.members:
            arm.members.append(passing := Box("empty", ["pass"]))
            self._connect(results, passing)
            results = (passing,)
        self._connect([head], _first_box(arm), "control")
        self._connect(results or [_last_box(arm)], end, "data" if results else "control")

    def _arguments(self, graph: fx.Graph) -> dict[fx.Node, _Sources]:
        """Each argument's box lists its guard. Those that are only guarded share a box, as there may be dozens."""
        sources: dict[fx.Node, _Sources] = {}
        unused = Box("check", [])
        for node in graph.find_nodes(op="placeholder"):
            guards = [user for user in node.users if user.target is checks.guard_argument]
            facts = [_short(self._printer.arguments((), guard.kwargs)) for guard in guards]
            if guards and len(guards) == len(node.users):
                unused.lines += [f"{node.target}: {fact}" for fact in facts]
            else:
                self.top.members.append(box := Box("argument", [str(node.target), *facts]))
                sources[node] = (box,)
            sources.update({each: () for each in (node, *guards) if each not in sources})
        if unused.lines:
            unused.lines.insert(0, "only guarded")
            self.top.members.append(unused)
        return sources

    def _connect(self, sources: Iterable[Box], target: Box, kind: str = "data") -> None:
        for source in sources:
            if source is not target:
                self.arrows.setdefault((source, target), kind)

    def _is_plumbing(self, node: fx.Node) -> bool:
        """Handing a module to a region, or taking a region's results apart, says nothing about the model."""
        if node.op == "get_attr":
            return isinstance(self._effects.attribute(node), (nn.Module, root.Root))
        if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
            return region_of(node.args[0], node.graph.owning_module) is not None
        return node.target is root.root_module

    def _scopes(self, node: fx.Node, outer: Sequence[_Scope]) -> list[_Scope]:
        """The module calls around the node. A leaf's own call is the node itself."""
        stack = node.meta.get("nn_module_stack") or {}
        scopes = [(key, path, str(getattr(cls, "__name__", cls))) for key, (path, cls) in stack.items() if path]
        called = node.target if node.op == "call_module" else node.meta.get("module")
        if scopes and scopes[-1][1] == called:
            scopes.pop()
        return scopes if len(scopes) >= len(outer) else list(outer)

    def _place(self, group: Group, scopes: Sequence[_Scope], start: int) -> Box | Group:
        for level, (key, path, cls) in enumerate(scopes[start:], start):
            if key not in group.scopes:
                collapsed = self._depth is not None and level >= self._depth
                group.scopes[key] = Box("collapsed", [path, cls]) if collapsed else Group("module", f"{path}: {cls}")
                group.members.append(group.scopes[key])
            inner = group.scopes[key]
            if isinstance(inner, Box):
                return inner
            group = inner
        return group

    def _box(self, node: fx.Node) -> Box:
        target: Any = node.target
        if node.op == "get_attr":
            return Box("attribute", [target])
        if node.op == "output":
            return Box("argument", ["return"])
        path = target if node.op == "call_module" else node.meta.get("module")
        if path and (layer := self._effects.called_module(node)):
            return Box("layer", [path, type(layer).__name__])
        name = f".{target}" if node.op == "call_method" else getattr(target, "__name__", str(target))
        if target is getattr or target is ops.read_state:
            return Box("operation", [f".{node.args[1]}"])
        if calls_operator(node):
            text = self._printer.expression(node)
            if not text.startswith(name):  # Python has a symbol for it
                return Box("operation", [_short(text)])
        if target is checks.guard_argument:
            return Box("check", ["guard", _short(self._printer.arguments((), node.kwargs))])
        is_check = getattr(target, "__module__", None) == checks.__name__
        kind = "check" if is_check else "mode" if calls(node, modes.enter_mode, modes.exit_mode) else "operation"
        args = node.args[1:] if node.op == "call_method" else node.args
        if all(isinstance(each, fx.Node) for each in (*args, *node.kwargs.values())):
            return Box(kind, [name])
        return Box(kind, [name, _short(self._printer.arguments(args, node.kwargs))])


class _ArgumentPrinter(Printer):
    """An arrow shows where a value comes from, so the text only marks its place."""

    def name_of(self, node: fx.Node) -> str:
        return "_"

    def reference(self, target: object) -> str:
        return getattr(target, "__name__", type(target).__name__)

    def value(self, value: object) -> str:
        if isinstance(value, slice):
            parts = ("" if part is None else self.value(part) for part in (value.start, value.stop, value.step))
            return ":".join(parts).removesuffix(":")
        return super().value(value)

    def expression(self, node: fx.Node) -> str:
        if node.target is operator.getitem and type(node.args[1]) is tuple and len(node.args[1]) > 1:
            return f"{self.receiver(node.args[0])}[{self.arguments(node.args[1], {})}]"
        return super().expression(node)


def _title(node: fx.Node, region: Region) -> str:
    frame = last_frame(node)
    if frame is None:
        return node.name
    line, text = frame["line"], frame["text"].strip()
    return _short(f"line {line}: {text}" if text else f"{node.name}, line {line}")


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 1] + "…"


def _union(many: Iterable[_Sources]) -> _Sources:
    return tuple(dict.fromkeys(itertools.chain.from_iterable(many)))


def _first_box(member: Box | Group) -> Box:
    return member if isinstance(member, Box) else _first_box(member.members[0])


def _last_box(member: Box | Group) -> Box:
    return member if isinstance(member, Box) else _last_box(member.members[-1])
