"""Decides how each value gets from the piece that makes it to a later one, when only tensors may cross a cut. Take

    n = h.size(1) // 2    # piece 0
    parts = h.chunk(2)    # piece 0
    y = parts[0][:, :n]   # piece 1

Piece 0 picks `parts[0]` itself and sends that. It also sends the *outline* of `h`, a tensor without elements, from
which piece 1 reads the size and computes `n` again. A value that is neither, such as what `item()` gives, is *packed*.
"""

from __future__ import annotations

import enum
import functools
import operator
import typing
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple, NoReturn

from torch import Tensor, fx

from astfx.analysis.annotations import Types, hints
from astfx.analysis.annotations.hints import Hint
from astfx.analysis.effects.rules import accesses_state
from astfx.analysis.operators import Metadata, row_of
from astfx.analysis.sizes import is_shape
from astfx.errors import SplitError
from astfx.ir import checks, modes, ops, transfer
from astfx.ir.guards import guards_in
from astfx.ir.nodes import calls, describe, first_argument
from astfx.passes.partitions import Partitions
from astfx.passes.sharing import Sharing, is_literal

_OUTLINED = (Metadata.SIZE, Metadata.RANK, Metadata.DTYPE, Metadata.DEVICE)
_MAKE_OBJECTS = (list, dict, set, ops.rebuild, ops.closure, ops.present, ops.present_items)


class Form(enum.Enum):
    """How a value crosses, in the order in which a piece takes its parameters."""

    TENSOR = enum.auto()
    OUTLINE = enum.auto()
    PACKED = enum.auto()


class Parcel(NamedTuple):
    node: fx.Node
    form: Form


class Crossings:
    """Pieces go by their position in the order. The model's arguments are in the first, and its result in the last."""

    def __init__(self, module: fx.GraphModule, partitions: Partitions, types: Types) -> None:
        self._types, self._partitions = types, partitions
        self._position = {node: position for position, node in enumerate(module.graph.nodes)}
        self.is_plain = functools.cache(self._is_plain)
        for node in module.graph.nodes:  # in order, so that a long chain needs no deep recursion
            self.is_plain(node)
        self._sharing = Sharing(module, types)
        self._changed = set().union(*self._sharing.written.values(), *self._sharing.exposed.values())
        self._lasting = self._sharing.outlives_call()

        count = len(partitions.order)
        numbers = {partition: number for number, partition in enumerate(partitions.order)}
        self._runs_in = {node: numbers[partition] for node, partition in partitions.of.items()}
        self._runs_in[module.graph.output_node()] = count - 1
        self._home = {**dict.fromkeys(module.graph.find_nodes(op="placeholder"), 0), **self._runs_in}
        self.picked_early: dict[fx.Node, int] = {}
        """The nodes that only pick an item of a container, and so run in the earlier piece that has it."""
        for node, piece in self._runs_in.items():
            if self._picks_item(node) and (home := self._home[node.all_input_nodes[0]]) < piece:
                self._home[node] = self.picked_early[node] = home

        self.repeated: list[set[fx.Node]] = [set() for _ in range(count)]
        """For each piece, the nodes of earlier ones that it computes again."""
        self._needed: list[dict[Parcel, fx.Node]] = [{} for _ in range(count)]  # with the node that needs each
        for node, piece in self._runs_in.items():
            for used in partitions.inputs_of(node) if self._home[node] == piece else ():
                self._bring(used, piece, node)
        self._written: list[set[fx.Node]] = [set() for _ in range(count)]
        self._exposed: list[set[fx.Node]] = [set() for _ in range(count)]
        for node, piece in self._runs_in.items():
            self._written[piece] |= self._sharing.written[node]
            self._exposed[piece] |= self._sharing.exposed[node]
        self.arriving = [self._arriving(piece) for piece in range(count)]
        """For each piece, what the one before it sends."""
        self.watched = [self._find_shared(piece) for piece in range(count)]
        """For each piece, what must not change there, and is handed to code whose effects are unknown."""
        self._find_shared_state()
        for node in self.in_order(self._sharing.differentiating):
            if any(form is not Form.OUTLINE for _, form in self.arriving[self._runs_in[node]]):
                raise SplitError(f"{describe(node)} computes gradients, which cannot flow back over a cut before it")

    def in_order(self, nodes: set[fx.Node]) -> list[fx.Node]:
        return sorted(nodes, key=self._position.__getitem__)

    def is_changed_in(self, node: fx.Node, piece: int) -> bool:
        origins = self._sharing.origins(node)
        return not (origins.isdisjoint(self._written[piece]) and origins.isdisjoint(self._exposed[piece]))

    def outlined_by(self, node: fx.Node) -> fx.Node | None:
        """The tensor of which the node reads only what an outline tells, if it does."""
        tensor = first_argument(node)
        if row_of(node).reads in _OUTLINED and isinstance(tensor, fx.Node) and self._hint(tensor) is Tensor:
            return tensor
        return None

    def _hint(self, node: fx.Node) -> Hint:
        """An argument whose default is None has an optional type, but a guard may say more."""
        if node.op == "placeholder":
            for function, args, kwargs in (guard for user in node.users for guard in guards_in(user)):
                if function is checks.guard_argument and args[0] is node and kwargs.get("type") == "Tensor":
                    return Tensor
        return self._types.of(node)

    def _is_plain(self, node: fx.Node) -> bool:
        """Whether the value holds no tensor."""
        if self.outlined_by(node) is not None or _holds_only_literals(self._hint(node)):
            return True
        return node.op == "call_function" and row_of(node).is_foldable and all(map(self.is_plain, node.all_input_nodes))

    def _is_stable(self, node: fx.Node) -> bool:
        return self._sharing.origins(node).isdisjoint(self._changed)

    def _picks_item(self, node: fx.Node) -> bool:
        """Whether the node takes a fixed item or field of a container that holds the same ones throughout."""
        if not calls(node, operator.getitem, getattr) or node.all_input_nodes != [container := node.args[0]]:
            return False
        assert isinstance(container, fx.Node)
        hint = hints.required(self._hint(container))
        if container not in self._home or hint is Tensor or self.is_plain(container):
            return False
        if hints.fields(hint) is not None or container in self._types.results:
            return True
        return hint is not None and self._is_stable(container)

    def _can_repeat(self, node: fx.Node) -> bool:
        if node.op not in ("call_function", "call_method") or not self.is_plain(node):
            return False
        if self._types.effects.of(node) or row_of(node).reads_setting or not self._is_stable(node):
            return False
        if (tensor := self.outlined_by(node)) is not None:
            return self._sharing.origins(tensor).isdisjoint(self._sharing.reshaped)
        return all(self.is_plain(each) and self._is_stable(each) for each in node.all_input_nodes)

    def _bring(self, value: fx.Node, piece: int, user: fx.Node) -> None:
        pending = [value]
        while pending:
            node = pending.pop()
            if self._home.get(node, piece) == piece or node in self.repeated[piece]:
                continue
            if not self._can_repeat(node):
                self._needed[piece].setdefault(Parcel(node, self._form(node, user)), user)
                continue
            self.repeated[piece].add(node)
            if (tensor := self.outlined_by(node)) is not None:
                self._needed[piece].setdefault(Parcel(tensor, Form.OUTLINE), node)
            pending += [each for each in node.all_input_nodes if each is not tensor]

    def _form(self, node: fx.Node, user: fx.Node) -> Form:
        hint = self._hint(node)
        if hint is None and row_of(node).result in (list, dict, set, tuple, slice, type):
            hint = row_of(node).result
        if hint is Tensor:
            return Form.TENSOR
        known = [each for each in hints.alternatives(hint) if each not in (None, hints.NUMBER, *transfer.KINDS)]
        has_attributes = hint is None and any(accesses_state(each) and each.args[0] is node for each in node.users)
        is_mode = hint is None and any(each.target is modes.exit_mode for each in node.users)
        if calls(node, *_MAKE_OBJECTS) or is_mode or has_attributes or (known and not is_shape(node)):
            cls = hints.origin(known[0]) or known[0] if known else None
            kind = "a Python object" if cls is None else f"of type {cls.__name__}"
            _refuse(node, f"it is {kind}, and {describe(user)} needs it after the cut")
        return Form.PACKED

    def _arriving(self, piece: int) -> list[Parcel]:
        found = {
            parcel
            for needed in self._needed[piece:]
            for parcel, user in needed.items()
            if self._home.get(parcel.node, self._home[user]) < piece  # a weight's outline starts where it was read
        }
        found -= {Parcel(node, Form.OUTLINE) for node, form in found if form is Form.TENSOR}
        return sorted(found, key=lambda each: (each.form.value, self._position[each.node]))

    def _find_shared(self, piece: int) -> set[fx.Node]:
        """A piece works on copies of what arrives, so it must not change memory that anything else would see change."""
        origins = {node: self._sharing.origins(node) for node, form in self.arriving[piece] if form is not Form.OUTLINE}
        counts = Counter(origin for each in origins.values() for origin in each)
        shared = self._lasting | {origin for origin, count in counts.items() if count > 1}
        for node, own in origins.items():
            if changed := own & shared & self._written[piece]:
                others = (each for each in origins if each is not node and origins[each] & changed)
                other = (
                    "the caller's arguments or the model's state" if changed & self._lasting else describe(next(others))
                )
                writer = next(
                    each for each, at in self._runs_in.items() if at == piece and changed & self._sharing.written[each]
                )
                _refuse(node, f"it may share memory with {other}, and {describe(writer)} changes it after the cut")
        return {node for node, own in origins.items() if own & shared & self._exposed[piece]}

    def _find_shared_state(self) -> None:
        """State that one piece changes must not be used by another, which would have its own copy."""
        users: dict[Hashable, dict[int, fx.Node]] = defaultdict(dict)
        for node, piece in self._runs_in.items():
            for part in self._sharing.state_used[node]:
                users[part].setdefault(piece, node)
        for node, piece in self._runs_in.items():
            written = self._sharing.state_written[node]
            for reference, parts in self._sharing.state_exposed[node].items():
                if reference in self._home:  # it may be replaced, so there is no one object to watch
                    written = written | parts
                elif any(users[part].keys() - {piece} for part in parts):
                    self.watched[piece].add(reference)
            if others := {user for part in written for at, user in users[part].items() if at != piece}:
                is_unknown = self._types.effects.of(node).unknown
                raise SplitError(
                    f"with tensors_only, pieces share nothing that changes, but {describe(node)} may change state of "
                    f"the model that {describe(self.in_order(others)[0])} uses in another piece; cut elsewhere"
                    + (", or declare with astfx.mark_pure that it changes nothing" if is_unknown else "")
                )


def _holds_only_literals(hint: Hint) -> bool:
    if hints.origin(hint) is not None:
        return all(map(_holds_only_literals, typing.get_args(hint)))
    return is_literal(hint)


def _refuse(node: fx.Node, why: str) -> NoReturn:
    raise SplitError(f"{describe(node)} cannot cross a cut as tensors: {why}; cut elsewhere")
