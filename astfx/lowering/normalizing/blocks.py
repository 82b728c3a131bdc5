"""The form in which the passes hand a graph to each other: nested blocks of statements.

A statement is a node, a `Branch` or a `Loop`. A block may use any node of the blocks around it, so a pass never has to
thread operands through regions; `assembly` works them out at the end. All nodes belong to one scratch graph, whose
order and `users` mean nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from torch import fx
from torch.fx.node import Argument, Target

from astfx import structures
from astfx.analysis.shapes import numbers
from astfx.analysis.shapes.values import UNKNOWN, Abstract, Held
from astfx.ir.graph import Graph
from astfx.ir.nodes import nodes_in
from astfx.value import Value

Atom: TypeAlias = Any
"""What crosses a region's border: a node, or a literal bool, int or float."""

_KEPT_META = ("nn_module_stack", "stack_trace", "source_fn_stack")


@dataclass
class Info:
    """What is known of one node."""

    serial: int
    """Nodes are numbered as they are made. The model's own tensors and layers have -1."""
    origin: fx.Node | None
    """The node of the traced graph that it was made for."""
    abstract: Abstract = UNKNOWN
    writes: tuple[fx.Node, ...] = ()
    shares: tuple[fx.Node, ...] = ()
    """The nodes whose memory its result may share."""
    stands_for: tuple[fx.Node, ...] = ()
    """The nodes that it holds copies of, where the model holds those tensors themselves."""
    is_effect: bool = False
    """Whether it stays even if nothing uses its result."""
    draws: bool = False
    """Whether running it a second time may give another result."""
    is_static: bool = False
    """Whether it depends on no input, no region and no mode."""


@dataclass(eq=False)
class Block:
    statements: list[Statement] = field(default_factory=list)
    results: list[Atom] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    test: fx.Node
    blocks: tuple[Block, Block]
    results: list[fx.Node]
    origin: fx.Node | None


class Growth(NamedTuple):
    """One size that changes from iteration to iteration, and the axes of carried tensors that have it."""

    axes: tuple[tuple[fx.Node, int], ...]
    first: Atom
    step: Atom | None
    """What each iteration adds, if that is always the same."""
    capacity: Atom | None
    """The most that it can be, if that is known before the loop."""


@dataclass(eq=False)
class Loop:
    """The body's `results` are the next carried values, and `again` is its test."""

    test: Atom
    first: list[Atom]
    carried: list[fx.Node]
    body: Block
    again: Atom
    results: list[fx.Node]
    origin: fx.Node | None
    growth: list[Growth] = field(default_factory=list)
    """The sizes of carried tensors that change, if those have to be kept in buffers."""
    rounds: Atom | None = None
    """The number of iterations, if it is known before the loop."""

    @property
    def blocks(self) -> tuple[Block]:
        return (self.body,)


Statement: TypeAlias = fx.Node | Branch | Loop


class Kept(NamedTuple):
    """A tensor or a number that one call leaves for the next."""

    name: str
    variable: fx.Node
    """It has the value at the start of a call. That at the end is among the `results` of the root block."""
    first: Any
    """The tensor or the number before the first call."""


class Program:
    """A whole graph. `inputs` are its placeholders, and `held` has the object behind each `get_attr` node."""

    def __init__(self) -> None:
        self._graph = Graph()
        self.info: dict[fx.Node, Info] = {}
        self.inputs: list[fx.Node] = []
        self.held: dict[fx.Node, Value] = {}
        self.names: dict[fx.Node, str] = {}
        """What the model calls each of its tensors."""
        self.root = Block()
        self.output: Argument = None
        self.kept: list[Kept] = []
        self.reset: list[str] = []
        """The model's attributes and containers that start anew on each call, although the model changes them."""
        self.reset_tensors: set[fx.Node] = set()
        """The held tensors that those depend on, so that they have to start anew too."""
        self.folded: dict[fx.Node, fx.Node | None] = {}
        """The tensors whose values were read here, so that they must never change, and the node that asked."""
        self.notes: dict[str, None] = {}
        """What the user should be warned of."""

    def node(
        self, op: str, target: Target, args: Any = (), kwargs: Any = None, origin: fx.Node | None = None
    ) -> fx.Node:
        """A new node that is in no block yet."""
        node = self._graph.create_node(op, target, args, kwargs, f"n{len(self.info)}")
        self.info[node] = Info(-1 if op == "get_attr" else len(self.info), origin)
        node.meta = self.meta_of(origin)
        return node

    @staticmethod
    def meta_of(origin: fx.Node | None) -> dict[str, Any]:
        return {} if origin is None else {key: origin.meta[key] for key in _KEPT_META if key in origin.meta}

    def variable(self, abstract: Abstract, origin: fx.Node | None) -> fx.Node:
        """A result or a carried value of a region."""
        node = self.node("placeholder", "value", origin=origin)
        self.info[node].abstract = abstract
        return node

    def roots(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that own the memory which this one may share."""
        found = structures.walk(node, lambda each: self.info[each].shares)
        return [each for each in dict.fromkeys(found) if not self.info[each].shares]

    def written_by(self, node: fx.Node) -> list[fx.Node]:
        return [root for each in self.info[node].writes for root in self.roots(each)]

    def is_tensor(self, node: fx.Node) -> bool:
        """Whether it may be one, or hold one."""
        found = self.info[node].abstract
        return not numbers.is_number(found) and type(found) is not Held

    def nodes(self) -> list[fx.Node]:
        return [each for each in statements_in(self.root) if isinstance(each, fx.Node)]

    def loops(self) -> list[Loop]:
        return [each for each in statements_in(self.root) if isinstance(each, Loop)]

    def hold(self, value: Value, abstract: Abstract = UNKNOWN) -> fx.Node:
        """A new `get_attr` node."""
        node = self.node("get_attr", "held")
        self.held[node], self.info[node].abstract, self.info[node].is_static = value, abstract, True
        return node

    def adding_to(self, statements: list[Statement], origin: fx.Node | None) -> Callable[..., fx.Node]:
        """A function that appends the call of a function, or of the method with a name, and gives its node."""

        def add(target: Target, *args: Any, **kwargs: Any) -> fx.Node:
            op = "call_method" if isinstance(target, str) else "call_function"
            statements.append(node := self.node(op, target, args, kwargs, origin))
            return node

        return add

    def copy(self, statement: Any, copies: dict[fx.Node, Atom]) -> Any:
        """The statement with new nodes. `copies` has what stands for outer nodes, and gets the new ones."""

        def renewed(node: fx.Node) -> fx.Node:
            twin = copies[node] = self.node(node.op, node.target, node.args, node.kwargs, self.info[node].origin)
            self.info[twin] = dataclasses.replace(self.info[node], serial=self.info[twin].serial)
            twin.meta = dict(node.meta)
            return twin

        def structure(each: Statement) -> Statement:
            if isinstance(each, fx.Node):
                return renewed(each)
            results = list(map(renewed, each.results))
            blocks: Any = tuple(Block(list(map(structure, block.statements)), block.results) for block in each.blocks)
            if isinstance(each, Branch):
                return dataclasses.replace(each, blocks=blocks, results=results)
            return dataclasses.replace(each, carried=list(map(renewed, each.carried)), body=blocks[0], results=results)

        twin = structure(statement)
        self.substitute(Block([twin]), copies)
        return twin

    def substitute(self, block: Block, replacements: Mapping[fx.Node, Atom]) -> None:
        """Replace each use of these nodes in the block, at any depth."""

        def replaced(argument: Any) -> Any:
            return fx.node.map_arg(argument, lambda node: replacements.get(node, node))

        block.results = list(replaced(block.results))
        for statement in block.statements:
            if isinstance(statement, fx.Node):
                if any(used in replacements for used in statement.all_input_nodes):
                    statement.args, statement.kwargs = replaced(statement.args), replaced(statement.kwargs)
                    info = self.info[statement]
                    info.writes, info.shares = replaced((info.writes, info.shares))
                continue
            statement.test = replaced(statement.test)
            for inner in statement.blocks:
                self.substitute(inner, replacements)
            if isinstance(statement, Loop):
                statement.first, statement.again = list(replaced(statement.first)), replaced(statement.again)
                statement.growth, statement.rounds = list(replaced(statement.growth)), replaced(statement.rounds)


def statements_in(block: Block) -> Iterator[Statement]:
    """All statements at any depth, each region before its own."""
    for statement in block.statements:
        yield statement
        for inner in () if isinstance(statement, fx.Node) else statement.blocks:
            yield from statements_in(inner)


def own_uses(statement: Statement) -> tuple[fx.Node, ...]:
    """The nodes that a statement reads before any block of its own runs."""
    if isinstance(statement, fx.Node):
        return tuple(statement.all_input_nodes)
    if isinstance(statement, Branch):
        return nodes_in(statement.test)
    return nodes_in(statement.test, statement.first, statement.rounds, [each[1:] for each in statement.growth])


def operands_of(region: Branch | Loop) -> list[fx.Node]:
    """The outer nodes that the region's blocks use, in the order of their first use."""
    used: dict[fx.Node, None] = {}
    own: set[fx.Node] = set()
    for statement in statements_in(Block([region])):
        if statement is not region:
            used.update(dict.fromkeys(own_uses(statement)))
        if isinstance(statement, fx.Node):
            own.add(statement)
            continue
        own.update(statement.results, getattr(statement, "carried", ()))
        ends = nodes_in([block.results for block in statement.blocks], getattr(statement, "again", None))
        used.update(dict.fromkeys(ends))
    return [node for node in used if node not in own]
