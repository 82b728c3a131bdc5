"""The one way to ask about a value.

Each answer records what it rests on, so the guards that it needs end up in the graph, and no caller can forget them.
"Not known", which is None or False, records nothing: the caller then takes the general path. The methods that start
with `peek` record nothing either. They are for heuristics, which choose between ways that are all correct.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.node import Argument

from astfx.analysis.abstract import (
    NOT_NONE,
    PLAIN,
    AbstractValue,
    Basis,
    InferredType,
    common_type,
    type_of_object,
)
from astfx.analysis.values import fixed_sizes
from astfx.analysis.values.assumptions import Assumption, Assumptions, aspects_of
from astfx.analysis.values.declarations import Declarations, OneOf
from astfx.analysis.values.devices import Devices
from astfx.analysis.values.inference import Inference
from astfx.analysis.values.types import Types, type_of_layer
from astfx.ir.nodes import nodes_in

_NEVER_OF_FIXED_LENGTH = (Tensor, list, dict, set, str, range)


class Values:
    """`ranks_change` says that the model changes some tensor's rank in place, so that no rank can be known."""

    def __init__(self, ranks_change: bool = False) -> None:
        self._declared, self._types = Declarations(), Types()
        self._ranks_change = ranks_change
        self.assumptions = Assumptions()
        self.inference = Inference(self._declared, self.assumptions, ranks_change)
        self.devices = Devices(self._declared, self._types)
        self.add_node = self._types.infer

    # Asking

    def is_a(self, argument: Argument, *types: type, presume: bool = False) -> bool:
        """Whether the value has exactly one of these types. It goes by the table alone, so it is cheap.

        With `presume`, a value of unknown type that is used as a tensor is taken for one.
        """
        found = self._types.of(argument)
        if found.type not in types or (found.basis & Basis.PRESUMED and not presume):
            return False
        self._use_type(argument)
        return True

    def is_a_without_guard(self, argument: Argument, *types: type) -> bool:
        """Like `is_a` with `presume`, for a plain type, where the general path is too cheap to be worth a guard.

        It is False if the type rests on that of a plain argument, so a graph traced with 0.5 still takes 0.
        """
        found = self._types.of(argument)
        return found.type in types and found.type in PLAIN and not found.basis & Basis.PLAIN_ARGUMENT

    def type_of(self, argument: Argument, may_be_none: bool = True) -> type | None:
        """The value's type, from meta tensors if the table does not tell it.

        Here and below, `may_be_none=False` says that a test on this path has ruled out None.
        """
        found = self._types.of(argument)
        if found.type is not None and found.type is not NOT_NONE and not found.basis & Basis.PRESUMED:
            self._use_type(argument)
            return found.type
        known = self._unless_none(argument, may_be_none)
        if known is None or (known.rank_varies and not isinstance(known.sample, (Tensor, tuple))):
            return None
        self._use(argument, "type")
        return type_of_object(known.sample)

    def is_none(self, argument: Argument) -> bool | None:
        """Whether the value is None. Like `is_a` with `presume`, it takes what is used as a tensor for one."""
        found = self._types.of(argument).type
        if found is not None:
            self._use_type(argument)
        found = found or self.type_of(argument)
        return None if found is None else found is type(None)

    def rank_of(self, argument: Argument, may_be_none: bool = True) -> int | None:
        known = self._unless_none(argument, may_be_none)
        if known is None or known.rank_varies or not isinstance(known.sample, Tensor):
            return None
        self._use(argument, "type", "rank", "length")
        return known.sample.ndim

    def length_of(self, argument: Argument, may_be_none: bool = True) -> int | None:
        """The length of a tuple or of a short tensor, where no input can change it."""
        if isinstance(argument, fx.Node) and not self._ranks_change:
            length = fixed_sizes.length_of(argument)
            if length is not None and self.type_of(argument) in (Tensor, tuple):
                return length
        if self.peek_type(argument) in _NEVER_OF_FIXED_LENGTH:
            return None
        known = self._unless_none(argument, may_be_none)
        if known is None or known.length_varies or not isinstance(known.sample, tuple):
            return None
        self._use(argument, "type", "rank", "length")
        return len(known.sample)

    def is_valid_access(self, node: fx.Node) -> bool:
        """Whether a node that reads an attribute or an item, or calls a method, finds it on every call."""
        owner, own = self.peek(node.args[0]), self.peek(node)
        if owner is None or own is None or owner.may_be_none or own.may_be_none:
            return False
        self._use(node, "type")
        return True

    def is_valid_position(self, node: fx.Node) -> bool:
        """Whether the literal position in `x.size(1)` or `shape[1]` is in range on every call."""
        owner = self.peek(node.args[0]) if len(node.all_input_nodes) == 1 else None
        if owner is None or owner.rank_varies or owner.length_varies or self.peek(node) is None:
            return False
        self._use(node, "type", "rank")
        return True

    def _unless_none(self, argument: Argument, may_be_none: bool) -> AbstractValue | None:
        known = self.inference.of(argument)
        return None if known is None or (known.may_be_none and may_be_none) else known

    def _use_type(self, argument: Argument) -> None:
        if type(argument) is fx.Node:
            self.assumptions.use((argument,), ("type",), self._type_sources)

    def _type_sources(self, node: fx.Node) -> Sequence[fx.Node]:
        return self._types.of(node).sources

    def _use(self, argument: Argument, *aspects: str) -> None:
        self.assumptions.use(nodes_in(argument), aspects, self._declared.sources)

    # Peeking

    def peek_type(self, argument: Argument) -> type | None:
        """The type that the table gives, presumed or not; NOT_NONE if only that much is known."""
        return self._types.of(argument).type

    def peek_inferred_type(self, argument: Argument) -> InferredType:
        return self._types.of(argument)

    def peek(self, argument: Argument) -> AbstractValue | None:
        """What is known beyond the type. A caller that folds anything from it has to add a guard of its own."""
        return self.inference.of(argument)

    def peek_object(self, argument: Argument, default: Any = None) -> Any:
        """The real value that a node has, or had in the example."""
        return self._declared.objects.get(argument, default) if isinstance(argument, fx.Node) else default

    def peek_items(self, argument: Argument) -> Sequence[Argument] | None:
        """All that has been put in a list that lives in the graph; None for any other value."""
        return self._declared.items.get(argument) if isinstance(argument, fx.Node) else None

    def calls_known_layer(self, node: fx.Node) -> bool:
        return node in self._declared.layers

    # Declaring

    def declare_type(self, node: fx.Node, found: type | InferredType | None) -> None:
        """Set the node's type, in place of what the table gave."""
        self._types[node] = found if isinstance(found, InferredType) else InferredType(found)

    def declare_object(self, node: fx.Node, value: Any) -> None:
        """The node has this very value on every call, or a guard of the caller's sees to that."""
        self._declared.objects[node] = value
        self.declare_type(node, type_of_object(value))

    def declare_example(self, node: fx.Node, name: str, value: Any) -> Assumption:
        """The node is like this value in type, rank and dtype. That is assumed, and so guarded if it is used."""
        self._declared.objects[node] = value
        basis = Basis.PROVEN if isinstance(value, Tensor) else Basis.PLAIN_ARGUMENT
        self.declare_type(node, InferredType(type_of_object(value), basis))
        return self.assumptions.add(node, name, **aspects_of(value))

    def declare_layer(self, node: fx.Node, layer: nn.Module) -> None:
        """The node calls this layer of torch's, as it is now."""
        self._declared.layers[node] = layer
        self.declare_type(node, type_of_layer(layer))

    def declare_one_of(self, node: fx.Node, options: Sequence[Argument], test: Argument = None) -> None:
        """The node's value is that of one of these arguments."""
        self._declared.one_of[node] = OneOf(options, test)
        sources = [each for each in options if isinstance(each, fx.Node)]
        self.declare_type(node, common_type([self._types.of(each) for each in options], sources))
        held = [self.peek_items(each) for each in options]
        if held and None not in held:
            self._declared.items[node] = list({id(item): item for items in held for item in items or ()}.values())

    def declare_carried(self, node: fx.Node, found: InferredType, first: Argument, is_like_first: bool) -> None:
        """The node is a value that a loop carries. `declare_next` has to follow, for what an iteration leaves in it."""
        self.declare_type(node, found._replace(sources=nodes_in(first)))
        if is_like_first:
            self._declared.one_of[node] = OneOf([first])
        else:
            self.declare_unknown(node)

    def declare_next(self, carried: fx.Node, following: Argument) -> None:
        self.assumptions.add_sources(carried, nodes_in(following))

    def declare_list(self, node: fx.Node, items: Sequence[Argument]) -> None:
        self._declared.items[node] = list(items)

    def add_items(self, node: Argument, items: Sequence[Argument]) -> None:
        """Note what goes into a list that lives in the graph. None stands for an item of which nothing is known."""
        if isinstance(node, fx.Node) and node in self._declared.items:
            self._declared.items[node] += items

    def declare_unknown(self, node: fx.Node) -> None:
        """Nothing beyond its type can be known of the node, whatever its operator suggests."""
        self._declared.unknown.add(node)
