"""What is known at one point of a graph: which nodes are equal, which are constant, and how tests have come out.

Equal nodes are found by value numbering. A node's *number* is the first node that surely has its value, which may lie
in a graph further out. Facts are stated of numbers, so in

    if x.shape[0] > 8:
        if x.size(0) > 4: ...

the inner test is decided, although its nodes are the arm's own.

A tensor's sizes, and the truth of a list, can change. Nothing here follows aliases. A write to anything starts a new
*epoch* instead, and what may have changed is known only for the epoch in which it was seen.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import Argument

from astfx.analysis.abstract import NOT_NONE, PLAIN, Basis, InferredType
from astfx.analysis.effects import Effects
from astfx.analysis.effects.rules import STORES
from astfx.analysis.operators import Metadata, row_of, row_of_method
from astfx.analysis.sizes import is_size
from astfx.analysis.values.types import Types, type_of_layer
from astfx.ir.nodes import PURE_FORMS, calls
from astfx.ir.tree import MISSING
from astfx.passes.simplification import placement
from astfx.passes.simplification.linear import Linear, Range
from astfx.value import Value

LITERALS = frozenset([type(None), bool, int, float, str, torch.dtype, torch.device])
"""The types of the constants that take a node's place among the arguments of its users."""
IMMUTABLE = PLAIN - {slice} | {type(None), torch.layout}
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_MOST_TERMS = 8  # a longer sum counts as one unknown, which keeps the pass linear
_SIZE = row_of_method("size")


def constant_of(argument: Any, of_node: Callable[[fx.Node], Value]) -> Value:
    """The argument as an immutable value, or MISSING. `of_node` answers for the nodes in it."""
    if isinstance(argument, fx.Node):
        return of_node(argument)
    if type(argument) not in (tuple, slice):
        return argument if type(argument) in LITERALS or type(argument) in (torch.Size, range) else MISSING
    items = []
    for part in argument if type(argument) is tuple else (argument.start, argument.stop, argument.step):
        if (item := constant_of(part, of_node)) is MISSING:
            return MISSING
        items.append(item)
    return tuple(items) if type(argument) is tuple else slice(*items)


def _reads_placement(node: fx.Node) -> bool:
    return node.target is getattr and node.args[1:] in (("dtype",), ("device",)) and type(node.args[0]) is fx.Node


class _Test(NamedTuple):
    """The test is true when the truth of `key` is `sense`. With `at_least_zero`, the key says that of a `Linear`."""

    key: Hashable
    sense: bool = True
    at_least_zero: bool = False


class _TypesOnPath(Types):
    """The types that operators give, and before those the ones that guards and constants have shown."""

    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self._facts = facts

    def of(self, argument: Argument) -> InferredType:
        shown = self._facts.get("type", self._facts.number(argument)) if type(argument) is fx.Node else MISSING
        return super().of(argument) if shown is MISSING else InferredType(shown)


class Facts:
    def __init__(self, effects: Effects) -> None:
        self.effects = effects
        self.types = _TypesOnPath(self)
        self._numbers: dict[fx.Node, fx.Node] = {}
        self._sums: dict[fx.Node, Linear] = {}
        self._origins: dict[Hashable, Hashable] = {}  # of a read, and of a tensor's aspect in an epoch
        self._sizes: set[fx.Node] = set()
        self._tests: dict[fx.Node, tuple[_Test, int | None]] = {}  # with the epoch, if the result can be written to
        self._known: dict[Hashable, Any] = {}  # all that holds only on the current path
        self._undo: list[tuple[Hashable, Any]] = []
        self._clock = itertools.count(1)
        self.contents = 0
        """The epoch of all data and containers."""
        self.forms = 0
        """The epoch of tensors' sizes, dtypes and devices, which few writes change."""

    # Paths and epochs

    @contextlib.contextmanager
    def in_region(self) -> Iterator[None]:
        """What is learnt inside is forgotten afterwards. Writes are not."""
        mark = len(self._undo)
        yield
        while len(self._undo) > mark:
            key, before = self._undo.pop()
            self._known[key] = before

    def get(self, *key: Hashable) -> Value:
        return self._known.get(key, MISSING)

    def put(self, value: Value, *key: Hashable) -> None:
        self._undo.append((key, self.get(*key)))
        self._known[key] = value

    def note_effect(self, node: fx.Node) -> None:
        effect = self.effects.of(node)
        if effect.writes or effect.own_state or effect.unknown or effect.ambient:
            self.contents = next(self._clock)
        if effect.unknown or (effect.writes and not self._only_writes_data(node)):
            self.forms = self.contents

    def join_epochs(self, start: tuple[int, int], ends: list[tuple[int, int]]) -> None:
        """Go on after arms that began with these `contents` and `forms`, and ended with those."""
        self.contents, self.forms = (
            first if all(last == first for last in lasts) else next(self._clock) for first, *lasts in zip(start, *ends)
        )

    def _only_writes_data(self, node: fx.Node) -> bool:
        """`add_` and `append` do. `unsqueeze_`, `out=`, `x.data = y` and the writes of other libraries may do more."""
        row = row_of(node)
        if row.changes_shape or "out" in node.kwargs or calls(node, *STORES) or node.target == "__setattr__":
            return False
        if (layer := self.effects.called_module(node)) is not None:
            return type_of_layer(layer) is Tensor
        return node.op == "call_method" or calls(node, operator.setitem, *PURE_FORMS)

    # Types and constants

    def type_of(self, argument: Argument) -> type | None:
        """The value's exact type. What is used as a tensor counts as one, so that `x.size(0)` is an int."""
        found = self.types.of(argument).type
        return None if found is NOT_NONE else found

    def is_proven(self, argument: Argument, kind: type) -> bool:
        found = self.types.of(argument)
        return found.type is kind and found.basis == Basis.PROVEN

    def constant(self, argument: Argument) -> Value:
        """The immutable value that the argument has here, or MISSING."""
        return constant_of(argument, self._constant_node)

    def _constant_node(self, node: fx.Node) -> Value:
        return self._known.get(("value", self._numbers.get(node, node)), MISSING)

    def learn_constant(self, node: fx.Node, value: Value) -> None:
        self.put(value, "value", self.number(node))
        self.put(type(value), "type", self.number(node))

    def aspect(self, tensor: Argument, name: str) -> Value:
        """What a guard or a check has shown of a value, such as its "rank", or MISSING."""
        return self.get(name, self.number(tensor), self.epoch_of(tensor)) if isinstance(tensor, fx.Node) else MISSING

    def learn_aspect(self, node: fx.Node, name: str, value: Value) -> None:
        self.put(value, name, self.number(node), self.epoch_of(node))

    def epoch_of(self, argument: Argument) -> int | None:
        """For how long the value's sizes, dtype or length stay as they are; None for good."""
        if self.type_of(argument) in IMMUTABLE:
            return None
        return self.forms if self.is_proven(argument, Tensor) else self.contents

    # Equal nodes

    def number(self, node: fx.Node) -> fx.Node:
        return self._numbers.get(node, node)

    def offer(self, node: fx.Node) -> None:
        """Later nodes of its graph that have the same value may be replaced by this one."""
        if self.equal_node(node) is MISSING:
            self.put(node, "node", self.number(node), node.graph)

    def equal_node(self, node: fx.Node) -> Value:
        """An earlier node of the same graph that has the same value, or MISSING."""
        return self.get("node", self.number(node), node.graph)

    def same(self, node: fx.Node, other: Argument) -> None:
        """The node stands for another value, as the placeholder of a region does."""
        if isinstance(other, fx.Node):
            self._numbers[node] = self.number(other)
            self.types[node] = self.types.of(other)
            if other in self._tests:
                self._tests[node] = self._tests[other]
        elif (value := self.constant(other)) is not MISSING:
            self.learn_constant(node, value)

    def add(self, node: fx.Node) -> bool:
        """Give the node its type and number. Returns whether this path has computed the same before."""
        self._infer_type(node)
        self._note_origins(node)
        key = self._sum(node) or self._expression(node)
        if key is None:
            return False
        if isinstance(key, Linear) and key == Linear.of(atom := next(iter(key.terms), (node,))[0]):
            first = atom
        elif (first := self.get("first", key)) is MISSING:
            self.put(first := node, "first", key)
        is_plain = self.type_of(node) in IMMUTABLE or node.target is torch.finfo or node.op == "get_attr"
        if is_plain:
            self._numbers[node] = self.number(first)
            if isinstance(key, Linear):
                self._sums[self.number(first)] = key
            elif row_of(node).reads is Metadata.SIZE or (node.target is operator.getitem and is_size(node)):
                self._sizes.add(node)
        if row_of(node) is _SIZE and self.type_of(node) is torch.Size and isinstance(node.args[0], fx.Node):
            self.put((self.number(node.args[0]), self.epoch_of(node.args[0])), "shape of", self.number(node))
        if (test := self._as_test(node, key)) is not None:
            self._tests[node] = test, None if is_plain else self.contents
        return first is not node

    def _infer_type(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            # A tensor may be set to None between calls. `training` stays a bool.
            if isinstance(self.effects.attribute(node), Tensor):
                self.types[node] = InferredType(Tensor, Basis.PRESUMED)
            elif str(node.target).rpartition(".")[2] == "training" and type(self.effects.attribute(node)) is bool:
                self.types[node] = InferredType(bool)
        elif (layer := self.effects.called_module(node)) is not None:
            self.types[node] = InferredType(type_of_layer(layer))
        else:
            self.types.infer(node)

    def _expression(self, node: fx.Node) -> Hashable | None:
        """A key that only nodes with the same result have, or None for a node that is no bookkeeping."""
        row, inputs = row_of(node), node.all_input_nodes
        if node.op == "get_attr":
            return node.target, node.graph, self.contents
        if node.op not in ("call_function", "call_method") or self.effects.of(node):
            return None
        if row.reads is not None and node.args:
            is_steady = all(self.type_of(each) in IMMUTABLE for each in inputs if each is not node.args[0])
            epoch = self.epoch_of(node.args[0]) if is_steady else self.contents
        elif calls(node, operator.is_, operator.is_not):
            epoch = None
        elif row.reads_setting or calls(node, isinstance, hasattr, bool, operator.not_, *COMPARISONS):
            is_steady = not row.reads_setting and all(self.type_of(each) in IMMUTABLE for each in inputs)
            epoch = None if is_steady else self.contents
        elif row.is_foldable or row.is_droppable or node.target is range:
            if not all(self.type_of(each) in IMMUTABLE for each in inputs):
                return None
            epoch = None
        else:
            return None
        if (tensor_and_axis := self.axis_read_by(node)) is not None:
            return "size", *tensor_and_axis
        if _reads_placement(node):
            return row.name, self.origin(node.args[0], row.name)
        operands = node.args[:1] if row.reads is not None and node.target is getattr else node.args
        target = row.name if row.reads is not None else node.target
        return target, self._key(operands), self._key(node.kwargs), epoch

    def origin(self, source: Any, aspect: str) -> Hashable:
        """A key that only tensors with the same "dtype" or "device" have. It is the dtype itself if that is known."""
        if self.type_of(source) is not Tensor and (dtype := self.constant(source)) is not MISSING:
            # `to(torch.device("cuda"))` gives a tensor on "cuda:0".
            return dtype if type(dtype) is torch.dtype else object()
        source = self.number(source)
        if self.type_of(source) in (torch.dtype, torch.device):
            return self._origins.get(source) or object()
        return self._origins.get((source, aspect, epoch := self.epoch_of(source))) or (source, epoch)

    def _note_origins(self, node: fx.Node) -> None:
        if _reads_placement(node) and self.type_of(node.args[0]) is Tensor:
            self._origins[node] = self.origin(node.args[0], row_of(node).name)
        elif self.is_proven(node, Tensor) or (node.op == "call_method" and self.type_of(node) is Tensor):
            for aspect in ("dtype", "device"):
                origins = {self.origin(each, aspect) for each in placement.sources_of(node, aspect, self.type_of)}
                if len(origins) == 1:
                    self._origins[node, aspect, self.epoch_of(node)] = origins.pop()

    def axis_read_by(self, node: fx.Node) -> tuple[tuple[fx.Node, int | None], int] | None:
        """For `x.size(1)` and `x.shape[1]` alike: the tensor in its epoch, and the axis, from the front if possible."""
        if len(node.args) != 2 or type(axis := node.args[1]) is not int or not isinstance(node.args[0], fx.Node):
            return None
        if node.op == "call_method" and row_of(node) is _SIZE:
            tensor = self.number(node.args[0]), self.epoch_of(node.args[0])
        elif node.target is not operator.getitem or (tensor := self.shape_of(node.args[0])) is MISSING:
            return None
        rank = self.get("rank", *tensor)
        return tensor, axis + rank if rank is not MISSING and -rank <= axis < 0 else axis

    def shape_of(self, shape: Argument) -> Value:
        """The number and the epoch of the tensor whose whole shape this is, or MISSING."""
        return self.get("shape of", self.number(shape)) if isinstance(shape, fx.Node) else MISSING

    def _key(self, argument: Any) -> Hashable:
        """1, 1.0 and True are equal in Python, and so are 0.0 and -0.0, but their keys are not."""
        if isinstance(argument, fx.Node):
            return self.number(argument)
        if isinstance(argument, (tuple, list)):
            return type(argument), *map(self._key, argument)
        if isinstance(argument, dict):
            return dict, *((self._key(name), self._key(item)) for name, item in argument.items())
        if isinstance(argument, slice):
            return slice, self._key((argument.start, argument.stop, argument.step))
        return repr(argument) if type(argument) in LITERALS else id(argument)

    # Integers

    def linear(self, argument: Argument) -> Linear | None:
        """None unless the value is an int. A bool will not do, since `True + 0` is 1."""
        if type(value := self.constant(argument)) is int:
            return Linear.of(value)
        if not isinstance(argument, fx.Node) or self.type_of(argument) is not int:
            return None
        return self._sums.get(self.number(argument)) or Linear.of(self.number(argument))

    def _sum(self, node: fx.Node) -> Linear | None:
        if self.type_of(node) is not int or node.op != "call_function" or node.kwargs:
            return None
        found = None
        match node.target, [*map(self.linear, node.args)]:
            case operator.add, [Linear() as left, Linear() as right]:
                found = left.plus(right)
            case operator.sub, [Linear() as left, Linear() as right]:
                found = left.minus(right)
            case operator.neg, [Linear() as only]:
                found = only.times(-1)
            case operator.mul, [Linear() as left, Linear() as right] if not (left.terms and right.terms):
                found = left.times(right.offset) if left.terms else right.times(left.offset)
            case operator.floordiv | operator.mod, [Linear() as left, Linear() as right] if not right.terms:
                if parts := left.divided(right.offset):
                    found = parts[0] if node.target is operator.floordiv else Linear.of(parts[1])
            case _, [Linear() as only] if calls(node, int, operator.index, operator.pos):
                found = only
        return found if found is not None and len(found.terms) <= _MOST_TERMS else None

    def range_of(self, value: Linear) -> Range:
        total = Range(0, 0)
        for node, factor in value.terms:
            own = self._range_of_terms(Linear.of(node)).within(Range(0) if node in self._sizes else Range())
            total = total.plus(own.times(factor))
        return total.within(self._range_of_terms(value)).plus(Range(value.offset, value.offset))

    def _range_of_terms(self, value: Linear) -> Range:
        low, negated = self.get("least", value.terms), self.get("least", value.times(-1).terms)
        return Range(-math.inf if low is MISSING else low, math.inf if negated is MISSING else -negated)

    def _learn_at_least_zero(self, value: Linear) -> None:
        self.put(max(-value.offset, self._range_of_terms(value).low), "least", value.terms)

    # Tests

    def _as_test(self, node: fx.Node, key: Hashable) -> _Test | None:
        if calls(node, bool, operator.not_) and len(node.args) == 1:
            inner = self._test(node.args[0])
            return inner._replace(sense=inner.sense == (node.target is bool))
        if calls(node, operator.is_, operator.is_not):
            return _Test(("is", self._key(node.args)), node.target is operator.is_)
        if not calls(node, *COMPARISONS):
            return None
        left, right = map(self.linear, node.args)
        if left is None or right is None:
            is_plain = all(self.type_of(each) in IMMUTABLE for each in node.args)
            if is_plain and calls(node, operator.eq, operator.ne):
                return _Test(("eq", self._key(node.args)), node.target is operator.eq)
            return _Test(key)
        if calls(node, operator.eq, operator.ne):
            return _Test(left.minus(right), node.target is operator.eq)
        difference = left.minus(right) if calls(node, operator.ge, operator.lt) else right.minus(left)
        return _Test(difference, calls(node, operator.ge, operator.le), at_least_zero=True)

    def _test(self, argument: Argument) -> _Test:
        """A plain `Linear` as the key says that it is zero."""
        if (value := self.linear(argument)) is not None:
            return _Test(value, False)
        if isinstance(argument, fx.Node):
            test, epoch = self._tests.get(argument, (None, None))
            if test is not None and epoch in (None, self.contents):
                return test
        return _Test(("true", self._key(argument), None if self.type_of(argument) in IMMUTABLE else self.contents))

    def truth(self, argument: Argument) -> bool | None:
        """How a test of the value comes out here, or None if that is not known."""
        if (value := self.constant(argument)) is not MISSING:
            return bool(value)
        key, sense, at_least_zero = self._test(argument)
        if isinstance(key, Linear):
            low, high = self.range_of(key)
            if at_least_zero:
                return sense if low >= 0 else not sense if high < 0 else None
            if low == high == 0 or low > 0 or high < 0:
                return sense == (low == 0)
        holds = self.get("holds", key)
        return None if holds is MISSING else holds == sense

    def learn_truth(self, argument: Argument, outcome: bool) -> None:
        key, sense, at_least_zero = self._test(argument)
        holds = outcome == sense
        if not isinstance(key, Linear):
            self.put(holds, "holds", key)
        elif at_least_zero:
            self._learn_at_least_zero(key if holds else Linear.of(-1).minus(key))
        else:
            for side in (key, key.times(-1)):
                self.put(holds, "holds", side)
                if holds or self.range_of(side).low == 0:
                    self._learn_at_least_zero(side if holds else side.plus(Linear.of(-1)))
        if isinstance(argument, fx.Node) and self.type_of(argument) is bool:
            self.learn_constant(argument, outcome)
