"""Node arguments for the sizes that the shape analysis gives as expressions, with one node for each expression."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
from torch import fx
from torch.fx.node import Argument

from astfx.analysis.shapes.sizes import Size
from astfx.ir.tree import MISSING
from astfx.passes.simplification.editing import Editor
from astfx.passes.simplification.facts import Facts
from astfx.torch_private.symbolic import FloorDiv

_MOST_OPERATIONS = 4  # a size that takes more to compute is cheaper to read from its tensor


class Spelling:
    """A node is entered for an expression only if it equals that on every call that gets there."""

    def __init__(self, facts: Facts, adopt: Callable[[fx.Node, Size | None], None]) -> None:
        """`adopt` is told of each new node, with its expression unless it is only a part of a sum or a product."""
        self._facts, self._adopt = facts, adopt
        self._sources: dict[Size, tuple[fx.Node, fx.Node, int]] = {}

    def add_source(self, size: Size, guard: fx.Node, tensor: fx.Node, axis: int) -> None:
        """Right after the guard, this axis of an argument has this size."""
        self._sources.setdefault(size, (guard, tensor, axis))

    def add(self, size: Size, node: fx.Node) -> None:
        if self._facts.get("size", size, node.graph) is MISSING:
            self._facts.put(node, "size", size, node.graph)

    def find(self, size: Size, editor: Editor) -> Argument:
        """An int, a node that is there already, or a read of an argument's size. None if there is no such thing."""
        if isinstance(size, (int, sympy.Integer)):
            return int(size)
        if (node := self._facts.get("size", size, editor.graph)) is not MISSING:
            return node
        if not self._has_source(size, editor):
            return None
        guard, tensor, axis = self._sources[size]
        with editor.graph.inserting_after(guard):
            node = editor.graph.create_node("call_method", "size", (tensor, axis), name=_name_for(size))
        if "val" in tensor.meta:
            node.meta["val"] = tensor.meta["val"].shape[axis]
        return self._made(size, node)

    def _has_source(self, size: Size, editor: Editor) -> bool:
        return size in self._sources and self._sources[size][0].graph is editor.graph

    def can_build(self, size: Size, editor: Editor) -> bool:
        cost = self._cost(size, editor)
        return cost is not None and cost <= _MOST_OPERATIONS

    def _cost(self, size: Size, editor: Editor) -> int | None:
        if isinstance(size, (int, sympy.Integer)) or self._has_source(size, editor):
            return 0
        if self._facts.get("size", size, editor.graph) is not MISSING:
            return 0
        if _function_of(size) is None:
            return None
        costs: list[Any] = [self._cost(part, editor) for part in size.args]
        return None if None in costs else sum(costs) + len(costs) - 1

    def build(self, size: Size, before: fx.Node, editor: Editor) -> Argument:
        """Like `find`, but it computes a simple expression from its parts."""
        if (found := self.find(size, editor)) is not None or not self.can_build(size, editor):
            return found
        assert isinstance(size, sympy.Expr)
        parts = [self.build(part, before, editor) for part in size.args]
        if type(size) is not FloorDiv:
            parts.sort(key=lambda part: type(part) is int)  # `n * 2` reads better than `2 * n`
        return self._made(size, functools.reduce(functools.partial(self._apply, size, before, editor), parts))

    def _apply(self, size: sympy.Expr, before: fx.Node, editor: Editor, *operands: Any) -> fx.Node:
        function: Any = _function_of(size)
        node = editor.call_before(before, function, *operands)
        values = [each.meta.get("val") if isinstance(each, fx.Node) else each for each in operands]
        if all(each is not None for each in values):
            node.meta["val"] = function(*values)
        self._adopt(node, None)
        return node

    def _made(self, size: Size, node: Any) -> fx.Node:
        self._adopt(node, size)
        self.add(size, node)
        return node


def _function_of(size: sympy.Expr) -> object:
    """The operator that combines the expression's arguments, if it cannot raise."""
    if type(size) is FloorDiv:
        return operator.floordiv if size.args[1].is_Integer else None
    return operator.add if size.is_Add else operator.mul if size.is_Mul else None


def _name_for(size: Size) -> str:
    return size.name if isinstance(size, sympy.Symbol) else "size"
