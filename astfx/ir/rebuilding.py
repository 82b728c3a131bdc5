"""Lets `fx.GraphModule(model, gm.graph)` work, though the graph names things that only `gm` has.

torch's constructor walks the nodes and copies what each names from the root. The model lacks the graph's regions and
constants, and must not be given them. So the constructor is shown only the other nodes, and the new module gets the
rest from the one that has owned the graph so far.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from torch import fx, nn

from astfx.ir import tree
from astfx.ir.regions import Region
from astfx.ir.root import Root
from astfx.torch_private import modules
from astfx.value import Value

TRACED_HOOKS = "_astfx_traced_hooks"
"""On a graph's copy of a layer: the ids of the hooks that it lacks, since they are in the graph."""

_CONSTANTS = ("_constant", "_tensor_constant")


def nodes_to_copy(
    nodes: Iterable[fx.Node], owner: nn.Module, root: nn.Module | Mapping[str, object], new: nn.Module
) -> Iterator[fx.Node]:
    """The nodes that `root` can answer for. When they have been walked, `new` gets what the others name."""
    lent: dict[str, object] = {}
    for node in nodes:
        path = str(node.target)
        found = _lent(owner, root, path) if node.op in ("get_attr", "call_module") else tree.MISSING
        if found is tree.MISSING:
            yield node
        else:
            lent[path] = found
    own: set[nn.Module] = set()
    for path, value in lent.items():
        tree.put(*tree.own_parent(new, path, own), value)


def _lent(owner: nn.Module, root: nn.Module | Mapping[str, object], path: str) -> object:
    held = tree.fetch(owner, path)
    given: Value = tree.fetch(root, path) if isinstance(root, nn.Module) else root.get(path, tree.MISSING)
    if given is not tree.MISSING:
        traced = vars(held).get(TRACED_HOOKS) if isinstance(held, nn.Module) and isinstance(given, nn.Module) else None
        return without_hooks(given, traced) if traced and given is not held else tree.MISSING
    if isinstance(held, Root):
        return Root(root, held.model_class) if isinstance(root, nn.Module) and held.module is owner else held
    return held if isinstance(held, Region) or path.startswith(_CONSTANTS) else tree.MISSING


def without_hooks(layer: nn.Module, traced: frozenset[int]) -> nn.Module:
    """A copy of the layer that shares its weights, and lacks the forward hooks with these ids."""
    twin = modules.shallow_copy(layer)
    dropped = [hook for key, hook in modules.forward_hooks_by_id(layer).items() if key in traced]
    modules.keep_forward_hooks(twin, lambda hook: hook not in dropped)
    vars(twin)[TRACED_HOOKS] = traced
    return twin
