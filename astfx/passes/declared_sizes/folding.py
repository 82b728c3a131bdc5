"""The walk of `simplify`, with the answers of the shape analysis as one more rule.

The analysis goes by the model's layers as they are now, and the user may swap one later. So its answer is used freely
only for a *verified* node: one that follows by torch's own operators from tensors whose shapes a guard has tested.

    guard_sizes((x, "x", ("batch", 8)), ...)     # verifies x
    y = x.t()                                    # verified, so y.size(0) is simply 8
    z = self.up(x)                               # not verified
    guard_shape(z, (batch, 32), ...)             # added at the first read of z's sizes, and verifies z
    z.view(z.size(0), z.size(1) // 4, 4)         # becomes z.view(batch, 8, 4)

A guard of the tensor, and not of the layer, lets any layer pass that gives the same sizes, such as a quantized one.

The analysis also learns from the tests that a path has passed. After a test of an unverified size, what it has learnt
may rest on a layer, whichever node it is about. From there on the walk is *in doubt*, and guards each answer.
"""

from __future__ import annotations

import operator
import os
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.node import Argument

from astfx.analysis.abstract import InferredType
from astfx.analysis.operators import NO_ROW, Metadata, row_of
from astfx.analysis.shapes import Shapes, values
from astfx.analysis.shapes.sizes import Size, is_size
from astfx.analysis.shapes.values import NEVER, UNKNOWN, Abstract, Shape, TensorValue
from astfx.ir import checks, ops
from astfx.ir.guards import Guard, guards_in, set_guards
from astfx.ir.nodes import calls, last_frame
from astfx.ir.regions import Region, While, all_graphs, region_of
from astfx.ir.tree import MISSING
from astfx.passes.declared_sizes import loops
from astfx.passes.declared_sizes.spelling import Spelling
from astfx.passes.simplification.driver import Simplifier
from astfx.passes.simplification.editing import Editor
from astfx.value import Value

_ANSWER = "answer of the shape analysis"  # in `meta` during the walk, so that the copies of a node have it too
_Axes = tuple[Argument, ...]  # for each axis its size, or None


def _answer(argument: Argument) -> Abstract:
    return argument.meta.get(_ANSWER, UNKNOWN) if isinstance(argument, fx.Node) else UNKNOWN


class Folder(Simplifier):
    def __init__(self, root: fx.GraphModule, shapes: Shapes) -> None:
        super().__init__(root)
        shapes.note()
        for part in all_graphs(root):
            for node in part.graph.nodes:
                node.meta[_ANSWER] = shapes.value(node) if shapes.is_reached(node) else NEVER
        self.has_unrolled = False
        self._spelling = Spelling(self.facts, self._adopt)
        self._axes: dict[fx.Node, _Axes] = {}  # of shapes and their slices
        self._born: dict[fx.Node, int] = {}  # the epoch in which each tensor had the shape in its answer
        self._is_in_doubt = False

    def finish(self) -> None:
        for part in all_graphs(self.root):
            for node in part.graph.nodes:
                node.meta.pop(_ANSWER, None)

    def lets_guards_pass(self, node: fx.Node) -> bool:
        """These guards are part of a trace, so they need not wait for a dropout's draw or a norm's statistics."""
        effect, layer = self.facts.effects.of(node), self.facts.effects.called_module(node)
        return not effect or not (layer is None or isinstance(layer, Region) or effect.unknown or effect.writes)

    # What is verified

    def _is_verified(self, node: fx.Node) -> bool:
        facts = self.facts
        if facts.type_of(node) in (torch.dtype, torch.device) or facts.constant(node) is not MISSING:
            return True
        return facts.get("verified", facts.number(node)) in (None, facts.forms)

    def _verify(self, node: fx.Node) -> None:
        """A tensor stays verified until something may change its sizes in place."""
        has_tensor = any(type(part) is TensorValue for part in values.walk(_answer(node)))
        self.facts.put(self.facts.forms if has_tensor else None, "verified", self.facts.number(node))

    def _adopt(self, node: fx.Node, size: Size | None) -> None:
        self.facts.types[node], node.meta[_ANSWER] = InferredType(int), UNKNOWN if size is None else size
        self.removable.add(node)
        self._verify(node)

    def _follows_from_verified(self, node: fx.Node) -> bool:
        if self._is_in_doubt or row_of(node) is NO_ROW or calls(node, ops.read_state, ops.given_or):
            return False
        return _is_immutable(_answer(node)) and all(map(self._is_verified, node.all_input_nodes))

    def _note_test(self, node: fx.Node, tested: list[fx.Node]) -> None:
        for each in tested:
            answer, is_argument = _answer(each), each.op == "placeholder" and each.graph is self.root.graph
            tests_sizes = type(answer) is not TensorValue or node.target is checks.check_length
            if tests_sizes and not is_argument and not self._is_verified(each):
                self._is_in_doubt |= any(isinstance(part, sympy.Basic) for part in values.walk(answer))

    # The walk

    def visit(self, node: fx.Node, editor: Editor) -> bool:
        if node.op == "output" and _answer(node) is NEVER:  # an arm that fails with today's layers may not with others
            self._is_in_doubt = True
        if not super().visit(node, editor):
            return False
        if type(_answer(node)) is TensorValue:
            self._born.setdefault(self.facts.number(node), self.facts.forms)
        if node.op.startswith("call") and self.facts.effects.of(node).ordered and not region_of(node, editor.module):
            if self.facts.effects.called_module(node) is None:
                self._note_test(node, node.all_input_nodes)
        if node.op != "output" and (self._is_verified(node) or self._follows_from_verified(node)):
            if not self._is_verified(node):
                self._verify(node)
            if isinstance(_answer(node), sympy.Expr) and not self._is_in_doubt:
                self._spelling.add(_answer(node), node)
        return True

    def visit_guard(self, node: fx.Node, editor: Editor) -> bool:
        guards = guards_in(node)
        if any(map(self._tests_negation, guards)):
            set_guards(node, [_without_negation(each) if self._tests_negation(each) else each for each in guards])
            editor.has_changed = True
        for function, args, _ in guards:
            if function is checks.guard_sizes:
                for argument, *_ in args:
                    self._verify(argument)
                    for axis, size in enumerate(getattr(_answer(argument), "shape", ())):
                        self._spelling.add_source(size, node, argument, axis)
                    if isinstance(_answer(argument), sympy.Expr):
                        self._spelling.add(_answer(argument), argument)
            elif function is checks.guard_shape:
                self._note_guarded(args[0], args[1])
        return super().visit_guard(node, editor)

    def _tests_negation(self, guard: Guard) -> bool:
        subject = guard.args[0] if guard.function is checks.guard and type(guard.args[1]) is bool else None
        is_negation = isinstance(subject, fx.Node) and subject.target is operator.not_
        return is_negation and self.facts.type_of(guard.args[0].args[0]) is bool

    def visit_region(self, call: fx.Node, region: Region, editor: Editor) -> bool:
        if region.leading and self.facts.truth(call.args[0]) is None and isinstance(call.args[0], fx.Node):
            self._note_test(call, [call.args[0]])
        is_loop = isinstance(region, While) and self.facts.truth(call.args[0]) is not False
        self._is_in_doubt |= is_loop  # its test is one of carried values, which nothing verifies
        if not super().visit_region(call, region, editor):
            return False
        loop, before = region_of(call, editor.module), call.prev
        if not isinstance(loop, While) or not loops.unroll(call, loop, self.facts, editor):
            return True
        self.has_unrolled = True
        self._forget_answers(editor, before.next, call.next)
        return False

    def _forget_answers(self, editor: Editor, node: fx.Node, end: fx.Node) -> None:
        """In a loop's body, one symbol stands for another size in each iteration."""
        while node is not end:
            region = region_of(node, editor.module)
            parts = [part for body in (region.graphs().values() if region else ()) for part in all_graphs(body)]
            for each in (node, *(inner for part in parts for inner in part.graph.nodes)):
                each.meta.pop(_ANSWER, None)
            node = node.next

    # The rule

    def value_of(self, node: fx.Node, editor: Editor) -> Value:
        if (value := super().value_of(node, editor)) is not MISSING:
            return value
        if node.target is checks.check_length:
            return None if self._has_length(*node.args, **node.kwargs) else MISSING
        value = self._from_answer(node, editor)
        return MISSING if value is node else value

    def _has_length(self, items: Any, length: Any, at_least: Any = False) -> bool:
        if not isinstance(answer := _answer(items), (tuple, TensorValue)) or self._is_in_doubt:
            return False
        if type(answer) is TensorValue and self._born.get(self.facts.number(items)) != self.facts.forms:
            return False
        found = len(answer) if isinstance(answer, tuple) else next(iter(answer.shape), None)
        return self._is_verified(items) and type(found) is int and (found >= length if at_least else found == length)

    def _from_answer(self, node: fx.Node, editor: Editor) -> Value:
        answer = _answer(node)
        if not _is_plain(answer) or self.facts.effects.of(node) or not self._is_arithmetic(node):
            return MISSING
        self.removable.add(node)
        if (axes := self._read(node, answer, editor)) is not None:
            if type(answer) is not Shape:
                return MISSING if axes[0] is None else axes[0]
            self._axes[node] = axes
            return self._as_size(node, axes, editor)
        if self._follows_from_verified(node):
            return self._spelled(node, answer, editor)
        is_only_checked = all(calls(user, checks.check, checks.check_not, checks.guard) for user in node.users)
        if type(answer) in (int, bool) and not is_only_checked:
            # The node has to stay for the guard. Its users get the constant, since `simplify` learns it from that.
            editor.call_before(node.next, checks.guard, node, answer, f"a value that follows from sizes{_at(node)}")
        return MISSING

    def _is_arithmetic(self, node: fx.Node) -> bool:
        """Whether the node gets its value from sizes and plain values without fail, so that it need not run."""
        row = row_of(node)
        if row.reads is not None:
            return row.reads in (Metadata.SIZE, Metadata.RANK)
        if not (row.is_foldable or node.target is torch.Size):
            return False
        if calls(node, operator.floordiv, operator.mod, operator.getitem) and isinstance(node.args[1], fx.Node):
            return node.target is not operator.getitem and bool(getattr(_answer(node.args[1]), "is_positive", False))
        is_test = calls(node, operator.is_, operator.is_not, isinstance)
        return is_test or all(_is_plain(_answer(each)) for each in node.all_input_nodes)

    def _spelled(self, node: fx.Node, answer: Abstract, editor: Editor) -> Value:
        if type(answer) in (int, bool):
            return answer
        if isinstance(answer, sympy.Expr):
            found = self._spelling.find(answer, editor)
            return MISSING if found is None else found
        if not isinstance(answer, tuple):
            return MISSING
        items = tuple(self._spelling.find(size, editor) for size in answer)
        if type(answer) is Shape:
            return self._as_size(node, items, editor)
        return MISSING if None in items else items

    def _as_size(self, node: fx.Node, axes: _Axes, editor: Editor) -> Value:
        """A `torch.Size` cannot hold nodes, so a node makes one of them for the users that need it."""
        if None in axes:
            return MISSING
        if not any(isinstance(size, fx.Node) for size in axes):
            return torch.Size(axes)  # type: ignore[arg-type]
        editor.spell_size(node, axes)
        self._verify(node)
        return MISSING

    def _read(self, node: Any, answer: Abstract, editor: Editor) -> _Axes | None:
        """If the node reads sizes of a tensor or picks from a shape: what can stand for each, after any guard."""
        source = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        if node.target is operator.getitem and source in self._axes and type(node.args[1]) in (int, slice):
            if (index := self.facts.constant(node.args[1])) is MISSING:
                return None
            picked = self._axes[source][index]
            return picked if type(index) is slice else (picked,)
        row = row_of(node)
        if source is None or row.reads is not Metadata.SIZE or type(tensor := _answer(source)) is not TensorValue:
            return None
        if type(answer) is Shape:
            shape, read = list(answer), _axes_used(node, range(len(answer)))
        else:
            axis = 0 if node.target is len else [*node.args[1:], *node.kwargs.values(), None][0]
            is_unchanged = self._born.get(self.facts.number(source)) == self.facts.forms
            if type(axis) is not int or not is_unchanged or not is_size(answer):
                return None
            shape, read = list(tensor.shape), {axis % tensor.rank}
            shape[axis] = answer
        axes = self._guarded_axes(source, shape, read, node, editor)
        return axes if axes is None or type(answer) is Shape else (axes[min(read)],)

    def _guarded_axes(
        self, tensor: fx.Node, shape: list[Size], read: set[int], before: fx.Node, editor: Editor
    ) -> _Axes | None:
        spelling, facts = self._spelling, self.facts
        if self._is_verified(tensor) and not self._is_in_doubt:
            return tuple(spelling.find(size, editor) if at in read else None for at, size in enumerate(shape))
        if (axes := facts.get("guarded axes", facts.number(tensor), facts.forms, editor.graph)) is not MISSING:
            return axes
        if not any(spelling.can_build(shape[axis], editor) for axis in read):
            return None
        axes = tuple(spelling.build(size, before, editor) for size in shape)
        editor.call_before(before, checks.guard_shape, tensor, axes, f"the tensor `{tensor.name}`{_at(before)}")
        self._note_guarded(tensor, axes)
        facts.learn_aspect(tensor, "rank", len(axes))
        return axes

    def _note_guarded(self, tensor: fx.Node, axes: _Axes) -> None:
        self.facts.put(axes, "guarded axes", self.facts.number(tensor), self.facts.forms, tensor.graph)
        if None not in axes:
            self._verify(tensor)


def _without_negation(guard: Guard) -> Guard:
    negation, expected, what = guard.args
    return guard._replace(args=(negation.args[0], not expected, what))


def _is_immutable(answer: Abstract) -> bool:
    """A list is not, and what is appended to it does not show among the inputs of its users."""
    if isinstance(answer, (tuple, slice)):
        return all(map(_is_immutable, values.parts(answer)))
    return isinstance(answer, (TensorValue, values.Real, sympy.Basic, int, float, str, range, type(None)))


def _is_plain(answer: Abstract) -> bool:
    if type(answer) in (tuple, Shape):
        return all(map(is_size, answer))
    return type(answer) in (int, bool) or isinstance(answer, sympy.Basic)


def _axes_used(shape: fx.Node, axes: range) -> set[int]:
    used: set[int] = set()
    for user in shape.users:
        index: Any = user.args[1] if user.target is operator.getitem and user.args[0] is shape else None
        if type(index) is int and -len(axes) <= index < len(axes):
            used.add(axes[index])
        elif type(index) is slice and len(user.all_input_nodes) == 1:
            used |= _axes_used(user, axes[index])
        else:
            used.update(axes)
    return used


def _at(node: fx.Node) -> str:
    frame = last_frame(node)
    return f" at {os.path.basename(frame['file'])}:{frame['line']}" if frame else ""
