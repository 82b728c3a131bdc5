"""The first form of readable source: one statement for each node, with notes on what its variables could be called."""

from __future__ import annotations

import ast
import operator
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx, nn
from torch.fx.node import Argument

from astfx.analysis.effects import Effects
from astfx.analysis.effects.rules import STORES
from astfx.analysis.shape_text import axis_name
from astfx.analysis.sizes import is_shape
from astfx.ir import checks
from astfx.ir.codegen import IN_PLACE, is_in_place
from astfx.ir.containers import ContainerList
from astfx.ir.guards import guards_in
from astfx.ir.lowering.source import local_objects
from astfx.ir.naming import locate, torch_path
from astfx.ir.nodes import LATER_VARIABLES, PARAMETER, UNPACKED, VARIABLE, calls, nodes_in
from astfx.ir.regions import Checkpoint, Region, Transform, Try, While, result_position, results_of
from astfx.ir.tree import fetch
from astfx.lowering.counting import CountedLoop, counted_loop
from astfx.lowering.source import SourceWriter, imports_for
from astfx.torch_private import modules
from astfx.torch_private.functional import without_defaults

_LISTS = (ContainerList, nn.ModuleList, nn.Sequential, nn.ParameterList)
_TESTS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne, operator.not_, bool)


@dataclass
class Variable:
    wish: str
    is_models: bool = False
    """Whether the model assigns the value to a variable of this name. Such a value keeps a statement of its own."""
    node: fx.Node | None = None
    """The node whose value it holds."""
    other_names: Sequence[str] = ()
    """What else the model calls it, for when `wish` is taken."""


class Draft(SourceWriter):
    """`tree` is the function. A statement's `lineno` leads to its node, and stays with it through all later steps."""

    def __init__(self, module: fx.GraphModule, reserved: Sequence[str] = ()) -> None:
        super().__init__(module)
        self.taken.update(reserved)
        self.effects = Effects(module)
        self.variables: dict[str, Variable] = {}
        self.paths: set[str] = set()
        """The expressions that only read a layer or a weight."""
        self._origins: list[fx.Node | None] = []
        self._dropped = super().variable("_")  # the target for the items of an unpacking that nothing uses
        self._unpacked: set[fx.Node] = set()
        self._attributes_stay = not any(map(self.may_rebind, module.graph.nodes)) and not any(
            self._stores(each) for each in module.modules() if isinstance(each, fx.GraphModule)
        )
        self.tree = typing.cast(ast.FunctionDef, ast.parse(self.function()).body[0])

    def look_up_local_objects(self) -> list[str]:
        """The first lines of the function, which ask the graph for the objects that no import can reach."""
        nameless = imports_for(self.globals)[1]
        if not nameless:
            return []
        # A signature is evaluated before there is a `self` to ask, so it does without annotations.
        self.tree.returns = None
        for parameter in ast.walk(self.tree.args):
            if isinstance(parameter, ast.arg):
                parameter.annotation = None
        keys = {id(value): key for key, value in local_objects(self.module).items()}
        lookup = self.reference(local_objects)
        return [f"{name} = {lookup}(self)[{keys[id(self.globals[name])]!r}]" for name in nameless]

    def origin(self, statement: ast.stmt) -> fx.Node | None:
        return self._origins[statement.lineno - 2]  # the first line is the `def`

    def may_rebind(self, node: fx.Node) -> bool:
        """Whether `self.a.b` may be another object after this node."""
        return self.effects.of(node).unknown

    @staticmethod
    def _stores(module: fx.GraphModule) -> bool:
        return any(calls(node, *STORES) for node in module.graph.nodes)

    def emit(self, line: str) -> None:
        super().emit(line)
        self._origins += [None] * (len(self.lines) - 1 - len(self._origins))
        self._origins[len(self.lines) - 1 :] = [self.current]

    def variable(self, wish: str) -> str:
        """Variables get their real names last. This one is about as long, so that lengths of lines can be judged."""
        name = super().variable(f"_{len(self.variables)}".ljust(min(len(wish), 12), "_"))
        self.variables[name] = Variable(_unnumbered(wish))
        return name

    def _spell(self, target: object) -> str:
        """By its public name. That of `torch._C._linalg.linalg_norm` is `torch.linalg.norm`."""
        name = str(getattr(target, "__name__", ""))
        family, _, rest = name.partition("_")
        if family in ("linalg", "fft", "special") and getattr(getattr(torch, family), rest, None) is target:
            return f"{self.global_name('torch', torch)}.{family}.{rest}"
        if (isinstance(target, type) and not torch_path(target)) or target is typing.Optional:
            return self.global_name(name, target)
        if vars(nn.functional).get(name) is target and vars(torch).get(name) is not target:
            return f"{self.global_name('F', nn.functional)}.{name}"
        return super()._spell(target)

    def path(self, target: str) -> str:
        if self.root != "self":
            return super().path(target)
        text, owner = self.root, self.module
        for part in target.split("."):
            inner = fetch(owner, part)
            text, owner = f"{text}[{part}]" if _is_item(owner, part, inner) else self.attribute(text, part), inner
        if _is_stored(self.module, target):
            self.paths.add(text)
        return text

    def spell_in_place(self, node: fx.Node, module: fx.GraphModule) -> bool:
        if node in self._unpacked or self._unpack(node):
            return True
        if super().spell_in_place(node, module):
            return True
        if node.op != "get_attr":
            return self._only_starts_a_count(node, module)
        path = str(node.target)
        if path.startswith("_constant") and isinstance(held := fetch(module, path), type) and locate(held):
            self.names[node] = self.reference(held)
        elif self._attributes_stay and _is_stored(module, path):
            self.names[node] = self.path(path)
        return node in self.names

    def _only_starts_a_count(self, node: fx.Node, module: fx.GraphModule) -> bool:
        """Whether this is the `0 < n` before a loop that is written as `for i in range(n)`."""
        call = next(iter(node.users)) if len(node.users) == 1 and calls(node, operator.lt, operator.gt) else None
        if call is None or not isinstance(loop := self.inlined(call, module), While):
            return False
        return node not in nodes_in(call.args[1:]) and self.counted(call, loop) is not None

    def counted(self, call: fx.Node, region: While) -> CountedLoop | None:
        return counted_loop(call, region, may_break=True)

    def is_next_test(self, node: fx.Node, module: fx.GraphModule) -> bool:
        return False  # `inlining` does this for every expression

    def _unpack(self, node: fx.Node) -> bool:
        """Write `a, b = pair` where the model did, in place of a check of the length and a read of each item."""
        is_check = node.target is checks.check_length and len(node.args) == 2 and not node.kwargs
        if not is_check and UNPACKED not in node.meta:
            return False
        whole, count = node.args[0], node.args[1] if is_check else node.meta[UNPACKED]
        if not isinstance(whole, fx.Node) or not isinstance(count, int):
            return False
        items: dict[int, fx.Node] = {}
        item = node.next if is_check else node
        while item.meta.get(UNPACKED) == count and calls(item, operator.getitem) and item.args[0] is whole:
            if (position := result_position(item)) is None or position in items or position >= count:
                break
            items[position], item = item, item.next
        if len(items) < (1 if is_check else 2):
            return False
        self._unpacked.update(items.values())
        self.names.update({item: self.variable_of(item) for item in items.values()})
        targets = [self.names[items[each]] if each in items else self._dropped for each in range(count)]
        self.emit(f"{', '.join(targets)}, = {self.value(whole)}")
        return True

    def node(self, node: fx.Node) -> None:
        if node.target is not checks.guard_all or node.users:
            super().node(node)
            return
        for guard in guards_in(node):
            self.emit(f"{self.reference(guard.function)}({self.arguments(guard.args, guard.kwargs)})")

    def finish(self, result: Argument) -> None:
        self.current = self.module.graph.output_node()
        super().finish(result)

    def variable_of(self, node: fx.Node) -> str:
        wish = node.meta.get(VARIABLE) or node.meta.get(PARAMETER) or _described(node)
        name = self.variable(wish)
        self.variables[name] = Variable(wish, VARIABLE in node.meta, node, node.meta.get(LATER_VARIABLES, ()))
        return name

    def nested_function(self, call: fx.Node, region: Checkpoint | Transform, results: list[str]) -> None:
        super().nested_function(call, region, results)
        for node in region.graphs()["body"].graph.find_nodes(op="placeholder"):
            self.variables[self.names[node]] = Variable(node.meta.get(PARAMETER, _unnumbered(node.name)), True)

    def in_place(self, name: str, node: fx.Node) -> None:
        """It stands as `c = a + b` for now, which evaluates the same operands in the same order."""
        left, right = map(self.operand, node.args)
        self.emit(f"{name} = {left} {IN_PLACE[node.target].removesuffix('=')} {right}")

    def is_augmented(self, statement: ast.stmt) -> bool:
        """Whether the statement comes from `in_place`."""
        node = self.origin(statement)
        return node is not None and is_in_place(node) and isinstance(statement, ast.Assign)

    def expression(self, node: fx.Node) -> str:
        if len(keywords := without_defaults(node.target, node.args, node.kwargs)) < len(node.kwargs):
            return f"{self.reference(node.target)}({self.arguments(node.args, keywords)})"
        if node.target is operator.contains and len(node.args) == 2:
            return f"{self.value(node.args[1])} in {self.value(node.args[0])}"
        if node.target is list and node.args == ([],):
            return "[]"
        return super().expression(node)

    def region(self, call: fx.Node, region: Region, prefix: str, wishes: dict[int, str]) -> list[str]:
        results = super().region(call, region, prefix, wishes)
        picks = {result_position(user): user for user in call.users}
        for position, name in enumerate(results):
            self.variables[name] = self._result(region, position, picks.get(position))
        return results

    def _result(self, region: Region, position: int, pick: fx.Node | None) -> Variable:
        """A region's result is called what its arms call it, or else what the model calls it afterwards."""
        bodies = [body.graph for body in region.graphs().values()]
        if isinstance(region, While):
            carried = bodies[0].find_nodes(op="placeholder")[position]
            last = _models_name(results_of(bodies[0])[position + 1])
            wish = last if last and carried.name.startswith(last) else _unnumbered(carried.name)
            if wish == "index":  # the tracer's name for the position of an iterator
                wish = _models_name(carried) or wish
            return Variable(wish, True, pick)
        if isinstance(region, Try) and not position:
            return Variable("failure", False, pick)
        values = [results_of(body)[position - isinstance(region, Try)] for body in bodies]
        inside = [name for value in values if (name := _models_name(value))]
        passed = [self.names[value] for value in values if isinstance(value, fx.Node) and value.op == "placeholder"]
        before = [self.variables[name].wish if name in self.variables else name for name in passed]
        after = [name for key in (VARIABLE, PARAMETER) if pick and (name := pick.meta.get(key))]
        names = inside + before
        agreed = len(names) == len(values) and len(set(names)) == 1 and bool(inside)
        wishes = [*(names if agreed else ()), *(name for name in inside if name in before), *inside, *after, *before]
        wish = next((name for name in wishes if name.isidentifier() and name != "self"), "result")
        meta = pick.meta if pick else {}
        others = [name for name in (meta.get(VARIABLE), *meta.get(LATER_VARIABLES, ())) if name and name != wish]
        return Variable(wish, agreed or VARIABLE in meta, pick, others)


def _models_name(value: Argument) -> str | None:
    return value.meta.get(VARIABLE) if isinstance(value, fx.Node) else None


def _unnumbered(name: str) -> str:
    return re.sub(r"(?<=.)_\d+(?=_|$)", "", name)


def _described(node: fx.Node) -> str:
    """A name for a value that has none in the model."""
    if path := node.target if node.op in ("call_module", "get_attr") else node.meta.get("module"):
        return next((part for part in reversed(str(path).split(".")) if part.isidentifier()), "layer").lstrip("_")
    if axis := axis_name(node):
        return axis
    if calls(node, getattr) and isinstance(node.args[1], str):
        return node.args[1]
    if calls(node, operator.getitem):
        return ("shape" if isinstance(node.args[1], slice) else "size") if is_shape(node.args[0]) else "item"
    if calls(node, *_TESTS):
        return "test"
    return "items" if calls(node, list) else "length" if calls(node, len) else _unnumbered(node.name).rstrip("_")


def _is_item(owner: object, name: str, child: object) -> bool:
    """Whether `owner[name]` gives the child. A list that has lost a layer counts its items in another way."""
    if type(owner) not in _LISTS or not name.isdecimal() or name != str(int(name)):
        return False
    items = typing.cast(Sequence[object], owner)
    return int(name) < len(items) and items[int(name)] is child


def _is_stored(module: nn.Module, path: str) -> bool:
    """Whether a read of the attribute runs no code. That of a parametrized weight does."""
    parent, _, name = path.rpartition(".")
    owner = fetch(module, parent)
    return isinstance(owner, nn.Module) and name in modules.table_holding(owner, name)
