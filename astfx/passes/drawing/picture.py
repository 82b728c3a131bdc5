"""What a drawing of a graph shows: boxes in nested groups, and arrows. `dot` turns it into text for Graphviz."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx, nn

from astfx.analysis.effects import Effects
from astfx.analysis.shape_text import shape_text
from astfx.ir import checks, modes, ops, root
from astfx.ir.codegen import Printer
from astfx.ir.guards import guards_in
from astfx.ir.nodes import UNPACKED, VARIABLE, ModuleCall, calls, calls_operator, last_frame, module_calls, nodes_in
from astfx.ir.regions import If, Region, Switch, While, region_of
from astfx.passes.drawing.bookkeeping import bookkeeping_of

_LONGEST_LINE = 44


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


@dataclass
class Arrow:
    """The kinds are those of `dot.ARROW_STYLES`. `shapes` are those of the values that go this way."""

    kind: str
    shapes: list[str] = field(default_factory=list)


class _Source(NamedTuple):
    """Where a value is drawn as coming from."""

    box: Box
    shape: str = ""


_Sources = tuple[_Source, ...]


class Picture:
    """Modules more than `depth` calls below the root are one box each, with all that they contain."""

    def __init__(self, module: fx.GraphModule, depth: int | None, bookkeeping: bool = False) -> None:
        self.top = Group("module", type(module).__name__)
        self.arrows: dict[tuple[Box, Box], Arrow] = {}
        self._depth, self._shows_bookkeeping = depth, bookkeeping
        self._hidden: set[fx.Node] = set()
        self._labelled: set[_Source] = set()  # a value's first arrow has its shape
        self._effects = Effects(module)
        self._printer = _ArgumentPrinter(self._hidden)
        self._hide(module.graph, ())
        self._graph(module, self.top, (), None)

    def _hide(self, graph: fx.Graph, placeholders: Iterable[fx.Node]) -> None:
        if not self._shows_bookkeeping:
            self._hidden |= bookkeeping_of(graph, placeholders)

    def _graph(
        self, module: fx.GraphModule, group: Group, outer: Sequence[ModuleCall], operands: Sequence[_Sources] | None
    ) -> _Sources:
        """Draw a graph, and give the sources of its results. A region's placeholders stand for `operands`."""
        placeholders = module.graph.find_nodes(op="placeholder")
        sources = self._arguments(module.graph) if operands is None else {}
        sources |= {node: _shaped(operand, node) for node, operand in zip(placeholders, operands or ())}
        for node in module.graph.nodes:
            if node in sources or node in self._hidden:
                continue
            inputs = _union(sources.get(each, ()) for each in node.all_input_nodes)
            if node.op == "output" and operands is not None:
                return inputs
            if self._is_plumbing(node):
                sources[node] = _shaped(inputs, node)
                continue
            scopes = self._scopes(node, outer)
            place = self._place(group, scopes, len(outer))
            if isinstance(place, Group) and (region := region_of(node, module)) is not None:
                sources[node] = (_Source(self._region(node, region, place, scopes, sources)),)
                continue
            box = place if isinstance(place, Box) else self._box(node)
            if isinstance(place, Group):
                place.members.append(box)
            self._connect(inputs, box)
            sources[node] = _shaped((_Source(box),), node)
        return ()

    def _region(
        self,
        node: fx.Node,
        region: Region,
        place: Group,
        scopes: Sequence[ModuleCall],
        sources: dict[fx.Node, _Sources],
    ) -> Box:
        arguments = [_union(sources.get(each, ()) for each in nodes_in(argument)) for argument in node.args]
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
            self._connect([_Source(end)], head, "back")
            operands[: region.carried] = [(_Source(head),)] * region.carried
        for name, body in region.graphs().items():
            passed = zip(body.graph.find_nodes(op="placeholder"), node.args[region.leading :], operands)
            self._hide(body.graph, (inner for inner, outer, drawn in passed if not drawn and self._is_hidden(outer)))
            if isinstance(region, (If, Switch)):
                frame.members.append(arm := Group("arm", {"orelse": "else"}.get(name, name.replace("_", " "))))
                self._join_arm(head, arm, self._graph(body, arm, scopes, operands), end)
            else:
                self._connect(self._graph(body, frame, scopes, operands), end)
        frame.members.append(end)
        return end

    def _is_hidden(self, argument: object) -> bool:
        return isinstance(argument, fx.Node) and argument in self._hidden

    def _join_arm(self, head: Box, arm: Group, results: _Sources, end: Box) -> None:
        if not arm.members:
            arm.members.append(passing := Box("empty", ["pass"]))
            self._connect(results, passing)
            results = (_Source(passing),)
        self._connect([_Source(head)], _first_box(arm), "control")
        self._connect(results or [_Source(_last_box(arm))], end, "data" if results else "control")

    def _arguments(self, graph: fx.Graph) -> dict[fx.Node, _Sources]:
        """Each argument's box lists its guard. Those that are only guarded share a box, as there may be dozens."""
        sources: dict[fx.Node, _Sources] = {}
        unused = Box("check", ["only guarded"])
        for node in graph.find_nodes(op="placeholder"):
            guards = [user for user in node.users if user.target is checks.guard_argument]
            facts = [_short(self._printer.arguments((), guard.kwargs)) for guard in guards if guard not in self._hidden]
            sources.update(dict.fromkeys((node, *guards), ()))
            if node.users and all(map(guards_in, node.users)) and (facts or self._hidden.issuperset(node.users)):
                unused.lines += [f"{node.target}: {fact}" for fact in facts]
            else:
                self.top.members.append(box := Box("argument", [str(node.target), *facts]))
                sources[node] = _shaped((_Source(box),), node)
        if unused.lines[1:]:
            self.top.members.append(unused)
        return sources

    def _connect(self, sources: Iterable[_Source], target: Box, kind: str = "data") -> None:
        for source in sources:
            if source.box is not target:
                arrow = self.arrows.setdefault((source.box, target), Arrow(kind))
                if source.shape and source not in self._labelled:
                    arrow.shapes.append(source.shape)
                    self._labelled.add(source)

    def _is_plumbing(self, node: fx.Node) -> bool:
        """Handing a module to a region, or taking a region's results apart, says nothing about the model."""
        if node.op == "get_attr":
            return isinstance(self._effects.attribute(node), (nn.Module, root.Root))
        if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
            return region_of(node.args[0], node.graph.owning_module) is not None
        return node.target is root.root_module

    def _scopes(self, node: fx.Node, outer: Sequence[ModuleCall]) -> Sequence[ModuleCall]:
        return max(module_calls(node), outer, key=len)

    def _place(self, group: Group, scopes: Sequence[ModuleCall], start: int) -> Box | Group:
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
                is_unpacked = UNPACKED in node.meta and VARIABLE in node.meta
                return Box("operation", [_short(f"{node.meta[VARIABLE]} = {text}" if is_unpacked else text)])
        if target is checks.guard_argument:
            return Box("check", ["guard", _short(self._printer.arguments((), node.kwargs))])
        if target is checks.guard_all:
            return Box("check", [f"{len(guards_in(node))} guards"])
        is_check = getattr(target, "__module__", None) == checks.__name__
        kind = "check" if is_check else "mode" if calls(node, modes.enter_mode, modes.exit_mode) else "operation"
        args = node.args[1:] if node.op == "call_method" else node.args
        if all(isinstance(each, fx.Node) and each not in self._hidden for each in (*args, *node.kwargs.values())):
            return Box(kind, [name])
        return Box(kind, [name, _short(self._printer.arguments(args, node.kwargs))])


class _ArgumentPrinter(Printer):
    """An arrow shows where a value comes from, so the text only marks its place. A hidden size has no arrow."""

    def __init__(self, hidden: set[fx.Node]) -> None:
        super().__init__(())
        self._hidden = hidden

    def name_of(self, node: fx.Node) -> str:
        if node not in self._hidden:
            return "_"
        attribute = node.args[1] if calls(node, getattr) else None
        return shape_text(node) or str(node.meta.get(VARIABLE) or attribute or "…")

    def arguments(self, args: Iterable[object], kwargs: Mapping[str, object]) -> str:
        return ", ".join([*map(self.value, args), *(f"{key}={self.value(item)}" for key, item in kwargs.items())])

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


def _shaped(sources: _Sources, node: fx.Node) -> _Sources:
    """The same, labelled with the node's shape if it is known. A region's results have theirs when they are picked."""
    shape = "" if region_of(node, node.graph.owning_module) else shape_text(node)
    return (_Source(sources[0].box, shape),) if shape and len(sources) == 1 else sources


def _union(many: Iterable[_Sources]) -> _Sources:
    return tuple(dict.fromkeys(itertools.chain.from_iterable(many)))


def _first_box(member: Box | Group) -> Box:
    return member if isinstance(member, Box) else _first_box(member.members[0])


def _last_box(member: Box | Group) -> Box:
    return member if isinstance(member, Box) else _last_box(member.members[-1])
