"""Which answers of the shape analysis may be used without a guard.

The analysis goes by the model's layers as they are now, and the user may swap one later. So its answer is used freely
only for a *verified* node: one that follows by torch's own operators from tensors whose shapes a guard has tested.

    guard_sizes((x, "x", ("batch", 8)), ...)     # verifies x
    y = x.t()                                    # verified, so y.size(0) is simply 8
    z = self.up(x)                               # not verified
    guard_shape(z, (batch, 32), ...)             # added at the first read of z's sizes, and verifies z
    z.view(z.size(0), z.size(1) // 4, 4)         # becomes z.view(batch, 8, 4)

A guard of the tensor, and not of the layer, lets any layer pass that gives the same sizes, such as a quantized one.

The analysis also learns from what a path has passed, as from `assert n < self.table.size(0)`. Once it has learnt from
an unverified node, any later answer may rest on a layer. From there on the walk is *in doubt*, and guards each answer.
"""

from __future__ import annotations

import operator
from typing import NamedTuple

import sympy
import torch
from torch import fx
from torch.fx.node import Argument

from astfx.analysis.operators import NO_ROW, row_of
from astfx.analysis.shapes import Shapes, values
from astfx.analysis.shapes.values import NEVER, UNKNOWN, Abstract, TensorValue
from astfx.ir import ops
from astfx.ir.nodes import calls, nodes_in
from astfx.ir.regions import all_graphs
from astfx.ir.tree import MISSING
from astfx.passes.simplification.facts import Facts

_ANSWER = "answer of the shape analysis"  # in `meta` during the walk, so that the copies of a node have it too
_MOST_STEPS = 48  # of a search backwards, which keeps the pass linear


class _Answer(NamedTuple):
    value: Abstract = UNKNOWN
    teaches: bool = False


def answer_for(argument: Argument) -> Abstract:
    """NEVER for a node that the analysis did not reach."""
    return argument.meta.get(_ANSWER, _Answer()).value if isinstance(argument, fx.Node) else UNKNOWN


def set_answer(node: fx.Node, value: Abstract) -> None:
    node.meta[_ANSWER] = _Answer(value)


def attach_answers(root: fx.GraphModule, shapes: Shapes) -> None:
    for part in all_graphs(root):
        for node in part.graph.nodes:
            node.meta[_ANSWER] = _Answer(shapes.value(node) if shapes.is_reached(node) else NEVER, shapes.teaches(node))


def drop_answer(node: fx.Node) -> None:
    node.meta.pop(_ANSWER, None)


class Trust:
    def __init__(self, facts: Facts, root: fx.GraphModule) -> None:
        self._facts, self._root = facts, root
        self._born: dict[fx.Node, int] = {}  # the epoch in which each tensor had the shape in its answer
        self.is_in_doubt = False

    def is_verified(self, node: fx.Node) -> bool:
        facts = self._facts
        if facts.get("verified", facts.number(node)) in (None, facts.forms):
            return True
        return facts.type_of(node) in (torch.dtype, torch.device) or facts.constant(node) is not MISSING

    def verify(self, node: fx.Node) -> None:
        """A tensor stays verified until something may change its sizes in place."""
        has_tensor = any(type(part) is TensorValue for part in values.walk(answer_for(node)))
        self._facts.put(self._facts.forms if has_tensor else None, "verified", self._facts.number(node))

    def follows_from_verified(self, node: fx.Node) -> bool:
        return all(map(self.is_verified, node.all_input_nodes)) and self._follows_from_inputs(node)

    def _follows_from_inputs(self, node: fx.Node) -> bool:
        if self.is_in_doubt or row_of(node) is NO_ROW or calls(node, ops.read_state, ops.given_or):
            return False
        return _is_immutable(answer_for(node)) and not self._depends_on_dtype(node)

    def _depends_on_dtype(self, node: fx.Node) -> bool:
        """No guard here fixes a dtype. A mask picks other sizes than indices do, and `view(dtype)` counts bytes."""
        if node.target is operator.getitem:
            indices = [each for each in nodes_in(node.args[1]) if type(answer_for(each)) is TensorValue]
            return bool(indices) and not self._are_made_here(indices)
        is_view = node.op == "call_method" and node.target == "view"
        return is_view and any(self._facts.type_of(each) is torch.dtype for each in (*node.args, *node.kwargs.values()))

    def _are_made_here(self, tensors: list[fx.Node]) -> bool:
        """Whether no argument, weight or layer has a say in their dtypes."""
        for node in tensors:
            if row_of(node) is NO_ROW or calls(node, ops.read_state, ops.given_or) or len(tensors) > _MOST_STEPS:
                return False
            tensors += [each for each in node.all_input_nodes if self._facts.type_of(each) not in (int, torch.device)]
        return True

    def is_unchanged(self, tensor: fx.Node) -> bool:
        """Whether nothing since the tensor was made may have changed its sizes."""
        return self._born.get(self._facts.number(tensor)) == self._facts.forms

    def note(self, node: fx.Node, is_region: bool) -> None:
        """Go past a node that stays in the graph."""
        self._born.setdefault(self._facts.number(node), self._facts.forms)
        if not is_region and node.meta.get(_ANSWER, _Answer()).teaches:
            self.is_in_doubt |= row_of(node) is NO_ROW or not all(map(self.is_reliable, node.all_input_nodes))
        if not self.is_verified(node) and self.follows_from_verified(node):
            self.verify(node)

    def is_reliable(self, node: fx.Node) -> bool:
        """Whether what the analysis may learn from this node holds with any layers."""
        is_argument = node.op == "placeholder" and node.graph is self._root.graph
        return is_argument or answer_for(node) is UNKNOWN or self.is_verified(node)

    def sources_of(self, node: fx.Node, guard: fx.Node | None) -> tuple[list[fx.Node], list[fx.Node]] | None:
        """The tensors from before `guard` whose shapes would verify the node, and the nodes that follow from them."""
        sources, following, pending = [], [], [node]
        for each in pending:
            if len(pending) > _MOST_STEPS or not self.is_unchanged(each):
                return None
            if guard is not None and each < guard and type(answer_for(each)) is TensorValue:
                sources.append(each)
            elif self._follows_from_inputs(each):
                following.append(each)
                pending += [used for used in each.all_input_nodes if used not in pending and not self.is_verified(used)]
            else:
                return None
        return sources, following


def _is_immutable(answer: Abstract) -> bool:
    """A list is not, and what is appended to it does not show among the inputs of its users."""
    if isinstance(answer, (tuple, slice)):
        return all(map(_is_immutable, values.parts(answer)))
    return isinstance(answer, (TensorValue, values.Real, sympy.Basic, int, float, str, range, type(None)))
