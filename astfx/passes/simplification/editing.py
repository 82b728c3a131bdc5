"""The edits that rules and regions make to one graph."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import Argument

from astfx.analysis.operators import row_of
from astfx.ir import ops, tree
from astfx.ir.codegen import is_in_place
from astfx.ir.graph import empty_like, with_graph
from astfx.ir.nodes import calls
from astfx.ir.regions import Region, region_of, result_position, results_of
from astfx.passes.dead_code import forget_call
from astfx.passes.simplification.facts import LITERALS
from astfx.value import Value

_PLACE = ("stack_trace", "nn_module_stack")
_RECEIVE_FIRST = (operator.setitem, operator.delitem, ops.call, ops.call_module, getattr)


def _is_inline(value: Value) -> bool:
    """Whether the value may be spelled out at each use. A list may not: each use would get a list of its own."""
    if type(value) is tuple:
        return all(map(_is_inline, value))
    return isinstance(value, fx.Node) or type(value) in LITERALS


def _takes(user: fx.Node, node: fx.Node, value: Value) -> bool:
    """Whether the user's code means the same with this literal in the node's place, also as torch.fx writes it."""
    if type(value) is torch.Size:  # fx makes a tuple of it, which is all the same to torch's own operations
        row, is_receiver = row_of(user), user.op == "call_method" and user.args[0] is node
        tells_them_apart = row.name == "new" or isinstance(user.target, type) or row.writes_other_receivers
        return row.result is torch.Tensor and not is_receiver and not tells_them_apart
    if not _is_inline(value):
        return False
    if not user.args or user.args[0] is not node:
        return True
    if user.target is operator.getitem:
        return type(value) in (tuple, str)
    if user.target is operator.pow:
        return not repr(value).startswith("-")
    return not (user.op == "call_method" or is_in_place(user) or calls(user, *_RECEIVE_FIRST))


def draft_of(body: fx.GraphModule, copies: dict[fx.Node, fx.Node]) -> fx.GraphModule:
    """A copy of a region's graph that is not compiled yet. `copies` is filled with each node's copy."""
    draft = with_graph(body, empty_like(body.graph))
    for node in body.graph.nodes:
        copies[node] = draft.graph.node_copy(node, copies.__getitem__)
    return draft


class Editor:
    """Edits the graph of `module`, which no other module shares."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.graph = module, module.graph
        self.has_changed = False
        self._names = {node.name for node in self.graph.nodes}
        self._callers = Counter(node.target for node in self.graph.find_nodes(op="call_module", sort=False))

    def substitute(self, user: fx.Node, node: fx.Node, value: Value) -> None:
        """Give the user this value in place of the node, if it can stand there."""
        if isinstance(value, fx.Node) or _takes(user, node, value):
            value = tuple(value) if type(value) is torch.Size else value
            user.args, user.kwargs = fx.node.map_arg(
                (user.args, user.kwargs), lambda each: value if each is node else each
            )
            self.has_changed = True

    def replace(self, node: fx.Node, value: Value) -> bool:
        """Give the node's users this value. Returns whether all could take it, so that the node is gone."""
        for user in list(node.users):
            self.substitute(user, node, value)
        if node.users:
            return False
        self.erase(node)
        return True

    def erase(self, node: fx.Node) -> None:
        if node.op == "call_module":
            forget_call(node, self.module, self._callers)
        self._names.discard(node.name)
        self.graph.erase_node(node)
        self.has_changed = True

    def rewrite(self, node: fx.Node, target: Any, *args: Argument) -> None:
        """Let the node get its value from another call."""
        if node.target is not target or node.args != args or node.kwargs:
            node.op, node.target, node.args, node.kwargs = "call_function", target, args, {}
            self.has_changed = True

    def define(self, node: fx.Node, value: Value) -> None:
        """Let the node just hold a value, for the users that need a node."""
        if type(value) is torch.Size:
            self.rewrite(node, torch.Size, tuple(value))
        elif type(value) is range:
            self.rewrite(node, range, value.start, value.stop, value.step)
        else:
            self.rewrite(node, ops.pick, (value,), 0)

    def spell_size(self, node: fx.Node, sizes: tuple[Argument, ...]) -> None:
        """The node gives a `torch.Size` of these. Users that take a tuple just as well get that."""
        for user in list(node.users):
            if _takes(user, node, torch.Size()):
                self.substitute(user, node, sizes)
        self.rewrite(node, torch.Size, sizes)

    def call_before(self, anchor: fx.Node, target: Any, *args: Argument, name: str | None = None) -> fx.Node:
        """A new node, which counts as coming from the same line and module as the anchor."""
        with self.graph.inserting_before(anchor):
            node = self.graph.create_node("call_function", target, args, name=name)
        node.meta.update({key: anchor.meta[key] for key in _PLACE if key in anchor.meta})
        self._names.add(node.name)
        self.has_changed = True
        return node

    def is_only_caller(self, call: fx.Node) -> bool:
        return self._callers[call.target] == 1

    def set_region(self, call: fx.Node, region: Region) -> None:
        forget_call(call, self.module, self._callers)
        self._hold(call, region)

    def _hold(self, call: fx.Node, region: Region) -> None:
        call.target = tree.free_name(self.module, str(call.target).replace(".", "_"))
        self._callers[call.target] += 1
        tree.put(self.module, call.target, region)
        self.has_changed = True

    def inline(self, call: fx.Node, body: fx.GraphModule, operands: Sequence[Argument]) -> Sequence[Argument]:
        """Copy a region's graph to just before its call, and give its results. Nodes keep their names if they can."""
        copies: dict[fx.Node, fx.Node] = {}
        for placeholder, operand in zip(body.graph.find_nodes(op="placeholder"), operands):
            copies[placeholder] = self._as_node(call, operand, placeholder.name)
        for node in body.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            with self.graph.inserting_before(call):
                twin = copies[node] = self.graph.node_copy(node, copies.__getitem__)
            if twin.name != node.name and node.name not in self._names:
                twin.name = node.name  # a graph never gives out a name twice, even if its node has left
            self._names.add(twin.name)
            if region := region_of(node, body):
                self._hold(twin, region)
            elif node.op in ("get_attr", "call_module"):  # a pass has given the region's graph something of its own
                twin.target = tree.free_name(self.module, str(node.target).replace(".", "_"))
                tree.put(self.module, twin.target, tree.fetch(body, str(node.target)))
        self.has_changed = True
        results: Any = fx.node.map_arg(results_of(body.graph), copies.__getitem__)
        return results

    def _as_node(self, call: fx.Node, value: Argument, name: str) -> fx.Node:
        return value if isinstance(value, fx.Node) else self.call_before(call, ops.pick, (value,), 0, name=name)

    def finish_call(self, call: fx.Node, results: Sequence[Argument]) -> None:
        """Remove a region's call, whose results are now these."""
        for user in list(call.users):
            if (position := result_position(user)) is None:
                self.substitute(user, call, self._as_node(call, tuple(results), "results"))
            elif not self.replace(user, results[position]):
                self.define(user, results[position])
        self.erase(call)

    def call_layer_by_name(self, node: fx.Node) -> None:
        """`ops.call_module(self.up, x)`, which has come out of a region, becomes `self.up(x)`."""
        layer = node.args[0]
        if isinstance(layer, fx.Node) and layer.op == "get_attr":
            node.op, node.target, node.args = "call_module", layer.target, node.args[1:]
            node.meta.pop("module", None)
            self.has_changed = True
