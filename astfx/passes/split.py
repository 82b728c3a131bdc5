"""Cuts a graph into typed pieces that run one after the other.

`partitions` decides the order of the pieces, and `placement` which modules and tensors each holds. With `tensors_only`,
`crossings` decides what each sends to the next. This module builds their graphs.

Unlike in torch's splitter, effects constrain the order as data does. Take

    a = x.sum()    # partition 0
    x.add_(1)      # partition 1
    b = x.sum()    # partition 0

No result flows between the partitions, yet the write has to come after `a` and before `b`. No order of two pieces does
that, so the split is refused with a SplitError that names the nodes. With `b` in partition 1 or 2 it succeeds.

A cut may fall inside a mode such as `no_grad`: the earlier piece leaves the mode and the later one enters it again. A
region is one node, and is never cut.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor, fx, nn
from torch.fx.node import Argument

from astfx.analysis.annotations import Types, hints
from astfx.analysis.annotations.hints import Hint
from astfx.ir import modes, ops, transfer
from astfx.ir.graph import PINNED_MODES, Graph, adopt, empty_like, with_graph
from astfx.ir.nodes import describe
from astfx.ir.regions import PIECE
from astfx.passes import loading
from astfx.passes.crossings import Crossings, Form, Parcel
from astfx.passes.partitions import Partitions, is_reference
from astfx.passes.placement import Placement
from astfx.passes.plain_tests import with_plain_tests
from astfx.torch_private import modules, operators

_TOP = None  # stands for the graph that calls the pieces, among the partitions


def split_module(
    m: fx.GraphModule,
    root_m: nn.Module | None,
    split_callback: Callable[[fx.Node], int],
    qualname_map: dict[str, str] | None = None,
    keep_original_order: bool | None = False,
    keep_original_node_name: bool | None = False,
    keep_original_input_name: bool = True,
    *,
    partition_affix: str | None = None,
    tuple_return: bool = False,
    tensors_only: bool = False,
) -> fx.GraphModule:
    """A GraphModule that calls one child, `submod_<partition>`, for each partition that the callback names.

    The arguments are those of torch's `split_module`. The pieces always run in their original order where they can,
    and nodes always keep their names, so those two flags change nothing; `root_m` is unused, as in torch.
    `tensors_only` is as for `split_at_modules`, and settles what the pieces take and return.
    """
    if not isinstance(m, fx.GraphModule):
        raise TypeError(f"split_module takes a GraphModule, not {type(m).__name__}")
    if not callable(split_callback):
        raise TypeError(f"split_callback must be a function from a node to an int, not {type(split_callback).__name__}")
    splitter = Splitter(m, split_callback, tensors_only)
    prefix = "submod_" if partition_affix is None else f"submod_{partition_affix}_"
    split = splitter.split(prefix, keep_input_names=keep_original_input_name, as_tuple=tuple_return)
    if qualname_map is not None:
        for partition in splitter.partitions.order:
            names = splitter.placement.original_names[partition]
            qualname_map.update({f"{prefix}{partition}.{new}": old for new, old in names.items()})
    return split


def _asking_about_originals(module: fx.GraphModule, callback: Callable[[fx.Node], int]) -> Callable[[fx.Node], int]:
    """The callback for a copy of the graph. A conversion that the copy added goes with its one user."""
    originals, ask = {node.name: node for node in module.graph.nodes}, functools.cache(callback)
    return lambda node: ask(originals[node.name if node.name in originals else next(iter(node.users)).name])


class Splitter:
    """Cuts one graph, once."""

    def __init__(self, module: fx.GraphModule, callback: Callable[[fx.Node], int], tensors_only: bool) -> None:
        self.types = Types(module)
        if (plain := with_plain_tests(module, self.types)) is not module:
            module, callback, self.types = plain, _asking_about_originals(module, callback), Types(plain)
        self.module = module
        self.placement = Placement(module, self.types.effects, own_names=tensors_only)
        self.partitions = Partitions(module.graph, self.types.effects, callback, self.placement.rebindable())
        self.crossings = Crossings(module, self.partitions, self.types) if tensors_only and self.partitions.of else None
        self.nodes: dict[Hashable, list[fx.Node]] = {partition: [] for partition in self.partitions.order}
        self.readers: dict[fx.Node, set[Hashable]] = {node: set() for node in module.graph.nodes}
        self._grad_mode: fx.Node | None = None
        self._open_modes = 0
        for node in module.graph.nodes:
            partition = self.partitions.of.get(node, _TOP)
            if node in self.partitions.of:
                self.nodes[partition].append(node)
            elif node.op != "output":
                continue
            for used in self.partitions.inputs_of(node):
                self.readers[used].add(partition)
        for node in module.graph.find_nodes(op="get_attr"):
            self.placement.note_readers(str(node.target), self.readers[node])
        self.top = _Builder(self, _TOP, empty_like(module.graph))
        for node in module.graph.find_nodes(op="placeholder"):
            self.top.copy(node)

    def hint(self, node: fx.Node) -> Hint:
        return self.types.of(node) if node.type is None else node.type

    def split(
        self, prefix: str, *, first_as_model: bool = False, keep_input_names: bool = True, as_tuple: bool = False
    ) -> fx.GraphModule:
        if self.crossings is not None:
            self._chain(prefix, self.crossings)
            return self._finish()
        for position, partition in enumerate(self.partitions.order):
            piece = _Builder(self, partition, Graph())
            if first_as_model and position == 0:
                piece.take_models_parameters()
            self._fill(piece)
            if not keep_input_names:
                for number, used in enumerate(piece.inputs):
                    piece.copies[used].target = piece.copies[used].name = f"arg_{number}"
            self._add_piece(piece, f"{prefix}{partition}", as_tuple)
        self.top.copy(self.module.graph.output_node())
        return self._finish()

    def _add_piece(self, piece: _Builder, name: str, as_tuple: bool) -> None:
        """The piece returns what others read, and the top graph hands that on."""
        outputs = [node for node in self.nodes[piece.partition] if self.readers[node] - {piece.partition}]
        single = len(outputs) == 1 and not as_tuple
        results = tuple(piece.copies[node] for node in outputs)
        hint = results[0].type if single else hints.generic(tuple, [result.type for result in results])
        piece.graph.output(results[0] if single else results, hint)
        call = self._call(piece, name, [self.top.copies[used] for used in piece.inputs])
        for position, node in enumerate(outputs):
            self.top.copies[node] = (
                call if single else self.top.call(operator.getitem, call, position, hint=self.hint(node))
            )

    def _chain(self, prefix: str, crossings: Crossings) -> None:
        """Each piece takes the tensors that the one before it returns, and the last returns the model's result."""
        sent: list[fx.Node] = []
        for position, partition in enumerate(self.partitions.order):
            piece, name = _Stage(self, position, crossings), f"{prefix}{partition}"
            if position == 0:
                piece.take_models_parameters()
                sent = [self.top.copies[used] for used in piece.inputs]
            piece.receive()
            self._fill(piece)
            piece.check_unchanged()
            if position + 1 < len(self.partitions.order):
                count = piece.send()
                call = self._call(piece, name, sent)
                sent = [self.top.call(operator.getitem, call, number, hint=Tensor) for number in range(count)]
            else:
                result = piece.copy(self.module.graph.output_node())
                self.top.graph.output(self._call(piece, name, sent), result.type)
        loading.note_names(self.module, list(self.placement.holder(_TOP).children()))

    def _fill(self, piece: _Builder) -> None:
        """Give a piece its nodes, but no output. It starts in the grad mode that the last one left."""
        if self._grad_mode is not None:
            piece.copy(self._grad_mode)
        for node in piece.own_nodes():
            piece.switch_modes(self.partitions.modes_at[node])
            if not self.partitions.is_mode(node):
                piece.copy(node)
                self._open_modes += (node.target is modes.enter_mode) - (node.target is modes.exit_mode)
                self._open_modes += bool(node.meta.get(modes.LEAVES_MODE_OPEN))
            if node.target is operators.set_grad_enabled and not node.all_input_nodes:
                self._grad_mode = node
        piece.switch_modes(())

    def _call(self, piece: _Builder, name: str, values: Sequence[fx.Node]) -> fx.Node:
        """Make the finished piece a child of the top graph, and call it there."""
        args, kwargs = piece.arguments(values)
        child = adopt(self.placement.holder(piece.partition), piece.graph)
        child.meta[PIECE] = True
        self._move_pins(child)
        modules.children(self.placement.holder(_TOP))[name] = child
        call = self.top.graph.create_node("call_module", name, args, kwargs, type_expr=piece.graph.output_node().type)
        if self._open_modes:
            call.meta[modes.LEAVES_MODE_OPEN] = True
        return call

    def _finish(self) -> fx.GraphModule:
        holder = self.placement.holder(_TOP)
        names = set(modules.children(holder))
        for table in modules.HOOK_TABLES:
            if "state_dict" not in table:  # those go by keys, which have changed
                vars(holder)[table].update(vars(self.module)[table])
        split = with_graph(self.module, self.top.graph, holder)
        split.meta["partition_names"] = {name for name in names if name.startswith("submod_")}
        self._move_pins(split)
        return split

    def _move_pins(self, part: fx.GraphModule) -> None:
        """Note which modules keep their mode, under the names that they have in a piece or in the top graph."""
        if PINNED_MODES not in self.module.meta:
            return
        part.meta[PINNED_MODES] = {}
        for switch, pins in self.module.meta[PINNED_MODES].items():
            by_module = {id(each): mode for path, mode in pins.items() for each in self.placement.modules_for(path)}
            moved = {path: by_module[id(each)] for path, each in part.named_modules() if id(each) in by_module}
            part.meta[PINNED_MODES][switch] = moved


class _Builder:
    """Fills the graph of one piece. `inputs` are the nodes whose values its caller passes."""

    def __init__(self, splitter: Splitter, partition: Hashable, graph: Graph) -> None:
        self.splitter, self.partition, self.graph = splitter, partition, graph
        self.copies: dict[fx.Node, fx.Node] = {}
        self.inputs: list[fx.Node] = []
        self._entered: tuple[fx.Node, ...] = ()
        self._parameters: list[fx.Node] = []  # the placeholder for each input, if the piece has the model's signature

    def own_nodes(self) -> list[fx.Node]:
        return self.splitter.nodes[self.partition]

    def call(self, function: Callable[..., object], *args: Argument, hint: Hint = None) -> fx.Node:
        return self.graph.create_node("call_function", function, args, type_expr=hint)

    def copy(self, node: fx.Node, value_of: Callable[[fx.Node], fx.Node] | None = None) -> fx.Node:
        op, target = node.op, node.target
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of or self.value)
        if op in ("get_attr", "call_module"):
            target = self.splitter.placement.place(self.partition, str(target))
        hint = node.type if op == "output" else self.splitter.hint(node)
        twin = self.copies[node] = self.graph.create_node(op, target, args, kwargs, node.name, hint)
        twin.meta = dict(node.meta)
        return twin

    def value(self, node: fx.Node) -> fx.Node:
        if node in self.copies:
            return self.copies[node]
        if is_reference(node) and node not in self.splitter.partitions.of:
            return self.copy(node)
        last = self.copies[self.inputs[-1]] if self.inputs else None
        with self.graph.inserting_before(None) if last is None else self.graph.inserting_after(last):
            twin = self.copies[node] = self.graph.placeholder(node.name, self.splitter.hint(node))
        twin.target = twin.name
        twin.meta = {key: value for key, value in node.meta.items() if key not in ("keyword_only", "module")}
        self.inputs.append(node)
        return twin

    def take_models_parameters(self) -> None:
        """Give the first piece the model's signature.

        A node cannot spell `*args` or `**kwargs`, so the top graph passes each whole, for one more parameter.
        """
        self.inputs = list(self.splitter.module.graph.find_nodes(op="placeholder"))
        parameters = {node: self.copy(node) for node in self.inputs}
        starred = [node for node in self.inputs if str(node.target).startswith("*")]
        for node in starred:
            whole = parameters[node] = self.graph.create_node("placeholder", f"all_{node.name.strip('_')}", (...,))
            whole.target = whole.name
            if str(whole.prev.target).startswith("**"):
                whole.prev.prepend(whole)
        for node in starred:
            self.copies[node] = self.call(ops.given_or, parameters[node], self.copies[node])
        self._parameters = list(parameters.values())

    def arguments(self, values: Sequence[fx.Node]) -> tuple[tuple[fx.Node, ...], dict[str, Argument]]:
        """How the top graph passes these values to the finished piece."""
        if not self._parameters:
            return tuple(values), {}
        placeholders = [node for node in self.graph.nodes if node.op == "placeholder"]
        count = next(
            (at for at, node in enumerate(placeholders) if "*" in str(node.target) or node.meta.get("keyword_only")),
            len(placeholders),
        )
        for node in reversed(placeholders[:count]):  # what only later pieces use may be left out
            if not node.args and node.users:
                break
            if not node.args:
                node.args, node.type = (None,), hints.union([hints.normal(node.type), hints.NONE])
        given = dict(zip(self._parameters, values))
        by_keyword = {str(node.target): given[node] for node in placeholders[count:] if node in given}
        return tuple(given[node] for node in placeholders[:count]), {**by_keyword}

    def switch_modes(self, wanted: tuple[fx.Node, ...]) -> None:
        """Leave and enter modes until just these are entered, outermost first."""
        while self._entered != wanted[: len(self._entered)]:
            self.copy(self.splitter.partitions.exits[self._entered[-1]])
            self._entered = self._entered[:-1]
        for enter in wanted[len(self._entered) :]:
            self.copy(enter)
        self._entered = wanted


class _Stage(_Builder):
    """A piece that takes and returns only tensors."""

    def __init__(self, splitter: Splitter, position: int, crossings: Crossings) -> None:
        super().__init__(splitter, splitter.partitions.order[position], Graph())
        self._position, self._crossings = position, crossings
        self._outlined: dict[fx.Node, fx.Node] = {}  # tensors that are good only for their sizes, dtype and device
        self._marks: dict[fx.Node, fx.Node] = {}

    def own_nodes(self) -> list[fx.Node]:
        picked = self._crossings.picked_early
        return [node for node in super().own_nodes() if node not in picked]

    def receive(self) -> None:
        parcels = self._crossings.arriving[self._position]
        received = [[self._parameter(name) for name in _names(parcel)] for parcel in parcels]
        for (node, form), tensors in zip(parcels, received):
            if form is Form.OUTLINE:
                self._outlined[node] = self.call(transfer.from_outline, *tensors, hint=Tensor)
                continue
            hint = tensors[0].type if form is Form.TENSOR else self.splitter.hint(node)
            value = tensors[0] if form is Form.TENSOR else self.call(transfer.unpack, *tensors, hint=hint)
            value.meta = {key: each for key, each in node.meta.items() if key not in ("keyword_only", "module")}
            is_changed = self._crossings.is_changed_in(node, self._position)
            self.copies[node] = self.call(transfer.received, value, is_changed, hint=hint)
        for node in self._crossings.in_order(self._crossings.watched[self._position]):
            self._marks[node] = self.call(transfer.mark, self.value(node))
        for node in self._crossings.in_order(self._crossings.repeated[self._position]):
            self.copy(node, self._for_metadata if self._crossings.outlined_by(node) else None)

    def _parameter(self, name: str) -> fx.Node:
        parameter = self.graph.placeholder(name, Tensor)
        parameter.target = parameter.name
        return parameter

    def _for_metadata(self, node: fx.Node) -> fx.Node:
        return self._outlined[node] if node in self._outlined else self.value(node)

    def check_unchanged(self) -> None:
        for node, mark in self._marks.items():
            self.call(transfer.check_unchanged, self.copies[node], mark, describe(node))

    def send(self) -> int:
        """End the piece. Returns the number of its results."""
        for node, position in self._crossings.picked_early.items():
            if position == self._position:
                self.copy(node)
        results: list[fx.Node] = []
        for node, form in self._crossings.arriving[self._position + 1]:
            if form is Form.TENSOR:
                results.append(self.call(transfer.dense, self.value(node), describe(node), hint=Tensor))
            elif form is Form.OUTLINE:
                results.append(self.call(transfer.outline, self._for_metadata(node), describe(node), hint=Tensor))
            else:
                pair = self.call(transfer.pack, self.value(node), describe(node), results[0] if results else None)
                results += [self.call(operator.getitem, pair, at, hint=Tensor) for at in range(2)]
        self.graph.output(tuple(results), hints.generic(tuple, [Tensor] * len(results)))
        return len(results)


def _names(parcel: Parcel) -> list[str]:
    suffixes = {Form.TENSOR: [""], Form.OUTLINE: ["_outline"], Form.PACKED: ["_type", "_packed"]}
    return [parcel.node.name + suffix for suffix in suffixes[parcel.form]]
