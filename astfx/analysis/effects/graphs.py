"""The effects of a graph's nodes, regions included."""

from __future__ import annotations

import typing
from collections.abc import Sequence

import numpy as np
import torch
from torch import fx, nn
from torch.fx.node import Argument

from astfx import structures
from astfx.analysis.effects import rules
from astfx.analysis.effects.rules import PURE, UNKNOWN, Effect
from astfx.analysis.operators import Does, row_of, row_of_method
from astfx.analysis.sizes import is_int
from astfx.ir import modes, ops, root
from astfx.ir.codegen import is_in_place
from astfx.ir.nodes import calls_operator, first_argument, nodes_in
from astfx.ir.regions import Region
from astfx.ir.tree import MISSING, fetch
from astfx.torch_private import operators
from astfx.value import Value

_NUMBERS = (bool, int, float, complex)
_BUILT_IN = (list, tuple, dict, set, frozenset, str)


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether this is an operator whose result is fresh on tensors and numbers, though not on lists."""
    return calls_operator(node) and row_of(node).is_fresh and row_of(node).result is None


def _gives_number(value: Argument) -> bool:
    if not isinstance(value, fx.Node):
        return isinstance(value, _NUMBERS)
    return is_int(value) or row_of(value).result in _NUMBERS or row_of(value) is row_of_method("item")


def has_effect(node: fx.Node, owner_module: nn.Module | None = None) -> bool:
    """Whether a node does anything besides giving its result. Placeholders and the output do not.

    `owner_module` holds the modules that the node names. For a node inside a region it may be the root.
    """
    return bool(Effects(owner_module).of(node))


class Effects:
    """Answers for the nodes of one module's graphs, and remembers the answers."""

    def __init__(self, module: nn.Module | None) -> None:
        self.module = module
        self._origins: dict[fx.Node, Argument] = {}  # the operand that each placeholder of a region stands for
        self._effects: dict[fx.Node, Effect] = {}
        self._layers: dict[nn.Module, Effect] = {}
        self._foreign: dict[fx.Node, bool] = {}  # the answers of `may_be_no_tensor`
        self._arrays: dict[fx.Node, bool] = {}  # the answers of `_is_array`
        self._inner: set[fx.Graph] = set()  # the graphs of the regions entered so far

    def of(self, node: fx.Node) -> Effect:
        """What the node does besides giving its result. The answer is false if that is nothing."""
        if node not in self._effects:
            self._effects[node] = self._find(node)
        return self._effects[node]

    def attribute(self, node: fx.Node) -> Value:
        """The target of a `get_attr` or `call_module` node, or MISSING."""
        found = fetch(node.graph.owning_module, str(node.target))
        return fetch(self.module, str(node.target)) if found is MISSING else found

    def origin(self, value: Argument) -> Argument:
        """What a region's operand is outside the region. Any other argument is its own origin."""
        while isinstance(value, fx.Node) and value in self._origins:
            value = self._origins[value]
        return value

    def static(self, value: Argument) -> Value:
        """The object that an argument is on every call, or MISSING."""
        value = self.origin(value)
        if not isinstance(value, fx.Node):
            return value
        if value.op == "get_attr":
            return self.attribute(value)
        if value.target is root.root_module and isinstance(handle := self.static(value.args[0]), root.Root):
            return handle.module
        return MISSING

    def called_module(self, node: fx.Node) -> nn.Module | None:
        """The layer or region that a node calls, whether by name or as an operand."""
        called = None
        if node.op == "call_module":
            called = self.attribute(node)
        elif node.target is ops.call_module or node.target is ops.call:
            called = self.static(node.args[0])
            if called is MISSING and node.meta.get("module"):
                called = fetch(self.module, node.meta["module"])
        return called if isinstance(called, nn.Module) else None

    def enter(self, call: fx.Node, region: Region) -> None:
        """Note which of the call's arguments the region's placeholders stand for."""
        for body in region.graphs().values():
            self._bind(body.graph, call.args[region.leading :], region.varying)

    def _bind(self, graph: fx.Graph, operands: tuple[Argument, ...], skipped: int = 0) -> None:
        pairs = list(zip(graph.find_nodes(op="placeholder"), operands))[skipped:]
        if graph in self._inner and any(self._origins.get(inner) is not outer for inner, outer in pairs):
            for node in graph.nodes:  # a second caller of the same graph, with other operands
                self._effects.pop(node, None)
                self._foreign.pop(node, None)
                self._arrays.pop(node, None)
        self._inner.add(graph)
        self._origins.update(pairs)

    def _find(self, node: fx.Node) -> Effect:
        if node.op in ("placeholder", "get_attr", "output"):
            return PURE
        if node.op == "call_method":
            return self._of_method(node)
        if node.op == "call_module" or node.target is ops.call_module or node.target is ops.call:
            return self._of_call(node)
        if is_in_place(node) and self.is_number(node.args[0]):
            return PURE
        return self._of_function(node)

    def _of_function(self, node: fx.Node) -> Effect:
        return rules.of_function(node)

    def _of_layer(self, layer: nn.Module, call: fx.Node) -> Effect:
        return rules.of_layer(layer, [call])

    def _of_method(self, node: fx.Node) -> Effect:
        receiver, name = node.args[0], str(node.target)
        known = self.static(receiver)
        if name == "apply" and rules.is_marked_pure(known):
            return PURE
        if known is not MISSING and not isinstance(known, (torch.Tensor, *_NUMBERS, *_BUILT_IN)):
            return UNKNOWN
        if row_of(node).writes_other_receivers and isinstance(receiver, fx.Node):
            # An argument of unknown type may be a list or a set, if the call is spelled as theirs would be.
            list_like = name == "sort" and len(node.args) == 1 and set(node.kwargs) <= {"key", "reverse"}
            set_like = name == "add" and len(node.args) == 2 and not node.kwargs and not node.users
            if self.may_be_no_tensor(receiver, arguments_may=list_like or set_like):
                return UNKNOWN if "key" in node.kwargs else Effect(writes=(receiver,))
        if self._is_array(receiver):  # `array.clip(low, high, out)` writes, though `Tensor.clip` does not
            return rules.of_method(node) | Effect(
                writes=tuple(filter(self._is_array, nodes_in(node.args[1:], node.kwargs)))
            )
        return rules.of_method(node)

    def _is_array(self, value: Argument) -> bool:
        """Whether the value comes from NumPy, or from another such value by methods and operators."""
        chain, verdict = [], False
        while isinstance(value, fx.Node):
            row = row_of(value)
            if value in self._arrays or row is row_of_method("numpy") or row.does is Does.WRITE_OUT:
                verdict = self._arrays.get(value, True)
                break
            chain.append(value)
            verdict = value.op == "get_attr" and isinstance(self.attribute(value), np.ndarray)
            is_derived = value.op == "call_method" or calls_operator(value)
            value = first_argument(value) if is_derived else self._origins.get(value)
        self._arrays.update(dict.fromkeys(chain, verdict))
        return verdict

    def _of_call(self, node: fx.Node) -> Effect:
        called = self.called_module(node)
        if called is None:
            return PURE if node.op != "call_module" and rules.is_marked_pure(self.static(node.args[0])) else UNKNOWN
        if isinstance(called, Region):
            self.enter(node, called)
            return self._of_graphs(node, list(called.graphs().values()))
        inputs = node.all_input_nodes if node.op == "call_module" else nodes_in(node.args[1:], node.kwargs)
        if isinstance(called, fx.GraphModule) and not rules.has_hooks(called):
            effect = self._of_graphs(node, [called])
            return effect._replace(own_state=True) if effect.writes else effect
        if called not in self._layers:
            self._layers[called] = self._of_layer(called, node)
        effect = self._layers[called]
        return effect._replace(writes=tuple(inputs)) if effect.writes else effect

    def _of_graphs(self, call: fx.Node, bodies: list[fx.GraphModule]) -> Effect:
        """A write inside counts as one to every operand, unless the value is plainly the graph's own."""
        total, writes = PURE, False
        for body in bodies:
            for node in body.graph.nodes:
                if modes.is_paired(node):
                    continue
                effect = self.of(node)
                writes = writes or effect.own_state or any(not self.is_fresh(each) for each in effect.writes)
                total |= effect._replace(writes=())
        if not writes:
            return total
        return total._replace(writes=tuple(call.all_input_nodes), ordered=total.ordered or not call.all_input_nodes)

    def is_number(self, value: Argument) -> bool:
        """Whether the value surely is a Python number. `node.type` is no proof: Python does not enforce annotations."""

        def operands(each: Argument) -> Sequence[Argument]:
            return each.args if isinstance(each, fx.Node) and _is_arithmetic(each) else ()

        return all(operands(each) or _gives_number(each) for each in structures.walk(value, operands))

    def is_fresh(self, node: fx.Node) -> bool:
        """Whether the result surely shares nothing with the node's inputs or with the module's state."""
        if node.op == "call_module" or node.target is ops.call_module:
            layer = self.called_module(node)
            return layer is not None and rules.layer_is_fresh(layer)
        if _is_arithmetic(node):
            has_display = any(isinstance(operand, (list, tuple)) for operand in node.args)
            return not has_display and not any(map(self.may_be_no_tensor, node.all_input_nodes))
        return rules.call_is_fresh(node)

    def may_be_no_tensor(self, node: fx.Node, arguments_may: bool = False) -> bool:
        """Whether something suggests an object other than a tensor or a number. An untyped argument does not."""
        chain = []
        while (verdict := self._foreign.get(node)) is None or arguments_may:
            chain.append(node)
            found = self._source_of_kind(node, arguments_may)
            if not isinstance(found, fx.Node):
                verdict = found
                break
            node = found
        if not arguments_may:
            self._foreign.update(dict.fromkeys(chain, bool(verdict)))
        return bool(verdict)

    def _source_of_kind(self, node: fx.Node, arguments_may: bool) -> fx.Node | bool:
        """The answer, or the node that has the same answer."""
        if node.type is not None and node.op != "get_attr":
            kind = typing.get_origin(node.type) or node.type
            if not isinstance(kind, type) or not issubclass(kind, (torch.Tensor, *_NUMBERS)):
                return True
            # Only an argument's own annotation counts: an inferred type may rest on an untyped argument.
            if node.op == "placeholder" and not arguments_may:
                return False
        if node.op == "get_attr":
            return not isinstance(self.attribute(node), (torch.Tensor, *_NUMBERS))
        if node.op == "placeholder":
            if node.graph in self._inner or node.graph.owning_module not in (None, self.module):
                origin = self._origins.get(node, MISSING)
                return origin if isinstance(origin, fx.Node) else not isinstance(origin, _NUMBERS)
            return arguments_may or any(rules.treats_as_container(node, user) for user in node.users)
        if node.op == "call_module" or node.target is ops.call_module:
            layer = self.called_module(node)
            return layer is None or not rules.is_stock_layer(layer)
        first = first_argument(node)
        if node.op == "call_method":
            if node.target in ("tolist", "numpy") or not hasattr(torch.Tensor, str(node.target)):
                return True
            return first if isinstance(first, fx.Node) and row_of(node).writes_other_receivers else False
        if calls_operator(node):
            return first if isinstance(first, fx.Node) else not isinstance(first, _NUMBERS)
        return not (operators.tensor_function_name(node.target) or operators.as_operator(node.target))
