"""Cuts a graph into typed pieces that run one after the other.

`partitions` decides the order of the pieces, and `placement` which modules and tensors each holds. This module builds
their graphs. Unlike in torch's splitter, effects constrain the order as data does. Take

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
from collections.abc import Callable, Hashable, Iterable

from torch import fx, nn

from astfx.analysis.annotations import Types, hints
from astfx.analysis.annotations.hints import Hint
from astfx.ir import modes
from astfx.ir.graph import PINNED_MODES, Graph, adopt, empty_like, with_graph
from astfx.ir.nodes import describe
from astfx.ir.regions import PIECE, all_graphs, region_of
from astfx.ir.tree import fetch, prefixes
from astfx.passes.partitions import Partitions, SplitError, is_reference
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
) -> fx.GraphModule:
    """A GraphModule that calls one child, `submod_<partition>`, for each partition that the callback names.

    The arguments are those of torch's `split_module`. The pieces always run in their original order where they can,
    and nodes always keep their names, so those two flags change nothing; `root_m` is unused, as in torch.
    """
    if not isinstance(m, fx.GraphModule):
        raise TypeError(f"split_module takes a GraphModule, not {type(m).__name__}")
    if not callable(split_callback):
        raise TypeError(f"split_callback must be a function from a node to an int, not {type(split_callback).__name__}")
    types = Types(m)
    if (plain := with_plain_tests(m, types)) is m:
        splitter = _Splitter(m, split_callback, types)
    else:
        splitter = _Splitter(plain, _asking_about_originals(m, split_callback), Types(plain))
    prefix = "submod_" if partition_affix is None else f"submod_{partition_affix}_"
    for partition in splitter.partitions.order:
        splitter.add_piece(partition, f"{prefix}{partition}", keep_original_input_name, tuple_return)
        if qualname_map is not None:
            names = splitter.placement.original_names[partition]
            qualname_map.update({f"{prefix}{partition}.{new}": old for new, old in names.items()})
    return splitter.finish()


def _asking_about_originals(module: fx.GraphModule, callback: Callable[[fx.Node], int]) -> Callable[[fx.Node], int]:
    """The callback for a copy of the graph. A conversion that the copy added goes with its one user."""
    originals, ask = {node.name: node for node in module.graph.nodes}, functools.cache(callback)
    return lambda node: ask(originals[node.name if node.name in originals else next(iter(node.users)).name])


class _Splitter:
    def __init__(self, module: fx.GraphModule, callback: Callable[[fx.Node], int], types: Types) -> None:
        self.module = module
        self.types = types
        self.placement = Placement(module, self.types.effects)
        self.partitions = Partitions(module.graph, self.types.effects, callback, self.placement.rebindable())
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

    def add_piece(self, partition: Hashable, name: str, keep_input_names: bool, as_tuple: bool) -> None:
        """Build the next piece, and call it from the top graph."""
        piece = self._filled(partition)
        if not keep_input_names:
            for position, used in enumerate(piece.inputs):
                piece.copies[used].target = piece.copies[used].name = f"arg_{position}"
        outputs = [node for node in self.nodes[partition] if self.readers[node] - {partition}]
        single = len(outputs) == 1 and not as_tuple
        results = tuple(piece.copies[node] for node in outputs)
        hint = results[0].type if single else hints.generic(tuple, [result.type for result in results])
        piece.graph.output(results[0] if single else results, hint)
        child = adopt(self.placement.holder(partition), piece.graph)
        child.meta[PIECE] = True
        modules.children(self.placement.holder(_TOP))[name] = child
        arguments = tuple(self.top.copies[used] for used in piece.inputs)
        call = self.top.graph.create_node("call_module", name, arguments, type_expr=hint)
        if self._open_modes:
            call.meta[modes.LEAVES_MODE_OPEN] = True
        for position, node in enumerate(outputs):
            pick = ("call_function", operator.getitem, (call, position))
            self.top.copies[node] = call if single else self.top.graph.create_node(*pick, type_expr=self.hint(node))

    def _filled(self, partition: Hashable) -> _Builder:
        """A piece with its nodes, and without its output. It starts in the grad mode that the last one left."""
        piece = _Builder(self, partition, Graph())
        if self._grad_mode is not None:
            piece.copy(self._grad_mode)
        for node in self.nodes[partition]:
            piece.switch_modes(self.partitions.modes_at[node])
            if not self.partitions.is_mode(node):
                piece.copy(node)
                self._open_modes += (node.target is modes.enter_mode) - (node.target is modes.exit_mode)
                self._open_modes += bool(node.meta.get(modes.LEAVES_MODE_OPEN))
            if node.target is operators.set_grad_enabled and not node.all_input_nodes:
                self._grad_mode = node
        piece.switch_modes(())
        return piece

    def finish(self) -> fx.GraphModule:
        self.top.copy(self.module.graph.output_node())
        holder = self.placement.holder(_TOP)
        names = set(modules.children(holder))
        for table in modules.HOOK_TABLES:
            if "state_dict" not in table:  # those go by keys, which have changed
                vars(holder)[table].update(vars(self.module)[table])
        split = with_graph(self.module, self.top.graph, holder)
        split.meta["partition_names"] = {name for name in names if name.startswith("submod_")}
        if PINNED_MODES in split.meta:
            split.meta[PINNED_MODES] = {key: self._moved(pins, split) for key, pins in split.meta[PINNED_MODES].items()}
        return split

    def _moved(self, by_path: dict[str, bool], split: nn.Module) -> dict[str, bool]:
        """A table by the names of modules, under the names that they have in the pieces."""
        by_module = {
            id(module): value
            for path, value in by_path.items()
            for module in (fetch(self.module, path), self.placement.stand_in_for(path))
        }
        return {path: by_module[id(module)] for path, module in split.named_modules() if id(module) in by_module}


class _Builder:
    """Fills the graph of one piece."""

    def __init__(self, splitter: _Splitter, partition: Hashable, graph: Graph) -> None:
        self.splitter, self.partition, self.graph = splitter, partition, graph
        self.copies: dict[fx.Node, fx.Node] = {}
        self.inputs: list[fx.Node] = []
        self._entered: tuple[fx.Node, ...] = ()

    def copy(self, node: fx.Node) -> fx.Node:
        op, target = node.op, node.target
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._value)
        if op in ("get_attr", "call_module"):
            target = self.splitter.placement.place(self.partition, str(target))
        hint = node.type if op == "output" else self.splitter.hint(node)
        twin = self.copies[node] = self.graph.create_node(op, target, args, kwargs, node.name, hint)
        twin.meta = dict(node.meta)
        return twin

    def _value(self, node: fx.Node) -> fx.Node:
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

    def switch_modes(self, wanted: tuple[fx.Node, ...]) -> None:
        """Leave and enter modes until just these are entered, outermost first."""
        while self._entered != wanted[: len(self._entered)]:
            self.copy(self.splitter.partitions.exits[self._entered[-1]])
            self._entered = self._entered[:-1]
        for enter in wanted[len(self._entered) :]:
            self.copy(enter)
        self._entered = wanted


def split_at_modules(module: fx.GraphModule, names: Iterable[str]) -> fx.GraphModule:
    """Split so that a new piece begins where each of the named modules first runs."""
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"split_at_modules takes a GraphModule, not {type(module).__name__}")
    waiting = dict.fromkeys([names] if isinstance(names, str) else names)
    partition_of: dict[fx.Node, int] = {}
    partition = 0
    for node in module.graph.nodes:
        if node.op in ("placeholder", "output") or is_reference(node):
            continue
        if beginning := [name for name in _modules_running(node) if name in waiting]:
            partition += bool(partition_of)
            for name in beginning:
                del waiting[name]
        if region := region_of(node, module):
            bodies = (inner for body in region.graphs().values() for inner in all_graphs(body))
            inside = (name for body in bodies for each in body.graph.nodes for name in _modules_running(each))
            if (hidden := next((name for name in inside if name in waiting), None)) is not None:
                raise SplitError(
                    f"cannot split at {hidden!r}: it runs inside the {type(region).__name__} region {describe(node)}, "
                    "and a branch or loop cannot be cut; name a module around it or after it"
                )
        partition_of[node] = partition
    if waiting:
        name = next(iter(waiting))
        known = isinstance(name, str) and isinstance(fetch(module, name), nn.Module)
        raise SplitError(f"cannot split at {name!r}: " + ("it never runs" if known else "there is no such module"))
    return split_module(module, None, partition_of.__getitem__)


def _modules_running(node: fx.Node) -> set[str]:
    """A ModuleList is never called, but it runs while one of its items does."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    paths.append(str(node.target) if node.op == "call_module" else node.meta.get("module", ""))
    return {prefix for path in paths if path for prefix in prefixes(path)}
