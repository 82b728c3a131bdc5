"""Adds nodes to the block under construction, and keeps what is known on the path that leads there."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.fx.node import Target

from astfx import structures
from astfx.analysis.operators import row_of
from astfx.analysis.shapes import numbers, values
from astfx.analysis.shapes.calls import Calls
from astfx.analysis.shapes.facts import Facts, negated
from astfx.analysis.shapes.model_state import ModelState
from astfx.analysis.shapes.sizes import Size, Symbols, Test, is_long, is_size, is_symbolic_test, tidy
from astfx.analysis.shapes.state import Mode, State, unknown_test
from astfx.analysis.shapes.values import NEVER, UNKNOWN, Abstract, Held, OneOf, Shape, TensorValue
from astfx.ir import checks, ops
from astfx.lowering.normalizing.blocks import Atom, Block, Program
from astfx.lowering.normalizing.results import Options
from astfx.lowering.normalizing.specializing import node_effects, trials
from astfx.lowering.normalizing.specializing.plan import Plan
from astfx.lowering.normalizing.specializing.values import (
    UNREAD,
    Array,
    Cell,
    Choice,
    Contents,
    Pieces,
    Poison,
    Raises,
    Range,
    Rows,
    Sizes,
    TooLong,
    Undecided,
)
from astfx.lowering.refusing import Refusal
from astfx.torch_private import symbolic
from astfx.value import Value

_SPELLINGS: dict[type, Any] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.mul,
    symbolic.FloorDiv: operator.floordiv,
    symbolic.Mod: operator.mod,
    symbolic.PythonMod: operator.mod,
    symbolic.Min: torch.sym_min,
    symbolic.Max: torch.sym_max,
}
_MOST_VALUES = 16
_SPARE_STEPS = 20_000
_LONGEST_TEST = 150
"""A test with more terms gets a symbol of its own, since each `and` or `or` of such tests may double their length."""
_STANDS_FOR: dict[type, type] = {Sizes: torch.Size, Range: range, Pieces: tuple}


@dataclass
class Path:
    """What holds at one point of the new graph. An arm works on a copy."""

    facts: Facts
    heap: dict[Cell, Contents | Poison] = field(default_factory=dict)
    known: dict[fx.Node, Value] = field(default_factory=dict)
    """What nodes are known to be here: a tested bool's value, or the view that a tensor was reshaped to in place."""
    sources: dict[sympy.Expr, tuple[fx.Node, int | None, sympy.Expr]] = field(default_factory=dict)
    """Where to get a size: a tensor and its axis, or an int, and what that has, such as `2 * n + 1` for `n`."""
    numbers: dict[Size, fx.Node] = field(default_factory=dict)
    """A node for each size that has been read or computed, so that equal sizes are one node."""
    truths: dict[fx.Node, tuple[int, Atom]] = field(default_factory=dict)
    """The truth of each tensor that has been tested, and how many writes there had been by then."""
    assigned: frozenset[Cell] = frozenset()
    """The attributes of the model that surely no longer have the value that they had before the call."""
    modes: tuple[Mode, ...] = ()

    def copy(self) -> Path:
        tables: dict[str, Any] = {
            name: dict(getattr(self, name)) for name in ("heap", "known", "sources", "numbers", "truths")
        }
        return dataclasses.replace(self, **tables)


class Builder:
    """Through `apply` and `enter`, a rule makes a call or runs a graph as the model would."""

    def __init__(self, plan: Plan, options: Options, apply: Callable[..., Value], enter: Callable[..., Value]) -> None:
        self.plan, self.carries_may_grow, self.max_rounds = plan, options.carries_may_grow, options.max_rounds
        self.apply, self.enter = functools.partial(apply, self), functools.partial(enter, self)
        self.is_for_inference, self.knows_grad_mode = options.is_for_inference, True
        self.entered: list[fx.Node | None] = []
        """The calls of untraced functions that are being specialized."""
        self.assigned_names: dict[int, set[str]] = {}
        """The attributes that any path has assigned so far, by the id of their owner."""
        self.program, self.symbols = Program(), Symbols()
        self.block, self.path = self.program.root, Path(Facts(self.symbols))
        self.origin: fx.Node | None = None
        """The node of the traced graph that is being specialized."""
        self.block_start = 0
        """The serial from which on nodes belong to the innermost region."""
        self.steps_left = _SPARE_STEPS
        """Each node of the traced graph adds some, and each new node and each merged value takes one."""
        self.write_count = 0
        self.written: set[fx.Node] = set()
        """The tensors whose memory some node so far writes to, on any path."""
        self.ceilings: dict[sympy.Symbol, tuple[Size, ...]] = {}
        """For a size that no expression gives, sizes of which the greatest is at least as great."""
        self.choosers: dict[sympy.Symbol, Test] = {}
        """For a size that a branch gives, the test that chooses between its two `ceilings`."""
        self.first_reads: set[Cell] = set()
        """The model's attributes and containers whose value from before the call is read."""
        self.selections = 0
        """How often one of Python's containers has been indexed with an unknown int."""
        self.splits: dict[frozenset[Test], int] = {}
        """For a test and its opposite, how many operations in a row have had to move into its arms."""
        self.cells: dict[Hashable, Cell] = {}
        """The model's containers by their id, and its attributes by their owner's id and their name."""
        self.inspected: set[int] = set()
        """The ids of the objects whose whole `__dict__` has been read."""
        self.selected: dict[fx.Node, tuple[Atom, Atom, Atom]] = {}
        """For a number that is one of two, the test and the two."""
        self.errors: dict[fx.Node, type[BaseException]] = {}
        """What each check stands for."""
        self.array_tensors: list[tuple[Value, fx.Node]] = []
        """The tensors that share the memory of a NumPy array in the model, and are copies here."""
        self.array_bases: list[tuple[Value, Value]] = []
        """Likewise, the views of arrays."""
        self.owners: dict[int, tuple[Value, str]] = {}
        """The model's objects by their id, each with what the model calls it."""
        self.constants: dict[fx.Node, Value] = {}
        """The values that `folding` has computed."""
        self._calls = Calls(self.symbols, ModelState(), lambda *_: None)
        self._holders: dict[int, fx.Node] = {}
        self._cell_serials = itertools.count()

    @contextlib.contextmanager
    def inside(self, block: Block, path: Path, is_region: bool = True) -> Iterator[None]:
        """Add to another block. What is learnt meanwhile goes into `path`."""
        outer = self.block, self.path, self.block_start, self.origin
        self.block, self.path = block, path
        self.block_start = len(self.program.info) if is_region else self.block_start
        try:
            yield
        finally:
            self.block, self.path, self.block_start, self.origin = outer

    def spend(self, steps: int = 1) -> None:
        """Paths that are kept apart can multiply with each branch, and this ends that."""
        self.steps_left -= steps
        if self.steps_left < 0:
            raise TooLong

    # Nodes

    def emit(self, target: Target, /, *args: Value, **kwargs: Value) -> fx.Node:
        """Add the call of a function, or of the method with this name. The arguments are nodes and literals."""
        self.spend()
        op = "call_method" if isinstance(target, str) else "call_function"
        node = self.program.node(op, target, args, kwargs, self.origin)
        if self.entered and self.entered[0] is not None and "nn_module_stack" in self.entered[0].meta:
            node.meta["nn_module_stack"] = self.entered[0].meta["nn_module_stack"]
        state = State(self.path.facts, modes=self.path.modes)
        given = self._abstract_argument(args), self._abstract_argument(kwargs)
        found = values.unwrapped(state.resolved(self._calls.result(node, *given, state)))
        self.path.facts = state.facts
        if found is UNKNOWN and UNKNOWN not in values.walk(given) and (target is ops.call_module or row_of(node).meta):
            found = trials.result_at_plain_sizes(self._calls, node, given, state)
        self.describe(node, UNKNOWN if found is NEVER or type(found) is OneOf else found)
        node_effects.note(self.program, node)
        info = self.program.info[node]
        used = (self.program.info[each].is_static for each in node.all_input_nodes)
        info.is_static = all(used) and not any(mode[0] in ("autocast", "device") for mode in self.path.modes)
        self.note_writes(node)
        self.block.statements.append(node)
        return node

    def note_writes(self, node: fx.Node) -> None:
        self.write_count += bool(self.program.info[node].writes)
        self.written.update(self.program.written_by(node))

    def compute(self, target: Target, /, *args: Value, **kwargs: Value) -> Atom:
        """Like `emit`, but a number that is the same on every call comes as a literal."""
        return self.shared(self.emit(target, *args, **kwargs))

    def shared(self, node: fx.Node) -> Atom:
        """The first node on this path that is known to have the same number, or a literal."""
        found = self.resolved(node)
        if type(found) is not fx.Node or not is_size(size := self.abstract(found)):
            return found
        return self.path.numbers.setdefault(self.path.facts.simplified(size), found)

    def variable(self, abstract: Abstract) -> fx.Node:
        return self.program.variable(abstract, self.origin)

    def describe(self, node: fx.Node, abstract: Abstract) -> None:
        """Note the node's abstract value, and that the sizes in it can be had from this node."""
        if is_symbolic_test(abstract) and is_long(abstract, _LONGEST_TEST):
            abstract = sympy.Eq(self.symbols.defined(abstract, (0, 1), 1), 1, evaluate=False)
        self.program.info[node].abstract = abstract
        sizes = enumerate(abstract.shape) if type(abstract) is TensorValue else [(None, abstract)]
        for axis, size in sizes:
            if isinstance(size, sympy.Expr) and size not in self.path.sources:
                self.path.sources[size] = node, axis, size
                scale, rest = size.as_coeff_Add()[1].as_coeff_Mul()
                if rest.is_Symbol and scale > 0:
                    self.path.sources.setdefault(rest, (node, axis, size))

    def held(self, value: Value) -> fx.Node:
        """The `get_attr` node for an object that exists before the call."""
        if id(value) not in self._holders:
            is_tensor = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
            self._holders[id(value)] = self.program.hold(value, values.of_tensor(value) if is_tensor else Held(value))
        return self._holders[id(value)]

    def _abstract_argument(self, argument: Value) -> Abstract:
        return structures.map_leaves(
            argument, lambda leaf: Shape(leaf) if type(leaf) is torch.Size else self.abstract(leaf)
        )

    # What is known of values

    def abstract(self, value: Value) -> Abstract:
        return self.program.info[value].abstract if type(value) is fx.Node else value

    def tensor(self, value: Value) -> TensorValue | None:
        """The dtype, device and sizes of a tensor, or None for any other value."""
        found = self.abstract(value)
        return found.sized(map(self.path.facts.simplified, found.shape)) if type(found) is TensorValue else None

    def kind(self, value: Value) -> type | None:
        """The class of the model's value, or None for a node of which nothing is known."""
        if type(value) is not fx.Node:
            return value.cls if type(value) in (Cell, Rows, Array) else _STANDS_FOR.get(type(value), type(value))
        found = self.abstract(value)
        if type(found) is TensorValue:
            return Tensor
        return (
            int if is_size(found) else bool if numbers.is_test(found) else float if numbers.is_number(found) else None
        )

    def is_number(self, value: Value) -> bool:
        return self.kind(value) in (bool, int, float)

    def resolved(self, value: Value) -> Value:
        """The value as far as this path decides it."""
        while type(value) is fx.Node and value in self.path.known:
            value = self.path.known[value]
        if type(value) is Choice:
            return self._narrowed(value)
        if type(value) is not fx.Node:
            return value
        if value in self.selected and type(holds := self.resolved(self.selected[value][0])) is bool:
            return self.resolved(self.selected[value][1 if holds else 2])
        found = self.abstract(value)
        if is_symbolic_test(found):
            found = self.path.facts.decide(found)
        elif is_size(found):
            found = self.path.facts.simplified(found)
        return found if type(found) in (bool, int, float) else value

    def _narrowed(self, choice: Choice) -> Value:
        kept = []
        for test, option in zip((*choice.tests, True), choice.options):
            if (test := self.resolved(test)) is not False:
                kept.append((test, option))
            if test is True:
                break
        if len(kept) == len(choice.options):
            return choice
        tests, options = zip(*kept)
        return self.resolved(options[0]) if len(kept) == 1 else Choice(tests[:-1], options, choice.regions)

    def settled(self, value: Value) -> Value:
        """The value for an operation that looks at it. Raises Undecided if it is one of several."""
        value = self.resolved(value)
        if type(value) is Choice:
            raise Undecided(self.resolved(value.tests[0]), value.regions)
        if type(value) is Poison:
            raise value.refusal
        return None if value is UNREAD else value

    def decided(self, test: Atom) -> bool:
        """Raises Undecided if the path does not decide the test, which must not depend on how often it is computed."""
        if type(test := self.resolved(test)) is fx.Node:
            raise Undecided(test)
        return bool(test)

    def literal(self, value: Value) -> Value:
        """A literal for a number that has only a few values. Raises Undecided until the path says which it has."""
        if type(value := self.settled(value)) is not fx.Node:
            return value
        if self.kind(value) is bool:
            return self.decided(value)
        if value in self.selected and self.is_one_of_literals(value):
            raise Undecided(self.resolved(self.selected[value][0]))
        low, high = self.path.facts.range(self.abstract(value)) if self.kind(value) is int else (0, math.inf)
        if (
            high - low < _MOST_VALUES
            and type(test := self.compute(operator.le, value, int(low + high) // 2)) is fx.Node
        ):
            raise Undecided(test)
        return value

    def is_one_of_literals(self, value: Atom) -> bool:
        options = self.selected.get(value, ())[1:]
        return type(value) is not fx.Node or (bool(options) and all(map(self.is_one_of_literals, options)))

    # Tests

    def assume(self, test: fx.Node, holds: bool) -> None:
        found = self.abstract(test)
        self.path.known[test] = holds
        if is_symbolic_test(found):
            self.path.facts = self.path.facts.assume(found if holds else negated(found)) or self.path.facts

    def check(self, test: Atom, error: type[BaseException], message: str) -> None:
        """Fail at run time unless the bool is true."""
        if (test := self.resolved(test)) is False:
            raise Raises(error, message)
        if test is not True:
            self.errors[self.emit(checks.check, test, *spelled_error(error, message))] = error
            self.assume(test, True)

    def unknown_test(self) -> Abstract:
        return unknown_test(self.symbols)

    def negation(self, test: Atom) -> Atom:
        test = self.resolved(test)
        if type(test) is not fx.Node:
            return not test
        return test.args[0] if test.target is torch.sym_not else self.compute(torch.sym_not, test)

    def both(self, a: Atom, b: Atom) -> Atom:
        a, b = self.resolved(a), self.resolved(b)
        if type(a) is bool or type(b) is bool:
            return a and b if type(a) is bool else b and a
        return a if a is b else self.compute(operator.and_, a, b)

    def either(self, a: Atom, b: Atom) -> Atom:
        a, b = self.resolved(a), self.resolved(b)
        if type(a) is bool or type(b) is bool:
            return a or b if type(a) is bool else b or a
        return a if a is b else self.compute(operator.or_, a, b)

    def chosen(self, test: Atom, a: Atom, b: Atom, abstract: Abstract) -> Atom:
        """One of two numbers of one type."""
        if self.kind(a) is bool:
            if type(a) is bool:
                return self.either(test, b) if a else self.both(self.negation(test), b)
            if type(b) is bool:
                return self.either(self.negation(test), a) if b else self.both(test, a)
            return self.either(self.both(test, a), self.both(self.negation(test), b))
        dtype = number_dtype(self.kind(a))
        options = [self.emit(torch.scalar_tensor, each, dtype=dtype) for each in (a, b)]
        flag = self.emit(torch.scalar_tensor, test, dtype=torch.bool)
        node = self.emit("item", self.emit(torch.where, flag, *options))
        self.describe(node, abstract)
        self.selected[node] = test, a, b
        return node

    # Sizes

    def size(self, tensor: fx.Node, axis: int) -> Atom:
        size = self.path.facts.simplified(self.abstract(tensor).shape[axis])
        return size if type(size) is int else self.path.numbers.get(size) or self.compute("size", tensor, axis)

    def calculate(self, function: Any, *operands: Atom) -> Atom:
        """Arithmetic on numbers, which adds no node if all are literals."""
        operands = tuple(map(self.resolved, operands))
        if not any(type(each) is fx.Node for each in operands):
            return function(*operands)
        if function in (operator.add, operator.sub, operator.mul) and type(operands[1]) is int:
            if operands[1] == (function is operator.mul):
                return operands[0]
        return self.compute(function, *operands)

    def can_spell(self, size: Any) -> bool:
        """Whether `spelled` can compute this size here."""
        if type(size) is int or size.is_Integer or size in self.path.sources:
            return True
        if size.is_Pow and not (size.exp.is_Integer and size.exp > 0):
            return False
        return type(size) in _SPELLINGS and all(map(self.can_spell, size.args))

    def spelled(self, size: Any) -> Atom:
        """A node or a literal with the value of this size."""
        if type(size) is int or size.is_Integer:
            return int(size)
        if size in self.path.numbers:
            return self.path.numbers[size]
        if size in self.path.sources:
            node, axis, whole = self.path.sources[size]
            found = node if axis is None else self.size(node, axis)
            if whole == size:
                return found
            offset, scaled = whole.as_coeff_Add()
            found = self.calculate(operator.sub, found, int(offset))
            return found if scaled == size else self.calculate(operator.floordiv, found, int(tidy(scaled / size)))
        first, *others = map(self.spelled, [size.base] * int(size.exp) if size.is_Pow else size.args)
        for other in others:
            first = self.calculate(_SPELLINGS[type(size)], first, other)
        return first

    def fresh_size(self, low: float = 0, hint: int = 3) -> Size:
        return self.symbols.fresh((low, math.inf), hint)

    # The heap

    def listed(self, items: Value) -> Cell:
        """A new list, from `Rows` or from any iterable."""
        return self.make(list, dataclasses.replace(items, cls=list) if type(items) is Rows else tuple(items))

    def cell_serial(self) -> int:
        return next(self._cell_serials)

    def make(self, cls: type, items: Value, attributes: Value = None) -> Cell:
        """A new list, dict or object."""
        cell = Cell(cls, self.cell_serial())
        self.path.heap[cell] = Contents(items, attributes or {})
        return cell

    def stored(self, cell: Cell) -> Value:
        """The cell's contents, or a Poison, for a use that does not count as reading them."""
        return self.path.heap.get(cell, cell.initial)

    def contents(self, cell: Cell) -> Contents:
        if cell.initial is not None and cell not in self.path.assigned:
            self.first_reads.add(cell)
        return self.settled(self.stored(cell))

    def items(self, cell: Cell) -> Value:
        return self.settled(self.contents(cell).items)

    def attributes(self, cell: Cell) -> dict[str, Value]:
        return self.settled(self.contents(cell).attributes)

    def change(self, cell: Cell, **parts: Value) -> None:
        """Replace the cell's `items` or its `attributes`."""
        if cell.frozen_by is not None:
            raise cell.frozen_by
        self.path.heap[cell] = self.settled(self.stored(cell))._replace(**parts)
        for twin in cell.twins - {cell}:
            if twin in self.path.heap or twin.initial is not None:
                construct = f"a change of a {cell.cls.__name__} that may go by a second name, which is used afterwards"
                self.path.heap[twin] = Poison(Refusal(construct, "copy it where it gets the second name", self.origin))


def spelled_error(error: type[BaseException], message: str) -> tuple[str, str]:
    """The name of a built-in exception and a text, for `checks.check`. A class of the model's is named in the text."""
    builtin = next(base for base in error.__mro__ if base.__module__ == "builtins")
    return builtin.__name__, message if builtin is error else f"{error.__name__}: {message}"


def is_same(a: Value, b: Value) -> bool:
    """Whether two values are surely equal and of one type, as far as that shows without looking inside them."""
    return a is b or (constant_key(a) is not None and constant_key(a) == constant_key(b))


def constant_key(value: Value) -> tuple[Any, Any] | None:
    """Equal for equal literals, and None for any other value."""
    if type(value) is float:
        return float, value.hex()
    return (type(value), value) if type(value) in structures.LITERALS or type(value) is frozenset else None


def number_dtype(kind: type | None) -> torch.dtype:
    """The dtype that holds a Python number without loss."""
    return torch.bool if kind is bool else torch.int64 if kind is int else torch.float64
