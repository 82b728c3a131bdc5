"""The walk of `simplify`, with the answers of the shape analysis as one more rule.

An answer that `trust` does not vouch for gets a guard first.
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
from astfx.analysis.operators import Metadata, row_of
from astfx.analysis.shapes import Shapes
from astfx.analysis.shapes.sizes import Size, is_size
from astfx.analysis.shapes.values import NEVER, UNKNOWN, Abstract, Shape, TensorValue
from astfx.ir import checks
from astfx.ir.guards import Guard, guards_in, set_guards
from astfx.ir.nodes import calls, last_frame
from astfx.ir.regions import Region, While, all_graphs, region_of
from astfx.ir.tree import MISSING
from astfx.passes.declared_sizes import loops
from astfx.passes.declared_sizes.spelling import Spelling
from astfx.passes.declared_sizes.trust import Trust, answer_for, attach_answers, drop_answer, set_answer
from astfx.passes.simplification.driver import Simplifier
from astfx.passes.simplification.editing import Editor
from astfx.value import Value

_Axes = tuple[Argument, ...]  # for each axis its size, or None
_MOST_SOURCES = 3  # that are guarded in place of one tensor


class Folder(Simplifier):
    def __init__(self, root: fx.GraphModule, shapes: Shapes) -> None:
        super().__init__(root)
        attach_answers(root, shapes)
        self.has_unrolled = False
        self._trust = Trust(self.facts, root)
        self._spelling = Spelling(self.facts, self._adopt)
        self._axes: dict[fx.Node, _Axes] = {}  # of shapes and their slices

    def finish(self) -> None:
        for part in all_graphs(self.root):
            for node in part.graph.nodes:
                drop_answer(node)

    def lets_guards_pass(self, node: fx.Node) -> bool:
        """These guards are part of a trace, so they need not wait for a dropout's draw or a norm's statistics."""
        effect, layer = self.facts.effects.of(node), self.facts.effects.called_module(node)
        return not effect or not (layer is None or isinstance(layer, Region) or effect.unknown or effect.writes)

    def _adopt(self, node: fx.Node, size: Size | None) -> None:
        self.facts.types[node] = InferredType(int)
        set_answer(node, UNKNOWN if size is None else size)
        self.removable.add(node)
        self._trust.verify(node)

    # The walk

    def visit(self, node: fx.Node, editor: Editor) -> bool:
        trust = self._trust
        if node.op == "output" and answer_for(node) is NEVER and not calls(node.prev, checks.fail, checks.throw):
            trust.is_in_doubt = True  # an arm that fails with today's layers may not with others
        if not super().visit(node, editor):
            return False
        if node.op != "output":
            trust.note(node, region_of(node, editor.module) is not None)
            if isinstance(answer_for(node), sympy.Expr) and trust.is_verified(node) and not trust.is_in_doubt:
                self._spelling.add(answer_for(node), node)
        return True

    def visit_guard(self, node: fx.Node, editor: Editor) -> bool:
        guards = guards_in(node)
        if (direct := [self._made_direct(each) for each in guards]) != guards:
            set_guards(node, direct)
            editor.has_changed = True
        for function, args, kwargs in direct:
            if function is checks.guard_sizes:
                for argument, *_ in args:
                    self._note_declared(argument, node)
            elif function is checks.guard_shape:
                self._note_guarded(args[0], args[1])
            elif function is checks.guard_argument and ("rank" in kwargs or "length" in kwargs):
                self._learn_form(args[0], editor)
        if not super().visit_guard(node, editor):
            return False
        self.facts.put(node, "last guard", self.facts.forms, node.graph)
        return True

    def _note_declared(self, argument: fx.Node, guard: fx.Node) -> None:
        self._trust.verify(argument)
        for axis, size in enumerate(getattr(answer_for(argument), "shape", ())):
            self._spelling.add_source(size, guard, argument, axis)
        if isinstance(answer_for(argument), sympy.Expr):
            self._spelling.add(answer_for(argument), argument)

    def _learn_form(self, node: fx.Node, editor: Editor) -> None:
        """The tracer guards a rank or a length that it could not be sure of. The analysis may be."""
        facts, answer = self.facts, answer_for(node)
        if type(answer) in (TensorValue, tuple) and self._confirm(node, editor):
            if type(answer) is TensorValue:
                facts.put(torch.Tensor, "type", facts.number(node))
                facts.learn_aspect(node, "rank", answer.rank)
            elif row_of(node).name in ("chunk", "split", "unbind"):  # the analysis takes a named tuple for a tuple
                facts.put(tuple, "type", facts.number(node))
                facts.learn_aspect(node, "length", len(answer))

    def _made_direct(self, guard: Guard) -> Guard:
        """A guard that `not a` is True becomes one that `a` is False, and likewise for `a == "cpu"`."""
        test, expected, what = guard.args if guard.function is checks.guard else (None,) * 3
        if not isinstance(test, fx.Node) or type(expected) is not bool:
            return guard
        if test.target is operator.not_ and self.facts.type_of(test.args[0]) is bool:
            return guard._replace(args=(test.args[0], not expected, what))
        is_equality = test.target is (operator.eq if expected else operator.ne)
        if is_equality and self.facts.type_of(test.args[0]) is type(test.args[1]) in (str, torch.dtype):
            return guard._replace(args=(*test.args, what))
        return guard

    def visit_region(self, call: fx.Node, region: Region, editor: Editor) -> bool:
        test = call.args[0] if region.leading else None
        if isinstance(test, fx.Node) and self.facts.truth(test) is None and isinstance(answer_for(test), sympy.Basic):
            self._trust.is_in_doubt |= not self._trust.is_reliable(test)
        # A loop's test is one of carried values, which nothing verifies.
        self._trust.is_in_doubt |= isinstance(region, While) and self.facts.truth(test) is not False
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
                drop_answer(each)
            node = node.next

    # The rule

    def value_of(self, node: fx.Node, editor: Editor) -> Value:
        if (value := super().value_of(node, editor)) is not MISSING:
            return value
        if node.target is checks.check_length:
            return None if self._has_length(editor, *node.args, **node.kwargs) else MISSING
        value = self._from_answer(node, editor)
        return MISSING if value is node else value

    def _has_length(self, editor: Editor, items: Any, length: Any, at_least: Any = False) -> bool:
        answer, found = answer_for(items), None
        if isinstance(answer, tuple):
            found = len(answer)
        elif type(answer) is TensorValue and answer.rank and self._trust.is_unchanged(items):
            found = answer.shape[0]
        return (
            type(found) is int and (found >= length if at_least else found == length) and self._confirm(items, editor)
        )

    def _from_answer(self, node: fx.Node, editor: Editor) -> Value:
        answer = answer_for(node)
        if not _is_plain(answer) or self.facts.effects.of(node) or not self._is_arithmetic(node):
            return MISSING
        self.removable.add(node)
        if (axes := self._read(node, answer, editor)) is not None:
            if type(answer) is not Shape:
                return MISSING if axes[0] is None else axes[0]
            self._axes[node] = axes
            return self._as_size(node, axes, editor)
        if self._trust.follows_from_verified(node):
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
            return node.target is not operator.getitem and bool(getattr(answer_for(node.args[1]), "is_positive", False))
        is_test = calls(node, operator.is_, operator.is_not, isinstance)
        return is_test or all(_is_plain(answer_for(each)) for each in node.all_input_nodes)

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
        self._trust.verify(node)
        return MISSING

    def _read(self, node: Any, answer: Abstract, editor: Editor) -> _Axes | None:
        """If the node reads sizes of a tensor or picks from a shape: what can stand for each, after any guard."""
        source = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        if node.target is operator.getitem and source in self._axes and type(node.args[1]) in (int, slice):
            if (index := self.facts.constant(node.args[1])) is MISSING:
                return None
            picked: Any = self._axes[source][index]
            return picked if type(index) is slice else (picked,)
        row = row_of(node)
        if source is None or row.reads is not Metadata.SIZE or type(tensor := answer_for(source)) is not TensorValue:
            return None
        if type(answer) is Shape:
            shape, read = list(answer), _axes_used(node, range(len(answer)))
        else:
            axis = 0 if node.target is len else [*node.args[1:], *node.kwargs.values(), None][0]
            if type(axis) is not int or not self._trust.is_unchanged(source) or not is_size(answer):
                return None
            shape, read = list(tensor.shape), {axis % tensor.rank}
            shape[axis] = answer
        axes = self._guarded_axes(source, shape, read, node, editor)
        return axes if axes is None or type(answer) is Shape else (axes[min(read)],)

    def _guarded_axes(
        self, tensor: fx.Node, shape: list[Size], read: set[int], before: fx.Node, editor: Editor
    ) -> _Axes | None:
        spelling, facts = self._spelling, self.facts
        if self._confirm(tensor, editor):
            return tuple(spelling.find(size, editor) if at in read else None for at, size in enumerate(shape))
        if (axes := facts.get("guarded axes", facts.number(tensor), facts.forms, editor.graph)) is not MISSING:
            return axes
        if not any(spelling.can_build(shape[axis], editor) for axis in read):
            return None
        axes = tuple(spelling.build(size, before, editor) for size in shape)
        self._guard_shape(tensor, axes, before, editor)
        return axes

    def _confirm(self, node: fx.Node, editor: Editor) -> bool:
        """Whether the node is verified, if need be by guards that can join the last one and so cost no node."""
        trust, guard = self._trust, self.facts.get("last guard", self.facts.forms, editor.graph)
        if trust.is_in_doubt or trust.is_verified(node):
            return not trust.is_in_doubt
        found = trust.sources_of(node, None if guard is MISSING else guard)
        if found is None or len(found[0]) > _MOST_SOURCES:
            return False
        sources = {
            each: tuple(self._spelling.find(size, editor) for size in answer_for(each).shape) for each in found[0]
        }
        sizes = [size for axes in sources.values() for size in axes]
        if not all(type(size) is int or (isinstance(size, fx.Node) and size < guard) for size in sizes):
            return False
        for source, axes in sources.items():
            guard = self._guard_shape(source, axes, guard.next, editor)
        for each in found[1]:
            trust.verify(each)
        return True

    def _guard_shape(self, tensor: fx.Node, axes: _Axes, before: fx.Node, editor: Editor) -> fx.Node:
        what = f"the tensor `{tensor.name}`{_at(tensor) or _at(before)}"
        guard = editor.call_before(before, checks.guard_shape, tensor, axes, what)
        self._note_guarded(tensor, axes)
        self.facts.learn_aspect(tensor, "rank", len(axes))
        self.facts.put(guard, "last guard", self.facts.forms, editor.graph)
        return guard

    def _note_guarded(self, tensor: fx.Node, axes: _Axes) -> None:
        self.facts.put(axes, "guarded axes", self.facts.number(tensor), self.facts.forms, tensor.graph)
        if None not in axes:
            self._trust.verify(tensor)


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
