"""Makes the GraphModule from a program, with the model's module tree, so that weights keep their names."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from astfx.ir import checks, ops, tree
from astfx.ir.graph import Graph, GraphModule, adopt, holder_of
from astfx.ir.nodes import calls
from astfx.ir.regions import If, Region, While
from astfx.lowering.normalizing.blocks import Atom, Block, Branch, Loop, Program, operands_of, statements_in
from astfx.torch_private import modules

Copies = dict[fx.Node, fx.Node]


def tidy(program: Program) -> None:
    """Two changes that spare a back end trouble.

    A test takes a tensor itself, and not its `item()`. And `view` becomes `reshape`, since a target may lay out a
    region's result in another way than the model does. Neither is done to a tensor that is written to.
    """
    written = {root for node in program.nodes() for root in program.written_by(node)}
    regions = [each for each in statements_in(program.root) if not isinstance(each, fx.Node)]

    def is_unwritten(node: fx.Node) -> bool:
        return written.isdisjoint(program.roots(node))

    def direct(test: Atom) -> Atom:
        is_item = isinstance(test, fx.Node) and test.target == "item" and is_unwritten(test.args[0])  # type: ignore[arg-type]
        return test.args[0] if is_item else test

    for region in regions:
        region.test = direct(region.test)
        if isinstance(region, Loop):
            region.again = direct(region.again)
    for node in program.nodes():
        if calls(node, checks.check):
            node.args = (direct(node.args[0]), *node.args[1:])
        elif regions and node.target in ("view", "view_as") and is_unwritten(node):
            if "dtype" not in node.kwargs and "size" not in node.kwargs and not isinstance(node.args[-1], torch.dtype):
                node.target = "reshape" if node.target == "view" else "reshape_as"


class Assembly:
    """`buffers` names the held tensors that the graph writes to, and `names` the inputs that were added."""

    def __init__(
        self, program: Program, source: fx.GraphModule, buffers: dict[fx.Node, str], names: dict[fx.Node, str]
    ) -> None:
        self._program, self._source, self._buffers = program, source, buffers
        self._holder = holder_of(source)
        self._own = {self._holder}
        for name, child in list(modules.children(self._holder).items()):
            if isinstance(child, Region):
                del modules.children(self._holder)[name]
        self._paths: dict[int, str] = {}
        for path, module in self._holder.named_modules():
            prefix = f"{path}." if path else ""
            self._paths.setdefault(id(module), path)
            for table in (modules.parameters(module), modules.buffers(module), vars(module)):
                for name, value in table.items():
                    if isinstance(value, Tensor):
                        self._paths.setdefault(id(value), prefix + name)
        graph = Graph()
        self.targets: dict[fx.Node, str] = {}
        """The placeholder or the attribute that each input or held node has become."""
        copies: Copies = {}
        for node in program.inputs:
            origin = program.info[node].origin
            copies[node] = graph.placeholder(names[node]) if origin is None else graph.node_copy(origin)
            self.targets[node] = str(copies[node].target)
        self._fill(graph, self._holder, program.root, copies)
        graph.output(self._arguments(graph, program.output, copies))
        self.module = adopt(self._holder, graph, type(source).__name__)
        self.module.meta = dict(source.meta)

    def _path(self, node: fx.Node) -> str:
        """Where the module has a held object. One that the model keeps elsewhere, as in a list, gets an attribute."""
        if node in self.targets:
            return self.targets[node]
        value, holder = self._program.held[node], self._holder
        path = self._paths.get(id(value))
        if not path:
            wish = self._buffers.get(node) or f"_constant_{type(value).__name__}"
            path = tree.free_name(holder, "".join(each if each.isalnum() else "_" for each in wish))
            tree.put(holder, path, value)
        if node in self._buffers and not isinstance(value, nn.Parameter):
            parent, name = tree.own_parent(holder, path, self._own)
            if vars(parent).pop(name, None) is not None:
                parent.register_buffer(name, value, persistent=False)
        self.targets[node] = path
        return path

    def _arguments(self, graph: fx.Graph, argument: Any, copies: Copies) -> Any:
        def copied(node: fx.Node) -> fx.Node:
            if node not in copies:
                assert node.op == "get_attr", (
                    f"{node.format_node()}, made for {self._program.info[node].origin}, is not in scope"
                )
                copies[node] = graph.create_node("get_attr", self._path(node))
            return copies[node]

        return fx.node.map_arg(argument, copied)

    def _fill(self, graph: fx.Graph, holder: nn.Module, block: Block, copies: Copies) -> None:
        for statement in block.statements:
            if isinstance(statement, fx.Node):
                copies[statement] = self._node(graph, statement, copies, is_root=holder is self._holder)
            else:
                self._region(graph, holder, statement, copies)

    def _node(self, graph: fx.Graph, node: fx.Node, copies: Copies, is_root: bool) -> fx.Node:
        op, target, args, meta = node.op, node.target, node.args, dict(node.meta)
        if calls(node, ops.call_module):
            path = self._path(args[0])  # type: ignore[arg-type]
            op, target, args = ("call_module", path, args[1:]) if is_root else (op, target, args)
            meta |= {} if is_root else {"module": path}
        origin = self._program.info[node].origin
        name = origin.name if origin is not None and origin.target == target else None
        args, kwargs = self._arguments(graph, (args, node.kwargs), copies)
        twin = graph.create_node(op, target, args, kwargs, name)
        twin.meta = meta
        return twin

    def _region(self, graph: fx.Graph, holder: nn.Module, statement: Branch | Loop, copies: Copies) -> None:
        operands = operands_of(statement)
        region: Region
        if isinstance(statement, Branch):
            region = If(*(self._body(block, operands, block.results) for block in statement.blocks))
            leading = [statement.test]
        else:
            body = self._body(
                statement.body, [*statement.carried, *operands], [statement.again, *statement.body.results]
            )
            region, leading = While(body, len(statement.carried)), [statement.test, *statement.first]
        name = tree.free_name(holder, "if_0" if isinstance(region, If) else "while_0")
        modules.children(holder)[name] = region
        call = graph.create_node("call_module", name, self._arguments(graph, (*leading, *operands), copies))
        call.meta = self._program.meta_of(statement.origin)
        for position, result in enumerate(statement.results):
            copies[result] = graph.create_node("call_function", operator.getitem, (call, position))
            copies[result].meta = dict(call.meta)

    def _body(self, block: Block, inputs: list[fx.Node], results: list[Atom]) -> GraphModule:
        graph, holder = Graph(in_region=True), nn.Module()
        copies = {node: graph.placeholder(f"operand_{position}") for position, node in enumerate(inputs)}
        self._fill(graph, holder, block, copies)
        graph.output(tuple(self._arguments(graph, results, copies)))
        return adopt(holder, graph)
