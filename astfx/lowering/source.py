"""Writes a graph as one Python function, with its regions inlined as native control flow.

Each node is one statement. `readable` and `script_source` build on this. Stored source finds its local objects under
the names that this writer gives them, so those names must not change.
"""

from __future__ import annotations

import builtins
import contextlib
import operator
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import Argument

from astfx.analysis.effects.rules import has_hooks
from astfx.ir import checks, modes, ops, root
from astfx.ir.codegen import DEEPEST_WITH, IN_PLACE, Printer, is_in_place, is_name, parameter_name
from astfx.ir.naming import locate, resolve
from astfx.ir.nodes import calls, calls_operator, nodes_in
from astfx.ir.regions import (
    PIECE,
    Checkpoint,
    If,
    Region,
    Switch,
    Transform,
    Try,
    While,
    region_of,
    result_position,
    results_of,
)
from astfx.ir.tree import MISSING, fetch
from astfx.lowering.counting import CountedLoop, counted_loop

_DEEPEST_BLOCK = DEEPEST_WITH - 2  # a deeper region stays a call; this leaves an inlined one room for its modes
_DEEPEST_INDENT = 60  # CPython allows 100 levels of indentation


class SourceWriter(Printer):
    """`lines` is the body of the function, `globals` what it needs, and `regions_called` what was not inlined."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = self.original = module  # `self` in the source is the original, of which the module may be a copy
        self.placeholders = list(module.graph.find_nodes(op="placeholder"))
        super().__init__(["self", *map(parameter_name, self.placeholders)])
        self.lines: list[str] = []
        self.regions_called = False
        self.names = {node: parameter_name(node) for node in self.placeholders}
        self.modules: dict[fx.Node, object] = {}  # the nodes that stand for a module, and are spelled by its path
        self.current: fx.Node | None = None  # the node whose statements are being written
        self._counts: dict[str, int] = {}
        self._indent = self._blocks = 0

    def function(self) -> str:
        """The text of `forward`. A writer writes it once."""
        self.finish(self.graph(self.module))
        return "\n".join([f"def forward({self.header()}:", *(f"    {line}" for line in self.lines)]) + "\n"

    def header(self) -> str:
        """What stands between `def forward(` and the colon."""
        result = self.module.graph.output_node().type
        return self.signature(self.placeholders) + (")" if result is None else f") -> {self.annotation(result)}")

    def finish(self, result: Argument) -> None:
        self.emit(f"return {self.value(result)}")

    def name_of(self, node: fx.Node) -> str:
        return self.names[node]

    def variable(self, wish: str) -> str:
        """A new local name. All graphs share one scope, so the names of nodes may collide."""
        name = wish
        while name in self.taken or name in self.globals or not is_name(name):
            self._counts[wish] = self._counts.get(wish, 0) + 1
            name = f"{wish}_{self._counts[wish]}"
        self.taken.add(name)
        return name

    def emit(self, line: str) -> None:
        self.lines.append("    " * self._indent + line)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(f"{header}:")
        counts = not header.startswith(("if ", "elif ", "else"))  # towards CPython's limit on nested blocks
        start = len(self.lines)
        self._indent += 1
        self._blocks += counts
        yield
        if len(self.lines) == start:
            self.emit("pass")
        self._indent -= 1
        self._blocks -= counts

    def graph(self, module: fx.GraphModule, skipped: Sequence[fx.Node] = ()) -> Any:
        """Write the statements. Returns what the graph returns, as an argument."""
        nodes = [node for node in module.graph.nodes if node.op != "placeholder" and node not in skipped]
        outer = self.current
        if modes.are_nested(nodes, DEEPEST_WITH - self._blocks):
            self._statements(module, nodes[:-1], True)
        else:
            self.unwinding(module, nodes[:-1])
        self.current = outer
        return nodes[-1].args[0]

    def unwinding(self, module: fx.GraphModule, nodes: list[fx.Node]) -> None:
        """Write nodes whose modes are no `with` blocks, so that an error still leaves those modes."""
        depth = self.variable("depth")
        self.emit(f"{depth} = {self.reference(modes.depth)}()")
        with self.block("try"):
            self._statements(module, nodes, False)
        with self.block(f"except {self.reference(BaseException)}"):
            self.emit(f"{self.reference(modes.unwind)}({depth})")
            self.emit("raise")

    def _statements(self, module: fx.GraphModule, nodes: list[fx.Node], native_modes: bool) -> None:
        entered: list[contextlib.AbstractContextManager[None]] = []
        written: set[fx.Node] = set()
        for node in nodes:
            if node in written:
                continue
            self.current = node
            if native_modes and node.target is modes.enter_mode:
                entered.append(self.block(f"with {self.context(node)}"))
                entered[-1].__enter__()
            elif native_modes and node.target is modes.exit_mode:
                entered.pop().__exit__(None, None, None)
            elif (region := self.inlined(node, module)) is not None:
                written.update(self._inline(node, region))
            elif not self.spell_in_place(node, module):
                self.node(node)

    def spell_in_place(self, node: fx.Node, module: fx.GraphModule) -> bool:
        """Modules, and a test right before its branch, need no variable. Says whether this node is such a one."""
        held = fetch(module, str(node.target)) if node.op == "get_attr" else MISSING
        if isinstance(held, (nn.Module, root.Root)):
            self.names[node], self.modules[node] = self.path(str(node.target)), held
        elif node.target is root.root_module and self._leads_to_self(node.all_input_nodes[0]):
            self.names[node], self.modules[node] = "self", self.original
        elif self.is_next_test(node, module):
            self.names[node] = self.expression(node)
        else:
            return False
        return True

    def _leads_to_self(self, handle: fx.Node) -> bool:
        return getattr(self.modules.get(handle), "module", None) is self.original

    def is_next_test(self, node: fx.Node, module: fx.GraphModule) -> bool:
        if len(node.users) != 1 or not calls_operator(node) or is_in_place(node) or node.target is operator.setitem:
            return False
        user, following = next(iter(node.users)), node.next
        while following.op == "get_attr":
            following = following.next
        tests = calls(user, checks.check, checks.check_not) or isinstance(self.inlined(user, module), If)
        return tests and following is user and user.args[0] is node and node not in nodes_in(user.args[1:])

    def node(self, node: fx.Node) -> None:
        """Write the statement of one node."""
        name = self.names[node] = self.variable_of(node)
        if self._write_without_result(node):
            self.names[node] = "None"
        elif is_in_place(node):
            self.in_place(name, node)
        elif node.users:
            self.emit(f"{self.declared(node)} = {self.expression(node)}")
        else:
            self.emit(self.expression(node))

    def variable_of(self, node: fx.Node) -> str:
        return self.variable(node.name)

    def in_place(self, name: str, node: fx.Node) -> None:
        self.emit(f"{name} = {self.value(node.args[0])}")
        self.emit(f"{name} {IN_PLACE[node.target]} {self.value(node.args[1])}")

    def _write_without_result(self, node: fx.Node) -> bool:
        """Write the node if Python spells it as a `raise` or a store, and say whether it does."""
        target, args = node.target, node.args
        if target is checks.check or target is checks.check_not:
            negation = "not " if target is checks.check else ""
            with self.block(f"if {negation}{self.value(args[0])}"):
                self.emit(self.failure(args[1], args[2:]))
        elif target is checks.fail:
            self.emit(self.failure(args[0], args[1:]))
        elif target is checks.throw:
            self.emit(f"raise {self.value(args[0])}")
        elif target is operator.setitem:
            self.emit(f"{self.receiver(args[0])}[{self.subscript(args[1])}] = {self.value(args[2])}")
        elif target is ops.write_state and self._stores_plainly(args[0], args[1]):
            self.emit(f"{self.value(args[0])}.{args[1]} = {self.value(args[2])}")
        else:
            return False
        return True

    def declared(self, node: fx.Node) -> str:
        """What stands left of the `=` in the node's statement."""
        return self.names[node]

    def _stores_plainly(self, owner: object, name: Argument) -> bool:
        held = self.modules.get(owner) if isinstance(owner, fx.Node) else None
        return type(held).__setattr__ is nn.Module.__setattr__ and isinstance(name, str) and is_name(name)

    def failure(self, error: Any, steps: Sequence[checks.Deferred]) -> str:
        """The `raise` statement for the arguments of `checks.fail`."""
        if isinstance(error, str):
            return f"raise {self.reference(getattr(builtins, error))}({', '.join(map(self._deferred, steps))})"
        parts = f"[{', '.join(map(self._deferred, steps))}]"
        return f"raise {self.reference(ops.rebuild)}({self.value(error)}, {parts}, {{}})"

    def _deferred(self, step: checks.Deferred) -> str:
        """A part of a check's message; see `checks.DEFERRABLE`."""
        if isinstance(step, list):
            return f"[{', '.join(map(self._deferred, step))}]"
        if type(step) is not tuple or step[0] == "value":
            return self.value(step[1] if type(step) is tuple else step)
        name, parts = step[0], [self._deferred(part) for part in step[1:]]
        if name == "tuple_of":
            return f"({''.join(f'{part}, ' for part in parts)})"
        if name == "text":
            return f"{parts[0]}.format({', '.join(parts[1:])})"
        if name.startswith("."):
            method = self.attribute(f"({parts[0]})", name[1:])
            return f"{method}({', '.join(parts[1:])})"
        return f"{self.reference(checks.DEFERRABLE[name])}({', '.join(parts)})"

    def expression(self, node: fx.Node) -> str:
        target, args = node.target, node.args
        if target is operator.getitem:
            return f"{self.receiver(args[0])}[{self.subscript(args[1])}]"
        if target is ops.choose:
            return f"{self.value(args[1])} if {self.value(args[0])} else {self.value(args[2])}"
        if target is ops.text and isinstance(args[0], str):
            return f"{args[0]!r}.format({self.arguments(args[1:], {})})"
        if target is ops.read_state and isinstance(args[1], str):
            return self.attribute(self.receiver(args[0]), args[1])
        self.regions_called = self.regions_called or region_of(node, node.graph.owning_module) is not None
        return super().expression(node)

    def subscript(self, key: Argument, nested: bool = False) -> str:
        if isinstance(key, slice):
            parts = ["" if part is None else self.value(part) for part in (key.start, key.stop, key.step)]
            return ":".join(parts).removesuffix(":") if key.step is None else ":".join(parts)
        if type(key) is tuple and len(key) > 1 and not nested:
            return ", ".join(self.subscript(part, True) for part in key)
        return self.value(key)

    def inlined(self, node: fx.Node, module: fx.GraphModule) -> Region | fx.GraphModule | None:
        """The region, or the piece of a split graph, whose statements stand in place of this call."""
        if node.op != "call_module" or self._blocks >= _DEEPEST_BLOCK or self._indent >= _DEEPEST_INDENT:
            return None
        called = fetch(module, str(node.target))
        if isinstance(called, fx.GraphModule) and self.inlines_piece(called) and not node.kwargs:
            parameters = called.graph.find_nodes(op="placeholder")
            plain = len(parameters) == len(node.args) and not any("*" in str(each.target) for each in parameters)
            return called if plain and called.meta.get(PIECE) else None
        return called if isinstance(called, (If, Switch, While, Try, Checkpoint, Transform)) else None

    def inlines_piece(self, piece: fx.GraphModule) -> bool:
        return not has_hooks(piece)

    def _inline(self, call: fx.Node, region: Region | fx.GraphModule) -> list[fx.Node]:
        """Returns the nodes that only picked a result, which have their variables now."""
        outer, prefix = self.root, self.path(str(call.target))
        if not isinstance(region, Region):
            self.root = prefix
            self.bind(region, call.args)
            result = self.graph(region)
            self.root, self.names[call] = outer, self.variable(call.name)
            self.emit(f"{self.names[call]} = {self.value(result)}")
            return []
        picks = {user: position for user in call.users if (position := result_position(user)) is not None}
        wishes = {position: user.name for user, position in picks.items() if not user.name.startswith("getitem")}
        results = self.region(call, region, prefix, wishes)
        self.root = outer
        self.names.update({user: results[position] for user, position in picks.items()})
        if len(picks) < len(call.users):
            self.names[call] = self.variable(call.name)
            self.emit(f"{self.names[call]} = ({''.join(f'{result}, ' for result in results).rstrip()})")
        return list(picks)

    def region(self, call: fx.Node, region: Region, prefix: str, wishes: dict[int, str]) -> list[str]:
        """Write a region. Returns the variables that hold its results."""
        if isinstance(region, While):
            self.root = f"{prefix}.body"
            return self._loop(call, region)
        first = next(iter(region.graphs().values()))
        count = len(results_of(first.graph)) + isinstance(region, Try)
        results = [self.variable(wishes.get(each, f"{call.name}_result")) for each in range(count)]
        if isinstance(region, (If, Switch)):
            self._branch(call, region, prefix, results)
            return results
        self.root = f"{prefix}.body"
        if isinstance(region, (Checkpoint, Transform)):
            self.nested_function(call, region, results)
        else:
            self._try(call, region, results)
        return results

    def bind(self, body: fx.GraphModule, operands: Sequence[Argument], skip: int = 0) -> None:
        """Spell the body's placeholders, but for the first `skip`, as the operands that they stand for."""
        for inner, outer in list(zip(body.graph.find_nodes(op="placeholder"), operands))[skip:]:
            if isinstance(outer, fx.Node):
                self.names[inner] = self.names[outer]
                if outer in self.modules:
                    self.modules[inner] = self.modules[outer]
            else:
                self.names[inner] = self.variable(inner.name)
                self.emit(f"{self.names[inner]} = {self.value(outer)}")

    def assign(self, variables: Sequence[str], values: Sequence[str]) -> None:
        pairs = [(variable, value) for variable, value in zip(variables, values) if variable != value]
        if pairs:
            self.emit(" = ".join(", ".join(side) for side in zip(*pairs)))

    def _branch(self, call: fx.Node, region: Region, prefix: str, results: list[str]) -> None:
        test, arms = self.value(call.args[0]), region.graphs()
        for position, (name, arm) in enumerate(arms.items()):
            condition = test if isinstance(region, If) else f"{test} == {position}"
            header = f"if {condition}" if not position else "else" if position == len(arms) - 1 else f"elif {condition}"
            with self.block(header):
                self.root = f"{prefix}.{name}"
                self.bind(arm, call.args[1:])
                self.assign(results, [self.value(each) for each in self.graph(arm)])
        if self.lines[-1].strip() == "pass" and self.lines[-2] == "    " * self._indent + "else:":
            del self.lines[-2:]

    def _loop(self, call: fx.Node, region: While) -> list[str]:
        body = region.graphs()["body"]
        inner = list(body.graph.find_nodes(op="placeholder"))[: region.carried]
        counted = self.counted(call, region)
        self.bind(body, call.args[1:], region.carried)
        carried = [self.variable(node.name) for node in inner]
        self.names.update(zip(inner, carried))
        moving = [each for each in range(len(inner)) if counted is None or each != counted.position]
        for each in moving:
            self.emit(f"{self.carried_variable(inner[each])} = {self.value(call.args[1 + each])}")
        if counted is not None:
            bounds = self.arguments((counted.start, counted.stop) if counted.start else (counted.stop,), {})
            with self.block(f"for {carried[counted.position]} in {self.reference(range)}({bounds})"):
                results = self.graph(body, counted.bookkeeping)[1:]
                self.assign([carried[each] for each in moving], [self.value(results[each]) for each in moving])
                if counted.going is not None:
                    with self.block(f"if not {self.value(counted.going)}"):
                        self.emit("break")
            return carried
        again = self.variable("again")
        self.emit(f"{again} = {self.truth(call.args[0])}")
        with self.block(f"while {again}"):
            test, *results = self.graph(body)
            self.assign([again, *carried], [self.truth(test), *map(self.value, results)])
        return carried

    def counted(self, call: fx.Node, region: While) -> CountedLoop | None:
        return counted_loop(call, region)

    def carried_variable(self, placeholder: fx.Node) -> str:
        """What stands left of the `=` that gives a loop's variable its first value."""
        return self.names[placeholder]

    def truth(self, test: Argument) -> str:
        """What a loop's test variable is assigned."""
        return self.value(test)

    def _try(self, call: fx.Node, region: Region, results: list[str]) -> None:
        body, error = region.graphs()["body"], self.variable("error")
        self.bind(body, call.args)
        with self.block("try"):
            self.assign(results, ["None", *map(self.value, self.graph(body))])
        with self.block(f"except {self.reference(Exception)} as {error}"):
            self.assign(results, [error, *["None"] * len(results)])

    def nested_function(self, call: fx.Node, region: Checkpoint | Transform, results: list[str]) -> None:
        """A checkpoint runs its body again later, so the other operands are bound now, as defaults."""
        body, function = region.graphs()["body"], self.variable("body")
        inner = list(body.graph.find_nodes(op="placeholder"))
        self.names.update({node: self.variable(node.name) for node in inner})
        passed = [self.names[node] for node in inner[: region.arguments]]
        fixed = [f"{self.names[node]}={self.value(outer)}" for node, outer in zip(inner, call.args)][len(passed) :]
        with self.block(f"def {function}({', '.join(passed + fixed)})"):
            result = self.graph(body)
            self.emit(f"return {self.value(result if isinstance(region, Checkpoint) else result[0])}")
        arguments = call.args[: region.arguments]
        if isinstance(region, Checkpoint):
            checkpoint = self.reference(torch.utils.checkpoint.checkpoint)
            targets = f"[{', '.join(results)}]"
            self.emit(f"{targets} = {checkpoint}({function}, {self.arguments(arguments, region.options)})")
        else:
            transform = self.reference(getattr(torch.func, region.name))
            made = f"{transform}({function}, {self.arguments(region.settings, region.options)})"
            self.emit(f"{results[0]} = {made}({self.arguments(arguments, {})})")


def _typing_place(value: object) -> tuple[str, str] | None:
    """`locate` would find `Optional` in the first of torch's modules that imports it."""
    return next((("typing", name) for name in ("Optional", "Union") if vars(typing)[name] is value), None)


def imports_for(names: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The lines that define these globals, and the names of those that cannot be imported."""
    imports, lookups, nameless = set(), [], []
    for name, value in names.items():
        place = _typing_place(value) or locate(value)
        if place is None or not all(map(is_name, place[0].split("."))):
            nameless.append(name)
            continue
        module, path = place
        if not path:
            imports.add(f"import {module}" + (f" as {name}" if name != module else ""))
        elif not is_name(path):
            imports.add("import astfx.ir.naming")
            lookups.append(f"{name} = {resolve.__module__}.resolve({module!r}, {path!r})")
        elif module != "builtins" or name != path:
            imports.add(f"from {module} import {path}" + (f" as {name}" if name != path else ""))
    return sorted(imports, key=lambda line: (line.startswith("from"), line)) + lookups, nameless
