"""Which memory each node of a graph may change, for deciding whether its pieces can run in separate processes.

Within one process, `y = x.view(-1)` before a cut and `y.add_(1)` after it change `x` too. Between two processes they do
not. `analysis.effects.aliases` puts all operands of a region into one group, which is enough to keep an order but would
forbid nearly every cut here. So this module follows each value into regions and out of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from torch import Tensor, autograd, fx, nn
from torch.fx.node import Argument

from astfx import structures
from astfx.analysis.annotations import Types, hints
from astfx.analysis.annotations.hints import Hint
from astfx.analysis.effects import rules as effect_rules
from astfx.analysis.operators import row_of
from astfx.analysis.sizes import is_shape
from astfx.ir import ops, root, transfer
from astfx.ir.nodes import calls, nodes_in
from astfx.ir.regions import If, Region, Switch, While, region_of, result_position, results_of
from astfx.ir.tree import MISSING, fetch
from astfx.torch_private import modules

Origins = frozenset[fx.Node]
"""The nodes whose results a value may be, be a view of, or contain."""

_GROW_LISTS = ("append", "extend", "insert")


class Sharing:
    """The tables go by the nodes of the root graph. A region's call has the entries of all nodes inside it."""

    def __init__(self, module: fx.GraphModule, types: Types) -> None:
        self.written: dict[fx.Node, set[fx.Node]] = defaultdict(set)
        """The origins of what each node may change in place."""
        self.exposed: dict[fx.Node, set[fx.Node]] = defaultdict(set)
        """The origins of what each node hands to code whose effects are unknown."""
        self.reshaped: set[fx.Node] = set()
        """The origins of the tensors that may get other sizes, or another dtype or device.

        As in the analysis of shapes, unknown code is taken not to do that to the tensors that it is given.
        """
        self.state_used: dict[fx.Node, set[Hashable]] = defaultdict(set)
        self.state_written: dict[fx.Node, set[Hashable]] = defaultdict(set)
        """A part of the model's state is the id of an object, or that of its owner with its name."""
        self.state_exposed: dict[fx.Node, dict[fx.Node, set[Hashable]]] = defaultdict(dict)
        """The `get_attr` nodes that each node hands to unknown code, where a change would show when the graph runs."""
        self.differentiating: set[fx.Node] = set()
        """The nodes that run autograd, which has to see all the way back to its inputs."""
        self._module, self._types, self._effects = module, types, types.effects
        self._origins: dict[fx.Node, Origins] = {}
        self._results: dict[fx.Node, list[Origins]] = {}
        self._stored: dict[Hashable, set[fx.Node]] = defaultdict(set)  # what was put into a container or attribute
        self._state: dict[fx.Node, set[Hashable]] = {}  # for each node that gives a part of the state
        # Unknown code may change the buffers and attributes that it can reach. Only an optimizer changes weights.
        self._parameters: set[Hashable] = {
            part
            for owner in module.modules()
            for name, weight in modules.parameters(owner).items()
            for part in (id(weight), (id(owner), name))
        }
        for node in module.graph.nodes:
            self._visit(node, module, node)

    def origins(self, *values: Argument) -> Origins:
        own = frozenset().union(*(self._origins[node] for node in nodes_in(*values)))
        return own.union(*(self._stored.get(each, ()) for each in own))

    def outlives_call(self) -> Origins:
        """The origins of the arguments, of the model's state, and of what was stored in them."""
        return self.origins([*self._module.graph.find_nodes(op="placeholder"), *self._state])

    def _visit(self, node: fx.Node, owner: fx.GraphModule, top: fx.Node) -> None:
        if region := region_of(node, owner):
            self._visit_region(node, region, top)
            return
        if node.op == "output":
            self._note_uses(node.all_input_nodes, top)
            return
        inputs = nodes_in(node.args[1:], node.kwargs) if node.target is ops.call_module else node.all_input_nodes
        source = node.args[0] if node.args else None
        if isinstance(source, fx.Node) and source in self._results and (at := result_position(node)) is not None:
            self._origins[node] = self._results[source][at]
        elif is_shape(node) or all(map(is_literal, hints.alternatives(self._types.of(node)))):
            self._origins[node] = frozenset()
        else:
            is_new = self._effects.is_fresh(node) or node.target is ops.read_state and self._attribute(node) is not None
            self._origins[node] = frozenset([node]) | (frozenset() if is_new else self.origins(inputs))
        if node.op == "get_attr" or node.target is root.root_module or node.target is root.root_model:
            self._note_reference(node)
        else:
            self._note_effect(node, inputs, top)

    def _note_reference(self, node: fx.Node) -> None:
        if node.op != "get_attr":
            self._state[node] = set()  # the handle, which is among its origins, stands for the root
            return
        parent, _, name = str(node.target).rpartition(".")
        self._state[node] = {(id(fetch(self._module, parent)), name), *_parts(self._effects.attribute(node))}

    def _attribute(self, node: fx.Node) -> tuple[object, str] | None:
        """The owner and the name, if the node reads or assigns one known attribute."""
        if not effect_rules.accesses_state(node) or (owner := self._effects.static(node.args[0])) is MISSING:
            return None
        return owner, str(node.args[1])

    def _note_effect(self, node: fx.Node, inputs: Sequence[fx.Node], top: fx.Node) -> None:
        effect = self._effects.of(node)
        if attribute := self._attribute(node):
            owner, name = attribute
            self._state[node] = {(id(owner), name), *_parts(getattr(owner, name, None))}
            self.state_used[top] |= self._state[node]
            self._stored[id(owner), name] |= self.origins(node.args[2:])
            self._stored[node] = self._stored[id(owner), name]
            if effect:
                self.state_written[top].add((id(owner), name))
                self._note_uses(nodes_in(node.args[2:]), top)
            return
        self._note_uses(inputs, top)
        if calls(node, autograd.grad, autograd.backward, Tensor.backward) or node.target == "backward":
            self.differentiating.add(top)
        if (layer := self._effects.called_module(node)) is not None:
            self.state_used[top].update(_parts(layer))
            if effect.own_state or effect.unknown:
                self.state_written[top].update(set(_parts(layer)) - (set() if effect.own_state else self._parameters))
        if effect.unknown:
            self.exposed[top] |= self.origins(list(inputs))
            for each in inputs:
                parts = self._state.get(each, set()) - self._parameters
                if not self._origins[each]:  # a literal, such as `training`
                    continue
                if parts and transfer.can_mark(self._effects.static(each)):
                    self.state_exposed[top].update(dict.fromkeys(self._origins[each] & self._state.keys(), parts))
                else:
                    self.state_written[top] |= parts
        changed = frozenset().union(*(self._origins[each] for each in effect.writes))
        if node.op == "call_method" and node.target in _GROW_LISTS:  # the tensors in the list stay as they are
            changed = frozenset(filter(self._may_hold_values, changed))
        self.written[top] |= changed
        self.state_written[top].update(part for each in changed for part in self._state.get(each, ()))
        rebinds = calls(node, *effect_rules.STORES)
        if rebinds or row_of(node).changes_shape or "out" in node.kwargs:
            self.reshaped |= changed
        for target in inputs if effect.unknown else effect.writes:
            for container in self._origins[target]:
                if rebinds or node.target == "set_" or self._may_hold_values(container):
                    self._stored[container] |= self.origins(list(inputs))

    def _may_hold_values(self, node: fx.Node) -> bool:
        return self._types.of(node) is not Tensor

    def _note_uses(self, values: Iterable[fx.Node], top: fx.Node) -> None:
        self.state_used[top].update(part for each in values for part in self._state.get(each, ()))

    def _visit_region(self, call: fx.Node, region: Region, top: fx.Node) -> None:
        self._effects.enter(call, region)
        self._note_uses(nodes_in(call.args[: region.leading]), top)
        operands = call.args[region.leading :]
        given = [self.origins(each) for each in operands]
        while True:
            arms = [self._visit_body(body, operands, given, top) for body in region.graphs().values()]
            results = [frozenset().union(*each) for each in zip(*arms)]
            if not isinstance(region, While):
                break
            results = [before | after for before, after in zip(given, results[1:])]
            if results == given[: len(results)]:
                break
            given[: len(results)] = results
        self._origins[call] = frozenset().union(*results)
        if isinstance(region, (If, Switch, While)):
            self._results[call] = results

    def _visit_body(
        self, body: fx.GraphModule, operands: Iterable[Argument], given: list[Origins], top: fx.Node
    ) -> list[Origins]:
        for placeholder, operand, origins in zip(body.graph.find_nodes(op="placeholder"), operands, given):
            self._origins[placeholder] = origins
            if isinstance(operand, fx.Node) and operand in self._state:
                self._state[placeholder] = self._state[operand]
        for node in body.graph.nodes:
            if node.op != "placeholder":
                self._visit(node, body, top)
        results = results_of(body.graph)
        return [self.origins(each) for each in (results if isinstance(results, tuple) else [results])]


def is_literal(hint: Hint) -> bool:
    """Whether values of this type hold no tensor and never change."""
    return hint is hints.NUMBER or hint in structures.LITERALS


def _parts(value: object) -> Iterator[Hashable]:
    """The parts of the model's state that code can reach through this value."""
    if isinstance(value, root.Root):
        value = value.module
    if not isinstance(value, nn.Module):
        if type(value) not in structures.LITERALS and not callable(value):
            yield id(value)
        return
    for module in value.modules():
        plain = {name: each for name, each in vars(module).items() if name not in modules.BOOKKEEPING}
        for name, each in {**plain, **modules.buffers(module), **modules.parameters(module)}.items():
            yield id(module), name
            if isinstance(each, (Tensor, list, dict)):
                yield id(each)
