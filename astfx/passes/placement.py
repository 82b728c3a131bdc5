"""Gives each piece of a split graph the modules and tensors that it names.

A piece holds them under flat names. Where two pieces must see one attribute even after `to()` or an assignment has
replaced it, they hold the module that owns it. Pieces that share nothing that changes need neither, and have the
model's own names instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from torch import fx, nn

from astfx.analysis.effects import Effects
from astfx.analysis.effects import rules as effect_rules
from astfx.ir import root, tree
from astfx.ir.nodes import calls
from astfx.ir.regions import Region, all_graphs
from astfx.ir.tree import MISSING, fetch
from astfx.torch_private import modules


class Placement:
    """`holders` has each piece's attributes, and `original_names` the path in `module` of each of them."""

    def __init__(self, module: fx.GraphModule, effects: Effects, own_names: bool) -> None:
        self.module, self.own_names = module, own_names
        self.holders: dict[Hashable, nn.Module] = {}
        self.original_names: dict[Hashable, dict[str, str]] = defaultdict(dict)
        self._effects = effects
        self._names: dict[tuple[Hashable, int | str], str] = {}
        self._stand_ins: dict[str, nn.Module] = {}
        self._roots: dict[root.Root, root.RootState] = {}
        self._readers: dict[str, set[Hashable]] = defaultdict(set)
        self._rebound: set[str] = set()  # the root's buffers that a node may replace
        self._whole = set()  # the paths of the modules that some piece holds themselves
        for node in (*module.graph.find_nodes(op="get_attr"), *module.graph.find_nodes(op="call_module")):
            held = fetch(module, str(node.target))
            if held is MISSING:
                raise AttributeError(f"node {node.name} names {node.target}, which the module does not have")
            if isinstance(held, nn.Module):
                self._whole.add(str(node.target))
            elif isinstance(held, root.Root) and held not in self._roots:
                self._roots[held] = self._state_of(held)

    def _state_of(self, handle: root.Root) -> root.RootState:
        """The pieces share the root's state with the graph that they were cut from, as they share its layers."""
        state = root.RootState(handle)
        uses = [user for node in self.module.graph.find_nodes(op="get_attr") for user in node.users]
        opaque = any(user.target is root.root_model for user in uses)
        graphs = [body.graph for body in all_graphs(self.module)]
        named = {node.args[1] for graph in graphs for node in graph.nodes if effect_rules.accesses_state(node)}
        self._rebound.update(name for name in modules.buffers(handle.module) if opaque or name in named)
        for name, child in modules.children(handle.module).items():
            if not isinstance(child, Region) and (opaque or name in named):
                modules.children(state)[name] = child
                self._whole.add(name)
        if handle.module is self.module:
            self._stand_ins[""] = state
            self._whole.add("")
        return state

    def _is_held(self, parent: str) -> bool:
        return any(prefix in self._whole for prefix in tree.prefixes(parent))

    def rebindable(self) -> set[fx.Node]:
        """The `get_attr` nodes whose attribute a later node might replace."""
        found, rebinding = set(), False
        for node in reversed(self.module.graph.nodes):
            if node.op != "get_attr":
                rebinding = rebinding or self._effects.of(node).unknown or _stores(node, self._effects)
            elif rebinding and self._is_held(str(node.target).rpartition(".")[0]):
                held = fetch(self.module, str(node.target))
                if not isinstance(held, (nn.Module, nn.Parameter, root.Root)) and not _is_constant(str(node.target)):
                    found.add(node)
        return found

    def note_readers(self, path: str, pieces: Iterable[Hashable]) -> None:
        """Say, before anything is placed, which pieces read an attribute. Several have to share its owner."""
        self._readers[path].update(pieces)

    def modules_for(self, path: str) -> list[object]:
        """The module of this name, and those that the pieces hold in its place for its mode or its tensors."""
        containers = [fetch(holder, path) for holder in self.holders.values()] if self.own_names else []
        return [fetch(self.module, path), self._stand_ins.get(path), *containers]

    def holder(self, piece: Hashable) -> nn.Module:
        if piece not in self.holders:
            self.holders[piece] = nn.Module().train(self.module.training)
        return self.holders[piece]

    def place(self, piece: Hashable, path: str) -> str:
        """The name under which the piece reaches what `path` is in the module."""
        value, (parent, _, name) = fetch(self.module, path), path.rpartition(".")
        owner = fetch(self.module, parent)
        if isinstance(value, root.Root):
            self._hold(piece, "", self._roots[value])
            return self._hold(piece, path, value)
        if self.own_names:
            return self._hold_by_name(piece, path)
        if isinstance(value, nn.Module) or not isinstance(owner, nn.Module) or _is_constant(path):
            return self._hold(piece, path, value)
        is_plain = not parent and name != "training" and name in vars(owner)  # RootState shows only the tables
        if self._is_held(parent) and not is_plain:
            return f"{self._hold(piece, parent, owner if parent else self._stand_ins[''])}.{name}"
        if path == "training":
            return path
        if name == "training" or (name in modules.buffers(owner) and len(self._readers[path]) > 1):
            stand_in = self._stand_ins.setdefault(parent, nn.Module())
            tree.put(stand_in, name, value, (owner, name))
            stand_in.training = owner.training
            return f"{self._hold(piece, parent, stand_in)}.{name}"
        return self._hold(piece, path, value, (owner, name))

    def _hold_by_name(self, piece: Hashable, path: str) -> str:
        """A buffer that the graph replaces on the root has to be looked up there."""
        if "" in self._whole and path in self._rebound:
            return f"{self._hold(piece, '', self._stand_ins[''])}.{path}"
        if path != "training":
            tree.copy_path(self.module, path, self.holder(piece))
            self.original_names[piece][path] = path
        return path

    def _hold(self, piece: Hashable, path: str, value: object, like: tuple[nn.Module, str] | None = None) -> str:
        key = piece, (f"{path} {id(value)}" if isinstance(value, nn.Module) else path)
        if key not in self._names:
            holder, wish = self.holder(piece), path.replace(".", "_") or "root"
            name = self._names[key] = tree.free_name(holder, f"{wish}_" if hasattr(fx.GraphModule, wish) else wish)
            tree.put(holder, name, value, like or (self.module, path))
            self.original_names[piece][name] = path
        return self._names[key]


def _is_constant(path: str) -> bool:
    return path.startswith(("_tensor_constant", "_constant_"))


def _stores(node: fx.Node, effects: Effects) -> bool:
    if isinstance(effects.called_module(node), (Region, fx.GraphModule)):
        return bool(effects.of(node).writes)
    return calls(node, *effect_rules.STORES)
